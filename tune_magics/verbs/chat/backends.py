"""The options of `chat`, and the models that answer, each loaded when it is first asked."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from tune_magics import units
from tune_magics.base_models.hub import hub_environment
from tune_magics.data.api_messages import api_messages
from tune_magics.display.live import Live
from tune_magics.display.markup import printable
from tune_magics.errors import TuneError
from tune_magics.host.machine import likely_device
from tune_magics.host.packages import has_llama, llama_has_gpu, require_llama
from tune_magics.jobs.resident import Resident
from tune_magics.records.examples import Message
from tune_magics.records.models import ModelRef
from tune_magics.records.resident import Answered, Load, Piece, Sampling
from tune_magics.store.resolve import Reference, resolve
from tune_magics.store.runs import RunFolder
from tune_magics.verbs.export import export as export_run
from tune_magics.verbs.importing import resolve_or_import
from tune_magics.verbs.options import JsonlPath, Options, Words
from tune_magics.verbs.remote import Hosted, connect

ANSWERS_ON_GPU = (
    "This llama.cpp cannot use the GPU, so the run's own weights answer there. "
    'For the GGUF, on the CPU: %tune chat "{path}"'
)
FINISH_WARNINGS = {
    "max_tokens": "The answer was cut off at --max-tokens.",
    "context": "The answer was cut off because the context is full. Start over with --reset, or raise --context.",
    "cancelled": "Stopped.",
}


class TargetOptions(Options, frozen=True):
    target: Any = Field(default=None, kw_only=False)
    """An export, a run, a GGUF file, or an outside adapter or model. Default: the latest run's export, else the run."""
    context: int | None = Field(default=None, ge=32)
    """The context window in tokens. Default: 4096 or more, within the model's limit."""
    gpu_layers: int = Field(default=-1, ge=-1)
    """Layers of a GGUF to put on the GPU, where llama.cpp was built for it; -1 for all."""


class SamplingOptions(Options, frozen=True):
    temperature: float = Field(default=0.0, ge=0)
    """0 always takes the likeliest token. Higher values vary more."""
    max_tokens: int = Field(default=512, ge=1)
    """The longest answer, in tokens."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample among the likeliest tokens that add up to this probability."""
    top_k: int = Field(default=0, ge=0)
    """Sample among this many of the likeliest tokens; 0 for all."""
    repeat_penalty: float = Field(default=1.0, gt=0)
    """Above 1, tokens that already appeared become less likely."""
    seed: int | None = Field(default=None, ge=0, lt=2**32)
    """Makes sampling repeatable."""
    thinking: bool | None = None
    """Turn reasoning on or off, for a model with that switch. Default: as trained."""
    json_schema: dict[str, Any] | str | None = None
    """A JSON schema (a dict, JSON text or a file) that a GGUF's answer must follow."""


class ChatOptions(SamplingOptions, TargetOptions, frozen=True):
    target: Any = Field(default=None, kw_only=False)
    """An export, a run, a GGUF, an outside model, or a server's URL. Default: the latest run's export, else the run."""
    system: str | None = None
    """The system prompt. Default: the one from training."""
    base: bool = False
    """Talk to the run's base model instead, to see what training changed."""
    compare: bool = False
    """Let the base model, the tuned one and its GGUF answer side by side."""
    golden: JsonlPath = Path("golden.jsonl")
    """The JSONL file that corrected exchanges are saved to."""
    message: Annotated[str | None, Words.BODY] = None
    """A message to answer. In %%tune chat it is the cell's body."""
    image: Annotated[Any, Words.LISTED] = None
    """An image to send with the message: a file, bytes or one of Pillow's. Give it once for each."""
    reset: bool = False
    """In a cell: forget the conversation so far."""


@dataclass(frozen=True)
class ChatModel:
    label: str
    load: Load
    version: int
    """Changes when other weights appear at the same path, as when a run is resumed."""
    base: ModelRef | None = None
    """The base model, if this is a run and not a GGUF."""
    run: Path | None = None
    """The run that it comes from. None: a GGUF file on its own."""
    hosted: Hosted | None = None
    """If given, a server has the model, and `load` holds only its name."""

    @property
    def side(self) -> str:
        """Its column when answers are compared."""
        if self.hosted:
            return "Endpoint"
        return "GGUF" if self.base is None else "Base" if self.load.untrained else "Tuned"

    @property
    def has_adapter(self) -> bool:
        return self.side == "Tuned" and RunFolder(self.load.path).has_adapter

    @property
    def may_see(self) -> bool:
        """A GGUF on its own says so only once it is loaded."""
        return self.run is None or RunFolder(self.run).chat_format.images is not None

    @property
    def trained_system(self) -> str | None:
        return RunFolder(self.run).chat_format.system if self.run else None

    def start(self, verb: str, address: tuple[str, int] | None = None) -> Resident:
        if self.base is None:
            require_llama("Running a GGUF")
        with Live(verb, self.label) as live:
            load = self.load.model_copy(update={"address": address})
            return Resident(load, hub_environment(self.base) if self.base else {}, live)


def chat_target(options: ChatOptions) -> ChatModel:
    """A named run answers with its own weights. With no target, the latest run's export is preferred."""
    reference = resolve_or_import(
        options.target, "chat with", "a run", "an export", "a GGUF", "an endpoint", prefer_exported=True
    )
    for notice in reference.notices:
        print(printable(notice), file=sys.stderr)
    if options.base:
        return _run_target(reference.require_run(), options, untrained=True)
    if reference.kind == "an endpoint":
        hosted = connect(reference)
        name, own_run = hosted.endpoint.model, reference.run.path if reference.run else None
        load = Load(path=Path(name), context=None, gpu_layers=0)
        return ChatModel(f"{name} at {hosted.endpoint.url}", load, 0, run=own_run, hosted=hosted)
    if reference.kind != "a run":
        return _gguf_target(reference, options)
    run = reference.require_run()
    exported = run.latest_export() if options.target is None and has_llama() else None
    if exported and not options.json_schema and likely_device() == "cuda" and not llama_has_gpu():
        print(
            ANSWERS_ON_GPU.format(path=printable(str(Reference.to_export(exported).require_gguf()))),
            file=sys.stderr,
        )
        exported = None
    return _gguf_target(Reference.to_export(exported), options) if exported else _run_target(run, options)


def side_targets(target: ChatModel, options: TargetOptions) -> dict[str, ChatModel]:
    """`target`, and the other forms of its model that can answer beside it."""
    forms = []
    if target.run is not None and (run := RunFolder(target.run)).has_weights:
        forms += [] if run.is_plain_model else [_run_target(run, options, untrained=True)]
        forms.append(_run_target(run, options))
        if target.side != "GGUF" and has_llama() and (exported := run.latest_export()):
            forms.append(_gguf_target(Reference.to_export(exported), options))
    return {form.side: form for form in [*forms, target]}


def serve_target(options: TargetOptions) -> ChatModel:
    reference = resolve_or_import(
        options.target, "serve", "a run", "an export", "a GGUF", prefer_exported=True
    )
    if reference.kind != "a run":
        return _gguf_target(reference, options)
    run = reference.require_run()
    if exported := run.latest_export():
        return _gguf_target(Reference.to_export(exported), options)
    if run.imported:
        return _gguf_target(resolve(export_run(run.path), "serve", "an export"), options)
    raise TuneError(
        f"Serving needs a GGUF, and run {run.id} has not been exported.", "Run %tune export first."
    )


def _run_target(run: RunFolder, options: TargetOptions, untrained: bool = False) -> ChatModel:
    load = Load(path=run.path, context=options.context, gpu_layers=options.gpu_layers, untrained=untrained)
    label = f"{run.job.model.public_name}, before training" if untrained else f"run {run.id}"
    if not untrained and run.imported:
        label = run.imported.public_name
    return ChatModel(label, load, run.provenance.steps, run.job.model, run.path)


def _gguf_target(reference: Reference, options: TargetOptions) -> ChatModel:
    path, export = reference.require_gguf(), reference.export
    context = options.context or (export.run.provenance.context_length if export else None)
    load = Load(path=path, context=context, gpu_layers=options.gpu_layers)
    if export is None:
        return ChatModel(path.name, load, path.stat().st_mtime_ns)
    quant = next((file.quant for file in export.files if file.name == path.name), path.name)
    return ChatModel(f"{quant} GGUF of {export.run.id}", load, path.stat().st_mtime_ns, run=export.run.path)


@dataclass(eq=False)
class ChatAnswer:
    text: str = ""
    end: Answered | None = None
    error: str = ""

    @property
    def warning(self) -> str:
        return self.error or (FINISH_WARNINGS.get(self.end.reason, "") if self.end else "")

    @property
    def speed(self) -> str:
        if self.end is None or not self.end.tokens:
            return ""
        return f"{units.count(self.end.tokens, 'token')} in {self.end.seconds:.1f} s"


@dataclass(frozen=True)
class HostedChat:
    hosted: Hosted

    def ask(
        self, messages: list[Message], sampling: Sampling, without_adapter: bool
    ) -> Iterator[Piece | Answered]:
        return self.hosted.client().stream(api_messages(messages), sampling)


class ChatBackend:
    def __init__(self, target: ChatModel, adapted: "ChatBackend | None" = None) -> None:
        """`adapted` holds this model with an adapter on it. Switching that off saves loading a second copy."""
        self.target, self._adapted = target, adapted
        self.worker: Resident | None = None

    def load(self) -> "Resident | HostedChat":
        if self.target.hosted:
            return HostedChat(self.target.hosted)
        if self._adapted is not None:
            return self._adapted.load()
        if self.worker is None or not self.worker.alive:
            self.worker = self.target.start("chat")
        return self.worker

    def close(self) -> None:
        if self.worker is not None:
            self.worker.close()

    def require_fit(self, sampling: Sampling) -> None:
        if sampling.json_schema is not None and self.target.base is not None:
            raise TuneError(
                "Only a GGUF can be held to a JSON schema.", "Run %tune export, and chat with the export."
            )

    def fill(self, answer: ChatAnswer, messages: list[Message], sampling: Sampling) -> Iterator[str]:
        """Leaving the loop early cancels the rest of the answer."""
        self.require_fit(sampling)
        try:
            for reply in self.load().ask(messages, sampling, without_adapter=self._adapted is not None):
                if isinstance(reply, Piece):
                    answer.text += reply.text
                    yield reply.text
                else:
                    answer.end = reply
        finally:
            if answer.end is None and answer.text:
                answer.end = Answered(reason="cancelled", tokens=0, seconds=0)


def backends_for(targets: dict[str, ChatModel]) -> dict[str, ChatBackend]:
    backends = {side: ChatBackend(target) for side, target in targets.items()}
    if "Tuned" in targets and targets["Tuned"].has_adapter:
        backends["Base"] = ChatBackend(targets["Base"], adapted=backends["Tuned"])
    return backends
