"""The worker's end of the pipe to the kernel."""

import os
import queue
import sys
import threading

from pydantic import TypeAdapter

from tune_magics.specs.events import Ended, Phase
from tune_magics.specs.resident import Answered, Ask, Inspect, Load, Piece, Ready, Reply, Seen


class Pipe:
    def __init__(self) -> None:
        # Replies get a descriptor of their own, so that a library's print cannot land among them.
        self._replies = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self.load: Load | Inspect = TypeAdapter(Load | Inspect).validate_json(sys.stdin.buffer.readline())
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
        for line in sys.stdin.buffer:
            ask = Ask.model_validate_json(line)
            self.latest_id = ask.id
            if ask.messages:
                self._asks.put(ask)
        os._exit(0)  # The kernel closed the pipe, or died.
