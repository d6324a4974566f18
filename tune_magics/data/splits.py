"""Hold out a seeded share of the examples, such that nothing held out is also trained on."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from tune_magics.data.checked import CheckedData
from tune_magics.data.fingerprints import Indices, first_equal


def split_indices(data: CheckedData, fraction: float, seed: int) -> tuple[list[int], list[int]]:
    """The indices to train on and to hold out, each in order.

    Equal prompts and near duplicates stay on one side. Each label is held out in proportion and keeps a row
    for training, unless the wanted number cannot be reached otherwise. Generated rows are never held out.
    """
    rows = data.summary.rows
    wanted = min(round(fraction * rows), rows - len(data.generated) - (not data.generated))
    if wanted <= 0:
        return list(range(rows)), []
    held = _hold_out(_groups(data, data.resembles), data.label_numbers or [0] * rows, wanted, seed)
    if not wanted / 2 <= len(held) <= 2 * wanted:  # Near duplicates have chained most rows together.
        held = _hold_out(_groups(data, np.arange(rows)), data.label_numbers or [0] * rows, wanted, seed)
    return [row for row in range(rows) if row not in held], sorted(held)


def _hold_out(groups: list[list[int]], labels: Sequence[int], wanted: int, seed: int) -> set[int]:
    generator = random.Random(seed)
    generator.shuffle(groups)

    # Spread each label's groups evenly over a queue, so that any front part of it is a stratified sample.
    totals = Counter(labels)
    offsets = {label: generator.random() for label in totals}
    queued: Counter[int] = Counter()
    queue = []
    for group in groups:
        label = labels[group[0]]
        position = (queued[label] + offsets[label] * len(group)) / totals[label]
        queued[label] += len(group)
        queue.append((queued[label] >= totals[label], position, group))
    queue.sort(key=lambda entry: entry[:2])

    held: set[int] = set()
    for _, _, group in queue:
        if len(held) + len(group) <= wanted:
            held.update(group)
    smallest = min(groups, key=len, default=[])
    return set(smallest) if not held and len(groups) > 1 else held


def _groups(data: CheckedData, resembles: Indices) -> list[list[int]]:
    """The sets of rows that are linked by an equal prompt or by being near duplicates."""
    parents = first_equal(data.fingerprints.prompt).tolist()

    def root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    for row in np.flatnonzero(resembles != np.arange(len(parents))).tolist():
        parents[root(row)] = root(int(resembles[row]))
    members = defaultdict(list)
    for row in range(len(parents)):
        members[root(row)].append(row)
    return [group for group in members.values() if not any(row in data.generated for row in group)]
