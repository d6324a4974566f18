"""A few numbers for each example, from which duplicates, conflicts, overlap and splits are worked out."""

from array import array
from hashlib import sha256
from typing import NamedTuple
from unicodedata import normalize
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from tune_magics.specs.base import Example, Message

Indices = NDArray[np.intp]


class Texts(NamedTuple):
    """An example's text, divided by the part that it plays."""

    setting: str
    """The system prompt and tools, which most rows share."""
    asked: list[str]
    between: list[str]
    """Whatever else comes before the answer."""
    answer: str

    @property
    def body(self) -> str:
        return "\n".join([*self.asked, *self.between, self.answer])


def texts_of(example: Example) -> Texts:
    if "text" in example:
        return Texts("", [example["text"]], [], "")
    if "middle" in example:
        return Texts("", [example["prefix"], example["suffix"]], [], example["middle"])
    setting, asked, between = str(example.get("tools", "")), [], []
    for turn in example["messages"][:-1] if "messages" in example else example["prompt"]:
        if turn["role"] == "user":
            asked.append(turn["content"])
        elif turn["role"] == "system":
            setting += "\n" + turn["content"]
        else:
            between.append(_said([turn]))
    if "messages" in example:
        answer = _said(example["messages"][-1:])
    elif "chosen" in example:  # One prompt may have many pairs: only the same pair reversed is a conflict.
        answer = _said(example["chosen"])
        between += sorted([answer, _said(example["rejected"])])
    elif "completion" in example:
        answer = str(example["label"])
        between.append(_said(example["completion"]))
    else:
        answer = example.get("reference", "")
    return Texts(setting, asked, between, answer)


def _said(turns: list[Message]) -> str:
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
