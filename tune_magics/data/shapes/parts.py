"""Read a turn's content parts: text, reasoning, tool calls and tool results, as each service spells them.

A part either has a `type` (OpenAI, Anthropic, LLaMA-Factory) or is named by its one key (Gemini, Bedrock).
"""

import string
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from tune_magics.data.rows import BrokenRow
from tune_magics.data.sensitive import quote
from tune_magics.data.shapes.image_slots import EDGE, names_images, references, slot
from tune_magics.data.shapes.json_values import as_text
from tune_magics.data.shapes.names import fold, is_marked, names
from tune_magics.data.shapes.tools import read_tool_calls
from tune_magics.records.examples import Message

_TEXT = names("text input_text output_text summary_text reasoning_text refusal")
_REASONING = names("thinking reasoning reasoning_content thought")
_CALL = names("tool_use tool_call function_call server_tool_use mcp_tool_use")
_RESULT = names("tool_result tool_response function_response mcp_tool_result")
_WITHOUT_TEXT = names("redacted_thinking cache_point step_start")
_IMAGE = names("image image_url input_image")
_MEDIA = names("inline_data file_data executable_code code_execution_result") | {
    f"{side}{medium}{form}"
    for side in ("", "input", "output")
    for medium in ("image", "audio", "video", "file", "document")
    for form in ("", "url")
}
_KINDS = _TEXT | _REASONING | _CALL | _RESULT | _WITHOUT_TEXT | _MEDIA
# Alone, these keys are more likely the JSON that the model is to write.
_ONLY_AS_TYPE = names("reasoning thought refusal summary_text reasoning_text tool_call tool_response")
_BESIDE_A_PART = names("thought thought_signature cache_control video_metadata media_resolution")
_UNSPACED = string.whitespace + "\xa0\u3000" + EDGE


@dataclass
class Content:
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    """As tool turns."""
    is_marked: bool = False
    """A part is marked as not to be learned."""

    @property
    def text(self) -> str:
        return "".join(
            "\n" + text if before[-1:].strip(_UNSPACED) and text[0].strip(_UNSPACED) else text
            for before, text in pairwise(["", *filter(None, self.texts)])
        )


def read_content(value: Any, role: str, position: int) -> Content:
    """Whatever is not text or parts is taken as JSON that the turn says."""
    if isinstance(value, dict) and isinstance(value.get("parts"), list) and _wraps_parts(value):
        value = value["parts"]
    parts = [value] if isinstance(value, dict) else value
    if not isinstance(parts, list) or not _are_parts(parts, role):
        return Content([as_text(value)])
    content = Content()
    for part in parts:
        if isinstance(part, str):
            content.texts.append(part)
        else:
            _add_part(content, {key: item for key, item in part.items() if item is not None}, position)
    return content


def holds_parts(value: Any, role: str) -> bool:
    """Whether a whole cell is content parts. An answer such as `[{"text": "Rome", "type": "city"}]` is not."""
    if isinstance(value, dict):
        return isinstance(value.get("parts"), list) and _wraps_parts(value)
    if not (isinstance(value, list) and value and all(isinstance(part, dict) for part in value)):
        return False
    if role != "assistant":
        return all(map(_kind, value))
    if any("type" in part for part in value):
        return all(_kind(part) for part in value) and any(
            _kind(part) in _CALL or (_kind(part) in _TEXT and _is_bare_text(part)) for part in value
        )
    kinds = list(map(_kind, value))
    return (
        all(kinds)
        and not _MEDIA.intersection(kinds)
        and (len(kinds) == 1 or value[0].keys() != value[1].keys())
    )


def _is_bare_text(part: dict[str, Any]) -> bool:
    return part.keys() <= {"type", "text", "value", "annotations", "citations", "logprobs", "cache_control"}


def _wraps_parts(value: dict[str, Any]) -> bool:
    """Gemini's content, or that of ChatGPT's export."""
    is_typed = all(isinstance(part, dict) and _kind(part) for part in value["parts"])
    return "content_type" in value or (value.keys() <= {"role", "parts"} and is_typed)


def _kind(part: dict[str, Any]) -> str | None:
    if kind := part.get("type") or part.get("content_type"):
        kind = fold(str(kind)).removesuffix("assetpointer")
        return kind if kind in _KINDS else None
    keys = [fold(key) for key, value in part.items() if value is not None]
    own = [key for key in keys if key not in _BESIDE_A_PART]
    if isinstance(part.get("thought"), str):
        return None
    return own[0] if len(own) == 1 and own[0] in _KINDS and own[0] not in _ONLY_AS_TYPE else None


def _are_parts(parts: list[Any], role: str) -> bool:
    """Tell content parts from an answer or a tool result that is itself JSON."""
    if all(isinstance(part, str) for part in parts):
        return role != "tool"
    return all(isinstance(part, str | dict) for part in parts) and any(
        _kind(part) for part in parts if isinstance(part, dict)
    )


def _add_part(content: Content, part: dict[str, Any], position: int) -> None:
    kind = _kind(part) or ("text" if "type" not in part and next(iter(part), "text") == "text" else None)
    fields = {fold(key): value for key, value in part.items()}
    inner = next((fields[key] for key in (kind, "text", "value") if key in fields), None)
    content.is_marked |= is_marked(fields)
    if kind in _REASONING or (kind in _TEXT and part.get("thought") is True):
        content.reasoning.append(
            reasoning_text(part.get("summary", part.get("content")) if inner is None else inner)
        )
    elif kind in _TEXT:
        content.texts.append(as_text(inner))
    elif kind in _CALL:
        content.calls += read_tool_calls(inner or part)
    elif kind in _RESULT:
        content.results.append(_result(inner if isinstance(inner, dict) else part, position))
    elif kind in _IMAGE and "content_type" not in part:  # ChatGPT's export has only an id.
        content.texts.append(slot(next(references(part), "")))
    elif kind == "inlinedata" and names_images(inner):
        content.texts.append(slot(next(references(inner))))
    elif kind not in _WITHOUT_TEXT:
        named = part.get("type") or part.get("content_type") or next(iter(part))
        raise BrokenRow("not-text", f"Turn {position + 1} has a part of type {quote(named)}.")


def reasoning_text(value: Any) -> str:
    match value:
        case {"reasoningText": inner} | {"text": inner}:
            return reasoning_text(inner)
        case {"redactedContent": _}:
            return ""
        case list():
            return "\n\n".join(filter(None, map(reasoning_text, value)))
    return as_text(value)


def _result(part: dict[str, Any], position: int) -> Message:
    fields = {fold(key): value for key, value in part.items() if value is not None}
    said = next(
        (fields[key] for key in ("content", "response", "output", "result", "value") if key in fields), ""
    )
    match said:
        case [{"json": value}] | {"type": "json" | "text", "value": value}:
            said = as_text(value)
    # Gemini's response is always an object, even if its one key is `text`.
    text = as_text(said) if "response" in fields else read_content(said, "tool", position).text
    turn: Message = {"role": "tool", "content": text}
    if ids := [fields[key] for key in ("tooluseid", "toolcallid", "callid", "id") if fields.get(key)]:
        turn["tool_call_id"] = as_text(ids[0])
    if "response" in fields and fields.get("name"):
        turn["name"] = as_text(fields["name"])
    return turn
