"""Where a chat template puts each message, learnt by showing it conversations of markers."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from tune_magics.specs.base import Message

Render = Callable[[Sequence[Message]], str | None]
Trim = Literal["nothing", "newlines", "spaces"]

_STRIPPED: dict[Trim, str | None] = {"nothing": "", "newlines": "\n", "spaces": None}
_SYSTEM_MARKER = "zQxSystemxQz"
_MARKERS = re.compile(r"(zQx(?:System|Turn\d+)xQz)")


@dataclass(frozen=True)
class Slot:
    """The place of a message's text, and what the template trims from each of its ends."""

    is_system: bool
    left: Trim
    right: Trim

    def fill(self, text: str) -> str:
        return text.lstrip(_STRIPPED[self.left]).rstrip(_STRIPPED[self.right])


Stretch = tuple[str | Slot, ...]
"""The prompt from the end of one message's text to the end of the next one's."""


@dataclass(frozen=True)
class Layout:
    """A prompt is one stretch for each message, then the cue."""

    only_question: Stretch
    first_question: Stretch
    middle_question: Stretch
    last_question: Stretch
    answer: Stretch
    greeting: Stretch | None
    """An answer that opens the conversation. None where the template refuses one."""
    cue: Stretch
    """What follows the last question and asks the model to speak."""

    @property
    def stretches(self) -> list[Stretch]:
        return [stretch for stretch in vars(self).values() if stretch]

    def render(self, messages: Sequence[Message]) -> str:
        """What the Go template makes of alternating turns that end in a question."""
        system = messages[0]["content"] if messages[0]["role"] == "system" else ""
        turns = [message for message in messages if message["role"] != "system"]
        parts = []
        for index, turn in enumerate(turns):
            is_last = index == len(turns) - 1
            if turn["role"] == "assistant":
                stretch = self.answer if index else self.greeting or ()
            elif index:
                stretch = self.last_question if is_last else self.middle_question
            else:
                stretch = self.only_question if is_last else self.first_question
            parts.append(_fill(stretch, system, turn["content"]))
        return "".join(parts) + _fill(self.cue, system, "")


def conversation(system: str | None, *turns: str) -> list[Message]:
    """Alternating turns, of which the last is the user's."""
    messages = [
        {"role": "user" if (len(turns) - index) % 2 else "assistant", "content": text}
        for index, text in enumerate(turns)
    ]
    return messages if system is None else [{"role": "system", "content": system}, *messages]


def learn_layout(render: Render, with_system: bool) -> Layout | None:
    """None where the template refuses these conversations, or drops, repeats or reorders their turns."""
    single, greeted, long = (_probe(render, with_system, turn_count) for turn_count in (1, 2, 5))
    if single is None or long is None:
        return None
    return Layout(
        only_question=single[0],
        first_question=long[0],
        answer=long[1],
        middle_question=long[2],
        last_question=long[4],
        greeting=greeted[0] if greeted else None,
        cue=single[1],
    )


def _probe(render: Render, with_system: bool, turn_count: int) -> list[Stretch] | None:
    """One stretch for each turn, then the cue."""
    markers = [f"zQxTurn{index}xQz" for index in range(turn_count)]
    messages = conversation(_SYSTEM_MARKER if with_system else None, *markers)
    prompt = render(messages)
    if prompt is None or [m for m in _MARKERS.findall(prompt) if m != _SYSTEM_MARKER] != markers:
        return None

    def trim(marker: str, padded: str) -> Trim:
        def ignores(pad: str) -> bool:
            text = padded.format(pad=pad, text=marker)
            return (
                render([m | {"content": text} if m["content"] == marker else m for m in messages]) == prompt
            )

        return "spaces" if ignores(" ") else "newlines" if ignores("\n") else "nothing"

    stretches: list[list[str | Slot]] = [[]]
    for part in filter(None, _MARKERS.split(prompt)):
        if _MARKERS.fullmatch(part):
            slot = Slot(part == _SYSTEM_MARKER, trim(part, "{pad}{text}"), trim(part, "{text}{pad}"))
            stretches[-1].append(slot)
            if not slot.is_system:
                stretches.append([])
        else:
            stretches[-1].append(part)
    return [tuple(stretch) for stretch in stretches]


def _fill(stretch: Stretch, system: str, content: str) -> str:
    return "".join(
        piece if isinstance(piece, str) else piece.fill(system if piece.is_system else content)
        for piece in stretch
    )
