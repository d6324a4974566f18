"""Record the trained model in transformers, and compare a merged folder with that recording."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils import parametrize
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from tune_magics.errors import TuneError
from tune_magics.records.base import Reporter
from tune_magics.records.export import Agreement
from tune_magics.records.models import ImageFormat
from tune_magics.worker.export.tensors import Floats, read_json
from tune_magics.worker.export.verify.recording import (
    Behaviour,
    Recording,
    ReferenceCase,
    agreement,
    rows_to_compare,
    save_recording,
)
from tune_magics.worker.export.weights import plain_name
from tune_magics.worker.infer.generation import generate
from tune_magics.worker.loading import auto_class, context_of, detect_device, prefill_options
from tune_magics.worker.vision.features import ImageFeatures
from tune_magics.worker.vision.seeing import show_images

# llama.cpp repeats these cases on a CPU for every file, so the budget is small even on a GPU.
MAX_CASES, CASE_TOKENS = 12, 700
SCORED_TOKENS, TOP_K = 64, 128
GREEDY_TOKENS, GREEDY_SLACK = 24, 8
CALIBRATION_LENGTH, CPU_CALIBRATION_TOKENS, GPU_CALIBRATION_TOKENS = 1024, 768, 32_768


def record_reference(
    model: Any,
    cases: Sequence[ReferenceCase],
    calibration: Iterable[Sequence[int]],
    stop_ids: Sequence[int],
    held_out: bool,
    folder: Path,
    reporter: Reporter,
    images: ImageFormat | None = None,
) -> None:
    """Every case is kept for its token ids. The model runs on as many as the budget allows."""
    chosen = _within_budget(cases)
    behaviours = []
    with torch.no_grad():
        reporter.phase("Recording answers for export")
        prompts = [cases[index].prompt_ids for index in chosen]
        room = max(1, context_of(model.config) - max(map(len, prompts), default=0))
        limits = [min(GREEDY_TOKENS, len(cases[index].answer_ids) + GREEDY_SLACK, room) for index in chosen]
        answers = generate(model, prompts, list(stop_ids), max(limits)) if chosen else []
        for done, (index, answer, limit) in enumerate(zip(chosen, answers, limits, strict=True)):
            reporter.phase("Recording answers for export", done, len(chosen))
            case = cases[index]
            logits = last_logits(
                model, case.prompt_ids + case.answer_ids[:-1], min(SCORED_TOKENS, len(case.answer_ids))
            )
            top = logits.float().log_softmax(-1).topk(min(TOP_K, logits.shape[-1]))
            top_ids, top_logprobs = top.indices.int().cpu().numpy(), top.values.cpu().numpy()
            behaviours.append(Behaviour(index, top_ids, top_logprobs, answer[:limit], limit))
        importance = _importance(model, calibration, reporter)
    save_recording(Recording(list(cases), behaviours, importance, list(stop_ids), held_out, images), folder)


def _within_budget(cases: Sequence[ReferenceCase]) -> list[int]:
    lengths = {
        index: len(case.prompt_ids) + len(case.answer_ids)
        for index, case in enumerate(cases)
        if case.prompt_ids and case.answer_ids
    }
    chosen: list[int] = []
    left = CASE_TOKENS
    for index, length in lengths.items():
        if length <= left and len(chosen) < MAX_CASES:
            chosen.append(index)
            left -= length
    return chosen if len(chosen) >= 2 else sorted(lengths, key=lengths.__getitem__)[:2]


def _importance(model: Any, calibration: Iterable[Sequence[int]], reporter: Reporter) -> dict[str, Floats]:
    sums: dict[str, torch.Tensor] = {}
    counts: Counter[str] = Counter()

    def add(name: str, _: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        rows = inputs[0].reshape(-1, inputs[0].shape[-1])
        sums[name] = rows.float().square().sum(0) + sums.get(name, 0)
        counts[name] += len(rows)

    hooks = [
        module.register_forward_pre_hook(partial(add, f"{plain_name(name)}.weight"))
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and ".lora_" not in name and "lm_head" not in name
    ]
    budget = CPU_CALIBRATION_TOKENS if model.device.type == "cpu" else GPU_CALIBRATION_TOKENS
    done = 0
    try:
        for sequence in filter(len, calibration):
            if done >= budget:
                break
            reporter.phase("Measuring which weights matter", done, budget)
            ids = sequence[: min(CALIBRATION_LENGTH, budget - done)]
            last_logits(model, ids, 1)
            done += len(ids)
    finally:
        for hook in hooks:
            hook.remove()
    # A float16 model can overflow in places, and the quantizer refuses a matrix that is not finite.
    return {
        name: (total / counts[name]).cpu().numpy() for name, total in sums.items() if total.isfinite().all()
    }


def measure_merged(
    folder: Path, recording: Recording, progress: Callable[[int, int], None]
) -> Agreement | None:
    """None for a model that needs Python code of its own."""
    if read_json(folder / "config.json").get("model_type") not in CONFIG_MAPPING_NAMES:
        return None
    model = widen_on_use(load_mapped(folder))
    if recording.images:  # From the merged folder's own tower.
        show_images(model, ImageFeatures(lambda: folder, recording.images, detect_device(), False, None))

    @torch.no_grad()
    def logits(ids: list[int], count: int) -> Floats:
        return last_logits(model, ids, count).float().numpy()

    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    return agreement(recording, rows_to_compare(recording, size), logits, progress)


def load_mapped(folder: Path) -> Any:
    """In their stored type the weights stay mapped from the files, so the model need not fit in memory."""
    model_type = read_json(folder / "config.json").get("model_type")
    model, report = auto_class(model_type).from_pretrained(
        folder, dtype="auto", trust_remote_code=False, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise TuneError(
            f"The model lacks {missing[0]}, which transformers would fill with random values.",
            "Nothing was kept. Download the base model again, then train.",
        )
    return model


def widen_on_use(model: Any) -> Any:
    """Most CPUs are far slower in 16 bits, so each weight is widened for the moment in which it is used."""
    for module in list(model.modules()):
        for name, _ in list(module.named_parameters(recurse=False)):
            parametrize.register_parametrization(module, name, _Float32(), unsafe=True)
    return model


class _Float32(torch.nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.float()


def last_logits(model: Any, ids: Sequence[int], count: int) -> torch.Tensor:
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    # Logits for every position would take gigabytes with a large vocabulary.
    can_skip = "logits_to_keep" in inspect.signature(type(inner).forward).parameters
    options = {"logits_to_keep": count} if can_skip else {}
    input_ids = torch.tensor([ids], device=model.device)
    chunk = prefill_options(model, len(ids)).get("prefill_chunk_size")
    if not chunk:
        return model(input_ids=input_ids, use_cache=False, **options).logits[0, -count:]
    cache = None
    for part in [*input_ids[:, :-count].split(chunk, 1), input_ids[:, -count:]]:
        output = model(input_ids=part, past_key_values=cache, use_cache=True, **options)
        cache = output.past_key_values
    return output.logits[0, -count:]
