"""The job behind `check --model`: measure the rows in tokens, and store each as the model sees it."""

import functools
import math
import random
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any, cast

from tune_magics.base_models.download import model_folder
from tune_magics.records.base import Reporter
from tune_magics.records.examples import Text, read_examples
from tune_magics.records.jobs import TokensRequest, TrainSettings
from tune_magics.records.reports import TokenReport
from tune_magics.store.folders import TokensFolder, write_views
from tune_magics.worker.kernels.prefix_tree import build_trees
from tune_magics.worker.loading import context_of, image_format_for, load_config, load_tokenizer
from tune_magics.worker.text.chat_format import apply_formatting
from tune_magics.worker.text.corpus import (
    Rendered,
    default_max_length,
    find_token_problems,
    render_all,
    renderer_for,
)
from tune_magics.worker.text.rendering import FEW_ANSWERS, Renderer, Row, own_starts

HISTOGRAM_BINS = 32
SAMPLED_BATCHES = 50


def check_tokens(folder: TokensFolder, reporter: Reporter) -> None:
    job = cast(TokensRequest, folder.read_job())
    base = model_folder(job.model, reporter, weights=False)
    config = load_config(base, job)
    context = context_of(config)
    located = list(read_examples(folder.examples_file))
    tokenizer = load_tokenizer(base, job)
    apply_formatting(tokenizer, job.formatting)
    images = image_format_for(located, config, job, job.formatting.image_size)
    renderer = renderer_for(tokenizer, located, job.formatting.loss_on, images)
    rendered = render_all(renderer, located, context, reporter)

    suggested = default_max_length(rendered, context)
    max_length = min(job.max_length or suggested, context)
    rows = [row for item in rendered for row in item.within(max_length)]
    tokens = sum(len(sequence.ids) for row in rows for sequence in row)
    lengths = [item.length for item in rendered]
    found = find_token_problems(renderer, rendered, max_length)
    viewer = TokenViewer(renderer)
    write_views(folder.views_file, (viewer.views(item, max_length) for item in rendered))
    report = TokenReport(
        model=job.model.public_name,
        histogram=_histogram(lengths),
        median_length=round(statistics.median(lengths)),
        shortest=min(lengths),
        longest=max(lengths),
        suggested_max_length=suggested,
        max_length=max_length,
        tokens=tokens,
        trained_share=sum(sequence.target_count for row in rows for sequence in row) / max(tokens, 1),
        shared_share=_shared_share(rows),
        image_format=images,
        stop_token=renderer.format.stop_tokens[0],
        **vars(found),
    )
    folder.result_file.write_text(report.model_dump_json(), encoding="utf-8")


class TokenViewer:
    """Shows a row as the text of each token, with a mark for whether it is trained. See `TokenView`."""

    def __init__(self, renderer: Renderer) -> None:
        self._text_of = functools.cache(renderer.token_text)
        self._special = set(renderer.tokenizer.get_added_vocab().values())

    def views(self, item: Rendered, max_length: int) -> list[dict[str, Any]]:
        limit = math.inf if isinstance(item.example, Text) else max_length
        views = []
        for sequence, own in zip(item.sequences, own_starts(item.sequences), strict=True):
            # Spelling out all the earlier turns for each answer would be quadratic in the turns.
            start = own if len(item.sequences) > FEW_ANSWERS else 0
            pieces, marks = ([f"[{start:,} tokens as above] "], "c") if start else ([], "")
            for end in range(start + 1, len(sequence.ids) + 1):
                if sequence.ids[end - 1] >= 0:
                    text = self._text_of(tuple(sequence.ids[start:end]))
                elif sequence.ids[end] >= 0:
                    text = f"[{end - start:,} image tokens]"
                else:
                    continue
                if text.endswith("\ufffd") and end - start < 4 and end < len(sequence.ids):
                    continue  # Part of a character, which the next token completes.
                mark = "x" if start >= limit else "t" if sequence.trained[end - 1] else "c"
                marks += mark.upper() if sequence.ids[start] in self._special and text.strip() else mark
                pieces.append(text)
                start = end
            views.append({"pieces": pieces, "marks": marks})
        return views


def _histogram(lengths: Sequence[int]) -> list[tuple[int, int]]:
    width = max(1, math.ceil((max(lengths) - min(lengths)) / HISTOGRAM_BINS))
    counts = Counter(math.ceil(length / width) for length in lengths)
    return [(bin * width, counts[bin]) for bin in range(min(counts), max(counts) + 1)]


def _shared_share(rows: list[Row]) -> float:
    batch_size = TrainSettings().batch_size
    sample = random.Random(0).sample(rows, min(len(rows), SAMPLED_BATCHES * batch_size))
    separate = distinct = 0
    for start in range(0, len(sample), batch_size):
        sequences = [sequence for row in sample[start : start + batch_size] for sequence in row]
        separate += sum(sequence.trained.rindex(1) for sequence in sequences)
        distinct += sum(len(tree.tokens) for tree in build_trees(sequences, budget=separate))
    return 1 - distinct / separate if separate else 0.0
