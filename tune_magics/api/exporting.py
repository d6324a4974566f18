"""`export`: a run's weights as GGUF files, with all that Ollama needs beside them."""

import shutil
from pathlib import Path
from typing import Any, get_args

from pydantic import TypeAdapter

from tune_magics.api.run import trained_run
from tune_magics.api.verb import verb
from tune_magics.api.waiting import complete
from tune_magics.errors import TuneError, writing_to
from tune_magics.panels.display import Displayed, mark_shown
from tune_magics.panels.export_panel import export_values
from tune_magics.panels.live import Live
from tune_magics.panels.markup import present
from tune_magics.planning.hub import hub_environment
from tune_magics.planning.llama import has_llama, require_llama
from tune_magics.specs.base import Reporter
from tune_magics.specs.export import GgufFile, Quant, Verification
from tune_magics.specs.jobs import ExportJob
from tune_magics.specs.options.export import ExportOptions
from tune_magics.specs.resident import Load
from tune_magics.store.files import replacing
from tune_magics.store.runs import ExportFolder, RunFolder, cache_key, folder_for

# Raise this when the same run and options would give other files, so that old exports are not reused.
EXPORT_VERSION = 2
COPY_MARKER = ".tune-export"


class Export(Displayed):
    """A finished export. With several types, `path`, `modelfile` and `verification` are the first one's."""

    def __init__(self, folder: ExportFolder, bundle: Path | None = None, cached: bool = False) -> None:
        self._folder = folder
        self._bundle = bundle or folder.bundle
        self.cached = cached
        """Whether `export` found these files already made."""
        self.files = TypeAdapter(list[GgufFile]).validate_json(folder.result_file.read_bytes())
        """Each GGUF's `.name`, `.quant`, `.size_bytes`, `.bits_per_weight` and `.verification`."""

    @property
    def path(self) -> Path:
        """The GGUF, with the rest of the export beside it. With `quant="none"`, the export's folder."""
        return self._bundle / self.files[0].name if self.files else self._bundle

    @property
    def modelfile(self) -> Path:
        return self._bundle / "Modelfile"

    @property
    def verification(self) -> Verification | None:
        """How the GGUF compares with the trained model. None without llama-cpp-python."""
        return self.files[0].verification if self.files else None

    @property
    def provenance(self) -> dict[str, Any]:
        """The run's provenance, with this export's time, options and package versions under `export`."""
        return self._folder.provenance.model_dump(mode="json")

    def llama(self, **settings: Any) -> Any:
        """The GGUF as a `llama_cpp.Llama` in this process. `settings` go to its constructor."""
        require_llama("Loading a GGUF")
        self._require_gguf()
        from tune_magics.api.in_kernel import load_llama

        context = self._folder.run.provenance.context_length
        return load_llama(Load(path=self.path, context=context, gpu_layers=-1), settings)

    def __repr__(self) -> str:
        return f"<Export {self.path}>"

    def _require_gguf(self) -> GgufFile:
        if not self.files:
            raise TuneError("This export has no GGUF.", "Export again without --quant none.")
        return self.files[0]

    def _values(self) -> dict[str, Any]:
        reused = ["These files were already made. --fresh makes them again."] * self.cached
        notices = [*reused, *self._folder.history.notices]
        return export_values(self._bundle, self.files, self._folder.run.provenance, notices)

    def _show(self) -> None:
        present("export", "export", **self._values())


@verb(ExportOptions)
def export(options: ExportOptions) -> Export:
    """Merge a run into its base model and write it as GGUF, verified, with an Ollama Modelfile."""
    if isinstance(options.run, str) and options.run.lower() in get_args(Quant):
        raise TuneError(f"{options.run} is a type, not a run.", f"Write --quant {options.run}.")
    run = trained_run(options.run, "export")
    folder = _find_or_create(run, options)
    cached = folder.is_complete
    with Live("export", run.id) as live:
        if not cached:
            complete(folder, hub_environment(run.job.model), live)
        copy = options.out and _copy(folder, options.out, live)
        result = Export(folder, copy, cached)
        live.finish("export", **result._values())
    mark_shown(result)
    return result


def _find_or_create(run: RunFolder, options: ExportOptions) -> ExportFolder:
    quants = tuple(quant for quant in options.quant if quant != "none")
    if not (quants or options.merged or options.lora):
        raise TuneError("With --quant none there is nothing to export.", "Add --merged or --lora.")
    if quants and not run.reference.is_dir():
        raise TuneError(
            f"Run {run.id} has not recorded the answers that an export is checked against.",
            f"The cause is in {run.log_file}"
            if run.status == "succeeded"
            else "Run its train command again to finish it.",
        )
    job = ExportJob(
        step=run.provenance.steps,
        quants=quants,
        imatrix=options.imatrix,
        merged=options.merged,
        lora=options.lora,
        converter=options.converter,
    )
    # An export that was made without llama-cpp-python is made again, and verified, once it is installed.
    key = cache_key(EXPORT_VERSION, job.model_dump(exclude_defaults=True), has_llama())
    folder = folder_for(ExportFolder, run.exports, f"{options.quant[0]}-{key}", options.fresh)
    with writing_to(run.path):
        if not folder.job_file.exists():
            folder.write_job(job)
        folder.mark_used()
        run.mark_used()
    return folder


def _copy(export: ExportFolder, out: Path, reporter: Reporter) -> Path:
    """Copy the bundle into `out`, or into a folder inside if that holds anything else. Nothing is overwritten."""
    if out.is_relative_to("/content/drive") and not Path("/content/drive/MyDrive").is_dir():
        raise TuneError(
            f"Google Drive is not mounted, so {out} would be erased with this runtime.",
            'Run: from google.colab import drive; drive.mount("/content/drive")',
        )
    identity = f"{export.run.id}-{export.path.name}"
    names = sorted(path.relative_to(export.bundle) for path in export.bundle.rglob("*") if path.is_file())
    with writing_to(out):
        marker = out / COPY_MARKER
        if (
            out.exists()
            and any(out.iterdir())
            and not (marker.exists() and marker.read_bytes() == identity.encode())
        ):
            out /= identity
        out.mkdir(parents=True, exist_ok=True)
        (out / COPY_MARKER).write_bytes(identity.encode())
        for done, name in enumerate(names):
            if not (out / name).exists():
                reporter.phase(f"Copying {name} to {out}", done, len(names))
                with replacing(out / name) as scratch:
                    shutil.copy(export.bundle / name, scratch)
    return out
