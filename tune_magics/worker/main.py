"""Run the job in a folder: `python -m tune_magics.worker.main FOLDER`."""

import os
import pkgutil
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from tune_magics.records.events import Ended, Started
from tune_magics.records.jobs import TrainRequest
from tune_magics.scratch import make_scratch, remove_scratch
from tune_magics.store import checkpoints, handover, mirror
from tune_magics.store.events import EventWriter
from tune_magics.store.files import remove_partial_writes
from tune_magics.store.folders import AnswersFolder, SynthFolder, TokensFolder
from tune_magics.store.job_folder import JobFolder
from tune_magics.store.ownership import remove_own
from tune_magics.store.runs import ExportFolder, RunFolder
from tune_magics.store.summaries import write_summary
from tune_magics.worker.process import Stop, StoppableEvents, Stopped, collect_seldom, explain_failure

# By a request's kind: its folder, and a function of that folder and a reporter. Each imports its own libraries.
HANDLERS: dict[str, tuple[type[JobFolder], str]] = {
    "tokens": (TokensFolder, "tune_magics.worker.token_check:check_tokens"),
    "survey": (RunFolder, "tune_magics.worker.survey:take_survey"),
    "rewards": (TokensFolder, "tune_magics.worker.reward_trial:try_rewards"),
    "answers": (AnswersFolder, "tune_magics.worker.infer.answers:answer_rows"),
    "synth": (SynthFolder, "tune_magics.worker.infer.synthesis:synthesise"),
    "export": (ExportFolder, "tune_magics.worker.export.job:export"),
    "import": (TokensFolder, "tune_magics.worker.importing:import_model"),
    "deploy": (JobFolder, "tune_magics.worker.infer.server:serve_deployment"),
    "doctor": (JobFolder, "tune_magics.worker.doctor:examine"),
    "self-test": (JobFolder, "tune_magics.self_test.trials:self_test"),
}


def work(
    folder: JobFolder,
    on_exit: Callable[[int], object],
    on_start: Callable[[Stop, EventWriter], object] = lambda *_: None,
) -> None:
    """A worker's whole life, under any executor. `on_exit` gets the exit code while the lock is still held."""
    stop = Stop(folder)
    with FileLock(folder.lock_file, timeout=30), StoppableEvents(folder.events_file, stop) as events:
        folder.closing_file.unlink(missing_ok=True)
        handover.receive.cache_clear()
        handover.receive()
        events.write(Started(pid=os.getpid(), time=time.time()))
        remove_partial_writes(folder.path)
        try:
            on_start(stop, events)
            ended = _do_job(folder, events, stop)
        except Stopped:
            ended = Ended(status="stopped")
        except Exception as error:
            ended = Ended.by(explain_failure(error, folder.path, folder.log_file))
            with suppress(OSError), folder.log_file.open("a", encoding="utf-8", errors="replace") as log:
                traceback.print_exc(file=log)
        stop.defer()
        events.write(ended)
        if (run := RunFolder(folder.path)).train_file.exists():
            _close_run(run, events)
        on_exit(int(ended.status == "failed"))


def _do_job(folder: JobFolder, events: EventWriter, stop: Stop) -> Ended:
    events.phase("Starting")  # So that the panel has something to say while the libraries load.
    job = folder.read_job()
    if job.remote or folder.away_file.exists():
        return pkgutil.resolve_name("tune_magics.worker.relay:relay")(folder, events, stop)
    if isinstance(job, TrainRequest):  # The one job that can stop halfway with something to keep.
        return _train(RunFolder(folder.path), events, stop)
    kind, handler = HANDLERS[job.kind]
    pkgutil.resolve_name(handler)(kind(folder.path), events)
    return Ended(status="succeeded")


def _train(run: RunFolder, events: EventWriter, stop: Stop) -> Ended:
    if run.job.devices * run.job.cluster.nnodes > 1:
        return pkgutil.resolve_name("tune_magics.worker.train.ranks:supervise")(run, stop)
    return Ended(status=pkgutil.resolve_name("tune_magics.worker.train.job:train")(run, events, stop))


def _close_run(run: RunFolder, events: EventWriter) -> None:
    if run.has_weights and run.status == "succeeded":
        run.keep_closing_events()
        remove_own(run.path, run.checkpoints.name)
        remove_own(run.path, checkpoints.starting_weights(run).name)
        if run.job.settings.keeps_best:
            remove_own(run.path, checkpoints.best_weights(run).name)
    if run.has_weights and run.status != "failed":
        mirror.try_push(run, events)
    with suppress(OSError):  # Without it, readers work the summary out from the log.
        write_summary(run)


def main() -> None:
    collect_seldom()
    scratch: list[Path] = []

    def on_start(stop: Stop, events: EventWriter) -> None:
        # What libraries leave in TMPDIR then goes with this process, even if it is killed.
        scratch.append(make_scratch())
        tempfile.tempdir = os.environ["TMPDIR"] = str(scratch[0])
        stop.end_process_on_request(events)

    def on_exit(code: int) -> None:
        for folder in scratch:
            remove_scratch(folder)
        sys.stdout.flush()
        os._exit(code)  # Whoever waits for the lock then also finds the GPU's memory free.

    work(JobFolder(Path(sys.argv[1])), on_exit, on_start)


if __name__ == "__main__":
    main()
