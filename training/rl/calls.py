"""Reads the tool calls in a model's output as its chat template spells them, and encodes their results."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from isotrain.configs.errors import RowError, UserError, reason
from isotrain.data.batch import IGNORED
from isotrain.data.rows.messages import Chat, Message, to_calls
from isotrain.data.rows.probes import ARGUMENTS, NAMES, PARAMETER, QUESTION, TOOL_PROBE, user
from isotrain.data.rows.template import RenderedText
from isotrain.data.rows.tokenizer import TextTokenizer
from isotrain.training.rl.rollout import Call
from isotrain.training.rl.syntaxes import SYNTAXES, Syntax
from isotrain.training.rl.tool_schemas import Schema

# Its argument shows whether a template escapes backslashes and line breaks.
PROBE_CALL = Call(NAMES[0], {PARAMETER: f"{ARGUMENTS[0]}\\n\n{ARGUMENTS[1]}"})
_JSON_PROBE = re.compile(rf'\{{\s*"name":\s*"{NAMES[0]}",\s*"(?:arguments|parameters)":\s*\{{\s*"{PARAMETER}":\s*"')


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
            self.probe = self._render_probe([PROBE_CALL], TOOL_PROBE.messages[2:3])
        except RowError as error:
            raise UserError(f"The model can't call tools: {error}.") from None

        start, stop = self.probe.spans[-1]
        turn = self.probe.text[start:stop].rpartition("</think>")[2]
        as_json = _JSON_PROBE.search(turn)
        self.marker = turn[: as_json.start()].strip() if as_json else None  # such as <tool_call>; it may be empty
        self.syntax = None
        if not as_json:
            self.syntax = next((each for each in SYNTAXES if self._read_as(each, turn)[1] == [PROBE_CALL]), None)
        self.is_known = self.marker is not None or self.syntax is not None

    def read(self, turn: str) -> tuple[str, list[Call]]:
        """Returns the text of a turn before its calls, and the calls. A call inside the reasoning doesn't count."""
        reasoning, closing_tag, answer = turn.rpartition("</think>")
        if "<think>" in answer:  # the reasoning never ended
            return turn, []
        calls: list[Call] = []
        if self.syntax:
            answer, calls = self._read_as(self.syntax, answer)
        elif self.marker is not None:
            answer, call_texts = _split_json_calls(self.marker, answer)
            calls = list(map(_parse_json_call, call_texts))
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
        # The tokenizer labels the tokens within the spans, so this span picks all that follows the calls.
        _, end_of_calls = rendered.spans[-1]
        after_calls = RenderedText(rendered.text, [(end_of_calls, len(rendered.text))], rendered.trusted)
        ids, labels = self.text_tokenizer.tokenize([after_calls])[0]
        tokens: list[int] = ids[labels != IGNORED].tolist()
        return tokens

    def _read_as(self, syntax: Syntax, answer: str) -> tuple[str, list[Call]]:
        text, *call_texts = re.split(syntax.opening, answer)
        calls = []
        for call_text in call_texts:
            try:
                calls += [to_call(name, arguments) for name, arguments in syntax.read(call_text, self.schemas)]
            except (ValueError, RecursionError) as error:
                calls.append(unreadable_call(error))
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
        chat = Chat(messages, TOOL_PROBE.tools, template_kwargs=template_kwargs or {})
        return self.template.render(chat, Counter(), prompt=True)


def to_call(name: Any, arguments: Any) -> Call:
    """Checks what was read, as a row's calls are checked."""
    try:
        (call,) = to_calls([json.dumps({"name": name, "arguments": arguments})])
    except RowError as error:
        return unreadable_call(error)
    return Call(call["function"]["name"], call["function"]["arguments"])


def unreadable_call(error: Exception) -> Call:
    return Call("", {}, f"the call can't be read: {reason(error)}")


def as_tool_call(call: Call) -> Message:
    """Returns the call in the form that chat templates take."""
    return {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _split_json_calls(marker: str, answer: str) -> tuple[str, list[str]]:
    """Returns the text before the first call, and the text of each call."""
    if marker:
        text, *call_texts = answer.split(marker)
        return text, call_texts
    untagged = answer.lstrip().removeprefix("<|python_tag|>")  # Llama writes this tag, though its template doesn't
    if untagged.lstrip().startswith("{"):
        return "", [untagged]
    return answer, []


def _parse_json_call(text: str) -> Call:
    """Reads the JSON object at the start of the text. What follows it, such as a closing tag, is ignored."""
    try:
        value, _ = json.JSONDecoder().raw_decode(text.lstrip())
        (call,) = to_calls([json.dumps(value)])
    except (ValueError, RecursionError, RowError) as error:
        return Call("", {}, f"the call is not a JSON object with a name and arguments ({reason(error)})")
    return Call(call["function"]["name"], call["function"]["arguments"])
