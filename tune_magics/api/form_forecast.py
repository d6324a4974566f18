"""What the config form says that a run will take."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from tune_magics import units
from tune_magics.api.estimating import survey
from tune_magics.errors import TuneError
from tune_magics.panels.errand import Errand
from tune_magics.panels.live import Live
from tune_magics.planning.estimates import forecast
from tune_magics.specs.options.training import TrainOptions
from tune_magics.specs.plan import Survey

SURVEYED = ("data", "columns", "system", "model", "method", "teacher", "max_length")


class Forecaster:
    """Reads the data and the model on a thread, once. Other settings change the forecast at once."""

    def __init__(self) -> None:
        self._errand: Errand | None = None
        self._subject: list[str | None] | None = None
        self._survey: Survey | None = None

    def forget_failure(self) -> None:
        """The file may have been mended since."""
        if self._errand is not None and self._errand.error:
            self._subject = None

    def values(self, given: Mapping[str, str], options: TrainOptions) -> dict[str, Any]:
        """For the `forecast` template: `waiting`, `error`, or the figures."""
        subject, errand = [given.get(name) for name in SURVEYED], self._errand
        if errand is not None and errand.running:
            errand.cancelled |= subject != self._subject
            return {"waiting": errand.activity or "Reading the data"}
        if errand is None or errand.cancelled or subject != self._subject:
            self._subject, self._survey = subject, None
            self._errand = Errand(partial(self._take_survey, options))
            return {"waiting": "Reading the data"}
        if self._survey is None:
            return {"error": errand.error}
        try:
            return _figures(self._survey, options)
        except TuneError as error:
            return {"error": str(error)}

    def _take_survey(self, options: TrainOptions, _: Errand) -> None:
        with Live("config", "") as live:
            self._survey = survey(options, live)


def _figures(found: Survey, options: TrainOptions) -> dict[str, Any]:
    expected = forecast(found, options)
    plan = expected.plan
    return {
        "memory": f"{units.size(expected.memory_bytes)} of {units.size(expected.available_bytes)} on the {plan.device.name}",
        "share": min(expected.memory_bytes / max(expected.available_bytes, 1), 1),
        "fits": expected.fits,
        "stats": [
            ("Trainable parameters", f"{expected.trainable_parameters:,}"),
            ("Estimated time", units.duration(max(expected.seconds, 1))),
            *([("Steps", f"{plan.steps:,}")] if plan.steps else []),
            ("Rows to train", f"{plan.train_rows:,}"),
            ("Learning rate", f"{plan.lr:g}"),
        ],
    }
