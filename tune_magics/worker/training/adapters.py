"""Make a loaded model trainable in the way that the plan says, and save what it learned."""

from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftModel, get_peft_model

from tune_magics.errors import TuneError
from tune_magics.specs.options.training import Hyperparameters
from tune_magics.specs.plan import TrainPlan
from tune_magics.specs.validation import did_you_mean
from tune_magics.store.files import remove
from tune_magics.worker.loading import adaptable_layers
from tune_magics.worker.training.token_budget import checkpoint_activations


def make_trainable(model: Any, settings: Hyperparameters, plan: TrainPlan, start: Path | None = None) -> Any:
    """`start` is an adapter to go on from."""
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
    if start:
        return PeftModel.from_pretrained(model, start, is_trainable=True, config=config)
    return get_peft_model(model, config)


def save_weights(model: Any, folder: Path) -> None:
    if isinstance(model, PeftModel):
        # The embeddings never change under an adapter; left to find that out, peft would ask the hub.
        model.save_pretrained(folder, selected_adapters=["default"], save_embedding_layers=False)
    else:
        model.save_pretrained(folder)
    remove(folder / "README.md")  # peft's is a blank form.


def _targets(model: Any, asked: tuple[str, ...]) -> str | list[str]:
    if asked == ("all-linear",):
        return "all-linear"
    # peft passes over a name that matches nothing, as long as another one matches.
    layers = list(adaptable_layers(model))
    known = sorted({name.rsplit(".", 1)[-1] for name in layers})
    for target in asked:
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            raise TuneError(
                f"This model has no layer {target!r} that can take an adapter.{did_you_mean(target, known)}",
                f"Give --targets all-linear, or some of: {','.join(known)}",
            )
    return list(asked)
