"""What an export reads, checks for disk space, and hidden folders for unfinished files."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from tune_magics import units
from tune_magics.base_models.four_bit import is_four_bit
from tune_magics.errors import TuneError, writing_to
from tune_magics.records.export import Scores
from tune_magics.records.models import ChatFormat
from tune_magics.records.provenance import Provenance
from tune_magics.scratch import Scratch

MARGIN_BYTES = 32_000_000  # Vocabulary and headers.
MAKE_ROOM = "Free some space, ask for fewer types, or choose another disk with `--out FOLDER`."


@dataclass(frozen=True)
class TrainedModel:
    """Everything that an export reads."""

    base: Path
    """The base model's folder: config, safetensors and the original tokenizer files."""
    weights: Path
    """The tokenizer as training used it, with a PEFT adapter, a whole model or, for a plain model, neither."""
    reference: Path
    """The folder that `record_reference` wrote."""
    chat_format: ChatFormat
    provenance: Provenance
    license_files: tuple[Path, ...] = ()
    scores: tuple[Scores, ...] = ()
    mmproj: Path | None = None
    """The vision tower as a GGUF, once it is written."""

    @property
    def source(self) -> Path:
        """The folder of the whole model that is read."""
        return self.weights if (self.weights / "config.json").exists() else self.base

    @property
    def qlora(self) -> bool:
        """Whether it was recorded on a 4-bit copy of its base, which no export can equal."""
        return self.provenance.settings.get("tuning") == "qlora" and not is_four_bit(self.base)


class NoRoomError(TuneError):
    pass


def no_room(folder: Path) -> NoRoomError:
    return NoRoomError(f"The disk is full: could not write the export to {folder}.", MAKE_ROOM)


def require_space(folder: Path, size_bytes: float) -> None:
    free = shutil.disk_usage(folder).free
    if free < size_bytes + MARGIN_BYTES:
        raise NoRoomError(
            f"This export needs {units.size(size_bytes + MARGIN_BYTES)} in {folder}, "
            f"but only {units.size(free)} is free.",
            MAKE_ROOM,
        )


def place_for_scratch(folder: Path, output_bytes: float, scratch_bytes: float) -> Path:
    """Check that all fits. Intermediates go to the temporary disk if they can: `folder` may be on a drive."""
    temporary = Path(tempfile.gettempdir()).resolve()
    if (
        temporary.stat().st_dev != folder.stat().st_dev
        and not _in_memory(temporary)
        and shutil.disk_usage(temporary).free > scratch_bytes + MARGIN_BYTES
    ):
        require_space(folder, output_bytes)
        return temporary
    require_space(folder, output_bytes + scratch_bytes)
    return folder


def _in_memory(folder: Path) -> bool:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    return bool(mounts) and max(mounts, key=lambda mount: len(mount.mountpoint)).fstype in ("tmpfs", "ramfs")


@contextmanager
def work_folder(parent: Path) -> Iterator[Path]:
    """A hidden folder that is removed afterwards. Those that killed exports left here are removed first."""
    with writing_to(parent):
        parent.mkdir(parents=True, exist_ok=True)
        scratch = Scratch(parent)
    with scratch as folder:
        yield folder
