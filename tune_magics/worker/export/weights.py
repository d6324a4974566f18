"""Read a trained model's weights, merging its adapter a few rows at a time so that it is never all in memory."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tune_magics.base_models.adapters import why_unmergeable
from tune_magics.base_models.families import family_of
from tune_magics.errors import TuneError
from tune_magics.worker.export.convert.config import read_config
from tune_magics.worker.export.experts import ADAPTED, ExpertChange, StackAdapter, expert_changes
from tune_magics.worker.export.tensors import (
    Floats,
    StoredTensor,
    damaged,
    model_tensors,
    read_header,
    read_json,
    row_ranges,
)
from tune_magics.worker.export.workspace import TrainedModel

LORA_PART = re.compile(r"(.+)\.lora_(A\.weight|B\.weight|embedding_A|embedding_B|magnitude_vector)")
TOKEN_ROWS = re.compile(r"(.+)\.token_adapter\.trainable_tokens_delta")
# With an embedding, peft also saves the layer's internals, which it does not read again.
PEFT_INTERNALS = re.compile(r"\.(original_module|modules_to_save|trainable_tokens_original)\b|_delta\.\w+$")
WRAPPERS = re.compile(
    r"^(?:(?:base_model|model|language_model|text_model|transformer)\.)+|\.(?:base_layer|token_adapter)(?=\.|$)"
)

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class LowRank:
    """A LoRA or DoRA change to one weight."""

    parts: dict[str, StoredTensor]
    scale: float
    transposed: bool
    """The weight is stored inputs first, as in an embedding or GPT-2's Conv1D."""

    def factors(self) -> tuple[Floats, Floats]:
        """Two matrices whose product is added to the weight as it is stored."""
        a, b = self.parts["A"].rows(), self.parts["B"].rows() * self.scale
        return (a.T, b.T) if self.transposed else (b, a)

    @property
    def shape(self) -> tuple[int, int]:
        outputs, inputs = self.parts["B"].shape[0], self.parts["A"].shape[1]
        return (inputs, outputs) if self.transposed else (outputs, inputs)

    @property
    def magnitude(self) -> StoredTensor | None:
        """DoRA's length for each output."""
        return self.parts.get("magnitude_vector")


@dataclass(frozen=True)
class TokenRows:
    """PEFT's trainable tokens. Although it calls them a delta, they take the place of the base's rows."""

    ids: list[int]
    values: StoredTensor


@dataclass(frozen=True)
class Adapter:
    changes: dict[str, LowRank]
    replacements: dict[str, StoredTensor]
    """Tensors that were saved whole, such as PEFT's `modules_to_save`."""
    token_rows: dict[str, TokenRows]
    alpha: float
    unties: bool
    """Whether it trained a copy of the embedding, which a tied head does not follow."""
    stacks: list[StackAdapter]
    """Its changes to experts."""


@dataclass(frozen=True)
class Weight:
    stored: StoredTensor
    change: LowRank | ExpertChange | None = None
    token_rows: TokenRows | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """New tokens may have rows past the stored ones."""
        if not self.token_rows:
            return self.stored.shape
        return (max(self.stored.shape[0], max(self.token_rows.ids) + 1), *self.stored.shape[1:])

    def chunks(self, multiple: int = 1, first: int = 0, count: int | None = None) -> Iterator[Floats]:
        """The merged rows in float32, or `count` of them from `first`, in pieces of a `multiple` of rows."""
        shape = self.shape if count is None else (count, *self.shape[1:])
        change = self.change
        if change:
            left, right = change.factors()
            if change.magnitude and change.transposed:
                multiple = shape[0]  # The lengths are those of columns, so all rows are needed at once.
        tokens = self.token_rows
        learned = dict(zip(tokens.ids, tokens.values.rows(), strict=True)) if tokens else {}
        for start, stop in row_ranges(shape, multiple):
            rows = slice(first + start, first + stop)
            values = self._stored_rows(rows.start, rows.stop)
            for token in learned.keys() & range(rows.start, rows.stop):
                values[token - rows.start] = learned[token]
            with np.errstate(all="ignore"):
                if change:
                    values += left[rows] @ (right[rows] if right.ndim == 3 else right)
                    if change.magnitude and change.transposed:
                        values *= change.magnitude.rows() / np.linalg.norm(values, axis=0)
                    elif change.magnitude:
                        values *= (change.magnitude.rows()[rows] / np.linalg.norm(values, axis=1))[:, None]
            yield finite(values, self.stored.name)

    def _stored_rows(self, start: int, stop: int) -> Floats:
        if not self.token_rows or stop <= (end := self.stored.shape[0]):
            return self.stored.rows(start, stop)
        return np.pad(self.stored.rows(min(start, end), end), [(0, stop - max(start, end)), (0, 0)])


def trained_weights(model: TrainedModel) -> dict[str, Weight]:
    """Every weight by its plain name. The head is there only if it differs from the embedding."""
    if not is_adapter(model.weights):
        return {name: Weight(tensor) for name, tensor in loaded_tensors(model.source).items()}

    stored, adapter = loaded_tensors(model.base), read_adapter(model.weights)
    token_rows, replacements = dict(adapter.token_rows), dict(adapter.replacements)
    shared = EMBEDDING in stored and HEAD not in stored
    if is_tied(model.base):
        if shared and EMBEDDING in replacements and not adapter.unties:
            replacements.setdefault(HEAD, replacements[EMBEDDING])
        touched = adapter.changes.keys() | adapter.replacements.keys() | token_rows.keys() & {HEAD}
        if EMBEDDING in stored and touched & {EMBEDDING, HEAD}:
            # PEFT changes the two apart, although they start as one tensor.
            stored.setdefault(HEAD, replace(stored[EMBEDDING], name=HEAD))
        if token_rows and HEAD in stored:
            # PEFT goes by the config, and gives the embedding's rows even to a head that is not tied.
            token_rows.setdefault(HEAD, next(iter(token_rows.values())))
    for name, tensor in replacements.items():
        # A saved embedding or head may have rows for more tokens, or fewer.
        _require_fit(name, tensor.shape, stored, free_rows=name in (EMBEDDING, HEAD))
        stored[name] = replace(tensor, name=stored[name].name)
    _check_fit(adapter, stored)
    shapes = {name: tensor.shape for name, tensor in stored.items()}
    changes = adapter.changes | expert_changes(adapter.stacks, shapes)
    weights = {
        name: Weight(tensor, changes.get(name), token_rows.get(name)) for name, tensor in stored.items()
    }
    if EMBEDDING in weights and HEAD in weights:
        embedding, head = weights[EMBEDDING], weights[HEAD]
        if embedding.shape[0] != head.shape[0]:
            raise TuneError(
                f"The adapter has embeddings for {embedding.shape[0]:,} tokens, but an output layer for {head.shape[0]:,}.",
                "Save it with both: save_pretrained(..., save_embedding_layers=True).",
            )
        alike = not (embedding.change or head.change) and embedding.token_rows == head.token_rows
        if shared and alike and _equal(embedding.stored, head.stored):
            del weights[HEAD]
    return weights


def _check_fit(adapter: Adapter, stored: dict[str, StoredTensor]) -> None:
    for name, change in adapter.changes.items():
        # Text never reaches a vision tower, whose names vary. Its adapter is still zero and can be left out.
        if name in stored or change.parts["B"].rows().any():
            _require_fit(name, change.shape, stored)
    for name, rows in adapter.token_rows.items():
        # Each row past the base's last must be among the trained ones.
        size = stored[name].shape[0] if name in stored else 0
        tokens = max(size, max(rows.ids) + 1)
        _require_fit(
            name, (tokens, *rows.values.shape[1:]), stored, set(range(size, tokens)) <= set(rows.ids)
        )


def _require_fit(
    name: str, shape: tuple[int, ...], stored: dict[str, StoredTensor], free_rows: bool = False
) -> None:
    first = int(free_rows)
    if name not in stored or stored[name].shape[first:] != shape[first:]:
        raise TuneError(
            f"The adapter changes {name}, of shape {shape}, but the base model has no such tensor.",
            "Export needs the very base model that was trained. If it has changed, train again.",
        )


def loaded_tensors(folder: Path) -> dict[str, StoredTensor]:
    """A model as transformers loads it, by plain names. A head that it ties to the embedding is left out."""
    stored = {plain_name(tensor.name): tensor for tensor in model_tensors(folder)}
    head = stored.get(HEAD)
    # Only a family that the converter knows is sure to use these names for its embedding and head.
    known = family_of(read_config(folder).get("model_type")).gguf is not None
    if not is_tied(folder):
        if known and not head:
            raise TuneError(
                f"The config in {folder} says that the model has an output layer of its own, but its files hold "
                "none. Training made up a random one, which was not saved.",
                "Download the model again or, if its embeddings are tied, set tie_word_embeddings to true in "
                "its config.json. Then train again.",
            )
    elif head and EMBEDDING in stored:
        if _equal(head, stored[EMBEDDING]):
            del stored[HEAD]
    elif head and known:  # The one tensor was saved under the head's name.
        stored[EMBEDDING] = replace(stored.pop(HEAD), name=f"{head.name.removesuffix(HEAD)}model.{EMBEDDING}")
    return stored


def is_tied(folder: Path) -> bool:
    """What the config says. The files may still hold a head of their own."""
    tied = read_config(folder).get("tie_word_embeddings")
    if tied is None:  # An architecture whose default is unknown here.
        return not any(tensor.name.endswith((HEAD, "embed_out.weight")) for tensor in model_tensors(folder))
    return bool(tied)


def _equal(one: StoredTensor, other: StoredTensor) -> bool:
    return one.shape == other.shape and all(
        np.array_equal(one.rows(*piece), other.rows(*piece)) for piece in row_ranges(one.shape)
    )


def is_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").exists()


def read_adapter(folder: Path) -> Adapter:
    config = read_json(folder / "adapter_config.json")
    if reason := why_unmergeable(config):
        raise _unmergeable(reason)

    path = folder / "adapter_model.safetensors"
    modules: dict[str, dict[str, StoredTensor]] = {}
    replacements, token_rows = {}, {}
    for tensor in read_header(path):
        if match := LORA_PART.fullmatch(tensor.name):
            part = match[2].removeprefix("embedding_").removesuffix(".weight")
            modules.setdefault(match[1], {})[part] = tensor
        elif match := TOKEN_ROWS.fullmatch(tensor.name):
            token_rows[f"{plain_name(match[1])}.weight"] = _token_rows(config, match[1], tensor)
        elif not PEFT_INTERNALS.search(tensor.name):
            replacements[plain_name(tensor.name)] = tensor

    changes, stacks = {}, []
    for module, parts in modules.items():
        if not {"A", "B"} <= parts.keys():
            raise damaged(path, f"half of the adapter for {module} is missing")
        if match := ADAPTED.fullmatch(f"{plain_name(module)}.weight"):
            scale_of = partial(_stack_scale, config, module.replace(".base_layer", ""))
            stacks.append(StackAdapter(int(match[1]), parts["A"], parts["B"], scale_of))
            continue
        embedding = "lora_embedding" in parts["A"].name
        if len(parts["A"].shape) != 2 or (embedding and "magnitude_vector" in parts):
            raise _unmergeable(f"changes {plain_name(module)}, which is no linear layer")
        scale = _scale(config, module, rank=parts["A"].shape[0])
        transposed = embedding or bool(config.get("fan_in_fan_out"))
        changes[f"{plain_name(module)}.weight"] = LowRank(parts, scale, transposed)
    copied = any(name.endswith("embed_tokens") for name in config.get("modules_to_save") or ())
    unties = copied and not config.get("ensure_weight_tying")
    return Adapter(changes, replacements, token_rows, config["lora_alpha"], unties, stacks)


def _token_rows(config: dict[str, Any], module: str, tensor: StoredTensor) -> TokenRows:
    ids = config.get("trainable_token_indices")
    if isinstance(ids, dict):
        ids = next((own for layer, own in ids.items() if module.endswith(layer)), None)
    if not ids or len(ids) != tensor.shape[0]:
        raise damaged(tensor.path, f"its rows of {plain_name(module)} do not match trainable_token_indices")
    return TokenRows(ids, tensor)


def _scale(config: dict[str, Any], module: str, rank: int) -> float:
    module = module.removeprefix("base_model.model.")
    patterns = config.get("alpha_pattern") or {}
    matching = (alpha for key, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
    return next(matching, config["lora_alpha"]) / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _stack_scale(config: dict[str, Any], module: str, stack: str, rank: int) -> float:
    return _scale(config, f"{module}.{stack}", rank)


def _unmergeable(reason: str) -> TuneError:
    return TuneError(
        f"The adapter {reason}, so it cannot be merged for export.",
        "Train with `--tuning lora`, `qlora` or `dora` on linear layers, or with `--tuning full`.",
    )


def plain_name(name: str) -> str:
    """A tensor's name without the wrappers that differ between checkpoints, live models and PEFT."""
    return WRAPPERS.sub("", name)


def finite(values: Floats, name: str) -> Floats:
    if not np.isfinite(values).all():
        raise TuneError(
            f"{name} holds NaN or infinite values, so nothing was exported.",
            "Training has diverged. Train again with a lower `--lr`, or with `--precision fp32`.",
        )
    return values
