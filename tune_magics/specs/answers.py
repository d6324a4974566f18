"""What a model made of the rows of an evaluation."""

from tune_magics.specs.base import Spec


class Answer(Spec, frozen=True):
    text: str | None = None
    """The greedy answer. None if none was asked for."""
    stopped: bool = False
    summed_loss: float = 0.0
    """Over the expected answer's tokens, of which there are `loss_tokens`."""
    loss_tokens: int = 0
    likeliest: str | None = None
    """The label with the highest likelihood."""
    confidence: float | None = None
    """That label's share of the likelihood of all labels."""
    skipped: str | None = None
    """Why the row could not be put to the model."""
