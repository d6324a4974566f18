"""Pick the files to read among those of a folder or a hub dataset."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from tune_magics.data.rows import Flaw, Request, listed
from tune_magics.errors import TuneError

DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet", ".arrow")
PROSE_SUFFIXES = (".txt", ".md", ".markdown")

_SPLIT_NAME = re.compile(r"(?i)(?<![a-z])(train|test|validation|valid|val|dev|eval)(?:ing)?(?![a-z])")
_ABOUT_THE_DATA = re.compile(
    r"(?i)(?:.*/)?(?:(?:readme|licen[cs]e)(?:\.\w+)?|(?:dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow)"
)


def data_files(names: Sequence[str]) -> list[str]:
    """The files of rows; or, where there are none, the documents."""
    for suffixes in (DATA_SUFFIXES, PROSE_SUFFIXES):
        if matches := [
            name for name in names if _ends_in(name, suffixes) and not _ABOUT_THE_DATA.fullmatch(name)
        ]:
            return sorted(matches)
    return []


def files_by_split(names: Sequence[str]) -> dict[str, list[str]]:
    splits = defaultdict(list)
    for name in names:
        splits[match[1].lower() if (match := _SPLIT_NAME.search(name)) else "train"].append(name)
    return dict(splits)


def folder_files(folder: Path, request: Request) -> dict[str, Path]:
    """Where files are named after splits, only those of one split: test rows must not be trained on."""
    everything = {path.relative_to(folder).as_posix(): path for path in _walk(folder)}
    names = data_files(list(everything))
    if not names:
        raise TuneError(
            f"The folder {folder} holds no data files.",
            f"Their names end in {', '.join(DATA_SUFFIXES + PROSE_SUFFIXES)}. Name others with a pattern.",
        )
    if others := sorted(name for name in everything.keys() - names if not _ABOUT_THE_DATA.fullmatch(name)):
        request.remarks.append(Flaw("unread-part", f"Not read: {listed(others, 5)}."))
    splits = files_by_split(names)
    if request.split or ("train" in splits and _ends_in(names[0], DATA_SUFFIXES)):
        names = splits[request.choose_part(list(splits), "split")]
        request.split = None  # It has chosen files, so it names no sheet inside them.
    return {name: everything[name] for name in names}


def _ends_in(name: str, suffixes: tuple[str, ...]) -> bool:
    return name.lower().removesuffix(".gz").endswith(suffixes)


def _walk(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.name.startswith((".", "~$", "__MACOSX", "tune-runs")):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink():
            yield from _walk(path)
