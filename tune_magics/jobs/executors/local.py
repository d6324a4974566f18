"""Run the worker as a process of its own, on this machine."""

import os
import site
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

from tune_magics.jobs.executors import Executor
from tune_magics.store.job_folder import JobFolder

ENVIRONMENT_DEFAULTS = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTORCH_ENABLE_MPS_FALLBACK": "1",
    # By default idle threads spin so long that one busy program beside them slows training tenfold.
    "GOMP_SPINCOUNT": "10000",
    # Otherwise glibc returns each step's tensors to the system, and the next step faults their pages in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    # Huge pages spare the processor most of its address look-ups while it reads the weights.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


class Subprocess(Executor):
    def start(self, folder: JobFolder, environment: Mapping[str, str]) -> Callable[[], bool]:
        process = spawn("main", str(folder.path), log_file=folder.log_file, environment=environment)
        return lambda: process.returncode is not None


def spawn(
    module: str, *arguments: str, log_file: Path, environment: Mapping[str, str], piped: bool = False
) -> subprocess.Popen[bytes]:
    """Run a module of `tune_magics.worker` in its own session, which an interrupt or a restart misses."""
    with log_file.open("ab") as log:
        process = subprocess.Popen(
            # -P keeps a random.py or tokenize.py beside the notebook from shadowing the real one.
            [sys.executable, "-P", "-X", "faulthandler", "-m", f"tune_magics.worker.{module}", *arguments],
            stdin=subprocess.PIPE if piped else subprocess.DEVNULL,
            stdout=subprocess.PIPE if piped else log,
            stderr=log,
            env={**ENVIRONMENT_DEFAULTS, **os.environ, **_package_path(), **environment},
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
    threading.Thread(target=process.wait, daemon=True).start()  # Leaves no zombie.
    return process


def _package_path() -> dict[str, str]:
    """The worker must run this copy of the package, even one that was only put on sys.path."""
    root = str(Path(__file__).parents[3])
    if root in [*site.getsitepackages(), site.getusersitepackages()]:
        return {}
    return {"PYTHONPATH": os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))}
