"""Tiny random models, with a real template of their family and a tokenizer trained on the spot."""

import copy
import importlib.util
import json
import shutil
from pathlib import Path

CORPUS = [
    "The ferry leaves the north pier at dawn, and fog often sits on the bay until noon.",
    "What is the capital of France? Paris is the capital. It's 12:45, and we've 3,456 tickets.",
    "You are a helpful assistant. system user assistant model tool\n\n  indented\ttext\n",
    "def add(a, b):\n    return a + b  # café, naïve, 日本語",
]

CHATML = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
LLAMA3 = ["<|begin_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|start_header_id|>", "<|end_header_id|>"]
GEMMA = ["<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>"]
PHI = ["<|endoftext|>", "<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]
MISTRAL = ["<s>", "</s>", "[INST]", "[/INST]", "[TOOL_CALLS]"]
MINISTRAL = [*MISTRAL, "[ARGS]", "[THINK]", "[/THINK]"] + [
    f"[{slash}{name}]" for name in ("SYSTEM_PROMPT", "AVAILABLE_TOOLS", "TOOL_RESULTS") for slash in ("", "/")
]
LFM2 = ["<|startoftext|>", *CHATML, "<|tool_call_start|>", "<|tool_call_end|>"]
GEMMA4 = ["<pad>", "<eos>", "<bos>", "<|think|>", '<|"|>'] + [
    token
    for name in ("turn", "channel", "tool", "tool_call", "tool_response")
    for token in (f"<|{name}>", f"<{name}|>")
]

# The patterns as the families' tokenizer.json files spell them.
LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
O200K_SPLIT = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN_SPLIT = O200K_SPLIT.replace("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "").replace("{1,3}", "")
QWEN2_SPLIT = LLAMA3_SPLIT.replace("{1,3}", "")
QWEN35_SPLIT = QWEN2_SPLIT.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")

# Template name in TRL's collection: (special tokens, BOS, EOS).
TOKENS = {
    "smollm2": (CHATML, None, "<|im_end|>"),
    "qwen2_5": (CHATML, None, "<|im_end|>"),
    "qwen3": (CHATML, None, "<|im_end|>"),
    "llama3": (LLAMA3, "<|begin_of_text|>", "<|eot_id|>"),
    "llama3_1": (LLAMA3, "<|begin_of_text|>", "<|eot_id|>"),
    "llama3_2": (LLAMA3, "<|begin_of_text|>", "<|eot_id|>"),
    "gemma": (GEMMA, "<bos>", "<eos>"),
    "qwen3_vl": (CHATML, None, "<|im_end|>"),
    "smolvlm": (["<|im_start|>", "<end_of_utterance>"], None, "<end_of_utterance>"),
    "gemma3": (GEMMA, "<bos>", "<eos>"),
    "phi3_5": (PHI, None, "<|endoftext|>"),
    "phi4_mini": (PHI, None, "<|endoftext|>"),
    "mistral": (MISTRAL, "<s>", "</s>"),
    "mistral_v2": (MISTRAL, "<s>", "</s>"),
    "mistral_v3": (MISTRAL, "<s>", "</s>"),
    "mistral_medium_3_5": (MINISTRAL, "<s>", "</s>"),
    **dict.fromkeys(("qwen3_5_think", "qwen3_5_nothink"), (CHATML, None, "<|im_end|>")),
    **dict.fromkeys(("lfm2", "lfm2_v2", "lfm2_2_5_v4"), (LFM2, "<|startoftext|>", "<|im_end|>")),
    **dict.fromkeys(("gemma4", "gemma4_v5", "gemma4_v10"), (GEMMA4, "<bos>", "<eos>")),
    None: (["<s>", "</s>"], "<s>", "</s>"),
}
# By the start of a template's name. The others split as GPT-2 does.
SPLITS = {"mistral_medium": TEKKEN_SPLIT, "qwen3_5": QWEN35_SPLIT, "lfm2": LLAMA3_SPLIT}

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
CONVOLUTIONS = {"layer_types": ["conv", "full_attention"]}
DELTA_RULE = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 16}
GEMMA4_LAYERS = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 16,
    "final_logit_softcapping": 3.0,
    "pad_token_id": 0,
}
# What a family needs, beyond the common sizes, to be tiny and still have each of its kinds of layers.
SETTINGS = {
    "ministral3": {"head_dim": 16},
    "lfm2": CONVOLUTIONS | {"block_multiple_of": 32},
    "lfm2_moe": CONVOLUTIONS | EXPERTS | {"num_dense_layers": 1},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True},
    "qwen3_5_text": DELTA_RULE,
    "qwen3_5_moe_text": DELTA_RULE | EXPERTS | {"shared_expert_intermediate_size": 32},
    "gemma4_text": GEMMA4_LAYERS
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": None},
    "gemma4_unified_text": GEMMA4_LAYERS,
    "granitemoehybrid": MAMBA
    | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 96}
    | {"num_local_experts": 0, "num_experts_per_tok": 0},
    "bamba": MAMBA | {"attn_layer_indices": [1]},  # A hybrid without an entry in FAMILIES.
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
# The model type of a checkpoint with a vision tower: that of its text model, and the tower's settings.
WITH_VISION = {
    "mistral3": ("ministral3", TOWER | {"model_type": "pixtral", "head_dim": 8}),
    "gemma4": (
        "gemma4_text",
        TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
    ),
    "qwen3_5": ("qwen3_5_text", {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 64}),
    "gemma4_unified": (
        "gemma4_unified_text",
        {"mm_embed_dim": 16, "mm_posemb_size": 16, "output_proj_dims": 16},
    ),
    "gemma3": ("gemma3_text", TOWER | {"image_size": 32, "patch_size": 4, "intermediate_size": 32}),
    "idefics3": ("llama", TOWER | {"image_size": 32, "patch_size": 4, "intermediate_size": 32}),
    "qwen3_vl": (
        "qwen3_vl_text",
        {
            "depth": 2,
            "hidden_size": 16,
            "num_heads": 2,
            "out_hidden_size": 64,
            "deepstack_visual_indexes": [0],
        },
    ),
    "lfm2_vl": ("lfm2", TOWER | {"model_type": "siglip2_vision_model"}),
}


def trl_template(name):
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    return (folder / f"{name}.jinja").read_text(encoding="utf-8")


def tiny_tokenizer(template="smollm2", extra_special=()):
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    special, bos, eos = TOKENS[template]
    if special is GEMMA4:
        return _gemma4_tokenizer(template, extra_special)
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if split := next((SPLITS[start] for start in SPLITS if (template or "").startswith(start)), None):
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        core.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(Regex(split), "isolated"), to_bytes]
        )
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=384,
        special_tokens=[*special, *extra_special],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(CORPUS, trainer)
    if bos:
        core.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, core.token_to_id(bos))]
        )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token=bos, eos_token=eos)
    tokenizer.chat_template = template and trl_template(template)
    return tokenizer


def _gemma4_tokenizer(template, extra_special=(), corpus=CORPUS):
    """SentencePiece's tokens under BPE. As in the real one, no merge joins a line break to other text."""
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
    from transformers import GemmaTokenizer

    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+|▁*[^▁\n]+"), "isolated")
    first = [*GEMMA4, *extra_special, "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=512, special_tokens=first, show_progress=False)
    core.train_from_iterator([text.replace(" ", "▁") for text in corpus], trainer)
    trained = json.loads(core.to_str())["model"]
    tokenizer = GemmaTokenizer(trained["vocab"], [tuple(pair) for pair in trained["merges"]])
    tokenizer.add_tokens([*GEMMA4, *extra_special], special_tokens=True)
    tokenizer.chat_template = trl_template(template)
    return tokenizer


def tiny_model(model_type="llama", tokenizer=None, outer=None, tower=None, **settings):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    tokenizer = tokenizer or tiny_tokenizer()
    defaults = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "initializer_range": 0.1,  # Large enough for attention, and so any mistake in it, to show.
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,
    }
    text_type, vision = WITH_VISION.get(model_type, (model_type, None))
    settings = defaults | SETTINGS.get(text_type, {}) | settings
    if "vocab_size_per_layer_input" in settings:
        settings["vocab_size_per_layer_input"] = settings["vocab_size"]
    config = AutoConfig.for_model(text_type, **copy.deepcopy(settings))
    torch.manual_seed(0)
    if not vision:
        return AutoModelForCausalLM.from_config(config)
    whole = {
        "text_config": config,
        "vision_config": vision | (tower or {}),
        "tie_word_embeddings": getattr(config, "tie_word_embeddings", False),
    }
    return AutoModelForImageTextToText.from_config(AutoConfig.for_model(model_type, **whole | (outer or {})))


def save_tiny(folder, model_type="llama", template="smollm2", **settings):
    tokenizer = tiny_tokenizer(template)
    tiny_model(model_type, tokenizer, **settings).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def stand_in_pack(folder, model, names):
    """A pack in which one small model goes by each of these hub ids."""
    from tune_magics.base_models.packs import MANIFEST, PackedModel, PackManifest

    for name in names:
        shutil.copytree(model, folder / "models" / name)
    packed = PackedModel(
        revision="0" * 40, sizes={file.name: file.stat().st_size for file in model.iterdir()}
    )
    (folder / MANIFEST).write_text(PackManifest(models=dict.fromkeys(names, packed)).model_dump_json())
    return folder
