"""The options of `eval`."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from tune_magics.specs.options.common import (
    Columns,
    Options,
    Split,
    System,
    TrustRemoteCode,
    UserPath,
    comma_list,
    lower_case_list,
)


class EvalOptions(Options, frozen=True):
    target: Any = Field(default=None, kw_only=False)
    """A run, an export, or a plain model's hub id or folder. Default: the latest run."""
    data: Any = Field(default=None, kw_only=False)
    """Anything that check reads, or a list of prompts. Default: the run's held-out rows."""
    columns: Columns = Field(default=None, kw_only=False)
    gate: Annotated[tuple[str, ...] | None, BeforeValidator(comma_list)] = Field(default=None, kw_only=False)
    """A condition such as "exact_match >= 0.9" or "delta.loss < 0". Give it once for each; a failed one is an error."""
    system: System = None
    split: Split = None
    metrics: Annotated[tuple[str, ...] | None, BeforeValidator(lower_case_list)] = None
    """The metrics, separated by commas. Default: those that suit the task."""
    scorer: Any = None
    """Your own metric: a function f(answer, expected), a list or dict of them, or FILE.py:FUNCTION."""
    regex: str | None = None
    """Score the share of answers that match this pattern as a whole."""
    json_schema: dict[str, Any] | str | None = None
    """Score the share of answers that follow this JSON schema (a dict, JSON text or a file)."""
    limit: int | None = Field(default=None, ge=1)
    """Score only this many rows, drawn at random but always the same."""
    max_tokens: int | None = Field(default=None, ge=1)
    """The longest answer, in tokens. Default: twice the longest expected one."""
    base: bool = True
    """Score the base model too."""
    forgetting: bool = True
    """Also ask a few general questions, to see what was forgotten."""
    out: UserPath | None = None
    """Write each row's answers and scores to this .csv or .jsonl file."""
    trust_remote_code: TrustRemoteCode = False
    fresh: bool = False
    """Generate the answers again even if they are stored."""
