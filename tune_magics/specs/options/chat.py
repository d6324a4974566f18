"""The options of `chat` and `serve`."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from tune_magics.specs.options.common import Options, UserPath
from tune_magics.specs.options.data import _jsonl_name

JsonlPath = Annotated[UserPath, AfterValidator(_jsonl_name)]


class TargetOptions(Options, frozen=True):
    target: Any = Field(default=None, kw_only=False)
    """An export, a run (or its id or name) or a GGUF file. Default: the latest run's export, else the run."""
    context: int | None = Field(default=None, ge=32)
    """The context window in tokens. Default: 4096 or more, within the model's limit."""
    gpu_layers: int = Field(default=-1, ge=-1)
    """Layers of a GGUF to put on the GPU, where llama.cpp was built for it; -1 for all."""


class Sampling(Options, frozen=True):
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


class ChatOptions(Sampling, TargetOptions, frozen=True):
    system: str | None = None
    """The system prompt. Default: the one from training."""
    base: bool = False
    """Talk to the run's base model instead, to see what training changed."""
    compare: bool = False
    """Let the base model, the tuned one and its GGUF answer side by side."""
    golden: JsonlPath = Path("golden.jsonl")
    """The JSONL file that corrected exchanges are saved to."""
    message: str | None = None
    """A message to answer. In %%tune chat it is the cell's body."""
    reset: bool = False
    """In a cell: forget the conversation so far."""


class ServeOptions(TargetOptions, frozen=True):
    port: int = Field(default=0, ge=0, le=65535, kw_only=False)
    """The port; 0 picks a free one."""
    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs a key in the variable TUNE_API_KEY."""
