"""Runs the tools of `rl.tools` and `rl.environment`. Whatever goes wrong in a call becomes its result."""

import asyncio
import functools
import inspect
import json
import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import Any

from isotrain.common.errors import UserError, brief, reason
from isotrain.common.options.named_code import Function, load_function, names_a_function, split_entry
from isotrain.configs.options.tasks import RLOptions
from isotrain.training.rl.built_in import calculator
from isotrain.training.rl.calls import Result
from isotrain.training.rl.environments import Environment, load_environment
from isotrain.training.rl.functions import OutOfTime, call_within, renew_event_loop, schedule
from isotrain.training.rl.rollout import Call
from isotrain.training.rl.tool_schemas import Schema, find_argument_fault, tool_schema


class Tools:
    """Holds a run's tools and their schemas, by name, and runs calls to them within a time limit."""

    def __init__(self, options: RLOptions) -> None:
        self.timeout = options.tool_timeout_seconds
        self.functions: dict[str, Function] = {}  # all that aren't an environment's methods
        self.schemas: dict[str, Schema] = {}
        for entry in options.tools:
            function = _load_tool(entry)
            _, name = split_entry(entry)
            self._add("rl.tools", entry, name, function)
            self.functions[name] = function
        if options.environment:
            for name, method in load_environment(options.environment).tools.items():
                self._add("rl.environment", f"{options.environment}.{name}", name, method)

    def _add(self, key: str, entry: str, name: str, function: Function) -> None:
        if name in self.schemas:
            raise UserError(f"{key}: the run has two tools named {name}. Rename one.")
        self.schemas[name] = tool_schema(entry, name, function, key)

    def run(self, calls: Sequence[Call], environments: Sequence[Environment | None] = ()) -> list[Result]:
        """Returns the result of each call, given each one's environment if the run has any.

        Async tools run together, and others one at a time. The calls of one environment run in their order.
        """
        environments = environments or [None] * len(calls)
        rounds = defaultdict(list)
        earlier_calls: Counter[Environment | None] = Counter()
        for index, environment in enumerate(environments):
            rounds[earlier_calls[environment]].append(index)
            if environment:
                earlier_calls[environment] += 1

        results = {}
        for indices in rounds.values():
            futures = [self._start(calls[index], environments[index]) for index in indices]
            if wait(futures, self.timeout + 1).not_done:  # an async tool that blocks can't even be cancelled
                renew_event_loop()
            for index, future in zip(indices, futures, strict=True):
                if not future.done():
                    future = _failed_future(self._timeout_error(calls[index]))
                results[index] = _to_result(future)
        return [results[index] for index in range(len(calls))]

    def _start(self, call: Call, environment: Environment | None) -> Future[Any]:
        """Starts a call. Unless the tool is async, this also waits for it."""
        fault = self._find_fault(call)
        if fault:
            return _failed_future(ValueError(fault))
        is_method = call.name not in self.functions
        if is_method:
            assert environment is not None
            function = functools.partial(environment.method(call.name), **call.arguments)
        else:
            function = functools.partial(self.functions[call.name], **call.arguments)

        if inspect.iscoroutinefunction(function):
            return schedule(_await_with_timeout(function, self.timeout, self._timeout_error(call)))
        if is_method:
            return _run_here(function, self.timeout, self._timeout_error(call))
        future = _start_in_thread(function)
        if wait([future], self.timeout).not_done:
            return _failed_future(self._timeout_error(call))
        return future

    def _find_fault(self, call: Call) -> str | None:
        """Returns why the call can't be run, or None if it can."""
        if call.fault:
            return call.fault
        if call.name not in self.schemas:
            return f"there is no tool named {brief(call.name)}. The tools are: {', '.join(self.schemas)}"
        return find_argument_fault(call, self.schemas[call.name])

    def _timeout_error(self, call: Call) -> Exception:
        return TimeoutError(f"{call.name} gave no result within {self.timeout:g} seconds")


def _load_tool(entry: str) -> Function:
    if entry == "calculator":
        return calculator
    if not names_a_function(entry):
        raise UserError(f"rl.tools: {brief(entry)} is unknown. Name calculator, file.py:function or module:function.")
    function = load_function("rl.tools", entry)
    if inspect.isclass(function):
        raise UserError(
            f"rl.tools: {entry} is a class. Name it in rl.environment, which gives each rollout an object of its own, "
            "whose methods are the tools."
        )
    return function


def _run_here(method: Function, seconds: float, timeout_error: Exception) -> Future[Any]:
    """An environment's method runs in the thread that made its object, which a database's connection insists on.

    If it is late, it is interrupted: left behind, it would go on changing the state.
    """
    future: Future[Any] = Future()
    try:
        future.set_result(_as_text(call_within(seconds, method)))
    except OutOfTime:
        future.set_exception(timeout_error)
    except (Exception, SystemExit) as error:
        future.set_exception(_as_tool_error(error))
    return future


def _start_in_thread(function: Function) -> Future[Any]:
    """Python can't stop a thread, so one that is late is left behind.

    It is a daemon thread, since an executor's would keep the process alive.
    """
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(_as_text(function()))
        except BaseException as error:
            future.set_exception(_as_tool_error(error))

    threading.Thread(target=run, daemon=True).start()
    return future


async def _await_with_timeout(function: Function, seconds: float, timeout_error: Exception) -> Any:
    try:
        async with asyncio.timeout(seconds):
            return _as_text(await function())
    except TimeoutError:
        raise timeout_error from None
    except BaseException as error:
        raise _as_tool_error(error) from None


def _as_text(value: Any) -> str:
    """A value is written down as soon as it is returned, since a later call may change a list or a dict."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _as_tool_error(error: BaseException) -> Exception:
    """Wraps whatever a tool raised in an ordinary exception, so that even sys.exit fails only that call."""
    return RuntimeError(f"{type(error).__name__}: {reason(error)}")


def _failed_future(error: Exception) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_exception(error)
    return future


def _to_result(future: Future[Any]) -> Result:
    """Returns the text or the error of a finished call."""
    try:
        text = future.result()
        failed = False
    except Exception as error:
        text = f"Error: {reason(error)}"
        failed = True
    valid_text = text.encode(errors="replace").decode()  # a lone surrogate can't be tokenised
    return Result(valid_text, failed)
