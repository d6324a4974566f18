"""Say in plain words when a loss curve has gone wrong. The cost does not grow with the run."""

import math
from collections.abc import Sequence
from statistics import fmean, median

from tune_magics.specs.events import Step, Validated
from tune_magics.store.events import History

STEPS_TO_JUDGE = 30
LONGEST_WINDOW = 200
NEARLY_PERFECT = 0.1


def health_notices(history: History, method: str) -> list[str]:
    if method == "grpo" or not history.steps:
        return []  # GRPO's loss is relative to each group of answers, and says nothing about progress.
    steps = history.steps
    points = [point for point in history.validations if math.isfinite(point.loss)]
    lr = f" (it is {history.plan.lr:g})" if history.plan else ""
    notice = _diverging(steps, lr) or _overfitting(steps, points) or _not_learning(steps, points, lr)
    return [notice] if notice else []


def _losses(steps: Sequence[Step], end: int) -> list[float]:
    """Those of a tenth of the run, up to index `end`, or from the start if there is no room before it."""
    size = min(max(len(steps) // 10, 5), LONGEST_WINDOW)
    start = max(end - size, 0)
    return [step.loss for step in steps[start : start + size] if math.isfinite(step.loss)] or [math.nan]


def _diverging(steps: Sequence[Step], lr: str) -> str | None:
    if len(steps) < 10:
        return None
    # Medians, so that one hard batch raises no alarm.
    now = median(_losses(steps, len(steps)))
    earlier = [median(_losses(steps, len(steps) * tenth // 10)) for tenth in range(1, 10)]
    if now > 1.5 * min(earlier) + 0.5 and now > 0.9 * earlier[0]:
        return f"Training is diverging: the loss has climbed far above its best. Train again with a lower --lr{lr}."
    return None


def _overfitting(steps: Sequence[Step], points: Sequence[Validated]) -> str | None:
    if not points:
        return None
    best = min(points, key=lambda point: point.loss)
    since = [point.loss for point in points if point.step > best.step]
    if len(since) < 2 or min(since[-2:]) < 1.05 * best.loss + 0.02:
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
