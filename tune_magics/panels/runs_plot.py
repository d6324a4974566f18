"""The overlaid loss curves that stay in a saved notebook."""

import base64
import io
from collections.abc import Sequence
from typing import Any

from tune_magics.panels.plots import BLUE, GREY, ORANGE

COLOURS = (BLUE, ORANGE, "#22a06b", "#d6559d", "#9b6cf0", "#1aa7c2", "#b89a12", "#e5484d")
TITLES = {"train": "Training loss", "validation": "Validation loss"}


def overlaid_plot(curves: Sequence[dict[str, Any]]) -> str:
    """The table beside it is the legend: each run has a dot of its colour."""
    from matplotlib.figure import Figure  # Not pyplot, which would join the user's own figures.

    kinds = [kind for kind in TITLES if any(curve[kind] for curve in curves)]
    figure = Figure(figsize=(8, 2.4))
    # Fixed margins: a layout engine would draw everything twice.
    margins = {"left": 0.06, "right": 0.98, "top": 0.88, "bottom": 0.19, "wspace": 0.16}
    [row] = figure.subplots(1, len(kinds), squeeze=False, sharex=True, gridspec_kw=margins)
    for kind, axes in zip(kinds, row, strict=True):
        for curve in curves:
            if points := curve[kind]:
                marker = "o" if kind == "validation" or len(points) < 3 else ""
                axes.plot(*zip(*points, strict=True), color=curve["colour"], lw=1.4, marker=marker, ms=3)
        axes.set_title(TITLES[kind], loc="left", color=GREY, fontsize=10)
        axes.set_xlabel("step", color=GREY, fontsize=9)
        axes.tick_params(colors=GREY, length=0, labelsize=9)
        axes.locator_params(axis="x", integer=True, nbins=6)
        axes.locator_params(axis="y", nbins=5)
        axes.grid(color=GREY, alpha=0.2)
        axes.spines[:].set_visible(False)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=160, transparent=True)
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
