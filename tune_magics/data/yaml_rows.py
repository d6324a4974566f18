"""Rows from a YAML list. Every scalar stays as typed: `no`, `007` and `1.10` are text."""

import json
from collections.abc import Iterator
from typing import Any

import yaml

from tune_magics.data import limits
from tune_magics.data.decoding import TextFile
from tune_magics.data.json_rows import as_row
from tune_magics.data.rows import BrokenRow, Row, Table
from tune_magics.data.sensitive import mask, quote
from tune_magics.errors import TuneError

_FIX = (
    'Start each row with "- ", indent its other keys by two spaces, and quote text that holds ": " or " #".'
)
_MOST_VALUES = 1_000_000  # Aliases can make a few lines stand for billions of values.


def read_yaml(file: TextFile) -> Table:
    return Table("YAML", _rows(file))


def _rows(file: TextFile) -> Iterator[Row]:
    try:
        with file.open() as stream:
            document = yaml.compose(stream, Loader=yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise TuneError(f"Not valid YAML at line {line}: {mask(str(error.problem))}.", _FIX) from None
    except (yaml.YAMLError, RecursionError):
        raise TuneError(
            "Not valid YAML: it holds control characters or is nested too deeply.", _FIX
        ) from None
    if not isinstance(document, yaml.SequenceNode):
        raise TuneError("The YAML is not a list of rows.", _FIX)
    for node in document.value:
        line = node.start_mark.line + 1
        try:
            yield as_row(line, _value(node, line, iter(range(_MOST_VALUES))))
        except BrokenRow as broken:
            yield Row(line, None, broken.flaw)


def _value(node: yaml.Node, line: int, allowance: Iterator[int], depth: int = 0, typed: bool = False) -> Any:
    """`typed` holds inside tool schemas and arguments, where 10 and "10" mean different things."""
    if depth > limits.NESTING:
        raise limits.nested_too_deeply(line)
    if next(allowance, None) is None:
        raise limits.row_too_long(line)
    if isinstance(node, yaml.ScalarNode):
        return _json_scalar(node.value) if typed and node.style is None else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, line, allowance, depth + 1, typed) for item in node.value]
    mapping = {}
    for key, item in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise BrokenRow("unreadable-row", "Text that starts with a bracket needs quotes.")
        if key.value in mapping:
            raise BrokenRow(
                "unreadable-row", f'The key {quote(key.value)} appears twice: a "- " may be missing.'
            )
        inside = typed or key.value in ("arguments", "parameters")
        mapping[key.value] = _value(item, line, allowance, depth + 1, inside)
    return mapping


def _json_scalar(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
