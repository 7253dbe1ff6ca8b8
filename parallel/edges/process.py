"""The life of a rank's process: joining the process group, and ending the job with one message."""

import datetime
import glob
import logging
import math
import os
import re
import resource
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import NoReturn, TypeVar

import torch
import torch.distributed as dist

from isotrain.common.errors import UserError, printable, reason
from isotrain.common.logs import start_logging
from isotrain.parallel.edges.watchdog import REPORTED, Watchdog, may_restart
from isotrain.parallel.world import World

log = logging.getLogger(__name__)

T = TypeVar("T")

_TIMEOUT = datetime.timedelta(minutes=30)  # until `World.set_timeout` brings the recipe's
_REJOIN_TIMEOUT = datetime.timedelta(minutes=5)  # for all ranks to turn up, in a job that can go on without some
_MOST_RANKS_CONNECTED = 128  # in a larger job, gloo connects only the ranks that talk to each other
_TIMED_OUT = (
    "A rank waited longer than train.timeout_minutes for the others. A warning above names the rank that held the job "
    "up, if there was one. Run the same command to go on from the last checkpoint, and raise that key if the wait was "
    "for real work."
)
_STORE_SECONDS = 10
_GPU_DEVICE_FILES = "/dev/nvidia[0-9]*"
_OUT_OF_HOST_MEMORY = (
    "Out of host memory. Check data.max_seq_len, train.micro_batch_size and the model's size, and in RL "
    "rl.max_completion_length and rl.sampling_batch_size."
)
_OUT_OF_MEMORY = (
    "Out of device memory. A smaller train.micro_batch_size needs less, as does a smaller rl.sampling_batch_size in "
    "RL. docs/parallelism.md lists the other keys that save memory."
)

# torch has no class of error for these. They are the words of its allocators, of CUDA's libraries and of gloo.
_WORDS = re.compile(r"DefaultCPUAllocator|out of memory|ALLOC_FAILED|Timed out waiting|Connection (closed|reset) by")


@contextmanager
def start_world() -> Iterator[World]:
    """Joins torchrun's process group, or makes one of a single process. A `UserError` inside ends the job."""
    if dist.is_initialized():  # a job of several ranks has failed in this process
        dist.destroy_process_group()
    if "RANK" in os.environ:
        _allow_many_connections()
        store, rank, size = next(dist.rendezvous("env://", timeout=_REJOIN_TIMEOUT if may_restart() else _TIMEOUT))
        store = dist.PrefixStore(_attempt_name(store, rank, size), store)
    else:
        store, rank, size = dist.HashStore(), 0, 1
    start_logging(sys.stdout, speaks=rank == 0)
    watchdog = Watchdog(store, rank, size)
    try:
        with suppress(Finished), ExitStack() as stack:
            stack.callback(watchdog.stop)
            world = _join(store, rank, size, watchdog)
            with world.on_exit:
                yield world
    except UserError as error:
        _fail(store, str(error))
    except torch.OutOfMemoryError:
        _fail(store, _OUT_OF_MEMORY)
    except MemoryError:
        _fail(store, _OUT_OF_HOST_MEMORY)
    except KeyboardInterrupt:
        with suppress(Failed):
            _fail(store, "Interrupted.")
        raise SystemExit(130) from None
    except RuntimeError as error:
        if "DefaultCPUAllocator" in str(error):
            _fail(store, _OUT_OF_HOST_MEMORY)
        if re.search(r"Timed out waiting \d+ms", str(error)):  # gloo's words; NCCL ends the process by itself
            _fail(store, _TIMED_OUT)
        with suppress(RuntimeError, TimeoutError):
            if _ask_store(lambda: store.check([REPORTED])):  # this is only the echo of another rank's exit
                raise SystemExit(1) from None
        raise
    finally:
        _drop_unread_output()
        if dist.is_initialized() and (size == 1 or not sys.exception()):  # it would wait for ranks that are stuck
            dist.destroy_process_group()


def _join(store: dist.Store, rank: int, size: int, watchdog: Watchdog) -> World:
    """Starts the GPU and the process group. Ranks whose backends differed would wait for each other in vain."""
    device, memory, gpu_fault = torch.device("cpu"), math.inf, None
    try:
        if torch.cuda.is_available():
            device, memory = _start_gpu()
    except UserError as error:
        gpu_fault = error
    store.add("gpus", device.type == "cuda")
    store.add("nodes", leads_node())
    if store.add("counted", 1) == size:
        store.set("all counted", "")
    store.wait(["all counted"])
    backend = "cpu:gloo,cuda:nccl" if store.add("gpus", 0) == size else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_TIMEOUT)

    world = World(rank, size, torch.device("cpu"), watchdog=watchdog if size > 1 else None, nodes=store.add("nodes", 0))
    if may_restart():
        world.set_timeout(_TIMEOUT.total_seconds() / 60)
    with world.sync_errors():
        if gpu_fault:
            raise gpu_fault
    world.check_same({"whether CUDA starts": device.type == "cuda", "torch's version": str(torch.__version__)})
    if device.type == "cpu":
        _warn_of_unused_gpu()
    is_elastic = may_restart() and world.nodes > 1 and os.environ.get("TORCHELASTIC_RUN_ID") != "none"  # has an id
    if is_elastic and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        log.warning("Unless torchrun has TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1, a node that joins ends this job.")
    return replace(world, device=device, device_memory=memory)


def leads_node() -> bool:
    return int(os.environ.get("LOCAL_RANK", 0)) == 0


def _start_gpu() -> tuple[torch.device, float]:
    """Returns this rank's GPU, and its bytes of memory."""
    device, gpus = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))), torch.cuda.device_count()
    if device.index >= gpus:
        raise UserError(f"This machine has {gpus} GPU(s): lower --nproc_per_node to {gpus}.")
    try:
        torch.cuda.set_device(device)
        return device, torch.cuda.get_device_properties(device).total_memory
    except RuntimeError as error:
        raise UserError(f"CUDA can't start on GPU {device.index}: {reason(error)}. Check nvidia-smi.") from None


def _allow_many_connections() -> None:
    """Each gloo group connects every rank to every other, and a process may usually open only 1,024 files."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS has a limit that it doesn't tell
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if int(os.environ.get("WORLD_SIZE", 1)) > _MOST_RANKS_CONNECTED:
        os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")


def _drop_unread_output() -> None:
    """Python would fail a finished job, with status 120, for what it can't flush to a pipe whose reader has gone."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _warn_of_unused_gpu() -> None:
    """A job that falls back to the CPU is hundreds of times slower, and holds its GPUs all the while."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not is_hidden and glob.glob(_GPU_DEVICE_FILES):
        log.warning(
            f"TRAINING ON THE CPU, THOUGH THIS MACHINE HAS A GPU: torch {torch.__version__} has no CUDA, or can't "
            "start it. To use the CPU on purpose, set CUDA_VISIBLE_DEVICES to an empty value."
        )


class Finished(Exception):
    """Raised on every rank when there is nothing left to do."""


class Failed(UserError, SystemExit):
    """Is a `UserError` that has been printed. Unless a program catches it, it ends that with status 1, quietly."""

    code = 1


def _fail(store: dist.Store, message: str) -> NoReturn:
    """The first rank to fail prints. The others wait for that, since torchrun ends them all when one exits."""

    def report() -> None:
        with suppress(OSError):
            print(f"isotrain: error: {printable(message)}", file=sys.stderr, flush=True)

    try:
        if _ask_store(lambda: store.add("failures", 1)) == 1:
            report()
            store.set(REPORTED, "")
        store.wait([REPORTED], datetime.timedelta(seconds=30))
    except TimeoutError:
        report()
    except RuntimeError:  # the store is gone, with a rank that has already printed
        pass
    raise Failed(message) from sys.exception()


def _ask_store(request: Callable[[], T]) -> T:
    """Raises `TimeoutError` if no answer comes. torch itself would wait for ever for a store whose node is silent."""
    answer: Future[T] = Future()

    def ask() -> None:
        try:
            answer.set_result(request())
        except RuntimeError as error:
            answer.set_exception(error)

    threading.Thread(target=ask, name="store", daemon=True).start()
    return answer.result(_STORE_SECONDS)


def _attempt_name(store: dist.Store, rank: int, size: int) -> str:
    """Agrees on a name that these ranks share and no earlier attempt had.

    torchrun keeps its store over restarts, so without one, ranks could read the addresses of dead processes.
    """
    if rank > 0:
        # A ticket is newer than any reply of an earlier attempt, so only this attempt's first rank can answer it.
        ticket = store.add("tickets", 1)
        name = store.get(f"reply/{ticket}").decode()
        store.add(f"joined/{name}", 1)
        return name
    name = uuid.uuid4().hex
    answered = 0
    while store.add(f"joined/{name}", 0) < size - 1:
        issued = store.add("tickets", 0)
        replies = [f"reply/{ticket}" for ticket in range(answered + 1, issued + 1)]
        if replies:
            store.multi_set(replies, [name] * len(replies))  # type: ignore[attr-defined]
        answered = issued
        time.sleep(0.01)
    return name


def is_machine_fault(error: Exception) -> bool:
    """Tells whether memory ran out or a rank was lost. A check must raise such an error, not draw a conclusion."""
    if isinstance(error, (torch.OutOfMemoryError, MemoryError, dist.DistError)):
        return True
    return isinstance(error, RuntimeError) and _WORDS.search(str(error)) is not None
