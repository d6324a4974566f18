"""Notice when the answers are class labels, and what is wrong with them."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from unicodedata import normalize

import numpy as np

from tune_magics import units
from tune_magics.data.fingerprints import Indices
from tune_magics.data.rows import Flaw, listed
from tune_magics.data.sensitive import quote
from tune_magics.specs.base import Example

_MOST_LABELS = 2000
_MOST_WORDS, _MOST_CHARACTERS = 6, 80
_IMBALANCE = 5


class Labels:
    """Counts answers for as long as they could be a small closed set."""

    def __init__(self, declared: bool) -> None:
        self._declared = declared
        self._numbers: dict[str, int] | None = {}
        self.of_rows = array("i")

    def add(self, example: Example) -> None:
        if self._numbers is None:
            return
        label = _label_of(example)
        if label is not None and label not in self._numbers:
            is_short = len(label) <= _MOST_CHARACTERS and len(label.split()) <= _MOST_WORDS
            if len(self._numbers) < _MOST_LABELS and (self._declared or is_short):
                self._numbers[label] = len(self._numbers)
        if label in self._numbers:
            self.of_rows.append(self._numbers[label])
        else:
            self._numbers = None

    def counts(self, distinct_rows: Indices) -> dict[str, int]:
        """Rows per label, the commonest first. Empty when the answers are not labels."""
        if not self._numbers:
            return {}
        numbers = np.asarray(self.of_rows)
        # In a closed set most answers recur under different prompts.
        seen_once = np.count_nonzero(np.bincount(numbers[distinct_rows]) == 1)
        most_seen_once = max(20, 0.8 * len(distinct_rows)) if self._declared else len(distinct_rows) / 4
        if seen_once > most_seen_once or (len(self._numbers) < 2 and not self._declared):
            return {}
        return dict(
            Counter(dict(zip(self._numbers, np.bincount(numbers).tolist(), strict=True))).most_common()
        )


def _label_of(example: Example) -> str | None:
    if "label" in example:
        return "good" if example["label"] else "bad"
    answers = [turn for turn in example.get("messages", ()) if turn["role"] == "assistant"]
    if len(answers) == 1 and "tool_calls" not in answers[0]:
        return answers[0]["content"]
    return None


def label_flaws(counts: dict[str, int]) -> Iterator[Flaw]:
    if not counts:
        return
    (common, most), (rare, fewest) = next(iter(counts.items())), next(reversed(counts.items()))
    if len(counts) == 1 and most > 1:
        yield Flaw("label-imbalance", f"Every row has the label {quote(common)}.")
    elif most >= _IMBALANCE * fewest:
        message = f"{quote(common)} has {units.count(most, 'row')} and {quote(rare)} only {fewest:,}."
        yield Flaw("label-imbalance", message)
    spellings = defaultdict(list)
    for label in counts:
        spellings[
            " ".join(normalize("NFKC", label).casefold().replace("_", " ").rstrip(". ").split())
        ].append(label)
    for variants in spellings.values():
        if len(variants) > 1:
            yield Flaw("label-spelling", f"{listed(variants)} look like one label.")
