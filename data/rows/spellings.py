"""Spells out a conversation in any known form as messages that each have a role and content, and tools as OpenAI's.

Keys that mean nothing here stay on a message, where they are either read or named as unused.
"""

from typing import Any

from isotrain.common.errors import RowError, brief
from isotrain.data.rows.marks import MESSAGE_MARKS
from isotrain.data.rows.values import Fields, as_json, as_list, first_filled, first_present, is_blank, structured

# An exchange is one object with a question and its answer. These are the names that it may have for the two.
_EXCHANGES = [
    ("human", "assistant"),
    ("user", "assistant"),
    ("user", "bot"),
    ("input", "output"),
    ("query", "response"),
    ("prompt", "response"),
    ("question", "answer"),
]
_GEMINI_CALLS = ("functionCall", "function_call")
_GEMINI_RESULTS = ("functionResponse", "function_response")
_GEMINI_SIGNATURES = ("thoughtSignature", "thought_signature")  # these are encrypted, so they hold nothing to learn

_ARGUMENTS = ("arguments", "parameters", "args", "input")
_ABOUT_A_CALL = ("name", "type", "id", "call_id", "index", "status")  # what a call with no arguments may hold
_DECLARATIONS = ("functionDeclarations", "function_declarations")  # Gemini lists its functions inside one tool
_SCHEMAS = ("parametersJsonSchema", "parameters_json_schema", "input_schema")  # other names of a tool's parameters


def spelled_out(value: Any, column: str) -> list[Fields]:
    """Returns the messages in a list of them, or in one. A turn of the assistant's may take several."""
    value = structured(value, column)
    if isinstance(value, dict) and "messages" in value:
        value = value["messages"]
    if not value or not isinstance(value, dict | list):
        raise RowError(f"{column} must be a list of messages, not {brief(value)}")
    messages = []
    for item in as_list(value):
        messages += _messages_in(structured(item, "a message"), column)
    if not messages:
        raise RowError(f"{column} has no message that can be read: {brief(value)}")
    return messages


def _messages_in(item: Any, column: str) -> list[Fields]:
    if isinstance(item, list) and column == "history":
        return _from_pair(item)
    if not isinstance(item, dict):
        raise RowError(f"a message must be an object with a role and content, not {brief(item)}")
    if item.get("parts") is not None and item.get("content") is None:
        return _from_gemini(item)
    if item.get("role") or item.get("from"):
        if item.get("type") == "message":
            return [_without(item, "type")]
        return [item]
    for question, answer in _EXCHANGES:
        if question in item and answer in item:
            return _from_exchange(item, question, answer)
    if item.get("type"):
        return _from_response_item(item)
    for question, answer in _EXCHANGES:  # Parquet leaves out the half that is null
        if item.keys() in ({question}, {answer}):
            return _from_exchange(item, question, answer)
    raise RowError(f"a message has no role: {brief(item)}. Give it one of system, user, assistant or tool")


def _from_pair(pair: list[Any]) -> list[Fields]:
    """Reads one exchange of Alpaca's history."""
    if len(pair) != 2:
        raise RowError(f"history must be a list of [question, answer] pairs, but holds {brief(pair)}")
    return [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]


def _from_exchange(item: Fields, question: str, answer: str) -> list[Fields]:
    """Reads an exchange. Its other keys, such as a weight, are about the answer."""
    messages = []
    if not is_blank(item.get("system")):
        messages.append({"role": "system", "content": item["system"]})
    messages.append({"role": "user", "content": item.get(question)})
    messages.append(_without(item, "system", question, answer) | {"role": "assistant", "content": item.get(answer)})
    return messages


def _from_response_item(item: Fields) -> list[Fields]:
    """Reads an item of OpenAI's Responses API. Only those that are messages have a role."""
    kind = item["type"]
    if kind == "function_call":
        call = {name: value for name, value in item.items() if name not in MESSAGE_MARKS}
        return [_without(item, *call) | {"role": "assistant", "tool_calls": [call]}]
    if kind == "function_call_output":
        return [_without(item, "type", "output") | {"role": "tool", "content": item.get("output")}]
    if kind != "reasoning":
        raise RowError(f"an item of type {brief(kind)} has no role, and is no reasoning or function call")
    parts = first_filled(item, "content", "summary")
    if parts is None:  # the reasoning is encrypted, or was withheld
        return []
    return [{"role": "assistant", "content": [part]} for part in as_list(parts)]


def _from_gemini(item: Fields) -> list[Fields]:
    """Reads Gemini's content, which has the results of functions among the user's parts."""
    results = []
    parts = []
    for part in as_list(item["parts"]):
        result = None
        if isinstance(part, dict):
            result = first_filled(part, *_GEMINI_RESULTS)
        if result is None:
            parts.append(_gemini_part(part))
        else:
            results.append(_gemini_result(result))
    if results and not parts:
        return results
    return [*results, _without(item, "parts") | {"role": item.get("role") or "user", "content": parts}]


def _gemini_part(part: Any) -> Any:
    """Returns one of Gemini's parts, whose key says what it holds, as a part with a type."""
    if not isinstance(part, dict):
        return part
    call = first_filled(part, *_GEMINI_CALLS)
    if call is not None:
        return _without(part, *_GEMINI_CALLS) | {"type": "tool_call", "tool_call": call}
    if part.get("text") is not None:
        return part | {"type": "reasoning" if part.get("thought") else "text"}
    for name, value in part.items():
        if name not in ("thought", *_GEMINI_SIGNATURES) and value is not None:
            raise RowError(f"a message has a part with {brief(name)}. isotrain trains on text only")
    return ""


def _gemini_result(result: Any) -> Fields:
    if not isinstance(result, dict) or result.get("response") is None:
        raise RowError(f"a function's response must be an object with a name and a response, not {brief(result)}")
    content = result["response"]
    if not isinstance(content, str):
        content = as_json(content, "a tool's result")
    return _without(result, "response", "id") | {"role": "tool", "content": content, "call_id": result.get("id")}


def _without(fields: Fields, *names: str) -> Fields:
    return {name: value for name, value in fields.items() if name not in names}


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
