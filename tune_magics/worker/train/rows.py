"""A run's examples as the rows that training takes."""

import random
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from tune_magics import units
from tune_magics.base_models.vision import tower_operations
from tune_magics.errors import TuneError
from tune_magics.planning.methods import METHODS
from tune_magics.records.base import Reporter
from tune_magics.records.examples import (
    Example,
    Feedback,
    Located,
    Preference,
    images_of,
    is_bare_prompt,
    per_answer,
    read_columns,
    read_examples,
)
from tune_magics.records.images import Image
from tune_magics.records.jobs import Method, SurveyRequest, TrainRequest
from tune_magics.records.models import ModelShape, RowSizes
from tune_magics.records.reports import headline
from tune_magics.store.checkpoints import starting_weights
from tune_magics.store.runs import RunFolder
from tune_magics.worker.kernels.prefix_tree import build_trees
from tune_magics.worker.loading import image_format_for
from tune_magics.worker.text.chat_format import apply_formatting
from tune_magics.worker.text.corpus import (
    Rendered,
    default_max_length,
    find_token_problems,
    render_all,
    renderer_for,
)
from tune_magics.worker.text.rendering import Renderer, Row, TokenSequence, shared_length

SAMPLED_STEPS, SAMPLED_STEP_ROWS = 50, 16


@dataclass(frozen=True, slots=True)
class TrainingRow:
    sequences: Row
    """For a pair, the chosen answer's and then the rejected one's."""
    example: Example
    line: int
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The row as its source had it, if a reward reads that."""


@dataclass(frozen=True)
class TrainingRows:
    renderer: Renderer
    max_length: int
    train: list[TrainingRow]
    val: list[TrainingRow]
    train_examples: list[Rendered]
    val_examples: list[Rendered]
    paired: bool
    """Each row is a chosen and a rejected answer."""
    new_tokens: dict[int, list[int]] = field(default_factory=dict)
    """The tokens that the run adds, each with the ids that spelled it before."""
    images: dict[Image, float] = field(default_factory=dict)
    """Each with the operations that its features take."""

    @property
    def longest(self) -> int:
        return max(len(sequence.ids) for sequence in sequences_of([*self.train, *self.val]))

    def sizes(self) -> RowSizes:
        sample = random.Random(0).sample(self.train, min(len(self.train), SAMPLED_STEPS * SAMPLED_STEP_ROWS))
        lengths = [len(sequence.ids) - 1 for sequence in sequences_of(sample)]
        steps = [
            sample[start : start + SAMPLED_STEP_ROWS] for start in range(0, len(sample), SAMPLED_STEP_ROWS)
        ]
        distinct = sum(len(build_trees(sequences_of(step), sum(lengths))[0].tokens) for step in steps)
        repeated = sum(
            shared_length(*(part.ids[:-1] for part in row.sequences)) for row in sample if self.paired
        )
        answered = [
            row
            for row in self.train
            if not isinstance(row.example, Preference | Feedback) and not is_bare_prompt(row.example)
        ]
        return RowSizes(
            train_rows=len(self.train),
            val_rows=len(self.val),
            max_length=self.max_length,
            longest=self.longest,
            tokens=sum(lengths) / len(sample),
            targets=statistics.fmean(sum(part.target_count for part in row.sequences) for row in sample),
            longest_answer=max((sequence.target_count for sequence in sequences_of(answered)), default=0),
            shared=(sum(lengths) - repeated - distinct) / max(len(sample) - len(steps), 1),
            attended=sum(length**2 / 2 for length in lengths) / len(sample),
            repeated=repeated / len(sample),
            tower_operations=sum(self.images.values()),
        )


def sequences_of(rows: Sequence[TrainingRow]) -> list[TokenSequence]:
    return [sequence for row in rows for sequence in row.sequences]


def prepare_rows(
    run: RunFolder,
    job: TrainRequest | SurveyRequest,
    tokenizer: Any,
    config: Any,
    shape: ModelShape,
    reporter: Reporter,
) -> TrainingRows:
    method = job.method if isinstance(job, SurveyRequest) else job.settings.method
    parts = [list(read_examples(file)) for file in (run.train_file, run.val_file)]
    chats = [
        [[Located(line, file, chat) for chat in per_answer(example)] for line, file, example in part]
        for part in parts
    ]
    new_tokens = apply_formatting(tokenizer, job.formatting)
    form = image_format_for(chain(*parts), config, job, asked := job.formatting.image_size)
    if form and asked and abs(form.size - asked) > form.cell / 2:
        reporter.notice(f"--image-size is {form.size:,}, the nearest that this model takes.")
    renderer = renderer_for(
        tokenizer, [located for row in chats[0] for located in row], job.formatting.loss_on, form
    )
    rendered = render_all(
        renderer, [located for part in chats for row in part for located in row], shape.context, reporter
    )
    if job.max_length and job.max_length > shape.context:
        reporter.notice(f"max_length is lowered to {shape.context:,}, the most that this model can read.")
    max_length = min(job.max_length or default_max_length(rendered, shape.context), shape.context)

    findings = find_token_problems(renderer, rendered, max_length).findings
    for finding in findings:
        reporter.notice(f"{headline(finding)} {finding.why} {finding.fix}")
    in_order = iter(rendered)
    grouped = [[[next(in_order) for _ in row] for row in part] for part in chats]
    train, val = (
        _rows(method, located, read_columns(file), groups, renderer, max_length, reporter)
        for located, file, groups in zip(parts, (run.train_file, run.val_file), grouped, strict=True)
    )

    errors = [finding for finding in findings if finding.severity == "error"]
    if errors and (job.strict or not train):
        opening = "--strict allows no skipped row." if train else "No row is left to train on."
        raise TuneError(f"{opening} {headline(errors[0])} {errors[0].examples[0].message}", errors[0].fix)
    if not train:
        raise TuneError(
            "No row has a token to learn.", "Run %tune check with --model to see the rows in tokens."
        )
    # The tokenizer of an adapter to go on from may have tokens of its own, whose rows come with it.
    room = max(shape.vocabulary, len(tokenizer)) if starting_weights(run).is_dir() else shape.vocabulary
    highest = max(int(np.max(sequence.ids)) for sequence in sequences_of(train + val))
    if highest >= max(room, max(new_tokens, default=0) + 1):
        raise TuneError(
            f"The tokenizer gives token {highest:,}, but the model has only {room:,} embeddings.",
            "Use the tokenizer that the model was trained with.",
        )
    if unseen := set(new_tokens).difference(
        *(sequence.ids for sequence in sequences_of(train) if new_tokens)
    ):
        shown = " ".join(tokenizer.convert_ids_to_tokens(sorted(unseen)[:10]))
        reporter.notice(
            f"No training row has {units.count(len(unseen), 'new token')}, which cannot be learned: {shown}"
        )
    train_examples, val_examples = ([group[0] for group in part] for part in grouped)
    paired = not METHODS[method].imitates and all(len(row.sequences) == 2 for row in train)
    images = dict.fromkeys(image for row in train + val for image in images_of(row.example)) if form else {}
    tower = {image: tower_operations(config, form, image) for image in images} if form else {}
    return TrainingRows(
        renderer, max_length, train, val, train_examples, val_examples, paired, new_tokens, tower
    )


def _answers_in_several_turns(example: Example) -> bool:
    return isinstance(example, Preference) and max(len(example.chosen), len(example.rejected)) > 1


def _rows(
    method: Method,
    located: list[Located],
    columns: Iterable[dict[str, Any]],
    groups: list[list[Rendered]],
    renderer: Renderer,
    max_length: int,
    reporter: Reporter,
) -> list[TrainingRow]:
    rows, several_turns = [], []
    for (line, _, example), own, group in zip(located, columns, groups, strict=True):
        if METHODS[method].imitates:
            rows += [TrainingRow(row, example, line) for row in group[0].within(max_length)]
        elif _answers_in_several_turns(example):
            several_turns.append(line)
        elif all(item.sequences for item in group):
            turns = [renderer.last_turn(item.example) for item in group]
            answers = [TokenSequence.of(turn.prompt_ids, turn.answer_ids).cut(max_length) for turn in turns]
            if all(answer.target_count for answer in answers):
                rows.append(TrainingRow(answers, example, line, own))
    if several_turns:
        reporter.notice(
            f"Skipped {units.count(len(several_turns), 'row')} (first at line {several_turns[0]:,}) whose answer "
            f"has several turns. {method} compares single answers."
        )
    return rows
