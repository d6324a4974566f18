"""Take examples one at a time, store them, and find what is wrong among them."""

import re
from array import array
from functools import lru_cache

import numpy as np
from pydantic_core import PydanticSerializationError, to_json

from tune_magics.data.findings import ProblemLog
from tune_magics.data.fingerprints import Fingerprints, Indices, first_equal, texts_of
from tune_magics.data.labels import Labels, label_flaws
from tune_magics.data.length_bias import LengthBias
from tune_magics.data.near_duplicates import NearDuplicates
from tune_magics.data.rows import BrokenRow, Flaw
from tune_magics.data.sensitive import find_sensitive
from tune_magics.data.spool import Spool
from tune_magics.specs.base import Example

# Control characters, the replacement character, and UTF-8 that was once read as Windows-1252.
_GARBLE = re.compile("[\x00-\x07\x0e-\x1f\ufffd]|Ã[\xa1-\xbf]|â€")


class Inspection:
    def __init__(self, log: ProblemLog, declared_labels: bool) -> None:
        self.encoded = Spool()
        self.places = array("q")
        self.fingerprints = Fingerprints()
        self.labels = Labels(declared_labels)
        self._log = log
        self._near = NearDuplicates()
        self._lengths = LengthBias()
        self._sensitive_in_setting = lru_cache(maxsize=16)(find_sensitive)

    def add(self, example: Example, place: int, flaws: list[Flaw]) -> None:
        try:
            encoded = to_json(example)
        except PydanticSerializationError:
            raise BrokenRow("bad-characters", "The row holds bytes that are not valid text.") from None
        texts = texts_of(example)
        body = texts.body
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
        for row, other, similarity in self._near.find(distinct):
            resembles[row] = other
            if not conflicting[row]:
                self._note("near-duplicate", f"Nearly the same as {{}} ({similarity:.0%} alike).", row, other)

        counts = self.labels.counts(distinct)
        for flaw in (*label_flaws(counts), *self._lengths.flaws()):
            self._log.add(flaw)
        return resembles, counts

    def _note(self, code: str, message: str, row: int, other: int) -> None:
        flaw = Flaw(code, message.format(self._log.describe(self.places[other])))
        self._log.add(flaw, self.places[row], row)
