"""What every worker process shares: noticing a request to stop, and saying what a failure means for the user."""

import gc
import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tune_magics.errors import TuneError, disk_full_error, is_disk_full
from tune_magics.host.packages import install_advice
from tune_magics.records.events import Ended, Event, Phase
from tune_magics.store.events import EventWriter
from tune_magics.store.files import remove_partial_writes
from tune_magics.store.job_folder import JobFolder


def collect_seldom() -> None:
    """At its usual rate, it takes a quarter of the time that torch and transformers need to load."""
    gc.set_threshold(50_000, 20, 20)


class Stopped(BaseException):
    """A job was asked to stop before it had anything worth saving."""


class Stop:
    """A request to stop: the job's stop file, which SIGTERM also makes."""

    def __init__(self, folder: JobFolder) -> None:
        self.folder = folder
        self.deferred = folder.away_file.exists()  # Only the other machine can end that job.
        self._lock = threading.Lock()

    @property
    def requested(self) -> bool:
        return self.folder.stop_file.exists()

    def defer(self) -> None:
        """From here on, the job saves before it stops."""
        with self._lock:
            self.deferred = True

    def end_process_on_request(self, events: EventWriter) -> None:
        """From a thread, because a download or a quantization does not return to Python for minutes."""
        signal.signal(signal.SIGTERM, lambda *_: self.folder.stop_file.touch())
        threading.Thread(target=self._watch, args=(events,), daemon=True).start()

    def _watch(self, events: EventWriter) -> None:
        while not self.requested:
            time.sleep(0.1)
        with self._lock:
            if self.deferred:
                return
            events.write(Ended(status="stopped"))
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
            remove_partial_writes(self.folder.path)
            os._exit(0)


class StoppableEvents(EventWriter):
    """Each report of progress is also a chance to stop."""

    def __init__(self, path: Path, stop: Stop) -> None:
        super().__init__(path)
        self._stop = stop

    def write(self, event: Event) -> None:
        if isinstance(event, Phase) and not self._stop.deferred and self._stop.requested:
            raise Stopped
        super().write(event)


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


def explain_failure(error: Exception, folder: Path, log_file: Path) -> TuneError:
    if isinstance(error, TuneError):
        return error
    if is_disk_full(error):
        return disk_full_error(folder)
    if is_out_of_memory(error):
        return TuneError(
            "The device ran out of memory.",
            "Choose a smaller model, --tuning qlora or a lower --max-length, or close what else uses it.",
        )
    if "shared library" in str(error).lower() and "llama" in str(error):
        return TuneError(
            f"llama-cpp-python is installed but cannot start: {str(error)[-200:]}",
            f"Remove it with pip uninstall llama-cpp-python. {install_advice()}",
        )
    first_line = next(iter(str(error).strip().splitlines()), "")[:300]
    return TuneError(
        f"The worker failed: {type(error).__name__}: {first_line}",
        f"The traceback is in {log_file}",
        log=log_file,
    )
