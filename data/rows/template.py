"""Renders chats with a stock template, and finds the assistant's turns in the one final text.

`delimiters.py` learns which text opens an assistant turn and which tokens end one. Message text that spells either is
blanked out before the search, so the delimiters that are found all come from the template.
"""

import datetime
import json
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from isotrain.configs.errors import RowError, brief
from isotrain.data.rows.delimiters import TOOL_PROBE, any_of, learn_delimiters
from isotrain.data.rows.messages import Chat, Message
from isotrain.data.rows.renderer import USE_CHATML, Renderer

__all__ = ["TOOL_PROBE", "USE_CHATML", "ChatTemplate", "RenderedText", "Span"]

Span = tuple[int, int]  # the start and stop of some characters
MAX_MESSAGES = 10_000  # many templates take time that grows with the square of this


@dataclass
class RenderedText:
    """Rendered text is ready to be tokenised. The characters in its `spans` are learned."""

    text: str
    spans: list[Span]
    # If message text spells a delimiter, this is the same text with those blanked out, which leaves the real ones.
    trusted: str | None = None


Marked = RenderedText  # the released name


class ChatTemplate:
    """A chat template renders a chat, finds the assistant's turns, and checks that nothing was left out."""

    def __init__(self, tokenizer: Any, date: datetime.date) -> None:
        """Learns the tokenizer's template, and adds the special tokens that it needs."""
        self._renderer = Renderer(tokenizer, date)
        learned = learn_delimiters(self._renderer)
        self.header = learned.header
        self.ends = learned.ends
        self.stops = learned.stops
        self.delimiters = learned.tokens
        self.added_tokens = learned.added_tokens

        forgeable = list(self.delimiters)
        if not any(token in self.header for token in self.delimiters):  # a header of plain text can be spelled too
            forgeable.append(self.header.strip())
        self._forgery = re.compile(any_of(forgeable))
        self._end = re.compile(any_of(self.ends))

    def render(self, chat: Chat, counts: Counter[str], prompt: bool = False) -> RenderedText:
        """Returns the template's text with one span for each assistant message. `prompt` opens a further turn."""
        if len(chat.messages) > MAX_MESSAGES:
            raise RowError(f"the chat has over {MAX_MESSAGES:,} messages. Split it into shorter ones")
        text = self._renderer.render(chat, prompt)
        trusted = text
        blanked = self._blank_forgeries(chat)
        is_forged = blanked != chat
        if is_forged:
            counts["escaped"] += 1
            trusted = self._renderer.render(blanked, prompt)
            if len(trusted) != len(text):
                raise RowError("a message spells one of the chat template's delimiters, which changes its layout")

        answer_count = sum(message["role"] == "assistant" for message in chat.messages)
        if prompt:
            spans = self._find_turns(trusted, answer_count + 1)[:-1]
        else:
            spans = self._find_turns(trusted, answer_count)
            # Some templates leave the last turn for the next speaker's token to end.
            if spans and spans[-1][1] == len(text) and not trusted.endswith(tuple(self.ends)):
                text += self.ends[0]
                trusted += self.ends[0]
                spans[-1] = (spans[-1][0], len(text))
        _check_complete(trusted, spans, blanked, counts)
        return RenderedText(text, spans, trusted if is_forged else None)

    def _blank_forgeries(self, chat: Chat) -> Chat:
        """Returns the chat with an underscore for the first character of each delimiter that its text spells."""
        # Most chats have only roles and content, and searching those is quicker than copying them.
        is_plain = not chat.tools and all(len(message) == 2 for message in chat.messages)
        if is_plain and not any(self._forgery.search(message["content"]) for message in chat.messages):
            return chat
        return Chat(self._blank(chat.messages), self._blank(chat.tools), chat.prompt_length)

    def _blank(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._forgery.sub(lambda match: "_" + match[0][1:], value)
        if isinstance(value, dict):
            return {self._blank(name): self._blank(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self._blank(item) for item in value]
        return value

    def _find_turns(self, text: str, count: int) -> list[Span]:
        """Returns the spans of the assistant's `count` turns, each from after its header to after its end token."""
        spans: list[Span] = []
        # Some templates give one message several turns, as gpt-oss does to reasoning. Here adjacent turns are one.
        joined: list[Span] = []
        header_start = text.find(self.header)
        while header_start >= 0:
            start = header_start + len(self.header)
            end_token = self._end.search(text, start)
            if end_token:
                search_from, stop = end_token.span()  # the end token may be a part of the next header
            else:
                search_from = stop = len(text)
            spans.append((start, stop))
            if joined and joined[-1][1] == header_start:
                joined[-1] = (joined[-1][0], stop)
            else:
                joined.append((start, stop))
            header_start = text.find(self.header, search_from)

        if len(spans) == count:
            return spans
        if len(joined) == count:
            return joined
        raise RowError(f"the chat template renders {count} assistant turn(s) as {len(spans)}. {USE_CHATML}")


def _check_complete(text: str, spans: list[Span], chat: Chat, counts: Counter[str]) -> None:
    """Refuses a chat if the text lacks a part of it. Many templates silently leave out what they don't know."""
    turns, context = _cut_out(text, spans)
    lost = []
    for tool in chat.tools:
        if tool["function"]["name"] not in context:
            lost.append("the list of tools")

    lost_reasoning = False
    for message in chat.messages:
        if message["role"] != "assistant":
            if not _shows(context, message["content"]):
                lost.append(f"the {message['role']} message")
            continue
        turn = turns.pop(0)
        reasoning, answer = _reasoning_and_answer(message)
        for call in message.get("tool_calls", ()):
            if call["function"]["name"] not in turn:
                lost.append("tool calls")
        if not _shows(turn, answer):
            lost.append(f"the assistant's text {brief(answer, 40)}")
        if not _shows(turn, reasoning):
            # Reasoning models drop earlier turns' reasoning on purpose, as they do in use.
            lost_reasoning = True
            if message is chat.messages[-1]:
                lost.append("the reasoning")

    if lost:
        raise RowError(f"the chat template leaves out {' and '.join(dict.fromkeys(lost))}. {USE_CHATML}")
    if lost_reasoning:
        counts["lost_reasoning"] += 1


def _cut_out(text: str, spans: list[Span]) -> tuple[list[str], str]:
    """Returns the text of each span, and all the text outside them."""
    inside = []
    outside = ""
    position = 0
    for start, stop in spans:
        outside += text[position:start]
        inside.append(text[start:stop])
        position = stop
    return inside, outside + text[position:]


def _reasoning_and_answer(message: Message) -> tuple[str, str]:
    """Returns an assistant message's two parts. Its reasoning is in a field of its own, or in tags in its content."""
    before_answer, _, answer = message["content"].rpartition("</think>")
    reasoning = message.get("reasoning_content") or before_answer.rpartition("<think>")[2]
    return reasoning, answer


def _shows(text: str, part: str) -> bool:
    """Says whether `text` holds `part`, either as it is or escaped as in a JSON string."""
    part = part.strip()
    return part in text or json.dumps(part, ensure_ascii=False)[1:-1] in text
