"""A machine that the user's own ssh reaches, with their config, keys and agent."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from tune_magics import units
from tune_magics.errors import TuneError
from tune_magics.records.jobs import Check
from tune_magics.remote.machine import RESULT, Machine, Progress, State, Unreachable

# It means the same to sh, csh and fish. Everything else goes through stdin.
RUN_STDIN = "import sys,json;exec(json.loads(sys.stdin.buffer.readline()))"
OPTIONS = (
    "BatchMode=yes",
    "StrictHostKeyChecking=yes",
    "ConnectTimeout=20",
    "ServerAliveInterval=10",
    "ServerAliveCountMax=3",
    "RemoteCommand=none",
    "ForwardAgent=no",
)
# These two are on_host.py's own, which Windows cannot import.
REPLY, TRY_AGAIN = b"@tune-reply\n", 75
OLD_PYTHON, NO_PYTHON, SSH_FAILED = 76, 127, 255
VERSION_CHECK = f"sys.version_info < (3, 11) and sys.exit({OLD_PYTHON})"
CHUNK_BYTES = 2**20


def socket_of(name: str, uid: int) -> str:
    """Where a deployed model listens. Only its owner can open it, which is not so for a port."""
    return f"/tmp/{name}-{uid}/socket"


class SshMachine(Machine):
    has_own_gpus = False
    tunnel_port: int | None = None
    """A port of this machine that leads to the job's socket while its output is read."""

    def check(self) -> list[Check]:
        found = self._description
        words = f"Python {found['python']}. {found['folder']} has {units.size(found['free'])} free."
        return [Check(topic="Login", found=f"{self.target.place} answers. {words}")]

    def state(self) -> State:
        return self._ask("state")

    def known_models(self) -> set[str]:
        return set(self._description["models"])

    def upload(self, parcel: Path, progress: Progress) -> None:
        size = parcel.stat().st_size
        # If the pipe breaks, the exit status says why.
        with (
            self._calling("receive", size=size) as (to_host, _),
            parcel.open("rb") as file,
            suppress(BrokenPipeError),
        ):
            while chunk := file.read(CHUNK_BYTES):
                to_host.write(chunk)
                progress(file.tell(), size)

    def start(self, seconds: float | None, secrets: Mapping[str, str]) -> None:
        self._ask("start", secrets=dict(secrets))

    def output(self) -> Iterator[str]:
        tunnel = []
        if self.tunnel_port:
            ends = f"127.0.0.1:{self.tunnel_port}:{socket_of(self.name, self._description['uid'])}"
            tunnel = ["-oExitOnForwardFailure=yes", "-oControlPath=none", "-L", ends]
        with suppress(EOFError), self._calling("follow", tunnel) as (_, reply):
            for line in _after_greeting(reply):
                if line == b"@tune-end\n":
                    raise EOFError  # ssh itself would wait for every client of the tunnel to leave.
                if line.endswith(b"\n"):
                    yield line.replace(b"\0", b"").decode(errors="replace").rstrip("\n")

    def stop(self) -> None:
        self._ask("stop")

    def fetch(self, folder: Path) -> None:
        with self._calling("fetch") as (_, reply), (folder / RESULT).open("wb") as file:
            shutil.copyfileobj(_after_greeting(reply), file)

    def remove(self) -> None:
        self._ask("remove")

    @cached_property
    def _description(self) -> dict[str, Any]:
        return self._ask("describe")

    def _ask(self, action: str, **request: Any) -> Any:
        with self._calling(action, **request) as (_, reply):
            answer = _after_greeting(reply).read()
        if not answer and action in ("state", "describe"):
            raise TuneError(
                f"{self.target.place} lets you log in, but does not run a command.",
                "For a pod, use its direct address and port, not the provider's proxy.",
            )
        return json.loads(answer) if answer else None

    @contextmanager
    def _calling(
        self, action: str, options: Sequence[str] = (), **request: Any
    ) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
        """Run an action of on_host.py. Gives its stdin and stdout."""
        target, pipe = self.target, subprocess.PIPE
        request |= {
            "action": action,
            "name": self.name,
            "folder": target.folder,
            "slurm": target.kind == "slurm",
        }
        script = Path(__file__).with_name("on_host.py").read_text("utf-8")
        lines = [f"{VERSION_CHECK}\nexec({script!r})", request]
        with tempfile.TemporaryFile() as errors:
            process = subprocess.Popen(self._command(options), stdin=pipe, stdout=pipe, stderr=errors)
            assert process.stdin and process.stdout
            try:
                with suppress(BrokenPipeError):
                    process.stdin.write("".join(json.dumps(line) + "\n" for line in lines).encode())
                    process.stdin.flush()
                yield process.stdin, process.stdout
            except BaseException:
                process.kill()
                raise
            finally:
                process.communicate()
            if process.returncode:
                errors.seek(0)
                raise self._failure(process.returncode, errors.read().decode(errors="replace"))

    def _command(self, options: Sequence[str]) -> list[str]:
        target = self.target
        if target.host is None:
            return [
                str(Path(target.settings.get("python", sys.executable)).expanduser()),
                "-I",
                "-c",
                RUN_STDIN,
            ]
        if not shutil.which("ssh"):
            raise TuneError("There is no ssh on this machine.", "Install OpenSSH's client.")
        own = [f"-o{option}" for option in OPTIONS] + (list(options) or ["-oClearAllForwardings=yes"])
        python = target.settings.get("python", "python3")
        return ["ssh", "-T", *own, *self._login, f"{python} -I -c '{RUN_STDIN}'"]

    @property
    def _login(self) -> list[str]:
        target = self.target
        return [
            *(["-p", target.port] if target.port else []),
            "@".join(filter(None, [target.user, target.host])),
        ]

    def _failure(self, code: int, errors: str) -> TuneError:
        place, login = self.target.host or self.target.place, " ".join(["ssh", *self._login])
        said = next(reversed(errors.strip().splitlines()), "").strip()[:300]
        if code in (OLD_PYTHON, NO_PYTHON):
            return TuneError(
                f"{place} has no Python 3.11 or newer as {self.target.settings.get('python', 'python3')}.",
                "Add the path of one to the target, as in ,python=~/venv/bin/python",
            )
        if code == SSH_FAILED and "HAS CHANGED" in errors:
            return TuneError(
                f"The host key of {place} has changed, so nothing was sent. Someone may be listening in.",
                f"If the machine is new, as a new pod is, run `{login}`: it says how to remove the old key.",
            )
        if code == SSH_FAILED and "Host key verification failed" in errors:
            return TuneError(
                f"The host key of {place} is not known, so nothing was sent.",
                f"Run `{login}` once in a terminal, and accept the key if its fingerprint is right.",
            )
        if code == SSH_FAILED and ("Permission denied" in errors or "authentication failures" in errors):
            return TuneError(
                f"{place} refused the login: {said}",
                f"`{login}` must work without a question. Use ssh-copy-id and ssh-add; or, where a code is asked "
                "for, stay logged in with ControlMaster.",
            )
        if code in (SSH_FAILED, TRY_AGAIN) or code < 0:
            return Unreachable(
                f"Could not reach {self.target.place}: {said or 'the connection was cut'}",
                f"Check that `{login}` works." if self.target.host else "Check that squeue works.",
            )
        return TuneError(
            f"On {place}: {said}",
            "Mend that there. The target can name another folder, as in ssh://HOST/scratch/me.",
        )


def _after_greeting(reply: IO[bytes]) -> IO[bytes]:
    while reply.readline() not in (REPLY, b""):
        pass
    return reply
