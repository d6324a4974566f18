"""What the kernel and a resident worker (chat or serve) say to each other, one JSON line at a time."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from tune_magics.records.base import Record
from tune_magics.records.events import Ended, Phase
from tune_magics.records.examples import Message
from tune_magics.records.images import Image
from tune_magics.records.jobs import ModelRequest
from tune_magics.records.models import ModelShape

USUAL_CONTEXT = 4096

FinishReason = Literal["stop", "max_tokens", "context", "cancelled"]


class Sampling(Record, frozen=True):
    temperature: float = 0.0
    max_tokens: int = 512
    top_p: float = 1.0
    top_k: int = 0
    repeat_penalty: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    thinking: bool | None = None
    json_schema: dict[str, Any] | None = None


class Load(Record, frozen=True):
    """The first line that a worker reads."""

    path: Path
    """A GGUF file, or a run folder."""
    context: int | None
    gpu_layers: int
    untrained: bool = False
    """For a run: its base model, with the prompt format of the run."""
    address: tuple[str, int] | None = None
    """Where to serve. None: chat over the pipe."""
    system: str | None = None
    """For serving: the system prompt of training."""


class Inspect(Record, frozen=True):
    """The first line, for a worker that shows a model's insides instead of chatting."""

    job: ModelRequest
    run: Path | None


class Ask(Record, frozen=True):
    """A request with a higher id cancels this one. One with no messages does only that."""

    id: int
    messages: list[Message] = []
    sampling: Sampling = Field(default_factory=Sampling)
    without_adapter: bool = False
    images: list[tuple[Image, Path]] = []
    """The file of each image in the messages."""
    look_at: Literal["tokens", "choices", "shape"] | None = None


class Ready(Record, frozen=True):
    type: Literal["ready"] = "ready"
    port: int | None = None


class Piece(Record, frozen=True):
    type: Literal["piece"] = "piece"
    text: str


class Answered(Record, frozen=True):
    type: Literal["answered"] = "answered"
    reason: FinishReason
    tokens: int
    seconds: float


class Seen(Record, frozen=True):
    """The reply to a request with `look_at`."""

    type: Literal["seen"] = "seen"
    tokens: list[tuple[int, str]] = []
    choices: dict[str, list[tuple[str, float, float]]] = {}
    """By side: the likeliest next tokens, each with its own probability and its chance of being sampled."""
    shape: ModelShape | None = None


class Reply(Record, frozen=True):
    id: int
    """The request that this is about; 0 for the loading."""
    content: Annotated[Phase | Ready | Piece | Answered | Seen | Ended, Field(discriminator="type")]
