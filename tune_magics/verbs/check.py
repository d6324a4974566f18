"""`check`: what is in a dataset, what is wrong with it, and what a model would learn from it."""

import bisect
import difflib
import functools
import itertools
import json
import re
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tune_magics import units
from tune_magics.base_models.vision import placed
from tune_magics.data.checked import CheckedData, clean_rows, write_rows
from tune_magics.data.images import thumbnail
from tune_magics.data.sensitive import mask, printable
from tune_magics.data.shapes.json_values import as_text
from tune_magics.display.live import Live
from tune_magics.display.markup import fragment, present
from tune_magics.display.slots import Displayed, display_mode
from tune_magics.errors import TuneError
from tune_magics.jobs.runner import Job, complete
from tune_magics.records.examples import Example, Located, as_dict, images_of, write_examples
from tune_magics.records.images import Image, image_files, in_words
from tune_magics.records.jobs import TokensRequest
from tune_magics.records.reports import DataSummary, Finding, Problem, TokenReport, TokenView, headline
from tune_magics.store.folders import TokensFolder, read_views
from tune_magics.store.outputs import require_writable, write_output
from tune_magics.store.resolve import resolve
from tune_magics.verbs.columns import asking_for_columns
from tune_magics.verbs.datasets import learnable, nothing_to_learn, read_data
from tune_magics.verbs.options import DataOptions, JsonlPath
from tune_magics.verbs.train.formatting import FormatOptions, formatting_of
from tune_magics.verbs.verb import verb

SHOWN_CHARACTERS = 4000
SHOWN_TOKENS = 3000
SHOWN_CELLS = 50
SKIPPED = "Skipped rows"
KIND_NAMES = {
    "conversation": "conversations",
    "text": "plain text",
    "fill-in": "fill in the middle",
    "prompt": "prompts",
}

SEVERITIES = ("error", "warning", "info")


class CheckOptions(FormatOptions, DataOptions, frozen=True):
    fix: JsonlPath | None = None
    """Write a cleaned copy of the data to this JSONL file."""


class TokenCheck:
    """A worker's report on a dataset in one model's tokens. Its files last as long as this object."""

    def __init__(self, data: CheckedData, options: CheckOptions, model_name: str, live: Live) -> None:
        model = resolve(model_name, "check tokens", "a base model", "a run").model
        self._indices = array("q")  # The example behind each stored row.

        def rows() -> Iterator[Located]:
            for index, located in learnable(data):
                self._indices.append(index)
                yield located

        def write_inputs(folder: TokensFolder) -> None:
            write_examples(folder.examples_file, rows())
            if not self._indices:
                raise nothing_to_learn(data)

        request = TokensRequest(
            model=model,
            max_length=options.max_length,
            trust_remote_code=options.trust_remote_code,
            formatting=formatting_of(options),
        )
        self._folder = complete(
            Job(request=request, kind=TokensFolder, write_inputs=write_inputs), live
        ).folder
        self.report = TokenReport.model_validate_json(self._folder.result_file.read_bytes())
        self.flagged = {
            code: [self._indices[row] for row in rows] for code, rows in self.report.flagged.items()
        }
        errors = [finding.code for finding in self.report.findings if finding.severity == "error"]
        self.skipped = {index for code in errors for index in self.flagged[code]}

    def views(self, index: int) -> list[TokenView] | None:
        row = bisect.bisect_left(self._indices, index)
        stored = row < len(self._indices) and self._indices[row] == index
        return read_views(self._folder.views_file, row) if stored else None


@dataclass(frozen=True)
class RowView:
    place: str
    parts: list[tuple[str, str]]
    """Each turn's role, or each field's name, with its text."""
    sequences: list[TokenView] | None
    problems: list[Problem]
    images: Sequence[tuple[str, str]] = ()
    """Each thumbnail, with its caption."""


class DataReport(Displayed):
    """What `check` found."""

    def __init__(self, data: CheckedData, token_check: TokenCheck | None, notes: list[str]) -> None:
        self._data, self._token_check, self._notes = data, token_check, notes
        self._untrainable = token_check.skipped if token_check else set()
        summary, untrainable = data.summary, len(self._untrainable)
        self._summary = summary.model_copy(
            update={"rows": summary.rows - untrainable, "skipped": summary.skipped + untrainable}
        )

    @property
    def rows(self) -> int:
        """The number of usable rows. With a model, those that it could not be trained on do not count."""
        return self._summary.rows

    @functools.cached_property
    def examples(self) -> Sequence[dict[str, Any]]:
        """The usable rows, as dicts in TRL's conversational forms."""
        if not self._untrainable:
            return self._data.examples
        return [
            example for index, example in enumerate(self._data.examples) if index not in self._untrainable
        ]

    @functools.cached_property
    def problems(self) -> Sequence[Problem]:
        """Every problem in line order, each with `.line`, `.severity` and `.message`."""
        if self._token_check is None:
            return self._data.problems
        problems = [*self._data.problems, *self._token_check.report.problems]
        return sorted(problems, key=lambda problem: (problem.file or "", problem.line or 0))

    def __repr__(self) -> str:
        summary = self._summary
        return f"<DataReport {summary.source}: {units.count(self.rows, 'usable row')}, {summary.skipped:,} skipped>"

    def _findings(self) -> list[Finding]:
        findings = [
            *self._data.summary.findings,
            *(self._token_check.report.findings if self._token_check else []),
        ]
        return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))

    def _row(self, index: int) -> RowView:
        """The skipped rows are numbered on from the last usable one."""
        if index >= self._data.summary.rows:
            return self._skipped_row(index - self._data.summary.rows)
        line, file = self._data.locate(index)
        views = self._token_check.views(index) if self._token_check else None
        of_tokens = self._token_check.report.problems if self._token_check else []
        return RowView(
            place=_place(line, file),
            parts=parts_of(self._data.located(index).example),
            sequences=views and [masked_tokens(view) for view in views],
            problems=self._data.problems_of(index)
            + [p for p in of_tokens if (p.line, p.file) == (line, file)],
            images=list(map(self._shown_image, images_of(self._data.located(index).example))),
        )

    def _shown_image(self, image: Image) -> tuple[str, str]:
        facts = [path.name] if (path := image_files.original(image)) else []
        facts.append(f"{image.width} × {image.height}")
        if form := self._token_check and self._token_check.report.image_format:
            facts.append(units.count(placed(form, image).tokens, "token"))
        return thumbnail(image), ", ".join(facts)

    def _skipped_row(self, number: int) -> RowView:
        place, _, cells = self._data.skipped_rows()[number]
        parts = _shown(
            [(printable(name), as_text(cell)) for name, cell in (cells or {}).items()][:SHOWN_CELLS]
        )
        return RowView(
            f"{_place(*self._data.log.locate(place))}, skipped",
            parts,
            None,
            self._data.log.problems_at(place),
        )

    def _show(self) -> None:
        data, count = self._data, self._data.summary.rows
        flagged = {finding.code: data.flagged(finding.code) for finding in data.summary.findings}
        skipped = [row.place for row in data.skipped_rows()]
        for code in (finding.code for finding in data.summary.findings if finding.severity == "error"):
            places = data.log.places(code)
            flagged[code] = [index for index, place in enumerate(skipped, count) if place in places]
        flagged[SKIPPED] = [*sorted(self._untrainable), *range(count, count + data.summary.skipped)]
        tokens = self._token_check.report if self._token_check else None
        flagged |= self._token_check.flagged if self._token_check else {}
        show_check(CheckView(self._summary, self._findings(), tokens, self._notes, flagged, self._row, count))


@verb(CheckOptions, in_notebook=lambda: asking_for_columns(lambda options: check_data(options)[0]))
def check(options: CheckOptions) -> DataReport:
    """Read a dataset, and report what it holds and what is wrong with it."""
    return check_data(options)[0]


def check_data(options: CheckOptions) -> tuple[DataReport, DataSummary]:
    with Live("check", "Checking the data") as live:
        data, held_out = read_data(options, live)
        inputs = [*data.paths, *(held_out.paths if held_out else ())]
        if options.fix:
            require_writable(options.fix, inputs)
        token_check = TokenCheck(data, options, options.model, live) if options.model else None
    errors = (
        [finding for finding in token_check.report.findings if finding.severity == "error"]
        if token_check
        else []
    )
    if errors and options.strict:
        raise TuneError(f"--strict allows no skipped row. {headline(errors[0])}", errors[0].fix)
    notes = []
    if held_out:
        summary = held_out.summary
        notes.append(
            f"Held out: {units.count(summary.rows, 'row')} of {summary.source}, {summary.skipped:,} skipped."
        )
    if options.fix:
        rows = clean_rows(data, token_check.skipped if token_check else ())
        notes += write_output(options.fix, "check", partial(write_rows, data, rows), inputs)
        notes.append(f"Wrote {units.count(len(rows), 'clean row')} to {options.fix}.")
    if not token_check:
        notes.append("Add --model to see each row in tokens, with those that get loss marked.")
    return DataReport(data, token_check, notes), data.summary


def parts_of(example: Example) -> list[tuple[str, str]]:
    parts = []
    for key, value in as_dict(example).items():
        if key == "tools" or not isinstance(value, list):
            parts.append((key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)))
            continue
        for turn in value:
            calls = [json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls", [])]
            label = turn["role"] if key in ("messages", "prompt") else key
            if "reasoning_content" in turn:
                parts.append(("reasoning", turn["reasoning_content"]))
            label += ", no loss" * ("weight" in turn)
            parts.append((label, "\n".join(filter(None, [in_words(turn["content"]), *calls]))))
    return _shown(parts)


def _place(line: int, file: str | None) -> str:
    return f"{file}, line {line:,}" if file else f"Line {line:,}"


def _shown(parts: list[tuple[str, str]]) -> list[tuple[str, str]]:
    # A skipped row may hold bytes that are not text.
    parts = [(label, text.encode(errors="replace").decode()) for label, text in parts]
    masked = ((label, mask(text)) for label, text in parts)
    return [(label, text[:SHOWN_CHARACTERS] + "…" * (len(text) > SHOWN_CHARACTERS)) for label, text in masked]


def masked_tokens(view: TokenView) -> TokenView:
    """Blank out the tokens that spell a secret, which may span several."""
    text = "".join(view.pieces)
    masked = mask(text)
    if masked == text:
        return view
    words, masked_words = (re.findall(r"\w+|\W", version) for version in (text, masked))
    changes = difflib.SequenceMatcher(None, words, masked_words, autojunk=False).get_opcodes()
    shown = "".join(
        word if change == "equal" else "•" * len(word)
        for change, start, end, _, _ in changes
        for word in words[start:end]
    )
    ends = itertools.accumulate(map(len, view.pieces), initial=0)
    return TokenView(pieces=[shown[start:end] for start, end in itertools.pairwise(ends)], marks=view.marks)


@dataclass(frozen=True)
class CheckView:
    summary: DataSummary
    findings: list[Finding]
    tokens: TokenReport | None
    notes: list[str]
    flagged: Mapping[str, Sequence[int]]
    row: Callable[[int], RowView]
    row_count: int
    """The rows that can be shown, which include those that the model cannot be trained on."""

    @property
    def facts(self) -> list[tuple[str, str]]:
        columns = (role if role == name else f"{role}={name}" for role, name in self.summary.columns.items())
        special_shape, bracket, _ = self.summary.shape.partition(" (")
        shape = special_shape if bracket else KIND_NAMES.get(self.summary.kind, self.summary.kind)
        facts = [("Read as", f"{shape} ({', '.join(columns)})")]
        if self.summary.kind == "feedback":
            facts.append(
                ("Answers", ", ".join(f"{rows:,} {verdict}" for verdict, rows in self.summary.labels.items()))
            )
        if self.summary.images:
            size = (
                self.tokens
                and self.tokens.image_format
                and f", at --image-size {self.tokens.image_format.size}"
            )
            facts.append(("Images", f"{self.summary.images:,}{size or ''}"))
        if tokens := self.tokens:
            limit = f"--max-length {tokens.suggested_max_length} is suggested"
            if tokens.max_length != tokens.suggested_max_length:
                limit += f"; this report assumes {tokens.max_length}"
            facts += [
                ("Model", f"{tokens.model}, which ends an answer with {tokens.stop_token}"),
                ("Length", limit),
            ]
        return facts


def show_check(view: CheckView) -> None:
    browsable = display_mode() == "widget"
    present("check", "check", view=view, row=view.row(0), browsable=browsable, shown_tokens=SHOWN_TOKENS)
    if browsable:
        from tune_magics.display.widgets import show_rows

        groups = {"All rows": range(view.row_count), SKIPPED: view.flagged.get(SKIPPED, ())} | {
            f.title: view.flagged.get(f.code, ()) for f in view.findings
        }
        show_rows(
            "check",
            groups,
            lambda index: fragment("row.html", row=view.row(index), shown_tokens=SHOWN_TOKENS),
        )
