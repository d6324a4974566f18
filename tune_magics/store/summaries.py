"""A run at a glance. Only a few lines of its log are parsed, so a list of runs is quick however long they trained."""

import functools
import mmap
import re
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
    """The latest up to the weights that the run kept."""
    started: float | None


def summarise(run: RunFolder, job: TrainJob) -> Summary:
    """From the log's opening, and from what follows its last step."""
    with _mapped(run.events_file) as log:
        size, tail = len(log), next(_backwards(log, Step), (0, None))[0]
        restarted_at = next(_backwards(log, Started, tail), (tail, None))[0]
        ended = _latest(log, Ended, restarted_at)
        saved = _latest(log, Saved, tail) if ended else None
        started, planned = _first(log, Started), _latest(log, Planned, tail) or _first(log, Planned)
        began = _latest(log, Began, tail)  # The steps after its own were lost with their worker.
        last = next((step for _, step in _backwards(log, Step) if not began or step.step <= began.step), None)
        upto = saved.step if saved else last.step if last else 0
        points = _backwards(log, Validated) if planned and planned.plan.val_rows else ()
        validated = next((point for _, point in points if point.step <= upto), None)
    return Summary(
        run,
        job,
        run.label,
        ended.status if ended else _unended_status(run, size),
        planned.plan if planned else None,
        last,
        validated,
        started.time if started else None,
    )


def losses(summary: Summary, kind: type[Step | Validated]) -> list[tuple[int, float]]:
    """By step, without parsing the rest of each line. A step that was done again replaces its first attempt."""
    pattern = re.escape(_opening(kind)) + rb',"step":(\d+),"loss":(-?[\d.]+(?:e[-+]?\d+)?),'
    with _mapped(summary.folder.events_file) as log:
        found = {int(step): float(loss) for step, loss in re.findall(pattern, log)}
    return sorted(point for point in found.items() if point[0] <= (summary.last.step if summary.last else 0))


def _unended_status(run: RunFolder, size: int) -> Status:
    if run.has_worker():
        return "running"
    unchanged = size and run.events_file.exists() and run.events_file.stat().st_size == size
    return "failed" if unchanged and not run.closing_file.exists() else run.status


def _latest(log: Log, kind: type[EventT], first: int) -> EventT | None:
    return next(_backwards(log, kind, first), (0, None))[1]


def _first(log: Log, kind: type[EventT]) -> EventT | None:
    position = log.find(_opening(kind), 0)
    return (
        next(_backwards(log, kind, position, position + len(_opening(kind))), (0, None))[1]
        if position >= 0
        else None
    )


@functools.cache
def _opening(kind: type[Spec]) -> bytes:
    """Inside a JSON string these quotes would be escaped, so no text in the log can pass for an event."""
    return b'{"type":"%s"' % kind.model_fields["type"].default.encode()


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


def _backwards(
    log: Log, kind: type[EventT], first: int = 0, before: int | None = None
) -> Iterator[tuple[int, EventT]]:
    """The events of one kind, the latest first, each after its position."""
    opening, position = _opening(kind), len(log) if before is None else before
    while (position := log.rfind(opening, first, position)) >= 0:
        if (end := log.find(b"\n", position)) >= 0:
            try:
                yield position, kind.model_validate_json(log[position:end])
            except ValidationError:
                continue  # Cut off by a kill or a full disk.
