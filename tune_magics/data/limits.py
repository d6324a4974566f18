"""Limits on the size of data. Each is far above real use, and makes a wrong file fail fast."""

from tune_magics import units
from tune_magics.errors import TuneError

ROW_CHARACTERS = 32_000_000
NESTING = 100
COLUMNS = 20_000
UNPACKED_BYTES = 20_000_000_000
ALIAS_RATIO = 100
ALIAS_CHARACTERS = 3_000_000
IMAGE_PIXELS = 80_000_000
IMAGE_BYTES = 100_000_000
IMAGE_ASPECT = 200
PACKING_RATIO = 500
PACKING_RATIO_FROM_BYTES = 100_000_000


def row_too_long(line: int) -> TuneError:
    return TuneError(
        f"The row at line {line:,} is longer than the limit of {ROW_CHARACTERS:,} characters.",
        "Check that this is the right file, and write it with one example on each line.",
    )


def nested_too_deeply(line: int) -> TuneError:
    return TuneError(
        f"The row at line {line:,} is nested deeper than the limit of {NESTING} levels.",
        "Remove that row, or store its deep part as text.",
    )


def too_many_columns() -> TuneError:
    return TuneError(
        f"The data has more than the limit of {COLUMNS:,} different columns.",
        "Give every row the same keys, such as prompt and response.",
    )


def is_too_deep(value: object, levels: int = NESTING) -> bool:
    level = [value]
    for _ in range(levels + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [part for item in containers for part in (item.values() if isinstance(item, dict) else item)]
    return True


def require_unpackable(packed_bytes: int, unpacked_bytes: int) -> None:
    limit = min(UNPACKED_BYTES, max(PACKING_RATIO_FROM_BYTES, PACKING_RATIO * packed_bytes))
    if unpacked_bytes > limit:
        raise TuneError(
            f"The file unpacks to more than {units.size(limit)}, the limit for a file of its size.",
            "If it really holds examples, unpack it yourself and pass the result.",
        )
