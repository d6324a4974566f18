"""The main job, from a copy installed outside the checkout by a machine with no Node."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.conftest import colour_rows, write_jsonl

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job_runs_from_an_installed_copy(source, tiny_base, tmp_path):
    (tools := tmp_path / "tools").mkdir()
    (tools / "git").symlink_to(shutil.which("git"))
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"} | {
        "PATH": str(tools)
    }

    def run(*command):
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
        [requirement] = tmp_path.glob("*.whl")
    else:
        requirement = f"tune-magics @ git+{ROOT.as_uri()}"
    home = tmp_path / "environment"
    venv.create(home)
    python = home / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement)
    # The dependencies are borrowed. A folder named in a .pth file does not bring its editable installs along.
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(home)}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    assert str(home) in run(python, "-c", "import tune_magics.panels.widgets as w; print(w.__file__)")

    command = home / "bin" / "tune-magics"
    write_jsonl(tmp_path / "rows.jsonl", colour_rows())
    assert "32 usable rows" in run(command, "check", "rows.jsonl")
    run(command, "train", "rows.jsonl", "--model", tiny_base, "--tuning=full", "--lr=5e-3", "--max-steps=60")
    run(command, "export", "--quant", "q8_0")
    assert run(command, "chat", "--message", "sky") == "blue\n"
