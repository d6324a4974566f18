"""What the sidebar says about one run."""

import math
from dataclasses import dataclass, field
from statistics import fmean

from tune_magics import units
from tune_magics.errors import TuneError
from tune_magics.specs.events import Status, Step
from tune_magics.specs.jobs import TrainJob
from tune_magics.store.runs import RunFolder

SPARKLINE_POINTS = 48
PACE_STEPS = 20


@dataclass
class Summary:
    name: str
    status: Status
    subject: str = ""
    activity: str = ""
    progress: float | None = None
    """Of training; None while the worker is busy with something else."""
    time: str = ""
    losses: list[tuple[str, str]] = field(default_factory=list)
    curve: list[float] = field(default_factory=list)
    problem: str = ""


def summarise(run: RunFolder) -> Summary:
    try:
        job = run.read_job()
    except TuneError as error:
        return Summary(run.id, run.status, problem=str(error))
    if not isinstance(job, TrainJob):
        return Summary(run.id, "failed", problem="This folder does not hold a training run.")
    status, history = run.status, run.history
    model = job.model.public_name.rpartition("/")[2]  # The sidebar is narrow.
    summary = Summary(job.name, status, subject=f"{model} on {job.data}")
    if status == "failed":
        summary.problem = str(run.failure())
    if steps := history.steps:
        planned = f" of {history.plan.steps:,}" if history.plan and history.plan.steps else ""
        summary.activity = f"Step {steps[-1].step:,}{planned}"
        summary.progress = steps[-1].progress
        summary.time = _time_left(steps) if status == "running" else units.duration(steps[-1].elapsed)
        summary.curve = _sparkline(steps)
        settled = steps[-min(10, math.ceil(len(steps) / 10)) :]
        summary.losses.append(("Loss", f"{fmean(step.loss for step in settled):.3f}"))
    if history.validations:
        summary.losses.append(("Validation", f"{history.validations[-1].loss:.3f}"))
    phase = history.phase.label if history.phase else "Starting"
    if status == "running" and not (steps and phase == "Training"):
        summary.activity = phase
    return summary


def _time_left(steps: list[Step]) -> str:
    earlier, now = steps[-PACE_STEPS:][0], steps[-1]
    if (gained := now.progress - earlier.progress) <= 0:
        return ""
    return f"{units.duration((now.elapsed - earlier.elapsed) / gained * (1 - now.progress))} left"


def _sparkline(steps: list[Step]) -> list[float]:
    losses = [step.loss for step in steps if math.isfinite(step.loss)]  # JSON has no NaN.
    width = math.ceil(len(losses) / SPARKLINE_POINTS) or 1
    return [round(fmean(losses[start : start + width]), 4) for start in range(0, len(losses), width)]
