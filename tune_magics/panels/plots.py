"""The plots that stay in a saved notebook. Their colours read on light and dark pages alike."""

import base64
import io
from collections.abc import Sequence
from typing import Any

from tune_magics.panels import curves
from tune_magics.specs.export import GgufFile
from tune_magics.store.events import History

GREY, BLUE, ORANGE = "#8a8f98", "#4f7df3", "#e8833a"
MOST_POINTS = 600
SMALL_PLOTS_IN_A_ROW = 4


def train_plots(history: History, lead: str) -> list[tuple[str, str]]:
    """The large plot and the row of small ones, each after its description."""
    series = curves.thinned(history.steps, MOST_POINTS)
    lead = lead if lead in series else "Loss"
    plots = [(f"{lead} by step", _data_uri(lead_axes(history, lead, series)))]
    if rest := {title: points for title, points in series.items() if title != lead}:
        plots.append((f"{'; '.join(rest)} by step", _data_uri(_small_axes(history, rest))))
    return plots


def lead_axes(history: History, lead: str, series: dict[str, curves.Points] | None = None) -> Any:
    series = series or curves.thinned(history.steps, MOST_POINTS)
    lead = lead if lead in series else "Loss"
    axes = _axes("step", lead.lower())
    _draw(axes, series.get(lead, []), curves.validation(history).get(lead, []), _end(history))
    if axes.lines:
        axes.legend(frameon=False, labelcolor=GREY, fontsize=9)
    return axes


def _small_axes(history: History, series: dict[str, curves.Points]) -> Any:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    across = min(len(series), SMALL_PLOTS_IN_A_ROW if len(series) not in (5, 6) else 3)
    down = -(-len(series) // across)
    figure = Figure(figsize=(8, 1.15 * down), layout="constrained")
    held_out = curves.validation(history)
    for place, (title, points) in enumerate(series.items(), 1):
        axes = _styled(figure.add_subplot(down, across, place), size=8)
        axes.set_title(title, color=GREY, fontsize=9, loc="left", parse_math=False)
        _draw(axes, points, held_out.get(title, []), _end(history))
        axes.locator_params(nbins=3)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.yaxis.set_major_formatter(
            lambda value, _: f"{value:.0e}" if 0 < abs(value) < 0.01 else f"{value:g}"
        )
    return axes


def _end(history: History) -> int:
    """A run that has ended fills its plot, however many steps were planned."""
    return history.steps[-1].step if history.ended else curves.last_step(history)


def _draw(axes: Any, training: curves.Points, held_out: curves.Points, last_step: int) -> None:
    if training:
        marker = "." * (len(training) < 3)
        axes.plot(*zip(*training, strict=True), color=BLUE, linewidth=1.3, label="training", marker=marker)
    if held_out:
        style = {"color": ORANGE, "markersize": 4, "clip_on": False}
        axes.plot(*zip(*held_out, strict=True), "o-", label="validation", **style)
    axes.set_xlim(0, last_step * 1.01)
    values = [0.0, *(value for _, value in training + held_out)]
    axes.set_ylim(1.08 * min(values), 1.08 * max(values) if any(values) else 1)
    axes.xaxis.get_major_locator().set_params(integer=True)


def size_quality_plot(files: Sequence[GgufFile]) -> str:
    axes = _axes("size in MB", "KL divergence (lower is closer)")
    points = sorted(
        (file.size_bytes / 1e6, file.verification.kl_divergence, file.quant)
        for file in files
        if file.verification
    )
    axes.plot([size for size, _, _ in points], [kl for _, kl, _ in points], "o-", color=BLUE)
    for size, kl, quant in points:
        axes.annotate(quant, (size, kl), xytext=(5, 6), textcoords="offset points", color=GREY, fontsize=9)
    axes.margins(0.1, 0.2)
    return _data_uri(axes)


def _axes(x_label: str, y_label: str) -> Any:
    from matplotlib.figure import Figure  # Not pyplot, which would join the user's own figures.

    axes = Figure(figsize=(8, 2.5), layout="constrained").subplots()
    axes.set_xlabel(x_label, color=GREY, fontsize=9)
    axes.set_ylabel(y_label, color=GREY, fontsize=9)
    return _styled(axes, size=9)


def _styled(axes: Any, size: int) -> Any:
    axes.tick_params(colors=GREY, length=0, labelsize=size)
    axes.grid(color=GREY, alpha=0.2)
    axes.spines[:].set_visible(False)
    return axes


def _data_uri(axes: Any) -> str:
    image = io.BytesIO()
    axes.figure.savefig(image, format="png", dpi=160, transparent=True)
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
