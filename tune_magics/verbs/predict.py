"""`predict`: a table in, and the same rows out with the model's answers."""

import itertools
import json
import random
import sys
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from tune_magics import units
from tune_magics.data.checked import CheckedData
from tune_magics.data.reading import read_checked
from tune_magics.data.rows import listed
from tune_magics.data.sensitive import mask
from tune_magics.data.shapes.names import ROLES
from tune_magics.data.spool import LazyList, Spool
from tune_magics.display.live import Live
from tune_magics.display.markup import present
from tune_magics.display.slots import Displayed
from tune_magics.errors import TuneError
from tune_magics.records.examples import Prompt, tools_of, turns_of
from tune_magics.records.images import image_files
from tune_magics.records.jobs import Answer
from tune_magics.scoring.automation import PRECISIONS, Threshold, lowest_threshold
from tune_magics.scoring.cases import Case
from tune_magics.scoring.choosing import schema_check
from tune_magics.scoring.comparisons import as_label
from tune_magics.scoring.metrics import said
from tune_magics.scoring.scorecard import require_table_name, write_table
from tune_magics.store.outputs import require_writable, write_output
from tune_magics.verbs.answering import (
    Training,
    answer,
    answered_cases,
    find_subject,
    prompts_as_rows,
    read_as_trained,
    refuse_data_as_target,
)
from tune_magics.verbs.datasets import source_notices
from tune_magics.verbs.eval.result import as_frame
from tune_magics.verbs.options import (
    Columns,
    Encoding,
    Limit,
    Mix,
    Options,
    Split,
    System,
    TrustRemoteCode,
    UserPath,
    Words,
    comma_list,
    read_schema,
)
from tune_magics.verbs.verb import verb

PROMPT_ROLES = ("system", "history", "messages", "prompt", "input", "tools", "image")
MOST_HELD_OUT = 2000
SHOWN_ROWS, SHOWN_LABELS = 8, 8
MOST_ANSWER_TOKENS = 4096


class PredictOptions(Options, frozen=True):
    target: Any = Field(default=None, kw_only=False)
    """A run, an export, a GGUF, or the hub id or folder of a model or an adapter. Default: the latest run."""
    data: Any = Field(default=None, kw_only=False)
    """The rows to answer: anything that check reads, or a list of prompts."""
    columns: Columns = Field(default=None, kw_only=False)
    out: UserPath | None = Field(default=None, kw_only=False)
    """Write the rows, with their answers, to this .csv or .jsonl file."""
    system: System = None
    split: Split = None
    encoding: Encoding = None
    mix: Mix = None
    limit: Limit = None
    labels: Annotated[tuple[str, ...] | None, BeforeValidator(comma_list), Words.JOINED] = None
    """The only answers allowed, separated by commas. Default: the labels of training, if it had any."""
    json_schema: dict[str, Any] | str | None = None
    """A JSON schema (a dict, JSON text or a file) that every answer is held to."""
    max_tokens: int | None = Field(default=None, ge=1)
    """The longest answer, in tokens. Default: more than the longest in training, or 256."""
    trust_remote_code: TrustRemoteCode = False
    fresh: bool = False
    """Generate the answers again even if they are stored."""


class Predictions(Displayed):
    """The rows of the data, each with the model's answer."""

    def __init__(
        self,
        title: str,
        data: CheckedData,
        answers: Sequence[Answer],
        held_out: list[tuple[float, bool]] | None,
        notices: list[str],
        cached: bool,
    ) -> None:
        """`held_out` has the confidence of each held-out row, and whether it was right. None: no labels."""
        self._title, self._data, self._answers, self._notices = title, data, answers, notices
        self._has_labels, self._held_out = held_out is not None, held_out or []
        self.cached = cached
        """Whether every answer was already stored, so that nothing was generated."""
        self.path: Path | None = None
        """The file that was last written."""
        # A row that could not be read keeps its place, so the rows stay in step with the data.
        skipped = data.skipped_rows()
        self._skipped_at = [row.position + number for number, row in enumerate(skipped)]
        self._table = LazyList(len(answers) + len(skipped), self._row)

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """In the data's order: each row's own columns, `answer` and, for labels, `confidence`."""
        return list(self._table)

    def to_frame(self) -> Any:
        """The rows as a pandas DataFrame."""
        return as_frame(self.rows)

    def save(self, path: str | Path) -> Path:
        """Write the rows as JSONL, or as CSV in which no cell can become a formula."""
        path = Path(path).expanduser()
        require_table_name(path)
        write = partial(write_table, self._table, as_csv=path.suffix.lower() == ".csv", keep_numbers=True)
        for notice in write_output(path, "predict", write, self._data.paths):
            print(notice, file=sys.stderr)
        self.path = path
        return path

    def __repr__(self) -> str:
        return f"<Predictions of {self._title}: {units.count(len(self._table), 'row')}>"

    def _row(self, place: int) -> dict[str, Any]:
        before = bisect_left(self._skipped_at, place)
        if self._skipped_at[before : before + 1] == [place]:
            cells, given = self._data.skipped_rows()[before].cells or {}, Answer()
        else:
            cells, given = self._data.columns_of(place - before), self._answers[place - before]
        added = {"answer": _text(given)} | ({"confidence": given.confidence} if self._has_labels else {})
        return {
            _free_name(name, cells) if name in added else name: cell for name, cell in cells.items()
        } | added

    def _show(self) -> None:
        answers = self._answers
        counts = Counter(given.likeliest for given in answers if given.likeliest is not None)
        thresholds = {wanted: lowest_threshold(self._held_out, wanted) for wanted in PRECISIONS}

        def share_above(threshold: Threshold) -> float:
            return sum((given.confidence or 0) >= threshold.confidence for given in answers) / len(
                self._table
            )

        taken = [
            name
            for name in ("answer", "confidence")[: 1 + self._has_labels]
            if name in self._data.columns_of(0)
        ]
        samples = [
            (
                _shown_prompt(self._data, index),
                mask(_text(answers[index]) or ""),
                answers[index].confidence,
            )
            for index in range(min(len(answers), SHOWN_ROWS))
        ]
        present(
            "predict",
            "predict",
            title=self._title,
            source=self._data.summary.source,
            rows=len(self._table),
            columns=list(self._data.summary.columns.values()),
            counts=counts.most_common(SHOWN_LABELS),
            labels_used=len(counts),
            held_out=len(self._held_out),
            thresholds=[
                (wanted, found, found and share_above(found)) for wanted, found in thresholds.items()
            ],
            samples=samples,
            notices=self._notices
            + [f"The data's own column {name} is kept as original_{name}." for name in taken],
            saved=self.path,
        )


@verb(PredictOptions)
def predict(options: PredictOptions) -> Predictions:
    """Answer every row of a table. Labels come with a confidence, and JSON can be held to a schema."""
    refuse_data_as_target("predict", options.target)
    if options.data is None:
        raise TuneError(
            "predict needs the rows to answer.", "For example: %tune predict --data new.csv --out answers.csv"
        )
    if options.out:
        require_table_name(options.out)
    if (schema := read_schema(options.json_schema)) is not None:
        schema_check(schema)
        if options.labels:
            raise TuneError("--labels and --json-schema contradict each other.", "Leave one of them out.")
    subject = find_subject(options.target, "predict with", options.trust_remote_code)
    training = Training(subject.run)
    with Live("predict", subject.label) as live:
        data, doubts = _read_prompts(options, training, live)
        if options.out:
            require_writable(options.out, data.paths)
        labels = tuple(sorted(set(filter(None, options.labels or ())))) or (() if schema else training.labels)
        # They ride in the same job, so that the model is loaded once.
        held_out = _held_out(training) if labels and labels == training.labels and not options.system else []
        asked = {"labels": labels, "generate": False} if labels else {"json_schema": schema}
        launch = answer(
            subject,
            itertools.chain(held_out, map(partial(_case, data), range(data.summary.rows))),
            [],
            [data.digest, len(held_out)],
            live,
            fresh=options.fresh,
            max_tokens=None if labels else options.max_tokens or _room_to_answer(training),
            **asked,
        )
        stored = Spool()
        with launch.folder.answers_file.open("rb") as lines:
            of_held_out = [
                Answer.model_validate_json(line) for line in itertools.islice(lines, len(held_out))
            ]
            for line in lines:
                stored.append(line)
        answers = LazyList(len(stored), lambda index: Answer.model_validate_json(stored[index]))
        notices = [*subject.notices, *doubts, *source_notices(data), *_unanswered(data, answers, schema)]
        judged = [
            (given.confidence or 0, as_label(given.likeliest) == as_label(case.expected or ""))
            for case, given in zip(held_out, of_held_out, strict=True)
            if given.likeliest is not None
        ]
        result = Predictions(subject.label, data, answers, judged if labels else None, notices, launch.reused)
    if options.out:
        result.save(options.out)
    return result


def _read_prompts(options: PredictOptions, training: Training, live: Live) -> tuple[CheckedData, list[str]]:
    source, doubts = prompts_as_rows(options.data)
    shared = options.model_dump(include={"system", "split", "encoding", "mix", "limit"})

    def read(columns: Mapping[str, str] | None) -> CheckedData:
        data = read_checked(
            source, columns=columns, **shared, keep_columns=True, held_out=True, reporter=live
        )
        # Read as examples, a row without an answer would be skipped, or cut back to its last answer.
        if columns is None and (data.summary.kind != "prompt" or "reference" in data.summary.columns):
            if not (found := _prompt_columns(data.summary.columns)):
                raise TuneError(
                    f"{data.summary.source} has no prompts.", "Name their column: --columns prompt=NAME"
                )
            return read(found)
        return data

    if options.columns:
        unknown = {role: name for role, name in options.columns.items() if role.strip().lower() not in ROLES}
        return read((_prompt_columns(options.columns) or options.columns) | unknown), doubts
    trained = _prompt_columns(training.columns)
    data = read_as_trained(read, trained)
    missing = {name.casefold() for name in trained.values() if name}
    missing -= {name.strip().casefold() for name in data.summary.columns.values()}
    if missing and not isinstance(options.data, list | tuple):
        doubts.append(
            f"Training took its prompts from {listed(filter(None, trained.values()))}. Here they were read from "
            f"{listed(data.summary.columns.values())}; --columns names others."
        )
    return data, doubts


def _prompt_columns(columns: Mapping[str, str]) -> dict[str, str]:
    """The columns that make up a prompt, with every other role turned off. Empty if there are none."""
    named = {role.strip().lower(): name for role, name in columns.items() if name}
    prompt = named.get("messages") or named.get("prompt") or named.get("text")
    kept = {role: name for role, name in named.items() if role in PROMPT_ROLES}
    if not (prompt or "image" in kept):
        return {}
    return dict.fromkeys(ROLES, "") | kept | {"messages": "", "prompt": prompt or ""}


def _case(data: CheckedData, index: int) -> Case:
    """A conversation that ends with an answer is asked for that answer."""
    line, file, example = data.located(index)
    turns = turns_of(example)
    return Case(
        line, file, Prompt(turns[:-1] if turns[-1]["role"] == "assistant" else turns, tools=tools_of(example))
    )


def _shown_prompt(data: CheckedData, index: int) -> str:
    case = _case(data, index)
    names = [path.name for image in case.images if (path := image_files.original(image))]
    return mask(" ".join([*names, case.prompt.removeprefix("[image]" * bool(names))]).strip())


def _held_out(training: Training) -> list[Case]:
    cases = answered_cases(training.held_out)
    return random.Random(0).sample(cases, min(len(cases), MOST_HELD_OUT))


def _room_to_answer(training: Training) -> int | None:
    """No text has more tokens than bytes."""
    answers = (turns[-1] for case in training.cases if (turns := turns_of(case.example)))
    longest = max(
        (len(json.dumps(turn, ensure_ascii=False).encode(errors="replace")) for turn in answers), default=0
    )
    return min(longest, MOST_ANSWER_TOKENS) or None


def _unanswered(data: CheckedData, answers: Sequence[Answer], schema: dict[str, Any] | None) -> Iterator[str]:
    reasons = [
        f"line {data.log.locate(row.place)[0]:,}: {problem.message}"
        for row in data.skipped_rows()[:1]
        for problem in data.log.problems_at(row.place)[:1]
    ]
    refused, cut_off = [], []
    for index, given in enumerate(answers):
        if given.skipped:
            refused.append(f"line {data.locate(index)[0]:,}: {given.skipped}")
        elif given.text is not None and not given.stopped:
            cut_off.append(data.locate(index)[0])
    if len(refused) == len(answers):
        raise TuneError(
            f"No row could be put to the model. On {refused[0]}", "%tune check --model has the details."
        )
    if count := len(refused) + len(data.skipped_rows()):
        yield f"{units.count(count, 'row')} got no answer, such as {[*reasons, *refused][0]}"
    if cut_off:
        ending = "brought to an early end" if schema else "cut off"
        yield f"{units.count(len(cut_off), 'answer')} had to be {ending} at --max-tokens, first on line {cut_off[0]:,}."


def _text(given: Answer) -> str | None:
    return given.likeliest if given.text is None else said(given)


def _free_name(name: str, cells: Mapping[str, Any]) -> str:
    """For a column of the data that has the name of one of ours."""
    return _free_name(f"original_{name}", cells) if name in cells else name
