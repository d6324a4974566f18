"""Where runs and their exports live, and how they are found again."""

import glob
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

from tune_magics.errors import TuneError
from tune_magics.specs.base import Example
from tune_magics.specs.export import Provenance
from tune_magics.specs.jobs import ExportJob, TrainJob
from tune_magics.specs.model import ChatFormat
from tune_magics.specs.validation import did_you_mean
from tune_magics.store.job_folder import JobFolder

FolderT = TypeVar("FolderT", bound=JobFolder)

Located = tuple[int, str | None, Example]
"""An example after its line and, if the data had several, its file."""


def home() -> Path:
    return Path(os.environ.get("TUNE_HOME") or "tune-runs").expanduser().absolute()


def create_home() -> None:
    if not home().exists():
        home().mkdir(parents=True, exist_ok=True)
        (home() / ".gitignore").write_text("*\n")  # Runs hold weights and a copy of the data.


def cache_key(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:10]


def write_examples(path: Path, examples: Iterable[Located]) -> None:
    with path.open("w", encoding="utf-8") as lines:
        for line, file, example in examples:
            lines.write(json.dumps({"line": line, "file": file, "example": example}) + "\n")


def read_examples(path: Path) -> Iterator[Located]:
    with path.open(encoding="utf-8") as lines:
        for stored in map(json.loads, lines):
            yield stored["line"], stored["file"], stored["example"]


class TokensFolder(JobFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.examples_file = path / "examples.jsonl"
        self.views_file = path / "views.jsonl"


class RunFolder(JobFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.id = path.name
        self.train_file = path / "train.jsonl"
        self.val_file = path / "val.jsonl"
        self.checkpoints = path / "checkpoints"
        self.weights = path / "adapter"
        self.reference = path / "reference"
        self.chat_format_file = path / "chat_format.json"
        self.provenance_file = path / "provenance.json"
        self.exports = path / "exports"

    @property
    def job(self) -> TrainJob:
        return cast(TrainJob, self.read_job())

    @property
    def chat_format(self) -> ChatFormat:
        return ChatFormat.model_validate_json(self.chat_format_file.read_bytes())

    @property
    def provenance(self) -> Provenance:
        return Provenance.model_validate_json(self.provenance_file.read_bytes())

    @property
    def has_weights(self) -> bool:
        return self.history.saved_step is not None and self.weights.is_dir()

    def latest_export(self) -> "ExportFolder | None":
        """The latest finished GGUF export of the weights as they are now."""
        for export in _latest_first(ExportFolder, self.exports):
            if export.is_complete and export.job.quants and export.job.step == self.history.saved_step:
                return export
        return None


class ExportFolder(JobFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.run = RunFolder(path.parent.parent)
        self.bundle = path / "bundle"

    @property
    def job(self) -> ExportJob:
        return cast(ExportJob, self.read_job())

    @property
    def is_complete(self) -> bool:
        if self.status != "succeeded" or not self.result_file.exists() or not self.bundle.is_dir():
            return False
        return all(
            (self.bundle / file["name"]).exists() for file in json.loads(self.result_file.read_bytes())
        )


def folder_for(kind: type[FolderT], parent: Path, stem: str, fresh: bool) -> FolderT:
    """The folder of the job that `stem` identifies: its newest attempt, or with `fresh` a new one."""
    attempts = [1] if (parent / stem).exists() else []
    suffixes = (path.name.removeprefix(f"{stem}-") for path in parent.glob(f"{glob.escape(stem)}-*"))
    attempts += [int(suffix) for suffix in suffixes if suffix.isdecimal()]
    attempt = max(attempts, default=0) + 1 if fresh or not attempts else max(attempts)
    return kind(parent / (stem if attempt == 1 else f"{stem}-{attempt}"))


def all_runs() -> list[RunFolder]:
    return _latest_first(RunFolder, home())


def find_run(reference: str) -> RunFolder:
    """A run by its id, its folder, or its name (then the latest of that name)."""
    for path in (home() / reference, Path(reference).expanduser().absolute()):
        if RunFolder(path).train_file.exists():
            return RunFolder(path)
    runs = all_runs()
    names = {run.id: run for run in runs} | {run.job.name: run for run in reversed(runs)}
    if reference in names:
        return names[reference]
    raise TuneError(
        f"There is no run {reference!r} in {home()}.{did_you_mean(reference, names)}",
        "%tune runs lists them. TUNE_HOME sets where runs are kept.",
    )


def _latest_first(kind: type[FolderT], parent: Path) -> list[FolderT]:
    found = (kind(job.parent) for job in parent.glob("*/job.json") if job.parent.name[0] != ".")
    return sorted(found, key=lambda folder: folder.last_used, reverse=True)
