"""`models`: small models to start from, and whether they fit here."""

from dataclasses import dataclass

from tune_magics.api.verb import verb
from tune_magics.panels.display import Displayed
from tune_magics.panels.markup import present
from tune_magics.planning.catalogue import CATALOGUE, Entry
from tune_magics.planning.fitting import fits, plan_training
from tune_magics.planning.machine import likely_hardware
from tune_magics.specs.options.common import Options
from tune_magics.specs.options.training import Hyperparameters
from tune_magics.specs.plan import Device, RowSizes, Survey

USUAL_ROWS = RowSizes(
    train_rows=1000,
    val_rows=50,
    max_length=1024,
    longest=1024,
    tokens=400,
    targets=150,
    longest_answer=512,
    shared=20,
    attended=100_000,
)


@dataclass(frozen=True)
class Model:
    id: str
    parameters: int
    license: str
    gated: bool
    exports: bool
    tried: bool
    tuning: str | None
    """How it would be trained here. None if it does not fit."""


class ModelList(list[Model], Displayed):
    def __init__(self, device: Device) -> None:
        super().__init__(_model(entry, device) for entry in CATALOGUE)
        self._device = device

    def _show(self) -> None:
        present("models", "models", models=self, device=self._device, row_tokens=USUAL_ROWS.longest)


@verb(Options)
def models(options: Options) -> list[Model]:
    """List small models to start from, and whether each fits on this machine."""
    return ModelList(likely_hardware())


def _model(entry: Entry, device: Device) -> Model:
    survey, settings = Survey(device=device, shape=entry.shape, rows=USUAL_ROWS), Hyperparameters()
    plan = plan_training(settings, survey)
    tuning = plan.tuning if fits(survey, settings, plan) else None
    return Model(entry.id, entry.parameters, entry.license, entry.gated, entry.exports, entry.tried, tuning)
