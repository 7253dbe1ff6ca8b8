"""Normalises messages, tool calls and tools in any known spelling, to the form that chat templates expect.

Each item of a list is first spelled out as messages with a role. Each of those is then read, and at last the messages
that make one turn are joined. Keys that mean nothing here stay on a message, where they are read or named as unused.
"""

import itertools
import json
from dataclasses import dataclass, field
from typing import Any

from isotrain.common.errors import RowError, brief
from isotrain.data.options.marks import MESSAGE_MARKS, PARTLY, message_weight, refuse_masks, refuse_media
from isotrain.data.rows.formats import as_list, is_blank, structured
from isotrain.data.rows.messages import Message, other_keys, plain_messages

Fields = dict[str, Any]  # a message or a part of one, as the file has it

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "tool_response", "ipython"], "tool"),
    "environment": "tool",
}
_REWRITTEN = MESSAGE_MARKS | {
    *("role", "from", "content", "value", "refusal", "tool_calls", "function_call", "tool_call_id", "call_id"),
    *("reasoning_content", "reasoning", "thinking"),
}
# These are the types of content parts.
_TEXT = ("text", "input_text", "output_text", "refusal")
_REASONING = ("reasoning", "thinking", "reasoning_text", "summary_text")
_MEDIA = ("image", "image_url", "input_image", "input_audio", "input_file", "audio_url", "video_url")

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
_ABOUT_A_CALL = ("name", "type", "id", "call_id", "index", "status")  # what a call with no arguments may hold
_DECLARATIONS = ("functionDeclarations", "function_declarations")  # Gemini lists its functions inside one tool
_SCHEMAS = ("parameters", "parametersJsonSchema", "parameters_json_schema", "input_schema")


@dataclass
class Body:
    """A body is what a message says."""

    text: str = ""
    reasoning: str = ""
    calls: list[Fields] = field(default_factory=list)
    weights: list[float | None] = field(default_factory=list)  # of each part


def to_messages(value: Any, column: str) -> list[Message]:
    """Normalises a list of messages, or one message."""
    value = structured(value, column)
    if isinstance(value, dict) and "messages" in value:
        value = value["messages"]
    if not value or not isinstance(value, dict | list):
        raise RowError(f"{column} must be a list of messages, not {brief(value)}")
    if messages := plain_messages(value):
        return messages
    spelled_out = [raw for item in as_list(value) for raw in _spell_out(structured(item, "a message"), column)]
    if not spelled_out:
        raise RowError(f"{column} has no message that can be read: {brief(value)}")
    return _join_turns([to_message(raw) for raw in spelled_out])


def _spell_out(item: Any, column: str) -> list[Fields]:
    if isinstance(item, list) and len(item) == 2 and column == "history":  # Alpaca's
        return [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
    if not isinstance(item, dict):
        raise RowError(f"a message must be an object with a role and content, not {brief(item)}")
    if item.get("parts") is not None and item.get("content") is None:
        return _from_gemini(item)
    if item.get("role") or item.get("from"):
        return [_without(item, "type") if item.get("type") == "message" else item]
    for question, answer in _EXCHANGES:
        if question in item and answer in item:
            return _from_exchange(item, question, answer)
    if item.get("type"):
        return _from_response_item(item)
    for question, answer in _EXCHANGES:  # Parquet leaves out the half that is null
        if item.keys() in ({question}, {answer}):
            return _from_exchange(item, question, answer)
    raise RowError(f"a message has no role: {brief(item)}. Give it one of system, user, assistant or tool")


def _from_exchange(item: Fields, question: str, answer: str) -> list[Fields]:
    """Reads an exchange. Its other keys, such as a weight, are about the answer."""
    system = [] if is_blank(item.get("system")) else [{"role": "system", "content": item["system"]}]
    answered = _without(item, "system", question, answer) | {"role": "assistant", "content": item.get(answer)}
    return [*system, {"role": "user", "content": item.get(question)}, answered]


def _from_response_item(item: Fields) -> list[Fields]:
    """Reads an item of OpenAI's Responses API. Only those that are messages have a role."""
    kind = item["type"]
    if kind == "function_call":
        call = _without(item, *MESSAGE_MARKS)
        return [_without(item, *call) | {"role": "assistant", "tool_calls": [call]}]
    if kind == "function_call_output":
        return [_without(item, "type", "output") | {"role": "tool", "content": item.get("output")}]
    if kind != "reasoning":
        raise RowError(f"an item of type {brief(kind)} has no role, and is no reasoning or function call")
    parts = first_filled(item, "content", "summary")  # none if the reasoning is encrypted, or was withheld
    return [] if parts is None else [{"role": "assistant", "content": [part]} for part in as_list(parts)]


def _from_gemini(item: Fields) -> list[Fields]:
    """Reads Gemini's content. A part's key says what it holds, and the results of functions are among the user's."""
    results = []
    parts = []
    for part in as_list(item["parts"]):
        if not isinstance(part, dict):
            parts.append(part)
        elif (result := first_filled(part, "functionResponse", "function_response")) is not None:
            results.append(_gemini_result(result))
        elif (call := first_filled(part, "functionCall", "function_call")) is not None:
            parts.append(part | {"type": "tool_call", "tool_call": call})
        elif part.get("text") is not None:
            parts.append(part | {"type": "reasoning" if part.get("thought") else "text"})
        else:
            for name, value in _without(part, "thought", "thoughtSignature", "thought_signature").items():
                if value is not None:
                    raise RowError(f"a message has a part with {brief(name)}. isotrain trains on text only")
            parts.append("")  # a signature is encrypted, so it holds nothing to learn
    if results and not parts:
        return results
    return [*results, _without(item, "parts") | {"role": item.get("role") or "user", "content": parts}]


def _gemini_result(result: Any) -> Fields:
    if not isinstance(result, dict) or result.get("response") is None:
        raise RowError(f"a function's response must be an object with a name and a response, not {brief(result)}")
    content = result["response"]
    if not isinstance(content, str):
        content = _as_json(content, "a tool's result")
    return _without(result, "response", "id") | {"role": "tool", "content": content, "call_id": result.get("id")}


def to_message(raw: Fields) -> Message:
    """Normalises one message that has a role."""
    speaker = str(raw.get("role") or raw.get("from")).strip().lower()
    if speaker not in ROLES:
        raise RowError(f"a message has the unknown role {brief(speaker)}. Use system, user, assistant or tool")
    role = ROLES[speaker]
    refuse_media(raw, "a message")
    body = _read_body(raw, speaker)
    if (body.reasoning or body.calls) and role != "assistant":
        raise RowError(f"a {role} message has reasoning or tool calls, which only the assistant's may have")

    weight = message_weight(raw)
    if any(part_weight is not None for part_weight in body.weights):
        default = 1 if weight is None else weight
        weight = _common_weight([default if part_weight is None else part_weight for part_weight in body.weights])

    message = _make_message(role, body, weight)
    message |= {name: value for name, value in raw.items() if name not in _REWRITTEN and value is not None}
    refuse_masks(message, message)
    if body == Body() and _first_present(raw, "content", "value") is None and other_keys(message):
        message["lacks_content"] = None  # which is a mistake, unless the template reads what it has instead
    if speaker in ("developer", "ipython", "environment"):
        message["given_role"] = speaker
    if role == "tool" and (call_id := first_filled(raw, "tool_call_id", "call_id")):
        message["tool_call_id"] = call_id
    return message


def _make_message(role: str, body: Body, weight: float | None) -> Message:
    message: Message = {"role": role, "content": body.text}
    if body.reasoning:
        message["reasoning_content"] = message["thinking"] = body.reasoning  # templates read one or the other
    if body.calls:
        message["tool_calls"] = body.calls
    if weight is not None and (weight != 1 or role != "assistant"):
        message["weight"] = weight
    return message


def _read_body(raw: Fields, speaker: str) -> Body:
    """Returns a message's text, its reasoning and its tool calls, wherever it keeps them."""
    content = _first_present(raw, "content", "value")
    reasoning = raw.get("reasoning_content") or raw.get("reasoning") or raw.get("thinking") or ""
    calls = to_calls(raw.get("tool_calls") or raw.get("function_call"))
    is_result = ROLES[speaker] == "tool"
    if is_blank(content) and raw.get("refusal"):
        content = raw["refusal"]
    if not isinstance(reasoning, str):
        raise RowError(f"a message's reasoning must be text, not {brief(reasoning)}")

    if speaker in ("function_call", "tool_call"):
        body = Body(calls=to_calls(content))
    elif isinstance(content, str | None):
        body = Body(content or "")
    elif isinstance(content, list) and (not is_result or all(map(_is_a_part, content))):
        body = read_parts(content)
    elif is_result:  # which may be any JSON
        body = Body(_as_json(content, "a tool's result"))
    elif type(content) in (int, float) and not is_blank(content):
        body = Body(str(content))
    else:
        raise RowError(f"a message's content must be text, not {brief(content)}")

    if reasoning != body.reasoning:
        body.reasoning = _paragraphs([reasoning, body.reasoning])
    body.calls = calls + body.calls
    return body


def _is_a_part(item: Any) -> bool:
    return isinstance(item, dict) and item.get("type") in (*_TEXT, *_MEDIA)


def read_parts(parts: list[Any]) -> Body:
    body = Body()
    for part in parts:
        if isinstance(part, str):
            part = {"text": part}
        kind = part.get("type", "text") if isinstance(part, dict) else type(part).__name__
        if kind not in (*_TEXT, *_REASONING, "tool_call"):
            raise RowError(f"a message has a content part of type {brief(kind)}. isotrain trains on text only")
        refuse_media(part, "a content part")
        body.weights.append(message_weight(part))

        value = _first_present(part, "text", "value", kind, "content")
        if kind == "tool_call":
            body.calls += to_calls(value or part)
        elif not isinstance(value, str):
            raise RowError(f"a content part holds no text: {brief(part)}")
        elif kind in _REASONING:
            body.reasoning += value
        else:
            body.text += value
    return body


def _join_turns(messages: list[Message]) -> list[Message]:
    """Joins the messages that make one turn of the assistant's, as many formats give each call one of its own."""
    runs = [list(run) for _, run in itertools.groupby(messages, lambda message: message["role"])]
    joined: list[Message] = []
    for run, following in zip(runs, [*runs[1:], []], strict=True):
        if len(run) == 1 or run[0]["role"] != "assistant":
            joined += run
            continue
        results_follow = bool(following) and following[0]["role"] == "tool"
        if "tool_calls" in run[-1] or (results_follow and any("tool_calls" in message for message in run)):
            joined += _join_calls(run)
            continue
        turn: list[Message] = []  # reasoning on its own belongs to the answer after it
        for message in run:
            turn.append(message)
            if not _is_only_reasoning(message) or message is run[-1]:
                joined.append(_join(turn))
                turn = []
    return joined


def _join_calls(run: list[Message]) -> list[Message]:
    """Joins calls and what is said around them. Text before them stays a turn of its own if its weight differs."""
    start = next(number for number, message in enumerate(run) if "tool_calls" in message)
    weight = run[start].get("weight", 1)
    while start and (not run[start - 1]["content"] or run[start - 1].get("weight", 1) == weight):
        start -= 1
    return [*run[:start], _join(run[start:])]


def _join(turn: list[Message]) -> Message:
    body = Body(
        text=_paragraphs([message["content"] for message in turn]),
        reasoning=_paragraphs([message.get("reasoning_content", "") for message in turn]),
        calls=[call for message in turn for call in message.get("tool_calls", [])],
    )
    weights = [each.get("weight", 1) for each in turn if "weight" in each or not _is_only_reasoning(each)]
    others = {name: message[name] for message in turn for name in other_keys(message)}
    return _make_message("assistant", body, _common_weight(weights or [1])) | others


def _is_only_reasoning(message: Message) -> bool:
    return "reasoning_content" in message and not message["content"] and "tool_calls" not in message


def _common_weight(weights: list[float]) -> float:
    return PARTLY if len(set(weights)) > 1 else weights[0]


def to_calls(raw: Any) -> list[Fields]:
    """Normalises one tool call or a list of them. The arguments become an object."""
    calls = []
    for raw_call in as_list(structured(raw, "a tool call") or []):
        function, wrapper = _unwrap_function(raw_call, "a tool call")
        call = {"type": "function", "function": {"name": function["name"], "arguments": _arguments(function)}}
        call_id = first_filled(wrapper, "call_id", "id")
        calls.append({"id": call_id} | call if call_id else call)
    return calls


def _arguments(function: Fields) -> Fields:
    raw = _first_present(function, "arguments", "parameters", "args", "input")
    for name, value in function.items():
        if raw is None and name not in _ABOUT_A_CALL and not is_blank(value):
            raise RowError(f"a tool call has no arguments, but has {brief(name)}. Name them arguments")
    arguments = structured(raw, "a tool call's arguments") or {}
    if not isinstance(arguments, dict):
        raise RowError(f"a tool call's arguments must be an object, not {brief(arguments)}")
    return arguments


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
                raise RowError(f"the tool {brief(name)} is no function, so a template can't show it")
    return tools


def _to_tool(raw: Any) -> Fields:
    fields, wrapper = _unwrap_function(raw, "a tool")
    function = {}
    for name, value in fields.items():
        if name in _SCHEMAS:
            function["parameters"] = structured(value, "a tool's parameters")
        elif not (fields is wrapper and name == "type" and value == "function"):  # the Responses API's has no wrapper
            function[name] = value
    return {"type": "function", "function": function}


def _unwrap_function(raw: Any, what: str) -> tuple[Fields, Fields]:
    """Returns the function of a tool or call, which comes bare or inside `{"function": ...}`, and the outer object."""
    raw = structured(raw, what)
    function = structured(raw.get("function", raw), what) if isinstance(raw, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowError(f"{what} must be an object with a name, not {brief(raw)}")
    _as_json(function, what)  # only to check that a template could write it
    return function, raw


def _as_json(value: Any, what: str) -> str:
    """Returns JSON text. It refuses the dates, decimals and bytes that Parquet can hold, whose spelling is lost."""

    def refuse(other: Any) -> None:
        raise RowError(f"{what} holds a {type(other).__name__} value, which JSON lacks. Store it as JSON text")

    return json.dumps(value, ensure_ascii=False, default=refuse)


def first_filled(fields: Fields, *names: str) -> Any:
    """Returns the first of the named fields that isn't blank, or None."""
    for name in names:
        if name in fields and not is_blank(fields[name]):
            return fields[name]
    return None


def _first_present(fields: Fields, *names: str) -> Any:
    """Returns the first of the named fields that isn't null, or None."""
    for name in names:
        if fields.get(name) is not None:
            return fields[name]
    return None


def _without(fields: Fields, *names: str) -> Fields:
    return {name: value for name, value in fields.items() if name not in names}


def _paragraphs(texts: list[str]) -> str:
    return "\n\n".join(filter(None, texts))
