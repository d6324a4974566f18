"""Where runs and their exports live, and how they are found again."""

import glob
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast, get_args

from tune_magics.errors import TuneError, did_you_mean
from tune_magics.records.export import GgufFile
from tune_magics.records.images import IMAGES_FOLDER
from tune_magics.records.jobs import ExportRequest, TrainRequest
from tune_magics.records.models import ChatFormat, ModelRef
from tune_magics.records.provenance import Provenance
from tune_magics.records.runs import Label, Stage
from tune_magics.store.job_folder import JobFolder, inside, removed_error

FolderT = TypeVar("FolderT", bound=JobFolder)


def home() -> Path:
    return Path(os.environ.get("TUNE_HOME") or "tune-runs").expanduser().absolute()


def create_home() -> None:
    if not home().exists():
        home().mkdir(parents=True, exist_ok=True)
        (home() / ".gitignore").write_text("*\n")  # Runs hold weights and a copy of the data.


@contextmanager
def noticing_removal() -> Iterator[None]:
    """Another kernel may remove a run between any two reads of it."""
    try:
        yield
    except FileNotFoundError as error:
        missing = Path(os.fsdecode(error.filename or ""))
        run = next((path for path in missing.parents if path.parent == home()), None)
        if run is None or run.exists():
            raise
        raise removed_error(run) from None


def cache_key(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:10]


class RunFolder(JobFolder):
    train_file = inside("train.jsonl")
    val_file = inside("val.jsonl")
    images = inside(IMAGES_FOLDER)
    features = inside("features")
    sample_file = inside("rows.jsonl")
    checkpoints = inside("checkpoints")
    weights = inside("adapter")
    reference = inside("reference")
    chat_format_file = inside("chat_format.json")
    provenance_file = inside("provenance.json")
    exports = inside("exports")
    label_file = inside("label.json")
    summary_file = inside("summary.json")

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.id = path.name

    @property
    def job(self) -> TrainRequest:
        job = cast(TrainRequest, self.read_job())
        if teacher := job.teacher:
            job = job.model_copy(
                update={"teacher": teacher.model_copy(update={"model": self._moved(teacher.model)})}
            )
        return job.model_copy(update={"model": self._moved(job.model)})

    def _moved(self, model: ModelRef) -> ModelRef:
        """A model in TUNE_HOME, or beside it, moves with it. Its fingerprint is checked when it is loaded."""
        if not model.local or os.path.exists(model.name):  # noqa: PTH110
            return model
        parts = model.name.replace("\\", "/").split("/")
        places = (
            root.joinpath(*parts[start:])
            for start in range(1, len(parts))
            for root in (self.path.parent, self.path.parent.parent)
        )
        moved = next((place for place in places if os.path.exists(place / "config.json")), None)  # noqa: PTH110
        return model.model_copy(update={"name": str(moved)}) if moved else model

    @property
    def label(self) -> Label:
        try:
            return Label.model_validate_json(self.label_file.read_bytes())
        except (OSError, ValueError):
            return Label(name=self.job.name)

    @property
    def readable_label(self) -> Label | None:
        """None for a damaged run, which must not hide the others."""
        try:
            return self.label
        except TuneError:
            return None

    @property
    def chat_format(self) -> ChatFormat:
        return ChatFormat.model_validate_json(self.chat_format_file.read_bytes())

    @property
    def provenance(self) -> Provenance:
        return Provenance.model_validate_json(self.provenance_file.read_bytes())

    @property
    def has_weights(self) -> bool:
        return self.history.saved_step is not None and self.weights.is_dir()

    @property
    def has_adapter(self) -> bool:
        """False after full fine-tuning, which saves a whole model."""
        return (self.weights / "adapter_config.json").exists()

    @property
    def imported(self) -> ModelRef | None:
        """The outside adapter or model that this run stands for. None for a damaged run too."""
        try:
            return cast(TrainRequest, self.read_job()).imported
        except TuneError:
            return None

    @property
    def is_plain_model(self) -> bool:
        """Whether it stands for its base model as it is. Its `weights` then hold only the tokenizer."""
        return self.imported is not None and not self.has_adapter

    @property
    def is_in_home(self) -> bool:
        return self.path.parent.resolve() == home().resolve()

    @property
    def is_complete(self) -> bool:
        return self.status == "succeeded" and self.has_weights

    def all_exports(self) -> list["ExportFolder"]:
        return _latest_first(ExportFolder, self.exports)

    def latest_export(self) -> "ExportFolder | None":
        """The latest finished GGUF export of the weights as they are now."""
        for export in self.all_exports():
            if export.is_complete and export.job.quants and export.job.step == self.history.saved_step:
                return export
        return None


class ExportFolder(JobFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.run = RunFolder(path.parent.parent)
        self.bundle = path / "bundle"

    @classmethod
    def holding(cls, gguf: Path) -> "ExportFolder | None":
        """The export that a GGUF is a file of, if it is still in its run's folder."""
        for path in (gguf.expanduser().absolute(), gguf.expanduser().resolve()):
            export = cls(path.parent.parent)
            if path.parent == export.bundle and export.job_file.exists() and export.run.job_file.exists():
                return export
        return None

    @property
    def job(self) -> ExportRequest:
        return cast(ExportRequest, self.read_job())

    @property
    def provenance(self) -> Provenance:
        own = self.bundle / "provenance.json"
        return Provenance.model_validate_json(own.read_bytes()) if own.exists() else self.run.provenance

    @property
    def is_complete(self) -> bool:
        if self.status != "succeeded" or not self.result_file.exists() or not self.bundle.is_dir():
            return False
        return all((self.bundle / file.name).exists() for file in self.files)

    @property
    def files(self) -> list[GgufFile]:
        return [GgufFile.model_validate(file) for file in json.loads(self.result_file.read_bytes())]


def folder_for(kind: type[FolderT], parent: Path, stem: str, fresh: bool) -> FolderT:
    """The folder of the job that `stem` identifies: its newest attempt, or with `fresh` a new one."""
    attempts = [1] if (parent / stem).exists() else []
    suffixes = (path.name.removeprefix(f"{stem}-") for path in parent.glob(f"{glob.escape(stem)}-*"))
    attempts += [int(suffix) for suffix in suffixes if suffix.isdecimal()]
    attempt = max(attempts, default=0) + 1 if fresh or not attempts else max(attempts)
    return kind(parent / (stem if attempt == 1 else f"{stem}-{attempt}"))


def all_runs() -> list[RunFolder]:
    return _latest_first(RunFolder, home())


def labelled_runs() -> list[tuple[RunFolder, Label]]:
    return [(run, label) for run in all_runs() if (label := run.readable_label)]


def find_run(reference: str) -> RunFolder:
    """A run by its id, its folder, `name@version`, `name@stage`, or its name (then the one used last)."""
    runs = find_runs(reference)
    if len(runs) > 1 and "@" in reference:
        raise TuneError(
            f"{reference} could be any of {', '.join(run.id for run in runs)}.", "Give the run's id."
        )
    return runs[0]


def find_runs(reference: str) -> list[RunFolder]:
    """Every run that `reference` can mean, the latest first. There is at least one."""
    for path in (home() / reference, Path(os.path.expanduser(reference)).absolute()):  # noqa: PTH111
        run = RunFolder(path)
        # A folder of data may hold a train.jsonl too.
        with suppress(OSError):
            if run.train_file.exists() and (run.job_file.exists() or run.events_file.exists()):
                return [run]
    runs = labelled_runs()
    name, _, which = reference.partition("@")
    matches = [(run, label) for run, label in runs if label.answers_to(reference)]
    # A renamed run answers to its old name only while no other run has that name.
    matches = [(run, label) for run, label in matches if label.name == name] or matches
    if matches:
        return [run for run, _ in matches]
    if versions := [label for _, label in runs if label.answers_to(name)]:
        listed = ", ".join(
            f"{label} ({label.stage})" if label.stage else str(label) for label in versions[:10]
        )
        raise TuneError(
            f"There is no {reference}.{did_you_mean(which, set(get_args(Stage)) - {which})} There are: {listed}.",
            f"To give a version a stage: %tune runs stage {versions[0]} production",
        )
    known = [word for run, label in runs for word in (run.id, label.name)]
    raise TuneError(
        f"There is no run {reference!r} in {home()}.{did_you_mean(reference, known)}",
        "%tune runs lists them. TUNE_HOME sets where runs are kept.",
    )


def _latest_first(kind: type[FolderT], parent: Path) -> list[FolderT]:
    used = {}
    for path in parent.iterdir() if parent.is_dir() else ():
        folder = kind(path)
        with suppress(OSError):  # Another kernel may be removing it.
            if path.name[0] != "." and folder.job_file.exists():
                used[folder] = folder.last_used
    return sorted(used, key=used.__getitem__, reverse=True)


def base_models(run: RunFolder) -> list[ModelRef]:
    """The run's own base, then that of each earlier stage that is still here."""
    models = [run.job.model]
    for stage in reversed(run.provenance.parents):
        with suppress(TuneError):
            models.append(RunFolder(run.path.with_name(stage.run_id)).job.model)
    return models
