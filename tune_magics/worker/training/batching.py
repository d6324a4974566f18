"""The two ways to put a step's sequences through a model: as prefix trees, or as padded rows."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from tune_magics.worker.rendering import TokenSequence
from tune_magics.worker.training.prefix_tree import Tree, build_trees
from tune_magics.worker.training.tiled_loss import tiled_loss
from tune_magics.worker.training.tree_attention import TreeLayout, attending_over_trees


class Batching(Protocol):
    def active(self) -> AbstractContextManager[None]:
        """Holds the model in the state that `summed_loss` and its backward pass need."""

    def passes(self, sequences: Sequence[TokenSequence], budget: int) -> Sequence[Any]:
        """Divide the sequences into forward passes of about `budget` tokens."""

    def summed_loss(self, forward: Any, one_pass: Any) -> Tensor:
        """The loss added up over the pass's targets. `forward` is the model as the Trainer wrapped it."""


class Packed:
    def __init__(self, model: Any) -> None:
        self._model = model

    def active(self) -> AbstractContextManager[None]:
        return attending_over_trees(self._model)

    def passes(self, sequences: Sequence[TokenSequence], budget: int) -> list[Tree]:
        return build_trees(sequences, budget)

    def summed_loss(self, forward: Any, one_pass: Tree) -> Tensor:
        device = self._model.device
        final_states: list[Tensor] = []
        # The model is asked for no logits at all. A hook takes the hidden states on their way to the head.
        with self._model.get_decoder().register_forward_hook(
            lambda _, __, output: final_states.append(output[0])
        ):
            forward(
                input_ids=torch.tensor([one_pass.tokens], device=device),
                position_ids=torch.tensor([one_pass.positions], device=device),
                logits_to_keep=torch.zeros(0, dtype=torch.long, device=device),
                use_cache=False,
                tree_layout=TreeLayout(one_pass, device),
            )
        nodes, targets = torch.tensor(list(one_pass.targets), device=device).T
        counts = torch.tensor(list(one_pass.targets.values()), dtype=torch.float32, device=device)
        return tiled_loss(self._model, final_states[0][0, nodes], targets, counts)


class Padded:
    def __init__(self, model: Any) -> None:
        self._model = model

    def active(self) -> AbstractContextManager[None]:
        return nullcontext()

    def passes(self, sequences: Sequence[TokenSequence], budget: int) -> list[list[TokenSequence]]:
        groups: list[list[TokenSequence]] = []
        for sequence in sorted(sequences, key=lambda sequence: -len(sequence.ids)):
            if not groups or (len(groups[-1]) + 1) * len(groups[-1][0].ids) > budget:
                groups.append([])
            groups[-1].append(sequence)
        return groups

    def summed_loss(self, forward: Any, one_pass: list[TokenSequence]) -> Tensor:
        def padded(rows: list[list[int]]) -> Tensor:
            return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(self._model.device)

        # Padding is told apart by position, never by token id: the pad token is often the stop token.
        ids = padded([list(sequence.ids) for sequence in one_pass])
        trained = padded([list(sequence.trained) for sequence in one_pass])[:, 1:].bool()
        present = padded([[1] * len(sequence.ids) for sequence in one_pass])
        logits = forward(input_ids=ids, attention_mask=present, use_cache=False).logits
        return cross_entropy(logits[:, :-1][trained].float(), ids[:, 1:][trained], reduction="sum")
