"""Which model is meant. Every verb asks `resolve`, and names the kinds that it can use."""

import glob
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol, runtime_checkable

from tune_magics.base_models.adapters import pin_adapter
from tune_magics.base_models.four_bit import prefer_original
from tune_magics.base_models.hub import CONFIGS, resolve_model
from tune_magics.errors import TuneError
from tune_magics.records.models import ModelRef
from tune_magics.store.deployments import find_deployment
from tune_magics.store.runs import ExportFolder, RunFolder, all_runs, find_run, home

Kind = Literal["a base model", "an adapter", "a run", "an export", "a GGUF", "an endpoint"]


@dataclass(frozen=True)
class Reference:
    kind: Kind
    name: str
    """For messages."""
    run: RunFolder | None = None
    """The run that it is, or that it was exported from."""
    export: ExportFolder | None = None
    gguf: Path | None = None
    """None for an export that has none."""
    base: ModelRef | None = None
    """Only for a base model."""
    adapter: ModelRef | None = None
    """Only for an adapter."""
    four_bit: bool = False
    """Whether the base model that was named is stored in 4 bits. `base` is its original, if that was found."""
    notices: tuple[str, ...] = ()
    url: str = ""
    """Only for an endpoint."""

    @classmethod
    def to_run(cls, run: RunFolder) -> "Reference":
        return cls("a run", run.id, run)

    @classmethod
    def to_export(cls, export: ExportFolder, gguf: Path | None = None) -> "Reference":
        """`gguf` is one of its files, or a copy. Default: its first."""
        gguf = gguf or next((export.bundle / file.name for file in export.files), None)
        return cls("an export", (gguf or export.path).name, export.run, export, gguf)

    @property
    def model(self) -> ModelRef:
        """The base model itself, or the one that the run was trained from."""
        return self.base or self.require_run().job.model

    def require_run(self) -> RunFolder:
        if self.run is None:
            raise TuneError(f"{self.name} comes from no run here.", "Give a run or its export.")
        return self.run

    def require_gguf(self) -> Path:
        if self.gguf is None:
            raise TuneError("This export has no GGUF.", "Export again without --quant none.")
        return _checked_gguf(self.gguf)


@runtime_checkable
class Referable(Protocol):
    """A verb's result that stands for a model."""

    def _reference_(self) -> Reference: ...


def resolve(
    target: object,
    purpose: str,
    *kinds: Kind,
    pin: Callable[[str], ModelRef] = resolve_model,
    runs_first: bool = False,
) -> Reference:
    """`target` is a result, a name, a path or a URL; None is the latest run. A run must have saved its weights.

    `purpose` completes "To ...". `pin` fixes a base model to its content. With `runs_first`, a name that
    could be a run's or a model's is the run's.
    """
    latest = Reference.to_run(_latest_trained(purpose)) if target is None else None
    reference = latest or _identify(target, kinds, pin, runs_first)
    _require_kind(reference, purpose, kinds)
    if reference.kind == "a run":
        _require_weights(reference.require_run(), purpose)
    return reference


def resolve_run(target: object) -> RunFolder:
    """A run in any state."""
    reference = _identify(target, ("a run",), resolve_model)
    _require_kind(reference, "do this", ("a run",))
    return reference.require_run()


def _identify(
    target: object, kinds: tuple[Kind, ...], pin: Callable[[str], ModelRef], runs_first: bool = False
) -> Reference:
    """Where a name could be two things, `kinds` decides."""
    if isinstance(target, Referable):
        reference = target._reference_()
        if reference.kind != "an endpoint":
            reference.require_run().require_present()
        return reference
    if not isinstance(target, str | os.PathLike):
        raise TuneError(
            f"A {type(target).__name__} is not {_either(kinds)}.",
            "Give its name or path, or what a verb returned.",
        )
    text = os.fsdecode(target)
    path = Path(os.path.expanduser(text)).absolute()  # noqa: PTH111
    if "an endpoint" in kinds and (deployment := find_deployment(text)):
        return Reference("an endpoint", deployment.path.name, deployment.run, url=deployment.record.url)
    if text.lower().startswith(("http://", "https://")):
        return Reference("an endpoint", "The URL", url=text)  # It may hold a secret.
    takes_models = "a base model" in kinds
    if takes_models and not runs_first and os.path.exists(path / "config.json"):  # noqa: PTH110
        return _outside(text, pin)
    if text.lower().endswith(".gguf") or ("a GGUF" in kinds and os.path.isfile(path)):  # noqa: PTH113
        export = ExportFolder.holding(_checked_gguf(path))
        return Reference.to_export(export, path) if export else Reference("a GGUF", path.name, gguf=path)
    is_model = any(os.path.exists(path / name) for name in CONFIGS)  # noqa: PTH110
    try:
        run = find_run(text)
    except TuneError as error:
        no_run = error
    else:
        # An import is named after its folder, which may hold newer weights by now.
        is_stale = takes_models and is_model and run.imported
        return _outside(text, pin) if is_stale else Reference.to_run(run)
    if os.path.isdir(path) and (ours := _in_run(path)):  # noqa: PTH112
        return ours
    if is_model and not takes_models:
        return Reference("an adapter" if pin_adapter(text) else "a base model", text)
    is_word = "/" not in text and not os.path.exists(path)  # noqa: PTH110
    if takes_models and not os.path.exists(path) and (hint := _one_folder_down(path)):  # noqa: PTH110
        no_run = TuneError(f"{no_run.message}{hint}", no_run.fix)
    if not takes_models or (is_word and (runs_first or "@" in text)):
        raise no_run
    try:
        return _outside(text, pin)
    except TuneError as error:
        if is_word and "a run" in kinds:
            raise TuneError(f"{no_run.message} {error.message}", error.fix) from None
        if not os.path.exists(path):  # noqa: PTH110
            raise TuneError(f"{error.message}{_one_folder_down(path)}", error.fix) from None
        raise


def _outside(text: str, pin: Callable[[str], ModelRef]) -> Reference:
    """A folder or a hub id, of an adapter or of a whole model."""
    if adapter := pin_adapter(text):
        return Reference("an adapter", text, adapter=adapter)
    try:
        named = pin(text)
    except TuneError:
        if not pin_adapter(text):
            raise
    if adapter := pin_adapter(text):  # Asking for the model has fetched an adapter's config, if there is one.
        return Reference("an adapter", text, adapter=adapter)
    base, notice = prefer_original(named)
    return Reference(
        "a base model", text, base=base, four_bit=bool(notice), notices=(notice,) if notice else ()
    )


def _in_run(path: Path) -> Reference | None:
    run = RunFolder(path.parent)
    if path == run.weights and run.job_file.exists():
        return Reference.to_run(run)
    for export in (ExportFolder(path), ExportFolder(path.parent)):
        if path in (export.path, export.bundle) and export.run.job_file.exists() and export.is_complete:
            return Reference.to_export(export)
    return None


def _one_folder_down(missing: Path) -> str:
    """A sentence that suggests a model or a GGUF of the same name in a folder beside the one that is missing."""
    with suppress(OSError, ValueError):
        for path in sorted(missing.parent.glob(f"[!.]*/{glob.escape(missing.name)}")):
            if path.suffix.lower() == ".gguf" or any((path / name).exists() for name in CONFIGS):
                return f" Did you mean {os.path.relpath(path)}?"
    return ""


def _checked_gguf(path: Path) -> Path:
    if not os.path.isfile(path):  # noqa: PTH113
        raise TuneError(
            f"There is no file {path}.{_one_folder_down(path)}",
            "Check the path, or make a GGUF with %tune export.",
        )
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise TuneError(f"{path.name} is not a GGUF file.", "Give a GGUF, an export or a run.")
    return path


def _require_kind(reference: Reference, purpose: str, kinds: tuple[Kind, ...]) -> None:
    if reference.kind in kinds:
        return
    problem, fix = f"{reference.name} is {reference.kind}", f"To {purpose}, give {_either(kinds)}."
    if reference.run and "a run" in kinds:
        fix += f" Its run is {reference.run.id}."
    elif reference.kind == "a GGUF":
        problem += ", but not a GGUF inside a run's folder, so its base model and its training are not known"
    elif reference.kind == "an adapter" and "a base model" in kinds:
        fix += f" %tune export {reference.name} --quant none --merged makes a whole model of it."
    raise TuneError(f"{problem}.", fix)


def _either(kinds: tuple[Kind, ...]) -> str:
    return " or ".join(filter(None, [", ".join(kinds[:-1]), kinds[-1]]))


def _latest_trained(purpose: str) -> RunFolder:
    for run in all_runs():
        if run.has_weights or run.status == "running":
            return run
    raise TuneError(f"There is no trained run to {purpose} in {home()}.", "Start one with %tune train DATA.")


def _require_weights(run: RunFolder, purpose: str) -> None:
    if run.status == "running":
        raise TuneError(
            f"Run {run.id} is still training.",
            "Wait for it with run.wait(), or end it early with %tune stop.",
        )
    if not run.has_weights:
        raise TuneError(f"Run {run.id} has saved no weights to {purpose}.", "Run its train command again.")
