"""`synth`: have a teacher grow seed examples into a dataset, answer prompts, or ask and answer about documents."""

import json
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from tune_magics import units
from tune_magics.base_models.hosted import endpoint_at
from tune_magics.data.checked import CheckedData, require_trainable
from tune_magics.data.passages import passages_of
from tune_magics.data.readers.folders import DOCUMENT_SUFFIXES, PROSE_SUFFIXES
from tune_magics.data.reading import read_checked
from tune_magics.data.rows import FILE, GENERATED_BY, PASSAGE, Cells
from tune_magics.display.live import Live
from tune_magics.errors import TuneError
from tune_magics.host.packages import require_llama
from tune_magics.host.secrets import adopt_secret
from tune_magics.jobs.runner import Job, complete
from tune_magics.records.examples import (
    Conversation,
    Located,
    Text,
    as_dict,
    is_bare_prompt,
    turns_of,
    write_examples,
)
from tune_magics.records.jobs import SynthRequest, Teacher
from tune_magics.records.synthesis import Endpoint, Writing
from tune_magics.store.folders import KEY_VARIABLE, SynthFolder
from tune_magics.store.outputs import require_writable, write_output
from tune_magics.store.resolve import resolve
from tune_magics.store.runs import cache_key, home
from tune_magics.verbs.check import DataReport
from tune_magics.verbs.datasets import learnable, skipped_notice, source_notices
from tune_magics.verbs.options import (
    Columns,
    Encoding,
    JsonlPath,
    Limit,
    Mix,
    Options,
    Split,
    System,
    TrustRemoteCode,
    Words,
)
from tune_magics.verbs.train.inputs import KIND_NAMES, as_teacher
from tune_magics.verbs.verb import verb

# Raise this when the same teacher and options would write other rows.
SYNTH_VERSION = 1
USUAL_ROWS = 100
ROWS_PER_PASSAGE, MOST_USUAL_ROWS = 2, 1000
HELD_OUT_EVERY = 10


class WritingOptions(Options, frozen=True):
    """The options that decide what a teacher writes."""

    instructions: str | None = None
    """Guidance that only the teacher sees, such as what the answers should be like."""
    temperature: float | None = Field(default=None, ge=0)
    """How much the teacher varies. Default: 1 for new prompts, 0.7 for questions on documents, and 0 for answers."""
    max_tokens: int = Field(default=512, ge=1)
    """The longest reply, in tokens. One that is cut off is dropped."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Seeds the choice of examples and the sampling."""


class SynthOptions(WritingOptions, frozen=True):
    data: Annotated[Any, Words.REST_LISTED] = Field(kw_only=False)
    """Examples to grow into more, prompts to answer, or documents to write questions and answers about."""
    teacher: Any
    """A hub id, a model's folder, a run, an export, a GGUF file, or an OpenAI-compatible URL."""
    out: JsonlPath
    """The JSONL file to write. From documents, the test rows go beside it, to NAME_test.jsonl."""
    rows: int | None = Field(default=None, ge=1, le=1_000_000)
    """How many rows to write. Default: 100 from seeds; an answer to every prompt; 2 a passage, at most 1,000."""
    teacher_model: str | None = None
    """The model to ask for at a URL. Its key goes in the variable TUNE_TEACHER_KEY."""
    columns: Columns = None
    system: System = None
    split: Split = None
    limit: Limit = None
    mix: Mix = None
    encoding: Encoding = None
    trust_remote_code: TrustRemoteCode = False


@verb(SynthOptions)
def synth(options: SynthOptions) -> DataReport:
    """Have a teacher grow a few examples into a dataset, answer prompts, or write examples from documents."""
    with Live("synth", options.out.name) as live:
        reading = options.model_dump(include={"columns", "system", "split", "limit", "mix", "encoding"})
        data = read_checked(options.data, wants_documents=True, reporter=live, **reading)
        require_trainable(data)
        if data.summary.images:
            raise TuneError(
                f"{data.summary.source} has images, which synth cannot show its teacher.",
                "%tune predict answers rows with images. Or leave them out with --columns image=",
            )
        from_documents = data.summary.kind == "text"
        grows, inputs = (False, _passages(data)) if from_documents else _seeds_or_prompts(data)
        usual = min(ROWS_PER_PASSAGE * len(inputs), MOST_USUAL_ROWS) if from_documents else len(inputs)
        request = SynthRequest(
            teacher=_teacher(options),
            runs=home(),
            trust_remote_code=options.trust_remote_code,
            writing=options.as_record(Writing),
            grows=grows,
            from_documents=from_documents,
            rows=options.rows or (USUAL_ROWS if grows else usual),
            labels=tuple(label.strip() for label in data.summary.labels) if grows else (),
        )
        test_file = options.out.with_name(f"{options.out.stem}_test.jsonl")
        for file in [options.out, test_file] if from_documents else [options.out]:
            require_writable(file, data.paths)
        job = SynthJob(
            request=request,
            kind=SynthFolder,
            parent=home() / ".cache" / "synth",
            key=_key(request, data),
            given=list(inputs.values()),
        )
        folder = complete(job, live, resumes=True).folder
        notes = [*([skipped_notice(data)] if data.summary.skipped else []), *source_notices(data)]
        seeds = [as_dict(row.example) | data.origin(index) for index, row in inputs.items() if grows]
        rows, test_rows = _written_rows(folder, job, options.system)
        notes.append(_outcome(folder, request, options.out, len(test_rows)))
        notes[:0] = write_output(options.out, "synth", partial(_write, [*seeds, *rows]), data.paths)
        if test_rows:
            notes[:0] = write_output(test_file, "synth", partial(_write, test_rows), data.paths)
            passages = units.count(len({row[PASSAGE] for row in test_rows}), "passage")
            notes.append(
                f"Held out {passages} for testing, with {units.count(len(test_rows), 'row')}: "
                f"train with --val {test_file.name}."
            )
        return DataReport(read_checked(options.out, reporter=live), None, notes)


def _passages(data: CheckedData) -> dict[int, Located]:
    name = data.summary.source
    rows = [row._replace(file=row.file or name) for row in map(data.located, range(data.summary.rows))]
    if len(data.paths) == 1 and data.paths[0].suffix:  # A folder's only document goes by its own name.
        rows = [row._replace(file=data.paths[0].name) for row in rows]
    questions = sum(isinstance(row.example, Text) and row.example.text.endswith("?") for row in rows)
    suffixes = PROSE_SUFFIXES + DOCUMENT_SUFFIXES
    are_documents = all((row.file or "").lower().removesuffix(".gz").endswith(suffixes) for row in rows)
    passages = [] if questions > len(rows) / 2 else list(passages_of(rows, are_documents))
    if not passages:
        raise TuneError(
            f"{name} holds plain text that is too short to ask about, or is itself questions.",
            "If they are prompts, name their column: --columns prompt=text",
        )
    return dict(enumerate(passages))


def _seeds_or_prompts(data: CheckedData) -> tuple[bool, dict[int, Located]]:
    """Whether these are seeds to grow, and each as a conversation, by its index."""
    kind = data.summary.kind
    if is_bare_prompt(data.located(0).example):  # Either every row has a reference, or none has.
        rows = enumerate(map(data.located, range(data.summary.rows)))
        return False, {n: row._replace(example=Conversation(turns_of(row.example))) for n, row in rows}
    seeds = {} if kind == "fill-in" else dict(learnable(data))
    if not seeds:
        raise TuneError(
            f"synth needs prompts, with good answers or with none. {data.summary.source} holds {KIND_NAMES[kind]}.",
            "If they are prompts, name their column: --columns prompt=NAME",
        )
    return True, seeds


def _teacher(options: SynthOptions) -> Teacher | Endpoint | Path:
    teacher = options.teacher
    reference = resolve(
        teacher, "have rows written", "a base model", "a run", "an export", "a GGUF", "an endpoint"
    )
    if (reference.kind == "an endpoint") != (options.teacher_model is not None):
        raise TuneError(
            "A teacher's URL and --teacher-model go together.",
            "For Ollama: --teacher http://127.0.0.1:11434/v1 --teacher-model qwen3",
        )
    if options.teacher_model is not None:
        return endpoint_at(reference.url, options.teacher_model, KEY_VARIABLE)
    if reference.export or reference.gguf:
        require_llama("A GGUF as the teacher")
        return reference.require_gguf()
    return as_teacher(reference)


@dataclass(kw_only=True)
class SynthJob(Job[SynthFolder]):
    request: SynthRequest
    given: list[Located]

    def is_done(self, folder: SynthFolder) -> bool:
        return folder.is_complete and len(folder.kept()) >= self.request.rows

    def prepare(self, folder: SynthFolder) -> None:
        folder.write_job(self.request)
        write_examples(folder.given_file, self.given)
        self.loads_model = not isinstance(self.request.teacher, Endpoint)
        if not self.loads_model:
            adopt_secret(KEY_VARIABLE)


def _key(request: SynthRequest, data: CheckedData) -> str:
    """Without the number of rows, so that asking for more goes on from those there are."""
    version = request.teacher.stat().st_mtime_ns if isinstance(request.teacher, Path) else None
    return cache_key(SYNTH_VERSION, data.digest, request.model_dump(include={"teacher", "writing"}), version)


def _outcome(folder: SynthFolder, request: SynthRequest, out: Path, held_out: int) -> str:
    dropped = Counter(attempt.dropped for attempt in folder.attempts() if attempt.dropped)
    why = "; ".join(f"{count:,} {reason}" for reason, count in dropped.most_common(8))
    advice = "Choose a stronger teacher, or change --instructions, --temperature or --max-tokens."
    if not (kept := min(len(folder.kept()), request.rows)):
        raise TuneError(f"The teacher wrote no usable row: {why}.", advice)
    written = units.count(kept - held_out, "model-generated row")
    text = f"Wrote {written}{' after the seeds' if request.grows else ''} to {out.name}."
    if dropped:
        text += f" Dropped: {why}."
    if dropped and kept < request.rows:
        text += f" That is fewer than {request.rows:,}. {advice}"
    return text


def _written_rows(folder: SynthFolder, job: SynthJob, system: str | None) -> tuple[list[Cells], list[Cells]]:
    """The rows to train on, and all those of every tenth passage. Asking for more rows moves no passage."""
    attempts = folder.kept()[: job.request.rows]
    used = list(dict.fromkeys(attempt.passage for attempt in attempts))
    held_out = set(used[1::HELD_OUT_EVERY])
    rows: tuple[list[Cells], list[Cells]] = ([], [])
    for attempt in attempts:
        row: Cells = {"messages": attempt.messages, GENERATED_BY: _teacher_name(job.request.teacher)}
        if attempt.passage is not None:
            _, file, passage = job.given[attempt.passage]
            opening = [{"role": "system", "content": system}] if system else []
            row |= {"messages": opening + attempt.messages, FILE: file, PASSAGE: as_dict(passage)["text"]}
        rows[attempt.passage in held_out].append(row)
    return rows


def _write(rows: list[Cells], file: Path) -> None:
    file.write_bytes(b"".join(json.dumps(row).encode() + b"\n" for row in rows))


def _teacher_name(teacher: Teacher | Endpoint | Path) -> str:
    if isinstance(teacher, Teacher):
        return teacher.run.id if teacher.run else teacher.model.public_name
    return teacher.model if isinstance(teacher, Endpoint) else teacher.name
