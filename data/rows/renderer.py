"""Runs a chat template, so that the same chat gives the same text on any day."""

import dataclasses
import datetime
import functools
import inspect
import json
import re
import string
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedTokenizerBase

from isotrain.common.errors import RowError, brief, reason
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
        arguments = self.arguments(chat)
        try:
            text: str = self.tokenizer.apply_chat_template(
                self.respell(chat.messages), tokenize=False, add_generation_prompt=prompt, **arguments
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise RowError(f"the chat template fails ({reason(error)}). {USE_CHATML}") from None
        return text

    def arguments(self, chat: Chat) -> dict[str, Any]:
        """Returns what `apply_chat_template` needs besides the messages."""
        variables = self.variables | chat.template_kwargs
        check_variables(variables)
        template = _with_date(self.tokenizer.get_chat_template(self.source, chat.tools or None), self.date)
        return variables | {"tools": chat.tools or None, "chat_template": template}

    def respell(self, messages: list[Message]) -> list[Message]:
        """A role that the template has a name of its own for goes to it as it was given."""
        for spelling in self.spellings:
            messages = spelling(messages)
        return [
            each | {"role": each["given_role"]} if each.get("given_role") in self.words else each for each in messages
        ]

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
        return [name for name in names if name not in self.words]

    @functools.cached_property
    def words(self) -> frozenset[str]:
        return frozenset(re.findall(r"\w+", self._text))

    @functools.cached_property
    def message_keys(self) -> frozenset[str]:
        """The keys that the template looks up in a message."""
        return frozenset(re.findall(r"""\b(?:\w*(?:message|msg|turn)|m)(?:\.get\(['"]|\[['"]|\.)(\w+)""", self._text))

    @property
    def _text(self) -> str:
        sources = self.source or self.tokenizer.chat_template
        return " ".join(sources.values()) if isinstance(sources, dict) else str(sources)  # it may have one for tools


def check_variables(names: Iterable[str]) -> None:
    for name in names:
        if name in _RESERVED:
            raise RowError(f"chat_template_kwargs can't set {brief(name)}, which isotrain sets itself. Remove it")


@functools.lru_cache
def _with_date(template: str, date: datetime.date) -> str:
    """Gives the template a `strftime_now` of its own, or the data would change at midnight."""
    if "strftime_now" not in template:
        return template
    codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in string.ascii_letters if letter not in "EOs"]
    filters = "".join(f"|replace('{code}', {json.dumps(date.strftime(code))})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}{{ '' }}" + template
