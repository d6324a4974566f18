"""The built-in metrics.

A metric gives a few numbers for each row, its `parts`, and its value is a function of their sums.
So one bootstrap and one permutation test serve every metric.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tune_magics.records.examples import tools_of
from tune_magics.records.jobs import Answer
from tune_magics.scoring import comparisons
from tune_magics.scoring.cases import Case
from tune_magics.scoring.comparisons import as_label, final_answer

Numbers = NDArray[np.float64]
RowScore = Callable[[Case, Answer], float | None]


def ratio(sums: Numbers) -> Numbers:
    with np.errstate(invalid="ignore", divide="ignore"):
        return sums[..., 0] / sums[..., 1]


@dataclass(frozen=True)
class Metric:
    parts: Callable[[Case, Answer], Sequence[float]]
    value: Callable[[Numbers], Numbers] = ratio
    lower_is_better: bool = False
    needs_answer: bool = True
    sums: Callable[[Numbers, Numbers], Numbers] = np.matmul
    """Adds up a table of parts, once for each row of weights."""
    reason: Callable[[Case, Answer], str | None] = lambda *_: None
    """Why a row got its score, if a scorer or a judge said so."""

    def total(self, parts: Numbers) -> Numbers:
        return self.sums(np.ones((1, len(parts))), parts)[0]


def mean_of(score: RowScore, needs_answer: bool = True) -> Metric:
    """The mean over the rows for which `score` is not None."""

    def parts(case: Case, answer: Answer) -> Sequence[float]:
        value = score(case, answer)
        return (0.0, 0.0) if value is None else (float(value), 1.0)

    return Metric(parts, needs_answer=needs_answer)


class Verdict(NamedTuple):
    score: float | None
    """None leaves the row out."""
    reason: str | None = None


RowVerdict = Callable[[Case, Answer], Verdict]


def explained(verdict: RowVerdict) -> Metric:
    """The mean of scores that come with reasons. `verdict` is called more than once for a row."""
    metric = mean_of(lambda case, answer: verdict(case, answer).score)
    return replace(metric, reason=lambda case, answer: verdict(case, answer).reason)


def said(answer: Answer) -> str:
    """The text that is scored: the answer without its reasoning."""
    return final_answer(answer.text or "")


def comparing(compare: Callable[[str, str], float | None]) -> Metric:
    return mean_of(
        lambda case, answer: None if case.expected is None else compare(said(answer), case.expected)
    )


def _loss_parts(case: Case, answer: Answer) -> Sequence[float]:
    return answer.summed_loss, answer.loss_tokens


def _character_errors(case: Case, answer: Answer) -> Sequence[float]:
    """Over all rows' characters together, as OCR reports it."""
    if not case.expected:
        return 0, 0
    return comparisons.edit_distance(said(answer), case.expected), len(case.expected)


def _likeliest_is_right(case: Case, answer: Answer) -> float | None:
    return None if answer.likeliest is None else as_label(answer.likeliest) == as_label(case.expected or "")


def macro_f1(cases: Sequence[Case]) -> Metric:
    """Over the labels that are expected. An answer that is no label counts against its row's label only."""
    numbers = {label: n for n, label in enumerate({as_label(case.expected or ""): None for case in cases})}
    none = len(numbers)

    def parts(case: Case, answer: Answer) -> Sequence[float]:
        """The index of the expected label, of the answered one, and of the label if they agree."""
        expected, answered = numbers[as_label(case.expected or "")], numbers.get(as_label(said(answer)), none)
        return expected, answered, expected if answered == expected else none

    def counts(weights: Numbers, parts: Numbers) -> Numbers:
        columns = parts.T.astype(int)
        return np.array(
            [
                np.concatenate([np.bincount(labels, row, none + 1)[:none] for labels in columns])
                for row in weights
            ]
        )

    def value(sums: Numbers) -> Numbers:
        expected, answered, both = np.split(sums, 3, axis=-1)
        present = expected > 0
        return (2 * both / np.maximum(expected + answered, 1) * present).sum(-1) / present.sum(-1)

    return Metric(parts, value, sums=counts)


LOSS = Metric(_loss_parts, lower_is_better=True, needs_answer=False)

OF_EXPECTED_TOKENS = {
    "loss": LOSS,
    "perplexity": Metric(
        _loss_parts, lambda sums: np.exp(ratio(sums)), lower_is_better=True, needs_answer=False
    ),
}
OF_EXPECTED_TEXT = {
    "exact_match": comparing(str.__eq__),
    "contains": comparing(comparisons.contains),
    "token_f1": comparing(comparisons.token_f1),
    "rouge_l": comparing(comparisons.rouge_l),
    "chrf": comparing(comparisons.chrf),
    "cer": Metric(_character_errors, lower_is_better=True),
    "numeric": comparing(comparisons.same_number),
    "field_match": comparing(comparisons.field_match),
    "accuracy": comparing(lambda answer, expected: as_label(answer) == as_label(expected)),
}
OF_ANY_ANSWER = {
    "valid_json": mean_of(lambda _, answer: comparisons.parse_json(said(answer)) is not comparisons.NOT_JSON),
    "stops": mean_of(lambda _, answer: answer.stopped),
}
GENERAL_METRICS = {
    "general_correct": mean_of(lambda case, answer: comparisons.contains(said(answer), case.key_word)),
    "general_loss": LOSS,
}
LIKELIHOOD_ACCURACY = mean_of(_likeliest_is_right, needs_answer=False)
TOOL_CALL_MATCH = mean_of(
    lambda case, answer: comparisons.same_calls(said(answer), case.calls, tools_of(case.example))
)


def table(metric: Metric, cases: Sequence[Case], answers: Sequence[Answer]) -> Numbers:
    """A row of parts for each case."""
    return np.array(
        [metric.parts(case, answer) for case, answer in zip(cases, answers, strict=True)], dtype=float
    )


def row_score(parts: Numbers, metric: Metric) -> float | None:
    """What one row scores by itself, for a metric where that means something."""
    value = float(metric.value(parts)) if len(parts) == 2 else math.nan
    return None if math.isnan(value) else value
