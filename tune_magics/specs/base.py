from typing import Any, Protocol

from pydantic import BaseModel, ConfigDict

Message = dict[str, Any]
"""One turn: `role`, a string `content`, and perhaps `tool_calls`, `tool_call_id` or `name`."""

Example = dict[str, Any]
"""One row in a TRL form, such as `{"messages": [...]}` or `{"text": ...}`."""


class Spec(BaseModel, frozen=True):
    # Building validators on first use keeps `%load_ext` quick.
    model_config = ConfigDict(
        extra="forbid", use_attribute_docstrings=True, defer_build=True, ser_json_inf_nan="constants"
    )


class Reporter(Protocol):
    """How long work tells the person who is waiting what is going on."""

    def phase(self, label: str, done: float | None = None, total: float | None = None) -> None:
        """Name the current work and, if known, how far along it is. Cheap enough to call in a loop."""

    def notice(self, message: str) -> None:
        """Say something that stays on the result."""
