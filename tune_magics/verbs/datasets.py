"""Read a verb's data, and find the rows that training learns from."""

from collections.abc import Iterable, Iterator
from functools import partial

from tune_magics import units
from tune_magics.data.checked import CheckedData, with_overlap
from tune_magics.data.reading import read_checked
from tune_magics.data.shapes.ranking import UnclearColumns
from tune_magics.errors import TuneError
from tune_magics.records.base import Reporter
from tune_magics.records.examples import Located, sft_example
from tune_magics.records.reports import headline
from tune_magics.verbs.options import DataOptions


def read_data(
    options: DataOptions, reporter: Reporter, keep_columns: bool = False
) -> tuple[CheckedData, CheckedData | None]:
    """The data, and the held-out data if `val` names any."""
    read = partial(
        read_checked,
        system=options.system,
        encoding=options.encoding,
        strict=options.strict,
        keep_columns=keep_columns,
        reporter=reporter,
    )
    data = read(
        options.data, columns=options.columns, split=options.split, mix=options.mix, limit=options.limit
    )
    if options.val is None or isinstance(options.val, float):
        return data, None
    try:
        try:
            held_out = read(options.val, columns=options.columns, held_out=True)
        except UnclearColumns:
            if not data.guessed_columns:
                raise
            # A few rows may not show what the training rows did.
            held_out = read(options.val, columns=data.summary.columns, held_out=True)
    except TuneError as error:
        raise TuneError(f"In the held-out data (--val): {error.message}", error.fix) from None
    if len(held_out.generated) == held_out.summary.rows:
        raise TuneError(
            f"Every row of {held_out.summary.source} is model-generated, and such rows are never held out.",
            "Give --val real rows, or 0.",
        )
    return with_overlap(data, held_out), held_out


def learnable(data: CheckedData, indices: Iterable[int] | None = None) -> Iterator[tuple[int, Located]]:
    """The rows that have something to imitate, each with its index."""
    for index in range(data.summary.rows) if indices is None else sorted(set(indices)):
        line, file, example = data.located(index)
        if learned := sft_example(example):
            yield index, Located(line, file, learned)


def nothing_to_learn(data: CheckedData) -> TuneError:
    lack = "every answer is marked bad" if data.summary.kind == "feedback" else "its rows have no answers"
    return TuneError(
        f"{data.summary.source} has nothing to learn from: {lack}.",
        "Add a column of good answers, or name it with --columns prompt=...,response=... "
        "%tune synth has a model write them.",
    )


def source_notices(data: CheckedData) -> list[str]:
    """Which files were left out or may be the wrong ones, by name."""
    return [
        f"{data.summary.source}: {problem.message}"
        for finding in data.summary.findings
        if finding.code
        in (
            "unread-part",
            "test-rows",
            "names-as-text",
            "unread-document",
            "doubtful-encoding",
            "grounded",
            "unread-images",
        )
        for problem in finding.examples
    ]


def skipped_notice(data: CheckedData) -> str:
    summary = data.summary
    errors = " ".join(headline(finding) for finding in summary.findings if finding.severity == "error")
    return f"Skipped {units.count(summary.skipped, 'row')} of {summary.source}. {errors}"
