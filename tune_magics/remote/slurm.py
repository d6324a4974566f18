"""A Slurm cluster: its login node is prepared over ssh, and then queues the job."""

import getpass
import math
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path

from tune_magics.errors import TuneError
from tune_magics.remote.ssh import SshMachine

USUAL_SECONDS = 2 * 3600
SAVING_SECONDS = 300
# Slurm writes a job's environment into a file.
OUR_SECRETS = re.compile(r"HF_TOKEN|KAGGLE_\w+|TUNE_\w+_KEY")
FLAGS = {"cpus": "cpus-per-task"} | {
    name: name for name in ("partition", "mem", "account", "qos", "constraint")
}


class SlurmCluster(SshMachine):
    has_own_gpus = True

    def is_near_limit(self, seconds: float | None, signals: Collection[int]) -> bool:
        return signal.SIGUSR1 in signals

    def queue_successor(self, progress: str) -> bool:
        self.queue(progress)
        return True

    def deliver(self, result: Path) -> None:
        """A successor may have been queued just before the job finished."""
        whose = [f"--name={self.name}", f"--user={getpass.getuser()}"]
        subprocess.run(["scancel", "--state=PENDING", *whose], check=False)

    def queue(self, *arguments: str) -> None:
        """On the cluster, in the job's directory. Jobs of one name run one after the other."""
        settings, seconds = self.target.settings, self.target.seconds() or USUAL_SECONDS
        options = [f"--job-name={self.name}", "--dependency=singleton", "--nodes=1", "--ntasks=1"]
        options += ["--output=output.log", "--open-mode=append", f"--time={math.ceil(seconds / 60)}"]
        options.append(f"--signal=B:USR1@{round(min(SAVING_SECONDS, seconds / 4))}")
        if (gpus := settings.get("gpus", "1")) != "0":
            options.append(f"--gres=gpu:{gpus}")
            settings = {"cpus": "4", "mem": "32G"} | settings  # A cluster's own defaults are often too small.
        options += [f"--{FLAGS[name]}={value}" for name, value in settings.items() if name in FLAGS]
        command = shlex.join([sys.executable, "-P", "-m", "tune_magics.remote.agent", "run", *arguments])
        # What an enclosing job was given must not shape this one.
        inherited = re.compile(rf"{OUR_SECRETS.pattern}|SLURM_(?!CONF).+|CUDA_VISIBLE_DEVICES")
        done = subprocess.run(
            ["sbatch", *options],
            input=f"#!/bin/sh\nexec {command}\n",
            env={name: value for name, value in os.environ.items() if not inherited.fullmatch(name)},
            capture_output=True,
            text=True,
            check=False,
        )
        print(done.stdout + done.stderr, end="", flush=True)
        if done.returncode:
            raise TuneError(
                f"Slurm refused the job: {' '.join(done.stderr.split())[:300]}",
                "Add what the cluster wants to the target: partition=, gpus=, time=, account=, qos=, cpus= or mem=.",
            )
