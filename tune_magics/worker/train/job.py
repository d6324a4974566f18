"""The training job, from a run folder's request to its saved weights."""

import tempfile
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from transformers import set_seed

from tune_magics.base_models.download import model_folder
from tune_magics.base_models.four_bit import is_four_bit
from tune_magics.errors import TuneError
from tune_magics.planning.defaults import with_optimization
from tune_magics.planning.estimates import plan_run, run_seconds
from tune_magics.planning.memory import Spread, require_fit, room, smallest_pass, training_memory
from tune_magics.planning.methods import METHODS
from tune_magics.planning.optimizers import OPTIMIZERS, choose_optimizer
from tune_magics.records.events import Outcome, Planned
from tune_magics.records.jobs import TrainRequest
from tune_magics.records.models import Survey, TrainPlan
from tune_magics.store import checkpoints
from tune_magics.store.events import EventWriter
from tune_magics.store.files import is_intact
from tune_magics.store.runs import RunFolder
from tune_magics.worker import loading
from tune_magics.worker.export.convert.config import export_blocker
from tune_magics.worker.kernels.batching import TokenBudget, choose_batching
from tune_magics.worker.process import Stop
from tune_magics.worker.survey import timed
from tune_magics.worker.train.adapters import (
    TokenRows,
    adapted_vocabulary,
    joined,
    kept_apart,
    make_trainable,
    rows_of_tokens,
    token_rows_of,
    untrained_rows,
    whole_layers,
)
from tune_magics.worker.train.distributed import Distributed
from tune_magics.worker.train.loop import run_loop
from tune_magics.worker.train.loss import Loss, Setup
from tune_magics.worker.train.rows import TrainingRows, prepare_rows, sequences_of
from tune_magics.worker.train.saving import record_for_export, save_result
from tune_magics.worker.train.sharding import OutOfStep, Shards
from tune_magics.worker.train.trackers import require_trackers
from tune_magics.worker.vision.seeing import show_images
from tune_magics.worker.vocabulary import fit_embeddings, make_room

ALONE = Distributed()
TIMED_SECONDS = 0.15


def train(run: RunFolder, events: EventWriter, stop: Stop, distributed: Distributed = ALONE) -> Outcome:
    job = run.job
    for notice in job.notices:
        events.notice(notice)

    # Everything that can be found wrong without the weights is found before they are downloaded.
    require_trackers(job)
    base = model_folder(job.model, events, weights=False)
    start = folder if (folder := checkpoints.starting_weights(run)).is_dir() else None
    config = loading.load_config(base, job)
    shape = loading.shape_of(config, job.trust_remote_code)
    begun = run.history.plan if run.history.steps else None
    if begun:  # It stays the run that it was, whatever the defaults are now.
        settings = job.settings.model_copy(update={"image_size": begun.image_size})
        job = job.model_copy(update={"max_length": job.max_length or begun.max_length, "settings": settings})
    rows = prepare_rows(run, job, loading.load_tokenizer(start or base, job), config, shape, events)
    survey = Survey(device=timed(loading.detect_device(), TIMED_SECONDS), shape=shape, rows=rows.sizes())
    plan = distributed.broadcast(_plan(job, survey, begun, is_four_bit(base)))
    if form := rows.renderer.format.images:
        plan = plan.model_copy(update={"image_size": form.size})
    events.write(Planned(plan=plan))
    if plan.shards > 1 and not job.shard:
        events.notice(f"The model does not fit one device, so it is sharded over {plan.shards}.")
    unasked = choose_optimizer(job.settings.model_copy(update={"lr": None}))
    if not begun and plan.optimizer != unasked:
        events.notice(
            f"With --lr, the optimizer is {plan.optimizer}. "
            f"--optimizer {unasked} takes the same rates, and usually learns faster."
        )
    if blocker := export_blocker(base):
        events.notice(
            f"{blocker} It can still be trained and chatted with, and exported with --converter auto or "
            "--quant none --merged."
        )
    loss_class: type[Loss] = resolve_name(
        f"tune_magics.worker.train.methods.{METHODS[job.settings.method].loss}"
    )
    rows = loss_class.prepared(run, rows, events)

    base = model_folder(job.model, events)
    if features := form and loading.image_features(job, form, events, run):
        # The processes of a machine each begin with their own share.
        images = list(rows.images)
        features.prepare([*images[distributed.local_rank :: job.devices], *images], events)
        loading.release_memory()
    events.phase("Loading the model")
    set_seed(job.settings.seed)
    shards = Shards(plan, config, job.trust_remote_code) if plan.shards > 1 else None
    sharding = shards.loading if shards else nullcontext
    bare = loading.load_weights(
        base, plan.device, plan.tuning, plan.precision, job.trust_remote_code, sharding
    )
    if features:
        show_images(bare, features)
    if start:
        fit_embeddings(bare, start)
    added = make_room(bare, rows.new_tokens)
    newest = checkpoints.newest_intact(run.checkpoints, events) if distributed.is_main else None
    scratch = tempfile.TemporaryDirectory(prefix="tune-magics-")
    checkpoint = distributed.broadcast_folder(newest, Path(scratch.name))
    token_rows = distributed.broadcast(
        _token_rows(run, bare, rows, added, plan, start, newest, events) if distributed.is_main else {}
    )
    model = make_trainable(bare, job.settings, plan, start, token_rows, checkpoint)
    if shards:
        shards.divide(bare)
        distributed = replace(distributed, catch_up=shards.catch_up)
    batching, reason = choose_batching(bare, sequences_of(rows.train[:2]), rows.longest)
    if reason:
        events.notice(f"This model is trained on padded rows, which is slower, because {reason}.")
    budget = TokenBudget(plan.token_budget, smallest_pass(survey, job.settings), bare, events)
    if not all(budget.economise() for _ in range(distributed.restarts)):
        raise MemoryError
    setup = Setup(job, plan, rows, model, bare, batching, budget, events, distributed, shards)

    # On a CPU, trying the largest batch costs as much as a step, so it is left out where memory is ample.
    tight = training_memory(survey, job.settings, plan).total > room(survey, plan) / 2
    try_largest = distributed.broadcast(tight or plan.device.kind != "cpu")
    with scratch:
        step, interrupted = run_loop(run, loss_class(setup), checkpoint, stop, try_largest)
    if distributed.is_main:
        save_result(run, model, base, rows, plan, shape, step, events, shards)
        # Later, one device alone could not load a model that had to be sharded.
        if (shards or plan.device.kind != "cpu") and not interrupted:
            record_for_export(run, model, rows, events)
    elif distributed.local_rank == 0:
        events.notice("This machine helped to train. The weights are on the one with --node-rank 0.")
    with suppress(OutOfStep):  # The weights are saved, and an export records what is missing.
        distributed.catch_up()
    return "stopped" if interrupted else "succeeded"


def _token_rows(
    run: RunFolder,
    bare: Any,
    rows: TrainingRows,
    added: list[int],
    plan: TrainPlan,
    start: Path | None,
    checkpoint: Path | None,
    events: EventWriter,
) -> TokenRows:
    """The rows of the embedding and the head that learn beside the adapter."""
    tokenizer = rows.renderer.tokenizer
    special = [*tokenizer.get_added_vocab().values(), *rows.renderer.stop_ids]
    found = untrained_rows(bare, sequences_of(rows.train), set(special).difference(added))
    whole = whole_layers(bare, run.job.settings, start)
    chosen: TokenRows = {}
    if plan.tuning != "full":
        best = checkpoints.best_weights(run)
        # What this run has saved must still load, even if a release that trained no rows saved it.
        saved = checkpoint or (best if is_intact(best) else None)
        wanted = joined(
            token_rows_of(start, bare) if start else {}, joined(found, rows_of_tokens(bare, added))
        )
        if start and adapted_vocabulary(start):
            if any(ids != [token] for token, ids in rows.new_tokens.items()):
                raise TuneError(
                    "The adapter to go on from has LoRA on its embedding or head, so no token can be added to it.",
                    "Run %tune export ADAPTER --quant none --merged, and give that folder as --model.",
                )
            return {}
        wanted = kept_apart({name: tokens for name, tokens in wanted.items() if name not in whole}, bare)
        chosen = token_rows_of(saved, bare) if saved else wanted
    if found:
        tokens = tokenizer.convert_ids_to_tokens(sorted(set().union(*found.values())))
        events.notice(
            f"The base model was never trained on these tokens of its template: {' '.join(tokens)}. "
            + (
                "Their embeddings are trained too, so that it can learn to write them and to stop."
                if chosen or whole or plan.tuning == "full"
                else "This run began without training them, so it may never learn to stop. Add --fresh to train them."
            )
        )
    return chosen


def _plan(job: TrainRequest, survey: Survey, begun: TrainPlan | None, four_bit: bool) -> TrainPlan:
    settings = job.settings
    if four_bit and settings.tuning != "qlora":
        raise TuneError(
            f"{job.model.public_name} is stored in 4 bits, so it can only be trained with QLoRA.",
            "Give --tuning qlora, or the 16-bit model that it was made from.",
        )
    if begun:
        settings = settings.model_copy(update={"tuning": begun.tuning, "optimizer": begun.optimizer})
    spread = Spread(job.devices, job.cluster.nnodes, job.shard)
    plan = with_optimization(plan_run(settings, survey, spread), settings, begun)
    require_fit(survey, settings, plan, spread)
    if plan.tuning == "qlora" and not loading.has_bitsandbytes():
        raise TuneError(
            "QLoRA needs bitsandbytes, which is not installed.", "Install it, or use --tuning lora."
        )
    if "bitsandbytes" in OPTIMIZERS[plan.optimizer].implementation and not loading.has_bitsandbytes():
        raise TuneError(
            f"--optimizer {plan.optimizer} needs bitsandbytes, which is not installed.",
            "Install it, or use adamw.",
        )
    if (settings.patience or settings.keeps_best or settings.val_every) and not plan.val_rows:
        raise TuneError(
            "--val-every, --patience and --keep best go by validation loss, and no row is held out.",
            "Add --val 0.1, or a file.",
        )
    return plan.model_copy(update={"seconds": run_seconds(survey, settings, plan)})
