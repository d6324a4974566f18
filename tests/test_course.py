"""nbval runs every notebook from a pack, with no network and no model cache."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tune_magics as tune
from tests.conftest import missing
from tests.images.seeing import save_seeing
from tests.tiny import stand_in_pack
from tune_magics.base_models.packs import COURSE, COURSE_MODELS

pytestmark = pytest.mark.slow
UNSHARE = ["unshare", "--net", "--map-root-user"]


@pytest.fixture
def classroom(notebook, request, tmp_path, monkeypatch):
    """The quickstart gets the real models and worker processes. The rest get a tiny model, to keep the suite short."""
    if "quickstart" not in notebook:
        request.getfixturevalue("in_process_kernels")
        tiny = request.getfixturevalue("colour_run").adapter_path
        if "images" in notebook:
            tiny = save_seeing(tmp_path / "seeing", "gemma3")
        monkeypatch.setenv("TUNE_PACK", str(stand_in_pack(tmp_path / "source", tiny, COURSE_MODELS)))
    folder = tune.pack(tmp_path / "classroom").path
    monkeypatch.delenv("TUNE_PACK", raising=False)
    yield folder
    shutil.rmtree(folder / "models")


@pytest.mark.parametrize("notebook", sorted(path.name for path in COURSE.glob("*.ipynb")))
def test_a_notebook_runs_from_a_pack_with_the_network_off(notebook, classroom, tmp_path):
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode:
        missing("A process cannot be cut off from the network here.")
    settings = {"TUNE_MAX_STEPS": "2", "HF_HOME": str(tmp_path / "empty")}
    nbval = [sys.executable, "-m", "pytest", "--nbval-lax", "--nbval-current-env", "--exitfirst", notebook]

    result = subprocess.run(
        [*UNSHARE, sys.executable, Path(__file__).with_name("offline.py"), *nbval],
        cwd=classroom,
        env={name: value for name, value in os.environ.items() if name != "HF_HUB_CACHE"} | settings,
        capture_output=True,
        text=True,
    )

    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-2000:]
    steps = [len(run.metrics) for run in tune.runs()]
    assert max(steps) == 2 and not list((tmp_path / "empty").rglob("*.safetensors"))
