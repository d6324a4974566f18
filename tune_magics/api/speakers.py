"""The models that answer in a chat, each loaded when it is first asked."""

from collections.abc import Iterator

from tune_magics.api.targets import Target
from tune_magics.errors import TuneError
from tune_magics.jobs.resident import Resident
from tune_magics.panels.chat_panel import Answer
from tune_magics.specs.base import Message
from tune_magics.specs.options.chat import Sampling
from tune_magics.specs.resident import Answered, Piece


class Speaker:
    def __init__(self, target: Target, adapted: "Speaker | None" = None) -> None:
        """`adapted` holds this model with an adapter on it. Switching that off saves loading a second copy."""
        self.target, self._adapted = target, adapted
        self.worker: Resident | None = None

    def load(self) -> Resident:
        if self._adapted is not None:
            return self._adapted.load()
        if self.worker is None or not self.worker.alive:
            self.worker = self.target.start("chat")
        return self.worker

    def close(self) -> None:
        if self.worker is not None:
            self.worker.close()

    def require_fit(self, sampling: Sampling) -> None:
        if sampling.json_schema is not None and self.target.base is not None:
            raise TuneError(
                "Only a GGUF can be held to a JSON schema.", "Run %tune export, and chat with the export."
            )

    def fill(self, answer: Answer, messages: list[Message], sampling: Sampling) -> Iterator[str]:
        """Leaving the loop early cancels the rest of the answer."""
        self.require_fit(sampling)
        try:
            for reply in self.load().ask(messages, sampling, without_adapter=self._adapted is not None):
                if isinstance(reply, Piece):
                    answer.text += reply.text
                    yield reply.text
                else:
                    answer.end = reply
        finally:
            if answer.end is None and answer.text:
                answer.end = Answered(reason="cancelled", tokens=0, seconds=0)


def speakers_for(targets: dict[str, Target]) -> dict[str, Speaker]:
    speakers = {side: Speaker(target) for side, target in targets.items()}
    if "Tuned" in targets and targets["Tuned"].has_adapter:
        speakers["Base"] = Speaker(targets["Base"], adapted=speakers["Tuned"])
    return speakers
