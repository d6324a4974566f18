"""The options of `config`: what its form starts with."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from tune_magics.specs.options.common import Columns, Options, System, path_as_text


class ConfigOptions(Options, frozen=True):
    data: Any = Field(default=None, kw_only=False)
    """The data that the form starts with: anything that train reads."""
    model: Annotated[str | None, BeforeValidator(path_as_text)] = Field(default=None, kw_only=False)
    """The model that the form starts with."""
    columns: Columns = Field(default=None, kw_only=False)
    system: System = None
