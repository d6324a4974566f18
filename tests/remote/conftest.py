"""A real sshd on loopback, and a real Slurm in a network namespace of its own."""

import getpass
import os
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import tune_magics as tune
from tests.conftest import colour_rows, missing, write_jsonl
from tests.verbs.test_train import wait_for

STEPS = 120
OPTIONS = {"max_steps": STEPS, "batch_size": 4, "lr": 1e-4, "precision": "fp32", "val_every": 60}


def script(path, line):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'#!/bin/sh\nexec {line} "$@"\n')
    path.chmod(0o755)


def end(*processes):
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def processes_in(folder):
    """Those that a test's own job has started there."""
    found = psutil.process_iter(["cwd", "cmdline"])
    return [process for process in found if Path(process.info["cwd"] or "/").is_relative_to(folder)]


class Sshd:
    def __init__(self, folder):
        self.folder, self.known_hosts, self.config = folder, folder / "known_hosts", folder / "ssh_config"
        for key in ("host", "user", "other"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
            f"PidFile none\nStrictModes no\nUsePAM no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
            # A login script that prints, as many do.
            f'ForceCommand printf Welcome; export PATH={folder}/bin:$PATH; eval "$SSH_ORIGINAL_COMMAND"\n'
            f"SetEnv HOME={folder} OMP_NUM_THREADS=1 CUDA_VISIBLE_DEVICES= PIP_NO_INDEX=1\n"
        )
        self.trust("host")
        self.identify("user")
        script(folder / "bin" / "ssh", f"{shutil.which('ssh')} -F {self.config}")
        self.start()

    def trust(self, key):
        self.known_hosts.write_text(f"lab {(self.folder / f'{key}.pub').read_text()}" if key else "")

    def identify(self, key):
        # The user's own setting would accept any new key. Ours must win over it.
        self.config.write_text(
            f"Host lab\nHostName 127.0.0.1\nPort {self.port}\nHostKeyAlias lab\nIdentityFile {self.folder / key}\n"
            f"IdentitiesOnly yes\nIdentityAgent none\nUserKnownHostsFile {self.known_hosts}\nStrictHostKeyChecking no\n"
        )

    def start(self):
        self._server = psutil.Popen(["/usr/sbin/sshd", "-D", "-f", self.folder / "sshd_config"])
        wait_for(lambda: self._server.poll() is not None or self._server.net_connections())
        assert self._server.poll() is None

    def cut(self):
        """The server and every open connection."""
        if self._server.poll() is None:
            sessions = [own for own in self._server.children(recursive=True) if own.name().startswith("sshd")]
            end(self._server, *sessions)
            self._server.wait()


@pytest.fixture(scope="session")
def shared_sshd(tmp_path_factory):
    if not (Path("/usr/sbin/sshd").exists() and shutil.which("ssh")):
        missing("OpenSSH's server and client are not installed.")
    with suppress(PermissionError):
        Path("/run/sshd").mkdir(exist_ok=True)
    server = Sshd(tmp_path_factory.mktemp("sshd"))
    yield server
    server.cut()


@pytest.fixture
def sshd(shared_sshd, monkeypatch):
    """Its `place` is a target's host and folder, with a name that would do harm if a shell read it."""
    server = shared_sshd
    server.base = server.folder / "it's $(touch ran) a folder"
    server.place = f"//lab{server.base},python={sys.executable}"
    monkeypatch.setenv("PATH", f"{server.folder / 'bin'}:{os.environ['PATH']}")
    yield server
    end(*processes_in(server.base))
    shutil.rmtree(server.base / "jobs", ignore_errors=True)
    server.trust("host")
    server.identify("user")
    server.cut()
    server.start()
    assert not [*server.folder.rglob("ran"), *Path.home().glob("ran")]


@pytest.fixture
def slurm(sshd, tmp_path):
    """It has no authentication, so nothing outside its namespace can reach it."""
    if not Path("/usr/sbin/slurmd").exists() or subprocess.call(["unshare", "--net", "true"]):
        missing("Slurm is not installed, or no network namespace can be made.")
    folder, user = tmp_path / "slurm", getpass.getuser()
    folder.mkdir()
    host, config = socket.gethostname().partition(".")[0], folder / "slurm.conf"
    config.write_text(
        f"ClusterName=test\nSlurmctldHost={host}(127.0.0.1)\nSlurmUser={user}\nSlurmdUser={user}\n"
        "AuthType=auth/none\nCredType=cred/none\nProctrackType=proctrack/linuxproc\nTaskPlugin=task/none\n"
        f"StateSaveLocation={folder}\nSlurmdSpoolDir={folder}\nSlurmctldPidFile={folder}/ctl.pid\n"
        f"SlurmdPidFile={folder}/d.pid\nSlurmctldLogFile={folder}/ctl.log\nSlurmdLogFile={folder}/d.log\n"
        "MpiDefault=none\nMailProg=/bin/true\nReturnToService=2\nSlurmdParameters=config_overrides\n"
        "SchedulerParameters=sched_interval=1,batch_sched_delay=0\n"
        f"NodeName={host} NodeAddr=127.0.0.1 CPUs=1\nPartitionName=main Nodes=ALL Default=YES State=UP\n"
    )
    offline = Path(__file__).parents[1] / "offline.py"
    daemons = f"export SLURM_CONF={config}; /usr/sbin/slurmctld -D -c & /usr/sbin/slurmd -D & wait"
    holder = psutil.Popen(
        ["unshare", "--net", sys.executable, offline, "/bin/sh", "-c", daemons], stderr=subprocess.DEVNULL
    )
    wait_for(lambda: len(holder.children()) == 2)
    for name in ("sbatch", "squeue", "scancel", "sinfo", "scontrol"):
        inside = f"nsenter --net=/proc/{holder.pid}/ns/net env SLURM_CONF={config} /usr/bin/{name}"
        script(sshd.folder / "bin" / name, inside)

    def ask(*command):
        return subprocess.run(command, capture_output=True, text=True).stdout

    try:
        wait_for(lambda: "idle" in ask("sinfo"))
        yield ask
    finally:
        end(*holder.children(recursive=True), holder)
        holder.wait()


@pytest.fixture(scope="session")
def rows(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("rows") / "colours.jsonl", colour_rows(48))


@pytest.fixture(scope="session")
def local_run(rows, tiny_base, tmp_path_factory):
    """What every run on another machine must equal."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNE_HOME", str(tmp_path_factory.mktemp("local-runs")))
        return tune.train(rows, model=tiny_base, **OPTIONS)
