"""Writes that happen whole or not at all, and checksums that show whether a folder is whole."""

import hashlib
import json
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL = re.compile(r"\.[^/]+\.[0-9a-f]{1,8}\.(?:partial|previous)")

CHECKSUMS_FILE = "checksums.json"


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A path on the same disk, whose file or folder is removed afterwards."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield scratch
    finally:
        remove(scratch)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of the file or folder `path` if the block succeeds."""
    with scratch_beside(path) as scratch:
        previous = scratch.with_suffix(".previous")
        yield scratch
        if scratch.is_dir() and path.is_dir():
            path.rename(previous)
        scratch.replace(path)
        remove(previous)


def write_atomically(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(text.encode())


def copy_atomically(source: Path, target: Path) -> None:
    with replacing(target) as scratch:
        shutil.copyfile(source, scratch)


def partial_writes(folder: Path) -> list[Path]:
    return [path for path in folder.glob(".*") if PARTIAL.fullmatch(path.name)]


def remove_partial_writes(folder: Path, name: str = "") -> None:
    """Clear what a killed process left. Only the one writer of the folder, or of `name` in it, may call this."""
    for path in partial_writes(folder):
        if path.name.startswith(f".{name}"):
            remove(path)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def write_checksums(folder: Path, checksums: dict[str, str] | None = None) -> None:
    """For a copy, pass the originals' `checksums`, so that a bad copy is found out."""
    text = json.dumps(checksums_of(folder) if checksums is None else checksums)
    write_atomically(folder / CHECKSUMS_FILE, text)


def is_intact(folder: Path) -> bool:
    try:
        listed = json.loads((folder / CHECKSUMS_FILE).read_bytes())
        # A file that was added since, such as a note or .DS_Store, damages nothing.
        return bool(listed) and all(checksum(folder / name) == digest for name, digest in listed.items())
    except (OSError, ValueError, AttributeError):
        return False


def checksums_of(folder: Path) -> dict[str, str]:
    files = (path for path in folder.rglob("*") if path.is_file() and path != folder / CHECKSUMS_FILE)
    return {path.relative_to(folder).as_posix(): checksum(path) for path in files}


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
