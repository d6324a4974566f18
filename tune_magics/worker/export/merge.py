"""The trained weights, merged a few rows at a time, so that the model is never in memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tune_magics.errors import TuneError
from tune_magics.worker.export.adapter import Adapter, LowRank, is_adapter, plain_name, read_adapter
from tune_magics.worker.export.stored import Floats, StoredTensor, model_tensors, row_ranges
from tune_magics.worker.export.trained import TrainedModel

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Weight:
    stored: StoredTensor
    change: LowRank | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    def chunks(self, multiple: int = 1, first: int = 0, count: int | None = None) -> Iterator[Floats]:
        """The merged rows in float32, or `count` of them from `first`, in pieces of a `multiple` of rows."""
        shape = self.shape if count is None else (count, *self.shape[1:])
        change = self.change
        if change:
            left, right = change.factors()
            if change.magnitude and change.transposed:
                multiple = shape[0]  # The lengths are those of columns, so all rows are needed at once.
        for start, stop in row_ranges(shape, multiple):
            rows = slice(first + start, first + stop)
            values = self.stored.rows(rows.start, rows.stop)
            with np.errstate(all="ignore"):
                if change:
                    values += left[rows] @ right
                    if change.magnitude and change.transposed:
                        values *= change.magnitude.rows() / np.linalg.norm(values, axis=0)
                    elif change.magnitude:
                        values *= (change.magnitude.rows()[rows] / np.linalg.norm(values, axis=1))[:, None]
            yield finite(values, self.stored.name)


def finite(values: Floats, name: str) -> Floats:
    if not np.isfinite(values).all():
        raise TuneError(
            f"{name} holds NaN or infinite values, so nothing was exported.",
            "Training has diverged. Train again with a lower `--lr`, or with `--precision fp32`.",
        )
    return values


def trained_weights(model: TrainedModel, tied: bool) -> dict[str, Weight]:
    """Every weight by its plain name. With `tied` embeddings, the head is there only if it came to differ."""
    adapted = is_adapter(model.weights)
    stored = {plain_name(t.name): t for t in model_tensors(model.base if adapted else model.weights)}
    if tied and EMBEDDING in stored:
        stored.pop(HEAD, None)
    if not adapted:
        return {name: Weight(tensor) for name, tensor in stored.items()}

    adapter = read_adapter(model.weights)
    touched = adapter.changes.keys() | adapter.replacements.keys()
    if tied and EMBEDDING in stored and touched & {EMBEDDING, HEAD}:
        # PEFT changes the two apart, although they start as one tensor.
        stored[HEAD] = replace(stored[EMBEDDING], name=HEAD)
    _check_fit(adapter, stored)
    for name, tensor in adapter.replacements.items():
        stored[name] = replace(tensor, name=stored[name].name)
    return {name: Weight(tensor, adapter.changes.get(name)) for name, tensor in stored.items()}


def _check_fit(adapter: Adapter, stored: dict[str, StoredTensor]) -> None:
    shapes: dict[str, tuple[int, ...]] = {name: tensor.shape for name, tensor in adapter.replacements.items()}
    for name, change in adapter.changes.items():
        # Text never reaches a vision tower, whose names vary. Its adapter is still zero and can be left out.
        if name in stored or change.parts["B"].rows().any():
            shapes[name] = change.shape
    for name, shape in shapes.items():
        if name not in stored or stored[name].shape != shape:
            raise TuneError(
                f"The adapter changes {name}, of shape {shape}, but the base model has no such tensor.",
                "Export needs the very base model that was trained. If it has changed, train again.",
            )
