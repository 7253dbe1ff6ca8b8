"""What happens between turns: the text is read, listed functions are called, and their results go back as tokens."""

import asyncio
import functools
import inspect
import json
import threading
from collections.abc import Collection, Sequence
from concurrent.futures import Future, wait
from typing import Any

from transformers.utils import chat_template_utils

from isotrain.configs.errors import UserError, brief, reason
from isotrain.configs.schema import RLOptions
from isotrain.data.rows.messages import Message
from isotrain.data.rows.tokenizer import TextTokenizer
from isotrain.training.rl.built_in import calculator
from isotrain.training.rl.calls import Call, CallSyntax
from isotrain.training.rl.functions import Function, load_function, names_a_function, renew_event_loop, schedule
from isotrain.training.rl.rollout import Rollout, Token

_TYPES = {
    "integer": (int,),
    "number": (int, float),
    "string": (str,),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
}
_CHARACTERS_PER_TOKEN = 256  # more than any token has, so text beyond this many for each free token can't fit


class Tools:
    def __init__(self, options: RLOptions) -> None:
        self.timeout = options.tool_timeout_seconds
        self.functions: dict[str, Function] = {}
        self.schemas: dict[str, dict[str, Any]] = {}
        for entry in options.tools:
            if entry != "calculator" and not names_a_function(entry):
                raise UserError(f"rl.tools: {brief(entry)} is unknown. Name calculator, or file.py:function.")
            function = calculator if entry == "calculator" else load_function("rl.tools", entry)
            if (name := entry.rpartition(":")[2]) in self.functions:
                raise UserError(f"rl.tools has two tools named {name}. Rename one.")
            self.functions[name], self.schemas[name] = function, _schema(entry, name, function)

    def run(self, calls: Sequence[Call]) -> list[tuple[str, bool]]:
        """Each call's result as text, and whether it failed. Async tools run together, and others one at a time."""
        futures, results = [self._start(call) for call in calls], []
        if wait(futures, self.timeout + 1).not_done:  # an async tool that blocks can't even be cancelled
            renew_event_loop()
        for call, future in zip(calls, futures, strict=True):
            try:
                result = (future if future.done() else _failed(self._late(call))).result()
                text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
                results.append((text, False))
            except Exception as error:
                results.append((f"Error: {reason(error)}", True))
        return [(text.encode(errors="replace").decode(), failed) for text, failed in results]

    def _start(self, call: Call) -> Future[Any]:
        if fault := call.fault or self._find_fault(call):
            return _failed(ValueError(fault))
        function = functools.partial(self.functions[call.name], **call.arguments)
        if inspect.iscoroutinefunction(function):
            return schedule(_in_time(function, self.timeout, self._late(call)))
        future: Future[Any] = Future()
        # Python can't stop a thread, so one that is late is left behind, and doesn't keep the process alive.
        threading.Thread(target=_fulfil, args=(future, function), daemon=True).start()
        return future if wait([future], self.timeout).done else _failed(self._late(call))

    def _late(self, call: Call) -> Exception:
        return TimeoutError(f"{call.name} gave no result within {self.timeout:g} seconds")

    def _find_fault(self, call: Call) -> str | None:
        """Types are checked, since Python would gladly multiply a string by a billion."""
        if call.name not in self.functions:
            return f"there is no tool named {brief(call.name)}. The tools are: {', '.join(self.functions)}"
        parameters = self.schemas[call.name]["function"]["parameters"]["properties"]
        for name, value in call.arguments.items():
            if name not in parameters:
                return f"{call.name} has no argument {brief(name)}"
            if not _fits(value, schema := parameters[name]):
                return f"{name} must be {_describe(schema)}"
        return None


def _fits(value: Any, schema: Any) -> bool:
    """Of JSON Schema, what transformers writes for type hints."""
    if value is None and schema.get("nullable"):
        return True
    if "anyOf" in schema:
        return any(_fits(value, option) for option in schema["anyOf"])
    if isinstance(kind := schema.get("type"), list):
        return any(_fits(value, x if isinstance(x, dict) else schema | {"type": x}) for x in kind)
    if type(value) not in _TYPES.get(kind, [type(value)]) or value not in schema.get("enum", [value]):
        return False
    return kind != "array" or all(_fits(item, schema.get("items", {})) for item in value)


def _describe(schema: dict[str, Any]) -> str:
    if "enum" in schema:
        return f"one of {schema['enum']}"
    items = f", with items {_describe(schema['items'])}" if "items" in schema else ""
    return f"of type {schema.get('type') or schema.get('anyOf')}{items}"


def _failed(error: Exception) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_exception(error)
    return future


def _fulfil(future: Future[Any], function: Function) -> None:
    try:
        future.set_result(function())
    except BaseException as error:  # even sys.exit is only this call's failure
        future.set_exception(RuntimeError(f"{type(error).__name__}: {reason(error)}"))


async def _in_time(function: Function, seconds: float, late: Exception) -> Any:
    try:
        async with asyncio.timeout(seconds):
            return await function()
    except TimeoutError:
        raise late from None
    except BaseException as error:
        raise RuntimeError(f"{type(error).__name__}: {reason(error)}") from None


def _schema(entry: str, name: str, function: Function) -> dict[str, Any]:
    """transformers makes it, and wants each argument described. Where none is, their names serve."""
    described = functools.wraps(function)(lambda: None)
    described.__name__, described.__doc__ = name, inspect.getdoc(function) or name
    if "Args:" not in described.__doc__:
        arguments = "".join(f"\n    {argument}: {argument}" for argument in inspect.signature(function).parameters)
        summary, returns, rest = described.__doc__.partition("Returns:")
        described.__doc__ = f"{summary}\n\nArgs:{arguments}\n\n{returns}{rest}"
    try:
        return chat_template_utils.get_json_schema(described)
    except Exception as error:
        raise UserError(
            f"rl.tools: {entry}: {reason(error)}. Give each argument a type, and a line under Args: in the docstring."
        ) from None


class Turns:
    """The `Respond` of a run."""

    def __init__(self, text_tokenizer: TextTokenizer, stop_ids: Collection[int], tools: Tools, max_turns: int) -> None:
        self.text_tokenizer, self.stop_ids, self.tools, self.max_turns = text_tokenizer, stop_ids, tools, max_turns
        self.syntax = CallSyntax(text_tokenizer) if tools.functions else None

    def __call__(self, rollouts: list[Rollout]) -> list[Rollout]:
        asked = {rollout: calls for rollout in rollouts if (calls := self._end_turn(rollout))}
        results = iter(self.tools.run([call for calls in asked.values() for call in calls]))
        return [x for x, calls in asked.items() if self._answer(x, calls, [next(results) for _ in calls])]

    def _end_turn(self, rollout: Rollout) -> list[Call]:
        """Note the turn as a message, and give the calls that are to be run."""
        given = [at for at, token in enumerate(rollout.tokens, 1) if token.logprob is None]
        whole, start = rollout.after(0), len(rollout.prompt) + max(given, default=0)
        before, ids = whole[:start], whole[start:]
        rollout.is_cut = ids[-1] not in self.stop_ids
        said, decode = ids if rollout.is_cut else ids[:-1], self.text_tokenizer.backend.decode
        # Some templates open the reasoning for the model. Without that tag, it would pass for the answer.
        opened = "<think>\n" * (bool(self.text_tokenizer.template) and decode(before[-8:]).rstrip().endswith("<think>"))
        message: Message = {"role": "assistant", "content": opened + decode(said, skip_special_tokens=True)}
        rollout.messages.append(message)
        if not self.syntax or rollout.is_cut:
            return []
        text, calls = self.syntax.read(opened + decode(said, skip_special_tokens=False))
        if calls:
            functions = [{"name": call.name, "arguments": call.arguments} for call in calls]
            message |= {"content": text, "tool_calls": [{"type": "function", "function": x} for x in functions]}
            rollout.is_cut = not rollout.room or sum("tool_calls" in x for x in rollout.messages) > self.max_turns
        return [] if rollout.is_cut else calls

    def _answer(self, rollout: Rollout, calls: list[Call], results: list[tuple[str, bool]]) -> bool:
        """Results that leave no room for an answer are left out, since nothing would be learned from them."""
        assert self.syntax is not None
        rollout.calls += len(calls)
        rollout.failures += sum(failed for _, failed in results)
        most = rollout.room * _CHARACTERS_PER_TOKEN
        messages = [
            {"role": "tool", "name": call.name, "content": text[:most]}
            for call, (text, _) in zip(calls, results, strict=True)
        ]
        ids = self.syntax.encode_results(messages)
        rollout.is_cut = len(ids) >= rollout.room
        if not rollout.is_cut:
            rollout.tokens += map(Token, ids)
            rollout.messages += messages
        return not rollout.is_cut
