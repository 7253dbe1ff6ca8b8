"""Does what is due between a rollout's turns: it tells their parts apart, runs the calls, and appends the results."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from isotrain.common.errors import UserError
from isotrain.data.rows.delimiters import ANSWER, ASKED, USE_CHATML, any_of, assistant, probe
from isotrain.data.rows.messages import Message
from isotrain.data.rows.template import RenderedText
from isotrain.data.rows.tokenizer import TextTokenizer
from isotrain.training.rl.calls import (
    PROBE_CALL,
    PROBE_TOOLS,
    CallSyntax,
    Result,
    as_tool_call,
    to_call,
    unreadable_call,
)
from isotrain.training.rl.rollout import Call, Rollout, Token
from isotrain.training.rl.tool_schemas import Schema
from isotrain.training.rl.tools import Tools

log = logging.getLogger(__name__)

_CHARACTERS_PER_TOKEN = 256  # more than any token has, so text beyond this many for each free token can't fit

_OPENING_TOKENS = 16  # enough to spell what opens reasoning, and the white space after it


class Turns:
    """Ends the turns of rollouts. It is the `Respond` function that an engine calls, with or without tools."""

    def __init__(self, text_tokenizer: TextTokenizer, stop_ids: Collection[int], tools: Tools, max_turns: int) -> None:
        self.text_tokenizer = text_tokenizer
        self.stop_ids = stop_ids
        self.tools = tools
        self.max_turns = max_turns
        self.reader = ReplyReader(text_tokenizer, tools.schemas)
        self.syntax = self.reader.syntax

    def __call__(self, rollouts: list[Rollout]) -> list[Rollout]:
        """Returns the rollouts that called tools and got their results, and so get another turn."""
        calls_of: dict[Rollout, list[Call]] = {}
        all_calls = []
        environments = []
        for rollout in rollouts:
            calls = self._end_turn(rollout)
            if calls:
                calls_of[rollout] = calls
                all_calls += calls
                environments += [rollout.environment] * len(calls)

        # The calls of all rollouts are run at once, so that async tools overlap.
        all_results = iter(self.tools.run(all_calls, environments))
        continuing = []
        for rollout, calls in calls_of.items():
            results = list(itertools.islice(all_results, len(calls)))
            self._append_results(rollout, calls, results)
            if not rollout.is_cut:
                continuing.append(rollout)
        return continuing

    def _end_turn(self, rollout: Rollout) -> list[Call]:
        """Adds the turn to the rollout's messages, and returns the calls that are to be run."""
        context_ids, turn_ids = _split_last_turn(rollout)
        stop = turn_ids.pop() if turn_ids[-1] in self.stop_ids else None  # it is no part of the text
        rollout.is_cut = rollout.is_truncated = stop is None
        reply = self.reader.read(context_ids, turn_ids, stop, rollout.is_chat)

        message = assistant(reply.content, reply.reasoning)
        rollout.messages.append(message)
        calls = list(reply.calls)
        if not calls:
            return []
        message["tool_calls"] = [as_tool_call(call) for call in calls]
        calling_turns = sum("tool_calls" in earlier for earlier in rollout.messages)
        if rollout.room == 0 or calling_turns > self.max_turns:
            rollout.is_cut = True
            return []
        return calls

    def _append_results(self, rollout: Rollout, calls: list[Call], results: list[Result]) -> None:
        """Appends the results. If they leave no room for an answer, which is all that is learned, cuts the rollout."""
        assert self.syntax is not None
        rollout.calls += len(calls)
        rollout.failures += sum(failed for _, failed in results)

        max_characters = rollout.room * _CHARACTERS_PER_TOKEN
        messages: list[Message] = []
        for call, (text, _) in zip(calls, results, strict=True):
            messages.append({"role": "tool", "name": call.name, "content": text[:max_characters]})
        ids = self.syntax.encode_results(messages, rollout.template_kwargs)
        if len(ids) >= rollout.room:
            rollout.is_cut = True
            return
        rollout.tokens.extend(map(Token, ids))
        rollout.messages.extend(messages)


def _split_last_turn(rollout: Rollout) -> tuple[list[int], list[int]]:
    """Returns the ids up to the end of the prompt or of the last tool result, and those sampled since."""
    sampled = itertools.takewhile(lambda token: token.logprob is not None, reversed(rollout.tokens))
    ids = rollout.after(0)
    turn_start = len(ids) - len(list(sampled))
    return ids[:turn_start], ids[turn_start:]


class Reply(NamedTuple):
    """A turn, as rewards see it. Reasoning in think tags stays in `content`, and any other kind is taken out."""

    content: str
    reasoning: str = ""
    calls: tuple[Call, ...] = ()


class _Marks(NamedTuple):
    """How a family of models marks its reasoning, if not with think tags."""

    token: str  # one that only this family has
    opening: str
    closing: str
    header: str = "(?!)"  # a regular expression for the words that head a part of the turn, and are no part of its text


_MARKS = [
    _Marks("<|channel|>", "<|channel|>analysis<|message|>", "<|end|>", r"<\|start\|>assistant|<\|channel\|>\w+"),
    _Marks("<|eom|>", "to=self<|message|>", "<|eom|>", r"<\|start\|>assistant| ?to=[\w.-]+<\|message\|>"),
    _Marks("<|channel>", "<|channel>thought", "<channel|>", r"<\|turn>model\n"),
    _Marks("[THINK]", "[THINK]", "[/THINK]"),
    _Marks("<|content_thinking|>", "<|content_thinking|>", "<|end_message|>"),
]


class ReplyReader:
    """Reads turns with the tokenizer's `parse_response` if that fits the template, and else by the template's marks."""

    def __init__(self, text_tokenizer: TextTokenizer, schemas: dict[str, Schema]) -> None:
        self.text_tokenizer = text_tokenizer
        self.tokenizer = text_tokenizer.tokenizer
        self.schemas = schemas
        self.syntax = CallSyntax(text_tokenizer, schemas) if schemas else None

        hidden = {}  # the special tokens that a reward isn't shown, by id
        for token_id, token in self.tokenizer.added_tokens_decoder.items():
            if token.special and token.content not in ("<think>", "</think>"):
                hidden[token_id] = token.content
        self.hidden_ids = set(hidden)
        self.hidden_tokens = re.compile(any_of(hidden.values()))

        self.marks = None
        self.has_parser = False
        if text_tokenizer.has_template_tokens:  # or else training has no chats
            known = "".join([*self.tokenizer.get_added_vocab(), str(self.tokenizer.chat_template)])
            self.marks = next((marks for marks in _MARKS if marks.token in known), None)
            self.has_parser = bool(getattr(self.tokenizer, "response_template", None)) and self._parser_fits()
        if self.syntax and not self.syntax.is_known and not self.has_parser:
            raise UserError(
                "The chat template writes tool calls in a syntax that isotrain doesn't know, and the tokenizer has no "
                f"response_template that reads them. {USE_CHATML}."
            )

    def read(self, context: list[int], turn: list[int], stop: int | None, is_chat: bool = True) -> Reply:
        """`turn` holds the tokens before the one that stopped it. One that was cut, and has none, calls nothing."""
        opening = self._opened_reasoning(context)
        text = opening + self._decode(turn)
        plain = opening + self._decode([token for token in turn if token not in self.hidden_ids])
        if not is_chat:
            return Reply(plain)

        takes_calls = self.syntax is not None and stop is not None
        reply = self._read_by_marks(text, plain, takes_calls)
        if not self.has_parser:
            return reply
        try:
            parsed = self._parse(context, turn if stop is None else [*turn, stop], list(self.schemas.values()))
        except Exception as error:  # a parser for each kind of value may object
            if takes_calls and self.syntax and not self.syntax.is_known:
                return reply._replace(calls=(unreadable_call(error),))
            return reply

        # A response template may know only the one spelling that the chat template writes.
        if reply.calls and not parsed.calls:
            return reply
        calls = parsed.calls if takes_calls else ()
        has_think_tags = "<think>" in text or "</think>" in text
        if has_think_tags and calls:
            reasoning, closing_tag, _ = text.rpartition("</think>")
            return Reply(reasoning + closing_tag + parsed.content, calls=calls)
        if has_think_tags or (not calls and parsed.content.strip() == plain.strip()):
            return Reply(plain)
        return parsed._replace(calls=calls)

    def _read_by_marks(self, text: str, plain: str, takes_calls: bool) -> Reply:
        thoughts = []
        if self.marks:
            reasoning = rf" ?{re.escape(self.marks.opening)}(.*?)(?:{re.escape(self.marks.closing)}|$)"
            pieces = re.split(reasoning, text, flags=re.DOTALL)
            text, thoughts = "".join(pieces[::2]), pieces[1::2]
        calls: list[Call] = []
        if self.syntax and takes_calls:
            text, calls = self.syntax.read(text)
        if self.marks:
            text = self.hidden_tokens.sub("", re.sub(self.marks.header, "", text))
        elif not calls:
            text = plain
        return Reply(text, "\n".join(thoughts).strip(), tuple(calls))

    def _parse(self, context: list[int], turn: list[int], tools: list[Schema]) -> Reply:
        message = self.tokenizer.parse_response(turn, prefix=context, tools=tools or None)
        calls = []
        for call in message.get("tool_calls") or ():
            function = call.get("function", call)
            calls.append(to_call(function.get("name"), function.get("arguments")))
        reasoning = message.get("reasoning_content") or message.get("thinking") or message.get("reasoning") or ""
        return Reply(self.hidden_tokens.sub("", message.get("content") or ""), reasoning.strip(), tuple(calls))

    def _parser_fits(self) -> bool:
        """A tokenizer keeps its response template when it is given another chat template, so this tries it."""
        template = self.text_tokenizer.template
        assert template is not None
        try:
            answered = self._parse_rendered(template.render(probe(ASKED, assistant(ANSWER)), Counter()))
            fits = answered.content.strip() == ANSWER
            if self.syntax:
                fits &= self._parse_rendered(self.syntax.probe).calls == (PROBE_CALL,)
        except Exception:
            fits = False
        if not fits:
            log.info("The tokenizer's response_template doesn't read back what the chat template writes, so is unused.")
        return fits

    def _parse_rendered(self, rendered: RenderedText) -> Reply:
        start, stop = rendered.spans[-1]
        context = self.tokenizer.encode(rendered.text[:start], add_special_tokens=False)
        turn = self.tokenizer.encode(rendered.text[start:stop], add_special_tokens=False)
        return self._parse(context, turn, PROBE_TOOLS)

    def _opened_reasoning(self, context: list[int]) -> str:
        """Returns the mark with which the template opened the reasoning for the model, or "" if it didn't.

        Without that mark, the reasoning would pass for the answer.
        """
        if not self.text_tokenizer.has_template_tokens:
            return ""
        end_of_context = self._decode(context[-_OPENING_TOKENS:]).rstrip()
        if end_of_context.endswith("<think>"):
            return "<think>\n"
        if self.marks and end_of_context.endswith(self.marks.opening):
            return self.marks.opening
        return ""

    def _decode(self, ids: list[int]) -> str:
        text: str = self.text_tokenizer.backend.decode(ids, skip_special_tokens=False)
        return text
