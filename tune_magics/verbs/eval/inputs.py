"""The options of `eval`, and the rows that it asks."""

import random
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from tune_magics import units
from tune_magics.data.checked import CheckedData, require_trainable, with_overlap
from tune_magics.data.reading import read_checked
from tune_magics.errors import TuneError
from tune_magics.records.base import Reporter
from tune_magics.records.examples import as_dict, is_bare_prompt, sft_example
from tune_magics.records.reports import headline
from tune_magics.scoring.cases import Case, cases_of
from tune_magics.verbs.answering import Training, prompts_as_rows, read_as_trained
from tune_magics.verbs.datasets import nothing_to_learn, skipped_notice, source_notices
from tune_magics.verbs.options import (
    Columns,
    Encoding,
    Mix,
    Options,
    RemoteTarget,
    Split,
    System,
    TrustRemoteCode,
    UserPath,
    Words,
    comma_list,
    lower_case_list,
)


class EvalOptions(Options, frozen=True):
    target: Any = Field(default=None, kw_only=False)
    """A run, an export, a GGUF, a model's or adapter's hub id or folder, or a server's URL. Default: the latest run."""
    data: Any = Field(default=None, kw_only=False)
    """Anything that check reads, or a list of prompts. Default: the run's held-out rows."""
    columns: Columns = Field(default=None, kw_only=False)
    gate: Annotated[tuple[str, ...] | None, BeforeValidator(comma_list), Words.JOINED] = Field(
        default=None, kw_only=False
    )
    """A condition such as "exact_match >= 0.9" or "delta.loss < 0". Give it once for each; a failed one is an error."""
    system: System = None
    split: Split = None
    encoding: Encoding = None
    mix: Mix = None
    metrics: Annotated[tuple[str, ...] | None, BeforeValidator(lower_case_list), Words.JOINED] = None
    """The metrics, separated by commas. Default: those that suit the task."""
    scorer: Any = None
    """Your own metric: a function f(answer, expected), a list or dict of them, or FILE.py:FUNCTION."""
    regex: str | None = None
    """Score the share of answers that match this pattern as a whole."""
    json_schema: dict[str, Any] | str | None = None
    """Score the share of answers that follow this JSON schema (a dict, JSON text or a file)."""
    limit: int | None = Field(default=None, ge=1)
    """Score only this many rows, drawn at random but always the same."""
    max_tokens: int | None = Field(default=None, ge=1)
    """The longest answer, in tokens. Default: twice the longest expected one."""
    base: bool = True
    """Score the base model too."""
    against: Any = None
    """Score this run or model in the base model's place, under base. and delta."""
    judge: Any = None
    """A model, or an OpenAI-compatible URL, that grades each answer. A key goes in TUNE_JUDGE_KEY."""
    judge_model: str | None = None
    """The judge's name at its URL. Default: the only model there."""
    rubric: str | None = None
    """What the judge is to look for. Default: correct, to the point and no longer than needed."""
    forgetting: bool = True
    """Also ask a few general questions, to see what was forgotten."""
    out: UserPath | None = None
    """Write each row's answers and scores to this .csv or .jsonl file."""
    trust_remote_code: TrustRemoteCode = False
    remote: RemoteTarget = None
    fresh: bool = False
    """Get the answers and the verdicts again even if they are stored."""


@dataclass(frozen=True)
class EvalRows:
    source: str
    cases: list[Case]
    labels: tuple[str, ...]
    overlap: int
    """Rows of the whole data, before any limit, whose prompt also occurs in training."""
    notices: list[str]
    paths: tuple[Path, ...]
    """The files that were read."""


def read_rows(
    options: EvalOptions, training: Training, reporter: Reporter, rival: Training | None = None
) -> EvalRows:
    """`rival` is what the model of `--against` was trained on."""
    source, places, run = options.data, None, training.run
    if source is None:
        if not training.held_out:
            raise TuneError(
                f"Run {run.id} held out no rows."
                if run and not run.job.imported
                else "A model that was not trained here has no held-out rows of its own.",
                "Give the rows to score with --data.",
            )
        source = [as_dict(example) for _, _, example in training.held_out]
        places = [(line, file) for line, file, _ in training.held_out]
    source, doubts = prompts_as_rows(source)

    def read(columns: Mapping[str, str] | None) -> CheckedData:
        given = options.model_dump(include={"system", "split", "encoding", "mix"})
        return read_checked(source, columns=columns, **given, held_out=True, reporter=reporter)

    if places or options.columns:
        data = read(None if places else options.columns)
    else:
        data = read_as_trained(read, training.columns)
    require_trainable(data)
    seen, seen_by_rival = (
        set(with_overlap(data, known.checked).flagged("overlap")) if known and known.checked else set()
        for known in (training, rival)
    )

    total = data.summary.rows
    chosen = sorted(random.Random(0).sample(range(total), min(total, options.limit or total)))
    cases: list[Case] = []
    for index in chosen:
        line, file, example = data.located(index)
        if learned := example if is_bare_prompt(example) else sft_example(example):
            cases += cases_of(*(places[line - 1] if places else (line, file)), learned, index in seen)
    if not cases:
        raise nothing_to_learn(data)

    notices = [skipped_notice(data)] if data.summary.skipped else []
    notices += [*doubts, *source_notices(data)]
    notices += [headline(finding) for finding in data.summary.findings if finding.code == "totals-row"]
    if data.generated:
        notices.append(
            f"{len(data.generated):,} of the {units.count(total, 'row')} are model-generated. "
            "On those, a score only measures likeness to their teacher."
        )
    if seen:
        among = f" ({len(seen.intersection(chosen)):,} of those scored)" if len(chosen) < total else ""
        notices.append(
            f"{len(seen):,} of the {units.count(total, 'row')}{among} also occur in the training data, "
            "which flatters the scores."
        )
    if seen_by_rival:
        notices.append(
            f"{len(seen_by_rival):,} of the {units.count(total, 'row')} occur in the training data of the run that "
            "this one is compared with, which flatters that run. Give --data that neither has seen."
        )
    name = f"held-out rows of {run.job.data}" if places and run else data.summary.source
    return EvalRows(name, cases, _labels(data, training, cases), len(seen), notices, data.paths)


def _labels(data: CheckedData, training: Training, cases: list[Case]) -> tuple[str, ...]:
    """The trained labels if the rows mostly use them; a few rows may not look like labels by themselves."""
    expected = [case.expected for case in cases]
    if None in expected:
        return ()
    trained = set(training.labels)
    if sum(label in trained for label in expected) > len(expected) / 2:
        return tuple(sorted(trained.union(filter(None, expected))))
    if data.summary.kind != "conversation":
        return ()
    return tuple(sorted({label.strip() for label in data.summary.labels}))
