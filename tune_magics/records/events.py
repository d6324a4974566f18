"""The lines of a job's event log. They are a stored format: add to them, but change none."""

from typing import Annotated, Literal

from pydantic import Field

from tune_magics.errors import TuneError
from tune_magics.records.base import Record
from tune_magics.records.models import TrainPlan

Outcome = Literal["succeeded", "stopped", "failed"]
Status = Literal["running", Outcome]


TRAINING = "Training"
"""The label of the phase in which a run takes its steps."""
SERVING = "Serving"
"""The same for a deployed model that answers."""


class Started(Record, frozen=True):
    """A worker took the job. A resumed job has several."""

    type: Literal["started"] = "started"
    pid: int
    time: float


class Phase(Record, frozen=True):
    type: Literal["phase"] = "phase"
    label: str
    done: float | None = None
    total: float | None = None


class Notice(Record, frozen=True):
    type: Literal["notice"] = "notice"
    message: str


class Planned(Record, frozen=True):
    type: Literal["planned"] = "planned"
    plan: TrainPlan


class Began(Record, frozen=True):
    """Training goes on after this step. Later steps in the log were lost with their worker."""

    type: Literal["began"] = "began"
    step: int
    packed: bool
    trainable_parameters: int


class Step(Record, frozen=True):
    type: Literal["step"] = "step"
    step: int
    loss: float
    lr: float
    grad_norm: float
    epoch: float
    tokens: int
    """Tokens in the step's rows, counting shared ones each time."""
    elapsed: float
    progress: float
    """The share of the schedule that is done."""
    memory_bytes: int | None = None
    """The most that the worker has held on its device so far."""
    measures: dict[str, float] = {}
    """What the method adds to the loss, such as `margin`, `accuracy` or `reward.exact`."""


class Validated(Record, frozen=True):
    type: Literal["validated"] = "validated"
    step: int
    loss: float
    measures: dict[str, float] = {}


class Sample(Record, frozen=True):
    prompt: str
    answer: str
    expected: str | None = None
    reward: float | None = None


class Probed(Record, frozen=True):
    """What the model answers after this step. At step 0 it is the model before training."""

    type: Literal["probed"] = "probed"
    step: int
    samples: tuple[Sample, ...]


class Saved(Record, frozen=True):
    """The run's weights folder now holds this step."""

    type: Literal["saved"] = "saved"
    step: int


class Ended(Record, frozen=True):
    type: Literal["ended"] = "ended"
    status: Outcome
    message: str = ""
    fix: str = ""
    in_log: bool = False
    """Whether `fix` points to the worker's log."""

    @classmethod
    def by(cls, failure: TuneError) -> "Ended":
        return cls(status="failed", message=failure.message, fix=failure.fix, in_log=failure.log is not None)


Event = Annotated[
    Started | Phase | Notice | Planned | Began | Step | Validated | Probed | Saved | Ended,
    Field(discriminator="type"),
]
