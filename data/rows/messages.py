"""Defines a chat, with its messages in the one form that chat templates expect."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

# A message has a role and content, which are always text. Where they apply, it also has reasoning_content, tool_calls,
# tool_call_id and weight. Other keys stay as they were given, since a template may read them.
Message = dict[str, Any]

_KNOWN_KEYS = {
    *("role", "given_role", "content", "reasoning_content", "thinking", "tool_calls", "tool_call_id", "weight"),
    *("name", "id", "type", "status"),
}


@dataclass
class Chat:
    """A chat is a conversation, with the tools that the assistant may call in it."""

    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    prompt_length: int = 0  # this many first messages are context only, whoever wrote them
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # the row's own variables for the chat template
    events: list[str] = field(default_factory=list)  # those of `encoder.EVENTS` that happened in reading its row

    def is_learned(self, number: int) -> bool:
        """Says whether the message of that number is the assistant's, comes after the prompt, and has a weight."""
        message = self.messages[number]
        return message["role"] == "assistant" and number >= self.prompt_length and bool(message.get("weight", 1))


def plain_messages(value: Any) -> list[Message]:
    """Returns a list of messages if each has only a usual role and text. For anything else, the list is empty."""
    if not isinstance(value, list):
        return []
    messages = []
    for item in value:
        if not isinstance(item, dict) or len(item) != 2:
            return []
        if item.get("role") not in ("system", "user", "assistant") or not isinstance(item.get("content"), str):
            return []
        messages.append({"role": item["role"], "content": item["content"]})
    return messages


def other_keys(message: Message) -> list[str]:
    """Returns the keys that may hold something to say, and that only a template could give a meaning."""
    return [name for name, value in message.items() if value and name not in _KNOWN_KEYS]


def is_silent(message: Message, read_keys: Collection[str]) -> bool:
    """Says whether a message says nothing, not even in one of the `read_keys` that the template looks up."""
    if message["content"].strip() or message.keys() & {"tool_calls", "reasoning_content", "lacks_content"}:
        return False
    return not any(name in read_keys for name in other_keys(message))
