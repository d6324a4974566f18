"""Wait for a worker in the cell's own thread, and turn an interrupt into a request to stop."""

from collections.abc import Callable, Mapping
from contextlib import suppress

from tune_magics.errors import TuneError
from tune_magics.jobs.batch import ensure_running, follow, request_stop
from tune_magics.panels.job_view import JobView, phase_fields
from tune_magics.panels.live import Live
from tune_magics.store.job_folder import JobFolder


def wait_or_stop(folder: JobFolder, waiting: Callable[[], None], on_poll: Callable[[], None]) -> bool:
    """Whether `waiting` was interrupted. A second interrupt stops waiting for the job to save."""
    try:
        waiting()
    except KeyboardInterrupt:
        request_stop(folder)
        with suppress(KeyboardInterrupt):
            follow(folder, on_poll)
        return True
    return False


def complete(folder: JobFolder, environment: Mapping[str, str], live: Live, resumes: bool = False) -> None:
    """Run a job that has nothing to show but its progress."""

    def draw() -> None:
        history = folder.history
        live.update(JobView(live.verb, live.title, notices=history.notices, **phase_fields(history.phase)))

    def start_and_follow() -> None:
        ensure_running(folder, environment)
        follow(folder, draw)

    if wait_or_stop(folder, start_and_follow, draw) or folder.status == "stopped":
        raise TuneError(
            f"The {live.verb} was interrupted.", f"Run it again to {'go on' if resumes else 'start over'}."
        )
    if folder.status != "succeeded":
        raise folder.failure()
