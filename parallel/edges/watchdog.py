"""Says which rank a stalled job waits for, and where that rank is, long before a collective times out.

A thread in each rank watches how many collectives the rank has begun. When that stands still, one of the threads calls
the roll through torchrun's store, and compares the answers. Training does nothing for it.

Neither NCCL nor torchrun need notice that a node is dead. So in a job that torchrun would restart, a rank that finds
another silent exits.
"""

import json
import os
import socket
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from isotrain.common.errors import printable

REPORTED = "reported"  # the key in the store that says that a rank has printed the job's error

_PATIENCE = 1 / 6  # the share of the time-out that a rank may wait before that counts as a stall
_MIN_PATIENCE_SECONDS = 1.5
_RESTART_PATIENCE_SECONDS = 90.0  # after this, a job that may restart looks for dead ranks
_POLLS_IN_PATIENCE = 10
_POLLS_TO_ANSWER = 6
_RANKS_NAMED = 8
_RANKS_DESCRIBED = 2
_FRAMES_SHOWN = 12

Answer = dict[str, Any]  # a rank's counts of collectives, and the seconds since they last rose


class Watchdog:
    """Watches from `start` to `stop`. Every rank must call both, or it would be taken for dead."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self.store, self.rank, self.size = store, rank, size
        self.stopped = threading.Event()
        self.thread: threading.Thread | None = None

    def start(self, timeout_seconds: float) -> None:
        self.stop()
        self.timeout_seconds = timeout_seconds
        self.patience = max(timeout_seconds * _PATIENCE, _MIN_PATIENCE_SECONDS)
        self.call_seconds = min(self.patience, _RESTART_PATIENCE_SECONDS) if may_restart() else self.patience
        self.poll_seconds = self.call_seconds / _POLLS_IN_PATIENCE
        self.stopped.clear()
        self.thread = threading.Thread(target=self._run, name="watchdog", daemon=True)
        self.thread.start()

    def stop(self) -> None:
        self.stopped.set()
        thread, self.thread = self.thread, None
        if thread:
            thread.join(timeout=5)  # it may be waiting for a store that has gone silent

    def _run(self) -> None:
        if self.stopped.wait(self.poll_seconds):  # a short job never needs the store
            return
        try:
            with self._expecting_the_store():
                # A connection serves one request at a time, and the main thread may be stuck in one.
                store = self.store.clone()  # type: ignore[attr-defined]
                store.set(f"host/{self.rank}", socket.gethostname())
                answered = store.compare_set("call", "", "none").decode()
            self._watch(store, answered)
        except RuntimeError:  # the store has gone, so the job should be ending
            if may_restart() and not self.stopped.wait(self.call_seconds):
                _warn("The job's store has gone.", has_lost_rank=True)

    def _watch(self, store: dist.Store, answered: str) -> None:
        counts: dict[str, int] = {}
        last_progress = last_call = time.monotonic()
        while True:
            now = time.monotonic()
            if (latest_counts := collective_counts()) != counts:
                counts, last_progress = latest_counts, now

            # Of the ranks that propose a roll call, the store lets one through. A blank proposal only reads.
            proposal = uuid.uuid4().hex
            with self._expecting_the_store():
                call = store.compare_set("call", "", "none").decode()
                if call == answered and now - max(last_progress, last_call) >= self.call_seconds:
                    call = store.compare_set("call", answered, proposal).decode()
                if call != answered:
                    answered, last_call = call, now
                    store.set(f"stacks/{self.rank}", _stacks())
                    answer = {"rank": self.rank, "counts": counts, "seconds": now - last_progress}
                    store.append(f"answers/{call}", json.dumps(answer) + "\n")  # type: ignore[attr-defined]
                if call == proposal:
                    self._report(store, call, counts)
            if self.stopped.wait(self.poll_seconds):
                return

    def _report(self, store: dist.Store, call: str, counts: dict[str, int]) -> None:
        """Waits for the answers, and prints who holds the job up, unless it has moved on or nobody is waiting."""
        if self.stopped.wait(_POLLS_TO_ANSWER * self.poll_seconds) or collective_counts() != counts:
            return
        if store.check([REPORTED]):  # the job has failed, and ranks that have left it would be taken for its cause
            return
        answers = {answer["rank"]: answer for answer in map(json.loads, store.get(f"answers/{call}").splitlines())}
        store.delete_key(f"answers/{call}")

        silent = [rank for rank in range(self.size) if rank not in answers]
        late = silent or late_ranks(answers, self.patience)
        if not late:
            return
        minutes = round(max(answer["seconds"] for answer in answers.values()) / 60, 2)
        names = ", ".join(f"rank {rank}" for rank in late[:_RANKS_NAMED])
        others = f" and {len(late) - _RANKS_NAMED} more" if len(late) > _RANKS_NAMED else ""
        lines = [
            f"The job has stalled for {minutes:g} minutes (train.timeout_minutes is {self.timeout_seconds / 60:g}). "
            f"It waits for {names}{others}."
        ]
        for rank in late[:_RANKS_DESCRIBED]:
            host = store.compare_set(f"host/{rank}", "", "an unknown host").decode()
            if silent:
                lines.append(f"Rank {rank}, on {host}, is silent: dead, frozen, or cut off from the network.")
            else:
                lines += [f"Rank {rank}, on {host}, is at:", store.get(f"stacks/{rank}").decode()]
        _warn("\n".join(lines), has_lost_rank=bool(silent))

    @contextmanager
    def _expecting_the_store(self) -> Iterator[None]:
        """The store is on the first node, so if that dies there is no roll call. The last rank says so instead."""
        message = "The job's store doesn't answer, so its node, which is usually rank 0's, is silent."
        timer = threading.Timer(self.call_seconds, _warn, [message, True])
        timer.daemon = True
        if self.rank == self.size - 1 or may_restart():
            timer.start()
        try:
            yield
        finally:
            timer.cancel()


def may_restart() -> bool:
    return int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0


def _warn(message: str, has_lost_rank: bool) -> None:
    with suppress(OSError):  # not through `logging`, whose lock a stuck rank may hold
        print(f"warning: {printable(message)}", file=sys.stderr, flush=True)
    if has_lost_rank and may_restart():
        os._exit(1)  # the main thread is stuck in a collective


def late_ranks(answers: dict[int, Answer], patience: float) -> list[int]:
    """Returns the ranks that have not begun a collective in which another has waited for `patience` seconds."""
    awaited: dict[str, int] = {}  # the last collective in each group that a rank has long been in
    fewest: dict[str, int] = {}
    for answer in answers.values():
        for group, count in answer["counts"].items():
            fewest[group] = min(fewest.get(group, count), count)
            if answer["seconds"] >= patience:
                awaited[group] = max(awaited.get(group, 0), count)

    late, held_up = [], set()
    for rank, answer in sorted(answers.items()):
        counts = answer["counts"].items()
        if any(count < awaited.get(group, 0) for group, count in counts):
            late.append(rank)
        if any(count > fewest[group] for group, count in counts):
            held_up.add(rank)
    # A rank that is late in one group because it waits in another is not the cause.
    return [rank for rank in late if rank not in held_up] or late


def collective_counts() -> dict[str, int]:
    """Returns how many collectives this rank has begun in each of its groups. This is torch's private API."""
    counts = {}
    for group in all_groups():
        backends = {group._get_backend(device) for device in group._device_types}
        counts[str(group.group_name)] = sum(backend._get_sequence_number_for_group() for backend in backends)  # type: ignore[attr-defined]
    return counts


def all_groups() -> list[dist.ProcessGroup]:
    """Returns the process groups that this rank is in. This is torch's private API."""
    return list(dist.distributed_c10d._world.pg_map)


def _stacks() -> str:
    """Says where the main thread is, and each other thread that is in isotrain's code."""
    frames = sys._current_frames()
    lines = []
    for thread in threading.enumerate():
        if thread.ident not in frames or thread.name in ("watchdog", "lock", "dashboard"):
            continue
        stack = list(traceback.walk_stack(frames[thread.ident]))
        is_ours = any(str(frame.f_globals.get("__name__")).startswith("isotrain.") for frame, _ in stack)
        if is_ours or thread is threading.main_thread():
            lines.append(f"  {thread.name}, innermost call first:")
            for frame, number in stack[:_FRAMES_SHOWN]:
                lines.append(f"    {frame.f_code.co_filename}:{number} in {frame.f_code.co_name}")
    return "\n".join(lines)
