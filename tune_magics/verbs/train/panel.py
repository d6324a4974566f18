"""The train panel: a run's figures, probe answers and health, and how they reach the page.

A cell that waits pushes its updates. Otherwise the browser asks for them.
"""

import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from statistics import fmean, median
from typing import Any

from tune_magics import units
from tune_magics.display.live import JobView, Live, Moment, Probe, phase_fields
from tune_magics.display.markup import as_page, fragment, present
from tune_magics.display.plots import (
    last_step,
    lead_title,
    measure_title,
    packed,
    spread,
    train_plots,
    validation,
)
from tune_magics.display.slots import DIVERTED, Slot, display_mode
from tune_magics.errors import TuneError
from tune_magics.jobs.runner import request_stop
from tune_magics.planning.methods import METHODS
from tune_magics.records.events import Probed, Step, Validated
from tune_magics.records.jobs import Method, TrainRequest, TrainSettings
from tune_magics.store.events import History
from tune_magics.store.runs import RunFolder
from tune_magics.store.summaries import RECENT_STEPS, Summary, summarise
from tune_magics.verbs.train.recipe import line_to_go_on

OUTLINE_POINTS = 300
OUTLINE_SECONDS = 10
TWIN_SECONDS = 20
LOG_BYTES = 8000
STOPPING = "Saving and stopping."

TUNING_NAMES = {"lora": "LoRA", "qlora": "QLoRA (NF4)", "dora": "DoRA", "full": "Full fine-tuning"}

MOST_MOMENTS = 12
MOST_PROMPTS = 8

STEPS_TO_JUDGE = 30
LONGEST_WINDOW = 200
NEARLY_PERFECT = 0.1
STILL_FALLING = 0.1


class Follower:
    """Shows a run from the cell that waits for it, in the way that suits the host."""

    def __init__(self, live: Live) -> None:
        self._live = live
        self._feed: RunFeed | None = None
        self._reader: RunFolder | None = None

    def draw(self, run: RunFolder, remarks: Sequence[str]) -> None:
        if display_mode() != "widget":
            # The canvas asks for the plots from another thread, so they have a reader of their own.
            reader = self._reader = self._reader or RunFolder(run.path)
            view = run_view(run, remarks)
            if view.status == "running":
                view = replace(
                    view, hint=STOPPING if run.stop_file.exists() else "Interrupt to save and stop."
                )
            self._live.update(
                replace(view, hint="") if DIVERTED.get() else view, lambda: static_values(reader, view)
            )
        elif self._feed is None:
            self._feed = RunFeed(run, partial(request_stop, run), self._live.slot, remarks, pushed=True)
            self._feed.show()
        else:
            self._feed.refresh()

    def finish(self, run: RunFolder) -> None:
        view = run_view(run)
        if self._feed is not None:
            # The widget stays open: a page that was away shows it, and then asks for the result.
            self._feed.refresh()
            if view.status == "running":
                self._feed.widget.pushed = False
                self._live.release()
                return
        # The cell raises a failure itself.
        self._live.finish("job", **static_values(run, replace(self._live.unprinted(view), error="")))


class RunFeed:
    """Keeps a train widget up to date, sending each step once."""

    def __init__(
        self, run: RunFolder, stop: Callable[[], None], slot: Slot, remarks: Sequence[str], pushed: bool
    ) -> None:
        from tune_magics.display.widgets import TrainWidget

        # Requests can arrive on another thread than the cell's, so the feed reads the log for itself.
        self._run, self._lock = RunFolder(run.path), threading.RLock()
        self._stop, self._slot, self._remarks = stop, slot, remarks
        self._sent, self._began = 0, self._run.history.began
        self._heard, self._outlined = False, float("-inf")
        self._twin_due = time.monotonic() + TWIN_SECONDS / 4
        self.widget = TrainWidget(self._respond, pushed=pushed, lead=lead_title(run.job.settings.method))
        self.refresh()

    def show(self) -> None:
        page = as_page("job", "train", view=run_view(self._run, self._remarks), plots=[], log="")
        self._slot.show(self.widget, page)

    def refresh(self) -> None:
        with self._lock:
            view = run_view(self._run, self._remarks)
            history = self._run.history
            running = view.status == "running"
            stage = "stopping" if self._run.stop_file.exists() else "running"
            state = {
                "status_html": fragment("job_status.html", view=view),
                "notices_html": fragment("job_notices.html", view=view),
                "probes_html": fragment("probes.html", view=view),
                "details_html": fragment(
                    "job_details.html", view=replace(view, hint="") if running else view
                ),
                "log": log_tail(self._run),
                "validation": validation(history),
                "last_step": last_step(history),
                "stage": stage if running else "ended",
            }
            self.widget.update(**state, **self._new_points())
            if running and time.monotonic() > self._twin_due:  # Its plots are slow to draw.
                self._slot.keep(as_page("job", "train", **static_values(self._run, replace(view, hint=""))))
                self._twin_due = time.monotonic() + TWIN_SECONDS

    def _new_points(self) -> dict[str, Any]:
        history, state = self._run.history, {}
        steps, rewound = history.steps, False
        if history.began is not self._began and history.began:  # A resumed run takes back its unsaved steps.
            self._began = history.began
            kept = sum(step.step <= history.began.step for step in steps)
            self._sent, rewound = min(self._sent, kept), kept < self._sent
        if self._sent < len(steps) or rewound:
            state["points"] = packed(steps, range(self._sent, len(steps)))
            self._sent = len(steps)
        # A page that missed points asks for them. If its requests cannot reach the kernel, it draws this outline.
        if steps and not self._heard and time.monotonic() - self._outlined > OUTLINE_SECONDS:
            state["outline"] = packed(steps, spread(len(steps), OUTLINE_POINTS))
            self._outlined = time.monotonic()
        return state

    def _respond(self, request: dict[str, Any]) -> None:
        with self._lock:
            self._heard = True
            if request["type"] == "stop" and self._run.status == "running":
                with suppress(TuneError):  # A target that cannot stop a job says so in the run's notices.
                    self._stop()
            already_sent, had_ended = self._sent, self.widget.stage == "ended"
            self.refresh()
            if (have := request.get("have", already_sent)) < already_sent:
                self.widget.points = packed(self._run.history.steps, range(have, self._sent))
                self.widget.send_state("points")  # Even if the last page to ask was sent the same.
            if self.widget.stage == "ended" and not had_ended and not self.widget.pushed:
                present("job", "train", self._slot, **static_values(self._run, run_view(self._run)))


def run_view(run: RunFolder, remarks: Sequence[str] = ()) -> JobView:
    view = train_view(summarise(run, run.job, curves=False))
    return replace(view, notices=[*remarks, *view.notices])


def static_values(run: RunFolder, view: JobView) -> dict[str, Any]:
    """What the `job` template needs."""
    drawn = run.history.steps and display_mode() != "text"
    return {
        "view": view,
        "plots": train_plots(run.history, lead_title(run.job.settings.method)) if drawn else [],
        "log": log_tail(run) if view.status in ("running", "failed") else "",
    }


def log_tail(run: RunFolder) -> str:
    try:
        with run.log_file.open("rb") as log:
            log.seek(max(0, run.log_file.stat().st_size - LOG_BYTES))
            text = log.read().decode(errors="replace")
    except OSError:
        return ""
    # A progress bar rewrites its line, and only its last state is worth reading.
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n")).strip()


def train_view(run: Summary) -> JobView:
    job, status, history, last = run.job, run.status, run.folder.history, run.figures.last
    fields = phase_fields(history.phase)
    if last and (status != "running" or history.is_training):
        fields = {"activity": run.progress_in_words, "fraction": last.progress, "stepping": True}
    elif status != "running":
        fields = {"activity": "No step was taken", "fraction": 0.0}
    hints = {
        "running": "It trains in the background. run.wait() follows it, and %tune stop saves and stops it.",
        "succeeded": "Next: %tune eval, %tune export or %tune chat.",
    }
    can_resume = last or status != "failed"
    return JobView(
        verb="train",
        title=str(run.label),
        subtitle=", ".join(
            filter(None, [run.label.stage, f"{job.model.public_name} on {job.data}", run.folder.id])
        ),
        status=status,
        stats=_stats(run),
        settings=_settings(job, history),
        notices=[*history.notices, *health_notices(history, job.settings.method), *_still_improving(run)],
        error=str(run.folder.failure()) if status == "failed" else "",
        probes=probes_of(history.probes),
        hint=hints.get(status, "The same train command resumes this run." if can_resume else ""),
        **fields,
    )


def _stats(run: Summary) -> list[tuple[str, str]]:
    figures = run.figures
    if (last := figures.last) is None:
        expected = run.status == "running" and figures.plan and figures.plan.seconds
        return [("Expected time", f"about {units.duration(expected)}")] if expected else []
    recent = run.folder.history.steps[-RECENT_STEPS - 1 :]
    measured = {"loss": figures.loss, **figures.measures}
    if point := figures.validated:
        measured |= {
            f"validation {name}": value for name, value in {"loss": point.loss, **point.measures}.items()
        }
    hidden = ("loss", "validation loss") if METHODS[run.job.settings.method].samples else ()
    stats = [(measure_title(name), f"{value:.3f}") for name, value in measured.items() if name not in hidden]
    stats += [("Epoch", f"{last.epoch:.2f}"), ("Time", units.duration(last.elapsed))]
    seconds = last.elapsed - recent[0].elapsed
    if seconds > 0:
        stats.append(("Tokens/s", f"{sum(step.tokens for step in recent[1:]) / seconds:,.0f}"))
    if last.memory_bytes:
        stats.append(("Memory", units.size(last.memory_bytes)))
    if figures.seconds_left is not None:
        stats.append(("Time left", units.duration(figures.seconds_left)))
    return stats


def _settings(job: TrainRequest, history: History) -> list[tuple[str, str]]:
    plan, asked = history.plan, job.settings
    if plan is None:
        return []
    tuning = TUNING_NAMES[plan.tuning] + ("" if plan.tuning == "full" else f", rank {asked.rank}")
    if asked.method != TrainSettings().method:
        tuning = f"{asked.method}, {tuning}"
    limits = [f"{asked.minutes:g} min"] if asked.minutes else []
    if plan.steps:
        epochs = plan.steps / math.ceil(plan.train_rows / asked.batch_size)
        limits.append(f"{units.count(plan.steps, 'step')} ({epochs:.3g} epoch{'' if epochs == 1 else 's'})")
    settings = [
        ("Tuning", tuning),
        (
            "Device",
            f"{plan.device.name}, {plan.precision}"
            + (", activation checkpointing" if plan.checkpointing else "")
            + (f", sharded over {plan.shards} devices" if plan.shards > 1 else ""),
        ),
        (
            "Schedule",
            f"{' or '.join(limits)}, batches of {asked.batch_size}, {plan.optimizer}, learning rate {plan.lr:g}",
        ),
        (
            "Rows",
            f"{plan.train_rows:,} to train, {plan.val_rows:,} held out, up to {plan.max_length:,} tokens",
        ),
    ]
    if began := history.began:
        layout = "shared prompts are computed once" if began.packed else "rows are padded"
        settings.append(("Work", f"{began.trainable_parameters:,} weights learn; {layout}"))
    return settings


def health_notices(history: History, method: Method) -> list[str]:
    if METHODS[method].samples or not history.steps:
        return []  # GRPO's loss is relative to each group of answers, and says nothing about progress.
    steps = history.steps
    points = [point for point in history.validations if math.isfinite(point.loss)]
    ends_with_best = (history.saved_step or math.inf) < steps[-1].step and history.ended is not None
    lr = f" (it is {history.plan.lr:g})" if history.plan else ""
    notice = (
        _diverging(steps, lr)
        or (None if ends_with_best else _overfitting(steps, points))
        or _not_learning(steps, points, lr)
    )
    return [notice] if notice else []


def _still_improving(run: Summary) -> list[str]:
    """A falling learning rate lowers any run's loss at its end, so the rows must also not be known by heart yet."""
    history, last = run.folder.history, run.figures.validated
    if run.status != "succeeded" or not last or not METHODS[run.job.settings.method].imitates:
        return []
    earlier = [point for point in history.validations if 0 < point.step <= 0.7 * last.step]
    if not earlier or last.step != history.steps[-1].step or last.loss < NEARLY_PERFECT:
        return []
    if not last.loss < (1 - STILL_FALLING) * earlier[-1].loss or (run.figures.loss or 0) < last.loss / 2:
        return []
    return [
        f"The run was still improving: its validation loss fell from {earlier[-1].loss:.3f} at step "
        f"{earlier[-1].step:,} to {last.loss:.3f}. To train on from here: {line_to_go_on(run.folder)}"
    ]


def _diverging(steps: Sequence[Step], lr: str) -> str | None:
    if len(steps) < 10:
        return None
    # Medians, so that one hard batch raises no alarm.
    now = median(_losses(steps, len(steps)))
    earlier = [median(_losses(steps, len(steps) * tenth // 10)) for tenth in range(1, 10)]
    if now > 1.5 * min(earlier) + 0.5 and now > 0.9 * earlier[0]:
        return f"Training is diverging: the loss has climbed far above its best. Train again with a lower --lr{lr}."
    return None


def _losses(steps: Sequence[Step], end: int) -> list[float]:
    """The losses of a tenth of the run, ending at index `end`, or starting at 0 if that is too early."""
    size = min(max(len(steps) // 10, 5), LONGEST_WINDOW)
    start = max(end - size, 0)
    return [step.loss for step in steps[start : start + size] if math.isfinite(step.loss)] or [math.nan]


def _overfitting(steps: Sequence[Step], points: Sequence[Validated]) -> str | None:
    if not points:
        return None
    best = min(points, key=lambda point: point.loss)
    since = [point.loss for point in points if point.step > best.step]
    more_right = points[-1].measures.get("exact_match", 0) > best.measures.get("exact_match", 0)
    if len(since) < 2 or min(since[-2:]) < 1.05 * best.loss + 0.02 or more_right:
        return None
    if not fmean(_losses(steps, len(steps))) < fmean(_losses(steps, best.step)):
        return None
    fewer = f"Train again with --max-steps {best.step}, or" if best.step else "Lower --lr, or"
    return (
        f"Overfitting since step {best.step:,}: the validation loss has risen from its best of {best.loss:.3f} "
        f"while the training loss fell. {fewer} add more rows."
    )


def _not_learning(steps: Sequence[Step], points: Sequence[Validated], lr: str) -> str | None:
    if len(steps) < STEPS_TO_JUDGE or (steps[-1].progress < 0.3 and len(steps) < 10 * STEPS_TO_JUDGE):
        return None
    first, last = _losses(steps, 0), _losses(steps, len(steps))
    if not median(last) >= NEARLY_PERFECT:
        return None
    noise = math.hypot(_error_of_median(first), _error_of_median(last))
    training_fell = median(first) - median(last) > max(noise, 0.02 * median(first))
    if training_fell or (len(points) > 1 and points[-1].loss < 0.98 * points[0].loss):
        return None
    return (
        f"The model is not learning: the loss is about where it started. Try a higher --lr{lr}, "
        "and see with %tune check --model that the answers get loss."
    )


def _error_of_median(losses: list[float]) -> float:
    middle = median(losses)
    return 1.86 * median(abs(loss - middle) for loss in losses) / math.sqrt(len(losses))


def probes_of(events: Sequence[Probed]) -> list[Probe]:
    """One for each of the latest prompts. Where prompts change at every step, each has only that moment."""
    if not events:
        return []
    shown = [events[index] for index in spread(len(events), MOST_MOMENTS)]
    return [
        Probe(
            [
                Moment(event.step, event.samples[place])
                for event in shown
                if place < len(event.samples) and event.samples[place].prompt == sample.prompt
            ]
        )
        for place, sample in enumerate(events[-1].samples[:MOST_PROMPTS])
    ]
