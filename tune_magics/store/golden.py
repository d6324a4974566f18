"""A golden set: conversations that a person has approved, in a plain JSONL file of messages."""

import json
from pathlib import Path

from tune_magics.errors import writing_to
from tune_magics.specs.base import Message
from tune_magics.store.files import replacing


def save_golden(path: Path, messages: list[Message]) -> int:
    """Add a conversation, in place of any other answer to the same question. Returns the number of rows."""
    with writing_to(path):
        path = path.resolve()
        lines = path.read_bytes().splitlines() if path.exists() else []
        kept = [line for line in lines if line.strip() and not _asks_the_same(line, messages)]
        kept.append(json.dumps({"messages": messages}, ensure_ascii=False).encode(errors="replace"))
        with replacing(path) as scratch:
            scratch.write_bytes(b"\n".join([*kept, b""]))
            if path.exists():
                scratch.chmod(path.stat().st_mode)
    return len(kept)


def _asks_the_same(line: bytes, messages: list[Message]) -> bool:
    try:
        return bool(json.loads(line)["messages"][:-1] == messages[:-1])
    except (ValueError, KeyError, TypeError):
        return False  # A line of the user's own, which stays as it is.
