"""`export`: a run's weights as GGUF files, with all that Ollama needs beside them."""

import filecmp
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field

from tune_magics import units
from tune_magics.base_models.hub import hub_environment
from tune_magics.base_models.licenses import base_license, license_summary
from tune_magics.bundle.card import verified_on
from tune_magics.bundle.install import modelfile_names, ollama_name
from tune_magics.data.reading import read_checked
from tune_magics.display.downloads import Download, download_of
from tune_magics.display.live import Live
from tune_magics.display.markup import nearby, present
from tune_magics.display.plots import size_quality_plot
from tune_magics.display.slots import Displayed, display_mode, show_unless_shown
from tune_magics.errors import TuneError, is_disk_full, writing_to
from tune_magics.host.machine import DRIVE, current_host, require_drive_for
from tune_magics.host.packages import has_llama, install_advice, require_llama
from tune_magics.jobs.runner import Job, complete
from tune_magics.records.base import Reporter
from tune_magics.records.export import (
    AGREEMENTS_FILE,
    Agreement,
    Agreements,
    GgufFile,
    Quant,
    Verification,
    choose,
)
from tune_magics.records.jobs import ExportRequest
from tune_magics.records.provenance import Provenance
from tune_magics.records.resident import Load
from tune_magics.store.exports import (
    SMALL_BYTES,
    claim,
    file_names,
    flaw_of,
    has_record,
    holds_export,
    is_vacant,
    lacks_license,
    places_in,
)
from tune_magics.store.files import copy_atomically
from tune_magics.store.resolve import Reference
from tune_magics.store.runs import ExportFolder, RunFolder, base_models, cache_key, folder_for
from tune_magics.verbs.datasets import skipped_notice
from tune_magics.verbs.importing import Sample, import_run, resolve_outside
from tune_magics.verbs.options import (
    Columns,
    RemoteTarget,
    RunOptions,
    Split,
    TrustRemoteCode,
    UserPath,
    Words,
    lower_case_list,
)
from tune_magics.verbs.remote import remote_for
from tune_magics.verbs.verb import verb

DOWNLOAD_ADVICE = {
    "colab": "Colab erases this disk, and downloads large files slowly. Keep them by mounting Drive and adding "
    "--out /content/drive/MyDrive/my-model, "
    "or upload the folder to the hub with: hf upload --private NAME FOLDER",
    "kaggle": "Files under /kaggle/working are kept when you save a version, and can be downloaded from Output.",
}

# Raise this when the same run and options would give other files, so that old exports are not reused.
EXPORT_VERSION = 2


def _converter_path(path: Path) -> Path:
    return path if path == Path("auto") else path.expanduser().absolute()


class ExportOptions(RunOptions, frozen=True):
    run: Any = Field(default=None, kw_only=False)
    """A run, or a PEFT adapter or plain model as a folder or hub id. Default: the latest run."""
    quant: Annotated[tuple[Literal[Quant, "none"], ...], BeforeValidator(lower_case_list), Words.JOINED] = (
        Field(default=("q4_k_m",), kw_only=False, min_length=1)
    )
    """The GGUF types to write, separated by commas; none for only --merged or --lora."""
    imatrix: bool = True
    """Below 6 bits, guide quantization with an importance matrix from the training data."""
    merged: bool = False
    """Also write the merged 16-bit model as safetensors."""
    lora: bool = False
    """Also write the adapter alone as a GGUF LoRA."""
    web: bool = False
    """Also write a static folder in which the GGUF runs in a browser."""
    converter: Annotated[Path, AfterValidator(_converter_path)] | None = None
    """For an architecture that our converter lacks: auto fetches llama.cpp's own, or give a checkout's folder."""
    data: Any = None
    """For an outside model: rows like those that it will get, to verify and quantize it on. Default: general ones."""
    columns: Columns = None
    split: Split = None
    system: str | None = None
    """For an outside model: the system prompt that it was trained with, which becomes its default."""
    trust_remote_code: TrustRemoteCode = False
    out: UserPath | None = None
    """Copy the export into this folder, such as one on Google Drive, or make it there if the run's disk is full."""
    remote: RemoteTarget = None
    fresh: bool = False
    """Export again even if the same export exists."""


class Export(Displayed):
    """A finished export. With several types, `path`, `modelfile` and `verification` are the first one's."""

    def __init__(
        self,
        folder: ExportFolder,
        bundle: Path | None = None,
        cached: bool = False,
        notices: Sequence[str] = (),
    ) -> None:
        self._notices = notices
        self._folder = folder
        self._bundle = bundle or folder.bundle
        self.cached = cached
        """Whether `export` found these files already made."""
        self.files = folder.files
        """Each GGUF's `.name`, `.quant`, `.size_bytes`, `.bits_per_weight` and `.verification`."""

    @property
    def path(self) -> Path:
        """The GGUF, with the rest of the export beside it. With `quant="none"`, the export's folder."""
        return self._bundle / self.files[0].name if self.files else self._bundle

    @property
    def recommended(self) -> Path | None:
        """The smallest GGUF that stays close to the trained model, or else the closest. None without a GGUF."""
        return self._bundle / choose(self.files)[0].name if self.files else None

    @property
    def mmproj(self) -> Path | None:
        """For a run on images: the vision tower, which every runtime needs beside the GGUF."""
        return self._bundle / name if self.files and (name := self.files[0].mmproj) else None

    @property
    def web(self) -> Path | None:
        """With `web`, the folder of the page."""
        return self._bundle / "web" if self._folder.job.web else None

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
        path = self._reference_().require_gguf()
        from tune_magics.verbs.in_kernel import load_llama

        context = self._folder.run.provenance.context_length
        return load_llama(Load(path=path, context=context, gpu_layers=-1), settings)

    def __repr__(self) -> str:
        return f"<Export {self.path}>"

    def _reference_(self) -> Reference:
        self._folder.run.require_present()
        return Reference.to_export(self._folder, self.path if self.files else None)

    def _show(self) -> None:
        reused = ["These files were already made. --fresh makes them again."] if self.cached else []
        notices = [*reused, *dict.fromkeys(self._folder.history.notices), *self._notices]
        present(
            "export", "export", **_template_values(self._bundle, self.files, self._folder.provenance, notices)
        )


@verb(ExportOptions)
def export(options: ExportOptions) -> Export:
    """Write a run, or an outside adapter or model, as a verified GGUF with an Ollama Modelfile."""
    if isinstance(options.run, str) and options.run.lower() in get_args(Quant):
        raise TuneError(f"{options.run} is a type, not a run.", f"Write --quant {options.run}.")
    if set(options.quant) == {"none"} and options.web:
        raise TuneError("The web page runs a GGUF, and --quant none makes none.", "Leave out --quant none.")
    if set(options.quant) == {"none"} and not (options.merged or options.lora):
        raise TuneError("With --quant none there is nothing to export.", "Add --merged or --lora.")
    if options.out:
        _require_usable(options.out)
    run = _run_to_export(options)
    job, copy = _job(run, options), None
    with Live("export", run.id) as live:
        with _full_disk_advice(
            "Free a few megabytes there, for the export's log. `--out FOLDER` can take the rest."
        ):
            launch = complete(job, live)
        folder, notices = launch.folder, job.notices
        if launch.reused and not has_record(folder):
            notices += _missing_license(folder)
        if options.out:
            copy, remarks = _copy(folder, options.out, live)
            notices += remarks
    result = Export(folder, copy, launch.reused, notices)
    show_unless_shown(result)
    return result


def _run_to_export(options: ExportOptions) -> RunFolder:
    reference = resolve_outside(options.run, "export", "a run")
    if options.data is None and (options.columns or options.split):
        raise TuneError(
            "--columns and --split describe --data, which is missing.", "Give it, or leave them out."
        )
    if run := reference.run:
        if options.data is None and options.system is None:
            return run
        raise TuneError(
            f"Run {run.id} has its own rows and system prompt, so --data and --system do not apply.",
            f"Give the model itself: %tune export {run.imported.name}" if run.imported else "Leave them out.",
        )
    data = None
    if options.data is not None:
        with Live("export", reference.name) as live:
            data = read_checked(
                options.data,
                columns=options.columns,
                system=options.system,
                split=options.split,
                reporter=live,
            )
            if data.summary.skipped:
                live.notice(skipped_notice(data))
    return import_run(reference, Sample(data, options.system), options.trust_remote_code)


def _template_values(
    folder: Path, files: Sequence[GgufFile], provenance: Provenance, notices: list[str]
) -> dict[str, Any]:
    """What the `export` template needs."""
    verification = files[0].verification if files else None
    compared = verification is not None and len(files) > 1
    facts = [("Folder", nearby(folder))]
    measured = _agreements(folder)
    others = [("Merged model", path.name, measured.merged) for path in folder.glob("merged")]
    others += [("GGUF LoRA", path.name, measured.lora) for path in folder.glob("*-lora.gguf")]
    facts += [(label, f"{name} ({_how_close(result)})") for label, name, result in others]
    if summary := license_summary(provenance):
        facts.append(("Base licence", summary))
    if files:
        facts.append(("Verified", _how_verified(verification, provenance)))
    recommended, why = choose(files) if compared else (None, "")
    if recommended:
        facts.insert(0, ("Recommended", f"{recommended.quant} {why}."))
    if (folder / "web").is_dir():
        serve = shlex.quote(nearby(folder / "web" / "serve.py"))
        facts.append(
            ("Web page", f"Try it with: python {serve}\nOr put it on the hub: %tune publish --what web")
        )
    advice = DOWNLOAD_ADVICE.get(current_host())
    if advice and not folder.is_relative_to(DRIVE):
        facts.append(("Keep it", advice))
    return {
        "run_id": provenance.run_id,
        "base_model": provenance.base_model,
        "files": files,
        "check": verification,
        "verified": bool(files or others)
        and all([verification or not files, *(result for *_, result in others)]),
        "recommended": recommended,
        "installs": [
            (
                file,
                [_download(folder / name) for name in (file.name, file.mmproj, modelfile) if name],
                command,
            )
            for modelfile, file in modelfile_names(files).items()
            for command in [f"ollama create {ollama_name(provenance.name)} -f {modelfile}"]
        ],
        "plot": size_quality_plot(files) if compared and display_mode() != "text" else None,
        "notices": notices,
        "facts": facts,
        "hint": "Next: %tune chat, or %tune serve." if verification else "",
    }


def _download(path: Path) -> Download:
    return Download(path.name) if display_mode() == "text" else download_of(path)


def _agreements(folder: Path) -> Agreements:
    try:
        return Agreements.model_validate_json((folder / AGREEMENTS_FILE).read_bytes())
    except (OSError, ValueError):
        return Agreements()


def _how_close(result: Agreement | None) -> str:
    if result is None:
        return "unverified"
    rows = units.count(result.rows, "row")
    return f"verified on {rows}: KL {result.kl_divergence:.4f}, same token {result.top_token_agreement:.0%}"


def _how_verified(verification: Verification | None, provenance: Provenance) -> str:
    if verification is None:
        return "No." if has_llama() else f"No, because llama-cpp-python is not installed. {install_advice()}"
    rows = verified_on(verification, provenance)
    model = "original" if provenance.imported else "trained"
    tokens = "the same" if verification.prompt_ids_match else "not all the same"
    return f"In llama.cpp against the {model} model, on {rows}. The prompts' tokens are {tokens}."


def _require_usable(out: Path) -> None:
    """Fail before the export, which takes minutes."""
    require_drive_for(out)
    with writing_to(out):
        nearest = next(path for path in (out, *out.parents) if path.exists())
    if not nearest.is_dir():
        raise TuneError(f"{nearest} is a file, and --out takes a folder.", "Give a folder, which may be new.")


@dataclass(kw_only=True)
class ExportJob(Job[ExportFolder]):
    run: RunFolder
    notices: list[str]

    def find(self) -> ExportFolder:
        self.run.require_present()
        folder = super().find()
        if folder.status != "running" and os.path.lexists(folder.bundle) and (flaw := flaw_of(folder)):
            # A bundle is never overwritten: it may hold someone's edits and files.
            self.notices.append(
                f"The earlier export {flaw}, so this is a new one. What is left of it stays in {folder.bundle}."
            )
            folder = folder_for(ExportFolder, self.parent, self.key, fresh=True)
        self.run.mark_used()
        folder.path.mkdir(parents=True, exist_ok=True)
        folder.mark_used()
        return folder

    def prepare(self, folder: ExportFolder) -> None:
        folder.write_job(self.request)
        self.environment = hub_environment(self.run.job.model)


def _job(run: RunFolder, options: ExportOptions) -> ExportJob:
    remote = remote_for(options.remote, run)
    if remote and options.converter not in (None, Path("auto")):
        raise TuneError(
            "A folder for --converter is on this machine only.", "With --remote, give --converter auto."
        )
    quants = tuple(quant for quant in options.quant if quant != "none")
    request = ExportRequest(
        step=run.provenance.steps,
        quants=quants,
        imatrix=options.imatrix,
        merged=options.merged,
        lora=options.lora,
        web=options.web,
        converter=options.converter,
    )
    # An export that was made without llama-cpp-python is made again, and verified, once it is installed.
    key = cache_key(EXPORT_VERSION, request.model_dump(exclude_defaults=True), has_llama() or bool(remote))
    return ExportJob(
        request=request.model_copy(update={"out": options.out, "remote": remote}),
        kind=ExportFolder,
        parent=run.exports,
        key=f"{options.quant[0]}-{key}",
        fresh=options.fresh,
        loads_model=not (remote or run.reference.is_dir()),
        run=run,
        notices=[],
    )


@contextmanager
def _full_disk_advice(fix: str) -> Iterator[None]:
    """Replace the usual advice for a full disk, which is a new TUNE_HOME: this run would not be found there."""
    try:
        yield
    except TuneError as error:
        if error.__context__ and is_disk_full(error.__context__):
            raise TuneError(error.message, fix) from None
        raise


def _missing_license(folder: ExportFolder) -> list[str]:
    run = folder.run
    known = base_license(run.provenance, run.weights, base_models(run), online=False).provenance
    if not lacks_license(folder, known):
        return []
    return [
        f"An earlier release made this export without the base model's licence: {license_summary(known)}. "
        "--fresh makes one that has it."
    ]


def _copy(export: ExportFolder, out: Path, reporter: Reporter) -> tuple[Path, list[str]]:
    """Copy the bundle into `out`, or into a folder inside if that holds anything else. Nothing is overwritten."""
    with _full_disk_advice("Free some space there, or give --out a folder on another disk."), writing_to(out):
        places = places_in(out, export)
        target = next(place for place in places if holds_export(place, export) or is_vacant(place))
        notices = [f"{out} holds other files, so the export is in {target}."] if target != out else []
        if target.resolve() == export.bundle.resolve():
            return target, notices
        names = file_names(export.bundle)
        claim(target, export)
        for done, name in enumerate(names):
            source, copy = export.bundle / name, target / name
            if not os.path.lexists(copy):
                reporter.phase(f"Copying {name} to {target}", done, len(names))
                copy_atomically(source, copy)
            elif _differs(source, copy):
                notices.append(f"{copy} differs from the export's own {name}, and was kept as it is.")
    return target, notices


def _differs(source: Path, copy: Path) -> bool:
    size = source.stat().st_size
    if not copy.is_file() or copy.stat().st_size != size:
        return True
    # Reading gigabytes back from a mounted drive would take minutes.
    return size < SMALL_BYTES and not filecmp.cmp(source, copy, shallow=False)
