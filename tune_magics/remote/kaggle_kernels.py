"""Kaggle's free GPUs. The parcel goes as a private dataset, and a private script runs it."""

import importlib.util
import io
import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from tune_magics import units
from tune_magics.errors import TuneError
from tune_magics.host.packages import pip
from tune_magics.records.jobs import Check
from tune_magics.records.remote import Remote
from tune_magics.remote.machine import RESULT, Machine, Progress, State, Unreachable
from tune_magics.scratch import Scratch

LONGEST_SECONDS = 12 * 3600
DATASET_POLL_SECONDS, DATASET_POLLS = 2, 900
ACTIVE = ("QUEUED", "RUNNING", "CANCEL_REQUESTED", "NEW_SCRIPT")
PARCEL = "parcel.bin"  # Kaggle would unpack a .zip.
SCRIPT = f"""import glob, os, subprocess, sys

[parcel] = glob.glob("/kaggle/input/**/{PARCEL}", recursive=True)
subprocess.run([sys.executable, parcel, "run"], env=os.environ | {{"TUNE_OUTPUT": "/kaggle/working"}})
"""
LOG_IN = "Set KAGGLE_API_TOKEN to a token from https://www.kaggle.com/settings, or run `kaggle auth login`."


class Missing(TuneError):
    """Kaggle answers the same for what does not exist and for what is someone else's."""


class KaggleKernels(Machine):
    @property
    def cannot_stop(self) -> str:  # type: ignore[override]
        return f"Stop its session at https://www.kaggle.com/code/{self._slug}, which loses its steps."

    def check(self) -> list[Check]:
        with self._asking("look up the quota"):
            quota = self._api.quota_view().gpu_quota
        left = (quota.total_time_allowed - quota.time_used).total_seconds() if quota else 0
        return [
            Check(topic="Login", found=f"You are {self._user}."),
            Check(topic="Quota", found=f"{units.duration(left)} of GPU time are left this week.")
            if left > 0
            else Check(
                topic="Quota",
                found="No GPU time is left.",
                verdict="error",
                fix="Wait for the new week. A new account must first verify a phone number.",
            ),
        ]

    def time_limit(self, remote: Remote) -> float:
        return min(self.target.seconds() or LONGEST_SECONDS, LONGEST_SECONDS)

    def terms(self, remote: Remote) -> str:
        return (
            f"It uses your GPU quota for at most {units.duration(self.time_limit(remote))}. Kaggle cannot stop a job "
            "from here, nor keep a secret, so no token is sent and a gated model cannot be downloaded."
        )

    def state(self) -> State:
        try:
            with self._asking("look up the job"):
                if self._api.kernels_status(self._slug).status.name in ACTIVE:
                    return "active"
                files = self._api.kernels_list_files(self._slug).files or ()
                return "ended" if any(file.name == RESULT for file in files) else "absent"
        except Missing:
            return "absent"

    def upload(self, parcel: Path, progress: Progress) -> None:
        self.remove()
        about = {"id": self._data, "title": self._data.partition("/")[2], "licenses": [{"name": "other"}]}
        folder = parcel.rename(parcel.with_name(PARCEL)).parent
        (folder / "dataset-metadata.json").write_text(json.dumps(about))
        with self._asking("upload the job"):
            if error := self._api.dataset_create_new(str(folder), public=False, quiet=True).error:
                raise TuneError(f"Kaggle refused the upload: {error}", "Run this again in a minute.")
        for waited in range(DATASET_POLLS):  # A script that is pushed sooner does not see it.
            with suppress(Missing, Unreachable), self._asking("look up the upload"):
                if (status := self._api.dataset_status(self._data)) == "ready":
                    return
                if status == "failed":
                    break
            progress(waited, 0)
            time.sleep(DATASET_POLL_SECONDS)
        raise TuneError("Kaggle did not finish taking the upload in.", "Run this again.")

    def start(self, seconds: float | None, secrets: Mapping[str, str]) -> None:
        about = {"id": self._slug, "title": self.name, "code_file": "job.py", "language": "python"}
        wishes = {"kernel_type": "script", "is_private": True, "enable_gpu": True, "enable_internet": True}
        with Scratch() as folder, self._asking("start the job"):
            (folder / "job.py").write_text(SCRIPT)
            (folder / "kernel-metadata.json").write_text(
                json.dumps(about | wishes | {"dataset_sources": [self._data]})
            )
            answer = self._api.kernels_push(
                str(folder), str(round(seconds or LONGEST_SECONDS)), "NvidiaTeslaT4"
            )
        if answer.error:
            raise TuneError(
                f"Kaggle refused the job: {answer.error}", "%tune doctor --remote kaggle shows your quota."
            )

    def output(self) -> Iterator[str]:
        with suppress(Missing), self._asking("read the job's log"):
            for entry in self._api.kernels_logs_stream(self._slug):
                yield from str(entry.get("data", "")).rstrip("\n").split("\n")

    def stop(self) -> None:
        raise TuneError("Kaggle cannot stop a job from here.", self.cannot_stop)

    def fetch(self, folder: Path) -> None:
        with self._asking("download the results"):
            self._api.kernels_output(self._slug, str(folder), file_pattern=f"^{RESULT}$", force=True)

    def remove(self) -> None:
        with suppress(Missing), self._asking("remove the job"):
            self._api.kernels_delete(self._slug, no_confirm=True)
        with suppress(Missing), self._asking("remove the job's data"):
            self._api.dataset_delete(*self._data.split("/"), no_confirm=True)

    def last_words(self) -> str:
        with suppress(TuneError), self._asking("look up the job"):
            found = self._api.kernels_status(self._slug)
            return f"It says: {found.failure_message or found.status.name.lower()}"
        return ""

    def deliver(self, result: Path) -> None:
        shutil.move(result, Path(os.environ["TUNE_OUTPUT"], RESULT))

    @cached_property
    def _api(self) -> Any:
        if importlib.util.find_spec("kaggle") is None:
            raise TuneError("Kaggle's client is not installed.", f'{pip()} install "kaggle>=2.2"')
        try:
            with redirect_stdout(io.StringIO()):  # Without a login, it prints a page of help and exits.
                from kaggle.api.kaggle_api_extended import KaggleApi

                api = KaggleApi()
                api.authenticate()
        except SystemExit:
            raise TuneError("Kaggle needs a login, and there is no valid one.", LOG_IN) from None
        return api

    @property
    def _user(self) -> str:
        with self._asking("log in"):
            return self._api.get_config_value("username")

    @property
    def _slug(self) -> str:
        return f"{self._user}/{self.name}"

    @property
    def _data(self) -> str:
        """A dataset and a script cannot share a title."""
        return f"{self._slug}-data"

    @contextmanager
    def _asking(self, action: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            # The client turns some refusals into a ValueError.
            cause = error.__context__ if type(error) is ValueError else error
            if not type(cause).__module__.startswith("requests"):
                raise
            status = getattr(getattr(cause, "response", None), "status_code", None)
            if status == 401:
                raise TuneError(f"Could not {action}: Kaggle refuses the login.", LOG_IN) from None
            if status is None or status == 429 or status >= 500:
                raise Unreachable(f"Could not reach Kaggle to {action}.", "Run this again later.") from None
            kind = Missing if status in (403, 404) else TuneError
            raise kind(
                f"Could not {action}: Kaggle answers {status}.", "See your account at kaggle.com."
            ) from None
