"""`estimate`: the memory, time, disk and cost of a run, before any weights are downloaded."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field

from tune_magics import units
from tune_magics.display.live import Live
from tune_magics.display.markup import present
from tune_magics.display.slots import Displayed
from tune_magics.errors import TuneError
from tune_magics.planning.estimates import (
    GPUS,
    SHARE_OF_MEASURED,
    SHARE_OF_PEAK,
    Forecast,
    disk_bytes,
    forecast,
    gguf_bytes,
)
from tune_magics.planning.memory import Spread, cache_bytes, nearest_fitting
from tune_magics.planning.methods import METHODS
from tune_magics.records.export import Quant
from tune_magics.records.jobs import TrainSettings
from tune_magics.records.models import Survey
from tune_magics.records.resident import USUAL_CONTEXT
from tune_magics.verbs.train.hardware import choose_devices, rented_hardware, spread_of, survey
from tune_magics.verbs.train.inputs import (
    require_suitable_options,
)
from tune_magics.verbs.train.options import TrainOptions
from tune_magics.verbs.verb import verb


class EstimateOptions(TrainOptions, frozen=True):
    price: float | None = Field(default=None, ge=0)
    """The price of an hour on the hardware, in any currency, to work out the cost."""
    hardware: Literal["here", "t4", "l4", "a10g", "a100", "h100"] = "here"
    """Which hardware the result's own figures are for. The panel shows them all."""


@dataclass(frozen=True)
class EstimateView:
    model: str
    survey: Survey
    settings: TrainSettings
    chosen: Forecast
    forecasts: dict[str, Forecast]
    advice: str
    price: float | None
    disk: dict[str, int]
    ggufs: dict[Quant, int]
    cache: tuple[int, int]
    """A context length, and the bytes of its keys and values."""

    @property
    def headline(self) -> str:
        own = self.chosen
        verdict = f"about {units.duration(own.seconds)}" if own.fits else "it does not fit"
        place = f"each of {own.plan.shards} shards on the" if own.plan.shards > 1 else "the"
        return f"{units.size(own.memory_bytes)} on {place} {own.plan.device.name}, {verdict}"

    def cost(self, forecast: Forecast) -> float | None:
        return None if self.price is None else self.price * forecast.seconds / 3600


class Estimate(Displayed):
    """What a run would take on one kind of hardware."""

    def __init__(self, view: EstimateView) -> None:
        self._view = view
        own = view.chosen
        self.memory_bytes = own.memory_bytes
        """The peak on each device. On a CPU, of the whole worker."""
        self.seconds = own.seconds
        """Of training and validation, without the download and loading."""
        self.fits = own.fits
        self.cost = view.cost(own)
        """None without a price."""
        self.disk_bytes = sum(view.disk.values())
        """For the base model, the run and one export."""
        self.gguf_bytes = view.ggufs
        """The size of each type."""

    def __repr__(self) -> str:
        return f"<Estimate: {self._view.headline}>"

    def _show(self) -> None:
        show_estimate(self._view)


@verb(EstimateOptions)
def estimate(options: EstimateOptions) -> Estimate:
    """Work out the memory, time, disk and cost of a train command, here and on common GPUs."""
    require_suitable_options(options)
    with Live("estimate", "Preparing") as live:
        here, start = survey(options, live)
    elsewhere = spread_of(options, options.devices or 1 + bool(options.shard))
    spread = spread_of(options, choose_devices(options)) if options.hardware == "here" else elsewhere
    surveys = {"here": here} | {name: here.model_copy(update={"device": gpu}) for name, gpu in GPUS.items()}
    hardware, price = str(options.hardware), options.price
    if hardware == "here" and (rented := rented_hardware(options)):
        device, spread, listed_price = rented
        hardware, price = "rented", listed_price if price is None else price
        surveys = {hardware: here.model_copy(update={"device": device})} | surveys
    elif hardware == "here" and options.remote:
        raise TuneError(
            "What that machine has is not known here.",
            "Name its GPU, as in --hardware a100, or leave out --remote.",
        )
    chosen = forecast(surveys[hardware], start.settings, spread)
    others = {name: _forecast_or_none(other, start.settings, elsewhere) for name, other in surveys.items()}
    context = min(USUAL_CONTEXT, here.shape.context)
    return Estimate(
        EstimateView(
            model=start.model.public_name,
            survey=here,
            settings=start.settings,
            chosen=chosen,
            forecasts={name: result for name, result in (others | {hardware: chosen}).items() if result},
            advice="" if chosen.fits else nearest_fitting(surveys[hardware], start.settings, spread),
            price=price,
            disk=disk_bytes(here.shape, chosen.trainable_parameters),
            ggufs=gguf_bytes(here.shape),
            cache=(context, cache_bytes(here.shape, context)),
        )
    )


def show_estimate(view: EstimateView) -> None:
    own, rows = view.chosen, view.survey.rows
    stats = [
        ("Memory", f"{units.size(own.memory_bytes)} of {units.size(own.available_bytes)}"),
        ("Time", units.duration(own.seconds) if own.fits else "–"),
        ("Disk", units.size(sum(view.disk.values()))),
        ("Weights that learn", f"{own.trainable_parameters:,}"),
    ]
    schedule = units.count(own.plan.steps, "step") if own.plan.steps else f"{view.settings.minutes:g} minutes"
    facts = [
        ("Memory", _sizes(vars(own.memory))),
        ("Disk", _sizes(view.disk)),
        ("GGUF", _sizes(view.ggufs)),
        ("Chat", f"the GGUF, and {units.size(view.cache[1])} of KV cache for {view.cache[0]:,} tokens"),
        (
            "Assumes",
            f"{schedule} of {view.settings.batch_size} rows, of {rows.tokens:,.0f} tokens on average, "
            f"{rows.shared:,.0f} of them shared. The download and loading come on top.",
        ),
        ("Basis", _basis(view)),
    ]
    hardware = [_hardware_row(name, forecast, view) for name, forecast in view.forecasts.items()]
    present("estimate", "estimate", view=view, stats=stats, facts=facts, hardware=hardware)


def _sizes(parts: Mapping[Any, float]) -> str:
    return ", ".join(f"{name} {units.size(size)}" for name, size in parts.items() if size)


def _basis(view: EstimateView) -> str:
    method = view.settings.method
    return (
        "Matrix products, memory traffic and kernel launches are counted, and this machine's speed is timed. "
        f"No GPU has been measured: each is taken to reach {SHARE_OF_PEAK * SHARE_OF_MEASURED:.0%} of its published peak."
        + ("" if METHODS[method].imitates else f" For {method} they are rougher.")
        + (" The teacher's pass is not counted." if METHODS[method].needs_teacher else "")
    )


def _hardware_row(name: str, forecast: Forecast, view: EstimateView) -> list[str]:
    plan, cost = forecast.plan, view.cost(forecast)
    device = f"{plan.devices} x {plan.device.name}" if plan.devices > 1 else plan.device.name
    return [
        f"{device} (here)" if name == "here" else device,
        f"{plan.tuning}, {plan.precision}"
        + (", checkpointing" if plan.checkpointing else "")
        + (", sharded" if plan.shards > 1 else ""),
        f"{units.size(forecast.memory_bytes)} of {units.size(forecast.available_bytes)}",
        units.duration(forecast.seconds) if forecast.fits else "does not fit",
        *([] if cost is None else [f"{cost:.2f}" if forecast.fits else ""]),
    ]


def _forecast_or_none(surveyed: Survey, settings: TrainSettings, spread: Spread) -> Forecast | None:
    try:
        return forecast(surveyed, settings, spread)
    except TuneError:  # The device lacks the precision that was asked for.
        return None
