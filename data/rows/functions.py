"""Normalises tools and their calls to OpenAI's form for chats, which is what templates expect."""

from typing import Any

from isotrain.configs.errors import RowError, brief
from isotrain.data.rows.values import Fields, as_json, as_list, first_filled, first_present, is_blank, structured

_ARGUMENTS = ("arguments", "parameters", "args", "input")
_ABOUT_A_CALL = ("name", "type", "id", "call_id", "index", "status")  # what a call with no arguments may hold
_DECLARATIONS = ("functionDeclarations", "function_declarations")  # Gemini lists its functions inside one tool
_SCHEMAS = ("parametersJsonSchema", "parameters_json_schema", "input_schema")  # other names of a tool's parameters


def to_calls(raw: Any) -> list[Fields]:
    """Normalises one tool call or a list of them. The arguments become an object."""
    calls = []
    for raw_call in as_list(structured(raw, "a tool call") or []):
        function, wrapper = _unwrap_function(raw_call, "a tool call")
        call = {}
        call_id = first_filled(wrapper, "call_id", "id")
        if call_id:
            call["id"] = call_id
        call["type"] = "function"
        call["function"] = {"name": function["name"], "arguments": _arguments(function)}
        calls.append(call)
    return calls


def to_tools(raw: Any) -> list[Fields]:
    """Normalises one tool's schema, or a list of them."""
    tools = []
    for raw_tool in as_list(structured(raw, "tools") or []):
        tool = structured(raw_tool, "a tool")
        if not isinstance(tool, dict) or tool.keys().isdisjoint(_DECLARATIONS):
            tools.append(_to_tool(tool))
            continue
        for name, declarations in tool.items():
            if name in _DECLARATIONS:
                tools += map(_to_tool, as_list(declarations or []))
            elif declarations is not None:
                raise RowError(f"the tool {brief(name)} is no function, so a template can't show it. Remove it")
    return tools


def _arguments(function: Fields) -> Fields:
    raw = first_present(function, *_ARGUMENTS)
    if raw is None:
        for name, value in function.items():
            if name not in _ABOUT_A_CALL and not is_blank(value):
                raise RowError(f"a tool call has no arguments, but has {brief(name)}. Name them arguments")
    arguments = structured(raw, "a tool call's arguments") or {}
    if not isinstance(arguments, dict):
        raise RowError(f"a tool call's arguments must be an object, not {brief(arguments)}")
    return arguments


def _to_tool(raw: Any) -> Fields:
    fields, wrapper = _unwrap_function(raw, "a tool")
    function = {}
    for name, value in fields.items():
        if name == "parameters" or name in _SCHEMAS:
            function["parameters"] = structured(value, "a tool's parameters")
        elif not (fields is wrapper and name == "type" and value == "function"):  # the Responses API's has no wrapper
            function[name] = value
    return {"type": "function", "function": function}


def _unwrap_function(raw: Any, what: str) -> tuple[Fields, Fields]:
    """Returns the function of a tool or call, which comes bare or inside `{"function": ...}`, and the outer object."""
    raw = structured(raw, what)
    function = None
    if isinstance(raw, dict):
        function = structured(raw.get("function", raw), what)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowError(f"{what} must be an object with a name, not {brief(raw)}")
    as_json(function, what)  # only to check that a template could write it
    return function, raw
