"""Where the kernel is running."""

import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
from typing import Literal

Host = Literal["colab", "kaggle", "local"]
GPU_MENUS = {
    "colab": "Runtime > Change runtime type > T4 GPU",
    "kaggle": "Settings > Accelerator > GPU T4 x2",
}


def current_host() -> Host:
    if "KAGGLE_KERNEL_RUN_TYPE" in os.environ:  # First, because Kaggle builds on Colab's image.
        return "kaggle"
    return "colab" if "COLAB_RELEASE_TAG" in os.environ else "local"


def likely_device() -> Literal["cuda", "mps", "cpu"]:
    """The kind of device that the worker will find, guessed without importing torch."""
    if sys.platform == "darwin":
        return "mps" if platform.machine() == "arm64" else "cpu"
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or importlib.metadata.version("torch").endswith("+cpu") or not shutil.which("nvidia-smi"):
        return "cpu"
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, check=False)
    return "cuda" if listing.returncode == 0 and b"GPU" in listing.stdout else "cpu"


def host_notices(host: Host, device: str, runs_folder: str) -> list[str]:
    """What a user of a hosted notebook should hear before step 1."""
    notices = []
    if host != "local" and device == "cpu":
        notices.append(f"This runtime has no GPU, so training will be slow. To get one: {GPU_MENUS[host]}.")
    if host == "colab" and not runs_folder.startswith("/content/drive/"):
        notices.append(
            "Colab erases this disk when the runtime ends. To keep the run and resume it later, mount Drive and "
            "add --mirror /content/drive/MyDrive/tune-runs."
        )
    return notices
