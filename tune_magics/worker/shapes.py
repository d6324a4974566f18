"""Measure a model on the meta device: what it stores, what a token passes through, and what can take an adapter."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from tune_magics.base_models.families import ATTENTION_LAYERS, family_of
from tune_magics.errors import TuneError
from tune_magics.records.models import ModelShape

EXPERT_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")
# Routers, and a layer of Gemma 4 on which llama.cpp would ignore a GGUF LoRA.
NOT_ADAPTED = (".router.proj", ".shared_expert_gate", ".per_layer_model_projection")
TEXT_MODEL = re.compile(r"\b(language|text)_model\.")
LAYER_COUNTS = ("num_hidden_layers", "num_layers", "decoder_layers", "num_blocks")
CHOSEN_EXPERTS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "top_k")


def layer_types(config: Any) -> set[str]:
    return set(getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ())


def unpackable_layers(config: Any) -> list[str]:
    known = family_of(config.model_type).mixer and ("conv", "linear_attention", "mamba")
    return sorted(layer_types(config).difference(ATTENTION_LAYERS, known))


def takes_other_attention(model: Any) -> bool:
    """Qwen3.5 does, although transformers does not say so."""
    return bool(
        getattr(model, "_supports_attention_backend", False) or family_of(model.config.model_type).mixer
    )


def linear_layers(model: Any) -> dict[str, Any]:
    """All but the head. These are what bitsandbytes quantizes."""
    head = model.get_output_embeddings()
    return {
        name: module
        for name, module in model.named_modules()
        if (isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D") and module is not head
    }


def adaptable_layers(model: Any) -> dict[str, Any]:
    """Without those of a vision or audio tower, which text never reaches."""
    layers = {name: layer for name, layer in linear_layers(model).items() if not name.endswith(NOT_ADAPTED)}
    return {name: layer for name, layer in layers.items() if TEXT_MODEL.search(name)} or layers


def is_experts(module: Any) -> bool:
    return type(module).__name__.endswith("Experts")


def expert_weights(model: Any) -> dict[str, Any]:
    """By the name of each stack of experts' matrices, the module that holds it."""
    return {
        f"{path}.{name}": module
        for path, module in model.named_modules()
        for name in EXPERT_WEIGHTS
        if is_experts(module)
        and (
            name in getattr(module, "parametrizations", ())
            or name in dict(module.named_parameters(recurse=False))
        )
    }


def per_layer_embedding_shape(config: Any) -> tuple[int, int] | None:
    """Of Gemma's second embedding, if the files hold it in bfloat16, so that it loses nothing by staying so."""
    text = config.get_text_config()
    width = _first_size(text, "hidden_size_per_layer_input")
    if not width or torch.bfloat16 not in (config.dtype, text.dtype):
        return None
    return text.vocab_size_per_layer_input, text.num_hidden_layers * width


def measure(skeleton: Any, config: Any, context: int) -> ModelShape:
    text = config.get_text_config()
    layers = _first_size(text, *LAYER_COUNTS)
    vocabulary, hidden = _first_size(text, "vocab_size"), _first_size(text, "hidden_size", "d_model")
    if not (layers and vocabulary and hidden):
        raise TuneError(
            f"A {config.model_type} model is not one stack of layers over one vocabulary, so it cannot be trained here.",
            "Choose a text model; %tune models lists some.",
        )
    linears = {
        path: tuple(reversed(layer.weight.shape[-2:])) for path, layer in adaptable_layers(skeleton).items()
    }
    experts: Counter[tuple[str, int, int]] = Counter()
    for path, module in expert_weights(skeleton).items():
        name = path.rpartition(".")[2]
        if len(shape := getattr(module, name).shape) == 3:
            inputs, outputs = shape[1:] if getattr(module, "is_transposed", False) else shape[:0:-1]
            experts[name, inputs, outputs] += shape[0]
    stacks = [module for module in skeleton.modules() if is_experts(module)]
    chosen = _first_size(text, *CHOSEN_EXPERTS) * len(stacks)
    share = min(
        1, chosen / max(1, sum(count for (name, *_), count in experts.items() if name == "down_proj"))
    )

    def mean_width(side: int, *names: str) -> int:
        return sum(sizes[side] for path, sizes in linears.items() if path.endswith(names)) // layers

    # Sizes may differ by layer, and some layers may have no attention, so the layers themselves are asked first.
    heads = _first_size(text, "num_attention_heads") or 1
    head_size = _first_size(text, "head_dim") or hidden // heads
    intermediate = mean_width(0, ".down_proj", "feed_forward.w2", "shared_mlp.output_linear")
    if not intermediate and not experts:
        intermediate = _first_size(text, "intermediate_size") or 4 * hidden
    routed = sum(count * (inputs + outputs) for (_, inputs, outputs), count in experts.items()) * share
    mixers = (".in_proj", ".in_proj_qkv", ".in_proj_z")
    table = per_layer_embedding_shape(config)
    every_linear = sum(layer.weight.numel() for layer in linear_layers(skeleton).values())
    return ModelShape(
        model_type=config.model_type,
        parameters=skeleton.num_parameters(),
        layers=layers,
        hidden=hidden,
        intermediate=intermediate,
        vocabulary=vocabulary,
        context=context,
        attention_width=mean_width(0, "self_attn.o_proj", "self_attn.out_proj") or heads * head_size,
        key_width=mean_width(1, "self_attn.k_proj")
        or (_first_size(text, "num_key_value_heads") or heads) * head_size,
        linears=_by_name(
            Counter((path.rpartition(".")[2], *sizes) for path, sizes in linears.items()).items()
        ),
        packable=not unpackable_layers(text) and takes_other_attention(skeleton),
        experts=_by_name(experts.items()),
        expert_share=share or 1,
        other_width=round(2 * routed / layers) + 2 * mean_width(1, *mixers, ".per_layer_input_gate"),
        other_linears=every_linear - sum(inputs * outputs for inputs, outputs in linears.values()),
        per_layer_embeddings=table[0] * table[1] if table else 0,
    )


def _by_name(counts: Iterable[tuple[tuple[Any, ...], int]]) -> dict[str, tuple[int, int, int]]:
    named: dict[str, tuple[int, int, int]] = {}
    for (name, inputs, outputs), count in counts:
        named[f"{name} {inputs}x{outputs}" if name in named else name] = (inputs, outputs, count)
    return named


def _first_size(config: Any, *names: str) -> int:
    """0 if the config has none of these as one number for all layers."""
    stored = config.to_dict()
    found = (stored.get(config.attribute_map.get(name, name), stored.get(name)) for name in names)
    return next((size for size in found if isinstance(size, int) and size > 0), 0)
