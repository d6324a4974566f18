"""Every verb's options, declared once.

The Python signatures, the flags, the YAML keys, help, completion and docs/reference.md all come from
these models. A verb's first `kw_only=False` field is the word that follows it on a command line.
"""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from tune_magics.specs.base import Spec
from tune_magics.specs.export import Quant

Tuning = Literal["lora", "qlora", "dora", "full"]
Precision = Literal["bf16", "fp16", "fp32"]


def _comma_list(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def _lower_case_list(value: Any) -> Any:
    names = _comma_list(value)
    return (
        list(dict.fromkeys(str(name).lower() for name in names)) if isinstance(names, list | tuple) else names
    )


def _role_pairs(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    pairs: dict[str, str] = {}
    role = None
    for part in value.split(","):
        if "=" in part:
            role, column = (side.strip() for side in part.split("=", 1))
            if role in pairs:
                raise ValueError(f"names the role {role} twice")
            pairs[role] = column
        elif role is None:
            raise ValueError("should look like prompt=text,response=category")
        else:
            pairs[role] += "," + part  # A comma inside a column's name.
    return pairs


def _fraction_or_source(value: Any) -> Any:
    try:
        fraction = float(value) if isinstance(value, str | int | float) else None
    except ValueError:
        fraction = None
    if fraction is not None and not 0 <= fraction < 1:
        raise ValueError("should be a fraction below 1, such as 0.1, or a file")
    return value if fraction is None else fraction


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _plain_name(value: str) -> str:
    if not (value[:1].isalnum() and len(value) <= 60 and all(c.isalnum() or c in "-_." for c in value)):
        raise ValueError("should be up to 60 letters, digits, dots, dashes and underscores")
    return value


UserPath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


class Options(Spec, frozen=True):
    model_config = ConfigDict(allow_inf_nan=False)


class Hyperparameters(Options, frozen=True):
    """The options that decide what training learns from given examples."""

    method: Literal["sft"] = "sft"
    """The training objective."""
    tuning: Literal["auto", Tuning] = "auto"
    """Which weights learn. auto is lora, or qlora when the 16-bit model would crowd the GPU."""
    rank: int = Field(default=16, ge=1, le=1024)
    """The adapter's rank. A higher one can learn more and takes more memory."""
    alpha: float | None = Field(default=None, gt=0)
    """The adapter's scale. Default: twice the rank."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """Dropout on the adapter's input."""
    targets: Annotated[tuple[str, ...], BeforeValidator(_comma_list)] = Field(
        default=("all-linear",), min_length=1
    )
    """The layers that get an adapter, such as q_proj,v_proj."""
    lr: float | None = Field(default=None, gt=0, le=1)
    """The peak learning rate. Default: chosen from the model's width."""
    epochs: float | None = Field(default=None, gt=0)
    """Passes over the data. Default: 1 to 5, more for fewer rows."""
    max_steps: int | None = Field(default=None, ge=1)
    """Train for this many optimizer steps."""
    minutes: float | None = Field(default=None, gt=0)
    """Train for this long, loading aside. With epochs or max_steps, the first limit reached ends the run."""
    batch_size: int = Field(default=16, ge=1)
    """Rows per optimizer step."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Seeds the split, the order of rows and the adapter's first weights."""
    precision: Literal["auto", Precision] = "auto"
    """The number format to compute in. auto is the fastest that is safe on this device."""


class DataOptions(Options, frozen=True):
    data: Any = Field(kw_only=False)
    """A file, folder, glob, URL or hub dataset; or a DataFrame, Dataset or list of dicts."""
    model: Annotated[str | None, BeforeValidator(_path_as_text)] = Field(default=None, kw_only=False)
    """A hub id or a folder. Without it, train picks one for the hardware and check leaves tokens out."""
    columns: Annotated[dict[str, str] | None, BeforeValidator(_role_pairs)] = Field(
        default=None, kw_only=False
    )
    """Which column plays which role, such as prompt=text,response=category."""
    system: str | None = None
    """A system prompt for the rows that have none."""
    split: str | None = None
    """The split of a hub dataset, or the sheet of a workbook."""
    strict: bool = False
    """Stop at a broken row instead of skipping it."""
    val: Annotated[Any, BeforeValidator(_fraction_or_source)] = None
    """Held-out data: a fraction of the rows, or other data; 0 for none. Default: 5%, at most 200 rows."""
    max_length: int | None = Field(default=None, ge=2)
    """Cut rows to this many tokens. Default: enough for nearly every row."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model. Use it only for a model that you trust."""


class CheckOptions(DataOptions, frozen=True):
    fix: UserPath | None = None
    """Write a cleaned copy of the data to this JSONL file."""


class TrainOptions(Hyperparameters, DataOptions, frozen=True):
    checkpoint_every: int | None = Field(default=None, ge=1)
    """Save a checkpoint every this many steps, besides the one every five minutes."""
    name: Annotated[str, AfterValidator(_plain_name)] | None = None
    """A name for the run and its files. Default: the data's name."""
    background: bool = False
    """Return at once and train on. run.wait() follows the run."""
    fresh: bool = False
    """Train again even if the same run exists."""


class RunOptions(Options, frozen=True):
    run: Any = Field(default=None, kw_only=False)
    """A run, or its id, name or folder. Default: the latest suitable one."""


class ExportOptions(RunOptions, frozen=True):
    quant: Annotated[tuple[Literal[Quant, "none"], ...], BeforeValidator(_lower_case_list)] = Field(
        default=("q4_k_m",), kw_only=False, min_length=1
    )
    """The GGUF types to write, separated by commas; none for only --merged or --lora."""
    imatrix: bool = True
    """Below 6 bits, guide quantization with an importance matrix from the training data."""
    merged: bool = False
    """Also write the merged 16-bit model as safetensors."""
    lora: bool = False
    """Also write the adapter alone as a GGUF LoRA."""
    converter: UserPath | None = None
    """A llama.cpp checkout whose converter to use, for an architecture that ours lacks."""
    out: UserPath | None = None
    """Copy the finished export into this folder, such as one on Google Drive."""
    fresh: bool = False
    """Export again even if the same export exists."""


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
    message: str | None = None
    """A message to answer. In %%tune chat it is the cell's body."""
    reset: bool = False
    """In a cell: forget the conversation so far."""


class ServeOptions(TargetOptions, frozen=True):
    port: int = Field(default=0, ge=0, le=65535, kw_only=False)
    """The port; 0 picks a free one."""
    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs a key in the variable TUNE_API_KEY."""
