"""Whether the longer answer of a pair is nearly always the chosen one, or nearly never."""

from collections import Counter
from collections.abc import Iterator

from tune_magics.data.rows import Flaw
from tune_magics.specs.base import Example

LOPSIDED = 0.7
# Standard errors from an even split, so that a few pairs prove nothing.
SIGNIFICANT = 3


class LengthBias:
    def __init__(self) -> None:
        self._chosen_is: Counter[str] = Counter()

    def add(self, example: Example) -> None:
        if "rejected" in example:
            chosen, rejected = (
                sum(len(turn["content"]) for turn in example[side]) for side in ("chosen", "rejected")
            )
            self._chosen_is[
                "longer" if chosen > rejected else "shorter" if chosen < rejected else "as long"
            ] += 1

    def flaws(self) -> Iterator[Flaw]:
        pairs = self._chosen_is.total()
        for way in ("longer", "shorter"):
            count = self._chosen_is[way]
            if count > LOPSIDED * pairs and 2 * count - pairs >= SIGNIFICANT * pairs**0.5:
                yield Flaw(
                    "length-bias",
                    f"The chosen answer is the {way} one in {count / pairs:.0%} of {pairs:,} pairs.",
                )
