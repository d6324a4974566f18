"""The kernel's side of the config form."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from tune_magics.api.following import show_run
from tune_magics.api.form_forecast import Forecaster
from tune_magics.api.run import Run
from tune_magics.api.training import train
from tune_magics.data.picking import Upload, nearby_files, sheet_as_csv
from tune_magics.errors import TuneError
from tune_magics.panels.display import Page, Slot, current_shell
from tune_magics.panels.errand import Errand
from tune_magics.panels.markup import fragment, present
from tune_magics.panels.train_form import form_sections, given_values, train_command, unused_fields
from tune_magics.planning.catalogue import CATALOGUE
from tune_magics.planning.defaults import DEFAULT_MODELS
from tune_magics.planning.host import likely_device
from tune_magics.specs.options.training import TrainOptions
from tune_magics.specs.validation import validate


class ConfigBox:
    def __init__(self, values: dict[str, str]) -> None:
        from tune_magics.panels.widgets import ConfigWidget

        self._values, self._forecaster = values, Forecaster()
        self._upload: Upload | None = None
        self._starting: Errand | None = None
        self._started: tuple[Run, str] | None = None
        self._error = ""
        self._command_slot, self._run_slot = Slot(), Slot()
        models = [
            (entry.id, f"{entry.parameters / 1e9:.2g}B, {entry.license}{', gated' * entry.gated}")
            for entry in CATALOGUE
        ]
        setup = {
            "header_html": fragment("config_header.html"),
            "sections": form_sections(),
            "suggestions": {
                "data": [(path, "") for path in nearby_files()],
                "model": models,
                "teacher": models,
            },
            "placeholders": {
                "data": "tickets.csv",
                "model": DEFAULT_MODELS[likely_device()],
                "system": "none",
            },
        }
        self.widget = ConfigWidget(setup=setup)
        self.widget.on_msg(lambda _, request, buffers: self._respond(request, buffers))
        self._draw()

    def show(self, fallback: Page) -> None:
        Slot().show(self.widget, fallback)
        # A click has no cell of its own to draw in, so the run's places are taken now.
        for slot in (self._command_slot, self._run_slot):
            slot.show(Page("", ""))

    def _respond(self, request: dict[str, Any], buffers: list[memoryview]) -> None:
        reply: dict[str, Any] = {"type": "heard"}
        if request["type"] != "poll":
            self._error = ""
            self._forecaster.forget_failure()
        self._values = request.get("values", self._values)
        try:
            if request["type"] == "upload":
                reply = {"type": "uploaded"}
                reply["path"] = self._receive(request, b"".join(buffers))
            elif request["type"] == "start" and self._starting is None:
                given = self._given()
                self._starting = Errand(partial(self._start, _with_variable(given), train_command(given)))
        except TuneError as error:
            self._error, reply["failed"] = str(error), True
        self._draw()
        self.widget.send(reply)

    def _receive(self, request: dict[str, Any], piece: bytes) -> str | None:
        if request["first"] or self._upload is None:
            self._upload = Upload(request["name"])
        self._upload.add(piece)
        return self._upload.finish() if request["last"] else None

    def _given(self) -> dict[str, str]:
        return given_values(self._values | {"data": sheet_as_csv(self._values.get("data", "").strip())})

    def _start(self, values: dict[str, Any], command: str, _: Errand) -> None:
        self._started = train(**values, background=True), command

    def _draw(self) -> None:
        if self._starting is not None and not self._starting.running:
            self._error, self._starting = self._starting.error, None
            if self._started is not None:
                (run, command), self._started = self._started, None
                present("config", "config", self._command_slot, command=command, sections=[])
                show_run(run._folder, run.cached, self._run_slot)
        given = self._given()
        outlook, valid = self._outlook(given)
        self.widget.update(
            values=self._values,
            unused=unused_fields(self._values),
            command=train_command(given),
            forecast_html=fragment("forecast.html", **outlook),
            error=self._error,
            busy="waiting" in outlook,
            can_start=valid and self._starting is None,
        )

    def _outlook(self, given: dict[str, str]) -> tuple[dict[str, Any], bool]:
        if self._starting is not None:
            return {"waiting": self._starting.activity or "Starting"}, True
        if "data" not in given:
            return {}, False
        try:
            options = validate("train", TrainOptions, _with_variable(given), as_flags=True)
        except TuneError as error:
            return {"error": error.message}, False
        return self._forecaster.values(given, options), True


def _with_variable(given: Mapping[str, str]) -> dict[str, Any]:
    """As on a magic's line: `$name` is that variable, and data needs no `$`."""
    variables, values = current_shell().user_ns, dict[str, Any](given)
    for option, text in given.items():
        if text.startswith("$") and text[1:].isidentifier():
            if text[1:] not in variables:
                raise TuneError(f"There is no variable {text[1:]}.", "Run the cell that makes it.")
            values[option] = variables[text[1:]]
        elif option == "data" and text in variables and not callable(held := variables[text]):
            values[option] = text if isinstance(held, str | Path) and Path(text).exists() else held
    return values
