"""Checkpoints count only once sealed with their checksums, so a cut-off or damaged one is never resumed."""

from pathlib import Path

from tune_magics.specs.base import Reporter
from tune_magics.store import seals
from tune_magics.store.files import remove
from tune_magics.store.runs import RunFolder

KEPT = 2


def best_weights(run: RunFolder) -> Path:
    """Those with the lowest validation loss so far."""
    return run.path / "best"


def starting_weights(run: RunFolder) -> Path:
    """A copy of the adapter that the run goes on from, so that nothing done to its parent reaches it."""
    return run.path / "start"


def seal(checkpoint: Path) -> None:
    """Mark a checkpoint complete, and only then drop the oldest."""
    seals.seal(checkpoint)
    for old in newest_first(checkpoint.parent)[KEPT:]:
        remove(old)


def newest_intact(folder: Path, reporter: Reporter) -> Path | None:
    for checkpoint in newest_first(folder):
        if seals.is_intact(checkpoint):
            return checkpoint
        reporter.notice(
            f"The checkpoint of step {step_of(checkpoint)} was incomplete or damaged, so it was passed over."
        )
        remove(checkpoint)
    return None


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("checkpoint-*"), key=step_of, reverse=True)
