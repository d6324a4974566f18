"""Attention over a prefix tree, plugged into transformers through its `AttentionInterface`."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout as drop
from torch.nn.functional import embedding_bag, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from tune_magics.planning.memory import FP32_PRODUCT_KEYS, KEPT_SCORES
from tune_magics.worker.kernels.tiles import Branches, Layout, Pairs

IMPLEMENTATION = "tune_magics_tree"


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
    """Takes a batch of one, as heads by nodes by size. Returns it as nodes by heads by size."""
    device, scale = query.device, scaling or query.shape[-1] ** -0.5
    dtype = torch.get_autocast_dtype(device.type) if is_autocast(device) else value.dtype
    query, key, value = (part.to(dtype) for part in (query, key, value))
    heads, nodes, size = query.shape[1:]
    key_heads, group = key.shape[1], heads // key.shape[1]

    def by_products(keys: int) -> bool:
        """Apple's kernel does just this when it trains, and then its scores would be kept unplanned."""
        quicker = device.type == "cpu" and (dtype != torch.float32 or keys <= FP32_PRODUCT_KEYS)
        return bool(softcap) or quicker or device.type == "mps"

    if tree_layout.is_plain(sliding_window) and not by_products(nodes):
        # With `enable_gqa`, a T4 would take the kernel that holds every score.
        key, value = (part.repeat_interleave(group, 1) for part in (key, value))
        output = scaled_dot_product_attention(query, key, value, None, dropout, is_causal=True, scale=scale)
        return output.transpose(1, 2).contiguous(), None
    fits_varlen = size == value.shape[-1] <= 256 and not (size % 8 or softcap or dropout)
    if fits_varlen and has_varlen(device, dtype) and tree_layout.branches:
        return _by_branches(query, key, value, tree_layout.branches, scale, sliding_window), None

    key, value = tree_layout.with_earlier(module, key.squeeze(0), value.squeeze(0))
    if device.type == "cpu":
        key, value = key.contiguous(), value.contiguous()
        if dtype == torch.float32 and (pairs := tree_layout.pairs(sliding_window)):
            return _by_pairs(query, key, value, pairs, scale, softcap), None
    tiling = tree_layout.tiling(sliding_window)

    def attend(number: int, rows: Tensor, key: Tensor = key, value: Tensor = value) -> Tensor:
        # The heads that share a key are taken as so many more queries, so that no key is repeated.
        tiles, count = len(tiling.stacks[number].nodes), tiling.stacks[number].key_count
        seen, mask = tiling.keys_and_mask(number, group, dtype)
        q = rows.view(key_heads, tiles, -1, size)
        k, v = (part.index_select(1, seen).view(key_heads, tiles, count, -1) for part in (key, value))
        if by_products(count):
            output = _products(q, k, v, mask, scale, softcap, dropout)
        else:
            output = scaled_dot_product_attention(q, k, v, mask[None], dropout, scale=scale)
        return output.reshape(len(rows), -1)

    order, inverse = tiling.order(key_heads)
    queries = _Permute.apply(query.transpose(1, 2).reshape(nodes * key_heads, -1), order, inverse)
    counts = [stack.nodes.numel() * key_heads for stack in tiling.stacks]
    if tiling.is_lazy and not dropout:
        output = _Permute.apply(_OneByOne.apply(attend, counts, queries, key, value), inverse, order)
        return output.view(1, nodes, heads, -1), None
    outputs = []
    for number, rows in enumerate(queries.split(counts) if len(counts) > 1 else [queries]):
        keys = tiling.stacks[number].key_count
        if rows.requires_grad and (tiling.is_lazy or (by_products(keys) and keys > KEPT_SCORES)):
            outputs.append(checkpoint(attend, number, rows, use_reentrant=False))
        else:
            outputs.append(attend(number, rows))
    output = _Permute.apply(torch.cat(outputs) if len(outputs) > 1 else outputs[0], inverse, order)
    return output.view(1, nodes, heads, -1), None


def is_autocast(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if is_autocast(device) else nullcontext()


def _products(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scale: float,
    softcap: float | None,
    dropout: float,
) -> Tensor:
    scores = (query * (scale / (softcap or 1))) @ key.transpose(2, 3)
    scores = scores.tanh() * softcap if softcap else scores
    return drop((scores + mask).softmax(-1).to(value.dtype), dropout) @ value


def _by_pairs(
    query: Tensor, key: Tensor, value: Tensor, pairs: Pairs, scale: float, softcap: float | None
) -> Tensor:
    """Copying each row's keys into a tile would take a CPU longer than attending to them. torch has this in fp32 only."""
    heads, nodes = query.shape[1:3]
    pattern, rows = pairs.pattern(heads, *key.shape[:2])
    queries, ends = query.transpose(1, 2).flatten(0, 2), pattern.crow_indices()
    scores = torch.sparse.sampled_addmm(
        pattern, queries, key.flatten(0, 1).T, beta=0, alpha=scale / (softcap or 1)
    ).values()
    scores = scores.tanh() * softcap if softcap else scores
    weights = (scores - torch.segment_reduce(scores, "max", offsets=ends).index_select(0, rows)).exp_()
    sums = embedding_bag(
        pattern.col_indices(), value.flatten(0, 1), ends[:-1], mode="sum", per_sample_weights=weights
    )
    return (sums / torch.segment_reduce(weights, "sum", offsets=ends)[:, None]).view(1, nodes, heads, -1)


class _OneByOne(torch.autograd.Function):
    """Attend stack by stack, and again for the gradient.

    `checkpoint` would leave small objects between the freed scores, whose memory a CPU could then not reuse.
    """

    @staticmethod
    def forward(
        ctx: Any,
        attend: Callable[..., Tensor],
        counts: list[int],
        queries: Tensor,
        key: Tensor,
        value: Tensor,
    ) -> Tensor:
        ctx.attend, ctx.counts = attend, counts
        ctx.save_for_backward(queries, key, value)
        output = queries.new_empty(len(queries), queries.shape[1] // key.shape[-1] * value.shape[-1])
        with without_autocast(queries.device):
            for number, (rows, place) in enumerate(
                zip(queries.split(counts), output.split(counts), strict=True)
            ):
                place.copy_(attend(number, rows, key, value))
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        queries, key, value = (part.detach().requires_grad_() for part in ctx.saved_tensors)
        of_queries = torch.empty_like(queries)
        sums = [torch.zeros_like(part, dtype=torch.float32) for part in (key, value)]
        parts = (whole.split(ctx.counts) for whole in (queries.detach(), upstream, of_queries))
        for number, (rows, above, place) in enumerate(zip(*parts, strict=True)):
            with torch.enable_grad(), without_autocast(queries.device):
                output = ctx.attend(number, rows := rows.detach().requires_grad_(), key, value)
            of_rows, *others = torch.autograd.grad(output, (rows, key, value), above)
            place.copy_(of_rows)
            for total, gradient in zip(sums, others, strict=True):
                total += gradient
        return None, None, of_queries, *(total.to(key.dtype) for total in sums)


class _Permute(torch.autograd.Function):
    """Of rows. Autograd does not know that no row is taken twice, and would add them up one by one."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return upstream.index_select(0, ctx.inverse), None, None


@cache
def has_varlen(device: torch.device, dtype: torch.dtype) -> bool:
    """FlashAttention needs Ampere, and the first versions of torch's function took no scale, window or groups."""
    if (
        device.type != "cuda"
        or dtype == torch.float32
        or torch.version.hip
        or not find_spec("torch.nn.attention.varlen")
    ):
        return False
    from torch.nn.attention.varlen import varlen_attn

    has_kernel = torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(
        device
    ) >= (8, 0)
    return has_kernel and "enable_gqa" in inspect.signature(varlen_attn).parameters


def _by_branches(
    query: Tensor, key: Tensor, value: Tensor, branches: Branches, scale: float, window: int | None
) -> Tensor:
    from torch.nn.attention import varlen

    q, k, v = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    # FlashAttention aligns a causal mask with the last key, so each branch sees all its ancestors.
    output: Any = varlen.varlen_attn(
        q,
        k.index_select(0, branches.keys),
        v.index_select(0, branches.keys),
        branches.query_ends,
        branches.key_ends,
        branches.most_queries,
        branches.most_keys,
        scale=scale,
        window_size=(window - 1 if window else -1, 0),
        enable_gqa=True,
    )
    return output[None]


@contextmanager
def attending_over_trees(model: Any) -> Iterator[None]:
    """The backward pass belongs inside too: with activation checkpointing it runs the layers again."""
    AttentionInterface.register(IMPLEMENTATION, tree_attention)
    with attending_with(model, IMPLEMENTATION):
        yield


@contextmanager
def attending_with(model: Any, implementation: str) -> Iterator[None]:
    usual = attention_of(model)
    model.set_attn_implementation(implementation)
    try:
        yield
    finally:
        model.set_attn_implementation(usual)


def attention_of(model: Any) -> str:
    """transformers has a public setter for this, and no getter."""
    return model.config._attn_implementation  # noqa: SLF001
