"""Reasons to save and stop early: a signal, the time limit, or the launcher's death."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from isotrain.parallel.world import World


@contextmanager
def stop_requests(world: World, time_limit_minutes: float | None) -> Iterator[Callable[[], str | None]]:
    """Gives a function that names this rank's reason to stop, if it has one. A second Ctrl-C ends it at once."""
    received: list[int] = []
    launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None

    def note(number: int, frame: Any) -> None:
        # torchrun passes the second one on as SIGTERM.
        if signal.SIGINT in received and number in (signal.SIGINT, signal.SIGTERM):
            raise KeyboardInterrupt
        received.append(number)

    def reason() -> str | None:
        if received:
            return signal.Signals(received[0]).name
        if time_limit_minutes and time.monotonic() - world.started > 60 * time_limit_minutes:
            return "train.time_limit_minutes"
        return "the end of torchrun" if launcher not in (None, os.getppid()) else None

    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # as under nohup
    before = {x: signal.signal(x, note) for x in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, *hangup)}
    try:
        yield reason
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
