"""Rotary position settings, from a config of transformers 4 or 5 to llama.cpp's keys and tensors."""

import math
from typing import Any

import numpy as np

from tune_magics.worker.export.stored import Floats

Config = dict[str, Any]


def rope_parameters(config: Config, layer_type: str = "full_attention") -> Config:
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
    if config["model_type"] == "phi3" and kind in ("su", "yarn"):  # Its early names.
        kind = "longrope"
    original = "original_max_position_embeddings"
    rope[original] = config.get(original) or rope.get(original) or config["max_position_embeddings"]
    return rope | {"rope_type": kind}


def rope_obstacle(config: Config, supported: tuple[str, ...]) -> str | None:
    rope = rope_parameters(config)
    kind = rope["rope_type"]
    if kind not in supported:
        return f"{kind} rope scaling"
    if rope["partial_rotary_factor"] != 1 and config["model_type"] != "phi3":
        return "a partial rotary embedding"
    usual = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": None}
    if kind == "yarn" and any(rope.get(key) not in (None, value) for key, value in usual.items()):
        return "unusual YaRN settings"
    return None


def rope_settings(config: Config) -> tuple[dict[str, Any], dict[str, Floats]]:
    """The metadata, without the architecture's prefix, and the tensors."""
    rope = rope_parameters(config)
    kind, original = rope["rope_type"], int(rope["original_max_position_embeddings"])
    width = int(config["head_dim"] * rope["partial_rotary_factor"])
    factor = rope.get("factor") or config["max_position_embeddings"] / original
    keys: dict[str, Any] = {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": width}
    tensors = {}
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
