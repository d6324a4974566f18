"""Jobs that run to an end: training, export and tokenising."""

import time
from collections.abc import Callable, Mapping

from filelock import FileLock

from tune_magics.errors import writing_to
from tune_magics.jobs.process import spawn
from tune_magics.store.job_folder import JobFolder

POLL_SECONDS = 0.2


def ensure_running(folder: JobFolder, environment: Mapping[str, str]) -> None:
    """Give the job a worker unless it has one. Two kernels that both ask get one between them."""
    with writing_to(folder.path), FileLock(folder.path / "start.lock"):
        if folder.status == "running":
            return
        while folder.has_worker():  # The last one has ended but not yet exited.
            time.sleep(0.05)
        folder.stop_file.unlink(missing_ok=True)
        previous = folder.history.started
        process = spawn("main", str(folder.path), log_file=folder.log_file, environment=environment)

        def await_start() -> None:
            while folder.history.started is previous:
                if process.returncode is not None and folder.history.started is previous:
                    raise folder.silent_failure()
                time.sleep(0.02)

        try:
            await_start()
        except KeyboardInterrupt:
            await_start()  # Until it holds its lock, the worker could not be told apart from a dead one.
            raise


def follow(folder: JobFolder, on_poll: Callable[[], None], timeout: float | None = None) -> None:
    """Wait, in the caller's own thread, until the job's worker is gone or the time is up."""
    deadline = None if timeout is None else time.monotonic() + timeout
    while folder.has_worker() and (deadline is None or time.monotonic() < deadline):
        on_poll()
        time.sleep(POLL_SECONDS)


def request_stop(folder: JobFolder) -> None:
    """A file rather than a signal: it works from any kernel, and can never reach the wrong process."""
    with writing_to(folder.path):
        folder.stop_file.touch()
