"""What reading and checking a dataset finds out."""

from typing import Literal

from tune_magics.specs.base import Spec

Severity = Literal["error", "warning", "info"]
"""An error skips its row. A warning keeps the row but deserves a look."""

ExampleKind = Literal["conversation", "text", "fill-in", "preference", "feedback", "prompt"]


class Problem(Spec, frozen=True):
    line: int | None
    """The physical line where the row starts, or its sheet or table row. None: the data as a whole."""
    severity: Severity
    message: str
    code: str
    """The `Finding` that this belongs to."""
    file: str | None = None
    """Set when the data came from several files."""


class Finding(Spec, frozen=True):
    """All problems of one kind."""

    code: str
    severity: Severity
    title: str
    why: str
    fix: str
    count: int
    examples: tuple[Problem, ...]
    """The first few, for display."""


class DataSummary(Spec, frozen=True):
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
    labels: dict[str, int] = {}
    """Rows per label, when the answers are class labels."""
    findings: tuple[Finding, ...] = ()
