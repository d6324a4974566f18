"""A run's examples as the rows that training takes."""

from dataclasses import dataclass
from typing import Any

from tune_magics.errors import TuneError
from tune_magics.specs.base import Reporter
from tune_magics.specs.findings import headline
from tune_magics.specs.plan import ModelShape
from tune_magics.store.runs import RunFolder, read_examples
from tune_magics.worker.corpus import Rendered, default_max_length, render_all, renderer_for
from tune_magics.worker.rendering import Renderer, Row
from tune_magics.worker.token_findings import find_token_problems


@dataclass(frozen=True)
class TrainingRows:
    renderer: Renderer
    max_length: int
    train: list[Row]
    val: list[Row]
    train_examples: list[Rendered]
    val_examples: list[Rendered]

    @property
    def longest(self) -> int:
        return max(len(sequence.ids) for row in [*self.train, *self.val] for sequence in row)


def prepare_rows(run: RunFolder, tokenizer: Any, shape: ModelShape, reporter: Reporter) -> TrainingRows:
    job = run.job
    train_located, val_located = list(read_examples(run.train_file)), list(read_examples(run.val_file))
    renderer = renderer_for(tokenizer, train_located)
    rendered = render_all(renderer, train_located + val_located, reporter)
    if job.max_length and job.max_length > shape.context:
        reporter.notice(f"max_length is lowered to {shape.context:,}, the most that this model can read.")
    max_length = min(job.max_length or default_max_length(rendered, shape.context), shape.context)

    findings = find_token_problems(renderer, rendered, max_length).findings
    for finding in findings:
        reporter.notice(f"{headline(finding)} {finding.why} {finding.fix}")
    train_examples, val_examples = rendered[: len(train_located)], rendered[len(train_located) :]
    train, val = (
        [row for item in part for row in item.within(max_length)] for part in (train_examples, val_examples)
    )

    errors = [finding for finding in findings if finding.severity == "error"]
    if errors and (job.strict or not train):
        opening = "--strict allows no skipped row." if train else "No row is left to train on."
        raise TuneError(f"{opening} {headline(errors[0])} {errors[0].examples[0].message}", errors[0].fix)
    if not train:
        raise TuneError(
            "No row has a token to learn.", "Run %tune check with --model to see the rows in tokens."
        )
    if (highest := max(max(sequence.ids) for row in train + val for sequence in row)) >= shape.vocabulary:
        raise TuneError(
            f"The tokenizer gives token {highest:,}, but the model has only {shape.vocabulary:,} embeddings.",
            "Use the tokenizer that the model was trained with.",
        )
    return TrainingRows(renderer, max_length, train, val, train_examples, val_examples)
