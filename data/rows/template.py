"""Chats through a stock template, with the assistant's turns found in the one final render.

Probe conversations show which text opens an assistant turn and which tokens end one. Message text that spells
either is blanked out before the search, so the delimiters that are found all come from the template.
"""

import datetime
import functools
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from isotrain.configs.errors import RowError, UserError, brief, reason
from isotrain.data.rows.messages import Chat, Message

Span = tuple[int, int]

USE_CHATML = "Set data.chat_template to chatml, which renders all of it, or to a Jinja file that does"
_LOOKS_SPECIAL = re.compile(r"<\|\w+\|?>|<\w+\|>|<\uff5c[^\uff5c\s]+\uff5c>|<(?:start|end)_of_\w+>")
_CALL = {"id": "probe0001", "type": "function", "function": {"name": "Q5", "arguments": {"Q6": "Q7"}}}
_PARAMETERS = {"type": "object", "properties": {"Q6": {"type": "string", "description": "Q"}}, "required": ["Q6"]}
_TOOL = {"type": "function", "function": {"name": "Q5", "description": "Q", "parameters": _PARAMETERS}}
_TURNS: list[Message] = [{"role": role, "content": f"Q{at}"} for at, role in enumerate(["user", "assistant"] * 2, 1)]
_SYSTEM_PROBE = Chat([{"role": "system", "content": "Q0"}, *_TURNS])
TOOL_PROBE = Chat(
    [
        _TURNS[0],
        {"role": "assistant", "content": "", "tool_calls": [_CALL]},
        {"role": "tool", "content": "Q8", "name": "Q5", "tool_call_id": "probe0001"},
        _TURNS[1],
    ],
    [_TOOL],
)


@dataclass
class RenderedText:
    """Text to tokenise, and the characters of it that are learned."""

    text: str
    spans: list[Span]
    # Only where message text spells a delimiter: the same text with those blanked out, which leaves the real ones.
    trusted: str | None = None


class ChatTemplate:
    def __init__(self, tokenizer: Any, date: datetime.date) -> None:
        """Learn the tokenizer's template, and add the special tokens that it needs."""
        self.tokenizer, self.date = tokenizer, date
        self.wants_text_arguments = False
        try:
            whole = self._apply(Chat(_TURNS))
            asked, prompted = self._apply(Chat(_TURNS[:1])), self._apply(Chat(_TURNS[:1]), prompt=True)
        except RowError as error:
            raise UserError(f"On a plain conversation, {error}.") from None
        if not all(turn["content"] in whole for turn in _TURNS):
            raise UserError(f"The chat template leaves out the content of messages. {USE_CHATML}.")
        with_system, with_tools = self._try(_SYSTEM_PROBE), self._try(TOOL_PROBE)
        if "Q7" not in with_tools or "{'Q6'" in with_tools:
            self.wants_text_arguments = True
            with_tools = self._try(TOOL_PROBE)

        vocabulary = tokenizer.get_vocab()
        needed = dict.fromkeys(_LOOKS_SPECIAL.findall(whole + prompted + with_system + with_tools))
        self.added_tokens = [token for token in needed if token not in vocabulary]
        tokenizer.add_tokens(
            [token for token in needed if token not in tokenizer.get_added_vocab()], special_tokens=True
        )
        tokens = {token.content: token.special for token in tokenizer.added_tokens_decoder.values()}
        self._atom = re.compile(_any_of(tokens) + "|</?think>|.", re.DOTALL)

        self.header = self._find_header(whole, asked, prompted)
        after_call = with_tools.partition("Q7")[2].partition("Q8")[0]
        after_answers = [_between(whole, "Q2", "Q3"), whole.partition("Q4")[2]]
        # A turn ends at the first added token after the answer, unless that merely begins the next header.
        found = [end for text in after_answers for end in self._first(text, tokens)]
        ends = [end for end in found if not self.header.startswith(end)]
        if not ends:
            raise UserError(
                "The chat template ends the assistant's turn with no special token, so the model could not learn to "
                "stop. Add {{ eos_token }} after the assistant's content, or set data.chat_template to chatml."
            )
        # A call may end in a token of its own, as with Llama's <|eom_id|>.
        if not any(end in after_call for end in ends):
            ends += self._first(after_call, [token for token in tokens if tokens[token]])
        self.ends = list(dict.fromkeys(ends))
        # Where the last turn has an end of its own, the other only separates: gpt-oss writes it after its reasoning.
        self.stops = self.ends[1:] if len(set(found)) > 1 and found == self.ends[:2] else self.ends
        used = {atom for atom in self._atoms(whole + with_system) if tokens.get(atom) and "think" not in atom}
        own = {tokenizer.bos_token, tokenizer.eos_token, *self._atoms(self.header)}
        self.delimiters: list[str] = sorted(used | set(self.ends) | (own & tokens.keys()))
        is_guarded = any(token in self.header for token in self.delimiters)
        self._forgery = re.compile(_any_of(self.delimiters + ([] if is_guarded else [self.header.strip()])))
        self._end = re.compile(_any_of(self.ends))

    def _find_header(self, whole: str, asked: str, prompted: str) -> str:
        """What stands between a user's text and the answer, less what merely closes the user's turn."""
        between, closing, opening = (
            self._atoms(text)
            for text in (_between(whole, "Q1", "Q2"), *(x.partition("Q1")[2] for x in (asked, prompted)))
        )
        if opening != closing:
            between = between[: _shared(between, opening)]
        header = "".join(between[_shared(between, closing) :])
        header = header.lstrip() or "".join(between).strip()
        if not header or whole.count(header.rstrip(" ")) != 2:
            raise UserError(f"Can't tell where the chat template begins the assistant's turn. {USE_CHATML}.")
        return header.rstrip(" ")  # a last space usually joins the answer's first token

    def _atoms(self, text: str) -> list[str]:
        """Added tokens whole, and other text by character."""
        return self._atom.findall(text)

    def _first(self, text: str, tokens: Collection[str]) -> list[str]:
        return [atom for atom in self._atoms(text) if atom in tokens and not atom.isspace()][:1]

    def _try(self, chat: Chat) -> str:
        with suppress(RowError):
            return self._apply(chat)
        return ""

    def _apply(self, chat: Chat, prompt: bool = False) -> str:
        messages = (
            [_text_arguments(message) for message in chat.messages] if self.wants_text_arguments else chat.messages
        )
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages,
                tools=chat.tools or None,
                tokenize=False,
                add_generation_prompt=prompt,
                chat_template=_dated(self.tokenizer.get_chat_template(None, chat.tools or None), self.date),
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise RowError(f"the chat template fails ({reason(error)}). {USE_CHATML}") from None
        return text

    def render(self, chat: Chat, counts: Counter[str], prompt: bool = False) -> RenderedText:
        """The template's text with one span for each assistant message. `prompt` opens a further, empty turn."""
        text = trusted = self._apply(chat, prompt)
        messages, tools = chat.messages, chat.tools
        is_plain = not tools and all(len(message) == 2 for message in messages)  # roles and content, and no more
        if not is_plain or any(self._forgery.search(message["content"]) for message in messages):
            messages, tools = _map_text([messages, tools], lambda part: self._forgery.sub(_blank, part))
        is_forged = messages != chat.messages or tools != chat.tools
        if is_forged:
            counts["escaped"] += 1
            trusted = self._apply(Chat(messages, tools), prompt)
            if len(trusted) != len(text):
                raise RowError("a message spells one of the chat template's delimiters, which changes its layout")
        turns = sum(message["role"] == "assistant" for message in messages)
        spans = self._find_turns(trusted, turns + prompt)[:turns]
        if spans and spans[-1][1] == len(text) and not prompt and not trusted.endswith(tuple(self.ends)):
            # Some templates leave the last turn for the next speaker's token to end.
            text, trusted = text + self.ends[0], trusted + self.ends[0]
            spans[-1] = (spans[-1][0], len(text))
        _check_complete(trusted, spans, Chat(messages, tools), counts)
        return RenderedText(text, spans, trusted if is_forged else None)

    def _find_turns(self, text: str, count: int) -> list[Span]:
        spans: list[Span] = []
        joined: list[Span] = []  # for templates that give one message several turns, as gpt-oss does to reasoning
        at = 0
        while (found := text.find(self.header, at)) >= 0:
            start = found + len(self.header)
            end = self._end.search(text, start)
            stop = end.end() if end else len(text)
            spans.append((start, stop))
            joined.append((joined.pop()[0] if joined and found == joined[-1][1] else start, stop))
            at = end.start() if end else stop
        if count not in (len(spans), len(joined)):
            raise RowError(f"the chat template renders {count} assistant turn(s) as {len(spans)}. {USE_CHATML}")
        return spans if len(spans) == count else joined


@functools.lru_cache
def _dated(template: str, date: datetime.date) -> str:
    """Write the date into the template, or the data would change at midnight."""
    call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(call, lambda match: json.dumps(date.strftime(match[2])), template)


def _check_complete(text: str, spans: list[Span], chat: Chat, counts: Counter[str]) -> None:
    """Many templates leave out what they don't know, without a word."""
    edges = [0, *(edge for span in spans for edge in span), len(text)]
    context = "".join(text[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True))
    turns = (text[start:stop] for start, stop in spans)
    lost = ["the list of tools" for tool in chat.tools if tool["function"]["name"] not in context]
    lost_reasoning = False
    for message in chat.messages:
        if message["role"] != "assistant":
            lost += [] if _shows(context, message["content"]) else [f"the {message['role']} message"]
            continue
        turn = next(turns)
        thought, _, answer = message["content"].rpartition("</think>")
        lost += ["tool calls" for call in message.get("tool_calls", ()) if call["function"]["name"] not in turn]
        lost += [] if _shows(turn, answer) else [f"the assistant's text {brief(answer, 40)}"]
        if not _shows(turn, message.get("reasoning_content") or thought.rpartition("<think>")[2]):
            # Reasoning models drop earlier turns' reasoning on purpose, as they do in use.
            lost_reasoning = True
            lost += ["the reasoning"] if message is chat.messages[-1] else []
    if lost:
        raise RowError(f"the chat template leaves out {' and '.join(dict.fromkeys(lost))}. {USE_CHATML}")
    counts["lost_reasoning"] += lost_reasoning


def _shows(text: str, part: str) -> bool:
    part = part.strip()
    return part in text or json.dumps(part, ensure_ascii=False)[1:-1] in text


def _blank(match: re.Match[str]) -> str:
    return "_" + match[0][1:]


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_map_text(name, change): _map_text(item, change) for name, item in value.items()}
    return [_map_text(item, change) for item in value] if isinstance(value, list) else value


def _text_arguments(message: Message) -> Message:
    calls = [
        call
        | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _any_of(texts: Collection[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def _between(text: str, before: str, after: str) -> str:
    return text.partition(before)[2].partition(after)[0]


def _shared(first: list[str], second: list[str]) -> int:
    return sum(1 for _ in itertools.takewhile(bool, map(str.__eq__, first, second)))


Marked = RenderedText  # the released name
