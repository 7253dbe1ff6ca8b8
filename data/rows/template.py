"""Renders chats with a stock template, and finds the assistant's turns in the one final text.

`delimiters.py` learns which text opens an assistant turn and which tokens end one, and searches for them.
Message text that spells either is blanked out before the search, so those that are found all come from the template.
"""

import dataclasses
import functools
import json
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from isotrain.common.errors import RowError, UserError, brief
from isotrain.data.rows import probes
from isotrain.data.rows.delimiters import TAG, Span, Splitter, TurnFinder, any_of, check_complete, learn_delimiters
from isotrain.data.rows.messages import Chat, other_keys
from isotrain.data.rows.probes import TOOL_PROBE, choose_spellings, wants_reasoning_apart, with_reasoning_apart
from isotrain.data.rows.renderer import Renderer as Renderer
from isotrain.data.rows.renderer import check_variables

MAX_MESSAGES = 10_000  # many templates take time that grows with the square of this
_LOOKS_SPECIAL = re.compile(r"<\|\w+\|?>|<\w+\|>|<\uff5c[^\uff5c\s]+\uff5c>|<(?:start|end)_of_\w+>")


@dataclass
class RenderedText:
    """Rendered text is ready to be tokenised. The characters in its `spans` are learned."""

    text: str
    spans: list[Span]
    # If message text spells a delimiter, this is the same text with those blanked out, which leaves the real ones.
    trusted: str | None = None


class ChatTemplate:
    """A chat template renders a chat, finds the assistant's turns, and checks that nothing was left out."""

    def __init__(self, renderer: Renderer, added_before: Collection[str] = ()) -> None:
        """Learns the renderer's template. This leaves the tokenizer as it is, even if it lacks `needed_tokens`."""
        _check_recipe_variables(renderer)
        self.renderer = choose_spellings(renderer)
        self._wants_reasoning_apart = wants_reasoning_apart(self.renderer)
        self.needed_tokens = _find_needed_tokens(self.renderer, added_before)
        self._splitter = Splitter([*renderer.tokenizer.get_added_vocab(), *self.needed_tokens])
        try:
            self._finder = TurnFinder(learn_delimiters(self.renderer, self._splitter))
        except RowError as error:
            raise UserError(f"On a plain conversation, {error}.") from None
        self._finder_for = functools.lru_cache(self._learn_finder)

        learned = self._finder.delimiters
        self.header = learned.after_user.text
        self.ends = learned.ends
        self.stops = learned.stops
        self.delimiters = self._find_delimiter_tokens()  # message text must never be encoded as one of these
        vocabulary = renderer.tokenizer.get_vocab()
        self.added_tokens = [token for token in self.needed_tokens if token not in vocabulary]

        forgeable = list(self.delimiters)
        if not self._splitter.tokens_in(self.header):  # a header of plain text can be spelled too
            forgeable.append(self.header.strip())
        self._forgery = re.compile(any_of(forgeable))

    def render(self, chat: Chat, counts: Counter[str], prompt: bool = False) -> RenderedText:
        """Returns the template's text with one span for each assistant message. `prompt` opens a further turn."""
        if len(chat.messages) > MAX_MESSAGES:
            raise RowError(f"the chat has over {MAX_MESSAGES:,} messages. Split it into shorter ones")
        for message in chat.messages:
            if "lacks_content" in message and self.renderer.message_keys.isdisjoint(others := other_keys(message)):
                raise RowError(f"a message has no content, but has {brief(others[0])}. Name its text content")
        chat = self.prepare(chat)
        text = self.renderer.render(chat, prompt)
        trusted = text
        blanked = self._blank_forgeries(chat)
        is_forged = blanked != chat
        if is_forged:
            counts["escaped"] += 1
            trusted = self.renderer.render(blanked, prompt)
            if len(trusted) != len(text):
                raise RowError("a message spells one of the chat template's delimiters, which changes its layout")

        finder = self._finder
        if chat.template_kwargs:  # which may change what stands around a turn
            finder = self._finder_for(json.dumps(blanked.template_kwargs, sort_keys=True, default=str))
            if self.renderer.unread(chat.template_kwargs):
                counts["unread_kwargs"] += 1
        spans = finder.find(trusted, blanked.messages)

        # Some templates leave the last turn for the next speaker's token to end.
        if not prompt and spans and spans[-1][1] == len(text) and not trusted.endswith(tuple(self.ends)):
            end = finder.delimiters.answer_end
            if chat.messages[-1].get("tool_calls"):
                end = finder.delimiters.call_end
            length = max(len(trusted.removesuffix(self.header)), spans[-1][0])
            text = text[:length] + end
            trusted = trusted[:length] + end
            spans[-1] = (spans[-1][0], len(text))
        check_complete(trusted, spans, blanked, counts, prompt)
        return RenderedText(text, spans, trusted if is_forged else None)

    def prepare(self, chat: Chat) -> Chat:
        if not self._wants_reasoning_apart:
            return chat
        return dataclasses.replace(chat, messages=with_reasoning_apart(chat.messages))

    def _learn_finder(self, variables_as_json: str) -> TurnFinder:
        variables = self.renderer.variables | json.loads(variables_as_json)
        learned = learn_delimiters(dataclasses.replace(self.renderer, variables=variables), self._splitter)
        for end in learned.ends:
            if end not in self.ends:
                raise RowError(
                    f"with its chat_template_kwargs a turn can end in {end}, which the export would not stop at. "
                    "Set them in data.chat_template_kwargs"
                )
        return TurnFinder(learned)

    def _find_delimiter_tokens(self) -> list[str]:
        tokenizer = self.renderer.tokenizer
        added = tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added if token.special}
        special.update(set(self.needed_tokens) - {token.content for token in added})

        tokens = set(self.ends)
        conversations = self.renderer.attempt(probes.CONVERSATION) + self.renderer.attempt(probes.SYSTEM_PROBE)
        for token in self._splitter.tokens_in(conversations):
            if token in special and "think" not in token:
                tokens.add(token)
        tokens |= self._splitter.tokens & {tokenizer.bos_token, tokenizer.eos_token}
        tokens.update(self._splitter.tokens_in(self.header + self._finder.delimiters.after_tool.text))
        return sorted(tokens)

    def _blank_forgeries(self, chat: Chat) -> Chat:
        """Returns the chat with an underscore for the first character of each delimiter that its text spells."""
        # Most chats have only roles and content, and searching those is quicker than copying them.
        is_plain = not chat.tools and not chat.template_kwargs and all(len(message) == 2 for message in chat.messages)
        if is_plain and not any(self._forgery.search(message["content"]) for message in chat.messages):
            return chat
        return dataclasses.replace(
            chat,
            messages=self._blank(chat.messages),
            tools=self._blank(chat.tools),
            template_kwargs=self._blank(chat.template_kwargs),
        )

    def _blank(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._forgery.sub(lambda match: "_" + match[0][1:], value)
        if isinstance(value, dict):
            return {self._blank(name): self._blank(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self._blank(item) for item in value]
        return value


def _check_recipe_variables(renderer: Renderer) -> None:
    try:
        check_variables(renderer.variables)
    except RowError as error:
        raise UserError(f"data.{error}.") from None
    unread = renderer.unread(renderer.variables)
    if unread:
        raise UserError(
            f"data.chat_template_kwargs: the chat template never reads {', '.join(map(brief, unread))}. "
            "Check the spelling against the template, or remove it."
        )


def _find_needed_tokens(renderer: Renderer, added_before: Collection[str]) -> list[str]:
    """Returns what the template writes that should be a special token. Its order decides the ids of new ones."""
    # Stored runs have the vocabulary that these probes give, in this order.
    conversation = renderer.attempt(probes.CONVERSATION)
    text = conversation + renderer.attempt(probes.probe(probes.ASKED), prompt=True)
    text += renderer.attempt(probes.SYSTEM_PROBE) + renderer.attempt(TOOL_PROBE)
    needed = _LOOKS_SPECIAL.findall(text)

    last_ending = probes.after(conversation, probes.LAST_ANSWER)
    endings = probes.between(conversation, probes.ANSWER, probes.FOLLOW_UP) + last_ending
    known = list(renderer.tokenizer.get_added_vocab())
    if renderer.source is None and Splitter(known).tokens_in(endings):
        # The model has learned its own template as its tokenizer spells it, which may be as plain text.
        needed = [token for token in needed if token in known or token in added_before]
    elif not Splitter(known + needed).tokens_in(endings):
        needed += re.findall(TAG, last_ending)[-1:]  # a tag of any other look, since nothing else could end a turn
    return list(dict.fromkeys(needed))
