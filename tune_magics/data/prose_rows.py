"""Rows from plain text and Markdown."""

import re
from collections.abc import Iterator

from tune_magics.data import limits
from tune_magics.data.decoding import TextFile
from tune_magics.data.rows import Row, Table

_SECTION_CHARACTERS = 4000  # About a thousand tokens, so that truncation seldom cuts a row.
_HEADING = re.compile(r"#{1,6} \S")
_FENCE = re.compile(r" {0,3}(`{3,}|~{3,})")
_FASTTEXT = re.compile(r"__label__(\S+)\s+(.*)")


def read_prose(file: TextFile, head: str, named_as_markdown: bool) -> Table:
    if _FASTTEXT.match(head):
        return Table("fastText", _labelled_lines(file))
    if named_as_markdown or _HEADING.match(head.lstrip()):
        return Table("Markdown, a row per section", _blocks(file, markdown=True))
    if re.search(r"\n[ \t]*\n", head.strip()):
        return Table("plain text, a row per paragraph", _blocks(file, markdown=False))
    lines = enumerate(file.lines(), 1)
    return Table(
        "plain text, a row per line", (_text_row(number, [line]) for number, line in lines if line.strip())
    )


def _text_row(line: int, lines: list[str]) -> Row:
    return Row(line, {"text": "".join(lines).rstrip()})


def _labelled_lines(file: TextFile) -> Iterator[Row]:
    for number, line in enumerate(file.lines(), 1):
        match = _FASTTEXT.match(line)
        yield Row(number, {"text": match[2] if match else line, "label": match[1] if match else None})


def _blocks(file: TextFile, markdown: bool) -> Iterator[Row]:
    """Paragraphs; or in Markdown sections, of which a long one ends at its next paragraph outside code."""
    block: list[str] = []
    start = length = 0
    fence, has_body, after_blank = "", False, False
    for number, line in enumerate(file.lines(), 1):
        is_blank = not line.strip()
        is_heading = markdown and not fence and bool(_HEADING.match(line))
        new_paragraph = after_blank and not is_blank and not fence
        if has_body and (is_heading or (new_paragraph and (not markdown or length > _SECTION_CHARACTERS))):
            yield _text_row(start, block)
            block, length, has_body = [], 0, False
        if markdown and (marker := _FENCE.match(line)):
            fence = marker[1] if not fence else "" if marker[1].startswith(fence) else fence
        if block or not is_blank:
            start = start if block else number
            block.append(line)
            if (length := length + len(line)) > limits.ROW_CHARACTERS:
                raise limits.row_too_long(start)
        has_body |= not is_blank and not is_heading
        after_blank = is_blank
    if block:
        yield _text_row(start, block)
