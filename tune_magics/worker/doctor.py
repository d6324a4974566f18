"""The job behind `doctor`: try the libraries and the device, where a crash cannot take the kernel along."""

import importlib
import importlib.util
from typing import Any

from tune_magics.records.base import Reporter
from tune_magics.records.jobs import Examination
from tune_magics.records.provenance import versions_of
from tune_magics.store.job_folder import JobFolder

# These libraries import lazily, so each is asked for a class that training uses.
LIBRARIES = {
    "torch": "Tensor",
    "transformers": "PreTrainedModel",
    "peft": "PeftModel",
    "accelerate": "Accelerator",
}
OPTIONAL = {"bitsandbytes": "nn", "llama_cpp": "Llama"}


def examine(folder: JobFolder, reporter: Reporter) -> None:
    reporter.phase("Trying the libraries and the device")
    errors = {}
    present = {name: part for name, part in OPTIONAL.items() if importlib.util.find_spec(name)}
    for name, part in (LIBRARIES | present).items():
        try:
            getattr(importlib.import_module(name), part)
        except Exception as error:
            errors[name] = _first_cause(error)
    found: dict[str, Any] = {
        "import_errors": errors,
        "versions": versions_of(*LIBRARIES, "bitsandbytes", "llama-cpp-python"),
    }
    if "llama_cpp" in present.keys() - errors:
        found["llama_on_gpu"] = importlib.import_module("llama_cpp").llama_supports_gpu_offload()
    if not errors.keys() & {"torch", "transformers", "peft"}:
        found |= _try_device()
    folder.result_file.write_text(Examination(**found).model_dump_json(), encoding="utf-8")


def _try_device() -> dict[str, Any]:
    import torch

    from tune_magics.worker.loading import detect_device

    found: dict[str, Any] = {"gpus": torch.cuda.device_count(), "cuda_build": torch.version.cuda is not None}
    try:
        found["device"] = device = detect_device()
        # A torch that was not built for this GPU calls it available, and fails at the first sum.
        torch.ones(2, device=device.kind).sum().item()
    except Exception as error:
        found["device_error"] = _first_cause(error)
    return found


def _first_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
