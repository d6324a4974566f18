"""Choose the metrics that suit some rows, and make metrics from a regex, a JSON schema or the user's function."""

import functools
import inspect
import math
import numbers
import re
import runpy
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import regex

from tune_magics.errors import TuneError
from tune_magics.records.examples import Prompt, Text, tools_of
from tune_magics.records.jobs import Answer
from tune_magics.scoring import metrics
from tune_magics.scoring.cases import Case
from tune_magics.scoring.comparisons import NOT_JSON, parse_json
from tune_magics.scoring.metrics import Metric, RowVerdict, Verdict, explained, mean_of, said

_IS_NUMERIC = re.compile(r"(?s)(.*####)?\s*[-$€£]?[\d,.]+%?")
MOSTLY = 0.8
MATCH_SECONDS = 1
MOST_REPEATS = 100_000


def possible_metrics(cases: Sequence[Case], has_labels: bool) -> dict[str, Metric]:
    possible: dict[str, Metric] = {}
    if any(case.expected is not None for case in cases):
        possible |= metrics.OF_EXPECTED_TEXT
    if has_labels:
        possible |= {"macro_f1": metrics.macro_f1(cases), "likelihood_accuracy": metrics.LIKELIHOOD_ACCURACY}
    if any(case.calls or tools_of(case.example) for case in cases):
        possible["tool_call_match"] = metrics.TOOL_CALL_MATCH
    if not isinstance(cases[0].example, Text):
        possible |= metrics.OF_ANY_ANSWER
    if not isinstance(cases[0].example, Prompt):
        possible |= metrics.OF_EXPECTED_TOKENS
    return possible


def suitable_metrics(cases: Sequence[Case], has_labels: bool) -> list[str]:
    """The most important comes first. The caller drops those that are not among `possible_metrics`."""
    expected = [case.expected for case in cases if case.expected is not None]

    def mostly(test: Callable[[str], object]) -> bool:
        return sum(bool(test(text)) for text in expected) >= MOSTLY * len(expected)

    if any(case.calls for case in cases):
        task = ["tool_call_match", "exact_match", "token_f1"]
    elif not expected:
        task = []
    elif has_labels:
        task = ["exact_match", "accuracy", "macro_f1", "likelihood_accuracy"]
    elif mostly(lambda text: isinstance(parse_json(text), dict | list)):
        task = ["field_match", "valid_json", "exact_match"]
    elif mostly(_IS_NUMERIC.fullmatch):
        task = ["numeric", "exact_match"]
    elif statistics.median(len(text) for text in expected) <= 40:
        task = ["exact_match", "contains", "token_f1"]
    else:
        task = ["rouge_l", "chrf", "token_f1", "exact_match"]
    if expected and not has_labels and any(case.images for case in cases):
        task.append("cer")
    return [*task, "stops", "loss", "perplexity"]


def regex_metric(pattern: str) -> Metric:
    matches = _matcher(pattern, "--regex", whole=True)
    return mean_of(lambda _, answer: matches(said(answer)))


@functools.lru_cache(maxsize=64)
def _matcher(pattern: str, option: str, whole: bool) -> Callable[[str], bool]:
    try:
        re.compile(pattern)  # Accept only `re`'s syntax. The `regex` module is used for its timeout.
        if _unrolled(pattern) > MOST_REPEATS:
            raise OverflowError(f"its counts add up to more than {MOST_REPEATS:,} repeats")
        compiled = regex.compile(pattern, regex.DOTALL if whole else 0)
    except (re.error, regex.error, OverflowError, RecursionError) as error:
        raise TuneError(
            f"{option} is not a regular expression: {error}.",
            "Mend it" + "; the whole answer must match" * whole + ".",
        ) from None

    def matches(text: str) -> bool:
        try:
            return bool((compiled.fullmatch if whole else compiled.search)(text, timeout=MATCH_SECONDS))
        except TimeoutError:
            raise TuneError(
                f"{option} backtracks: {pattern} had not finished with {text[:60]!r} after {MATCH_SECONDS} s.",
                r"Take out any repeat that is inside another repeat: write [\w\s]+ in place of (\w+\s?)+.",
            ) from None

    return matches


def _unrolled(pattern: str) -> int:
    """An upper bound on the copies that `regex` compiles for counts such as {1000}. Nested counts multiply."""
    counts = re.findall(r"(\)?)\{(\d+)[,}]", pattern)
    of_groups = math.prod(max(int(count), 1) for group, count in counts if group)
    return of_groups * max((int(count) for group, count in counts if not group), default=1)


def schema_metric(schema: dict[str, Any]) -> Metric:
    follows = schema_check(schema)
    return mean_of(lambda _, answer: follows(said(answer)))


def schema_check(schema: dict[str, Any]) -> Callable[[str], bool]:
    import jsonschema
    import referencing
    import referencing.exceptions

    kind = jsonschema.validators.validator_for(schema)
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise TuneError(f"--json-schema is not a valid schema: {error.message}", "Mend the schema.") from None

    def check_pattern(_: Any, pattern: str, value: Any, __: Any) -> Iterator[Exception]:
        if isinstance(value, str) and not _matcher(pattern, "A pattern of --json-schema", whole=False)(value):
            yield jsonschema.ValidationError(f"It does not match {pattern}.")

    # An empty registry fetches no $ref from the web.
    validator = jsonschema.validators.extend(kind, {"pattern": check_pattern})(
        schema, registry=referencing.Registry()
    )

    def follows(text: str) -> bool:
        value = parse_json(text)
        try:
            return value is not NOT_JSON and validator.is_valid(value)
        except referencing.exceptions.Unresolvable as error:
            raise TuneError(
                f"--json-schema refers to something outside itself: {error}", "Copy that part in."
            ) from None

    return follows


def own_metrics(
    given: object,
    trial: Case,
    taken: Iterable[str],
    remembering: Callable[[Callable[..., Any], RowVerdict], RowVerdict] = lambda _, verdict: verdict,
) -> dict[str, Metric]:
    """The user's functions, each tried once now, so that a mistake costs no generation."""
    if isinstance(given, str):
        given = [function_in_file(reference.strip()) for reference in given.split(",")]
    if not isinstance(given, dict):
        functions = given if isinstance(given, list | tuple) else [given]
        given = {
            re.sub(r"\W", "", getattr(function, "__name__", "score")): function for function in functions
        }
    own = {}
    for name, function in given.items():
        if not callable(function) or not str(name).isidentifier() or name in taken:
            raise TuneError(
                f"The scorer {name!r} is not a function, or has a name that is not free.",
                "Give def my_score(answer, expected) -> float, or a dict of such functions by name.",
            )
        own[name] = explained(remembering(function, _verdicts_of(name, function, "scorer")))
        own[name].parts(trial, Answer(text=trial.expected or ""))
    return own


def calling(name: str, function: Callable[..., Any], role: str) -> metrics.RowScore:
    verdict = _verdicts_of(name, function, role)
    return lambda case, answer: verdict(case, answer).score


def _verdicts_of(name: str, function: Callable[..., Any], role: str) -> RowVerdict:
    """Wrap the user's function, so that its failures name the row."""
    wants_prompt = inspect.isfunction(function) and "prompt" in inspect.signature(function).parameters

    def verdict(case: Case, answer: Answer) -> Verdict:
        advice = (
            "It is called as f(answer, expected), and gives a number, a bool, a (score, reason) pair, "
            "or None to leave the row out."
        )
        try:
            value = function(said(answer), case.expected, **({"prompt": case.prompt} if wants_prompt else {}))
            reason = None
            if isinstance(value, dict) and "score" in value:
                value, reason = value["score"], value.get("reason")
            elif isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], str | None):
                value, reason = value
            if isinstance(value, str) or not (
                value is None or isinstance(value, numbers.Real) or hasattr(value, "item")
            ):
                raise TypeError(f"it returned a {type(value).__name__}")
            return Verdict(None if value is None else float(value), None if reason is None else str(reason))
        except Exception as error:
            raise TuneError(f"The {role} {name} failed on line {case.line}: {error!r}", advice) from error

    return verdict


def function_in_file(reference: str) -> Any:
    path, _, name = reference.rpartition(":")
    try:
        return runpy.run_path(path or f"{name}.py")[name]
    except (OSError, KeyError):
        raise TuneError(
            f"There is no function {reference!r}.", "Give a function, or FILE.py:FUNCTION."
        ) from None
