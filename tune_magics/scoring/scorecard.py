"""Everything that an evaluation finds, from the cases and the answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tune_magics.scoring import intervals
from tune_magics.scoring.cases import Case
from tune_magics.scoring.intervals import Estimate, Score
from tune_magics.scoring.metrics import Metric, row_score, said, table
from tune_magics.specs.answers import Answer


@dataclass(frozen=True)
class Scorecard:
    scores: dict[str, Score]
    """The metric that matters most comes first."""
    rows: list[dict[str, Any]]

    @property
    def estimates(self) -> dict[str, Estimate]:
        named = (
            (prefix + name, estimate)
            for name, score in self.scores.items()
            for prefix, estimate in (("", score.own), ("base.", score.base), ("delta.", score.delta))
        )
        return {key: estimate for key, estimate in named if estimate}


def score_all(
    metrics: Mapping[str, Metric], cases: Sequence[Case], own: Sequence[Answer], base: Sequence[Answer]
) -> Scorecard:
    """Rows that could not be put to the model are left out. `base` may be empty."""
    asked = [index for index, answer in enumerate(own) if not answer.skipped]
    cases = [cases[index] for index in asked]
    models = {"": [own[index] for index in asked]} | (
        {"base.": [base[index] for index in asked]} if base else {}
    )
    rows = [
        _row(case, {prefix: answers[n] for prefix, answers in models.items()}) for n, case in enumerate(cases)
    ]
    scores = {}
    for name, metric in metrics.items() if cases else ():
        tables = {prefix: table(metric, cases, answers) for prefix, answers in models.items()}
        if score := intervals.score(metric, tables[""], tables.get("base.")):
            scores[name] = score
        for prefix, parts in tables.items():
            by_row = [row_score(row_parts, metric) for row_parts in parts]
            if any(value is not None for value in by_row):
                for row, value in zip(rows, by_row, strict=True):
                    row[prefix + name] = value
    return Scorecard(scores, rows)


def _row(case: Case, answers: Mapping[str, Answer]) -> dict[str, Any]:
    row: dict[str, Any] = {"line": case.line} | ({"file": case.file} if case.file else {})
    row |= {"prompt": case.prompt, "expected": case.shown_expected, "in_training": case.in_training}
    for prefix, answer in answers.items():
        row[f"{prefix}answer"] = None if answer.text is None else said(answer)
        if answer.likeliest is not None:
            row |= {f"{prefix}likeliest": answer.likeliest, f"{prefix}confidence": answer.confidence}
    return row
