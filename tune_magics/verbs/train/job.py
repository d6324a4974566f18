"""Find the folder of a run, here or in its mirror, or else make it."""

import glob
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tune_magics.jobs.runner import Job
from tune_magics.records.examples import keep_images
from tune_magics.records.jobs import TrainRequest
from tune_magics.store import checkpoints, mirror
from tune_magics.store.disk import users_of
from tune_magics.store.files import remove, replacing
from tune_magics.store.registry import register
from tune_magics.store.runs import RunFolder, folder_for, home


@dataclass(kw_only=True)
class TrainJob(Job[RunFolder]):
    request: TrainRequest
    adapter: Path | None
    """The adapter that the run continues, if any."""

    def find(self) -> RunFolder:
        """This also creates a new run's folder, in one rename, so that no reader sees half of it."""
        job, stem = self.request, self.key
        for needed in filter(None, [job.parent, job.teacher.run if job.teacher else None]):
            RunFolder(home() / needed.id).require_present()
        folder = _folder(job, stem, self.fresh)
        if folder.path.exists() and not folder.train_file.exists():  # Not a run, whatever it is.
            folder = _folder(job, stem, fresh=True)
        if not folder.path.exists():
            with replacing(folder.path) as scratch:
                _fill(RunFolder(scratch), folder.id, job, self.write_inputs)
        elif folder.status in ("stopped", "failed"):
            if reason := _why_kept(folder):
                folder = _next_version(folder, _folder(job, stem, fresh=True), job, reason)
            else:
                folder.write_job(job)  # What is outside the key may differ, such as checkpoint_every.
        elif folder.status == "succeeded" and folder.job.model != job.model:
            folder.write_job(folder.job.model_copy(update={"model": job.model}))  # The same model, moved.
        if job.cluster.node_rank == 0:
            register(folder)
        folder.mark_used()
        return folder

    def prepare(self, folder: RunFolder) -> None:
        start = checkpoints.starting_weights(folder)
        if self.adapter and not start.exists():
            with replacing(start) as scratch:
                shutil.copytree(self.adapter, scratch)


def _why_kept(run: RunFolder) -> str | None:
    """Why resuming must not change this unfinished run's weights."""
    if not run.has_weights:
        return None
    if stage := (label := run.readable_label) and label.stage:
        return "is archived" if stage == "archived" else f"is in {stage}"
    users = users_of(f"{run.id}/{run.weights.name}")
    return f"is the base model of {users[0]}" if users else None


def _next_version(kept: RunFolder, new: RunFolder, job: TrainRequest, reason: str) -> RunFolder:
    """Copy all that resuming needs into a new run, and leave `kept` as it is."""
    parts = [kept.train_file, kept.val_file, kept.events_file, kept.chat_format_file, kept.provenance_file]
    parts += [
        kept.images,
        kept.weights,
        kept.reference,
        checkpoints.best_weights(kept),
        checkpoints.starting_weights(kept),
    ]
    notice = f"{kept.label} {reason}, so its weights stay as they are. Training goes on as a new version."
    with replacing(new.path) as scratch:
        RunFolder(scratch).write_job(job.model_copy(update={"notices": (*job.notices, notice)}))
        for part in filter(Path.exists, [*parts, *checkpoints.newest_first(kept.checkpoints)]):
            (shutil.copytree if part.is_dir() else shutil.copy)(part, scratch / part.relative_to(kept.path))
        register(RunFolder(scratch), kept.label.name)
    return new


def _folder(job: TrainRequest, stem: str, fresh: bool) -> RunFolder:
    if rank := job.cluster.node_rank:
        # A machine that only helps keeps nothing: the first one sends it the checkpoint to resume from.
        helper = RunFolder(home() / f".{stem}.node-{rank}")
        if not helper.has_worker():
            remove(helper.path)
        return helper
    places = [home(), *([job.mirror] if job.mirror else [])]
    names = [folder_for(RunFolder, place, stem, fresh).id for place in places]
    return RunFolder(home() / max(names, key=lambda name: (len(name), name)))


def _fill(
    folder: RunFolder, run_id: str, job: TrainRequest, write_rows: Callable[[RunFolder], object]
) -> None:
    folder.path.mkdir()
    write_rows(folder)
    for file in (folder.train_file, folder.val_file):
        keep_images(file)
    notices = mirror.restore(run_id, job.mirror, folder.path) if job.mirror else []
    if job.mirror and not notices and not any(home().glob(f"{glob.escape(job.name)}-*")):
        others = [path.name for path in job.mirror.glob(f"{glob.escape(job.name)}-*") if path.name != run_id]
        notices = [
            f"The mirror has {other}, but its data, model or options differ, so this run starts at step 1."
            for other in others[:1]
        ]
    folder.write_job(job.model_copy(update={"notices": (*job.notices, *notices)}))
