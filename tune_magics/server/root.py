"""The server's root: the one place where a path from the browser becomes a path on disk."""

import os
from pathlib import Path, PurePosixPath

from jupyter_core.paths import is_hidden

from tune_magics.errors import TuneError


class NotFound(TuneError):
    """Missing, hidden and outside the root get one answer, which gives nothing away."""

    def __init__(self, kind: str, asked: str) -> None:
        super().__init__(
            f"There is no {kind} {asked!r} inside this server's root.",
            "Hidden files, and links that lead out of the root, are left alone.",
        )


class Root:
    def __init__(self, path: Path, allow_hidden: bool) -> None:
        self.path = path.resolve()
        self.allow_hidden = allow_hidden

    def admit(self, path: Path) -> Path | None:
        """Where `path` really is, if it exists and the browser may see it."""
        try:
            real = Path(os.path.realpath(path, strict=True))
            if real.is_relative_to(self.path) and (self.allow_hidden or not is_hidden(real, self.path)):
                return real
        except (OSError, ValueError):
            pass
        return None

    def locate(self, asked: str) -> Path | None:
        parts = PurePosixPath(asked.strip("/")).parts
        if any(part == ".." or (part.startswith(".") and not self.allow_hidden) for part in parts):
            return None
        return self.admit(self.path.joinpath(*parts))

    def file(self, asked: str) -> Path:
        """A regular file only: reading a pipe would never return."""
        if (path := self.locate(asked)) is None or not path.is_file():
            raise NotFound("file", asked)
        return path

    def folder(self, asked: str) -> Path:
        if (path := self.locate(asked)) is None or not path.is_dir():
            raise NotFound("folder", asked)
        return path

    def name(self, path: Path) -> str:
        """What Jupyter's contents API calls `path`."""
        return "/".join(path.relative_to(self.path).parts)
