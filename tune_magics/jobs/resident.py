"""A worker that keeps a model loaded, behind a pipe. It ends when the pipe closes, so never outlives the kernel."""

import queue
import subprocess
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Protocol

from tune_magics.errors import TuneError
from tune_magics.jobs.executors.local import spawn
from tune_magics.records.base import Record, Reporter
from tune_magics.records.events import Ended, Phase
from tune_magics.records.examples import Message
from tune_magics.records.images import image_files, images_in
from tune_magics.records.resident import Answered, Ask, Inspect, Load, Piece, Ready, Reply, Sampling, Seen
from tune_magics.scratch import keep_scratch, make_scratch, remove_scratch
from tune_magics.store.job_folder import reported_failure, unexplained_exit

loaded_models: "weakref.WeakSet[Closable]" = weakref.WeakSet()
"""The chats and experiments that hold a model in memory. Each loads it again when it is next needed."""


class Closable(Protocol):
    def close(self) -> None: ...


def unload_models() -> None:
    for holder in loaded_models:
        holder.close()


class Resident:
    def __init__(self, load: Load | Inspect, environment: Mapping[str, str], reporter: Reporter) -> None:
        scratch = make_scratch()
        self._log_file = scratch / "worker.log"
        environment = {**environment, "TMPDIR": str(scratch)}
        self._process = spawn(
            "resident", str(self._log_file), log_file=self._log_file, environment=environment, piped=True
        )
        self._failures: list[TuneError] = []
        self.close = weakref.finalize(self, _end, self._process, self._log_file, self._failures)
        self._latest_id = 0
        # Read by a thread, so that an interrupt never lands in the middle of a line.
        self._replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=_read, args=(self._process.stdout, self._replies), daemon=True).start()
        try:
            self._send(load)
            while not isinstance(reply := self._receive(0), Ready):
                assert isinstance(reply, Phase)
                reporter.phase(reply.label, reply.done, reply.total)
        except BaseException:
            self.close()
            raise
        self.port = reply.port

    @property
    def alive(self) -> bool:
        return self.close.alive and self._process.returncode is None

    def ask(
        self, messages: list[Message], sampling: Sampling, without_adapter: bool = False
    ) -> Iterator[Piece | Answered]:
        """Leaving the iterator early, or asking something else, cancels the answer."""
        images = [
            (image, image_files.path(image)) for turn in messages for image in images_in(turn["content"])
        ]
        request_id = self._request(
            messages=messages, sampling=sampling, without_adapter=without_adapter, images=images
        )
        try:
            while request_id == self._latest_id:
                reply = self._receive(request_id)
                assert isinstance(reply, Piece | Answered)
                yield reply
                if isinstance(reply, Answered):
                    return
        except BaseException:
            if request_id == self._latest_id:
                self._request()
            raise

    def look_at(self, what: str, messages: list[Message], sampling: Sampling) -> Seen:
        reply = self._receive(self._request(look_at=what, messages=messages, sampling=sampling))
        assert isinstance(reply, Seen)
        return reply

    def _request(self, **fields: Any) -> int:
        self._latest_id += 1
        self._send(Ask(id=self._latest_id, **fields))
        return self._latest_id

    def _send(self, request: Record) -> None:
        assert self._process.stdin is not None
        try:
            line = request.model_dump_json().encode() + b"\n"
        except ValueError:
            raise TuneError("The message holds bytes that are not valid text.", "Send it as UTF-8.") from None
        with suppress(OSError, ValueError):  # A dead worker is reported by the next read.
            self._process.stdin.write(line)
            self._process.stdin.flush()

    def _receive(self, request_id: int) -> Phase | Ready | Piece | Answered | Seen:
        while line := self._replies.get():
            reply = Reply.model_validate_json(line)
            if reply.id != request_id:
                continue  # The rest of a cancelled answer.
            if not isinstance(reply.content, Ended):
                return reply.content
            self._failures.append(reported_failure(reply.content, self._log_file))
            break
        else:
            self._failures.append(unexplained_exit(self._log_file))
            self.close()
        raise TuneError(*self._failures[-1].args)


def _read(stream: IO[bytes], lines: "queue.SimpleQueue[bytes]") -> None:
    with stream:
        for line in stream:
            lines.put(line)
    lines.put(b"")


def _end(process: "subprocess.Popen[bytes]", log_file: Path, failures: list[TuneError]) -> None:
    assert process.stdin is not None
    with suppress(OSError):
        process.stdin.close()
    process.kill()
    process.wait()
    if any(failure.log for failure in failures):
        keep_scratch(log_file.parent)
    remove_scratch(log_file.parent)
