"""Decide whether prefix trees give this model the same result as separate rows."""

import traceback
from collections.abc import Sequence
from typing import Any

import torch

from tune_magics.worker.failures import is_out_of_memory
from tune_magics.worker.rendering import TokenSequence
from tune_magics.worker.training.batching import Batching, Packed, Padded

PLAIN_LAYERS = {"attention", "full_attention", "sliding_attention"}
PROBE_TOKENS = 16


def why_not_packable(model: Any, sample: Sequence[TokenSequence], longest: int) -> str | None:
    config = model.config.get_text_config()
    layers = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    if other := sorted(set(layers) - PLAIN_LAYERS):
        return f"its {' and '.join(other)} layers would carry one row into the next"
    if not getattr(model, "_supports_attention_backend", False):
        return "its attention cannot be replaced"
    head = model.get_output_embeddings()
    if type(head) is not torch.nn.Linear or head.bias is not None:
        return "its output head is more than a matrix"
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and longest > rope.get("original_max_position_embeddings", 0):
        return "its position encoding changes with the longest row of a batch"
    if not _agrees_with_separate_rows(model, sample):
        return "a trial batch gave another loss when packed"
    return None


def _agrees_with_separate_rows(model: Any, sample: Sequence[TokenSequence]) -> bool:
    """Try a small tree of real tokens, with one branch that shares a prefix and one that shares nothing."""
    first, last = list(sample[0].ids[:PROBE_TOKENS]), list(sample[-1].ids[-PROBE_TOKENS:])
    rows = [first, first[: len(first) // 2] + last, last]
    sequences = [TokenSequence.of(row[:1], row[1:]) for row in rows]
    tolerance = 1e-3 if model.dtype == torch.float32 else 2e-2
    model.eval()
    separate = _loss(model, Padded(model), sequences)
    try:
        packed = _loss(model, Packed(model), sequences)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        traceback.print_exc()  # An architecture that does not pass the layout on to its attention.
        return False
    # A loss that is not finite says nothing about packing; training will stop and name that cause.
    return not abs(packed - separate) > tolerance * separate


def _loss(model: Any, batching: Batching, sequences: Sequence[TokenSequence]) -> float:
    with torch.no_grad(), batching.active():
        return sum(
            batching.summed_loss(model, part).item() for part in batching.passes(sequences, budget=1024)
        )
