import importlib.metadata
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

import tune_magics as tune
from tests.conftest import missing
from tests.tiny import stand_in_pack
from tune_magics.base_models.download import model_folder
from tune_magics.base_models.hub import resolve_model
from tune_magics.base_models.packs import COURSE_MODELS

COMPILED_WHEELS = (
    Path(os.environ.get("CACHE") or Path.home() / ".cache" / "tune-magics") / "wheels-with-images"
)


@pytest.fixture
def source(tiny_base, tmp_path, monkeypatch):
    """A pack can be made from a pack, which keeps these tests small."""
    monkeypatch.setenv(
        "TUNE_PACK", str(stand_in_pack(tmp_path / "source", tiny_base, [*COURSE_MODELS, "acme/extra"]))
    )


@pytest.fixture
def packed(source, tmp_path, monkeypatch):
    (own := tmp_path / "ours").mkdir()
    for name in ("rows.csv", ".env"):
        (own / name).write_text("a,b")
    folder = tune.pack(tmp_path / "class", models="acme/extra", data=own).path
    monkeypatch.delenv("TUNE_PACK")
    monkeypatch.chdir(folder)
    return folder


def test_a_pack_has_the_course_and_serves_its_models_from_the_working_folder(packed):
    assert [path.name for path in (packed / "data" / "ours").iterdir()] == ["rows.csv"]
    assert "badge" not in (packed / "01_quickstart.ipynb").read_text()
    assert model_folder(resolve_model("acme/extra"), None) == packed / "models" / "acme" / "extra"
    if shutil.which("sha256sum"):
        subprocess.run(["sha256sum", "--quiet", "--check", "SHA256SUMS"], check=True)


def test_damage_is_named_and_an_edited_notebook_is_kept(packed):
    Path("01_quickstart.ipynb").write_text("mine")
    assert "01_quickstart" in tune.pack(".", verify=True)._notices[0]
    tune.pack(".")
    assert Path("01_quickstart.ipynb").read_text() == "mine"

    weights = Path("models/acme/extra/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1] + b"!")
    for repacking in ({"verify": True}, {}):
        with pytest.raises(tune.TuneError, match=r"extra/model\.safetensors"):
            tune.pack(".", **repacking)
    weights.write_bytes(b"cut off")
    with pytest.raises(tune.TuneError, match="missing or cut off"):
        resolve_model("acme/extra")


def test_a_folder_with_other_things_is_left_alone(tmp_path):
    (tmp_path / "README.txt").write_text("mine")
    with pytest.raises(tune.TuneError, match="not a pack"):
        tune.pack(tmp_path)


@pytest.mark.slow
def test_the_readmes_command_finds_every_dependency_among_the_wheels(source, tmp_path, monkeypatch):
    if not list(COMPILED_WHEELS.glob("llama_cpp_python-*.whl")):
        missing(f"`make setup` has left no wheel of llama-cpp-python in {COMPILED_WHEELS}.")
    links = f"{os.environ.get('PIP_FIND_LINKS', '')} {COMPILED_WHEELS.as_uri()}"
    monkeypatch.setenv("PIP_FIND_LINKS", links.strip())
    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_AVX2=OFF")
    with patch.object(subprocess, "Popen", wraps=subprocess.Popen) as popen:
        folder = tune.pack(tmp_path / "class", wheels=True).path
    assert {"-DGGML_NATIVE=OFF", "-DGGML_AVX2=OFF"} <= set(
        popen.call_args.kwargs["env"]["CMAKE_ARGS"].split()
    )

    [command] = re.findall(r"pip install --no-index .*", (folder / "README.txt").read_text())
    trial = ["--dry-run", "--ignore-installed", "--report", tmp_path / "report.json"]
    # This machine's own settings for pip could supply what the pack lacks.
    bare = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
    pip = subprocess.run(
        [sys.executable, "-m", *shlex.split(command), *trial],
        cwd=folder,
        env=bare | {"PIP_CONFIG_FILE": os.devnull},
        capture_output=True,
        text=True,
    )
    assert pip.returncode == 0, pip.stderr
    chosen = json.loads((tmp_path / "report.json").read_bytes())["install"]
    wheels = list(folder.glob("wheels/*"))
    assert {each["download_info"]["url"] for each in chosen} == {path.as_uri() for path in wheels}
    versions = {each["metadata"]["name"].replace("_", "-"): each["metadata"]["version"] for each in chosen}
    for name in ("tune-magics", "torch", "transformers", "llama-cpp-python", "jupyterlab"):
        assert versions[name] == importlib.metadata.version(name)
    assert all(f"wheels/{path.name}" in (folder / "SHA256SUMS").read_text() for path in wheels)
    shutil.rmtree(folder / "wheels")  # pytest would keep these hundreds of megabytes.
