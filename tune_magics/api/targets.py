"""What `chat` and `serve` talk to."""

from dataclasses import dataclass
from pathlib import Path

from tune_magics.api.exporting import Export
from tune_magics.api.run import trained_run
from tune_magics.errors import TuneError
from tune_magics.jobs.resident import Resident
from tune_magics.panels.live import Live
from tune_magics.planning.hub import hub_environment
from tune_magics.planning.llama import has_llama, require_llama
from tune_magics.specs.model import ModelRef
from tune_magics.specs.options import TargetOptions
from tune_magics.specs.resident import Load


@dataclass(frozen=True)
class Target:
    label: str
    load: Load
    version: int
    """Changes when other weights appear at the same path, as when a run is resumed."""
    base: ModelRef | None = None
    """The base model, if this is a run and not a GGUF."""

    def start(self, verb: str, address: tuple[str, int] | None = None) -> Resident:
        if self.base is None:
            require_llama("Running a GGUF")
        with Live(verb, self.label) as live:
            load = self.load.model_copy(update={"address": address})
            return Resident(load, hub_environment(self.base) if self.base else {}, live)


def resolve_target(options: TargetOptions, purpose: str, needs_gguf: bool) -> Target:
    target = options.target
    if isinstance(target, str | Path) and (
        Path(target).expanduser().is_file() or str(target).endswith(".gguf")
    ):
        path = _gguf_file(Path(target).expanduser().absolute())
        return _gguf_target(path.name, path, options.context, options)
    if not isinstance(target, Export):
        run = trained_run(target, purpose)
        exported = run.latest_export() if needs_gguf or (target is None and has_llama()) else None
        if exported is None and needs_gguf:
            raise TuneError(
                f"This needs a GGUF, and run {run.id} has not been exported.", "Run %tune export first."
            )
        if exported is None:
            load = Load(path=run.path, context=options.context, gpu_layers=options.gpu_layers)
            return Target(f"run {run.id}", load, run.provenance.steps, run.job.model)
        target = Export(exported)
    run = target._folder.run
    context = options.context or run.provenance.context_length
    return _gguf_target(
        f"{target.files[0].quant} GGUF of {run.id}", _gguf_file(target.path), context, options
    )


def _gguf_target(label: str, path: Path, context: int | None, options: TargetOptions) -> Target:
    return Target(
        label, Load(path=path, context=context, gpu_layers=options.gpu_layers), path.stat().st_mtime_ns
    )


def _gguf_file(path: Path) -> Path:
    if not path.is_file():
        raise TuneError(f"There is no file {path}.", "Check the path, or make a GGUF with %tune export.")
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise TuneError(f"{path.name} is not a GGUF file.", "Give a GGUF, an export or a run.")
    return path
