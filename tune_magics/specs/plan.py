"""The hardware, the model's size, and the settings chosen from them."""

from typing import Literal

from tune_magics.specs.base import Spec
from tune_magics.specs.options.training import Precision, Tuning


class Device(Spec, frozen=True):
    kind: Literal["cuda", "mps", "cpu"]
    name: str
    memory_bytes: int
    native_bf16: bool
    flops: dict[Precision, float] = {}
    """Arithmetic a second in a large matrix product. Only an estimate needs it."""


class ModelShape(Spec, frozen=True):
    model_type: str
    parameters: int
    layers: int
    hidden: int
    intermediate: int
    vocabulary: int
    context: int
    attention_width: int
    """Heads times their size."""
    key_width: int
    """The same for the keys, which may have fewer heads."""
    linears: dict[str, tuple[int, int, int]]
    """The layers that can take an adapter, by name: inputs, outputs, and how many there are."""
    packable: bool


class RowSizes(Spec, frozen=True):
    """A dataset in one model's tokens. The means are over rows."""

    train_rows: int
    val_rows: int
    max_length: int
    longest: int
    tokens: float
    targets: float
    """Tokens that get loss."""
    longest_answer: int
    shared: float
    """Tokens that a row has in common with the others in its step."""
    attended: float
    """Pairs of a token and an earlier one."""


class Survey(Spec, frozen=True):
    """All that an estimate needs, found without the model's weights."""

    device: Device
    shape: ModelShape
    rows: RowSizes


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
    devices: int = 1
