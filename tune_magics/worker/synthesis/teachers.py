"""The three kinds of teacher, behind one call."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from tune_magics.specs.base import Message, Reporter
from tune_magics.specs.jobs import Endpoint, SynthJob
from tune_magics.specs.options.chat import Sampling
from tune_magics.specs.resident import Ask, Load


class Writer(Protocol):
    batch_size: int

    def replies(self, chats: Sequence[list[Message]], sampling: Sampling) -> list[str | None]:
        """None stands for a reply that did not end by itself."""


def open_teacher(job: SynthJob, reporter: Reporter) -> Writer:
    if isinstance(job.teacher, Endpoint):
        from tune_magics.worker.synthesis.remote import RemoteWriter

        return RemoteWriter(job.teacher)
    reporter.phase("Loading the teacher")
    if isinstance(job.teacher, Path):
        return GgufWriter(job.teacher)
    from tune_magics.worker.synthesis.local import LocalWriter

    return LocalWriter(job.teacher, job, reporter)


class GgufWriter:
    batch_size = 1

    def __init__(self, path: Path) -> None:
        from tune_magics.worker.resident.gguf_engine import GgufEngine

        self._engine = GgufEngine(Load(path=path, context=None, gpu_layers=-1))

    def replies(self, chats: Sequence[list[Message]], sampling: Sampling) -> list[str | None]:
        return [self._reply(chat, sampling) for chat in chats]

    def _reply(self, chat: list[Message], sampling: Sampling) -> str | None:
        prompt, ids = self._engine.prompt_ids(chat, {"enable_thinking": False}), list[int]()
        room = min(sampling.max_tokens, self._engine.context - len(prompt))

        def take(token: int) -> bool:
            ids.append(token)
            return len(ids) < room

        if room > 0:
            self._engine.generate(prompt, Ask(id=0, sampling=sampling), take)
        return self._engine.decode(ids) if len(ids) < room else None
