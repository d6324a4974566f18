"""Fine-tune a language model in a notebook: `%load_ext tune_magics`, then `%tune --help`."""

from typing import Any

from tune_magics.api.chatting import Chat, chat
from tune_magics.api.checking import DataReport, check
from tune_magics.api.exporting import Export, export
from tune_magics.api.run import Run
from tune_magics.api.serving import Server, serve
from tune_magics.api.tracking import runs, stop
from tune_magics.api.training import train
from tune_magics.errors import TuneError

__all__ = [
    "Chat",
    "DataReport",
    "Export",
    "Run",
    "Server",
    "TuneError",
    "chat",
    "check",
    "export",
    "runs",
    "serve",
    "stop",
    "train",
]


def load_ipython_extension(shell: Any) -> None:
    from tune_magics.magics.extension import register

    register(shell)
