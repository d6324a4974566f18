"""Turn a recipe's steps into the verbs' options, and find every mistake before the first step runs."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from tune_magics.bundle.upload import write_token
from tune_magics.data.readers.sources import are_sources
from tune_magics.errors import TuneError, did_you_mean
from tune_magics.host.packages import require_llama
from tune_magics.records.provenance import strictest
from tune_magics.scoring import choosing, metrics
from tune_magics.scoring.gates import parse_gate
from tune_magics.scoring.scorecard import require_table_name
from tune_magics.verbs.check import CheckOptions
from tune_magics.verbs.eval.inputs import EvalOptions
from tune_magics.verbs.export import ExportOptions
from tune_magics.verbs.options import Options, read_schema
from tune_magics.verbs.publish import PublishOptions, require_publishable
from tune_magics.verbs.recipe_format import DATA, FILL_IN, FUNCTIONS, SOURCES, anchored, holds
from tune_magics.verbs.synth import SynthOptions
from tune_magics.verbs.train.options import TrainOptions
from tune_magics.verbs.verb import parse_options

OPTIONS: dict[str, type[Options]] = {
    "synth": SynthOptions,
    "check": CheckOptions,
    "train": TrainOptions,
    "eval": EvalOptions,
    "export": ExportOptions,
    "publish": PublishOptions,
}
KINDS = ("synth", "check", "train", "eval", "gate", "export", "publish")
LARGEST_SWEEP = 24
MOST_STEPS = 1000

VALIDATION_LOSS = "val_loss"
METRICS = (
    *metrics.OF_EXPECTED_TEXT,
    *metrics.OF_EXPECTED_TOKENS,
    *metrics.OF_ANY_ANSWER,
    *metrics.GENERAL_METRICS,
    *("macro_f1", "likelihood_accuracy", "tool_call_match", "regex", "json_schema"),
    *("judge_score", "judge_win_rate"),
)


@dataclass(frozen=True)
class Mistake:
    text: str
    number: int = 0
    """That of its step; 0 for the recipe as a whole."""
    kind: str = ""

    def __str__(self) -> str:
        kind = f" ({self.kind})" if self.kind else ""
        return f"Step {self.number}{kind}: {self.text}" if self.number else self.text


@dataclass(eq=False)
class RecipeStep:
    number: int
    kind: str
    variants: list[Any] = field(default_factory=list)
    """The verb's options: several in a sweep, and none for a gate."""
    swept: list[dict[str, Any]] = field(default_factory=list)
    """Each variant's values of the swept options, as they were written."""
    continues: bool | None = None
    best: str | None = None
    gates: tuple[str, ...] = ()

    @property
    def options(self) -> Any:
        return self.variants[0]


def parse_steps(written: Any, folder: Path, mistakes: list[Mistake]) -> list[RecipeStep]:
    """A step with a mistake is described in `mistakes`, and has no variants."""
    if not isinstance(written, list | tuple) or not written:
        mistakes.append(Mistake("steps should be a list, with a dash before each step."))
        return []
    if len(written) > MOST_STEPS:
        mistakes.append(
            Mistake(f"There are {len(written):,} steps, and a recipe has {MOST_STEPS:,} at most.")
        )
        return []
    entries = [kind_and_value(entry) for entry in written]
    steps: list[RecipeStep] = []
    for number, (kind, given) in enumerate(entries, 1):
        step, problems = RecipeStep(number, kind), list[str]()
        if kind == "gate":
            step.gates = _conditions(given, problems)
        elif kind not in OPTIONS:
            problems.append(
                f"This is not a step.{did_you_mean(kind, KINDS)} The steps are {', '.join(KINDS)}."
                if kind
                else "A step is one verb, with its options indented further below it."
            )
        elif not (is_unset(given) or isinstance(given, Mapping)):
            problems.append("Its options should be names with values, such as {data: rows.csv}.")
        else:
            values = options_by_name(given, problems)
            if kind == "check" and "data" not in values:
                values = _data_options(entries[number:]) | values
            future_files = [
                s.options.fix for s in steps if s.kind == "check" and s.variants and s.options.fix
            ]
            future_files += [s.options.out for s in steps if s.kind == "synth" and s.variants]
            _add_variants(step, values, folder, future_files, problems)
        mistakes += [Mistake(text, number, kind) for text in dict.fromkeys(problems)]
        steps.append(step)
        if kind == "eval" and step.variants and step.options.gate:
            steps.append(RecipeStep(number, "gate", gates=step.options.gate))
    return steps


def check_order(steps: Sequence[RecipeStep], mistakes: list[Mistake]) -> None:
    """Check each step against its neighbours, and add each gate to its eval step, which must compute its metric."""
    for index, step in enumerate(steps):
        try:
            if step.kind == "gate":
                _check_gate(step, steps[:index])
            elif step.variants and step.kind in _CHECKS:
                _CHECKS[step.kind](step, steps[:index], steps[index + 1 :])
        except TuneError as error:
            mistakes.append(Mistake(f"{error.message} {error.fix}".rstrip(), step.number, step.kind))


def kind_and_value(entry: Any) -> tuple[str, Any]:
    pairs = list(entry.items()) if isinstance(entry, Mapping) else [(entry, None)] * isinstance(entry, str)
    kind, given = pairs[0] if len(pairs) == 1 else ("", None)
    return "eval" if kind == "evaluate" else str(kind), given


def _conditions(given: Any, problems: list[str]) -> tuple[str, ...]:
    listed = given if isinstance(given, list | tuple) else [given]
    if not listed or not all(isinstance(text, str) and text for text in listed):
        problems.append("A gate is a condition such as exact_match >= 0.9, or a list of them.")
        return ()
    return tuple(part.strip() for text in listed for part in text.split(","))


def is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value in ("", "null", "~"))


def options_by_name(given: Any, problems: list[str]) -> dict[str, Any]:
    pairs = [] if is_unset(given) else [(str(name).replace("-", "_"), value) for name, value in given.items()]
    problems += [
        f"{name} is given twice." for name, uses in Counter(name for name, _ in pairs).items() if uses > 1
    ]
    return {name: value for name, value in pairs if not is_unset(value)}


def _data_options(later: list[tuple[str, Any]]) -> dict[str, Any]:
    """A bare check looks at the next stage's data. Its tokens are checked by train itself."""
    given = next((given for kind, given in later if kind == "train" and isinstance(given, Mapping)), None)
    return {
        name: value[0] if _is_one_list(name, value) else value
        for name, value in options_by_name(given, []).items()
        if name in CheckOptions.model_fields
        and name != "model"
        and (_is_one_list(name, value) or not _sweeps(name, CheckOptions.model_fields[name], value))
    }


def _is_one_list(name: str, value: Any) -> bool:
    """`data: [[a.csv, b.csv]]` is one run on both files."""
    is_single = name in DATA and isinstance(value, list | tuple) and len(value) == 1
    return is_single and isinstance(value[0], list | tuple)


def _sweeps(name: str, option: FieldInfo | None, value: Any) -> bool:
    """An option that takes a list is swept by a list of lists. A list of rows is data, not a sweep."""
    if option is None or not isinstance(value, list | tuple):
        return False
    if name in (*FUNCTIONS, "mix") or holds(option.annotation, tuple, list):
        return any(isinstance(item, list | tuple) for item in value)
    return not (name in SOURCES and any(isinstance(item, Mapping) for item in value))


def _add_variants(
    step: RecipeStep, values: dict[str, Any], folder: Path, future_files: list[Path], problems: list[str]
) -> None:
    model = OPTIONS[step.kind]
    fields = model.model_fields
    lists: dict[str, Any] = {}
    if step.kind == "train":
        _take_recipe_keys(step, values, problems)
        lists = {
            name: value
            for name, value in values.items()
            if _sweeps(name, fields.get(name), value) and not _is_one_list(name, value)
        }
    values |= {
        name: value[0]
        for name, value in values.items()
        if _is_one_list(name, value) and (step.kind == "train" or are_sources(value[0]))
    }
    problems += [f"{name} is an empty list." for name, value in lists.items() if not value]
    if (size := math.prod(map(len, lists.values()))) > LARGEST_SWEEP:
        problems.append(f"These lists make {size} runs, and a sweep has {LARGEST_SWEEP} at most.")
        return
    if isinstance(values.get("json_schema"), Mapping):
        problems.append(
            "json_schema should be a file or JSON in quotes, which keeps its numbers apart from text."
        )
    for combination in itertools.product(*lists.values()):
        own = dict(zip(lists, combination, strict=True))
        variant = {name: value for name, value in (values | own).items() if not is_unset(value)}
        for name, value in variant.items():
            try:
                items = value if isinstance(value, list) else [value]
                if any(isinstance(item, str) and item == FILL_IN for item in items):
                    raise ValueError(f"Replace {FILL_IN} with a file; a Python object could not be saved.")
                variant[name] = anchored(name, fields.get(name), value, folder, future_files)
            except (ValueError, TypeError) as error:
                problems.append(f"{name}: {error}")
        options, invalid = parse_options(model, variant)
        problems += invalid
        step.variants.append(options)
        step.swept.append(own)
    if problems:
        step.variants.clear()


def _take_recipe_keys(step: RecipeStep, values: dict[str, Any], problems: list[str]) -> None:
    if "continue" in values:
        word = str(values.pop("continue")).lower()
        step.continues = word in ("true", "yes")
        if word not in ("true", "yes", "false", "no"):
            problems.append(f"continue should be true or false; got {word!r}.")
    if "best" in values:
        step.best = str(values.pop("best"))
    if "background" in values:
        problems.append("background has no place in a recipe, whose steps wait for each other.")


def _check_gate(step: RecipeStep, earlier: Sequence[RecipeStep]) -> None:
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


def _require_metric(name: str, evaluation: RecipeStep) -> None:
    """Checks only the name. Whether the rows allow the metric is known once they are read."""
    if evaluation.variants and evaluation.options.scorer is None and name not in METRICS:
        raise TuneError(f"There is no metric {name!r}.{did_you_mean(name, METRICS)}")


def _check_train(step: RecipeStep, earlier: Sequence[RecipeStep], later: Sequence[RecipeStep]) -> None:
    follows = any(other.kind == "train" for other in earlier)
    has_model = any(options.model for options in step.variants)
    if step.continues and not follows:
        raise TuneError("There is no earlier train step to continue.", "To continue a run, give it as model.")
    if step.continues and has_model:
        raise TuneError("It has both continue and model.", "Keep one of them.")
    if follows and step.continues is None and not has_model:
        raise TuneError("Say where this stage starts.", "Add continue: true, or a model.")
    evaluation = sweep_evaluation(later)
    if len(step.variants) == 1 and step.best:
        raise TuneError("best chooses among the runs of a sweep, and no option has a list of values.")
    if step.best not in (None, VALIDATION_LOSS):
        if evaluation is None:
            raise TuneError(f"best: {step.best} needs an eval step right after this one.")
        _require_metric(step.best, evaluation)
    elif len(step.variants) > 1 and later and (step.best or not evaluation) and _holds_none_out(step):
        raise TuneError(
            "With val: 0 there is no validation loss to choose the best run by.",
            "Hold rows out, or follow the sweep with an eval step that has data.",
        )


def _check_eval(step: RecipeStep, earlier: Sequence[RecipeStep], _: Sequence[RecipeStep]) -> None:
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


def _check_export(step: RecipeStep, earlier: Sequence[RecipeStep], _: Sequence[RecipeStep]) -> None:
    options = step.options
    _require_input(step, earlier)
    if set(options.quant) == {"none"} and not (options.merged or options.lora):
        raise TuneError("With quant: none there is nothing to export.", "Add merged: true or lora: true.")
    if not options.remote and (quantized := [quant for quant in options.quant if "_k" in quant]):
        require_llama(f"Exporting {quantized[0]}")


def _check_publish(step: RecipeStep, earlier: Sequence[RecipeStep], _: Sequence[RecipeStep]) -> None:
    _require_input(step, earlier)
    if step.options.public and _takes_latest(step):
        for stage in (other for other in reversed(earlier) if other.kind == "train"):
            require_publishable(strictest(options.classification for options in stage.variants))
            if not stage.continues:
                break
    write_token()


_CHECKS = {"train": _check_train, "eval": _check_eval, "export": _check_export, "publish": _check_publish}


def sweep_evaluation(later: Sequence[RecipeStep]) -> RecipeStep | None:
    """The evaluation that scores every run of a sweep: one that follows it at once."""
    return later[0] if later and later[0].kind == "eval" and _takes_latest(later[0]) else None


def _takes_latest(step: RecipeStep) -> bool:
    return not step.variants or getattr(step.options, "run" if step.kind == "export" else "target") is None


def _holds_none_out(step: RecipeStep) -> bool:
    return any(isinstance(options.val, float) and options.val == 0 for options in step.variants)


def _require_input(step: RecipeStep, earlier: Sequence[RecipeStep]) -> None:
    if _takes_latest(step) and not any(other.kind in ("train", "export") for other in earlier):
        option = "run" if step.kind == "export" else "target"
        raise TuneError("No train step comes before it.", f"Add one, or name a run with {option}.")


def sweeps_as_list(kind: str, name: str, value: Any) -> bool:
    """Whether this value of `data` or `val` needs a list around it to be one run's data."""
    return kind == "train" and name in DATA and _sweeps(name, TrainOptions.model_fields[name], value)
