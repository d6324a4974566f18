import json
from dataclasses import replace

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from tests.images import seeing
from tests.tiny import tiny_model, tiny_tokenizer
from tests.worker.export.making import (
    IDS,
    Notes,
    gguf_logits,
    logits_of,
    provenance,
    relative_error,
    train_tiny,
)
from tests.worker.export.recent import RECENT
from tune_magics.base_models.families import FAMILIES, HEAD_NORMS, Conversion, Family, family_of
from tune_magics.worker.export.convert.blueprint import write_gguf
from tune_magics.worker.export.convert.builtin import convert
from tune_magics.worker.export.convert.config import (
    SIZES,
    export_blocker,
    read_config,
    rope_parameters,
)
from tune_magics.worker.export.job import export_ggufs
from tune_magics.worker.export.merged import export_merged
from tune_magics.worker.export.verify.recording import load_recording

TOLERANCE = 0.005
EXPORTED = [model_type for model_type, family in FAMILIES.items() if family.gguf]


def rope(kind="default", theta=500.0, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **more}}


LLAMA3 = rope(
    "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64
)
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 16}
GEMMA3 = GEMMA | {
    "num_hidden_layers": 6,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
GRANITE = rope() | {
    "attention_multiplier": 0.4,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
}
GRANITE4 = GRANITE | {
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "position_embedding_type": "rope",
    "shared_intermediate_size": 96,
    "tie_word_embeddings": True,
}
PHI4_MINI = {"original_max_position_embeddings": 256, "tie_word_embeddings": True} | rope(
    "longrope",
    partial_rotary_factor=0.75,
    short_factor=[1.0, 1.5, 2.0, 2.5, 3.0, 3.5],
    long_factor=[2.0, 4.0, 6.0, 8.0, 10.0, 12.0],
)

# Name: (model type, config, what the converter does for it).
MODELS = {
    "llama2": ("llama", rope("linear", factor=2.0), ["permute", "rope.freq_base", "rope.scaling.factor"]),
    "llama3": ("llama", LLAMA3 | {"tie_word_embeddings": True}, ["permute", "rope_freqs.weight"]),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}, ["permute"]),
    "mistral": ("mistral", rope() | {"head_dim": 32}, ["permute", "rope.freq_base"]),
    "smollm3": ("smollm3", rope() | {"num_hidden_layers": 5}, ["permute", "rope.freq_base"]),
    "qwen2": ("qwen2", rope(), ["permute", "rope.freq_base"]),
    "qwen2-yarn": (
        "qwen2",
        rope("yarn", factor=4.0, original_max_position_embeddings=512),
        ["rope.scaling.type"],
    ),
    "qwen3": ("qwen3", rope() | {"head_dim": 32}, ["permute", "rope.freq_base"]),
    "gemma2": (
        "gemma2",
        GEMMA | rope() | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
        ["norm_offset", "rope.freq_base", "attention.sliding_window", "attn_logit_softcapping"],
    ),
    "gemma3": ("gemma3_text", GEMMA3, ["norm_offset", "rope.freq_base_swa", "rope.scaling.factor"]),
    "phi3": ("phi3", rope(), ["rope.freq_base"]),
    "phi4-mini": ("phi3", PHI4_MINI, ["rope_factors_short.weight", "rope.scaling.attn_factor"]),
    "granite": ("granite", GRANITE, ["permute", "rope.freq_base", "attention.scale", "residual_scale"]),
    "granite4": ("granitemoehybrid", GRANITE4, ["permute", "rope.freq_base", "embedding_scale"]),
}


def train_family(folder, name, **options):
    model_type, config, _ = MODELS[name]
    model = tiny_model(model_type, **config)
    model.set_attn_implementation("eager")  # The others skip Gemma 2's cap on attention.
    return train_tiny(folder, model=model, **options)


def test_every_family_is_tested():
    tested = [family_of(entry[0]) for entry in (MODELS | RECENT).values()]
    tested += map(family_of, seeing.FAMILIES)  # In tests/images/test_families.py.
    assert all(FAMILIES[model_type] in tested for model_type in EXPORTED)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_f16_matches_transformers_and_needs_each_step(name, tmp_path, monkeypatch):
    trained, model = train_family(tmp_path, name)
    wanted = logits_of(model)
    [file] = export_ggufs(trained, ["f16"], tmp_path, Notes())
    assert relative_error(gguf_logits(tmp_path / file.name), wanted) < TOLERANCE
    assert file.verification.kl_divergence < 1e-4

    model_type, _, steps = MODELS[name]
    family = FAMILIES[model_type]
    broken = {
        "permute": replace(family, gguf=replace(family.gguf, permute=not family.gguf.permute)),
        "norm_offset": replace(family, norm_offset=0),
    }
    for step in steps:
        monkeypatch.setitem(FAMILIES, model_type, broken.get(step, family))
        plan = convert(trained, load_recording(trained.reference))
        plan.metadata.pop(f"{family.gguf.architecture}.{step}", None)
        write_gguf(
            replace(plan, tensors=[t for t in plan.tensors if t.name != step]), tmp_path / "x.gguf", "f16"
        )
        assert relative_error(gguf_logits(tmp_path / "x.gguf"), wanted) > 4 * TOLERANCE, step


def test_one_entry_exports_a_new_family(tmp_path, notes, monkeypatch):
    trained, model = train_tiny(tmp_path, "olmo2")
    assert "olmo2 architecture" in export_blocker(trained.base)
    norms = {"post_attention_layernorm": "post_attention_norm", "post_feedforward_layernorm": "post_ffw_norm"}
    monkeypatch.setitem(FAMILIES, "olmo2", Family(gguf=Conversion("olmo2", {}, tensors=HEAD_NORMS | norms)))
    [file] = export_ggufs(trained, ["f16"], tmp_path, notes)
    assert relative_error(gguf_logits(tmp_path / file.name), logits_of(model)) < TOLERANCE


def test_long_context_factors_are_used_and_announced(tmp_path, notes):
    trained, model = train_family(tmp_path, "phi4-mini")
    [file] = export_ggufs(trained, ["f16"], tmp_path, notes)
    ids = IDS * 5
    assert relative_error(gguf_logits(tmp_path / file.name, ids, 512), logits_of(model, ids)) < TOLERANCE
    assert "above 256 tokens" in notes.notices[0]


def test_a_sliding_window_that_llama_cpp_ignores_is_announced(tmp_path, notes):
    trained, _ = train_tiny(tmp_path, "mistral", config={"sliding_window": 300})
    export_ggufs(replace(trained, provenance=provenance(context_length=300)), ["f16"], tmp_path, notes)
    assert not notes.notices
    export_ggufs(trained, ["f16"], tmp_path, notes)
    assert "past 300 tokens" in notes.notices[0]


@pytest.mark.slow
def test_gemma3_with_a_vision_tower_exports_its_text_model(tmp_path, notes):
    text = tiny_model("gemma3_text", **GEMMA3).config.to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision | {"image_size": 32})
    trained, model = train_tiny(
        tmp_path,
        model=AutoModelForCausalLM.from_config(config),
        lora={"target_modules": r".*language_model.*_proj"},
    )
    [file] = export_ggufs(trained, ["f16"], tmp_path, notes)
    assert relative_error(gguf_logits(tmp_path / file.name), logits_of(model)) < TOLERANCE
    export_merged(trained, tmp_path / "merged", notes)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged", dtype="float32")
    assert relative_error(logits_of(merged), logits_of(model)) < 0.05


def write_config(folder, **config):
    sizes = dict(zip(SIZES, (512, 1024, 12, 16), strict=True))
    (folder / "config.json").write_text(json.dumps(sizes | config))
    tiny_tokenizer().save_pretrained(folder)


OLD_STYLE = {"rope_theta": 777.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}


@pytest.mark.parametrize("model_type", EXPORTED)
@pytest.mark.parametrize("given", [{}, OLD_STYLE], ids=["silent", "transformers-4"])
def test_configs_are_read_as_transformers_reads_them(model_type, given, tmp_path):
    if model_type == "phi3":  # It knows no linear scaling.
        given = given and {"rope_theta": 777.0}
    if model_type.startswith(("gemma4", "ministral3")):  # They came after transformers 4.
        given = {}
    write_config(tmp_path, model_type=model_type, **given)
    ours, theirs = read_config(tmp_path), AutoConfig.from_pretrained(tmp_path).to_dict()
    for key in ours.keys() & theirs.keys() - {"rope_parameters"}:
        assert ours[key] == theirs[key] or theirs[key] is None, key
    ropes = theirs["rope_parameters"]
    if model_type == "ministral3":  # It repeats the type and the context, and spells out YaRN's defaults.
        ropes = {
            k: v
            for k, v in ropes.items()
            if k not in ("type", "max_position_embeddings", "beta_fast", "beta_slow")
        }
    for layer_type, wanted in (ropes if "full_attention" in ropes else {"full_attention": ropes}).items():
        assert wanted.items() <= rope_parameters(ours, layer_type).items()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "gpt2"}, "the gpt2 architecture"),
        ({"model_type": "llama", "quantization_config": {"bits": 4}}, "already quantized"),
        ({"model_type": "llama", "hidden_act": "relu"}, "hidden_act set to relu"),
        ({"model_type": "llama", "rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic rope scaling"),
        ({"model_type": "llama", "hidden_size": None}, "no hidden_size"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "use_sliding_window"),
        ({"model_type": "gemma2", "query_pre_attn_scalar": 100}, "query_pre_attn_scalar set to 100"),
        ({"model_type": "smollm3", "no_rope_layers": [1] * 12}, "its own no_rope_layers"),
        ({"model_type": "granitemoehybrid", "mamba_expand": 4}, "mamba_expand set to 4"),
        (
            {"model_type": "granitemoehybrid", **GRANITE4, "num_local_experts": 64},
            "num_local_experts set to 64",
        ),
        ({"model_type": "qwen3_moe"}, "norm_topk_prob set to False"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "mistral4"),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 3}, "its own layer_types"),
        ({"model_type": "qwen3_5_text", "layer_types": ["linear_attention"] * 12}, "its own layer_types"),
    ],
)
def test_blocker_names_the_cause(config, cause, tmp_path):
    write_config(tmp_path, **config)
    assert cause in export_blocker(tmp_path)


def test_blocker_needs_no_weights_and_never_raises(tmp_path):
    assert "config.json" in export_blocker(tmp_path)
    write_config(tmp_path, model_type="qwen3")
    assert export_blocker(tmp_path) is None
    (tmp_path / "pytorch_model.bin").touch()
    assert "safetensors" in export_blocker(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    assert "tokenizer.json" in export_blocker(tmp_path)
