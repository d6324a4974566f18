"""The trained model as an ordinary transformers folder."""

import gc
import json
import math
import os
import shutil
from functools import partial
from pathlib import Path

from tune_magics.base_models.four_bit import is_four_bit_config
from tune_magics.bundle.card import weights_card
from tune_magics.errors import writing_to
from tune_magics.records.base import Reporter
from tune_magics.records.export import Agreement
from tune_magics.worker.export.convert.vocabulary import load_tokenizer
from tune_magics.worker.export.tensors import FLOAT_TYPES, model_tensors, read_json, to_16_bits
from tune_magics.worker.export.verify.verdict import recording_for, require_agreement
from tune_magics.worker.export.weights import EMBEDDING, HEAD, Weight, is_tied, trained_weights
from tune_magics.worker.export.workspace import TrainedModel, require_space, work_folder

SHARD_BYTES = 5_000_000_000
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
PROCESSOR_FILES = "*processor_config.json"
BASE_FILES = ("tokenizer.model", "vocab.json", "merges.txt", PROCESSOR_FILES)


def export_merged(model: TrainedModel, folder: Path, reporter: Reporter) -> Agreement | None:
    """16-bit safetensors with the config, tokenizer, chat template, card, licence and provenance."""
    with work_folder(folder) as staging:
        write_merged(model, staging, reporter)
        verified = _verify(model, staging, reporter)
        with writing_to(folder):
            for path in model.license_files:
                shutil.copyfile(path, staging / path.name)
            card = weights_card(
                model.provenance, model.chat_format, is_adapter=False, place=".", scores=model.scores
            )
            (staging / "README.md").write_bytes(card.encode())
            (staging / "provenance.json").write_bytes(model.provenance.model_dump_json(indent=1).encode())
            # config.json is removed first and moved in last, so a mix of old and new files never loads.
            for old in [folder / "config.json", *folder.glob("model*.safetensors*")]:
                old.unlink(missing_ok=True)
            for path in sorted(staging.iterdir(), key=lambda path: path.name == "config.json"):
                path.replace(folder / path.name)
    return verified


def _verify(model: TrainedModel, folder: Path, reporter: Reporter) -> Agreement | None:
    if not (recording := recording_for(model, "merged model", reporter)):
        return None
    progress = partial(reporter.phase, "Verifying the merged model")
    progress()
    from tune_magics.worker.export.verify.reference import measure_merged  # Only this needs torch.

    result = measure_merged(folder, recording, progress)
    if os.name == "nt":
        gc.collect()  # Windows cannot move a file that is still mapped.
    if result:
        require_agreement(result, "merged model", model, reporter)
    else:
        reporter.notice("The merged model is unverified, because it needs the base model's own Python code.")
    return result


def merged_bytes(model: TrainedModel) -> int:
    return sum(_size(Weight(tensor)) for tensor in model_tensors(model.source))


def write_merged(model: TrainedModel, folder: Path, reporter: Reporter, dtype: str | None = None) -> None:
    config = read_json(model.source / "config.json")
    tied, weights = is_tied(model.source), trained_weights(model)
    if is_four_bit_config(config):
        del config["quantization_config"]
    if EMBEDDING in weights:
        (config.get("text_config") or config)["vocab_size"] = weights[EMBEDDING].shape[0]
    if dtype is None:
        base = read_json(model.base / "config.json")
        dtype = "F16" if (base.get("dtype") or base.get("torch_dtype")) == "float16" else "BF16"
    for part in (config, config.get("text_config", {}), config.get("vision_config", {})):
        part.pop("torch_dtype", None)
        part.pop("_name_or_path", None)
        part["dtype"] = "float16" if dtype == "F16" else "bfloat16"
        if tied and HEAD in weights:
            part["tie_word_embeddings"] = False

    total = sum(map(_size, weights.values()))
    require_space(folder, total)
    shards: list[list[Weight]] = [[]]
    for weight in weights.values():
        if shards[-1] and sum(map(_size, shards[-1])) + _size(weight) > SHARD_BYTES:
            shards.append([])
        shards[-1].append(weight)

    with writing_to(folder):
        done, places = 0, {}
        for number, shard in enumerate(shards, 1):
            name = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else "model.safetensors"
            with (folder / name).open("wb") as file:
                file.write(_header(shard, dtype))
                for weight in shard:
                    reporter.phase("Merging the weights", done, total)
                    stored = weight.stored
                    if stored.dtype in FLOAT_TYPES:
                        file.writelines(
                            to_16_bits(rows, dtype, stored.name).tobytes() for rows in weight.chunks()
                        )
                    elif weight.change or weight.token_rows:
                        stored.rows()  # Raises: a quantized weight cannot take an adapter.
                    else:
                        file.write(stored.raw())
                    done += _size(weight)
                    places[stored.name] = name
        if shards[1:]:
            index = {"metadata": {"total_size": total}, "weight_map": places}
            _write_json(folder / "model.safetensors.index.json", index)
        _write_companions(model, folder)
        _write_json(folder / "config.json", config)


def _size(weight: Weight) -> int:
    return 2 * math.prod(weight.shape) if weight.stored.dtype in FLOAT_TYPES else weight.stored.size_bytes


def _header(shard: list[Weight], dtype: str) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for weight in shard:
        entries[weight.stored.name] = {
            "dtype": dtype if weight.stored.dtype in FLOAT_TYPES else weight.stored.dtype,
            "shape": weight.shape,
            "data_offsets": [offset, offset + _size(weight)],
        }
        offset += _size(weight)
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def restore_legacy_setting(base: Path, folder: Path) -> None:
    """transformers does not save `legacy`, although it decides where a SentencePiece tokenizer adds spaces."""
    original, saved = base / "tokenizer_config.json", folder / "tokenizer_config.json"
    if original.exists() and read_json(original).get("legacy"):
        _write_json(saved, read_json(saved) | {"legacy": True})


def _write_companions(model: TrainedModel, folder: Path) -> None:
    for source, patterns in ((model.base, BASE_FILES), (model.weights, (*TOKENIZER_FILES, PROCESSOR_FILES))):
        for path in (path for pattern in patterns for path in source.glob(pattern) if path.is_file()):
            shutil.copyfile(path, folder / path.name)
    (folder / "chat_template.jinja").write_bytes(model.chat_format.template.encode())

    restore_legacy_setting(model.base, folder)

    # Without the trained terminator here, `generate` would run on past the end of the answer.
    path = model.base / "generation_config.json"
    generation = read_json(path) if path.exists() else {}
    generation.pop("_from_model_config", None)
    stops = map(load_tokenizer(model.weights).token_to_id, model.chat_format.stop_tokens)
    generation["eos_token_id"] = [token for token in stops if token is not None]
    _write_json(folder / "generation_config.json", generation)


def _write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
