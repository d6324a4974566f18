"""Bring tool definitions and tool calls into the one form that chat templates expect."""

from typing import Any

from tune_magics.data.json_values import unpacked
from tune_magics.data.rows import BrokenRow
from tune_magics.data.sensitive import quote


def read_tools(value: Any) -> list[dict[str, Any]]:
    tools = []
    for tool in _as_list(value, "The tools"):
        function = _function(tool, "A tool")
        if "input_schema" in function:
            function["parameters"] = function.pop("input_schema")
        if "parameters" in function:
            function["parameters"] = unpacked(function["parameters"])
        tools.append({"type": "function", "function": function})
    return tools


def read_tool_calls(value: Any) -> list[dict[str, Any]]:
    calls = []
    for call in _as_list(value, "The tool calls"):
        function = _function(call, "A tool call")
        given = next(
            (function[key] for key in ("arguments", "input", "args", "parameters") if key in function), ""
        )
        arguments = {} if given == "" else unpacked(given)
        if not isinstance(arguments, dict):
            raise BrokenRow(
                "bad-tool-call", f"The arguments of {quote(function['name'])} are not a JSON object."
            )
        identity = {"id": str(call["id"])} if call.get("id") not in (None, "") else {}
        calls.append(
            identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
        )
    return calls


def _as_list(value: Any, what: str) -> list[Any]:
    value = unpacked(value)
    if not isinstance(value, list | dict):
        raise BrokenRow("bad-tool-call", f"{what} are not valid JSON: {quote(value)}.")
    return [unpacked(item) for item in value] if isinstance(value, list) else [value]


def _function(item: Any, what: str) -> dict[str, Any]:
    function = unpacked(item.get("function") or item) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise BrokenRow("bad-tool-call", f"{what} has no name.")
    return {key: value for key, value in function.items() if value is not None and key != "type"}
