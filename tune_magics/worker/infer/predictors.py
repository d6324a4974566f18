"""A transformers model as a predictor: many rows over one cache of keys and values, or one row at a time."""

from array import array
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from tune_magics.base_models.families import ATTENTION_LAYERS
from tune_magics.host.machine import usable_memory
from tune_magics.worker.infer.decoding import (
    LogProbabilities,
    Node,
    Predictor,
    SequencePredictor,
    chains,
    with_ancestors,
)
from tune_magics.worker.kernels.batching import why_not_packable
from tune_magics.worker.kernels.fused import fused_layers
from tune_magics.worker.kernels.tiled_loss import head_logits
from tune_magics.worker.kernels.tiles import Pairs, Stack, Tiling, rounded_up, stacked, tile_nodes
from tune_magics.worker.kernels.tree_attention import attending_over_trees
from tune_magics.worker.text.rendering import TokenSequence

PASS_NODES = 1024
HEAD_ROWS = 64
BATCH_ROWS = {"cpu": 64, "mps": 64, "cuda": 256}
CHEAP_NODES = {"cpu": 16, "mps": 32, "cuda": 128}
# Of the free memory. The rest is for a pass's activations, and for the cache's copy while it grows.
CACHE_SHARE = 0.4
# Copying a key into a tile costs about as much as attending to it from this many nodes.
COPY_COST = 12
# A pair of a query and a key costs this many times as much alone as in a tile.
PAIR_COST = 4

Slots = NDArray[np.int32]


def runs_on_trees(model: Any, sample: Sequence[TokenSequence], longest: int) -> bool:
    config = model.config.get_text_config()
    layers = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    if not sample or not set(layers) <= set(ATTENTION_LAYERS):
        return False  # A recurrent layer's state cannot be kept for every node.
    return not why_not_packable(model, sample, longest, trust_trial=True)


@contextmanager
def open_predictor(model: Any, sample: Sequence[TokenSequence], longest: int) -> Iterator[Predictor]:
    """The quickest one that is right for the model, which must be in eval mode. No weight may change meanwhile."""
    if runs_on_trees(model, sample, longest):
        with attending_over_trees(model), fused_layers(model, constant=True):
            yield TreePredictor(model)
    else:
        yield SequencePredictor(TransformersSequence(model))


def _free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return (
            torch.cuda.mem_get_info(device)[0]
            + torch.cuda.memory_reserved(device)
            - torch.cuda.memory_allocated(device)
        )
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return usable_memory() - psutil.Process().memory_info().rss


class TreePredictor(Predictor):
    """Each computed node has a slot in the cache. Use it inside `attending_over_trees(model)`."""

    def __init__(self, model: Any) -> None:
        self._model, self._device = model, model.device
        config = model.config.get_text_config()
        keys = sum(
            getattr(layer, "out_features", 0)
            for name, layer in model.get_decoder().named_modules()
            if name.endswith(".k_proj")
        )
        # Without projections of that name, the keys are taken to be as wide as the model.
        slot_bytes = (
            2 * (keys or config.num_hidden_layers * config.hidden_size) + config.hidden_size
        ) * model.dtype.itemsize
        self.batch_rows, self.cheap_nodes = BATCH_ROWS[self._device.type], CHEAP_NODES[self._device.type]
        self.batch_tokens = int(CACHE_SHARE * _free_memory(self._device) / slot_bytes)
        self.forget_all_but(())

    def predict(self, nodes: Sequence[Node]) -> Iterator[LogProbabilities]:
        for _, logits in self._logits(nodes):
            yield from logits.log_softmax(-1).cpu().numpy()

    def pick(self, nodes: Sequence[Node], temperature: float, draws: Sequence[float]) -> list[int]:
        picked = []
        for part, logits in self._logits(nodes):
            if temperature:
                sums = (logits / temperature).softmax(-1).cumsum_(-1)
                # Short of the whole, which rounding could reach: the tokens past it have no probability.
                wanted = sums.new_tensor(draws[part])[:, None].clamp_(max=1 - 1e-6) * sums[:, -1:]
                picked.append(
                    torch.searchsorted(sums, wanted, right=True)[:, 0].clamp_(max=sums.shape[1] - 1)
                )
            else:
                picked.append(logits.argmax(-1))
        return torch.cat(picked).tolist() if picked else []

    def score(self, nodes: Sequence[Node], tokens: Sequence[int]) -> list[float]:
        wanted = torch.tensor(tokens, device=self._device)[:, None]
        found = [logits.log_softmax(-1).gather(1, wanted[part]) for part, logits in self._logits(nodes)]
        return torch.cat(found)[:, 0].tolist() if found else []

    def forget_all_but(self, kept: Collection[Node]) -> None:
        if not kept:
            self._paths: dict[Node, array[int]] = {}
            """For each computed node, a list that opens with the slots of its ancestors and then its own."""
            self._free: list[int] = []
            self._cache = _Cache()
        for node in [node for node in self._paths if node not in kept]:
            self._free.append(self._paths.pop(node)[node.length - 1])

    @torch.no_grad()
    def _logits(self, nodes: Sequence[Node]) -> Iterator[tuple[slice, Tensor]]:
        missing = list(with_ancestors(nodes, self._paths))
        while missing:
            # An image stays in one pass, since its tokens may attend to later ones.
            end = next((n for n in range(PASS_NODES, len(missing)) if missing[n].token >= 0), len(missing))
            self._compute(missing[:end])
            del missing[:end]
        for start in range(0, len(nodes), HEAD_ROWS):
            slots = [self._paths[node][node.length - 1] for node in nodes[start : start + HEAD_ROWS]]
            rows = torch.tensor(slots + [0] * self._spare(len(slots)), device=self._device)
            logits = head_logits(self._model, self._cache.parts["states"][0].index_select(0, rows))
            yield slice(start, start + HEAD_ROWS), logits[: len(slots)]

    def _spare(self, count: int) -> int:
        """The rows that fill a pass up to one of a few sizes."""
        if count <= 4 or (self._model.dtype == torch.float32 and self._device.type != "mps"):
            return 0
        return rounded_up(count, 4, 8 if count <= 64 else 32) - count

    def _compute(self, nodes: list[Node]) -> None:
        if (lacking := len(nodes) - len(self._free)) > 0:
            slots = self._cache.slots
            self._cache.slots += max(lacking, min(slots // 2, self.batch_tokens - slots), 256)
            self._free[:0] = range(self._cache.slots - 1, slots - 1, -1)
        runs = chains(nodes)
        paths = []
        for chain in runs:
            # A chain lengthens its parent's list, unless a sibling has. Copies would be quadratic in a row's length.
            depth = chain[0].length - 1
            path = self._paths[chain[0].parent] if chain[0].parent in self._paths else array("i")
            path = path if len(path) == depth else path[:depth]
            path.extend(self._free.pop() for _ in chain)
            self._paths.update(dict.fromkeys(chain, path))
            held = np.array(path, np.int32)
            paths += [held[: node.length] for node in chain]
        spare = self._spare(len(nodes))
        paths += [np.zeros(1, np.int32)] * spare  # Slot 0 takes what nobody reads.
        given = torch.tensor(
            [[node.token, node.length - 1, path[-1]] for node, path in zip(nodes, paths, strict=False)]
        )
        tokens, positions, slots_ = pad(given.T, (0, spare)).to(self._device)
        layout = _CachedLayout(paths, slots_, self._cache, is_decoding=len(nodes) < 4 * len(runs))
        output = self._model.get_decoder()(
            input_ids=tokens[None], position_ids=positions[None], use_cache=False, tree_layout=layout
        )
        self._cache.write("states", slots_, output[0])


class _Cache:
    """Tensors of heads by slots by size, which grow when they are next written."""

    def __init__(self) -> None:
        self.slots = 1
        self.parts: dict[Any, Tensor] = {}

    def write(self, name: Any, slots: Tensor, rows: Tensor) -> Tensor:
        part = self.parts.get(name, rows[:, :0])
        if part.shape[1] < self.slots:
            part = self.parts[name] = pad(part, (0, 0, 0, self.slots - part.shape[1])).contiguous()
        return part.index_copy_(1, slots, rows)


class _CachedLayout:
    """The layout of one pass, whose nodes also attend to those of earlier passes."""

    branches = None

    def __init__(self, paths: list[Slots], slots: Tensor, cache: _Cache, is_decoding: bool) -> None:
        self._paths, self._slots, self._cache, self._is_decoding = paths, slots, cache, is_decoding
        self._tilings: dict[int | None, Tiling] = {}
        self._pairs: dict[int | None, Pairs | None] = {}
        self._later: list[Slots] = []
        self._only_sliding = False

    def look_ahead(self, later: Tensor, only_sliding: bool) -> None:
        slots = self._slots.int().cpu().numpy()
        self._later = [slots[node + 1 :][:count] for node, count in enumerate(later.tolist())]
        self._only_sliding = only_sliding

    def ancestor_sums(self, values: Tensor) -> Tensor:
        held = self._cache.write("values", self._slots, values[None, :, None]).flatten().cpu().numpy()
        return values.new_tensor([int(held[path[:-1]].sum()) for path in self._paths])

    def is_plain(self, window: int | None) -> bool:
        return False

    def with_earlier(self, layer: Any, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        write = self._cache.write
        return write((layer, "keys"), self._slots, key), write((layer, "values"), self._slots, value)

    def pairs(self, window: int | None) -> Pairs | None:
        if self._is_decoding and window not in self._pairs:
            paths, size, keys = self._tiles(window)
            shares_little = sum(map(len, paths)) * PAIR_COST < sum(map(len, keys)) * (
                min(size, len(paths)) + COPY_COST
            )
            self._pairs[window] = Pairs(list(map(torch.from_numpy, paths))) if shares_little else None
        return self._pairs.get(window)

    def _tiles(self, window: int | None) -> tuple[list[Slots], int, list[NDArray[Any]]]:
        """The keys of each node, the nodes in a tile, and the keys of each tile."""
        paths = [path[-window:] if window else path for path in self._paths]
        if self._later and (window or not self._only_sliding):
            paths = [np.concatenate(pair) for pair in zip(paths, self._later, strict=True)]
        lengths = [len(path) for path in paths]
        size = tile_nodes(sum(lengths) / len(paths), max(lengths), self._slots.device)
        keys = [
            np.flatnonzero(self._marks(paths[start : start + size]).any(0))
            for start in range(0, len(paths), size)
        ]
        # Rows that share little are quicker with a tile each.
        together = sum(map(len, keys)) * (min(size, len(paths)) + COPY_COST)
        if self._is_decoding and sum(lengths) * (1 + COPY_COST) < together:
            return paths, 1, list(paths)
        return paths, size, keys

    def tiling(self, window: int | None) -> Tiling:
        if window not in self._tilings:
            device, (paths, size, keys) = self._slots.device, self._tiles(window)
            tiles, stacks = torch.arange(len(paths)).split(size), []
            shapes = [(len(tile), len(seen)) for tile, seen in zip(tiles, keys, strict=True)]
            for numbers, count in stacked(shapes, device):
                parts = [(keys[number], paths[number * size : (number + 1) * size]) for number in numbers]
                stacks.append(
                    Stack(
                        torch.stack([tiles[number] for number in numbers]),
                        count,
                        partial(self._seen, parts, count),
                    )
                )
            self._tilings[window] = Tiling(stacks, device)
        return self._tilings[window]

    def _marks(self, paths: Sequence[Slots]) -> NDArray[np.bool_]:
        marks = np.zeros((len(paths), self._cache.slots), bool)
        for row, path in zip(marks, paths, strict=True):
            row[path] = True
        return marks

    def _seen(self, tiles: Sequence[tuple[Any, Sequence[Slots]]], count: int) -> tuple[Tensor, Tensor]:
        keys, visible = (
            np.zeros((len(tiles), count), np.int64),
            np.zeros((len(tiles), len(tiles[0][1]), count), bool),
        )
        for number, (seen, paths) in enumerate(tiles):
            keys[number, : len(seen)] = seen
            visible[number, :, : len(seen)] = len(paths) == 1 or self._marks(paths)[:, seen]
        return torch.from_numpy(keys).to(self._slots.device), torch.from_numpy(visible).to(self._slots.device)


class TransformersSequence:
    """Reuses its cache only to add one token: a recurrent cache cannot be cut back, or safely take several."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._tokens: list[int] = []
        self._cache: Any = None

    def rewind(self, length: int = 0) -> bool:
        self._tokens, self._cache = [], None
        return False

    @torch.no_grad()
    def feed(self, tokens: Sequence[int], keep: int = 1) -> LogProbabilities:
        self._tokens += tokens
        continued = {"past_key_values": self._cache} if len(tokens) == 1 and self._cache is not None else {}
        ids = torch.tensor([list(tokens) if continued else self._tokens], device=self._model.device)
        output = self._model(input_ids=ids, use_cache=True, logits_to_keep=keep, **continued)
        self._cache = getattr(output, "past_key_values", None)
        return output.logits[0, -keep:].float().cpu().numpy()
