"""`deploy`: serve a GGUF from another machine, for longer than this kernel lives."""

import re
import socket
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from pydantic import Field

from tune_magics.base_models.hosted import HostedModel
from tune_magics.base_models.hub import sampled_digest
from tune_magics.display.live import JobView, Live, phase_fields
from tune_magics.errors import TuneError, writing_to
from tune_magics.jobs.executors import executor_of
from tune_magics.jobs.runner import Job, run, stop_and_wait
from tune_magics.records.events import SERVING
from tune_magics.records.jobs import DeployRequest
from tune_magics.records.remote import Deployment, Remote
from tune_magics.records.resident import USUAL_CONTEXT
from tune_magics.records.synthesis import Endpoint
from tune_magics.remote.hf_endpoint import HfEndpoint
from tune_magics.remote.targets import FOR_SERVING, Target, parse_target
from tune_magics.store.deployments import DeploymentFolder, deployments_home
from tune_magics.store.files import remove
from tune_magics.store.runs import RunFolder, cache_key, create_home
from tune_magics.verbs.chat.backends import ChatModel, TargetOptions, serve_target
from tune_magics.verbs.remote import KEY_VARIABLE, require_sendable
from tune_magics.verbs.serve import Server, Service
from tune_magics.verbs.verb import verb

TUNNEL_SECONDS = 60


class DeployOptions(TargetOptions, frozen=True):
    to: str
    """Where to serve it: ssh://HOST, or hf-endpoint, which is paid for by the hour."""
    port: int = Field(default=0, ge=0, le=65535)
    """For ssh: the port of this machine at which the tunnel begins; 0 picks a free one."""


@verb(DeployOptions)
def deploy(options: DeployOptions) -> Server:
    """Serve a GGUF from your own server or a Hugging Face endpoint, over the OpenAI chat API."""
    target = parse_target(options.to, FOR_SERVING)
    if options.port and target.kind != "ssh":
        raise TuneError("--port is for the tunnel of ssh://HOST.", "Leave it out.")
    model = serve_target(options)
    load, own_run = model.load, RunFolder(model.run) if model.run else None
    require_sendable(target, [own_run], [] if own_run else [load.path])
    key = cache_key(sampled_digest(load.path).hex(), target.text, load.context, load.gpu_layers, options.port)
    stem = re.sub(r"[^\w.-]+", "-", load.path.stem)[:60].strip("-.")
    folder = DeploymentFolder(deployments_home() / f"{stem}-{key}")
    record = Deployment(
        target=target.text,
        place=target.place,
        label=model.label,
        model=load.path.stem,
        run=own_run.id if own_run else None,
    )
    with writing_to(folder.path):
        create_home()
    with Live("deploy", model.label) as live:
        if target.kind == "ssh":
            _over_ssh(folder, record, model, options.port, live)
        else:
            _to_endpoint(folder, record.model_copy(update={"endpoint": f"tune-{key}"}), model, target, live)
    return server_of(folder)


def server_of(folder: DeploymentFolder) -> Server:
    record, name = folder.record, folder.path.name
    tunnel = "It listens only for this machine's ssh tunnel."
    facts = [("Runs on", f"{record.place}. {record.terms or tunnel}"), ("To end it", f"%tune stop {name}")]
    return Server(
        Service(
            verb="deploy",
            label=record.label,
            url=record.url,
            model=record.model,
            run=folder.run,
            stop=partial(_stop, folder),
            is_up=lambda: folder.is_deployed,
            key="huggingface_hub.get_token()" if record.endpoint else '"none"',
            facts=facts,
            has_page=not record.endpoint,
        )
    )


def _over_ssh(folder: DeploymentFolder, record: Deployment, model: ChatModel, port: int, live: Live) -> None:
    if folder.is_deployed:
        request = folder.read_job()
        record = folder.record
    else:
        load, port = model.load, _free_port(port)
        request = DeployRequest(
            remote=Remote(target=record.target),
            gguf=load.path,
            context=load.context,
            gpu_layers=load.gpu_layers,
            system=model.trained_system,
            port=port,
        )
        record = record.model_copy(update={"url": f"http://127.0.0.1:{port}/v1"})
    job = Job(
        request=request,
        kind=DeploymentFolder,
        parent=folder.path.parent,
        key=folder.path.name,
        write_inputs=lambda own: own.keep(record),
    )
    client = HostedModel(Endpoint(url=record.url, model=record.model), KEY_VARIABLE, "")
    try:
        run(job, lambda _: None, timeout=0)
        deadline = float("inf")
        while folder.status == "running" and time.monotonic() < deadline:
            executor_of(folder).sync(folder)
            phase = folder.history.phase
            live.update(JobView("deploy", live.title, notices=folder.history.notices, **phase_fields(phase)))
            if phase and phase.label == SERVING:
                if record.model in client.models():
                    return
                deadline = min(deadline, time.monotonic() + TUNNEL_SECONDS)
            time.sleep(0.2)
    except KeyboardInterrupt:
        raise _interrupted(folder) from None
    if folder.status == "running":
        _stop(folder)
        raise TuneError(
            f"The model was loaded on {record.place}, but no answer came through the tunnel.",
            "Its sshd must allow forwarding: see AllowStreamLocalForwarding and DisableForwarding.",
        )
    if folder.status == "stopped":
        raise TuneError("The deployment was stopped.", "Run this again to start it.")
    raise folder.failure()


def _to_endpoint(
    folder: DeploymentFolder, record: Deployment, model: ChatModel, target: Target, live: Live
) -> None:
    assert record.endpoint
    endpoint, files = HfEndpoint(record.endpoint), _with_tower(model.load.path)
    hardware = None
    if folder.is_deployed and endpoint.find():
        record = folder.record
    else:
        hardware = endpoint.choose_hardware(target, sum(file.stat().st_size for file in files))
        record = record.model_copy(update={"terms": endpoint.terms(target, hardware)})
        live.notice(record.terms)
    try:
        with writing_to(folder.path):
            folder.keep(record)  # First, so that nothing can be billed without being listed.
        if hardware and not endpoint.find():
            live.phase("Uploading the model to a private repository")
            try:
                endpoint.create(target, hardware, files, model.load.context or USUAL_CONTEXT)
            except TuneError:
                with suppress(TuneError):
                    _stop(folder)
                raise
        url = endpoint.await_url(live)
    except KeyboardInterrupt:
        raise _interrupted(folder) from None
    if url is None:
        _stop(folder)
        raise TuneError(
            "The endpoint failed to start, and has been deleted.",
            "If memory ran out, lower --context or give a larger hf-endpoint:INSTANCE.",
        )
    folder.keep(record.model_copy(update={"url": url}))


def _stop(folder: DeploymentFolder) -> None:
    if not folder.is_deployed:
        return
    if name := folder.record.endpoint:
        HfEndpoint(name).remove()
        remove(folder.record_file)
        with suppress(OSError):
            folder.path.rmdir()
        return
    stop_and_wait(folder)


def _interrupted(folder: DeploymentFolder) -> TuneError:
    return TuneError(
        "The cell was interrupted, and the deployment may go on starting.",
        f"The same command waits for it again, and %tune stop {folder.path.name} ends it.",
    )


def _with_tower(gguf: Path) -> list[Path]:
    """An export calls them NAME-TYPE.gguf and mmproj-NAME-f16.gguf."""
    tower = gguf.with_name(f"mmproj-{gguf.stem.rpartition('-')[0]}-f16.gguf")
    return [gguf, tower] if tower.exists() else [gguf]


def _free_port(port: int) -> int:
    try:
        with socket.create_server(("127.0.0.1", port)) as listener:
            return listener.getsockname()[1]
    except OSError as error:
        raise TuneError(
            f"Port {port} of this machine cannot be used: {error.strerror}.",
            "Give another --port, or leave it out.",
        ) from None
