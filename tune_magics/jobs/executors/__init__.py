"""Where a job's worker runs. A job's request names its executor, so any kernel can follow and stop it."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

from tune_magics.errors import TuneError, writing_to
from tune_magics.store.job_folder import JobFolder

EXECUTORS = {
    "local": "tune_magics.jobs.executors.local:Subprocess",
    "in-process": "tune_magics.jobs.executors.in_process:InProcess",
    "remote": "tune_magics.jobs.executors.remote:Relayed",
}


class Executor(ABC):
    """The defaults suit a worker that sees the job's own folder."""

    @abstractmethod
    def start(self, folder: JobFolder, environment: Mapping[str, str]) -> Callable[[], bool]:
        """Have `worker.main` work on the folder. Returns a function that says whether it has exited."""

    def is_alive(self, folder: JobFolder) -> bool:
        return folder.has_worker()

    def stop(self, folder: JobFolder) -> None:
        """A file rather than a signal: it works from any kernel, and can never reach the wrong process."""
        with writing_to(folder.path):
            folder.stop_file.touch()

    def sync(self, folder: JobFolder) -> None:  # noqa: B027
        """Bring the worker's new events and files into the folder. It is called at every poll."""


def executor_of(folder: JobFolder) -> Executor:
    folder.require_present()
    try:
        request = folder.read_job()
        name = "remote" if request.remote else request.executor
    except TuneError:
        name = "local"  # A damaged request must not keep its worker from being stopped.
    if name not in EXECUTORS:
        raise TuneError(f"{folder.path.name} runs on {name}, which this tune-magics lacks.", "Upgrade it.")
    return executor_named("remote" if folder.away_file.exists() else name)


def executor_named(name: str) -> Executor:
    return pkgutil.resolve_name(EXECUTORS[name])()
