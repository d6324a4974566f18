"""What the columns of all rows look like, as evidence for their roles."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tune_magics.data import limits
from tune_magics.data.rows import Cells
from tune_magics.data.shapes.choices import labelled_choices
from tune_magics.data.shapes.containers import lists_answers
from tune_magics.data.shapes.image_slots import names_images
from tune_magics.data.shapes.json_values import as_text, is_blank, unpacked
from tune_magics.data.shapes.names import verdict
from tune_magics.data.shapes.turns import holds_turns, is_answer

_MOST_VALUES = 1000
_LONGEST_LABEL = 80
_INSPECTED_CELLS = 50
_SAMPLED_ROWS, _SAMPLED_CHARACTERS = 20, 4000

IDENTIFIER = re.compile(
    r"#?\d+|(?=.*\d\d)[A-Za-z]{1,12}[-_#/ ]?\d[\d\-_/]*|(?=.*\d)[\da-fA-F-]{12,}|https?://\S+|\S+@\S+\.\w+"
    r"|\d{1,4}[-./]\d\d?[-./]\d{1,4}(?:[T ][\d:.+Z ]+)?"
)
"""A serial number, a hash, an address or a date."""


def is_identifier(text: str) -> bool:
    return len(text) < 200 and bool(IDENTIFIER.fullmatch(text.strip()))


@dataclass
class Column:
    """What the cells of one column look like, as evidence for its role."""

    filled: int = 0
    short_values: Counter[str] = field(default_factory=Counter)
    """Counts of the first distinct values that could be labels."""
    forms: Counter[str] = field(default_factory=Counter)
    """How many of the first cells are `turns`, a `structure`, a `number` or `text`."""
    answered: int = 0
    """How many of those cells are turns that end with the assistant's."""
    has_answers: bool = False
    """Some cell has a turn of the assistant."""
    image_cells: int = 0
    """How many of the first cells name or hold images."""
    answer_lists: int = 0
    """How many of the first cells could be a list of accepted answers."""
    has_one_each: bool = True
    """Each of them is a list of one text."""
    choice_lists: int = 0
    samples: list[str] = field(default_factory=list)

    def add(self, value: Any) -> None:
        if is_blank(value):
            return
        self.filled += 1
        if self.filled <= _INSPECTED_CELLS:
            self._inspect(value)
        elif not self.has_answers and "turns" in self.forms and isinstance(turns := unpacked(value), list):
            self.has_answers = any(map(is_answer, turns))
        if not isinstance(value, list | dict):
            text = as_text(value)
            if len(text) <= _LONGEST_LABEL and (
                len(self.short_values) < _MOST_VALUES or text in self.short_values
            ):
                self.short_values[text] += 1

    def _inspect(self, value: Any) -> None:
        inner = unpacked(value)
        self.forms[form := _form(value)] += 1
        self.image_cells += names_images(inner)
        self.samples.append(as_text(value)[:_SAMPLED_CHARACTERS])
        if form == "turns":
            self.answered += is_answer(inner[-1])
            self.has_answers |= any(map(is_answer, inner))
        elif form == "structure":
            self.answer_lists += lists_answers(inner)
            self.has_one_each &= isinstance(inner, list) and [type(item) for item in inner] in ([], [str])
            self.choice_lists += len(labelled_choices(inner) or ()) > 1

    @cached_property
    def mean_length(self) -> float:
        return sum(map(len, self.samples)) / max(len(self.samples), 1)

    @cached_property
    def is_prose(self) -> bool:
        """Several words, or several characters of a script that has no spaces."""
        wordy = sum(
            len(text.split()) > 2 or len(re.findall("[\u0e00-\u0eff\u3040-\u9fff]", text)) > 3
            for text in self.samples
        )
        varies = len(set(self.samples)) > 0.2 * len(self.samples)
        return self.form == "text" and wordy >= len(self.samples) / 2 and varies

    @cached_property
    def holds_ids(self) -> bool:
        varies = len(set(self.samples)) > 0.7 * len(self.samples) and not self.may_be_labels
        return varies and sum(map(is_identifier, self.samples)) > 0.8 * len(self.samples)

    @cached_property
    def form(self) -> str:
        return self.forms.most_common(1)[0][0] if self.forms else "empty"

    @cached_property
    def is_closed_set(self) -> bool:
        return self.short_values.total() == self.filled and 2 <= len(self.short_values) <= 0.7 * self.filled

    @cached_property
    def may_be_labels(self) -> bool:
        """A closed set, or single digits: in a small file, class numbers may not recur."""
        are_digits = self.short_values.total() == self.filled and all(
            len(value) == 1 for value in self.short_values
        )
        return self.is_closed_set or (are_digits and len(self.short_values) > 1)

    @cached_property
    def says_bad(self) -> bool:
        """The column has only a few values, and one is a word such as "bad" or "wrong"."""
        words = {value.strip().casefold() for value in self.short_values}
        is_few = self.short_values.total() == self.filled and len(words) <= 5
        return is_few and not words.isdisjoint(("bad", "poor", "wrong", "incorrect"))

    @cached_property
    def verdicts(self) -> int:
        """How many cells say good or bad."""
        return sum(count for value, count in self.short_values.items() if verdict(value) is not None)

    @cached_property
    def scores(self) -> int:
        """How many cells hold some other number."""
        others = (value for value in self.short_values if verdict(value) is None)
        return sum(self.short_values[value] for value in others if _form(value) == "number")

    def holds_verdicts(self, typos: int = 0) -> bool:
        """Mostly good or bad. A scale such as 0 to 4 is not, however often it says 0 or 1."""
        return self.verdicts > self.filled / 2 and self.scores <= typos + self.filled / 100


def _form(value: Any) -> str:
    inner = unpacked(value)
    if holds_turns(inner):
        return "turns"
    if isinstance(inner, list | dict):
        return "structure"
    return "number" if as_text(value).strip().lstrip("+-").replace(".", "", 1).isdigit() else "text"


class Profile:
    """The columns of all rows, gathered in the first pass."""

    def __init__(self) -> None:
        self.columns: dict[str, Column] = {}
        self.key_sets: Counter[tuple[str, ...]] = Counter()
        """How many rows have each combination of keys."""
        self.first_rows: list[dict[str, str]] = []

    def add(self, cells: Cells) -> None:
        if len(self.first_rows) < _SAMPLED_ROWS:
            self.first_rows.append(
                {name: as_text(cell)[:_SAMPLED_CHARACTERS] for name, cell in cells.items()}
            )
        self.key_sets[tuple(cells)] += 1
        for name, value in cells.items():
            if (column := self.columns.get(name)) is None:
                if len(self.columns) == limits.COLUMNS:
                    raise limits.too_many_columns()
                column = self.columns[name] = Column()
            column.add(value)
