"""Renders chats with a stock template, finds the assistant's turns in the one final text, and checks that it is whole.

`delimiters.py` learns which text opens an assistant turn and which tokens end one, and searches for them.
Message text that spells either is blanked out before the search, so those that are found all come from the template.
"""

import datetime
import functools
import inspect
import itertools
import json
import re
import string
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from isotrain.common.errors import RowError, UserError, brief, reason
from isotrain.data.rows import delimiters as probes
from isotrain.data.rows.delimiters import ASKED, CONVERSATION, Delimiters, Span, Splitter, after, assistant, left_out
from isotrain.data.rows.formats import Chat, Message, other_keys

MAX_MESSAGES = 10_000  # many templates take time that grows with the square of this
_LOOKS_SPECIAL = re.compile(r"<\|\w+\|?>|<\w+\|>|<\uff5c[^\uff5c\s]+\uff5c>|<(?:start|end)_of_\w+>")
_LOOKED_UP_KEY = re.compile(r"""\b(?:\w*(?:message|msg|turn)|m)(?:\.get\(['"]|\[['"]|\.)(\w+)""")
# The opening tag is missing from what a model wrote after a prompt that held it.
_INLINE_REASONING = re.compile(r"(?:\s*<think>|(?!.*<think>))(?P<reasoning>.*?)</think>(?P<answer>.*)", re.DOTALL)
# These are arguments of `apply_chat_template` itself. Through them, a row could bring a template of its own.
RESERVED = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "messages", "conversations"}
RESERVED -= {"documents"}

Spelling = Callable[[list[Message]], list[Message]]  # rewrites messages into a form that some templates need


@dataclass
class RenderedText:
    """Rendered text is ready to be tokenised. The characters in its `spans` are learned."""

    text: str
    spans: list[Span]
    # If message text spells a delimiter, this is the same text with those blanked out, which leaves the real ones.
    trusted: str | None = None


@dataclass
class Renderer:
    """A renderer runs a template, which is told that today is `date`, so that a chat gives the same text on any day."""

    tokenizer: Any
    source: str | None  # of the template; None means the tokenizer's own
    date: datetime.date
    variables: dict[str, Any] = field(default_factory=dict)  # for the template; a chat's own override them
    spellings: tuple[Spelling, ...] = ()

    def __post_init__(self) -> None:
        sources = self.source or self.tokenizer.chat_template
        text = " ".join(sources.values()) if isinstance(sources, dict) else str(sources)  # it may have one for tools
        self.words = set(re.findall(r"\w+", text))
        self.message_keys = set(_LOOKED_UP_KEY.findall(text))  # those that the template looks up in a message

    def arguments(self, chat: Chat) -> dict[str, Any]:
        """Returns those of `apply_chat_template`, with the messages spelled as the template needs them."""
        variables = self.variables | chat.template_kwargs
        if reserved := RESERVED.intersection(variables):
            raise RowError(f"chat_template_kwargs can't set {brief(min(reserved))}, which isotrain sets itself")
        messages = chat.messages
        for spelling in self.spellings:
            messages = spelling(messages)
        # A role that the template has a name of its own for goes to it as it was given.
        messages = [
            each | {"role": each["given_role"]} if each.get("given_role") in self.words else each for each in messages
        ]
        tools = chat.tools or None
        template = _with_date(self.tokenizer.get_chat_template(self.source, tools), self.date)
        return variables | {"conversation": messages, "tools": tools, "chat_template": template}

    def render(self, chat: Chat, prompt: bool = False) -> str:
        """With `prompt`, the text ends by opening a turn for the assistant."""
        arguments = self.arguments(chat)
        try:
            text: str = self.tokenizer.apply_chat_template(**arguments, tokenize=False, add_generation_prompt=prompt)
        except Exception as error:  # a template is a program, and can raise anything
            raise RowError(f"the chat template fails ({reason(error)}). {probes.USE_CHATML}") from None
        return text

    def attempt(self, *messages: Message, prompt: bool = False) -> str:
        """Renders a probe. The text is empty if the template refuses it."""
        try:
            return self.render(probes.probe(*messages), prompt)
        except RowError:
            return ""


class ChatTemplate:
    """A chat template renders a chat, finds the assistant's turns, and checks that nothing was left out."""

    def __init__(self, renderer: Renderer, added_before: Collection[str] = ()) -> None:
        """Learns the renderer's template. This leaves the tokenizer as it is, even if it lacks `needed_tokens`."""
        tokenizer = renderer.tokenizer
        if unread := [name for name in renderer.variables if name not in renderer.words]:
            raise UserError(f"data.chat_template_kwargs: the chat template never reads {brief(unread[0])}.")
        self.renderer = _choose_spellings(renderer)
        self._wants_reasoning_apart = _wants_reasoning_apart(self.renderer)
        self.needed_tokens = _find_needed_tokens(self.renderer, added_before)
        vocabulary = tokenizer.get_vocab()
        self.added_tokens = [token for token in self.needed_tokens if token not in vocabulary]

        self._splitter = Splitter([*tokenizer.get_added_vocab(), *self.needed_tokens])
        self._delimiters_for = functools.lru_cache(self._learn)
        try:
            self._learned = self._learn("{}")
        except RowError as error:
            raise UserError(f"On a plain conversation, {error}.") from None
        self.ends, self.stops = self._learned.ends, self._learned.stops
        self.delimiters = self._find_delimiter_tokens()  # message text must never be encoded as one of these

        header = self._learned.after_user.text
        plain_header = [] if self._splitter.tokens_in(header) else [header.strip()]  # which can be spelled too
        self._forgery = re.compile(probes.any_of([*self.delimiters, *plain_header]))

    def render(self, chat: Chat, counts: Counter[str], prompt: bool = False) -> RenderedText:
        """Returns the template's text with one span for each assistant message. `prompt` opens a further turn."""
        if len(chat.messages) > MAX_MESSAGES:
            raise RowError(f"the chat has over {MAX_MESSAGES:,} messages")
        for message in chat.messages:
            if "lacks_content" in message and self.renderer.message_keys.isdisjoint(others := other_keys(message)):
                raise RowError(f"a message has no content, but has {brief(others[0])}. Name its text content")
        if self._wants_reasoning_apart:
            chat = replace(chat, messages=list(map(_with_reasoning_apart, chat.messages)))
        text = trusted = self.renderer.render(chat, prompt)
        blanked = self._blank_forgeries(chat)
        is_forged = blanked != chat
        if is_forged:
            counts["escaped"] += 1
            trusted = self.renderer.render(blanked, prompt)
            if len(trusted) != len(text):
                raise RowError("a message spells one of the chat template's delimiters, which changes its layout")

        learned = self._learned
        if chat.template_kwargs:  # which may change what stands around a turn
            learned = self._delimiters_for(json.dumps(blanked.template_kwargs, sort_keys=True, default=str))
            if not set(learned.ends).issubset(self.ends):
                raise RowError("its chat_template_kwargs change how a turn ends. Set them in data.chat_template_kwargs")
            if not self.renderer.words.issuperset(chat.template_kwargs):
                counts["unread_kwargs"] += 1
        spans = learned.find_turns(trusted, blanked.messages)
        # Some templates leave the last turn for the next speaker's token to end.
        if not prompt and spans and spans[-1][1] == len(text) and not trusted.endswith(tuple(self.ends)):
            end = learned.call_end if chat.messages[-1].get("tool_calls") else learned.answer_end
            length = max(len(trusted.removesuffix(self._learned.after_user.text)), spans[-1][0])
            text, trusted = text[:length] + end, trusted[:length] + end
            spans[-1] = (spans[-1][0], len(text))
        _check_complete(trusted, spans, blanked, counts, prompt)
        return RenderedText(text, spans, trusted if is_forged else None)

    def _learn(self, variables_as_json: str) -> Delimiters:
        renderer = replace(self.renderer, variables=self.renderer.variables | json.loads(variables_as_json))
        if not _shows_conversation(renderer.render(probes.probe(*CONVERSATION))):
            raise left_out("the content of messages")
        return Delimiters(renderer.attempt, self._splitter)

    def _find_delimiter_tokens(self) -> list[str]:
        tokenizer, tokens_in = self.renderer.tokenizer, self._splitter.tokens_in
        ordinary = {token.content for token in tokenizer.added_tokens_decoder.values() if not token.special}
        conversations = self.renderer.attempt(*CONVERSATION) + self.renderer.attempt(probes.INSTRUCTED, *CONVERSATION)
        tokens = {token for token in tokens_in(conversations) if token not in ordinary and "think" not in token}
        tokens |= self._splitter.tokens & {tokenizer.bos_token, tokenizer.eos_token}
        tokens.update(self.ends, tokens_in(self._learned.after_user.text + self._learned.after_tool.text))
        return sorted(tokens)

    def _blank_forgeries(self, chat: Chat) -> Chat:
        """Returns the chat with an underscore for the first character of each delimiter that its text spells."""
        # Most chats have only roles and content, and searching those is quicker than copying them.
        is_plain = not chat.tools and not chat.template_kwargs and all(len(message) == 2 for message in chat.messages)
        if is_plain and not any(self._forgery.search(message["content"]) for message in chat.messages):
            return chat
        messages, tools, template_kwargs = self._blank([chat.messages, chat.tools, chat.template_kwargs])
        return replace(chat, messages=messages, tools=tools, template_kwargs=template_kwargs)

    def _blank(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._forgery.sub(lambda match: "_" + match[0][1:], value)
        if isinstance(value, dict):
            return {self._blank(name): self._blank(item) for name, item in value.items()}
        return [self._blank(item) for item in value] if isinstance(value, list) else value


@functools.lru_cache
def _with_date(template: str, date: datetime.date) -> str:
    """Gives the template a `strftime_now` of its own, or the data would change at midnight."""
    if "strftime_now" not in template:
        return template
    # It must be a macro, since transformers turns a function among the variables into text.
    codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in string.ascii_letters if letter not in "EOs"]
    values = json.dumps({code: date.strftime(code) for code in codes})
    return (
        "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
        "{% for code, value in " + values + ".items() if code in format %}"
        "{% set date.text = date.text | replace(code, value) %}{% endfor %}{{ date.text }}{% endmacro %}{{ '' }}"
    ) + template


def _find_needed_tokens(renderer: Renderer, added_before: Collection[str]) -> list[str]:
    """Returns what the template writes that should be a special token. Its order decides the ids of new ones."""
    # Stored runs have the vocabulary that these probes give, in this order.
    conversation = renderer.attempt(*CONVERSATION)
    text = conversation + renderer.attempt(ASKED, prompt=True) + renderer.attempt(probes.INSTRUCTED, *CONVERSATION)
    text += renderer.attempt(*probes.ONE_RESULT, assistant(probes.ANSWER))
    needed = _LOOKS_SPECIAL.findall(text)

    last_ending = after(conversation, probes.LAST_ANSWER)
    endings = probes.between(conversation, probes.ANSWER, probes.FOLLOW_UP) + last_ending
    known = list(renderer.tokenizer.get_added_vocab())
    if renderer.source is None and Splitter(known).tokens_in(endings):
        # The model has learned its own template as its tokenizer spells it, which may be as plain text.
        needed = [token for token in needed if token in known or token in added_before]
    elif not Splitter(known + needed).tokens_in(endings):
        needed += re.findall(probes.TAG, last_ending)[-1:]  # a tag of any other look, as nothing else could end a turn
    return list(dict.fromkeys(needed))


def _choose_spellings(renderer: Renderer) -> Renderer:
    """Returns a renderer with each respelling without which the template would lose or garble a part of a probe."""
    calls = [{"type": "function", "function": call["function"]} for call in assistant("", calls=2)["tool_calls"]]
    results = [{"role": "tool", "content": content} for content in probes.RESULTS]

    def shows_content(renderer: Renderer) -> bool:
        return _shows_conversation(renderer.attempt(*CONVERSATION))

    def shows_arguments(renderer: Renderer) -> bool:
        text = renderer.attempt(ASKED, assistant("", calls=1))
        return probes.ARGUMENTS[0] in text and f"{{'{probes.PARAMETER}'" not in text  # which is Python's spelling

    def order_without_ids(renderer: Renderer) -> list[str]:
        """For want of ids, some templates refuse calls, or give a result to the wrong one."""
        return probes.PLACEHOLDER.findall(renderer.attempt(ASKED, assistant("") | {"tool_calls": calls}, *results))

    for test, spelling in (
        (shows_content, _with_content_parts),
        (shows_arguments, _with_text_arguments),
        (order_without_ids, _with_call_ids),
    ):
        respelling = replace(renderer, spellings=(*renderer.spellings, spelling))
        if (outcome := test(respelling)) and outcome != test(renderer):
            renderer = respelling
    return renderer


def _shows_conversation(text: str) -> bool:
    return all(message["content"] in text for message in CONVERSATION)


def _with_content_parts(messages: list[Message]) -> list[Message]:
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]


def _with_text_arguments(messages: list[Message]) -> list[Message]:
    def respell(call: Message) -> Message:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return [
        each | {"tool_calls": list(map(respell, each["tool_calls"]))} if "tool_calls" in each else each
        for each in messages
    ]


def _with_call_ids(messages: list[Message]) -> list[Message]:
    """Numbers the calls that have no id. A result that has none answers the first open call, of its name if any."""
    messages = [dict(message) for message in messages]
    ids = (f"call{number:05}" for number in itertools.count())
    open_calls: list[Message] = []
    for message in messages:
        if message.get("tool_calls"):
            message["tool_calls"] = [{"id": next(ids)} | call for call in message["tool_calls"]]
            open_calls = list(message["tool_calls"])
        elif message["role"] == "tool":
            for call in open_calls:
                answer = {"tool_call_id": call["id"], "name": call["function"]["name"]}
                if all(message.get(key, value) == value for key, value in answer.items()):
                    message |= answer
                    open_calls.remove(call)
                    break
    return messages


def _wants_reasoning_apart(renderer: Renderer) -> bool:
    """Says whether the template has a place for reasoning, and doesn't move inline reasoning there by itself."""
    apart = renderer.attempt(ASKED, assistant(probes.ANSWER, probes.REASONING))
    inline = renderer.attempt(ASKED, assistant(f"<think>\n{probes.REASONING}\n</think>\n\n{probes.ANSWER}"))
    has_place = probes.REASONING in apart or "</think>" in after(apart, probes.QUESTION)
    return has_place and inline != apart


def _with_reasoning_apart(message: Message) -> Message:
    """Moves the reasoning that an answer begins with, in think tags, to its field."""
    is_inline = message["role"] == "assistant" and "</think>" in message["content"]
    if is_inline and "reasoning_content" not in message and (match := _INLINE_REASONING.match(message["content"])):
        return message | assistant(match["answer"].lstrip("\n"), match["reasoning"].strip())
    return message


def _check_complete(text: str, spans: list[Span], chat: Chat, counts: Counter[str], prompt: bool) -> None:
    """Refuses a chat if the text lacks a part of it. Many templates silently leave out what they don't know."""
    edges = [0, *itertools.chain(*spans), len(text)]
    pieces = [text[start:stop] for start, stop in itertools.pairwise(edges)]
    context, turns = "".join(pieces[::2]), pieces[1::2]
    if not all(tool["function"]["name"] in context for tool in chat.tools):
        raise left_out("the list of tools")
    for message in chat.messages:
        if message["role"] != "assistant" and not _shows(context, message["content"]):
            raise left_out(f"the {message['role']} message")

    numbers = [number for number, message in enumerate(chat.messages) if message["role"] == "assistant"]
    lost_reasoning = False
    for index, number in enumerate(numbers):
        message, turn = chat.messages[number], turns[index]
        calls = message.get("tool_calls", ())
        if not all(call["function"]["name"] in turn for call in calls):
            raise left_out("tool calls")
        # Gemma 4 writes the text of a message after its calls' results, where the next turn begins.
        place = text if prompt else turn
        if calls and number != numbers[-1] and chat.is_learned(number) == chat.is_learned(numbers[index + 1]):
            place += turns[index + 1]
        # Reasoning is in a field of its own, or in tags in the content.
        *closed_parts, last_part = message["content"].split("</think>")
        tagged = [part.rpartition("<think>") for part in closed_parts]
        for part in [last_part, *(before for before, _, _ in tagged)]:
            if not _shows(place, part):
                raise left_out(f"the assistant's text {brief(part, 40)}")
        for part in [message.get("reasoning_content", ""), *(thought for _, _, thought in tagged)]:
            if not _shows(turn, part):
                if message is chat.messages[-1]:
                    raise left_out("the reasoning")
                lost_reasoning = True  # which reasoning models do to earlier turns on purpose, as they do in use
    if lost_reasoning:
        counts["lost_reasoning"] += 1


def _shows(text: str, part: str) -> bool:
    return part.strip() in text or probes.find_end(text, part) is not None
