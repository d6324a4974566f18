"""The one generator: many prompts at a time, on any predictor, with a finished row's place given to the next.

While a batch is too small to keep the device busy, an answer that repeats earlier text also tries what followed there, as
a draft (prompt lookup). A drafted token is kept only if the model picks it too, so no answer changes.
"""

import functools
import math
import random
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tune_magics.worker.process import is_out_of_memory
from tune_magics.worker.text.rendering import shared_length

LogProbabilities = NDArray[np.float32]

# New rows wait until this share of the batch is free, so that their prompts go through the model together.
REFILL_SHARE = 1 / 8
CHAIN_NODES = 64
REPEATS = (8, 4, 2)  # The lengths that are looked for, in tokens.
MOST_REJECTED = 512


@dataclass(frozen=True)
class Question:
    prompt: list[int]
    expected: list[int]
    max_tokens: int
    """0 asks for the loss alone."""
    choose: Callable[[list[int], LogProbabilities], int] | None = None
    """Picks the next token in the generator's place, from the answer so far and the model's prediction."""


class Node:
    """A node of a prefix tree. It stands for the tokens from the root, which is empty, down to itself."""

    __slots__ = ("children", "length", "parent", "token")

    def __init__(self, parent: "Node | None" = None, token: int = -1) -> None:
        self.parent, self.token = parent, token
        self.length: int = parent.length + 1 if parent else 0
        self.children: dict[int, Node] = {}

    def after(self, tokens: Iterable[int]) -> "Node":
        node = self
        for token in tokens:
            if token not in node.children:
                node.children[token] = Node(node, token)
            node = node.children[token]
        return node

    def upwards(self) -> Iterator["Node"]:
        node = self
        while node.parent is not None:
            yield node
            node = node.parent


def with_ancestors(nodes: Iterable[Node], known: Collection[Node] = ()) -> dict[Node, None]:
    """Those that are not `known`, each after its parent."""
    found: dict[Node, None] = {}
    for node in nodes:
        new = []
        for ancestor in node.upwards():
            if ancestor in known or ancestor in found:
                break
            new.append(ancestor)
        found.update(dict.fromkeys(reversed(new)))
    return found


def chains(nodes: Iterable[Node], longest: float = math.inf) -> list[list[Node]]:
    """Cut nodes into runs in which each is the child of the one before."""
    found: list[list[Node]] = []
    for node in nodes:
        if not found or node.parent is not found[-1][-1] or len(found[-1]) == longest:
            found.append([])
        found[-1].append(node)
    return found


class Predictor(ABC):
    """A model that says what follows a node. It keeps what it has computed until it is told to forget."""

    batch_rows: int
    batch_tokens: int
    cheap_nodes = 0
    """A pass with so many nodes takes little longer than with one. Drafts fill it up."""

    @abstractmethod
    def predict(self, nodes: Sequence[Node]) -> Iterator[LogProbabilities]:
        """The next token's distribution after each node. Only a few exist at a time."""

    @abstractmethod
    def forget_all_but(self, kept: Collection[Node]) -> None:
        """`kept` holds the ancestors of each of its nodes."""

    def pick(self, nodes: Sequence[Node], temperature: float, draws: Sequence[float]) -> list[int]:
        """The token after each node: the likeliest, or the one at which the probabilities add up to its draw."""
        if not temperature:
            return [int(distribution.argmax()) for distribution in self.predict(nodes)]
        sums = (np.exp((row - row.max()) / temperature).cumsum(dtype=float) for row in self.predict(nodes))
        return [int(row.searchsorted(draw * row[-1], "right")) for row, draw in zip(sums, draws, strict=True)]

    def score(self, nodes: Sequence[Node], tokens: Sequence[int]) -> list[float]:
        """The log-probability of each token after its node."""
        return [float(row[token]) for row, token in zip(self.predict(nodes), tokens, strict=True)]


@dataclass
class _Row:
    index: int
    question: Question
    chance: random.Random
    size: int
    """The tokens that it may come to hold."""
    start: Node
    tip: Node
    text: str
    """The prompt and the answer with a character for each token, since strings are quick to search."""
    answer: list[int] = field(default_factory=list)
    draws: list[float] = field(default_factory=list)
    """A random number for each place in the answer."""

    def add(self, token: int) -> None:
        self.answer.append(token)
        self.tip, self.text = self.tip.after([token]), self.text + _as_text([token])

    def next_draws(self, count: int) -> list[float]:
        while len(self.draws) < len(self.answer) + count:
            self.draws.append(self.chance.random())
        return self.draws[len(self.answer) :][:count]

    def draft(self, most: int) -> list[int]:
        """What followed the last time that the text ended as it does now. A longer repeat earns a longer draft."""
        most = min(most, self.question.max_tokens - len(self.answer) - 1)
        for length in REPEATS if most > 0 else ():
            if (start := self.text.rfind(self.text[-length:], 0, -1)) >= 0:
                following = self.text[start + length :][: min(2 * length, most)].partition("\0")[0]
                return [ord(character) - 1 for character in following]
        return []


def _as_text(tokens: Iterable[int]) -> str:
    """An image's tokens, which are below zero, all become the null character."""
    return "".join(chr(max(token + 1, 0)) for token in tokens)


def generate_all(
    predictor: Predictor,
    questions: Sequence[Question],
    stop_ids: Collection[int],
    temperature: float = 0,
    seed: int = 0,
    on_start: Callable[[list[int], list[Node]], None] = lambda indices, prompts: None,
) -> Iterator[tuple[int, list[int]]]:
    """Yield each question's index with its answer, as they end. That has its stop token, unless it was cut off.

    A row's random numbers are its own, so its answer does not depend on the rows beside it.
    `on_start` is called with rows that join the batch, while the predictor has room for their prompts.
    """
    prompts = (question.prompt for question in questions)
    opening = functools.reduce(lambda a, b: a[: shared_length(a, b)], prompts) if questions else []
    stem = Node().after(opening)

    def size(index: int) -> int:
        question = questions[index]
        return len(question.prompt) - len(opening) + len(question.expected) + question.max_tokens

    def order(index: int) -> tuple[int, list[int]]:
        """Long answers first, so that none is left to end alone. Like prompts go together, to share their start."""
        return -len(questions[index].expected).bit_length(), questions[index].prompt

    waiting, going = deque(sorted(range(len(questions)), key=order)), list[_Row]()

    def forget() -> None:
        # The expected answer is kept too. Where the model gives just that, nothing is left to compute.
        ends = [node for row in going for node in (row.tip, row.start.after(row.question.expected[:-1]))]
        kept = with_ancestors([stem, *ends])
        for node in [stem, *kept]:
            node.children = {token: child for token, child in node.children.items() if child in kept}
        predictor.forget_all_but(kept)

    def refill() -> None:
        forget()
        first, room = len(going), predictor.batch_tokens - sum(row.size for row in going)
        while waiting and (not going or (len(going) < predictor.batch_rows and size(waiting[0]) <= room)):
            index = waiting.popleft()
            question, chance = questions[index], random.Random(f"{seed} {index}")
            start = stem.after(question.prompt[len(opening) :])
            going.append(_Row(index, question, chance, size(index), start, start, _as_text(question.prompt)))
            room -= size(index)
        if new := going[first:]:
            on_start([row.index for row in new], [row.start for row in new])

    def has_ended(row: _Row) -> bool:
        return len(row.answer) >= row.question.max_tokens or any(
            token in stop_ids for token in row.answer[-1:]
        )

    filled = rejected = 0
    while waiting or going:
        try:
            if waiting and len(going) <= (1 - REFILL_SHARE) * filled:
                refill()
                filled = len(going)
            if rejected > MOST_REJECTED:
                forget()
                rejected = 0
            rejected += _advance(
                predictor, [row for row in going if not has_ended(row)], stop_ids, temperature
            )
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or len(going) < 2:
                raise
            predictor.batch_rows = len(going) // 2
            predictor.forget_all_but(())
            waiting.extendleft(row.index for row in reversed(going))
            going.clear()
        yield from ((row.index, row.answer) for row in going if has_ended(row))
        going[:] = [row for row in going if not has_ended(row)]


def _advance(
    predictor: Predictor, rows: Sequence[_Row], stop_ids: Collection[int], temperature: float
) -> int:
    """Lengthen each answer by one token or more. Returns how many drafted tokens were rejected."""
    free = [row for row in rows if not row.question.choose]
    held = [(row, row.question.choose) for row in rows if row.question.choose]
    drafts = [row.draft(predictor.cheap_nodes // len(free) - 1) for row in free]
    nodes, draws, rejected = list[Node](), list[float](), 0
    for row, draft in zip(free, drafts, strict=True):
        nodes += accumulate(draft, lambda node, token: node.after([token]), initial=row.tip)
        draws += row.next_draws(len(draft) + 1)
    picked = iter(predictor.pick(nodes, temperature, draws))
    distributions = predictor.predict([row.tip for row, _ in held])
    for (row, choose), found in zip(held, distributions, strict=True):
        row.add(choose(row.answer, found))
    for row, draft in zip(free, drafts, strict=True):
        tokens = list(islice(picked, len(draft) + 1))
        kept = next(
            (n for n, token in enumerate(draft) if token != tokens[n] or token in stop_ids), len(draft)
        )
        rejected += len(draft) - kept
        for token in tokens[: kept + 1]:
            row.add(token)
    return rejected


class OneSequence(Protocol):
    def rewind(self, length: int = 0) -> bool:
        """Forget all but the first tokens. False if everything had to go."""

    def feed(self, tokens: Sequence[int], keep: int = 1) -> LogProbabilities:
        """Append tokens, and return the logits after each of the last `keep`."""


class SequencePredictor(Predictor):
    """For a model that cannot attend over a tree."""

    batch_rows, batch_tokens = 1, 0

    def __init__(self, sequence: OneSequence) -> None:
        self._sequence = sequence
        self._held: list[int] = []

    def predict(self, nodes: Sequence[Node]) -> Iterator[LogProbabilities]:
        for chain in chains(nodes, CHAIN_NODES):
            tokens = [node.token for node in chain[-1].upwards()][::-1]
            reused = shared_length(self._held, tokens[: -len(chain)])
            if reused < len(self._held) and not self._sequence.rewind(reused):
                reused = 0
            logits = self._sequence.feed(tokens[reused:], len(chain))
            self._held = tokens
            shifted = logits - logits.max(-1, keepdims=True)
            yield from shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))

    def forget_all_but(self, kept: Collection[Node]) -> None:
        """The next row overwrites this one anyway."""
