"""Ask the model a few prompts now and then, to show how its answers change."""

import time
import traceback
from collections.abc import Sequence

from tune_magics.data.sensitive import mask
from tune_magics.planning.defaults import has_short_answers
from tune_magics.planning.methods import METHODS
from tune_magics.records.events import Probed, Sample
from tune_magics.records.examples import Conversation
from tune_magics.records.images import in_words
from tune_magics.worker.infer.generation import generate
from tune_magics.worker.text.typed_tokens import TOKEN_BREAK
from tune_magics.worker.train.loss import Setup

DEFAULT_PROBES = 3
ANSWER_TOKENS = 48
# Of answers that are too long to show whole. A CPU takes seconds for these.
OPENING_TOKENS_ON_CPU = 24
SHOWN_CHARACTERS = 600
# Probing waits until training has had this many times as long, and at least a few seconds.
TRAINING_PER_PROBE, SHORTEST_PAUSE = 20, 5.0
MOST_PROBINGS = 30


class Probes:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._events = setup, setup.events
        self._next_time, self._last_step = 0.0, 0
        self._prompts: list[list[int]] = []
        self._samples: list[Sample] = []
        self._answer_tokens = ANSWER_TOKENS
        if setup.job.probes is not None:
            self._prompts = [
                setup.rows.renderer.prompt_ids([{"role": "user", "content": text}])
                for text in setup.job.probes
            ]
            self._samples = [Sample(prompt=text, answer="") for text in setup.job.probes]
        elif not METHODS[setup.job.settings.method].samples:
            self._choose_rows()

    def _choose_rows(self) -> None:
        rows, longest = self._setup.rows, 0
        chats = [
            item
            for item in rows.val_examples or rows.train_examples
            if isinstance(item.example, Conversation)
        ]
        usable = [item for item in chats if 0 < item.length <= rows.max_length]
        for item in usable[:: max(1, len(usable) // DEFAULT_PROBES)][:DEFAULT_PROBES]:
            turn = rows.renderer.last_turn(item.example)
            assert turn.messages
            asked, expected = (
                in_words(turn.messages[-1]["content"]),
                rows.renderer.answer_text(turn.answer_ids),
            )
            self._prompts.append(turn.prompt_ids)
            self._samples.append(Sample(prompt=asked.replace(TOKEN_BREAK, ""), answer="", expected=expected))
            longest = max(longest, len(turn.answer_ids))
        self._answer_tokens = min(longest + 12, ANSWER_TOKENS)
        if self._setup.plan.device.kind == "cpu" and not has_short_answers(rows.sizes()):
            self._answer_tokens = OPENING_TOKENS_ON_CPU

    def due(self, step: int) -> bool:
        spaced = step - self._last_step >= (self._setup.plan.steps or 0) / MOST_PROBINGS
        return spaced and time.monotonic() >= self._next_time

    def ask(self, step: int, sampled: Sequence[Sample] = ()) -> None:
        """With no prompts of its own, it shows what the step `sampled`."""
        started = time.monotonic()
        if self._setup.distributed.is_main and (samples := self._answers() or sampled):
            self._events.write(Probed(step=step, samples=tuple(map(_fit_to_show, samples))))
        now = time.monotonic()
        # An untrained model rambles, so its time says little about that of the next answers.
        pause = (TRAINING_PER_PROBE if step else TRAINING_PER_PROBE / 4) * (now - started)
        self._next_time, self._last_step = now + max(pause, SHORTEST_PAUSE), step

    def _answers(self) -> list[Sample]:
        if not self._prompts:
            return []
        renderer = self._setup.rows.renderer
        try:
            with self._setup.batching.generating():
                answers = generate(self._setup.bare, self._prompts, renderer.stop_ids, self._answer_tokens)
        except Exception as error:  # Nothing here is worth losing a run for.
            traceback.print_exc()
            self._events.notice(
                f"The probe prompts could not be answered ({type(error).__name__}). Training goes on."
            )
            self._prompts = []
            return []
        return [
            sample.model_copy(
                update={"answer": renderer.answer_text(ids) + "…" * (ids[-1] not in renderer.stop_ids)}
            )
            for sample, ids in zip(self._samples, answers, strict=True)
        ]


def _fit_to_show(sample: Sample) -> Sample:
    texts = {name: mask(text) for name, text in sample if isinstance(text, str)}
    cut = {
        name: text[:SHOWN_CHARACTERS] + "…" * (len(text) > SHOWN_CHARACTERS) for name, text in texts.items()
    }
    return sample.model_copy(update=cut)
