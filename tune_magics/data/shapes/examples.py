"""Make one example from the cells of one row."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tune_magics.data.rows import BrokenRow, Flaw
from tune_magics.data.sensitive import quote
from tune_magics.data.shapes.choices import choices_text
from tune_magics.data.shapes.containers import cell_text, cell_turns, is_request, request_tools
from tune_magics.data.shapes.image_slots import with_column
from tune_magics.data.shapes.json_values import as_text, is_blank, unpacked
from tune_magics.data.shapes.names import verdict
from tune_magics.data.shapes.parts import reasoning_text
from tune_magics.data.shapes.tools import read_tools
from tune_magics.data.shapes.transcripts import prompt_turns, transcript_turns, without_end
from tune_magics.data.shapes.turns import check_order, read_turns
from tune_magics.records.examples import (
    Conversation,
    Example,
    ExampleKind,
    Feedback,
    FillIn,
    Message,
    Preference,
    Prompt,
    Text,
    is_learned,
    turns_of,
)

Values = dict[str, Any]
"""A row's cells by role."""


def make_example(kind: ExampleKind, values: Values, system: str | None, flaws: list[Flaw]) -> Example:
    """Raises `BrokenRow` for a row that cannot be used, and adds to `flaws` for one that can."""
    if isinstance(prompt := values.get("prompt"), str) and (asked := prompt_turns(prompt)):
        values = _untemplated(values, asked)
    example = _MAKERS[kind](values, flaws)
    if isinstance(example, Text | FillIn):
        return example
    turns = turns_of(example)
    if turns[0]["role"] == "system" and is_blank(turns[0]["content"]):
        del turns[0]
    if turns[0]["role"] != "system":
        own = values.get("system")
        if opening := system if is_blank(own) else cell_text(own):
            turns.insert(0, {"role": "system", "content": opening})
    tools = values.get("tools")
    if is_blank(tools) and is_request(request := unpacked(values.get("prompt"))):
        tools = request_tools(request)
    if not is_blank(tools) and (tools := read_tools(tools)):
        return replace(example, tools=tools)
    return example


def _untemplated(values: Values, asked: list[Message]) -> Values:
    """The prompt as turns, and its answers without the template's end. What follows the last cue begins each."""
    begun = asked.pop()["content"] if asked[-1]["role"] == "assistant" else ""
    if re.fullmatch(r"<think>\s*</think>", begun):
        begun = ""
    values = values | {"prompt": asked}
    for role in ("response", "chosen", "rejected"):
        if isinstance(answer := values.get(role), str):
            values[role] = without_end(begun + answer) if without_end(answer) else ""
    return values


def _opening(values: Values) -> list[Message]:
    """Everything that the row gives before its answer column."""
    turns = _opening_text(values)
    return with_column(turns, values["image"]) if "image" in values else turns


def _opening_text(values: Values) -> list[Message]:
    turns = [] if is_blank(values.get("history")) else read_turns(values["history"])
    if not is_blank(values.get("messages")):
        return turns + read_turns(values["messages"])
    prompt = values.get("prompt")
    asked = [] if is_blank(prompt) else cell_turns(prompt, "user")
    for role, text_of in (("input", cell_text), ("choices", choices_text)):
        if is_blank(values.get(role)):
            continue
        if asked and asked[-1]["role"] == "user":
            asked[-1]["content"] += "\n\n" + text_of(values[role])
        else:
            asked.append({"role": "user", "content": text_of(values[role])})
    return turns + asked if asked else []


def _require_prompt(turns: list[Message]) -> None:
    for turn in turns:
        if turn["role"] == "user":
            return
    raise BrokenRow(
        "empty-prompt", "No user turn comes before the answer." if turns else "The prompt is empty."
    )


def _after(prompt: list[Message], answer: list[Message]) -> list[Message]:
    """An answer that repeats the conversation before it, without the repeat."""
    for known in (prompt, [turn for turn in prompt if turn["role"] != "system"]):
        if len(answer) > len(known) and answer[: len(known)] == known:
            return answer[len(known) :]
    return answer


def _answered_turns(values: Values, flaws: list[Flaw]) -> list[Message]:
    turns = _opening(values)
    is_answered = "messages" in values and turns and turns[-1]["role"] == "assistant"
    if "response" in values and not (
        is_answered and as_text(values["response"]) in ("", turns[-1]["content"])
    ):
        _require_prompt(turns)
        turns += _after(turns, cell_turns(values["response"], "assistant"))
    end = len(turns)
    while end and turns[end - 1]["role"] != "assistant":
        end -= 1
    if not end:
        raise BrokenRow(
            "no-answer", "No turn is from the assistant." if turns else "The conversation is empty."
        )
    if end < len(turns):
        flaws.append(Flaw("unanswered-turn", f"What follows turn {end} has no answer and is left out."))
        del turns[end:]
    _require_prompt(turns)
    check_order(turns, flaws)
    if not is_blank(values.get("reasoning")) and "</think>" not in turns[-1]["content"]:
        reasoning = reasoning_text(unpacked(values["reasoning"])).strip()
        turns[-1].setdefault(
            "reasoning_content", reasoning.removeprefix("<think>").removesuffix("</think>").strip()
        )
    return turns


def _conversation(values: Values, flaws: list[Flaw]) -> Conversation:
    turns = _answered_turns(values, flaws)
    while not is_learned(turns[-1]):  # Context serves only the answers after it.
        turns.pop()
        if not turns or (is_learned(turns[-1]) and not any(turn["role"] == "user" for turn in turns)):
            raise BrokenRow("marked-bad", "Every answer is marked as not to be learned.")
    return Conversation(turns)


def _judged(answer: list[Message], is_good: bool) -> list[Message]:
    """A bad answer may also be marked as not to be learned, which adds nothing. For a good one it is a contradiction."""
    if answer[-1].pop("weight", None) == 0 and is_good:
        raise BrokenRow("marked-bad", "The good answer is marked as not to be learned.")
    return answer


def _feedback(values: Values, flaws: list[Flaw]) -> Example:
    turns = _answered_turns(values, flaws)
    label = values.get("label")
    if (is_good := verdict(label)) is None:
        message = (
            "The label is empty." if is_blank(label) else f"The label {quote(label)} is neither good nor bad."
        )
        raise BrokenRow("bad-label", message)
    return Feedback(turns[:-1], _judged(turns[-1:], is_good), is_good)


def _preference(values: Values, flaws: list[Flaw]) -> Example:
    prompt = _opening(values)
    if "chosen" not in values:  # As in ms-swift, the conversation itself ends in the chosen answer.
        start = max((index + 1 for index, turn in enumerate(prompt) if turn["role"] == "user"), default=0)
        prompt, values = prompt[:start], values | {"chosen": prompt[start:]}
    sides = []
    for side in ("chosen", "rejected"):
        value = values.get(side)
        if is_blank(value):
            raise BrokenRow("empty-answer", f"The {side} answer is missing.")
        transcript = isinstance(value, str) and transcript_turns(value, any_names=not prompt)
        sides.append(transcript or cell_turns(value, "assistant"))
    chosen, rejected = sides
    if [{**turn, "content": turn["content"].strip()} for turn in chosen] == [
        {**turn, "content": turn["content"].strip()} for turn in rejected
    ]:
        raise BrokenRow("equal-answers", "The chosen and rejected answers are the same.")

    if chosen[0]["role"] != "assistant" and rejected[0]["role"] != "assistant":
        shared = 0
        while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
            shared += 1
        system = [turn for turn in prompt[:1] if turn["role"] == "system" != chosen[0]["role"]]
        prompt, chosen, rejected = system + chosen[:shared], chosen[shared:], rejected[shared:]
    elif prompt:
        if "messages" in values and prompt[-1:] == chosen:
            prompt = prompt[:-1]
        chosen, rejected = _after(prompt, chosen), _after(prompt, rejected)
    elif not values.keys() & {"prompt", "messages"} and len(chosen) == len(rejected) == 1:
        prompt = _cut_shared_opening(chosen[0], rejected[0])

    for answer in (chosen, rejected):
        if answer[0]["role"] != "assistant" or answer[-1]["role"] != "assistant":
            raise BrokenRow("bad-turn", "The chosen and rejected sides are not two answers to one prompt.")
    _require_prompt(prompt)
    check_order(prompt + chosen, flaws)
    check_order(prompt + rejected, [])
    return Preference(prompt, _judged(chosen, True), _judged(rejected, False))


def _cut_shared_opening(chosen: Message, rejected: Message) -> list[Message]:
    """With no prompt column, the prompt is what both texts start with, up to a sentence or else a word."""
    shared = os.path.commonprefix([chosen["content"], rejected["content"]])  # noqa: RUF071 (these are no paths)
    cut = re.match(r"(?s).*(?:[?:]\s|\n)", shared) or re.match(r"(?s).*\s", shared)
    if not cut:
        return []
    for turn in (chosen, rejected):
        turn["content"] = turn["content"][cut.end() :]
    return [{"role": "user", "content": cut[0].rstrip()}]


def _prompt(values: Values, flaws: list[Flaw]) -> Example:
    turns = _opening(values)
    _require_prompt(turns)
    check_order(turns, flaws)
    if "reference" not in values:
        return Prompt(turns)
    if is_blank(values["reference"]):
        raise BrokenRow("empty-answer", "The reference answer is empty.")
    reference = values["reference"]
    if isinstance(reference, list | dict):
        reference = cell_turns(reference, "assistant")[-1]["content"] or reference
    return Prompt(turns, as_text(reference))


def _text(values: Values, flaws: list[Flaw]) -> Example:
    if is_blank(values.get("text")):
        raise BrokenRow("empty-answer", "The text is empty.")
    return Text(as_text(values["text"]))


def _fill_in(values: Values, flaws: list[Flaw]) -> Example:
    example = FillIn(*(as_text(values.get(part)) for part in ("prefix", "middle", "suffix")))
    if not example.middle:  # White space is a real middle in code.
        raise BrokenRow("empty-answer", "The middle is empty.")
    return example


_MAKERS: dict[ExampleKind, Callable[[Values, list[Flaw]], Example]] = {
    "conversation": _conversation,
    "feedback": _feedback,
    "preference": _preference,
    "prompt": _prompt,
    "text": _text,
    "fill-in": _fill_in,
}
