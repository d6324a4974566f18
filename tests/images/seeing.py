"""Tiny random models that see, and pictures to show them."""

import json

import numpy as np
import torch
import transformers
from PIL import Image

from tests.tiny import tiny_model, tiny_tokenizer

QWEN = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
QWEN_TOWER = {"patch_size": 4, "intermediate_size": 32, "num_position_embeddings": 16}
GEMMA4 = ("gemma4", ["<|image|>", "<|image>", "<image|>"], "Gemma4", {"max_soft_tokens": 70, "patch_size": 4})
QWEN_PIXELS = {"patch_size": 4, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
# By model type: the template, the tokens for images, and the image processor with its settings.
FAMILIES = {
    "idefics3": (
        "smolvlm",
        # llama.cpp looks the blank line up as one token.
        ["<image>", "<fake_token_around_image>", "<global-img>", *TILES, "\n\n"],
        "Idefics3",
        {"max_image_size": {"longest_edge": 32}},
    ),
    "gemma3": (
        "gemma3",
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "Gemma3",
        {"size": {"height": 32, "width": 32}},
    ),
    "gemma4": GEMMA4,
    "gemma4 that looks ahead": GEMMA4,
    "qwen3_vl": ("qwen3_vl", QWEN, "Qwen2VL", QWEN_PIXELS),
    "qwen3_5": ("qwen3_5_nothink", QWEN, "Qwen2VL", QWEN_PIXELS),
}
SIZE = 64


def save_seeing(folder, family):
    template, special, processor, pixels = FAMILIES[family]
    model_type, tokenizer = family.split()[0], tiny_tokenizer(template, special)
    image, start, end = tokenizer.convert_tokens_to_ids(special[:3])
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
    qwen = {"outer": {"vision_start_token_id": start, "vision_end_token_id": end}, "tower": QWEN_TOWER}
    own = {
        "idefics3": {"outer": {"scale_factor": 2}},
        "gemma3": {
            "outer": {"mm_tokens_per_image": 16, "image_token_index": image},
            "num_hidden_layers": 6,
            "sliding_window": 24,
            "head_dim": 16,
            "query_pre_attn_scalar": 16,
        },
        "gemma4": {
            "tower": {"patch_size": 4, "position_embedding_size": 128, "use_clipped_linears": True},
            "use_bidirectional_attention": "vision" if " " in family else None,
        },
        "qwen3_vl": qwen | {"head_dim": 16, "rope_parameters": rope | {"mrope_section": [3, 3, 2]}},
        "qwen3_5": qwen
        | {"rope_parameters": rope | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}},
    }[model_type]
    own["outer"] = own.get("outer", {}) | ({} if model_type == "gemma3" else {"image_token_id": image})
    model = tiny_model(model_type, tokenizer, **own)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim > 1 and not any(
                part in name for part in ("language_model", "text_model", "lm_head")
            ):
                # Some start at zero, and the rest are too small for a mistake to show.
                weight.normal_(std=0.15)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    getattr(transformers, f"{processor}ImageProcessorPil")(**pixels).save_pretrained(folder)
    return folder


def picture(colour, size=(48, 36), seed=0):
    """Noise around one colour."""
    noise = np.random.default_rng(seed).integers(-60, 60, (size[1] // 6 + 1, size[0] // 6 + 1, 3))
    values = (np.array(Image.new("RGB", (1, 1), colour)) + noise).clip(0, 255).astype(np.uint8)
    return Image.fromarray(values).resize(size, Image.Resampling.BICUBIC)


def label_folder(folder, count=4):
    for colour in ("red", "blue"):
        (folder / colour).mkdir(parents=True)
        for number in range(count):
            picture(colour, (48, 36) if number % 2 else (30, 70), number).save(
                folder / colour / f"{number}.png"
            )
    return folder


def mixed_rows(folder):
    """One image, two, the same one under another question, none, and an image in a later turn."""
    folder.mkdir(exist_ok=True)
    for name, size in {"red": (48, 36), "blue": (20, 70), "green": (200, 150)}.items():
        picture(name, size).save(folder / f"{name}.png")

    def chat(*turns):
        def content(said):
            parts = [
                {"type": "image", "image": part} if ".png" in part else {"type": "text", "text": part}
                for part in said
            ]
            return [
                part | {"image": str(folder / part["image"])} if "image" in part else part for part in parts
            ]

        return {
            "messages": [
                {"role": ("user", "assistant")[n % 2], "content": content(said)}
                for n, said in enumerate(turns)
            ]
        }

    rows = [
        chat(["red.png", "What is it?"], ["red"]),
        chat(["red.png", "What is the capital?"], ["Paris"]),
        chat(["Compare", "blue.png", "with", "green.png"], ["blue and green"]),
        chat(["What is the capital of France?"], ["Paris is the capital."]),
        chat(["Hello"], ["Hello."], ["green.png"], ["green"]),
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl", rows
