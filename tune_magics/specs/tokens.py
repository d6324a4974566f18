"""A dataset as one model sees it."""

from tune_magics.specs.base import Spec
from tune_magics.specs.data import Finding, Problem


class TokenView(Spec, frozen=True):
    """One sequence of a row, for display."""

    pieces: list[str]
    marks: str
    """A letter a piece: `c` context, `t` trained, `x` cut off; in upper case for a special token."""


class TokenReport(Spec, frozen=True):
    model: str
    histogram: list[tuple[int, int]]
    """Each bin's largest length in tokens, and its number of rows."""
    median_length: int
    shortest: int
    longest: int
    suggested_max_length: int
    max_length: int
    """The limit that the findings assume."""
    tokens: int
    trained_share: float
    shared_share: float
    """The share of tokens that a batch of the default size need not compute again."""
    stop_token: str
    findings: list[Finding]
    problems: list[Problem]
    flagged: dict[str, list[int]]
    """The examples that have each finding."""
