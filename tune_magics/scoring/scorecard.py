"""Score a model's answers, with intervals and a significance test against its base, and write the rows as a table."""

import csv
import json
import math
import re
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tune_magics.errors import TuneError
from tune_magics.records.jobs import Answer
from tune_magics.scoring.cases import Case
from tune_magics.scoring.metrics import (
    OF_EXPECTED_TOKENS,
    Metric,
    Numbers,
    mean_of,
    ratio,
    row_score,
    said,
    table,
)

RESAMPLES, RESAMPLES_AT_ONCE = 2000, 100
Z_95 = 1.959964
SIGNIFICANCE = 0.05

FORMULA_OPENERS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


@dataclass(frozen=True)
class Interval:
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Score:
    own: Interval
    base: Interval | None = None
    delta: Interval | None = None
    p_value: float | None = None
    lower_is_better: bool = False

    @property
    def verdict(self) -> str | None:
        """`better`, `worse`, or `noise` if chance alone could well give such a difference."""
        if self.delta is None or self.p_value is None:
            return None
        if self.p_value >= SIGNIFICANCE:
            return "noise"
        return "better" if (self.delta.value < 0) == self.lower_is_better else "worse"


@dataclass(frozen=True)
class Scorecard:
    scores: dict[str, Score]
    """The metric that matters most comes first."""
    rows: list[dict[str, Any]]

    @property
    def estimates(self) -> dict[str, Interval]:
        named = (
            (prefix + name, estimate)
            for name, score in self.scores.items()
            for prefix, estimate in (("", score.own), ("base.", score.base), ("delta.", score.delta))
        )
        return {key: estimate for key, estimate in named if estimate}


def score_all(
    metrics: Mapping[str, Metric], cases: Sequence[Case], own: Sequence[Answer], base: Sequence[Answer]
) -> Scorecard:
    """Rows that could not be put to both models are left out. `base` may be empty."""
    asked = [n for n, answer in enumerate(own) if not answer.skipped and not (base and base[n].skipped)]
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
        if score := score_metric(metric, tables[""], tables.get("base.")):
            scores[name] = score
        for prefix, parts in tables.items():
            by_row = [row_score(row_parts, metric) for row_parts in parts]
            if any(value is not None for value in by_row):
                for row, value in zip(rows, by_row, strict=True):
                    row[prefix + name] = value
            reasons = list(map(metric.reason, cases, models[prefix]))
            if any(reasons):
                for row, reason in zip(rows, reasons, strict=True):
                    row[f"{prefix}{name}_reason"] = reason
    return Scorecard(scores, rows)


def paired_rows(
    names: Sequence[str], own: Sequence[Mapping[str, Any]], base: Sequence[Mapping[str, Any]]
) -> Scorecard:
    """Two models on the stored rows that they share, by those of `names` that are a mean of the rows' scores."""
    by_question = defaultdict[object, deque[Mapping[str, Any]]](deque)
    for row in base:
        by_question[row["prompt"], row["expected"], row.get("images")].append(row)
    rows = []
    for row in own:
        if twins := by_question[row["prompt"], row["expected"], row.get("images")]:
            twin = twins.popleft()
            mine = {key: value for key, value in row.items() if not key.startswith("base.")}
            theirs = {f"base.{key}": twin[key] for key in ("answer", *names) if key in twin}
            rows.append(mine | theirs | {"in_training": row["in_training"] or twin["in_training"]})

    def parts(key: str) -> Numbers:
        return np.array([(0, 0) if row.get(key) is None else (row[key], 1) for row in rows], float)

    means = [name for name in names if rows and name not in (*OF_EXPECTED_TOKENS, "judge_win_rate")]
    scores = {
        name: score_metric(mean_of(lambda *_: None), parts(name), parts(f"base.{name}")) for name in means
    }
    return Scorecard({name: score for name, score in scores.items() if score and score.delta}, rows)


def _row(case: Case, answers: Mapping[str, Answer]) -> dict[str, Any]:
    row: dict[str, Any] = {"line": case.line} | ({"file": case.file} if case.file else {})
    row |= {"prompt": case.prompt, "expected": case.shown_expected, "in_training": case.in_training}
    if images := case.images:
        row["images"] = " ".join(image.digest for image in images)
    for prefix, answer in answers.items():
        row[f"{prefix}answer"] = None if answer.text is None else said(answer)
        if answer.likeliest is not None:
            row |= {f"{prefix}likeliest": answer.likeliest, f"{prefix}confidence": answer.confidence}
    return row


def score_metric(metric: Metric, own: Numbers, base: Numbers | None) -> Score | None:
    """95% intervals, from a row of parts for each case. None if the metric applies to no row."""
    estimate = _estimate(metric, own)
    base_estimate = None if base is None else _estimate(metric, base)
    if estimate is None:
        return None
    if base is None or base_estimate is None:
        return Score(estimate, lower_is_better=metric.lower_is_better)
    difference = estimate.value - base_estimate.value
    if _is_share(metric, own) and _is_share(metric, base) and np.array_equal(own[:, 1], base[:, 1]):
        counted = own[:, 1] == 1
        delta = _newcombe(estimate, base_estimate, own[counted, 0], base[counted, 0])
    else:
        # Both models are scored on the same resampled rows, so a row that is hard for both adds no noise.
        reach = max(_reach(estimate.value), _reach(base_estimate.value))
        delta = _bootstrap(
            difference,
            len(own),
            lambda weights: (
                metric.value(metric.sums(weights, own)) - metric.value(metric.sums(weights, base))
            ),
            (-reach, reach),
        )
    return Score(
        estimate, base_estimate, delta, _p_value(metric, own, base, difference), metric.lower_is_better
    )


def _estimate(metric: Metric, parts: Numbers) -> Interval | None:
    value = float(metric.value(metric.total(parts)))
    if math.isnan(value):
        return None
    if _is_share(metric, parts):
        return wilson(value, parts[:, 1].sum())
    extremes = (-_reach(value) if value < 0 else 0.0, _reach(value))
    return _bootstrap(value, len(parts), lambda weights: metric.value(metric.sums(weights, parts)), extremes)


def _is_share(metric: Metric, parts: Numbers) -> bool:
    """Whether each row is simply right or wrong."""
    return metric.value is ratio and bool(np.isin(parts, (0, 1)).all())


def _reach(value: float) -> float:
    """How large another row's score is taken to be at most: 1, or for a metric beyond that, twice its value."""
    return 1.0 if abs(value) <= 1 else 2 * abs(value)


def wilson(share: float, rows: float) -> Interval:
    pull = Z_95**2 / rows
    centre, spread = share + pull / 2, math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    low, high = (centre - spread) / (1 + pull), (centre + spread) / (1 + pull)
    return Interval(share, min(share, max(0.0, low)), max(share, min(1.0, high)))


def _newcombe(own: Interval, base: Interval, own_rows: Numbers, base_rows: Numbers) -> Interval:
    """The difference of two shares of the same rows, from their Wilson intervals (Newcombe 1998, method 10)."""
    rows, spread = len(own_rows), own_rows.std() * base_rows.std()
    covariance = float((own_rows * base_rows).mean() - own.value * base.value)
    if covariance > 0:
        covariance = max(covariance - 0.5 / rows, 0.0)
    correlation = covariance / spread if spread else 0.0

    def combined(first: float, second: float) -> float:
        return math.sqrt(first**2 + second**2 - 2 * correlation * first * second)

    difference = own.value - base.value
    return Interval(
        difference,
        difference - combined(own.value - own.low, base.high - base.value),
        difference + combined(own.high - own.value, base.value - base.low),
    )


def _bootstrap(
    value: float, rows: int, statistic: Callable[[Numbers], Numbers], extremes: tuple[float, float]
) -> Interval:
    chance = np.random.default_rng(0)
    draws = [
        statistic(chance.multinomial(rows, np.full(rows, 1 / rows), RESAMPLES_AT_ONCE).astype(float))
        for _ in range(RESAMPLES // RESAMPLES_AT_ONCE)
    ]
    low, high = map(float, np.nanpercentile(np.concatenate(draws), [2.5, 97.5]))
    if math.isclose(low, high, abs_tol=1e-9):
        # Rows that all agree give a bootstrap nothing to vary. This share of unseen rows could still be extreme.
        unseen = wilson(0.0, rows).high
        low, high = (value + unseen * (extreme - value) for extreme in extremes)
    return Interval(value, low, high)


def _p_value(metric: Metric, own: Numbers, base: Numbers, difference: float) -> float:
    """How often swapping the two models' answers at random gives a difference as large."""
    chance, as_large = np.random.default_rng(0), 0
    for _ in range(RESAMPLES // RESAMPLES_AT_ONCE):
        swaps = chance.integers(0, 2, (RESAMPLES_AT_ONCE, len(own))).astype(float)
        moved = metric.sums(swaps, base) - metric.sums(swaps, own)
        swapped = metric.value(metric.total(own) + moved) - metric.value(metric.total(base) - moved)
        as_large += int(np.count_nonzero(np.abs(swapped) >= abs(difference) - 1e-12))
    return float((as_large + 1) / (RESAMPLES + 1))


def require_table_name(path: Path) -> None:
    if path.suffix.lower() not in (".csv", ".jsonl"):
        raise TuneError(f"It is not clear how to write {path.name}.", "End the name in .csv or .jsonl.")


def write_table(
    rows: Sequence[Mapping[str, Any]], path: Path, as_csv: bool, keep_numbers: bool = False
) -> None:
    """`keep_numbers` leaves text such as -12.50 as it is, for a table that is the user's own."""
    if not as_csv:
        with path.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(row, default=str) + "\n" for row in rows)
        return
    columns = list(dict.fromkeys(column for row in rows for column in row))
    with path.open(
        "w", encoding="utf-8-sig", errors="replace", newline=""
    ) as file:  # The mark tells Excel that it is UTF-8.
        # With every text in quotes, a spreadsheet that splits at semicolons cannot start a new cell inside one.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow([_inert(column, keep_numbers) for column in columns])
        writer.writerows([_inert(row.get(column), keep_numbers) for column in columns] for row in rows)


def _inert(cell: Any, keep_numbers: bool) -> Any:
    if keep_numbers and isinstance(cell, str) and re.fullmatch(r"[-+][\d.,]+", cell):
        return cell
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    opens_formula = isinstance(cell, str) and (
        cell.lstrip().startswith(FORMULA_OPENERS) or cell[:1] in ("\t", "\r")
    )
    return f"'{cell}" if opens_formula else cell
