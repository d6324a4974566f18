"""The one place where an example becomes tokens and a loss mask.

Each answer is trained on exactly the prompt that inference would build for it. Where a template
rewrites earlier turns (Qwen3 drops their reasoning), a conversation therefore gives several sequences.
"""

import math
import os
from array import array
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np
from jinja2 import TemplateError

from tune_magics.errors import TuneError
from tune_magics.records.examples import (
    Conversation,
    Example,
    FillIn,
    LossOn,
    Message,
    Text,
    is_learned,
    per_answer,
    tools_of,
    turns_of,
)
from tune_magics.records.models import ChatFormat
from tune_magics.worker.text.image_tokens import encode_with_images
from tune_magics.worker.text.typed_tokens import (
    TOKEN_BREAK,
    escape_tokens,
    special_pattern,
    with_reasoning_apart,
    without_stray_think,
)

ANCHOR = "\ufdd1"  # A Unicode noncharacter, so no one's text holds it.
FEW_ANSWERS = 16  # A conversation with more is rendered from excerpts, in linear time.

Result = TypeVar("Result")

FILL_IN_TOKENS = [
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),
]

# By the token that tells the family: what opens an answer's reasoning, and what closes it.
REASONING_MARKS = {"<|channel>": ("<|channel>thought\n", "\n<channel|>"), "[THINK]": ("[THINK]", "[/THINK]")}
THINK_MARKS = ("<think>\n", "\n</think>\n\n")


class TemplateRefusal(Exception):
    """The model's template rejects one conversation, for example over the order of its roles."""


@dataclass(frozen=True, slots=True)
class TokenSequence:
    ids: Sequence[int]
    trained: bytes
    """1 where the token is a prediction target."""

    @classmethod
    def of(cls, context: Sequence[int], targets: Sequence[int]) -> "TokenSequence":
        return cls(array("i", [*context, *targets]), bytes(len(context)) + b"\1" * len(targets))

    def cut(self, length: int) -> "TokenSequence":
        while 0 < length < len(self.ids) and self.ids[length - 1] < 0:  # Never within an image.
            length -= 1
        return TokenSequence(self.ids[:length], self.trained[:length])

    @property
    def target_count(self) -> int:
        return self.trained.count(1)

    def halves(self) -> tuple[list[int], list[int]]:
        """The last answer's prompt, and that answer."""
        start = self.trained.rindex(0, 0, self.trained.rindex(1)) + 1
        return list(self.ids[:start]), list(self.ids[start:])


Row = list[TokenSequence]
"""The sequences of one example."""


@dataclass(frozen=True)
class Turn:
    """One answer and the prompt that leads to it."""

    prompt_text: str
    prompt_ids: list[int]
    answer_ids: list[int]
    messages: list[Message] | None = None


class Renderer:
    """Turns examples into tokens, with one tokenizer and one chat format."""

    def __init__(self, tokenizer: Any, chat_format: ChatFormat, loss_on: LossOn = "answers") -> None:
        self.tokenizer = tokenizer
        self.loss_on = loss_on
        self.format = chat_format
        self.stop_ids: list[int] = tokenizer.convert_tokens_to_ids(list(chat_format.stop_tokens))
        added = tokenizer.added_tokens_decoder.values()
        special = [token.content for token in added if token.special]
        self.special_pattern = special_pattern([*special, *chat_format.stop_tokens])
        own = (marks for token, marks in REASONING_MARKS.items() if token in tokenizer.get_added_vocab())
        self._reasoning_marks = next(own, THINK_MARKS if "</think>" in chat_format.template else None)

    def render(self, example: Example, context: float = math.inf) -> Row:
        """An answer that starts past `context` gets no sequence of its own, unless it is the last."""
        chat = per_answer(example)[0]
        if isinstance(chat, Conversation) and self.loss_on != "last":
            as_row = self._whole_chat if self.loss_on == "all" else partial(self._chat_row, context=context)
            return self._with_messages(chat, as_row)
        turn = self.last_turn(example)
        ids = turn.prompt_ids + turn.answer_ids
        start = 1 if self.loss_on == "all" else len(turn.prompt_ids)
        return [TokenSequence.of(ids[:start], ids[start:])]

    def last_turn(self, example: Example) -> Turn:
        """Of a pair, this is the chosen answer."""
        match per_answer(example)[0]:
            case Text(text):
                return self._text_turn(text)
            case FillIn(prefix, middle, suffix):
                return self._fill_in_turn(*escape_tokens(self.special_pattern, [prefix, middle, suffix]))
            case chat:
                return self._with_messages(
                    chat,
                    lambda messages, tools: self._chat_turn(messages[: _answers(messages)[-1] + 1], tools),
                )

    def last_turn_within(self, example: Example, max_length: int) -> Turn | None:
        """The last answer whose prompt leaves it some room."""
        if len((turn := self.last_turn(example)).prompt_ids) < max_length:
            return turn
        messages = turns_of(example)
        shorter = [index + 1 for index in _answers(messages)[:-1]]

        def ending_at(end: int) -> Turn:
            return self.last_turn(Conversation(messages[:end], tools_of(example)))

        fitting = bisect_left(shorter, max_length, key=lambda end: len(ending_at(end).prompt_ids))
        return ending_at(shorter[fitting - 1]) if fitting else None

    def _with_messages(self, chat: Conversation, work: Callable[[list[Message], Any], Result]) -> Result:
        messages, tools = escape_tokens(self.special_pattern, [chat.messages, chat.tools])
        messages = list(map(without_stray_think, messages))
        if self._reasoning_marks not in (None, THINK_MARKS):
            messages = list(map(with_reasoning_apart, messages))
        try:
            return work(messages, tools)
        except TemplateRefusal:
            if not any("tool_calls" in message for message in messages):
                raise
            return work(_with_call_ids(messages), tools)

    def prompt_ids(self, messages: list[Message], **template_options: Any) -> list[int]:
        """The prompt for the next answer, as chat sends it."""
        return self._encode(
            self._apply(escape_tokens(self.special_pattern, messages), None, True, **template_options)
        )

    def answer_text(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode([token for token in ids if token not in self.stop_ids])

    def token_text(self, ids: Sequence[int]) -> str:
        """Decoded after a letter, or SentencePiece would drop a leading space."""
        return self.tokenizer.decode([*self.tokenizer.encode("a", add_special_tokens=False), *ids]).partition(
            "a"
        )[2]

    def _whole_chat(self, messages: list[Message], tools: Any) -> Row:
        """One sequence in which all is trained but the answers that are marked as context."""
        last = _answers(messages)[-1]
        turn = self._chat_turn(messages[: last + 1], tools)
        ids, stop = turn.prompt_ids + turn.answer_ids, self.stop_ids[0]
        # A template may move an answer once others follow, but as many turns still end before it.
        marked = {
            self._encode(self._apply(messages[:index], tools, True)).count(stop)
            for index, message in enumerate(messages[:last])
            if index and message["role"] == "assistant" and not is_learned(message)
        }
        ended = accumulate(token == stop for token in ids[:-1])
        trained = bytearray([0, *(count not in marked for count in ended)])
        trained[len(turn.prompt_ids) :] = b"\1" * len(turn.answer_ids)
        return [TokenSequence(array("i", ids), bytes(trained))]

    def _chat_row(self, messages: list[Message], tools: Any, context: float) -> Row:
        answers = _answers(messages)
        if len(answers) > FEW_ANSWERS:
            self._apply(messages[: answers[-1] + 1], tools, False)  # Raises at once if the template refuses.
            with suppress(TemplateRefusal, _NotLocal):
                return self._row_from_excerpts(messages, tools, context)
        row = _GrowingRow(context)
        for index in answers:
            turn = self._chat_turn(messages[: index + 1], tools)
            row.add(0, turn.prompt_ids, turn.answer_ids)
        return row.finish()

    def _row_from_excerpts(self, messages: list[Message], tools: Any, context: float) -> Row:
        """The same row in linear time, since rendering every prompt whole is quadratic in the turns.

        An excerpt of the opening and the latest turns shows how each prompt differs from the one before.
        The result is compared with the whole prompt at answers 1, 2, 4, 8 and so on, and at the last.
        """
        answers = _answers(messages)
        spoken = next(index for index, turn in enumerate(messages) if index and turn["role"] == "assistant")
        opening, row = messages[:spoken], _GrowingRow(context)
        before_question = 0
        for number, index in enumerate(answers):
            if number == 0:
                turn = self._chat_turn(messages[: index + 1], tools)
                row.add(0, turn.prompt_ids, turn.answer_ids)
                continue
            previous, first = answers[number - 1], max(number - 2, 0)
            if any(message["role"] == "user" for message in messages[previous:index]):
                # A new question may change all that followed the last one, such as the reasoning of tool calls.
                first, before_question = min(first, before_question), number - 1
            earlier = self._encode(self._apply(opening + messages[answers[first] : previous], tools, True))
            turn = self._chat_turn(opening + messages[answers[first] : index + 1], tools)
            shared = shared_length(earlier, turn.prompt_ids)
            kept = row.prompt_length - len(earlier[shared:])
            if kept < 0 or row.ids[kept : row.prompt_length].tolist() != earlier[shared:]:
                raise _NotLocal
            row.add(kept, turn.prompt_ids[shared:], turn.answer_ids)
            if number.bit_count() == 1 or index == answers[-1]:
                whole = self._chat_turn(messages[: index + 1], tools)
                if row.ids.tolist() != whole.prompt_ids + whole.answer_ids:
                    raise _NotLocal
        return row.finish()

    def _chat_turn(self, messages: list[Message], tools: Any) -> Turn:
        """The last of the messages is the answer."""
        before = messages[:-1]
        prompt = self._apply(before, tools, True)
        answer = self._answer_text(prompt, before, messages[-1], tools)
        prompt_ids = self._encode(prompt)
        return Turn(prompt, prompt_ids, self._encode_after(prompt, prompt_ids, answer), before)

    def _answer_text(self, prompt: str, before: list[Message], message: Message, tools: Any) -> str:
        whole = self._apply([*before, message], tools, False)
        if not whole.startswith(prompt):
            # Once an answer follows, the template writes the earlier turns differently (Mistral moves
            # the system prompt), so compare only what comes after the last of them.
            anchored = [*before[:-1], before[-1] | {"content": before[-1]["content"] + ANCHOR}]
            prompt = self._apply(anchored, tools, True).rpartition(ANCHOR)[2]
            whole = self._apply([*anchored, message], tools, False).rpartition(ANCHOR)[2]
        shared = len(os.path.commonprefix([prompt, whole]))  # noqa: RUF071
        if shared < len(prompt):  # Two special tokens may begin alike.
            tokens = self.special_pattern.finditer(whole)
            shared = next((token.start() for token in tokens if token.start() < shared < token.end()), shared)
        answer = whole[shared:]
        if prompt.rstrip().endswith("<think>") and "</think>" not in answer:
            # The prompt opens a reasoning block that the template leaves out of finished turns.
            reasoning, closed, _ = message["content"].partition("</think>")
            reasoning = reasoning.replace("<think>", "") if closed else message.get("reasoning_content", "")
            answer = f"{reasoning.strip()}\n</think>\n\n{answer.lstrip()}"
        thought = message.get("reasoning_content", "").strip()
        if self._reasoning_marks and thought not in answer and self._reasoning_marks[1].strip() not in answer:
            opening, closing = self._reasoning_marks  # The model reasons, but its template drops reasoning.
            if not prompt.rstrip().endswith(closing.strip()):
                answer = ("" if prompt.endswith(opening) else opening) + thought + closing + answer
        stops = self.format.stop_tokens
        ends = [answer.index(stop) + len(stop) for stop in stops if stop in answer]
        return answer[: min(ends)] if ends else answer + stops[0]

    def _text_turn(self, text: str) -> Turn:
        # Plain text is often a conversation that its author templated, so special tokens stay special.
        bos, eos = self.format.bos_token, self.format.eos_token
        if self.format.adds_bos and not text.startswith(bos):
            text = bos + text
        ids = self._encode(text if text.rstrip().endswith(self.format.stop_tokens) else text + eos)
        return Turn(self.tokenizer.decode(ids[:1]), ids[:1], ids[1:])

    def _fill_in_turn(self, prefix: str, middle: str, suffix: str) -> Turn:
        known = self.tokenizer.get_added_vocab()
        markers = next((tokens for tokens in FILL_IN_TOKENS if all(token in known for token in tokens)), None)
        if markers is None:
            raise TuneError(
                "These rows are prefix/middle/suffix, but this model has no fill-in-the-middle tokens.",
                "Choose a model that has them, such as Qwen/Qwen2.5-Coder-0.5B or ibm-granite/granite-4.0-350m.",
            )
        bos = self.format.bos_token if self.format.adds_bos else ""
        prompt = bos + markers[0] + prefix + markers[1] + suffix + markers[2]
        prompt_ids = self._encode(prompt)
        answer_ids = self._encode_after(prompt, prompt_ids, middle + self.format.eos_token)
        return Turn(prompt, prompt_ids, answer_ids)

    def _apply(self, messages: list[Message], tools: Any, open_answer: bool, **options: Any) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self.format.template,
                add_generation_prompt=open_answer,
                tokenize=False,
                **options,
            )
        except (TemplateError, TypeError) as error:
            raise TemplateRefusal(str(error)) from None

    def _encode(self, text: str) -> list[int]:
        return encode_with_images(text, self.format.images, self._encode_text)

    def _encode_text(self, text: str) -> list[int]:
        first, *rest = text.split(TOKEN_BREAK)
        ids: list[int] = self.tokenizer.encode(first, add_special_tokens=False)
        while self.format.bos_token and ids[:2] == [self.tokenizer.bos_token_id] * 2:
            del ids[0]
        for piece in rest:
            ids += self._encode_inside(piece)
        return ids

    def _encode_after(self, prompt: str, prompt_ids: list[int], answer: str) -> list[int]:
        together = self._encode(prompt + answer)
        if together[: len(prompt_ids)] == prompt_ids:
            return together[len(prompt_ids) :]
        # A token spans the boundary. At inference the prompt's tokens are already fixed, so they win.
        return [token for piece in answer.split(TOKEN_BREAK) for token in self._encode_inside(piece)]

    def _encode_inside(self, text: str) -> list[int]:
        """Encode text that continues other text, without the space that SentencePiece puts at a start."""
        for lead in ("\0", self.format.eos_token):
            lead_ids = self.tokenizer.encode(lead, add_special_tokens=False)
            ids = self.tokenizer.encode(lead + text, add_special_tokens=False)
            if ids[: len(lead_ids)] == lead_ids:
                break
        return ids[len(lead_ids) :]


class _NotLocal(Exception):
    """How the template writes a turn depends on turns far from it, as when it numbers them."""


class _GrowingRow:
    """Answers share a sequence for as long as each prompt continues the answer before it."""

    def __init__(self, context: float) -> None:
        self.ids, self.prompt_length = array("i"), 0
        self._trained, self._context = bytearray(), context
        self._first_target = 0
        self._row: Row = []

    def add(self, kept: int, rest_of_prompt: list[int], answer: list[int]) -> None:
        """The answer's prompt opens with the first `kept` of `ids`."""
        replaced = self.ids[kept:].tolist()
        continues = bool(self.ids) and rest_of_prompt[: len(replaced)] == replaced
        if not continues:
            if self.ids and self._first_target < self._context:
                self._row.append(TokenSequence(self.ids[:], bytes(self._trained)))
            del self._trained[min(kept, self._first_target) :]
        del self.ids[kept:]
        self.ids.extend(rest_of_prompt)
        self.prompt_length = len(self.ids)
        self._first_target = self._first_target if continues else self.prompt_length
        self._trained += bytes(len(self.ids) - len(self._trained)) + b"\1" * len(answer)
        self.ids.extend(answer)

    def finish(self) -> Row:
        return [*self._row, TokenSequence(self.ids, bytes(self._trained))] if self.ids else []


def _answers(messages: list[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if is_learned(message) and index > 0]


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    length = min(len(first), len(second))
    different = np.asarray(first[:length]) != np.asarray(second[:length])
    return int(different.argmax()) if different.any() else length


def own_starts(row: Row) -> list[int]:
    """Where each sequence stops repeating the one before it, or has its first target if that is sooner."""
    later = (min(shared_length(a.ids, b.ids), b.trained.index(1)) for a, b in pairwise(row))
    return [0, *later] if row else []


def _with_call_ids(messages: list[Message]) -> list[Message]:
    """Give tool calls the nine-character ids that Mistral's template insists on."""
    renamed: list[Message] = []
    waiting: list[tuple[str | None, str]] = []
    made = 0
    for message in messages:
        if message.get("tool_calls"):
            calls = [call | {"id": f"call{made + n:05d}"} for n, call in enumerate(message["tool_calls"])]
            made += len(calls)
            waiting = [
                (old.get("id"), new["id"]) for old, new in zip(message["tool_calls"], calls, strict=True)
            ]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and waiting:
            answered = next((ids for ids in waiting if ids[0] == message.get("tool_call_id")), waiting[0])
            waiting.remove(answered)
            message = message | {"tool_call_id": answered[1]}
        renamed.append(message)
    return renamed
