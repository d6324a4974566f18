"""Cheaper forward passes for the layers around a frozen weight, with the same gradients.

Stock LoRA takes five operations a layer, casts its input to fp32 and keeps that copy. Here the base
weights and the adapters of all layers that read one input are one operation, in the model's own dtype.
An input that is quick to compute, such as a norm's output, is computed again in the backward pass
instead of being kept.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn
from torch.nn.functional import embedding, linear, rms_norm

from tune_magics.base_models.families import FAMILIES, Family
from tune_magics.worker.kernels.tiled_loss import learned_rows
from tune_magics.worker.kernels.tree_attention import tree_attention, without_autocast

BY_CLASS_PREFIX = {family.fused_prefix: family for family in FAMILIES.values() if family.fused_prefix}
# The projections that read the same input, by the kind of module that holds them.
READ_ONE_INPUT = {"Attention": ("q_proj", "k_proj", "v_proj"), "MLP": ("gate_proj", "up_proj")}
# Attributes set on a tensor: how to compute it again, and the projections of it that are already computed.
RECOMPUTE, PROJECTED = "tune_magics_recompute", "tune_magics_projected"
# Where rms_norm is one kernel each way. Elsewhere it is many, and keeps their results.
FUSED_NORM_DEVICES = ("cuda",)
FEW_ROWS = 96

Forward = Callable[..., Any]


class _Fused(partial[Any]):
    """A forward pass of ours. Any other that was set on a module, such as Accelerate's, is left alone."""


@contextmanager
def fused_layers(model: nn.Module, constant: bool = False) -> Iterator[None]:
    """Only this model's own modules change, and only for the duration. `constant`: no weight changes meanwhile."""
    modules = [module for module in model.modules() if isinstance(vars(module).get("forward"), _Fused | None)]
    changed = {module: forward for module in modules if (forward := _faster_forward(module))}
    adapted = dict.fromkeys(filter(_is_plain_lora, modules))
    for module in modules:
        layers = [getattr(module, name, None) for name in READ_ONE_INPUT.get(_part(module), ())]
        if siblings := [layer for layer in layers if layer in adapted]:
            changed |= dict.fromkeys(siblings, _Projections(siblings, constant))
    changed |= {layer: _Projections([layer], constant) for layer in adapted if layer not in changed}
    if constant:
        changed |= dict.fromkeys(filter(_is_fp32_on_cpu, modules), _few_rows)
    earlier = {module: vars(module).get("forward") for module in changed}
    for module, forward in changed.items():
        vars(module)["forward"] = _Fused(forward, module)
    try:
        yield
    finally:
        for module, before in earlier.items():
            vars(module).pop("forward", None)
            vars(module).update({"forward": before} if before else {})


def _part(module: nn.Module) -> str:
    """Such as "MLP" for a `LlamaMLP`. Empty for a module of a family that is not fused."""
    name = type(module).__name__
    parts = ("RMSNorm", *READ_ONE_INPUT)
    return next((part for part in parts if name.removesuffix(part) in BY_CLASS_PREFIX), "")


def _family(module: nn.Module) -> Family:
    return BY_CLASS_PREFIX[type(module).__name__.removesuffix(_part(module))]


def _is_plain_lora(module: Any) -> bool:
    if (
        not isinstance(module, LoraLayer)
        or module.lora_variant
        or module.merged
        or any(module.lora_bias.values())
    ):
        return False
    plain_base = type(module.base_layer) is nn.Linear or type(module.base_layer).__name__ == "Linear4bit"
    return plain_base and all(isinstance(dropout, nn.Identity) for dropout in module.lora_dropout.values())


def _faster_forward(module: Any) -> Forward | None:
    if isinstance(module, TrainableTokensLayer):
        return _token_rows
    if _part(module) == "RMSNorm" and not module.weight.requires_grad:
        return partial(_norm, offset=_family(module).norm_offset)
    if _part(module) == "MLP" and hasattr(module, "gate_proj"):
        return _mlp
    if _part(module) == "Attention" and _family(module).plain_attention:
        return _attention
    return None


def _recomputable(result: Tensor, make: Forward, *sources: Tensor) -> Tensor:
    setattr(result, RECOMPUTE, (make, [source.detach() for source in sources]))
    return result


class _Projections:
    """Layers that read one input. The first to be called computes for all, and leaves the others' results on it."""

    def __init__(self, layers: Sequence[Any], constant: bool) -> None:
        self._layers, self._constant = layers, constant
        self.bases = [layer.base_layer for layer in layers]
        self.dtype = getattr(self.bases[0], "compute_dtype", self.bases[0].weight.dtype)
        [name] = layers[0].active_adapters
        self.scales = [layer.scaling[name] for layer in layers]
        self._matrices = [layer.lora_A[name] for layer in layers] + [layer.lora_B[name] for layer in layers]
        self._shapes = [matrix.weight.shape for matrix in self._matrices]
        self.ranks = [rank for rank, _ in self._shapes[: len(layers)]]
        self._cast: tuple[Tensor, list[Tensor]] | None = None

    def __call__(self, layer: Any, x: Tensor) -> Tensor:
        if layer.disable_adapters:
            return layer.base_layer(x)
        if layer not in getattr(x, PROJECTED, ()):
            if torch.is_grad_enabled():
                results = _Lora.apply(x, self, *(matrix.weight for matrix in self._matrices))
            else:
                results = self.forward(x.to(self.dtype), *self.adapters())[1]
            setattr(x, PROJECTED, dict(zip(self._layers, results, strict=True)))
        return getattr(x, PROJECTED).pop(layer)

    def adapters(self) -> tuple[Tensor, list[Tensor]]:
        """All A matrices as one, and each B matrix, in the base weights' dtype."""
        if self._cast:
            return self._cast
        flat = torch.cat([matrix.weight.view(-1) for matrix in self._matrices]).to(self.dtype)
        found = self.as_adapters(flat)
        self._cast = found if self._constant else None
        return found

    def as_matrices(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([shape.numel() for shape in self._shapes])
        return [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def as_adapters(self, flat: Tensor) -> tuple[Tensor, list[Tensor]]:
        down = flat[: sum(self.ranks) * self._shapes[0][1]].view(sum(self.ranks), -1)
        return down, self.as_matrices(flat)[len(self.bases) :]

    def forward(self, x: Tensor, down: Tensor, ups: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The narrow product with the A matrices, and each layer's result."""
        narrow, results = x.flatten(0, -2) @ down.T, []
        for base, scale, up, own in zip(
            self.bases, self.scales, ups, narrow.split(self.ranks, 1), strict=True
        ):
            if self._constant:  # For a few rows, bitsandbytes multiplies without unpacking the weight.
                result = base(x)
            else:
                result = linear(x, _dense(base), None if base.bias is None else base.bias.to(self.dtype))
            result.view(len(narrow), -1).addmm_(own, up.T, alpha=scale)
            results.append(result)
        return narrow, results


def _is_fp32_on_cpu(module: Any) -> bool:
    return type(module) is nn.Linear and module.weight.is_cpu and module.weight.dtype == torch.float32


def _few_rows(layer: Any, x: Tensor) -> Tensor:
    """For a few rows, MKL is up to three times as quick with the weight on the left."""
    rows = x.flatten(0, -2)
    if not 1 < len(rows) <= FEW_ROWS:
        return linear(x, layer.weight, layer.bias)
    result = (layer.weight @ rows.T).T.contiguous().view(*x.shape[:-1], -1)
    return result if layer.bias is None else result.add_(layer.bias)


def _token_rows(layer: Any, x: Tensor) -> Tensor:
    """peft copies the whole matrix at every call to put a few rows into it."""
    base = layer.base_layer
    result = base(x)
    if layer.disable_adapters:
        return result
    tokens, rows = learned_rows(layer)
    if isinstance(base, nn.Linear):
        return result.index_copy(
            -1,
            tokens,
            linear(x, rows.to(x.dtype), None if base.bias is None else base.bias[tokens]).to(result.dtype),
        )
    found, place = (x[..., None] == tokens).max(-1)
    own = embedding(place, rows).to(result.dtype) * getattr(base, "embed_scale", 1)
    return torch.where(found[..., None], own.to(result.dtype), result)


def _dense(base: Any) -> Tensor:
    if type(base) is nn.Linear:
        return base.weight
    from bitsandbytes.functional import dequantize_4bit

    # A sharded weight is a plain tensor, whose layer has the state.
    state = getattr(base.weight, "quant_state", None) or base.quant_state
    return dequantize_4bit(base.weight.data, state).to(base.compute_dtype)


class _Lora(torch.autograd.Function):
    """The adapters' weights are arguments only so that autograd sends them their gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layers: _Projections, *weights: Tensor) -> tuple[Tensor, ...]:
        down, ups = layers.adapters()
        narrow, results = layers.forward(cast := x.to(layers.dtype), down, ups)
        ctx.make, sources = getattr(x, RECOMPUTE, (None, [cast]))
        ctx.layers, ctx.shape, ctx.dtype = layers, x.shape, weights[0].dtype
        ctx.save_for_backward(narrow, down, *ups, *sources)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        layers, (narrow, down, *rest) = ctx.layers, ctx.saved_tensors
        ups, sources = rest[: len(upstream)], rest[len(upstream) :]
        grads = [grad.flatten(0, -2).to(layers.dtype) for grad in upstream]
        # The products are written side by side, so that one cast serves them all.
        flat = down.new_empty(down.numel() + sum(up.numel() for up in ups))
        (down_grad, up_grads), narrow_grad = layers.as_adapters(flat), down.new_empty(narrow.T.shape)
        shares = zip(narrow.split(layers.ranks, 1), narrow_grad.split(layers.ranks), strict=True)
        for scale, grad, up, up_grad, (own, own_grad) in zip(
            layers.scales, grads, ups, up_grads, shares, strict=True
        ):
            own_grad.addmm_(up.T, grad.T, beta=0, alpha=scale)
            up_grad.addmm_(grad.T, own, beta=0, alpha=scale)
        x_grad = None
        if ctx.needs_input_grad[0]:
            x_grad = narrow_grad.T @ down
            for base, grad in zip(layers.bases, grads, strict=True):
                x_grad.addmm_(grad, _dense(base))
            x_grad = x_grad.view(ctx.shape)
        rows = (ctx.make(*sources) if ctx.make else sources[0]).flatten(0, -2).to(layers.dtype)
        torch.mm(narrow_grad, rows, out=down_grad)
        return x_grad, None, *layers.as_matrices(flat.to(ctx.dtype))


def _attention(
    module: Any, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], *rest: Any, **options: Any
) -> tuple[Tensor, None]:
    if "tree_layout" not in options:
        return type(module).forward(module, hidden_states, position_embeddings, *rest, **options)
    shape = (*hidden_states.shape[:2], -1, module.head_dim)
    query, key, value = (
        layer(hidden_states).view(shape) for layer in (module.q_proj, module.k_proj, module.v_proj)
    )
    if hasattr(module, "q_norm"):
        query, key = module.q_norm(query), module.k_norm(key)
    if getattr(module, "use_rope", True):
        cos, sin = (part[:, :, None].to(query.dtype) for part in position_embeddings)
        query, key = _Rope.apply(query, cos, sin), _Rope.apply(key, cos, sin)
    output, _ = tree_attention(
        module,
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        None,
        tree_layout=options["tree_layout"],
        scaling=module.scaling,
        dropout=module.attention_dropout if module.training else 0.0,
        sliding_window=getattr(module, "sliding_window", getattr(module.config, "sliding_window", None)),
        softcap=getattr(module, "attn_logit_softcapping", None),
    )
    return module.o_proj(output.flatten(2)), None


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    result, half = x * cos, x.shape[-1] // 2
    result[..., :half].addcmul_(x[..., half:], sin[..., :half], value=-direction)
    result[..., half:].addcmul_(x[..., :half], sin[..., half:], value=direction)
    return result


class _Rope(torch.autograd.Function):
    """A rotation's gradient is the gradient rotated back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles = cos, sin
        return _rotated(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return _rotated(upstream, ctx.angles[0], ctx.angles[1], -1), None, None


def _norm(module: Any, x: Tensor, offset: float) -> Tensor:
    epsilon = module.eps if hasattr(module, "eps") else module.variance_epsilon
    if x.device.type in FUSED_NORM_DEVICES and x.dtype == module.weight.dtype:
        make = partial(_fused_norm, weight=module.weight, epsilon=epsilon, offset=offset)
        return _recomputable(make(x), make, x)
    weight = offset + module.weight.float() if offset else module.weight.float()
    wide = x.detach().float()
    inverse = (
        torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
        .square_()
        .div_(x.shape[-1])
        .add_(epsilon)
        .rsqrt_()
    )
    return _recomputable(_Norm.apply(x, inverse, weight), _normalised, x, inverse, weight)


def _fused_norm(x: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    with without_autocast(x.device):
        if not offset:
            return rms_norm(x, weight.shape, weight, epsilon)
        # In 16 bits, the sum of the offset and a small weight would lose most of the weight.
        plain = rms_norm(x, weight.shape, None, epsilon)
        return torch.addcmul(plain if offset == 1 else plain * offset, plain, weight)


def _normalised(x: Tensor, inverse: Tensor, weight: Tensor) -> Tensor:
    return x.to(torch.float32, copy=True).mul_(inverse).mul_(weight).to(x.dtype)


class _Norm(torch.autograd.Function):
    """`inverse` is one over the root mean square of `x`, in fp32. The gradient of `x` takes it into account."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, inverse: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, inverse, weight)
        return _normalised(x, inverse, weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        x, inverse, weight = (tensor.float() for tensor in ctx.saved_tensors)
        grad = upstream.to(torch.float32, copy=True).mul_(weight)
        along = (grad * x).mean(-1, keepdim=True).mul_(inverse.square())
        return grad.addcmul_(x, along, value=-1).mul_(inverse), None, None


def _mlp(module: Any, x: Tensor) -> Tensor:
    gate, up, gating = module.gate_proj(x), module.up_proj(x), _Gating(module.act_fn)
    return module.down_proj(_recomputable(_Gate.apply(gate, up, gating), gating.again, gate, up))


class _Gating:
    """The backward pass needs the activation twice: for the next layer's input, and then for the gate's gradient."""

    def __init__(self, activation: Callable[[Tensor], Tensor]) -> None:
        self.activation = activation
        self.held: tuple[Tensor, Tensor] | None = None

    def traced(self, gate: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            gate = gate.detach().requires_grad_()
            return gate, self.activation(gate)

    def again(self, gate: Tensor, up: Tensor) -> Tensor:
        self.held = self.traced(gate)
        return self.held[1] * up


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, gating: _Gating) -> Tensor:
        ctx.gating = gating
        ctx.save_for_backward(gate, up)
        return gating.activation(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        gate, up = ctx.saved_tensors
        (gate, activated), ctx.gating.held = ctx.gating.held or ctx.gating.traced(gate), None
        [gate_grad] = torch.autograd.grad(activated, gate, upstream * up)
        return gate_grad, activated.detach().mul_(upstream), None
