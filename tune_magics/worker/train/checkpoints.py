"""Write and read what a run must not lose: its checkpoints and its best weights."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from tune_magics.records.events import Validated
from tune_magics.store.checkpoints import best_weights, complete
from tune_magics.store.files import is_intact, remove_partial_writes, scratch_beside, write_checksums
from tune_magics.store.ownership import replacing_own
from tune_magics.store.runs import RunFolder
from tune_magics.worker.train.adapters import restore_weights, save_weights
from tune_magics.worker.train.loss import Setup
from tune_magics.worker.train.schedule import is_clearly_worse

OPTIMIZER, SCALER, VALIDATION = "optimizer.pt", "scaler.pt", "validation.json"


def save_checkpoint(run: RunFolder, step: int, setup: Setup, optimizer: Any, scaler: Any) -> None:
    """It is the same however the model is sharded, so a run can resume on any number of devices."""
    folder, shards = run.checkpoints / f"checkpoint-{step}", setup.shards
    remove_partial_writes(run.checkpoints)
    save_weights(setup.model, folder, shards)
    with scratch_beside(folder) as scratch:
        torch.save(shards.whole_optimizer(scratch) if shards else optimizer.state_dict(), folder / OPTIMIZER)
    if scaler:
        torch.save(scaler.state_dict(), folder / SCALER)
    complete(folder)


def load_checkpoint(folder: Path, setup: Setup, optimizer: Any, scaler: Any) -> None:
    """It may come from another device or precision, so the optimizer keeps its own settings."""
    shards = setup.shards
    restore_weights(setup.model, folder, shards)
    in_parts = bool(shards and shards.learning)
    moments = torch.load(folder / OPTIMIZER, map_location="cpu", weights_only=True, mmap=in_parts)["state"]
    optimizer.load_state_dict(
        optimizer.state_dict() | {"state": shards.own_moments(moments) if shards else moments}
    )
    if scaler and (folder / SCALER).exists():
        scaler.load_state_dict(torch.load(folder / SCALER, weights_only=True))


class BestWeights:
    """The weights with the lowest validation loss so far. Only the main process has them."""

    def __init__(self, run: RunFolder, setup: Setup) -> None:
        self._run, self._setup = run, setup
        self.folder = best_weights(run)
        self._best: Validated | None = None
        if setup.distributed.is_main and is_intact(self.folder):
            self._best = Validated(**json.loads((self.folder / VALIDATION).read_bytes()))

    def consider(self, point: Validated) -> None:
        setup = self._setup
        # A whole model is too large to write again and again on the chance that it is wanted.
        wanted = setup.distributed.is_main and (setup.plan.tuning != "full" or setup.job.settings.keeps_best)
        if wanted and point.step > 0 and point.loss < (self._best.loss if self._best else math.inf):
            with replacing_own(self._run.path, self.folder.name) as scratch:
                save_weights(setup.model, scratch, setup.shards)
                (scratch / VALIDATION).write_text(point.model_dump_json())
                write_checksums(scratch)
            self._best = point

    def to_end_with(self, last_step: int, validations: Sequence[Validated]) -> Validated | None:
        """The best validation, if the run should end with its weights instead of the last ones."""
        best, events = self._best, self._setup.events
        if best is None or best.step == last_step or not validations:
            return None
        found = (
            f"Validation loss was lowest at step {best.step:,}: {best.loss:.3f}, "
            f"against {validations[-1].loss:.3f} at the end."
        )
        is_worse = is_clearly_worse(validations[-1], best)
        if self._setup.job.settings.keeps_best or (is_worse and self._setup.plan.watches_overfitting):
            events.notice(f"{found} The run keeps those weights.")
            return best
        if is_worse:
            events.notice(
                f"{found} That adapter is in the run's best folder. --keep best makes a run end with it."
            )
        return None
