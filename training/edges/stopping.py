"""Why a run stops before its end: a signal, the time limit, or the launcher's death."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from isotrain.common.errors import UserError
from isotrain.parallel.world import World

_SIGNAL_SECONDS = 3.0  # a signal to the whole job reaches its ranks within this time of each other
_TIME_LIMIT = "train.time_limit_minutes"

MustStop = Callable[[], bool]


class Stopped(Exception):
    """Raised on every rank when a signal cuts an evaluation short."""


def must_stop(world: World, reason_to_stop: Callable[[], str | None]) -> bool:
    """Every rank calls this. The time limit lets an evaluation end, or a long one never would."""
    return bool(world.max(reason_to_stop() not in (None, _TIME_LIMIT)))


@contextmanager
def stop_requests(world: World, time_limit_minutes: float | None) -> Iterator[Callable[[], str | None]]:
    """Gives a function that names this rank's reason to stop, if it has one. A second Ctrl-C ends the run at once."""
    received: list[int] = []
    launcher = os.getppid()

    def note_signal(number: int, frame: Any) -> None:
        # torchrun passes the second Ctrl-C on as SIGTERM.
        if signal.SIGINT in received and number in (signal.SIGINT, signal.SIGTERM):
            raise KeyboardInterrupt
        received.append(number)

    def reason_to_stop() -> str | None:
        if received:
            return signal.Signals(received[0]).name
        if time_limit_minutes and time.monotonic() - world.started > 60 * time_limit_minutes:
            return _TIME_LIMIT
        if "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != launcher:
            return "the end of torchrun"
        return None

    signals = [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup, unless torchrun handles it
        signals.append(signal.SIGHUP)
    earlier_handlers = {number: signal.signal(number, note_signal) for number in signals}
    try:
        yield reason_to_stop
    finally:
        for number, handler in earlier_handlers.items():
            signal.signal(number, handler)


def check_all_were_asked(world: World, reason_to_stop: Callable[[], str | None], step: int) -> None:
    """Fails a job that has stopped for some of its ranks, as when one node is pre-empted, so that it is restarted."""
    own_reason = reason_to_stop()
    if world.max(own_reason == _TIME_LIMIT):
        return
    deadline = time.monotonic() + _SIGNAL_SECONDS
    while not reason_to_stop() and time.monotonic() < deadline:
        time.sleep(0.05)
    if world.max(not reason_to_stop()):
        cause = world.first(own_reason and f"for {own_reason}, which reached {world.node}")
        raise UserError(f"Stopped at step {step}, {cause}. It didn't reach all ranks, so the job counts as failed.")
