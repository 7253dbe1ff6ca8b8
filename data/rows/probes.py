"""Probes are small chats whose every text is a placeholder. They show in which form a template wants messages."""

import json
import re
from typing import Any

from isotrain.data.rows.messages import Chat, Message
from isotrain.data.rows.renderer import Renderer

PLACEHOLDER = re.compile(r"Xq\d{7}")  # nine letters and digits, which is what Mistral asks of a call's id
SYSTEM, QUESTION, ANSWER, FOLLOW_UP, LAST_ANSWER, REASONING, PARAMETER = (f"Xq{number:07}" for number in range(7))
# There are two tools. Each has a name, and a call with an id, an argument and a result.
NAMES = ("Xq1000000", "Xq1000001")
CALL_IDS = ("Xq2000000", "Xq2000001")
ARGUMENTS = ("Xq3000000", "Xq3000001")
RESULTS = ("Xq4000000", "Xq4000001")

# The opening tag is missing from what a model wrote after a prompt that held it.
_INLINE_REASONING = re.compile(r"(?:\s*<think>|(?!.*<think>))(?P<reasoning>.*?)</think>(?P<answer>.*)", re.DOTALL)


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def assistant(text: str, reasoning: str = "", calls: int = 0) -> Message:
    message: Message = {"role": "assistant", "content": text}
    if reasoning:
        message["reasoning_content"] = message["thinking"] = reasoning
    if calls:
        message["tool_calls"] = [_call(number) for number in range(calls)]
    return message


def result(number: int) -> Message:
    return {"role": "tool", "content": RESULTS[number], "name": NAMES[number], "tool_call_id": CALL_IDS[number]}


def probe(*messages: Message) -> Chat:
    """Returns a chat of the messages, with the tools that they call."""
    tool_count = max(len(message.get("tool_calls", ())) for message in messages)
    return Chat(list(messages), [_tool(number) for number in range(tool_count)])


def after(text: str, placeholder: str) -> str:
    return text.partition(placeholder)[2]


def between(text: str, first: str, second: str) -> str:
    return after(text, first).partition(second)[0]


def shows_conversation(text: str) -> bool:
    """Says whether a rendering of `CONVERSATION` holds the content of all its messages."""
    return all(message["content"] in text for message in CONVERSATION.messages)


def _call(number: int) -> dict[str, Any]:
    function = {"name": NAMES[number], "arguments": {PARAMETER: ARGUMENTS[number]}}
    return {"id": CALL_IDS[number], "type": "function", "function": function}


def _tool(number: int) -> dict[str, Any]:
    properties = {PARAMETER: {"type": "string", "description": "A text."}}
    parameters = {"type": "object", "properties": properties, "required": [PARAMETER]}
    return {"type": "function", "function": {"name": NAMES[number], "description": "A tool.", "parameters": parameters}}


ASKED = user(QUESTION)
CONVERSATION = probe(ASKED, assistant(ANSWER), user(FOLLOW_UP), assistant(LAST_ANSWER))
SYSTEM_PROBE = probe({"role": "system", "content": SYSTEM}, *CONVERSATION.messages)
TOOL_PROBE = probe(ASKED, assistant("", calls=1), result(0), assistant(ANSWER))


def choose_spellings(renderer: Renderer) -> Renderer:
    """Returns a renderer that respells messages wherever the template would otherwise lose or garble them."""
    as_parts = renderer.respelling(with_content_parts)
    if not _shows_content(renderer) and _shows_content(as_parts):
        renderer = as_parts

    as_text = renderer.respelling(with_text_arguments)
    if not _shows_arguments(renderer) and _shows_arguments(as_text):
        renderer = as_text

    if _needs_call_ids(renderer):
        renderer = renderer.respelling(with_call_ids)
    return renderer


def wants_reasoning_apart(renderer: Renderer) -> bool:
    """Says whether the template has a place for reasoning, and doesn't move inline reasoning there by itself."""
    apart = renderer.attempt(probe(ASKED, assistant(ANSWER, REASONING)))
    inline = renderer.attempt(probe(ASKED, assistant(f"<think>\n{REASONING}\n</think>\n\n{ANSWER}")))
    has_place = REASONING in apart or "</think>" in after(apart, QUESTION)
    return has_place and inline != apart


def _shows_content(renderer: Renderer) -> bool:
    return shows_conversation(renderer.attempt(CONVERSATION))


def _shows_arguments(renderer: Renderer) -> bool:
    text = renderer.attempt(probe(ASKED, assistant("", calls=1)))
    is_python_dict = f"{{'{PARAMETER}'" in text
    return ARGUMENTS[0] in text and not is_python_dict


def _needs_call_ids(renderer: Renderer) -> bool:
    """Says whether, for want of ids, the template refuses calls or gives a result to the wrong one."""
    chat = probe(ASKED, assistant("", calls=2), result(0), result(1))
    calls = [{"type": "function", "function": call["function"]} for call in chat.messages[1]["tool_calls"]]
    results = [{"role": "tool", "content": content} for content in RESULTS]
    bare = Chat([ASKED, chat.messages[1] | {"tool_calls": calls}, *results], chat.tools)
    with_ids = renderer.respelling(with_call_ids).attempt(bare)
    without_ids = renderer.attempt(bare)
    return bool(with_ids) and PLACEHOLDER.findall(with_ids) != PLACEHOLDER.findall(without_ids)


def with_reasoning_apart(messages: list[Message]) -> list[Message]:
    """Moves the reasoning that an answer begins with, in think tags, to the field for it."""
    respelled = []
    for message in messages:
        if message["role"] == "assistant" and "</think>" in message["content"] and "reasoning_content" not in message:
            match = _INLINE_REASONING.match(message["content"])
            if match:
                message = message | assistant(match["answer"].lstrip("\n"), match["reasoning"].strip())
        respelled.append(message)
    return respelled


def with_content_parts(messages: list[Message]) -> list[Message]:
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]


def with_text_arguments(messages: list[Message]) -> list[Message]:
    respelled = []
    for message in messages:
        calls = []
        for call in message.get("tool_calls", ()):
            arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            calls.append(call | {"function": call["function"] | {"arguments": arguments}})
        if calls:
            message = message | {"tool_calls": calls}
        respelled.append(message)
    return respelled


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Numbers the calls that have no id. A result that has none answers the first open call, of its name if any."""
    respelled = []
    call_count = 0
    open_calls: list[Message] = []
    for message in messages:
        if message.get("tool_calls"):
            numbered = enumerate(message["tool_calls"], call_count)
            open_calls = [{"id": f"call{number:05}"} | call for number, call in numbered]
            call_count += len(open_calls)
            message = message | {"tool_calls": list(open_calls)}
        elif message["role"] == "tool":
            for call in open_calls:
                name = call["function"]["name"]
                if message.get("name", name) == name and message.get("tool_call_id", call["id"]) == call["id"]:
                    message = message | {"tool_call_id": call["id"], "name": name}
                    open_calls.remove(call)
                    break
        respelled.append(message)
    return respelled
