"""Choose the tuning, activation checkpointing and token budget with which a run fits its device."""

from collections.abc import Iterator

from tune_magics import units
from tune_magics.errors import TuneError
from tune_magics.planning.defaults import choose_lr, choose_precision, choose_steps, sampled_tokens
from tune_magics.planning.memory import token_bytes, training_memory
from tune_magics.planning.methods import METHODS
from tune_magics.specs.options.training import Hyperparameters, Tuning
from tune_magics.specs.plan import Survey, TrainPlan

# Beyond these, a larger pass is no quicker for each token.
AMPLE_TOKENS = {"cpu": 1024, "mps": 2048, "cuda": 4096}
USABLE_SHARE = 0.9
SHORTEST_SUGGESTED = 128


def plan_training(settings: Hyperparameters, survey: Survey, devices: int = 1) -> TrainPlan:
    """The quickest plan that fits. If none does, the most frugal one."""
    tunings: list[Tuning] = ["lora", "qlora"] if settings.tuning == "auto" else [settings.tuning]
    if settings.tuning == "auto" and survey.device.kind != "cuda":
        tunings = ["lora"]  # Elsewhere, 4-bit weights are so slow that they have to be asked for.
    plans = [
        _plan(settings, survey, devices, tuning, recompute)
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


def fits(survey: Survey, settings: Hyperparameters, plan: TrainPlan) -> bool:
    return _needed(survey, settings, plan) <= room(survey, plan)


def require_fit(survey: Survey, settings: Hyperparameters, plan: TrainPlan) -> None:
    if not fits(survey, settings, plan):
        raise TuneError(
            f"This run needs about {units.size(_needed(survey, settings, plan))} with --tuning {plan.tuning}, "
            f"and the {survey.device.name} has {units.size(room(survey, plan))} free.",
            nearest_fitting(survey, settings, plan.devices),
        )


def nearest_fitting(survey: Survey, settings: Hyperparameters, devices: int = 1) -> str:
    for flags, changed, shortened in _alternatives(survey, settings):
        if fits(shortened, changed, plan_training(changed, shortened, devices)):
            return f"It fits with {flags}. Or choose a smaller model; %tune models lists some."
    return "Choose a smaller model; %tune models says which fit here."


def smallest_pass(survey: Survey, settings: Hyperparameters) -> int:
    """The tokens of the largest thing that cannot be divided: a row, a pair, or a sampled answer."""
    rows = survey.rows
    if settings.method == "grpo":
        return rows.longest + sampled_tokens(settings, rows.longest_answer)
    return rows.longest * (1 if METHODS[settings.method].on_trees else 2)


def _alternatives(survey: Survey, settings: Hyperparameters) -> Iterator[tuple[str, Hyperparameters, Survey]]:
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


def _needed(survey: Survey, settings: Hyperparameters, plan: TrainPlan) -> int:
    return training_memory(survey, settings, plan).total


def _plan(
    settings: Hyperparameters, survey: Survey, devices: int, tuning: Tuning, checkpointing: bool
) -> TrainPlan:
    rows, least = survey.rows, smallest_pass(survey, settings)
    plan = TrainPlan(
        device=survey.device,
        tuning=tuning,
        precision=choose_precision(settings.precision, survey.device, survey.shape.model_type),
        lr=settings.lr or choose_lr(tuning, survey.shape.hidden, settings.method),
        steps=choose_steps(settings, rows.train_rows),
        max_length=rows.max_length,
        token_budget=0,
        checkpointing=checkpointing,
        train_rows=rows.train_rows,
        val_rows=rows.val_rows,
        devices=devices,
    )
    spare = 0.8 * room(survey, plan) - _needed(survey, settings, plan)
    # Each pass computes a shared prompt again, so a long one needs room for the rows beside it.
    ample = max(AMPLE_TOKENS[survey.device.kind], round(2.2 * rows.shared))
    budget = min(int(spare / token_bytes(survey, settings, plan)), ample)
    return plan.model_copy(update={"token_budget": max(least, budget)})
