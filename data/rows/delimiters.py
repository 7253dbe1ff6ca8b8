"""Learns where a chat template opens and ends the assistant's turns, by comparing its renderings of probes.

- A turn opens where the generation prompt ends, since the model writes whatever that doesn't hold.
- A turn's own closing is what follows it both when it is the last and when another message comes next. The last token
  of that closing ends the turn. Where the two have nothing in common, each begins with its own end.
- Generation stops at those ends that the template never writes inside one message.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from isotrain.configs.errors import RowError
from isotrain.data.rows import probes
from isotrain.data.rows.messages import Message
from isotrain.data.rows.probes import (
    ANSWER,
    ARGUMENTS,
    ASKED,
    FOLLOW_UP,
    LAST_ANSWER,
    QUESTION,
    REASONING,
    SYSTEM,
    after,
    assistant,
    between,
    probe,
    user,
)
from isotrain.data.rows.renderer import USE_CHATML, Renderer

TAG = r"<[^<>\s]+>"


@dataclass(frozen=True)
class Header:
    """A header is the text that opens the assistant's turn after a message of some role."""

    text: str  # before a plain answer
    pattern: re.Pattern[str]  # matches that, or as much of it as stands before reasoning or a call
    repeats: bool  # whether it really closes each such message, so that two in a row give two headers
    precedes_system: bool  # whether it also stands between such a message and a system message


@dataclass(frozen=True)
class Delimiters:
    """These are the texts with which a template gives a chat its structure."""

    after_user: Header
    after_tool: Header
    ends: list[str]  # the tokens that can end the assistant's turn
    stops: list[str]  # those of the ends on which generation should stop
    # These end a last turn, if the template leaves that to the next speaker's token.
    answer_end: str
    call_end: str
    # These say what is wrong with a turn of one call, and of several, if anything is.
    call_fault: str | None
    parallel_fault: str | None
    joins_answers: bool  # whether two of the assistant's messages in a row lack an end or a header between them


def any_of(texts: Iterable[str]) -> str:
    """Returns a regular expression that matches any of the texts, and prefers the longest."""
    longest_first = sorted(texts, key=len, reverse=True)
    return "|".join(map(re.escape, longest_first)) or "(?!)"  # of no texts, nothing matches


class Splitter:
    """A splitter compares texts in pieces, so that it never cuts one of the special `tokens`, a tag or a word."""

    def __init__(self, tokens: Collection[str]) -> None:
        self.tokens = {token for token in tokens if not token.isspace()}
        self._token = re.compile(any_of(self.tokens))
        self._piece = re.compile(rf"{self._token.pattern}|{TAG}|\w+|.", re.DOTALL)

    def tokens_in(self, text: str) -> list[str]:
        return self._token.findall(text)

    def common_start(self, first: str, second: str) -> str:
        common = ""
        for ours, theirs in zip(self._piece.findall(first), self._piece.findall(second), strict=False):
            if ours != theirs:
                break
            common += ours
        return common


def learn_delimiters(renderer: Renderer, splitter: Splitter) -> Delimiters:
    """Raises RowError for a template whose turns can't be told apart, or have no end."""
    conversation = renderer.render(probes.CONVERSATION)
    if not probes.shows_conversation(conversation):
        raise RowError(f"the chat template leaves out the content of messages. {USE_CHATML}")

    after_user = _learn_header(renderer, splitter, [ASKED], [ASKED, user(FOLLOW_UP)])
    if after_user is None:
        raise RowError(f"the chat template doesn't show where the assistant's turn begins. {USE_CHATML}")
    one_result = [ASKED, assistant("", calls=1), probes.result(0)]
    two_results = [ASKED, assistant("", calls=2), probes.result(0), probes.result(1)]
    after_tool = _learn_header(renderer, splitter, one_result, two_results) or after_user

    def ending(text: str, placeholder: str) -> str:
        """Some templates open a further turn unasked, which is no part of the last one's ending."""
        return after(text, placeholder).removesuffix(after_user.text)

    last = ending(conversation, LAST_ANSWER)
    is_left_open = not splitter.tokens_in(last)
    answer_ends = _ends(splitter, between(conversation, ANSWER, FOLLOW_UP), last, is_left_open)
    if not answer_ends:
        raise RowError(
            "the chat template ends the assistant's turn with no special token, so the model could not learn to "
            "stop. Add {{ eos_token }} after the assistant's content, or set data.chat_template to chatml"
        )

    # A call ends as an answer does, or else in a token of its own, such as gpt-oss's <|call|>.
    one_call = renderer.attempt(probe(*one_result[:2]))
    last_call = ending(one_call, ARGUMENTS[0])
    answered_call = between(renderer.attempt(probe(*one_result)), ARGUMENTS[0], probes.RESULTS[0]) or last_call
    inner_tokens = _inner_tokens(renderer, splitter)
    call_ends = [token for token in splitter.tokens_in(answered_call) if token in answer_ends][:1]
    if not call_ends:
        call_ends = _ends(splitter, answered_call, last_call, is_left_open)
        call_ends = [token for token in call_ends if token not in inner_tokens]

    call_fault, parallel_fault = _call_faults(one_call, renderer.attempt(probe(*two_results[:2])), call_ends)

    ends = list(dict.fromkeys(answer_ends + call_ends))
    stops = [token for token in ends if token not in inner_tokens or token == answer_ends[-1]]
    call_end = (call_ends or answer_ends)[0]
    two_answers = renderer.attempt(probe(ASKED, assistant(ANSWER), assistant(LAST_ANSWER)))
    gap = between(two_answers, ANSWER, LAST_ANSWER)
    joins_answers = not any(end in gap for end in ends) or not after_user.pattern.search(gap)
    return Delimiters(
        after_user, after_tool, ends, stops, answer_ends[0], call_end, call_fault, parallel_fault, joins_answers
    )


def _call_faults(one_call: str, two_calls: str, call_ends: list[str]) -> tuple[str | None, str | None]:
    """Says what is wrong with the renderings of one call and of two. An empty one was refused, which rows will show."""
    if one_call and ARGUMENTS[0] not in one_call:
        return "leaves out tool calls", "leaves out tool calls"
    call_fault = parallel_fault = None
    if one_call and not call_ends:
        call_fault = "leaves out the end of a turn with a tool call"
    if two_calls and not all(argument in two_calls for argument in ARGUMENTS):
        parallel_fault = "leaves out all but one of a turn's tool calls"
    return call_fault, parallel_fault


def _learn_header(renderer: Renderer, splitter: Splitter, once: list[Message], twice: list[Message]) -> Header | None:
    """Returns the header that follows the last message of `once`. In `twice`, a second one of its role comes next."""
    content = once[-1]["content"]
    closing = after(renderer.attempt(probe(*once)), content)
    skipped = max((match.end() for match in probes.PLACEHOLDER.finditer(closing)), default=0)  # such as a call's id

    def following(*messages: Message, prompt: bool = False) -> str:
        return after(renderer.attempt(probe(*once, *messages), prompt), content)[skipped:]

    in_history = following(assistant(ANSWER), user(FOLLOW_UP), assistant(LAST_ANSWER))
    if ANSWER not in in_history:
        return None
    opening = in_history.partition(ANSWER)[0]
    if renderer.attempt(probe(ASKED), prompt=True) != renderer.attempt(probe(ASKED)):  # it has a generation prompt
        opening = splitter.common_start(opening, following(prompt=True))

    # What merely closes the message before is no part of the header, unless nothing else is.
    start = len(splitter.common_start(opening, closing[skipped:]))
    if not opening[start:].strip():
        start = 0

    def trim(text: str) -> str:
        return text[start:].lstrip().rstrip(" ")  # a last space usually joins the answer's first token

    header = trim(opening)
    if not header:
        return None
    forms = {header}
    for answer in (assistant(ANSWER), assistant(ANSWER, REASONING), assistant("", calls=1)):
        form = trim(splitter.common_start(opening, following(answer)))
        if form and in_history.count(form) == in_history.count(header):  # or it would match other turns too
            forms.add(form)
    repeats = header in between(renderer.attempt(probe(*twice)), content, twice[-1]["content"])
    interrupted = following({"role": "system", "content": SYSTEM}, user(FOLLOW_UP))
    precedes_system = SYSTEM in interrupted and header in interrupted.partition(SYSTEM)[0]
    return Header(header, re.compile(any_of(forms)), repeats, precedes_system)


def _ends(splitter: Splitter, followed: str, last: str, is_left_open: bool) -> list[str]:
    """Returns the tokens that end a turn, given what comes after its text when it is `followed`, and when `last`."""
    closing = splitter.common_start(followed, last)
    if splitter.tokens_in(closing) and not is_left_open:
        return splitter.tokens_in(closing)[-1:]
    return splitter.tokens_in(followed[len(closing) :])[:1] + splitter.tokens_in(last[len(closing) :])[:1]


def _inner_tokens(renderer: Renderer, splitter: Splitter) -> set[str]:
    """Returns the tokens that stand between the parts of one message: its reasoning, its text and its calls."""
    tokens = set()
    for message in (assistant(ANSWER, REASONING), assistant(ANSWER, calls=1), assistant("", REASONING, calls=2)):
        turn = after(renderer.attempt(probe(ASKED, message)), QUESTION)
        for gap in probes.PLACEHOLDER.split(turn)[1:-1]:
            tokens.update(splitter.tokens_in(gap))
    return tokens
