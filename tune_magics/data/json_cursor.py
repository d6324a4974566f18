"""Step through a JSON text one value at a time, counting lines and getting past broken values."""

import json
import re
from typing import Any, TextIO

from tune_magics.data import limits
from tune_magics.data.json_values import LENIENT, STRICT, RepeatedKey, parse_loosely
from tune_magics.data.rows import Flaw
from tune_magics.data.sensitive import quote

_CHUNK = 1 << 15  # Small, because each JSONDecodeError counts the lines of the whole buffer.
_FILLER = re.compile(r"(?:[\s,\ufeff\x00\x1a\x1e]++|(?://|#)[^\n]*+|/\*.*?\*/)*+", re.DOTALL)
_FIRST_KEY = re.compile(r"""[\[\s]*\{\s*["'][^"'\n]{1,80}["']""")
_CUT_TOKEN = 12  # The longest token that fails where it starts when a buffer ends inside it.


class Cursor:
    def __init__(self, stream: TextIO) -> None:
        self.line = 1
        self._stream = stream
        self._text = ""
        self._at = 0
        self._indent: str | None = ""
        """What stands before the cursor on its line; None once that is more than white space."""

    def peek(self) -> str:
        """Skip white space, commas and comments, and give the next character, or "" at the end."""
        while True:
            end = _FILLER.match(self._text, self._at).end()  # type: ignore[union-attr]
            if end + 1 < len(self._text):
                break
            self._advance(max(self._at, self._text.rfind("\n", self._at, end)))
            if not self._read_more():
                end = _FILLER.match(self._text, self._at).end()  # type: ignore[union-attr]
                break
        self._advance(end)
        return self._text[end : end + 1]

    def step(self) -> None:
        self._advance(self._at + 1)

    def ahead(self, length: int) -> str:
        while len(self._text) - self._at < length and self._read_more():
            pass
        return self._text[self._at : self._at + length]

    def value(self) -> tuple[Any, Flaw | None]:
        """The value at the cursor, and what was wrong with it. A broken value is None, with a flaw."""
        decoder, flaw = STRICT, None
        while True:
            try:
                value, end = decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos + _CUT_TOKEN > len(self._text)
                if cut and self._read_more():
                    continue
                if decoder is STRICT and error.msg.startswith("Invalid control"):
                    decoder = LENIENT
                    flaw = Flaw("repaired-row", "A raw line break or control character is inside a string.")
                    continue
                return self._recover(self._explain(error))
            except RepeatedKey as error:
                return self._recover(f"The key {quote(error)} appears twice, with different values.")
            except ValueError:
                return self._recover("A number has thousands of digits.")
            except RecursionError:
                raise limits.nested_too_deeply(self.line) from None
            if end + _CUT_TOKEN > len(self._text) and isinstance(value, int | float) and self._read_more():
                continue
            self._require_within_limits(value, end)
            self._advance(end)
            return value, flaw

    def _require_within_limits(self, value: Any, end: int) -> None:
        if end - self._at > limits.ROW_CHARACTERS:
            raise limits.row_too_long(self.line)
        brackets = self._text.count("[", self._at, end) + self._text.count("{", self._at, end)
        if brackets > limits.NESTING and limits.is_too_deep(value):
            raise limits.nested_too_deeply(self.line)

    def _explain(self, error: json.JSONDecodeError) -> str:
        before = self._text[self._at : error.pos]
        line = self.line + before.count("\n")
        one_line_row = "\n" in before and len(before.partition("\n")[0].strip()) > 1
        if one_line_row or error.msg.startswith("Unterminated") or error.pos >= len(self._text):
            return "Not valid JSON: the row is cut off, or a quote or bracket is not closed."
        column = len(before.rpartition("\n")[2]) + 1
        place = f"character {column:,}" + (f" of line {line:,}" if line > self.line else "")
        return f"Not valid JSON at {place}: {error.msg.removesuffix(' at').lower()}."

    def _recover(self, reason: str) -> tuple[Any, Flaw | None]:
        """Move to where the next row seems to start, and see whether the text passed over can be mended."""
        opening = self.ahead(200)
        first_key = _FIRST_KEY.match(opening)
        opener = re.escape(opening[0]) if opening[0] in "[{" else r"[\[{]"
        if self._indent is not None:
            # A row that fills its line is followed by another; an indented one ends in lines of its own.
            spread = opening.partition("\n")[0].strip() in ("{", "[")
            start = rf"(?:{opener}|(?<=\n)\])" if spread or self._indent else r"[^\s}]"
            pattern = rf"\n[ \t\ufeff]{{0,{len(self._indent)}}}(?={start})"
            if spread:
                pattern += rf"|\n{self._indent}\}}, ?(?=\{{)"
        elif first_key:
            pattern = "(?=" + r"\s*".join(map(re.escape, first_key[0].replace("{", "{ ", 1).split())) + ")"
        else:
            pattern = r"\n"
        next_row = re.compile(pattern)
        while not (found := next_row.search(self._text, self._at + 1)) and self._read_more():
            pass
        end = found.end() if found else len(self._text)
        passed = self._text[self._at : end].rstrip().removesuffix(",")
        mended = parse_loosely(passed)
        if mended is None and not found and passed.endswith("]"):  # The bracket may be the enclosing list's.
            mended = parse_loosely(passed[:-1].rstrip().removesuffix(","))
            end = end if mended is None else self._at + len(passed) - 1
        self._advance(end)
        return (mended, None) if isinstance(mended, dict | list) else (None, Flaw("unreadable-row", reason))

    def _advance(self, end: int) -> None:
        if end == self._at:
            return
        if breaks := self._text.count("\n", self._at, end):
            self.line += breaks
            self._at, self._indent = self._text.rfind("\n", self._at, end) + 1, ""
        if self._indent is not None and end > self._at:
            passed = self._text[self._at : end]
            self._indent = None if passed.strip(" \t\ufeff") else self._indent + passed
        self._at = end

    def _read_more(self) -> bool:
        """Double what is held of the current value, so that parsing it again and again stays linear."""
        held = len(self._text) - self._at
        if held > limits.ROW_CHARACTERS:
            raise limits.row_too_long(self.line)
        more = self._stream.read(max(_CHUNK, held))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
