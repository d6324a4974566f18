"""Write a model's vision tower and projector as llama.cpp's mmproj. They were frozen, so nothing is merged."""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from tune_magics.base_models.vision import preprocessor_settings, qwen_pixels
from tune_magics.errors import TuneError
from tune_magics.records.models import ImageFormat
from tune_magics.worker.export.convert.blueprint import Blueprint, Tensor
from tune_magics.worker.export.tensors import Floats, StoredTensor, model_tensors

# The start of a tower's or projector's tensor, in any family.
TOWER = re.compile(
    r"(?:model\.)?(?:(?:vision_tower\.)?vision_model|vision_tower|visual|connector|multi_modal_projector|embed_vision)\."
)
IN_LAYER = re.compile(
    r"(?:encoder\.layers|blocks)\.(\d+)\.(.+?)(?:\.linear)?\.(weight|bias|(?:in|out)put_m(?:in|ax))"
)
LAYER_TENSORS = {
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    **dict.fromkeys(("self_attn.out_proj", "self_attn.o_proj", "attn.proj"), "attn_out"),
    **dict.fromkeys(("layer_norm1", "norm1", "input_layernorm"), "ln1"),
    **dict.fromkeys(("layer_norm2", "norm2", "pre_feedforward_layernorm"), "ln2"),
    **dict.fromkeys(("mlp.fc1", "mlp.linear_fc1"), "ffn_up"),
    **dict.fromkeys(("mlp.fc2", "mlp.linear_fc2"), "ffn_down"),
    "attn.qkv": "attn_qkv",
    "post_attention_layernorm": "attn_post_norm",
    "post_feedforward_layernorm": "ffn_post_norm",
}
OTHER_TENSORS = {
    **dict.fromkeys(
        ("embeddings.patch_embedding", "patch_embed.proj", "patch_embedder.input_proj"), "v.patch_embd"
    ),
    **dict.fromkeys(("embeddings.position_embedding", "pos_embed"), "v.position_embd"),
    **dict.fromkeys(("post_layernorm", "merger.norm"), "v.post_ln"),
    "patch_embedder.position_embedding_table": "v.position_embd.weight",
    "modality_projection.proj": "mm.model.fc",
    "mm_input_projection_weight": "mm.input_projection.weight",
    "mm_soft_emb_norm": "mm.soft_emb_norm",
    "embedding_projection": "mm.input_projection",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
    "std_bias": "v.std_bias",
    "std_scale": "v.std_scale",
}
DEEPSTACK = re.compile(r"deepstack_merger_list\.(\d+)\.(?:linear_)?(.+)")


def convert_tower(base: Path, form: ImageFormat) -> Blueprint:
    from transformers import AutoConfig  # It knows each tower's defaults.

    config = AutoConfig.from_pretrained(base)
    tower, settings = config.vision_config, preprocessor_settings(base)
    layers = getattr(tower, "num_hidden_layers", None) or tower.depth
    deepstack = list(getattr(tower, "deepstack_visual_indexes", None) or ())
    merged = form.cell // tower.patch_size
    usual = (0, 1) if form.projector == "gemma4v" else (0.5, 0.5)
    mean, std = settings.get("image_mean") or [usual[0]] * 3, settings.get("image_std") or [usual[1]] * 3
    keys: dict[str, Any] = {
        "projection_dim": config.get_text_config().hidden_size,
        "image_size": getattr(tower, "image_size", None)
        or tower.patch_size * math.isqrt(getattr(tower, "num_position_embeddings", 196)),
        "patch_size": tower.patch_size,
        "embedding_length": tower.hidden_size,
        "feed_forward_length": tower.intermediate_size,
        "block_count": layers,
        "attention.head_count": getattr(tower, "num_attention_heads", None) or tower.num_heads,
        "attention.layer_norm_epsilon": getattr(
            tower, "layer_norm_eps", getattr(tower, "rms_norm_eps", 1e-6)
        ),
        "image_mean": list(map(float, mean)),
        "image_std": list(map(float, std)),
    }
    if hasattr(tower, "spatial_merge_size"):
        keys |= dict(zip(("image_min_pixels", "image_max_pixels"), qwen_pixels(form), strict=True))
        keys |= {"spatial_merge_size": merged, "is_deepstack_layers": [n in deepstack for n in range(layers)]}
    else:
        keys |= {"projector.scale_factor": merged} | ({"preproc_image_size": form.size} if form.tile else {})
    metadata = {f"clip.vision.{key}": value for key, value in keys.items()} | {
        "general.type": "mmproj",
        "clip.has_vision_encoder": True,
        "clip.projector_type": form.projector,
        "clip.use_gelu": True,
    }
    tensors = [
        tensor
        for stored in model_tensors(base)
        if (start := TOWER.match(stored.name))
        and not (name := stored.name[start.end() :]).startswith("head.")
        for tensor in _tensors(stored, _gguf_name(name, deepstack), tower.patch_size)
    ]
    return Blueprint("clip", metadata, tensors)


def _gguf_name(name: str, deepstack: list[int]) -> str:
    if (match := IN_LAYER.fullmatch(name)) and match[2] in LAYER_TENSORS:
        return f"v.blk.{match[1]}.{LAYER_TENSORS[match[2]]}.{match[3]}"
    if match := DEEPSTACK.fullmatch(name):
        return f"v.deepstack.{deepstack[int(match[1])]}.{match[2]}"
    module, _, kind = name.rpartition(".")
    if name in OTHER_TENSORS or module in OTHER_TENSORS:
        return OTHER_TENSORS.get(name) or f"{OTHER_TENSORS[module]}.{kind}"
    raise TuneError(
        f"The built-in GGUF converter does not know the vision tensor {name}.",
        "Export safetensors with `--quant none --merged`.",
    )


def _tensors(stored: StoredTensor, name: str, patch: int) -> Iterator[Tensor]:
    def tensor(
        name: str, shape: tuple[int, ...], change: Callable[[Floats], Floats] = lambda rows: rows
    ) -> Tensor:
        exact = len(shape) != 2 or "_embd." in name
        return Tensor(name, shape, partial(_changed, stored, change), exact)

    shape = stored.shape or (1,)
    if name == "v.patch_embd.weight" and len(shape) == 5:  # Qwen's spans two frames.
        for frame, own in enumerate((name, f"{name}.1")):
            yield tensor(own, shape[:2] + shape[3:], partial(_frame, frame))
    elif name == "v.patch_embd.weight" and len(shape) == 2:  # Gemma 4's is a linear layer over pixels.
        yield tensor(
            name,
            (shape[0], 3, patch, patch),
            lambda rows: rows.reshape(-1, patch, patch, 3).transpose(0, 3, 1, 2),
        )
    elif name == "mm.soft_emb_norm.weight":
        yield tensor(name, shape, lambda rows: rows + 1)
    else:
        yield tensor(name, shape)


def _frame(frame: int, rows: Floats) -> Floats:
    return rows[:, :, frame]


def _changed(stored: StoredTensor, change: Callable[[Floats], Floats]) -> Iterator[Floats]:
    yield change(stored.rows()).copy()
