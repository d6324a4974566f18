"""`config`: a form that writes a train cell."""

import os
from typing import Any

from tune_magics.api.config_box import ConfigBox
from tune_magics.api.verb import verb
from tune_magics.errors import TuneError
from tune_magics.panels.display import Displayed, current_shell, display_mode
from tune_magics.panels.markup import as_page, present
from tune_magics.panels.train_form import form_sections, given_values, train_command
from tune_magics.specs.options.form import ConfigOptions


class Form(Displayed):
    def __init__(self, values: dict[str, str]) -> None:
        self._values = values

    def __repr__(self) -> str:
        return "<Form: it shows in a notebook>"

    def _show(self) -> None:
        static: dict[str, Any] = {
            "command": train_command(given_values(self._values)),
            "sections": form_sections(),
        }
        if display_mode() == "widget":
            ConfigBox(dict(self._values)).show(as_page("config", "config", **static))
        else:
            present("config", "config", **static)


@verb(ConfigOptions)
def config(options: ConfigOptions) -> Form:
    """Set up a run in a form, with its memory and time, and get the train cell that does the same."""
    columns = ",".join(f"{role}={column}" for role, column in (options.columns or {}).items())
    values = {
        "data": _as_typed(options.data),
        "model": options.model,
        "columns": columns,
        "system": options.system,
    }
    return Form({name: text for name, text in values.items() if text})


def _as_typed(data: Any) -> str:
    if data is None or isinstance(data, str | os.PathLike):
        return os.fsdecode(data or "")
    variables = getattr(current_shell(), "user_ns", {})
    if names := [name for name, value in variables.items() if value is data and not name.startswith("_")]:
        return names[0]
    raise TuneError(
        f"This {type(data).__name__} has no name that the form's cell could use.",
        "Put it in a variable of the notebook, or give a file.",
    )
