"""Put a step's sequences through a model, as prefix trees or as padded rows, in passes that fit in memory."""

import sys
import traceback
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import compress, pairwise
from typing import Any, Protocol, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from tune_magics.records.base import Reporter
from tune_magics.worker.kernels.fused import fused_layers
from tune_magics.worker.kernels.prefix_tree import Tree, build_trees
from tune_magics.worker.kernels.tiled_loss import head_logits, tiled_log_probabilities, tiled_loss
from tune_magics.worker.kernels.tiles import TreeLayout, sizes_on
from tune_magics.worker.kernels.tree_attention import (
    attending_over_trees,
    attending_with,
    attention_of,
)
from tune_magics.worker.kernels.tree_scan import TreePaths, mixers_of, mixing_over_trees
from tune_magics.worker.loading import release_memory, unmasked_right_padding
from tune_magics.worker.process import is_out_of_memory
from tune_magics.worker.shapes import takes_other_attention, unpackable_layers
from tune_magics.worker.text.image_tokens import text_ids
from tune_magics.worker.text.rendering import TokenSequence, shared_length

Result = TypeVar("Result")


@dataclass(frozen=True, slots=True)
class SoftSequence(TokenSequence):
    """A sequence that has, in place of each target, a teacher's likeliest tokens."""

    tokens: Tensor
    probabilities: Tensor


class Batching(Protocol):
    packed: bool

    def active(self) -> AbstractContextManager[None]:
        """Holds the model in the state that the other methods and their backward passes need."""

    def generating(self) -> AbstractContextManager[None]:
        """Within `active`, lets the model generate as usual."""

    def passes(self, sequences: Sequence[TokenSequence], budget: int) -> Sequence[Any]:
        """Divide the sequences into forward passes of about `budget` tokens."""

    def summed_loss(self, forward: Any, one_pass: Any) -> Tensor:
        """The loss added up over the pass's targets. `forward` is the model with its adapter."""

    def logits(self, forward: Any, one_pass: Any) -> Iterator[tuple[TokenSequence, Tensor]]:
        """Each sequence, with the logits that predict its targets."""

    def divide(self, groups: Sequence[Sequence[TokenSequence]], budget: int) -> list[list[int]]:
        """The groups' numbers, divided into passes of about `budget` tokens. A group stays whole."""

    def log_probabilities(
        self, forward: Any, sequences: Sequence[TokenSequence], temperature: float = 1.0
    ) -> list[Tensor]:
        """For each sequence, those of its targets, from one forward pass."""


class Packed:
    packed = True

    def __init__(self, model: Any) -> None:
        self._model, self._usual_attention = model, attention_of(model)
        # 16-bit kernels are compiled or tuned for each shape, and Apple's keep memory for each at any precision.
        any_shape = model.dtype == torch.float32 and model.device.type != "mps"
        self._bucket = 1 if any_shape else sizes_on(model.device).fewest_nodes
        self._is_hybrid = bool(mixers_of(model))

    @contextmanager
    def active(self) -> Iterator[None]:
        with attending_over_trees(self._model), mixing_over_trees(self._model), fused_layers(self._model):
            yield

    def generating(self) -> AbstractContextManager[None]:
        return attending_with(self._model, self._usual_attention)

    def passes(self, sequences: Sequence[TokenSequence], budget: int) -> list[Tree]:
        trees = build_trees(sequences, budget)
        for tree in trees:
            tree.round_up(self._bucket)
        return trees

    def summed_loss(self, forward: Any, one_pass: Tree) -> Tensor:
        if isinstance(one_pass.members[0][0], SoftSequence):
            nodes = torch.tensor([node for _, own in one_pass.members for node in own])
            targets, counts = _soft_targets([sequence for sequence, _ in one_pass.members])
        else:
            pairs = torch.tensor(list(one_pass.targets))
            nodes, targets = pairs[:, 0], pairs[:, 1:]
            counts = torch.tensor(list(one_pass.targets.values()), dtype=torch.float32)[:, None]
        spare, device = -len(nodes) % self._bucket, self._model.device
        hidden = self._final_states(forward, one_pass, pad(nodes, (0, spare)))
        return tiled_loss(
            self._model, hidden, *(pad(rows, (0, 0, 0, spare)).to(device) for rows in (targets, counts))
        )

    def logits(self, forward: Any, one_pass: Tree) -> Iterator[tuple[TokenSequence, Tensor]]:
        nodes = torch.tensor([node for _, own in one_pass.members for node in own])
        states = self._final_states(forward, one_pass, nodes).split([len(own) for _, own in one_pass.members])
        for (sequence, _), hidden in zip(one_pass.members, states, strict=True):
            yield sequence, head_logits(self._model, hidden)

    def divide(self, groups: Sequence[Sequence[TokenSequence]], budget: int) -> list[list[int]]:
        def added_nodes(previous: Sequence[int], group: Sequence[TokenSequence]) -> int:
            """At most: a sequence may share more with one that is further back."""
            rows = pairwise([previous, *(sequence.ids[:-1] for sequence in group)])
            return sum(len(ids) - shared_length(before, ids) for before, ids in rows)

        parts: list[list[int]] = []
        nodes = 0
        for number in sorted(range(len(groups)), key=lambda number: array("i", groups[number][0].ids)):
            if parts:
                nodes += added_nodes(groups[parts[-1][-1]][-1].ids[:-1], groups[number])
            if not parts or nodes > budget:
                parts.append([])
                nodes = added_nodes((), groups[number])
            parts[-1].append(number)
        return parts

    def log_probabilities(
        self, forward: Any, sequences: Sequence[TokenSequence], temperature: float = 1.0
    ) -> list[Tensor]:
        [tree], device = self.passes(sequences, sys.maxsize), self._model.device
        # A prediction that several sequences share goes through the head once.
        pairs = pad(torch.tensor(list(tree.targets)), (0, 0, 0, -len(tree.targets) % self._bucket))
        hidden = self._final_states(forward, tree, pairs[:, 0])
        found = tiled_log_probabilities(self._model, hidden, pairs[:, 1].to(device), temperature)
        places = {pair: place for place, pair in enumerate(tree.targets)}
        nodes = {id(sequence): own for sequence, own in tree.members}
        wanted = [
            places[pair]
            for sequence in sequences
            for pair in zip(
                nodes[id(sequence)], compress(sequence.ids[1:], sequence.trained[1:]), strict=True
            )
        ]
        counts = [len(nodes[id(sequence)]) for sequence in sequences]
        return list(found[torch.tensor(wanted, device=device)].split(counts))

    def _final_states(self, forward: Any, tree: Tree, nodes: Tensor) -> Tensor:
        device, decoder = self._model.device, self._model.get_decoder()
        final_states: list[Tensor] = []
        with ExitStack() as hooks:
            # The model is asked for no logits at all. A hook takes the hidden states on their way to the head.
            hooks.enter_context(
                decoder.register_forward_hook(lambda _, __, output: final_states.append(output[0]))
            )
            last_mlp = getattr(getattr(decoder, "layers", [None])[-1], "mlp", None)
            if hasattr(last_mlp, "down_proj") and not recomputes_activations(self._model):
                needed = torch.zeros(len(tree.tokens), dtype=torch.bool).index_fill_(0, nodes, True)
                # The unneeded nodes come last, and a few of them fill the bucket.
                count = int(needed.sum())
                order = (~needed).byte().argsort(stable=True)[: count + -count % self._bucket]
                _only_at(last_mlp, order.to(device), len(tree.tokens), hooks)
            forward(
                input_ids=torch.tensor([tree.tokens], device=device),
                position_ids=torch.tensor([tree.positions], device=device),
                logits_to_keep=torch.zeros(0, dtype=torch.long, device=device),
                use_cache=False,
                tree_layout=TreeLayout(tree, device),
                **({"tree_paths": TreePaths(tree, device)} if self._is_hybrid else {}),
            )
        return final_states[0][0, nodes.to(device)]


def _only_at(mlp: Any, nodes: Tensor, length: int, hooks: ExitStack) -> None:
    """No later layer reads what the last one makes of a prompt's tokens."""

    def spread(_: Any, __: Any, output: Tensor) -> Tensor:
        return output.new_zeros(1, length, output.shape[-1]).index_copy(1, nodes, output)

    hooks.enter_context(mlp.register_forward_pre_hook(lambda _, inputs: inputs[0].index_select(1, nodes)))
    hooks.enter_context(mlp.register_forward_hook(spread))


def _soft_targets(sequences: Sequence[Any]) -> tuple[Tensor, Tensor]:
    tokens = torch.cat([sequence.tokens for sequence in sequences])
    return tokens.long(), torch.cat([sequence.probabilities for sequence in sequences]).float()


class Padded:
    packed = False

    def __init__(self, model: Any) -> None:
        self._model = model

    def active(self) -> AbstractContextManager[None]:
        return unmasked_right_padding(self._model)

    def generating(self) -> AbstractContextManager[None]:
        return nullcontext()

    def passes(self, sequences: Sequence[TokenSequence], budget: int) -> list[list[TokenSequence]]:
        parts = padded_groups([len(sequence.ids) for sequence in sequences], budget)
        return [[sequences[number] for number in part] for part in parts]

    def summed_loss(self, forward: Any, one_pass: list[TokenSequence]) -> Tensor:
        logits, targets = self._predictions(forward, one_pass)
        log_probabilities = logits.log_softmax(-1)
        if not isinstance(one_pass[0], SoftSequence):
            return -log_probabilities.gather(1, targets[:, None]).sum()
        tokens, probabilities = (rows.to(logits.device) for rows in _soft_targets(one_pass))
        return -(log_probabilities.gather(1, tokens) * probabilities).sum()

    def logits(self, forward: Any, one_pass: list[TokenSequence]) -> Iterator[tuple[TokenSequence, Tensor]]:
        logits, _ = self._predictions(forward, one_pass)
        return zip(one_pass, logits.split([sequence.target_count for sequence in one_pass]), strict=True)

    def divide(self, groups: Sequence[Sequence[TokenSequence]], budget: int) -> list[list[int]]:
        return padded_groups([len(group) * max(len(part.ids) for part in group) for group in groups], budget)

    def log_probabilities(
        self, forward: Any, sequences: Sequence[TokenSequence], temperature: float = 1.0
    ) -> list[Tensor]:
        logits, targets = self._predictions(forward, sequences)
        found = (logits / temperature).log_softmax(-1).gather(1, targets[:, None])[:, 0]
        return list(found.split([sequence.target_count for sequence in sequences]))

    def _predictions(self, forward: Any, one_pass: Sequence[TokenSequence]) -> tuple[Tensor, Tensor]:
        def padded(rows: list[list[int]]) -> Tensor:
            return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(self._model.device)

        # Padding is told apart by position, never by token id: the pad token is often the stop token.
        ids = padded([list(sequence.ids) for sequence in one_pass])
        trained = padded([list(sequence.trained) for sequence in one_pass])[:, 1:].bool()
        present = padded([[1] * len(sequence.ids) for sequence in one_pass])
        logits = forward(input_ids=ids, attention_mask=present, use_cache=False).logits
        return logits[:, :-1][trained].float(), ids[:, 1:][trained]


def padded_groups(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """The numbers of rows of like length, the longest first, within `budget` tokens once they are padded."""
    groups: list[list[int]] = []
    for number in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
        if not groups or (len(groups[-1]) + 1) * lengths[groups[-1][0]] > budget:
            groups.append([])
        groups[-1].append(number)
    return groups


PROBE_TOKENS = 16
_passed_trial: WeakSet[Any] = WeakSet()


def why_not_packable(
    model: Any, sample: Sequence[TokenSequence], longest: int, trust_trial: bool = False
) -> str | None:
    """With `trust_trial`, a model that has passed the trial batch once is not tried again."""
    config = model.config.get_text_config()
    if other := unpackable_layers(config):
        return f"its {' and '.join(other)} layers would carry one row into the next"
    if not takes_other_attention(model):
        return "its attention cannot be replaced"
    head = model.get_output_embeddings()
    head = getattr(head, "original_module", head)  # peft wraps a head of which some rows learn.
    if type(head) is not torch.nn.Linear or head.bias is not None:
        return "its output head is more than a matrix"
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and longest > rope.get("original_max_position_embeddings", 0):
        return "its position encoding changes with the longest row of a batch"
    if not (trust_trial and model in _passed_trial) and not _agrees_with_separate_rows(model, sample):
        return "a trial batch gave another loss or gradient when packed"
    _passed_trial.add(model)
    return None


def choose_batching(model: Any, sample: Sequence[TokenSequence], longest: int) -> tuple[Batching, str | None]:
    """The quickest way that gives the right result, and if that is padding, why."""
    reason = why_not_packable(model, sample, longest)
    return Padded(model) if reason else Packed(model), reason


def _agrees_with_separate_rows(model: Any, sample: Sequence[TokenSequence]) -> bool:
    """Try a small tree of real tokens, with one branch that shares a prefix and one that shares nothing."""
    first, last = text_ids(sample[0].ids)[:PROBE_TOKENS], text_ids(sample[-1].ids)[-PROBE_TOKENS:]
    rows = [first, first[: len(first) // 2] + last, last]
    sequences = [TokenSequence.of(row[:1], row[1:]) for row in rows]
    tolerances = (1e-3, 1e-2) if getattr(model, "computes_in", model.dtype) == torch.float32 else (2e-2, 0.5)
    model.eval()
    separate = _trial(model, Padded(model), sequences)
    try:
        packed = _trial(model, Packed(model), sequences)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        traceback.print_exc()  # An architecture that does not pass the layout on to its attention.
        return False
    # What is not finite says nothing about packing; training will stop and name that cause.
    return not any(
        (ours - theirs).norm() > tolerance * theirs.norm()
        for ours, theirs, tolerance in zip(packed, separate, tolerances, strict=False)
    )


def _trial(model: Any, batching: Batching, sequences: Sequence[TokenSequence]) -> list[torch.Tensor]:
    """The loss and, if the model learns, the gradient of its first weights, which has been through every layer."""
    decoder = model.get_decoder()  # The weights of a vision tower would get no gradient.
    weights = () if hasattr(decoder, "unshard") else decoder.parameters()  # FSDP has no autograd.grad.
    learning = [weight for weight in weights if weight.requires_grad and weight.numel() < 2**23][:4]
    with torch.set_grad_enabled(bool(learning)), batching.active():
        [one_pass] = batching.passes(sequences, budget=1024)
        loss = batching.summed_loss(model, one_pass)
        gradients = torch.autograd.grad(loss, learning, materialize_grads=True) if learning else ()
    return [
        loss.detach(),
        *([torch.cat([gradient.flatten() for gradient in gradients])] if gradients else []),
    ]


class TokenBudget:
    """How many tokens go through the model at once, lowered when the device runs out of memory."""

    def __init__(self, tokens: int, longest_row: int, model: Any, reporter: Reporter) -> None:
        self.tokens = tokens
        self._longest_row, self._model, self._reporter = longest_row, model, reporter

    def fit(self, work: Callable[[], Result]) -> Result:
        """Do `work`, again and more frugally if need be. A step's rows stay the same, and so does its result."""
        while True:
            try:
                return work()
            except RuntimeError as error:
                if not (is_out_of_memory(error) and self.economise()):
                    raise
            # Only here, outside the except block, has the traceback let go of its tensors.
            release_memory()

    def economise(self) -> bool:
        """False if nothing is left to give up."""
        if self.tokens > self._longest_row:
            self.tokens = max(self.tokens // 2, self._longest_row)
            self._reporter.notice(
                f"Memory ran out, so each step now goes in passes of {self.tokens:,} tokens."
            )
        elif self._model.supports_gradient_checkpointing and not recomputes_activations(self._model):
            checkpoint_activations(self._model)
            self._reporter.notice("Memory ran out, so activations are now computed again instead of kept.")
        else:
            return False
        return True


def checkpoint_activations(model: Any) -> None:
    # transformers renamed these in the course of version 5.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})


def recomputes_activations(model: Any) -> bool:
    renamed = hasattr(type(model), "is_activation_checkpointing")
    return model.is_activation_checkpointing if renamed else model.is_gradient_checkpointing
