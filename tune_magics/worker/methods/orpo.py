"""ORPO: imitate the chosen conversation, and raise its answer's odds over the rejected one's."""

from tune_magics.worker.methods.experimental import ORPOConfig, ORPOTrainer, ReferenceFree
from tune_magics.worker.methods.trl_path import PAIR, beta_of
from tune_magics.worker.training.objective import Objective, Setup


def build(setup: Setup) -> Objective:
    return ReferenceFree(setup, ORPOTrainer, ORPOConfig, PAIR, {"beta": beta_of(setup)})
