"""Which keys each node of a prefix tree attends to, cut into tiles.

A mask over the whole tree would cost its size squared. A tile is a run of nodes, with the keys that one of
them can see: its own nodes and the ancestors of its first. Tiles of like size are stacked into one batch.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from tune_magics.planning.memory import MASK_CELLS, MOST_GATHERED
from tune_magics.worker.kernels.prefix_tree import Tree


@dataclass(frozen=True)
class TileSizes:
    fewest_nodes: int
    key_steps: int
    """How many counts of keys there are between one power of two and the next."""
    stacked_cells: int
    """The pairs of a query and a key in one stack, unless a single tile has more."""


# A GPU loses more on launching many small kernels than on masked-out work. A CPU is the other way round,
# and is quickest on stacks whose scores fit its cache.
ON_CPU, ON_GPU = TileSizes(32, 4, 2**16), TileSizes(64, 1, 2**21)


@dataclass(frozen=True)
class Stack:
    nodes: Tensor
    """The queries, as tiles by nodes."""
    key_count: int
    seen: Callable[[], tuple[Tensor, Tensor]]
    """Gives the keys (tiles by keys), and which of them each query sees (tiles by nodes by keys)."""


class Tiling:
    """The stacks of one pass. What is derived from them is made once, and shared by all layers."""

    def __init__(self, stacks: Sequence[Stack], device: torch.device) -> None:
        self.stacks, self._device = stacks, device
        cells = sum(stack.nodes.numel() * stack.key_count for stack in stacks)
        self.is_lazy = cells > MASK_CELLS[device.type]
        """The masks are too large to keep, so each is made when it is needed."""
        self._orders: dict[int, tuple[Tensor, Tensor]] = {}
        self._masks: dict[tuple[int, int, torch.dtype], tuple[Tensor, Tensor]] = {}

    def order(self, heads: int) -> tuple[Tensor, Tensor]:
        """Takes rows that go by node and then head to stack, head, tile and node; and its inverse."""
        if heads not in self._orders:
            each = torch.arange(heads)[:, None]
            order = torch.cat([(stack.nodes.flatten() * heads + each).flatten() for stack in self.stacks])
            self._orders[heads] = order.to(self._device), order.argsort().to(self._device)
        return self._orders[heads]

    def keys_and_mask(self, number: int, repeats: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The mask is added to the scores. It has each node's row `repeats` times."""
        if (found := self._masks.get((number, repeats, dtype))) is None:
            keys, visible = self.stacks[number].seen()
            mask = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
            found = keys.flatten(), mask[:, :, None].expand(-1, -1, repeats, -1).flatten(1, 2)
            if not self.is_lazy:
                self._masks[number, repeats, dtype] = found
        return found


@dataclass(frozen=True)
class Branches:
    """A tree as sequences of any lengths: each branch's nodes are queries, and their ancestors are keys."""

    query_ends: Tensor
    keys: Tensor
    key_ends: Tensor
    most_queries: int
    most_keys: int


class Pairs:
    """Each query with a list of its own keys, for attention that reads them where they lie in a cache."""

    def __init__(self, keys: Sequence[Tensor]) -> None:
        self._keys = [own.long().sort().values for own in keys]
        self._patterns: dict[tuple[int, int, int], tuple[Tensor, Tensor]] = {}

    def pattern(self, heads: int, key_heads: int, slots: int) -> tuple[Tensor, Tensor]:
        """A sparse matrix of queries (by node, then head) by keys (by head, then slot), and each entry's row."""
        if (shape := (heads, key_heads, slots)) not in self._patterns:
            starts = torch.arange(heads)[:, None] // (heads // key_heads) * slots
            columns = torch.cat([(starts + own).flatten() for own in self._keys])
            counts = torch.tensor([len(own) for own in self._keys]).repeat_interleave(heads)
            parts = pad(counts.cumsum(0), (1, 0)), columns, torch.zeros(len(columns))
            with warnings.catch_warnings(action="ignore"):  # torch calls this layout a beta.
                matrix = torch.sparse_csr_tensor(
                    *parts, (len(counts), key_heads * slots), check_invariants=False
                )
            self._patterns[shape] = matrix, torch.repeat_interleave(counts)
        return self._patterns[shape]


class Layout(Protocol):
    @property
    def branches(self) -> Branches | None:
        """None if attention by branches would copy shared keys too often."""

    def is_plain(self, window: int | None) -> bool:
        """Whether this is one sequence, for which causal attention needs no mask."""

    def tiling(self, window: int | None) -> Tiling: ...

    def pairs(self, window: int | None) -> Pairs | None:
        """None unless the nodes share few keys, and need no gradient."""

    def with_earlier(self, layer: Any, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """All keys and values that the tiling refers to, given this pass's. Both are heads by nodes by size."""

    def look_ahead(self, later: Tensor, only_sliding: bool) -> None:
        """Let each node also see so many of the nodes that follow it: the rest of its image."""

    def ancestor_sums(self, values: Tensor) -> Tensor:
        """For each node, the sum over its ancestors."""


def sizes_on(device: torch.device) -> TileSizes:
    return ON_CPU if device.type == "cpu" else ON_GPU


def tile_nodes(mean_depth: float, longest: int, device: torch.device) -> int:
    """Each tile copies its ancestors' keys, so deep trees get large tiles, as far as their masks allow."""
    nodes = sizes_on(device).fewest_nodes
    while nodes * (MOST_GATHERED - 1) < mean_depth and 16 * nodes * longest <= MASK_CELLS[device.type]:
        nodes *= 2
    return nodes


def rounded_up(count: int, steps: int, finest: int) -> int:
    """To one of `steps` sizes between two powers of two. 16-bit kernels are compiled or tuned for each shape."""
    return count + -count % max(finest, 2 ** (max(count - 1, 1).bit_length() - 1) // steps)


def stacked(shapes: Sequence[tuple[int, int]], device: torch.device) -> Iterator[tuple[list[int], int]]:
    """The numbers of the tiles of each stack, and its count of keys. `shapes` has each tile's nodes and keys."""
    sizes = sizes_on(device)

    def kind(number: int) -> tuple[int, int]:
        nodes, keys = shapes[number]
        return nodes, rounded_up(max(keys, 2 * sizes.fewest_nodes), sizes.key_steps, sizes.fewest_nodes)

    for (nodes, keys), alike in groupby(sorted(range(len(shapes)), key=kind), kind):
        numbers = list(alike)
        keys = min(keys, rounded_up(max(shapes[number][1] for number in numbers), 4, sizes.fewest_nodes))
        while numbers:
            count = min(len(numbers), max(1, sizes.stacked_cells // (nodes * keys)))
            if device.type == "cpu":
                count = 2 ** (count.bit_length() - 1)
            yield numbers[:count], keys
            del numbers[:count]


class TreeLayout:
    """One tree's tiles, worked out once for each sliding window."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        self._positions = torch.tensor(tree.positions)
        self._subtree_ends = torch.tensor(tree.subtree_ends)
        self._starts, self._count, self._device = tree.branch_starts, len(tree.tokens), device
        self._longest = max(tree.positions) + 1
        self._mean_depth = sum(tree.positions) / self._count
        self._ancestors = sum(tree.positions[start] for start in tree.branch_starts)
        # Nothing reads the nodes that round a tree up, so it does not matter what they see.
        last = max(nodes[-1] for _, nodes in tree.members)
        self._is_chain = tree.positions[last] == last
        self._tilings: dict[int | None, Tiling] = {}
        self._reach: Tensor | None = None
        self._only_sliding = False

    def look_ahead(self, later: Tensor, only_sliding: bool) -> None:
        self._reach, self._only_sliding, self._is_chain = (
            torch.arange(self._count) + later,
            only_sliding,
            False,
        )

    def ancestor_sums(self, values: Tensor) -> Tensor:
        changes = pad(values, (1, 0)).index_add(0, self._subtree_ends.to(values.device), -values)
        return changes.cumsum(0)[:-1]

    def _last_seen(self, nodes: Tensor, window: int | None) -> Tensor:
        return nodes if self._reach is None or (self._only_sliding and not window) else self._reach[nodes]

    def with_earlier(self, layer: Any, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return key, value

    def pairs(self, window: int | None) -> None:
        return None

    def is_plain(self, window: int | None) -> bool:
        return self._is_chain and self._longest <= (window or self._longest)

    @cached_property
    def branches(self) -> Branches | None:
        if self._reach is not None or self._ancestors > (MOST_GATHERED - 1) * self._count:
            return None
        edges = torch.tensor([*self._starts, self._count])
        keys = [
            self._keys(start, end, None) for start, end in zip(self._starts, edges[1:].tolist(), strict=True)
        ]
        counts = torch.tensor([len(part) for part in keys])
        query_ends, key_ends = (
            ends.int().to(self._device) for ends in (edges, pad(counts.cumsum(0), (1, 0)))
        )
        return Branches(
            query_ends, torch.cat(keys).to(self._device), key_ends, int(edges.diff().max()), int(counts.max())
        )

    def tiling(self, window: int | None) -> Tiling:
        if window not in self._tilings:
            size = tile_nodes(min(self._mean_depth, window or self._longest), self._longest, self._device)
            tiles = torch.arange(self._count).split(size)
            keys = [
                self._keys(int(tile[0]), int(self._last_seen(tile[-1], window)) + 1, window) for tile in tiles
            ]
            stacks = []
            for numbers, count in stacked(
                [(len(t), len(k)) for t, k in zip(tiles, keys, strict=True)], self._device
            ):
                nodes = torch.stack([tiles[number] for number in numbers])
                padded = [pad(keys[number], (0, count - len(keys[number])), value=-1) for number in numbers]
                stacks.append(Stack(nodes, count, partial(self._seen, nodes, torch.stack(padded), window)))
            self._tilings[window] = Tiling(stacks, self._device)
        return self._tilings[window]

    def _keys(self, start: int, end: int, window: int | None) -> Tensor:
        seen = self._subtree_ends[:end] > start
        if window:
            seen &= self._positions[:end] > self._positions[start:end].min() - window
        return torch.nonzero(seen)[:, 0]

    def _seen(self, nodes: Tensor, keys: Tensor, window: int | None) -> tuple[Tensor, Tensor]:
        ends = self._subtree_ends[keys].where(keys >= 0, 0)
        queries = torch.stack([nodes, self._positions[nodes], self._last_seen(nodes, window)])
        queries = queries.to(self._device)[..., None]
        held = torch.stack([keys.clamp(min=0), ends, self._positions[keys]]).to(self._device)[:, :, None]
        visible = (held[0] <= queries[2]) & (queries[0] < held[1])
        if window:
            visible &= queries[1] - window < held[2]
        return held[0, :, 0], visible
