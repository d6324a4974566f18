"""The settings that a user did not give, as pure functions of the device, the model and the data."""

import math
from collections.abc import Sequence

from tune_magics import units
from tune_magics.errors import TuneError
from tune_magics.specs.options.training import Hyperparameters, Precision, Tuning
from tune_magics.specs.plan import Device, ModelShape, TrainPlan

DEFAULT_MODELS = {
    "cuda": "Qwen/Qwen3-1.7B",
    "mps": "Qwen/Qwen3-0.6B",
    "cpu": "HuggingFaceTB/SmolLM2-135M-Instruct",
}

OVERFLOWS_IN_FP16 = ("gemma2", "gemma3", "gemma4", "qwen3_5", "qwen3_moe", "gpt_oss")

ENOUGH_STEPS = 100
MOST_EPOCHS = 5
LONGEST_DEFAULT = 4096


def default_val_fraction(rows: int) -> float:
    return 0.0 if rows < 20 else min(max(rows * 0.05, 4), 200) / rows


def suggested_max_length(lengths: Sequence[int], context: int) -> int:
    """Room for every row, unless a few are far longer than the rest and would set the memory for all."""
    ordered = sorted(lengths)
    typical = ordered[int(0.99 * (len(ordered) - 1))]
    wanted = min(ordered[-1], max(2 * typical, 1024), max(typical, LONGEST_DEFAULT))
    return min(64 * math.ceil(wanted / 64), context)


def choose_precision(asked: str, device: Device, model_type: str) -> Precision:
    if asked == "fp16" and device.kind == "cpu":
        raise TuneError("fp16 training needs a GPU, and this machine has none.", "Leave out --precision.")
    if asked == "bf16" and device.kind == "cuda" and not device.native_bf16:
        raise TuneError(f"The {device.name} has no bf16 arithmetic.", "Leave out --precision, or use fp16.")
    if asked in ("bf16", "fp16", "fp32"):
        return asked  # type: ignore[return-value]
    if device.native_bf16:
        return "bf16"
    return "fp16" if device.kind == "cuda" and not model_type.startswith(OVERFLOWS_IN_FP16) else "fp32"


def choose_lr(tuning: Tuning, hidden: int) -> float:
    """Wider models need smaller steps: 1e-3 for SmolLM2-135M, down to the usual 2e-4 at 8B."""
    adapter_lr = min(max(0.8 / hidden, 1e-4), 1e-3)
    return float(f"{adapter_lr / (10 if tuning == 'full' else 1):.0e}")


def choose_steps(settings: Hyperparameters, rows: int) -> int | None:
    per_epoch = math.ceil(rows / settings.batch_size)
    limits = [settings.max_steps, settings.epochs and math.ceil(settings.epochs * per_epoch)]
    if given := [int(limit) for limit in limits if limit]:
        return min(given)
    return None if settings.minutes else per_epoch * min(math.ceil(ENOUGH_STEPS / per_epoch), MOST_EPOCHS)


def plan_training(
    settings: Hyperparameters,
    device: Device,
    shape: ModelShape,
    *,
    train_rows: int,
    val_rows: int,
    max_length: int,
    longest: int,
) -> TrainPlan:
    precision = choose_precision(settings.precision, device, shape.model_type)
    width = 4 if precision == "fp32" else 2
    crowded = device.kind == "cuda" and shape.parameters * width > 0.6 * device.memory_bytes
    tuning: Tuning = ("qlora" if crowded else "lora") if settings.tuning == "auto" else settings.tuning

    _require_room(tuning, width, shape, device)
    # A rough count of what a token takes. If it is too hopeful, training lowers the budget and goes on.
    spare = 0.7 * (device.memory_bytes - _weight_bytes(tuning, width, shape))
    layer_bytes = (20 * shape.hidden + 5 * shape.intermediate) * width
    logit_bytes = 12 * shape.vocabulary
    checkpointing = longest * (shape.layers * layer_bytes + logit_bytes) > spare
    kept_bytes = (
        layer_bytes + shape.layers * shape.hidden * width if checkpointing else shape.layers * layer_bytes
    )
    fitting = int(spare / (kept_bytes + logit_bytes))
    return TrainPlan(
        device=device,
        tuning=tuning,
        precision=precision,
        lr=settings.lr or choose_lr(tuning, shape.hidden),
        steps=choose_steps(settings, train_rows),
        max_length=max_length,
        token_budget=max(longest, min(fitting, 4096 if device.kind == "cuda" else 1024)),
        checkpointing=checkpointing,
        train_rows=train_rows,
        val_rows=val_rows,
    )


def _weight_bytes(tuning: str, width: int, shape: ModelShape) -> float:
    """Full fine-tuning keeps fp32 weights, gradients and two Adam moments. QLoRA leaves the embeddings whole."""
    if tuning == "qlora":
        return 0.55 * shape.parameters + 2 * shape.vocabulary * shape.hidden * width
    return shape.parameters * (16 if tuning == "full" else width)


def _require_room(tuning: Tuning, width: int, shape: ModelShape, device: Device) -> None:
    needed = _weight_bytes(tuning, width, shape)
    if needed <= device.memory_bytes:
        return
    fitting = (
        other for other in ("lora", "qlora") if _weight_bytes(other, width, shape) < 0.8 * device.memory_bytes
    )
    raise TuneError(
        f"This model needs at least {units.size(needed)} with --tuning {tuning}, "
        f"and the {device.name} has {units.size(device.memory_bytes)} free.",
        next(
            (f"Use --tuning {other}, or choose a smaller model." for other in fitting),
            "Choose a smaller model.",
        ),
    )
