"""Walks through a rendered chat, message by message, to find the assistant's turns and anything that was left out."""

import itertools
import json
import re
from collections import Counter

from isotrain.configs.errors import RowError, brief
from isotrain.data.rows.delimiters import Delimiters, Header, any_of
from isotrain.data.rows.messages import Chat, Message
from isotrain.data.rows.renderer import USE_CHATML

Span = tuple[int, int]  # the start and stop of some characters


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
