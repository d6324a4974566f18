"""The result of `estimate`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tune_magics import units
from tune_magics.panels.markup import present
from tune_magics.planning.estimates import SHARE_OF_PEAK, Forecast
from tune_magics.specs.export import Quant
from tune_magics.specs.options.training import Hyperparameters
from tune_magics.specs.plan import Survey


@dataclass(frozen=True)
class EstimateView:
    model: str
    survey: Survey
    settings: Hyperparameters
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
        return f"{units.size(own.memory_bytes)} on the {own.plan.device.name}, {verdict}"

    def cost(self, forecast: Forecast) -> float | None:
        return None if self.price is None else self.price * forecast.seconds / 3600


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


def _hardware_row(name: str, forecast: Forecast, view: EstimateView) -> list[str]:
    plan, cost = forecast.plan, view.cost(forecast)
    return [
        f"{plan.devices} x " * (plan.devices > 1) + plan.device.name + " (here)" * (name == "here"),
        f"{plan.tuning}, {plan.precision}" + ", checkpointing" * plan.checkpointing,
        f"{units.size(forecast.memory_bytes)} of {units.size(forecast.available_bytes)}",
        units.duration(forecast.seconds) if forecast.fits else "does not fit",
        *([] if cost is None else [f"{cost:.2f}" if forecast.fits else ""]),
    ]


def _sizes(parts: Mapping[Any, float]) -> str:
    return ", ".join(f"{name} {units.size(size)}" for name, size in parts.items() if size)


def _basis(view: EstimateView) -> str:
    method = view.settings.method
    return (
        "The speed here is timed on a matrix product. The times are rough: "
        f"no GPU has been measured, and each is taken to reach {SHARE_OF_PEAK:.0%} of its published peak."
        + f" For {method} they are rougher." * (method != "sft")
        + " The teacher's pass is not counted." * (method == "distill")
    )
