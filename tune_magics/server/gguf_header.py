"""Read the header of a GGUF file, and nothing else of it.

`gguf.GGUFReader` makes arrays for every token, which takes seconds on a large vocabulary, and it believes
whatever counts a damaged file gives. It also maps the file, so one that shrinks would take the server down.
"""

import struct
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from gguf.constants import GGUFValueType

from tune_magics.errors import TuneError

# Each is several times what the largest published models need.
MOST_HEADER_BYTES = 128_000_000
MOST_STRINGS = 4_000_000
MOST_KEYS = 5_000
MOST_TENSORS = 50_000
LONGEST_NAME = 1_000
MOST_DIMENSIONS = 8
DEEPEST_ARRAY = 4

ITEMS_KEPT = 8
TOKENS_KEY = "tokenizer.ggml.tokens"
NUMBER_CODES = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


@dataclass(frozen=True)
class Array:
    item_type: GGUFValueType
    length: int
    items: list[Any]
    """The first few; of the vocabulary, all."""


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: list[int]
    type: int
    offset: int


@dataclass
class Header:
    version: int
    metadata: dict[str, tuple[GGUFValueType, Any]] = field(default_factory=dict)
    """Strings stay bytes: a token need not be valid UTF-8."""
    tensors: list[Tensor] = field(default_factory=list)
    end: int = 0
    damage: str = ""
    """Why reading stopped early. What came before is kept."""


class _Damaged(Exception):
    pass


def read_header(file: BinaryIO) -> Header:
    start = file.read(8)
    if len(start) < 8 or start[:4] != b"GGUF":
        raise TuneError(
            "This is not a GGUF file: it does not start as one.",
            "If it is a Git LFS pointer or a download that failed, fetch it again.",
        )
    order = ">" if start[4:6] == b"\0\0" else "<"
    header = Header(version=struct.unpack(f"{order}I", start[4:])[0])
    if header.version not in (2, 3):
        raise TuneError(
            f"This file says that it is GGUF version {header.version}. Versions 2 and 3 can be shown.",
            "Convert the model again, or upgrade tune-magics.",
        )
    try:
        _Reader(file, order).fill(header)
    except _Damaged as damage:
        header.damage = str(damage)
    header.end = file.tell()
    return header


class _Reader:
    def __init__(self, file: BinaryIO, order: str) -> None:
        self._file = file
        self._order = order
        self._bytes_left = MOST_HEADER_BYTES
        self._strings_left = MOST_STRINGS
        self._length = struct.Struct(f"{order}Q")

    def fill(self, header: Header) -> None:
        tensors, keys = self._count("Q", MOST_TENSORS, "tensors"), self._count("Q", MOST_KEYS, "keys")
        for _ in range(keys):
            key, kind = self._name(), self._type()
            if key in header.metadata:
                raise _Damaged(f"it gives the key {key!r} twice")
            header.metadata[key] = kind, self._value(kind, keep_all=key == TOKENS_KEY)
        for _ in range(tensors):
            name = self._name()
            shape = [self._number("Q") for _ in range(self._count("I", MOST_DIMENSIONS, "dimensions"))]
            header.tensors.append(Tensor(name, shape, self._number("I"), self._number("Q")))

    def _take(self, size: int) -> bytes:
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise _Damaged("it claims to be longer than any real one")
        if len(taken := self._file.read(size)) < size:
            raise _Damaged("the file ends in the middle of it")
        return taken

    def _number(self, code: str) -> Any:
        return struct.unpack(self._order + code, self._take(struct.calcsize(self._order + code)))[0]

    def _count(self, code: str, most: int, noun: str) -> int:
        if (count := self._number(code)) > most:
            raise _Damaged(f"it claims {count:,} {noun}")
        return count

    def _name(self) -> str:
        return self._take(self._count("Q", LONGEST_NAME, "bytes for a name")).decode(errors="replace")

    def _string(self) -> bytes:
        return self._take(self._length.unpack(self._take(8))[0])

    def _type(self) -> GGUFValueType:
        code = self._number("I")
        try:
            return GGUFValueType(code)
        except ValueError:
            raise _Damaged(f"it has a value of the unknown type {code}") from None

    def _value(self, kind: GGUFValueType, keep_all: bool = False, depth: int = 0) -> Any:
        if kind == GGUFValueType.STRING:
            return self._string()
        if kind != GGUFValueType.ARRAY:
            return self._number(NUMBER_CODES[kind])
        if depth == DEEPEST_ARRAY:
            raise _Damaged("its arrays are nested too deeply")
        item_type = self._type()
        if code := NUMBER_CODES.get(item_type):
            length = self._number("Q")
            packed = self._take(length * struct.calcsize(self._order + code))
            first = struct.unpack_from(f"{self._order}{min(length, ITEMS_KEPT)}{code}", packed)
            return Array(item_type, length, list(first))
        if item_type == GGUFValueType.STRING:
            length = self._count("Q", self._strings_left, "strings")
            items = [self._string() for _ in range(length)]
        else:
            length = self._count("Q", min(self._strings_left, MOST_KEYS), "arrays")
            items = [self._value(item_type, depth=depth + 1) for _ in range(length)]
        self._strings_left -= length
        return Array(item_type, length, items if keep_all else items[:ITEMS_KEPT])
