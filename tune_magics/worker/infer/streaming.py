"""The worker's end of the pipe to the kernel, and one way to stream an answer down it."""

import os
import queue
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from pydantic import TypeAdapter

from tune_magics.errors import TuneError
from tune_magics.records.events import Ended, Phase
from tune_magics.records.examples import Message
from tune_magics.records.images import image_files
from tune_magics.records.resident import Answered, Ask, FinishReason, Inspect, Load, Piece, Ready, Reply, Seen


class Pipe:
    def __init__(self) -> None:
        # Replies get a descriptor of their own, so that a library's print cannot land among them.
        self._replies = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        # So do requests. On Windows, importing numpy hangs while a thread waits on stdin (numpy issue 24290).
        self._requests = os.fdopen(os.dup(0), "rb")
        with Path(os.devnull).open("rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        self.load: Load | Inspect = TypeAdapter(Load | Inspect).validate_json(self._requests.readline())
        self.latest_id = 0
        self._asks: queue.SimpleQueue[Ask] = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def next_ask(self) -> Ask:
        return self._asks.get()

    def send(self, request_id: int, content: Phase | Ready | Piece | Answered | Seen | Ended) -> None:
        self._replies.write(Reply(id=request_id, content=content).model_dump_json().encode() + b"\n")
        self._replies.flush()

    def phase(self, label: str, done: float | None = None, total: float | None = None) -> None:
        self.send(0, Phase(label=label, done=done, total=total))

    def notice(self, message: str) -> None:
        print(message)

    def _read(self) -> None:
        for line in self._requests:
            ask = Ask.model_validate_json(line)
            self.latest_id = ask.id
            if ask.messages:
                self._asks.put(ask)
        os._exit(0)  # The kernel closed the pipe, or died.


class Engine(Protocol):
    context: int

    def prompt_ids(self, messages: list[Message], template_options: dict[str, bool]) -> list[int]: ...

    def generate(self, prompt: list[int], ask: Ask, take: Callable[[int], bool]) -> None:
        """Hand each token to `take` until it returns False, or a stop token comes."""

    def decode(self, ids: list[int]) -> str: ...


def answer(engine: Engine, ask: Ask, pipe: Pipe) -> None:
    sampling = ask.sampling
    for image, path in ask.images:
        image_files.add_file(image, path)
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
