"""nbval runs every notebook from a pack, on the real models, with no network and no model cache."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

import tune_magics as tune
from tests.conftest import missing
from tune_magics.planning.course import COURSE

pytestmark = pytest.mark.slow
UNSHARE = ["unshare", "--net", "--map-root-user"]


@pytest.fixture(scope="session")
def classroom(tmp_path_factory):
    """One folder for all of pytest's processes, because it takes a gigabyte."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "classroom"
    with FileLock(folder.with_suffix(".lock")):
        return folder if folder.exists() else tune.pack(folder).path


@pytest.mark.parametrize("notebook", sorted(path.name for path in COURSE.glob("*.ipynb")))
def test_a_notebook_runs_from_a_pack_with_the_network_off(notebook, classroom, tmp_path):
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode:
        missing("A process cannot be cut off from the network here.")
    settings = {"TUNE_MAX_STEPS": "2", "TUNE_PACK": str(classroom), "HF_HOME": str(tmp_path / "empty")}
    shutil.copytree(classroom / "data", tmp_path / "data")
    shutil.copy(classroom / notebook, tmp_path)
    nbval = [sys.executable, "-m", "pytest", "--nbval-lax", "--nbval-current-env", "--exitfirst", notebook]

    result = subprocess.run(
        [*UNSHARE, sys.executable, Path(__file__).with_name("offline.py"), *nbval],
        cwd=tmp_path,
        env={name: value for name, value in os.environ.items() if name != "HF_HUB_CACHE"} | settings,
        capture_output=True,
        text=True,
    )

    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-2000:]
    steps = [len(run.metrics) for run in tune.runs()]
    assert max(steps) == 2 and not list((tmp_path / "empty").rglob("*.safetensors"))
