"""Answers as they stream in: in a cell's output, or in a panel with its own input box."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tune_magics import units
from tune_magics.errors import TuneError
from tune_magics.panels.display import Slot, display_mode
from tune_magics.panels.markup import fragment, present, printable
from tune_magics.specs.resident import Answered

SECONDS_BETWEEN_UPDATES = 0.08
WHY_IT_ENDED = {
    "max_tokens": "The answer was cut off at --max-tokens.",
    "context": "The answer was cut off because the context is full. Start over with --reset, or raise --context.",
    "cancelled": "Stopped.",
}


@dataclass(eq=False)
class Exchange:
    question: str
    answer: str = ""
    end: Answered | None = None

    @property
    def warning(self) -> str:
        return WHY_IT_ENDED.get(self.end.reason, "") if self.end else ""

    @property
    def speed(self) -> str:
        return (
            f"{units.count(self.end.tokens, 'token')} in {self.end.seconds:.1f} s"
            if self.end and self.end.tokens
            else ""
        )


def stream_answer(label: str, exchanges: list[Exchange], pieces: Iterator[str]) -> None:
    """Show the exchange that `pieces` adds to `exchanges`."""
    if display_mode() == "text":
        for piece in pieces:
            print(printable(piece), end="", flush=True)
        print(f"\n[{warning}]" if (warning := exchanges[-1].warning) else "", flush=True)
        return
    slot, earlier = Slot(), len(exchanges)

    def draw() -> None:
        present("chat", "chat", slot, label=label, exchanges=exchanges[earlier:], earlier=earlier, error="")

    _drawing(pieces, draw)


def show_chat(label: str, exchanges: list[Exchange], stream: Callable[[str], Iterator[str]]) -> None:
    values: dict[str, Any] = {"label": label, "exchanges": exchanges, "earlier": 0}
    if display_mode() != "widget":
        present("chat", "chat", error="", **values)
        return
    from IPython.display import display

    from tune_magics.panels.widgets import ChatWidget

    def draw(error: str = "") -> None:
        widget.transcript_html = fragment("chat.html", error=error, in_widget=True, **values)

    def respond(request: dict[str, Any]) -> None:
        widget.busy = True
        try:
            if request["type"] == "ask":
                _drawing(stream(request["text"]), draw)
            else:
                exchanges.clear()
                draw()
        except TuneError as error:
            draw(str(error))
        finally:
            widget.busy = False

    widget = ChatWidget(respond)
    draw()
    display(widget)


def _drawing(pieces: Iterator[str], draw: Callable[[], None]) -> None:
    drawn = 0.0
    for _ in pieces:
        if time.monotonic() - drawn > SECONDS_BETWEEN_UPDATES:
            draw()
            drawn = time.monotonic()
    draw()
