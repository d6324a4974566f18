"""The plots that stay in a saved notebook. Their colours read on light and dark pages alike."""

import base64
import io
from collections.abc import Sequence
from typing import Any

from tune_magics.specs.export import GgufFile

GREY, BLUE, ORANGE = "#8a8f98", "#4f7df3", "#e8833a"


def loss_plot(curve: dict[str, Any]) -> str:
    return _data_uri(loss_axes(curve))


def loss_axes(curve: dict[str, Any]) -> Any:
    axes = _axes("step", "loss")
    axes.plot(
        *zip(*curve["train"], strict=True),
        color=BLUE,
        linewidth=1.4,
        label="training",
        marker="." * (len(curve["train"]) < 3),
    )
    if curve["validation"]:
        axes.plot(
            *zip(*curve["validation"], strict=True),
            "o-",
            color=ORANGE,
            markersize=4,
            clip_on=False,
            label="validation",
        )
    axes.set_xlim(0, curve["last_step"] * 1.01)
    axes.set_ylim(bottom=0)
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.legend(frameon=False, labelcolor=GREY, fontsize=9)
    return axes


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
    axes.tick_params(colors=GREY, length=0, labelsize=9)
    axes.grid(color=GREY, alpha=0.2)
    axes.spines[:].set_visible(False)
    return axes


def _data_uri(axes: Any) -> str:
    image = io.BytesIO()
    axes.figure.savefig(image, format="png", dpi=160, transparent=True)
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
