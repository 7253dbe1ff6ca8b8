"""Tool calls in a model's own output: reading them as its chat template spells them, and encoding their results."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from isotrain.configs.errors import RowError, UserError, reason
from isotrain.data.batch import IGNORED
from isotrain.data.rows.messages import Chat, Message, to_calls
from isotrain.data.rows.template import TOOL_PROBE, USE_CHATML, RenderedText
from isotrain.data.rows.tokenizer import TextTokenizer

_CALL_JSON = re.compile(r'\{\s*"name":\s*"Q5",\s*"(?:arguments|parameters)":\s*\{\s*"Q6":\s*"Q7"\s*\}\s*\}')


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    fault: str | None = None  # why it could not be read


class CallSyntax:
    """For templates that write a call as a JSON object: after a marker, as Qwen's do, or alone, as Llama's do."""

    def __init__(self, text_tokenizer: TextTokenizer) -> None:
        if text_tokenizer.template is None:
            raise UserError("The first rows of the data give no prompt for rl.tools. `isotrain inspect` shows why.")
        self.text_tokenizer, self.template = text_tokenizer, text_tokenizer.template
        try:
            marked = self._render([{"role": "tool", "content": "Q8", "name": "Q5"}])
        except RowError as error:
            raise UserError(f"rl.tools: {error}.") from None
        turn = marked.text[slice(*marked.spans[-1])].rpartition("</think>")[2]
        if not (call := _CALL_JSON.search(turn)):
            raise UserError(f"rl.tools: the chat template doesn't write calls as JSON objects. {USE_CHATML}.")
        self.marker = turn[: call.start()].strip()

    def read(self, turn: str) -> tuple[str, list[Call]]:
        """The text of a turn before its calls, and the calls. What the model only thinks of calling is not one."""
        thought, end_of_thought, answer = turn.rpartition("</think>")
        if "<think>" in answer:
            return turn, []
        if self.marker:
            text, *calls = answer.split(self.marker)
        else:
            bare = answer.lstrip().removeprefix("<|python_tag|>")  # which Llama writes, though its template doesn't
            text, calls = ("", [bare]) if bare.lstrip().startswith("{") else (answer, [])
        return thought + end_of_thought + text, [_read_call(call) for call in calls]

    def encode_results(self, results: Sequence[Message]) -> list[int]:
        """All that the template puts between the end of a turn of calls and the start of the next answer.

        It is rendered after a stand-in for that turn, whose sampled tokens therefore stay as they are.
        """
        try:
            marked = self._render(results)
        except RowError:
            marked = self._render([results[0] | {"content": "Error: the result could not be shown."}])
        after = RenderedText(marked.text, [(marked.spans[-1][1], len(marked.text))], marked.trusted)
        ((ids, labels),) = self.text_tokenizer.tokenize([after])
        tokens: list[int] = ids[labels != IGNORED].tolist()
        return tokens

    def _render(self, results: Sequence[Message]) -> RenderedText:
        question, calling, result, _ = TOOL_PROBE.messages
        calling = calling | {"tool_calls": calling["tool_calls"] * len(results)}
        messages = [question, calling, *(result | x for x in results)]
        return self.template.render(Chat(messages, TOOL_PROBE.tools), Counter(), prompt=True)


def _read_call(text: str) -> Call:
    try:
        value, _ = json.JSONDecoder().raw_decode(text.lstrip())
        (call,) = to_calls([json.dumps(value)])
    except (ValueError, RecursionError, RowError) as error:
        return Call("", {}, f"the call is not a JSON object with a name and arguments ({reason(error)})")
    return Call(call["function"]["name"], call["function"]["arguments"])
