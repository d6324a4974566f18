"""`chat`: a streamed conversation with a GGUF or a run."""

import weakref
from collections.abc import Iterator

from tune_magics.api.schemas import read_schema
from tune_magics.api.targets import Target, chat_target
from tune_magics.api.verb import verb
from tune_magics.errors import TuneError
from tune_magics.jobs.resident import Resident
from tune_magics.panels.chat_panel import Exchange, show_chat, stream_answer
from tune_magics.panels.display import Displayed, mark_shown
from tune_magics.specs.base import Message
from tune_magics.specs.options.chat import ChatOptions, Sampling
from tune_magics.specs.resident import Answered, Piece

_chats: "weakref.WeakSet[Chat]" = weakref.WeakSet()


class Chat(Displayed):
    """A conversation. Its model stays loaded in a worker until `close`, or until training needs the memory."""

    def __init__(self, target: Target, options: ChatOptions) -> None:
        self._target = target
        self._exchanges: list[Exchange] = []
        self._configure(options)
        self._worker: Resident = target.start("chat")
        _chats.add(self)

    def ask(self, text: str) -> str:
        """The answer to `text`, which follows the earlier turns."""
        return "".join(self.stream(text))

    def stream(self, text: str) -> Iterator[str]:
        """As `ask`, piece by piece. Leaving the loop early cancels the rest of the answer."""
        if not isinstance(text, str) or not text.strip():
            raise TuneError(
                "The message is empty, or is not text.", "Write something for the model to answer."
            )
        if not self._worker.alive:
            self._worker = self._target.start("chat")
        messages = [*self._messages(), {"role": "user", "content": text}]
        exchange = Exchange(text)
        self._exchanges.append(exchange)
        try:
            for reply in self._worker.ask(messages, self._sampling):
                if isinstance(reply, Piece):
                    exchange.answer += reply.text
                    yield reply.text
                else:
                    exchange.end = reply
        finally:
            if exchange.end is None and exchange.answer:
                exchange.end = Answered(reason="cancelled", tokens=0, seconds=0)
            elif exchange.end is None and self._exchanges[-1:] == [exchange]:
                self._exchanges.pop()  # A question that got no answer would break the alternation of turns.

    def reset(self) -> None:
        """Forget the conversation."""
        self._exchanges.clear()

    def close(self) -> None:
        """Unload the model. Another question loads it again."""
        self._worker.close()

    def __enter__(self) -> "Chat":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Chat with {self._target.label}>"

    def _configure(self, options: ChatOptions) -> None:
        if options.json_schema is not None and self._target.base is not None:
            raise TuneError(
                "Only a GGUF can be held to a JSON schema.", "Run %tune export, and chat with the export."
            )
        sampling = {name: getattr(options, name) for name in Sampling.model_fields}
        self._sampling = Sampling.model_validate(sampling | {"json_schema": read_schema(options.json_schema)})
        self._system = options.system

    def _messages(self) -> list[Message]:
        # With no system turn, the template supplies the one from training.
        messages: list[Message] = (
            [] if self._system is None else [{"role": "system", "content": self._system}]
        )
        for exchange in self._exchanges:
            messages.append({"role": "user", "content": exchange.question})
            messages.append({"role": "assistant", "content": exchange.answer})
        return messages

    def _answer_on_screen(self, message: str) -> None:
        try:
            stream_answer(self._target.label, self._exchanges, self.stream(message))
        except KeyboardInterrupt:
            raise TuneError("The answer was interrupted.", "The conversation goes on from here.") from None
        mark_shown(self)

    def _show(self) -> None:
        show_chat(self._target.label, self._exchanges, self.stream)


@verb(ChatOptions)
def chat(options: ChatOptions) -> Chat:
    """Talk to an export, a run or any GGUF file, with the template and system prompt of training."""
    conversation = Chat(chat_target(options), options)
    if options.message is not None:
        conversation._answer_on_screen(options.message)
    return conversation


class CellChat:
    """The one conversation that a notebook's chat cells carry on, for as long as they name the same model."""

    def __init__(self) -> None:
        self._chat: Chat | None = None
        self._asked_by: dict[str, Exchange] = {}

    def run(self, options: ChatOptions, cell_id: str | None) -> Chat:
        target = chat_target(options)
        if self._chat is None or self._chat._target != target:
            if self._chat is not None:
                self._chat.close()
            self._chat = Chat(target, options)
        self._chat._configure(options)
        exchanges = self._chat._exchanges
        if options.reset:
            exchanges.clear()
        if options.message is not None:
            # A cell that is run again replaces its earlier turn, and those that followed from it.
            if cell_id and (earlier := self._asked_by.get(cell_id)) in exchanges:
                del exchanges[exchanges.index(earlier) :]
            self._chat._answer_on_screen(options.message)
            if cell_id:
                self._asked_by[cell_id] = exchanges[-1]
        return self._chat


def unload_chats() -> None:
    for conversation in _chats:
        conversation.close()
