"""Run a training job in the test's own process, which saves the seconds that a worker spends on imports."""

import os
import time

import pytest

from tune_magics import TuneError
from tune_magics.api import training
from tune_magics.specs.events import Ended, Started
from tune_magics.store import handover
from tune_magics.store.events import EventWriter
from tune_magics.worker.failures import explain
from tune_magics.worker.main import close_run
from tune_magics.worker.stopping import Stop


class StopAt(Stop):
    def __init__(self, folder, step):
        super().__init__(folder)
        self._step = step

    @property
    def requested(self):
        return self._step is not None and len(self._folder.history.steps) + 1 >= self._step


@pytest.fixture
def train(monkeypatch):
    """`tune_magics.train`, which also takes the step to `stop_at`."""
    from tune_magics.worker.training import job

    def call(*arguments, stop_at=None, **options):
        def work(folder, environment):
            with monkeypatch.context() as patch:
                patch.setattr(os, "environ", os.environ | environment)
                handover.receive.cache_clear()
                events = EventWriter(folder.events_file)
                events.write(Started(pid=os.getpid(), time=time.time()))
                try:
                    events.write(Ended(status=job.train(folder, events, StopAt(folder, stop_at))))
                except TuneError as error:
                    failure = explain(error, folder.path, folder.log_file)
                    events.write(Ended(status="failed", message=failure.message, fix=failure.fix))
                else:
                    close_run(folder, events)

        with monkeypatch.context() as patch:
            patch.setattr(training, "ensure_running", work)
            return training.train(
                *arguments, background=stop_at is not None, **{"precision": "fp32"} | options
            )

    return call
