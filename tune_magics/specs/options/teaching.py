"""The options of `explain` and `pack`."""

import os
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from tune_magics.specs.options.common import Options, UserPath, comma_list, path_as_text


def _paths(value: Any) -> Any:
    return [value] if isinstance(value, os.PathLike) else comma_list(value)


class Dials(Options, frozen=True):
    """What the controls of an interactive entry set."""

    text: str | None = Field(default=None, max_length=2000)
    """For token: the text to split. For temperature, top-k and top-p: the user's message."""
    begun: str = Field(default="", max_length=2000)
    """For temperature, top-k and top-p: the answer so far."""
    temperature: float = Field(default=1.0, ge=0, le=2)
    """The temperature to start with."""
    top_k: int = Field(default=0, ge=0, le=50)
    """The top-k to start with; 0 for all."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """The top-p to start with."""
    rank: int | None = Field(default=None, ge=1, le=1024)
    """For rank: the one to start with. Default: the run's."""


class ExplainOptions(Dials, frozen=True):
    term: str | None = Field(default=None, kw_only=False)
    """A term, or words to search for. Default: list every term."""
    run: Any = None
    """The run whose numbers and model the entry uses. Default: the latest, if there is one."""
    model: Annotated[str | None, BeforeValidator(path_as_text)] = None
    """A hub id or a folder for an interactive entry, in place of a run's model."""


class PackOptions(Options, frozen=True):
    folder: UserPath = Field(kw_only=False)
    """The folder to make, add to or verify."""
    models: Annotated[tuple[str, ...], BeforeValidator(comma_list)] = ()
    """More hub models, besides the two that the notebooks use."""
    data: Annotated[tuple[UserPath, ...], BeforeValidator(_paths)] = ()
    """Files or folders of your own to add to its data."""
    wheels: bool = False
    """Also the wheels of tune-magics, JupyterLab and all that they need, for machines like this one."""
    verify: bool = False
    """Write nothing, and check a copy against its checksums."""
