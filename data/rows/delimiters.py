"""Learns from a template where the assistant's turns begin and end, and finds them in a rendered chat.

It renders probes, which are small chats whose every text is a placeholder, and compares the results:

- A turn opens where the generation prompt ends, since the model writes whatever that doesn't hold.
- A turn's own closing is what follows it both when it is the last and when another message comes next. The last token
  of that closing ends the turn. Where the two have nothing in common, each begins with its own end.
- Generation stops at those ends that the template never writes inside one message.
"""

import itertools
import json
import math
import re
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from isotrain.common.errors import RowError
from isotrain.data.rows.formats import Chat, Message

Span = tuple[int, int]  # the start and stop of some characters

USE_CHATML = "Set data.chat_template to chatml, which renders all of it, or to a Jinja file that does"
TAG = r"<[^<>\s]+>"

PLACEHOLDER = re.compile(r"Xq\d{7}")  # nine letters and digits, which is what Mistral asks of a call's id
SYSTEM, QUESTION, ANSWER, FOLLOW_UP, LAST_ANSWER, REASONING, PARAMETER = (f"Xq{number:07}" for number in range(7))
# There are two tools. Each has a name, and a call with an id, an argument and a result.
NAMES = ("Xq1000000", "Xq1000001")
CALL_IDS = ("Xq2000000", "Xq2000001")
ARGUMENTS = ("Xq3000000", "Xq3000001")
RESULTS = ("Xq4000000", "Xq4000001")


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def assistant(text: str, reasoning: str = "", calls: int = 0) -> Message:
    message: Message = {"role": "assistant", "content": text}
    if reasoning:
        message["reasoning_content"] = message["thinking"] = reasoning
    for number in range(calls):
        function = {"name": NAMES[number], "arguments": {PARAMETER: ARGUMENTS[number]}}
        message.setdefault("tool_calls", []).append({"id": CALL_IDS[number], "type": "function", "function": function})
    return message


def result(number: int) -> Message:
    return {"role": "tool", "content": RESULTS[number], "name": NAMES[number], "tool_call_id": CALL_IDS[number]}


def probe(*messages: Message) -> Chat:
    """Returns a chat of the messages, with the tools that they call."""
    properties = {PARAMETER: {"type": "string", "description": "A text."}}
    parameters = {"type": "object", "properties": properties, "required": [PARAMETER]}
    names = NAMES[: max(len(message.get("tool_calls", ())) for message in messages)]
    functions = [{"name": name, "description": "A tool.", "parameters": parameters} for name in names]
    return Chat(list(messages), [{"type": "function", "function": function} for function in functions])


ASKED = user(QUESTION)
INSTRUCTED = {"role": "system", "content": SYSTEM}
CONVERSATION = [ASKED, assistant(ANSWER), user(FOLLOW_UP), assistant(LAST_ANSWER)]
ONE_RESULT = [ASKED, assistant("", calls=1), result(0)]
TWO_RESULTS = [ASKED, assistant("", calls=2), result(0), result(1)]


def after(text: str, placeholder: str) -> str:
    return text.partition(placeholder)[2]


def between(text: str, first: str, second: str) -> str:
    return after(text, first).partition(second)[0]


def any_of(texts: Iterable[str]) -> str:
    """Returns a regular expression that matches any of the texts, and prefers the longest."""
    longest_first = sorted(texts, key=len, reverse=True)
    return "|".join(map(re.escape, longest_first)) or "(?!)"  # of no texts, nothing matches


def find_end(text: str, part: str, position: int = 0) -> int | None:
    """Returns where `part` first ends after `position`, either as it is or escaped as in a JSON string."""
    part = part.strip()
    end = None
    for spelling in (part, json.dumps(part, ensure_ascii=False)[1:-1]):
        start = text.find(spelling, position, end)
        if start >= 0:
            end = start + len(spelling)
    return end


def left_out(part: str) -> RowError:
    return RowError(f"the chat template leaves out {part}. {USE_CHATML}")


class Splitter:
    """A splitter compares texts in pieces, so that it never cuts one of the special `tokens`, a tag or a word."""

    def __init__(self, tokens: Collection[str]) -> None:
        self.tokens = {token for token in tokens if not token.isspace()}
        self._token = re.compile(any_of(self.tokens))
        self._piece = re.compile(rf"{self._token.pattern}|{TAG}|\w+|.", re.DOTALL)

    def tokens_in(self, text: str) -> list[str]:
        return self._token.findall(text)

    def common_start(self, first: str, second: str) -> str:
        pairs = zip(self._piece.findall(first), self._piece.findall(second), strict=False)
        return "".join(piece for piece, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


class Header(NamedTuple):
    """A header is the text that opens the assistant's turn after a message of some role."""

    text: str  # before a plain answer
    pattern: re.Pattern[str]  # matches that, or as much of it as stands before reasoning or a call
    repeats: bool  # whether it really closes each such message, so that two in a row give two headers
    precedes_system: bool  # whether it also stands between such a message and a system message


class Delimiters:
    """These are the texts with which a template gives a chat its structure."""

    def __init__(self, attempt: Callable[..., str], splitter: Splitter) -> None:
        """`attempt` is `Renderer.attempt`. This raises RowError if turns can't be told apart, or have no end."""
        self._attempt = attempt
        self._splitter = splitter
        after_user = self._learn_header([ASKED], [ASKED, user(FOLLOW_UP)])
        if after_user is None:
            raise RowError(f"the chat template doesn't show where the assistant's turn begins. {USE_CHATML}")
        self.after_user = after_user
        self.after_tool = self._learn_header(ONE_RESULT, TWO_RESULTS) or after_user

        inner_tokens = self._inner_tokens()
        answer_ends, call_ends = self._learn_ends(inner_tokens)
        self.ends = list(dict.fromkeys(answer_ends + call_ends))  # the tokens that can end the assistant's turn
        self.stops = [token for token in self.ends if token not in inner_tokens or token == answer_ends[-1]]
        # These end a last turn, if the template leaves that to the next speaker's token.
        self.answer_end, self.call_end = answer_ends[0], (call_ends or answer_ends)[0]

        self._any_end = re.compile(any_of(self.ends))
        # Some templates give one message several turns, as gpt-oss does to reasoning. Only the last of those ends it.
        further_turn = rf"\s*(?:{after_user.pattern.pattern})"
        self._last_end = re.compile(rf"{any_of(self.stops)}|(?:{any_of(self.ends)})(?!{further_turn})")

        gap = between(attempt(ASKED, assistant(ANSWER), assistant(LAST_ANSWER)), ANSWER, LAST_ANSWER)
        self._joins_answers = not self._any_end.search(gap) or not after_user.pattern.search(gap)
        # A row would not show that a call has lost its arguments or its end. One that the template refuses does show.
        self._most_calls = math.inf
        for count in (2, 1):
            text = attempt(ASKED, assistant("", calls=count))
            if text and not (call_ends and all(argument in text for argument in ARGUMENTS[:count])):
                self._most_calls = count - 1

    def find_turns(self, text: str, messages: list[Message]) -> list[Span]:
        """Returns the span of each assistant message, from after its header to after its end, or the text's.

        All delimiters in the text must come from the template.
        """
        spans = []
        position = 0
        header = self.after_user
        runs = [(role, list(run)) for role, run in itertools.groupby(messages, key=lambda message: message["role"])]
        for (role, run), (next_role, _) in itertools.pairwise([*runs, ("", [])]):
            if role != "assistant":
                header = self.after_tool if role == "tool" else self.after_user
                if role != "system":  # which templates put where they like
                    position = _pass_over(text, position, run, header, next_role == "system")
                continue
            if len(run) > 1 and self._joins_answers:
                raise RowError("the chat template runs two assistant messages in a row together. Make them one")
            for number, message in enumerate(run, 1):
                if len(message.get("tool_calls", ())) > self._most_calls:
                    raise left_out("all but one of a turn's tool calls" if self._most_calls else "tool calls")
                opening = header.pattern.search(text, position)
                if not opening:
                    raise RowError(f"the chat template doesn't show where an assistant turn begins. {USE_CHATML}")
                end = (self._last_end if number == len(run) else self._any_end).search(text, opening.end())
                position, stop = end.span() if end else (len(text), len(text))  # the next header may hold the end
                spans.append((opening.end(), stop))
                header = self.after_user
        return spans

    def _learn_header(self, once: list[Message], twice: list[Message]) -> Header | None:
        """Returns the header that follows the last message of `once`. In `twice`, a second of its role comes next."""
        attempt, common_start = self._attempt, self._splitter.common_start
        content = once[-1]["content"]
        closing = after(attempt(*once), content)
        skipped = max((match.end() for match in PLACEHOLDER.finditer(closing)), default=0)  # such as a call's id

        def following(*messages: Message, prompt: bool = False) -> str:
            return after(attempt(*once, *messages, prompt=prompt), content)[skipped:]

        in_history = following(*CONVERSATION[1:])
        if ANSWER not in in_history:
            return None
        opening = in_history.partition(ANSWER)[0]
        if attempt(ASKED, prompt=True) != attempt(ASKED):  # it has a generation prompt
            opening = common_start(opening, following(prompt=True))

        # What merely closes the message before is no part of the header, unless nothing else is.
        start = len(common_start(opening, closing[skipped:]))
        if not opening[start:].strip():
            start = 0

        def trim(text: str) -> str:
            return text[start:].lstrip().rstrip(" ")  # a last space usually joins the answer's first token

        header = trim(opening)
        if not header:
            return None
        forms = {header}
        for answer in (assistant(ANSWER), assistant(ANSWER, REASONING), assistant("", calls=1)):
            form = trim(common_start(opening, following(answer)))
            if form and in_history.count(form) == in_history.count(header):  # or it would match other turns too
                forms.add(form)
        repeats = header in between(attempt(*twice), content, twice[-1]["content"])
        interrupted = following(INSTRUCTED, user(FOLLOW_UP))
        precedes_system = SYSTEM in interrupted and header in interrupted.partition(SYSTEM)[0]
        return Header(header, re.compile(any_of(forms)), repeats, precedes_system)

    def _learn_ends(self, inner_tokens: set[str]) -> tuple[list[str], list[str]]:
        """Returns the tokens that end an answer, and those that end a call."""
        tokens_in = self._splitter.tokens_in
        conversation = self._attempt(*CONVERSATION)
        # Some templates open a further turn unasked, which is no part of the last one's ending.
        last_answer = after(conversation, LAST_ANSWER).removesuffix(self.after_user.text)
        last_call = after(self._attempt(*ONE_RESULT[:2]), ARGUMENTS[0]).removesuffix(self.after_user.text)

        def ends(followed: str, last: str) -> list[str]:
            """Takes what comes after a turn's text when another message follows, and when it is the last."""
            closing = self._splitter.common_start(followed, last)
            if tokens_in(closing) and tokens_in(last_answer):
                return tokens_in(closing)[-1:]
            return tokens_in(followed[len(closing) :])[:1] + tokens_in(last[len(closing) :])[:1]

        answer_ends = ends(between(conversation, ANSWER, FOLLOW_UP), last_answer)
        if not answer_ends:
            raise RowError(
                "the chat template ends the assistant's turn with no special token, so the model could not learn to "
                "stop. Add {{ eos_token }} after the assistant's content, or set data.chat_template to chatml"
            )
        # A call ends as an answer does, or else in a token of its own, such as gpt-oss's <|call|>.
        answered_call = between(self._attempt(*ONE_RESULT), ARGUMENTS[0], RESULTS[0]) or last_call
        call_ends = [token for token in tokens_in(answered_call) if token in answer_ends][:1]
        if not call_ends:
            call_ends = [token for token in ends(answered_call, last_call) if token not in inner_tokens]
        return answer_ends, call_ends

    def _inner_tokens(self) -> set[str]:
        """Returns the tokens that stand between the parts of one message: its reasoning, its text and its calls."""
        tokens = set()
        for message in (assistant(ANSWER, REASONING), assistant(ANSWER, calls=1), assistant("", REASONING, calls=2)):
            turn = after(self._attempt(ASKED, message), QUESTION)
            for gap in PLACEHOLDER.split(turn)[1:-1]:
                tokens.update(self._splitter.tokens_in(gap))
        return tokens


def _pass_over(text: str, start: int, messages: list[Message], header: Header, system_follows: bool) -> int:
    """Returns a position after some messages of one role, in any order, and before the next turn's header."""
    position = start
    for message in messages:
        end = find_end(text, message["content"], start)
        if end is None:
            raise left_out(f"the {message['role']} message")
        position = max(position, end)
    closing_count = len(messages) - 1 if header.repeats else 0  # of the headers that open no turn
    if header.precedes_system and system_follows:
        closing_count += 1
    for closing in itertools.islice(header.pattern.finditer(text, start), closing_count):
        position = max(position, closing.end())
    return position
