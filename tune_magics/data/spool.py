"""Lists that live on disk, so that memory does not grow with the size of the rows."""

import tempfile
import threading
import weakref
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import IO, TypeVar, overload

Item = TypeVar("Item")


class Spool:
    """An append-only list of byte strings in a temporary file that goes away with the object."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=1 << 16, prefix="tune-magics-")  # noqa: SIM115
        self._offsets = array("q", [0])
        self._at_end = True
        self._lock = threading.Lock()  # A panel may page through rows while a cell reads them.
        weakref.finalize(self, _discard, self._file)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def append(self, record: bytes) -> None:
        if not self._at_end:
            self._file.seek(self._offsets[-1])
            self._at_end = True
        self._offsets.append(self._offsets[-1] + self._file.write(record))

    def flush(self) -> None:
        self._file.flush()

    def __getitem__(self, index: int) -> bytes:
        start = self._offsets[index]
        with self._lock:
            self._at_end = False
            self._file.seek(start)
            return self._file.read(self._offsets[index + 1] - start)

    def __iter__(self) -> Iterator[bytes]:
        return map(self.__getitem__, range(len(self)))


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # Closing flushes, which fails again on a full disk.
        file.close()


class LazyList(Sequence[Item]):
    """A read-only list whose items are made when they are asked for."""

    def __init__(self, length: int, load: Callable[[int], Item]) -> None:
        self._indices = range(length)
        self._load = load

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...
    def __getitem__(self, index: int | slice) -> Item | list[Item]:
        if isinstance(index, slice):
            return [self._load(position) for position in self._indices[index]]
        return self._load(self._indices[index])

    def __iter__(self) -> Iterator[Item]:
        return map(self._load, self._indices)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | LazyList):
            return NotImplemented
        return len(self) == len(other) and all(a == b for a, b in zip(self, other, strict=True))

    def __repr__(self) -> str:
        return f"<{len(self):,} items>"
