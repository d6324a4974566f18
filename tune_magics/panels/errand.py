"""Slow work that a click started. It runs on a thread, so that the kernel can go on answering the page."""

import threading
from collections.abc import Callable

from tune_magics.errors import TuneError
from tune_magics.panels.display import diverting


class Errand:
    def __init__(self, work: Callable[["Errand"], None]) -> None:
        self.activity = ""
        self.error = ""
        self.cancelled = False
        self._thread = threading.Thread(target=self._run, args=(work,), daemon=True)
        self._thread.start()

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    def end(self) -> None:
        self.cancelled = True
        self._thread.join()

    def _run(self, work: Callable[["Errand"], None]) -> None:
        try:
            with diverting(self._on_activity):
                work(self)
        except KeyboardInterrupt:
            pass
        except TuneError as error:
            self.error = str(error)
        except Exception as error:  # A thread's traceback would land in some other cell, or nowhere.
            self.error = f"{type(error).__name__}: {error}"

    def _on_activity(self, activity: str) -> None:
        self.activity = activity
        if self.cancelled:
            raise KeyboardInterrupt  # Every verb already cleans up after an interrupt.
