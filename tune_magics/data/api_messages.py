"""Turns as OpenAI's chat API takes them."""

import json
from collections.abc import Iterable

from tune_magics.data.images import data_url
from tune_magics.records.examples import Message
from tune_magics.records.images import MARK, image_files, images_in


def api_messages(turns: Iterable[Message]) -> list[Message]:
    """The API wants an id on every call of a tool, which its result repeats."""
    messages: list[Message] = []
    unanswered: list[str] = []
    for place, turn in enumerate(turns):
        message: Message = {"role": turn["role"], "content": _content(turn["content"])}
        for number, call in enumerate(turn.get("tool_calls", ())):
            unanswered.append(call.get("id") or f"call{place:03d}{number:02d}")
            function = {
                "name": call["function"]["name"],
                "arguments": json.dumps(call["function"]["arguments"]),
            }
            message.setdefault("tool_calls", []).append(
                {"id": unanswered[-1], "type": "function", "function": function}
            )
        if turn["role"] == "tool":
            next_call = unanswered.pop(0) if unanswered else ""
            message["tool_call_id"] = turn.get("tool_call_id") or next_call
        messages.append(message)
    return messages


def _content(text: str) -> object:
    if not (images := images_in(text)):
        return text
    parts: list[object] = []
    for words, image in zip(MARK.split(text)[::4], [*images, None], strict=True):
        parts += [{"type": "text", "text": words}] if words else []
        parts += (
            [{"type": "image_url", "image_url": {"url": data_url(image_files.read(image))}}] if image else []
        )
    return parts
