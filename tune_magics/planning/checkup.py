"""Judge the device, the disks, the hub and llama.cpp, for `doctor`."""

import shutil
import tempfile
from pathlib import Path

from tune_magics import units
from tune_magics.planning.host import GPU_MENUS, current_host
from tune_magics.planning.hub import hub_token
from tune_magics.planning.llama import has_llama, install_advice
from tune_magics.planning.packages import installed, pip
from tune_magics.specs.diagnosis import Check, Examination

LOW_DISK_BYTES = 10e9
HUB_TIMEOUT_SECONDS = 5
TORCH_INSTALLS = "https://pytorch.org/get-started/locally/"
NEW_TOKEN = (
    "Set HF_TOKEN to a token from https://huggingface.co/settings/tokens (on Colab and Kaggle, as a secret)."
)


def broken_imports(found: Examination) -> list[Check]:
    return [
        Check(
            topic="Conflict",
            found=f"{name} cannot be imported. {error}",
            verdict="warning" if name == "bitsandbytes" else "error",
            fix=f"Mend any other conflict first. If it stays: {pip()} install --force-reinstall --no-deps {name}"
            + (f"=={version}" if (version := installed(name)) else ""),
        )
        for name, error in found.import_errors.items()
        if name != "llama_cpp"
    ]


def device(found: Examination) -> Check:
    if found.device_error:
        fix = f"Install a torch that was built for this GPU and its driver: {TORCH_INSTALLS}"
        return Check(
            topic="Device",
            found=f"torch cannot compute on it. {found.device_error}",
            verdict="error",
            fix=fix,
        )
    if found.device is None:
        return Check(
            topic="Device", found="It could not be tried.", verdict="error", fix="Mend the conflicts first."
        )
    name = found.device.name + (f" ({found.gpus} GPUs)" if found.gpus > 1 else "")
    words = f"{name}, {units.size(found.device.memory_bytes)} free, {'with' if found.device.native_bf16 else 'no'} bf16"
    if found.device.kind != "cpu":
        return Check(topic="Device", found=words)
    if menu := GPU_MENUS.get(current_host()):
        fix = f"To get a GPU: {menu}."
    elif shutil.which("nvidia-smi") and not found.cuda_build:
        fix = f"There is an NVIDIA driver, but this torch was built without CUDA. Install one with it: {TORCH_INSTALLS}"
    elif shutil.which("nvidia-smi"):
        fix = "There is an NVIDIA driver, but torch sees no GPU. Look at nvidia-smi and CUDA_VISIBLE_DEVICES."
    else:
        fix = "Keep to models of a few hundred million weights, or use the free T4 of Colab or Kaggle."
    return Check(
        topic="Device", found=f"{words}. Without a GPU, training is slow.", verdict="warning", fix=fix
    )


def disk(topic: str, folder: Path, variable: str) -> Check:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        fix = f"Set {variable} to a folder that you can write to."
        return Check(
            topic=topic, found=f"{folder} cannot be written: {error.strerror}.", verdict="error", fix=fix
        )
    free = shutil.disk_usage(existing).free
    found = f"{folder}, {units.size(free)} free"
    if free >= LOW_DISK_BYTES:
        return Check(topic=topic, found=found)
    fix = f"A larger model and its export may not fit. Free some space, or set {variable} to a folder on a larger disk."
    return Check(topic=topic, found=found, verdict="warning", fix=fix)


def model_cache() -> Check:
    from huggingface_hub import constants

    return disk("Models", Path(constants.HF_HUB_CACHE).absolute(), "HF_HOME")


def hub() -> Check:
    from huggingface_hub import constants, get_session

    only_local = "Only folders and models that were downloaded before can be used."
    if constants.HF_HUB_OFFLINE:
        fix = "To download models, unset HF_HUB_OFFLINE and restart the kernel."
        return Check(topic="Hub", found=f"HF_HUB_OFFLINE is set. {only_local}", verdict="warning", fix=fix)
    token = hub_token()
    try:
        status = (
            get_session()
            .get(
                f"{constants.ENDPOINT}/api/whoami-v2",
                headers={"Authorization": f"Bearer {token}"} if token else {},
                timeout=HUB_TIMEOUT_SECONDS,
            )
            .status_code
        )
    except Exception as error:  # Only its kind is shown, because its text may quote the token.
        fix = (
            "Turn on Settings > Internet."
            if current_host() == "kaggle"
            else "Check the connection and any proxy."
        )
        found = f"It cannot be reached ({type(error).__name__}). {only_local}"
        return Check(topic="Hub", found=found, verdict="warning", fix=fix)
    if status == 200:
        return Check(topic="Hub", found="It answers, and accepts your token." if token else "It answers.")
    if status == 401 and token:
        return Check(
            topic="Hub", found="It answers, but refuses your token.", verdict="warning", fix=NEW_TOKEN
        )
    if status == 401:
        return Check(
            topic="Hub", found="It answers. There is no token, which only gated and private models need."
        )
    fix = "A mirror may still serve downloads. If they fail, check HF_ENDPOINT and any proxy."
    return Check(topic="Hub", found=f"Asked who you are, it answers {status}.", verdict="warning", fix=fix)


def llama(found: Examination) -> Check:
    error = found.import_errors.get("llama_cpp")
    if has_llama() and not error:
        where = "GPU" if found.llama_on_gpu else "CPU"
        return Check(
            topic="llama.cpp", found=f"llama-cpp-python {installed('llama-cpp-python')}, on the {where}"
        )
    state = f"cannot be imported ({error})" if error else "is not installed"
    return Check(
        topic="llama.cpp",
        found=f"llama-cpp-python {state}. K-quants, verification, GGUF chat and serve need it.",
        verdict="warning",
        fix=(f"Remove it with {pip()} uninstall -y llama-cpp-python. " if error else "") + install_advice(),
    )
