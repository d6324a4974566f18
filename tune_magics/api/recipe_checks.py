"""What a recipe's steps need from each other and from this machine, checked before any of them runs."""

from collections.abc import Sequence

from tune_magics.api.hub_repository import write_token
from tune_magics.api.publishing import require_publishable
from tune_magics.api.recipe_steps import Step
from tune_magics.api.schemas import read_schema
from tune_magics.errors import TuneError
from tune_magics.planning.llama import require_llama
from tune_magics.scoring import choosing, metrics
from tune_magics.scoring.gates import parse_gate
from tune_magics.scoring.tables import require_table_name
from tune_magics.specs.validation import did_you_mean
from tune_magics.store.provenance import strictest

VALIDATION_LOSS = "val_loss"
METRICS = (
    *(
        *metrics.OF_EXPECTED_TEXT,
        *metrics.OF_EXPECTED_TOKENS,
        *metrics.OF_ANY_ANSWER,
        *metrics.GENERAL_METRICS,
    ),
    *("macro_f1", "likelihood_accuracy", "tool_call_match", "regex", "json_schema"),
)


def check_order(steps: Sequence[Step], mistakes: list[str]) -> None:
    """It also hands each gate to its evaluation, which then computes the gate's metric and shows the verdict."""
    for index, step in enumerate(steps):
        try:
            if step.kind == "gate":
                _check_gate(step, steps[:index])
            elif step.variants and step.kind in _CHECKS:
                _CHECKS[step.kind](step, steps[:index], steps[index + 1 :])
        except TuneError as error:
            mistakes.append(f"Step {step.number} ({step.kind}): {error.message} {error.fix}".rstrip())


def judge_of(later: Sequence[Step]) -> Step | None:
    """The evaluation that scores every run of a sweep: one that follows it at once."""
    return later[0] if later and later[0].kind == "eval" and _takes_latest(later[0]) else None


def _takes_latest(step: Step) -> bool:
    return not step.variants or getattr(step.options, "run" if step.kind == "export" else "target") is None


def _require_input(step: Step, earlier: Sequence[Step]) -> None:
    if _takes_latest(step) and not any(other.kind in ("train", "export") for other in earlier):
        option = "run" if step.kind == "export" else "target"
        raise TuneError("No train step comes before it.", f"Add one, or name a run with {option}.")


def _require_metric(name: str, evaluation: Step) -> None:
    """Whether the rows allow it is known only once they are read."""
    if evaluation.variants and evaluation.options.scorer is None and name not in METRICS:
        raise TuneError(f"There is no metric {name!r}.{did_you_mean(name, METRICS)}")


def _check_train(step: Step, earlier: Sequence[Step], later: Sequence[Step]) -> None:
    follows = any(other.kind == "train" for other in earlier)
    has_model = any(options.model for options in step.variants)
    if step.continues and not follows:
        raise TuneError("There is no earlier train step to continue.", "To continue a run, give it as model.")
    if step.continues and has_model:
        raise TuneError("It has both continue and model.", "Keep one of them.")
    if follows and step.continues is None and not has_model:
        raise TuneError("Say where this stage starts.", "Add continue: true, or a model.")
    judge = judge_of(later)
    if len(step.variants) == 1 and step.best:
        raise TuneError("best chooses among the runs of a sweep, and no option has a list of values.")
    if step.best not in (None, VALIDATION_LOSS):
        if judge is None:
            raise TuneError(f"best: {step.best} needs an eval step right after this one.")
        _require_metric(step.best, judge)
    elif len(step.variants) > 1 and later and (step.best or not judge) and _holds_none_out(step):
        raise TuneError(
            "With val: 0 there is no validation loss to choose the best run by.",
            "Hold rows out, or follow the sweep with an eval step that has data.",
        )


def _holds_none_out(step: Step) -> bool:
    return any(isinstance(options.val, float) and options.val == 0 for options in step.variants)


def _check_eval(step: Step, earlier: Sequence[Step], _: Sequence[Step]) -> None:
    options = step.options
    _require_input(step, earlier)
    for name in options.metrics or ():
        _require_metric(name, step)
    if options.out:
        require_table_name(options.out)
    if options.regex is not None:
        choosing.regex_metric(options.regex)
    if (schema := read_schema(options.json_schema)) is not None:
        choosing.schema_metric(schema)
    trained = [other for other in earlier if other.kind == "train"]
    if options.data is None and _takes_latest(step) and trained and _holds_none_out(trained[-1]):
        raise TuneError("With val: 0 no rows are held out to score.", "Give this step data.")


def _check_gate(step: Step, earlier: Sequence[Step]) -> None:
    evaluation = next((other for other in reversed(earlier) if other.kind != "gate"), None)
    if evaluation is None or evaluation.kind != "eval":
        raise TuneError("A gate must follow an eval step.")
    for gate in map(parse_gate, step.gates):
        _require_metric(gate.metric, evaluation)
        if gate.against_base and evaluation.variants and not evaluation.options.base:
            raise TuneError(f"{gate.text} needs the base model's scores, and the eval step has base: false.")
    if evaluation.variants:
        gates = tuple(dict.fromkeys([*(evaluation.options.gate or ()), *step.gates]))
        evaluation.variants[0] = evaluation.options.model_copy(update={"gate": gates})


def _check_export(step: Step, earlier: Sequence[Step], _: Sequence[Step]) -> None:
    options = step.options
    _require_input(step, earlier)
    if set(options.quant) == {"none"} and not (options.merged or options.lora):
        raise TuneError("With quant: none there is nothing to export.", "Add merged: true or lora: true.")
    if quantized := [quant for quant in options.quant if "_k" in quant]:
        require_llama(f"Exporting {quantized[0]}")


def _check_publish(step: Step, earlier: Sequence[Step], _: Sequence[Step]) -> None:
    _require_input(step, earlier)
    if step.options.public and _takes_latest(step):
        for stage in (other for other in reversed(earlier) if other.kind == "train"):
            require_publishable(strictest(options.classification for options in stage.variants))
            if not stage.continues:
                break
    write_token()


_CHECKS = {"train": _check_train, "eval": _check_eval, "export": _check_export, "publish": _check_publish}
