"""The three entries of the glossary that can be tried on a real model."""

from typing import Any

from tune_magics.api.chatting import loaded_models
from tune_magics.data import mask
from tune_magics.errors import TuneError
from tune_magics.jobs.resident import Resident
from tune_magics.panels.display import Page, Slot, diverting
from tune_magics.panels.live import Live
from tune_magics.panels.markup import fragment
from tune_magics.planning.hub import hub_environment
from tune_magics.planning.memory import trainable_parameters
from tune_magics.specs.base import Message
from tune_magics.specs.options.chat import Sampling
from tune_magics.specs.options.teaching import Dials
from tune_magics.specs.options.training import Hyperparameters
from tune_magics.specs.plan import ModelShape
from tune_magics.specs.resident import Inspect
from tune_magics.specs.validation import validate
from tune_magics.store.runs import RunFolder, read_examples

LOOKS_AT = {
    "token": "tokens",
    "temperature": "choices",
    "top-k": "choices",
    "top-p": "choices",
    "rank": "shape",
}
RANKS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
USUAL_TEXT = {
    "tokens": "Unbelievably, 12,345 bicycles crossed Zürich.",
    "choices": "Name an animal.",
    "shape": "",
}
CONTROLS: dict[str, list[dict[str, Any]]] = {
    "tokens": [{"name": "text", "label": "Text"}],
    "choices": [
        {"name": "text", "label": "Message"},
        {"name": "begun", "label": "The answer so far"},
        {"name": "temperature", "label": "Temperature", "range": [0, 2, 0.05]},
        {"name": "top_k", "label": "Top-k (0 for all)", "range": [0, 50, 1]},
        {"name": "top_p", "label": "Top-p", "range": [0.05, 1, 0.05]},
    ],
    "shape": [{"name": "rank", "label": "Rank", "range": [1, 256, 1]}],
}


class Experiment:
    """Its worker is started when a control needs it, and unloaded by the next experiment or by training."""

    def __init__(self, term: str, subject: Inspect, dials: Dials) -> None:
        self._look_at, self._subject = LOOKS_AT[term], subject
        run = RunFolder(subject.run) if subject.run else None
        self._settings = run.job.settings if run else Hyperparameters()
        asked = _held_out_message(run) if run and self._look_at == "choices" else None
        usual = {"text": asked or USUAL_TEXT[self._look_at], "rank": self._settings.rank}
        self.dials = dials.model_copy(
            update={name: value for name, value in usual.items() if getattr(dials, name) is None}
        )
        self._worker: Resident | None = None
        self._shape: ModelShape | None = None
        loaded_models.add(self)

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()

    def values(self) -> dict[str, Any]:
        """For the `experiment` templates."""
        values = {"look_at": self._look_at, "dials": self.dials, "model": self._subject.job.model.public_name}
        if self._shape is None:
            messages: list[Message] = [
                {"role": "user", "content": self.dials.text},
                {"role": "assistant", "content": self.dials.begun},
            ]
            sampling = Sampling(**self.dials.model_dump(include={"temperature", "top_k", "top_p"}))
            with Live("explain", self._subject.job.model.public_name) as live:
                seen = self._started(live).look_at(self._look_at, messages, sampling)
            if seen.shape is None:
                return values | {"seen": seen}
            self._shape = seen.shape
            self.close()
        counts = {
            rank: trainable_parameters(self._shape, self._settings.model_copy(update={"rank": rank}), "lora")
            for rank in sorted({*RANKS, self.dials.rank or 1})
        }
        return values | {"counts": counts, "parameters": self._shape.parameters}

    def show(self, entry_html: str, values: dict[str, Any], fallback: Page) -> None:
        from tune_magics.panels.widgets import ExplainWidget

        def respond(request: dict[str, Any]) -> None:
            try:
                self.dials = validate("explain", Dials, self.dials.model_dump() | request["values"])
                with diverting(lambda _: None):
                    widget.update(result_html=fragment("experiment.html", **self.values()), error="")
            except TuneError as error:
                widget.update(error=error.message)
            widget.send({"type": "heard"})

        controls = [
            control | {"value": getattr(self.dials, control["name"])} for control in CONTROLS[self._look_at]
        ]
        widget = ExplainWidget(
            respond,
            entry_html=entry_html,
            controls=controls,
            result_html=fragment("experiment.html", **values),
        )
        Slot().show(widget, fallback)

    def _started(self, live: Live) -> Resident:
        if self._worker is None or not self._worker.alive:
            for other in loaded_models:
                if isinstance(other, Experiment):
                    other.close()
            self._worker = Resident(self._subject, hub_environment(self._subject.job.model), live)
        return self._worker


def _held_out_message(run: RunFolder) -> str | None:
    examples = (example for file in (run.val_file, run.train_file) for _, _, example in read_examples(file))
    first = next(examples)
    turns = first.get("messages") or first.get("prompt") or []
    return next((mask(turn["content"])[:500] for turn in turns if turn["role"] == "user"), None)
