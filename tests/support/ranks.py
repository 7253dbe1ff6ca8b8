"""Real ranks, forked from one server that has paid for the imports, with the environment that torchrun gives."""

import importlib
import multiprocessing
import multiprocessing.connection
import os
import runpy
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from support import ROOT, flags, metrics

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "isotrain.tasks.train_text",
        "isotrain.tasks.train_rl",
        "transformers.models.qwen3.modeling_qwen3",
        "peft",
        "torch._dynamo",
        "pytest",
    ]
)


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


def _rank(environment, log, function, arguments):
    os.environ.clear()
    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    torch.set_num_threads(1)
    place, name = function
    scope = runpy.run_path(place) if place.endswith(".py") else vars(importlib.import_module(place))
    sys.exit(scope[name](*arguments))


class Job:
    """`function` is a module's name or a file, and a name in it."""

    def __init__(self, ranks, function, *arguments, gpu=False):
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
        shared |= {} if gpu else {"CUDA_VISIBLE_DEVICES": ""}
        self.processes = []
        for rank in range(ranks):
            environment = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            context = multiprocessing.get_context("spawn") if gpu else _CONTEXT  # CUDA doesn't survive a fork
            self.processes.append(context.Process(target=_rank, args=(environment, self.log, function, arguments)))
            self.processes[-1].start()

    @property
    def output(self):
        return Path(self.log).read_text(errors="replace")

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
        outcome = Outcome(max(abs(process.exitcode) for process in self.processes), self.output)
        os.unlink(self.log)
        return outcome


def start(settings, ranks=1, task="text", recipe=(), **options):
    return Job(ranks, (f"isotrain.tasks.train_{task}", "main"), [*recipe, *flags(settings)], **options)


def attempt(settings, ranks=1, timeout=240, **options):
    return start(settings, ranks, **options).wait(timeout)


def train(settings, folder, ranks=1, **options):
    """Run to the end, and give the metrics."""
    outcome = attempt(settings | {"train.checkpoint.output_dir": folder}, ranks, **options)
    assert outcome.status == 0, outcome.output
    return metrics(folder)


def spawn(ranks, function, *arguments, timeout=240):
    """Run a test file's function on each rank."""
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
