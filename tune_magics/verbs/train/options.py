"""The options of `train`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from tune_magics.planning.methods import MethodChoice
from tune_magics.planning.optimizers import OptimizerChoice
from tune_magics.records.models import Precision, Tuning
from tune_magics.records.provenance import Classification
from tune_magics.verbs.options import (
    DataOptions,
    Name,
    Options,
    RemoteTarget,
    UserPath,
    Words,
    comma_list,
    lower_case_list,
)
from tune_magics.verbs.train.formatting import FormatOptions

# What transformers' `optim` calls them.
OPTIMIZER_NAMES = {
    "adamw_torch": "adamw",
    "adamw_torch_fused": "adamw",
    "adamw_bnb_8bit": "adamw_8bit",
    "paged_adamw_32bit": "paged_adamw",
    "lora+": "lora_plus",
    "loraplus": "lora_plus",
}


def _one_or_more(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _optimizer_name(value: Any) -> Any:
    name = value.lower().replace("-", "_") if isinstance(value, str) else None
    return OPTIMIZER_NAMES.get(name, name) if name else value


def _share_or_steps(value: float | None) -> float | None:
    if value is not None and value > 1 and value != int(value):
        raise ValueError("should be a share below 1, or a whole number of steps")
    return value


class LearningOptions(FormatOptions, frozen=True):
    """The options that decide what training learns from given examples."""

    method: MethodChoice = "sft"
    """What is learned: to imitate answers (sft), preferences, rewards (grpo) or a teacher (distill)."""
    tuning: Literal["auto", Tuning] = "auto"
    """Which weights learn. auto is lora, or qlora when the 16-bit model would crowd the GPU."""
    rank: int = Field(default=16, ge=1, le=1024)
    """The adapter's rank. A higher one can learn more and takes more memory."""
    alpha: float | None = Field(default=None, gt=0, le=100_000)
    """The adapter's scale. Default: twice the rank."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """Dropout on the adapter's input."""
    targets: Annotated[tuple[str, ...], BeforeValidator(comma_list), Words.JOINED] = Field(
        default=("all-linear",), min_length=1
    )
    """The layers that get an adapter, such as q_proj,v_proj. embed_tokens and lm_head learn whole."""
    rslora: bool = False
    """Rank-stabilised LoRA: scale the adapter by alpha over the root of the rank, not over the rank."""
    lr: float | None = Field(default=None, gt=0, le=1)
    """The peak learning rate. Default: chosen from the method and the model's width."""
    optimizer: Annotated[OptimizerChoice | None, BeforeValidator(_optimizer_name)] = None
    """What updates the weights. The 8-bit ones save memory. Default: muon for an sft adapter without lr; else adamw."""
    schedule: Literal["linear", "cosine", "constant"] | None = None
    """How the learning rate goes on after the warm-up. Default: linear, down to zero."""
    warmup: Annotated[float | None, AfterValidator(_share_or_steps)] = Field(default=None, ge=0)
    """The rise of the learning rate: a share of the run if below 1, else steps. Default: about 5%."""
    weight_decay: float | None = Field(default=None, ge=0, le=100)
    """AdamW's decay of the weights that learn, except biases and norms. Default: 0."""
    clip: float | None = Field(default=None, ge=0)
    """The largest norm of a step's gradient; 0 for no limit. Default: 1."""
    epochs: float | None = Field(default=None, gt=0, le=1_000_000)
    """Passes over the data. Default: 1 to 5; more for short answers and few rows, as time allows."""
    max_steps: int | None = Field(default=None, ge=1)
    """Train for this many optimizer steps."""
    minutes: float | None = Field(default=None, gt=0, le=1_000_000)
    """Train for this long, loading aside. With epochs or max_steps, the first limit reached ends the run."""
    batch_size: int = Field(default=16, ge=1)
    """Rows per optimizer step, over all devices. For grpo, prompts."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Seeds the split, the order of rows and the adapter's first weights."""
    precision: Literal["auto", Precision] = "auto"
    """The number format to compute in. auto is the fastest that is safe on this device."""
    val_every: int | None = Field(default=None, ge=1)
    """Measure the validation loss every this many steps. Default: up to ten times in a run."""
    patience: int | None = Field(default=None, ge=1)
    """Stop early, once this many validations in a row have brought no new lowest loss."""
    keep: Literal["last", "best"] | None = None
    """Which weights the run ends with. Default: best with patience, or if a run of no given length overfits."""
    beta: float | None = Field(default=None, ge=0, le=1000)
    """How sharply preferences count; for grpo, the weight of the KL term. Default: 0.1; simpo 2; grpo 0."""
    margin: float = Field(default=0.5, ge=0, le=1000)
    """For simpo: by how much the chosen answer should win."""
    generations: int = Field(default=8, ge=2, le=1024)
    """For grpo: the answers sampled for each prompt, and compared with each other."""
    temperature: float = Field(default=1.0, ge=1e-4, le=1000)
    """For grpo: how much the sampled answers vary."""
    max_tokens: int | None = Field(default=None, ge=1)
    """For grpo: the longest sampled answer, in tokens. Default: twice the longest reference."""
    regex: str | None = None
    """For grpo: the pattern that the regex reward wants a whole answer to match."""
    top_k: int = Field(default=64, ge=1, le=4096)
    """For distill: how many of the teacher's likeliest tokens are recorded at each position."""
    min_mass: float = Field(default=0.9, ge=0, lt=1)
    """For distill: the least share of the teacher's probability that top_k must hold."""


class ClusterOptions(Options, frozen=True):
    """torchrun's options for several machines."""

    nnodes: int = Field(default=1, ge=1, le=1024)
    """How many machines train together. Each runs the same command."""
    node_rank: int = Field(default=0, ge=0)
    """This machine's number, from 0. The machine with rank 0 keeps the weights."""
    rdzv_endpoint: str | None = Field(default=None, pattern=r"^[\w.:\[\]-]+:\d+$")
    """HOST:PORT of the machine numbered 0, where the others meet it."""
    rdzv_id: str = Field(default="tune", pattern=r"^[\w.-]+$")
    """Tells apart trainings that meet at the same endpoint."""


class PlanOptions(LearningOptions, DataOptions, frozen=True):
    """What `train` and `estimate` share."""

    model: Any = Field(default=None, kw_only=False)
    """A hub id, a folder, or a run or PEFT adapter to go on from. Default: a model that suits the hardware."""
    revision: str | None = Field(default=None, min_length=1, max_length=200)
    """The branch, tag or commit of a hub model. Default: the copy on this machine, or else the newest."""
    reward: Annotated[Any, Words.JOINED] = None
    """For grpo: exact, contains, numeric, regex, json, length or a function, also TRL's; each with an optional :WEIGHT."""
    teacher: Any = None
    """For distill: the model or run to learn from. It must have the student's vocabulary."""
    devices: int | None = Field(default=None, ge=1, le=1024)
    """How many GPUs, or processes on a CPU, share each step. Default: 1; on Kaggle, every GPU."""
    shard: bool | None = None
    """Divide the model's weights among the devices, by default every GPU. Default: if it fits no other way."""
    remote: RemoteTarget = None


class TrainOptions(ClusterOptions, PlanOptions, frozen=True):
    GROUPS: ClassVar[dict[str, tuple[str, ...]]] = {
        "Main": ("data", "model", "columns", "system", "method", "epochs", "max_steps", "minutes", "name"),
        "Data": tuple(name for name in DataOptions.model_fields if name not in ("val", "trust_remote_code")),
        "Model and tokens": ("revision", "trust_remote_code", *FormatOptions.model_fields),
        "Adapter": ("tuning", "rank", "alpha", "dropout", "targets", "rslora"),
        "Optimization": (
            "lr",
            "batch_size",
            "optimizer",
            "schedule",
            "warmup",
            "weight_decay",
            "clip",
            "seed",
        ),
        "Validation": ("val", "val_every", "patience", "keep", "probes"),
        "Preferences": ("beta", "margin"),
        "Rewards": ("reward", "generations", "temperature", "max_tokens", "regex"),
        "Distillation": ("teacher", "top_k", "min_mass"),
        "Hardware": ("precision", "devices", "shard", "remote", *ClusterOptions.model_fields),
        "The run": (
            "background",
            "fresh",
            "checkpoint_every",
            "mirror",
            "report_to",
            "license",
            "classification",
        ),
    }

    probes: Annotated[tuple[str, ...] | None, BeforeValidator(_one_or_more), Words.LISTED] = Field(
        default=None, max_length=8
    )
    """A prompt to answer now and then during training; give it once for each. Default: three held-out ones."""
    mirror: UserPath | None = None
    """A lasting folder, such as one on Google Drive, that gets each checkpoint. A new machine resumes from it."""
    report_to: Annotated[tuple[str, ...], BeforeValidator(lower_case_list)] | None = None
    """Also log to these trackers of transformers' Trainer, such as tensorboard or wandb."""
    checkpoint_every: int | None = Field(default=None, ge=1)
    """Save a checkpoint every this many steps, besides the one every five minutes."""
    name: Name | None = None
    """A name for the run and its files. Default: the data's name."""
    license: str | None = Field(default=None, max_length=200)
    """The licence of your data, such as cc-by-4.0. It is recorded on all that is made from the run."""
    classification: Classification | None = None
    """How sensitive your data is. It is recorded on all that is made from the run."""
    background: bool = False
    """Return at once and train on. run.wait() follows the run."""
    fresh: bool = False
    """Train again even if the same run exists."""
