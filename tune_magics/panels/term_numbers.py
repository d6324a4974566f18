"""A term of the glossary, in the numbers of the user's own run."""

import math
from statistics import fmean

from pydantic import TypeAdapter

from tune_magics import units
from tune_magics.panels.job_view import TUNING_NAMES
from tune_magics.specs.export import GgufFile
from tune_magics.specs.plan import TrainPlan
from tune_magics.store.runs import RunFolder


def in_this_run(term: str, run: RunFolder) -> str | None:
    history = run.history
    if history.plan is None or not history.steps:
        return None
    return (_of_settings(run, history.plan) | _of_curves(run) | _of_export(run)).get(term)


def _of_settings(run: RunFolder, plan: TrainPlan) -> dict[str, str]:
    job, began, last = run.job, run.history.began, run.history.steps[-1]
    asked, per_epoch = job.settings, math.ceil(plan.train_rows / job.settings.batch_size)
    learning = (
        f"{TUNING_NAMES[plan.tuning]}, in which {began.trainable_parameters if began else 0:,} weights learn."
    )
    passes = (
        f"{plan.train_rows:,} rows in batches of {asked.batch_size} make {units.count(per_epoch, 'step')} an epoch. "
        f"It took {last.step:,}, or {last.epoch:.3g} epochs."
    )
    found = {
        **dict.fromkeys(("adapter", "LoRA", "QLoRA", "DoRA", "full fine-tuning", "parameters"), learning),
        **dict.fromkeys(("epoch", "step", "batch size"), passes),
        **dict.fromkeys(
            ("learning rate", "schedule"),
            f"The rate peaked at {plan.lr:g}, and was {last.lr:.2g} at step {last.step:,}.",
        ),
        "base model": f"{job.model.public_name}.",
        "held-out data": f"{plan.val_rows:,} rows were held out, and {plan.train_rows:,} trained on.",
        "max length": f"Rows were cut at {plan.max_length:,} tokens.",
        "precision": f"{plan.precision}, on the {plan.device.name}.",
        "gradient accumulation": f"A pass holds {plan.token_budget:,} distinct tokens; the last step had {last.tokens:,}.",
        "activation checkpointing": f"It was planned {'with' if plan.checkpointing else 'without'} it.",
        "prefix sharing": "Shared prompts were computed once."
        if began and began.packed
        else "Rows were padded.",
        "seed": f"{asked.seed}.",
    }
    if plan.tuning != "full":
        alpha = asked.alpha or 2 * asked.rank
        found |= {
            "rank": f"Rank {asked.rank}: {learning}",
            "alpha": f"Alpha {alpha:g} over rank {asked.rank} scales the adapter by {alpha / asked.rank:.3g}.",
            "target modules": f"{', '.join(asked.targets)}.",
            "dropout": f"{asked.dropout:g}.",
        }
    if last.memory_bytes:
        found["memory"] = (
            f"It peaked at {units.size(last.memory_bytes)}, of {units.size(plan.device.memory_bytes)} free."
        )
    if run.has_weights:
        found["special token"] = f"An answer ends with {run.chat_format.stop_tokens[0]}."
        found["context window"] = f"Its exports ask for {run.provenance.context_length:,} tokens."
        found["system prompt"] = run.chat_format.system or "Its rows shared none."
    return found


def _of_curves(run: RunFolder) -> dict[str, str]:
    steps, points, method = run.history.steps, run.history.validations, run.job.settings.method
    norms = [step.grad_norm for step in steps]
    found = {
        "loss": f"It went from {steps[0].loss:.3f} to {fmean(step.loss for step in steps[-5:]):.3f}.",
        "gradient norm": f"It peaked at {max(norms):.3g}, and ended at {norms[-1]:.3g}.",
    }
    if len(points) < 2:
        return found
    first, best, last = points[0], min(points, key=lambda point: point.loss), points[-1]
    course = (
        f"Validation loss began at {first.loss:.3f}, was lowest at step {best.step:,} ({best.loss:.3f}), "
        f"and ended at {last.loss:.3f}."
    )
    found |= dict.fromkeys(("validation loss", "overfitting", "underfitting", "early stopping"), course)
    if method == "sft" and max(first.loss, last.loss) < 50:
        found["perplexity"] = (
            f"On held-out rows it went from {math.exp(first.loss):.1f} to {math.exp(last.loss):.1f}."
        )
    for name in last.measures.keys() & first.measures.keys():
        found[name] = (
            f"On held-out rows it went from {first.measures[name]:.3f} to {last.measures[name]:.3f}."
        )
    return found


def _of_export(run: RunFolder) -> dict[str, str]:
    if not (export := run.latest_export()):
        return {}
    files = TypeAdapter(list[GgufFile]).validate_json(export.result_file.read_bytes())
    described = (
        f"{file.quant} is {units.size(file.size_bytes)}, at {file.bits_per_weight:.1f} bits a weight"
        + (f", with a KL of {file.verification.kl_divergence:.4f}." if file.verification else ".")
        for file in files
    )
    return dict.fromkeys(("GGUF", "quantization", "K-quant", "KL divergence"), " ".join(described))
