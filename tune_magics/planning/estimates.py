"""What a run will take, from the model's config and the data's lengths."""

import math
from dataclasses import dataclass
from typing import Any

from tune_magics.planning.defaults import sampled_tokens
from tune_magics.planning.memory import (
    ONE_DEVICE,
    Memory,
    Spread,
    divided_bytes,
    fits,
    plan_training,
    room,
    step_tokens,
    trainable_parameters,
    training_memory,
)
from tune_magics.planning.methods import METHODS, uses_reference
from tune_magics.records.export import Quant
from tune_magics.records.jobs import TrainSettings
from tune_magics.records.models import Device, ModelShape, Precision, Survey, TrainPlan


def _gpu(
    name: str, gigabytes: float, tera_16: float, tera_32: float, bandwidth: float, bf16: bool = True
) -> Device:
    """From NVIDIA's dense peak figures, of which one large product reaches a share."""
    teras: dict[Precision, float] = {"fp16": tera_16, "bf16": tera_16, "fp32": tera_32}
    return Device(
        kind="cuda",
        name=name,
        memory_bytes=round(gigabytes * 1e9),
        native_bf16=bf16,
        flops={precision: SHARE_OF_PEAK * tera * 1e12 for precision, tera in teras.items()},
        bandwidth=SHARE_OF_BANDWIDTH * bandwidth * 1e9,
    )


SHARE_OF_PEAK, SHARE_OF_BANDWIDTH = 0.5, 0.75
GPUS = {
    "t4": _gpu("T4", 15.6, 65, 8.1, 320, bf16=False),
    "l4": _gpu("L4", 23.5, 121, 30, 300),
    "a10g": _gpu("A10G", 23.5, 70, 31, 600),
    "a100": _gpu("A100 40 GB", 42, 312, 19.5, 1555),
    "h100": _gpu("H100", 84, 989, 67, 3350),
}
# By default a run takes no more epochs than fit in this time, on a usual device of its kind. A timed speed would make
# the same command train another model on a busy day.
PATIENT_SECONDS = 30 * 60
USUAL_SPEEDS = {
    "cpu": {"flops": {"fp32": 2e11, "bf16": 5e11}, "bandwidth": 3e10},
    "mps": {"flops": dict.fromkeys(("fp32", "fp16", "bf16"), 1.5e12), "bandwidth": 7e10},
}
# Of the rate that one large matrix product reaches. Fitted to the SFT steps of benchmarks/train_speed.py.
SHARE_OF_MEASURED = 0.65
ATTENTION_SLOWDOWN = 2.0
# These three are counted by benchmarks/gpu_counts.py, for a forward and a backward pass.
LAYER_LAUNCHES = 135
TOUCHES = 38
"""How often each of a layer's activations is read or written, outside the products with the base weights."""
LOGIT_BYTES = 18
# What it takes Python to start one kernel. A GPU cannot go faster.
LAUNCH_SECONDS = {"cpu": 4e-5, "cuda": 2.2e-5, "mps": 4e-5}
# Each second between devices: over loopback, and as assumed for PCIe 3.
LINK_BYTES = {"cpu": 7e8, "cuda": 6e9, "mps": 7e8}
BITS: dict[Quant, float] = {
    "f16": 16, "q8_0": 8.5, "q6_k": 6.56, "q5_k_m": 5.65, "q4_k_m": 4.8, "q3_k_m": 3.85, "q2_k": 3.0
}  # fmt: skip
# K-quants work on rows of 256 numbers. llama.cpp gives any other row a roomier type.
FALLBACK_BITS: dict[Quant, float] = {"q6_k": 8.5, "q5_k_m": 6.2, "q4_k_m": 5.7, "q3_k_m": 4.8, "q2_k": 4.5}
VOCABULARY_BYTES = 36


@dataclass(frozen=True)
class Forecast:
    plan: TrainPlan
    memory: Memory
    available_bytes: int
    seconds: float
    fits: bool
    trainable_parameters: int

    @property
    def memory_bytes(self) -> int:
        return self.memory.total


def plan_run(settings: TrainSettings, survey: Survey, spread: Spread = ONE_DEVICE) -> TrainPlan:
    """The plan that fits the device's memory, with as many of its default epochs as fit the user's patience."""
    plan = plan_training(settings, survey, spread)
    if not plan.steps or settings.epochs or settings.max_steps:
        return plan
    per_epoch = math.ceil(plan.train_rows / settings.batch_size)
    usual = survey.model_copy(update={"device": _usual(survey.device)})
    unsharded = plan.model_copy(update={"shards": 1})  # Sharding must not change what is trained.
    epochs = max(int(PATIENT_SECONDS / step_seconds(usual, settings, unsharded) / per_epoch), 1)
    return plan.model_copy(update={"steps": min(plan.steps, epochs * per_epoch)})


def _usual(device: Device) -> Device:
    if device.kind != "cuda":
        return device.model_copy(update=USUAL_SPEEDS[device.kind])
    named = (gpu for name, gpu in GPUS.items() if name in device.name.lower())
    return next(named, GPUS["l4" if device.native_bf16 else "t4"])


def rented_device(gpu: str | None, gigabytes: float) -> Device:
    """From a price list. A GPU that is not in GPUS is taken to be as quick as an L4."""
    own: dict[str, Any] = {"name": gpu or "CPU", "memory_bytes": round(gigabytes * 1e9)}
    listed = Device(kind="cuda" if gpu else "cpu", native_bf16=bool(gpu and "t4" not in gpu.lower()), **own)
    return _usual(listed).model_copy(update=own)


def forecast(survey: Survey, settings: TrainSettings, spread: Spread = ONE_DEVICE) -> Forecast:
    plan = plan_run(settings, survey, spread)
    return Forecast(
        plan=plan,
        memory=training_memory(survey, settings, plan),
        available_bytes=room(survey, plan),
        seconds=run_seconds(survey, settings, plan),
        fits=fits(survey, settings, plan),
        trainable_parameters=trainable_parameters(survey.shape, settings, plan.tuning),
    )


def run_seconds(survey: Survey, settings: TrainSettings, plan: TrainPlan) -> float:
    limit = 60 * settings.minutes if settings.minutes else math.inf
    if plan.steps is None:
        return limit
    batch = min(settings.batch_size, plan.train_rows)
    rows = plan.steps * plan.train_rows / math.ceil(plan.train_rows / batch)
    validations = max(1, min(10, rows // (4 * plan.val_rows))) if plan.val_rows else 0
    row_seconds = step_seconds(survey, settings, plan) / batch
    tower_rate = SHARE_OF_MEASURED * survey.device.flops["bf16" if plan.precision == "bf16" else "fp32"]
    features = survey.rows.tower_operations / tower_rate
    return features + min(limit, (rows + 0.4 * validations * plan.val_rows) * row_seconds)


@dataclass(frozen=True)
class Work:
    operations: float
    traffic: float
    """In bytes."""
    launches: float
    received: float = 0.0
    """Bytes of weights from the other devices."""


def step_seconds(survey: Survey, settings: TrainSettings, plan: TrainPlan) -> float:
    device, seconds = survey.device, 0.0
    sharing = plan.devices if device.kind == "cpu" else 1
    for work in step_work(survey, settings, plan):
        busy = (
            work.operations / (SHARE_OF_MEASURED * device.flops[plan.precision])
            + work.traffic / device.bandwidth
        )
        launching = work.launches * LAUNCH_SECONDS[device.kind]
        waiting = work.received / LINK_BYTES[device.kind]
        seconds += (
            sharing * busy + launching + waiting if device.kind == "cpu" else max(busy, launching, waiting)
        )
    return seconds


def step_work(survey: Survey, settings: TrainSettings, plan: TrainPlan) -> list[Work]:
    """Of one device: its passes, and then any sampling."""
    shape, rows, method = survey.shape, survey.rows, METHODS[settings.method]
    packed, width = shape.packable, 4 if plan.precision == "fp32" else 2
    tokens = step_tokens(rows, settings, packed, plan.devices)
    passes = math.ceil(tokens / plan.token_budget)
    share = max(min(settings.batch_size, rows.train_rows) / plan.devices, 1)
    attended, targets = share * rows.attended, share * rows.targets
    if packed:
        attended -= (share - passes) * rows.shared**2 / 2 + share * rows.repeated**2 / 2
    if method.samples:
        prompt, answer = rows.tokens - rows.targets, sampled_tokens(settings, rows.longest_answer)
        targets = share * settings.generations * answer
        attended += targets * (prompt + answer / 2)
    tokens += (passes - 1) * rows.shared * packed

    head = shape.vocabulary * shape.hidden
    adapter = 0 if plan.tuning == "full" else trainable_parameters(shape, settings, plan.tuning)
    projected = targets if packed and not method.learns_prompts else tokens
    # In units of a forward pass: the forward itself, the inputs' gradient, and perhaps the weights'.
    sweeps = (
        2 + (plan.tuning == "full") + plan.checkpointing + (method.extra_forwards or uses_reference(settings))
    )
    operations = 2 * sweeps * (tokens * shape.body + projected * head) + 6 * tokens * adapter
    operations += ATTENTION_SLOWDOWN * 4 * (sweeps + 1.5) * attended * shape.attention_width * shape.layers
    activations = shape.layers * (
        shape.hidden + shape.attention_width + shape.intermediate + shape.other_width
    )
    traffic = TOUCHES * width * tokens * activations * sweeps / 2 + LOGIT_BYTES * projected * shape.vocabulary
    # 4-bit weights are unpacked for every product.
    traffic += (plan.tuning == "qlora") * passes * sweeps * (width + 0.5) * shape.body
    launches = LAYER_LAUNCHES * shape.layers / 2
    unfused = 1.6 if plan.tuning == "dora" else 1
    foreign = divided_bytes(shape, plan.tuning, width) * (1 - 1 / plan.shards)
    received = foreign * passes * (sweeps - plan.checkpointing)
    work = [Work(unfused * operations, unfused * traffic, unfused * passes * sweeps * launches, received)]
    if method.samples:  # Each token that is sampled reads every weight.
        reading = answer * width * (shape.body + head)
        work.append(
            Work(
                2 * (tokens * shape.body + targets * head),
                reading + traffic / sweeps,
                answer * launches,
                answer * foreign,
            )
        )
    return work


def gguf_bytes(shape: ModelShape) -> dict[Quant, int]:
    def bits(quant: Quant, row: int) -> float:
        return BITS[quant] if row % 256 == 0 else FALLBACK_BITS.get(quant, BITS[quant])

    matrices = [*shape.linears.values(), *shape.experts.values()]
    body = [(inputs, inputs * outputs * count) for inputs, outputs, count in matrices]
    head = shape.vocabulary * shape.hidden
    rest = max(shape.parameters - head - sum(weights for _, weights in body), 0)
    return {
        quant: round(
            (
                sum(weights * bits(quant, row) for row, weights in body)
                + head * max(bits(quant, shape.hidden), bits("q6_k", shape.hidden))  # The head is spared.
                + rest * bits(quant, shape.hidden)
            )
            / 8
            + VOCABULARY_BYTES * shape.vocabulary
        )
        for quant in BITS
    }


def disk_bytes(shape: ModelShape, trainable: int) -> dict[str, int]:
    """A checkpoint is the fp32 weights that learn, with Adam's moments. Three exist while one is written."""
    sizes = gguf_bytes(shape)
    return {
        "base model": 2 * shape.parameters,
        "run": (3 * 12 + 2 * 4) * trainable,
        "a q4_k_m export": sizes["f16"] + sizes["q4_k_m"],
    }
