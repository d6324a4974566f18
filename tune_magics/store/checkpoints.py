"""Checkpoints count only once sealed with their checksums, so a cut-off or damaged one is never resumed."""

import hashlib
import json
from pathlib import Path

from tune_magics.specs.base import Reporter
from tune_magics.store.files import remove, replacing

SEAL = "checksums.json"
KEPT = 2


def seal(checkpoint: Path) -> None:
    """Mark a checkpoint complete, and only then drop the oldest."""
    checksums = json.dumps(_checksums(checkpoint))
    with replacing(checkpoint / SEAL) as scratch:
        scratch.write_text(checksums)
    for old in _newest_first(checkpoint.parent)[KEPT:]:
        remove(old)


def newest_intact(folder: Path, reporter: Reporter) -> Path | None:
    for checkpoint in _newest_first(folder):
        try:
            if json.loads((checkpoint / SEAL).read_bytes()) == _checksums(checkpoint):
                return checkpoint
        except (OSError, ValueError):
            pass
        reporter.notice(
            f"The checkpoint of step {step_of(checkpoint)} was incomplete or damaged, so it was passed over."
        )
        remove(checkpoint)
    return None


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("checkpoint-*"), key=step_of, reverse=True)


def _checksums(checkpoint: Path) -> dict[str, str]:
    checksums = {}
    for path in checkpoint.iterdir():
        if path.is_file() and path.name != SEAL:
            with path.open("rb") as file:
                checksums[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return checksums
