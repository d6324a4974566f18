"""Run a job that was sent to this machine: `python -m tune_magics.remote.agent submit|run|pack`.

It prints the worker's events as `@tune NUMBER EVENT`, since a job's output is all that some targets show of it.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

from tune_magics.base_models.download import model_folder
from tune_magics.errors import TuneError
from tune_magics.host.machine import device_count, device_environment
from tune_magics.host.packages import LLAMA_REQUIREMENT, LLAMA_WHEEL_INDEX, has_llama, llama_wheel
from tune_magics.jobs.runner import Job, request_stop, run, wait
from tune_magics.records.events import Ended, Event, Notice, Phase
from tune_magics.records.jobs import DeployRequest, TrainRequest
from tune_magics.records.remote import Manifest
from tune_magics.remote.machine import RESULT, machine_for
from tune_magics.remote.parcel import HANDOVER, MANIFEST, hub_models, pack_result
from tune_magics.remote.slurm import SlurmCluster
from tune_magics.remote.ssh import socket_of
from tune_magics.remote.targets import parse_target
from tune_magics.store import checkpoints
from tune_magics.store.deployments import SOCKET_VARIABLE
from tune_magics.store.folders import AnswersFolder
from tune_magics.store.job_folder import JobFolder
from tune_magics.store.runs import RunFolder


class NewLines:
    def __init__(self, path: Path, start: int) -> None:
        self._path, self._offset = path, start

    def read(self) -> list[str]:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            *lines, _ = file.read().split(b"\n")
            self._offset += sum(len(line) + 1 for line in lines)
            return [line.decode(errors="replace") for line in lines]
        return []


class Agent:
    def __init__(self) -> None:
        self._manifest = manifest = Manifest.model_validate_json(Path(MANIFEST).read_bytes())
        self._machine = machine_for(parse_target(manifest.target), manifest.name)
        self._folder = folder = JobFolder(Path(manifest.folder).absolute())
        self._request = folder.read_job()
        self._events, self._log = (
            NewLines(folder.events_file, manifest.log_bytes),
            NewLines(folder.log_file, 0),
        )
        # An earlier job of a Slurm chain has printed these.
        self._number, _ = len(self._events.read()), self._log.read()
        self._signals: list[int] = []
        self._is_stopping = self._goes_on = False
        self._last_phase = 0.0

    def submit(self) -> None:
        """On a login node, which has the token and the network that a compute node may lack."""
        assert isinstance(self._machine, SlurmCluster)
        self._install_llama()
        for model in hub_models(self._folder):
            model_folder(model, self)
        if not self._machine.is_asked_to_stop():
            _tell(Phase(label="Waiting in Slurm's queue"))
            self._machine.queue()

    def run(self, earlier_progress: str | None = None) -> None:
        """`earlier_progress` is what the previous job of a Slurm chain started from."""
        if Path(RESULT).exists():
            return
        for number in (signal.SIGUSR1, signal.SIGTERM):
            signal.signal(number, lambda number, _: self._signals.append(number))
        self._progress = self._saved_progress()
        if earlier_progress and self._progress == earlier_progress:
            raise TuneError(
                "The time limit ended the job before it had saved anything.", "Raise time= in the target."
            )
        self._install_llama()
        Path("begun").touch()
        job = self._job()
        try:
            run(job, lambda _: self._watch())
        finally:
            self._echo()
            if socket := job.environment.get(SOCKET_VARIABLE):
                shutil.rmtree(Path(socket).parent, ignore_errors=True)
        is_unfinished = self._folder.status != "succeeded" and not self._machine.is_asked_to_stop()
        if is_unfinished and self._goes_on and self._folder.status == "stopped":
            _tell(Notice(message="A Slurm job reached its time limit, and the next one goes on from there."))
            _tell(Phase(label="Waiting in Slurm's queue"))
        elif not (is_unfinished and signal.SIGTERM in self._signals):  # Slurm may requeue it.
            self.pack()

    def pack(self, ended: Ended | None = None) -> None:
        if self._folder.has_worker():  # It has outlived its agent.
            request_stop(self._folder)
            wait(self._folder)
        ended = ended or self._folder.history.ended or Ended.by(self._folder.failure())
        pack_result(self._folder, self._manifest, ended, Path(RESULT))
        self._machine.deliver(Path(RESULT))

    def fail(self, error: Exception) -> None:
        traceback.print_exc()
        own = (
            error if isinstance(error, TuneError) else TuneError(repr(error)[:300], log=self._folder.log_file)
        )
        _tell(ended := Ended.by(own))
        if Path("begun").exists() and not Path(RESULT).exists():
            self.pack(ended)

    def phase(self, label: str, done: float | None = None, total: float | None = None) -> None:
        if time.monotonic() - self._last_phase > 1:
            self._last_phase = time.monotonic()
            _tell(Phase(label=label, done=done, total=total))

    def notice(self, message: str) -> None:
        _tell(Notice(message=message))

    def _job(self) -> Job[JobFolder]:
        request, path, devices = self._request, self._folder.path, 1
        if isinstance(request, TrainRequest):
            devices = device_count(request.asked.get("devices"), self._machine.has_own_gpus, request.shard)
            request = request.model_copy(update={"devices": devices})
        environment = device_environment(devices) if isinstance(request, TrainRequest) else {}
        if isinstance(request, DeployRequest):
            environment[SOCKET_VARIABLE] = socket_of(self._manifest.name, os.getuid())
        return Job(
            request=request,
            kind=JobFolder,
            parent=path.parent,
            key=path.name,
            environment=environment,
            handover=Path(HANDOVER).read_bytes() if Path(HANDOVER).exists() else b"",
        )

    def _watch(self) -> None:
        self._echo()
        if self._is_stopping:
            return
        machine = self._machine
        is_late = machine.is_near_limit(self._manifest.seconds, self._signals)
        # Now, in case saving outlasts the limit.
        self._goes_on = is_late and self._progress is not None and machine.queue_successor(self._progress)
        if is_late and not self._goes_on:
            self.notice("The job was stopped before its time limit. time= in the target sets another.")
        if is_late or self._signals or machine.is_asked_to_stop():
            self._is_stopping = True
            request_stop(self._folder)

    def _echo(self) -> None:
        for line in self._log.read():
            print(line)
        for line in self._events.read():
            print("@tune", self._number, line)
            self._number += 1
        sys.stdout.flush()

    def _saved_progress(self) -> str | None:
        """None for a job that cannot resume."""
        path = self._folder.path
        if self._request.kind == "train":
            return (
                "".join(newest.name for newest in checkpoints.newest_first(RunFolder(path).checkpoints)[:1])
                or "0"
            )
        partial = AnswersFolder(path).partial_file
        return (
            str(partial.stat().st_size if partial.exists() else 0)
            if self._request.kind == "answers"
            else None
        )

    def _install_llama(self) -> None:
        if not self._manifest.needs_llama or has_llama():
            return
        _tell(Phase(label="Installing llama.cpp"))
        install = [sys.executable, "-m", "pip", "install", "-q", LLAMA_REQUIREMENT]
        prebuilt = ["--only-binary=llama-cpp-python", f"--extra-index-url={LLAMA_WHEEL_INDEX}{llama_wheel()}"]
        if subprocess.call([*install, *prebuilt]) and subprocess.call(install):
            raise TuneError(
                "llama-cpp-python has no wheel for that machine, and could not be compiled there.",
                "Install a C++ compiler there.",
            )


def _tell(event: Event) -> None:
    print("@tune -", event.model_dump_json(), flush=True)


if __name__ == "__main__":
    agent = Agent()
    try:
        getattr(agent, sys.argv[1])(*sys.argv[2:])
    except Exception as error:
        agent.fail(error)
        sys.exit(1)
