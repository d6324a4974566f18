"""What the model answered to the probe prompts as it trained."""

from collections.abc import Sequence
from dataclasses import dataclass

from tune_magics.panels.curves import spread
from tune_magics.specs.events import Probed, Sample

MOST_MOMENTS = 12
MOST_PROMPTS = 8


@dataclass(frozen=True)
class Moment:
    step: int
    sample: Sample

    @property
    def matches(self) -> bool:
        return self.sample.expected is not None and self.sample.answer.strip() == self.sample.expected.strip()


@dataclass(frozen=True)
class Probe:
    moments: list[Moment]
    """Of one prompt, the earliest first."""

    @property
    def base(self) -> Moment | None:
        return self.moments[0] if self.moments[0].step == 0 else None

    @property
    def latest(self) -> Moment:
        return self.moments[-1]

    @property
    def changes(self) -> list[Moment]:
        answers = [None, *(moment.sample.answer for moment in self.moments)]
        return [
            now for now, before in zip(self.moments, answers, strict=False) if now.sample.answer != before
        ]


def probes_of(events: Sequence[Probed]) -> list[Probe]:
    """One for each of the latest prompts. Where prompts change at every step, each has only that moment."""
    if not events:
        return []
    shown = [events[index] for index in spread(len(events), MOST_MOMENTS)]
    return [
        Probe(
            [
                Moment(event.step, event.samples[place])
                for event in shown
                if place < len(event.samples) and event.samples[place].prompt == sample.prompt
            ]
        )
        for place, sample in enumerate(events[-1].samples[:MOST_PROMPTS])
    ]
