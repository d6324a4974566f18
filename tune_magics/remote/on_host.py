"""What is done on a host that we log in to. It arrives as text on stdin, and needs only Python's own library.

A request follows it as one JSON line, so no name, path or token is ever part of a command.
"""

import fcntl
import getpass
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

REPLY = b"\n@tune-reply\n"
"""What a login script has printed ends here."""
TRY_AGAIN = 75
QUEUE_SECONDS = 15  # Between questions to Slurm, which many users share.


class Host:
    def __init__(self, request: dict[str, Any]) -> None:
        self.request, self.name = request, request["name"]
        self.base = Path(request["folder"]).expanduser().absolute()
        self.job = self.base / "jobs" / self.name
        self.out = sys.stdout.buffer

    def describe(self) -> dict[str, Any]:
        self.base.mkdir(parents=True, exist_ok=True)
        if self.request["slurm"] and not shutil.which("sbatch"):
            sys.exit("There is no sbatch, so this is no Slurm login node.")
        return {
            "python": sys.version.split()[0],
            "folder": str(self.base),
            "free": shutil.disk_usage(self.base).free,
            "uid": os.getuid(),
            "models": [path.name for path in self.base.glob("models/[!.]*")],
        }

    def state(self) -> str:
        if self._is_locked() or self._is_queued():
            return "active"
        return "ended" if (self.job / "begun").exists() else "absent"

    def receive(self) -> None:
        self.job.mkdir(parents=True, exist_ok=True)
        partial = self.job.with_name(f".{self.name}.{os.getpid()}")
        try:
            with partial.open("wb") as file:
                shutil.copyfileobj(sys.stdin.buffer, file)
            if partial.stat().st_size != self.request["size"]:
                sys.exit(TRY_AGAIN)
            if self.state() == "absent":
                self.remove()
                self.job.mkdir()
                partial.replace(self.job / "parcel.zip")
        finally:
            partial.unlink(missing_ok=True)

    def start(self) -> None:
        """The job inherits the lock, and so holds it from this moment until it ends."""
        if self.state() != "absent":
            return
        with (self.job / "lock").open("a") as lock, (self.job / "output.log").open("ab") as log:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            process = subprocess.Popen(
                [sys.executable, "parcel.zip", "submit" if self.request["slurm"] else "run"],
                cwd=self.job,
                env=os.environ | self.request["secrets"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                pass_fds=[lock.fileno()],
            )
            (self.job / "process").write_text(json.dumps([socket.gethostname(), process.pid]))

    def follow(self) -> None:
        asked = 0.0
        with suppress(FileNotFoundError), (self.job / "output.log").open("rb") as log:
            while True:
                is_over = not self._is_locked()
                if is_over and self.request["slurm"]:
                    pause = 1 if (self.job / "result.zip").exists() else QUEUE_SECONDS
                    if is_over := time.monotonic() - asked > pause:
                        is_over, asked = not self._is_queued(), time.monotonic()
                # A byte that the reader drops. Writing it shows whether anyone still reads.
                self.out.write(log.read() or b"\0")
                self.out.flush()
                if is_over:
                    self.out.write(b"\n@tune-end\n")
                    return
                time.sleep(0.25)

    def stop(self) -> None:
        if not self.job.exists():
            return
        (self.job / "stop").touch()
        if self._is_locked() and not (self.job / "begun").exists():  # It is installing or downloading.
            host, pid = json.loads((self.job / "process").read_text())
            if host == socket.gethostname():
                os.killpg(pid, signal.SIGKILL)
        if self.request["slurm"]:
            self._slurm("scancel", "--state=PENDING")

    def fetch(self) -> None:
        result = self.job / "result.zip"
        if not result.exists():  # The job was killed. Its checkpoints are still worth having.
            subprocess.run(
                [sys.executable, "parcel.zip", "pack"], cwd=self.job, stdout=sys.stderr, check=True
            )
        with result.open("rb") as file:
            shutil.copyfileobj(file, self.out)

    def remove(self) -> None:
        shutil.rmtree(self.job, ignore_errors=True)

    def _is_locked(self) -> bool:
        try:
            with (self.job / "lock").open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, FileNotFoundError) as error:
            return isinstance(error, BlockingIOError)
        return False

    def _is_queued(self) -> bool:
        return bool(self.request["slurm"] and self._slurm("squeue", "--noheader", "--format=%i").strip())

    def _slurm(self, *command: str) -> bytes:
        whose = [f"--name={self.name}", f"--user={getpass.getuser()}"]
        done = subprocess.run([*command, *whose], stdout=subprocess.PIPE, check=False)
        if done.returncode:
            sys.exit(TRY_AGAIN)
        return done.stdout


def main() -> None:
    os.umask(0o077)
    host = Host(json.loads(sys.stdin.buffer.readline()))
    host.out.write(REPLY)
    try:
        if (answer := getattr(host, host.request["action"])()) is not None:
            host.out.write(json.dumps(answer).encode())
    except OSError as error:
        sys.exit(f"{error.strerror}: {error.filename or host.base}")


if __name__ == "__main__":
    main()
