"""Probes are small chats whose every text is a placeholder, so all else in their rendering is the template's own."""

import re
from typing import Any

from isotrain.data.rows.messages import Chat, Message

PLACEHOLDER = re.compile(r"Xq\d{7}")  # nine letters and digits, which is what Mistral asks of a call's id
SYSTEM, QUESTION, ANSWER, FOLLOW_UP, LAST_ANSWER, REASONING, PARAMETER = (f"Xq{number:07}" for number in range(7))
# There are two tools. Each has a name, and a call with an id, an argument and a result.
NAMES = ("Xq1000000", "Xq1000001")
CALL_IDS = ("Xq2000000", "Xq2000001")
ARGUMENTS = ("Xq3000000", "Xq3000001")
RESULTS = ("Xq4000000", "Xq4000001")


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
