"""The memory that training takes, part by part, and the plan with which a run fits its device."""

from collections.abc import Iterator
from dataclasses import dataclass

from tune_magics import units
from tune_magics.base_models.families import family_of
from tune_magics.errors import TuneError
from tune_magics.planning.defaults import (
    choose_lr,
    choose_precision,
    choose_steps,
    sampled_tokens,
    watches_overfitting,
)
from tune_magics.planning.methods import METHODS, uses_reference
from tune_magics.planning.optimizers import choose_optimizer, optimizer_of, whole_parameters
from tune_magics.records.jobs import TrainSettings
from tune_magics.records.models import Device, ModelShape, Precision, RowSizes, Survey, TrainPlan, Tuning

# The libraries themselves on a CPU; the context and its kernels on a GPU.
RUNTIME_BYTES = {"cpu": 0.62e9, "cuda": 0.6e9, "mps": 0.3e9}
TILE_LOGITS = {"cpu": 2**23, "cuda": 2**26, "mps": 2**25}
# No attention mask of a prefix tree is larger. A cell is a few booleans and a float while it is in use.
MASK_CELLS = {"cpu": 2**22, "cuda": 2**25, "mps": 2**24}
MASK_CELL_BYTES = 12
# A tree's tiles hold about this many copies of each key at most.
MOST_GATHERED = 5
# Attention by plain products keeps its scores for up to this many keys, and computes longer ones again.
KEPT_SCORES = 1024
# With more keys than this, torch's CPU kernel catches up with plain products in fp32. In bf16 it never does.
FP32_PRODUCT_KEYS = 256
NF4_BYTES = 0.52
# Freed blocks that the allocator holds on to, because steps differ in size.
SLACK = 1.35
# A sharded pass holds the layer at work and the next one whole, each with the buffer that it arrived in.
GATHERED_LAYERS = 4


@dataclass(frozen=True)
class Memory:
    runtime: float
    weights: float
    adapter: float
    optimizer: float
    """Gradients, and Adam's two moments."""
    activations: float

    @property
    def total(self) -> int:
        return round(self.runtime + self.weights + self.adapter + self.optimizer + self.activations)


@dataclass(frozen=True)
class Spread:
    """The devices that a run may use."""

    devices: int = 1
    """On each machine."""
    machines: int = 1
    shard: bool | None = None
    """None: only if the model does not fit otherwise."""

    def shard_counts(self, settings: TrainSettings) -> list[int]:
        """Into how many parts the model may be divided, the quickest first."""
        processes = self.devices * self.machines
        if self.shard and (reason := why_not_shardable(settings)):
            raise reason
        if self.shard is False or processes == 1 or why_not_shardable(settings):
            return [1]
        return [processes] if self.shard else [1, processes]


ONE_DEVICE = Spread()


def why_not_shardable(settings: TrainSettings) -> TuneError | None:
    if settings.tuning == "dora":
        return TuneError(
            "DoRA starts from the norms of whole weights, so it cannot be sharded.",
            "Use --tuning lora, or leave out --shard.",
        )
    if settings.tuning == "full" and choose_optimizer(settings) != "adamw":
        return TuneError(
            f"--optimizer {settings.optimizer} cannot update a weight in parts, as sharded full tuning needs.",
            "Use adamw, whose state is sharded too, or leave out --shard.",
        )
    return None


def adapts_experts(settings: TrainSettings, tuning: str) -> bool:
    """peft has neither dropout nor DoRA for them."""
    return tuning != "dora" and not settings.dropout


def expert_targets(target: str) -> tuple[str, ...]:
    """The endings of the experts' weights that a target means. Their gate and up projections are one weight."""
    if target == "all-linear":
        return ("",)
    return (f".{target}", *[".gate_up_proj"] * (target in ("gate_proj", "up_proj")))


def trainable_parameters(shape: ModelShape, settings: TrainSettings, tuning: str) -> int:
    if tuning == "full":
        return shape.parameters
    wanted = {target.rsplit(".", 1)[-1] for target in settings.targets}
    adapted = [sizes for name, sizes in shape.linears.items() if wanted & {name.split()[0], "all-linear"}]
    return whole_parameters(shape, settings) + sum(
        count * (settings.rank * (inputs + outputs) + outputs * (tuning == "dora"))
        for inputs, outputs, count in adapted + _adapted_experts(shape, settings, tuning)
    )


def _adapted_experts(shape: ModelShape, settings: TrainSettings, tuning: str) -> list[tuple[int, int, int]]:
    endings = tuple(
        ending for target in settings.targets for ending in expert_targets(target.rsplit(".", 1)[-1])
    )
    matching = [sizes for name, sizes in shape.experts.items() if f".{name.split()[0]}".endswith(endings)]
    return matching if adapts_experts(settings, tuning) else []


def weight_bytes(shape: ModelShape, tuning: str, width: int) -> float:
    if tuning == "full":
        return 4 * shape.parameters
    quantized = (shape.linear_parameters + shape.other_linears + shape.expert_parameters) * (
        tuning == "qlora"
    )
    whole = shape.parameters - quantized - shape.per_layer_embeddings
    return NF4_BYTES * quantized + 2 * shape.per_layer_embeddings + width * whole


def divided_bytes(shape: ModelShape, tuning: str, width: int) -> float:
    """Of the weights that sharding divides: the matrices of the layers."""
    return (shape.linear_parameters + shape.expert_parameters) * {"full": 4, "qlora": 0.5}.get(tuning, width)


def teacher_bytes(
    shape: ModelShape, device: Device, precision: Precision, tuning: str, longest: int
) -> float:
    """Its weights, and a row's logits with their probabilities."""
    weights = weight_bytes(shape, tuning, 4 if precision == "fp32" else 2)
    return RUNTIME_BYTES[device.kind] + weights + 10 * longest * shape.vocabulary


def expert_copy_bytes(shape: ModelShape, settings: TrainSettings, plan: TrainPlan, width: int) -> float:
    """A pass makes a whole copy of a layer's experts, to add their adapter or to leave 4 bits, and keeps it."""
    if plan.tuning == "full" or not (
        plan.tuning == "qlora" or _adapted_experts(shape, settings, plan.tuning)
    ):
        return 0
    at_work = 3 * shape.expert_parameters / shape.layers  # The copy, its source and its gradient.
    return width * (at_work if plan.checkpointing else at_work + shape.expert_parameters)


def cache_bytes(shape: ModelShape, tokens: int, width: int = 2) -> int:
    """The keys and values that generation keeps."""
    return 2 * shape.layers * shape.key_width * width * tokens


def step_tokens(rows: RowSizes, settings: TrainSettings, packed: bool, devices: int = 1) -> float:
    """The tokens that one device puts through the model in a step."""
    share = max(min(settings.batch_size, rows.train_rows) / devices, 1)
    if METHODS[settings.method].samples:
        prompt, answer = rows.tokens - rows.targets, sampled_tokens(settings, rows.longest_answer)
        if not packed:
            return share * settings.generations * (prompt + answer)
        common = min(rows.shared, prompt)
        return common + share * (prompt - common + settings.generations * answer)
    if packed:
        return rows.shared + share * (rows.tokens - rows.repeated - rows.shared)
    return 1.15 * share * rows.tokens  # Rows of like length are padded together.


def training_memory(survey: Survey, settings: TrainSettings, plan: TrainPlan) -> Memory:
    shape, rows, kind = survey.shape, survey.rows, survey.device.kind
    width = 4 if plan.precision == "fp32" else 2
    weights = weight_bytes(shape, plan.tuning, width)
    trainable = trainable_parameters(shape, settings, plan.tuning)
    copies, gathered = 1 + uses_reference(settings), 0.0
    if plan.shards > 1:
        divided = divided_bytes(shape, plan.tuning, width)
        weights -= divided * (1 - 1 / plan.shards)
        trainable = round(weights / 4) if plan.tuning == "full" else trainable
        gathered = GATHERED_LAYERS * divided / shape.layers

    packed = shape.packable
    # Some steps are larger than the mean, and so is a pass of the validation rows.
    usual = step_tokens(rows, settings, packed, plan.devices)
    tokens = min(plan.token_budget, max(usual + 0.2 * (usual - rows.shared * packed), rows.longest))
    activations = tokens * token_bytes(survey, settings, plan) + 12 * TILE_LOGITS[kind]
    activations += MASK_CELL_BYTES * min(tokens * rows.longest, MASK_CELLS[kind])
    activations += expert_copy_bytes(shape, settings, plan, width)
    if METHODS[settings.method].samples:
        sampled = settings.generations * (rows.longest + sampled_tokens(settings, rows.longest_answer))
        activations = max(activations, cache_bytes(shape, sampled, width))
    return Memory(
        runtime=RUNTIME_BYTES[kind],
        weights=gathered + (weights * copies if plan.tuning == "full" else weights),
        adapter=0 if plan.tuning == "full" else 4 * trainable * copies,
        optimizer=(4 + optimizer_of(settings).state_bytes) * trainable,
        activations=activations,
    )


def token_bytes(survey: Survey, settings: TrainSettings, plan: TrainPlan) -> float:
    """What a pass keeps of each token until its backward pass."""
    shape, rows = survey.shape, survey.rows
    width = 4 if plan.precision == "fp32" else 2
    packed = shape.packable
    keys = shape.key_width if packed else shape.attention_width
    # Each tile of a tree copies the keys of its ancestors.
    depth = (rows.longest + rows.shared) / 2
    gathered = min(1 + depth / 64, MOST_GATHERED) if packed else 1
    kept = 2 * shape.hidden + 3 * shape.attention_width + 2 * keys * gathered + 2 * shape.intermediate
    kept += shape.other_width
    if "gate_proj" not in shape.linears:  # Only such an MLP computes its gating again.
        kept += 2 * shape.intermediate
    widened = plan.precision == "fp16" and family_of(shape.model_type).in_fp16 == "widened"
    if widened:  # The norms' inputs are fp32, and a rescaled input cannot be computed again.
        kept += 10 * shape.hidden + shape.attention_width + shape.intermediate
    if packed and survey.device.kind != "cuda":
        # A score for each head and key. The nodes of a shared prompt see half of it on average.
        in_prompt = min(rows.shared / max(step_tokens(rows, settings, packed, plan.devices), 1), 1)
        seen = 1.3 * (depth - in_prompt * rows.longest / 2)
        most = FP32_PRODUCT_KEYS if width == 4 and survey.device.kind == "cpu" else KEPT_SCORES
        kept += shape.attention_width / 64 * min(seen, most)
    fused = plan.tuning in ("lora", "qlora") and not settings.dropout
    layer = SLACK * (
        kept * width if fused and packed else kept * width + 4 * (8 * shape.hidden + 3 * shape.intermediate)
    )
    inputs = SLACK * (shape.hidden * (4 if widened else width) + shape.other_width * width * widened)
    layers = 2 * layer + shape.layers * inputs if plan.checkpointing else shape.layers * layer
    return layers if packed else layers + 16 * shape.vocabulary  # Padded rows have whole logits.


# Beyond these, a larger pass is no quicker for each token.
AMPLE_TOKENS = {"cpu": 1024, "mps": 2048, "cuda": 4096}
USABLE_SHARE = 0.9
SHORTEST_SUGGESTED = 128


def plan_training(settings: TrainSettings, survey: Survey, spread: Spread = ONE_DEVICE) -> TrainPlan:
    """The quickest plan that fits. If none does, the most frugal one."""
    tunings: list[Tuning] = ["lora", "qlora"] if settings.tuning == "auto" else [settings.tuning]
    if settings.tuning == "auto" and survey.device.kind != "cuda":
        tunings = ["lora"]  # Elsewhere, 4-bit weights are so slow that they have to be asked for.
    plans = [
        _plan(settings, survey, spread.devices, shards, tuning, recompute)
        for shards in spread.shard_counts(settings)
        for tuning in tunings
        for recompute in (False, True)
    ]
    return next(
        (plan for plan in plans if _needed(survey, settings, plan) <= USABLE_SHARE * room(survey, plan)),
        plans[-1],
    )


def room(survey: Survey, plan: TrainPlan) -> int:
    """Processes on a CPU share its memory."""
    return survey.device.memory_bytes // (plan.devices if survey.device.kind == "cpu" else 1)


def fits(survey: Survey, settings: TrainSettings, plan: TrainPlan) -> bool:
    return _needed(survey, settings, plan) <= room(survey, plan)


def require_fit(
    survey: Survey, settings: TrainSettings, plan: TrainPlan, spread: Spread = ONE_DEVICE
) -> None:
    if not fits(survey, settings, plan):
        raise TuneError(
            f"This run needs about {units.size(_needed(survey, settings, plan))} with --tuning {plan.tuning}, "
            f"and the {survey.device.name} has {units.size(room(survey, plan))} free.",
            nearest_fitting(survey, settings, spread),
        )


def nearest_fitting(survey: Survey, settings: TrainSettings, spread: Spread = ONE_DEVICE) -> str:
    elsewhere = (
        " With several GPUs, --shard divides it among them; --remote sends the run to another machine."
    )
    for flags, changed, shortened in _alternatives(survey, settings):
        if fits(shortened, changed, plan_training(changed, shortened, spread)):
            return f"It fits with {flags}. Or choose a smaller model; %tune models lists some."
    return "Choose a smaller model; %tune models says which fit here." + elsewhere * (spread == ONE_DEVICE)


def smallest_pass(survey: Survey, settings: TrainSettings) -> int:
    """The tokens of the largest thing that cannot be divided: a row, a pair, or a sampled answer."""
    rows = survey.rows
    if METHODS[settings.method].samples:
        return rows.longest + sampled_tokens(settings, rows.longest_answer)
    return rows.longest * (1 if METHODS[settings.method].imitates else 2)


def _alternatives(survey: Survey, settings: TrainSettings) -> Iterator[tuple[str, TrainSettings, Survey]]:
    """Other settings, the smallest change first."""
    tunings = list(
        dict.fromkeys([settings.tuning, *(["lora"] * (settings.tuning in ("full", "dora"))), "qlora"])
    )
    length = survey.rows.longest
    while length == survey.rows.longest or length >= SHORTEST_SUGGESTED:
        shortened = survey.model_copy(update={"rows": survey.rows.model_copy(update={"longest": length})})
        for tuning in tunings:
            flags = [f"--tuning {tuning}"] * (tuning != settings.tuning)
            flags += [f"--max-length {length}"] * (length != survey.rows.longest)
            yield " ".join(flags), settings.model_copy(update={"tuning": tuning}), shortened
        if length <= SHORTEST_SUGGESTED:
            return
        length = 2 ** ((length - 1).bit_length() - 1)


def _needed(survey: Survey, settings: TrainSettings, plan: TrainPlan) -> int:
    return training_memory(survey, settings, plan).total


def _plan(
    settings: TrainSettings, survey: Survey, devices: int, shards: int, tuning: Tuning, checkpointing: bool
) -> TrainPlan:
    rows, least = survey.rows, smallest_pass(survey, settings)
    plan = TrainPlan(
        device=survey.device,
        tuning=tuning,
        precision=choose_precision(settings.precision, survey.device, survey.shape.model_type),
        lr=settings.lr or choose_lr(tuning, survey.shape.hidden, settings.method),
        steps=choose_steps(settings, rows),
        watches_overfitting=watches_overfitting(settings, rows),
        max_length=rows.max_length,
        token_budget=0,
        checkpointing=checkpointing,
        train_rows=rows.train_rows,
        val_rows=rows.val_rows,
        devices=devices,
        shards=shards,
    )
    spare = 0.8 * room(survey, plan) - _needed(survey, settings, plan)
    # Each pass computes a shared prompt again, so a long one needs room for the rows beside it.
    ample = max(AMPLE_TOKENS[survey.device.kind], round(2.2 * rows.shared))
    budget = min(int(spare / token_bytes(survey, settings, plan)), ample)
    return plan.model_copy(update={"token_budget": max(least, budget)})
