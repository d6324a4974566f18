"""The rows of an evaluation: what is asked, and what is expected."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tune_magics.records.examples import Conversation, Example, FillIn, Text, images_of, is_learned
from tune_magics.records.images import Image, in_words
from tune_magics.scoring.comparisons import final_answer

GENERAL_QUESTIONS = Path(__file__).with_name("general.json")
NEUTRAL_SYSTEM = "You are a helpful assistant."


@dataclass(frozen=True)
class Case:
    line: int
    file: str | None
    example: Example
    """What the worker is given. Its last turn is the expected one."""
    in_training: bool = False
    key_word: str = ""
    """For a general question: the word that a right answer holds."""

    @property
    def prompt(self) -> str:
        match self.example:
            case Text(text):
                return text
            case FillIn(prefix, _, suffix):
                return f"{prefix}…{suffix}"
            case Conversation(messages):
                return in_words(messages[-2]["content"])
            case _:
                return in_words(self.example.prompt[-1]["content"])

    @property
    def images(self) -> list[Image]:
        return images_of(self.example)

    @property
    def calls(self) -> list[dict[str, Any]]:
        if not isinstance(self.example, Conversation):
            return []
        return [call["function"] for call in self.example.messages[-1].get("tool_calls", [])]

    @property
    def expected(self) -> str | None:
        """None for plain text, a bare prompt and a tool call."""
        match self.example:
            case FillIn(middle=middle):
                return middle.strip()
            case Conversation(messages) if not self.calls:
                return final_answer(messages[-1]["content"])
        return None

    @property
    def shown_expected(self) -> str | None:
        return "\n".join(json.dumps(call, ensure_ascii=False) for call in self.calls) or self.expected


def cases_of(line: int, file: str | None, example: Example, in_training: bool) -> Iterator[Case]:
    """A conversation is asked for its last answer, and for each earlier one that calls a tool."""
    if isinstance(example, Conversation):
        for end, turn in enumerate(example.messages[:-1], 1):
            if "tool_calls" in turn and is_learned(turn):
                yield Case(line, file, Conversation(example.messages[:end], example.tools), in_training)
    yield Case(line, file, example, in_training)


def general_cases() -> list[Case]:
    """Everyday questions that have nothing to do with any task."""
    cases = []
    for line, (question, answer, word) in enumerate(
        json.loads(GENERAL_QUESTIONS.read_bytes())["questions"], 1
    ):
        turns = {"system": NEUTRAL_SYSTEM, "user": question, "assistant": answer}.items()
        cases.append(
            Case(line, None, Conversation([{"role": r, "content": text} for r, text in turns]), key_word=word)
        )
    return cases
