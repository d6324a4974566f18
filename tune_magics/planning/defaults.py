"""The settings that a user did not give, as pure functions of the device, the model and the data."""

import math
from collections.abc import Sequence

from tune_magics.base_models.families import family_of
from tune_magics.errors import TuneError
from tune_magics.planning.methods import METHODS
from tune_magics.planning.optimizers import choose_optimizer, optimizer_of
from tune_magics.records.jobs import Method, TrainSettings
from tune_magics.records.models import Device, Precision, RowSizes, TrainPlan, Tuning

DEFAULT_MODELS = {
    "cuda": "Qwen/Qwen3-1.7B",
    "mps": "Qwen/Qwen3-0.6B",
    "cpu": "HuggingFaceTB/SmolLM2-135M-Instruct",
}

DEFAULT_IMAGE_MODELS = {"cuda": "Qwen/Qwen3-VL-2B-Instruct"} | dict.fromkeys(
    ("mps", "cpu"), "HuggingFaceTB/SmolVLM-256M-Instruct"
)
# The tower's work grows with the square of this. Each family takes the nearest size that it has.
IMAGE_SIZES = {"cuda": 896, "mps": 512, "cpu": 512}

ENOUGH_STEPS = 100
# Labels, records and calls teach little in one pass, and are learned exactly. Longer answers are overfitted sooner.
SHORT_ANSWER_TOKENS, SHORT_ANSWER_EPOCHS = 64, 3
# A validation loss over fewer tokens is too noisy to end a run by.
TELLING_TOKENS = 300
LONGEST_DEFAULT = 4096

# The plan stores these, so a run that has begun keeps its own when they change.
OPTIMIZATION = {
    "betas": (0.9, 0.999),
    "weight_decay": 0.0,
    "clip": 1.0,
    "schedule": "linear",
    "warmup": None,
}
KEPT_ON_RESUMING = (*OPTIMIZATION, "optimizer", "lr", "steps", "watches_overfitting")


def default_val_fraction(rows: int) -> float:
    return 0.0 if rows < 20 else min(max(rows * 0.05, 4), 200) / rows


def suggested_max_length(lengths: Sequence[int], context: int) -> int:
    """Room for every row, unless a few are far longer than the rest and would set the memory for all."""
    ordered = sorted(lengths)
    typical = ordered[int(0.99 * (len(ordered) - 1))]
    wanted = min(ordered[-1], max(2 * typical, 1024), max(typical, LONGEST_DEFAULT))
    return min(64 * math.ceil(wanted / 64), context)


def has_native_bf16(compute_capability: tuple[int, int]) -> bool:
    """torch.cuda.is_bf16_supported() counts emulation, and so says yes on a T4."""
    return compute_capability[0] >= 8


def choose_precision(asked: str, device: Device, model_type: str) -> Precision:
    if asked == "fp16" and device.kind == "cpu":
        raise TuneError("fp16 training needs a GPU, and this machine has none.", "Leave out --precision.")
    if asked == "bf16" and device.kind == "cuda" and not device.native_bf16:
        raise TuneError(f"The {device.name} has no bf16 arithmetic.", "Leave out --precision, or use fp16.")
    if asked in ("bf16", "fp16", "fp32"):
        return asked  # type: ignore[return-value]
    if device.native_bf16:
        return "bf16"
    return "fp16" if device.kind == "cuda" and family_of(model_type).in_fp16 != "overflows" else "fp32"


def choose_lr(tuning: Tuning, hidden: int, method: Method = "sft") -> float:
    """Wider models need smaller steps: 1e-3 for SmolLM2-135M, down to the usual 2e-4 at 8B."""
    adapter_lr = min(max(0.8 / hidden, 1e-4), 1e-3) * METHODS[method].lr_share
    return float(f"{adapter_lr / (10 if tuning == 'full' else 1):.0e}")


def with_optimization(plan: TrainPlan, settings: TrainSettings, begun: TrainPlan | None = None) -> TrainPlan:
    """`plan` with how its weights are updated. `begun` is the plan of a run that is being resumed."""
    if begun:
        return plan.model_copy(update={name: getattr(begun, name) for name in KEPT_ON_RESUMING})
    asked = {name: value for name, value in settings if name in OPTIMIZATION and value is not None}
    share = optimizer_of(settings).lr_share
    if settings.rslora and plan.tuning != "full":
        share /= settings.rank**0.25  # It multiplies the adapter's scale by the root of its rank.
    chosen = {"optimizer": choose_optimizer(settings), "lr": settings.lr or float(f"{plan.lr * share:.2g}")}
    return plan.model_copy(update=OPTIMIZATION | asked | chosen)


def has_short_answers(rows: RowSizes) -> bool:
    return rows.targets <= SHORT_ANSWER_TOKENS


def choose_steps(settings: TrainSettings, rows: RowSizes) -> int | None:
    method, per_epoch = METHODS[settings.method], math.ceil(rows.train_rows / settings.batch_size)
    limits = [settings.max_steps, settings.epochs and math.ceil(settings.epochs * per_epoch)]
    if given := [int(limit) for limit in limits if limit]:
        return min(given)
    fewest = SHORT_ANSWER_EPOCHS if method.imitates and has_short_answers(rows) else 1
    epochs = min(max(math.ceil(ENOUGH_STEPS / per_epoch), fewest), method.most_epochs)
    return None if settings.minutes else per_epoch * epochs


def watches_overfitting(settings: TrainSettings, rows: RowSizes) -> bool:
    """A run that was told its steps, or which weights to keep, does just that. A whole model keeps no best weights."""
    told = (
        settings.epochs
        or settings.max_steps
        or settings.keep
        or settings.patience
        or settings.tuning == "full"
    )
    return not told and METHODS[settings.method].imitates and rows.val_rows * rows.targets >= TELLING_TOKENS


def sampled_tokens(settings: TrainSettings, longest_answer: int) -> int:
    """The longest answer that GRPO samples. Without references, there is no telling what is needed."""
    return settings.max_tokens or (min(2 * longest_answer + 8, 1024) if longest_answer else 256)
