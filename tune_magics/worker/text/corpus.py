"""Tokenise a whole dataset: choose its chat format and length limit, and find the problems that show in tokens."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tune_magics.data.checks.findings import ProblemLog, place_of
from tune_magics.data.rows import Flaw
from tune_magics.planning.defaults import suggested_max_length
from tune_magics.records.base import Reporter
from tune_magics.records.examples import (
    Conversation,
    Example,
    Located,
    LossOn,
    Text,
    as_dict,
    is_learned,
    tools_of,
    turns_of,
)
from tune_magics.records.models import ImageFormat
from tune_magics.records.reports import Finding, Problem
from tune_magics.worker.text.chat_format import build_chat_format
from tune_magics.worker.text.image_tokens import text_ids
from tune_magics.worker.text.rendering import Renderer, Row, TemplateRefusal, TokenSequence, own_starts
from tune_magics.worker.text.typed_tokens import has_stray_think, opens_with_reasoning

LONGEST_TEXT_WINDOW = 2048


@dataclass(frozen=True, slots=True)
class Rendered:
    """An example with its tokens."""

    line: int
    file: str | None
    example: Example
    sequences: Row
    refusal: str | None
    """Why the template would not take the row, which then has no sequences."""

    @property
    def length(self) -> int:
        return max((len(sequence.ids) for sequence in self.sequences), default=0)

    def within(self, max_length: int) -> list[Row]:
        """What is trained: one row, none if no answer fits, or several windows of a long text."""
        if isinstance(self.example, Text):
            ids = self.sequences[0].ids
            # Windows overlap by one token, so that every token is predicted exactly once.
            windows = (ids[start : start + max_length] for start in range(0, len(ids) - 1, max_length - 1))
            return [[TokenSequence.of(window[:1], window[1:])] for window in windows]
        kept = [cut for sequence in self.sequences if (cut := sequence.cut(max_length)).target_count]
        return [kept] if kept else []


@dataclass(frozen=True)
class TokenFindings:
    findings: list[Finding]
    problems: list[Problem]
    flagged: dict[str, list[int]]


def renderer_for(
    tokenizer: Any, located: Sequence[Located], loss_on: LossOn = "answers", images: ImageFormat | None = None
) -> Renderer:
    """With the chat format that suits these rows: their shared system prompt, reasoning and tools."""
    chats = [example.messages for _, _, example in located if isinstance(example, Conversation)]
    systems = {turns[0]["content"] if turns[0]["role"] == "system" else None for turns in chats}
    answers = [turn for turns in chats for turn in turns if turn["role"] == "assistant"]
    chat_format = build_chat_format(
        tokenizer,
        system=systems.pop() if len(systems) == 1 else None,
        thinking=any(opens_with_reasoning(turn) or turn.get("reasoning_content") for turn in answers),
        tools=any(tools_of(example) for _, _, example in located)
        or any("tool_calls" in turn for turn in answers),
        images=images,
    )
    return Renderer(tokenizer, chat_format, loss_on)


def render_all(
    renderer: Renderer, located: Sequence[Located], context: int, reporter: Reporter
) -> list[Rendered]:
    rendered = []
    for done, (line, file, example) in enumerate(located):
        reporter.phase("Tokenising", done, len(located))
        try:
            rendered.append(Rendered(line, file, example, renderer.render(example, context), None))
        except TemplateRefusal as refusal:
            rendered.append(Rendered(line, file, example, [], str(refusal)))
    return rendered


def default_max_length(rendered: Sequence[Rendered], context: int) -> int:
    if isinstance(rendered[0].example, Text):
        context = min(context, LONGEST_TEXT_WINDOW)
    return suggested_max_length([max(row.length, 1) for row in rendered], context)


def find_token_problems(renderer: Renderer, rendered: Sequence[Rendered], max_length: int) -> TokenFindings:
    files = {file: number for number, file in enumerate(dict.fromkeys(row.file for row in rendered))}
    log = ProblemLog(list(files))
    for index, row in enumerate(rendered):
        for flaw in _flaws(renderer, row, max_length):
            log.add(flaw, place_of(files[row.file], row.line), index)
    findings = list(log.findings())
    return TokenFindings(
        findings, list(log.problems()), {each.code: log.flagged(each.code) for each in findings}
    )


def _flaws(renderer: Renderer, row: Rendered, max_length: int) -> Iterator[Flaw]:
    is_text = isinstance(row.example, Text)
    if row.refusal is not None:
        yield Flaw("template-refuses", f"The template says: {row.refusal[:200]}")
    elif row.length > max_length and not is_text:
        code = "stop-cut-off" if row.within(max_length) else "answer-cut-off"
        yield Flaw(code, f"The row has {row.length:,} tokens and the limit is {max_length:,}.")
    turns = turns_of(row.example)
    if any(map(has_stray_think, turns)):
        yield Flaw("stray-think", "The answer contains </think>.")
    learned = list(filter(is_learned, turns))[-1 if renderer.loss_on == "last" else 0 :]
    reasoning = next(
        (turn["reasoning_content"].split() for turn in learned if turn.get("reasoning_content")), None
    )
    if reasoning and row.sequences:
        parts = zip(row.sequences, own_starts(row.sequences), strict=True)
        texts = (renderer.tokenizer.decode(text_ids(part.ids[start:])) for part, start in parts)
        rendered = " ".join(" ".join(texts).split())
        if " ".join(reasoning[:8]) not in rendered:
            yield Flaw("reasoning-dropped", "The row has reasoning_content.")
    if token := renderer.special_pattern.search(json.dumps(as_dict(row.example), ensure_ascii=False)):
        yield Flaw("special-token-in-text" if is_text else "special-token", f"The text contains {token[0]}.")
