"""Contexts as nodes of one trie, so that a predictor can see what it has already computed."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

LogProbabilities = NDArray[np.float32]


class Node:
    """The tokens from the root down to here. The root itself is the empty context."""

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


class Predictor(Protocol):
    batch_rows: int
    batch_tokens: int

    def predict(self, nodes: Sequence[Node]) -> Iterator[LogProbabilities]:
        """The next token's distribution after each node. Only a few exist at a time."""

    def forget_beyond(self, stem: Node) -> None:
        """Free what was computed for any node but `stem` and its ancestors."""
