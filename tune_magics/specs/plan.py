"""The hardware, the model's size, and the settings chosen from them."""

from typing import Literal

from tune_magics.specs.base import Spec
from tune_magics.specs.options.training import Precision, Tuning


class Device(Spec, frozen=True):
    kind: Literal["cuda", "mps", "cpu"]
    name: str
    memory_bytes: int
    native_bf16: bool


class ModelShape(Spec, frozen=True):
    model_type: str
    parameters: int
    layers: int
    hidden: int
    intermediate: int
    vocabulary: int
    context: int


class TrainPlan(Spec, frozen=True):
    """Every setting of a run, with nothing left on auto."""

    device: Device
    tuning: Tuning
    precision: Precision
    lr: float
    steps: int | None
    """None: only the clock ends the run."""
    max_length: int
    token_budget: int
    """Distinct tokens in one forward pass. A step that has more takes several passes."""
    checkpointing: bool
    train_rows: int
    val_rows: int
