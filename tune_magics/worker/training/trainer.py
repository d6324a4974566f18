"""transformers' Trainer, with one optimizer step made of as many forward passes as its rows need."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from tune_magics.worker.rendering import Row, TokenSequence
from tune_magics.worker.training.batching import Batching
from tune_magics.worker.training.token_budget import TokenBudget


@dataclass(frozen=True)
class Pass:
    content: Any
    step_targets: int
    """The targets of the whole step, so that every target weighs the same however the step is divided."""


def collate(rows: list[Row]) -> dict[str, "Rows"]:
    return {"rows": Rows([sequence for row in rows for sequence in row])}


@dataclass(frozen=True)
class Rows:
    """Keeps the Trainer from looking for tensors inside."""

    sequences: list[TokenSequence]


class SftTrainer(Trainer):
    def __init__(
        self, *, batching: Batching, budget: TokenBudget, lr_factor: Callable[[int], float], **options: Any
    ) -> None:
        super().__init__(data_collator=collate, **options)
        self._batching = batching
        self._budget = budget
        self._lr_factor = lr_factor
        self._step_tokens = 0

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        # A plain function, because LambdaLR would put an object's attributes into each checkpoint.
        self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer or self.optimizer, lambda step: self._lr_factor(step)
        )
        return self.lr_scheduler

    def training_step(self, model: Any, inputs: dict[str, Rows], num_items_in_batch: Any = None) -> Tensor:
        sequences = inputs["rows"].sequences
        self._step_tokens = sum(len(sequence.ids) for sequence in sequences)
        one_pass = super().training_step

        def step() -> Tensor:
            model.zero_grad()  # An attempt that ran out of memory leaves some behind.
            return torch.stack([one_pass(model, {"pass": part}) for part in self._passes(sequences)]).sum()

        return self._budget.fit(step)

    def compute_loss(self, model: Any, inputs: dict[str, Pass], **_: Any) -> Tensor:
        with self.accelerator.autocast():
            return self._batching.summed_loss(model, inputs["pass"].content) / inputs["pass"].step_targets

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        """The mean loss over all held-out targets. It never holds more than one pass's worth of memory."""
        self.model.eval()
        sequences = collate(self.eval_dataset)["rows"].sequences

        def loss() -> float:
            return sum(
                self.compute_loss(self.model, {"pass": part}).item() for part in self._passes(sequences)
            )

        with torch.no_grad():
            metrics = {"eval_loss": self._budget.fit(loss)}
        self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def log(self, logs: dict[str, float], *rest: Any, **options: Any) -> None:
        super().log(logs | {"tokens": self._step_tokens}, *rest, **options)
        self.state.log_history.clear()  # The event log has it, and each checkpoint would copy it again.

    def _passes(self, sequences: Sequence[TokenSequence]) -> list[Pass]:
        targets = sum(sequence.target_count for sequence in sequences)
        return [Pass(content, targets) for content in self._batching.passes(sequences, self._budget.tokens)]
