"""The import job: check an outside adapter or model, and write it down as a run of no steps."""

import json
import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, load_peft_weights
from safetensors.torch import save_file

from tune_magics.base_models.download import adapter_folder, model_folder
from tune_magics.base_models.four_bit import is_four_bit
from tune_magics.base_models.hub import ADAPTER_CONFIG
from tune_magics.base_models.licenses import card_license, license_files
from tune_magics.errors import TuneError, writing_to
from tune_magics.planning.defaults import choose_precision
from tune_magics.records.base import Reporter
from tune_magics.records.events import Ended, Planned, Saved, Started
from tune_magics.records.examples import Located, is_bare_prompt, keep_images, per_answer, read_examples
from tune_magics.records.jobs import ImportRequest, TrainRequest
from tune_magics.records.models import ChatFormat, ImageFormat, ModelRef, ModelShape, TrainPlan, Tuning
from tune_magics.records.provenance import Origin, Provenance, now, versions_of
from tune_magics.records.resident import USUAL_CONTEXT
from tune_magics.store.events import EventWriter
from tune_magics.store.files import replacing
from tune_magics.store.folders import TokensFolder
from tune_magics.store.runs import RunFolder
from tune_magics.store.summaries import shareable
from tune_magics.worker import loading
from tune_magics.worker.export.merged import restore_legacy_setting
from tune_magics.worker.export.weights import PEFT_INTERNALS, plain_name
from tune_magics.worker.text.chat_format import QUESTION, build_chat_format
from tune_magics.worker.text.corpus import renderer_for
from tune_magics.worker.vocabulary import fit_embeddings

ADAPTER_WEIGHTS = "adapter_model.safetensors"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
LONGEST_ROW = 2048
GPU_SHARE = 0.8
"""Of the free memory, the most that 16-bit weights may take."""

TOWERS = re.compile(r"vision|visual|audio|multi_modal|connector")


def import_model(folder: TokensFolder, reporter: Reporter) -> None:
    request = cast(ImportRequest, folder.read_job())
    job, source = request.job, cast(ModelRef, request.job.imported)
    base = model_folder(job.model, reporter, weights=False)
    config = loading.load_config(base, job)
    shape = loading.shape_of(config, job.trust_remote_code)
    is_adapter = source != job.model
    own = adapter_folder(source, reporter) if is_adapter else base
    rows, notices = list(read_examples(folder.examples_file)), list(job.notices)

    reporter.phase("Reading the adapter" if is_adapter else "Reading the tokenizer")
    tokenizer = loading.load_tokenizer(own if any((own / n).exists() for n in TOKENIZER_FILES) else base, job)
    if (template := own / "chat_template.jinja").exists():
        tokenizer.chat_template = template.read_text(encoding="utf-8")
    if not tokenizer.chat_template:
        notices.append(
            f"{source.public_name} has no chat template, so a plain one is used. If it was trained on prompts of "
            "another form, put that template into its folder as chat_template.jinja."
        )
    images = loading.image_format_for(rows, config, job)
    if images and is_adapter and _changes_tower(own):
        raise TuneError(
            f"{source.public_name} also changes the vision tower, and here the tower stays as it is.",
            "Merge it with peft's merge_and_unload, and export the merged model's folder.",
        )
    chat_format = _chat_format(tokenizer, job, rows, images)
    tokenizer.chat_template = chat_format.template
    plan = _plan(job, base, shape, notices)

    # It appears in one rename, so a failed import leaves no run behind.
    with writing_to(request.run.parent), replacing(request.run) as scratch:
        run = RunFolder(scratch)
        run.weights.mkdir(parents=True)
        if is_adapter:
            notices += _copy_adapter(own, run.weights, config, job, tokenizer)
        tokenizer.save_pretrained(run.weights)
        restore_legacy_setting(base, run.weights)
        shutil.copyfile(folder.examples_file, run.sample_file)
        keep_images(run.sample_file)
        run.train_file.touch()
        run.val_file.touch()
        run.write_job(job)
        run.chat_format_file.write_text(chat_format.model_dump_json(indent=1), encoding="utf-8")
        provenance = _provenance(request, base, own, plan, shape)
        run.provenance_file.write_text(provenance.model_dump_json(indent=1), encoding="utf-8")
        with EventWriter(run.events_file) as events:
            events.write(Started(pid=os.getpid(), time=time.time()))
            for notice in notices:
                events.notice(notice)
            for event in (Planned(plan=plan), Saved(step=0), Ended(status="succeeded")):
                events.write(event)
        run.mark_unused()
        if request.run.exists():
            raise TuneError(f"Another call has just made {request.run.name}.", "Run this again.")


def _changes_tower(adapter: Path) -> bool:
    weights = load_peft_weights(str(adapter), device="cpu")
    return any(
        TOWERS.search(name) and "lora_A" not in name and weight.any() for name, weight in weights.items()
    )


def _chat_format(
    tokenizer: Any, job: TrainRequest, rows: list[Located], images: ImageFormat | None
) -> ChatFormat:
    """The user's answers say whether the model reasons. Without any, it does what its template does."""
    chats = [Located(line, file, per_answer(example)[0]) for line, file, example in rows]
    chat_format = renderer_for(tokenizer, chats, images=images).format
    if chat_format.thinking is None or (job.data and not all(is_bare_prompt(row.example) for row in rows)):
        return chat_format
    usual, thinking = (
        tokenizer.apply_chat_template([QUESTION], tokenize=False, add_generation_prompt=True, **options)
        for options in ({}, {"enable_thinking": True})
    )
    return (
        build_chat_format(tokenizer, chat_format.system, thinking=True, images=images)
        if usual == thinking
        else chat_format
    )


def _plan(job: TrainRequest, base: Path, shape: ModelShape, notices: list[str]) -> TrainPlan:
    """How the model is loaded: in 4 bits where it must be, or where it was trained so and a GPU can repeat that."""
    device = loading.detect_device()
    precision = choose_precision("auto", device, shape.model_type)
    tuning: Tuning = "dora" if job.settings.tuning == "dora" else "lora"
    on_gpu = device.kind == "cuda" and loading.has_bitsandbytes()
    if is_four_bit(base) or (on_gpu and job.settings.tuning == "qlora"):
        tuning = "qlora"
    elif on_gpu and shape.parameters * loading.DTYPES[precision].itemsize > GPU_SHARE * device.memory_bytes:
        tuning = "qlora"
        notices.append(
            f"{job.model.public_name} is too large for this GPU, so it is loaded in 4 bits, as in QLoRA. "
            "Exports are made from its 16-bit weights, and compared with the 4-bit model."
        )
    return TrainPlan(
        device=device,
        tuning=tuning,
        precision=precision,
        lr=0,
        steps=0,
        max_length=min(LONGEST_ROW, shape.context),
        token_budget=LONGEST_ROW,
        checkpointing=False,
        train_rows=0,
        val_rows=0,
    )


def _copy_adapter(
    source: Path, target: Path, model_config: Any, job: TrainRequest, tokenizer: Any
) -> list[str]:
    """Save it under the names that this transformers gives the layers. peft would silently skip any others."""
    name = cast(ModelRef, job.imported).public_name
    try:
        saved = load_peft_weights(str(source), device="cpu")
    except Exception as error:  # safetensors and pickle have no error in common.
        raise TuneError(
            f"Could not read the weights of the adapter {name}: {str(error)[:200]}",
            "Copy or download it again. If it came by git, run git lfs pull.",
        ) from None
    saved = {key: tensor.clone() for key, tensor in saved.items() if not PEFT_INTERNALS.search(key)}
    stored = json.loads((source / ADAPTER_CONFIG).read_bytes())
    stored |= {"base_model_name_or_path": job.model.name, "task_type": "CAUSAL_LM", "auto_mapping": None}
    stored["revision"] = None if job.model.local else job.model.revision
    (target / ADAPTER_CONFIG).write_text(json.dumps(stored, indent=2), encoding="utf-8")
    save_file(saved, target / ADAPTER_WEIGHTS, {"format": "pt"})

    def misfit(problem: str) -> TuneError:
        return TuneError(
            f"The adapter {name} does not fit {job.model.public_name}: {problem}.",
            f"Check that base_model_name_or_path in its {ADAPTER_CONFIG} is the model that it was trained on.",
        )

    with torch.device("meta"):
        auto_class = loading.auto_class(model_config.model_type)
        skeleton = auto_class.from_config(model_config, trust_remote_code=job.trust_remote_code)
        rows = len(skeleton.get_input_embeddings().weight)
        fit_embeddings(skeleton, target)
        grown_rows = len(skeleton.get_input_embeddings().weight)
        try:
            adapted = get_peft_model(skeleton, LoraConfig.from_pretrained(target), low_cpu_mem_usage=True)
        except (ValueError, IndexError) as error:
            raise misfit(str(error)[:200].rstrip(".")) from None
    needed = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    places = {plain_name(key): (key, value.shape) for key, value in (adapted.state_dict() | needed).items()}
    places |= {key: (key, value.shape) for key, value in needed.items()}  # Two on experts share a plain name.
    renamed, towers = {}, False
    for key, tensor in saved.items():
        place, shape = places.get(key) or places.get(plain_name(key), (None, None))
        if place is None and key.endswith("lm_head.token_adapter.trainable_tokens_delta"):
            continue  # A tied head's copy of the embedding's rows.
        if place is None and TOWERS.search(key):
            towers = True
        elif place is None:
            raise misfit(f"the model has no {plain_name(key)}")
        elif shape != tensor.shape:
            raise misfit(
                f"its {plain_name(key)} is {tuple(tensor.shape)}, where {tuple(shape or ())} is needed"
            )
        else:
            renamed[place] = tensor
    if missing := [key for key in needed if key not in renamed and not TOWERS.search(key)]:
        raise misfit(f"its file lacks {plain_name(missing[0])}")
    save_file(renamed, target / ADAPTER_WEIGHTS, {"format": "pt"})
    with suppress(OSError):  # safetensors makes its files private. Some mounted drives have no modes to set.
        shutil.copymode(target / ADAPTER_CONFIG, target / ADAPTER_WEIGHTS)

    if grown_rows > max(rows, len(tokenizer)) and not any((source / n).exists() for n in TOKENIZER_FILES):
        raise TuneError(
            f"The adapter {name} adds tokens to its model, but the tokenizer that knows them is not beside it.",
            "Save that tokenizer into the adapter's folder, with save_pretrained.",
        )
    return ["The adapter also changes layers for images or sound, which are left out."] * towers


def _provenance(
    request: ImportRequest, base: Path, own: Path, plan: TrainPlan, shape: ModelShape
) -> Provenance:
    job, source = request.job, cast(ModelRef, request.job.imported)
    is_adapter, card = source != job.model, card_license(base)
    # What tune-magics exported or published carries its history, and with it the data's classification.
    root = _earlier(base)
    earlier = _earlier(own) or root
    settings: dict[str, str] = {"tuning": plan.tuning, "precision": plan.precision}
    if is_adapter:
        settings |= {name: shareable(getattr(job.settings, name)) for name in ("rank", "alpha", "targets")}
    return Provenance(
        name=job.name,
        run_id=request.run.name,
        base_model=root.base_model if root else job.model.public_name,
        base_revision=root.base_revision if root else job.model.revision,
        license=card.get("license"),
        license_name=card.get("license_name"),
        license_link=card.get("license_link"),
        license_files=tuple(path.name for path in license_files(base)),
        imported=Origin(
            name=source.public_name,
            revision=source.revision,
            is_adapter=is_adapter,
            license=card_license(own).get("license") if is_adapter else None,
            sample=job.data or None,
        ),
        data="",
        data_digest="",
        classification=earlier.classification if earlier else None,
        rows=0,
        steps=0,
        context_length=min(USUAL_CONTEXT, shape.context),
        settings=settings,
        versions=versions_of("transformers", "peft"),
        created=now(),
        parents=earlier.lineage if earlier else (),
    )


def _earlier(folder: Path) -> Provenance | None:
    try:
        return Provenance.model_validate_json((folder / "provenance.json").read_bytes())
    except (OSError, ValueError):
        return None
