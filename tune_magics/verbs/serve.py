"""`serve`: an OpenAI-compatible endpoint for a GGUF."""

import ipaddress
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from pydantic import Field

from tune_magics.display.markup import present
from tune_magics.display.slots import Displayed, Slot, display_mode, show_unless_shown
from tune_magics.errors import TuneError
from tune_magics.jobs.resident import Resident
from tune_magics.store.resolve import Reference
from tune_magics.store.runs import RunFolder
from tune_magics.verbs.chat.backends import ChatModel, TargetOptions, serve_target
from tune_magics.verbs.verb import verb

# Keeps a server alive when its cell's result is not assigned, and lets the same cell find it again.
_servers: dict[tuple[ChatModel, str, int, str], tuple["Server", Resident]] = {}


class ServeOptions(TargetOptions, frozen=True):
    port: int = Field(default=0, ge=0, le=65535, kw_only=False)
    """The port; 0 picks a free one."""
    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs a key in the variable TUNE_API_KEY."""


@dataclass(frozen=True)
class Service:
    """A model that is served, here or elsewhere."""

    verb: str
    label: str
    url: str
    model: str
    run: RunFolder | None
    stop: Callable[[], object]
    is_up: Callable[[], bool]
    key: str = '"none"'
    """Python for the key that a client needs."""
    facts: Sequence[tuple[str, str]] = ()
    has_page: bool = True


class Server(Displayed):
    """A running endpoint. It lasts until `stop`; one from `serve` also ends with this process."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self.url = service.url
        """The `base_url` for an OpenAI client."""
        self._slots: list[Slot] = []

    def stop(self) -> None:
        self._service.stop()
        while self._slots:
            self._draw(self._slots.pop())

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<Server {self.url}>"

    def _reference_(self) -> Reference:
        return Reference("an endpoint", self._service.label, self._service.run, url=self.url)

    def _show(self) -> None:
        self._draw(slot := Slot())
        if self._service.is_up() and display_mode() != "text":
            self._slots.append(slot)

    def _draw(self, slot: Slot) -> None:
        service = self._service
        facts = [
            ("URL", self.url),
            ("Model", service.model),
            ("Client", f'openai.OpenAI(base_url="{self.url}", api_key={service.key})'),
        ]
        running = service.is_up()
        present(
            "serve",
            service.verb,
            slot,
            made_by=service.verb,
            label=service.label,
            running=running,
            facts=[*facts, *(service.facts if running else ())],
            page=self.url.removesuffix("v1") * service.has_page,
        )


def _serve_until_interrupted(options: ServeOptions) -> None:
    server, worker = _running(options)
    show_unless_shown(server)
    while worker.alive:
        time.sleep(0.5)


@verb(ServeOptions, in_shell=_serve_until_interrupted)
def serve(options: ServeOptions) -> Server:
    """Serve a GGUF over the OpenAI chat API, with the template and system prompt of training."""
    return _running(options)[0]


def _running(options: ServeOptions) -> tuple[Server, Resident]:
    key = os.environ.get("TUNE_API_KEY", "")
    if not key and not _is_loopback(options.host):
        raise TuneError(
            f"Other machines could reach {options.host or 'every address'}, so serving there needs an API key.",
            "Set the environment variable TUNE_API_KEY to a long secret, or leave out --host.",
        )
    target = serve_target(options)
    identity = (target, options.host, options.port, key)
    if identity not in _servers or not _servers[identity][1].alive:
        load = target.load.model_copy(update={"system": target.trained_system})
        worker = replace(target, load=load).start("serve", (options.host, options.port))
        host = f"[{options.host}]" if ":" in options.host else options.host
        service = Service(
            verb="serve",
            label=target.label,
            url=f"http://{host}:{worker.port}/v1",
            model=target.load.path.stem,
            run=RunFolder(target.run) if target.run else None,
            stop=worker.close,
            is_up=lambda: worker.alive,
            key='os.environ["TUNE_API_KEY"]' if key else '"none"',
        )
        _servers[identity] = Server(service), worker
    return _servers[identity]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
