"""What there is to say about a job at this moment, for any kind of display."""

import math
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from tune_magics import units
from tune_magics.panels.curves import measure_title, validation
from tune_magics.panels.health import health_notices
from tune_magics.panels.probes import Probe, probes_of
from tune_magics.specs.events import Phase, Status
from tune_magics.specs.jobs import TrainJob
from tune_magics.store.events import History

RECENT_STEPS = 20
TUNING_NAMES = {"lora": "LoRA", "qlora": "QLoRA (NF4)", "dora": "DoRA", "full": "Full fine-tuning"}


@dataclass(frozen=True)
class JobView:
    verb: str
    title: str
    subtitle: str = ""
    status: Status = "running"
    activity: str = "Starting"
    fraction: float | None = None
    stats: list[tuple[str, str]] = field(default_factory=list)
    settings: list[tuple[str, str]] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)
    hint: str = ""


def phase_fields(phase: Phase | None) -> dict[str, Any]:
    if phase is None:
        return {}
    return {
        "activity": phase.label,
        "fraction": min((phase.done or 0) / phase.total, 1) if phase.total else None,
    }


def train_view(run_id: str, job: TrainJob, history: History, status: Status) -> JobView:
    fields = phase_fields(history.phase)
    last = history.steps[-1] if history.steps else None
    if last and (status != "running" or fields.get("activity") == "Training"):
        total = f" of {history.plan.steps:,}" if history.plan and history.plan.steps else ""
        fields = {"activity": f"Step {last.step:,}{total}", "fraction": last.progress}
    elif status != "running":
        fields = {"activity": "No step was taken", "fraction": 0.0}
    hints = {
        "running": "It trains in the background. run.wait() follows it, and %tune stop saves and stops it.",
        "succeeded": "Next: %tune eval, %tune export or %tune chat.",
    }
    can_resume = last or status != "failed"
    return JobView(
        verb="train",
        title=run_id,
        subtitle=f"{job.model.public_name} on {job.data}",
        status=status,
        stats=_stats(history, status, job.settings.method),
        settings=_settings(job, history),
        notices=[*history.notices, *health_notices(history, job.settings.method)],
        probes=probes_of(history.probes),
        hint=hints.get(status, "The same train command resumes this run." if can_resume else ""),
        **fields,
    )


def _stats(history: History, status: Status, method: str) -> list[tuple[str, str]]:
    if not history.steps:
        return []
    last, recent = history.steps[-1], history.steps[-RECENT_STEPS - 1 :]
    # A single batch's loss jumps about, so show the mean of the last few.
    settled = history.steps[-max(1, min(10, len(history.steps) // 10)) :]
    stats = [] if method == "grpo" else [("Loss", f"{fmean(step.loss for step in settled):.3f}")]
    for name in last.measures:
        mean = fmean(step.measures[name] for step in settled if name in step.measures)
        stats.append((measure_title(name), f"{mean:.3f}"))
    stats += [
        (f"Validation {title[0].lower()}{title[1:]}", f"{points[-1][1]:.3f}")
        for title, points in validation(history).items()
        if method != "grpo" or title != "Loss"
    ]
    stats += [("Epoch", f"{last.epoch:.2f}"), ("Time", units.duration(last.elapsed))]
    seconds = last.elapsed - recent[0].elapsed
    if seconds > 0:
        stats.append(("Tokens/s", f"{sum(step.tokens for step in recent[1:]) / seconds:,.0f}"))
    if last.memory_bytes:
        stats.append(("Memory", units.size(last.memory_bytes)))
    if status == "running" and last.progress > recent[0].progress:
        left = (1 - last.progress) * seconds / (last.progress - recent[0].progress)
        stats.append(("Time left", units.duration(left)))
    return stats


def _settings(job: TrainJob, history: History) -> list[tuple[str, str]]:
    plan, asked = history.plan, job.settings
    if plan is None:
        return []
    tuning = TUNING_NAMES[plan.tuning] + ("" if plan.tuning == "full" else f", rank {asked.rank}")
    if asked.method != "sft":
        tuning = f"{asked.method}, {tuning}"
    limits = [f"{asked.minutes:g} min"] if asked.minutes else []
    if plan.steps:
        epochs = plan.steps / math.ceil(plan.train_rows / asked.batch_size)
        limits.append(f"{units.count(plan.steps, 'step')} ({epochs:.3g} epoch{'s' * (epochs != 1)})")
    settings = [
        ("Tuning", tuning),
        (
            "Device",
            f"{plan.device.name}, {plan.precision}" + ", activation checkpointing" * plan.checkpointing,
        ),
        ("Schedule", f"{' or '.join(limits)}, batches of {asked.batch_size}, learning rate {plan.lr:g}"),
        (
            "Rows",
            f"{plan.train_rows:,} to train, {plan.val_rows:,} held out, up to {plan.max_length:,} tokens",
        ),
    ]
    if began := history.began:
        layout = "shared prompts are computed once" if began.packed else "rows are padded"
        settings.append(("Work", f"{began.trainable_parameters:,} weights learn; {layout}"))
    return settings
