"""The append-only event log: one writer, any number of readers."""

import functools
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter, ValidationError

from tune_magics.records.events import (
    TRAINING,
    Began,
    Ended,
    Event,
    Notice,
    Phase,
    Planned,
    Probed,
    Saved,
    Started,
    Step,
    Validated,
)
from tune_magics.records.models import TrainPlan

PHASE_INTERVAL_SECONDS = 0.25
CUT_OFF = (
    "The end of the event log is missing, so the curve may stop short. The run had finished, and is whole."
)


class EventWriter:
    """The worker's `Reporter`."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("ab", buffering=0)
        self._lock = threading.Lock()
        self._last_phase = ("", 0.0)
        if self._file.tell():
            self._file.write(b"\n")  # Closes a line that a killed worker may have left open.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def write(self, event: Event) -> None:
        with self._lock:
            self._file.write(event.model_dump_json().encode() + b"\n")

    def phase(self, label: str, done: float | None = None, total: float | None = None) -> None:
        last_label, last_time = self._last_phase
        if label != last_label or time.monotonic() - last_time >= PHASE_INTERVAL_SECONDS:
            self._last_phase = (label, time.monotonic())
            self.write(Phase(label=label, done=done, total=total))

    def notice(self, message: str) -> None:
        self.write(Notice(message=message))


@functools.cache
def _event_type() -> TypeAdapter[Event]:
    return TypeAdapter(Event)


def parse_event(line: str | bytes) -> Event | None:
    try:
        return _event_type().validate_json(line)
    except ValidationError:
        return None  # Cut off by a kill or a full disk.


@dataclass
class History:
    """What a log adds up to. `refresh` reads only what is new."""

    path: Path
    started: Started | None = None
    first_started: float | None = None
    phase: Phase | None = None
    notices: list[str] = field(default_factory=list)
    plan: TrainPlan | None = None
    began: Began | None = None
    steps: list[Step] = field(default_factory=list)
    validations: list[Validated] = field(default_factory=list)
    probes: list[Probed] = field(default_factory=list)
    saved_step: int | None = None
    ended: Ended | None = None
    _offset: int = 0

    @property
    def is_training(self) -> bool:
        """Whether the run is taking steps, so that the latest step describes it better than its phase."""
        return bool(self.steps) and (self.phase is None or self.phase.label == TRAINING)

    def refresh(self) -> None:
        try:
            with self.path.open("rb") as log:
                log.seek(self._offset)
                new = log.read()
        except FileNotFoundError:
            return
        complete = new[: new.rfind(b"\n") + 1]
        self._offset += len(complete)
        self._apply_lines(complete)

    def close_from(self, closing_file: Path) -> None:
        if self.ended is None:
            self._apply_lines(closing_file.read_bytes())
            self._apply(Notice(message=CUT_OFF))

    def _apply_lines(self, lines: bytes) -> None:
        for line in lines.splitlines():
            if event := parse_event(line):
                self._apply(event)

    def _apply(self, event: Event) -> None:
        match event:
            case Started():
                self.started, self.phase, self.ended = event, None, None
                self.first_started = self.first_started or event.time
            case Phase():
                self.phase = event
            case Notice() if event.message not in self.notices:
                self.notices.append(event.message)
            case Planned():
                self.plan = event.plan
            case Began():
                self.began = event
                self.steps = [step for step in self.steps if step.step <= event.step]
                self.validations = [point for point in self.validations if point.step <= event.step]
                self.probes = [probed for probed in self.probes if probed.step <= event.step]
            case Step():
                self.steps.append(event)
            case Validated():
                self.validations = [point for point in self.validations if point.step < event.step] + [event]
            case Probed():
                self.probes = [probed for probed in self.probes if probed.step < event.step] + [event]
            case Saved():
                self.saved_step = event.step
            case Ended():
                self.ended = event
