"""Normalises a conversation in any known spelling, to messages in the form that chat templates expect."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from isotrain.common.errors import RowError, brief
from isotrain.data.rows.marks import MESSAGE_MARKS, common_weight, message_weight, refuse_media, refuse_unused_masks
from isotrain.data.rows.spellings import spelled_out, to_calls
from isotrain.data.rows.values import Fields, as_json, first_filled, first_present, is_blank

_TEXT = ("text", "input_text", "output_text", "refusal")
_REASONING = ("reasoning", "thinking", "reasoning_text", "summary_text")
_MEDIA = ("image", "image_url", "input_image", "input_audio", "input_file", "audio_url", "video_url")

# A message has a role and content, which are always text. Where they apply, it also has reasoning_content, tool_calls,
# tool_call_id and weight. Other keys stay as they were given, since a template may read them.
Message = dict[str, Any]

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "tool_response", "ipython"], "tool"),
    "environment": "tool",
}
# This is what a message with no text may hold.
_METADATA = MESSAGE_MARKS | {"role", "from", "name", "tool_call_id", "call_id", "id", "type", "status", "given_role"}
_REWRITTEN = MESSAGE_MARKS | {
    *("role", "from", "content", "value", "refusal", "tool_calls", "function_call", "tool_call_id", "call_id"),
    *("reasoning_content", "reasoning", "thinking"),
}


@dataclass
class Body:
    """A body is what a message says."""

    text: str = ""
    reasoning: str = ""
    calls: list[Fields] = field(default_factory=list)
    weights: list[float | None] = field(default_factory=list)  # of each part


def are_parts(items: list[Any]) -> bool:
    """Says whether a tool's result is a list of parts. It may be any JSON, so a list there need not be."""
    return all(isinstance(item, dict) and item.get("type") in (*_TEXT, *_MEDIA) for item in items)


def read_parts(parts: list[Any]) -> Body:
    body = Body()
    for part in parts:
        if isinstance(part, str):
            part = {"text": part}
        kind = type(part).__name__
        if isinstance(part, dict):
            kind = part.get("type", "text")
        if kind not in (*_TEXT, *_REASONING, "tool_call"):
            raise RowError(f"a message has a content part of type {brief(kind)}. isotrain trains on text only")
        refuse_media(part, "a content part")
        body.weights.append(message_weight(part))

        value = first_present(part, "text", "value", kind, "content")
        if kind == "tool_call":
            body.calls += to_calls(value or part)
        elif not isinstance(value, str):
            raise RowError(f"a content part holds no text: {brief(part)}")
        elif kind in _REASONING:
            body.reasoning += value
        else:
            body.text += value
    return body


@dataclass
class Chat:
    """A chat is a normalised conversation, with the tools that the assistant may call in it."""

    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    prompt_length: int = 0  # this many first messages are context only, whoever wrote them
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # the row's own variables for the chat template
    events: list[str] = field(default_factory=list)  # those of `encoder.EVENTS` that happened in reading its row


def to_messages(value: Any, column: str, role: str | None = None) -> list[Message]:
    """Normalises a list of messages, or one message. With a `role`, bare text is one message from that role."""
    if role and isinstance(value, str):
        return [{"role": role, "content": value}]
    return _join_turns([to_message(raw) for raw in spelled_out(value, column)])


def to_message(raw: Fields) -> Message:
    """Normalises one of the messages that `spelled_out` gives."""
    if len(raw) == 2 and raw.get("role") in ("system", "user", "assistant") and isinstance(raw.get("content"), str):
        return {"role": raw["role"], "content": raw["content"]}  # the usual case, which is worth making quick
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
        weight = common_weight([default if part_weight is None else part_weight for part_weight in body.weights])

    message = _make_message(role, body, weight)
    message |= {name: value for name, value in raw.items() if name not in _REWRITTEN and value is not None}
    refuse_unused_masks(message, list(message))
    if body == Body() and first_present(raw, "content", "value") is None and other_keys(message):
        message["lacks_content"] = None  # which is a mistake, unless the template reads what it has instead
    if speaker in ("developer", "ipython", "environment"):
        message["given_role"] = speaker
    call_id = first_filled(raw, "tool_call_id", "call_id")
    if role == "tool" and call_id:
        message["tool_call_id"] = call_id
    return message


def other_keys(message: Message) -> list[str]:
    """Returns the keys that may hold something to say, and that only a template could give a meaning."""
    return [name for name, value in message.items() if value and name not in _REWRITTEN and name not in _METADATA]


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
    content = first_present(raw, "content", "value")
    reasoning = raw.get("reasoning_content") or raw.get("reasoning") or raw.get("thinking") or ""
    calls = to_calls(raw.get("tool_calls") or raw.get("function_call"))
    is_tool_result = ROLES[speaker] == "tool"
    if is_blank(content) and raw.get("refusal"):
        content = raw["refusal"]
    if not isinstance(reasoning, str):
        raise RowError(f"a message's reasoning must be text, not {brief(reasoning)}")

    if speaker in ("function_call", "tool_call"):
        body = Body(calls=to_calls(content))
    elif isinstance(content, list) and (not is_tool_result or are_parts(content)):
        body = read_parts(content)
    elif isinstance(content, str):
        body = Body(content)
    elif content is None:
        body = Body()
    elif is_tool_result:
        body = Body(as_json(content, "a tool's result"))
    elif type(content) in (int, float) and not is_blank(content):
        body = Body(str(content))
    else:
        raise RowError(f"a message's content must be text, not {brief(content)}")

    if reasoning != body.reasoning:
        body.reasoning = _paragraphs([reasoning, body.reasoning])
    body.calls = calls + body.calls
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
    first_call = next(number for number, message in enumerate(run) if "tool_calls" in message)
    start = first_call
    for message in reversed(run[:first_call]):
        if message["content"] and message.get("weight", 1) != run[first_call].get("weight", 1):
            break
        start -= 1
    return [*run[:start], _join(run[start:])]


def _join(turn: list[Message]) -> Message:
    body = Body(
        text=_paragraphs([message["content"] for message in turn]),
        reasoning=_paragraphs([message.get("reasoning_content", "") for message in turn]),
    )
    weights = []
    for message in turn:
        body.calls += message.get("tool_calls", [])
        if "weight" in message or not _is_only_reasoning(message):
            weights.append(message.get("weight", 1))
    others = {name: message[name] for message in turn for name in other_keys(message)}
    return _make_message("assistant", body, common_weight(weights or [1])) | others


def _is_only_reasoning(message: Message) -> bool:
    return "reasoning_content" in message and not message["content"] and "tool_calls" not in message


def _paragraphs(texts: list[str]) -> str:
    return "\n\n".join(filter(None, texts))
