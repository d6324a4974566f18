"""The worker of a job that runs on another machine. It sends the job, copies its events, and fetches its results.

If it dies, the job goes on there, and `away.json` tells the next relay where.
"""

import signal
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from tune_magics.base_models.hub import hub_token
from tune_magics.errors import TuneError
from tune_magics.records.events import Ended, Event, Phase, Saved, Started
from tune_magics.records.jobs import DeployRequest
from tune_magics.records.remote import Away, Remote
from tune_magics.remote.machine import RESULT, Unreachable, machine_for
from tune_magics.remote.parcel import ENDED, Parcel, hub_models, identity, place_result, unpack_result
from tune_magics.remote.ssh import SshMachine
from tune_magics.remote.targets import parse_target
from tune_magics.store import handover
from tune_magics.store.events import EventWriter, parse_event
from tune_magics.store.files import scratch_beside, write_atomically
from tune_magics.store.job_folder import JobFolder
from tune_magics.store.runs import cache_key
from tune_magics.worker.process import Stop, Stopped, explain_failure

Result = TypeVar("Result")

LONGEST_PAUSE_SECONDS = 30
STOP_PATIENCE_SECONDS = 30
FETCHES = 3


def relay(folder: JobFolder, events: EventWriter, stop: Stop) -> Ended:
    stop.defer()
    with suppress(ValueError):  # Off the main thread. A laptop that shuts down must not stop the job.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return Relay(folder, events, stop).run()


class Relay:
    def __init__(self, folder: JobFolder, events: EventWriter, stop: Stop) -> None:
        self._folder, self._events, self._stop, self._request = folder, events, stop, folder.read_job()
        if (away := folder.away) is None:
            assert self._request.remote
            # A job that was given up may still be there, and must not be taken for this one.
            given_up = folder.given_up_file.exists() and folder.given_up_file.read_text("utf-8")
            name = f"tune-{self._request.kind}-{cache_key(identity(folder, self._request), given_up)}"
            target = parse_target(self._request.remote.target)
            away = Away(target=target.text, place=target.place, name=name)
        self._away, self._place = away, away.place
        self._machine = machine_for(parse_target(away.target), away.name)
        if isinstance(self._request, DeployRequest) and isinstance(self._machine, SshMachine):
            self._machine.tunnel_port = self._request.port
        self._mirror = Mirror(folder, events)
        self._has_asked_to_stop = False

    def run(self) -> Ended:
        try:
            if not self._away.started:
                self._send()
            if self._away.ended is None:
                self._follow()
                self._keep(ended=self._bring_back())
            self._patiently(self._machine.remove)
        except Exception as error:
            if not self._folder.away_file.exists():
                raise
            if self._away.ended is None:
                raise self._lost(explain_failure(error, self._folder.path, self._folder.log_file)) from error
            self._events.notice(
                f"{self._away.name} could not be removed from {self._place}. Remove it yourself."
            )
        self._folder.away_file.unlink()
        assert self._away.ended
        return self._away.ended

    def _send(self) -> None:
        machine, remote = self._machine, self._request.remote or Remote(target=self._away.target)
        self._events.phase(f"Reaching {self._place}")
        if machine.state() != "absent":
            self._events.notice(f"{self._place} already has this job, so it is followed and not sent again.")
            self._keep(started=True, cannot_stop=machine.cannot_stop)
            return
        self._folder.away_file.unlink(missing_ok=True)
        terms, seconds = machine.terms(remote), machine.time_limit(remote)
        self._events.notice(f"This runs on {self._place}. {terms}".strip())
        try:
            with scratch_beside(self._folder.path / "parcel") as scratch:
                scratch.mkdir(0o700)
                parcel, packing = scratch / "parcel.zip", partial(self._progress, "Packing the job")
                contents = Parcel(self._folder, machine.known_models())
                contents.write(
                    parcel, self._away.target, self._away.name, seconds, handover.receive(), packing
                )
                self._progress(sending := f"Sending the job to {self._place}")
                machine.upload(parcel, partial(self._progress, sending))
            self._progress(f"Waiting for {self._place} to start the job")
            self._keep(terms=terms, cannot_stop=machine.cannot_stop)
            token = hub_token() if hub_models(self._folder) else None
            machine.start(seconds, {"HF_TOKEN": token} if token else {})
        except (Exception, Stopped):
            # The order to start may have arrived, though its answer did not.
            if not self._folder.away_file.exists() or self._patiently(machine.state) == "absent":
                self._folder.away_file.unlink(missing_ok=True)
                with suppress(TuneError):
                    machine.remove()
                raise
        self._keep(started=True)

    def _follow(self) -> None:
        pool = ThreadPoolExecutor(1)
        reading: Future[None] | None = None
        pause = 0.0

        def is_active() -> bool:
            nonlocal reading, pause
            self._pass_on_stop()
            if reading and not reading.done():
                return True
            if finished := reading:
                reading = None
                finished.result()
            if self._machine.state() != "active":
                return False
            time.sleep(pause)  # A job that has not begun has no output to wait on.
            reading, pause = pool.submit(self._read_output), 3
            return True

        if self._away.lost:
            self._patiently(self._machine.state)
            self._keep(lost=False)
        while self._patiently(is_active):
            time.sleep(0.1)
        pool.shutdown()

    def _read_output(self) -> None:
        self._mirror.copy(self._machine.output())

    def _pass_on_stop(self) -> None:
        if self._stop.requested and self._away.cannot_stop:
            self._events.notice(f"{self._place} cannot stop a job from here. {self._away.cannot_stop}")
            self._folder.stop_file.unlink(missing_ok=True)
        elif self._stop.requested and not self._has_asked_to_stop:
            self._machine.stop()
            self._has_asked_to_stop = True

    def _bring_back(self) -> Ended:
        with suppress(TuneError):  # Only for the log, and for the words of a job that has no result.
            self._read_output()
        if self._patiently(self._machine.state) == "absent":
            if self._mirror.ended or self._stop.requested:
                return self._in_own_words(self._mirror.ended or Ended(status="stopped"))
            message = f"The job on {self._place} ended and left no result. {self._machine.last_words()}"
            return self._in_own_words(Ended(status="failed", message=message.strip(), in_log=True))
        for _ in range(FETCHES):
            self._events.phase(f"Fetching the results from {self._place}")
            with scratch_beside(self._folder.path / "result") as scratch:
                scratch.mkdir()
                self._patiently(partial(self._machine.fetch, scratch))
                if unpack_result(scratch / RESULT, result := scratch / "result"):
                    place_result(result, self._folder)
                    self._mirror.complete(result / "events.jsonl")
                    return self._in_own_words(Ended.model_validate_json((result / ENDED).read_bytes()))
        raise TuneError(f"The results from {self._place} arrived damaged {FETCHES} times, and were not used.")

    def _in_own_words(self, ended: Ended) -> Ended:
        """The log that a message points to is the copy here."""
        if not ended.in_log:
            return ended
        return ended.model_copy(update={"fix": f"Its log has the details: {self._folder.log_file}"})

    def _patiently(self, work: Callable[[], Result]) -> Result:
        """Try for as long as the connection is away, unless the user is waiting for a stop."""
        pause, deadline = 0.5, None
        while True:
            try:
                result = work()
            except Unreachable as error:
                if self._stop.requested:
                    deadline = deadline or time.monotonic() + STOP_PATIENCE_SECONDS
                    if time.monotonic() > deadline:
                        raise
                self._events.phase(f"{error.message.rstrip('.')}. The job goes on there. Trying again")
                pause = min(2 * pause, 2 if deadline else LONGEST_PAUSE_SECONDS)
                waking = time.monotonic() + pause
                while time.monotonic() < waking and (deadline or not self._stop.requested):
                    time.sleep(0.1)
            else:
                if pause > 0.5:
                    self._events.write(self._mirror.phase)
                return result

    def _lost(self, error: TuneError) -> TuneError:
        name, message = self._away.name, f"{error.message} The job may still be on {self._place}."
        if self._away.lost and self._stop.requested:
            self._folder.away_file.replace(self._folder.given_up_file)
            return TuneError(
                f"{message} It is now given up.", f"If it still runs, end it there: it is called {name}."
            )
        self._keep(lost=True)
        return TuneError(
            message,
            f"{error.fix} Then the same command follows it again. If the machine is gone for good, "
            f"%tune stop {name} gives the job up.".strip(),
        )

    def _progress(self, label: str, done: float | None = None, total: float | None = None) -> None:
        if self._stop.requested:
            raise Stopped
        self._events.phase(label, done, total)

    def _keep(self, **changes: object) -> None:
        self._away = self._away.model_copy(update=changes)
        write_atomically(self._folder.away_file, self._away.model_dump_json(indent=1))


class Mirror:
    """Copies a job's output, which comes again from its first line after every break, into the folder's logs."""

    def __init__(self, folder: JobFolder, events: EventWriter) -> None:
        self._folder, self._events = folder, events
        self._lines = self._next_number = 0
        self._has_gap = False
        self.phase = Phase(label="Following the job")
        self.ended: Ended | None = None
        """Of a job that failed before it had a worker."""

    def copy(self, output: Iterable[str]) -> None:
        with self._folder.log_file.open("a", encoding="utf-8", buffering=1) as log:
            for count, line in enumerate(output, 1):
                is_new, self._lines = count > self._lines, max(count, self._lines)
                sign, number, text = [*line.split(" ", 2), "", ""][:3]
                if sign == "@tune" and number.isdecimal():
                    self._take(int(number), text)
                elif is_new and (sign, number) == ("@tune", "-"):
                    event = parse_event(text)
                    self.ended = event if isinstance(event, Ended) else self.ended
                    self._write(event)
                elif is_new:
                    print(line, file=log)

    def complete(self, log: Path) -> None:
        """From the job's own log. Only now is `Saved` true of this folder."""
        events = [parse_event(line) for line in log.read_bytes().split(b"\n")]
        for event in events[0 if self._has_gap else self._next_number :]:
            self._write(event)
        for saved in [event for event in events if isinstance(event, Saved)][-1:]:
            self._events.write(saved)

    def _take(self, number: int, text: str) -> None:
        if number >= self._next_number:
            event = parse_event(text)
            self._has_gap |= number > self._next_number or bool(text and event is None)
            self._next_number = number + 1
            self._write(event)

    def _write(self, event: Event | None) -> None:
        if isinstance(event, Phase):
            self.phase = event
        if event and not isinstance(event, Started | Saved | Ended):
            self._events.write(event)
