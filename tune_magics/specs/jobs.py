"""What a worker is asked to do: the `job.json` in its folder."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from tune_magics.specs.base import Spec
from tune_magics.specs.export import Quant
from tune_magics.specs.model import ModelRef
from tune_magics.specs.options import Hyperparameters

FORMAT_VERSION = 1


class StoredJob(Spec, frozen=True):
    format: int = FORMAT_VERSION


class RenderingJob(StoredJob, frozen=True):
    model: ModelRef
    max_length: int | None
    trust_remote_code: bool


class TokensJob(RenderingJob, frozen=True):
    kind: Literal["tokens"] = "tokens"


class TrainJob(RenderingJob, frozen=True):
    kind: Literal["train"] = "train"
    name: str
    settings: Hyperparameters
    checkpoint_every: int | None
    strict: bool
    data: str
    data_digest: str
    notices: tuple[str, ...]
    """What the check of the data found."""


class ExportJob(StoredJob, frozen=True):
    kind: Literal["export"] = "export"
    step: int
    quants: tuple[Quant, ...]
    imatrix: bool
    merged: bool
    lora: bool
    converter: Path | None


Job = Annotated[TokensJob | TrainJob | ExportJob, Field(discriminator="kind")]
