"""`doctor`: what this machine can do, and how to mend what it cannot."""

import importlib.metadata
import platform
import re
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
from packaging.requirements import Requirement
from packaging.version import Version

from tune_magics import units
from tune_magics.base_models.hub import hub_token
from tune_magics.base_models.hub_failures import SET_TOKEN
from tune_magics.display.live import Live
from tune_magics.display.markup import present
from tune_magics.display.slots import Displayed, display_mode
from tune_magics.errors import TuneError
from tune_magics.host.machine import GPU_MENUS, MOUNT_DRIVE, current_host, is_drive_mounted
from tune_magics.host.packages import has_llama, install_advice, installed, pip
from tune_magics.jobs.runner import Job, complete, run
from tune_magics.records.jobs import (
    Check,
    DoctorRequest,
    Examination,
    JobRequest,
    SelfTestRequest,
    SelfTestResult,
)
from tune_magics.records.remote import Remote
from tune_magics.remote.machine import machine_for
from tune_magics.remote.targets import FOR_JOBS, THIRD_PARTIES, Target, parse_target
from tune_magics.store.deployments import checks_home
from tune_magics.store.files import remove
from tune_magics.store.job_folder import JobFolder
from tune_magics.store.runs import home
from tune_magics.verbs.options import Options, RemoteTarget
from tune_magics.verbs.verb import verb

PATIENCE_SECONDS = 300
DISPLAYS = {"widget": "widgets", "html": "HTML without widgets", "text": "plain text"}

LOW_DISK_BYTES = 10e9
HUB_TIMEOUT_SECONDS = 5
TORCH_INSTALLS = "https://pytorch.org/get-started/locally/"
FOLDERS = re.compile(r"(?<![\w:/.])(?:[A-Za-z]:)?[/\\](?:[^/\\\n:'\"]+[/\\])+")

LISTED_PACKAGES = (
    "tune-magics",
    "torch",
    "transformers",
    "peft",
    "trl",
    "bitsandbytes",
    "ipython",
    "ipywidgets",
    "anywidget",
)
# The packages whose requirements a later `pip install` most often breaks.
DEPENDENTS = ("tune-magics", "transformers", "peft", "trl", "torchvision", "torchaudio")
LOADED_IN_THE_KERNEL = ("pydantic", "huggingface_hub", "pyarrow", "numpy", "anywidget")


class DoctorOptions(Options, frozen=True):
    self_test: bool = False
    """Train, resume, evaluate, export and chat on random weights, and time it. The report is safe to paste."""
    remote: RemoteTarget = None


class Diagnosis(Displayed):
    def __init__(self, checks: list[Check]) -> None:
        self._checks = checks
        self.ok = all(check.verdict != "error" for check in checks)
        """Whether nothing was found that would stop training."""

    def __repr__(self) -> str:
        return f"<Diagnosis: {'ready' if self.ok else 'needs a fix'}>"

    def _show(self) -> None:
        present("doctor", "doctor", checks=self._checks, ok=self.ok)


@verb(DoctorOptions)
def doctor(options: DoctorOptions) -> Diagnosis:
    """Check the host, device, packages, disk, hub and llama.cpp, and say how to mend what is wrong."""
    if options.remote is not None:
        checks = _check_target(parse_target(options.remote, FOR_JOBS), options.self_test)
        return Diagnosis([_without_paths(check) for check in checks] if options.self_test else checks)
    with Live("doctor", "This machine") as live:
        tried = _examine(live)
        conflicts = [*package_conflicts(), *broken_imports(tried)]
        checks = [
            _host(),
            check_device(tried),
            check_versions(),
            *(conflicts or [Check(topic="Conflicts", found="None found. The training libraries import.")]),
        ]
        if options.self_test:
            checks.append(check_llama(tried))
            if tried.device and not tried.device_error:
                checks += _self_test(live)
            return Diagnosis([_without_paths(check) for check in checks])
        live.phase("Asking the hub")
        checks += [
            check_disk("Runs", home(), "TUNE_HOME"),
            check_model_cache(),
            check_hub(),
            check_llama(tried),
        ]
    return Diagnosis(checks)


def _check_target(target: Target, self_test: bool) -> list[Check]:
    """On a service, only the self-test spends money or quota."""
    checks: list[Check] = []
    remote = Remote(target=target.text)

    def result_of(request: JobRequest) -> bytes:
        job = Job(request=request, kind=JobFolder, parent=checks_home(), key=uuid.uuid4().hex[:10])
        folder = complete(job, live).folder
        result = folder.result_file.read_bytes()
        remove(folder.path)
        return result

    with Live("doctor", target.place) as live:
        try:
            live.phase(f"Reaching {target.place}")
            checks += machine_for(target, "tune-doctor").check()
            if target.kind not in THIRD_PARTIES:
                tried = Examination.model_validate_json(result_of(DoctorRequest(remote=remote)))
                versions = ", ".join(" ".join(pair) for pair in tried.versions.items())
                checks += [check_device(tried, is_here=False), Check(topic="Versions", found=versions)]
                checks += [
                    own.model_copy(update={"fix": "Mend it in the Python there."})
                    for own in broken_imports(tried)
                ]
            if self_test and all(check.verdict != "error" for check in checks):
                checks += SelfTestResult.model_validate_json(result_of(SelfTestRequest(remote=remote))).checks
        except TuneError as error:
            checks.append(Check(topic="Target", found=error.message, verdict="error", fix=error.fix))
    return checks


def _self_test(live: Live) -> list[Check]:
    job = Job(request=SelfTestRequest(), kind=JobFolder, loads_model=True)
    folder = complete(job, live).folder
    return SelfTestResult.model_validate_json(folder.result_file.read_bytes()).checks


def _without_paths(check: Check) -> Check:
    """A path holds the user's name. Its last part is enough to tell the file."""
    texts = {"found": check.found, "fix": check.fix}
    return check.model_copy(update={name: FOLDERS.sub("", text) for name, text in texts.items()})


def _examine(live: Live) -> Examination:
    """In a worker: a broken library may crash its process, and the kernel stays free of torch."""
    job = Job(request=DoctorRequest(), kind=JobFolder)
    launch = run(job, lambda _: live.phase("Trying the libraries and the device"), PATIENCE_SECONDS)
    folder = launch.folder
    if launch.interrupted:
        raise KeyboardInterrupt
    if folder.is_complete:
        return Examination.model_validate_json(folder.result_file.read_bytes())
    if folder.status == "running" and (started := folder.history.started):
        with suppress(psutil.Error):
            psutil.Process(started.pid).kill()  # A library that hangs may never let it see a request to stop.
        cause = "Importing it, or a library that uses it, never ended."
    else:
        lines = folder.log_file.read_text(errors="replace").strip().splitlines() or [""]
        fatal = next((line for line in lines if line.startswith("Fatal")), lines[-1])
        cause = f"It, or a library that uses it, crashed the worker. {fatal}"
    return Examination(import_errors={"torch": cause})


def package_conflicts() -> list[Check]:
    return [*_unmet_requirements(), *_old_torchao(), *_stale_imports()]


def _unmet_requirements() -> Iterator[Check]:
    for name in filter(installed, DEPENDENTS):
        for needed in map(Requirement, importlib.metadata.requires(name) or []):
            if needed.marker and not needed.marker.evaluate({"extra": ""}):
                continue
            version = installed(needed.name)
            if version and needed.specifier.contains(version, prereleases=True):
                continue
            wanted = f"{needed.name}{needed.specifier}"
            yield Check(
                topic="Conflict",
                found=f"{name} needs {wanted}, but {version or 'none'} is installed.",
                verdict="error",
                # These two are built for one torch. Training needs neither, but transformers imports them.
                fix=f"{pip()} uninstall -y {name}"
                if name.startswith("torch")
                else f'{pip()} install "{wanted}"',
            )


def _old_torchao() -> Iterator[Check]:
    torchao, peft = installed("torchao"), installed("peft")
    if torchao and peft and Version(torchao) < Version("0.16") and Version(peft) < Version("0.22"):
        yield Check(
            topic="Conflict",
            found=f"peft {peft} refuses to add an adapter while torchao {torchao} is installed.",
            verdict="error",
            fix=f'{pip()} install "peft>=0.22"',
        )


def _stale_imports() -> Iterator[Check]:
    for name in LOADED_IN_THE_KERNEL:
        loaded, on_disk = getattr(sys.modules.get(name), "__version__", None), installed(name)
        if loaded and on_disk and Version(loaded).release != Version(on_disk).release:
            yield Check(
                topic="Conflict",
                found=f"This kernel still runs {name} {loaded}, but {on_disk} has been installed since.",
                verdict="warning",
                fix="Restart the kernel. Runs that are training go on.",
            )


def broken_imports(tried: Examination) -> list[Check]:
    return [
        Check(
            topic="Conflict",
            found=f"{name} cannot be imported. {error}",
            verdict="warning" if name == "bitsandbytes" else "error",
            fix=f"Mend any other conflict first. If it stays: {pip()} install --force-reinstall --no-deps {name}"
            + (f"=={version}" if (version := installed(name)) else ""),
        )
        for name, error in tried.import_errors.items()
        if name != "llama_cpp"
    ]


def _host() -> Check:
    host = current_host()
    name = f"{platform.system()} on {platform.machine()}" if host == "local" else host.capitalize()
    found = f"{name}. Panels are {DISPLAYS[display_mode()]}; TUNE_DISPLAY changes that."
    if host == "colab" and not is_drive_mounted():
        return Check(
            topic="Host",
            found=f"{found} Drive is not mounted, and this disk is erased when the runtime ends.",
            verdict="warning",
            fix=MOUNT_DRIVE,
        )
    return Check(topic="Host", found=found)


def check_device(tried: Examination, is_here: bool = True) -> Check:
    if tried.device_error:
        fix = f"Install a torch that was built for this GPU and its driver: {TORCH_INSTALLS}"
        return Check(
            topic="Device",
            found=f"torch cannot compute on it. {tried.device_error}",
            verdict="error",
            fix=fix,
        )
    if tried.device is None:
        return Check(
            topic="Device", found="It could not be tried.", verdict="error", fix="Mend the conflicts first."
        )
    name = tried.device.name + (f" ({tried.gpus} GPUs)" if tried.gpus > 1 else "")
    words = f"{name}, {units.size(tried.device.memory_bytes)} free, {'with' if tried.device.native_bf16 else 'no'} bf16"
    if tried.device.kind != "cpu":
        return Check(topic="Device", found=words)
    if not is_here:
        fix = (
            "Look at nvidia-smi there."
            if tried.cuda_build
            else f"If it has one, install a torch with CUDA: {TORCH_INSTALLS}"
        )
    elif menu := GPU_MENUS.get(current_host()):
        fix = f"To get a GPU: {menu}."
    elif shutil.which("nvidia-smi") and not tried.cuda_build:
        fix = f"There is an NVIDIA driver, but this torch was built without CUDA. Install one with it: {TORCH_INSTALLS}"
    elif shutil.which("nvidia-smi"):
        fix = "There is an NVIDIA driver, but torch sees no GPU. Look at nvidia-smi and CUDA_VISIBLE_DEVICES."
    else:
        fix = "Keep to models of a few hundred million weights, or use the free T4 of Colab or Kaggle."
    return Check(
        topic="Device", found=f"{words}. Without a GPU, training is slow.", verdict="warning", fix=fix
    )


def check_versions() -> Check:
    found = [f"{name} {version}" for name in LISTED_PACKAGES if (version := installed(name))]
    return Check(topic="Versions", found=", ".join([f"Python {sys.version.split()[0]}", *found]))


def check_disk(topic: str, folder: Path, variable: str) -> Check:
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


def check_model_cache() -> Check:
    from huggingface_hub import constants

    return check_disk("Models", Path(constants.HF_HUB_CACHE).absolute(), "HF_HOME")


def check_hub() -> Check:
    from huggingface_hub import constants, get_session

    only_local = "Only folders and models that were downloaded before can be used."
    if constants.HF_HUB_OFFLINE:
        fix = "To download models, unset HF_HUB_OFFLINE and restart the kernel."
        return Check(topic="Hub", found=f"HF_HUB_OFFLINE is set. {only_local}", verdict="warning", fix=fix)
    token = hub_token()
    try:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        url = f"{constants.ENDPOINT}/api/whoami-v2"
        status = get_session().get(url, headers=headers, timeout=HUB_TIMEOUT_SECONDS).status_code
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
            topic="Hub",
            found="It answers, but refuses your token.",
            verdict="warning",
            fix=f"Mend it: {SET_TOKEN}.",
        )
    if status == 401:
        return Check(
            topic="Hub", found="It answers. There is no token, which only gated and private models need."
        )
    fix = "A mirror may still serve downloads. If they fail, check HF_ENDPOINT and any proxy."
    return Check(topic="Hub", found=f"Asked who you are, it answers {status}.", verdict="warning", fix=fix)


def check_llama(tried: Examination) -> Check:
    error = tried.import_errors.get("llama_cpp")
    if has_llama() and not error:
        where = "GPU" if tried.llama_on_gpu else "CPU"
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
