"""Find rows whose word pairs are nearly all the same, in time that grows linearly.

MinHash signatures, cut into bands, propose one earlier row for each row. The real overlap then decides, so
a reported pair is always alike, while a pair close to the threshold may be missed.
"""

import re
import string
from array import array
from collections.abc import Iterator
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from tune_magics.data.fingerprints import Indices, first_equal
from tune_magics.data.spool import Spool

SIMILARITY = 0.8
_BANDS, _BAND_WIDTH = 8, 4
_BATCH_WORDS = 50_000  # Small enough to stay in the processor's cache.
_TEMPLATE_SAMPLE, _TEMPLATE_MIN_ROWS, _TEMPLATE_SHARE = 500, 10, 0.4
_MULTIPLIERS = np.array([crc32(bytes([n])) | 1 for n in range(_BANDS * _BAND_WIDTH)], dtype=np.uint32)
_PUNCTUATION_TO_SPACE = bytes.maketrans(string.punctuation.encode(), b" " * len(string.punctuation))
_WIDE_PUNCTUATION = re.compile("[\xa0\u2000-\u206f\u3000-\u303f\uff01\uff0c\uff1f]")
_UNSPACED_SCRIPT = re.compile("[\u0e00-\u0e7f\u3040-\u9fff]")

Hashes = NDArray[np.uint32]


class NearDuplicates:
    def __init__(self) -> None:
        self._words = Spool()

    def add(self, text: str) -> None:
        if not text.isascii():
            text = _UNSPACED_SCRIPT.sub(r" \g<0> ", _WIDE_PUNCTUATION.sub(" ", text))
        words = text.lower().encode().translate(_PUNCTUATION_TO_SPACE).split()
        self._words.append(array("I", [0, *map(crc32, words)]).tobytes())

    def find(self, rows: Indices) -> Iterator[tuple[int, int, float]]:
        """Among these rows: each near duplicate, an earlier row that it resembles, and how much."""
        template = self._template(rows)
        signatures = np.concatenate([_signatures(batch, template) for batch in self._batches(rows)])
        shared = set(template.tolist())
        for later, earlier in _candidates(signatures):
            row, other = int(rows[later]), int(rows[earlier])
            ours, theirs = (set(_pairs(self._words[index]).tolist()) - shared for index in (row, other))
            common = len(ours & theirs)
            if common and (similarity := common / (len(ours) + len(theirs) - common)) >= SIMILARITY:
                yield row, other, similarity

    def _template(self, rows: Indices) -> Hashes:
        """Word pairs that very many rows have. One long instruction in every prompt makes no rows alike."""
        sample = rows[:: max(1, len(rows) // _TEMPLATE_SAMPLE)].tolist()
        pairs = np.concatenate([np.unique(_pairs(self._words[row][:_BATCH_WORDS])) for row in sample])
        values, counts = np.unique(pairs, return_counts=True)
        return values[counts >= max(_TEMPLATE_MIN_ROWS, _TEMPLATE_SHARE * len(sample))]

    def _batches(self, rows: Indices) -> Iterator[list[bytes]]:
        batch, size = [], 0
        for row in rows.tolist():
            batch.append(self._words[row])
            size += len(batch[-1]) // 4
            if size >= _BATCH_WORDS:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch


def _pairs(words: bytes) -> Hashes:
    """A hash of each word with the next. Every row starts with a zero, so rows can be joined."""
    hashes = np.frombuffer(words + bytes(4), dtype=np.uint32)
    return hashes[:-1] * np.uint32(0x9E3779B1) + hashes[1:]


def _signatures(batch: list[bytes], template: Hashes) -> NDArray[np.uint16]:
    pairs = _pairs(b"".join(batch))
    starts = np.cumsum([0, *(len(words) // 4 for words in batch[:-1])])
    ignored = np.isin(pairs, template) * np.uint32(0xFFFFFFFF)
    pairs ^= pairs >> 15
    least = [np.minimum.reduceat(pairs * multiplier | ignored, starts) for multiplier in _MULTIPLIERS]
    return np.stack(least, axis=1).astype(np.uint16)


def _candidates(signatures: NDArray[np.uint16]) -> Iterator[tuple[int, int]]:
    """For each row, the best of the earliest rows that share a band with it, if it looks close enough."""
    positions = np.arange(len(signatures))
    best, best_score = positions.copy(), np.zeros(len(signatures), dtype=np.intp)
    for band in signatures.view(np.uint64).T:
        earliest = first_equal(band)
        later = np.flatnonzero(earliest < positions)
        score = (signatures[later] == signatures[earliest[later]]).sum(axis=1)
        better = score > best_score[later]
        best[later[better]], best_score[later[better]] = earliest[later[better]], score[better]
    close = np.flatnonzero(best_score >= (SIMILARITY - 0.15) * len(_MULTIPLIERS))
    return zip(close.tolist(), best[close].tolist(), strict=True)
