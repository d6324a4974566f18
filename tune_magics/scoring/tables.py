"""Write scored rows to a file."""

import csv
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tune_magics.errors import TuneError

FORMULA_OPENERS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def require_table_name(path: Path) -> None:
    if path.suffix.lower() not in (".csv", ".jsonl"):
        raise TuneError(f"It is not clear how to write {path.name}.", "End the name in .csv or .jsonl.")


def write_table(rows: Sequence[Mapping[str, Any]], path: Path, as_csv: bool) -> None:
    if not as_csv:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        return
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # The mark tells Excel that it is UTF-8.
        # With every text in quotes, a spreadsheet that splits at semicolons cannot start a new cell inside one.
        writer = csv.DictWriter(file, list(rows[0]), quoting=csv.QUOTE_NONNUMERIC)
        writer.writeheader()
        writer.writerows({column: _inert(cell) for column, cell in row.items()} for row in rows)


def _inert(cell: Any) -> Any:
    opens_formula = isinstance(cell, str) and (
        cell.lstrip().startswith(FORMULA_OPENERS) or cell[:1] in ("\t", "\r")
    )
    return f"'{cell}" if opens_formula else cell
