"""A model's config.json as the built-in converter reads it: defaults, rope settings and obstacles."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from tune_magics.base_models.families import Config, Conversion, Family, family_of
from tune_magics.base_models.four_bit import is_four_bit_config
from tune_magics.errors import TuneError
from tune_magics.worker.export.convert.vocabulary import tokenizer_obstacle
from tune_magics.worker.export.tensors import Floats, read_json

COMMON_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 10_000, "tie_word_embeddings": False}
RENAMED_LAYERS = {"attention": "full_attention", "mamba": "linear_attention"}
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


def read_config(folder: Path) -> Config:
    """The text model's config, with the defaults of its family filled in."""
    config = read_json(folder / "config.json")
    family = family_of(config.get("model_type"))
    if family.gguf:
        text = config.get("text_config") or {}
        outer = {"text_model_type": text.get("model_type", config["model_type"])}
        if config["model_type"] in family.aliases:
            outer["model_type"] = config["model_type"]
            if family.auto_class != Family().auto_class:  # The head belongs to the wrapper.
                outer["tie_word_embeddings"] = config.get("tie_word_embeddings", family.wrapper_ties)
            config |= text
        config = COMMON_DEFAULTS | family.gguf.defaults | config | outer
        if kinds := config.get("layer_types"):
            config["layer_types"] = [RENAMED_LAYERS.get(kind, kind) for kind in kinds]
        if all(config.get(key) for key in SIZES if key != "intermediate_size"):
            heads = config["num_attention_heads"]
            config["head_dim"] = config.get("head_dim") or config["hidden_size"] // heads
            config["num_key_value_heads"] = config.get("num_key_value_heads") or heads
            config |= family.gguf.derived(config)
    return config


def conversion_of(config: Config) -> Conversion:
    """For a model that `export_blocker` has passed."""
    conversion = family_of(config["model_type"]).gguf
    assert conversion is not None
    return conversion.variant(config) or conversion


def export_blocker(base: Path) -> str | None:
    """Why the built-in converter cannot export this model, in one sentence. It reads no weights."""
    try:
        obstacle = _config_obstacle(read_config(base)) or tokenizer_obstacle(base)
    except TuneError as error:
        return error.message
    if not obstacle and any(base.glob("pytorch_model*.bin")) and not any(base.glob("model*.safetensors*")):
        obstacle = "weights that are not in safetensors files"
    return obstacle and f"The built-in GGUF converter cannot export a model with {obstacle}."


def _config_obstacle(config: Config) -> str | None:
    if family_of(config.get("model_type")).gguf is None:
        return f"the {config.get('model_type', 'unnamed')} architecture"
    if config.get("quantization_config") and not is_four_bit_config(config):
        return "weights that are already quantized"
    if missing := [key for key in SIZES if not config.get(key)]:
        return f"no {missing[0]} in its config"
    conversion = conversion_of(config)
    required = {"hidden_act": "silu", "use_sliding_window": False} | conversion.required(config)
    for key, value in required.items():
        if config.get(key) not in (None, value):
            return f"its own {key}" if isinstance(value, list) else f"{key} set to {config[key]}"
    rope = rope_parameters(config)
    kind = rope["rope_type"]
    if kind not in conversion.ropes:
        return f"{kind} rope scaling"
    if rope["partial_rotary_factor"] != 1 and not conversion.partial_rope:
        return "a partial rotary embedding"
    usual = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": None}
    if kind == "yarn" and any(
        rope.get(key) not in (None, value) for key, value in (usual | conversion.yarn).items()
    ):
        return "unusual YaRN settings"
    return None


def rope_parameters(config: Config, layer_type: str = "full_attention") -> Config:
    """In the form of transformers 5, whichever release wrote the config."""
    given = config.get("rope_parameters") or {}
    given = given.get(layer_type) or given
    if layer_type == "sliding_attention":
        return {"rope_theta": config["rope_local_base_freq"], "rope_type": "default"} | given
    rope = {
        "rope_theta": config["rope_theta"],
        "partial_rotary_factor": config.get("partial_rotary_factor", 1),
    }
    rope |= given | (config.get("rope_scaling") or {})
    kind = rope.get("rope_type") or rope.get("type") or "default"
    original = "original_max_position_embeddings"
    rope[original] = config.get(original) or rope.get(original) or config["max_position_embeddings"]
    return rope | {"rope_type": conversion_of(config).rope_aliases.get(kind, kind)}


def rope_settings(config: Config) -> tuple[dict[str, Any], dict[str, Floats]]:
    """The metadata, without the architecture's prefix, and the tensors."""
    rope = rope_parameters(config)
    kind, original = rope["rope_type"], int(rope["original_max_position_embeddings"])
    width = int(config["head_dim"] * rope["partial_rotary_factor"])
    factor = rope.get("factor") or config["max_position_embeddings"] / original
    keys: dict[str, Any] = {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": width}
    tensors = {}
    if kind == "proportional":
        # Every pair of a head has its usual rate, but only the first ones turn. A huge divisor stops the rest.
        pairs = config["full_head_dim"] // 2
        turning = np.arange(pairs) < int(pairs * rope["partial_rotary_factor"])
        keys["rope.dimension_count"] = 2 * pairs
        tensors["rope_freqs.weight"] = np.where(turning, rope.get("factor") or 1, 1e30).astype(np.float32)
    if conversion_of(config).sliding_rope:
        keys["rope.freq_base_swa"] = float(rope_parameters(config, "sliding_attention")["rope_theta"])
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": float(factor)}
    if kind in ("yarn", "longrope"):
        keys["rope.scaling.original_context_length"] = original
    if kind == "llama3":
        tensors["rope_freqs.weight"] = _llama3_divisors(rope, width)
    if kind == "longrope":
        usual = math.sqrt(1 + math.log(factor) / math.log(original)) if factor > 1 else 1
        keys["rope.scaling.attn_factor"] = float(rope.get("attention_factor") or usual)
        for reach in ("long", "short"):
            tensors[f"rope_factors_{reach}.weight"] = np.array(rope[f"{reach}_factor"], np.float32)
    return keys, tensors


def _llama3_divisors(rope: Config, width: int) -> Floats:
    """Slow rotations are slowed by the factor, fast ones are kept, and those between are blended."""
    wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, width, 2) / width)
    turns = rope["original_max_position_embeddings"] / wavelengths
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return (1 / ((1 - kept) / rope["factor"] + kept)).astype(np.float32)
