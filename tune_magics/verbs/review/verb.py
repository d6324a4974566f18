"""`review`: which of a run's rows are most likely to be wrong?"""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from tune_magics.data.readers.folders import DATA_SUFFIXES
from tune_magics.display.live import Live
from tune_magics.errors import TuneError
from tune_magics.records.examples import Located, sft_example
from tune_magics.records.jobs import Answer
from tune_magics.scoring.cases import Case
from tune_magics.scoring.metrics import said
from tune_magics.scoring.word_counts import margins_out_of_fold
from tune_magics.store.resolve import Reference, resolve
from tune_magics.store.runs import RunFolder
from tune_magics.verbs.answering import Subject, Training, answers_of
from tune_magics.verbs.options import RunOptions
from tune_magics.verbs.review.result import Review, Suspect, decisions_about
from tune_magics.verbs.verb import verb

MOST_LABEL_SUSPECTS = 500
MOST_WRITTEN_SUSPECTS = 50  # Each needs a suggestion to be generated.
CERTAIN_LOSS = 4.0  # A label with this loss is doubted as much as by a whole margin of the word counts.
STRENGTHS = (1.0, 0.6, 0.4)
DOUBTED_SHARE = 0.15

Ask = Callable[..., list[Answer]]


@verb(RunOptions)
def review(options: RunOptions) -> Review:
    """Find the training rows that are most likely to be wrong, then keep, correct or drop each."""
    if isinstance(options.run, str | Path) and str(options.run).lower().endswith(DATA_SUFFIXES):
        raise TuneError(
            f"{options.run} looks like data, and review asks a model about the rows that it was trained on.",
            f"Run %tune train {options.run}, and then %tune review.",
        )
    run = resolve(options.run, "review", "a run", "an export").require_run()
    if run.chat_format.images:
        raise TuneError(
            f"Run {run.id} was trained on images, and review reads only words.",
            "%tune eval with --data shows each row that the model gets wrong, with its image.",
        )
    training = Training(run)
    rows = _rows_of_the_data(run, training)
    cases = {
        index: case
        for index, (line, file, example) in enumerate(rows)
        if (learned := sft_example(example)) and (case := Case(line, file, learned)).shown_expected
    }
    if not cases:
        raise TuneError(
            f"Run {run.id} has no rows with answers to review.",
            "Give a run that was trained here on prompts and their answers.",
        )
    subject, indices = Subject.of(Reference.to_run(run), False), list(cases)
    with Live("review", str(run.label)) as live:

        def ask(asked: Sequence[Case], **options: object) -> list[Answer]:
            return answers_of(subject, asked, [], live, fresh=False, **options)[0]

        found = (_among_labels if training.labels else _among_texts)(ask, list(cases.values()))
    decisions = decisions_about(run)
    suspects = [
        Suspect(rows[indices[place]], cases[indices[place]], text, decisions) for place, text in found
    ]
    return Review(run, rows, suspects, training.labels, decisions)


def _rows_of_the_data(run: RunFolder, training: Training) -> list[Located]:
    """In their first order. Held-out rows belong to them unless `--val` named other data."""
    is_split = isinstance(run.job.asked.get("val", 0), int | float)
    rows = [*training.rows, *(training.held_out if is_split else ())]
    files = {file: place for place, file in enumerate(dict.fromkeys(row.file for row in rows))}
    return sorted(rows, key=lambda row: (files[row.file], row.line))


def _among_labels(ask: Ask, cases: Sequence[Case]) -> list[tuple[int, str]]:
    """The suspects' indices, each with its suggestion. Word counts still judge a row that the model knows by heart."""
    labels = [case.expected or "" for case in cases]
    losses = np.array([answer.summed_loss for answer in ask(cases, generate=False)])
    margins, rivals = margins_out_of_fold([case.prompt for case in cases], labels)
    doubts = margins + np.minimum(losses / CERTAIN_LOSS, 1)
    order = np.argsort(-doubts, kind="stable")[:MOST_LABEL_SUSPECTS].tolist()
    answers = ask([cases[index] for index in order], generate=False, labels=tuple(sorted({*labels})))
    likeliest = (answer.likeliest or labels[index] for index, answer in zip(order, answers, strict=True))
    return [
        (index, rivals[index] if label == labels[index] and margins[index] > 0 else label)
        for index, label in zip(order, likeliest, strict=True)
    ]


def _among_texts(ask: Ask, cases: Sequence[Case]) -> list[tuple[int, str]]:
    """A row that was learned by heart against the others' pattern is lost early, as the run's change is scaled down."""
    for strength in STRENGTHS:
        answers = ask(cases, generate=False, strength=strength)
        if np.mean([answer.summed_loss > math.log(2) for answer in answers]) >= DOUBTED_SHARE:
            break
    losses = np.array([answer.summed_loss / max(answer.loss_tokens, 1) for answer in answers])
    order = np.argsort(-losses, kind="stable")[:MOST_WRITTEN_SUSPECTS].tolist()
    suggestions = ask([cases[index] for index in order], strength=strength)
    return list(zip(order, map(said, suggestions), strict=True))
