"""The options of `runs`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from tune_magics.specs.options.common import Options


def _several(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else () if value is None else (value,)


class RunsOptions(Options, frozen=True):
    action: Literal["list", "show", "compare", "rename", "stage", "disk", "clean", "remove"] = Field(
        default="list", kw_only=False
    )
    """What to do. The runs follow it, as in: runs compare tickets@1 tickets@2."""
    run: Annotated[Any, BeforeValidator(_several)] = Field(default=None, kw_only=False, validate_default=True)
    """The runs to act on. A name stands for all its versions in list, compare, disk and clean."""
    to: str | None = None
    """For rename, the new name. For stage: staging, production, archived or none. It can also follow the run."""
    exports: bool = False
    """For clean: also delete finished exports, but not those of runs in staging or production."""
