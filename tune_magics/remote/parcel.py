"""What travels: a zip with a job and our own package, and a zip with what the job made."""

import importlib.metadata
import json
import re
import sys
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from tune_magics.base_models.download import folder_on_disk
from tune_magics.data.sensitive import find_sensitive
from tune_magics.errors import TuneError
from tune_magics.host.packages import installed
from tune_magics.records.events import Ended
from tune_magics.records.jobs import AnswersRequest, DeployRequest, ExportRequest, JobRequest, TrainRequest
from tune_magics.records.models import ModelRef
from tune_magics.records.remote import Manifest
from tune_magics.remote.machine import Progress
from tune_magics.store import checkpoints
from tune_magics.store.exports import record_files
from tune_magics.store.files import CHECKSUMS_FILE, PARTIAL, checksum, is_intact, replacing
from tune_magics.store.folders import evaluations_of
from tune_magics.store.job_folder import JobFolder
from tune_magics.store.ownership import remove_own, replacing_own
from tune_magics.store.runs import ExportFolder, RunFolder

MANIFEST, HANDOVER, ENDED = "parcel.json", "handover", "ended.json"
KERNEL_ONLY = ("anywidget", "ipython", "ipywidgets", "matplotlib")
# These write the tokenizer and the adapter, which this machine must be able to read.
PINNED = ("transformers", "peft")
UNREAD_MODEL_FILES = (".pt", ".pth", ".gguf", ".onnx")

_ROWS = ("train.jsonl", "val.jsonl", "images")
_WEIGHTS = ("adapter", "chat_format.json", "provenance.json")
_A_TRAINED_RUN = ("events.jsonl", "closing.jsonl", "label.json", *_WEIGHTS)
# By the kind of job: the parts of its folder that are sent, and the only ones that are taken back.
SENT = {
    "train": (*_ROWS, "start", "best"),
    "answers": ("rows.jsonl", "general.jsonl", "images", "partial.jsonl"),
}
RETURNED = {
    "train": ("checkpoints/checkpoint-*", "best", "reference", "tensorboard/*", *_WEIGHTS),
    "answers": ("answers.jsonl", "partial.jsonl"),
    "export": ("bundle", "result.json"),
}


def identity(folder: JobFolder, request: JobRequest) -> str:
    """The job's place in a TUNE_HOME there."""
    return "/".join(folder.path.parts[-3 if isinstance(request, ExportRequest) else -1 :])


def hub_models(folder: JobFolder) -> list[ModelRef]:
    """Those that the other machine downloads by itself."""
    request = folder.read_job()
    models = (
        [ExportFolder(folder.path).run.job.model] if isinstance(request, ExportRequest) else request.models
    )
    return [model for model in models if not model.local]


class Parcel:
    """Its paths are relative to the directory in which the other machine unpacks it."""

    def __init__(self, folder: JobFolder, known_models: set[str]) -> None:
        self._folder, self._known_models, request = folder, known_models, folder.read_job()
        self._contents: dict[str, Path | bytes] = {"__main__.py": Path(__file__).with_name("boot.py")}
        package = Path(__file__).parents[1]
        for file in _files(package):
            if not {"__pycache__", "course", "static"} & set(file.relative_to(package).parts):
                self._contents[f"tune_magics/{file.relative_to(package).as_posix()}"] = file
        self._place = place = f"home/{identity(folder, request)}"
        self._add(folder.path, place, SENT.get(request.kind, ()))
        self._contents[f"{place}/events.jsonl"] = self._log = folder.events_file.read_bytes()
        self._request = request.model_copy(update=self._needs(request) | {"remote": None})
        stored = self._request.model_dump(mode="json")
        for name in ("run", "gguf"):  # Windows would write them with backslashes.
            stored |= {name: path.as_posix()} if (path := getattr(self._request, name, None)) else {}
        self._contents[f"{place}/job.json"] = json.dumps(stored).encode()

    def write(
        self, path: Path, target: str, name: str, seconds: float | None, handover: bytes, progress: Progress
    ) -> None:
        if secret := find_sensitive(handover.decode("latin-1")).get("secret"):
            raise TuneError(
                f"The reward function would be stored on the other machine with its variables. {secret}.",
                "Have it read the secret from os.environ or a file there.",
            )
        request = self._request
        manifest = Manifest(
            target=target,
            name=name,
            folder=self._place,
            log_bytes=len(self._log),
            requirements=requirements(),
            needs_llama=request.kind in ("export", "self-test") or bool(getattr(request, "gguf", None)),
            python="{}.{}".format(*sys.version_info) if handover else None,
            seconds=seconds,
        )
        own = {MANIFEST: manifest.model_dump_json().encode()} | ({HANDOVER: handover} if handover else {})
        _write_zip(path, self._contents | own, progress)

    def _needs(self, request: JobRequest) -> dict[str, Any]:
        """Add what the request refers to. Returns its fields as the other machine must see them."""
        match request:
            case TrainRequest():
                run = RunFolder(self._folder.path)
                job, teacher = run.job, run.job.teacher
                for newest in checkpoints.newest_first(run.checkpoints)[: checkpoints.KEPT]:
                    self._add(run.path, self._place, [f"checkpoints/{newest.name}"])
                if job.parent:
                    self._add(run.path.with_name(job.parent.id), f"home/{job.parent.id}", ["provenance.json"])
                if teacher and teacher.run:
                    self._add_run(RunFolder(run.path.with_name(teacher.run.id)))
                teacher = teacher and teacher.model_copy(update={"model": self._model(teacher.model)})
                return {"model": self._model(job.model), "teacher": teacher, "mirror": None}
            case AnswersRequest():
                own = {"run": request.run and self._add_run(RunFolder(request.run))}
                if request.gguf:
                    own["gguf"] = self._gguf(request.gguf)
                return (
                    own if request.gguf and not request.run else own | {"model": self._model(request.model)}
                )
            case ExportRequest():
                run = ExportFolder(self._folder.path).run
                self._add(run.path, self._add_run(run).as_posix(), [*_ROWS, "reference"])
                for folder, _ in evaluations_of(run.id):
                    self._add(folder, f"home/evals/{folder.name}", ["provenance.json", "metrics.json"])
                return {"out": None}
            case DeployRequest():
                return {"gguf": self._gguf(request.gguf)}
        return {}

    def _add_run(self, run: RunFolder) -> Path:
        place, job = f"home/{run.id}", run.job
        self._add(run.path, place, _A_TRAINED_RUN)
        there = job.model_copy(update={"model": self._model(job.model), "mirror": None})
        self._contents[f"{place}/job.json"] = there.model_dump_json().encode()
        return Path(place)

    def _model(self, model: ModelRef) -> ModelRef:
        if not model.local:
            return model
        folder, key = folder_on_disk(model), f"{model.revision[:20]}-{_plain(model.public_name)}"
        assert folder
        if key not in self._known_models:
            names = [
                own.name for own in folder.iterdir() if own.is_file() and own.suffix not in UNREAD_MODEL_FILES
            ]
            self._add(folder, f"models/{key}/{folder.name}", names)
        return model.model_copy(update={"name": f"../../models/{key}/{folder.name}"})

    def _gguf(self, path: Path) -> Path:
        self._add(
            path.parent, "gguf", [path.name, *(tower.name for tower in path.parent.glob("mmproj-*.gguf"))]
        )
        return Path("gguf", path.name)

    def _add(self, folder: Path, place: str, parts: Iterable[str]) -> None:
        for file in (file for part in parts for file in _files(folder / part)):
            self._contents[f"{place}/{file.relative_to(folder).as_posix()}"] = file


def requirements() -> list[str]:
    try:
        listed = [Requirement(line) for line in importlib.metadata.requires("tune-magics") or ()]
    except importlib.metadata.PackageNotFoundError:
        raise TuneError(
            "tune-magics is on the path but not installed, so what it needs is not known.",
            "Install it with pip.",
        ) from None
    released = [name for name in PINNED if re.fullmatch(r"[\d.]+", installed(name) or "")]
    wanted = [own for own in listed if "extra" not in str(own.marker) and own.name not in KERNEL_ONLY]
    return [*map(str, wanted), *(f"{name}=={installed(name)}" for name in released)]


def pack_result(folder: JobFolder, manifest: Manifest, ended: Ended, path: Path) -> None:
    files = (file for part in _returned(folder.path, folder.read_job()) for file in _files(part))
    named = {file.relative_to(folder.path).as_posix(): file for file in files}
    with replacing(Path(ENDED)) as scratch:
        scratch.write_text(ended.model_dump_json(), encoding="utf-8")
    with replacing(Path("events.jsonl")) as scratch:
        scratch.write_bytes(folder.events_file.read_bytes()[manifest.log_bytes :])
    named |= {name: Path(name) for name in (ENDED, "events.jsonl")}
    sums = json.dumps({name: checksum(file) for name, file in named.items()}).encode()
    with replacing(path) as scratch:
        _write_zip(scratch, named | {CHECKSUMS_FILE: sums}, lambda *_: None)


def unpack_result(path: Path, folder: Path) -> bool:
    """Returns whether it is whole."""
    with suppress(zipfile.BadZipFile, EOFError), zipfile.ZipFile(path) as result:
        for entry in result.infolist():
            file = Path(result.extract(entry, folder))
            if entry.external_attr >> 16 & 0o100:
                file.chmod(0o755)
        return is_intact(folder)
    return False


def place_result(result: Path, folder: JobFolder) -> None:
    """Move what the job made into its folder. Doing it twice does no harm."""
    request = folder.read_job()
    if (config := result / "adapter" / "adapter_config.json").exists():
        own = json.loads(config.read_bytes()) | {
            "base_model_name_or_path": RunFolder(folder.path).job.model.name
        }
        config.write_text(json.dumps(own, indent=2, sort_keys=True), encoding="utf-8")
    if (result / "adapter").exists():
        remove_own(folder.path, "reference")  # It describes the weights that are replaced.
    for part in _returned(result, request):
        with replacing_own(folder.path, part.relative_to(result).as_posix()) as scratch:
            part.rename(scratch)
    if isinstance(request, ExportRequest) and folder.result_file.exists():
        record_files(ExportFolder(folder.path))
    for old in checkpoints.newest_first(folder.path / "checkpoints")[checkpoints.KEPT :]:
        remove_own(folder.path, f"checkpoints/{old.name}")


def _returned(folder: Path, request: JobRequest) -> list[Path]:
    return [part for pattern in RETURNED.get(request.kind, ["result.json"]) for part in folder.glob(pattern)]


def _plain(name: str) -> str:
    return re.sub(r"[^\w.-]", "-", name)


def _files(path: Path) -> Iterator[Path]:
    return (file for file in [path, *path.rglob("*")] if file.is_file() and not PARTIAL.fullmatch(file.name))


def _write_zip(path: Path, contents: dict[str, Path | bytes], progress: Progress) -> None:
    with zipfile.ZipFile(
        path, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
    ) as archive:
        for done, (name, content) in enumerate(contents.items()):
            progress(done, len(contents))
            if isinstance(content, bytes):
                archive.writestr(name, content)
            else:
                is_text = content.suffix in (".py", ".json", ".jsonl")
                archive.write(content, name, None if is_text else zipfile.ZIP_STORED)
