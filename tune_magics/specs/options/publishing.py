"""The options of `publish`."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from tune_magics.specs.options.common import Options

_NAME = r"\w(?:[\w.-]{0,94}\w)?"


def repository_id(value: str) -> str:
    if not re.fullmatch(f"({_NAME}/)?{_NAME}", value, re.ASCII) or re.search(r"--|\.\.|\.git$", value):
        raise ValueError(
            "should be NAME or OWNER/NAME, in English letters, digits, dots, dashes and underscores"
        )
    return value


class PublishOptions(Options, frozen=True):
    target: Any = Field(default=None, kw_only=False)
    """A run or an export. Default: the latest run's latest GGUF, or else that run."""
    repo: Annotated[str, AfterValidator(repository_id)] | None = Field(default=None, kw_only=False)
    """The repository, as OWNER/NAME or NAME. It is created if need be. Default: the run's name."""
    what: Literal["adapter", "merged", "gguf"] | None = None
    """What to upload; a run is exported first if need be. Default: an export's files, or a run's weights."""
    public: bool = False
    """Let everyone download it. Without this, the repository must be private."""
