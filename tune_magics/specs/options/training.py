"""The options of `train`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from tune_magics.specs.export import Classification
from tune_magics.specs.options.common import Name, Options, comma_list
from tune_magics.specs.options.data import DataOptions

Tuning = Literal["lora", "qlora", "dora", "full"]
Precision = Literal["bf16", "fp16", "fp32"]


class Hyperparameters(Options, frozen=True):
    """The options that decide what training learns from given examples."""

    method: Literal["sft"] = "sft"
    """The training objective."""
    tuning: Literal["auto", Tuning] = "auto"
    """Which weights learn. auto is lora, or qlora when the 16-bit model would crowd the GPU."""
    rank: int = Field(default=16, ge=1, le=1024)
    """The adapter's rank. A higher one can learn more and takes more memory."""
    alpha: float | None = Field(default=None, gt=0)
    """The adapter's scale. Default: twice the rank."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """Dropout on the adapter's input."""
    targets: Annotated[tuple[str, ...], BeforeValidator(comma_list)] = Field(
        default=("all-linear",), min_length=1
    )
    """The layers that get an adapter, such as q_proj,v_proj."""
    lr: float | None = Field(default=None, gt=0, le=1)
    """The peak learning rate. Default: chosen from the model's width."""
    epochs: float | None = Field(default=None, gt=0)
    """Passes over the data. Default: 1 to 5, more for fewer rows."""
    max_steps: int | None = Field(default=None, ge=1)
    """Train for this many optimizer steps."""
    minutes: float | None = Field(default=None, gt=0)
    """Train for this long, loading aside. With epochs or max_steps, the first limit reached ends the run."""
    batch_size: int = Field(default=16, ge=1)
    """Rows per optimizer step."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Seeds the split, the order of rows and the adapter's first weights."""
    precision: Literal["auto", Precision] = "auto"
    """The number format to compute in. auto is the fastest that is safe on this device."""


class TrainOptions(Hyperparameters, DataOptions, frozen=True):
    checkpoint_every: int | None = Field(default=None, ge=1)
    """Save a checkpoint every this many steps, besides the one every five minutes."""
    name: Name | None = None
    """A name for the run and its files. Default: the data's name."""
    license: str | None = Field(default=None, max_length=200)
    """The licence of your data, such as cc-by-4.0. It is recorded on all that is made from the run."""
    classification: Classification | None = None
    """How sensitive your data is. It is recorded on all that is made from the run."""
    background: bool = False
    """Return at once and train on. run.wait() follows the run."""
    fresh: bool = False
    """Train again even if the same run exists."""
