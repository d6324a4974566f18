"""An export's files: which are ours, whether they can still be handed out, and where a copy may go."""

import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path

from tune_magics.errors import TuneError
from tune_magics.records.provenance import LICENSE_FIELDS, Provenance
from tune_magics.store.files import checksum, write_atomically
from tune_magics.store.runs import ExportFolder

FILES_RECORD = "files.json"
"""Beside the bundle: the size, mtime_ns and, if it is small, SHA-256 of each file as the export wrote it."""
SMALL_BYTES = 10_000_000
COPY_MARKER = ".tune-export"
SCRATCH_PREFIX = ".tune-magics-"

WEIGHTS = (".gguf", ".safetensors")
SAMPLE_BYTES = 1 << 20


def file_names(bundle: Path) -> list[str]:
    """The bundle's files, leaving out any copy of an export that was put inside it."""
    copies = [marker.parent for marker in bundle.rglob(COPY_MARKER) if marker.parent != bundle]
    files = (path for path in bundle.rglob("*") if path.is_file() and path.name != COPY_MARKER)
    return sorted(
        path.relative_to(bundle).as_posix() for path in files if not any(map(path.is_relative_to, copies))
    )


def record_files(export: ExportFolder) -> None:
    record = {}
    for name in file_names(export.bundle):
        stat = (export.bundle / name).stat()
        digest = checksum(export.bundle / name) if stat.st_size < SMALL_BYTES else None
        record[name] = [stat.st_size, stat.st_mtime_ns, digest]
    write_atomically(export.path / FILES_RECORD, json.dumps(record, indent=1))


def has_record(export: ExportFolder) -> bool:
    """Whether it has a files.json. Exports of the first release do not."""
    return (export.path / FILES_RECORD).exists()


def recorded_sizes(export: ExportFolder) -> dict[str, int]:
    try:
        return {
            name: size for name, (size, *_) in json.loads((export.path / FILES_RECORD).read_bytes()).items()
        }
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def places_in(out: Path, export: ExportFolder) -> Iterator[Path]:
    """The folders that `--out` can mean, the best first."""
    yield out
    yield out / _identity(export)
    yield from (out / f"{_identity(export)} ({number})" for number in itertools.count(2))


def is_vacant(place: Path) -> bool:
    if not os.path.lexists(place):
        return True
    return place.is_dir() and all(path.name.startswith(SCRATCH_PREFIX) for path in place.iterdir())


def holds_export(place: Path, export: ExportFolder) -> bool:
    """Whether this is the export's bundle, or a copy of it, which may be edited or cut short."""
    if place.resolve() == export.bundle.resolve():
        return True
    marker = place / COPY_MARKER
    if not marker.is_file() or marker.read_bytes() != _identity(export).encode():
        return False
    # A run that is removed and trained again has the same id, but other weights and another time.
    copied, own = place / "provenance.json", export.bundle / "provenance.json"
    return not (copied.is_file() and own.is_file()) or copied.read_bytes() == own.read_bytes()


def claim(place: Path, export: ExportFolder) -> None:
    place.mkdir(parents=True, exist_ok=True)
    (place / COPY_MARKER).write_bytes(_identity(export).encode())


def _identity(export: ExportFolder) -> str:
    return f"{export.run.id}-{export.path.name}"


def flaw_of(export: ExportFolder) -> str | None:
    """What is wrong, as words that follow "The export". Edited texts and added files do not count."""
    if export.status != "succeeded" or not export.result_file.exists():
        return "did not finish"
    job, sizes = export.job, recorded_sizes(export)
    needed = [name for file in export.files for name in (file.name, file.mmproj) if name]
    needed += ["Modelfile"] * bool(job.quants) + ["merged/config.json"] * job.merged
    needed += [f"{export.run.provenance.name}-lora.gguf"] * job.lora
    needed += ["web/index.html", "web/model.json"] * job.web
    needed += [name for name in sizes if name.endswith(WEIGHTS) or name.startswith("merged/tokenizer")]
    for name in needed:
        path = export.bundle / name
        if not path.is_file():
            return f"has lost {name}"
        if name.endswith(WEIGHTS) and name in sizes and path.stat().st_size != sizes[name]:
            return f"has a changed {name}"
    if job.merged and not has_record(export) and _dropped_head(export):
        return "lacks the output layer that training used"
    return None


def _dropped_head(export: ExportFolder) -> bool:
    """The first release left the head out of a merged model whenever the config said that it was tied."""
    from tune_magics.base_models.download import folder_on_disk

    run = export.run
    try:
        source = run.weights if (run.weights / "config.json").exists() else folder_on_disk(run.job.model)
    except TuneError:
        return False  # Without its base, it could not be made again either.
    if source is None or _tensor_start(export.bundle / "merged", "lm_head.weight"):
        return False
    head = _tensor_start(source, "lm_head.weight")
    return head is not None and head != _tensor_start(source, "embed_tokens.weight")


def _tensor_start(folder: Path, ending: str) -> bytes | None:
    """The first bytes of a tensor."""
    for path in folder.glob("model*.safetensors"):
        with path.open("rb") as file:
            start = 8 + int.from_bytes(file.read(8), "little")
            try:
                header = json.loads(file.read(min(start, path.stat().st_size) - 8))
            except ValueError:
                continue
            for name, entry in header.items():
                if name.endswith(ending):
                    begin, end = entry["data_offsets"]
                    file.seek(start + begin)
                    return file.read(min(end - begin, SAMPLE_BYTES))
    return None


def lacks_license(folder: ExportFolder, known: Provenance) -> bool:
    own = folder.provenance
    return any(getattr(known, field) and not getattr(own, field) for field in LICENSE_FIELDS)
