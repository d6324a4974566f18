"""What the verbs share about other machines: what may be sent there, and how a model there is asked."""

import ipaddress
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urldefrag, urlsplit

from tune_magics import units
from tune_magics.base_models.hosted import HostedModel, endpoint_at
from tune_magics.base_models.hub import hub_token
from tune_magics.errors import TuneError
from tune_magics.host.secrets import adopt_secret
from tune_magics.jobs.executors import executor_of
from tune_magics.records.models import ModelRef
from tune_magics.records.provenance import Classification, strictest
from tune_magics.records.remote import Remote
from tune_magics.records.synthesis import Endpoint
from tune_magics.remote.targets import FOR_JOBS, THIRD_PARTIES, Target, parse_target
from tune_magics.store.deployments import find_deployment
from tune_magics.store.resolve import Reference
from tune_magics.store.runs import RunFolder

KEY_VARIABLE = "TUNE_API_KEY"
HF_ENDPOINTS = ".endpoints.huggingface.cloud"


def remote_for(
    text: str | None,
    *runs: RunFolder | None,
    models: Iterable[ModelRef] = (),
    classification: Classification | None = None,
) -> Remote | None:
    """`runs` and `models` are what would be sent, beside rows of this `classification`."""
    if text is None:
        return None
    target = parse_target(text, FOR_JOBS)
    target.require_allowed(classification)
    require_sendable(target, runs, [Path(model.name) for model in models if model.local])
    return Remote(target=target.text)


def require_sendable(target: Target, runs: Iterable[RunFolder | None], paths: Iterable[Path]) -> None:
    """`paths` are folders of models, or GGUFs."""
    if target.kind in THIRD_PARTIES:
        target.require_allowed(strictest([*map(_of_run, filter(None, runs)), *map(_of_model, paths)]))


def _of_run(run: RunFolder) -> Classification | None:
    return strictest([run.job.classification, _of_model(run.path)])


def _of_model(path: Path) -> Classification | None:
    """What we export carries it along."""
    if path.is_file():
        from gguf import GGUFReader

        field = GGUFReader(path).get_field("tune_magics.classification")
        return field.contents() if field else None
    for folder in map(RunFolder, (path, path.parent) if path.name == "adapter" else (path,)):
        with suppress(OSError, ValueError):
            return folder.provenance.classification
    return None


@dataclass(frozen=True)
class Hosted:
    endpoint: Endpoint
    key_variable: str
    version: int
    """When the server says that its model was made."""

    @property
    def environment(self) -> dict[str, str]:
        return {self.key_variable: _key(self.key_variable)}

    def client(self) -> HostedModel:
        return HostedModel(self.endpoint, self.key_variable, _key(self.key_variable))


def require_trusted(endpoint: Endpoint, *runs: RunFolder | None) -> None:
    """Before it is shown their rows or answers. Only an address of this machine or its network is known to be the user's."""
    host = urlsplit(endpoint.url).hostname or ""
    with suppress(ValueError):
        host = "localhost" if ipaddress.ip_address(host).is_private else host
    for run in filter(None, runs):
        if host != "localhost" and (classification := _of_run(run)) in ("confidential", "restricted"):
            raise TuneError(
                f"The data of run {run.id} is {classification}, so it is not sent to {host}.",
                "Give a server of your own by its address in your network, or through a tunnel.",
            )


def connect(reference: Reference) -> Hosted:
    """A URL may end in #MODEL, for a server with several."""
    url, name = urldefrag(reference.url)
    parts = urlsplit(url)
    is_hubs = parts.scheme == "https" and (parts.hostname or "").endswith(HF_ENDPOINTS)
    if deployment := find_deployment(url):
        record = deployment.record
        if record.endpoint is None:
            executor_of(deployment).sync(deployment)  # It opens the tunnel again.
        variable = "HF_TOKEN" if record.endpoint else KEY_VARIABLE
        return Hosted(
            Endpoint(url=record.url, model=record.model), variable, int(deployment.path.name[-10:], 16)
        )
    unnamed = Hosted(endpoint_at(url, name, KEY_VARIABLE), "HF_TOKEN" if is_hubs else KEY_VARIABLE, 0)
    listed = unnamed.client().models()
    if not name and len(listed) != 1:
        has = f"has {units.count(len(listed), 'model')}, such as {', '.join(list(listed)[:5])}"
        raise TuneError(
            f"{unnamed.endpoint.url} {has if listed else 'lists no model'}.",
            f"Check that it runs and that any key is in {unnamed.key_variable}. Name a model as in URL#MODEL.",
        )
    name = name or next(iter(listed))
    return Hosted(
        unnamed.endpoint.model_copy(update={"model": name}), unnamed.key_variable, listed.get(name, 0)
    )


def _key(variable: str) -> str:
    return (hub_token() if variable == "HF_TOKEN" else adopt_secret(variable)) or ""
