"""`chat`: a streamed conversation with a GGUF or a run."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tune_magics.display.markup import present
from tune_magics.display.slots import Displayed, display_mode, mark_shown
from tune_magics.errors import TuneError
from tune_magics.jobs.resident import loaded_models
from tune_magics.verbs.chat.backends import ChatOptions, chat_target
from tune_magics.verbs.chat.conversation import ChatHistory, Exchange, with_images
from tune_magics.verbs.chat.panel import ChatPanel, chat_values, stream_answer
from tune_magics.verbs.verb import verb


class Chat(Displayed):
    """A conversation. Its model stays loaded in a worker until `close`, or until training needs the memory."""

    def __init__(self, conversation: ChatHistory) -> None:
        self._conversation = conversation
        self._target, self._exchanges = conversation.target, conversation.exchanges
        loaded_models.add(conversation)

    def ask(self, text: str, image: object = None) -> str:
        """The answer to `text`, which follows the earlier turns. `image` is one or a list, as for `chat`."""
        return "".join(self.stream(text, image))

    def stream(self, text: str, image: object = None) -> Iterator[str]:
        """As `ask`, piece by piece. Leaving the loop early cancels the rest of the answer."""
        self._conversation.stop_answering()
        yield from self._conversation.stream(with_images(text, image), [self._target.side])

    def save(self, answer: str | None = None) -> Path:
        """Add the conversation to the golden set, with `answer` in place of the last one. Returns the file."""
        self._conversation.stop_answering()
        if not self._exchanges:
            raise TuneError("Nothing has been asked, so there is nothing to save.", "Ask something first.")
        latest, side = self._exchanges[-1], self._target.side
        golden = self._conversation.golden
        self._conversation.save(golden, latest, side, latest.said_by(side) if answer is None else answer)
        return golden

    def reset(self) -> None:
        """Forget the conversation."""
        self._conversation.stop_answering()
        self._exchanges.clear()

    def close(self) -> None:
        """Unload the model. Another question loads it again."""
        self._conversation.close()

    def __enter__(self) -> "Chat":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Chat with {self._target.label}>"

    def _show(self) -> None:
        if display_mode() == "widget":
            ChatPanel(self._conversation).show()
        else:
            present("chat", "chat", **chat_values(self._target, self._exchanges))


def _converse(options: ChatOptions) -> None:
    """In a shell: one message a line, typed or piped in."""
    conversation = ChatHistory(chat_target(options), options)
    if options.message is not None or options.image is not None:
        _answer_on_screen(conversation, with_images(options.message or "", options.image))
        return
    print(f"Chatting with {conversation.target.label}. /reset starts over, and Ctrl-D ends.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            line = input("> " if sys.stdin.isatty() else "").strip()
            if line == "/reset":
                conversation.exchanges.clear()
            elif line:
                try:
                    _answer_on_screen(conversation, line)
                except TuneError as error:
                    if not sys.stdin.isatty():
                        raise
                    print(f"\n{error}", file=sys.stderr)


class CellChat:
    """The one conversation that a notebook's chat cells carry on, for as long as they name the same model."""

    def __init__(self) -> None:
        self._current: tuple[ChatHistory, Chat] | None = None
        self._asked_by: dict[str, Exchange] = {}

    def __call__(self, options: ChatOptions, cell_id: str | None) -> Chat:
        target = chat_target(options)
        if self._current is None or self._current[0].target != target:
            if self._current is not None:
                self._current[0].close()
            conversation = ChatHistory(target, options)
            self._current = conversation, Chat(conversation)
        conversation, result = self._current
        conversation.stop_answering()
        conversation.add_new_sides()
        conversation.configure(options)
        exchanges = conversation.exchanges
        if options.reset:
            exchanges.clear()
        if options.message is not None or options.image is not None:
            # A cell that is run again replaces its earlier turn, and those that followed from it.
            if cell_id and (earlier := self._asked_by.get(cell_id)) in exchanges:
                del exchanges[exchanges.index(earlier) :]
            _answer_on_screen(conversation, with_images(options.message or "", options.image))
            mark_shown(result)
            if cell_id:
                self._asked_by[cell_id] = exchanges[-1]
        return result


@verb(ChatOptions, in_shell=_converse, in_notebook=CellChat)
def chat(options: ChatOptions) -> Chat:
    """Talk to an export, a run or any GGUF file, with the template and system prompt of training."""
    conversation = ChatHistory(chat_target(options), options)
    result = Chat(conversation)
    if options.message is not None or options.image is not None:
        _answer_on_screen(conversation, with_images(options.message or "", options.image))
        mark_shown(result)
    return result


def _answer_on_screen(conversation: ChatHistory, message: str) -> None:
    conversation.stop_answering()
    sides = conversation.sides
    try:
        pieces = conversation.stream(message, sides)
        stream_answer(conversation.target, conversation.exchanges, pieces, compared=len(sides) > 1)
    except KeyboardInterrupt:
        raise TuneError("The answer was interrupted.", "The conversation goes on from here.") from None
