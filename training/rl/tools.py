"""Runs the functions that `rl.tools` lists. Whatever goes wrong in a call becomes its result, for the model to read."""

import asyncio
import functools
import inspect
import json
import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import Any

from isotrain.configs.errors import UserError, brief, reason
from isotrain.configs.schema import RLOptions
from isotrain.training.rl.built_in import calculator
from isotrain.training.rl.calls import Call, Result
from isotrain.training.rl.functions import Function, load_function, names_a_function, renew_event_loop, schedule
from isotrain.training.rl.tool_schemas import Schema, find_argument_fault, tool_schema
from isotrain.training.rl.turns import Turns as Turns  # the released name


class Tools:
    """Holds a run's tools and their schemas, by name, and runs calls to them within a time limit."""

    def __init__(self, options: RLOptions) -> None:
        self.timeout = options.tool_timeout_seconds
        self.functions: dict[str, Function] = {}
        self.schemas: dict[str, Schema] = {}
        for entry in options.tools:
            function = _load_tool(entry)
            name = entry.rpartition(":")[2]
            if name in self.functions:
                raise UserError(f"rl.tools has two tools named {name}. Rename one.")
            self.functions[name] = function
            self.schemas[name] = tool_schema(entry, name, function)

    def run(self, calls: Sequence[Call]) -> list[Result]:
        """Returns the result of each call. Async tools run together, and others one at a time."""
        futures = [self._start(call) for call in calls]
        if wait(futures, self.timeout + 1).not_done:  # an async tool that blocks can't even be cancelled
            renew_event_loop()
        results = []
        for call, future in zip(calls, futures, strict=True):
            if not future.done():
                future = _failed_future(self._timeout_error(call))
            results.append(_to_result(future))
        return results

    def _start(self, call: Call) -> Future[Any]:
        """Starts a call. Unless the tool is async, this also waits for it."""
        fault = self._find_fault(call)
        if fault:
            return _failed_future(ValueError(fault))
        function = functools.partial(self.functions[call.name], **call.arguments)
        if inspect.iscoroutinefunction(function):
            return schedule(_await_with_timeout(function, self.timeout, self._timeout_error(call)))
        future = _start_in_thread(function)
        if wait([future], self.timeout).not_done:
            return _failed_future(self._timeout_error(call))
        return future

    def _find_fault(self, call: Call) -> str | None:
        """Returns why the call can't be run, or None if it can."""
        if call.fault:
            return call.fault
        if call.name not in self.functions:
            return f"there is no tool named {brief(call.name)}. The tools are: {', '.join(self.functions)}"
        return find_argument_fault(call, self.schemas[call.name])

    def _timeout_error(self, call: Call) -> Exception:
        return TimeoutError(f"{call.name} gave no result within {self.timeout:g} seconds")


def _load_tool(entry: str) -> Function:
    if entry == "calculator":
        return calculator
    if names_a_function(entry):
        return load_function("rl.tools", entry)
    raise UserError(f"rl.tools: {brief(entry)} is unknown. Name calculator, or file.py:function.")


def _start_in_thread(function: Function) -> Future[Any]:
    """Python can't stop a thread, so one that is late is left behind.

    It is a daemon thread, since an executor's would keep the process alive.
    """
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(_as_tool_error(error))

    threading.Thread(target=run, daemon=True).start()
    return future


async def _await_with_timeout(function: Function, seconds: float, timeout_error: Exception) -> Any:
    try:
        async with asyncio.timeout(seconds):
            return await function()
    except TimeoutError:
        raise timeout_error from None
    except BaseException as error:
        raise _as_tool_error(error) from None


def _as_tool_error(error: BaseException) -> Exception:
    """Wraps whatever a tool raised in an ordinary exception, so that even sys.exit fails only that call."""
    return RuntimeError(f"{type(error).__name__}: {reason(error)}")


def _failed_future(error: Exception) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_exception(error)
    return future


def _to_result(future: Future[Any]) -> Result:
    """Writes the value or the error of a finished call as text."""
    try:
        text = _to_text(future.result())
        failed = False
    except Exception as error:
        text = f"Error: {reason(error)}"
        failed = True
    valid_text = text.encode(errors="replace").decode()  # a lone surrogate can't be tokenised
    return Result(valid_text, failed)


def _to_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)
