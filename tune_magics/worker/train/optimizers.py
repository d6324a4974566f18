"""Make the plan's optimizer, with the weights grouped by their decay and their share of the learning rate."""

import math
from collections import defaultdict
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor
from transformers.trainer_pt_utils import get_parameter_names

from tune_magics.planning.optimizers import OPTIMIZERS
from tune_magics.records.models import TrainPlan
from tune_magics.worker.train.sharding import Shards
from tune_magics.worker.vocabulary import vocabulary_layers

# These make a second parameter group. Checkpoints number their weights by group, so the split must not change.
NEVER_DECAYED = ["bias", "layernorm", "rmsnorm", r"(?:^|\.)norm(?:$|\.)", r"_norm(?:$|\.)"]
# A whole matrix beside an adapter learns at the rate of full fine-tuning.
WHOLE_LR_SHARE = 0.1


def make_optimizer(model: Any, plan: TrainPlan, shards: Shards | None = None) -> torch.optim.Optimizer:
    facts = OPTIMIZERS[plan.optimizer]
    decayed = set(get_parameter_names(model, [torch.nn.LayerNorm], NEVER_DECAYED))
    by_token = {id(weight) for layer in vocabulary_layers(model).values() for weight in layer.parameters()}
    grouped: dict[tuple[bool, float, bool], list[Tensor]] = {(True, 1, False): [], (False, 1, False): []}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            shares = {
                ".lora_A.": facts.adapter_ratio,
                ".lora_B.": facts.adapter_ratio * facts.b_ratio,
                ".modules_to_save.": WHOLE_LR_SHARE,
            }
            share = next((share for part, share in shares.items() if part in name), 1)
            orthogonal = facts.orthogonalises and weight.ndim == 2 and id(weight) not in by_token
            grouped.setdefault((name in decayed, share, orthogonal), []).append(
                shards.own(weight) if shards else weight
            )
    groups = [
        {
            "params": weights,
            "weight_decay": plan.weight_decay * decays,
            "lr_share": share,
            "orthogonal": orthogonal,
        }
        for (decays, share, orthogonal), weights in grouped.items()
    ]
    kind = resolve_name(facts.implementation)
    options: dict[str, Any] = {"fused": True} if issubclass(kind, torch.optim.AdamW) else {}
    if kind is Muon and plan.precision == "bf16":
        options["dtype"] = torch.bfloat16
    return kind(groups, betas=plan.betas, **options)


def set_lr(optimizer: Any, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group.get("lr_share", 1)


class Muon(torch.optim.AdamW):
    """Muon for the groups that are marked `orthogonal`, and AdamW for the others.

    The maths is that of `torch.optim.Muon` with `match_rms_adamw`, so AdamW's learning rates suit it. That class takes
    one matrix at a time and always in bf16, which a T4 lacks. Here, matrices of one shape go together.
    """

    MOMENTUM = 0.8  # The usual 0.95 remembers twenty steps, which is much of a short run.
    STACK_NUMBERS = 2**24

    def __init__(self, groups: Any, dtype: torch.dtype = torch.float32, **options: Any) -> None:
        super().__init__(groups, **options)
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in (group for group in self.param_groups if group["orthogonal"]):
            by_shape = defaultdict(list)
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                by_shape[weight.shape].append(weight)
            for shape, weights in by_shape.items():
                count = max(self.STACK_NUMBERS // shape.numel(), 1)
                for start in range(0, len(weights), count):
                    self._update(weights[start : start + count], group["lr"], group["weight_decay"])
        return super().step(closure)

    def _update(self, weights: list[Any], lr: float, weight_decay: float) -> None:
        for weight in (weight for weight in weights if not self.state[weight]):
            # AdamW looks for a step in every state that it loads.
            self.state[weight] = {"step": torch.tensor(0.0), "momentum": torch.zeros_like(weight)}
        gradients = torch.stack([weight.grad for weight in weights])
        momenta = torch.stack([self.state[weight]["momentum"] for weight in weights])
        momenta.lerp_(gradients, 1 - self.MOMENTUM)
        updates = _orthogonalised(gradients.lerp_(momenta, self.MOMENTUM).to(self._dtype))
        rate = lr * 0.2 * math.sqrt(max(weights[0].shape))
        for weight, momentum, update in zip(weights, momenta, updates, strict=True):
            self.state[weight]["momentum"].copy_(momentum)
            weight.mul_(1 - lr * weight_decay).add_(update, alpha=-rate)
            weight.grad = None  # So that AdamW passes it over.


def _orthogonalised(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz steps bring every singular value near 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if is_tall else matrices
    wide = wide / torch.linalg.matrix_norm(wide, keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = wide @ wide.mT
        wide = wide.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), wide, beta=3.4445)
    return wide.mT if is_tall else wide
