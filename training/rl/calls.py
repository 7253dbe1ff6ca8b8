"""Reads the tool calls in a model's output, in whichever syntax its chat template uses, and encodes their results."""

import ast
import json
import re
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from isotrain.common.errors import RowError, UserError, reason
from isotrain.data.batch import IGNORED
from isotrain.data.encoder import tokenize_and_label
from isotrain.data.options.message_dialects import to_calls
from isotrain.data.rows.delimiters import ARGUMENTS, NAMES, ONE_RESULT, PARAMETER, QUESTION, probe, user
from isotrain.data.rows.messages import Chat, Message
from isotrain.data.rows.template import RenderedText
from isotrain.data.rows.tokenizer import TextTokenizer
from isotrain.training.rl.rollout import Call
from isotrain.training.rl.tool_schemas import Schema, fits

# Given the text after a call's opening and the tools' schemas, it returns names with arguments, or raises ValueError.
Reader = Callable[[str, dict[str, Schema]], list[tuple[str, Any]]]

_NAME = r"(?P<name>[\w.-]+)"
_JSON_WORDS = {"true": True, "false": False, "null": None}
_DEEPSEEK = "<\uff5ctool\u2581{}\uff5c>"
_DSML = "\uff5cDSML\uff5c ?"
_UNREADABLE = "the call can't be read: {}"
_GEMMA_QUOTE = '<|"|>'

PROBE_TOOLS = probe(*ONE_RESULT).tools
# Its argument shows whether a template escapes backslashes and line breaks.
PROBE_CALL = Call(NAMES[0], {PARAMETER: f"{ARGUMENTS[0]}\\n\n{ARGUMENTS[1]}"})
_JSON_PROBE = re.compile(rf'\{{\s*"name":\s*"{NAMES[0]}",\s*"(?:arguments|parameters)":\s*\{{\s*"{PARAMETER}":\s*"')


class Syntax(NamedTuple):
    """A way to spell calls."""

    opening: str  # a regular expression for what starts a call, or a list of calls
    read: Reader
    fault: str = _UNREADABLE  # what the model is told of one that `read` refuses


def read_literal(text: str) -> Any:
    """Reads a value in JSON's spelling, or Python's, or a mix, as templates write them. Nothing is run."""
    try:
        return json.loads(text)
    except ValueError:
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # of unknown escapes
            tree = ast.parse(text.strip(), mode="eval")
        return json.loads(json.dumps(ast.literal_eval(_JsonWords().visit(tree))))
    except (SyntaxError, TypeError, ValueError, MemoryError):
        raise ValueError("a value is no string, number, list or object") from None


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def _match(pattern: str, text: str) -> re.Match[str]:
    match = re.match(pattern, text, re.DOTALL)
    if match is None:
        raise ValueError("it is not spelled as a call, or is unfinished")
    return match


def _read_json_call(text: str, schemas: dict[str, Schema]) -> list[tuple[str, Any]]:
    """Reads a call in any spelling that a row's may have. What follows it, such as a closing tag, is ignored."""
    value, _ = json.JSONDecoder().raw_decode(text.lstrip())
    return [(call["function"]["name"], call["function"]["arguments"]) for call in to_calls([json.dumps(value)])]


def _read_json_object(text: str, schemas: dict[str, Schema]) -> list[tuple[str, Any]]:
    """Reads {"name": ..., "args": ...}."""
    value, _ = json.JSONDecoder().raw_decode(text.lstrip())
    if not isinstance(value, dict):
        raise ValueError("it is no JSON object")
    return [(value.get("name", ""), value.get("args", {}))]


def _read_named_json(header: str, text: str, schemas: dict[str, Schema]) -> list[tuple[str, Any]]:
    """Reads a header with the name, and then the arguments as JSON."""
    match = _match(header, text)
    arguments, _ = json.JSONDecoder().raw_decode(text[match.end() :].lstrip())
    return [(match["name"], arguments)]


def _read_tags(call: str, argument: str, text: str, schemas: dict[str, Schema]) -> list[tuple[str, Any]]:
    """Reads a call whose arguments each stand between tags. A string has no quotes there, so the schema tells types."""
    match = _match(call, text)
    properties = schemas.get(match["name"], {}).get("function", {}).get("parameters", {}).get("properties", {})
    arguments = {}
    rest = match["body"]
    while rest.strip():
        found = _match(r"\s*" + argument, rest)
        arguments[found["key"]] = _typed(found["value"], properties.get(found["key"], {}))
        rest = rest[found.end() :]
    return [(match["name"], arguments)]


def _typed(text: str, schema: Schema) -> Any:
    try:
        value = read_literal(text)
    except ValueError:
        return text
    return value if fits(value, schema) and not isinstance(value, str) else text


def _read_gemma(text: str, schemas: dict[str, Schema]) -> list[tuple[str, Any]]:
    """Reads name{key:value}, where keys have no quotes, and strings have a token for one."""
    match = _match(_NAME + r"(?P<body>\{.*\})\s*<tool_call\|>", text)
    pieces = []
    for index, piece in enumerate(match["body"].split(_GEMMA_QUOTE)):
        if index % 2:
            pieces.append(json.dumps(piece, ensure_ascii=False))
        else:
            pieces.append(re.sub(r"(?<=[{,])([^{}\[\],:]+):", lambda key: json.dumps(key[1].strip()) + ":", piece))
    return [(match["name"], read_literal("".join(pieces)))]


def _read_python(closing: str, escapes: bool, text: str, schemas: dict[str, Schema]) -> list[tuple[str, Any]]:
    """Reads calls such as name(key="value"). Unless the template `escapes`, a string is all between its quotes."""
    rest = _match(rf"(?P<body>.*?){closing}", text)["body"].strip()
    calls: list[tuple[str, Any]] = []
    while rest or not calls:
        start = _match(rf"[,\s]*{_NAME}\(\s*", rest)
        rest = rest[start.end() :]
        arguments = {}
        while not rest.startswith(")"):
            key = _match(r"[,\s]*(?P<key>\w+)\s*=\s*", rest)
            arguments[key["key"]], rest = _python_value(rest[key.end() :], escapes)
        calls.append((start["name"], arguments))
        rest = rest[1:]
    return calls


def _python_value(text: str, escapes: bool) -> tuple[Any, str]:
    """Returns the shortest value that another argument or the call's end follows, and the text from there."""
    for end in re.finditer(r",\s*\w+\s*=|\)(?=[,\s]*(?:$|[\w.-]+\())", text):
        spelled = text[: end.start()].rstrip()
        if not escapes and spelled[:1] in ("'", '"'):
            if len(spelled) > 1 and spelled[-1] == spelled[0]:
                return spelled[1:-1], text[end.start() :]
            continue
        try:
            return read_literal(spelled), text[end.start() :]
        except ValueError:
            continue
    raise ValueError("a value is no string, number, list or object")


def _named_json(opening: str, header: str) -> Syntax:
    return Syntax(opening, partial(_read_named_json, header))


def _json_after(marker: str) -> Syntax:
    """With no marker, a call is the whole answer. Llama writes a tag before that, though its template doesn't."""
    opening = re.escape(marker) or r"^\s*(?:<\|python_tag\|>)?(?=\s*\{)"
    return Syntax(opening, _read_json_call, "the call is not a JSON object with a name and arguments ({})")


def _invoke_tags(prefix: str, wrapper: str) -> Syntax:
    call = rf'\s*name="{_NAME}">(?P<body>.*?)</{prefix}invoke>'
    argument = rf'<{prefix}parameter name="(?P<key>[^"]+)"[^>]*>(?P<value>.*?)</{prefix}parameter>'
    return Syntax(rf"(?:{wrapper}\s*)?<{prefix}invoke", partial(_read_tags, call, argument))


_DEEPSEEK_CALL = "(?:{})?{}".format(_DEEPSEEK.format("calls\u2581begin"), _DEEPSEEK.format("call\u2581begin"))

SYNTAXES = [
    # Qwen3.5, Qwen3-Coder and Nemotron
    Syntax(
        "<tool_call>",
        partial(
            _read_tags,
            rf"\s*<function={_NAME}>(?P<body>.*)</function>",
            r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>",
        ),
    ),
    # GLM and Laguna
    Syntax(
        "<tool_call>",
        partial(
            _read_tags,
            rf"\s*{_NAME}(?P<body>.*?)</tool_call>",
            r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        ),
    ),
    # gpt-oss, whose template names the recipient before the channel, and whose models often do after it
    _named_json(r"(?:<\|channel\|>\w+)? ?to=functions\.", _NAME + r".*?<\|message\|>"),
    # Mistral
    _named_json(r"\[TOOL_CALLS\]", _NAME + r"(?:\[CALL_ID\]\w+)?\[ARGS\]"),
    # DeepSeek-V3, V3.1 and V4
    _named_json(_DEEPSEEK_CALL, rf"function{_DEEPSEEK.format('sep')}{_NAME}\s*```json"),
    _named_json(_DEEPSEEK_CALL, _NAME + _DEEPSEEK.format("sep")),
    _invoke_tags(_DSML, wrapper=rf"<{_DSML}\w*calls>"),
    # Muse
    _invoke_tags("atem:", wrapper="<atem:function_calls>"),
    # Inkling
    Syntax(r"(?<![\w.-])[\w.-]*<\|content_invoke_tool_json\|>", _read_json_object),
    # Gemma 4
    Syntax(r"<\|tool_call>(?:call:)?", _read_gemma),
    # LFM2, with and without escapes, and OLMo 3
    Syntax(r"<\|tool_call_start\|>\[?", partial(_read_python, r"\]\s*<\|tool_call_end\|>", True)),
    Syntax(r"<\|tool_call_start\|>\[?", partial(_read_python, r"\]\s*<\|tool_call_end\|>", False)),
    Syntax("<function_calls>", partial(_read_python, "</function_calls>", True)),
]


class Result(NamedTuple):
    """What a call gave, as the text that the model gets to read."""

    text: str
    failed: bool


class CallSyntax:
    """Knows how a chat template writes tool calls and their results, from rendering a known chat with it.

    A call is a JSON object after any marker, as Qwen's are, or alone, as Llama's are, or else in one of `SYNTAXES`.
    """

    def __init__(self, text_tokenizer: TextTokenizer, schemas: dict[str, Schema] | None = None) -> None:
        if text_tokenizer.template is None:
            raise UserError("The first rows of the data give no prompt for rl.tools. `isotrain inspect` shows why.")
        self.text_tokenizer = text_tokenizer
        self.template = text_tokenizer.template
        self.schemas = schemas or {}
        try:
            self.probe = self._render_probe([PROBE_CALL], ONE_RESULT[2:])
        except RowError as error:
            raise UserError(f"The model can't call tools: {error}.") from None

        start, stop = self.probe.spans[-1]
        turn = self.probe.text[start:stop].rpartition("</think>")[2]
        self.syntax = next((each for each in SYNTAXES if self._read_as(each, turn)[1] == [PROBE_CALL]), None)
        if as_json := _JSON_PROBE.search(turn):
            self.syntax = _json_after(turn[: as_json.start()].strip())
        self.is_known = self.syntax is not None

    def read(self, turn: str) -> tuple[str, list[Call]]:
        """Returns the text of a turn before its calls, and the calls. A call inside the reasoning doesn't count."""
        reasoning, closing_tag, answer = turn.rpartition("</think>")
        is_still_reasoning = "<think>" in answer
        if self.syntax is None or is_still_reasoning:
            return turn, []
        answer, calls = self._read_as(self.syntax, answer)
        return reasoning + closing_tag + answer, calls

    def encode_results(self, results: Sequence[Message], template_kwargs: dict[str, Any] | None = None) -> list[int]:
        """Returns the tokens that the template puts between a turn of calls and the start of the next answer.

        They are rendered after a stand-in for that turn, whose sampled tokens therefore stay as they are.
        """
        # Some templates head a result with the name of the call before it.
        calls = [PROBE_CALL._replace(name=result.get("name") or "unknown") for result in results]
        try:
            rendered = self._render_probe(calls, results, template_kwargs)
        except RowError:
            error_result = {"name": "unknown", "content": "Error: the result could not be shown."}
            rendered = self._render_probe([PROBE_CALL._replace(name="unknown")], [error_result], template_kwargs)
        # Tokens within the spans get labels, so this span picks all that follows the calls.
        _, end_of_calls = rendered.spans[-1]
        after_calls = RenderedText(rendered.text, [(end_of_calls, len(rendered.text))], rendered.trusted)
        ids, labels = tokenize_and_label(self.text_tokenizer, [after_calls])[0]
        tokens: list[int] = ids[labels != IGNORED].tolist()
        return tokens

    def _read_as(self, syntax: Syntax, answer: str) -> tuple[str, list[Call]]:
        text, *call_texts = re.split(syntax.opening, answer)
        calls = []
        for call_text in call_texts:
            try:
                calls += [to_call(name, arguments) for name, arguments in syntax.read(call_text, self.schemas)]
            except (ValueError, RecursionError, RowError) as error:
                calls.append(Call("", {}, syntax.fault.format(reason(error))))
        return text, calls

    def _render_probe(
        self, calls: Sequence[Call], results: Sequence[Message], template_kwargs: dict[str, Any] | None = None
    ) -> RenderedText:
        """Renders a chat with these calls and results, as a prompt."""
        calling_turn: Message = {"role": "assistant", "content": "", "tool_calls": []}
        # The question names the tool, for templates that leave the list of tools to the user's own messages.
        messages = [user(f"{QUESTION} {NAMES[0]}"), calling_turn]
        for number, (call, result) in enumerate(zip(calls, results, strict=True)):
            call_id = f"Xq2{number:06}"
            calling_turn["tool_calls"].append({"id": call_id} | as_tool_call(call))
            messages.append({"role": "tool", "name": call.name} | result | {"tool_call_id": call_id})
        chat = Chat(messages, PROBE_TOOLS, template_kwargs=template_kwargs or {})
        return self.template.render(chat, Counter(), prompt=True)


def to_call(name: Any, arguments: Any) -> Call:
    """Checks what was read, as a row's calls are checked."""
    try:
        (call,) = to_calls([json.dumps({"name": name, "arguments": arguments})])
    except RowError as error:
        return unreadable_call(error)
    return Call(call["function"]["name"], call["function"]["arguments"])


def unreadable_call(error: Exception) -> Call:
    return Call("", {}, _UNREADABLE.format(reason(error)))


def as_tool_call(call: Call) -> Message:
    """Returns the call in the form that chat templates take."""
    return {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
