"""The requests of OpenAI's chat and completions API, and its form of an error."""

import hashlib
import json
import weakref
from contextlib import suppress
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from tune_magics.data.images import take_embedded
from tune_magics.data.rows import BrokenRow
from tune_magics.records.examples import Message, Tools
from tune_magics.records.images import IMAGE_SIGN, image_files, images_in
from tune_magics.records.resident import Sampling

MOST_STOPS, LONGEST_STOP = 16, 1000


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Fields(BaseModel):
    """As at OpenAI, null means the default. Fields that do not concern a local model are ignored."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return (
            {name: value for name, value in given.items() if value is not None}
            if isinstance(given, dict)
            else given
        )


def _as_text(content: Any) -> Any:
    """With a mark for each image. Text itself cannot make one."""
    if not isinstance(content, list):
        return content.replace(IMAGE_SIGN, "") if isinstance(content, str) else content
    joined, after_text = "", False
    for part in content:
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                joined, after_text = joined + "\n" * after_text + text.replace(IMAGE_SIGN, ""), True
            case {"type": "image_url", "image_url": {"url": str(url)} | str(url)} if url.startswith("data:"):
                try:
                    joined, after_text = joined + take_embedded(url).mark, False
                except BrokenRow as broken:
                    raise ValueError(broken.flaw.message) from None
            case {"type": "image_url"}:
                raise ValueError("an image must come as a data URL, since this server fetches nothing")
            case {"type": "text" | "refusal"}:
                raise ValueError("a part has no text")
            case _:
                kind = part.get("type") if isinstance(part, dict) else None
                raise ValueError(
                    f"this server reads only parts of the types text and image_url, and not {kind!r}"
                )
    return joined


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class FunctionCall(Fields):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Fields):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatTurn(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | None, BeforeValidator(_as_text)] = None
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = []
    tool_call_id: str = ""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        for image in images_in(self.content or ""):
            weakref.finalize(self, image_files.drop_bytes, image)
        return self


class Function(Fields):
    name: str = Field(pattern=r"^[\w.-]{1,128}$")
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: bool = False


class Tool(Fields):
    type: Literal["function"]
    function: Function


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: list[Tool]


def _as_allowed_tools(choice: Any) -> Any:
    """Every form of `tool_choice` as a mode and the tools that it is limited to, if any."""
    match choice:
        case "none":
            return None
        case "auto" | "required":
            return {"mode": choice, "tools": []}
        case {"type": "function"}:
            return {"mode": "required", "tools": [choice]}
        case {"type": "allowed_tools", "allowed_tools": dict(allowed)}:
            return allowed
    raise ValueError(
        'should be "none", "auto", "required" or {"type": "function", "function": {"name": ...}}'
    )


def _as_schema(form: Any) -> Any:
    match form:
        case {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": dict(inner)} | ({"type": "json_object"} as inner):
            return inner.get("schema") or {"type": "object"}
    raise ValueError("should have the type text, json_object, or json_schema with a json_schema")


class StreamOptions(Fields):
    include_usage: bool = False


class Request(Fields):
    """Left out, the sampling settings are those of `chat`. Others would change a tuned model's answers."""

    max_tokens: int | None = None
    temperature: float = Field(default=0, ge=0, le=2)
    top_p: float = Field(default=1, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1, lt=2**31)
    min_p: float = Field(default=0, ge=0, le=1)
    repeat_penalty: float = Field(default=1, gt=0)
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    seed: int | None = None
    n: int = Field(default=1, ge=1, le=128)
    stop: Annotated[list[Annotated[str, Field(max_length=LONGEST_STOP)]], BeforeValidator(_as_list)] = Field(
        default=[], max_length=MOST_STOPS
    )
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = {}
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def sampling(self, choice: int) -> Sampling:
        seed = None if self.seed is None else (self.seed + choice) % 2**31
        return Sampling.model_validate(self.model_dump(exclude={"max_tokens"}) | {"seed": seed})


class TextRequest(Request):
    prompt: Annotated[list[str], BeforeValidator(_as_list)] = Field(min_length=1, max_length=1)
    max_tokens: int | None = Field(default=16, ge=1)


class ChatRequest(Request):
    messages: list[ChatTurn] = Field(min_length=1)
    max_tokens: int | None = Field(
        default=None, ge=1, validation_alias=AliasChoices("max_completion_tokens", "max_tokens")
    )
    tools: list[Tool] = []
    tool_choice: Annotated[AllowedTools | None, BeforeValidator(_as_allowed_tools)] = AllowedTools(
        mode="auto", tools=[]
    )
    parallel_tool_calls: bool = True
    response_format: Annotated[dict[str, Any] | None, BeforeValidator(_as_schema)] = None
    reasoning_effort: str | None = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=20)
    functions: None = None
    """The form that `tools` replaced. It is refused, because ignoring it would hide the functions."""

    def turns(self) -> list[Message]:
        """The messages in the form that templates were given in training."""
        turns: list[Message] = []
        called: dict[str, str] = {}
        for given in self.messages:
            turn: Message = {
                "role": "system" if given.role == "developer" else given.role,
                "content": given.content or "",
            }
            if given.reasoning_content:
                turn["reasoning_content"] = given.reasoning_content
            if given.tool_calls:
                turn["tool_calls"] = list(map(_stored_call, given.tool_calls))
                called |= {call.id: call.function.name for call in given.tool_calls}
            if given.role == "tool":
                turn |= {
                    "tool_call_id": _short_id(given.tool_call_id),
                    "name": called.get(given.tool_call_id, ""),
                }
            if len(turns) == 1 and turns[0]["role"] == turn["role"] == "system":
                turns[0]["content"] += "\n\n" + turn["content"]  # Most templates take only one.
            else:
                turns.append(turn)
        return turns

    def shown_tools(self) -> Tools | None:
        shown = (tool.function.model_dump(exclude={"strict"}) for tool in self.tools if self.tool_choice)
        return [{"type": "function", "function": function} for function in shown] or None

    def allowed_functions(self) -> dict[str, Function]:
        if self.tool_choice is None:
            return {}
        offered = {tool.function.name: tool.function for tool in self.tools}
        named = [tool.function.name for tool in self.tool_choice.tools]
        if unknown := [name for name in named if name not in offered]:
            raise ApiError(f"tool_choice names {unknown[0]}, which is not among the tools.", "tool_choice")
        if self.must_call and not offered:
            raise ApiError("tool_choice asks for a call, but there are no tools.", "tool_choice")
        return {name: offered[name] for name in named or offered}

    @property
    def must_call(self) -> bool:
        return self.tool_choice is not None and self.tool_choice.mode == "required"


def _stored_call(call: ToolCall) -> dict[str, Any]:
    arguments = call.function.arguments
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments or "{}")
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": _short_id(call.id), "type": "function", "function": function}


def _short_id(given: str) -> str:
    """Mistral's template takes only ids of nine characters."""
    return hashlib.sha256(given.encode()).hexdigest()[:9]


RequestT = TypeVar("RequestT", bound=Request)


def parse(kind: type[RequestT], body: bytes) -> RequestT:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        detail = error.errors()[0]
        param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in detail["loc"])[1:]
        rule = (
            "is no longer taken. Use tools"
            if param == "functions"
            else detail["msg"].removeprefix("Value error, ")
        )
        code = "missing_required_parameter" if detail["type"] == "missing" else "invalid_value"
        raise ApiError(f"{param or 'The request'}: {rule}.", param or None, code) from None
