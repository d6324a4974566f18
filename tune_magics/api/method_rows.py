"""The examples that a method trains on and holds out, once it is known to suit the data and the options."""

from collections.abc import Iterable, Iterator
from itertools import islice

from tune_magics.api.datasets import learnable, nothing_to_learn
from tune_magics.data import CheckedData, split_indices
from tune_magics.errors import TuneError
from tune_magics.planning.defaults import default_val_fraction
from tune_magics.planning.methods import METHODS
from tune_magics.specs.options.training import PlanOptions
from tune_magics.specs.validation import flag
from tune_magics.store.runs import Located, RunFolder, write_examples

TRIAL_ROWS = 5
KIND_NAMES = {
    "conversation": "conversations",
    "text": "plain text",
    "fill-in": "fill-in-the-middle rows",
    "preference": "preference pairs",
    "feedback": "answers marked good or bad",
    "prompt": "prompts",
}


def require_suitable_options(options: PlanOptions) -> None:
    """An option of another method would otherwise be passed over in silence."""
    for name in dict.fromkeys(name for facts in METHODS.values() for name in facts.options):
        given = getattr(options, name)
        if (
            given is not None
            and name not in METHODS[options.method].options
            and given != type(options).model_fields[name].default
        ):
            methods = " or ".join(method for method, facts in METHODS.items() if name in facts.options)
            raise TuneError(
                f"{flag(name)} has no meaning for --method {options.method}.",
                f"Leave it out, or use --method {methods}.",
            )


def require_suitable_data(options: PlanOptions, data: CheckedData, held_out: CheckedData | None) -> None:
    facts = METHODS[options.method]
    for part in filter(None, [data, held_out]):
        if (kind := part.summary.kind) not in facts.kinds:
            others = [
                method for method, other in METHODS.items() if kind in other.kinds and method != "distill"
            ]
            raise TuneError(
                f"{options.method} needs {facts.needs}. {part.summary.source} holds {KIND_NAMES[kind]}.",
                f"If its columns were misread, name them with --columns. Or use --method {' or '.join(others)}.",
            )
    kinds = {part.summary.kind for part in (data, held_out) if part}
    if held_out and len(kinds) > 1 and kinds & ({"text"} if facts.on_trees else {"feedback"}):
        raise TuneError(
            f"The training data was read as {data.summary.shape}, but the held-out data as {held_out.summary.shape}.",
            "Give --val data of the same shape, or a fraction such as 0.1.",
        )


def trial_rows(options: PlanOptions, data: CheckedData) -> list[Located]:
    return list(islice(_rows(options, data), TRIAL_ROWS))


def write_rows(
    folder: RunFolder, options: PlanOptions, data: CheckedData, held_out: CheckedData | None
) -> None:
    if held_out is None:
        fraction = default_val_fraction(data.summary.rows) if options.val is None else options.val
        kept, left_out = split_indices(data, fraction, options.seed)
        train_rows, val_rows = _rows(options, data, kept), _rows(options, data, left_out)
    else:
        real = [index for index in range(held_out.summary.rows) if index not in held_out.generated]
        train_rows, val_rows = _rows(options, data), _rows(options, held_out, real)
    write_examples(folder.train_file, train_rows)
    write_examples(folder.val_file, val_rows)
    if not folder.train_file.stat().st_size:
        raise nothing_to_learn(data)


def _rows(options: PlanOptions, data: CheckedData, indices: Iterable[int] | None = None) -> Iterator[Located]:
    if METHODS[options.method].on_trees:
        return (located for _, located in learnable(data, indices))
    chosen = range(data.summary.rows) if indices is None else indices
    return ((*data.locate(index), data.examples[index]) for index in chosen)
