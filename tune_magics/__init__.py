"""Fine-tune a language model in a notebook: `%load_ext tune_magics`, then `%tune --help`."""

from typing import TYPE_CHECKING, Any

from tune_magics.errors import TuneError

if TYPE_CHECKING:
    from tune_magics.api.public import (
        Chat,
        DataReport,
        Estimate,
        Evaluation,
        Export,
        Run,
        Server,
        chat,
        check,
        config,
        doctor,
        estimate,
        evaluate,
        explain,
        export,
        models,
        pack,
        publish,
        recipe,
        runs,
        serve,
        stop,
        synth,
        train,
    )
else:

    def __getattr__(name: str) -> Any:
        """Import the verbs at first use, so that neither `%load_ext` nor a worker waits for them."""
        if name not in __all__:
            raise AttributeError(f"module 'tune_magics' has no attribute {name!r}")
        from tune_magics.api import public

        return getattr(public, name)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "Chat",
    "DataReport",
    "Estimate",
    "Evaluation",
    "Export",
    "Run",
    "Server",
    "TuneError",
    "chat",
    "check",
    "config",
    "doctor",
    "estimate",
    "evaluate",
    "explain",
    "export",
    "models",
    "pack",
    "publish",
    "recipe",
    "runs",
    "serve",
    "stop",
    "synth",
    "train",
]


def load_ipython_extension(shell: Any) -> None:
    from tune_magics.magics.extension import register

    register(shell)
