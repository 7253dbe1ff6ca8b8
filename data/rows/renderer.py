"""Runs a tokenizer's chat template, so that the same chat gives the same text on any day."""

import datetime
import functools
import json
import re
from typing import Any

from isotrain.configs.errors import RowError, reason
from isotrain.data.rows.messages import Chat, Message

USE_CHATML = "Set data.chat_template to chatml, which renders all of it, or to a Jinja file that does"


class Renderer:
    """A renderer turns a chat into text with the tokenizer's template, which is told that today is `date`."""

    def __init__(self, tokenizer: Any, date: datetime.date) -> None:
        self.tokenizer = tokenizer
        self.date = date
        self.wants_text_arguments = False  # some templates take a tool call's arguments as JSON text

    def render(self, chat: Chat, prompt: bool = False) -> str:
        """With `prompt`, the text ends by opening a turn for the assistant."""
        messages = chat.messages
        if self.wants_text_arguments:
            messages = [_with_text_arguments(message) for message in messages]
        tools = chat.tools or None
        try:
            template = _with_date(self.tokenizer.get_chat_template(None, tools), self.date)
            text: str = self.tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=prompt, chat_template=template
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise RowError(f"the chat template fails ({reason(error)}). {USE_CHATML}") from None
        return text


@functools.lru_cache
def _with_date(template: str, date: datetime.date) -> str:
    """Writes the date into the template, or the data would change at midnight."""
    call = r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)"""
    return re.sub(call, lambda match: json.dumps(date.strftime(match["format"])), template)


def _with_text_arguments(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        function = call["function"] | {"arguments": arguments}
        calls.append(call | {"function": function})
    return message | {"tool_calls": calls}
