"""How a turn's text refers to an image, and where the bytes of each image are.

An image stands in the text as a mark that holds its digest and size. So digests, duplicates, templates and
prefix trees treat it as they treat words, and only its features need its pixels.
"""

import functools
import hashlib
import re
import threading
import weakref
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tune_magics.errors import TuneError
from tune_magics.scratch import make_scratch, remove_scratch

# As llama.cpp's own marker opens and closes, so that one chat template serves both. U+FDD2 is in no one's text.
MARK_START, MARK_END = "<__media", "__>"
IMAGE_SIGN = "\ufdd2"
MARK = re.compile(rf"{MARK_START}{IMAGE_SIGN}([a-p]{{24}})_(\d{{1,6}})x(\d{{1,6}}){MARK_END}")
IMAGES_FOLDER = "images"
# Letters alone, which no check takes for a number or a secret.
_HEX_TO_LETTERS = str.maketrans("0123456789", "ghijklmnop")


class Image(NamedTuple):
    digest: str
    width: int
    height: int
    """Both as the image is shown, after its EXIF rotation."""

    @property
    def mark(self) -> str:
        return f"{MARK_START}{IMAGE_SIGN}{self.digest}_{self.width}x{self.height}{MARK_END}"


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24].translate(_HEX_TO_LETTERS)


def images_in(text: str) -> list[Image]:
    return [Image(digest, int(width), int(height)) for digest, width, height in MARK.findall(text)]


def in_words(text: str) -> str:
    """For whatever can show or read only text."""
    return MARK.sub("[image] ", text).strip() if IMAGE_SIGN in text else text


class ImageFiles:
    """This process's way from a digest to a file: a job's own copy, or the file that was checked."""

    def __init__(self) -> None:
        self._originals: dict[str, Path] = {}
        self._folders: dict[Path, None] = {}
        self._holders, self._lock = Counter[Image](), threading.RLock()

    def add_file(self, image: Image, path: Path) -> None:
        self._originals[image.digest] = path.absolute()

    def add_bytes(self, image: Image, content: bytes) -> None:
        with self._lock:
            if not self._holders[image]:
                (self._scratch / image.digest).write_bytes(content)
            self._holders[image] += 1
            self.add_folder(self._scratch)

    def drop_bytes(self, image: Image) -> None:
        """Undo one `add_bytes`."""
        with self._lock:
            self._holders[image] -= 1
            if not self._holders[image]:
                del self._holders[image]
                (self._scratch / image.digest).unlink(missing_ok=True)

    def add_folder(self, folder: Path) -> None:
        self._folders[folder] = None

    def original(self, image: Image) -> Path | None:
        path = self._originals.get(image.digest)
        return path if path and path.exists() else None

    def path(self, image: Image) -> Path:
        copies = (folder / image.digest for folder in list(self._folders))
        if found := next(filter(Path.exists, copies), None) or self.original(image):
            return found
        raise TuneError(
            f"The image {self._originals.get(image.digest, image.digest)} is no longer there.",
            "Put it back. If it was removed from a run's images folder, train again with --fresh.",
        )

    def read(self, image: Image) -> bytes:
        content = (path := self.path(image)).read_bytes()
        if digest_of(content) != image.digest:
            raise TuneError(f"The image {path} has changed since it was checked.", "Run this again.")
        return content

    def copy(self, images: Iterable[Image], folder: Path) -> None:
        for image in images:
            if not (target := folder / image.digest).exists():
                folder.mkdir(exist_ok=True)
                partial = target.with_suffix(".part")
                partial.write_bytes(self.read(image))
                partial.replace(target)

    @functools.cached_property
    def _scratch(self) -> Path:
        folder = make_scratch()
        weakref.finalize(self, remove_scratch, folder)
        return folder


image_files = ImageFiles()
