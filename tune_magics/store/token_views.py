"""Rows in tokens, stored so that a kernel without a tokenizer can page through them."""

import json
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tune_magics.specs.tokens import TokenView


def write_views(path: Path, rows: Iterable[list[dict[str, Any]]]) -> None:
    offsets = array("q")
    with path.open("wb") as lines:
        for views in rows:
            offsets.append(lines.tell())
            lines.write(json.dumps(views).encode() + b"\n")
    path.with_suffix(".offsets").write_bytes(offsets.tobytes())


def read_views(path: Path, row: int) -> list[TokenView]:
    offset = array("q")
    with path.with_suffix(".offsets").open("rb") as offsets, path.open("rb") as lines:
        offsets.seek(row * offset.itemsize)
        offset.fromfile(offsets, 1)
        lines.seek(offset[0])
        return [TokenView(**view) for view in json.loads(lines.readline())]
