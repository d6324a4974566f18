"""Fingerprints that find equal rows and prompts, and a MinHash search for near duplicates."""

import re
from array import array
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from hashlib import sha256
from itertools import pairwise
from typing import NamedTuple
from unicodedata import normalize
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from tune_magics.data.spool import Spool
from tune_magics.records.examples import (
    Conversation,
    Example,
    Feedback,
    FillIn,
    Message,
    Preference,
    Prompt,
    Text,
)

Indices = NDArray[np.intp]
Hashes = NDArray[np.uint32]

SIMILARITY = 0.8
_BANDS, _BAND_WIDTH = 8, 4
_BATCH_BYTES = 150_000  # Small enough to stay in the processor's cache.
_TEMPLATE_SAMPLE, _TEMPLATE_MIN_ROWS, _TEMPLATE_SHARE = 500, 10, 0.4
_TEMPLATE_BYTES = 8000
_MULTIPLIERS = np.array([crc32(bytes([n])) | 1 for n in range(_BANDS * _BAND_WIDTH)], dtype=np.uint32)
_WORDS_AND_SPACES = bytes(
    byte if byte > 127 or chr(byte).isalnum() else ord(" ") for byte in range(256)
).lower()
_WIDE_PUNCTUATION = re.compile("[\xa0\u2000-\u206f\u3000-\u303f\uff01\uff0c\uff1f]")
_UNSPACED_SCRIPT = re.compile("[\u0e00-\u0e7f\u3040-\u9fff]+")


class Texts(NamedTuple):
    """An example's text, in the parts that are compared separately."""

    setting: str
    """The system prompt and tools, which most rows share."""
    asked: list[str]
    """What the user said."""
    between: list[str]
    """Whatever else comes before the answer."""
    answer: str

    @property
    def body(self) -> str:
        return "\n".join([*self.asked, *self.between, self.answer])


def texts_of(example: Example) -> Texts:
    match example:
        case Text(text):
            return Texts("", [text], [], "")
        case FillIn(prefix, middle, suffix):
            return Texts("", [prefix, suffix], [], middle)
        case Conversation(messages):
            prompt, judged, answer = messages[:-1], [], _joined_text(messages[-1:])
        case Preference(prompt, chosen, rejected):
            # One prompt may have many pairs: only the same pair reversed is a conflict.
            answer = _joined_text(chosen)
            judged = sorted([answer, _joined_text(rejected)])
        case Feedback(prompt, completion, label):
            judged, answer = [_joined_text(completion)], str(label)
        case Prompt(prompt, reference):
            judged, answer = [], reference or ""
    setting, asked, between = str(example.tools or ""), [], []
    for turn in prompt:
        if turn["role"] == "user":
            asked.append(turn["content"])
        elif turn["role"] == "system":
            setting += "\n" + turn["content"]
        else:
            between.append(_joined_text([turn]))
    return Texts(setting, asked, between + judged, answer)


def _joined_text(turns: list[Message]) -> str:
    pieces = []
    for turn in turns:
        if "reasoning_content" in turn:
            pieces.append(turn["reasoning_content"])
        pieces.append(turn["content"])
        if "tool_calls" in turn:
            pieces += [str(call["function"]) for call in turn["tool_calls"]]
    return "\n".join(pieces)


def _hash(data: bytes) -> int:
    return int.from_bytes(sha256(data).digest()[:8])


class Fingerprints:
    def __init__(self) -> None:
        self.whole = array("Q")
        self.prompt = array("Q")
        """What the user said, ignoring case and outer spaces."""
        self.context = array("Q")
        """Everything before the answer."""
        self.answer = array("I")
        """Short, since it is only compared within one context."""

    def add(self, encoded: bytes, texts: Texts) -> None:
        prompt = _hash(
            normalize("NFC", "\0".join([text.strip() for text in texts.asked])).casefold().encode()
        )
        self.whole.append(_hash(encoded))
        self.prompt.append(prompt)
        self.context.append(prompt ^ _hash("\0".join([texts.setting, *texts.between]).encode()))
        self.answer.append(crc32(texts.answer.strip().encode()))


def first_equal(keys: "array[int] | NDArray[np.uint64]") -> Indices:
    """For each position, the first position that has the same key."""
    _, first, inverse = np.unique(np.asarray(keys), return_index=True, return_inverse=True)
    return first[inverse]


class NearDuplicates:
    def __init__(self) -> None:
        self._waiting: list[bytes] = []
        self._waiting_bytes = 0
        self._pairs = Spool()
        """For each row, a hash of each word with the next."""

    def add(self, text: str) -> None:
        if not text.isascii():
            text = _WIDE_PUNCTUATION.sub(" ", text.lower())
            text = _UNSPACED_SCRIPT.sub(lambda run: f" {' '.join(run[0])} ", text)
        self._waiting.append(text.encode().translate(_WORDS_AND_SPACES))
        self._waiting_bytes += len(text)
        if self._waiting_bytes >= _BATCH_BYTES:
            self._hash_waiting()

    def find(self, rows: Indices) -> Iterator[tuple[int, int, float]]:
        """Among these rows: each near duplicate, an earlier row that it resembles, and how much."""
        if not len(rows):
            return
        self._hash_waiting()
        template = self._template(rows)
        signatures = np.concatenate([_signatures(batch, template) for batch in self._batches(rows)])
        shared = set(template.tolist())

        @lru_cache(maxsize=64)  # Many rows tend to resemble the same few.
        def own_pairs(row: int) -> set[int]:
            return set(array("I", self._pairs[row])) - shared

        for later, earlier in _candidates(signatures):
            row, other = int(rows[later]), int(rows[earlier])
            ours, theirs = own_pairs(row), own_pairs(other)
            common = len(ours & theirs)
            if common and (similarity := common / (len(ours) + len(theirs) - common)) >= SIMILARITY:
                yield row, other, similarity

    def _hash_waiting(self) -> None:
        words = _word_hashes(b" \0 " + b"".join(text + b" \0 " for text in self._waiting))
        pairs = (words[:-1] * np.uint32(0x9E3779B1) + words[1:]).tobytes()
        # The word between rows hashes to zero, and pairs with each row's first and last.
        for start, end in pairwise((4 * np.flatnonzero(words == 0)).tolist()):
            self._pairs.append(pairs[start:end])
        self._waiting, self._waiting_bytes = [], 0

    def _template(self, rows: Indices) -> Hashes:
        """Word pairs that many rows share. They are ignored, or one long instruction would make all rows alike."""
        sample = rows[:: max(1, len(rows) // _TEMPLATE_SAMPLE)].tolist()
        counts = Counter(
            pair for row in sample for pair in set(array("I", self._pairs[row][:_TEMPLATE_BYTES]))
        )
        least = max(_TEMPLATE_MIN_ROWS, _TEMPLATE_SHARE * len(sample))
        return np.array([pair for pair, count in counts.items() if count >= least], dtype=np.uint32)

    def _batches(self, rows: Indices) -> Iterator[list[bytes]]:
        batch, size = [], 0
        for row in rows.tolist():
            batch.append(self._pairs[row])
            size += len(batch[-1])
            if size >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch


def _word_hashes(text: bytes) -> Hashes:
    """Hash each word by its first and last eight bytes. The text starts and ends with a space."""
    is_space = np.frombuffer(text, dtype=np.uint8) == ord(" ")
    edges = np.flatnonzero(is_space[:-1] != is_space[1:]) + 1
    starts, ends = edges[::2], edges[1::2]
    eight_bytes_at = np.ndarray(len(text), dtype="<u8", buffer=text + bytes(8), strides=(1,))
    beyond_word = (8 * (8 - np.minimum(ends - starts, 8))).astype(np.uint64)
    first = eight_bytes_at[starts] << beyond_word >> beyond_word
    last = eight_bytes_at[np.maximum(starts, ends - 8)] << beyond_word
    mixed = first * np.uint64(0x9E3779B97F4A7C15) + last * np.uint64(0xC2B2AE3D27D4EB4F)
    return (mixed >> np.uint64(32)).astype(np.uint32) | (first != 0)


def _signatures(batch: list[bytes], template: Hashes) -> NDArray[np.uint16]:
    pairs = np.frombuffer(b"".join(batch), dtype=np.uint32)
    starts = np.cumsum([0, *(len(row) // 4 for row in batch[:-1])])
    ignored = np.isin(pairs, template) * np.uint32(0xFFFFFFFF)
    mixed = pairs ^ pairs >> 15
    least = [np.minimum.reduceat(mixed * multiplier | ignored, starts) for multiplier in _MULTIPLIERS]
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
