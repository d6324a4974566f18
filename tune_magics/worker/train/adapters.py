"""Make a loaded model trainable in the way that the plan says, and save and restore what it learned."""

import json
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import (
    LoraConfig,
    PeftModel,
    get_peft_model,
    get_peft_model_state_dict,
    load_peft_weights,
    set_peft_model_state_dict,
)
from peft.utils import ModulesToSaveWrapper
from peft.utils.constants import DUMMY_TARGET_MODULES
from safetensors import safe_open
from torch import Tensor

from tune_magics.planning.optimizers import WHOLE_TARGETS
from tune_magics.records.jobs import TrainSettings
from tune_magics.records.models import TrainPlan
from tune_magics.store.files import remove, scratch_beside
from tune_magics.worker.kernels.batching import checkpoint_activations
from tune_magics.worker.targets import lora_targets, saved_targets
from tune_magics.worker.text.rendering import TokenSequence
from tune_magics.worker.train.sharding import Shards
from tune_magics.worker.vocabulary import CHUNK_ROWS, mean_row, saved_embeddings, vocabulary_layers

TokenRows = dict[str, list[int]]
"""As peft's `trainable_token_indices`: the rows that learn, by the name of their layer."""

# Of the usual distance from a row to the mean row. The nearest row to <|im_end|> is at 0.02 in
# SmolLM2-135M, which never saw it, and at 0.2 in SmolLM2-135M-Instruct.
ALIKE = 0.1
# Set on a model whose starting adapter brought an embedding of its own, which does not learn but must be kept.
SAVES_EMBEDDINGS = "tune_magics_saves_embeddings"


def untrained_rows(model: Any, sequences: Iterable[TokenSequence], special: Iterable[int]) -> TokenRows:
    """Nothing, unless a special token that gets loss is untrained. Then the others in the rows learn with it."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not isinstance(embedding, torch.nn.Embedding) or type(head) is not torch.nn.Linear:
        return {}
    is_read, is_target = np.zeros((2, len(embedding.weight)), bool)
    for sequence in sequences:
        ids = np.asarray(sequence.ids)
        is_read[ids[ids >= 0]] = is_target[ids[np.frombuffer(sequence.trained, bool)]] = True
    special = sorted(token for token in set(special) if token < len(is_read) and is_read[token])
    if not (written := _untrained(head.weight, [token for token in special if is_target[token]])):
        return {}
    read = sorted({*written, *_untrained(embedding.weight, special)})
    names = {module: name for name, module in model.named_modules()}
    if head.weight is embedding.weight:
        return {names[embedding]: read}
    return {names[embedding]: read, names[head]: written}


def joined(earlier: TokenRows, found: TokenRows) -> TokenRows:
    """The earlier rows keep their places."""
    return {
        name: list(dict.fromkeys([*earlier.get(name, ()), *found.get(name, ())])) for name in earlier | found
    }


def kept_apart(rows: TokenRows, model: Any) -> TokenRows:
    """Where a config wrongly says tied, peft ties the head's rows to the embedding's unless their lists differ."""
    if len(rows) < 2 or not getattr(model.config, "tie_word_embeddings", False):
        return rows
    (name, read), (_, written) = rows.items()
    spare = next(token for token in range(len(read) + 1) if token not in read)
    return rows | {name: [*read, spare]} if read == written else rows


@torch.no_grad()
def _untrained(weight: Tensor, tokens: Sequence[int]) -> list[int]:
    """Those whose row is like another row, or like zero or the mean, which new rows are often set to."""
    if not tokens:
        return []
    chunks, mean = weight.split(CHUNK_ROWS), mean_row(weight)
    rows = torch.cat([weight[list(tokens)].float(), mean[None]]) - mean
    distances = torch.cat([torch.cdist(rows, chunk.float() - mean) for chunk in chunks], 1)
    limit = ALIKE * distances[-1].median()
    has_twin = (distances[:-1] < limit).sum(1) > 1  # Each row is like itself.
    is_blank = torch.minimum(rows.norm(dim=1), (rows + mean).norm(dim=1))[:-1] < limit
    return [token for token, found in zip(tokens, (has_twin | is_blank).tolist(), strict=True) if found]


def make_trainable(
    model: Any,
    settings: TrainSettings,
    plan: TrainPlan,
    start: Path | None = None,
    token_rows: TokenRows | None = None,
    saved: Path | None = None,
) -> Any:
    """`start` is an adapter to go on from, which keeps its own layout. `token_rows` open with its own.

    `saved` is what this run has saved so far.
    """
    if plan.checkpointing:
        checkpoint_activations(model)
    if plan.tuning == "full":
        return model
    config = LoraConfig.from_pretrained(str(start)) if start else _new_config(model, settings, plan, saved)
    if start:
        config.target_parameters = saved_targets(model, start).get("target_parameters")
    config.task_type, config.inference_mode, config.lora_dropout = "CAUSAL_LM", False, settings.dropout
    whole = whole_layers(model, settings, start)
    config.trainable_token_indices = token_rows or None
    frozen = saved_embeddings(start, model).keys() - whole if start else set()
    dtype = model.dtype
    adapted = get_peft_model(model, config)
    setattr(adapted, SAVES_EMBEDDINGS, bool(frozen))
    _widen_whole_layers(model, dtype)
    if start:
        state = get_peft_model_state_dict(adapted, save_embedding_layers=bool(frozen))
        for name, tensor in load_peft_weights(str(start), device=str(model.device)).items():
            # Only the tokens' rows can be more now.
            own = state.get(name, tensor)[len(tensor) :]
            state[name] = torch.cat([tensor.to(own.dtype), own])
        set_peft_model_state_dict(adapted, state)
    return adapted


def _new_config(model: Any, settings: TrainSettings, plan: TrainPlan, saved: Path | None) -> Any:
    whole = whole_layers(model, settings, None)
    targets: dict[str, Any] = {"target_modules": DUMMY_TARGET_MODULES}
    if saved:  # An earlier release may have chosen other layers, and its optimizer state must still fit.
        targets = saved_targets(model, saved)
    elif asked := [name for name in settings.targets if name not in WHOLE_TARGETS]:
        targets = lora_targets(model, asked, settings, plan.tuning)
    return LoraConfig(
        r=settings.rank,
        lora_alpha=settings.effective_alpha,
        **targets,
        use_dora=plan.tuning == "dora",
        use_rslora=settings.rslora,
        modules_to_save=[name.rpartition(".")[2] for name in whole] or None,
        ensure_weight_tying=bool(whole) and _is_tied(model),
    )


def whole_layers(model: Any, settings: TrainSettings, start: Path | None) -> list[str]:
    """Of the embedding and the head, those that learn whole. Tied ones stay tied, so either brings both."""
    names = list(vocabulary_layers(model))
    if start:
        config = _config_of(start)
        chosen = [name for name in names if name.endswith(tuple(config.get("modules_to_save") or ()))]
        tied = config.get("ensure_weight_tying") and _is_tied(model)
    else:
        chosen = [
            name for name, target in zip(names, WHOLE_TARGETS, strict=True) if target in settings.targets
        ]
        tied = _is_tied(model)
    return names if chosen and tied else chosen


def _is_tied(model: Any) -> bool:
    return model.get_input_embeddings().weight is model.get_output_embeddings().weight


def _widen_whole_layers(model: Any, dtype: torch.dtype) -> None:
    """Weights that learn are fp32. peft leaves its copies of whole layers in 16 bits."""
    for layer in model.modules():
        if isinstance(layer, ModulesToSaveWrapper) and dtype != torch.float32:
            for weight in layer.modules_to_save.parameters():
                weight.data = weight.data.float()
            layer.register_forward_pre_hook(
                lambda _, inputs: tuple(part.float() if part.is_floating_point() else part for part in inputs)
            )
            layer.register_forward_hook(lambda _, __, output: output.to(dtype))


def rows_of_tokens(model: Any, tokens: list[int]) -> TokenRows:
    names = list(vocabulary_layers(model))
    return dict.fromkeys(names[:1] if _is_tied(model) else names, tokens) if tokens else {}


def token_rows_of(adapter: Path, model: Any) -> TokenRows:
    rows = _config_of(adapter).get("trainable_token_indices") or {}
    names = list(vocabulary_layers(model))
    if isinstance(rows, list):
        return {names[0]: rows}
    return {next((name for name in names if name.endswith(key)), key): tokens for key, tokens in rows.items()}


def adapted_vocabulary(adapter: Path) -> bool:
    """Whether it has LoRA on the embedding or the head, beside which peft trains no single rows."""
    with safe_open(adapter / "adapter_model.safetensors", "pt") as file:
        return any("lora_embedding" in key or "lm_head.lora_" in key for key in file.keys())  # noqa: SIM118


def _config_of(adapter: Path) -> dict[str, Any]:
    return json.loads((adapter / "adapter_config.json").read_bytes())


def save_weights(model: Any, folder: Path, shards: Shards | None = None) -> None:
    if isinstance(model, PeftModel):
        # Left to decide whether to save frozen embeddings, peft would ask the hub.
        frozen = getattr(model, SAVES_EMBEDDINGS, False)
        model.save_pretrained(folder, selected_adapters=["default"], save_embedding_layers=frozen)
    elif shards:
        with scratch_beside(folder) as scratch:
            model.save_pretrained(folder, state_dict=shards.whole_weights(scratch))
    else:
        model.save_pretrained(folder)
    remove(folder / "README.md")  # peft's is a blank form.
    # safetensors makes its files private. The config beside them has the mode that the user's umask gives.
    config = folder / ("adapter_config.json" if isinstance(model, PeftModel) else "config.json")
    for file in folder.glob("*.safetensors"):
        with suppress(OSError):  # Some mounted drives have no modes to set.
            shutil.copymode(config, file)


def restore_weights(model: Any, folder: Path, shards: Shards | None = None) -> None:
    """Put what `save_weights` wrote back into the model."""
    if isinstance(model, PeftModel):
        set_peft_model_state_dict(model, load_peft_weights(str(folder), device="cpu"))
        return
    # Not straight from the files: transformers saves some weights under other names and shapes.
    load = partial(
        type(model).from_pretrained, folder, config=model.config, dtype=model.dtype, use_kernels=False
    )
    if shards:
        shards.restore(load)
    else:
        model.load_state_dict(load().state_dict())
