"""Whether the installed packages suit each other, and the commands that mend them."""

import importlib.metadata
import sys
from collections.abc import Iterator

from packaging.requirements import Requirement
from packaging.version import Version

from tune_magics.specs.diagnosis import Check

SHOWN = (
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
# Their requirements are the ones that a later `pip install` most often breaks.
DEPENDENTS = ("tune-magics", "transformers", "peft", "trl", "torchvision", "torchaudio")
LOADED_IN_THE_KERNEL = ("pydantic", "huggingface_hub", "pyarrow", "numpy", "anywidget")


def pip() -> str:
    return "%pip" if "ipykernel" in sys.modules else f"{sys.executable} -m pip"


def installed(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def versions() -> Check:
    found = [f"{name} {version}" for name in SHOWN if (version := installed(name))]
    return Check(topic="Versions", found=", ".join([f"Python {sys.version.split()[0]}", *found]))


def conflicts() -> list[Check]:
    return [*_unmet(), *_old_torchao(), *_stale_imports()]


def _unmet() -> Iterator[Check]:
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
