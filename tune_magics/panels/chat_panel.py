"""Answers as they stream into a cell's output."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from tune_magics import units
from tune_magics.panels.display import Slot, display_mode
from tune_magics.panels.markup import present, printable
from tune_magics.specs.resident import Answered

SECONDS_BETWEEN_UPDATES = 0.08
WHY_IT_ENDED = {
    "max_tokens": "The answer was cut off at --max-tokens.",
    "context": "The answer was cut off because the context is full. Start over with --reset, or raise --context.",
    "cancelled": "Stopped.",
}


@dataclass(eq=False)
class Answer:
    text: str = ""
    end: Answered | None = None
    error: str = ""

    @property
    def warning(self) -> str:
        return self.error or (WHY_IT_ENDED.get(self.end.reason, "") if self.end else "")

    @property
    def speed(self) -> str:
        return (
            f"{units.count(self.end.tokens, 'token')} in {self.end.seconds:.1f} s"
            if self.end and self.end.tokens
            else ""
        )


@dataclass(eq=False)
class Exchange:
    question: str
    answers: dict[str, Answer]
    """By the side that gave them: Base, Tuned or GGUF."""
    system: str | None = None
    correction: str | None = None
    """The answer that was saved to the golden set."""
    number: int = field(default_factory=itertools.count().__next__)

    def said_by(self, side: str) -> str:
        """What later turns follow from. A side that was not asked takes over another's answer."""
        if self.correction is not None:
            return self.correction
        own = self.answers.get(side)
        if own and (own.text or own.end):
            return own.text
        return next((answer.text for answer in reversed(self.answers.values()) if answer.text), "")


def stream_answer(label: str, exchanges: list[Exchange], pieces: Iterator[str], compared: bool) -> None:
    """Show the exchange that `pieces` adds to `exchanges`."""
    if display_mode() == "text" and not compared:
        for piece in pieces:
            print(printable(piece), end="", flush=True)
        [answer] = exchanges[-1].answers.values()
        print(f"\n[{answer.warning}]" if answer.warning else "", flush=True)
        return
    slot, earlier, drawn = Slot(), len(exchanges), 0.0

    def draw() -> None:
        present("chat", "chat", slot, label=label, exchanges=exchanges[earlier:], earlier=earlier)

    for _ in pieces:
        if display_mode() != "text" and time.monotonic() - drawn > SECONDS_BETWEEN_UPDATES:
            draw()
            drawn = time.monotonic()
    draw()
