"""A checked dataset, and what is made from it: a cleaned copy, its overlap with held-out rows, and a split."""

import json
import pickle
import random
from array import array
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tune_magics import units
from tune_magics.data.checks.duplicates import Fingerprints, Indices, first_equal
from tune_magics.data.checks.findings import ProblemLog
from tune_magics.data.images import with_typed_parts
from tune_magics.data.rows import FILE, GENERATED_BY, PASSAGE, Cells, Flaw
from tune_magics.data.spool import LazyList, Spool
from tune_magics.errors import TuneError
from tune_magics.records.examples import Located, from_dict
from tune_magics.records.reports import DataSummary, Problem


class SkippedRow(NamedTuple):
    place: int
    position: int
    """How many usable rows come before it."""
    cells: Cells | None
    """None if it could not be parsed."""


@dataclass(frozen=True, eq=False, repr=False)
class CheckedData:
    summary: DataSummary
    digest: str
    """SHA-256 of the source and of the examples made from it."""
    encoded: Spool
    """Each example as JSON."""
    places: "array[int]"
    """Each example's file and line, as `place_of` packs them."""
    log: ProblemLog
    fingerprints: Fingerprints
    resembles: Indices
    """For each example, an earlier near duplicate, or else itself."""
    label_numbers: "array[int] | None"
    paths: tuple[Path, ...]
    generated: dict[int, str]
    """The model that wrote an example, by the example's index. Those that are `grounded` are not among them."""
    grounded: dict[int, tuple[str, str, str]]
    """The model, file and passage of each example that was written about a passage."""
    skipped: Spool
    source_rows: Spool | None
    """Each example's cells as its source has them, if they were asked for."""
    guessed_columns: bool

    @property
    def examples(self) -> Sequence[dict[str, Any]]:
        """As dicts, for the public `.examples`. Our own code uses `located`."""
        encoded = self.encoded
        return LazyList(len(encoded), lambda index: with_typed_parts(json.loads(encoded[index])))

    @cached_property
    def problems(self) -> Sequence[Problem]:
        """In line order, after those of the data as a whole."""
        return self.log.problems()

    def locate(self, index: int) -> tuple[int, str | None]:
        """The line of an example, and its file when there are several."""
        return self.log.locate(self.places[index])

    def located(self, index: int) -> Located:
        return Located(*self.locate(index), from_dict(json.loads(self.encoded[index])))

    def columns_of(self, index: int) -> Cells:
        assert self.source_rows is not None, "Read the data with keep_columns."
        return json.loads(self.source_rows[index])

    def skipped_rows(self) -> Sequence[SkippedRow]:
        skipped = self.skipped
        return LazyList(len(skipped), lambda index: SkippedRow(*pickle.loads(skipped[index])))

    def origin(self, index: int) -> dict[str, str]:
        """The columns that mark an example as a model's."""
        if index in self.grounded:
            return dict(zip((GENERATED_BY, FILE, PASSAGE), self.grounded[index], strict=True))
        return {GENERATED_BY: self.generated[index]} if index in self.generated else {}

    def problems_of(self, index: int) -> list[Problem]:
        return self.log.problems_at(self.places[index])

    def flagged(self, code: str) -> Sequence[int]:
        """The indices of the examples that have this finding."""
        return self.log.flagged(code)

    def __repr__(self) -> str:
        return f"<CheckedData {self.summary.source}: {units.count(self.summary.rows, 'row')}>"


def require_trainable(data: CheckedData) -> None:
    """Stop when the data was probably misread. A handful of bad rows proves nothing, even in a small file."""
    skipped, total = data.summary.skipped, data.summary.skipped + data.summary.rows
    if (skipped >= 5 and skipped > total / 2) or (skipped >= 20 and skipped > total / 5):
        raise TuneError(
            f"{skipped:,} of the {total:,} rows of {data.summary.source} cannot be used, so it was probably "
            f"misread (as {data.summary.format}; {data.summary.shape}).\n{first_errors(data.log)}",
            "Mend the rows, or name the columns with --columns. To train on the usable rows alone, "
            "write them out with `check --fix OUT.jsonl` and train on that file.",
        )


def first_errors(log: ProblemLog) -> str:
    errors = [
        problem for finding in log.findings() if finding.severity == "error" for problem in finding.examples
    ]
    errors.sort(key=lambda problem: (problem.file or "", problem.line or 0))
    return "\n".join(
        f"  {f'{error.file}, ' if error.file else ''}line {error.line}: {error.message}"
        for error in errors[:5]
    )


def with_overlap(train: CheckedData, held_out: CheckedData) -> CheckedData:
    """`train` with a finding for each row whose prompt is also held out. `train` itself is unchanged."""
    ours = np.asarray(train.fingerprints.prompt)
    theirs, first = np.unique(np.asarray(held_out.fingerprints.prompt), return_index=True)
    log = train.log.without("overlap")
    for index in np.flatnonzero(np.isin(ours, theirs)).tolist():
        line, file = held_out.locate(first[np.searchsorted(theirs, ours[index])])
        message = f"Also held out, on line {line:,} of {file or held_out.summary.source}."
        log.add(Flaw("overlap", message), train.places[index], index)
    return replace(train, log=log, summary=train.summary.model_copy(update={"findings": log.findings()}))


def clean_rows(data: CheckedData, skipped: Container[int] = ()) -> list[int]:
    """The indices of the usable examples, each once. `skipped` are those that a model cannot be trained on."""
    return [row for row in np.unique(first_equal(data.fingerprints.whole)).tolist() if row not in skipped]


def write_rows(data: CheckedData, rows: Sequence[int], path: Path) -> None:
    with path.open("wb") as lines:
        lines.writelines(_on_one_line(_with_mark(data, row)) for row in rows)


def _with_mark(data: CheckedData, row: int) -> bytes:
    origin = data.origin(row)
    is_changed = origin or data.summary.images
    return json.dumps(data.examples[row] | origin).encode() if is_changed else data.encoded[row]


def _on_one_line(encoded: bytes) -> bytes:
    """Escape the Unicode line separators, at which other tools would split the row."""
    for separator in "\x85\u2028\u2029":
        encoded = encoded.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return encoded + b"\n"


def split_indices(data: CheckedData, fraction: float, seed: int) -> tuple[list[int], list[int]]:
    """The indices to train on and to hold out, each in order.

    Equal prompts, near duplicates and rows about one passage stay on one side. Each label is held out in proportion
    and keeps a row for training, unless the wanted number cannot be reached otherwise. Generated rows are never held out.
    """
    rows = data.summary.rows
    wanted = min(round(fraction * rows), rows - len(data.generated) - (not data.generated))
    if wanted <= 0:
        return list(range(rows)), []
    held = _hold_out(_groups(data, data.resembles), data.label_numbers or [0] * rows, wanted, seed)
    if not wanted / 2 <= len(held) <= 2 * wanted:  # Near duplicates have chained most rows together.
        held = _hold_out(_groups(data, np.arange(rows)), data.label_numbers or [0] * rows, wanted, seed)
    return [row for row in range(rows) if row not in held], sorted(held)


def _hold_out(groups: list[list[int]], labels: Sequence[int], wanted: int, seed: int) -> set[int]:
    generator = random.Random(seed)
    generator.shuffle(groups)

    # Spread each label's groups evenly over a queue, so that any front part of it is a stratified sample.
    totals = Counter(labels)
    offsets = {label: generator.random() for label in totals}
    queued: Counter[int] = Counter()
    queue = []
    for group in groups:
        label = labels[group[0]]
        position = (queued[label] + offsets[label] * len(group)) / totals[label]
        queued[label] += len(group)
        queue.append((queued[label] >= totals[label], position, group))
    queue.sort(key=lambda entry: entry[:2])

    held: set[int] = set()
    for _, _, group in queue:
        if len(held) + len(group) <= wanted:
            held.update(group)
    smallest = min(groups, key=len, default=[])
    return set(smallest) if not held and len(groups) > 1 else held


def _groups(data: CheckedData, resembles: Indices) -> list[list[int]]:
    """The sets of rows that are linked by an equal prompt, by their passage or by being near duplicates."""
    parents = first_equal(data.fingerprints.prompt).tolist()

    def root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    for row in np.flatnonzero(resembles != np.arange(len(parents))).tolist():
        parents[root(row)] = root(int(resembles[row]))
    first_about: dict[str, int] = {}
    for row, (_, _, passage) in data.grounded.items():
        parents[root(row)] = root(first_about.setdefault(passage, row))
    members = defaultdict(list)
    for row in range(len(parents)):
        members[root(row)].append(row)
    return [group for group in members.values() if not any(row in data.generated for row in group)]
