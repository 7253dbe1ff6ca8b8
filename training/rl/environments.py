"""Gives each rollout an object of `rl.environment`, which is a class as TRL's `environment_factory` takes it."""

import copy
import functools
import inspect
import logging
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from types import MethodType
from typing import Any

import numpy as np

from isotrain.common.errors import RowError, UserError, brief
from isotrain.common.options.named_code import Function, describe, load_function
from isotrain.common.seeds import derive_seed
from isotrain.data.files.container import Row
from isotrain.data.options.message_dialects import read_parts
from isotrain.training.rl.functions import schedule, taken_by
from isotrain.training.rl.rollout import Rollout

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EnvironmentClass:
    """What is known of an environment before any rollout."""

    entry: str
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
    if inspect.isclass(make):
        return _inspect_class(entry, make, make)
    with _naming_errors(entry):
        example = Environment(make, seed=0)
    described = _inspect_class(entry, make, type(example.instance))
    _close(described, [example])
    return described


def _inspect_class(entry: str, make: Function, kind: type) -> EnvironmentClass:
    methods: dict[str, Function] = {}
    for name, function in inspect.getmembers(kind, inspect.isfunction):
        if not name.startswith("_"):
            is_static = isinstance(inspect.getattr_static(kind, name), staticmethod)
            methods[name] = function if is_static else MethodType(function, kind)  # which takes `self` off
    if methods.pop("reset", None) is None:
        raise UserError(f"rl.environment: {entry} has no reset method. Give it one, as reset(self, **row).")
    has_reward = methods.pop("get_reward", None) is not None
    clean_up = None
    for name in ("close", "aclose"):
        if name in methods and not inspect.signature(methods[name]).parameters:
            del methods[name]
            clean_up = clean_up or name
    return EnvironmentClass(entry, make, methods, has_reward, clean_up)


@contextmanager
def open_environments(kind: EnvironmentClass, rollouts: Sequence[Rollout], rows: Sequence[Row]) -> Iterator[list[str]]:
    """Gives each rollout an object that is reset with its row, and yields what each adds to its prompt.

    However the block ends, every object that was made is closed.
    """
    environments = []
    try:
        with _naming_errors(kind.entry):
            for rollout in rollouts:
                rollout.environment = Environment(kind.make, rollout.seed)
                environments.append(rollout.environment)
        resets = []
        for environment, row in zip(environments, rows, strict=True):
            try:
                arguments = taken_by(environment.instance.reset, copy.deepcopy(row))
            except TypeError as error:
                raise UserError(f"{kind.entry} can't be reset: {error}. The row has: {', '.join(row)}.") from None
            resets.append(functools.partial(environment.method("reset"), **arguments))
        with _naming_errors(kind.entry):
            observations = [future.result() for future in _run_all(resets)]
        yield [_as_text(kind.entry, observation) for observation in observations]
    finally:
        _close(kind, environments)
        for rollout in rollouts:
            rollout.environment = None


def rewards_of(entry: str, environments: Sequence[Environment]) -> list[Any]:
    """Returns what each object's `get_reward` gives."""
    with _naming_errors(entry):
        return [future.result() for future in _run_all([each.method("get_reward") for each in environments])]


def _close(kind: EnvironmentClass, environments: Sequence[Environment]) -> None:
    """A failure here must neither keep the others open, nor hide the error that may have led here."""
    if kind.clean_up is None:
        return
    futures = _run_all([environment.method(kind.clean_up) for environment in environments])
    errors = list(filter(None, map(Future.exception, futures)))
    if errors:
        log.warning(f"{len(errors)} object(s) of {kind.entry} failed to close, with {describe(errors[0])}.")


def _run_all(calls: Sequence[Function]) -> list[Future[Any]]:
    """Makes every call, the async ones together, and returns when all have ended in one way or another."""
    futures = []
    for call in calls:
        future: Future[Any] = Future()
        try:
            result = call()
        except (Exception, SystemExit) as error:
            future.set_exception(error)
        else:
            if inspect.isawaitable(result):
                future = schedule(result)
            else:
                future.set_result(result)
        futures.append(future)
    wait(futures)
    return futures


@contextmanager
def _naming_errors(entry: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise UserError(f"The environment {entry} raised {describe(error)}.") from None


def _as_text(entry: str, observation: Any) -> str:
    if observation is None or isinstance(observation, str):
        return observation or ""
    if not isinstance(observation, list):
        raise UserError(f"{entry}: reset returned {brief(observation)}. Return text to add to the prompt, or None.")
    try:
        return read_parts(observation).text
    except RowError as error:
        raise UserError(f"{entry}: in what reset returned, {error}.") from None
