"""Cheaper forward passes for the layers around a frozen weight, with the same gradients.

Stock LoRA takes five operations a layer, casts its input to fp32 and keeps that copy. Here the base
weight and the adapter are one operation in the model's own dtype. An input that is quick to compute,
such as a norm's output, is computed again in the backward pass instead of being kept.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm

# The families whose norms and MLPs are known to be the plain ones.
PLAIN = ("Llama", "Mistral", "Qwen2", "Qwen3", "Phi3", "SmolLM3", "Granite", "GraniteMoeHybrid")
GEMMA = ("Gemma2", "Gemma3")
REMAKE = "tune_magics_remake"


@contextmanager
def fused_layers(model: nn.Module) -> Iterator[None]:
    """Only this model's own modules change, and only for the duration."""
    changed = {module: forward for module in model.modules() if (forward := _faster_forward(module))}
    for module, forward in changed.items():
        vars(module)["forward"] = partial(forward, module)
    try:
        yield
    finally:
        for module in changed:
            vars(module).pop("forward", None)


def _faster_forward(module: Any) -> Callable[..., Tensor] | None:
    name = type(module).__name__
    if "forward" in vars(module):
        return None
    if isinstance(module, LoraLayer):
        plain_base = type(module.base_layer) is nn.Linear or type(module.base_layer).__name__ == "Linear4bit"
        no_dropout = all(isinstance(dropout, nn.Identity) for dropout in module.lora_dropout.values())
        return _lora if plain_base and no_dropout and not module.lora_variant else None
    if name.removesuffix("RMSNorm") in PLAIN + GEMMA and not module.weight.requires_grad:
        return _norm
    if name.removesuffix("MLP") in PLAIN + GEMMA and hasattr(module, "gate_proj"):
        return _mlp
    return None


def _remakeable(result: Tensor, make: Callable[..., Tensor], *sources: Tensor) -> Tensor:
    setattr(result, REMAKE, (make, [source.detach() for source in sources]))
    return result


def _lora(layer: Any, x: Tensor) -> Tensor:
    if layer.disable_adapters:
        return layer.base_layer(x)
    [name] = layer.active_adapters
    down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
    return _Lora.apply(x, down, up, layer.base_layer, layer.scaling[name])


def _dense(base: Any) -> Tensor:
    if type(base) is nn.Linear:
        return base.weight
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(base.weight.data, base.weight.quant_state).to(base.compute_dtype)


class _Lora(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, down: Tensor, up: Tensor, base: Any, scale: float) -> Tensor:
        weight = _dense(base)
        down, up, rows = (tensor.to(weight.dtype) for tensor in (down, up, x.flatten(0, -2)))
        narrow = rows @ down.T
        result = linear(rows.view(x.shape), weight, None if base.bias is None else base.bias.to(weight.dtype))
        result.view(len(rows), -1).addmm_(narrow, up.T, alpha=scale)
        ctx.make, sources = getattr(x, REMAKE, (None, [rows]))
        ctx.base, ctx.scale = base, scale
        ctx.save_for_backward(narrow, down, up, *sources)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        narrow, down, up, *sources = ctx.saved_tensors
        rows = (ctx.make(*sources) if ctx.make else sources[0]).flatten(0, -2).to(down.dtype)
        grad = upstream.flatten(0, -2).to(down.dtype)
        narrow_grad = (grad @ up).mul_(ctx.scale)
        x_grad = None
        if ctx.needs_input_grad[0]:
            x_grad = (grad @ _dense(ctx.base)).addmm_(narrow_grad, down).view(*upstream.shape[:-1], -1)
        return x_grad, narrow_grad.T @ rows, (grad.T @ narrow).mul_(ctx.scale), None, None


def _norm(module: Any, x: Tensor) -> Tensor:
    if type(module).__name__.startswith(GEMMA):
        weight, epsilon = 1 + module.weight.float(), module.eps
    else:
        weight, epsilon = module.weight, module.variance_epsilon
    make = partial(_normalised, weight=weight, epsilon=epsilon)
    return _remakeable(_Norm.apply(x, weight, epsilon), make, x)


def _normalised(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return rms_norm(x.to(weight.dtype), weight.shape, weight, epsilon).to(x.dtype)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.epsilon = epsilon
        ctx.save_for_backward(x, weight)
        return _normalised(x, weight, epsilon)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        x, weight = (tensor.float() for tensor in ctx.saved_tensors)
        inverse = x.square().mean(-1, keepdim=True).add_(ctx.epsilon).rsqrt_()
        grad = upstream * weight
        along = (grad * x).mean(-1, keepdim=True).mul_(inverse.square())
        return grad.addcmul_(x, along, value=-1).mul_(inverse), None, None


def _mlp(module: Any, x: Tensor) -> Tensor:
    gate, up = module.gate_proj(x), module.up_proj(x)
    make = partial(_gated, activation=module.act_fn)
    return module.down_proj(_remakeable(_Gate.apply(gate, up, module.act_fn), make, gate, up))


def _gated(gate: Tensor, up: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
    return activation(gate).mul_(up)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(gate, up)
        return _gated(gate, up, activation)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        gate, up = ctx.saved_tensors
        with torch.enable_grad():
            gate = gate.detach().requires_grad_()
            activated = ctx.activation(gate)
        [gate_grad] = torch.autograd.grad(activated, gate, upstream * up)
        return gate_grad, activated.detach().mul_(upstream), None
