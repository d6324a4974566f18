"""One entry for each family of models: how it loads, packs, fuses, overflows and exports.

No other code tests a family by name. A model without an entry gets the defaults of `Family`: it trains on
its own layers, and exports through `--merged` or `--converter`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Config = dict[str, Any]
"""The content of a config.json."""

ATTENTION_LAYERS = ("attention", "full_attention", "sliding_attention")

# Tensors of a layer, from transformers' names to llama.cpp's.
LLAMA_TENSORS = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
HEAD_NORMS = {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}
GEMMA_NORMS = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}

DELTA_RULE_TENSORS = HEAD_NORMS | {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}
MAMBA_TENSORS = {
    "mamba.in_proj": "ssm_in",
    "mamba.conv1d": "ssm_conv1d",
    "mamba.A_log": "ssm_a",
    "mamba.D": "ssm_d",
    "mamba.dt_bias": "ssm_dt.bias",
    "mamba.norm": "ssm_norm",
    "mamba.out_proj": "ssm_out",
}

LLAMA_ROPES = ("default", "linear", "yarn", "llama3")
GEMMA_DEFAULTS = {
    "tie_word_embeddings": True,
    "head_dim": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
GRANITE_DEFAULTS = {
    "max_position_embeddings": 2048,
    "attention_multiplier": 1,
    "embedding_multiplier": 1,
    "residual_multiplier": 1,
    "logits_scaling": 1,
}


@dataclass(frozen=True)
class Conversion:
    """What the built-in converter needs to write a family as a GGUF."""

    architecture: str
    """llama.cpp's name for the family."""
    defaults: Config
    """What transformers assumes where config.json is silent."""
    derived: Callable[[Config], Config] = lambda config: {}
    """Settings that transformers works out from the others, or reads under another name."""
    variant: Callable[[Config], "Conversion | None"] = lambda config: None
    """For a model type that covers several of llama.cpp's architectures."""
    metadata: Callable[[Config], dict[str, Any]] = lambda config: {}
    """GGUF keys beyond the common sizes, without the architecture's prefix."""
    required: Callable[[Config], Config] = lambda config: {}
    """Settings for which llama.cpp has only one value. A model with another is refused."""
    tensors: dict[str, str] = field(default_factory=dict)
    """Names in a layer beyond `LLAMA_TENSORS`, without experts. `a+b` cuts a fused tensor into two halves."""
    outside_layers: dict[str, str] = field(default_factory=dict)
    """The same for tensors outside the layers, by their whole names."""
    permute: bool = False
    """llama.cpp rotates neighbouring pairs in Q and K, where transformers pairs the two halves of a head."""
    ropes: tuple[str, ...] = ("default", "linear", "yarn")
    """The types of rope scaling that llama.cpp has for it."""
    rope_aliases: dict[str, str] = field(default_factory=dict)
    """Older names of those types."""
    yarn: Config = field(default_factory=dict)
    """Unusual YaRN settings that llama.cpp has for it."""
    partial_rope: bool = False
    """llama.cpp can rotate just a part of each head."""
    sliding_rope: bool = False
    """Layers with a sliding window have a rope base of their own."""
    ignores_window: bool = False
    """llama.cpp attends past the config's sliding window."""
    always_tied: bool = False
    """llama.cpp uses the embedding as the output layer, even if the file has another."""
    tokenizer_names: dict[str, str] = field(default_factory=dict)
    """Its own names for llama.cpp's tokenizer models and split rules."""
    shown_tokens: tuple[str, ...] = ()
    """Special tokens that mark reasoning and tool calls in an answer, and that llama.cpp must therefore print."""


@dataclass(frozen=True)
class Family:
    aliases: tuple[str, ...] = ()
    """Its other model types, such as that of a vision checkpoint which has it under `text_config`."""
    auto_class: str = "AutoModelForCausalLM"
    """The class that loads those of its model types which transformers does not list as causal language models."""
    wrapper_ties: bool = True
    """Whether such a class ties its head to the embedding, where config.json is silent."""
    mixer: str = ""
    """How the class of its convolutions or recurrent layers ends, if `tree_scan.py` can run it on a prefix tree."""
    fused_prefix: str | None = None
    """`X`, if the classes `XRMSNorm`, `XMLP` and `XAttention` compute what the fused layers do."""
    plain_attention: bool = False
    """`XAttention` is four projections, perhaps `q_norm` and `k_norm`, and a rope over whole heads."""
    norm_offset: float = 0
    """What its norms add to their stored weight."""
    in_fp16: Literal["fits", "widened", "overflows"] = "fits"
    """On a GPU without bf16, `worker/fp16.py` keeps a widened family within range. One that overflows gets fp32."""
    older_layer_types: dict[str, str] = field(default_factory=dict)
    """What its `layer_types` were once called. llama.cpp's converter knows only those names."""
    gguf: Conversion | None = None
    """None: the built-in converter cannot export it."""


def family_of(model_type: str | None) -> Family:
    matching = (family for name, family in FAMILIES.items() if model_type in (name, *family.aliases))
    return next(matching, Family())


def _every(period: int, config: Config, usual: Any, last: Any) -> list[Any]:
    """A value for each layer: `last` for the last layer of each period, and `usual` for the others."""
    return [usual if (index + 1) % period else last for index in range(config["num_hidden_layers"])]


def _gemma_required(config: Config, period: int, layers_of_27b: int) -> Config:
    large = config["num_hidden_layers"] == layers_of_27b
    return {
        "layer_types": _every(period, config, "sliding_attention", "full_attention"),
        "sliding_window_pattern": period,
        "query_pre_attn_scalar": (
            config["hidden_size"] // config["num_attention_heads"] if large else config["head_dim"]
        ),
        "hidden_act": config.get("hidden_act"),  # Any value will do: Gemma reads hidden_activation.
        "hidden_activation": "gelu_pytorch_tanh",
        "attention_bias": False,
        "use_bidirectional_attention": False,
    }


def _granite_metadata(config: Config) -> dict[str, Any]:
    return {
        "attention.scale": float(config["attention_multiplier"]),
        "embedding_scale": float(config["embedding_multiplier"]),
        "residual_scale": float(config["residual_multiplier"]),
        "logit_scale": float(config["logits_scaling"]),
    }


def _key_heads(config: Config) -> list[int]:
    """llama.cpp tells a recurrent layer or a convolution by its having none."""
    return [config["num_key_value_heads"] * (kind == "full_attention") for kind in config["layer_types"]]


def _expert_counts(config: Config) -> dict[str, Any]:
    return {
        "expert_count": config.get("num_local_experts") or config["num_experts"],
        "expert_used_count": config.get("top_k_experts") or config["num_experts_per_tok"],
        "expert_feed_forward_length": config["moe_intermediate_size"],
    }


def _granite_hybrid_metadata(config: Config) -> dict[str, Any]:
    keys = _granite_metadata(config) | {
        "attention.head_count_kv": _key_heads(config),
        "rope.scaling.finetuned": config["position_embedding_type"] == "rope",  # Its switch for the rope.
        "ssm.conv_kernel": config["mamba_d_conv"],
        "ssm.inner_size": config["mamba_expand"] * config["hidden_size"],
        "ssm.state_size": config["mamba_d_state"],
        "ssm.time_step_rank": config["mamba_n_heads"],
        "ssm.group_count": config["mamba_n_groups"],
    }
    if not config["num_local_experts"]:
        return keys | {"feed_forward_length": config["shared_intermediate_size"]}
    return keys | {
        "expert_count": config["num_local_experts"],
        "expert_used_count": config["num_experts_per_tok"],
        "expert_shared_feed_forward_length": config["shared_intermediate_size"],
    }


def _granite_hybrid(config: Config) -> Conversion | None:
    if "linear_attention" not in config["layer_types"]:
        return None
    shared = "_shexp" if config["num_local_experts"] else ""
    return Conversion(
        "granitehybrid",
        {},
        metadata=_granite_hybrid_metadata,
        required=lambda config: {"mamba_expand": 2, "mamba_proj_bias": False},
        tensors=MAMBA_TENSORS
        | {
            "shared_mlp.input_linear": f"ffn_gate{shared}+ffn_up{shared}",
            "shared_mlp.output_linear": f"ffn_down{shared}",
            "block_sparse_moe.router.layer": "ffn_gate_inp",
        },
        permute=True,
    )


def _ministral_derived(config: Config) -> Config:
    if config.get("rope_parameters") or config["text_model_type"] != "ministral3":
        return {}
    yarn = {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16_384,
    }
    return {"rope_parameters": yarn | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}}


def _ministral_metadata(config: Config) -> dict[str, Any]:
    rope = config.get("rope_parameters") or {}
    growth = float(rope.get("llama_4_scaling_beta") or 0)
    keys = {
        "rope.scaling.original_context_length": rope.get("original_max_position_embeddings")
        or config["max_position_embeddings"],
        "attention.temperature_scale": growth,
        "rope.scaling_beta": growth,  # Ollama's own engine reads this one, and the two for mscale.
    }
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        keys |= {f"rope.scaling.{key}": 1.0 for key in ("yarn_log_multiplier", "mscale", "mscale_all_dim")}
    return keys


def _lfm2_derived(config: Config) -> Config:
    layers = range(config.get("num_hidden_layers") or 0)
    attending = layers if config.get("full_attn_idxs") is None else config["full_attn_idxs"]
    return {
        "layer_types": config.get("layer_types")
        or ["full_attention" if n in attending else "conv" for n in layers],
        "intermediate_size": config.get("block_ff_dim") or config.get("intermediate_size"),
        "rms_norm_eps": config.get("norm_eps", 1e-5),
        "tie_word_embeddings": config.get("tie_embedding", config["tie_word_embeddings"]),
    }


def _lfm2_metadata(config: Config) -> dict[str, Any]:
    width = config["intermediate_size"]
    if config.get("block_auto_adjust_ff_dim"):
        width = 2 * width // 3
        if (multiplier := config["block_ffn_dim_multiplier"]) is not None:
            width = int(multiplier * width)
            width += -width % config["block_multiple_of"]
    return {
        "attention.head_count_kv": _key_heads(config),
        "shortconv.l_cache": config["conv_L_cache"],
        "feed_forward_length": width,
    }


LFM2_DEFAULTS = {
    "max_position_embeddings": 128_000,
    "num_key_value_heads": 8,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
}
LFM2 = Conversion(
    "lfm2",
    LFM2_DEFAULTS
    | {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1, "block_multiple_of": 256},
    derived=_lfm2_derived,
    metadata=_lfm2_metadata,
    required=lambda config: {"conv_bias": False},
    tensors={
        "operator_norm": "attn_norm",
        "self_attn.q_layernorm": "attn_q_norm",
        "self_attn.k_layernorm": "attn_k_norm",
        "self_attn.out_proj": "attn_output",
        "conv.in_proj": "shortconv.in_proj",
        "conv.conv": "shortconv.conv",
        "conv.out_proj": "shortconv.out_proj",
        "ffn_norm": "ffn_norm",
        "feed_forward.w1": "ffn_gate",
        "feed_forward.w3": "ffn_up",
        "feed_forward.w2": "ffn_down",
        "feed_forward.gate": "ffn_gate_inp",
        "feed_forward.expert_bias": "exp_probs_b.bias",
    },
    outside_layers={"embedding_norm.weight": "token_embd_norm.weight"},
    ropes=("default",),
    tokenizer_names={"llama-bpe": "lfm2"},
    shown_tokens=("<|tool_call_start|>", "<|tool_call_end|>"),
)


def _qwen3_vl_metadata(config: Config) -> dict[str, Any]:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return {
        "rope.dimension_sections": [*rope.get("mrope_section", [24, 20, 20]), 0][:4],
        "n_deepstack_layers": len(config.get("vision_config", {}).get("deepstack_visual_indexes", ())),
    }


def _qwen35_derived(config: Config) -> Config:
    kinds = config.get("layer_types") or ()
    period = kinds.index("full_attention") + 1 if "full_attention" in kinds else None
    return {
        "attention_period": period or config.get("full_attention_interval", 4),
        "intermediate_size": config.get("intermediate_size") or config.get("moe_intermediate_size"),
    }


def _qwen35_metadata(config: Config) -> dict[str, Any]:
    sections = (config.get("rope_parameters") or {}).get("mrope_section") or [11, 11, 10]
    return {
        "full_attention_interval": config["attention_period"],
        "rope.dimension_sections": [*sections, 0][:4],
        "rope.mrope_interleaved": True,  # For Ollama's own engine.
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
        "ssm.inner_size": config["linear_num_value_heads"] * config["linear_value_head_dim"],
        "ssm.state_size": config["linear_key_head_dim"],
        "ssm.time_step_rank": config["linear_num_value_heads"],
        "ssm.group_count": config["linear_num_key_heads"],
    }


QWEN35 = Conversion(
    "qwen35",
    {
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
    derived=_qwen35_derived,
    metadata=_qwen35_metadata,
    required=lambda config: {
        "layer_types": _every(config["attention_period"], config, "linear_attention", "full_attention"),
        "linear_value_head_dim": config["linear_key_head_dim"],
        "attention_bias": False,
    },
    tensors=DELTA_RULE_TENSORS
    | {
        "mlp.gate": "ffn_gate_inp",
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
        **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    },
    partial_rope=True,
)


def _gemma4_derived(config: Config) -> Config:
    """Layers with full attention have heads of their own, which transformers saves in two ways."""
    kinds = config.get("layer_types") or _every(6, config, "sliding_attention", "full_attention")
    full = {"head_dim": config.get("global_head_dim", 512)}
    if config.get("attention_k_eq_v"):
        full["num_key_value_heads"] = config.get("num_global_key_value_heads")
    if "per_layer_config" in config:
        by_layer = {int(layer): own for layer, own in (config["per_layer_config"] or {}).items()}
        full = by_layer.get(len(kinds) - 1, {})
    return {
        "layer_types": [*kinds[:-1], "full_attention"],
        "full_head_dim": full.get("head_dim") or config["head_dim"],
        "full_key_heads": full.get("num_key_value_heads") or config["num_key_value_heads"],
        "rope_parameters": config.get("rope_parameters")
        or {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    }


def _gemma4_metadata(config: Config) -> dict[str, Any]:
    sliding = [kind == "sliding_attention" for kind in config["layer_types"]]
    shared, width = config["num_kv_shared_layers"], config["intermediate_size"]
    keys = {
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": sliding,
        "attention.shared_kv_layers": shared,
        "attention.head_count_kv": [
            config["num_key_value_heads" if own else "full_key_heads"] for own in sliding
        ],
        "attention.key_length": config["full_head_dim"],
        "attention.value_length": config["full_head_dim"],
        "attention.key_length_swa": config["head_dim"],
        "attention.value_length_swa": config["head_dim"],
        "rope.dimension_count_swa": config["head_dim"],
        "embedding_length_per_layer_input": config.get("hidden_size_per_layer_input") or 0,
        "final_logit_softcapping": float(config.get("final_logit_softcapping") or 0),
    }
    if config.get("use_double_wide_mlp"):
        keys["feed_forward_length"] = [width] * (len(sliding) - shared) + [2 * width] * shared
    return keys | (_expert_counts(config) if config.get("enable_moe_block") else {})


def _gemma4_required(config: Config) -> Config:
    kinds = list(config["layer_types"])
    if shared := config["num_kv_shared_layers"]:  # llama.cpp takes shared keys from the two layers before.
        kinds[-shared - 2 : -shared] = ["sliding_attention", "full_attention"]
    return {
        "layer_types": kinds,
        "hidden_act": config.get("hidden_act"),
        "hidden_activation": "gelu_pytorch_tanh",
        "attention_bias": False,
        "use_bidirectional_attention": "vision",
    }


GEMMA4_DEFAULTS = {
    "tie_word_embeddings": True,
    "head_dim": 256,
    "num_key_value_heads": 4,
    "num_kv_shared_layers": 0,
    "rope_local_base_freq": 10_000,
}
GEMMA4 = Conversion(
    "gemma4",
    GEMMA4_DEFAULTS
    | {"max_position_embeddings": 131_072, "sliding_window": 512, "hidden_size_per_layer_input": 256},
    derived=_gemma4_derived,
    metadata=_gemma4_metadata,
    required=_gemma4_required,
    tensors=GEMMA_NORMS
    | HEAD_NORMS
    | {
        "layer_scalar": "layer_output_scale.weight",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
    },
    outside_layers={
        "embed_tokens_per_layer.weight": "per_layer_token_embd.weight",
        "per_layer_model_projection.weight": "per_layer_model_proj.weight",
        "per_layer_projection_norm.weight": "per_layer_proj_norm.weight",
    },
    ropes=("proportional",),
    partial_rope=True,
    sliding_rope=True,
    tokenizer_names={"llama": "gemma4"},
    shown_tokens=("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>'),
)

# By the `model_type` of the text model.
FAMILIES = {
    "llama": Family(
        aliases=("idefics3", "smolvlm"),
        auto_class="AutoModelForImageTextToText",
        wrapper_ties=False,
        fused_prefix="Llama",
        plain_attention=True,
        gguf=Conversion(
            "llama",
            {"max_position_embeddings": 2048},
            required=lambda config: {"text_model_type": "llama"} if "vision_config" in config else {},
            permute=True,
            ropes=LLAMA_ROPES,
        ),
    ),
    "mistral": Family(
        fused_prefix="Mistral",
        plain_attention=True,
        gguf=Conversion(
            "llama",
            {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096},
            permute=True,
            ropes=LLAMA_ROPES,
            ignores_window=True,
        ),
    ),
    "ministral3": Family(
        aliases=("mistral3",),
        auto_class="AutoModelForImageTextToText",
        fused_prefix="Ministral3",
        gguf=Conversion(
            "mistral3",
            {
                "max_position_embeddings": 262_144,
                "num_key_value_heads": 8,
                "head_dim": 128,
                "rms_norm_eps": 1e-5,
            },
            derived=_ministral_derived,
            metadata=_ministral_metadata,
            # Mistral Small 3 has a plain Mistral under the same vision wrapper.
            required=lambda config: (
                {} if config["text_model_type"] == "mistral" else {"text_model_type": "ministral3"}
            ),
            permute=True,
            yarn={"mscale": 1, "mscale_all_dim": 1},
            ignores_window=True,
            shown_tokens=("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
        ),
    ),
    "lfm2": Family(
        aliases=("lfm2_vl",),
        auto_class="AutoModelForImageTextToText",
        mixer="ShortConv",
        fused_prefix="Lfm2",
        gguf=LFM2,
    ),
    "lfm2_moe": Family(
        mixer="ShortConv",
        fused_prefix="Lfm2Moe",
        gguf=replace(
            LFM2,
            architecture="lfm2moe",
            defaults=LFM2_DEFAULTS
            | {
                "num_dense_layers": 2,
                "num_experts": 32,
                "num_experts_per_tok": 4,
                "moe_intermediate_size": 1792,
            },
            metadata=lambda config: (
                _lfm2_metadata(config | {"block_auto_adjust_ff_dim": False})
                | _expert_counts(config)
                | {
                    "leading_dense_block_count": config["num_dense_layers"],
                    "expert_gating_func": 2,
                }  # Sigmoid.
            ),
            required=lambda config: {
                "conv_bias": False,
                "use_expert_bias": True,
                "norm_topk_prob": True,
                "routed_scaling_factor": 1,
            },
        ),
    ),
    "smollm3": Family(
        fused_prefix="SmolLM3",
        plain_attention=True,
        gguf=Conversion(
            "smollm3",
            {
                "max_position_embeddings": 32_768,
                "num_key_value_heads": 4,
                "rope_theta": 2e6,
                "tie_word_embeddings": True,
            },
            required=lambda config: {
                "no_rope_layers": _every(4, config, 1, 0),
                "no_rope_layer_interval": 4,
                "attention_bias": False,
                "mlp_bias": False,
            },
            permute=True,
        ),
    ),
    "qwen2": Family(
        fused_prefix="Qwen2",
        plain_attention=True,
        gguf=Conversion("qwen2", {"max_position_embeddings": 32_768, "num_key_value_heads": 32}),
    ),
    "qwen3": Family(
        fused_prefix="Qwen3",
        plain_attention=True,
        gguf=Conversion(
            "qwen3",
            {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "head_dim": 128},
            required=lambda config: {"attention_bias": False},
            tensors=HEAD_NORMS,
        ),
    ),
    "qwen3_vl_text": Family(
        aliases=("qwen3_vl",),
        auto_class="AutoModelForImageTextToText",
        wrapper_ties=False,
        fused_prefix="Qwen3VLText",
        plain_attention=True,
        gguf=Conversion(
            "qwen3vl",
            {
                "max_position_embeddings": 128_000,
                "num_key_value_heads": 32,
                "head_dim": 128,
                "rope_theta": 5e5,
            },
            metadata=_qwen3_vl_metadata,
            required=lambda config: {"attention_bias": False},
            tensors=HEAD_NORMS,
        ),
    ),
    "qwen3_moe": Family(
        fused_prefix="Qwen3Moe",
        plain_attention=True,
        in_fp16="overflows",
        gguf=Conversion(
            "qwen3moe",
            {
                "max_position_embeddings": 32_768,
                "num_key_value_heads": 4,
                "num_experts": 128,
                "num_experts_per_tok": 8,
                "moe_intermediate_size": 768,
                "norm_topk_prob": False,
            },
            metadata=_expert_counts,
            required=lambda config: {
                "attention_bias": False,
                "norm_topk_prob": True,
                "decoder_sparse_step": 1,
                "mlp_only_layers": [],
            },
            tensors=HEAD_NORMS | {"mlp.gate": "ffn_gate_inp"},
        ),
    ),
    "qwen3_5_text": Family(
        aliases=("qwen3_5",),
        mixer="GatedDeltaNet",
        fused_prefix="Qwen3_5",
        norm_offset=1,
        in_fp16="widened",
        gguf=QWEN35,
    ),
    "qwen3_5_moe_text": Family(
        aliases=("qwen3_5_moe",),
        mixer="GatedDeltaNet",
        fused_prefix="Qwen3_5Moe",
        norm_offset=1,
        in_fp16="overflows",
        gguf=replace(
            QWEN35,
            architecture="qwen35moe",
            defaults=QWEN35.defaults
            | {"num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8}
            | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
            metadata=lambda config: (
                _qwen35_metadata(config)
                | _expert_counts(config)
                | {"expert_shared_feed_forward_length": config["shared_expert_intermediate_size"]}
            ),
        ),
    ),
    "gemma2": Family(
        fused_prefix="Gemma2",
        plain_attention=True,
        norm_offset=1,
        in_fp16="widened",
        gguf=Conversion(
            "gemma2",
            GEMMA_DEFAULTS
            | {"max_position_embeddings": 8192, "attn_logit_softcapping": 50, "final_logit_softcapping": 30},
            metadata=lambda config: {
                "attention.sliding_window": config["sliding_window"],
                # llama.cpp always caps, and a high cap changes nothing.
                "attn_logit_softcapping": float(config["attn_logit_softcapping"] or 1e4),
                "final_logit_softcapping": float(config["final_logit_softcapping"] or 1e4),
            },
            required=lambda config: _gemma_required(config, period=2, layers_of_27b=46),
            tensors=GEMMA_NORMS,
            ropes=("default",),
            always_tied=True,
        ),
    ),
    "gemma3_text": Family(
        aliases=("gemma3",),
        fused_prefix="Gemma3",
        plain_attention=True,
        norm_offset=1,
        in_fp16="widened",
        gguf=Conversion(
            "gemma3",
            GEMMA_DEFAULTS
            | {"max_position_embeddings": 131_072, "rope_theta": 1e6, "rope_local_base_freq": 10_000},
            metadata=lambda config: {
                "attention.sliding_window": config["sliding_window"],
                "final_logit_softcapping": float(config.get("final_logit_softcapping") or 0),
            },
            required=lambda config: _gemma_required(config, period=6, layers_of_27b=62),
            tensors=GEMMA_NORMS | HEAD_NORMS,
            ropes=("default", "linear"),
            sliding_rope=True,
        ),
    ),
    "gemma3n_text": Family(aliases=("gemma3n",), in_fp16="overflows"),
    "gemma4_text": Family(aliases=("gemma4",), fused_prefix="Gemma4Text", in_fp16="widened", gguf=GEMMA4),
    "gemma4_unified_text": Family(
        aliases=("gemma4_unified",),
        fused_prefix="Gemma4UnifiedText",
        in_fp16="widened",
        gguf=replace(
            GEMMA4, defaults=GEMMA4_DEFAULTS | {"max_position_embeddings": 262_144, "sliding_window": 1024}
        ),
    ),
    "gemma4_assistant": Family(aliases=("gemma4_unified_assistant",), in_fp16="overflows"),
    "gpt_oss": Family(in_fp16="overflows"),
    "phi3": Family(
        fused_prefix="Phi3",
        gguf=Conversion(
            "phi3",
            {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
            metadata=lambda config: {"attention.sliding_window": 0},  # Older releases of llama.cpp need it.
            tensors={"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"},
            ropes=("default", "longrope"),
            rope_aliases={"su": "longrope", "yarn": "longrope"},
            partial_rope=True,
            ignores_window=True,
        ),
    ),
    "granite": Family(
        fused_prefix="Granite",
        plain_attention=True,
        gguf=Conversion("granite", GRANITE_DEFAULTS, metadata=_granite_metadata, permute=True),
    ),
    # Granite 4's class also covers Mamba and experts. Without them it is plain Granite under other names.
    "granitemoehybrid": Family(
        mixer="MambaLayer",
        fused_prefix="GraniteMoeHybrid",
        older_layer_types={"linear_attention": "mamba", "full_attention": "attention"},
        gguf=Conversion(
            "granite",
            GRANITE_DEFAULTS
            | {"num_local_experts": 8, "num_experts_per_tok": 2, "shared_intermediate_size": 1024}
            | {
                "mamba_n_heads": 128,
                "mamba_n_groups": 1,
                "mamba_d_state": 256,
                "mamba_d_conv": 4,
                "mamba_expand": 2,
            },
            derived=lambda config: {
                "layer_types": config.get("layer_types")
                or ["linear_attention"] * config["num_hidden_layers"],
                "position_embedding_type": config.get("position_embedding_type") or "nope",
            },
            variant=_granite_hybrid,
            metadata=lambda config: (
                _granite_metadata(config) | {"feed_forward_length": config["shared_intermediate_size"]}
            ),
            required=lambda config: {"num_local_experts": 0, "position_embedding_type": "rope"},
            tensors={"shared_mlp.input_linear": "ffn_gate+ffn_up", "shared_mlp.output_linear": "ffn_down"},
            permute=True,
        ),
    ),
}
