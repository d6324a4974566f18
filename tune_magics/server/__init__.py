"""The Jupyter Server half of the JupyterLab extension. It reads files, and needs no kernel."""

from typing import Any


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: Any) -> None:
    from tune_magics.server.routes import add_routes

    add_routes(server)
