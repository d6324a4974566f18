"""Time three epochs on images beside TRL's SFTTrainer: `python benchmarks/image_speed.py`.

Both train LoRA of rank 16 on SmolVLM-256M's language model, on the same pictures at the same size, in the same number
format. Our time includes the images' features. Loading the model is left out on both sides.
"""

import argparse
import json
import os
import random
import tempfile
import time

import torch
from datasets import Dataset
from peft import LoraConfig
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import SFTConfig, SFTTrainer

import tune_magics
from tune_magics.store.runs import RunFolder

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION, EPOCHS, STEP_ROWS = "What is the price?", 3, 8


def priced(count: int) -> list[dict]:
    rows = []
    for cents in random.Random(0).sample(range(100, 1000), count):
        tag, price = Image.new("RGB", (640, 480), "white"), f"{cents / 100:.2f}"
        ImageDraw.Draw(tag).text((120, 160), price, "black", ImageFont.load_default(140))
        rows.append({"image": tag, "question": QUESTION, "answer": price})
    return rows


def ours(rows: list[dict], size: int) -> tuple[dict[str, float], str]:
    options = {"epochs": EPOCHS, "batch_size": STEP_ROWS, "image_size": size, "val": 0, "probes": []}
    run = tune_magics.train(rows, model=MODEL, background=True, **options)
    folder, features = RunFolder(run.path), 0.0
    while run.status == "running":
        before = time.monotonic()
        time.sleep(0.1)
        features += (time.monotonic() - before) * ("features" in folder.history.phase.label)
    return {"features": features, "steps": run.metrics[-1]["elapsed"]}, run.provenance["settings"][
        "precision"
    ]


def peer(rows: list[dict], size: int, precision: str, micro_batch: int, folder: str) -> float:
    processor = AutoProcessor.from_pretrained(MODEL, size={"longest_edge": size})
    model = AutoModelForImageTextToText.from_pretrained(
        MODEL, dtype={"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[precision]
    )
    chats = [
        {
            "images": [row["image"]],
            "prompt": [{"role": "user", "content": QUESTION}],
            "completion": [{"role": "assistant", "content": row["answer"]}],
        }
        for row in rows
    ]
    settings = SFTConfig(
        folder,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=STEP_ROWS // micro_batch,
        gradient_checkpointing=False,
        bf16=precision == "bf16",
        fp16=precision == "fp16",
        use_cpu=not torch.cuda.is_available(),
        max_length=None,
        save_strategy="no",
        report_to="none",
    )
    adapter = LoraConfig(r=16, lora_alpha=32, target_modules=r".*text_model.*_proj")
    trainer = SFTTrainer(
        model,
        settings,
        train_dataset=Dataset.from_list(chats),
        processing_class=processor,
        peft_config=adapter,
    )
    return trainer.train().metrics["train_runtime"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--images", type=int, default=8)
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument(
        "--micro-batches", nargs="+", type=int, default=(2, 8), help="those to try for the peer"
    )
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["TUNE_HOME"]:
        own, precision = ours(rows := priced(asked.images), asked.size)
        peers = {
            count: peer(rows, asked.size, precision, count, os.environ["TUNE_HOME"])
            for count in asked.micro_batches
        }
    times = min(peers.values()) / sum(own.values())
    print(json.dumps({"precision": precision, "ours": own, "peer": peers, "times_faster": times}))
