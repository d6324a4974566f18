"""The training job, from a run folder's request to its saved weights."""

from pathlib import Path
from typing import Any

from transformers import PrinterCallback, TrainingArguments, set_seed

from tune_magics.errors import TuneError
from tune_magics.planning.defaults import plan_training
from tune_magics.specs.events import Began, Outcome, Planned
from tune_magics.specs.jobs import TrainJob
from tune_magics.specs.plan import ModelShape, TrainPlan
from tune_magics.store import checkpoints
from tune_magics.store.events import EventWriter
from tune_magics.store.files import remove
from tune_magics.store.runs import RunFolder
from tune_magics.worker import loading
from tune_magics.worker.download import model_folder
from tune_magics.worker.export.families import export_blocker
from tune_magics.worker.stopping import StopRequest
from tune_magics.worker.training.adapters import make_trainable
from tune_magics.worker.training.batching import Batching, Packed, Padded
from tune_magics.worker.training.conductor import Conductor
from tune_magics.worker.training.packability import why_not_packable
from tune_magics.worker.training.rows import TrainingRows, prepare_rows
from tune_magics.worker.training.saving import save_result
from tune_magics.worker.training.token_budget import TokenBudget
from tune_magics.worker.training.trainer import SftTrainer

UNTIL_THE_CLOCK_ENDS = 10**9


def train(run: RunFolder, events: EventWriter, stop: StopRequest) -> Outcome:
    job = run.job
    for notice in job.notices:
        events.notice(notice)

    # Everything that can be found wrong without the weights is found before they are downloaded.
    base = model_folder(job.model, events, weights=False)
    shape = loading.shape_of(loading.load_config(base, job), job.trust_remote_code)
    rows = prepare_rows(run, loading.load_tokenizer(base, job), shape, events)
    plan = _plan(run, shape, rows)
    events.write(Planned(plan=plan))
    if blocker := export_blocker(base):
        events.notice(
            f"{blocker} It can still be trained and chatted with, and exported with --converter or --quant none --merged."
        )

    base = model_folder(job.model, events)
    events.phase("Loading the model")
    set_seed(job.settings.seed)
    bare = loading.load_weights(base, plan.device, plan.tuning, plan.precision, job.trust_remote_code)
    model = make_trainable(bare, job.settings, plan)
    batching = _choose_batching(bare, rows, events)

    checkpoint = checkpoints.newest_intact(run.checkpoints, events)
    step = checkpoints.step_of(checkpoint) if checkpoint else 0
    if checkpoint:
        events.notice(f"Resumed from step {step}.")
    elapsed = max((past.elapsed for past in run.history.steps if past.step <= step), default=0.0)
    conductor = Conductor(job, plan, events, stop, elapsed)
    trainer = SftTrainer(
        model=model,
        args=_arguments(job, plan, run.checkpoints, validate_first=bool(rows.val) and not checkpoint),
        train_dataset=rows.train,
        eval_dataset=rows.val,
        callbacks=[conductor],
        batching=batching,
        budget=TokenBudget(plan.token_budget, rows.longest, bare, events),
        lr_factor=conductor.lr_factor,
    )
    trainer.remove_callback(PrinterCallback)
    trainable = bare.num_parameters(only_trainable=True)
    events.write(Began(step=step, packed=isinstance(batching, Packed), trainable_parameters=trainable))
    with batching.active():
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))

    step = trainer.state.global_step
    trainer.optimizer.state.clear()  # Room for recording the reference.
    save_result(run, model, base, rows, plan, shape, step, events)
    if conductor.stopped_early:
        return "stopped"
    remove(run.checkpoints)
    return "succeeded"


def _plan(run: RunFolder, shape: ModelShape, rows: TrainingRows) -> TrainPlan:
    settings = run.job.settings
    if (
        run.history.plan and run.history.steps
    ):  # A resumed run stays what it was, whatever memory is free now.
        settings = settings.model_copy(update={"tuning": run.history.plan.tuning})
    plan = plan_training(
        settings,
        loading.detect_device(),
        shape,
        train_rows=len(rows.train),
        val_rows=len(rows.val),
        max_length=rows.max_length,
        longest=rows.longest,
    )
    if plan.tuning == "qlora" and not loading.has_bitsandbytes():
        raise TuneError(
            "QLoRA needs bitsandbytes, which is not installed.", "Install it, or use --tuning lora."
        )
    return plan


def _choose_batching(model: Any, rows: TrainingRows, events: EventWriter) -> Batching:
    reason = why_not_packable(model, [row[0] for row in rows.train[:2]], rows.longest)
    if reason is None:
        return Packed(model)
    events.notice(f"This model is trained on padded rows, which is slower, because {reason}.")
    return Padded(model)


def _arguments(job: TrainJob, plan: TrainPlan, folder: Path, validate_first: bool) -> Any:
    return TrainingArguments(
        output_dir=str(folder),
        per_device_train_batch_size=job.settings.batch_size,
        max_steps=plan.steps or UNTIL_THE_CLOCK_ENDS,
        learning_rate=plan.lr,
        seed=job.settings.seed,
        data_seed=job.settings.seed,
        use_cpu=plan.device.kind == "cpu",
        bf16=plan.precision == "bf16",
        fp16=plan.precision == "fp16",
        eval_on_start=validate_first,
        save_strategy="no",  # The conductor asks for checkpoints and validation.
        logging_steps=1,
        logging_nan_inf_filter=False,
        report_to=[],
        disable_tqdm=True,
        remove_unused_columns=False,
        dataloader_pin_memory=False,
    )
