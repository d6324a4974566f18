"""Take examples one at a time, store them, and find what is wrong among them."""

import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache
from unicodedata import normalize

import numpy as np
from pydantic_core import PydanticSerializationError, to_json

from tune_magics import units
from tune_magics.data.checks.duplicates import Fingerprints, Indices, NearDuplicates, first_equal, texts_of
from tune_magics.data.checks.findings import ProblemLog
from tune_magics.data.checks.misreading import Misreading
from tune_magics.data.rows import BrokenRow, Flaw, listed
from tune_magics.data.sensitive import find_sensitive, quote
from tune_magics.data.spool import Spool
from tune_magics.records.examples import Conversation, Example, Feedback, Preference, as_dict
from tune_magics.records.images import IMAGE_SIGN, images_in, in_words

_MOST_LABELS = 2000
_MOST_WORDS, _MOST_CHARACTERS = 6, 80
_IMBALANCE_RATIO = 5

# Length bias needs this share of the pairs, and this many standard errors from an even split.
_BIASED_SHARE, _BIASED_ERRORS = 0.7, 3

# Control characters, the replacement character, and UTF-8 that was once read as Windows-1252.
_GARBLE = re.compile("[\x00-\x07\x0e-\x1f\ufffd]|Ã[\xa1-\xbf]|â€")


class Inspection:
    def __init__(self, log: ProblemLog, declared_labels: bool) -> None:
        self.encoded = Spool()
        self.places = array("q")
        self.fingerprints = Fingerprints()
        self.labels = LabelCounts(declared_labels)
        self.first_with_image: dict[str, int] = {}
        self._earlier_with_same: dict[int, int] = {}
        """For each row with images: the first row that has one of them, which may be itself."""
        self._log = log
        self._near = NearDuplicates()
        self._lengths = LengthBias()
        self._misreading = Misreading()
        self._sensitive_in_setting = lru_cache(maxsize=16)(find_sensitive)

    def add(self, example: Example, place: int, flaws: list[Flaw]) -> None:
        try:
            encoded = to_json(as_dict(example))
        except PydanticSerializationError:
            raise BrokenRow("bad-characters", "The row holds bytes that are not valid text.") from None
        texts = texts_of(example)
        body = texts.body
        if IMAGE_SIGN in body and (images := images_in(body)):
            row = len(self.places)
            self._earlier_with_same[row] = min(
                self.first_with_image.setdefault(own.digest, row) for own in images
            )
            body = in_words(body)
        if sensitive := self._sensitive_in_setting(texts.setting) | find_sensitive(body):
            flaws += [Flaw(code, message) for code, message in sensitive.items()]
        if (b"\\u00" in encoded or not body.isascii()) and (garble := _GARBLE.search(body)):
            flaws.append(Flaw("garbled-text", f"The text holds {garble[0]!r}."))
        for flaw in flaws:
            self._log.add(flaw, place, len(self.places))
        self.encoded.append(encoded)
        self.places.append(place)
        self.fingerprints.add(encoded, texts)
        self.labels.add(example)
        self._near.add(body)
        self._lengths.add(example)
        self._misreading.add(example, texts)

    def compare_rows(self) -> tuple[Indices, dict[str, int]]:
        """Log what only shows between rows. Gives each row's near duplicate, and the rows per label."""
        positions = np.arange(len(self.places))
        original = first_equal(self.fingerprints.whole)
        for row in np.flatnonzero(original != positions).tolist():
            self._note("duplicate", "The same as {}.", row, original[row])
        distinct = np.flatnonzero(original == positions)

        asked_first = first_equal(self.fingerprints.context)
        answers = np.asarray(self.fingerprints.answer)
        conflicting = answers != answers[asked_first]
        for row in distinct[conflicting[distinct]].tolist():
            self._note("conflict", "The same prompt as {}, with another answer.", row, asked_first[row])

        resembles = positions.copy()
        # Words say nothing about how alike two images are.
        for row, other, similarity in self._near.find(np.setdiff1d(distinct, list(self._earlier_with_same))):
            resembles[row] = other
            if not conflicting[row]:
                self._note("near-duplicate", f"Nearly the same as {{}} ({similarity:.0%} alike).", row, other)
        for row, other in self._earlier_with_same.items():
            resembles[row] = other
            if other != row == original[row] and not conflicting[row]:
                self._note("duplicate-image", "The same image as {}.", row, other)

        counts = self.labels.counts(distinct)
        for flaw in (*_label_flaws(counts), *self._lengths.flaws(), *self._misreading.flaws()):
            self._log.add(flaw)
        return resembles, counts

    def _note(self, code: str, message: str, row: int, other: int) -> None:
        flaw = Flaw(code, message.format(self._log.describe(self.places[other])))
        self._log.add(flaw, self.places[row], row)


class LabelCounts:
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
    match example:
        case Feedback(label=is_good):
            return "good" if is_good else "bad"
        case Conversation(messages):
            answers = [turn for turn in messages if turn["role"] == "assistant"]
            if len(answers) == 1 and "tool_calls" not in answers[0]:
                return answers[0]["content"]
    return None


def _label_flaws(counts: dict[str, int]) -> Iterator[Flaw]:
    if not counts:
        return
    (common, most), (rare, fewest) = next(iter(counts.items())), next(reversed(counts.items()))
    if len(counts) == 1 and most > 1:
        yield Flaw("label-imbalance", f"Every row has the label {quote(common)}.")
    elif most >= _IMBALANCE_RATIO * fewest:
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


class LengthBias:
    """Counts how often the chosen answer of a pair is the longer or the shorter one."""

    def __init__(self) -> None:
        self._chosen_is: Counter[str] = Counter()

    def add(self, example: Example) -> None:
        if isinstance(example, Preference):
            chosen, rejected = (
                sum(len(turn["content"]) for turn in side) for side in (example.chosen, example.rejected)
            )
            self._chosen_is[
                "longer" if chosen > rejected else "shorter" if chosen < rejected else "as long"
            ] += 1

    def flaws(self) -> Iterator[Flaw]:
        pairs = self._chosen_is.total()
        for way in ("longer", "shorter"):
            count = self._chosen_is[way]
            if count > _BIASED_SHARE * pairs and 2 * count - pairs >= _BIASED_ERRORS * pairs**0.5:
                yield Flaw(
                    "length-bias",
                    f"The chosen answer is the {way} one in {count / pairs:.0%} of {pairs:,} pairs.",
                )
