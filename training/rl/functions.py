"""Loads users' own Python functions, which are named as `file.py:function`, and runs the asynchronous ones."""

import asyncio
import functools
import importlib.util
import inspect
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from isotrain.configs.errors import UserError, reason, suggestion
from isotrain.configs.loader import locate

Function = Callable[..., Any]

_MODULE_PREFIX = "_isotrain_user_"  # it tells a user's frames in a traceback from those of libraries


def names_a_function(entry: str) -> bool:
    """A file with no function counts too, so that `load_function` can say what is missing."""
    return ".py:" in entry or entry.endswith(".py")


def load_function(key: str, entry: str) -> Function:
    """Returns the function that `entry` names. `key` is the config key that holds the entry, for messages."""
    if ".py:" in entry:
        file, name = entry.rsplit(":", 1)
    else:
        file, name = entry, ""
    path = Path(locate(file)).resolve()
    if not path.is_file():
        raise UserError(f"{key}: there is no file {file}. Give its path from the working directory.")
    try:
        module = _load_module(path)
    except (Exception, SystemExit) as error:
        raise UserError(f"{key}: importing {file} failed with {describe(error)}. Mend the file.") from None
    function: Function | None = getattr(module, name, None)
    if not callable(function):
        defined = _functions_defined_in(module)
        listed = ", ".join(defined) or "none"
        hint = suggestion(name, defined) or f" It has: {listed}."
        raise UserError(f"{key}: {entry} names no function of that file. Write it as file.py:function.{hint}")
    return function


@functools.cache
def _load_module(path: Path) -> ModuleType:
    """Imports a file only once, so that a tool and a reward from one file share its state."""
    spec = importlib.util.spec_from_file_location(f"{_MODULE_PREFIX}{len(sys.modules)}", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    sys.path.append(str(path.parent))  # it may import the files beside it, as it could when run as a script
    spec.loader.exec_module(module)
    return module


def _functions_defined_in(module: ModuleType) -> list[str]:
    names = []
    for name, value in vars(module).items():
        if inspect.isfunction(value) and value.__module__ == module.__name__:
            names.append(name)
    return names


def describe(error: BaseException) -> str:
    """Describes an error in a user's code, with the line of that code that failed, since no traceback is shown."""
    location = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        module_name = frame.f_globals.get("__name__", "")
        if module_name.startswith(_MODULE_PREFIX):
            location = f" ({Path(frame.f_code.co_filename).name}, line {line})"
    return f"{type(error).__name__}: {reason(error)}{location}"


def schedule(awaitable: Awaitable[Any]) -> Future[Any]:
    """Starts an awaitable in the background. All share one event loop, so that they can keep clients open."""

    async def as_coroutine() -> Any:
        return await awaitable

    return asyncio.run_coroutine_threadsafe(as_coroutine(), _event_loop())


def renew_event_loop() -> None:
    """Abandons the event loop, for when a function blocks it. The next `schedule` starts a new one."""
    _event_loop.cache_clear()


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Returns the shared event loop, which runs in a thread of its own."""
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # these leave the loop, after they have failed their task
                loop.run_forever()

    threading.Thread(target=serve, name="async functions", daemon=True).start()
    return loop
