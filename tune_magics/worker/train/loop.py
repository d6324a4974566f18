"""The training loop: rows, passes, backward, step, validate, save.

A step's rows and random numbers follow from its number, so a checkpoint needs only weights and optimizer state.
"""

import math
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from tune_magics.errors import TuneError
from tune_magics.records.events import TRAINING, Began, Step, Validated
from tune_magics.records.models import TrainPlan
from tune_magics.store import mirror
from tune_magics.store.checkpoints import step_of
from tune_magics.store.runs import RunFolder
from tune_magics.worker.loading import peak_memory
from tune_magics.worker.process import Stop
from tune_magics.worker.text.image_tokens import text_ids
from tune_magics.worker.text.rendering import TokenSequence
from tune_magics.worker.train.adapters import restore_weights
from tune_magics.worker.train.checkpoints import BestWeights, load_checkpoint, save_checkpoint
from tune_magics.worker.train.loss import Batch, Loss, Setup
from tune_magics.worker.train.optimizers import make_optimizer, set_lr
from tune_magics.worker.train.probes import Probes
from tune_magics.worker.train.rows import TrainingRow
from tune_magics.worker.train.schedule import Schedule
from tune_magics.worker.train.trackers import Trackers

# In fp16, a few rows can overflow a model that is otherwise sound.
FP16_SKIPS_IN_A_ROW = 2


def run_loop(
    run: RunFolder, loss: Loss, checkpoint: Path | None, stop: Stop, try_largest: bool
) -> tuple[int, bool]:
    """Leave the model with the weights to keep. Returns their step, and whether training was interrupted."""
    setup = loss.setup
    job, plan, events, distributed = setup.job, setup.plan, setup.events, setup.distributed
    schedule = distributed.broadcast(
        Schedule(job, plan, step_of(checkpoint) if checkpoint else 0, run.history)
    )
    steps_per_epoch = math.ceil(len(setup.rows.train) / job.settings.batch_size)
    best, probes, trackers = BestWeights(run, setup), Probes(setup), Trackers(run, setup)
    interrupted, skipped = False, 0

    def stop_requested() -> bool:
        """All processes stop if any was asked to."""
        return not schedule.finished and bool(distributed.total(stop.requested)[0])

    def validate() -> None:
        """A stop cuts it short. It is then done when the run resumes."""
        measures = learner.evaluate(
            setup.rows.val, lambda: schedule.step > 0 and stop.requested and not schedule.finished
        )
        if schedule.step and stop_requested():
            return
        point = Validated(step=schedule.step, loss=measures.pop("loss"), measures=measures)
        schedule.add_validation(point)
        events.write(point)
        trackers.validated(point)
        best.consider(point)

    with accelerating(plan) as accelerator:
        learner = Learner(loss, accelerator)
        if checkpoint:
            load_checkpoint(checkpoint, setup, learner.optimizer, accelerator.scaler)
            events.notice(f"Resumed from step {schedule.step}.")
        trainable = sum(weight.numel() for weight in setup.model.parameters() if weight.requires_grad)
        events.write(Began(step=schedule.step, packed=setup.batching.packed, trainable_parameters=trainable))

        with setup.batching.active():
            if try_largest and not schedule.finished:
                events.phase("Trying the largest batch")
                learner.try_largest_step()
            trackers.begin(schedule.step, learner.optimizer)
            if not checkpoint:
                events.phase("Measuring the model before training")
                with accelerator.autocast():
                    probes.ask(0)
                if setup.rows.val:
                    validate()
            elif schedule.validation_due:
                validate()

            stop.defer()
            events.phase(TRAINING)
            clock_start = time.monotonic() - schedule.elapsed
            while not (schedule.finished or interrupted):
                epoch, place = divmod(schedule.step, steps_per_epoch)
                order = _shuffled(len(setup.rows.train), job.settings.seed, epoch)
                chosen = order[place * job.settings.batch_size : (place + 1) * job.settings.batch_size]
                batch = learner.batch([setup.rows.train[index] for index in chosen], schedule.step)
                lr = schedule.lr
                measures, grad_norm = learner.step(batch, schedule.step, lr)

                # All processes go by the main one's clock.
                schedule.advance(*distributed.total((time.monotonic() - clock_start) * distributed.is_main))
                interrupted = stop_requested()
                step = Step(
                    step=schedule.step,
                    loss=measures.pop("loss"),
                    lr=lr,
                    grad_norm=grad_norm,
                    epoch=schedule.step / steps_per_epoch,
                    tokens=batch.tokens,
                    elapsed=schedule.elapsed,
                    progress=schedule.progress,
                    memory_bytes=peak_memory(plan.device),
                    measures=measures,
                )
                events.write(step)
                trackers.stepped(step)
                skipped = 0 if math.isfinite(step.loss + grad_norm) else skipped + 1
                if skipped:
                    _tolerate_skip(setup, step, skipped, is_last=schedule.finished or interrupted)

                if schedule.validation_due and not interrupted:
                    validate()
                    interrupted = stop_requested()
                if schedule.finished and schedule.progress < 1:
                    events.notice(
                        f"Stopped early at step {step.step:,}, because the validation loss had stopped falling."
                    )
                is_last = schedule.finished or interrupted
                if schedule.finished or (probes.due(step.step) and not interrupted):
                    with accelerator.autocast():
                        probes.ask(step.step, batch.samples)
                if distributed.is_main and (is_last or schedule.checkpoint_due):
                    save_checkpoint(run, step.step, setup, learner.optimizer, accelerator.scaler)
                    schedule.saved_at = schedule.elapsed
                    trackers.saved()
                    if not is_last:  # After the last step, the worker mirrors the whole run.
                        mirror.try_push(run, events)
        trackers.end()
        distributed.catch_up()  # The last checkpoint may need every process's moments.
        learner.optimizer.state.clear()  # Room for recording the reference.

    better = None if interrupted else best.to_end_with(schedule.step, schedule.validations)
    folder = best.folder if better else None
    with tempfile.TemporaryDirectory(prefix="tune-magics-") as scratch:
        if setup.shards:
            folder = distributed.broadcast_folder(folder, Path(scratch))
        if folder:
            restore_weights(setup.model, folder, setup.shards)
    return better.step if better else schedule.step, interrupted


class Learner:
    """Takes a loss's batches through the model: with an optimizer step, or without gradients."""

    def __init__(self, loss: Loss, accelerator: Any) -> None:
        self._loss, self._setup, self._accelerator = loss, loss.setup, accelerator
        self.optimizer = accelerator.prepare_optimizer(
            make_optimizer(loss.setup.model, loss.setup.plan, loss.setup.shards), device_placement=False
        )
        if shards := loss.setup.shards:
            shards.optimizer, shards.idle_pass = self.optimizer, self._idle_pass

    def batch(self, rows: Sequence[TrainingRow], step: int) -> Batch:
        self._setup.model.train()
        self._seed(step)
        self._loss.step = step
        with torch.no_grad(), self._accelerator.autocast():
            return self._loss.batch(rows)

    def step(self, batch: Batch, step: int, lr: float) -> tuple[dict[str, float], float]:
        """The loss with the method's measures, and the gradient's norm. If either is not finite, nothing changes."""
        setup, scaler = self._setup, self._accelerator.scaler
        while True:
            measures = self._total(batch, setup.budget.fit(lambda: self._backward(batch, step)))
            setup.distributed.add_up_gradients(setup.learning)
            grad_norm = self._clip_gradients()
            overflowed = scaler and math.isfinite(measures["loss"]) and not math.isfinite(grad_norm)
            if not overflowed or scaler.get_scale() <= 1:
                break
            # The scaler itself would skip the step, and a run could skip them all. So it is done again.
            scaler.update(scaler.get_scale() / 2)

        if math.isfinite(measures["loss"] + grad_norm):
            set_lr(self.optimizer, lr)
            self.optimizer.step()
        elif scaler:
            scaler.update(scaler.get_scale())
        self.optimizer.zero_grad()
        return measures, grad_norm

    def _clip_gradients(self) -> float:
        """Returns their norm before that."""
        setup, most = self._setup, self._setup.plan.clip or math.inf
        if not (setup.shards and (parts := setup.shards.learning)):
            return self._accelerator.clip_grad_norm_(setup.learning, most).item()
        self._accelerator.unscale_gradients()
        whole, own = (
            get_total_norm([weight.grad for weight in weights if weight.grad is not None]).item()
            for weights in (setup.learning, parts)
        )
        norm = math.sqrt(whole**2 + setup.distributed.total(own**2)[0])
        clip_grads_with_norm_([*setup.learning, *parts], most, torch.tensor(norm))
        return norm

    def try_largest_step(self) -> None:
        """Run out of memory now, if ever, and not an hour in."""
        rows = sorted(self._setup.rows.train, key=lambda row: max(len(part.ids) for part in row.sequences))
        batch = self.batch(rows[-self._setup.job.settings.batch_size :], 0)
        self._setup.budget.fit(lambda: self._backward(batch, 0, most_passes=2))
        self.optimizer.zero_grad()

    def evaluate(self, rows: Sequence[TrainingRow], give_up: Callable[[], bool] = bool) -> dict[str, float]:
        budget = self._setup.budget
        self._setup.model.eval()
        with torch.no_grad(), self._accelerator.autocast():
            batch = self._loss.validation_batch(rows)
            own = budget.fit(
                lambda: _added(one_pass() for one_pass in batch.passes(budget.tokens) if not give_up())
            )
        return self._total(batch, own)

    def _backward(self, batch: Batch, step: int, most_passes: int | None = None) -> dict[str, float]:
        self.optimizer.zero_grad()  # A try that ran out of memory or overflowed leaves gradients behind.
        self._seed(step)
        found, shards = [], self._setup.shards
        if shards:
            shards.forget_gradients()
        for one_pass in batch.passes(self._setup.budget.tokens)[:most_passes] or [self._empty_pass]:
            with self._accelerator.autocast():
                terms = one_pass()
            self._accelerator.backward(terms["loss"])
            if shards:
                shards.after_backward()
            found.append({name: term.detach() for name, term in terms.items()})
        if shards:
            shards.catch_up()
            shards.take_gradients()
        return _added(found)

    def _idle_pass(self) -> None:
        batching, ids = self._setup.batching, text_ids(self._setup.rows.train[0].sequences[0].ids)
        [one_pass] = batching.passes([TokenSequence.of(ids[:1], ids[-1:])], 2)
        with self._accelerator.autocast():
            loss = batching.summed_loss(self._setup.model, one_pass)
        self._accelerator.backward(loss * 0)

    def _empty_pass(self) -> dict[str, torch.Tensor]:
        """The fp16 scaler needs gradients, even in a step with nothing to learn."""
        return {"loss": torch.stack([weight.sum() for weight in self._setup.learning]).sum() * 0}

    def _total(self, batch: Batch, own: dict[str, float]) -> dict[str, float]:
        return _added([*self._setup.distributed.gather(own), batch.known])

    def _seed(self, step: int) -> None:
        seed, rank = self._setup.job.settings.seed, self._setup.distributed.rank
        torch.manual_seed(random.Random(f"{seed} {step} {rank}").getrandbits(63))


@contextmanager
def accelerating(plan: TrainPlan) -> Iterator[Any]:
    """Accelerate keeps its settings in singletons, and would refuse another precision later in this process."""

    def forget() -> None:
        AcceleratorState._reset_state(reset_partial_state=True)  # noqa: SLF001
        GradientState._reset_state()  # noqa: SLF001

    forget()
    try:
        precision = "no" if plan.precision == "fp32" else plan.precision
        yield Accelerator(cpu=plan.device.kind == "cpu", mixed_precision=precision)
    finally:
        forget()


def _tolerate_skip(setup: Setup, step: Step, in_a_row: int, is_last: bool) -> None:
    fp16 = setup.plan.precision == "fp16"
    # A finite loss whose gradient is not has already been tried at every scale.
    if not fp16 or is_last or in_a_row > FP16_SKIPS_IN_A_ROW or math.isfinite(step.loss):
        raise TuneError(
            f"The loss or its gradient stopped being a finite number at step {step.step}.",
            "This model probably overflows in fp16. Add --precision fp32."
            if fp16
            else f"Lower --lr (it was {setup.plan.lr:g}). If it happens at step 1, the model's weights are damaged.",
        )
    setup.events.notice("Steps whose loss overflowed in fp16 were skipped. --precision fp32 avoids that.")


def _added(parts: Iterable[dict[str, Any]]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for part in parts:
        for name, value in part.items():
            totals[name] += float(value)
    return dict(totals)


@lru_cache(maxsize=1)
def _shuffled(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed} {epoch}").sample(range(count), count)
