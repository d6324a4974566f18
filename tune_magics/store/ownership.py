"""Which files in a job's folder are ours. Anything else was put there by a person, and is never deleted."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tune_magics.store.files import PARTIAL, checksum, remove, replacing

_MODEL_FILE = (
    r"(adapter_)?(config\.json|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?)|generation_config\.json"
    r"|tokenizer(\.json|\.model|_config\.json)|(special_tokens_map|added_tokens|vocab)\.json|(merges|vocab)\.txt"
    r"|(pre)?processor_config\.json|chat_template\.jinja|(configuration|modeling|tokenization)_\w+\.py|(checksums|validation)\.json"
    r"|(optimizer|scheduler|scaler)\.pt|rng_state(_\d+)?\.pth|trainer_state\.json|training_args\.bin|\.tmp\w{6}"
)
_JOB_FILE = (
    r"(job|result|summary|files|label|chat_format|provenance|metrics|away|given_up)\.json|(worker|start|reference|exports/\.start)\.lock|worker\.log|stop|last_used"
    r"|(events|closing|train|val|rows|general|answers|partial|given|attempts)\.jsonl"
    r"|images/[a-p]{24}(\.part)?|features/[a-p]{24}-\w+\.safetensors"
    r"|reference/reference\.(json|safetensors)|\.ranks/\d+\.json|tensorboard/(.*/)?events\.out\.tfevents\.[^/]+"
    rf"|(adapter|best|start|checkpoints/checkpoint-\d+)/({_MODEL_FILE})"
)
# Jupyter and file managers leave these wherever someone has looked.
_LITTER = r"\.ipynb_checkpoints/.*|\.DS_Store|Thumbs\.db|desktop\.ini"
_OURS = re.compile(
    rf"(exports/[^/]+/)?({_JOB_FILE})|(.*/)?({_LITTER}|({PARTIAL.pattern}|\.tune-(magics|export)-[\w-]+)(/.*)?)"
)
# What an export holds that neither its files.json nor its SHA256SUMS lists, if it has one at all.
_UNLISTED = re.compile(
    rf"SHA256SUMS|provenance\.json|[^/]+-lora\.gguf|merged/({_MODEL_FILE}|README\.md|provenance\.json)"
)
_IN_BUNDLE = re.compile(r"((?:exports/[^/]+/)?bundle)(?:/(.+))?")


def is_job_file(path: Path) -> bool:
    """Whether a run or another job depends on this file."""
    return (path.parent / "job.json").exists() and bool(_OURS.fullmatch(path.name))


def foreign_files(folder: Path, part: str = "") -> list[Path]:
    """The files in a job's folder, or in one `part` of it, that someone added, renamed or edited."""
    return [path for path in _files(folder / part) if not _is_ours(folder, path)]


def remove_own(folder: Path, part: str) -> None:
    """Delete a part of a job's folder, except what a person put there."""
    if not (foreign := set(foreign_files(folder, part))):
        remove(folder / part)
        return
    for path in set(_files(folder / part)) - foreign:
        path.unlink(missing_ok=True)


@contextmanager
def replacing_own(folder: Path, part: str) -> Iterator[Path]:
    """As `replacing`, for a part of a job's folder. What a person put there is carried over."""
    with replacing(folder / part) as scratch:
        yield scratch
        for path in foreign_files(folder, part):
            if not os.path.lexists(copy := scratch / path.relative_to(folder / part)):
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path, copy, follow_symlinks=False)


def _files(folder: Path) -> Iterator[Path]:
    """A link counts as a file, and is not followed."""
    for top, folders, files in os.walk(folder):
        yield from (Path(top, name) for name in files)
        yield from (path for name in folders if (path := Path(top, name)).is_symlink())


def _is_ours(folder: Path, path: Path) -> bool:
    name = path.relative_to(folder).as_posix()
    if _OURS.fullmatch(name):
        return True
    match = _IN_BUNDLE.fullmatch(name)
    # A bundle that is a link was written to another disk, where it stays.
    return bool(match and (not match[2] or _is_as_exported(folder / match[1], match[2])))


def _is_as_exported(bundle: Path, name: str) -> bool:
    listed, digests = None, {}
    with suppress(OSError, ValueError):
        listed = json.loads(bundle.with_name("files.json").read_bytes())
    with suppress(OSError, ValueError):
        lines = (bundle / "SHA256SUMS").read_text("utf-8").splitlines()
        digests = {file: digest for digest, file in (line.split("  ", 1) for line in lines)}
    path = bundle / name
    if path.is_symlink() or (listed is not None and name not in listed):
        return False
    if listed is None:
        return checksum(path) == digests[name] if name in digests else bool(_UNLISTED.fullmatch(name))
    size, modified, digest = listed[name]
    if path.stat().st_size != size:
        return False
    if digest is None and path.stat().st_mtime_ns != modified:  # As after a copy of TUNE_HOME.
        digest = digests.get(name)
    return digest is None or checksum(path) == digest
