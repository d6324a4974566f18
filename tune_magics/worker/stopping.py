"""Notice a request to stop, from the job's stop file or from SIGTERM."""

import os
import signal
import threading
import time
from contextlib import suppress

import psutil

from tune_magics.specs.events import Ended
from tune_magics.store.events import EventWriter
from tune_magics.store.files import remove_partial_writes
from tune_magics.store.job_folder import JobFolder


class Stop:
    """Only says whether a stop was asked for."""

    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder

    @property
    def requested(self) -> bool:
        return self._folder.stop_file.exists()

    def defer(self) -> None:
        """From here on, the job saves before it stops."""


class StopRequest(Stop):
    """Ends the process at once, until the job has work worth saving and calls `defer`."""

    def __init__(self, folder: JobFolder, events: EventWriter) -> None:
        super().__init__(folder)
        self._events = events
        self._deferred = False
        self._lock = threading.Lock()
        signal.signal(signal.SIGTERM, lambda *_: folder.stop_file.touch())
        # A thread, because a download or a quantization does not return to Python for minutes.
        threading.Thread(target=self._watch, daemon=True).start()

    def defer(self) -> None:
        with self._lock:
            self._deferred = True

    def _watch(self) -> None:
        while not self.requested:
            time.sleep(0.1)
        with self._lock:
            if self._deferred:
                return
            self._events.write(Ended(status="stopped"))
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
            remove_partial_writes(self._folder.path)
            os._exit(0)
