"""Reads the tool calls in a model's output as its chat template spells them, and encodes their results."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from isotrain.configs.errors import RowError, UserError, reason
from isotrain.data.batch import IGNORED
from isotrain.data.rows.messages import Chat, Message, to_calls
from isotrain.data.rows.probes import ARGUMENTS, NAMES, PARAMETER, TOOL_PROBE
from isotrain.data.rows.template import USE_CHATML, RenderedText
from isotrain.data.rows.tokenizer import TextTokenizer

# This is the call in TOOL_PROBE, as JSON.
_PROBE_CALL = re.compile(
    rf'\{{\s*"name":\s*"{NAMES[0]}",\s*"(?:arguments|parameters)":\s*\{{\s*"{PARAMETER}":\s*"{ARGUMENTS[0]}"\s*\}}\s*\}}'
)


class Call(NamedTuple):
    """A call to a tool, as the model wrote it."""

    name: str
    arguments: dict[str, Any]
    fault: str | None = None  # why it could not be read


class Result(NamedTuple):
    """What a call gave, as the text that the model gets to read."""

    text: str
    failed: bool


class CallSyntax:
    """Knows how a chat template writes tool calls and their results, from rendering a known chat with it.

    The template must write a call as a JSON object: after a marker, as Qwen's do, or alone, as Llama's do.
    """

    def __init__(self, text_tokenizer: TextTokenizer) -> None:
        if text_tokenizer.template is None:
            raise UserError("The first rows of the data give no prompt for rl.tools. `isotrain inspect` shows why.")
        self.text_tokenizer = text_tokenizer
        self.template = text_tokenizer.template
        self.marker = self._find_marker()

    def read(self, turn: str) -> tuple[str, list[Call]]:
        """Returns the text of a turn before its calls, and the calls. A call inside the reasoning doesn't count."""
        reasoning, closing_tag, answer = turn.rpartition("</think>")
        if "<think>" in answer:  # the reasoning never ended
            return turn, []
        text, call_texts = self._split_calls(answer)
        calls = [_parse_call(call_text) for call_text in call_texts]
        return reasoning + closing_tag + text, calls

    def encode_results(self, results: Sequence[Message], template_kwargs: dict[str, Any] | None = None) -> list[int]:
        """Returns the tokens that the template puts between a turn of calls and the start of the next answer.

        They are rendered after a stand-in for that turn, whose sampled tokens therefore stay as they are.
        """
        try:
            rendered = self._render_probe(results, template_kwargs)
        except RowError:
            error_result = results[0] | {"content": "Error: the result could not be shown."}
            rendered = self._render_probe([error_result], template_kwargs)
        # The tokenizer labels the tokens within the spans, so this span picks all that follows the calls.
        _, end_of_calls = rendered.spans[-1]
        after_calls = RenderedText(rendered.text, [(end_of_calls, len(rendered.text))], rendered.trusted)
        ids, labels = self.text_tokenizer.tokenize([after_calls])[0]
        tokens: list[int] = ids[labels != IGNORED].tolist()
        return tokens

    def _find_marker(self) -> str:
        """Returns what the template writes before a call, such as <tool_call>. It may be empty."""
        try:
            rendered = self._render_probe(TOOL_PROBE.messages[2:3])
        except RowError as error:
            raise UserError(f"rl.tools: {error}.") from None
        start, stop = rendered.spans[-1]
        turn = rendered.text[start:stop].rpartition("</think>")[2]
        call = _PROBE_CALL.search(turn)
        if not call:
            raise UserError(f"rl.tools: the chat template doesn't write calls as JSON objects. {USE_CHATML}.")
        return turn[: call.start()].strip()

    def _split_calls(self, answer: str) -> tuple[str, list[str]]:
        """Returns the text before the first call, and the text of each call."""
        if self.marker:
            text, *call_texts = answer.split(self.marker)
            return text, call_texts
        untagged = answer.lstrip().removeprefix("<|python_tag|>")  # Llama writes this tag, though its template doesn't
        if untagged.lstrip().startswith("{"):
            return "", [untagged]
        return answer, []

    def _render_probe(self, results: Sequence[Message], template_kwargs: dict[str, Any] | None = None) -> RenderedText:
        """Renders the known chat as a prompt, with one call for each of these results."""
        question, calling_turn, probe_result, _ = TOOL_PROBE.messages
        calls = calling_turn["tool_calls"] * len(results)
        messages = [question, calling_turn | {"tool_calls": calls}]
        for result in results:
            messages.append(probe_result | result)
        chat = Chat(messages, TOOL_PROBE.tools, template_kwargs=template_kwargs or {})
        return self.template.render(chat, Counter(), prompt=True)


def _parse_call(text: str) -> Call:
    """Reads the JSON object at the start of the text. What follows it, such as a closing tag, is ignored."""
    try:
        value, _ = json.JSONDecoder().raw_decode(text.lstrip())
        (call,) = to_calls([json.dumps(value)])
    except (ValueError, RecursionError, RowError) as error:
        return Call("", {}, f"the call is not a JSON object with a name and arguments ({reason(error)})")
    return Call(call["function"]["name"], call["function"]["arguments"])
