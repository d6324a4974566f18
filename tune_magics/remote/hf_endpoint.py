"""A Hugging Face Inference Endpoint that runs a GGUF in llama.cpp, from a private repository."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tune_magics import units
from tune_magics.bundle.upload import Repository
from tune_magics.errors import TuneError, did_you_mean
from tune_magics.records.base import Reporter
from tune_magics.remote.hf_jobs import asking_hub, dollars, hub_api
from tune_magics.remote.machine import Unreachable
from tune_magics.remote.targets import Target

IMAGE = "ghcr.io/ggml-org/llama.cpp:server"
USUAL_IDLE_SECONDS = 15 * 60
POLL_SECONDS = 3
AT_ONCE = 4
"""Requests, each with a context of its own."""
SPARE_BYTES = 4e9
"""Beside the weights, for the contexts."""


class HfEndpoint:
    def __init__(self, name: str) -> None:
        self._name, self._api = name, hub_api()

    def find(self) -> Any:
        from huggingface_hub.errors import HfHubHTTPError

        with asking_hub("look up the endpoint"):
            try:
                return self._api.get_inference_endpoint(self._name)
            except HfHubHTTPError as error:
                if error.response.status_code == 404:
                    return None
                raise

    def choose_hardware(self, target: Target, size: int) -> Any:
        """By default the cheapest GPU that holds the model."""
        region = target.settings.get("region", "us")
        with asking_hub("look up the prices"):
            offered = {
                own.id: own
                for own in self._api.list_inference_endpoints_hardware()
                if own.regions.get(region, "not_available") != "not_available"
                and not own.deprecated
                and (own.accelerator == "cpu" or own.instance_type.startswith("nvidia"))
            }
        if target.hardware in offered:
            return offered[target.hardware]
        fitting = [
            own
            for own in offered.values()
            if (own.gpu_memory_gb or 0) * 1e9 > size + SPARE_BYTES and not own.reserved
        ]
        if target.hardware or not fitting:
            wanted = target.hardware or f"GPU for a model of {units.size(size)}"
            raise TuneError(
                f"Inference Endpoints offers no {wanted} in {region}.{did_you_mean(target.hardware, offered)}",
                f"Give hf-endpoint:INSTANCE with one of: {', '.join(offered)}.",
            )
        return min(fitting, key=lambda own: own.price_per_hour)

    def terms(self, target: Target, hardware: Any) -> str:
        return (
            f"{hardware.id} costs {dollars(hardware.price_per_hour)} an hour while it starts or runs. After "
            f"{_idle_minutes(target)} minutes without a request it scales to zero, and costs nothing until the next."
        )

    def create(self, target: Target, hardware: Any, files: Sequence[Path], context: int) -> None:
        """`files` are the GGUF and any mmproj."""
        repository = Repository(self._name, self._api.token)
        commit, _ = repository.upload({file.name: file for file in files}, public=False, message="Deploy")
        engine = {
            "url": IMAGE + "-cuda" * (hardware.accelerator == "gpu"),
            "ctxSize": AT_ONCE * context,
            "nParallel": AT_ONCE,
            "threadsHttp": 2 * AT_ONCE,
        } | dict(zip(("modelPath", "mmprojModelPath"), (file.name for file in files), strict=False))
        with asking_hub("create the endpoint"):
            self._api.create_inference_endpoint(
                self._name,
                repository=repository.id,
                revision=commit,
                framework="llamacpp",
                task="text-generation",
                custom_image={"llamacpp": engine},
                env={"LLAMA_ARG_JINJA": "1"},
                accelerator=hardware.accelerator,
                instance_type=hardware.instance_type,
                instance_size=hardware.instance_size,
                region=target.settings.get("region", "us"),
                min_replica=0,
                scale_to_zero_timeout=_idle_minutes(target),
            )

    def await_url(self, reporter: Reporter) -> str | None:
        """None if it has failed, which a notice explains."""
        while True:
            with suppress(Unreachable):
                found = self.find()
                if found is None or found.status in ("failed", "updateFailed"):
                    status = found.raw["status"] if found else {}
                    reporter.notice(
                        status.get("errorMessage") or status.get("message") or "It has been deleted."
                    )
                    return None
                if found.status in ("running", "scaledToZero") and found.url:
                    return f"{found.url}/v1"
                if found.status == "paused":
                    with asking_hub("resume the endpoint"):
                        found.resume()
                reporter.phase(f"The endpoint is {found.status}, which takes some minutes")
            time.sleep(POLL_SECONDS)

    def remove(self) -> None:
        with asking_hub("delete the endpoint"):
            if self.find():
                self._api.delete_inference_endpoint(self._name)
            self._api.delete_repo(f"{self._api.whoami()['name']}/{self._name}", missing_ok=True)


def _idle_minutes(target: Target) -> int:
    return round((target.seconds("idle") or USUAL_IDLE_SECONDS) / 60)
