"""What runs take on disk, and the two ways to get it back: cleaning, which loses no work, and removing."""

import os
import re
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

from tune_magics.errors import TuneError
from tune_magics.records.runs import IN_USE
from tune_magics.scratch import abandoned
from tune_magics.store.files import partial_writes, remove
from tune_magics.store.folders import answer_folders, evaluations_home, evaluations_of, synth_folders
from tune_magics.store.job_folder import JobFolder
from tune_magics.store.ownership import foreign_files
from tune_magics.store.registry import changing_runs
from tune_magics.store.runs import ExportFolder, RunFolder, all_runs, home

SETTLING_SECONDS = 60
"""A job this young may be about to get its worker."""
MOST_LISTED_FILES = 20
_SOFT_LABELS = re.compile(r"[0-9a-f]{10}\.(safetensors|lock)")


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
    return size_of(evaluations_home() / "answers") + size_of(home() / ".cache" / "soft-labels")


def leftovers(runs: Sequence[RunFolder], exports: bool, caches: bool) -> list[Path]:
    """Files that tune-magics wrote, and that are unfinished or quick to make again. `exports` adds finished exports."""
    paths = [path for run in runs if not run.has_worker() for path in _leftovers_of(run, exports)]
    if caches:
        paths += _shared_leftovers()
    return paths


def _leftovers_of(run: RunFolder, exports: bool) -> Iterator[Path]:
    yield from partial_writes(run.path)
    if run.status == "succeeded" and run.has_weights and not foreign_files(run.path, run.checkpoints.name):
        yield from run.path.glob(run.checkpoints.name)
    for export in filter(_is_idle, run.all_exports()):
        # A bundle appears only once it is whole, whatever has been taken out of it since.
        unwanted = not os.path.lexists(export.bundle) or (exports and _can_be_made_again(export))
        if unwanted and not foreign_files(export.path):
            yield export.path
        else:
            yield from partial_writes(export.path)


def _can_be_made_again(export: ExportFolder) -> bool:
    run = export.run
    try:
        model = run.job.model
        return (
            export.job.step == run.history.saved_step
            and (not model.local or Path(model.name).is_dir())
            and run.label.stage not in IN_USE
            and not users_of(f"{run.id}/exports/{export.path.name}")
            and not any(job.has_worker() for job in _jobs_on(run))
        )
    except TuneError:
        return False


def _shared_leftovers() -> Iterator[Path]:
    yield from abandoned()
    yield from partial_writes(home())
    for path in home().glob(".*"):
        is_node_folder = re.fullmatch(r"\..+-[0-9a-f]{10}\.node-\d+", path.name) and _is_removable(
            JobFolder(path)
        )
        if is_node_folder or re.fullmatch(r"\.[0-9a-f]{8}\.removed", path.name):
            yield path
    yield from (job.path for job in answer_folders() if _is_removable(job))
    # A teacher's answers may have been paid for, so a synth goes only if it got none.
    yield from (job.path for job in synth_folders() if _is_removable(job) and not job.attempts())
    for folder in evaluations_home().glob("*/"):
        yield from (path for path in partial_writes(folder) if _is_old(path))
    if not any(run.has_worker() for run in all_runs()):  # One may be reading its soft labels.
        labels = home() / ".cache" / "soft-labels"
        yield from partial_writes(labels)
        yield from (path for path in labels.glob("*") if _SOFT_LABELS.fullmatch(path.name))


def _is_removable(job: JobFolder) -> bool:
    return job.job_file.exists() and _is_idle(job) and not foreign_files(job.path)


def _is_idle(job: JobFolder) -> bool:
    has_begun = job.history.started or job.history.ended or _is_old(job.path)
    return bool(has_begun) and not job.has_worker() and not job.away_file.exists()


def _is_old(path: Path) -> bool:
    return time.time() - path.lstat().st_mtime > SETTLING_SECONDS


def clean(runs: Sequence[RunFolder], exports: bool, caches: bool) -> dict[Path, int]:
    """Returns the bytes that each removed file or folder freed."""
    with changing_runs() if home().exists() else nullcontext():
        return _delete(leftovers(runs, exports, caches))


def remove_runs(runs: Sequence[RunFolder]) -> int:
    """All of them with their exports and evaluations, or none. Returns the bytes freed."""
    with changing_runs():
        ids, to_delete = {run.id for run in runs}, []
        for run in runs:
            run.require_present()
            if any(job.has_worker() for job in _jobs_on(run)):
                raise TuneError(
                    f"Run {run.id} is at work, so nothing was removed.",
                    f"Wait for it, or end its training with %tune stop {run.id}"
                    if run.has_worker()
                    else "Wait until its export, evaluation or synth has ended.",
                )
            for away in filter(None, (job.away for job in _jobs_on(run))):
                raise TuneError(
                    f"A job of run {run.id} may still be on {away.place}, so nothing was removed.",
                    f"End it with %tune stop {away.name}",
                )
            _require_unneeded(run, ids)
            own = [job.path for job in answer_folders() if job.asks(run)]
            own += [path for path, _ in evaluations_of(run.id)]
            _require_all_ours(run, [run.path, *own])
            to_delete += own
        # Rename first, so that an interrupt cannot leave half a run in the list.
        to_delete += [run.path.rename(home() / f".{uuid.uuid4().hex[:8]}.removed") for run in runs]
        return sum(_delete(to_delete).values())


def _jobs_on(run: RunFolder) -> list[JobFolder]:
    """The jobs whose workers read the run."""
    others = [job for job in (*answer_folders(), *synth_folders()) if _mentions(job, run.id)]
    return [run, *run.all_exports(), *others]


def _require_all_ours(run: RunFolder, folders: Sequence[Path]) -> None:
    if foreign := [path for folder in folders if not folder.is_symlink() for path in foreign_files(folder)]:
        listed = [f"  {path}" for path in sorted(foreign)[:MOST_LISTED_FILES]]
        more = (
            [f"  and {len(foreign) - MOST_LISTED_FILES:,} more"] if len(foreign) > MOST_LISTED_FILES else []
        )
        opening = f"Someone added or edited these files of run {run.id}, so nothing was removed:"
        raise TuneError(
            "\n".join([opening, *listed, *more]), "Move them elsewhere or delete them, then run this again."
        )


def _require_unneeded(run: RunFolder, removing: set[str]) -> None:
    if (label := run.readable_label) and label.stage in IN_USE:
        raise TuneError(
            f"{label} is in {label.stage}, so nothing was removed.",
            f"Archive it first: %tune runs stage {run.id} archived",
        )
    if users := [user for user in _descendants(run.id) if user not in removing]:
        raise TuneError(
            f"Run {run.id} is needed by {', '.join(users)}, so nothing was removed.",
            f"To remove them together: %tune runs remove {' '.join([*users, *sorted(removing)])}",
        )


def _descendants(run_id: str) -> list[str]:
    ids = [run_id]
    for known in ids:
        ids += [user for user in users_of(known) if user not in ids]
    return ids[1:]


def users_of(name: str) -> list[str]:
    """The runs whose request mentions `name`: as their parent, or in the path of their model or teacher."""
    return [run.id for run in all_runs() if _mentions(run, name)]


def _mentions(job: JobFolder, name: str) -> bool:
    try:
        request = job.job_file.read_text("utf-8", errors="replace").replace("\\\\", "/")
    except OSError:
        return False
    return bool(re.search(rf'(?<![\w.-]){re.escape(name)}(?=["/\\])', request))


def _delete(paths: Sequence[Path]) -> dict[Path, int]:
    freed = {}
    for path in paths:
        before = size_of(path)
        remove(path)
        if not os.path.lexists(path):
            freed[path] = before
    return freed
