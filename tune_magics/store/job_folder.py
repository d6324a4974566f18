"""The folder of one job: its request, its event log, and the lock that shows that a worker has it."""

import functools
import os
import shutil
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json

from tune_magics.errors import TuneError, disk_full_error
from tune_magics.planning.methods import METHODS
from tune_magics.records.events import Ended, Planned, Saved, Status
from tune_magics.records.jobs import FORMAT_VERSION, JobRequest, TrainRequest
from tune_magics.records.remote import Away
from tune_magics.store.events import History
from tune_magics.store.files import write_atomically

NEARLY_FULL_BYTES = 5_000_000


@functools.cache
def _job_type() -> TypeAdapter[JobRequest]:
    return TypeAdapter(JobRequest)


def inside(name: str) -> "functools.cached_property[Path]":
    """A file of the folder. Its path is made at first use, which counts when a thousand runs are listed."""
    return functools.cached_property(lambda folder: folder.path / name)


class JobFolder:
    job_file = inside("job.json")
    events_file = inside("events.jsonl")
    log_file = inside("worker.log")
    lock_file = inside("worker.lock")
    stop_file = inside("stop")
    result_file = inside("result.json")
    closing_file = inside("closing.jsonl")
    away_file = inside("away.json")
    given_up_file = inside("given_up.json")
    _used_file = inside("last_used")

    def __init__(self, path: Path) -> None:
        self.path = path
        self._history = History(self.events_file)

    def write_job(self, job: JobRequest) -> None:
        write_atomically(self.job_file, job.model_dump_json(indent=1))

    def read_job(self) -> JobRequest:
        try:
            stored = from_json(self.job_file.read_bytes())
            if stored["format"] > FORMAT_VERSION:
                raise TuneError(
                    f"{self.path} was written by a newer tune-magics (format {stored['format']}).",
                    "Upgrade tune-magics to open it.",
                )
            request = _job_type().validate_python(stored)
        except (OSError, ValueError, KeyError, TypeError) as error:
            self.require_present()
            details = error.errors() if isinstance(error, ValidationError) else []
            if details and all(
                detail["type"] in ("literal_error", "union_tag_invalid") for detail in details
            ):
                raise self._unknown_setting() from None
            raise TuneError(
                f"{self.job_file} is missing or damaged.",
                "Restore it from a copy, or start over with --fresh.",
            ) from None
        if isinstance(request, TrainRequest) and request.settings.method not in METHODS:
            raise self._unknown_setting()
        return request

    def _unknown_setting(self) -> TuneError:
        return TuneError(
            f"{self.job_file} names a method or setting that this tune-magics does not know.",
            "Upgrade tune-magics to open it.",
        )

    def require_present(self) -> None:
        if not self.path.is_dir():
            raise removed_error(self.path)

    @property
    def history(self) -> History:
        self._history.refresh()
        if self._history.ended is None and self.closing_file.exists():
            self._history.refresh()  # The worker may have ended just now.
            self._history.close_from(self.closing_file)
        return self._history

    def keep_closing_events(self) -> None:
        """A second copy of the events that say that the work is done, in case the log loses its end."""
        history = self.history
        events = [
            history.plan and Planned(plan=history.plan),
            history.saved_step is not None and Saved(step=history.saved_step),
            history.ended,
        ]
        write_atomically(
            self.closing_file, "".join(event.model_dump_json() + "\n" for event in events if event)
        )

    @property
    def status(self) -> Status:
        # Ask the lock before the log: a worker writes its last event, and only then lets go.
        alive = self.history.ended is None and self.has_worker()
        ended = self.history.ended
        return ended.status if ended else "running" if alive else "failed"

    @property
    def is_complete(self) -> bool:
        return self.status == "succeeded"

    @property
    def away(self) -> Away | None:
        try:
            return Away.model_validate_json(self.away_file.read_bytes())
        except (OSError, ValueError):
            return None

    def has_worker(self) -> bool:
        """Here, or as far as is known on another machine."""
        return self.is_locked() or (self.away_file.exists() and self.history.ended is None)

    def is_locked(self) -> bool:
        """A pid would not do: a killed worker lingers as a zombie, and pids are reused."""
        if not self.lock_file.exists():
            return False
        try:
            # The short wait outlasts another reader who is asking the same question.
            with FileLock(self.lock_file).acquire(timeout=0.05, poll_interval=0.01):
                return False
        except Timeout:
            return True
        except OSError:
            return False  # A read-only copy of a run.

    def failure(self) -> TuneError:
        ended = self.history.ended
        failure = self.silent_failure() if ended is None else reported_failure(ended, self.log_file)
        failure.job = self.path
        return failure

    def silent_failure(self) -> TuneError:
        if shutil.disk_usage(self.path).free < NEARLY_FULL_BYTES:
            return disk_full_error(self.path)
        return unexplained_exit(self.log_file)

    def mark_used(self) -> None:
        self._used_file.touch()

    def mark_unused(self) -> None:
        """Put it last among the runs, so that it does not take the place of the latest one."""
        self._used_file.touch()
        os.utime(self._used_file, (0, 0))

    @property
    def last_used(self) -> int:
        try:
            return self._used_file.stat().st_mtime_ns
        except FileNotFoundError:
            return self.job_file.stat().st_mtime_ns


def removed_error(folder: Path) -> TuneError:
    run = folder.parents[1] if folder.parent.name == "exports" else folder
    return TuneError(
        f"{run.name} has been removed from {run.parent}, or moved.",
        "%tune runs lists the runs that are there. Its train command makes a removed run again.",
    )


def reported_failure(ended: Ended, log_file: Path) -> TuneError:
    return TuneError(ended.message, ended.fix, log=log_file if ended.in_log else None)


def unexplained_exit(log_file: Path) -> TuneError:
    """Why a worker ended without saying so, judging by the end of its log."""
    tail = log_file.read_bytes()[-6000:].decode(errors="replace") if log_file.exists() else ""
    if "Fatal Python error" in tail or "Traceback" in tail:
        return TuneError("The worker crashed.", f"Its log has the details: {log_file}", log=log_file)
    return TuneError(
        "The worker was killed, most likely because the machine ran out of memory, or was restarted.",
        "Run this again; training resumes from its last checkpoint. If it is killed again, choose a "
        "smaller model, --tuning qlora or a lower --max-length.",
    )
