"""A run at a glance. Only a few lines of its log are parsed, so a list of runs is quick however long they trained."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from tune_magics.specs.base import Spec
from tune_magics.specs.events import Began, Ended, Planned, Saved, Started, Status, Step, Validated
from tune_magics.specs.jobs import TrainJob
from tune_magics.specs.plan import TrainPlan
from tune_magics.store.labels import Label
from tune_magics.store.runs import RunFolder

EventT = TypeVar("EventT", bound=Spec)
Log = bytes | mmap.mmap


@dataclass(frozen=True)
class Summary:
    folder: RunFolder
    job: TrainJob
    label: Label
    status: Status
    plan: TrainPlan | None
    last: Step | None
    validated: Validated | None
    """Of the weights that the run kept, or else the latest."""
    started: float | None
    """When its latest worker did."""


def summarise(run: RunFolder, job: TrainJob) -> Summary:
    with _mapped(run.events_file) as log:
        started_at, started = next(_backwards(log, Started), (0, None))
        ended = next(_backwards(log, Ended, started_at), (0, None))[1]
        saved = next(_backwards(log, Saved, started_at), (0, None))[1] if ended else None
        planned = next(_backwards(log, Planned), (0, None))[1]
        resumed_at, began = next(_backwards(log, Began), (0, None))

        def counts(position: int, step: int) -> bool:
            """Not if it was lost with its worker, and is to be done again."""
            return began is None or position > resumed_at or step <= began.step

        last = next((step for at, step in _backwards(log, Step) if counts(at, step.step)), None)
        validated = None
        for at, point in _backwards(log, Validated):
            if counts(at, point.step):
                validated = point if validated is None or (saved and point.step == saved.step) else validated
                if saved is None or point.step <= saved.step:
                    break
    status: Status = ended.status if ended else "running" if run.has_worker() else run.status
    return Summary(
        run,
        job,
        run.label,
        status,
        planned.plan if planned else None,
        last,
        validated,
        started.time if started else None,
    )


@contextmanager
def _mapped(path: Path) -> Iterator[Log]:
    try:
        file = path.open("rb")
    except OSError:
        yield b""
        return
    with file:
        try:
            log = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except (OSError, ValueError):  # It is empty, or on a file system that cannot map it.
            yield file.read()
            return
        with log:
            yield log


def _backwards(log: Log, kind: type[EventT], first: int = 0) -> Iterator[tuple[int, EventT]]:
    """The events of one kind, the latest first, each after its position."""
    # Inside a JSON string these quotes would be escaped, so no text in the log can pass for an event.
    opening = b'{"type":"%s"' % kind.model_fields["type"].default.encode()
    position = len(log)
    while (position := log.rfind(opening, first, position)) >= 0:
        if (end := log.find(b"\n", position)) >= 0:
            try:
                yield position, kind.model_validate_json(log[position:end])
            except ValidationError:
                continue  # Cut off by a kill or a full disk.
