"""Learns how a chat template delimits the assistant's turns, by rendering probe conversations.

Each text in a probe is a marker, from Q0 to Q8, so what stands between two markers was written by the template.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from isotrain.configs.errors import RowError, UserError
from isotrain.data.rows.messages import Chat, Message
from isotrain.data.rows.renderer import USE_CHATML, Renderer

_LOOKS_SPECIAL = re.compile(r"<\|\w+\|?>|<\w+\|>|<\uff5c[^\uff5c\s]+\uff5c>|<(?:start|end)_of_\w+>")

_TURNS: list[Message] = [
    {"role": "user", "content": "Q1"},
    {"role": "assistant", "content": "Q2"},
    {"role": "user", "content": "Q3"},
    {"role": "assistant", "content": "Q4"},
]
_SYSTEM_PROBE = Chat([{"role": "system", "content": "Q0"}, *_TURNS])
_CALL = {"id": "probe0001", "type": "function", "function": {"name": "Q5", "arguments": {"Q6": "Q7"}}}
_PARAMETERS = {"type": "object", "properties": {"Q6": {"type": "string", "description": "Q"}}, "required": ["Q6"]}
_TOOL = {"type": "function", "function": {"name": "Q5", "description": "Q", "parameters": _PARAMETERS}}
TOOL_PROBE = Chat(
    [
        _TURNS[0],
        {"role": "assistant", "content": "", "tool_calls": [_CALL]},
        {"role": "tool", "content": "Q8", "name": "Q5", "tool_call_id": "probe0001"},
        _TURNS[1],
    ],
    [_TOOL],
)


@dataclass(frozen=True)
class Delimiters:
    """These are the texts with which a template gives a chat its structure."""

    header: str  # the text that opens the assistant's turn
    ends: list[str]  # the tokens that can end that turn
    stops: list[str]  # those of the ends on which generation should stop
    tokens: list[str]  # every token that delimits anything, which message text must never be encoded as
    added_tokens: list[str]  # the tokens that the template uses and the vocabulary lacked


class _Probes(NamedTuple):
    """These are the probe conversations as a template renders them. The last two are empty if it refuses them."""

    conversation: str  # Q1 to Q4
    question: str  # Q1 alone
    prompted_question: str  # Q1, and the opening of an answer
    with_system: str
    with_tools: str


class _Splitter:
    """A splitter cuts text into single characters, except that added tokens and thinking tags stay whole."""

    def __init__(self, tokenizer: Any) -> None:
        added = tokenizer.added_tokens_decoder.values()
        self.added_tokens: set[str] = {token.content for token in added}
        self.special_tokens: set[str] = {token.content for token in added if token.special}
        self._piece = re.compile(any_of(self.added_tokens) + "|</?think>|.", re.DOTALL)

    def split(self, text: str) -> list[str]:
        return self._piece.findall(text)

    def first_token(self, text: str, among: Collection[str]) -> list[str]:
        """Returns the text's first token of those given, other than white space, as a list of one or none."""
        for piece in self.split(text):
            if piece in among and not piece.isspace():
                return [piece]
        return []


def any_of(texts: Iterable[str]) -> str:
    """Returns a regular expression that matches any of the texts, and prefers the longest."""
    longest_first = sorted(texts, key=len, reverse=True)
    return "|".join(map(re.escape, longest_first)) or "(?!)"  # of no texts, nothing matches


def learn_delimiters(renderer: Renderer) -> Delimiters:
    """Probes a template. This adds the special tokens that it needs to the tokenizer, and sets up the renderer."""
    tokenizer = renderer.tokenizer
    probes = _render_probes(renderer)
    added_tokens = _add_special_tokens(tokenizer, probes)
    splitter = _Splitter(tokenizer)
    header = _find_header(probes, splitter)
    ends, stops = _find_ends(probes, splitter, header)

    tokens = set(ends)
    for piece in splitter.split(probes.conversation + probes.with_system):
        if piece in splitter.special_tokens and "think" not in piece:
            tokens.add(piece)
    tokens |= splitter.added_tokens & {tokenizer.bos_token, tokenizer.eos_token, *splitter.split(header)}
    return Delimiters(header, ends, stops, sorted(tokens), added_tokens)


def _render_probes(renderer: Renderer) -> _Probes:
    try:
        conversation = renderer.render(Chat(_TURNS))
        question = renderer.render(Chat(_TURNS[:1]))
        prompted_question = renderer.render(Chat(_TURNS[:1]), prompt=True)
    except RowError as error:
        raise UserError(f"On a plain conversation, {error}.") from None
    if not all(turn["content"] in conversation for turn in _TURNS):
        raise UserError(f"The chat template leaves out the content of messages. {USE_CHATML}.")

    with_system = _render_if_possible(renderer, _SYSTEM_PROBE)
    with_tools = _render_if_possible(renderer, TOOL_PROBE)
    if "Q7" not in with_tools or "{'Q6'" in with_tools:  # the arguments are missing, or printed as a Python dict
        renderer.wants_text_arguments = True
        with_tools = _render_if_possible(renderer, TOOL_PROBE)
    return _Probes(conversation, question, prompted_question, with_system, with_tools)


def _render_if_possible(renderer: Renderer, chat: Chat) -> str:
    try:
        return renderer.render(chat)
    except RowError:
        return ""


def _add_special_tokens(tokenizer: Any, probes: _Probes) -> list[str]:
    """Makes a special token of whatever looks like one in the probes. Returns those that are new to the vocabulary."""
    text = probes.conversation + probes.prompted_question + probes.with_system + probes.with_tools
    needed = dict.fromkeys(_LOOKS_SPECIAL.findall(text))
    vocabulary = tokenizer.get_vocab()
    already_added = tokenizer.get_added_vocab()
    tokenizer.add_tokens([token for token in needed if token not in already_added], special_tokens=True)
    return [token for token in needed if token not in vocabulary]


def _find_header(probes: _Probes, splitter: _Splitter) -> str:
    """Returns what stands between a user's text and the answer, less what merely closes the user's turn."""
    between = splitter.split(_between(probes.conversation, "Q1", "Q2"))
    closing = splitter.split(_after(probes.question, "Q1"))
    closing_and_opening = splitter.split(_after(probes.prompted_question, "Q1"))
    if closing_and_opening != closing:  # what a prompt doesn't hold is for the model to write, so it is no header
        between = between[: _common_prefix_length(between, closing_and_opening)]

    header = "".join(between[_common_prefix_length(between, closing) :]).lstrip()
    if not header:
        header = "".join(between).strip()
    header = header.rstrip(" ")  # a last space usually joins the answer's first token
    if not header or probes.conversation.count(header) != 2:
        raise UserError(f"Can't tell where the chat template begins the assistant's turn. {USE_CHATML}.")
    return header


def _find_ends(probes: _Probes, splitter: _Splitter, header: str) -> tuple[list[str], list[str]]:
    """Returns the tokens that end the assistant's turn, and those of them on which generation should stop."""
    # A turn ends at the first added token after the answer, unless that merely begins the next header.
    after_answers = splitter.first_token(_between(probes.conversation, "Q2", "Q3"), splitter.added_tokens)
    after_answers += splitter.first_token(_after(probes.conversation, "Q4"), splitter.added_tokens)
    ends = [token for token in after_answers if not header.startswith(token)]
    if not ends:
        raise UserError(
            "The chat template ends the assistant's turn with no special token, so the model could not learn to "
            "stop. Add {{ eos_token }} after the assistant's content, or set data.chat_template to chatml."
        )

    # A call may end in a token of its own, as with Llama's <|eom_id|>.
    after_call = _between(probes.with_tools, "Q7", "Q8")
    if not any(end in after_call for end in ends):
        ends += splitter.first_token(after_call, splitter.special_tokens)
    ends = list(dict.fromkeys(ends))

    # Where the last turn has an end of its own, the other only separates: gpt-oss writes it after its reasoning.
    if len(after_answers) == 2 and after_answers == ends[:2]:
        return ends, ends[1:]
    return ends, ends


def _after(text: str, marker: str) -> str:
    return text.partition(marker)[2]


def _between(text: str, first_marker: str, second_marker: str) -> str:
    return _after(text, first_marker).partition(second_marker)[0]


def _common_prefix_length(first: list[str], second: list[str]) -> int:
    length = 0
    while length < min(len(first), len(second)) and first[length] == second[length]:
        length += 1
    return length
