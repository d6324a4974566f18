"""The options of `recipe`. All but the file and the switches are the top-level keys of a recipe, a stored format."""

from typing import Any, Literal

from pydantic import Field

from tune_magics.specs.options.common import Options, UserPath

RECIPE_VERSION = 1
RECIPE_KEYS = ("version", "steps", "on_failed_gate")
FILL_IN = "FILL_IN"
"""Stands in a saved recipe for what could not be written down."""


class RecipeOptions(Options, frozen=True):
    file: UserPath | None = Field(default=None, kw_only=False)
    """A recipe in YAML. Without one, the recipe is the body of a %%tune recipe cell."""
    version: int | None = Field(default=None, ge=1)
    """The version of the recipe format, which is 1. A file must state it."""
    steps: Any = None
    """A list of steps, each check, train, eval, gate, export or publish with its options."""
    on_failed_gate: Literal["error", "skip"] | None = None
    """Whether a failed gate is an error, which is the default, or only skips the later steps."""
    dry_run: bool = False
    """Check the recipe and show its steps, but run none."""
    fresh: bool = False
    """Do every step again, even those that are unchanged."""
