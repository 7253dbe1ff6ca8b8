"""Does what is due between a rollout's turns: it tells their parts apart, runs the calls, and appends the results.

Calls are read in whichever syntax the chat template writes them, and reasoning by the marks of the model's family.
"""

import ast
import itertools
import json
import logging
import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from isotrain.common.errors import RowError, UserError, reason
from isotrain.data.batch import IGNORED
from isotrain.data.options.dialects import to_calls
from isotrain.data.rows import delimiters
from isotrain.data.rows.delimiters import ANSWER, ARGUMENTS, NAMES, ONE_RESULT, PARAMETER, USE_CHATML, assistant, probe
from isotrain.data.rows.formats import Chat, Message
from isotrain.data.rows.template import RenderedText
from isotrain.data.rows.tokenizer import TextTokenizer
from isotrain.training.rl.rollout import Rollout, Token
from isotrain.training.rl.tools import Call, Result, Schema, Tools

log = logging.getLogger(__name__)

_CHARACTERS_PER_TOKEN = 256  # more than any token has, so text beyond this many for each free token can't fit
_OPENING_TOKENS = 16  # enough to spell what opens reasoning, and the white space after it

_PROBE_TOOLS = probe(*ONE_RESULT).tools
# Its argument shows whether a template escapes backslashes and line breaks.
_PROBE_CALL = Call(NAMES[0], {PARAMETER: f"{ARGUMENTS[0]}\\n\n{ARGUMENTS[1]}"})
_JSON_PROBE = re.compile(rf'\{{\s*"name":\s*"{NAMES[0]}",\s*"(?:arguments|parameters)":\s*\{{\s*"{PARAMETER}":\s*"')


class _Reply(NamedTuple):
    """A turn, as rewards see it. Reasoning in think tags stays in `content`, and any other kind is taken out."""

    content: str
    reasoning: str = ""
    calls: Sequence[Call] = ()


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


class Turns:
    """Ends the turns of rollouts. It is the `Respond` function that an engine calls, with or without tools."""

    def __init__(self, text_tokenizer: TextTokenizer, stop_ids: Collection[int], tools: Tools, max_turns: int) -> None:
        self.text_tokenizer, self.stop_ids, self.tools, self.max_turns = text_tokenizer, stop_ids, tools, max_turns
        self.tokenizer = tokenizer = text_tokenizer.tokenizer
        self.decode: Callable[[list[int]], str] = partial(text_tokenizer.backend.decode, skip_special_tokens=False)
        self.syntax = CallSyntax(text_tokenizer, tools) if tools.schemas else None
        self.hidden = {  # the special tokens that a reward isn't shown, by id
            token_id: token.content
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special and token.content not in ("<think>", "</think>")
        }
        self.hidden_text = re.compile(delimiters.any_of(self.hidden.values()))

        self.marks, self.has_parser = None, False
        if text_tokenizer.has_template_tokens:  # or else training has no chats
            known = "".join([*tokenizer.get_added_vocab(), str(tokenizer.chat_template)])
            self.marks = next((marks for marks in _MARKS if marks.token in known), None)
            self.has_parser = bool(getattr(tokenizer, "response_template", None)) and self._parser_fits()
        if self.syntax and not self.syntax.spelling and not self.has_parser:
            raise UserError(
                "The chat template writes tool calls in a syntax that isotrain doesn't know, and the tokenizer has no "
                f"response_template that reads them. {USE_CHATML}."
            )

    def __call__(self, rollouts: list[Rollout]) -> list[Rollout]:
        """Returns the rollouts that got results, and so get another turn. All calls start at once, to overlap."""
        calls_of = {rollout: calls for rollout in rollouts if (calls := self._end_turn(rollout))}
        environments = [rollout.environment for rollout, calls in calls_of.items() for _ in calls]
        results = iter(self.tools.run(list(itertools.chain(*calls_of.values())), environments))
        for rollout, calls in calls_of.items():
            self._append_results(rollout, calls, list(itertools.islice(results, len(calls))))
        return [rollout for rollout in calls_of if not rollout.is_cut]

    def _end_turn(self, rollout: Rollout) -> Sequence[Call]:
        """Adds the turn to the rollout's messages, and returns the calls that are to be run."""
        ids = rollout.after(0)
        length = len(list(itertools.takewhile(lambda token: token.logprob is not None, reversed(rollout.tokens))))
        rollout.is_cut = rollout.is_truncated = ids[-1] not in self.stop_ids
        reply = self._read(ids[:-length], ids[-length:], is_chat=not isinstance(rollout.row.content, str))
        rollout.messages.append(assistant(reply.content, reply.reasoning))
        if reply.calls:
            rollout.messages[-1]["tool_calls"] = list(map(_as_tool_call, reply.calls))
            calling_turns = sum("tool_calls" in message for message in rollout.messages)
            rollout.is_cut = rollout.room == 0 or calling_turns > self.max_turns
        return () if rollout.is_cut else reply.calls

    def _append_results(self, rollout: Rollout, calls: Sequence[Call], results: list[Result]) -> None:
        """Appends the results. If they leave no room for an answer, which is all that is learned, cuts the rollout."""
        assert self.syntax is not None
        rollout.calls += len(calls)
        rollout.failures += sum(result.failed for result in results)
        messages: list[Message] = []
        for call, result in zip(calls, results, strict=True):
            text = result.text[: rollout.room * _CHARACTERS_PER_TOKEN]
            valid_text = text.encode(errors="replace").decode()  # a lone surrogate can't be tokenised
            messages.append({"role": "tool", "name": call.name, "content": valid_text})
        ids = self.syntax.encode_results(messages, rollout.row.template_kwargs)
        rollout.is_cut = len(ids) >= rollout.room
        if not rollout.is_cut:
            rollout.tokens += map(Token, ids)
            rollout.messages += messages

    def _read(self, context: list[int], turn: list[int], is_chat: bool) -> _Reply:
        """Reads a turn by its marks, and then by the tokenizer's parser. A turn that was cut calls nothing."""
        has_stopped = turn[-1] in self.stop_ids
        said = turn[:-1] if has_stopped else turn
        opening = self._opened_reasoning(context)
        text = opening + self.decode(said)
        plain = opening + self.decode([token for token in said if token not in self.hidden])
        if not is_chat:
            return _Reply(plain)

        syntax = self.syntax if has_stopped else None
        reply = self._read_by_marks(text, plain, syntax)
        if not self.has_parser:
            return reply
        try:
            parsed = self._parse(context, turn, list(self.tools.schemas.values()))
        except Exception as error:  # a parser for each kind of value may object
            return reply._replace(calls=[_unreadable(error)]) if syntax and not syntax.spelling else reply
        if reply.calls and not parsed.calls:  # a response template may know only the spelling that is rendered
            return reply
        calls = parsed.calls if syntax else ()
        has_think_tags = "<think>" in text or "</think>" in text
        if has_think_tags and calls:
            reasoning, closing_tag, _ = text.rpartition("</think>")
            return _Reply(reasoning + closing_tag + parsed.content, calls=calls)
        if has_think_tags or (not calls and parsed.content.strip() == plain.strip()):
            return _Reply(plain)
        return parsed._replace(calls=calls)

    def _opened_reasoning(self, context: list[int]) -> str:
        """Returns any mark with which the template opened the reasoning. Without it, that would pass for the answer."""
        end_of_context = self.decode(context[-_OPENING_TOKENS:]).rstrip()
        if self.text_tokenizer.has_template_tokens and end_of_context.endswith("<think>"):
            return "<think>\n"
        return self.marks.opening if self.marks and end_of_context.endswith(self.marks.opening) else ""

    def _read_by_marks(self, text: str, plain: str, syntax: "CallSyntax | None") -> _Reply:
        if not self.marks:
            text, calls = syntax.read(text) if syntax else (text, [])
            return _Reply(text if calls else plain, calls=calls)
        reasoning = rf" ?{re.escape(self.marks.opening)}(.*?)(?:{re.escape(self.marks.closing)}|$)"
        pieces = re.split(reasoning, text, flags=re.DOTALL)
        text, thoughts = "".join(pieces[::2]), pieces[1::2]
        text, calls = syntax.read(text) if syntax else (text, [])
        return _Reply(self.hidden_text.sub("", re.sub(self.marks.header, "", text)), "\n".join(thoughts).strip(), calls)

    def _parse(self, context: list[int], turn: list[int], tools: list[Schema]) -> _Reply:
        message = self.tokenizer.parse_response(turn, prefix=context, tools=tools or None)
        calls = list(map(_to_call, message.get("tool_calls") or ()))
        reasoning = message.get("reasoning_content") or message.get("thinking") or message.get("reasoning") or ""
        return _Reply(self.hidden_text.sub("", message.get("content") or ""), reasoning.strip(), calls)

    def _parser_fits(self) -> bool:
        """A tokenizer keeps its response template when it is given another chat template, so this tries it."""

        def read_back(rendered: RenderedText) -> _Reply:
            start, stop = rendered.spans[-1]
            encode = partial(self.tokenizer.encode, add_special_tokens=False)
            return self._parse(encode(rendered.text[:start]), encode(rendered.text[start:stop]), _PROBE_TOOLS)

        assert self.text_tokenizer.template is not None
        with suppress(Exception):
            answered = self.text_tokenizer.template.render(probe(delimiters.ASKED, assistant(ANSWER)), Counter())
            reads_calls = not self.syntax or read_back(self.syntax.probe).calls == [_PROBE_CALL]
            if reads_calls and read_back(answered).content.strip() == ANSWER:
                return True
        log.info("The tokenizer's response_template doesn't read back what the chat template writes, so is unused.")
        return False


class CallSyntax:
    """Knows how a chat template writes tool calls and their results, from rendering a known chat with it."""

    def __init__(self, text_tokenizer: TextTokenizer, tools: Tools | None = None) -> None:
        if text_tokenizer.template is None:
            raise UserError("The first rows of the data give no prompt for rl.tools. `isotrain inspect` shows why.")
        self.text_tokenizer, self.template, self.tools = text_tokenizer, text_tokenizer.template, tools
        try:
            self.probe = self._render_probe(ONE_RESULT[2:])
        except RowError as error:
            raise UserError(f"The model can't call tools: {error}.") from None

        turn = self.probe.text[slice(*self.probe.spans[-1])].rpartition("</think>")[2]
        self.spelling = next((each for each in _SPELLINGS if self._read_as(each, turn)[1] == [_PROBE_CALL]), None)
        if as_json := _JSON_PROBE.search(turn):
            # With no marker, a call is the whole answer. Llama writes a tag before that, though its template doesn't.
            opening = re.escape(turn[: as_json.start()].strip()) or r"^\s*(?:<\|python_tag\|>)?(?=\s*\{)"
            self.spelling = _Spelling(opening, _read_json)

    def read(self, turn: str) -> tuple[str, list[Call]]:
        """Returns the text of a turn before its calls, and the calls. A call inside the reasoning doesn't count."""
        reasoning, closing_tag, answer = turn.rpartition("</think>")
        if self.spelling is None or "<think>" in answer:
            return turn, []
        answer, calls = self._read_as(self.spelling, answer)
        return reasoning + closing_tag + answer, calls

    def _read_as(self, spelling: "_Spelling", answer: str) -> tuple[str, list[Call]]:
        text, *call_texts = re.split(spelling.opening, answer)
        calls = []
        for call_text in call_texts:
            try:
                found = spelling.read(call_text)
                calls += list(map(_to_call, found if spelling.has_quotes else map(self._typed, found)))
            except (ValueError, RecursionError) as error:
                calls.append(_unreadable(error))
        return text, calls

    def _typed(self, call: dict[str, Any]) -> dict[str, Any]:
        """Where a string has no quotes, only the tool's type hints can tell whether 75001 is a number."""
        for argument, text in call["arguments"].items():
            with suppress(ValueError):
                value = _read_literal(text)
                fits = self.tools and not self.tools.argument_fault(call["name"], argument, value)
                if fits and not isinstance(value, str):
                    call["arguments"][argument] = value
        return call

    def encode_results(self, results: Sequence[Message], template_kwargs: dict[str, Any] | None = None) -> list[int]:
        """Returns the tokens that the template puts between a turn of calls and the start of the next answer.

        They are rendered after a stand-in for that turn, whose sampled tokens therefore stay as they are.
        """
        try:
            rendered = self._render_probe(results, template_kwargs)
        except RowError:
            rendered = self._render_probe([{"content": "Error: the result could not be shown."}], template_kwargs)
        # Tokens within the spans get labels, so this span picks all that follows the calls.
        after_calls = RenderedText(rendered.text, [(rendered.spans[-1][1], len(rendered.text))], rendered.trusted)
        ((ids, labels),) = self.text_tokenizer.tokenize([after_calls])
        return list(ids[labels != IGNORED].tolist())

    def _render_probe(self, results: Sequence[Message], template_kwargs: dict[str, Any] | None = None) -> RenderedText:
        """Renders a prompt with a call for each of these results. Some templates head a result with its call's name."""
        calling_turn: Message = {"role": "assistant", "content": "", "tool_calls": []}
        # The question names the tool, for templates that leave the list of tools to the user's own messages.
        messages = [delimiters.user(f"{delimiters.QUESTION} {NAMES[0]}"), calling_turn]
        for number, result in enumerate(results):
            call, call_id = _PROBE_CALL._replace(name=result.get("name") or "unknown"), f"Xq2{number:06}"
            calling_turn["tool_calls"].append({"id": call_id} | _as_tool_call(call))
            messages.append({"role": "tool", "name": call.name} | result | {"tool_call_id": call_id})
        chat = Chat(messages, _PROBE_TOOLS, template_kwargs=template_kwargs or {})
        return self.template.render(chat, Counter(), prompt=True)


def _to_call(value: Any) -> Call:
    """Checks a call that was read, as a row's calls are checked. It may have any spelling that theirs may."""
    try:
        (call,) = to_calls([json.dumps(value)])
    except RowError as error:
        return _unreadable(error)
    return Call(call["function"]["name"], call["function"]["arguments"])


def _unreadable(error: Exception) -> Call:
    return Call("", {}, f"the call can't be read: {reason(error)}")


def _as_tool_call(call: Call) -> Message:
    return {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}


class _Spelling(NamedTuple):
    """A way to write calls."""

    opening: str  # a regular expression for what starts a call, or a list of calls
    read: Callable[[str], list[Any]]  # finds names and arguments in the text after that, or raises ValueError
    has_quotes: bool = True  # around strings


def _match(pattern: str, text: str) -> re.Match[str]:
    match = re.match(pattern, text, re.DOTALL)
    if match is None:
        raise ValueError("it is not spelled as a call, or is unfinished")
    return match


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(json.loads(node.id))


def _read_literal(text: str) -> Any:
    """Reads a value in JSON's spelling, or Python's, or a mix, as templates write them. Nothing is run."""
    with suppress(ValueError):
        return json.loads(text)
    try:
        with warnings.catch_warnings(action="ignore"):  # of unknown escapes
            tree = ast.parse(text.strip(), mode="eval")
        return json.loads(json.dumps(ast.literal_eval(_JsonWords().visit(tree))))
    except (SyntaxError, TypeError, ValueError, MemoryError):
        raise ValueError("a value is no string, number, list or object") from None


def _read_json(text: str) -> list[Any]:
    """What follows the object, such as a closing tag, is ignored."""
    return [json.JSONDecoder().raw_decode(text.lstrip())[0]]


def _named_json(opening: str, header: str) -> _Spelling:
    """A header has the name, and the arguments follow as JSON."""

    def read(text: str) -> list[Any]:
        match = _match(header, text)
        return [{"name": match["name"], "arguments": _read_json(text[match.end() :])[0]}]

    return _Spelling(opening, read)


def _tagged(opening: str, call: str, argument: str) -> _Spelling:
    """Each argument stands between tags."""

    def read(text: str) -> list[Any]:
        match = _match(call, text)
        arguments, rest = {}, match["body"]
        while rest.strip():
            found = _match(r"\s*" + argument, rest)
            arguments[found["key"]], rest = found["value"], rest[found.end() :]
        return [{"name": match["name"], "arguments": arguments}]

    return _Spelling(opening, read, has_quotes=False)


def _invoke_tags(prefix: str, wrapper: str) -> _Spelling:
    call = rf'\s*name="{_NAME}">(?P<body>.*?)</{prefix}invoke>'
    argument = rf'<{prefix}parameter name="(?P<key>[^"]+)"[^>]*>(?P<value>.*?)</{prefix}parameter>'
    return _tagged(rf"(?:{wrapper}\s*)?<{prefix}invoke", call, argument)


def _read_gemma(text: str) -> list[Any]:
    """Reads name{key:value}, where keys have no quotes, and strings have a token for one."""
    match = _match(_NAME + r"(?P<body>\{.*\})\s*<tool_call\|>", text)
    pieces = match["body"].split('<|"|>')
    quote_keys = partial(re.sub, r"(?<=[{,])([^{}\[\],:]+):", lambda key: json.dumps(key[1].strip()) + ":")
    pieces[::2] = map(quote_keys, pieces[::2])
    pieces[1::2] = [json.dumps(piece, ensure_ascii=False) for piece in pieces[1::2]]
    return [{"name": match["name"], "arguments": _read_literal("".join(pieces))}]


def _read_python(closing: str, text: str, escapes: bool = True) -> list[Any]:
    """Reads calls such as name(key="value"). Unless the template `escapes`, a string is all between its quotes."""
    rest = _match(rf"(?P<body>.*?){closing}", text)["body"].strip()
    calls: list[Any] = []
    while rest or not calls:
        start = _match(rf"[,\s]*{_NAME}\(\s*", rest)
        arguments, rest = {}, rest[start.end() :]
        while not rest.startswith(")"):
            key = _match(r"[,\s]*(?P<key>\w+)\s*=\s*", rest)
            arguments[key["key"]], rest = _python_value(rest[key.end() :], escapes)
        calls.append({"name": start["name"], "arguments": arguments})
        rest = rest[1:]
    return calls


def _python_value(text: str, escapes: bool) -> tuple[Any, str]:
    """Returns the shortest value that another argument or the call's end follows, and the text from there."""
    for end in re.finditer(r",\s*\w+\s*=|\)(?=[,\s]*(?:$|[\w.-]+\())", text):
        spelled, rest = text[: end.start()].rstrip(), text[end.start() :]
        if escapes or spelled[:1] not in ("'", '"'):
            with suppress(ValueError):
                return _read_literal(spelled), rest
        elif len(spelled) > 1 and spelled[-1] == spelled[0]:
            return spelled[1:-1], rest
    raise ValueError("a value is no string, number, list or object")


_NAME = r"(?P<name>[\w.-]+)"
_DEEPSEEK = "<\uff5ctool\u2581{}\uff5c>"
_DEEPSEEK_CALL = "(?:{})?{}".format(_DEEPSEEK.format("calls\u2581begin"), _DEEPSEEK.format("call\u2581begin"))
_DSML = "\uff5cDSML\uff5c ?"

# Beside these, a call may be a JSON object after any marker, as Qwen's are, or alone, as Llama's are.
_SPELLINGS = [
    # Qwen3.5, Qwen3-Coder and Nemotron
    _tagged(
        "<tool_call>",
        rf"\s*<function={_NAME}>(?P<body>.*)</function>",
        r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>",
    ),
    # GLM and Laguna
    _tagged(
        "<tool_call>",
        rf"\s*{_NAME}(?P<body>.*?)</tool_call>",
        r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
    # gpt-oss, whose template names the recipient before the channel, and whose models often do after it
    _named_json(r"(?:<\|channel\|>\w+)? ?to=functions\.", _NAME + r".*?<\|message\|>"),
    _named_json(r"\[TOOL_CALLS\]", _NAME + r"(?:\[CALL_ID\]\w+)?\[ARGS\]"),  # Mistral
    _named_json(_DEEPSEEK_CALL, rf"function{_DEEPSEEK.format('sep')}{_NAME}\s*```json"),  # DeepSeek-V3
    _named_json(_DEEPSEEK_CALL, _NAME + _DEEPSEEK.format("sep")),  # DeepSeek-V3.1
    _invoke_tags(_DSML, wrapper=rf"<{_DSML}\w*calls>"),  # DeepSeek-V4
    _invoke_tags("atem:", wrapper="<atem:function_calls>"),  # Muse
    _Spelling(r"(?<![\w.-])[\w.-]*<\|content_invoke_tool_json\|>", _read_json),  # Inkling
    _Spelling(r"<\|tool_call>(?:call:)?", _read_gemma),  # Gemma 4
    _Spelling(r"<\|tool_call_start\|>\[?", partial(_read_python, r"\]\s*<\|tool_call_end\|>")),  # LFM2
    _Spelling(r"<\|tool_call_start\|>\[?", partial(_read_python, r"\]\s*<\|tool_call_end\|>", escapes=False)),
    _Spelling("<function_calls>", partial(_read_python, "</function_calls>")),  # OLMo 3
]
