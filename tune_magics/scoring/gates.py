"""Conditions that a model must meet, such as `exact_match >= 0.9`. They are parsed, never executed."""

import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass

from tune_magics.errors import TuneError

COMPARISONS = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
}
_GATE = re.compile(
    r"\s*(?:(base|delta)\.)?(\w+)\s*(>=|<=|==|!=|>|<)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(%?)\s*"
)


@dataclass(frozen=True)
class Gate:
    text: str
    against_base: bool
    metric: str
    key: str
    """The metric with its prefix, as it stands in `Evaluation.metrics`."""
    comparison: str
    threshold: float

    def value_in_words(self, values: Mapping[str, float]) -> str:
        return f"{values[self.key]:.4g}" if self.key in values else "undefined"

    def passes(self, values: Mapping[str, float]) -> bool:
        # Rounded, so that a gain from 0.7 to 0.8 is the 0.1 that it looks like.
        return self.key in values and COMPARISONS[self.comparison](
            round(values[self.key], 12), round(self.threshold, 12)
        )


def parse_gate(text: str) -> Gate:
    match = _GATE.fullmatch(text)
    if match is None:
        raise TuneError(
            f"The gate {text!r} is not a metric, a comparison and a number.",
            'Write --gate "exact_match >= 0.9" or --gate "delta.loss < 0", with the quotes, once for each gate.',
        )
    prefix, metric, comparison, number, percent = match.groups()
    key = f"{prefix}.{metric}" if prefix else metric
    return Gate(text.strip(), bool(prefix), metric, key, comparison, float(number) / (100 if percent else 1))
