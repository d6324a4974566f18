"""Follows the Trainer step by step: logs events, and decides when to validate, save and stop."""

import math
import time
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from tune_magics.errors import TuneError
from tune_magics.specs.events import Step, Validated
from tune_magics.specs.jobs import TrainJob
from tune_magics.specs.plan import TrainPlan
from tune_magics.store import checkpoints
from tune_magics.store.events import EventWriter
from tune_magics.worker.stopping import StopRequest

CHECKPOINT_SECONDS = 300
BAD_STEPS_TOLERATED = 2
VALIDATIONS = 10


class Conductor(TrainerCallback):
    def __init__(
        self, job: TrainJob, plan: TrainPlan, events: EventWriter, stop: StopRequest, elapsed_before: float
    ) -> None:
        self._job, self._plan, self._events, self._stop = job, plan, events, stop
        self._elapsed_before = elapsed_before
        self._clock_start: float | None = None
        self._saved_at = elapsed_before
        self._validated_at = (0, 0.0)
        self._bad_steps = 0
        self.stopped_early = False

    @property
    def elapsed(self) -> float:
        return self._elapsed_before + (
            0 if self._clock_start is None else time.monotonic() - self._clock_start
        )

    def progress(self, step: int) -> float:
        by_steps = step / self._plan.steps if self._plan.steps else 0.0
        minutes = self._job.settings.minutes
        return min(1.0, max(by_steps, self.elapsed / (60 * minutes) if minutes else 0.0))

    def lr_factor(self, step: int) -> float:
        """Warm up over 5% of the steps, then fall in a straight line to zero at the end."""
        warm_up = min(max(self._plan.steps // 20, 1), 100) if self._plan.steps else 5
        return min((step + 1) / warm_up, 1.0) * (1 - self.progress(step))

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._events.phase("Measuring the loss before training" if args.eval_on_start else "Training")

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._clock_start is None:
            self._stop.defer()
            self._clock_start = time.monotonic()
            self._validated_at = (state.global_step, self.progress(state.global_step))
            self._events.phase("Training")

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step, progress = state.global_step, self.progress(state.global_step)
        finished = progress >= 1
        self.stopped_early = self._stop.requested and not finished
        every = self._job.checkpoint_every
        due = self.elapsed - self._saved_at >= CHECKPOINT_SECONDS or bool(every and step % every == 0)
        control.should_training_stop = finished or self.stopped_early
        control.should_save = self.stopped_early or (due and not finished)
        control.should_evaluate = self._plan.val_rows > 0 and (
            finished or self._validation_due(step, progress)
        )

    def _validation_due(self, step: int, progress: float) -> bool:
        last_step, last_progress = self._validated_at
        # Validating a row costs under half of training on it, so this holds validation near a tenth of the time.
        affordable = (step - last_step) * self._job.settings.batch_size >= 4 * self._plan.val_rows
        return affordable and progress - last_progress >= 1 / VALIDATIONS - 1e-9 and not self.stopped_early

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" not in logs:
            return
        self._events.write(
            Step(
                step=state.global_step,
                loss=logs["loss"],
                lr=logs["learning_rate"],
                grad_norm=logs["grad_norm"],
                epoch=state.epoch,
                tokens=int(logs["tokens"]),
                elapsed=self.elapsed,
                progress=self.progress(state.global_step),
            )
        )
        # In fp16 an infinite gradient is routine: the scaler skips that step and lowers its scale.
        healthy = math.isfinite(logs["loss"]) and (args.fp16 or math.isfinite(logs["grad_norm"]))
        self._bad_steps = 0 if healthy else self._bad_steps + 1
        if self._bad_steps > (BAD_STEPS_TOLERATED if args.fp16 and not control.should_training_stop else 0):
            raise TuneError(
                f"The loss or its gradient stopped being a finite number at step {state.global_step}.",
                "This model probably overflows in fp16. Add --precision fp32."
                if args.fp16
                else f"Lower --lr (it was {self._plan.lr:g}). If it happens at step 1, the model's weights are damaged.",
            )

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **_: Any) -> None:
        self._validated_at = (state.global_step, self.progress(state.global_step))
        self._events.write(Validated(step=state.global_step, loss=metrics["eval_loss"]))

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        checkpoints.seal(Path(args.output_dir) / f"checkpoint-{state.global_step}")
        self._saved_at = self.elapsed
