"""Attention over a prefix tree, plugged into transformers through its `AttentionInterface`.

A mask over the whole tree would cost its size squared. Here the nodes are cut into blocks of a few
branches, and each block attends only to the keys that one of its nodes can see.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import dropout as drop
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from tune_magics.planning.defaults import groups_keys
from tune_magics.worker.training.prefix_tree import Tree

IMPLEMENTATION = "tune_magics_tree"

# A GPU loses more on launching many small kernels than on masked-out work. A CPU is the other way round.
BLOCK_NODES = {"cpu": 128, "cuda": 1024, "mps": 1024}


@dataclass(frozen=True)
class Blocks:
    query_counts: list[int]
    keys: Tensor
    """The nodes that each block sees, block after block."""
    key_counts: list[int]
    masks: list[Tensor | None]
    """None where the block is one whole branch, for which plain causal attention is right."""


class Layout(Protocol):
    def with_earlier(self, layer: Any, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """This pass's keys and values, after any that the layer made in earlier passes."""

    def blocks(self, window: int | None) -> Blocks: ...


class TreeLayout:
    """One tree's blocks, worked out once for each sliding window and shared by all layers."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        self._positions = torch.tensor(tree.positions)
        self._subtree_ends = torch.tensor(tree.subtree_ends)
        self._device = device
        self._blocks: dict[int | None, Blocks] = {}
        self._edges = [0]
        for start, end in pairwise([*tree.branch_starts, len(tree.tokens)]):
            if start > self._edges[-1] and end - self._edges[-1] > BLOCK_NODES[device.type]:
                self._edges.append(start)
        self._edges.append(len(tree.tokens))

    def with_earlier(self, layer: Any, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return key, value

    def blocks(self, window: int | None) -> Blocks:
        if window not in self._blocks:
            keys, masks = zip(*(self._block(*edges, window) for edges in pairwise(self._edges)), strict=True)
            self._blocks[window] = Blocks(
                query_counts=[end - start for start, end in pairwise(self._edges)],
                keys=torch.cat(keys).to(self._device),
                key_counts=[len(block) for block in keys],
                masks=list(masks),
            )
        return self._blocks[window]

    def _block(self, start: int, end: int, window: int | None) -> tuple[Tensor, Tensor | None]:
        queries = torch.arange(start, end)[:, None]
        keys = torch.nonzero(self._subtree_ends[:end] > start)[:, 0]
        visible = (keys <= queries) & (queries < self._subtree_ends[keys])
        if window:
            visible &= self._positions[queries] - self._positions[keys] < window
        is_causal = len(keys) == len(queries) and bool(visible[-1].all())
        return keys, None if is_causal else visible.to(self._device)


def tree_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    tree_layout: Layout,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    blocks = tree_layout.blocks(sliding_window)
    grouped = groups_keys(query.device.type) and not softcap
    keys, values = (
        (seen if grouped else seen.repeat_interleave(query.shape[1] // key.shape[1], 1)).split(
            blocks.key_counts, 2
        )
        for seen in (
            states.index_select(2, blocks.keys) for states in tree_layout.with_earlier(module, key, value)
        )
    )
    outputs = []
    for q, k, v, mask in zip(query.split(blocks.query_counts, 2), keys, values, blocks.masks, strict=True):
        if softcap:
            output = _softcapped_attention(q, k, v, mask, scaling or q.shape[-1] ** -0.5, softcap, dropout)
        else:
            output = scaled_dot_product_attention(
                q,
                k,
                v,
                attn_mask=mask,
                is_causal=mask is None,
                scale=scaling,
                dropout_p=dropout,
                enable_gqa=grouped,
            )
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1), None


def _softcapped_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scaling: float,
    softcap: float,
    dropout: float,
) -> Tensor:
    scores = torch.tanh(query @ key.transpose(2, 3) * (scaling / softcap)) * softcap
    if mask is None:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    weights = scores.masked_fill(~mask, -torch.inf).softmax(-1, dtype=torch.float32)
    return drop(weights.to(value.dtype), dropout) @ value


@contextmanager
def attending_over_trees(model: Any) -> Iterator[None]:
    """The backward pass belongs inside too: with activation checkpointing it runs the layers again."""
    AttentionInterface.register(IMPLEMENTATION, tree_attention)
    with attending_with(model, IMPLEMENTATION):
        yield


@contextmanager
def attending_with(model: Any, implementation: str) -> Iterator[None]:
    usual = model.config._attn_implementation
    model.set_attn_implementation(implementation)
    try:
        yield
    finally:
        model.set_attn_implementation(usual)
