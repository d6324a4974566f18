"""Rows from a folder that has only images: a folder for each label, or a caption beside each image."""

import posixpath
from collections.abc import Iterator, Mapping
from pathlib import Path

from tune_magics.data.images import IMAGE_SUFFIXES
from tune_magics.data.readers.folders import choose_split, data_files, split_named
from tune_magics.data.readers.text import text_file
from tune_magics.data.rows import Request, Row, Table


def image_folder(files: Mapping[str, Path], request: Request) -> Table | None:
    """None if the folder has no images, or has rows or documents of its own."""
    images = sorted(name for name in files if name.lower().endswith(IMAGE_SUFFIXES))
    captions = {posixpath.splitext(name)[0] + ".txt" for name in images}.intersection(files)
    if not images or not captions.issuperset(data_files(list(files))):
        return None
    # Among vehicles, train is a label. So every folder must name a split.
    splits = {name: split_named(name.partition("/")[0]) for name in images}
    depth = int(all(splits.values()))
    if depth:
        by_split = {
            str(split): [name for name in images if splits[name] == split] for split in set(splits.values())
        }
        images = choose_split(by_split, request.split or "", request)
        request.split_was_used = True
    folders = {name: "/".join(name.split("/")[depth:-1]) for name in images}
    has_labels = not captions and len(set(folders.values())) > 1
    shared = posixpath.commonpath(folders.values())

    def rows() -> Iterator[Row]:
        for number, name in enumerate(images, 1):
            cells = {"image": name}
            if captions:
                caption = files.get(posixpath.splitext(name)[0] + ".txt")
                cells["caption"] = (
                    "".join(text_file(caption, request.encoding).lines()).strip() if caption else ""
                )
            elif has_labels:
                cells["label"] = folders[name].removeprefix(shared).strip("/")
            yield Row(number, cells)

    return Table(
        "images" + (" with captions" if captions else ", a folder for each label" * has_labels), rows()
    )
