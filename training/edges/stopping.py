"""Why a run stops before its end: a signal, the time limit, the launcher's death, or gradients that aren't finite."""

import logging
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from isotrain.checkpoint.edges.format import list_checkpoints
from isotrain.checkpoint.edges.run import Run
from isotrain.common.errors import UserError
from isotrain.data.rows.encoder import describe_events
from isotrain.parallel.world import World

log = logging.getLogger(__name__)

MAX_SKIPPED_STEPS = 3
_SIGNAL_SECONDS = 3.0  # a signal to the whole job reaches its ranks within this time of each other
_TIME_LIMIT = "train.time_limit_minutes"

MustStop = Callable[[], bool]


class Stopped(Exception):
    """Raised on every rank when the launch is to stop: after a step, or for a signal within an evaluation."""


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


def check_skipped_steps(run: Run, is_last: bool) -> None:
    """Warns of a skipped step, and ends a run that has skipped several in a row, or all that it had."""
    state = run.state
    if state.skipped:
        log.warning(f"Step {state.step} was skipped: its gradient is not finite.")
    if state.skipped >= MAX_SKIPPED_STEPS or (is_last and state.skipped == state.step):
        raise UserError(
            f"The gradient was not finite in {state.skipped} step(s) in a row, up to step {state.step}. "
            + state.health.advice(list_checkpoints(run.saver.parent))
        )
    if state.skipped and is_last:
        log.warning("The run ends on a skipped step, so check its final model before you rely on it.")


def report_end(run: Run, first_step: int, stop_reason: str | None) -> None:
    """Says what happened to the data's rows, which step was the best, and how to go on if the run was stopped."""
    step, max_steps = run.state.step, run.config.train.max_steps
    best, patience = run.state.best, run.config.train.early_stopping_patience
    stops_early = run.state.has_run_out_of(patience)
    if run.config.train.only_evaluates:
        return
    if step == first_step and run.is_explicit and (run.starts_folder or not run.has_taken_over) and not stop_reason:
        advice = "Raise train.max_steps, num_train_epochs or max_tokens: all count from the start of the first run"
        if stops_early:
            advice = "It has stopped early, so raise train.early_stopping_patience"
        raise UserError(f"The checkpoint, at step {step}, leaves nothing to train. {advice}.")
    if step == first_step and run.has_taken_over and max_steps and step > max_steps:
        log.warning(f"The checkpoint is at step {step}, already past train.max_steps, so the run ends there.")
    for event in describe_events(run.state.counts):
        log.info(f"Data: {event}.")
    if stops_early:
        log.info(f"Stopped early at step {step}, after {patience} evaluation(s) with no new best.")
    if best and run.config.goal:
        log.info(f"The best step is {best.step}, with {best.metric} {best.value:.4f}.")
    if stop_reason is None:
        return

    if not run.options.saves:
        advice = "save_steps is 0, so nothing was saved"
    elif run.options.overwrite:
        advice = "Run it without train.checkpoint.overwrite to go on"
    else:
        advice = "Run the same command to go on"
    log.info(f"Stopped at step {step}, for {stop_reason}. {advice}.")
