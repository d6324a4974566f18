"""What `eval`, `predict` and `review` share: the model that is asked, what it was trained on, and its stored answers."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from tune_magics.data.checked import CheckedData
from tune_magics.data.readers.folders import DATA_SUFFIXES
from tune_magics.data.readers.sources import as_sources, look_like_names
from tune_magics.data.reading import read_checked
from tune_magics.display.live import Live
from tune_magics.errors import TuneError
from tune_magics.host.packages import require_llama
from tune_magics.jobs.runner import Job, Launch, complete
from tune_magics.records.examples import (
    Located,
    as_dict,
    keep_images,
    read_examples,
    sft_example,
    write_examples,
)
from tune_magics.records.jobs import Answer, AnswersRequest
from tune_magics.records.models import ModelRef
from tune_magics.remote.targets import FOR_JOBS, parse_target
from tune_magics.scoring.cases import Case
from tune_magics.store.folders import AnswersFolder, evaluations_home
from tune_magics.store.resolve import Kind, Reference
from tune_magics.store.runs import ExportFolder, RunFolder, cache_key
from tune_magics.store.summaries import base_name, shareable
from tune_magics.verbs.importing import resolve_or_import
from tune_magics.verbs.remote import Hosted, connect, remote_for, require_sendable

# Raise this when the same model and rows would give other answers, so that old ones are not reused.
ANSWERS_VERSION = 1

Read = TypeVar("Read")


@dataclass(frozen=True)
class Subject:
    """A model that is asked."""

    label: str
    model: ModelRef
    trust_remote_code: bool
    run: RunFolder | None = None
    gguf: Path | None = None
    export: ExportFolder | None = None
    untrained: bool = False
    notices: tuple[str, ...] = ()
    hosted: Hosted | None = None
    remote: str | None = None
    """The machine that is to load it."""

    @classmethod
    def of(cls, reference: Reference, trust_remote_code: bool, remote: str | None = None) -> "Subject":
        subject = replace(cls._of(reference, trust_remote_code), remote=remote)
        if remote:
            paths = [Path(subject.model.name)] * subject.model.local
            require_sendable(parse_target(remote, FOR_JOBS), [subject.run], paths)
        elif subject.gguf:
            require_llama("Running a GGUF")
        return subject

    @classmethod
    def _of(cls, reference: Reference, trust_remote_code: bool) -> "Subject":
        run, notices = reference.run, reference.notices
        if reference.kind == "an endpoint":
            hosted = connect(reference)
            name, label = (
                hosted.endpoint.model,
                f"{hosted.endpoint.model} at {shareable(hosted.endpoint.url)}",
            )
            model = run.job.model if run else ModelRef(name=name, revision="", local=False)
            return cls(label, model, bool(run and run.job.trust_remote_code), run, hosted=hosted)
        gguf = reference.require_gguf() if reference.export or reference.gguf else None
        if run:
            trusted = run.job.trust_remote_code
            return cls(reference.name, reference.model, trusted, run, gguf, reference.export, notices=notices)
        if gguf:
            version = cache_key(gguf.stat().st_size, gguf.stat().st_mtime_ns)
            return cls(gguf.name, ModelRef(name=str(gguf), revision=version, local=True), False, gguf=gguf)
        return cls(reference.model.public_name, reference.model, trust_remote_code, notices=notices)

    @property
    def base(self) -> "Subject | None":
        if self.run is None:
            return None
        label = base_name(self.run.job)
        return Subject(
            label, self.model, self.trust_remote_code, self.run, untrained=True, remote=self.remote
        )

    @property
    def system(self) -> str | None:
        """The system prompt that its template gives to rows without one."""
        return self.run.chat_format.system if self.run else None

    @property
    def identity(self) -> object:
        """What the answers depend on. Runs on one base model with one prompt format share its answers."""
        if self.hosted:
            return [self.hosted.endpoint.model_dump(), self.hosted.version]
        if self.run is None:
            return self.model.model_dump()
        if self.gguf:
            return [self.gguf, self.gguf.stat().st_mtime_ns]
        settings = self.run.provenance.settings
        loaded_as = [settings["precision"], settings["tuning"] == "qlora"]
        if self.untrained:
            form = self.run.chat_format
            return [
                self.model.model_dump(),
                form.model_dump(exclude=None if form.images else {"images"}),
                loaded_as,
            ]
        return [self.run.path, self.run.provenance_file.stat().st_mtime_ns]


def find_subject(
    target: object, purpose: str, trust_remote_code: bool, *more: Kind, remote: str | None = None
) -> Subject:
    kinds: tuple[Kind, ...] = ("a run", "an export", "a base model", "a GGUF", *more)
    reference = resolve_or_import(target, purpose, *kinds, trust_remote_code=trust_remote_code)
    return Subject.of(reference, trust_remote_code, remote)


def refuse_data_as_target(verb: str, target: object) -> None:
    is_file = isinstance(target, str | Path) and str(target).lower().endswith((*DATA_SUFFIXES, ".txt"))
    if is_file or isinstance(target, list) or hasattr(target, "columns"):
        name = str(target) if is_file else "DATA"
        raise TuneError(
            f"{name if is_file else f'A {type(target).__name__}'} looks like data, but the model comes first.",
            f"For the latest run: %tune {verb} --data {name}. For another: %tune {verb} RUN --data {name}",
        )


class Training:
    """What a run learned from. It is empty for a model that was not trained here."""

    def __init__(self, run: RunFolder | None) -> None:
        self.run = run

    @cached_property
    def rows(self) -> list[Located]:
        return list(read_examples(self.run.train_file)) if self.run else []

    @cached_property
    def held_out(self) -> list[Located]:
        return list(read_examples(self.run.val_file)) if self.run else []

    @cached_property
    def cases(self) -> list[Case]:
        return answered_cases(self.rows)

    @cached_property
    def checked(self) -> CheckedData | None:
        return read_checked([as_dict(row.example) for row in self.rows]) if self.rows else None

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """Empty unless the answers are class labels."""
        if self.run is None or "label" in self.run.job.columns:  # That role marks answers as good or bad.
            return ()
        labelled = self.run.job.labelled
        if labelled is None:
            labelled = bool(
                self.checked and self.checked.summary.kind == "conversation" and self.checked.summary.labels
            )
        return tuple(sorted({case.expected for case in self.cases if case.expected})) if labelled else ()

    @property
    def columns(self) -> dict[str, str]:
        """Runs of the first release stored only the columns that `--columns` named."""
        job = self.run.job if self.run else None
        return dict(job.asked.get("columns") or {}) | job.columns if job else {}


def answered_cases(rows: Iterable[Located]) -> list[Case]:
    return [Case(line, file, learned) for line, file, example in rows if (learned := sft_example(example))]


def prompts_as_rows(given: object) -> tuple[object, list[str]]:
    """A source that can be read twice, in which a list of texts stands for prompts; and any doubt about that."""
    source, is_several = as_sources(list(given) if isinstance(given, Iterator) else given)
    if (
        is_several
        or not isinstance(source, list | tuple)
        or not all(isinstance(text, str) for text in source)
    ):
        return source, []
    doubts = ["No such files were found, so these names are asked as prompts."] * look_like_names(source)
    return [{"prompt": prompt} for prompt in source], doubts


def read_as_trained(read: Callable[[Mapping[str, str] | None], Read], trained: Mapping[str, str]) -> Read:
    """Read data with the columns of training, or where it lacks them, by its own."""
    if not trained:
        return read(None)
    try:
        return read(trained)
    except TuneError as with_trained:
        try:
            return read(None)
        except TuneError as error:
            if error.message == with_trained.message:
                raise
            used = ",".join(f"{role}={name}" for role, name in trained.items() if name)
            raise TuneError(error.message, f"{error.fix}\nTraining used {used}.") from None


def answers_of(
    subject: Subject,
    cases: Sequence[Case],
    general: Sequence[Case],
    live: Live,
    *,
    fresh: bool,
    **asked: object,
) -> tuple[list[Answer], bool]:
    """The answers to the cases and then to the general questions, and whether they were already stored."""
    content = [as_dict(case.example) for case in [*cases, *general]]
    launch = answer(subject, cases, general, content, live, fresh=fresh, **asked)
    return launch.folder.read_answers(), launch.reused


def answer(
    subject: Subject,
    cases: Iterable[Case],
    general: Iterable[Case],
    content: object,
    live: Live,
    *,
    fresh: bool,
    **asked: object,
) -> Launch[AnswersFolder]:
    """`content` stands for the rows in the job's key. `asked` are fields of `AnswersRequest`."""
    loading = {"run": subject.run and subject.run.path, "gguf": subject.gguf, "untrained": subject.untrained}
    model = {"model": subject.model, "trust_remote_code": subject.trust_remote_code}
    usual = {"generate": True, "max_tokens": None, "labels": (), "labels_if_quick": False}
    hosted = subject.hosted
    place = (
        {"endpoint": hosted.endpoint, "key_variable": hosted.key_variable}
        if hosted
        else {"remote": remote_for(subject.remote)}
    )

    def write_inputs(folder: AnswersFolder) -> None:
        for path, rows in ((folder.rows_file, cases), (folder.general_file, general)):
            write_examples(path, (Located(case.line, case.file, case.example) for case in rows))
            keep_images(path)

    job = Job(
        request=AnswersRequest.model_validate(usual | asked | loading | model | place),
        kind=AnswersFolder,
        parent=evaluations_home() / "answers",
        key=cache_key(ANSWERS_VERSION, subject.identity, usual | asked, content),
        fresh=fresh,
        write_inputs=write_inputs,
        environment=hosted.environment if hosted else {},
        loads_model=not (hosted or subject.remote),
    )
    return complete(job, live, resumes=True)
