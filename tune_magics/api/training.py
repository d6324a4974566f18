"""`train`: find or create the run for these options, and give it a worker."""

import os
import re
from pathlib import Path

from filelock import FileLock

from tune_magics.api.asked import as_written
from tune_magics.api.chatting import unload_chats
from tune_magics.api.datasets import learnable, nothing_to_learn, read_data, skipped_notice
from tune_magics.api.following import follow_run, stopped_error
from tune_magics.api.run import Run
from tune_magics.api.verb import verb
from tune_magics.data import CheckedData, require_trainable, split_indices
from tune_magics.errors import TuneError, writing_to
from tune_magics.jobs.batch import ensure_running
from tune_magics.panels.display import show_unless_shown
from tune_magics.panels.live import Live
from tune_magics.planning.defaults import DEFAULT_MODELS, default_val_fraction
from tune_magics.planning.host import current_host, host_notices, likely_device
from tune_magics.planning.hub import hub_environment, resolve_model
from tune_magics.specs.findings import headline
from tune_magics.specs.jobs import TrainJob
from tune_magics.specs.model import ModelRef
from tune_magics.specs.options.training import Hyperparameters, TrainOptions
from tune_magics.store.files import replacing
from tune_magics.store.registry import register
from tune_magics.store.runs import RunFolder, cache_key, create_home, folder_for, home, write_examples

# Raise this when the same options and data would train another model, so that old runs are not reused.
TRAINING_VERSION = 1

WHAT_IS_LEARNED = {
    "preference": "These are preference pairs. The chosen answers are trained, and the rejected ones are not used.",
    "feedback": "Only the answers that are marked good are trained.",
}


@verb(TrainOptions)
def train(options: TrainOptions) -> Run:
    """Fine-tune a model on a dataset. The same call again reuses, rejoins or resumes its run."""
    with Live("train", "Preparing") as live:
        data, held_out = read_data(options, live)
        require_trainable(data)
        live.phase("Looking up the model")
        model = resolve_model(options.model or DEFAULT_MODELS[likely_device()])
        folder = _find_or_create(options, model, data, held_out)
    run = Run(folder)
    if run.status == "succeeded" and folder.has_weights:
        run.cached = True
        show_unless_shown(run)
        return run

    unload_chats()  # Their models would take the memory that training needs.
    remarks = ["This run was already going; this cell now follows it."] if run.status == "running" else []

    def start() -> None:
        ensure_running(folder, _environment(model))

    if options.background:
        start()
        return run
    follow_run(run, folder, start, None, *remarks)
    if run.status == "stopped":
        raise stopped_error(folder)
    return run


def _find_or_create(
    options: TrainOptions, model: ModelRef, data: CheckedData, held_out: CheckedData | None
) -> RunFolder:
    job = TrainJob(
        name=options.name or _name_after(data.summary.source),
        model=model,
        settings=Hyperparameters(**{name: getattr(options, name) for name in Hyperparameters.model_fields}),
        max_length=options.max_length,
        trust_remote_code=options.trust_remote_code,
        checkpoint_every=options.checkpoint_every,
        strict=options.strict,
        data=data.summary.source,
        data_digest=data.digest,
        notices=tuple(_notices(data, held_out)),
        license=options.license,
        classification=options.classification,
        asked=as_written(options),
    )
    key = cache_key(
        TRAINING_VERSION,
        [data.digest, data.summary.columns, options.system, options.split, options.strict],
        held_out.digest if held_out else options.val,
        [model.name, model.revision, options.trust_remote_code],
        # Without its defaults, the key survives a release that adds an option.
        [job.settings.model_dump(exclude_defaults=True), options.max_length],
        [options.license, options.classification],
    )
    with writing_to(home()):
        create_home()
        with FileLock(home() / ".create.lock"):
            folder = folder_for(RunFolder, home(), f"{job.name}-{key}", options.fresh)
            if not folder.path.exists():
                with replacing(folder.path) as scratch:
                    _fill(RunFolder(scratch), job, options, data, held_out)
            elif folder.status in ("stopped", "failed") and folder.job != job:
                folder.write_job(job)  # What is outside the key may differ, such as checkpoint_every.
            register(folder)
        folder.mark_used()
    return folder


def _fill(
    folder: RunFolder, job: TrainJob, options: TrainOptions, data: CheckedData, held_out: CheckedData | None
) -> None:
    if held_out is None:
        fraction = default_val_fraction(data.summary.rows) if options.val is None else options.val
        kept, left_out = split_indices(data, fraction, options.seed)
        train_rows, val_rows = learnable(data, kept), learnable(data, left_out)
    elif (held_out.summary.kind == "text") != (data.summary.kind == "text"):
        raise TuneError(
            f"The training data was read as {data.summary.shape}, but the held-out data as {held_out.summary.shape}.",
            "Give --val data of the same shape, or a fraction such as 0.1.",
        )
    else:
        train_rows, val_rows = learnable(data), learnable(held_out)
    folder.write_job(job)
    write_examples(folder.train_file, (located for _, located in train_rows))
    write_examples(folder.val_file, (located for _, located in val_rows))
    if not folder.train_file.stat().st_size:
        raise nothing_to_learn(data)


def _notices(data: CheckedData, held_out: CheckedData | None) -> list[str]:
    notices = host_notices(current_host(), likely_device(), str(home()))
    notices += [skipped_notice(part) for part in (data, held_out) if part and part.summary.skipped]
    if warnings := [headline(finding) for finding in data.summary.findings if finding.severity == "warning"]:
        notices.append(" ".join([*warnings, "%tune check has the details."]))
    if data.summary.kind in WHAT_IS_LEARNED:
        notices.append(WHAT_IS_LEARNED[data.summary.kind])
    return notices


def _name_after(source: str) -> str:
    stem = Path(source).name.split(".")[0]
    return re.sub(r"[^\w-]+", "-", stem).strip("-_")[:40] or "run"


def _environment(model: ModelRef) -> dict[str, str]:
    # Shown several GPUs, the Trainer would spread each batch over them, and a prefix tree cannot be cut so.
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    return hub_environment(model) | {"CUDA_VISIBLE_DEVICES": first_gpu}
