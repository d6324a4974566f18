"""Rows from a YAML list. Every scalar stays as typed: `no`, `007` and `1.10` are text."""

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

from tune_magics.data import limits
from tune_magics.data.decoding import TextFile
from tune_magics.data.json_rows import as_row
from tune_magics.data.names import role_of
from tune_magics.data.rows import BrokenRow, Flaw, Row, Table
from tune_magics.data.sensitive import mask, quote
from tune_magics.errors import TuneError

_FIX = (
    'Start each row with "- ", indent its other keys by two spaces, and quote text that holds ": " or " #".'
)
_NODE_SIZE = (
    30  # Aliases can make a few lines stand for billions of values, so each counts towards the limit.
)
_SAID = ("prompt", "response", "reference", "chosen", "rejected", "label")
_COMMENT = re.compile(r"[ \t]+#(.?).*")


def read_yaml(file: TextFile) -> Table:
    return Table("YAML", _rows(file))


def _rows(file: TextFile) -> Iterator[Row]:
    text = "".join(file.lines())
    try:
        document = yaml.compose(text, Loader=yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise TuneError(f"Not valid YAML at line {line}: {mask(str(error.problem))}.", _FIX) from None
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError):
        raise TuneError(
            "Not valid YAML: it holds control characters or is nested too deeply.", _FIX
        ) from None
    if not isinstance(document, yaml.SequenceNode):
        raise TuneError("The YAML is not a list of rows.", _FIX)
    for node in document.value:
        reader = _RowReader(text, node.start_mark.line + 1)
        try:
            yield as_row(reader.line, reader.value(node), reader.flaw)
        except BrokenRow as broken:
            yield Row(reader.line, None, broken.flaw)


class _RowReader:
    def __init__(self, text: str, line: int) -> None:
        self.line = line
        self.flaw: Flaw | None = None
        self._text = text
        self._size = 0

    def value(self, node: yaml.Node, key: str = "", depth: int = 0, typed: bool = False) -> Any:
        """`typed` holds inside tool schemas and arguments, where 10 and "10" mean different things."""
        self._size += _NODE_SIZE + len(node.value)
        if self._size > limits.ROW_CHARACTERS:
            raise limits.row_too_long(self.line)
        if depth > limits.NESTING:
            raise limits.nested_too_deeply(self.line)
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else self._unquoted(node, key, typed)
        if depth == 1 and role_of(key) in _SAID and node.flow_style:  # type: ignore[attr-defined]
            as_typed = self._text[node.start_mark.index : node.end_mark.index]
            if not re.search(r"\b(role|from)[\"']?:", as_typed):
                return as_typed  # An answer such as [1, 2] or {"a": 1}.
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, key, depth + 1, typed) for item in node.value]
        mapping = {}
        for name, item in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise BrokenRow("unreadable-row", "Text that starts with a bracket needs quotes.")
            if name.value in mapping:
                raise BrokenRow(
                    "unreadable-row", f'The key {quote(name.value)} appears twice: a "- " may be missing.'
                )
            inside = typed or name.value in ("arguments", "parameters")
            mapping[name.value] = self.value(item, name.value, depth + 1, inside)
        return mapping

    def _unquoted(self, node: yaml.ScalarNode, key: str, typed: bool) -> Any:
        if typed:
            return _json_scalar(node.value)
        if node.value in ("null", "~") and role_of(key) not in _SAID:
            return None
        if comment := _COMMENT.match(self._text, node.end_mark.index):
            if comment[1].strip():  # "Issue #5" and "#fff" are text.
                return (node.value + comment[0]).strip()
            self.flaw = Flaw("repaired-row", f"{quote(comment[0].strip())} was taken for a comment.")
        return node.value


def _json_scalar(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
