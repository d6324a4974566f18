"""Fixtures that tests of several parts share."""

import functools
import json
import os

import pytest

import tune_magics
from tests.images.seeing import SIZE, label_folder, save_seeing
from tests.tiny import save_tiny
from tune_magics.jobs.executors import EXECUTORS
from tune_magics.jobs.runner import wait
from tune_magics.store.runs import RunFolder
from tune_magics.worker.process import Stop
from tune_magics.worker.train.schedule import Schedule

SUBPROCESS = EXECUTORS["local"]
COLOURS = {"sky": "blue", "grass": "green", "snow": "white", "coal": "black"}
SYSTEM = "Name the colour."


def colour_rows(count=32):
    things = list(COLOURS)
    return [
        {"prompt": f"{'very ' * (n // 4)}{things[n % 4]}", "completion": COLOURS[things[n % 4]]}
        for n in range(count)
    ]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def missing(reason):
    """Skip on a developer's machine. In CI, everything is meant to be installed."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(autouse=True)
def tune_home(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNE_HOME", str(tmp_path / "runs"))
    monkeypatch.delenv("TUNE_DISPLAY", raising=False)
    return tmp_path / "runs"


@pytest.fixture(scope="session", autouse=True)
def in_process_workers():
    """Jobs that a test starts itself run on a thread. Those of its kernels and shells still get a process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(EXECUTORS, "local", EXECUTORS["in-process"])
        yield


@pytest.fixture
def in_process_kernels(tmp_path, monkeypatch):
    """The kernels that a test starts run their jobs on a thread too, and so import torch only once."""
    startup = tmp_path / "ipython" / "profile_default" / "startup"
    startup.mkdir(parents=True)
    (startup / "executor.py").write_text(
        "from tune_magics.jobs.executors import EXECUTORS\nEXECUTORS['local'] = EXECUTORS['in-process']"
    )
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))


@pytest.fixture
def real_workers(monkeypatch):
    """For a test in which the worker's own process matters: its death, its environment or its imports."""
    monkeypatch.setitem(EXECUTORS, "local", SUBPROCESS)


@pytest.fixture(scope="session")
def tiny_base(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("models") / "tiny-llama")


@pytest.fixture(scope="session")
def colour_run(tiny_base, tmp_path_factory):
    """A tiny model that has learned its rows by heart. Tests must leave it as it is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNE_HOME", str(tmp_path_factory.mktemp("shared-runs")))
        options = {"tuning": "full", "lr": 5e-3, "max_steps": 60, "precision": "fp32"}
        return tune_magics.train(colour_rows(), model=tiny_base, system=SYSTEM, name="colours", **options)


@pytest.fixture(scope="session")
def colour_export(colour_run):
    return tune_magics.export(colour_run, quant="q8_0")


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """Gives the folder of a family's tiny model that sees."""
    return functools.cache(lambda family: save_seeing(tmp_path_factory.mktemp("seeing"), family))


@pytest.fixture(scope="session")
def sighted(seeing, tmp_path_factory):
    """A run that tells red pictures from blue ones, and its export."""
    folder = tmp_path_factory.mktemp("sighted")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNE_HOME", str(folder / "runs"))
        options = {"max_steps": 40, "lr": 1e-2, "targets": "all-linear,lm_head", "precision": "fp32"}
        run = tune_magics.train(
            label_folder(folder / "data"), model=seeing("idefics3"), image_size=SIZE, **options
        )
        return run, tune_magics.export(run, quant="f16")


@pytest.fixture
def colour_home(colour_export, colour_run, monkeypatch):
    """Make the shared run and its export the latest ones."""
    monkeypatch.setenv("TUNE_HOME", str(colour_run.path.parent))


@pytest.fixture
def train(monkeypatch):
    """`tune_magics.train` in fp32, which also takes the step to `stop_at`."""

    def call(*arguments, stop_at=None, **options):
        options = {"precision": "fp32"} | options
        if stop_at is None:
            return tune_magics.train(*arguments, **options)
        with monkeypatch.context() as patch:
            taken, advance = [0], Schedule.advance
            patch.setattr(Schedule, "advance", lambda own, time: advance(own, time) or taken.append(own.step))
            patch.setattr(Stop, "requested", property(lambda stop: stop.deferred and taken[-1] >= stop_at))
            run = tune_magics.train(*arguments, background=True, **options)
            wait(RunFolder(run.path))
        return run

    return call
