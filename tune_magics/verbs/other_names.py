"""What to say about a name that is no option: one from TRL, peft or Unsloth, or a slip of the keyboard."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from tune_magics.errors import flag


def _each(table: dict[str, str]) -> dict[str, str]:
    return {name: value for value, names in table.items() for name in names.split()}


RENAMED = _each(
    {
        "model": "model_name model_name_or_path base_model model_id pretrained_model_name_or_path",
        "revision": "model_revision revision_of_model",
        "data": "dataset train_dataset dataset_name datasets",
        "val": "eval_dataset val_set_size val_size test_size validation",
        "split": "dataset_train_split",
        "limit": "max_samples",
        "max_length": "max_seq_length max_seq_len sequence_len cutoff_len",
        "lr": "learning_rate",
        "epochs": "num_train_epochs num_epochs",
        "max_steps": "steps iters",
        "rank": "r lora_r lora_rank",
        "alpha": "lora_alpha",
        "dropout": "lora_dropout",
        "targets": "target_modules lora_target_modules lora_target",
        "rslora": "use_rslora peft_use_rslora",
        "optimizer": "optim",
        "schedule": "lr_scheduler_type lr_scheduler scheduler",
        "warmup": "warmup_steps warmup_ratio",
        "clip": "max_grad_norm",
        "seed": "random_state",
        "val_every": "eval_steps",
        "checkpoint_every": "save_steps",
        "patience": "early_stopping_patience early_stopping_steps",
        "add_tokens": "new_tokens tokens",
        "chat_template": "chat_template_path chat_template_jinja template",
        "system": "system_prompt system_message default_system",
        "name": "run_name",
        "reward": "reward_funcs",
        "generations": "num_generations",
        "max_tokens": "max_new_tokens max_completion_length",
        "beta": "pref_beta rl_beta dpo_beta orpo_alpha",
        "margin": "simpo_gamma",
        "teacher": "teacher_model teacher_model_name_or_path",
        "devices": "nproc_per_node num_processes",
        "quant": "quantization_method",
        "repo": "repo_id hub_model_id",
    }
)
"""Names whose value means the same here."""

# Each is keyed by an option that a verb must have for the advice to hold. In them, `name value` is spelled for the face.
REWORDED = _each(
    {
        "tuning: For 4 bits, give `tuning qlora`.": "load_in_4bit quantization_config bnb_4bit_quant_type",
        "tuning: Weights are trained in 16 bits, or with `tuning qlora` in 4.": "load_in_8bit",
        "tuning: Give `tuning dora`.": "use_dora peft_use_dora",
        "tuning: Give `tuning full`.": "full_finetuning",
        "tuning: An adapter is the default. `rank`, `alpha` and `targets` shape it.": "use_peft peft_config",
        "precision: Give `precision bf16`. The default is the fastest that is safe on the device.": "bf16",
        "precision: Give `precision fp16`. The default is the fastest that is safe on the device.": "fp16",
        "precision: Give `precision` as bf16, fp16 or fp32.": "dtype torch_dtype",
        "targets: Add embed_tokens or lm_head to `targets`; they learn whole.": "modules_to_save lora_modules_to_save",
        "targets: embed_tokens and lm_head in `targets` learn at a tenth of `lr`.": "embedding_learning_rate",
        "optimizer: `optimizer lora_plus` has a ratio of 16.": "loraplus_lr_ratio",
        "optimizer: Adam's betas and epsilon cannot be set.": "adam_beta1 adam_beta2 adam_epsilon betas beta1 beta2",
        "loss_on: Only answers get loss, unless you give `loss_on all`.": (
            "assistant_only_loss completion_only_loss train_on_responses_only train_on_inputs train_on_prompt"
        ),
        "loss_on: Give `loss_on last`.": "mask_history",
        "keep: Give `keep best`.": "load_best_model_at_end",
        "keep: The best weights are those with the lowest validation loss.": "metric_for_best_model",
        "val_every: Give `val_every` in steps, or `val 0` for no validation.": "eval_strategy evaluation_strategy",
        "columns: Give `columns text=COLUMN`.": "dataset_text_field",
        "columns: Name the columns with `columns`; the model's chat template formats them.": "formatting_func",
        "reward: Give each reward its weight, as in `reward exact:1,length:0.1`.": "reward_weights",
        "method: Give `method` as dpo, orpo, simpo, kto or grpo. Each has one loss.": "loss_type rl stage",
        "mirror: Runs are kept in TUNE_HOME, and `mirror` copies them to a folder of yours.": "output_dir",
        "fresh: The same call resumes by itself. `fresh` starts again.": "resume_from_checkpoint overwrite_output_dir",
        "checkpoint_every: The last two checkpoints are kept. `checkpoint_every` sets their interval in steps.": (
            "save_total_limit save_strategy"
        ),
        "lr: Leave it out: rows are never padded, and never see each other.": (
            "packing sample_packing padding_free group_by_length"
        ),
        "lr: Leave it out: it is switched on when memory is short.": (
            "gradient_checkpointing use_gradient_checkpointing"
        ),
        "shard: Give `shard`. It is also chosen by itself when the model fits no other way.": (
            "fsdp fsdp_config deepspeed device_map"
        ),
        "lr: Leave it out: every step is logged.": "logging_steps",
        "lr: Leave it out: passes are sized to the memory that is free.": (
            "per_device_eval_batch_size eval_batch_size eval_accumulation_steps"
        ),
        "lr: Leave it out: the kernels are chosen for the device.": (
            "attn_implementation flash_attention use_liger_kernel use_vllm fast_inference"
        ),
        "lr: After training, give the run to publish.": "push_to_hub",
        "generations: Each batch takes one update, so there is no ratio to clip.": "epsilon epsilon_high num_iterations",
    }
)

PER_DEVICE = ("per_device_train_batch_size", "micro_batch_size")
ACCUMULATION = "gradient_accumulation_steps"
OTHER_NAMES = {*RENAMED, *REWORDED, *PER_DEVICE, ACCUMULATION}


def advice_on(name: str, given: Mapping[str, Any], known: Collection[str], as_flags: bool) -> str:
    """Nothing, rather than an option that only looks alike: warmup_steps is no max_steps."""
    if name not in OTHER_NAMES:
        name = _mistyped(name, known) or _mistyped(name, OTHER_NAMES) or name
    needed, advice = RENAMED.get(name, name), ""
    if name in REWORDED:
        needed, advice = REWORDED[name].split(": ", 1)
    elif name in (*PER_DEVICE, ACCUMULATION):
        needed, advice = "batch_size", _about_batches(given)
    if needed not in known:
        return ""

    def spelled(match: re.Match[str]) -> str:
        option, value = match[1], match[2]
        if as_flags:
            return f"{flag(option)} {value}" if value else flag(option)
        return f"{option}={value if value.isdecimal() else repr(value)}" if value else option

    return re.sub(r"`(\w+) ?([^`]*)`", spelled, advice or f"Did you mean `{needed}`?")


def _about_batches(given: Mapping[str, Any]) -> str:
    per_device = next((given[name] for name in (*PER_DEVICE, "batch_size") if name in given), None)
    factors = [str(factor) for factor in (per_device, given.get(ACCUMULATION, 1), given.get("devices") or 1)]
    advice = "`batch_size` is all the rows of a step: the batch of a device, times accumulation steps, times devices."
    if all(re.fullmatch(r"\d{1,6}", factor) for factor in factors):
        return f"{advice} Give `batch_size {math.prod(map(int, factors))}`."
    return advice


def _mistyped(name: str, known: Collection[str]) -> str | None:
    """The one name that differs by a single slip, or that alone begins with `name`."""
    typed = name.lower()
    for fits in (
        lambda other: other.replace("_", "") == typed.replace("_", ""),
        lambda other: _one_slip(typed, other),
        lambda other: len(typed) > 3 and other.startswith(typed),
    ):
        if len(found := list(filter(fits, known))) == 1:
            return found[0]
    return None


def _one_slip(typed: str, name: str) -> bool:
    """A letter added, lost or changed, or two swapped. In a very short word, that makes another word: top_p, top_k."""
    words, meant = typed.split("_"), name.split("_")
    different = [pair for pair in zip(words, meant, strict=False) if pair[0] != pair[1]]
    if len(words) != len(meant) or len(different) != 1 or max(map(len, different[0])) < 4:
        return False
    [(one, other)] = different
    same = next(
        (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other))
    )
    one, other = one[same:], other[same:]
    return one[1:] in (other, other[1:]) or one == other[1:] or one[1::-1] + one[2:] == other
