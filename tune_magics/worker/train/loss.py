"""What a training method supplies: a loss over a step's rows. Everything else about a run is the same for all."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from tune_magics.planning.methods import METHODS, uses_reference
from tune_magics.records.base import Reporter
from tune_magics.records.events import Sample
from tune_magics.records.jobs import TrainRequest
from tune_magics.records.models import TrainPlan
from tune_magics.store.events import EventWriter
from tune_magics.store.runs import RunFolder
from tune_magics.worker.kernels.batching import Batching, TokenBudget
from tune_magics.worker.text.rendering import TokenSequence
from tune_magics.worker.train.distributed import Distributed
from tune_magics.worker.train.rows import TrainingRow, TrainingRows, sequences_of
from tune_magics.worker.train.sharding import Shards

Terms = dict[str, Tensor]
"""A part of the step's "loss", and of any measures. The parts are added up over passes and processes."""
Pass = Callable[[], Terms]


@dataclass(frozen=True)
class Setup:
    job: TrainRequest
    plan: TrainPlan
    rows: TrainingRows
    model: Any
    """With its adapter."""
    bare: Any
    """The transformers model inside."""
    batching: Batching
    budget: TokenBudget
    events: EventWriter
    distributed: Distributed
    shards: Shards | None = None

    @cached_property
    def learning(self) -> list[Tensor]:
        """The weights that learn and that every process holds whole."""
        weights = (weight for weight in self.model.parameters() if weight.requires_grad)
        return [weight for weight in weights if not self.shards or self.shards.own(weight) is weight]


@dataclass(frozen=True)
class Batch:
    passes: Callable[[int], Sequence[Pass]]
    """This process's forward passes, of about so many tokens each. It is asked again if memory runs out."""
    tokens: int
    known: dict[str, float] = field(default_factory=dict)
    """What is added to the passes' terms, once for the whole step."""
    samples: Sequence[Sample] = ()
    """Answers to show, if the method generated any."""


class Loss(ABC):
    """It is made while the model has the weights that the run started from."""

    step = 0
    """How many steps the run has taken. The loop keeps it current."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @staticmethod
    def prepared(run: RunFolder, rows: TrainingRows, reporter: Reporter) -> TrainingRows:
        """The rows, after any work that has to be done before the model is loaded."""
        return rows

    @abstractmethod
    def batch(self, rows: Sequence[TrainingRow]) -> Batch:
        """Called once a step, without gradients. Every process gets all of the step's rows."""

    def validation_batch(self, rows: Sequence[TrainingRow]) -> Batch:
        return self.batch(rows)


class SequenceLoss(Loss):
    """A loss over the log-probabilities of whole answers."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        settings = setup.job.settings
        method = METHODS[settings.method]
        self.beta = settings.beta or method.beta
        self._reference = (
            [weight.detach().clone() for weight in setup.learning] if uses_reference(settings) else []
        )
        if setup.shards and uses_reference(settings):
            setup.shards.keep_reference()
        self._known: dict[int, tuple[TokenSequence, float]] = {}
        """The reference's log-probability of each answer so far, by its id, which is its own while it is held here."""
        for module in setup.model.modules():
            if isinstance(module, torch.nn.Dropout) and not settings.dropout:
                module.p = 0  # The model's own dropout would add noise to every comparison.

    def log_probabilities(self, sequences: Sequence[TokenSequence], temperature: float = 1.0) -> list[Tensor]:
        """Of each sequence's targets, in one forward pass."""
        return self.setup.batching.log_probabilities(self.setup.model, sequences, temperature)

    def log_ratios(self, sequences: Sequence[TokenSequence], recurring: bool = True) -> Tensor:
        """By how much each answer's log-probability has risen above the reference's. `recurring`: in later epochs."""
        known = self._known if recurring else {}
        if not all(id(sequence) in known for sequence in sequences):
            with torch.no_grad(), self.as_reference():
                found = torch.stack([tokens.sum() for tokens in self.log_probabilities(sequences)]).tolist()
            known.update(zip(map(id, sequences), zip(sequences, found, strict=True), strict=True))
        own = torch.stack([tokens.sum() for tokens in self.log_probabilities(sequences)])
        return own - own.new_tensor([known[id(sequence)][1] for sequence in sequences])

    def passes_over(
        self, groups: Sequence[Sequence[TokenSequence]], terms: Callable[[list[int]], Terms]
    ) -> Callable[[int], list[Pass]]:
        """Passes over this process's groups, none of which is divided. `terms` gets the numbers of a pass's groups."""
        sizes = [sum(len(sequence.ids) for sequence in group) for group in groups]
        own = self.setup.distributed.share(range(len(groups)), sizes)

        def passes(budget: int) -> list[Pass]:
            parts = self.setup.batching.divide([groups[number] for number in own], budget)
            return [partial(terms, [own[place] for place in part]) for part in parts]

        return passes

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """The reference is this model with the starting values of the weights that learn."""
        model, was_training = self.setup.model, self.setup.model.training

        def swap() -> None:
            for number, weight in enumerate(self.setup.learning):
                weight.data, self._reference[number] = self._reference[number], weight.data
            torch.clear_autocast_cache()  # It holds 16-bit copies of the other values.

        swap()
        model.eval()
        try:
            with self.setup.shards.as_reference() if self.setup.shards else nullcontext():
                yield
        finally:
            swap()
            model.train(was_training)


class PreferenceLoss(SequenceLoss):
    """The mean of a loss over a step's rows, with the margin and accuracy of the rewards that it implies."""

    @abstractmethod
    def row_losses(self, rows: Sequence[TrainingRow]) -> tuple[Tensor, Tensor]:
        """For the rows of one pass: each one's loss, and by how much the reward favours its better answer."""

    def batch(self, rows: Sequence[TrainingRow]) -> Batch:
        def terms(numbers: list[int]) -> Terms:
            losses, margins = self.row_losses([rows[number] for number in numbers])
            parts = {"loss": losses, "margin": margins, "accuracy": margins > 0}
            return {name: part.sum() / len(rows) for name, part in parts.items()}

        return Batch(self.passes_over([row.sequences for row in rows], terms), tokens_in(rows))


def tokens_in(rows: Sequence[TrainingRow]) -> int:
    return sum(len(sequence.ids) for sequence in sequences_of(rows))
