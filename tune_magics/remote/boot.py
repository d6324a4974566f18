"""The parcel's `__main__`: unpack, set up an environment once, and become the agent.

It runs before anything is installed, so it needs only Python's own library.
"""

import fcntl
import hashlib
import importlib.util
import json
import os
import shutil
import site
import subprocess
import sys
import tempfile
import time
import venv
import zipfile
from pathlib import Path
from typing import NoReturn


def tell(**event: str) -> None:
    print("@tune -", json.dumps(event), flush=True)


def fail(message: str, fix: str) -> NoReturn:
    tell(type="ended", status="failed", message=message, fix=fix)
    sys.exit(1)


def unpack(parcel: zipfile.ZipFile, job: Path) -> None:
    """A model goes where later jobs find it, and only whole."""
    if (job / "unpacked").exists():
        return
    parcel.extractall(job)
    kept = job.parents[1] / "models"
    for model in job.glob("models/*"):
        kept.mkdir(exist_ok=True)
        if not (kept / model.name).exists():
            model.rename(kept / model.name)
    (job / "unpacked").touch()


def environment(base: Path, requirements: list[str]) -> Path:
    """Returns its Python. It sees this Python's packages, and so keeps a torch that suits the GPU."""
    key = hashlib.sha256(json.dumps([sys.executable, sys.version, requirements]).encode()).hexdigest()[:10]
    folder = base / "environments" / key
    python = folder / "bin" / "python"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (folder / "ready").exists():
            return python
        tell(type="phase", label="Setting up the environment")
        has_pip = importlib.util.find_spec("pip") is not None
        if not has_pip and importlib.util.find_spec("ensurepip") is None:
            fail(
                f"{sys.executable} there has no pip.", "Install pip there, or name another with ,python=PATH"
            )
        venv.create(folder, clear=True, symlinks=True, with_pip=not has_pip)
        outer = [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages()
        lines = "".join(f"import site; site.addsitedir({place!r})\n" for place in outer)
        (next(folder.glob("lib/python*/site-packages")) / "outer.pth").write_text(lines)
        if subprocess.call(
            [python, "-m", "pip", "install", "--disable-pip-version-check", "-q", *requirements]
        ):
            fail(
                "pip could not install the packages there.", "See that the machine reaches PyPI and has room."
            )
        (folder / "ready").touch()
    return python


def main() -> None:
    os.umask(0o077)
    path, booted = Path(sys.argv[0]).absolute(), time.time()
    with zipfile.ZipFile(path) as parcel:
        manifest = json.loads(parcel.read("parcel.json"))
        job = path.parent
        if job.name != manifest["name"]:  # A service has mounted it, and not for writing.
            job = Path(tempfile.mkdtemp(), "jobs", manifest["name"])
        if manifest["python"] not in (None, version := "{}.{}".format(*sys.version_info)):
            fail(
                f"Your reward function was made in Python {manifest['python']}, and cannot run in {version} there.",
                "Use the same version on both sides; over ssh, ,python=PATH chooses one.",
            )
        try:
            unpack(parcel, job)
        except OSError as error:
            shutil.rmtree(job / "models", ignore_errors=True)
            fail(f"The job could not be unpacked in {job}: {error.strerror}.", "Make room there.")
    python = environment(job.parents[1], manifest["requirements"])
    os.chdir(job)
    own = {"PYTHONPATH": str(job), "TUNE_HOME": str(job / "home"), "TUNE_BOOTED": str(booted)}
    os.execve(python, [str(python), "-P", "-m", "tune_magics.remote.agent", *sys.argv[1:]], os.environ | own)


if __name__ == "__main__":
    main()
