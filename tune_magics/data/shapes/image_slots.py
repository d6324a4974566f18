"""Put a row's images in their places among its turns.

Until an image is checked, it stands in the text as a slot that holds its path, URL or data. An empty slot is
filled from the row's column of images.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

from tune_magics.data.images import IMAGE_SUFFIXES, is_embedded, is_url
from tune_magics.data.rows import BrokenRow
from tune_magics.data.shapes.json_values import is_blank, unpacked
from tune_magics.records.examples import Example, Message, all_turns
from tune_magics.records.images import Image

EDGE = "\ufdd3"  # A Unicode noncharacter.
_SLOT = re.compile(f"{EDGE}([^{EDGE}]*){EDGE}")
_PLACEHOLDER = re.compile(f"{EDGE}{EDGE}|<image>")
_HOLDERS = ("bytes", "base64", "data", "image", "image_url", "url", "path", "source", "file_uri", "fileUri")


def slot(reference: str = "") -> str:
    return f"{EDGE}{reference}{EDGE}"


def references(value: Any) -> Iterator[str]:
    """The images in a cell or a part, however they are wrapped."""
    value = unpacked(value)
    if isinstance(value, list):
        for item in value:
            yield from references(item)
    elif isinstance(value, dict):
        yield from references(next((value[key] for key in _HOLDERS if not is_blank(value.get(key))), None))
    elif not is_blank(value):
        yield str(value)


def names_images(value: Any) -> bool:
    """Addresses do not count: many tables of text have a column of them."""
    found = list(references(value))
    return bool(found) and all(
        is_embedded(text) or (text.strip().lower().endswith(IMAGE_SUFFIXES) and not is_url(text))
        for text in found
    )


def with_column(turns: list[Message], cell: Any) -> list[Message]:
    """Without placeholders, the images open the first question. Without that, they are the question."""
    images = list(references(cell))
    asking = [turn for turn in turns if turn["role"] == "user"]
    places = sum(len(_PLACEHOLDER.findall(turn["content"])) for turn in asking)
    if places and places != len(images):
        raise BrokenRow(
            "missing-image", f"The prompt has places for {places} of them, and the row {len(images)}."
        )
    if places:
        waiting = iter(images)
        for turn in asking:
            turn["content"] = _PLACEHOLDER.sub(lambda _: slot(next(waiting)), turn["content"])
    elif images and asking:
        asking[0]["content"] = "".join(map(slot, images)) + asking[0]["content"]
    elif images:
        turns.insert(
            len(turns) and turns[0]["role"] == "system",
            {"role": "user", "content": "".join(map(slot, images))},
        )
    return turns


def fill_slots(example: Example, load: Callable[[str], Image]) -> None:
    def mark(found: re.Match[str]) -> str:
        if not found[1]:
            raise BrokenRow("missing-image", "A turn has a place for an image, and the row has none.")
        return load(found[1]).mark

    for turn in all_turns(example):
        if EDGE in turn["content"]:
            if turn["role"] != "user":
                raise BrokenRow("not-text", f"The {turn['role']} turn has an image. Only a user's can.")
            turn["content"] = _SLOT.sub(mark, turn["content"])
