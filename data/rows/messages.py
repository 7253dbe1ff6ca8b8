"""Normalises a conversation in any known spelling, to messages and tools in the form that chat templates expect."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

from isotrain.configs.errors import RowError, brief
from isotrain.data.files.container import check_value, parse_json

# A message has a role and content, which are always text. Where they apply, it also has reasoning_content, tool_calls,
# tool_call_id, name and weight.
Message = dict[str, Any]
_Calls = list[dict[str, Any]]

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "tool_response", "ipython"], "tool"),
}
_LOSS_SWITCHES = ("weight", "train", "training", "loss")  # one is false or 0 in a turn that is not learned
_METADATA = ("role", "from", "name", "tool_call_id", *_LOSS_SWITCHES)  # what a message with no text may hold
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = ("reasoning", "thinking")


@dataclass
class Chat:
    """A chat is a normalised conversation, with the tools that the assistant may call in it."""

    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    prompt_length: int = 0  # this many first messages are context only, whoever wrote them
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # the row's own variables for the chat template


def is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def structured(value: Any, what: str) -> Any:
    """Parses a value if it is text, since CSV files and some data sets store lists and objects as JSON text."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        parsed = parse_json(value)
    except RowError as error:
        raise RowError(f"{what} is text, and {error}") from None
    check_value(parsed)
    return parsed


def to_messages(value: Any, column: str, role: str | None = None) -> list[Message]:
    """Normalises a list of messages, or one message. With a `role`, bare text is one message from that role."""
    if role and isinstance(value, str):
        return [{"role": role, "content": value}]
    value = structured(value, column)
    if isinstance(value, dict) and "messages" in value:
        value = value["messages"]
    if not value or not isinstance(value, dict | list):
        raise RowError(f"{column} must be a list of messages, not {brief(value)}")
    return [_to_message(message) for message in _as_list(value)]


def to_chat(messages: list[Message], row: dict[str, Any], prompt_length: int = 0) -> Chat:
    """Makes a chat of messages, with the system prompt and the tools that their row holds in other columns."""
    system = row.get("system") or row.get("system_prompt")
    if system and messages[0]["role"] != "system":
        messages = [_to_message({"role": "system", "content": system}), *messages]
        prompt_length += 1
    tools = structured(row.get("tools") or row.get("functions"), "tools") or []
    template_kwargs = structured(row.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(template_kwargs, dict):
        raise RowError(f"chat_template_kwargs must be an object, not {brief(template_kwargs)}")
    return Chat(messages, [_to_tool(tool) for tool in _as_list(tools)], prompt_length, template_kwargs)


def to_calls(raw: Any) -> _Calls:
    """Normalises one tool call or a list of them to OpenAI's form, but with the arguments as an object."""
    calls = []
    for raw_call in _as_list(structured(raw, "a tool call") or []):
        function, wrapper = _unwrap_function(raw_call, "a tool call")
        raw_arguments = function.get("arguments", function.get("parameters"))
        arguments = structured(raw_arguments, "a tool call's arguments") or {}
        if not isinstance(arguments, dict):
            raise RowError(f"a tool call's arguments must be an object, not {brief(arguments)}")
        call = {}
        if wrapper.get("id"):
            call["id"] = wrapper["id"]
        call["type"] = "function"
        call["function"] = {"name": function["name"], "arguments": arguments}
        calls.append(call)
    return calls


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value]


def _to_message(raw: Any) -> Message:
    raw = structured(raw, "a message")
    if not isinstance(raw, dict):
        raise RowError(f"a message must be an object with a role and content, not {brief(raw)}")
    speaker = str(raw.get("role") or raw.get("from")).strip().lower()
    if speaker not in _ROLES:
        raise RowError(f"a message has the unknown role {brief(speaker)}. Use system, user, assistant or tool")
    role = _ROLES[speaker]
    content, reasoning, calls = _read_body(raw, speaker)
    if (reasoning or calls) and role != "assistant":
        raise RowError(f"a {role} message has reasoning or tool calls, which only the assistant's may have")

    message: Message = {"role": role, "content": content}
    if reasoning:
        message["reasoning_content"] = message["thinking"] = reasoning  # templates read one or the other
    if calls:
        message["tool_calls"] = calls
    if role == "tool":
        for name in ("name", "tool_call_id"):
            if raw.get(name):
                message[name] = raw[name]
    if any(raw.get(name) in (0, "0", "false") for name in _LOSS_SWITCHES):
        message["weight"] = 0
    return message


def _read_body(raw: dict[str, Any], speaker: str) -> tuple[str, str, _Calls]:
    """Returns a message's text, its reasoning and its tool calls, wherever it keeps them."""
    content = _first_present(raw, "content", "value")
    reasoning = raw.get("reasoning_content") or raw.get("reasoning") or raw.get("thinking") or ""
    calls = to_calls(raw.get("tool_calls") or raw.get("function_call"))
    is_tool_result = _ROLES[speaker] == "tool"  # which may be any JSON, so a list there need not be content parts

    if speaker in ("function_call", "tool_call"):
        calls += to_calls(content)
        content = ""
    elif isinstance(content, list) and (not is_tool_result or all(map(_is_content_part, content))):
        content, reasoning_in_parts, calls_in_parts = _read_parts(content)
        reasoning = reasoning or reasoning_in_parts
        calls += calls_in_parts
    elif content is None:
        unknown = [name for name, value in raw.items() if value and name not in _METADATA]
        if unknown and not calls and not reasoning:
            raise RowError(f"a message has no content, but has {brief(unknown[0])}. Name its text content")
        content = ""
    elif is_tool_result and not isinstance(content, str):
        content = _as_json(content, "a tool's result")

    if type(content) in (int, float) and not is_nan(content):
        content = str(content)
    if not isinstance(content, str) or not isinstance(reasoning, str):
        raise RowError(f"a message's content and reasoning must be text, not {brief(content or reasoning)}")
    return content, reasoning, calls


def _first_present(fields: dict[str, Any], *names: str) -> Any:
    """Returns the first of the named fields that isn't null."""
    for name in names:
        if fields.get(name) is not None:
            return fields[name]
    return None


def _is_content_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in (*_TEXT_PARTS, "image", "image_url")


def _read_parts(parts: list[Any]) -> tuple[str, str, _Calls]:
    """Returns the text, the reasoning and the tool calls in content that is a list of typed parts."""
    text = ""
    reasoning = ""
    calls = []
    for part in parts:
        if isinstance(part, str):
            part = {"text": part}
        kind = type(part).__name__
        if isinstance(part, dict):
            kind = part.get("type", "text")
        if kind not in (*_TEXT_PARTS, *_REASONING_PARTS, "tool_call"):
            raise RowError(f"a message has a content part of type {brief(kind)}. isotrain trains on text only")

        value = _first_present(part, "text", "value", kind, "content")
        if kind == "tool_call":
            calls += to_calls(value or part)
        elif not isinstance(value, str):
            raise RowError(f"a content part holds no text: {brief(part)}")
        elif kind in _REASONING_PARTS:
            reasoning += value
        else:
            text += value
    return text, reasoning, calls


def _to_tool(raw: Any) -> dict[str, Any]:
    function, _ = _unwrap_function(raw, "a tool")
    if isinstance(function.get("parameters"), str):
        function = function | {"parameters": structured(function["parameters"], "a tool's parameters")}
    return {"type": "function", "function": function}


def _unwrap_function(raw: Any, what: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the function of a tool or call, which comes bare or inside `{"function": ...}`, and the outer object."""
    raw = structured(raw, what)
    function = None
    if isinstance(raw, dict):
        function = structured(raw.get("function", raw), what)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowError(f"{what} must be an object with a name, not {brief(raw)}")
    _as_json(function, what)  # only to check that a template could write it
    return function, raw


def _as_json(value: Any, what: str) -> str:
    """Returns JSON text. It refuses the dates, decimals and bytes that Parquet can hold, whose spelling is lost."""

    def refuse(other: Any) -> None:
        raise RowError(f"{what} holds a {type(other).__name__} value, which JSON lacks. Store it as JSON text")

    return json.dumps(value, ensure_ascii=False, default=refuse)
