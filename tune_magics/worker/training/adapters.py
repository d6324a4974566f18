"""Make a loaded model trainable in the way that the plan says."""

from typing import Any

import torch
from peft import LoraConfig, get_peft_model

from tune_magics.errors import TuneError
from tune_magics.specs.options.training import Hyperparameters
from tune_magics.specs.plan import TrainPlan
from tune_magics.specs.validation import did_you_mean
from tune_magics.worker.training.token_budget import checkpoint_activations


def make_trainable(model: Any, settings: Hyperparameters, plan: TrainPlan) -> Any:
    if plan.checkpointing:
        checkpoint_activations(model)
    if plan.tuning == "full":
        return model
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,
        lora_dropout=settings.dropout,
        target_modules=_targets(model, settings.targets),
        use_dora=plan.tuning == "dora",
    )
    return get_peft_model(model, config)


def _targets(model: Any, asked: tuple[str, ...]) -> str | list[str]:
    if asked == ("all-linear",):
        return "all-linear"
    # peft passes over a name that matches nothing, as long as another one matches.
    layers = [
        name
        for name, module in model.named_modules()
        if (isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D")
        and module is not model.get_output_embeddings()
    ]
    known = sorted({name.rsplit(".", 1)[-1] for name in layers})
    for target in asked:
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            raise TuneError(
                f"This model has no layer {target!r} that can take an adapter.{did_you_mean(target, known)}",
                f"Give --targets all-linear, or some of: {','.join(known)}",
            )
    return list(asked)
