"""Train one run for each combination of values, and choose the best."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tune_magics.api.evaluating import gate_failure
from tune_magics.api.evaluation import Evaluation
from tune_magics.api.recipe_checks import VALIDATION_LOSS
from tune_magics.api.run import Run
from tune_magics.errors import TuneError
from tune_magics.store.runs import all_runs
from tune_magics.store.settings import shareable
from tune_magics.store.summaries import summarise

# Runs that differ in these hold out other rows, or count their loss in another way.
CHANGE_THE_YARDSTICK = ("data", "val", "seed", "split", "columns", "model", "method", "max_length")


@dataclass
class Trial:
    values: dict[str, Any]
    run: Run
    evaluation: Evaluation | None = None

    def __str__(self) -> str:
        values = ", ".join(f"{name} {shareable(value)}" for name, value in self.values.items())
        return f"{self.run._folder.label} ({values})"


def attempt(train: Callable[[], Run]) -> Run:
    """A run that fails, as one with too high a learning rate may, is a result. Any other error ends the sweep."""
    try:
        return train()
    except TuneError as error:
        for run in all_runs()[:1]:
            if run.status == "failed" and run.failure().message == error.message:
                return Run(run)
        raise


def choose(trials: Sequence[Trial], best: str | None) -> tuple[Trial, str] | None:
    """The best of those that pass the gates, or of all if none does, and the reason in words."""
    finished = [trial for trial in trials if trial.run.status == "succeeded"]
    passing = [trial for trial in finished if not (trial.evaluation and gate_failure(trial.evaluation))]
    judged = finished[0].evaluation
    scores = judged._view.card.scores | judged._view.general.scores if judged else {}
    metric = best or next(iter(scores), VALIDATION_LOSS)
    if metric != VALIDATION_LOSS and metric not in scores:
        raise TuneError(
            f"The evaluation has no {metric} to choose the best run by; it has {', '.join(scores)}.",
            "Change best, or add that metric to the eval step's metrics. The runs are kept.",
        )
    sign = 1 if metric == VALIDATION_LOSS or scores[metric].lower_is_better else -1
    valued = [(trial, _value(trial, metric)) for trial in passing or finished]
    valued = [(trial, value) for trial, value in valued if not math.isnan(value)]
    if not valued:
        return None
    # Accuracy on a few rows often ties.
    winner, value = min(valued, key=lambda pair: (sign * pair[1], _value(pair[0], "loss", math.inf)))
    among = " of those that pass the gates" if 0 < len(passing) < len(finished) else ""
    return winner, f"{winner} has the best {metric}{among}, {value:.4g}"


def _value(trial: Trial, metric: str, unknown: float = math.nan) -> float:
    if metric != VALIDATION_LOSS:
        return trial.evaluation.metrics.get(metric, unknown) if trial.evaluation else unknown
    validated = summarise(trial.run._folder, trial.run._job).validated
    return validated.loss if validated else unknown


def caveats(trials: Sequence[Trial], on_own_rows: bool) -> list[str]:
    found = [
        f"{trial} failed. {trial.run._folder.failure()}" for trial in trials if trial.run.status == "failed"
    ]
    if on_own_rows and (unfair := [name for name in trials[0].values if name in CHANGE_THE_YARDSTICK]):
        found.append(
            f"These runs differ in {', '.join(unfair)}, so their losses on their own held-out rows may not be "
            "comparable. An eval step with data scores them all on the same rows."
        )
    return found
