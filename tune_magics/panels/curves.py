"""A run's numbers as named series: packed for the browser, or thinned for a plot."""

import math
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

from tune_magics.specs.events import Step
from tune_magics.store.events import History

Points = list[tuple[int, float]]


def measure_title(name: str) -> str:
    """`reward.exact_match` is "Reward: exact_match"."""
    kind, dot, part = name.partition(".")
    return kind.replace("_", " ").capitalize() + (f": {part}" if dot else "")


def lead_title(method: str) -> str:
    """The series for the large chart. GRPO's loss stays near zero, however well it learns."""
    return "Reward" if method == "grpo" else "Loss"


def columns(steps: Sequence[Step], indices: Iterable[int]) -> dict[str, list[float]]:
    """The series of these steps, by title. NaN stands where a step has no value."""
    pairs = [(steps[index], steps[index - 1].elapsed if index else 0.0) for index in indices]
    chosen = [step for step, _ in pairs]
    measures = dict.fromkeys(name for step in chosen for name in step.measures)
    return {
        "Step": [step.step for step in chosen],
        "Loss": [step.loss for step in chosen],
        **{measure_title(name): [step.measures.get(name, math.nan) for step in chosen] for name in measures},
        "Learning rate": [step.lr for step in chosen],
        "Gradient norm": [step.grad_norm for step in chosen],
        "Tokens/s": [
            step.tokens / (step.elapsed - before) if step.elapsed > before else math.nan
            for step, before in pairs
        ],
        "Memory, GB": [(step.memory_bytes or math.nan) / 1e9 for step in chosen],
    }


def packed(steps: Sequence[Step], indices: Sequence[int]) -> dict[str, Any]:
    """Four bytes a number, one series after another."""
    series = columns(steps, indices)
    values = b"".join(array("f", numbers).tobytes() for numbers in series.values())
    return {"start": indices[0] if indices else len(steps), "titles": list(series), "values": values}


def spread(count: int, most: int) -> Sequence[int]:
    """Up to `most` evenly spread indices, the first and the last among them."""
    if count <= most:
        return range(count)
    return [round(place * (count - 1) / (most - 1)) for place in range(most)]


def thinned(steps: Sequence[Step], most: int) -> dict[str, Points]:
    """Each series in at most `most` points, each the mean of a stretch of steps."""
    series = columns(steps, range(len(steps)))
    numbers, stride = series.pop("Step"), max(1, math.ceil(len(steps) / most))
    found: dict[str, Points] = {}
    for title, values in series.items():
        for start in range(0, len(values), stride):
            stretch = values[start : start + stride]
            if finite := list(filter(math.isfinite, stretch)):
                step = int(numbers[start + len(stretch) - 1])
                found.setdefault(title, []).append((step, sum(finite) / len(finite)))
    return found


def validation(history: History) -> dict[str, Points]:
    found: dict[str, Points] = {}
    for point in history.validations:
        for name, value in {"loss": point.loss, **point.measures}.items():
            if math.isfinite(value):
                found.setdefault(measure_title(name), []).append((point.step, value))
    return found


def last_step(history: History) -> int:
    """Where the charts end: at the plan's last step, unless the clock will end the run before it."""
    planned, latest = history.plan and history.plan.steps, history.steps[-1] if history.steps else None
    if latest is None:
        return planned or 1
    return planned if planned and latest.progress <= latest.step / planned + 1e-6 else latest.step
