"""The turns of a chat, and who answers them."""

from collections.abc import Generator, Sequence
from pathlib import Path

from tune_magics.api.schemas import read_schema
from tune_magics.api.speakers import speakers_for
from tune_magics.api.targets import Target, side_targets
from tune_magics.errors import TuneError
from tune_magics.panels.chat_panel import Answer, Exchange
from tune_magics.panels.errand import Errand
from tune_magics.specs.base import Message
from tune_magics.specs.options.chat import ChatOptions, Sampling
from tune_magics.store.golden import save_golden


class Conversation:
    def __init__(self, target: Target, options: ChatOptions) -> None:
        self.target = target
        self.speakers = speakers_for(side_targets(target, options))
        self.exchanges: list[Exchange] = []
        self.errand: Errand | None = None
        """The panel's answer in progress."""
        self.configure(options)
        self.speakers[target.side].load()

    def configure(self, options: ChatOptions) -> None:
        given = {name: getattr(options, name) for name in Sampling.model_fields}
        sampling = Sampling.model_validate(given | {"json_schema": read_schema(options.json_schema)})
        self.speakers[self.target.side].require_fit(sampling)
        if options.compare and len(self.speakers) == 1:
            raise TuneError(
                f"{self.target.label} is a file on its own, so there is no base model to compare it with.",
                "Give a run or its export, or leave out --compare.",
            )
        self.options, self.sampling = options, sampling
        self.golden: Path = options.golden.absolute()

    def add_new_sides(self) -> None:
        """The run may have been exported since the conversation began."""
        known, found = self.speakers, speakers_for(side_targets(self.target, self.options))
        self.speakers = known | {side: found[side] for side in found.keys() - known.keys()}

    @property
    def sides(self) -> list[str]:
        """Who answers a cell's message."""
        return list(self.speakers) if self.options.compare else [self.target.side]

    def stream(self, text: str, sides: Sequence[str]) -> Generator[str, None, None]:
        """The sides answer in turn, each following its own earlier answers."""
        if not isinstance(text, str) or not text.strip():
            raise TuneError(
                "The message is empty, or is not text.", "Write something for the model to answer."
            )
        earlier = list(self.exchanges)
        exchange = Exchange(text, {side: Answer() for side in sides}, self.options.system)
        self.exchanges.append(exchange)
        try:
            for side, answer in exchange.answers.items():
                try:
                    yield from self.speakers[side].fill(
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

    def save(self, exchange: Exchange, side: str, answer: str, with_earlier: bool = True) -> int:
        """Returns the number of rows in the golden set."""
        if not isinstance(answer, str) or not answer.strip():
            raise TuneError("The answer is empty, or is not text.", "Write what the model should have said.")
        earlier = self.exchanges[: self.exchanges.index(exchange)] if with_earlier else []
        messages = [*_messages(earlier, exchange, side), {"role": "assistant", "content": answer}]
        # A later run starts from the base model, whose template does not supply the system prompt of this one.
        if exchange.system is None and (system := self.target.trained_system):
            messages.insert(0, {"role": "system", "content": system})
        rows = save_golden(self.golden, messages)
        exchange.correction = answer
        return rows

    def settle(self) -> None:
        """Stop the panel's answer, so that a cell can have the workers."""
        if self.errand is not None:
            self.errand.end()

    def close(self) -> None:
        self.settle()
        for speaker in self.speakers.values():
            speaker.close()


def _messages(earlier: Sequence[Exchange], latest: Exchange, side: str) -> list[Message]:
    # With no system turn, the template supplies the one from training.
    messages: list[Message] = [] if latest.system is None else [{"role": "system", "content": latest.system}]
    for exchange in earlier:
        messages.append({"role": "user", "content": exchange.question})
        messages.append({"role": "assistant", "content": exchange.said_by(side)})
    return [*messages, {"role": "user", "content": latest.question}]
