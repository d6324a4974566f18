"""Train on several devices: the worker starts torchrun, and torchrun starts this module once for each."""

import os
import subprocess
import sys
import threading
import time
import traceback
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil

from tune_magics.records.events import Ended
from tune_magics.store import handover
from tune_magics.store.events import EventWriter
from tune_magics.store.files import remove, replacing
from tune_magics.store.runs import RunFolder
from tune_magics.worker.process import Stop, collect_seldom, explain_failure

POLL_SECONDS = 0.5
AGAIN = "out of memory"
"""The key in torchrun's store, and then the message of each outcome, by which sharded processes ask for a new start."""


def supervise(run: RunFolder, stop: Stop) -> Ended:
    """One sharded process cannot retry a pass by itself, so all start again from the last checkpoint, more frugally."""
    restarts = 0
    while (ended := _attempt(run, stop, restarts)).message == AGAIN:
        restarts += 1
    return ended


def _attempt(run: RunFolder, stop: Stop, restarts: int) -> Ended:
    job, began = run.job, run.history.began
    cluster = job.cluster
    environment = {"OMP_NUM_THREADS": str(max(1, (psutil.cpu_count(logical=False) or 1) // job.devices))}
    meeting = [
        "--rdzv-backend=static",
        f"--rdzv-endpoint={cluster.rdzv_endpoint}",
        f"--node-rank={cluster.node_rank}",
    ]
    if cluster.nnodes == 1:
        meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        environment |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    remove(_outcomes(run))
    command = [sys.executable, "-P", "-m", "torch.distributed.run", *meeting, f"--rdzv-id={cluster.rdzv_id}"]
    command += [f"--nnodes={cluster.nnodes}", f"--nproc-per-node={job.devices}"]
    command += ["-m", __name__, str(run.path), str(os.getpid()), str(restarts)]
    with ExitStack() as offer:
        own = offer.enter_context(handover.offering(handover.receive())) | {"PYTHONSAFEPATH": "1"}
        torchrun = subprocess.Popen(command, env=environment | dict(os.environ) | own)
        while torchrun.poll() is None:
            if run.history.began is not began:
                offer.close()  # Every process has taken it by now.
                stop.defer()
            time.sleep(0.1)

    reports = sorted(_outcomes(run).glob("*.json"), key=lambda file: file.stat().st_mtime_ns)
    outcomes = [Ended.model_validate_json(file.read_bytes()) for file in reports]
    remove(_outcomes(run))
    if again := [outcome for outcome in outcomes if outcome.message == AGAIN]:
        return again[0]
    if failed := [outcome for outcome in outcomes if outcome.status == "failed"]:
        return failed[0]  # The others failed because this one did.
    if len(outcomes) < job.devices:
        raise run.silent_failure()
    return outcomes[-1]


def _outcomes(run: RunFolder) -> Path:
    return run.path / ".ranks"


def _end_with(worker: psutil.Process) -> None:
    """The worker holds the run's lock, so nothing may write to the run once it is gone."""
    with suppress(psutil.Error):
        while worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.1)
    os._exit(1)


def _report(run: RunFolder, ended: Ended) -> NoReturn:
    with replacing(_outcomes(run) / f"{os.environ['LOCAL_RANK']}.json") as scratch:
        scratch.write_text(ended.model_dump_json(), encoding="utf-8")
    sys.stdout.flush()
    os._exit(int(ended.status == "failed"))


def _start_again_on_request(run: RunFolder, store: Any) -> None:
    """From a thread, since the process itself waits for one that will not come."""
    with suppress(RuntimeError):  # The store goes with the first machine's torchrun.
        while not store.check([AGAIN]):
            time.sleep(POLL_SECONDS)
        _report(run, Ended(status="stopped", message=AGAIN))


def _train(run: RunFolder, events: EventWriter, restarts: int) -> Ended:
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    from tune_magics.worker.train.distributed import Distributed
    from tune_magics.worker.train.job import train
    from tune_magics.worker.train.sharding import OutOfStep

    events.phase("Waiting for the other devices")
    distributed = Distributed.join(restarts)
    asking, watching = (TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])) for _ in range(2))
    threading.Thread(target=_start_again_on_request, args=(run, watching), daemon=True).start()
    try:
        return Ended(status=train(run, events, Stop(run), distributed))
    except OutOfStep:
        traceback.print_exc()
        asking.set(AGAIN, "")
        time.sleep(60)  # The thread ends the process.
        raise MemoryError from None
    except Exception:
        with suppress(RuntimeError):
            if asking.check([AGAIN]):  # Another process has left for that reason.
                return Ended(status="stopped", message=AGAIN)
        raise


def main() -> None:
    collect_seldom()
    handover.receive()
    run, local_rank = RunFolder(Path(sys.argv[1])), int(os.environ["LOCAL_RANK"])
    threading.Thread(target=_end_with, args=(psutil.Process(int(sys.argv[2])),), daemon=True).start()
    events = EventWriter(run.events_file if local_rank == 0 else Path(os.devnull))
    try:
        ended = _train(run, events, int(sys.argv[3]))
    except Exception as error:
        ended = Ended.by(explain_failure(error, run.path, run.log_file))
        traceback.print_exc()
    _report(run, ended)


if __name__ == "__main__":
    main()
