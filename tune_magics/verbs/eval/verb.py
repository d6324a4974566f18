"""`eval`: did the model get better, what did it forget, and may it ship?"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from tune_magics import units
from tune_magics.display.live import Live
from tune_magics.display.slots import show_unless_shown
from tune_magics.errors import TuneError, did_you_mean
from tune_magics.records.examples import Conversation, Prompt, as_dict, tools_of, turns_of
from tune_magics.records.jobs import Answer
from tune_magics.records.provenance import EvalProvenance, now, versions_of
from tune_magics.scoring import choosing
from tune_magics.scoring.cases import Case, general_cases
from tune_magics.scoring.gates import Gate, parse_gate
from tune_magics.scoring.metrics import GENERAL_METRICS, Metric
from tune_magics.scoring.scorecard import require_table_name, score_all
from tune_magics.store.outputs import require_writable
from tune_magics.store.summaries import shareable
from tune_magics.verbs.answering import Subject, Training, answers_of, find_subject, refuse_data_as_target
from tune_magics.verbs.eval.baselines import score_baselines
from tune_magics.verbs.eval.inputs import EvalOptions, EvalRows, read_rows
from tune_magics.verbs.eval.judge import Judge, find_judge
from tune_magics.verbs.eval.result import Evaluation, EvalView, store_evaluation
from tune_magics.verbs.eval.scorers import ScorerMemos
from tune_magics.verbs.options import read_schema
from tune_magics.verbs.remote import require_trusted
from tune_magics.verbs.verb import verb

RECORDED_OPTIONS = (
    "columns",
    "split",
    "encoding",
    "mix",
    "metrics",
    "scorer",
    "limit",
    "max_tokens",
    "base",
    "forgetting",
)
ROW_COLUMNS = (
    "line",
    "file",
    "prompt",
    "images",
    "expected",
    "in_training",
    "answer",
    "likeliest",
    "confidence",
)
NEEDS = {
    "regex": "--regex",
    "json_schema": "--json-schema",
    "judge_score": "--judge",
    "judge_win_rate": "--judge, and a base model or --against",
}
TOO_MANY_LABELS = (
    "likelihood_accuracy is left out: this model is unsure among so many labels that scoring them would take "
    "far longer than its answers. Name it in --metrics to wait for it."
)


@verb(EvalOptions, name="eval")
def evaluate(options: EvalOptions) -> Evaluation:
    """Score a model beside its base model or another run, and check it against gates."""
    scored = score(options)
    if failure := scored.gate_failure():
        show_unless_shown(scored.result)
        raise failure
    return scored.result


@dataclass(frozen=True)
class Scored:
    result: Evaluation
    view: EvalView

    def gate_failure(self) -> TuneError | None:
        metrics = self.result.metrics
        if not (failed := [gate for gate in self.view.gates if not gate.passes(metrics)]):
            return None
        details = "; ".join(f"{gate.text} (it is {gate.value_in_words(metrics)})" for gate in failed)
        return TuneError(
            f"{units.count(len(failed), 'gate')} failed: {details}.",
            f"The scores are kept in {self.result.path.parent}. Without --gate, the same command returns them at once.",
        )


def score(options: EvalOptions) -> Scored:
    """Evaluate, without raising for a failed gate."""
    gates = [parse_gate(text) for text in options.gate or ()]
    if options.out:
        require_table_name(options.out)
    refuse_data_as_target("eval", options.target)
    subject = find_subject(
        options.target, "evaluate", options.trust_remote_code, "an endpoint", remote=options.remote
    )
    base, scorers = _compared_with(options, subject), ScorerMemos(options.fresh)
    judge = find_judge(options, subject.run, base.run if base else None)
    rival = base if options.against is not None else None
    training = Training(subject.run)
    general = general_cases() if options.forgetting and subject.run else []
    with Live("eval", subject.label) as live:
        rows = read_rows(options, training, live, Training(rival.run) if rival else None)
        if options.out:
            require_writable(options.out, rows.paths)
        judged = judge.metrics(compares=bool(base)) if judge else {}
        metrics = _choose_metrics(options, rows, gates, judged, scorers, bool(base), bool(general))
        is_hosted = bool(subject.hosted or (base and base.hosted))
        if is_hosted:
            metrics = _of_text_alone(metrics, [*(options.metrics or ()), *(gate.metric for gate in gates)])
        required = [
            *(options.metrics or ()),
            *(gate.metric for gate in gates if gate.against_base or not base),
        ]

        gated = [gate.metric for gate in gates]

        def answers(model: Subject) -> tuple[list[Answer], bool]:
            ask = partial(
                answers_of,
                model,
                _in_own_words(rows.cases, subject, model)
                if model is rival and not options.system
                else rows.cases,
                general,
                live,
                fresh=options.fresh,
                max_tokens=options.max_tokens,
                labels=rows.labels if "likelihood_accuracy" in metrics else (),
            )
            generated, cached = ask(
                generate=any(metric.needs_answer for metric in metrics.values()),
                labels_if_quick=(model.untrained or not model.run) and "likelihood_accuracy" not in required,
            )
            needed = "likelihood_accuracy" in [*required, *(gated if model is subject else ())]
            if not needed or _has_likeliest(generated):
                return generated, cached
            # The first job left the labels out as too slow. One that generates nothing always scores them.
            searched, also_cached = ask(generate=False, labels_if_quick=False)
            return [
                answer.model_copy(update={"likeliest": other.likeliest, "confidence": other.confidence})
                for answer, other in zip(generated, searched, strict=True)
            ], cached and also_cached

        own, cached = answers(subject)
        of_base, base_cached = answers(base) if base else ([], True)

        count = len(rows.cases)
        notices = [*subject.notices, *rows.notices, *_left_out(rows.cases, own[:count], of_base[:count])]
        if "likelihood_accuracy" in metrics and not _has_likeliest(own):
            notices.append(TOO_MANY_LABELS)
        if judge:
            notices += judge.judge(rows.cases, own[:count], of_base[:count], live)
        baselines, of_baselines = (
            score_baselines(training, rows.cases, own[:count], live) if rows.labels else ({}, [])
        )
        live.phase("Scoring")
        view = EvalView(
            title=subject.label,
            source=rows.source,
            card=score_all(metrics, rows.cases, own[:count], of_base[:count]),
            general=score_all(
                _of_text_alone(GENERAL_METRICS, ()) if is_hosted else GENERAL_METRICS,
                general,
                own[count:],
                of_base[count:],
            ),
            training=training,
            notices=notices + of_baselines,
            labels=rows.labels,
            gates=gates,
            baselines=baselines,
            against=rival.label if rival else None,
            judge=(judge.name, judge.rubric) if judge else None,
        )
    scorers.finish()
    provenance = _provenance(options, subject, rows, rival, judge)
    result = Evaluation(view, rows.overlap, provenance, cached and base_cached, rows.paths)
    store_evaluation(result, view)
    if options.out:
        result.save(options.out)
    return Scored(result, view)


def _compared_with(options: EvalOptions, subject: Subject) -> Subject | None:
    if options.against is None:
        return subject.base if options.base else None
    if not options.base:
        raise TuneError("--against and --no-base contradict each other.", "Leave one of them out.")
    rival = find_subject(
        options.against, "compare with", options.trust_remote_code, "an endpoint", remote=options.remote
    )
    if rival.hosted:
        require_trusted(rival.hosted.endpoint, subject.run)
    return rival


def _in_own_words(cases: Sequence[Case], subject: Subject, other: Subject) -> list[Case]:
    """The rows for the model of `--against`. A run gets its own system prompt, and a plain model the subject's."""
    opening = {"role": "system", "content": subject.system}

    def reworded(case: Case) -> Case:
        turns = turns_of(case.example)
        if not turns or subject.system in (None, other.system):
            return case
        if other.run:
            turns = turns[1:] if turns[0] == opening else turns
        elif turns[0]["role"] != "system":
            turns = [opening, *turns]
        example = case.example
        changed = (
            replace(example, messages=turns)
            if isinstance(example, Conversation)
            else Prompt(turns, tools=tools_of(example))
        )
        return replace(case, example=changed)

    return list(map(reworded, cases))


def _choose_metrics(
    options: EvalOptions,
    rows: EvalRows,
    gates: Sequence[Gate],
    judged: dict[str, Metric],
    scorers: ScorerMemos,
    has_base: bool,
    has_general: bool,
) -> dict[str, Metric]:
    """Every mistake in a name is found here, before anything is generated."""
    possible = choosing.possible_metrics(rows.cases, bool(rows.labels))
    if judged and "stops" not in possible:
        raise TuneError(
            "Plain text has no answers for a judge to grade.", "Leave out --judge, or give prompts."
        )
    extra = judged | ({} if options.regex is None else {"regex": choosing.regex_metric(options.regex)})
    if (schema := read_schema(options.json_schema)) is not None:
        extra["json_schema"] = choosing.schema_metric(schema)
    if options.scorer is not None:
        taken = [*possible, *extra, *GENERAL_METRICS, *ROW_COLUMNS]
        extra = choosing.own_metrics(options.scorer, rows.cases[0], taken, scorers.remembering) | extra
    suitable = [name for name in choosing.suitable_metrics(rows.cases, bool(rows.labels)) if name in possible]
    possible |= extra
    known = [*possible, *(GENERAL_METRICS if has_general else ())]
    names = [*extra, *(options.metrics or suitable), *(gate.metric for gate in gates)]
    for name in names:
        if name not in known:
            needs = f" It needs {NEEDS[name]}." if name in NEEDS else did_you_mean(name, known)
            raise TuneError(
                f"There is no metric {name!r} for these rows.{needs}", f"They allow: {', '.join(known)}."
            )
    for gate in gates:
        if gate.against_base and not has_base:
            raise TuneError(
                f"The gate {gate.text!r} needs a base model's scores.",
                "Evaluate a run or an export, without --no-base. Or name another model with --against.",
            )
        if gate.against_base and gate.metric == "judge_win_rate":
            raise TuneError(
                f"judge_win_rate is already a comparison, so there is no {gate.key}.",
                'Write "judge_win_rate > 0.5".',
            )
    return {name: possible[name] for name in names if name in possible}


def _of_text_alone(metrics: dict[str, Metric], asked: Sequence[str]) -> dict[str, Metric]:
    for name in asked:
        if not (GENERAL_METRICS | metrics)[name].needs_answer:
            raise TuneError(
                f"{name} needs the model's probabilities, and an endpoint gives only its answers.",
                "Leave it out, or score the run or its GGUF.",
            )
    return {name: metric for name, metric in metrics.items() if metric.needs_answer}


def _has_likeliest(answers: Sequence[Answer]) -> bool:
    return any(answer.likeliest is not None for answer in answers)


def _left_out(cases: Sequence[Case], own: Sequence[Answer], base: Sequence[Answer]) -> list[str]:
    reasons = [
        f"line {case.line}: {skipped}"
        for case, ours, theirs in zip(cases, own, base or own, strict=True)
        if (skipped := ours.skipped or theirs.skipped)
    ]
    if len(reasons) == len(cases):
        raise TuneError(
            f"No row could be put to the model. On {reasons[0]}", "%tune check --model has the details."
        )
    return [f"Left out {units.count(len(reasons), 'row')}, such as {reasons[0]}"] if reasons else []


def _provenance(
    options: EvalOptions, subject: Subject, rows: EvalRows, rival: Subject | None, judge: Judge | None
) -> EvalProvenance:
    trained = subject.run.provenance if subject.run else None
    if subject.export:
        trained = subject.export.provenance
    values = {name: getattr(options, name) for name in RECORDED_OPTIONS}
    recorded = {name: shareable(value) for name, value in values.items() if value is not None}
    if rival:
        recorded["against"] = shareable(rival.label)
        if rival.run and not rival.gguf:
            recorded["against_run"] = f"{rival.run.id}, step {rival.run.history.saved_step}"
    if judge:
        recorded |= {"judge": shareable(judge.name), "rubric": judge.rubric}
    examples = json.dumps([as_dict(case.example) for case in rows.cases], sort_keys=True)
    return EvalProvenance(
        created=now(),
        options=recorded,
        versions=versions_of("torch", "transformers", *(["llama-cpp-python"] if subject.gguf else ["peft"])),
        target=subject.label,
        base_model=trained.base_model if trained else subject.model.public_name,
        base_revision=trained.base_revision if trained else subject.model.revision,
        data=rows.source,
        data_digest=hashlib.sha256(examples.encode()).hexdigest(),
        rows=len(rows.cases),
        run=trained,
        gguf=bool(subject.gguf or subject.hosted),
    )
