"""The one normaliser: a conversation in any known spelling to messages and tools in the form templates expect."""

import json
from dataclasses import dataclass, field
from typing import Any

from isotrain.configs.errors import RowError, brief
from isotrain.data.files.container import check_value, parse_json

# role and content, always text; and where they apply: reasoning_content, tool_calls, tool_call_id, name, weight
Message = dict[str, Any]

_ROLES = {
    alias: role
    for role, aliases in {
        "system": "system developer",
        "user": "user human prompter",
        "assistant": "assistant gpt chatgpt model bot function_call tool_call",
        "tool": "tool observation function function_response tool_response ipython",
    }.items()
    for alias in aliases.split()
}
_SWITCHES = ("train", "training", "loss")  # false for a turn that is not learned, as is a weight of 0
_FIELDS = ("role", "from", "name", "tool_call_id", "weight", *_SWITCHES)  # what a message with no text may hold


@dataclass
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    prompt_length: int = 0  # messages that are context only, whoever wrote them


def structured(value: Any, what: str) -> Any:
    """CSV files, and some data sets, store lists and objects as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        parsed = parse_json(value) if value.strip() else None
    except RowError as error:
        raise RowError(f"{what} is text, and {error}") from None
    check_value(parsed)
    return parsed


def to_messages(value: Any, column: str, role: str | None = None) -> list[Message]:
    """A list of messages, or one message; with a `role`, also bare text that it spoke."""
    if role and isinstance(value, str):
        return [{"role": role, "content": value}]
    value = structured(value, column)
    if isinstance(value, dict) and "messages" in value:
        value = value["messages"]
    if not value or not isinstance(value, dict | list):
        raise RowError(f"{column} must be a list of messages, not {brief(value)}")
    return [_message(message) for message in ([value] if isinstance(value, dict) else value)]


def to_chat(messages: list[Message], row: dict[str, Any], prompt_length: int = 0) -> Chat:
    """Add what a row holds beside its messages: a system prompt and tools."""
    system = row.get("system") or row.get("system_prompt")
    if system and messages[0]["role"] != "system":
        messages = [_message({"role": "system", "content": system}), *messages]
        prompt_length += 1
    tools = structured(row.get("tools") or row.get("functions"), "tools") or []
    return Chat(messages, [_tool(tool) for tool in (tools if isinstance(tools, list) else [tools])], prompt_length)


def _message(raw: Any) -> Message:
    raw = structured(raw, "a message")
    if not isinstance(raw, dict):
        raise RowError(f"a message must be an object with a role and content, not {brief(raw)}")
    speaker = raw.get("role") or raw.get("from")
    role = _ROLES.get(speaker := str(speaker).strip().lower())
    if role is None:
        raise RowError(f"a message has the unknown role {brief(speaker)}. Use system, user, assistant or tool")
    content = raw["content"] if raw.get("content") is not None else raw.get("value")
    reasoning = raw.get("reasoning_content") or raw.get("reasoning") or raw.get("thinking") or ""
    calls = to_calls(raw.get("tool_calls") or raw.get("function_call"))
    if speaker in ("function_call", "tool_call"):
        content, calls = "", calls + to_calls(content)
    elif isinstance(content, list) and (role != "tool" or all(map(_is_text_part, content))):
        content, more_reasoning, more_calls = _parts(content)
        reasoning, calls = reasoning or more_reasoning, calls + more_calls
    elif content is None:
        others = [name for name, value in raw.items() if value and name not in _FIELDS]
        if others and not calls and not reasoning:
            raise RowError(f"a message has no content, but has {brief(others[0])}. Name its text content")
        content = ""
    elif role == "tool" and not isinstance(content, str):
        content = _as_json(content, "a tool's result")
    if type(content) in (int, float) and content == content:  # not NaN
        content = str(content)
    if not isinstance(content, str) or not isinstance(reasoning, str):
        raise RowError(f"a message's content and reasoning must be text, not {brief(content or reasoning)}")
    if (reasoning or calls) and role != "assistant":
        raise RowError(f"a {role} message has reasoning or tool calls, which only the assistant's may have")

    message: Message = {"role": role, "content": content}
    if reasoning:
        message["reasoning_content"] = message["thinking"] = reasoning  # templates read one or the other
    if calls:
        message["tool_calls"] = calls
    if role == "tool":
        message |= {name: raw[name] for name in ("name", "tool_call_id") if raw.get(name)}
    if any(raw.get(name) in (0, "0", "false") for name in ("weight", *_SWITCHES)):
        message["weight"] = 0
    return message


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("text", "input_text", "output_text", "image", "image_url")


def _parts(parts: list[Any]) -> tuple[str, str, list[dict[str, Any]]]:
    text, reasoning, calls = "", "", []
    for part in parts:
        part = {"text": part} if isinstance(part, str) else part
        kind = part.get("type", "text") if isinstance(part, dict) else type(part).__name__
        if kind not in ("text", "input_text", "output_text", "reasoning", "thinking", "tool_call"):
            raise RowError(f"a message has a content part of type {brief(kind)}. isotrain trains on text only")
        value = next((part[name] for name in ("text", "value", kind, "content") if part.get(name) is not None), None)
        if kind == "tool_call":
            calls += to_calls(value or part)
        elif not isinstance(value, str):
            raise RowError(f"a content part holds no text: {brief(part)}")
        elif kind in ("reasoning", "thinking"):
            reasoning += value
        else:
            text += value
    return text, reasoning, calls


def to_calls(raw: Any) -> list[dict[str, Any]]:
    raw = structured(raw, "a tool call") or []
    calls = []
    for call in raw if isinstance(raw, list) else [raw]:
        function, call = _function(call, "a tool call")
        arguments = structured(function.get("arguments", function.get("parameters")), "a tool call's arguments") or {}
        if not isinstance(arguments, dict):
            raise RowError(f"a tool call's arguments must be an object, not {brief(arguments)}")
        identity = {"id": call["id"]} if call.get("id") else {}
        calls.append(identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls


def _tool(raw: Any) -> dict[str, Any]:
    function, _ = _function(raw, "a tool")
    if isinstance(function.get("parameters"), str):
        function = function | {"parameters": structured(function["parameters"], "a tool's parameters")}
    return {"type": "function", "function": function}


def _function(raw: Any, what: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The function of a tool or a call, which comes bare or inside `{"function": ...}`, and the whole."""
    raw = structured(raw, what)
    function = structured(raw.get("function", raw), what) if isinstance(raw, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowError(f"{what} must be an object with a name, not {brief(raw)}")
    _as_json(function, what)
    return function, raw


def _as_json(value: Any, what: str) -> str:
    """Parquet can hold dates, decimals and bytes, whose original spelling is lost."""

    def refuse(other: Any) -> None:
        raise RowError(f"{what} holds a {type(other).__name__} value, which JSON lacks. Store it as JSON text")

    return json.dumps(value, ensure_ascii=False, default=refuse)
