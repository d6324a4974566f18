"""The host that the kernel runs on, and its memory and GPUs, all found without importing torch."""

import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil

from tune_magics.errors import TuneError
from tune_magics.records.models import Device

Host = Literal["colab", "kaggle", "local"]
GPU_MENUS = {
    "colab": "Runtime > Change runtime type > T4 GPU",
    "kaggle": "Settings > Accelerator > GPU T4 x2",
}

DRIVE = Path("/content/drive")
MOUNT_DRIVE = 'from google.colab import drive; drive.mount("/content/drive")'

CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def current_host() -> Host:
    if "KAGGLE_KERNEL_RUN_TYPE" in os.environ:  # First, because Kaggle builds on Colab's image.
        return "kaggle"
    return "colab" if "COLAB_RELEASE_TAG" in os.environ else "local"


def likely_device() -> Literal["cuda", "mps", "cpu"]:
    """The kind of device that the worker will find, guessed without importing torch."""
    if sys.platform == "darwin":
        return "mps" if platform.machine() == "arm64" else "cpu"
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or not _torch_has_cuda() or not shutil.which("nvidia-smi"):
        return "cpu"
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, check=False)
    return "cuda" if listing.returncode == 0 and b"GPU" in listing.stdout else "cpu"


def _torch_has_cuda() -> bool:
    """PyPI's torch has CUDA on Linux and none on Windows, and its version says so on neither."""
    version = importlib.metadata.version("torch")
    return "+cu" in version if sys.platform == "win32" else not version.endswith("+cpu")


def host_notices(host: Host, device: str, runs_folder: str, mirrored: bool = False) -> list[str]:
    """What a user of a hosted notebook should hear before step 1."""
    notices = []
    if host != "local" and device == "cpu":
        notices.append(f"This runtime has no GPU, so training will be slow. To get one: {GPU_MENUS[host]}.")
    if host == "colab" and not mirrored and not Path(runs_folder).is_relative_to(DRIVE):
        notices.append(
            "Colab erases this disk when the runtime ends. To keep the run and resume it later, mount Drive and "
            "add --mirror /content/drive/MyDrive/tune-runs."
        )
    return notices


def is_drive_mounted() -> bool:
    return (DRIVE / "MyDrive").is_dir()


def require_drive_for(destination: Path) -> None:
    """While Drive is not mounted, its path is an ordinary folder on Colab's temporary disk."""
    if destination.is_relative_to(DRIVE) and not is_drive_mounted():
        raise TuneError(
            f"Google Drive is not mounted, so {destination} would be erased with this runtime.",
            f"Run: {MOUNT_DRIVE}",
        )


def usable_memory() -> int:
    """What this process could grow to. A container, such as Binder's, may allow far less than the machine has."""
    own, limits, others = psutil.Process(), [], 0
    for limit in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(limit).read_text()))
    if (announced := os.environ.get("MEM_LIMIT", "")).isdecimal():  # By JupyterHub, and so by Binder.
        limits.append(int(announced))
    with suppress(psutil.Error):  # The kernel and Jupyter count against the same limit.
        others = sum(parent.memory_info().rss for parent in own.parents())
    free = psutil.virtual_memory().available + own.memory_info().rss
    return max(min([free, *(limit - others for limit in limits)]), 1)


def likely_hardware() -> Device:
    """A GPU is taken to lack bf16, which errs on the side of more memory."""
    kind = likely_device()
    memory = {
        "cuda": max(visible_gpus().values(), default=0),
        "mps": round(0.7 * psutil.virtual_memory().total),
    }
    name = {"cuda": "GPU", "mps": "Apple GPU", "cpu": "CPU"}[kind]
    return Device(kind=kind, name=name, memory_bytes=memory.get(kind) or usable_memory(), native_bf16=False)


def peak_resident_bytes() -> int:
    # Not ru_maxrss, which on Linux starts at the size of the process that started this one.
    with suppress(OSError, StopIteration), Path("/proc/self/status").open() as lines:
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))
    memory = psutil.Process().memory_info()
    return getattr(memory, "peak_wset", memory.rss)


def device_count(asked: int | None, use_all: bool, shard: bool | None, machines: int = 1) -> int:
    """How many processes of this machine train."""
    gpus = len(visible_gpus())
    devices = asked or (max(gpus, 1) if shard or use_all else 1)
    if devices > 1 and (0 < gpus < devices or likely_device() == "mps"):
        raise TuneError(
            f"--devices is {devices}, and this machine shows {max(gpus, 1)}.", "Lower it, or leave it out."
        )
    # Each process holds the whole model. Two are allowed anywhere, for trying it out.
    if not gpus and devices > (cores := max(psutil.cpu_count() or 1, 2)):
        raise TuneError(
            f"--devices is {devices:,}, but this machine has no GPU, and room for {cores} processes.",
            "Lower it, or leave it out.",
        )
    if shard and devices * machines == 1:
        raise TuneError(
            "--shard divides a model among several devices, and this run has one.",
            "Leave it out. Or, to try it on a CPU, add --devices 2.",
        )
    return devices


def device_environment(devices: int) -> dict[str, str]:
    """Show the worker only the GPUs that it is to use, one for each process."""
    gpus = list(visible_gpus())
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpus[:devices])} if gpus else {}


def visible_gpus() -> dict[str, int]:
    """Each GPU's memory in bytes, by the id that CUDA_VISIBLE_DEVICES takes."""
    if likely_device() != "cuda" or not shutil.which("nvidia-smi"):
        return {}
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    lines = subprocess.run(query, capture_output=True, text=True, check=False).stdout.splitlines()
    sizes = {str(n): int(line) * 2**20 if line.strip().isdecimal() else 0 for n, line in enumerate(lines)}
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return sizes
    return {
        name: sizes.get(name, min(sizes.values(), default=0)) for name in map(str.strip, chosen.split(","))
    }
