"""The one way to run a job: find its folder by its key, lock, start, and follow it to its end."""

import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic

from filelock import FileLock

from tune_magics.base_models.hub import hub_environment
from tune_magics.display.live import JobView, Live, phase_fields
from tune_magics.errors import TuneError, writing_to
from tune_magics.jobs.executors import executor_of
from tune_magics.jobs.resident import unload_models
from tune_magics.records.jobs import JobRequest
from tune_magics.scratch import keep_scratch, make_scratch, remove_scratch
from tune_magics.store import handover
from tune_magics.store.job_folder import JobFolder
from tune_magics.store.registry import changing_runs
from tune_magics.store.runs import FolderT, create_home, folder_for, home

POLL_SECONDS = 0.2


@dataclass(kw_only=True)
class Job(Generic[FolderT]):
    """What a verb wants done, and where. `run` calls the three methods under its lock."""

    request: JobRequest
    kind: type[FolderT]
    parent: Path = field(default_factory=make_scratch)
    key: str = ""
    """The name of its folder in `parent`. Without one, the folder is deleted when its JobFolder is collected."""
    fresh: bool = False
    write_inputs: Callable[[FolderT], object] = lambda _: None
    environment: Mapping[str, str] = field(default_factory=dict)
    handover: bytes = b""
    """Bytes that reach the worker without being stored in the job's folder."""
    loads_model: bool = False
    """Whether chats must give up their models' memory first."""

    def find(self) -> FolderT:
        folder = folder_for(self.kind, self.parent, self.key or "job", self.fresh)
        if not self.key:
            weakref.finalize(folder, remove_scratch, self.parent)
        return folder

    def is_done(self, folder: FolderT) -> bool:
        return folder.is_complete

    def prepare(self, folder: FolderT) -> None:
        folder.write_job(self.request)
        self.write_inputs(folder)


@dataclass
class Launch(Generic[FolderT]):
    """A job's folder, and what `run` found or did there."""

    folder: FolderT
    reused: bool = False
    """The work was already done."""
    joined: bool = False
    """Another call had started the worker."""
    interrupted: bool = False


def run(
    job: Job[FolderT], on_poll: Callable[[Launch[FolderT]], None], timeout: float | None = None
) -> Launch[FolderT]:
    """Reuse the job, join its worker or start one, then wait. Two kernels that both ask get one worker."""
    while (launch := _launch(job)) is None:
        time.sleep(0.05)
    if not launch.reused:
        launch.interrupted |= wait(launch.folder, lambda: on_poll(launch), timeout)
    return launch


def complete(job: Job[FolderT], live: Live, resumes: bool = False) -> Launch[FolderT]:
    """`run` a job that has nothing to show but its progress, and raise unless it succeeds."""

    def draw(launch: Launch[FolderT]) -> None:
        history = launch.folder.history
        live.update(JobView(live.verb, live.title, notices=history.notices, **phase_fields(history.phase)))

    launch = run(job, draw)
    folder = launch.folder
    if launch.interrupted or folder.status == "stopped":
        fix = f"Run it again to {'go on' if resumes else 'start over'}."
        raise TuneError(f"The {live.verb} was interrupted.", fix, job=folder.path)
    if folder.status != "succeeded":
        failure = folder.failure()
        if failure.log and not job.key:
            keep_scratch(job.parent)
        raise failure
    return launch


def wait(folder: JobFolder, on_poll: Callable[[], None] = lambda: None, timeout: float | None = None) -> bool:
    """Wait in the caller's thread until the worker is gone or the time is up. Returns whether that was interrupted.

    An interrupt asks the job to save and stop. A second one stops waiting for that.
    """
    executor = executor_of(folder)

    def follow(deadline: float) -> None:
        pause = 0.02  # Short at first, since many jobs are.
        while executor.is_alive(folder) and time.monotonic() < deadline:
            executor.sync(folder)
            on_poll()
            time.sleep(pause := min(1.3 * pause, POLL_SECONDS))
        executor.sync(folder)

    try:
        follow(float("inf") if timeout is None else time.monotonic() + timeout)
    except KeyboardInterrupt:
        executor.stop(folder)
        with suppress(KeyboardInterrupt):
            follow(float("inf"))
        return True
    return False


def request_stop(folder: JobFolder) -> None:
    executor_of(folder).stop(folder)


def stop_and_wait(folder: JobFolder) -> None:
    """Raises if the job is on a machine that could not be told."""
    was_away = folder.away_file.exists()
    request_stop(folder)
    if wait(folder):
        raise KeyboardInterrupt
    if was_away and folder.status == "failed":
        raise folder.failure()


def _launch(job: Job[FolderT]) -> Launch[FolderT] | None:
    """None while the job's last worker has ended but not yet exited."""
    with _locked(job.parent):
        folder = job.find()
        if folder.status == "running":
            return Launch(folder, joined=True)
        if job.is_done(folder):
            return Launch(folder, reused=True)
        if folder.has_worker():
            return None
        job.prepare(folder)
        return Launch(folder, interrupted=_start(job, folder))


@contextmanager
def _locked(parent: Path) -> Iterator[None]:
    """Inside TUNE_HOME, take the lock of `runs remove`, so that a job cannot be removed while it starts."""
    with writing_to(parent):
        if at_home := parent.is_relative_to(home()):
            create_home()
        with changing_runs() if at_home else FileLock(parent / ".start.lock"):
            yield


def _start(job: Job[FolderT], folder: FolderT) -> bool:
    """Returns whether it was interrupted. The worker is then asked to stop."""
    if job.loads_model:
        unload_models()
    environment = dict(job.environment)
    for model in job.request.models:
        environment |= hub_environment(model)
    executor, previous = executor_of(folder), folder.history.started
    folder.stop_file.unlink(missing_ok=True)

    def await_start() -> None:
        while folder.history.started is previous:
            exited = has_exited()
            executor.sync(folder)
            if exited and folder.history.started is previous:
                if not job.key:
                    keep_scratch(job.parent)
                raise folder.silent_failure()
            time.sleep(0.01)

    with handover.offering(job.handover) as offered:
        has_exited = executor.start(folder, environment | offered)
        try:
            await_start()
        except KeyboardInterrupt:
            await_start()  # Until it holds its lock, the worker could not be told apart from a dead one.
            executor.stop(folder)
            return True
    return False
