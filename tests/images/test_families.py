"""Each family that sees, as a tiny model: against plain transformers, and in llama.cpp."""

import random
from types import SimpleNamespace

import pytest
import torch
import transformers
from peft import PeftModel
from PIL import Image as Pillow

import tune_magics
from tests.images.seeing import FAMILIES, SIZE, mixed_rows
from tune_magics.base_models.vision import image_format, placed
from tune_magics.records.images import Image
from tune_magics.store.runs import RunFolder
from tune_magics.worker.kernels import batching
from tune_magics.worker.vision.features import load_processor


def plain_inputs(base, family, run, messages, open_answer=False):
    """With transformers' own code for the template, the pixels and the placeholders."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=open_answer)
    images = [Pillow.open(part["image"]) for turn in messages for part in turn["content"] if "image" in part]
    token, *around = FAMILIES[family][1][:3]
    inputs, kind = {}, family.split()[0]
    if images:
        processor = transformers.AutoImageProcessor.from_pretrained(run.adapter_path, backend="pil")
        inputs = dict(
            processor(
                images=images,
                return_tensors="pt",
                **{"return_row_col_info": True} if kind == "idefics3" else {},
            )
        )
        whole = {"idefics3": "Idefics3", "gemma3": "Gemma3", "gemma4": "Gemma4"}.get(
            kind, "Qwen3VL"
        ) + "Processor"
        own = SimpleNamespace(
            image_token=token, boi_token=around[0], eoi_token=around[1], image_processor=processor,
            fake_image_token=around[0], global_image_tag=around[1], image_seq_len=16,
            full_image_sequence=f"\n\n{around[0]}{token * 16}{around[1]}\n\n",
        )  # fmt: skip
        first, *rest = text.split(around[0] if kind == "gemma3" else token)
        # Without torchvision, not every whole processor can be built.
        replace = getattr(transformers, whole).replace_image_token
        text = first + "".join(replace(own, inputs, number) + piece for number, piece in enumerate(rest))
    ids = tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
    for name in ("rows", "cols", "num_crops", "num_soft_tokens_per_image"):
        inputs.pop(name, None)
    if kind != "idefics3":
        types = (ids == tokenizer.convert_tokens_to_ids(token)).long()
        inputs["token_type_ids" if kind == "gemma3" else "mm_token_type_ids"] = types
    return inputs | {"input_ids": ids}


@torch.no_grad()
def plain_losses(model, base, family, run, messages):
    """Of each answer: the summed loss of its tokens, and their count."""
    stop = transformers.AutoTokenizer.from_pretrained(base).convert_tokens_to_ids(
        RunFolder(run.path).chat_format.stop_tokens[0]
    )
    for end in range(2, len(messages) + 1, 2):
        start = plain_inputs(base, family, run, messages[: end - 1], True)["input_ids"].shape[1]
        inputs = plain_inputs(base, family, run, messages[:end])
        ids = inputs["input_ids"][0]
        last = start + ids[start:].tolist().index(stop) + 1
        logits = model(**inputs, use_cache=False).logits[0, start - 1 : last - 1]
        yield float(torch.nn.functional.cross_entropy(logits, ids[start:last], reduction="sum")), last - start


@pytest.mark.parametrize("family", FAMILIES)
def test_training_and_scoring_equal_plain_transformers(family, seeing, train, tmp_path, monkeypatch):
    base, (data, rows) = seeing(family), mixed_rows(tmp_path / "data")
    options = {"model": base, "max_steps": 3, "lr": 3e-3, "image_size": SIZE}
    run = train(data, **options)
    history = RunFolder(run.path).history
    assert history.began.packed, history.notices
    plain = transformers.AutoModelForImageTextToText.from_pretrained(base)
    losses = [list(plain_losses(plain, base, family, run, row["messages"])) for row in rows]
    total, count = map(sum, zip(*(loss for row in losses for loss in row), strict=True))
    assert run.metrics[0]["loss"] == pytest.approx(total / count, rel=1e-5)

    scored = tune_magics.evaluate(run, data, metrics="loss,exact_match", forgetting=False, max_tokens=3)
    last = [row[-1][0] / row[-1][1] for row in losses]
    assert [row["base.loss"] for row in scored.rows] == pytest.approx(last, rel=1e-4)
    assert scored.metrics["loss"] < scored.metrics["base.loss"]

    monkeypatch.setattr(batching, "why_not_packable", lambda *_: "this test says so")
    padded = train(data, **options, fresh=True)
    assert not RunFolder(padded.path).history.began.packed
    assert [step["loss"] for step in padded.metrics] == pytest.approx(
        [step["loss"] for step in run.metrics], rel=1e-3
    )


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "gemma4 that looks ahead", "qwen3_vl", "qwen3_5"])
def test_the_gguf_sees_what_the_run_sees(family, seeing, train, tmp_path):
    data, _ = mixed_rows(tmp_path / "data")
    run = train(data, model=seeing(family), max_steps=2, image_size=SIZE)
    export = tune_magics.export(run, quant="f16", merged=family == "qwen3_vl", lora=family == "idefics3")
    found = export.verification
    assert (found.rows, found.prompt_ids_match) == (5, True)
    assert found.kl_divergence < 2e-4
    assert export.modelfile.read_text().startswith(
        f"FROM ./{export.path.name}\nFROM ./{export.mmproj.name}\n"
    )

    options = {"metrics": "loss", "base": False, "forgetting": False}
    own, exported = (tune_magics.evaluate(target, data, **options).rows for target in (run, export))
    assert [row["loss"] for row in exported] == pytest.approx([row["loss"] for row in own], rel=5e-3)


@pytest.mark.parametrize("family", ["idefics3", "gemma4", "qwen3_vl"])
def test_tokens_are_counted_as_the_processor_makes_them(family, seeing):
    chance, config = random.Random(0), transformers.AutoConfig.from_pretrained(seeing(family))
    for _ in range(25):
        width = chance.randint(4, 300)
        size = width, chance.choice([width, chance.randint(4, 300), max(width // 100, 2)])
        form = image_format(config, family, chance.choice([64, 100, 160]))
        made = load_processor(seeing(family), form)(images=[Pillow.new("RGB", size)], return_tensors="pt")
        if family == "idefics3":
            count = 16 * made["pixel_values"].shape[1]
        else:
            count = (
                made["num_soft_tokens_per_image"][0]
                if family == "gemma4"
                else made["image_grid_thw"].prod() // 4
            )
        assert placed(form, Image("", *size)).tokens == count, (size, form)


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "gemma4", "qwen3_vl", "qwen3_5"])
def test_qlora_learns_from_the_same_features(family, seeing, train, tmp_path):
    data, _ = mixed_rows(tmp_path / "data")
    run = train(data, model=seeing(family), tuning="qlora", max_steps=4, lr=1e-2, image_size=SIZE, probes=[])
    assert run.metrics[-1]["loss"] < run.metrics[0]["loss"] - 0.1
    assert len(list(RunFolder(run.path).features.iterdir())) == 3


def test_the_adapter_is_plain_peft_and_leaves_the_tower_alone(seeing, train, tmp_path):
    data, rows = mixed_rows(tmp_path / "data")
    run = train(data, model=(base := seeing("idefics3")), max_steps=3, lr=1e-2, image_size=SIZE)
    plain = PeftModel.from_pretrained(
        transformers.AutoModelForImageTextToText.from_pretrained(base), run.adapter_path
    )
    assert all("text_model" in name for name, _ in plain.named_parameters() if "lora_" in name)
    [(loss, count)] = plain_losses(plain, base, "idefics3", run, rows[0]["messages"])
    scored = tune_magics.evaluate(run, data, metrics="loss", base=False, forgetting=False)
    assert scored.rows[0]["loss"] == pytest.approx(loss / count, rel=1e-4)
