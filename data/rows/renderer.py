"""Runs a chat template, so that the same chat gives the same text on any day."""

import dataclasses
import datetime
import functools
import inspect
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedTokenizerBase

from isotrain.configs.errors import RowError, brief, reason
from isotrain.data.rows.messages import Chat, Message

USE_CHATML = "Set data.chat_template to chatml, which renders all of it, or to a Jinja file that does"

Spelling = Callable[[list[Message]], list[Message]]  # rewrites messages into a form that some templates need

# These are arguments of `apply_chat_template` itself. Through them, a row could bring a template of its own.
_RESERVED = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "messages", "conversations"}
_RESERVED -= {"documents"}


@dataclass(frozen=True)
class Renderer:
    """A renderer turns a chat into text with a template, which is told that today is `date`."""

    tokenizer: Any
    source: str | None  # of the template; None means the tokenizer's own
    date: datetime.date
    variables: dict[str, Any] = field(default_factory=dict)  # for the template; a chat's own override them
    spellings: tuple[Spelling, ...] = ()

    def render(self, chat: Chat, prompt: bool = False) -> str:
        """With `prompt`, the text ends by opening a turn for the assistant."""
        messages = chat.messages
        for respell in self.spellings:
            messages = respell(messages)
        tools = chat.tools or None
        variables = self.variables | chat.template_kwargs
        check_variables(variables)
        try:
            template = _with_date(self.tokenizer.get_chat_template(self.source, tools), self.date)
            text: str = self.tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=prompt, chat_template=template, **variables
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise RowError(f"the chat template fails ({reason(error)}). {USE_CHATML}") from None
        return text

    def attempt(self, chat: Chat, prompt: bool = False) -> str:
        """Renders a probe. The text is empty if the template refuses it."""
        try:
            return self.render(chat, prompt)
        except RowError:
            return ""

    def respelling(self, spelling: Spelling) -> "Renderer":
        return dataclasses.replace(self, spellings=(*self.spellings, spelling))

    def unread(self, names: Iterable[str]) -> list[str]:
        """Returns those of the variables that the template never mentions."""
        sources = self.source or self.tokenizer.chat_template
        if isinstance(sources, dict):  # a tokenizer may have several, such as one for tools
            sources = " ".join(sources.values())
        return [name for name in names if name not in _words(sources)]


def check_variables(names: Iterable[str]) -> None:
    for name in names:
        if name in _RESERVED:
            raise RowError(f"chat_template_kwargs can't set {brief(name)}, which isotrain sets itself. Remove it")


@functools.lru_cache
def _words(source: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", source))


@functools.lru_cache
def _with_date(template: str, date: datetime.date) -> str:
    """Writes the date into the template, or the data would change at midnight."""
    call = r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)"""
    return re.sub(call, lambda match: json.dumps(date.strftime(match["format"])), template)
