"""Stream one answer, the same way for a GGUF and for a run."""

import time
from collections.abc import Callable
from typing import Protocol

from tune_magics.errors import TuneError
from tune_magics.specs.base import Message
from tune_magics.specs.resident import Answered, Ask, FinishReason, Piece
from tune_magics.worker.resident.pipe import Pipe


class Engine(Protocol):
    context: int

    def prompt_ids(self, messages: list[Message], template_options: dict[str, bool]) -> list[int]: ...

    def generate(self, prompt: list[int], ask: Ask, take: Callable[[int], bool]) -> None:
        """Hand each token to `take` until it returns False, or a stop token comes."""

    def decode(self, ids: list[int]) -> str: ...


def answer(engine: Engine, ask: Ask, pipe: Pipe) -> None:
    sampling = ask.sampling
    template_options = {} if sampling.thinking is None else {"enable_thinking": sampling.thinking}
    prompt = engine.prompt_ids(ask.messages, template_options)
    room = engine.context - len(prompt)
    if room < 1:
        raise TuneError(
            f"The context is full: the conversation has {len(prompt):,} tokens and the window {engine.context:,}.",
            "Start over with --reset or chat.reset(), shorten the message, or raise --context.",
        )
    ids: list[int] = []
    sent = 0
    reason: FinishReason = "stop"

    def take(token: int) -> bool:
        nonlocal sent, reason
        ids.append(token)
        text = engine.decode(ids).lstrip().rstrip("\ufffd")  # Hold back half a character.
        if len(text) > sent:
            pipe.send(ask.id, Piece(text=text[sent:]))
            sent = len(text)
        if pipe.latest_id != ask.id:
            reason = "cancelled"
        elif len(ids) >= min(room, sampling.max_tokens):
            reason = "context" if room < sampling.max_tokens else "max_tokens"
        return reason == "stop"

    start = time.monotonic()
    engine.generate(prompt, ask, take)
    pipe.send(ask.id, Answered(reason=reason, tokens=len(ids), seconds=time.monotonic() - start))
