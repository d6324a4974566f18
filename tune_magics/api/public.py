"""Everything public, in one place. Importing a verb's module is what registers the verb."""

from tune_magics.api.catalogue import models
from tune_magics.api.chatting import Chat, chat
from tune_magics.api.checking import DataReport, check
from tune_magics.api.configuring import config
from tune_magics.api.diagnosing import doctor
from tune_magics.api.estimating import Estimate, estimate
from tune_magics.api.evaluating import evaluate
from tune_magics.api.evaluation import Evaluation
from tune_magics.api.explaining import explain
from tune_magics.api.exporting import Export, export
from tune_magics.api.packing import pack
from tune_magics.api.publishing import publish
from tune_magics.api.recipes import recipe
from tune_magics.api.run import Run
from tune_magics.api.serving import Server, serve
from tune_magics.api.synthesis import synth
from tune_magics.api.tracking import runs, stop
from tune_magics.api.training import train
from tune_magics.api.verb import REGISTERED

__all__ = [
    "VERBS",
    "Chat",
    "DataReport",
    "Estimate",
    "Evaluation",
    "Export",
    "Run",
    "Server",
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

VERBS = {
    REGISTERED[function].name: REGISTERED[function]
    for function in (
        check,
        synth,
        models,
        estimate,
        config,
        train,
        evaluate,
        export,
        chat,
        serve,
        publish,
        recipe,
        runs,
        stop,
        doctor,
        explain,
        pack,
    )
}
"""By name, in the order in which people meet them."""
