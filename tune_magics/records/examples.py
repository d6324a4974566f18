"""The six kinds of example, their dict form, and the file in which a job keeps them."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tune_magics.records.images import IMAGES_FOLDER, MARK_START, Image, image_files, images_in

Message = dict[str, Any]
"""One turn, as chat templates take it: `role`, a string `content`, and perhaps `reasoning_content`,
`tool_calls`, `tool_call_id` or `name`. An answer with `"weight": 0` is context, and gets no loss.
A user's `content` may hold the marks of images; see records/images.py."""

Tools = list[dict[str, Any]]

ExampleKind = Literal["conversation", "text", "fill-in", "preference", "feedback", "prompt"]

LossOn = Literal["answers", "last", "all"]
"""Which tokens of a conversation are trained: those of every answer, of the last one, or the prompts' too."""


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: list[Message]
    tools: Tools | None = None


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class FillIn:
    prefix: str
    middle: str
    suffix: str


@dataclass(frozen=True, slots=True)
class Preference:
    prompt: list[Message]
    chosen: list[Message]
    rejected: list[Message]
    tools: Tools | None = None


@dataclass(frozen=True, slots=True)
class Feedback:
    prompt: list[Message]
    completion: list[Message]
    label: bool
    """True for a good answer."""
    tools: Tools | None = None


@dataclass(frozen=True, slots=True)
class Prompt:
    prompt: list[Message]
    reference: str | None = None
    tools: Tools | None = None


Example = Conversation | Text | FillIn | Preference | Feedback | Prompt

SftExample = Conversation | Text | FillIn
"""The kinds that can be turned into tokens as they are."""


class Located(NamedTuple):
    line: int
    file: str | None
    """Set when the data came from several files."""
    example: Example


def as_dict(example: Example) -> dict[str, Any]:
    """TRL's form of an example. Digests and cache keys hash it, so the fields' names and order must stay."""
    return {name: value for name in example.__match_args__ if (value := getattr(example, name)) is not None}


def from_dict(fields: dict[str, Any]) -> Example:
    """The inverse of `as_dict`. Fields that a later release may add are ignored."""
    tools = fields.get("tools")
    match fields:
        case {"messages": messages}:
            return Conversation(messages, tools)
        case {"text": text}:
            return Text(text)
        case {"prefix": prefix, "middle": middle, "suffix": suffix}:
            return FillIn(prefix, middle, suffix)
        case {"prompt": prompt, "chosen": chosen, "rejected": rejected}:
            return Preference(prompt, chosen, rejected, tools)
        case {"prompt": prompt, "completion": completion, "label": label}:
            return Feedback(prompt, completion, label, tools)
    return Prompt(fields["prompt"], fields.get("reference"), tools)


def tools_of(example: Example) -> Tools | None:
    return None if isinstance(example, Text | FillIn) else example.tools


def turns_of(example: Example) -> list[Message]:
    """A whole conversation, or the prompt of an example that keeps its answers apart."""
    match example:
        case Text() | FillIn():
            return []
        case Conversation(messages):
            return messages
        case _:
            return example.prompt


def all_turns(example: Example) -> list[Message]:
    match example:
        case Preference(prompt, chosen, rejected):
            return [*prompt, *chosen, *rejected]
        case Feedback(prompt, completion):
            return [*prompt, *completion]
    return turns_of(example)


def images_of(example: Example) -> list[Image]:
    return [image for turn in turns_of(example) for image in images_in(turn["content"])]


def is_learned(turn: Message) -> bool:
    return turn["role"] == "assistant" and turn.get("weight") != 0


def is_bare_prompt(example: Example) -> bool:
    return isinstance(example, Prompt) and example.reference is None


def per_answer(example: Example) -> list[SftExample]:
    """One example for each answer, the chosen one first. A bare prompt gets a placeholder answer."""
    match example:
        case Preference(prompt, chosen, rejected, tools):
            return [Conversation(prompt + chosen, tools), Conversation(prompt + rejected, tools)]
        case Feedback(prompt, completion, _, tools):
            return [Conversation(prompt + completion, tools)]
        case Prompt(prompt, reference, tools):
            return [Conversation([*prompt, {"role": "assistant", "content": reference or "?"}], tools)]
        case _:
            return [example]


def sft_example(example: Example) -> SftExample | None:
    """What supervised training learns from an example, if anything."""
    match example:
        case Feedback(label=False) | Prompt(reference=None):
            return None
    return per_answer(example)[0]


def write_examples(
    path: Path, examples: Iterable[Located], columns: Iterable[dict[str, Any]] | None = None
) -> None:
    """`columns` are each example's cells as its source has them."""
    extras: Iterable[dict[str, Any]] = (
        repeat({}) if columns is None else ({"columns": cells} for cells in columns)
    )
    with path.open("w", encoding="utf-8") as lines:
        for (line, file, example), extra in zip(examples, extras, strict=False):
            lines.write(json.dumps({"line": line, "file": file, "example": as_dict(example)} | extra) + "\n")


def keep_images(path: Path) -> None:
    """Copy the images of a file of examples beside it, so that its job needs none of the user's files."""
    with path.open(encoding="utf-8") as lines:
        marked = (from_dict(json.loads(line)["example"]) for line in lines if MARK_START in line)
        image_files.copy(chain.from_iterable(map(images_of, marked)), path.with_name(IMAGES_FOLDER))


def read_examples(path: Path) -> Iterator[Located]:
    if (images := path.with_name(IMAGES_FOLDER)).is_dir():
        image_files.add_folder(images)
    with path.open(encoding="utf-8") as lines:
        for stored in map(json.loads, lines):
            yield Located(stored["line"], stored["file"], from_dict(stored["example"]))


def read_columns(path: Path) -> Iterator[dict[str, Any]]:
    with path.open(encoding="utf-8") as lines:
        yield from (json.loads(line).get("columns", {}) for line in lines)
