"""Nodes on the loopback address: real torchrun agents, each with a working folder and a log of its own."""

import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import torch.distributed as dist

from support.ranks import Outcome

ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


class Node:
    def __init__(self, words, folder, environment):
        folder.mkdir(parents=True, exist_ok=True)
        self.log = folder / "node.log"
        with open(self.log, "w") as log:
            self.agent = subprocess.Popen(words, cwd=folder, env=environment, stdout=log, stderr=log)

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def workers(self):
        pids = []
        for path in Path(f"/proc/{self.agent.pid}/task").glob("*/children"):
            with suppress(OSError):  # the thread has ended
                pids += map(int, path.read_text().split())
        return pids

    def has_rank_0(self):
        return any(b"RANK=0" in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0") for pid in self.workers())

    def signal_all(self, number):
        """Signals torchrun and its ranks at once, as the death of their machine does."""
        if self.agent.poll() is None:
            for pid in [self.agent.pid, *self.workers()]:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)

    def wait(self, timeout=300):
        return Outcome(self.agent.wait(timeout), self.output)


class Cluster(ExitStack):
    """Holds the rendezvous apart from the nodes, as docs/scaling.md does, so that any of them may go."""

    def __init__(self, nnodes, max_restarts=0):
        super().__init__()
        self.store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self.nodes = []
        self.options = [f"--nnodes={nnodes}", f"--max-restarts={max_restarts}", "--rdzv-backend=c10d", "--rdzv-id=job"]
        self.options += [f"--rdzv-endpoint=127.0.0.1:{self.store.port}", "--local-addr=127.0.0.1"]
        self.options += ["--rdzv-conf=is_host=false,last_call_timeout=8,keep_alive_interval=2"]

    def start(self, folder, *arguments, **environment):
        words = [sys.executable, "-m", "torch.distributed.run", *self.options, *map(str, arguments)]
        node = Node(words, folder, os.environ | ENVIRONMENT | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"} | environment)
        self.callback(node.agent.wait)
        self.callback(node.signal_all, signal.SIGKILL)
        self.nodes.append(node)
        return node

    def wait_for(self, condition, timeout=300):
        deadline = time.monotonic() + timeout
        while not condition():
            is_running = any(node.agent.poll() is None for node in self.nodes)
            assert is_running and time.monotonic() < deadline, "\n=====\n".join(node.output for node in self.nodes)
            time.sleep(0.05)
