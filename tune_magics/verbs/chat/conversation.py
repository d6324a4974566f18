"""The turns of a chat, and who answers them."""

import itertools
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from tune_magics.data.images import given_image, thumbnail, with_typed_parts
from tune_magics.display.slots import BackgroundTask
from tune_magics.errors import TuneError
from tune_magics.records.examples import Message
from tune_magics.records.images import MARK, images_in
from tune_magics.records.resident import Sampling
from tune_magics.store.outputs import save_golden
from tune_magics.verbs.chat.backends import ChatAnswer, ChatModel, ChatOptions, backends_for, side_targets
from tune_magics.verbs.options import read_schema


@dataclass(eq=False)
class Exchange:
    question: str
    answers: dict[str, ChatAnswer]
    """By the side that gave them: Base, Tuned or GGUF."""
    system: str | None = None
    correction: str | None = None
    """The answer that was saved to the golden set."""
    number: int = field(default_factory=itertools.count().__next__)

    @cached_property
    def thumbnails(self) -> list[str]:
        return list(map(thumbnail, images_in(self.question)))

    @property
    def words(self) -> str:
        return MARK.sub("", self.question)

    def said_by(self, side: str) -> str:
        """The answer in this side's history: the correction, else its own, else that of a side that was asked."""
        if self.correction is not None:
            return self.correction
        own = self.answers.get(side)
        if own and (own.text or own.end):
            return own.text
        return next((answer.text for answer in reversed(self.answers.values()) if answer.text), "")


def with_images(text: str, image: object) -> str:
    """The images come first, as in training rows that give them no place."""
    images = [] if image is None else image if isinstance(image, list | tuple) else [image]
    return (
        "".join(given_image(own).mark for own in images) + text if images and isinstance(text, str) else text
    )


class ChatHistory:
    def __init__(self, target: ChatModel, options: ChatOptions) -> None:
        self.target = target
        self.backends = backends_for(side_targets(target, options))
        self.exchanges: list[Exchange] = []
        self.task: BackgroundTask | None = None
        """The panel's answer in progress."""
        self.configure(options)
        self.backends[target.side].load()

    def configure(self, options: ChatOptions) -> None:
        values = dict(options)
        sampling = Sampling.model_validate(values | {"json_schema": read_schema(options.json_schema)})
        self.backends[self.target.side].require_fit(sampling)
        if options.compare and len(self.backends) == 1:
            raise TuneError(
                f"{self.target.label} stands on its own, so there is no base model to compare it with.",
                "Give a run or its export, or leave out --compare.",
            )
        self.options, self.sampling = options, sampling
        self.golden: Path = options.golden.absolute()

    def add_new_sides(self) -> None:
        """The run may have been exported since the conversation began."""
        known, current = self.backends, backends_for(side_targets(self.target, self.options))
        self.backends = known | {side: current[side] for side in current.keys() - known.keys()}

    @property
    def sides(self) -> list[str]:
        """Who answers a cell's message."""
        return list(self.backends) if self.options.compare else [self.target.side]

    def stream(self, text: str, sides: Sequence[str]) -> Generator[str, None, None]:
        """The sides answer in turn, each following its own earlier answers."""
        if not isinstance(text, str) or not text.strip():
            raise TuneError(
                "The message is empty, or is not text.", "Write something for the model to answer."
            )
        earlier = list(self.exchanges)
        exchange = Exchange(text, {side: ChatAnswer() for side in sides}, self.options.system)
        self.exchanges.append(exchange)
        try:
            for side, answer in exchange.answers.items():
                try:
                    yield from self.backends[side].fill(
                        answer, _messages(earlier, exchange, side), self.sampling
                    )
                except TuneError as error:
                    answer.error = str(error)  # The other sides may still answer.
                    if all(other.error for other in exchange.answers.values()):
                        raise
        finally:
            # A question that got no answer would break the alternation of turns.
            if not any(answer.end for answer in exchange.answers.values()) and exchange in self.exchanges:
                self.exchanges.remove(exchange)

    def save(
        self, golden: Path, exchange: Exchange, side: str, answer: str, with_earlier: bool = True
    ) -> int:
        """Returns the number of rows in the golden set. Earlier answers that nobody approved get no loss."""
        if not isinstance(answer, str) or not answer.strip():
            raise TuneError("The answer is empty, or is not text.", "Write what the model should have said.")
        earlier = self.exchanges[: self.exchanges.index(exchange)] if with_earlier else []
        messages = [*_messages(earlier, exchange, side), {"role": "assistant", "content": answer}]
        for turn, before in zip(
            [turn for turn in messages if turn["role"] == "assistant"], earlier, strict=False
        ):
            if before.correction is None:
                turn["weight"] = 0
        # A later run starts from the base model, whose template does not supply the system prompt of this one.
        if exchange.system is None and (system := self.target.trained_system):
            messages.insert(0, {"role": "system", "content": system})
        rows = save_golden(golden, with_typed_parts({"messages": messages})["messages"])
        exchange.correction = answer
        return rows

    def stop_answering(self) -> None:
        """Stop the panel's answer, so that a cell can have the workers."""
        if self.task is not None:
            self.task.end()

    def close(self) -> None:
        self.stop_answering()
        for backend in self.backends.values():
            backend.close()


def _messages(earlier: Sequence[Exchange], latest: Exchange, side: str) -> list[Message]:
    # With no system turn, the template supplies the one from training.
    messages: list[Message] = [] if latest.system is None else [{"role": "system", "content": latest.system}]
    for exchange in earlier:
        messages.append({"role": "user", "content": exchange.question})
        messages.append({"role": "assistant", "content": exchange.said_by(side)})
    return [*messages, {"role": "user", "content": latest.question}]
