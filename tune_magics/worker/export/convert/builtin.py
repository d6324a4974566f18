"""The built-in converter: a family's tensors and settings under llama.cpp's names."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tune_magics.base_models.families import LLAMA_TENSORS, Config, family_of
from tune_magics.base_models.licenses import license_text
from tune_magics.errors import TuneError
from tune_magics.worker.export.convert.blueprint import Blueprint, Tensor
from tune_magics.worker.export.convert.config import (
    conversion_of,
    read_config,
    rope_parameters,
    rope_settings,
)
from tune_magics.worker.export.convert.recurrent import recurrent_layout
from tune_magics.worker.export.convert.vocabulary import vocabulary_keys
from tune_magics.worker.export.experts import ExpertPart, expert_parts
from tune_magics.worker.export.tensors import Floats
from tune_magics.worker.export.verify.recording import Recording
from tune_magics.worker.export.weights import EMBEDDING, HEAD, Weight, trained_weights
from tune_magics.worker.export.workspace import TrainedModel

USE_CONVERTER = (
    "Add `--converter auto` to fetch llama.cpp's own converter and use it, "
    "or export safetensors with `--quant none --merged`."
)

OUTSIDE_LAYERS = {EMBEDDING: "token_embd.weight", "norm.weight": "output_norm.weight", HEAD: "output.weight"}
IN_LAYER = re.compile(r"layers\.(\d+)\.(.+?)(\.weight|\.bias|)")
# Towers for images and sound, and Qwen's layers that draft further tokens.
NO_PART_OF_TEXT = re.compile(
    r"(vision_(tower|embedder|model)|visual|connector|audio_tower|multi_modal_projector|embed_(vision|audio)|mtp)\."
    r"|.*rotary_emb\.inv_freq"
)
# Besides vectors, llama.cpp needs these in float32. Rounding a router would change which experts it picks.
FLOAT32 = re.compile(r"blk\.\d+\.(ffn_gate_inp|ssm_conv1d|shortconv\.conv|ssm_norm|ssm_a\b|ssm_d\b)")


@dataclass(frozen=True)
class Placement:
    """Where some rows of a weight go in the GGUF."""

    name: str
    first: int
    count: int
    head_size: int | None
    """Set where the rows of each head must be interleaved."""
    order: NDArray[np.intp] | None = None
    """Set where the rows go in another order."""
    input_order: NDArray[np.intp] | None = None
    """The same for the columns."""
    shape: tuple[int, ...] | None = None
    """Set where llama.cpp wants the values in another shape."""

    def arrange_inputs(self, values: Floats) -> Floats:
        return values if self.input_order is None else values[..., self.input_order]

    def arrange(self, rows: Floats) -> Floats:
        if self.order is not None:
            return rows[self.order]
        if not self.head_size:
            return rows
        halves = rows.reshape(-1, 2, self.head_size // 2, *rows.shape[1:])
        return halves.swapaxes(1, 2).reshape(rows.shape)


def convert(model: TrainedModel, recording: Recording, *, untrained: bool = False) -> Blueprint:
    config = read_config(model.base)
    conversion, norm_offset = conversion_of(config), family_of(config["model_type"]).norm_offset
    weights = trained_weights(replace(model, weights=model.base) if untrained else model)
    if EMBEDDING not in weights:
        raise TuneError(
            "The model's files lack its input embedding.", "Download the model again, then train."
        )
    if HEAD in weights and conversion.always_tied:
        raise TuneError(
            f"This model has its own output layer, but llama.cpp's {conversion.architecture} always reuses the embedding.",
            "Export safetensors with `--quant none --merged`.",
        )

    vocabulary_size = weights[EMBEDDING].shape[0]
    rope_keys, rope_tensors = rope_settings(config)
    tensors = [
        Tensor(name, values.shape, partial(list, [values]), exact=True)
        for name, values in rope_tensors.items()
    ]
    importance = {}
    experts = expert_parts({name: weight.shape for name, weight in weights.items()})
    for (layer, role), parts in experts.items():
        shape: tuple[int, ...] = (sum(part.experts for part in parts), *parts[0].shape)
        tensors.append(
            Tensor(f"blk.{layer}.ffn_{role}_exps.weight", shape, partial(_experts, weights, parts))
        )
    stacked = {part.name for parts in experts.values() for part in parts}
    for name, weight in weights.items():
        # Gemma 4's towers have tensors of no dimension.
        for place in (
            placements(name, weight.shape[0], config) if weight.shape and name not in stacked else ()
        ):
            shape = place.shape or (place.count, *weight.shape[1:])
            exact = len(shape) == 1 or bool(FLOAT32.match(place.name))
            tensors.append(Tensor(place.name, shape, partial(_rows, weight, place, norm_offset), exact))
            if name in recording.importance:
                importance[place.name] = place.arrange_inputs(recording.importance[name])

    keys = _sizes(config) | {"vocab_size": vocabulary_size} | rope_keys | conversion.metadata(config)
    metadata = {f"{conversion.architecture}.{key}": value for key, value in keys.items()}
    metadata |= vocabulary_keys(model.weights, vocabulary_size, conversion)
    return Blueprint(conversion.architecture, metadata, tensors, importance)


def placements(name: str, rows: int, config: Config) -> list[Placement]:
    conversion = conversion_of(config)
    if NO_PART_OF_TEXT.match(name):
        return []
    if outside := (OUTSIDE_LAYERS | conversion.outside_layers).get(name):
        return [Placement(outside, 0, rows, None)]
    match, names = IN_LAYER.fullmatch(name), LLAMA_TENSORS | conversion.tensors
    if not match or match[2] not in names:
        raise TuneError(f"The built-in GGUF converter does not know the tensor {name}.", USE_CONVERTER)
    parts = names[match[2]].split("+")
    count = rows // len(parts)
    head_size = config["head_dim"] if conversion.permute and parts[0] in ("attn_q", "attn_k") else None
    layout = recurrent_layout(parts[0] + match[3], rows, config)
    return [
        Placement(f"blk.{match[1]}.{part}{match[3]}", index * count, count, head_size, **layout)
        for index, part in enumerate(parts)
    ]


def _rows(weight: Weight, place: Placement, norm_offset: float) -> Iterator[Floats]:
    at_once = place.count if place.order is not None else place.head_size or 1
    for rows in weight.chunks(at_once, place.first, place.count):
        if place.name.endswith(".ssm_a"):
            rows = -np.exp(rows)  # transformers keeps the logarithm of the rate of decay.
        elif place.name.endswith("norm.weight") and ".ssm_" not in place.name:
            rows += np.float32(norm_offset)
        yield place.arrange_inputs(place.arrange(rows))


def _experts(weights: dict[str, Weight], parts: list[ExpertPart]) -> Iterator[Floats]:
    for part in parts:
        for values in weights[part.name].chunks():
            yield values[:, part.rows].reshape(-1, values.shape[-1]) if values.ndim == 3 else values


def _sizes(config: Config) -> dict[str, Any]:
    return {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config["head_dim"],
        "attention.value_length": config["head_dim"],
        "attention.layer_norm_rms_epsilon": float(config["rms_norm_eps"]),
    }


def context_caveat(config: Config, context_length: int) -> str | None:
    """Where llama.cpp departs from transformers at lengths that verification does not reach."""
    window, rope = config.get("sliding_window"), rope_parameters(config)
    if conversion_of(config).ignores_window and window and context_length > window:
        return (
            f"llama.cpp ignores this model's sliding window, so past {window:,} tokens "
            "its answers can differ from the trained model's."
        )
    original = rope["original_max_position_embeddings"]
    if rope["rope_type"] == "longrope" and context_length > original:
        return (
            f"With a context above {original:,} tokens, llama.cpp uses this model's long-context positions "
            "even for short prompts, so its answers can differ from the trained model's."
        )
    return None


def identity_keys(model: TrainedModel) -> dict[str, Any]:
    provenance = model.provenance
    datasets = [run for run in provenance.lineage if run.data]
    keys = {
        "general.license": provenance.license,
        "general.license.name": provenance.license_name,
        "general.license.link": provenance.license_link,
        "general.base_model.count": 1,
        "general.base_model.0.name": provenance.base_model,
        "general.base_model.0.version": provenance.base_revision,
        "general.dataset.count": len(datasets),
        "tune_magics.license_text": license_text(model.license_files),
        "tune_magics.run_id": provenance.run_id,
        "tune_magics.classification": provenance.classification,
        "tune_magics.provenance": provenance.model_dump_json(),
    }
    for number, run in enumerate(datasets):
        keys[f"general.dataset.{number}.name"] = run.data
        keys[f"general.dataset.{number}.version"] = run.data_digest
        keys[f"tune_magics.dataset.{number}.license"] = run.data_license
    return {key: value for key, value in keys.items() if value}
