"""What runs take on disk, and the two ways to get it back: cleaning, which loses no work, and removing."""

import os
import re
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from tune_magics.errors import TuneError
from tune_magics.store.evaluations import answer_folders, evaluations_home, evaluations_of
from tune_magics.store.files import remove
from tune_magics.store.job_folder import JobFolder
from tune_magics.store.labels import IN_USE
from tune_magics.store.registry import changing_runs
from tune_magics.store.runs import RunFolder, all_runs, home

SETTLING_SECONDS = 60
"""A job this young may be about to get its worker."""


def size_of(path: Path) -> int:
    if path.is_symlink():
        return 0
    files = [path] if path.is_file() else (Path(top, n) for top, _, names in os.walk(path) for n in names)
    total = 0
    for file in files:
        with suppress(OSError):  # A worker may have just replaced it.
            total += file.lstat().st_size
    return total


def usage(run: RunFolder) -> dict[str, int]:
    parts = {"Weights": run.weights, "Checkpoints": run.checkpoints, "Exports": run.exports}
    sizes = {name: size_of(path) for name, path in parts.items()}
    total = size_of(run.path)
    return sizes | {"Data and logs": max(0, total - sum(sizes.values())), "Total": total}


def cache_bytes() -> int:
    return size_of(evaluations_home() / "answers") + size_of(home() / ".cache")


def leftovers(runs: Sequence[RunFolder], exports: bool, caches: bool) -> list[Path]:
    """What can go without the loss of any training. `exports` adds finished ones, which can be made again."""
    found = [path for run in runs if not run.has_worker() for path in _leftovers_of(run, exports)]
    if caches:
        found += home().glob(".*.removed")
        found += [job.path for job in answer_folders() if _is_idle(job)]
        if not any(run.has_worker() for run in all_runs()):  # One may be reading its soft labels.
            found += home().glob(".cache/*")
    return found


def _leftovers_of(run: RunFolder, exports: bool) -> Iterator[Path]:
    yield from run.path.glob(".*.partial")
    if run.checkpoints.exists() and run.status == "succeeded" and run.has_weights:
        yield run.checkpoints
    for export in run.all_exports():
        if not _is_idle(export):
            continue
        if not export.is_complete or (
            exports and run.label.stage not in IN_USE and not _users(f"{run.id}/exports/{export.path.name}")
        ):
            yield export.path


def _is_idle(job: JobFolder) -> bool:
    settled = job.history.ended or time.time() - job.path.stat().st_mtime > SETTLING_SECONDS
    return bool(settled) and not job.has_worker()


def clean(runs: Sequence[RunFolder], exports: bool, caches: bool) -> int:
    """Returns the bytes freed."""
    if not home().exists():
        return 0
    with changing_runs():
        return _delete(leftovers(runs, exports, caches))


def remove_runs(runs: Sequence[RunFolder]) -> int:
    """All of them with their exports and evaluations, or none. Returns the bytes freed."""
    with changing_runs():
        ids = {run.id for run in runs}
        answers = {run.id: [job for job in answer_folders() if job.asks(run)] for run in runs}
        for run in runs:
            if any(job.has_worker() for job in (run, *run.all_exports(), *answers[run.id])):
                raise TuneError(
                    f"Run {run.id} is at work, so nothing was removed.",
                    f"Wait for it, or end its training with %tune stop {run.id}",
                )
            _require_unneeded(run, ids)
        doomed = [job.path for jobs in answers.values() for job in jobs]
        doomed += [path for run in runs for path, _ in evaluations_of(run.id)]
        # Out of sight first, so that an interrupt leaves no half of a run.
        doomed += [run.path.rename(home() / f".{uuid.uuid4().hex[:8]}.removed") for run in runs]
        return _delete(doomed)


def _require_unneeded(run: RunFolder, going: set[str]) -> None:
    if (label := run.readable_label) and label.stage in IN_USE:
        raise TuneError(
            f"{label} is in {label.stage}, so nothing was removed.",
            f"Archive it first: %tune runs stage {run.id} archived",
        )
    if users := [user for user in _users(run.id) if user not in going]:
        raise TuneError(
            f"Run {run.id} is needed by {', '.join(users)}, so nothing was removed.",
            f"To remove them together: %tune runs remove {' '.join([*users, *sorted(going)])}",
        )


def _users(name: str) -> list[str]:
    """The runs whose request names this, be it as their parent, or in the path of their model or teacher."""
    named = re.compile(rf'(?<![\w.-]){re.escape(name)}(?=["/\\])')
    requests = {run.id: run.job_file.read_text("utf-8", errors="replace") for run in all_runs()}
    return [run_id for run_id, text in requests.items() if named.search(text.replace("\\\\", "/"))]


def _delete(paths: Sequence[Path]) -> int:
    freed = 0
    for path in paths:
        if path.is_symlink():  # What it leads to is somebody else's.
            path.unlink()
        else:
            freed += size_of(path)
            remove(path)
            freed -= size_of(path)
    return freed
