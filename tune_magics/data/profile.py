"""What all the rows together say about their columns."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tune_magics.data import limits
from tune_magics.data.json_values import unpacked
from tune_magics.data.names import verdict
from tune_magics.data.rows import Cells
from tune_magics.data.turns import as_text, ends_in_answer, holds_turns, is_blank

_MOST_VALUES = 1000
_LONGEST_LABEL = 80
_INSPECTED_CELLS = 50


@dataclass
class Column:
    filled: int = 0
    short_values: Counter[str] = field(default_factory=Counter)
    """Counts of the first distinct values that could be labels."""
    forms: Counter[str] = field(default_factory=Counter)
    """How many of the first cells are `turns`, a `structure`, a `number` or `text`."""

    answered: int = 0
    """How many of those cells are turns that end with the assistant's."""

    def add(self, value: Any) -> None:
        if is_blank(value):
            return
        self.filled += 1
        if self.filled <= _INSPECTED_CELLS:
            self.forms[form := _form(value)] += 1
            self.answered += form == "turns" and ends_in_answer(unpacked(value))
        if not isinstance(value, list | dict):
            text = as_text(value)
            if len(text) <= _LONGEST_LABEL and (
                len(self.short_values) < _MOST_VALUES or text in self.short_values
            ):
                self.short_values[text] += 1

    @cached_property
    def form(self) -> str:
        return self.forms.most_common(1)[0][0] if self.forms else "empty"

    @cached_property
    def is_closed_set(self) -> bool:
        return self.short_values.total() == self.filled and 2 <= len(self.short_values) <= 0.7 * self.filled

    @cached_property
    def may_be_labels(self) -> bool:
        """Also in a file that is too small for its class numbers to recur."""
        are_digits = self.short_values.total() == self.filled and all(
            len(value) == 1 for value in self.short_values
        )
        return self.is_closed_set or (are_digits and len(self.short_values) > 1)

    @cached_property
    def says_bad(self) -> bool:
        """A few different words, of which one condemns whatever the column is called."""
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

    def holds_verdicts(self, slips: int = 0) -> bool:
        """Mostly good or bad. A scale such as 0 to 4 is not, however often it says 0 or 1."""
        return self.verdicts > self.filled / 2 and self.scores <= slips + self.filled / 100


def _form(value: Any) -> str:
    inner = unpacked(value)
    if holds_turns(inner):
        return "turns"
    if isinstance(inner, list | dict):
        return "structure"
    return "number" if as_text(value).strip().lstrip("+-").replace(".", "", 1).isdigit() else "text"


class Profile:
    def __init__(self) -> None:
        self.columns: dict[str, Column] = {}
        self.key_sets: Counter[tuple[str, ...]] = Counter()
        """How many rows have each combination of keys."""

    def add(self, cells: Cells) -> None:
        self.key_sets[tuple(cells)] += 1
        for name, value in cells.items():
            if (column := self.columns.get(name)) is None:
                if len(self.columns) == limits.COLUMNS:
                    raise limits.too_many_columns()
                column = self.columns[name] = Column()
            column.add(value)
