"""Count what a GPU would do, without one: `python -m benchmarks.gpu_counts`.

Qwen3-1.7B's shape runs on the meta device in fp16 with LoRA, and takes a T4's paths. A launch is an operator that is
no view. Traffic is the bytes that operators read and write, leaving out the products with the base weights.
"""

import json
import random
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from tune_magics.planning.memory import MASK_CELLS, TILE_LOGITS
from tune_magics.worker.infer import predictors
from tune_magics.worker.infer.decoding import Node
from tune_magics.worker.kernels import fused, tree_attention
from tune_magics.worker.kernels.batching import Packed
from tune_magics.worker.text.rendering import TokenSequence

aten = torch.ops.aten
QWEN3 = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
PRODUCTS = (aten.mm, aten.addmm, aten.addmm_)
NO_KERNEL = (aten.empty, aten.new_empty, aten.empty_like, aten.empty_strided, aten._unsafe_view)
# These touch only some rows of their largest argument.
PARTIAL_READS = (aten.embedding, aten.index_select, aten.gather, aten.index)
PARTIAL_WRITES = (aten.scatter_add_, aten.index_copy_, aten.index_add_, aten.index_put_)


class Counts(TorchDispatchMode):
    """A read of a number, which would wait for a GPU, raises on the meta device by itself."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._base = {
            weight.untyped_storage()._cdata for weight in model.parameters() if not weight.requires_grad
        }
        self._live = {weight.untyped_storage()._cdata for weight in model.parameters()}
        self.launches: Counter[str] = Counter()
        self.traffic: Counter[str] = Counter()
        self.pairs = self.live_bytes = self.peak_bytes = 0
        self.mixed_devices: list[str] = []

    def __torch_dispatch__(self, function: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        result = function(*arguments, **options or {})
        read, written = (
            [x for x in tree_leaves(part) if torch.is_tensor(x)] for part in ((arguments, options), result)
        )
        if not any(tensor.is_meta for tensor in written):
            return result
        operator = function.overloadpacket
        for storage in (tensor.untyped_storage() for tensor in written if tensor.is_meta):
            if storage._cdata not in self._live:
                self._live.add(storage._cdata)
                self.live_bytes += storage.nbytes()
                weakref.finalize(storage, self._freed, storage._cdata, storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        if operator not in (aten._to_copy, aten.copy_) and any(x.ndim and not x.is_meta for x in read):
            self.mixed_devices.append(str(function))
        if function.is_view or operator in NO_KERNEL:
            return result
        self.launches[operator.__name__] += 1
        if operator in PRODUCTS and any(tensor.untyped_storage()._cdata in self._base for tensor in read):
            return result
        if operator in PARTIAL_READS:
            read = written
        elif operator in PARTIAL_WRITES:
            read = written = read[1:]
        elif operator in (aten.new_zeros, aten.zeros_like) or (options or {}).get("beta") == 0:
            read = read[1:]
        self.traffic[operator.__name__] += sum(
            min(x.nbytes, x.untyped_storage().nbytes()) for x in read + written
        )
        if operator is aten._scaled_dot_product_efficient_attention:
            self.pairs += arguments[0].shape[:3].numel() * arguments[1].shape[2]
        return result

    def _freed(self, storage: int, size: int) -> None:
        self._live.discard(storage)
        self.live_bytes -= size


def efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool = False,
    scale: Any = None,
) -> Tensor:
    """A T4's one quick kernel. What it cannot take would go to the math kernel, which holds every score."""
    assert query.dtype == key.dtype == value.dtype and query.shape[:2] == key.shape[:2] and query.ndim == 4
    assert all(part.stride(-1) == 1 and part.shape[-1] % 8 == 0 for part in (query, key, value))
    if mask is not None:
        assert mask.dtype == query.dtype and mask.stride(-1) == 1 and mask.stride(-2) % 16 == 0
        mask = mask.expand(*query.shape[:3], -1)
    return aten._scaled_dot_product_efficient_attention(
        query, key, value, mask, True, dropout, is_causal, scale=scale
    )[0]


# On the meta device torch takes rms_norm apart. On CUDA it is one kernel each way, which these stand for.
@torch.library.custom_op("counts::rms_norm", mutates_args=())
def _rms_norm(x: Tensor) -> Tensor:
    raise NotImplementedError


@torch.library.custom_op("counts::rms_norm_backward", mutates_args=())
def _rms_norm_backward(grad: Tensor, x: Tensor) -> Tensor:
    raise NotImplementedError


_rms_norm.register_fake(torch.empty_like)
_rms_norm_backward.register_fake(lambda grad, x: torch.empty_like(x))
_rms_norm.register_autograd(
    lambda ctx, grad: _rms_norm_backward(grad, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@contextmanager
def as_on_a_t4() -> Iterator[None]:
    with ExitStack() as stack:
        for table in (MASK_CELLS, TILE_LOGITS, predictors.BATCH_ROWS, predictors.CHEAP_NODES):
            stack.enter_context(patch.dict(table, meta=table["cuda"]))
        stack.enter_context(patch.object(tree_attention, "scaled_dot_product_attention", efficient_attention))
        stack.enter_context(patch.object(fused, "rms_norm", lambda x, *_: _rms_norm(x)))
        stack.enter_context(patch.object(fused, "FUSED_NORM_DEVICES", ("meta",)))
        yield


def on_meta(config: Any, dtype: torch.dtype = torch.float16) -> tuple[Any, Any]:
    """The model with an adapter, and the model inside."""
    with torch.device("meta"):
        bare = AutoModelForCausalLM.from_config(config, dtype=dtype)
        return get_peft_model(bare, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")), bare


def random_rows(count: int, length: int, shared: int = 3) -> list[TokenSequence]:
    """Half of each row is its answer."""
    chance = random.Random(0)
    rows = [[*range(shared), *(chance.randrange(1000) for _ in range(length - shared))] for _ in range(count)]
    return [TokenSequence.of(row[: length // 2], row[length // 2 :]) for row in rows]


def count_step(model: Any, bare: Any, rows: list[TokenSequence], budget: int) -> Counts:
    batching = Packed(bare)
    model.train()
    with as_on_a_t4(), batching.active(), Counts(model) as counts:
        for tree in batching.passes(rows, budget):
            batching.summed_loss(model, tree).backward()
    return counts


@torch.no_grad()
def count_decoding(model: Any, bare: Any, rows: list[TokenSequence]) -> Counts:
    model.eval()
    with as_on_a_t4(), tree_attention.attending_over_trees(bare), fused.fused_layers(bare, constant=True):
        predictor, root = predictors.TreePredictor(bare), Node()
        prompts = [root.after(row.ids) for row in rows]
        list(predictor._logits(prompts))
        with Counts(model) as counts:
            for _, logits in predictor._logits([prompt.after([0]) for prompt in prompts]):
                logits.argmax(-1)
    return counts


if __name__ == "__main__":
    model, bare = on_meta(AutoConfig.for_model("qwen3", **QWEN3))
    rows = random_rows(16, 64)
    step, decoding = count_step(model, bare, rows, 4096), count_decoding(model, bare, rows)
    needed = QWEN3["num_hidden_layers"] * QWEN3["num_attention_heads"] * len(rows) * 63 * 64 / 2
    figures = {
        "launches": step.launches.total(),
        "traffic_gb": step.traffic.total() / 1e9,
        "pairs_over_needed": step.pairs / needed,
        "decoding_launches": decoding.launches.total(),
        "launches_by_operator": dict(step.launches.most_common(12)),
        "gb_by_operator": {name: round(size / 1e9, 2) for name, size in step.traffic.most_common(16)},
    }
    print(json.dumps(figures, indent=1))
