"""What `doctor` finds."""

from typing import Literal

from tune_magics.specs.base import Spec
from tune_magics.specs.plan import Device


class Examination(Spec, frozen=True):
    """What a worker found when it tried the libraries and the device."""

    import_errors: dict[str, str] = {}
    device: Device | None = None
    device_error: str = ""
    gpus: int = 0
    cuda_build: bool = False
    llama_on_gpu: bool = False


class Check(Spec, frozen=True):
    topic: str
    found: str
    verdict: Literal["ok", "warning", "error"] = "ok"
    """An error stops training. A warning slows it, or rules something out."""
    fix: str = ""
