"""Save what a run hands on: its weights, its prompt format, its provenance, and a reference for exports."""

import traceback
from pathlib import Path
from typing import Any

from tune_magics.base_models.licenses import card_license, license_files
from tune_magics.records.base import Record
from tune_magics.records.events import Saved
from tune_magics.records.models import ModelShape, TrainPlan
from tune_magics.records.provenance import EarlierRun, Provenance, now, strictest, versions_of
from tune_magics.records.resident import USUAL_CONTEXT
from tune_magics.store.events import EventWriter
from tune_magics.store.files import replacing
from tune_magics.store.ownership import remove_own, replacing_own
from tune_magics.store.runs import RunFolder
from tune_magics.store.summaries import settings_of
from tune_magics.worker.export.merged import restore_legacy_setting
from tune_magics.worker.export.verify.on_rows import record_run
from tune_magics.worker.train.adapters import save_weights
from tune_magics.worker.train.rows import TrainingRows
from tune_magics.worker.train.sharding import Shards
from tune_magics.worker.vision.features import save_processor


def save_result(
    run: RunFolder,
    model: Any,
    base: Path,
    rows: TrainingRows,
    plan: TrainPlan,
    shape: ModelShape,
    step: int,
    events: EventWriter,
    shards: Shards | None = None,
) -> None:
    events.phase("Saving")
    remove_own(run.path, run.reference.name)  # It describes the weights that are about to be replaced.
    tokenizer = rows.renderer.tokenizer
    tokenizer.chat_template = rows.renderer.format.template
    model.generation_config.eos_token_id = rows.renderer.stop_ids
    for adapter in getattr(model, "peft_config", {}).values():
        adapter.base_model_name_or_path = run.job.model.name  # Not this machine's cache folder.
        adapter.revision = None if run.job.model.local else run.job.model.revision
    with replacing_own(run.path, run.weights.name) as scratch:
        save_weights(model, scratch, shards)
        tokenizer.save_pretrained(scratch)
        restore_legacy_setting(base, scratch)
        if form := rows.renderer.format.images:
            save_processor(base, form, scratch)
    _write(run.chat_format_file, rows.renderer.format)
    _write(run.provenance_file, provenance_of(run, base, plan, shape, step))
    events.write(Saved(step=step))


def record_for_export(run: RunFolder, model: Any, rows: TrainingRows, events: EventWriter) -> None:
    """It takes a GPU seconds now, and spares the export from loading the model. If it fails, the export tries again."""
    try:
        record_run(run, model, rows.renderer, events)
    except Exception:
        traceback.print_exc()


def _write(path: Path, value: Record) -> None:
    with replacing(path) as scratch:
        scratch.write_text(value.model_dump_json(indent=1), encoding="utf-8")


RECORDED_PACKAGES = ("torch", "transformers", "peft", "trl")


def provenance_of(run: RunFolder, base: Path, plan: TrainPlan, shape: ModelShape, step: int) -> Provenance:
    job = run.job
    # A merged export carries its provenance too, so training on one keeps its history.
    earlier = _read(RunFolder(run.path.with_name(job.parent.id) if job.parent else base).provenance_file)
    parents: list[EarlierRun] = []
    if earlier:
        parents = list(earlier.lineage)
        if job.parent:  # It may have been trained on since.
            parents[-1] = parents[-1].model_copy(update={"steps": job.parent.step})
    elif job.parent:
        parents = [EarlierRun(run_id=job.parent.id, steps=job.parent.step)]
    # A student can repeat what its teacher was trained on.
    taught_by = job.teacher.run if job.teacher else None
    teacher = _read(RunFolder(run.path.with_name(taught_by.id)).provenance_file) if taught_by else None
    card = card_license(base)
    return Provenance(
        name=job.name,
        run_id=run.id,
        base_model=earlier.base_model if earlier else job.model.public_name,
        base_revision=earlier.base_revision if earlier else job.model.revision,
        license=earlier.license if earlier else card.get("license"),
        license_name=(earlier and earlier.license_name) or card.get("license_name"),
        license_link=(earlier and earlier.license_link) or card.get("license_link"),
        license_files=tuple(path.name for path in license_files(base)),
        data=job.data,
        data_digest=job.data_digest,
        data_license=job.license,
        classification=strictest(source.classification for source in (job, earlier, teacher) if source),
        rows=plan.train_rows,
        steps=step,
        context_length=min(max(USUAL_CONTEXT, plan.max_length), shape.context),
        settings=settings_of(job, plan),
        versions=versions_of(*RECORDED_PACKAGES),
        created=now(),
        parents=tuple(parents),
    )


def _read(path: Path) -> Provenance | None:
    try:
        return Provenance.model_validate_json(path.read_bytes())
    except (OSError, ValueError):
        return None
