"""What every target can do with one job."""

import os
import pkgutil
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Literal

from tune_magics.errors import TuneError
from tune_magics.records.jobs import Check
from tune_magics.records.remote import Remote
from tune_magics.remote.targets import Target

MACHINES = {
    "ssh": "tune_magics.remote.ssh:SshMachine",
    "slurm": "tune_magics.remote.slurm:SlurmCluster",
    "hf-jobs": "tune_magics.remote.hf_jobs:HfJobs",
    "kaggle": "tune_magics.remote.kaggle_kernels:KaggleKernels",
}
RESULT = "result.zip"
SAVING_SECONDS = 600
"""Of a time limit, this much, or at most a fifth, is kept for saving and for handing the result back."""

State = Literal["absent", "active", "ended"]
"""Absent: nothing runs and nothing is left to fetch."""
Progress = Callable[[float, float], None]


class Unreachable(TuneError):
    """Trying again later may work."""


class Machine(ABC):
    """A job is known by its name alone, so that any process can find it again."""

    has_own_gpus = True
    """Whether every GPU that the job sees is meant for it."""
    cannot_stop = ""

    def __init__(self, target: Target, name: str = "") -> None:
        self.target, self.name = target, name

    @abstractmethod
    def check(self) -> list[Check]:
        """What `doctor` can find without a job."""

    def time_limit(self, remote: Remote) -> float | None:
        return self.target.seconds()

    def terms(self, remote: Remote) -> str:
        """What the user must know before the job is sent."""
        return ""

    @abstractmethod
    def state(self) -> State: ...

    def known_models(self) -> set[str]:
        """The revisions of the local models that it was sent before, and has kept."""
        return set()

    @abstractmethod
    def upload(self, parcel: Path, progress: Progress) -> None: ...

    @abstractmethod
    def start(self, seconds: float | None, secrets: Mapping[str, str]) -> None: ...

    @abstractmethod
    def output(self) -> Iterator[str]:
        """The lines that the job prints, from the first until it ends."""

    @abstractmethod
    def stop(self) -> None:
        """Ask the job to save and end."""

    @abstractmethod
    def fetch(self, folder: Path) -> None:
        """Put the result of a job that has ended into the folder."""

    @abstractmethod
    def remove(self) -> None:
        """Delete all that was sent and made."""

    def last_words(self) -> str:
        """What the service says of a job that left no result."""
        return ""

    # The rest is called on the other machine.

    def is_asked_to_stop(self) -> bool:
        return Path("stop").exists()

    def is_near_limit(self, seconds: float | None, signals: Collection[int]) -> bool:
        spent = time.time() - float(os.environ["TUNE_BOOTED"])
        return seconds is not None and spent > seconds - min(SAVING_SECONDS, seconds / 5)

    def queue_successor(self, progress: str) -> bool:
        """Have another job go on when this one ends. False if the target has no queue."""
        return False

    def deliver(self, result: Path) -> None:  # noqa: B027
        """Put the result where `fetch` finds it."""


def machine_for(target: Target, name: str = "") -> Machine:
    return pkgutil.resolve_name(MACHINES[target.kind])(target, name)
