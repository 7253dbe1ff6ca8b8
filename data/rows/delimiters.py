"""Learns from a template where the assistant's turns begin and end, and finds them in a rendered chat.

- A turn opens where the generation prompt ends, since the model writes whatever that doesn't hold.
- A turn's own closing is what follows it both when it is the last and when another message comes next. The last token
  of that closing ends the turn. Where the two have nothing in common, each begins with its own end.
- Generation stops at those ends that the template never writes inside one message.
"""

import itertools
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from isotrain.common.errors import RowError, brief
from isotrain.data.rows import probes
from isotrain.data.rows.messages import Chat, Message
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

Span = tuple[int, int]  # the start and stop of some characters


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


class TurnFinder:
    """Finds turns in a text whose delimiters all come from the template."""

    def __init__(self, delimiters: Delimiters) -> None:
        self.delimiters = delimiters
        self._any_end = re.compile(any_of(delimiters.ends))
        # Some templates give one message several turns, as gpt-oss does to reasoning. Only the last of those ends it.
        further_turn = rf"\s*(?:{delimiters.after_user.pattern.pattern})"
        self._last_end = re.compile(rf"{any_of(delimiters.stops)}|(?:{any_of(delimiters.ends)})(?!{further_turn})")

    def find(self, text: str, messages: list[Message]) -> list[Span]:
        """Returns the span of each assistant message, from after its header to after its end, or the text's."""
        spans = []
        position = 0
        header = self.delimiters.after_user
        runs = [list(run) for _, run in itertools.groupby(messages, key=lambda message: message["role"])]
        roles = [run[0]["role"] for run in runs]
        for run, role, next_role in zip(runs, roles, [*roles[1:], None], strict=True):
            if role != "assistant":
                header = self.delimiters.after_tool if role == "tool" else self.delimiters.after_user
                if role != "system":  # which templates put where they like
                    position = _pass_over(text, position, run, header, next_role == "system")
                continue
            if len(run) > 1 and self.delimiters.joins_answers:
                raise RowError("the chat template runs two assistant messages in a row together. Make them one")
            for number, message in enumerate(run, 1):
                self._check_calls(message)
                opening = header.pattern.search(text, position)
                if not opening:
                    raise RowError(f"the chat template doesn't show where an assistant turn begins. {USE_CHATML}")
                ends = self._last_end if number == len(run) else self._any_end
                end = ends.search(text, opening.end())
                if end:
                    position, stop = end.span()  # the end may be a part of the next header
                else:
                    position = stop = len(text)
                spans.append((opening.end(), stop))
                header = self.delimiters.after_user
        return spans

    def _check_calls(self, message: Message) -> None:
        call_count = len(message.get("tool_calls", ()))
        fault = self.delimiters.parallel_fault if call_count > 1 else self.delimiters.call_fault
        if call_count and fault:
            raise RowError(f"the chat template {fault}. {USE_CHATML}")


def _pass_over(text: str, start: int, messages: list[Message], header: Header, system_follows: bool) -> int:
    """Returns a position after some messages of one role, in any order, and before the next turn's header."""
    position = start
    for message in messages:
        end = _find_end(text, message["content"], start)
        if end is None:
            raise _left_out([f"the {message['role']} message"])
        position = max(position, end)
    closing_count = 0  # of the headers that open no turn
    if header.repeats:
        closing_count += len(messages) - 1
    if header.precedes_system and system_follows:
        closing_count += 1
    for closing in itertools.islice(header.pattern.finditer(text, start), closing_count):
        position = max(position, closing.end())
    return position


def check_complete(text: str, spans: list[Span], chat: Chat, counts: Counter[str], prompt: bool) -> None:
    """Refuses a chat if the text lacks a part of it. Many templates silently leave out what they don't know."""
    turns, context = _cut_out(text, spans)
    lost = []
    if not all(tool["function"]["name"] in context for tool in chat.tools):
        lost.append("the list of tools")
    for message in chat.messages:
        if message["role"] != "assistant" and not _shows(context, message["content"]):
            lost.append(f"the {message['role']} message")

    numbers = [number for number, message in enumerate(chat.messages) if message["role"] == "assistant"]
    lost_reasoning = False
    for index, number in enumerate(numbers):
        message, turn = chat.messages[number], turns[index]
        if not all(call["function"]["name"] in turn for call in message.get("tool_calls", ())):
            lost.append("tool calls")
        # Gemma 4 writes the text of a message after its calls' results, where the next turn begins.
        place = turn
        if prompt:
            place = text
        elif (
            message.get("tool_calls") and number != numbers[-1] and _are_learned_alike(chat, number, numbers[index + 1])
        ):
            place += turns[index + 1]
        reasoning, answer = _reasoning_and_answer(message)
        lost += [f"the assistant's text {brief(part, 40)}" for part in answer if not _shows(place, part)]
        if not all(_shows(turn, part) for part in reasoning):
            # Reasoning models drop earlier turns' reasoning on purpose, as they do in use.
            lost_reasoning = True
            if message is chat.messages[-1]:
                lost.append("the reasoning")

    if lost:
        raise _left_out(lost)
    if lost_reasoning:
        counts["lost_reasoning"] += 1


def _left_out(parts: list[str]) -> RowError:
    return RowError(f"the chat template leaves out {' and '.join(dict.fromkeys(parts))}. {USE_CHATML}")


def _are_learned_alike(chat: Chat, first: int, second: int) -> bool:
    is_learned = [number >= chat.prompt_length and chat.messages[number].get("weight", 1) for number in (first, second)]
    return bool(is_learned[0]) == bool(is_learned[1])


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


def _reasoning_and_answer(message: Message) -> tuple[list[str], list[str]]:
    """Returns the parts of an assistant message. Its reasoning is in a field of its own, or in tags in its content."""
    reasoning = [message.get("reasoning_content", "")]
    *closed_parts, last_part = message["content"].split("</think>")
    answer = [last_part]
    for part in closed_parts:
        before_tag, _, thought = part.rpartition("<think>")
        answer.append(before_tag)
        reasoning.append(thought)
    return reasoning, answer


def _shows(text: str, part: str) -> bool:
    return part.strip() in text or _find_end(text, part, 0) is not None


def _find_end(text: str, part: str, position: int) -> int | None:
    """Returns where `part` first ends after `position`, either as it is or escaped as in a JSON string."""
    part = part.strip()
    end = None
    for spelling in (part, json.dumps(part, ensure_ascii=False)[1:-1]):
        start = text.find(spelling, position, end)
        if start >= 0:
            end = start + len(spelling)
    return end
