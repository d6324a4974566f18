"""Hugging Face Jobs. The parcel and the result travel through a private dataset repository."""

import re
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from packaging.version import Version

from tune_magics import units
from tune_magics.base_models.hub import hub_token, silent_bar
from tune_magics.base_models.hub_failures import SET_TOKEN, classify
from tune_magics.errors import TuneError, did_you_mean
from tune_magics.host.packages import installed, pip
from tune_magics.planning.estimates import rented_device
from tune_magics.records.jobs import Check
from tune_magics.records.models import Device
from tune_magics.records.remote import Remote
from tune_magics.remote.machine import RESULT, Machine, Progress, State, Unreachable

OLDEST_CLIENT = "2.8"
SETUP_SECONDS = 6 * 60
"""Assumed for installing the packages and downloading the model, which are billed too."""
USUAL_LIMIT_SECONDS = 3600
STOP_POLL_SECONDS = 10
ACTIVE = ("SCHEDULING", "RUNNING")
LABEL = "tune-magics"


def hub_api() -> Any:
    if Version(installed("huggingface_hub") or "0") < Version(OLDEST_CLIENT):
        raise TuneError(
            f"Jobs and endpoints need huggingface_hub {OLDEST_CLIENT} or newer.",
            f'{pip()} install "huggingface_hub>={OLDEST_CLIENT}", and restart the kernel.',
        )
    from huggingface_hub import HfApi

    if not (token := hub_token()):
        raise TuneError("This needs a Hugging Face token, and there is none.", f"First {SET_TOKEN}.")
    return HfApi(token=token)


@contextmanager
def asking_hub(action: str) -> Iterator[None]:
    try:
        yield
    except TuneError:
        raise
    except Exception as error:
        if (failure := classify(error)) is None or failure.cause == "disk full":
            raise
        if getattr(getattr(error, "response", None), "status_code", None) == 402:
            raise TuneError(
                f"Could not {action}: the account has no credit. It says: {failure.said}",
                "Add some at https://huggingface.co/settings/billing.",
            ) from None
        kind = Unreachable if failure.cause in ("unreachable", "rate limit", "hub down") else TuneError
        raise kind(*failure.explained(action, "write").args) from None


def dollars(amount: float) -> str:
    return f"${max(amount, 0.01):,.2f}"


class HfJobs(Machine):
    _started: Any = None
    _asked_at = 0.0

    @property
    def hardware(self) -> tuple[Device, int]:
        """One of its devices, and their number."""
        gpus = self._flavor.accelerator
        if gpus is None:
            return rented_device(None, _gigabytes(self._flavor.ram)), 1
        # Its memory is given for all of them together.
        return rented_device(gpus.model, _gigabytes(gpus.vram) / int(gpus.quantity)), int(gpus.quantity)

    @property
    def hourly_price(self) -> float:
        return self._flavor.unit_cost_usd * {"second": 3600, "minute": 60, "hour": 1}[self._flavor.unit_label]

    def check(self) -> list[Check]:
        self.state()
        return [
            Check(topic="Login", found=f"The token is {self._user}'s, and may list jobs."),
            Check(
                topic="Price", found=f"{self._flavor.pretty_name}, at {dollars(self.hourly_price)} an hour."
            ),
        ]

    def time_limit(self, remote: Remote) -> float:
        expected = remote.expected_seconds
        return self.target.seconds() or (
            round(2 * expected / 60) * 60 + 1800 if expected else USUAL_LIMIT_SECONDS
        )

    def terms(self, remote: Remote) -> str:
        price, limit, expected = self.hourly_price, self.time_limit(remote), remote.expected_seconds
        words = f"It costs {dollars(price)} an hour"
        if expected:
            seconds = expected + SETUP_SECONDS
            words += f": about {dollars(price * seconds / 3600)} for {units.duration(seconds)}"
        return f"{words}, and at most {dollars(price * limit / 3600)} at its time limit of {units.duration(limit)}."

    def state(self) -> State:
        with asking_hub("look up the job"):
            if (job := self._newest()) and job.status.stage in ACTIVE:
                return "active"
            return "ended" if self._api.file_exists(self._repo, RESULT, repo_type="dataset") else "absent"

    def upload(self, parcel: Path, progress: Progress) -> None:
        self.remove()  # It may hold the request to stop an earlier job.
        with asking_hub("upload the job"):
            self._api.create_repo(self._repo, repo_type="dataset", private=True)
            if not self._api.repo_info(self._repo, repo_type="dataset").private:
                raise TuneError(
                    f"The hub made {self._repo} public, so nothing was uploaded.", "Use ssh:// instead."
                )
            self._put(parcel, parcel.name)

    def start(self, seconds: float | None, secrets: Mapping[str, str]) -> None:
        from huggingface_hub import Volume

        with asking_hub("start the job"):
            self._started = self._api.run_job(
                image=self.target.settings.get("image", "python:{}.{}".format(*sys.version_info)),
                command=["python", "/parcel/parcel.zip", "run"],
                secrets={"HF_TOKEN": self._api.token},
                flavor=self._flavor.name,
                timeout=round(seconds or USUAL_LIMIT_SECONDS),
                labels={LABEL: self.name, "name": self.name},
                volumes=[Volume(type="dataset", source=self._repo, mount_path="/parcel")],
            )

    def output(self) -> Iterator[str]:
        with asking_hub("read the job's log"):
            if job := self._newest():
                yield from self._api.fetch_job_logs(job_id=job.id, follow=job.status.stage in ACTIVE)

    def stop(self) -> None:
        with asking_hub("stop the job"):
            job = self._newest()
            if job and job.status.stage == "SCHEDULING":
                self._api.cancel_job(job_id=job.id)
            elif job and job.status.stage == "RUNNING":  # Cancelling it would lose its steps.
                self._put(b"stop", "stop")

    def fetch(self, folder: Path) -> None:
        with asking_hub("download the results"):
            self._api.hf_hub_download(
                self._repo, RESULT, repo_type="dataset", local_dir=folder, tqdm_class=silent_bar()
            )

    def remove(self) -> None:
        with asking_hub("remove the job's repository"):
            self._api.delete_repo(self._repo, repo_type="dataset", missing_ok=True)

    def last_words(self) -> str:
        with suppress(TuneError), asking_hub("look up the job"):
            if job := self._newest():
                return f"It says: {job.status.message or str(job.status.stage).lower()} ({job.url})"
        return ""

    def is_asked_to_stop(self) -> bool:
        if time.monotonic() - self._asked_at > STOP_POLL_SECONDS:
            self._asked_at = time.monotonic()
            with suppress(TuneError), asking_hub("look for a request to stop"):
                if self._api.file_exists(self._repo, "stop", repo_type="dataset"):
                    Path("stop").touch()
        return super().is_asked_to_stop()

    def deliver(self, result: Path) -> None:
        """The job's time limit ends these tries."""
        while True:
            with suppress(Unreachable), asking_hub("upload the results"):
                return self._put(result, RESULT)
            time.sleep(STOP_POLL_SECONDS)

    def _put(self, content: Path | bytes, name: str) -> None:
        self._api.upload_file(
            path_or_fileobj=content, path_in_repo=name, repo_id=self._repo, repo_type="dataset"
        )

    def _newest(self) -> Any:
        if self._started:  # The list may not have it yet.
            return self._api.inspect_job(job_id=self._started.id)
        return max(
            self._api.list_jobs(labels={LABEL: self.name}), key=lambda job: job.created_at, default=None
        )

    @cached_property
    def _api(self) -> Any:
        return hub_api()

    @cached_property
    def _user(self) -> str:
        with asking_hub("log in"):
            return self._api.whoami()["name"]

    @property
    def _repo(self) -> str:
        return f"{self._user}/{self.name}"

    @cached_property
    def _flavor(self) -> Any:
        with asking_hub("look up the prices"):
            offered = {flavor.name: flavor for flavor in self._api.list_jobs_hardware()}
        if (asked := self.target.hardware) not in offered:
            raise TuneError(
                f"Hugging Face Jobs has no flavor {asked}.{did_you_mean(asked, offered)}",
                f"It has: {', '.join(offered)}.",
            )
        return offered[asked]


def _gigabytes(text: str) -> float:
    return float(re.findall(r"[\d.]+", text)[0])
