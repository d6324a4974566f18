"""Give the tokens of each image ids of their own, below zero.

Two prompts then share a prefix exactly when their words and their images are the same, so prefix trees, the
generator and the label search need to know nothing about images. The ids hold only within one process.
"""

import functools
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, groupby
from typing import NamedTuple

from tune_magics.base_models.vision import placed
from tune_magics.errors import TuneError
from tune_magics.records.images import IMAGE_SIGN, MARK, Image, images_in
from tune_magics.records.models import ImageFormat


class Span(NamedTuple):
    """Tokens that follow each other in one image."""

    start: int
    """Where they begin among the ids that were searched."""
    length: int
    image: Image
    first: int
    """The number of the first one within the image."""


class ImageTokens:
    def __init__(self, form: ImageFormat) -> None:
        self.format = form
        self._ids: dict[Image, range] = {}
        self._starts, self._images, self._lock = [1], list[Image](), threading.Lock()

    def ids(self, image: Image) -> range:
        with self._lock:
            if image not in self._ids:
                self._images.append(image)
                self._starts.append(self._starts[-1] + placed(self.format, image).tokens)
                self._ids[image] = range(-self._starts[-2], -self._starts[-1], -1)
        return self._ids[image]

    def spans(self, ids: Sequence[int]) -> Iterator[Span]:
        # Within an image, a token's place and its id add up to the same number.
        found = ((place, token) for place, token in enumerate(ids) if token < 0)
        for _, group in groupby(found, sum):
            (start, token), *rest = group
            number = bisect_right(self._starts, -token) - 1
            yield Span(start, 1 + len(rest), self._images[number], -token - self._starts[number])

    def renumbered(self, ids: Sequence[int], text: str) -> list[int]:
        """The ids that another process gave to `text`, as this one gives them."""
        own = chain.from_iterable(map(self.ids, images_in(text)))
        return [token if token >= 0 else next(own) for token in ids]


@functools.cache
def image_tokens(form: ImageFormat) -> ImageTokens:
    return ImageTokens(form)


def encode_with_images(text: str, form: ImageFormat | None, encode: Callable[[str], list[int]]) -> list[int]:
    if IMAGE_SIGN not in text or not (images := images_in(text)):
        return encode(text)
    if form is None:
        raise TuneError(
            "This model was not trained on images here, so it is not known how to show it one.",
            "Train on rows with images first. For data, --columns image= leaves its images out.",
        )
    waiting, *texts = MARK.split(text)[::4]
    ids: list[int] = []
    for image, following in zip(images, texts, strict=True):
        own, tokens = placed(form, image), image_tokens(form).ids(image)
        for tile, before in enumerate(own.texts[:-1]):
            ids += [*encode(waiting + before), *tokens[tile * own.tile_tokens : (tile + 1) * own.tile_tokens]]
            waiting = ""
        waiting = own.texts[-1] + following
    return ids + encode(waiting)


def text_ids(ids: Sequence[int]) -> list[int]:
    return [token for token in ids if token >= 0]
