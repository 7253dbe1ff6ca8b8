"""Calls users' own functions: with the arguments that they take, within a time limit, or on an event loop."""

import asyncio
import functools
import inspect
import signal
import threading
from collections.abc import Awaitable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from isotrain.common.options.named_code import Function


class OutOfTime(BaseException):
    """Is raised inside code that has run too long. It is no `Exception`, which that code might well catch."""


def taken_by(function: Function, arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns those of the keyword arguments that the function takes. Raises TypeError if it needs others."""
    signature = inspect.signature(function)
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    if not takes_all:
        arguments = {name: value for name, value in arguments.items() if name in signature.parameters}
    signature.bind(**arguments)
    return arguments


def call_within(seconds: float, function: Function) -> Any:
    """Calls the function in the main thread. Once it is late, it gets `OutOfTime` every second."""

    def interrupt(*_: Any) -> None:
        raise OutOfTime

    handler = signal.signal(signal.SIGALRM, interrupt)
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds, 1)
            return function()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    finally:  # the alarm may have come just as the line above was to stop it
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)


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
