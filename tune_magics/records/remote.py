"""What is stored about a job that runs on another machine, and about a model that is served there."""

from tune_magics.records.base import Record
from tune_magics.records.events import Ended


class Remote(Record, frozen=True):
    """Where a request is to be done."""

    target: str
    """As it was typed. It can hold no secret."""
    expected_seconds: float | None = None
    """For a paid target: what the estimate says."""


class Away(Record, frozen=True):
    """`away.json`, which a job's folder has from when the job is sent until its results are back."""

    target: str
    place: str
    """The target, in words."""
    name: str
    """What the job is called there."""
    terms: str = ""
    """Its price and time limit."""
    cannot_stop: str = ""
    """For a target that cannot stop a job: what to do instead."""
    started: bool = False
    lost: bool = False
    """The last try to reach it failed for good. If a stop then fails too, the job is given up."""
    ended: Ended | None = None
    """Set once its results are in the folder, and only the copy there is left to remove."""


class Manifest(Record, frozen=True):
    """`parcel.json`, which tells the other machine what it was sent."""

    target: str
    name: str
    folder: str
    """The job's folder in the parcel."""
    log_bytes: int
    """Of the event log as it was sent. Only what follows is sent back."""
    requirements: list[str]
    needs_llama: bool
    python: str | None
    """The version that a pickled function needs, such as 3.12."""
    seconds: float | None
    """The time limit."""


class Deployment(Record, frozen=True):
    """`deployment.json`: a GGUF that is served somewhere else."""

    format: int = 1
    target: str
    place: str
    label: str
    model: str
    """Its name in requests."""
    run: str | None
    """The id of the run that it was exported from."""
    url: str = ""
    """Empty until the endpoint has one."""
    terms: str = ""
    endpoint: str | None = None
    """The name of a Hugging Face endpoint, and of its repository."""
