"""Answers as they stream into a cell's output, and the panel that has its own input box."""

import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any

from tune_magics import units
from tune_magics.display.markup import as_page, fragment, nearby, present, printable
from tune_magics.display.slots import BackgroundTask, Page, Slot, display_mode
from tune_magics.errors import TuneError
from tune_magics.verbs.chat.backends import ChatModel, ChatOptions
from tune_magics.verbs.chat.conversation import ChatHistory, Exchange, with_images
from tune_magics.verbs.verb import validate

SECONDS_BETWEEN_UPDATES = 0.08

CONTROLS = {
    "temperature": "Temperature",
    "top_p": "Top p",
    "top_k": "Top k",
    "repeat_penalty": "Repeat penalty",
    "max_tokens": "Max tokens",
    "seed": "Seed",
}


def chat_values(
    target: ChatModel, exchanges: list[Exchange], earlier: int = 0, system: str = ""
) -> dict[str, Any]:
    """For the `chat` templates. An answer from any side but the target's own is labelled."""
    shown = {"exchanges": exchanges[earlier:], "earlier": earlier, "system": system}
    return shown | {"label": target.label, "own_side": target.side}


def stream_answer(
    target: ChatModel, exchanges: list[Exchange], pieces: Iterator[str], compared: bool
) -> None:
    """Show the exchange that `pieces` adds to `exchanges`."""
    if display_mode() == "text" and not compared:
        for piece in pieces:
            print(printable(piece), end="", flush=True)
        [answer] = exchanges[-1].answers.values()
        print(f"\n[{answer.warning}]" if answer.warning else "", flush=True)
        return
    slot, earlier, drawn = Slot(), len(exchanges), 0.0

    def draw() -> None:
        present("chat", "chat", slot, **chat_values(target, exchanges, earlier))

    for _ in pieces:
        if display_mode() != "text" and time.monotonic() - drawn > SECONDS_BETWEEN_UPDATES:
            draw()
            drawn = time.monotonic()
    draw()


class ChatPanel:
    def __init__(self, conversation: ChatHistory) -> None:
        from tune_magics.display.widgets import ChatWidget

        self._conversation = conversation
        self._message = self._error = ""
        self._awaited: BackgroundTask | None = None
        self._asked, self._earlier = "", list[Exchange]()
        # Chat cells share the conversation and change its options, so the panel keeps its own.
        self._options = options = conversation.options
        fields = ChatOptions.model_fields
        setup = {
            "sides": [
                {"name": side, "label": backend.target.label}
                for side, backend in conversation.backends.items()
            ],
            "controls": [
                {"name": name, "label": label, "help": fields[name].description}
                for name, label in CONTROLS.items()
            ],
            "trained_system": conversation.target.trained_system or "",
            "sees": conversation.target.may_see,
            "golden": conversation.golden.name,
            "header_html": fragment("chat_header.html", label=conversation.target.label, earlier=0),
        }
        settings = {
            name: str(value)
            for name in ("system", *CONTROLS)
            if (value := getattr(options, name)) is not None
        }
        draft = {"sides": conversation.sides, "settings": settings, "text": ""}
        self.widget = ChatWidget(self._respond, setup=setup, draft=draft)
        self._draw()

    def show(self) -> None:
        Slot().show(self.widget, self._twin())

    def _twin(self) -> Page:
        exchanges = list(self._conversation.exchanges)
        system = exchanges[-1].system if exchanges else None
        return as_page(
            "chat", "chat", **chat_values(self._conversation.target, exchanges, system=system or "")
        )

    def _respond(self, request: dict[str, Any]) -> None:
        conversation = self._conversation
        if request["type"] != "poll":
            self._message = self._error = ""
        try:
            match request["type"]:
                case "ask":
                    self._ask(
                        request["text"], request.get("images", []), request["sides"], request["settings"]
                    )
                case "stop" if conversation.task:
                    conversation.task.cancelled = True
                case "reset":
                    conversation.stop_answering()
                    conversation.exchanges.clear()
                    self._awaited = None
                case "save":
                    self._save(request["number"], request["side"], request["text"], request["with_earlier"])
                    self.widget.send({"type": "saved"})
        except TuneError as error:
            self._error = str(error)
            if request["type"] == "ask":
                self.widget.send({"type": "unanswered", "text": request["text"]})
        self._draw()

    def _ask(self, text: str, images: list[str], sides: list[str], settings: dict[str, str]) -> None:
        conversation = self._conversation
        conversation.stop_answering()
        if not sides:
            raise TuneError("No model is chosen.", "Tick at least one.")
        kept = {name: value for name, value in self._options if name not in settings}
        given = {name: value for name, value in settings.items() if value.strip()}
        conversation.configure(validate("chat", ChatOptions, kept | given))
        self._asked, self._earlier = text, list(conversation.exchanges)
        self._awaited = conversation.task = BackgroundTask(
            partial(self._answer, with_images(text, images), sides)
        )

    def _answer(self, text: str, sides: list[str], task: BackgroundTask) -> None:
        with closing(self._conversation.stream(text, sides)) as pieces:
            for _ in pieces:
                task.activity = ""
                if task.cancelled:
                    return

    def _save(self, number: int, side: str, text: str, with_earlier: bool) -> None:
        conversation = self._conversation
        exchange = next((turn for turn in conversation.exchanges if turn.number == number), None)
        if exchange is None:
            raise TuneError("That exchange is no longer in the conversation.", "Ask it again.")
        golden = self._options.golden.absolute()
        rows = conversation.save(golden, exchange, side, text, with_earlier)
        self._message = f"Saved. {nearby(golden)} has {units.count(rows, 'row')}."

    def _draw(self) -> None:
        task = self._awaited
        busy = task is not None and task.running  # Read first, so that the last words are not missed.
        exchanges = list(self._conversation.exchanges)
        if task is not None and not busy:
            self._error, self._awaited = task.error, None
            if all(exchange in self._earlier for exchange in exchanges):
                self._message = (
                    "" if task.error else "Stopped before any answer. The message is back in the box."
                )
                self.widget.send({"type": "unanswered", "text": self._asked})
        values = chat_values(self._conversation.target, exchanges)
        transcript = fragment("chat_turns.html", **values, in_widget=True, busy=busy)
        self.widget.update(
            transcript_html=transcript,
            busy=busy,
            message=task.activity if task and busy else self._message,
            error=self._error,
        )
        if not busy:
            self.widget.slot.keep(self._twin())
