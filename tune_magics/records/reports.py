"""The results of checking a dataset: its summary, its findings, and its report in one model's tokens."""

from typing import Literal

from tune_magics import units
from tune_magics.records.base import Record
from tune_magics.records.examples import ExampleKind
from tune_magics.records.models import ImageFormat

Severity = Literal["error", "warning", "info"]
"""An error skips its row. A warning keeps the row but deserves a look."""


class Problem(Record, frozen=True):
    line: int | None
    """The physical line where the row starts, or its sheet or table row. None: the data as a whole."""
    severity: Severity
    message: str
    code: str
    """The `Finding` that this belongs to."""
    file: str | None = None
    """Set when the data came from several files."""


class Finding(Record, frozen=True):
    """All problems of one kind."""

    code: str
    severity: Severity
    title: str
    why: str
    fix: str
    count: int
    examples: tuple[Problem, ...]
    """The first few, for display."""


class DataSummary(Record, frozen=True):
    source: str
    """A short name for the data, with no folder or credentials in it."""
    format: str
    """How it was read, such as `CSV, semicolons, Windows-1252`."""
    shape: str
    """What was recognised, such as `instruction/input/output`."""
    kind: ExampleKind
    columns: dict[str, str]
    """Each role in use, and the column that fills it."""
    rows: int
    skipped: int
    images: int = 0
    """How many different ones the usable rows have."""
    labels: dict[str, int] = {}
    """Rows per label, when the answers are class labels."""
    findings: tuple[Finding, ...] = ()


class TokenView(Record, frozen=True):
    """One sequence of a row, for display."""

    pieces: list[str]
    marks: str
    """A letter a piece: `c` context, `t` trained, `x` cut off; in upper case for a special token."""


class TokenReport(Record, frozen=True):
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
    image_format: ImageFormat | None = None
    """The share of tokens that a batch of the default size need not compute again."""
    stop_token: str
    findings: list[Finding]
    problems: list[Problem]
    flagged: dict[str, list[int]]
    """The examples that have each finding."""


def place(problem: Problem) -> str:
    if problem.line is None:
        return problem.file or ""
    return f"{problem.file} line {problem.line:,}" if problem.file else f"line {problem.line:,}"


def headline(finding: Finding) -> str:
    """Such as `Empty answers (3 rows, first at line 7).`"""
    first = place(finding.examples[0]) if finding.examples and finding.examples[0].line is not None else ""
    if not first:
        return f"{finding.title}."
    where = f"first at {first}" if finding.count > 1 else f"at {first}"
    return f"{finding.title} ({units.count(finding.count, 'row')}, {where})."
