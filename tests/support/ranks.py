"""Launches real ranks, with the environment that torchrun gives.

All ranks are forked from one server, which has paid for the imports. There are two kinds:

- `train`, `attempt` and `run_pooled` use a pool of long-lived ranks, which run one job after another. This is the
  cheap kind.
- `spawn` and `start` use fresh processes, so a test may patch anything in them, send them signals or kill them.
"""

import atexit
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch.distributed as dist

from support import ROOT, flags, metrics
from support.rank_process import run_once, serve

_FORK_SERVER = multiprocessing.get_context("forkserver")
_FORK_SERVER.set_forkserver_preload(["support.preload"])
_SECONDS_TO_FOLLOW_A_FAILURE = 1


@dataclass
class Outcome:
    status: int
    output: str

    def assert_refused(self, *words):
        """One short message with these words, and no traceback."""
        assert self.status != 0, self.output
        assert self.output.count("isotrain: error:") == 1, self.output
        assert "Traceback" not in self.output, self.output
        message = self.output.partition("isotrain: error:")[2]
        assert all(str(word) in message for word in words), message


class Launch:
    """Holds what the ranks of one job share: a store to meet at, and a file for their output."""

    def __init__(self, ranks, gpu=False):
        self.store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        descriptor, self.log = tempfile.mkstemp()
        os.close(descriptor)
        shared = os.environ | {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(self.store.port),
            "WORLD_SIZE": str(ranks),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "GLOO_SOCKET_IFNAME": "lo",
            "WANDB_MODE": "offline",
        }
        if not gpu:
            shared["CUDA_VISIBLE_DEVICES"] = ""
        self.environments = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]

    @property
    def output(self):
        return Path(self.log).read_text(errors="replace")

    def close(self, statuses):
        outcome = Outcome(max(map(abs, statuses)), self.output)
        os.unlink(self.log)
        return outcome


def _fork(target, *arguments):
    # The server starts with the first fork. It finds `support.preload` only through its environment.
    search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "tests")]))
    with mock.patch.dict(os.environ, PYTHONPATH=search_path):
        multiprocessing.forkserver.ensure_running()
    process = _FORK_SERVER.Process(target=target, args=arguments)
    process.start()
    return process


class Job(Launch):
    """Runs a function in fresh processes. `function` is a module's name or a file, and a name in it."""

    def __init__(self, ranks, function, *arguments, gpu=False):
        super().__init__(ranks, gpu)
        self.processes = []
        for environment in self.environments:
            call = (environment, self.log, function, arguments)
            if gpu:  # CUDA doesn't survive a fork
                process = multiprocessing.get_context("spawn").Process(target=run_once, args=call)
                process.start()
            else:
                process = _fork(run_once, *call)
            self.processes.append(process)

    @property
    def is_running(self):
        return any(process.is_alive() for process in self.processes)

    def wait_for(self, condition, timeout=120):
        deadline = time.monotonic() + timeout
        while not condition():
            if time.monotonic() > deadline or not (self.is_running or condition()):
                raise AssertionError(self.kill().output)
            time.sleep(0.002)

    def wait(self, timeout=240):
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        hung = self.is_running
        outcome = self.kill()
        assert not hung, f"the job hung:\n{outcome.output}"
        return outcome

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()
        return self.close([process.exitcode for process in self.processes])


class _PooledRank:
    """A process that runs the calls it is sent, until its connection closes or a call leaves it unfit for more."""

    def __init__(self):
        self.connection, other_end = multiprocessing.Pipe()
        self.process = _fork(serve, other_end)
        other_end.close()

    @property
    def is_usable(self):
        return not self.connection.closed and self.process.is_alive()

    def receive_status(self):
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):  # the process has ended, and its exit code is the status
            self.retire()
            return self.process.exitcode

    def retire(self, patience=30):
        self.connection.close()
        self.process.join(patience)
        self.process.kill()
        self.process.join()


_pool = []


@atexit.register
def _close_pool():
    for rank in _pool:
        rank.retire()


def _take_from_pool(count):
    _pool[:] = [rank for rank in _pool if rank.is_usable]
    while len(_pool) < count:
        _pool.append(_PooledRank())
    return _pool[:count]


def _wait_for_statuses(members, timeout):
    """Returns the status of each rank that ends its call in time."""
    deadline = time.monotonic() + timeout
    statuses = {}
    while len(statuses) < len(members) and time.monotonic() < deadline:
        busy = {rank.connection: rank for rank in members if rank not in statuses}
        ready = multiprocessing.connection.wait(busy, _SECONDS_TO_FOLLOW_A_FAILURE)
        for connection in ready:
            statuses[busy[connection]] = busy[connection].receive_status()
        if not ready:
            # A rank that fails alone must really exit, since that is what frees the others from their collective.
            for rank, status in statuses.items():
                if status != 0:
                    rank.retire()
    return statuses


def run_pooled(ranks, function, *arguments, timeout=240):
    """Runs a function that patches nothing on long-lived ranks. `function` is named as for `Job`."""
    members = _take_from_pool(ranks)
    launch = Launch(ranks)
    statuses = {}
    try:
        for rank, environment in zip(members, launch.environments, strict=True):
            rank.connection.send((os.getcwd(), environment, launch.log, function, arguments))
        statuses = _wait_for_statuses(members, timeout)
    finally:
        hung = len(statuses) < ranks
        if hung:
            for rank in members:
                rank.retire(patience=0)
    outcome = launch.close(statuses.values() or [1])
    assert not hung, f"the job hung:\n{outcome.output}"
    return outcome


def _task_call(settings, task, recipe):
    return (f"isotrain.tasks.train_{task}", "main"), [*recipe, *flags(settings)]


def start(settings, ranks=1, task="text", recipe=(), **options):
    """Starts a task in fresh processes, and returns its `Job`."""
    return Job(ranks, *_task_call(settings, task, recipe), **options)


def attempt(settings, ranks=1, timeout=240, task="text", recipe=(), gpu=False):
    """Runs a task, which may fail, and returns its `Outcome`."""
    if gpu:
        return start(settings, ranks, task, recipe, gpu=True).wait(timeout)
    return run_pooled(ranks, *_task_call(settings, task, recipe), timeout=timeout)


def train(settings, folder, ranks=1, **options):
    """Runs a task to its end, and returns the metrics."""
    outcome = attempt(settings | {"train.checkpoint.output_dir": folder}, ranks, **options)
    assert outcome.status == 0, outcome.output
    return metrics(folder)


def spawn(ranks, function, *arguments, timeout=240):
    """Runs a test file's function on each rank, in fresh processes."""
    return Job(ranks, (function.__code__.co_filename, function.__name__), *arguments).wait(timeout)


def torchrun(ranks, *arguments, timeout=300, cwd=ROOT, python=sys.executable):
    """The real launcher, which costs each rank its imports."""
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return command(
        [python, "-m", "torch.distributed.run", f"--nproc_per_node={ranks}", *loopback, *arguments], timeout, cwd
    )


def command(words, timeout=300, cwd=ROOT, **environment):
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        ["timeout", "--kill-after=40", str(timeout), *map(str, words)],
        cwd=cwd,
        env=os.environ | path | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return Outcome(done.returncode, done.stdout)
