"""Users' own Python functions, as `file.py:function`: loading them, and running the asynchronous ones."""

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


def names_a_function(entry: str) -> bool:
    return ".py:" in entry or entry.endswith(".py")


def load_function(key: str, entry: str) -> Function:
    file, _, name = entry.rpartition(":") if ".py:" in entry else (entry, "", "")
    if not (path := Path(locate(file)).resolve()).is_file():
        raise UserError(f"{key}: there is no file {file}. Give its path from the working directory.")
    try:
        module = _load_module(path)
    except (Exception, SystemExit) as error:
        raise UserError(f"{key}: importing {file} failed with {describe(error)}. Mend the file.") from None
    if not callable(function := getattr(module, name, None)):
        own = [name for name, x in vars(module).items() if inspect.isfunction(x) and x.__module__ == module.__name__]
        hint = suggestion(name, own) or f" It has: {', '.join(own) or 'none'}."
        raise UserError(f"{key}: {entry} names no function of that file. Write it as file.py:function.{hint}")
    found: Function = function
    return found


@functools.cache
def _load_module(path: Path) -> ModuleType:
    """Once, so that a tool and a reward from one file share its state."""
    spec = importlib.util.spec_from_file_location(f"_isotrain_user_{len(sys.modules)}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # it may import the files beside it, as it could when run as a script
    spec.loader.exec_module(module)
    return module


def describe(error: BaseException) -> str:
    """An error of a user's code, with the line of it that failed, since no traceback is shown."""
    lines = [
        f" ({Path(frame.f_code.co_filename).name}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith("_isotrain_user_")
    ]
    return f"{type(error).__name__}: {reason(error)}{''.join(lines[-1:])}"


def schedule(awaitable: Awaitable[Any]) -> Future[Any]:
    """All on one event loop, so that functions can keep clients open between calls."""

    async def wait() -> Any:
        return await awaitable

    return asyncio.run_coroutine_threadsafe(wait(), _event_loop())


def renew_event_loop() -> None:
    _event_loop.cache_clear()


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # these leave the loop, after they have failed their task
                loop.run_forever()

    threading.Thread(target=serve, name="async functions", daemon=True).start()
    return loop
