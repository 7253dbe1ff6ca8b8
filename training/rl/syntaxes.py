"""The ways in which model families spell a tool call, each with a reader. calls.py finds out which a template uses."""

import ast
import json
import re
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from isotrain.training.rl.tool_schemas import Schema, fits

Arguments = dict[str, Any]
# Given the text after a call's opening and the tools' schemas, it returns names with arguments, or raises ValueError.
Reader = Callable[[str, dict[str, Schema]], list[tuple[str, Any]]]

_NAME = r"(?P<name>[\w.-]+)"
_JSON_WORDS = {"true": True, "false": False, "null": None}
_DEEPSEEK = "<\uff5ctool\u2581{}\uff5c>"
_DSML = "\uff5cDSML\uff5c ?"
_GEMMA_QUOTE = '<|"|>'


class Syntax(NamedTuple):
    """A way to spell calls."""

    opening: str  # a regular expression for what starts a call, or a list of calls
    read: Reader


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
