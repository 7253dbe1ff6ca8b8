"""Runs the tools of `rl.tools`, and the environments of `rl.environment`, which are classes as TRL takes them."""

import asyncio
import copy
import functools
import inspect
import json
import logging
import random
import signal
import threading
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from types import MethodType
from typing import Any, NamedTuple, get_type_hints

import numpy as np
import pydantic
import torch
from transformers.utils.chat_template_utils import get_json_schema

from isotrain.common.errors import RowError, UserError, brief, reason
from isotrain.common.options.named_code import Function, describe, load_function, split_entry
from isotrain.common.seeds import derive_seed
from isotrain.configs.options.tasks import RLOptions
from isotrain.data.options.dialects import read_parts
from isotrain.training.rl.built_in import calculator
from isotrain.training.rl.rollout import Rollout

log = logging.getLogger(__name__)

Schema = dict[str, Any]


class Call(NamedTuple):
    """A call to a tool, as the model wrote it."""

    name: str
    arguments: dict[str, Any]
    fault: str | None = None  # why it could not be read


class Result(NamedTuple):
    """What a call gave, as the text that the model gets to read."""

    text: str
    failed: bool = False


class Tools:
    """Holds a run's tools by name, and runs calls to them. Whatever goes wrong in a call becomes its result."""

    def __init__(self, options: RLOptions) -> None:
        self.timeout = options.tool_timeout_seconds
        self.functions: dict[str, Function] = {}  # all that aren't an environment's methods
        self.schemas: dict[str, Schema] = {}
        self.types: dict[tuple[str, str], pydantic.TypeAdapter[Any]] = {}  # by the tool and its argument
        for entry in options.tools:
            _, name = split_entry(entry)
            self.functions[name] = calculator if entry == "calculator" else load_callable("rl.tools", entry)
            self._add(f"rl.tools: {entry}", name, self.functions[name])
        if options.environment:
            for name, method in load_environment(options.environment).tools.items():
                self._add(f"rl.environment: {options.environment}.{name} (a tool, with no underscore)", name, method)

    def _add(self, where: str, name: str, function: Function) -> None:
        if name in self.schemas:
            raise UserError(f"{where}: the run has two tools named {name}. Rename one.")
        try:
            self.schemas[name] = tool_schema(name, function)
            for argument, hint in get_type_hints(function).items():
                if argument in self.schemas[name]["function"]["parameters"]["properties"]:
                    self.types[name, argument] = pydantic.TypeAdapter(hint)
        except Exception as error:
            remedy = "Give each argument a type, and a line under Args: in the docstring."
            raise UserError(f"{where}: {reason(error)}. {remedy}") from None

    def argument_fault(self, name: str, argument: str, value: Any) -> str | None:
        """Types are checked, and strictly, since Python would gladly multiply a string by a billion."""
        if (name, argument) not in self.types:
            return f"{name} has no argument {brief(argument)}"
        try:
            self.types[name, argument].validate_json(json.dumps(value), strict=True)
        except pydantic.ValidationError as error:
            return f"{argument}: {error.errors()[0]['msg']}"
        choices = self.schemas[name]["function"]["parameters"]["properties"][argument].get("enum")  # as in a docstring
        return f"{argument} must be one of {choices}" if choices and value not in [*choices, None] else None

    def run(self, calls: Sequence[Call], environments: Sequence["Environment | None"]) -> list[Result]:
        """Returns the result of each call, given each one's environment if the run has any.

        Async tools run together, and others one at a time. The calls of one environment run in their order.
        """
        rounds = defaultdict(list)
        earlier_calls: Counter[Environment | None] = Counter()
        for index, environment in enumerate(environments):
            rounds[earlier_calls[environment]].append(index)
            if environment:
                earlier_calls[environment] += 1

        results: dict[int, Result | None] = {}  # None if it is late
        for indices in rounds.values():
            futures = {}
            for index in indices:
                started = self._start(calls[index], environments[index])
                if isinstance(started, Future):
                    futures[index] = started
                else:
                    results[index] = started
            if wait(futures.values(), self.timeout + 1).not_done:
                _event_loop.cache_clear()  # an async tool that blocks can't be cancelled, so its loop is abandoned
            results |= {index: future.result() if future.done() else None for index, future in futures.items()}
        late = f"gave no result within {self.timeout:g} seconds"
        return [results[index] or _failure(f"{call.name} {late}") for index, call in enumerate(calls)]

    def _start(self, call: Call, environment: "Environment | None") -> Result | Future[Result | None] | None:
        """Returns a future for an async tool. For any other it waits, and returns None if it is late."""
        if call.fault:
            return _failure(call.fault)
        if call.name not in self.schemas:
            return _failure(f"there is no tool named {brief(call.name)}. The tools are: {', '.join(self.schemas)}")
        for argument, value in call.arguments.items():
            if fault := self.argument_fault(call.name, argument, value):
                return _failure(fault)

        if environment and call.name not in self.functions:
            tool, run = environment.method(call.name), _run_here
        else:
            tool, run = self.functions[call.name], _run_in_thread
        if inspect.iscoroutinefunction(tool):
            return _schedule(_await_result(partial(tool, **call.arguments), self.timeout))
        return run(partial(tool, **call.arguments), self.timeout)


def tool_schema(name: str, function: Function) -> Schema:
    """Returns the schema that transformers makes of the function's type hints and docstring, under this name."""
    docstring = inspect.getdoc(function) or name
    if "Args:" not in docstring:  # transformers wants each argument described, and its name will serve
        arguments = "".join(f"\n    {argument}: {argument}" for argument in inspect.signature(function).parameters)
        summary, returns_heading, returns_text = docstring.partition("Returns:")
        docstring = f"{summary}\n\nArgs:{arguments}\n\n{returns_heading}{returns_text}"
    stand_in = functools.wraps(function)(lambda: None)  # so that the user's own function stays as it is
    stand_in.__name__, stand_in.__doc__ = name, docstring
    return get_json_schema(stand_in)


class _OutOfTime(BaseException):
    """Is raised inside a method that has run too long. It is no `Exception`, which that method might well catch."""


def _run_here(function: Function, seconds: float) -> Result | None:
    """An environment's method runs in the thread that made its object, which a database's connection insists on.

    If it is late, it is interrupted every second: left behind, it would go on changing the state.
    """

    def interrupt(*_: Any) -> None:
        raise _OutOfTime

    handler = signal.signal(signal.SIGALRM, interrupt)
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds, 1)
            return _success(function())
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except _OutOfTime:
        return None
    except (Exception, SystemExit) as error:
        return _raised(error)
    finally:  # the alarm may have come just as it was to be stopped
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)


def _run_in_thread(function: Function, seconds: float) -> Result | None:
    """Python can't stop a thread, so a late one is left behind. An executor's would keep the process alive."""
    results = []

    def run() -> None:
        try:
            results.append(_success(function()))
        except BaseException as error:
            results.append(_raised(error))

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    return results[0] if results else None


async def _await_result(function: Function, seconds: float) -> Result | None:
    try:
        async with asyncio.timeout(seconds):
            return _success(await function())
    except TimeoutError:
        return None
    except BaseException as error:
        return _raised(error)


def _success(value: Any) -> Result:
    """A value is written down as soon as it is returned, since a later call may change a list or a dict."""
    return Result(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))


def _raised(error: BaseException) -> Result:
    return _failure(f"{type(error).__name__}: {reason(error)}")


def _failure(fault: str) -> Result:
    return Result(f"Error: {fault}", failed=True)


class EnvironmentClass(NamedTuple):
    """What is known of an environment before any rollout."""

    make: Function
    tools: dict[str, Function]  # its methods by name, only to be described
    has_reward: bool
    clean_up: str | None  # the name of the method that frees what an object holds


class Environment:
    """Holds one rollout's object. Before each call into it, the global random numbers are seeded from the rollout.

    So an environment that draws from `random` or numpy gives the same run on any number of ranks.
    """

    def __init__(self, make: Function, seed: int) -> None:
        self.seed = seed
        self.call_count = 0
        self._seed_globals()
        self.instance = make()

    def method(self, name: str) -> Function:
        method = getattr(self.instance, name)

        def call(**arguments: Any) -> Any:
            self._seed_globals()
            return method(**arguments)

        async def call_async(**arguments: Any) -> Any:
            return await call(**arguments)

        return call_async if inspect.iscoroutinefunction(method) else call

    def _seed_globals(self) -> None:
        seed = derive_seed(self.seed, "environment", self.call_count)
        self.call_count += 1
        random.seed(seed)
        np.random.seed(seed % 2**32)


@functools.cache
def load_environment(entry: str) -> EnvironmentClass:
    """Reads a class. A function that makes objects is called once, to see their class."""
    make = load_function("rl.environment", entry, kind="class")
    with naming_errors(f"The environment {entry}"):
        examples = [] if inspect.isclass(make) else [Environment(make, seed=0)]
    kind: Any = type(examples[0].instance) if examples else make
    methods: dict[str, Function] = {}
    for name, function in inspect.getmembers(kind, inspect.isfunction):
        if not name.startswith("_"):
            is_static = isinstance(inspect.getattr_static(kind, name), staticmethod)
            methods[name] = function if is_static else MethodType(function, kind)  # which takes `self` off
    if "reset" not in methods:
        raise UserError(f"rl.environment: {entry} has no reset method. Give it one, as reset(self, **row).")
    without_arguments = [name for name, method in methods.items() if not inspect.signature(method).parameters]
    closing = [name for name in ("close", "aclose") if name in without_arguments]
    tools = {name: method for name, method in methods.items() if name not in ("reset", "get_reward", *closing)}
    described = EnvironmentClass(make, tools, "get_reward" in methods, closing[0] if closing else None)
    _close(entry, described, examples)
    return described


@contextmanager
def open_environments(entry: str, rollouts: Sequence[Rollout], columns: Sequence[str]) -> Iterator[list[str]]:
    """Gives each rollout an object that is reset with its row, and yields what each adds to its prompt.

    A row gets None for any of `columns` that it lacks. However the block ends, every object that was made is closed.
    """
    kind, resets = load_environment(entry), []
    try:
        with naming_errors(f"The environment {entry}"):
            for rollout in rollouts:
                rollout.environment = environment = Environment(kind.make, rollout.seed)
                row = dict.fromkeys(columns) | rollout.row.columns | {"prompt": rollout.row.content}
                arguments = taken_by(environment.instance.reset, copy.deepcopy(row), f"{entry}.reset")
                resets.append(partial(environment.method("reset"), **arguments))
            observations = [future.result() for future in call_all(resets)]
        yield [_observed_text(entry, observation) for observation in observations]
    finally:
        _close(entry, kind, [rollout.environment for rollout in rollouts if rollout.environment])
        for rollout in rollouts:
            rollout.environment = None


def _observed_text(entry: str, observation: Any) -> str:
    if observation is None or isinstance(observation, str):
        return observation or ""
    if isinstance(observation, list):
        with suppress(RowError):
            return read_parts(observation).text
    raise UserError(f"{entry}: reset returned {brief(observation)}. Return text to add to the prompt, or None.")


def _close(entry: str, kind: EnvironmentClass, environments: Sequence[Environment]) -> None:
    """A failure here must neither keep the others open, nor hide the error that may have led here."""
    futures = call_all([environment.method(kind.clean_up) for environment in environments if kind.clean_up])
    if errors := list(filter(None, map(Future.exception, futures))):
        log.warning(f"{len(errors)} object(s) of {entry} failed to close, with {describe(errors[0])}.")


def load_callable(key: str, entry: str) -> Function:
    function = load_function(key, entry)
    if inspect.isclass(function):
        raise UserError(f"{key}: {entry} is a class. Name a function or an object, or name it in rl.environment.")
    return function


def taken_by(function: Function, arguments: dict[str, Any], name: str) -> dict[str, Any]:
    """Returns those of the keyword arguments that the function takes, and refuses one that needs others."""
    signature, taken = inspect.signature(function), arguments
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        taken = {key: value for key, value in arguments.items() if key in signature.parameters}
    try:
        signature.bind(**taken)
    except TypeError as error:
        raise UserError(f"{name} can't be called: {error}. It can take: {', '.join(arguments)}.") from None
    return taken


@contextmanager
def naming_errors(name: str) -> Iterator[None]:
    """Turns what a user's code raises into a `UserError`."""
    try:
        yield
    except (UserError, torch.OutOfMemoryError):
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"{name} raised {describe(error)}.") from None


def call_all(functions: Sequence[Callable[[], Any]]) -> list[Future[Any]]:
    """Calls every function, the async ones together, and returns when all have ended in one way or another."""
    futures = []
    for function in functions:
        future: Future[Any] = Future()
        try:
            result = function()
            future.set_result(result)
            futures.append(_schedule(result) if inspect.isawaitable(result) else future)
        except (Exception, SystemExit) as error:
            future.set_exception(error)
            futures.append(future)
    wait(futures)
    return futures


def _schedule(awaitable: Awaitable[Any]) -> Future[Any]:
    async def as_coroutine() -> Any:
        return await awaitable

    return asyncio.run_coroutine_threadsafe(as_coroutine(), _event_loop())


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """All async functions share one event loop, in a thread of its own, so that they can keep clients open."""
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # these leave the loop, after they have failed their task
                loop.run_forever()

    threading.Thread(target=serve, name="async functions", daemon=True).start()
    return loop
