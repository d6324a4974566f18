"""`config`: a form that sets up a run, shows its memory and time, and writes the train cell that does the same."""

import filecmp
import itertools
import os
import re
import shlex
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import parse_qs, urlsplit

from pydantic import BeforeValidator, Field

from tune_magics import units
from tune_magics.data.reading import column_choice
from tune_magics.data.shapes.ranking import ColumnChoice, UnclearColumns, columns_option
from tune_magics.display.live import Live
from tune_magics.display.markup import as_page, fragment, present
from tune_magics.display.slots import (
    BackgroundTask,
    Displayed,
    Latest,
    Page,
    Slot,
    current_shell,
    display_mode,
    notebook_variables,
)
from tune_magics.errors import TuneError, did_you_mean, flag, writing_to
from tune_magics.host.machine import likely_device
from tune_magics.planning.defaults import DEFAULT_MODELS
from tune_magics.planning.estimates import forecast
from tune_magics.records.jobs import SurveyRequest, TrainSettings
from tune_magics.records.models import Survey
from tune_magics.scratch import Scratch
from tune_magics.store.resolve import resolve_run
from tune_magics.verbs.columns import column_menus
from tune_magics.verbs.fields import default_text, form_groups, stamp, suggestions, unused_train_options
from tune_magics.verbs.options import Columns, DataOptions, Options, System, path_as_text, variable_name
from tune_magics.verbs.recipe_format import holds
from tune_magics.verbs.train.formatting import FormatOptions
from tune_magics.verbs.train.hardware import choose_devices, rented_hardware, spread_of, survey
from tune_magics.verbs.train.inputs import find_teacher, require_suitable_options, starting_point
from tune_magics.verbs.train.options import TrainOptions
from tune_magics.verbs.train.run import Run, show_run
from tune_magics.verbs.train.verb import train
from tune_magics.verbs.variables import substituted
from tune_magics.verbs.verb import option_groups, parse_options, validate, verb

Values = Mapping[str, str | list[str]]

SURVEYED = tuple(
    name
    for name in TrainOptions.model_fields
    if name in (*DataOptions.model_fields, *FormatOptions.model_fields, *SurveyRequest.model_fields)
    or name in ("teacher", "revision", "seed")
)
"""The options that the slow part of the forecast depends on."""
REQUIRED_BY_A_METHOD = ("reward", "teacher")
PLAIN_WORD = re.compile(r"[\w./~@$][\w./,=:@+~-]*")
QUOTABLE = re.compile(r'[^\W_][^"\\\x00-\x1f\x85\u2028\u2029]*')


class ConfigOptions(Options, frozen=True):
    data: Any = Field(default=None, kw_only=False)
    """The data that the form starts with: anything that train reads."""
    model: Annotated[str | None, BeforeValidator(path_as_text)] = Field(default=None, kw_only=False)
    """The model that the form starts with."""
    columns: Columns = Field(default=None, kw_only=False)
    system: System = None


class Form(Displayed):
    def __init__(self, values: Values) -> None:
        self._values = values

    def __repr__(self) -> str:
        return "<Form: it shows in a notebook>"

    def _show(self) -> None:
        if display_mode() == "widget":
            ConfigPanel(self._values).show()
            return
        main = form_groups(TrainOptions, {"Main": option_groups(TrainOptions)["Main"]}, {})[0]["fields"]
        command = train_command(given_values(self._values))
        present("config", "config", title="Set up a run", command=command, fields=main, forecast_html="")


@verb(ConfigOptions)
def config(options: ConfigOptions) -> Form:
    """Set up a run in a form, with its memory and time, and get the train cell that does the same."""
    values = {
        "data": _data_as_text(options.data),
        "model": options.model,
        "columns": columns_option(options.columns or {}),
        "system": options.system,
    }
    return Form({name: text for name, text in values.items() if text})


class ConfigPanel:
    def __init__(self, values: Values) -> None:
        from tune_magics.display.widgets import ConfigWidget

        self._values = values
        self._survey, self._choice = Latest[tuple[Survey, bool]](), Latest[ColumnChoice]()
        self._upload: Upload | None = None
        self._starting: BackgroundTask | None = None
        self._started: tuple[Run, str] | None = None
        self._error = self._message = ""
        groups = option_groups(TrainOptions)
        elsewhere = ("columns", "background", *REQUIRED_BY_A_METHOD)
        groups = {title: [name for name in names if name not in elsewhere] for title, names in groups.items()}
        groups["Main"] += REQUIRED_BY_A_METHOD
        setup = {
            "header_html": fragment("config_header.html"),
            "groups": form_groups(TrainOptions, groups, suggestions()),
            "placeholders": {
                "data": "tickets.csv",
                "model": DEFAULT_MODELS[likely_device()],
                "system": "none",
            },
            "costly": SURVEYED,
        }
        self.widget = ConfigWidget(self._respond, setup=setup)
        self.widget.other_slots = [Slot(), Slot()]

    def show(self) -> None:
        Slot().show(self.widget, self._draw())
        for slot in self.widget.other_slots:
            slot.reserve()

    def _respond(self, request: dict[str, Any]) -> None:
        reply: dict[str, Any] = {}
        if request["type"] != "poll":
            self._error = self._message = ""
            for work in (self._survey, self._choice):
                if work.error and not isinstance(work.failure, UnclearColumns):
                    work.forget()  # The network may be back.
        self._values = request.get("values", self._values)
        try:
            if request["type"] == "upload":
                reply = {"type": "uploaded"}
                reply["path"] = self._receive(request, request.get("bytes", b""))
            elif request["type"] == "start" and self._starting is None:
                given = self._given()
                self._starting = BackgroundTask(
                    partial(self._start, _with_variables(given), train_command(given))
                )
        except TuneError as error:
            self._error, reply["failed"] = str(error), True
        self.widget.slot.keep(self._draw())
        if "type" in reply:
            self.widget.send(reply)

    def _receive(self, request: dict[str, Any], piece: bytes) -> str | None:
        if request["first"] or self._upload is None:
            self._upload = Upload(request["name"])
        self._upload.add(piece)
        return self._upload.finish() if request["last"] else None

    def _given(self) -> Values:
        data = self._values.get("data", "")
        return given_values(
            {**self._values, "data": sheet_as_csv(data.strip()) if isinstance(data, str) else data}
        )

    def _start(self, values: dict[str, Any], command: str, _: BackgroundTask) -> None:
        self._started = train(**values, background=True), command

    def _show_started(self, run: Run, command: str) -> None:
        notebook_variables()["run"] = run
        self._message = f"The variable run now holds {resolve_run(run).label}."
        cell, panel = self.widget.other_slots
        present(
            "config",
            "config",
            cell,
            title="The cell for this run",
            command=command,
            fields=[],
            forecast_html="",
        )
        show_run(resolve_run(run), run.cached, panel)

    def _draw(self) -> Page:
        """Returns the static twin."""
        if self._starting is not None and not self._starting.running:
            self._error, self._starting = self._starting.error, None
            if self._started is not None:
                started, self._started = self._started, None
                self._show_started(*started)
        given = self._given()
        estimate = self._forecast(given)
        columns = self._columns(given)
        shown = {"command": train_command(given), "forecast_html": fragment("forecast.html", **estimate)}
        is_sound = "waiting" in estimate or estimate.get("fits", False)
        self.widget.update(
            values=dict(self._values),
            columns=columns,
            unused=unused_train_options(self._values),
            error=self._error,
            message=self._message or "The cell does the same, with no clicks.",
            busy="waiting" in estimate or bool(self._choice.waiting),
            can_start=is_sound and not self._error and self._starting is None,
            **shown,
        )
        if "waiting" in estimate:
            shown["forecast_html"] = ""
        return as_page("config", "config", title="Set up a run", fields=[], **shown)

    def _columns(self, given: Values) -> dict[str, Any]:
        reading = {name: given[name] for name in ("data", "columns", "split", "encoding") if name in given}
        options, _ = parse_options(DataOptions, substituted(reading, notebook_variables(), []))
        if options is None or options.data is None:
            self._choice.forget()
            return {}
        inputs = [given["data"], stamp(given["data"]), options.split, options.encoding]
        self._choice.update(
            inputs, partial(column_choice, options.data, split=options.split, encoding=options.encoding)
        )
        unclear = self._survey.failure
        doubt = unclear.message if isinstance(unclear, UnclearColumns) else ""
        return column_menus(self._choice.value, options.columns, doubt) if self._choice.value else {}

    def _forecast(self, given: Values) -> dict[str, Any]:
        """For the `forecast` template: `waiting`, `error`, `hint`, or the figures."""
        if self._starting is not None:
            return {"waiting": self._starting.activity or "Starting"}
        if "data" not in given:
            return {"hint": "Choose the data, and the memory and time that the run needs appear here."}
        try:
            options = validate("train", TrainOptions, _with_variables(given), as_flags=True)
            require_suitable_options(options)
            inputs = [
                [given.get(name) for name in SURVEYED],
                [stamp(given.get(name)) for name in ("data", "val")],
            ]
            inputs.append(
                [repr(options.model), repr(options.teacher)]
            )  # A variable may hold another run by now.
            self._survey.update(inputs, partial(_take_survey, options))
            if self._survey.value:
                return _figures(*self._survey.value, options)
        except TuneError as error:
            return {"error": str(error)}
        if isinstance(self._survey.failure, UnclearColumns):
            return {
                "hint": "Confirm the columns above, and the memory and time that the run needs appear here."
            }
        return {"waiting": self._survey.waiting} if self._survey.waiting else {"error": self._survey.error}


def _take_survey(options: TrainOptions) -> tuple[Survey, bool]:
    """The survey, and whether the run goes on from an earlier one."""
    with Live("config", "") as live:
        surveyed, start = survey(options, live)
    find_teacher(options)
    return surveyed, start.parent is not None


def train_command(given: Values) -> str:
    """A magic's line if that can hold every value, and else the Python call. Either assigns `run`."""
    texts = {
        name: [value] if isinstance(value, str) else value
        for name, value in {"data": "DATA", **given}.items()
    }
    in_shell, words = current_shell() is None, []
    for name, items in texts.items():
        for text in items:
            if TrainOptions.model_fields[name].annotation in (bool, bool | None):
                words.append(flag(name if text == "true" else f"no_{name}"))
            else:
                words += [text] if name == "data" else [flag(name), text]
    if in_shell:
        return shlex.join(["tune-magics", "train", *words])
    if all(
        PLAIN_WORD.fullmatch(text) or QUOTABLE.fullmatch(text) for items in texts.values() for text in items
    ):
        quoted = (
            word if re.fullmatch(r"--[\w-]+", word) or PLAIN_WORD.fullmatch(word) else f'"{word}"'
            for word in words
        )
        return " ".join(["run = %tune train", *quoted])
    arguments = "".join(
        f"    {name}={_as_python(name, value)},\n" for name, value in {"data": "DATA", **given}.items()
    )
    return f"import tune_magics\n\nrun = tune_magics.train(\n{arguments})\nrun"


def _as_python(name: str, value: str | list[str]) -> str:
    if isinstance(value, list):
        return repr(value)
    if substituted({name: value}, notebook_variables(), [])[name] is not value:
        return variable_name(value) or value
    annotation = TrainOptions.model_fields[name].annotation
    if holds(annotation, bool):
        return str(value == "true")
    is_number = holds(annotation, int, float) and re.fullmatch(r"(0|[1-9]\d*)(\.\d+)?(e-?\d+)?", value)
    return value if is_number else repr(value)


def given_values(values: Values) -> Values:
    """Those that the command needs, in the form's order."""
    names = [name for names in option_groups(TrainOptions).values() for name in names if name in values]
    typed = {name: value.strip() if isinstance(value := values[name], str) else value for name in names}
    return {
        name: value
        for name, value in typed.items()
        if value not in ("", default_text(TrainOptions, name)) and name not in unused_train_options(values)
    }


def _data_as_text(data: Any) -> str:
    if data is None or isinstance(data, str | os.PathLike):
        return os.fsdecode(data or "")
    variables = notebook_variables()
    if names := [name for name, value in variables.items() if value is data and not name.startswith("_")]:
        return names[0]
    raise TuneError(
        f"This {type(data).__name__} has no name that the form's cell could use.",
        "Put it in a variable of the notebook, or give a file.",
    )


class Upload:
    """A file that arrives in pieces. It appears in the working folder only when whole, and replaces nothing."""

    def __init__(self, name: str) -> None:
        self._name = re.sub(r"[^\w.-]+", "_", re.split(r"[\\/]", name)[-1]).lstrip(".-")[-120:] or "upload"
        self._scratch = Scratch()
        self._file = self._scratch.path / "upload"

    def add(self, piece: bytes) -> None:
        with writing_to(self._file), self._file.open("ab") as file:
            file.write(piece)

    def _is_free_or_same(self, path: Path) -> bool:
        if path.is_file():
            return filecmp.cmp(path, self._file, shallow=False)
        return not (path.exists() or path.is_symlink())

    def finish(self) -> str:
        stem, dot, suffixes = self._name.partition(".")
        numbered = (Path(f"{stem}-{number}{dot}{suffixes}") for number in itertools.count(2))
        with writing_to(Path.cwd()), self._scratch:
            path = next(filter(self._is_free_or_same, itertools.chain([Path(self._name)], numbered)))
            if not path.exists():
                try:
                    shutil.move(self._file, path)
                except OSError:
                    path.unlink(missing_ok=True)
                    raise
        return str(path)


def _with_variables(given: Values) -> dict[str, Any]:
    mistakes: list[str] = []
    values = substituted(given, notebook_variables(), mistakes)
    if mistakes:
        raise TuneError(" ".join(mistakes))
    return values


def sheet_as_csv(address: str) -> str:
    """The download address of a shared Google Sheet's open tab. Any other text comes back as it is."""
    match = re.match(r"https://docs\.google\.com/spreadsheets/(?:u/\d+/)?d/(e/)?([\w-]+)", address)
    if match is None:
        return address
    parts = urlsplit(address)
    if parts.path.endswith(("/export", "/pub", "/gviz/tq")) and re.search(r"csv|tsv|xlsx", parts.query):
        return address
    tab = (parse_qs(parts.query) | parse_qs(parts.fragment)).get("gid", [""])[0]
    download = f"e/{match[2]}/pub?output=csv" if match[1] else f"{match[2]}/export?format=csv"
    return f"https://docs.google.com/spreadsheets/d/{download}" + (f"&gid={tab}" if tab.isdecimal() else "")


def _figures(surveyed: Survey, continues: bool, options: TrainOptions) -> dict[str, Any]:
    # A run that goes on from another keeps its adapter's settings. Finding those takes no network.
    settings = starting_point(options).settings if continues else options.as_record(TrainSettings)
    if (layers := surveyed.shape.linears) and settings.targets != ("all-linear",):
        for target in settings.targets:
            if target.rsplit(".", 1)[-1] not in layers:
                raise TuneError(
                    f"This model has no layer {target!r} that can take an adapter.{did_you_mean(target, layers)}",
                    f"Give all-linear, or some of: {','.join(sorted(layers))}",
                )
    spread = spread_of(options, choose_devices(options))
    if rented := rented_hardware(options):
        surveyed, spread = surveyed.model_copy(update={"device": rented[0]}), rented[1]
    expected = forecast(surveyed, settings, spread)
    plan = expected.plan
    return {
        "memory": f"{units.size(expected.memory_bytes)} of {units.size(expected.available_bytes)} on the {plan.device.name}",
        "share": min(expected.memory_bytes / max(expected.available_bytes, 1), 1),
        "fits": expected.fits or bool(options.remote and not rented),
        "stats": [
            ("Trainable parameters", f"{expected.trainable_parameters:,}"),
            ("Estimated time", units.duration(max(expected.seconds, 1))),
            *([("Steps", f"{plan.steps:,}")] if plan.steps else []),
            ("Rows to train", f"{plan.train_rows:,}"),
            ("Learning rate", f"{plan.lr:g}"),
        ],
    }
