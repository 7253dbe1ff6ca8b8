"""The life of a rank's process: joining the process group, its settings, and ending the job with one message."""

import atexit
import ctypes
import datetime
import gc
import glob
import itertools
import logging
import math
import os
import platform
import random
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

import numpy as np
import torch
import torch.distributed as dist

from isotrain.common.errors import UserError, printable, reason, start_logging
from isotrain.configs.schema import TrainConfig
from isotrain.parallel.edges.watchdog import REPORTED, Watchdog, may_restart
from isotrain.parallel.world import World

log = logging.getLogger(__name__)

T = TypeVar("T")

_TIMEOUT = datetime.timedelta(minutes=30)  # until `World.set_timeout` brings the recipe's
_REJOIN_TIMEOUT = datetime.timedelta(minutes=5)  # for all ranks to turn up, in a job that can go on without some
_MOST_RANKS_CONNECTED = 128  # in a larger job, gloo connects only the ranks that talk to each other
_STORE_SECONDS = 10
_GPU_DEVICE_FILES = "/dev/nvidia[0-9]*"
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # the numbers of two `mallopt` settings, from glibc's malloc.h
_FULL_COLLECTION_STEPS = 100
_MEMORY_KEYS = "data.max_seq_len, train.micro_batch_size, and in RL rl.sampling_batch_size. docs/scaling.md has more"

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
        atexit.unregister(_wait_for_gloo)
        atexit.register(_wait_for_gloo)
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
    except KeyboardInterrupt:
        with suppress(Failed):
            _fail(store, "Interrupted.")
        raise SystemExit(130) from None
    except UserError as error:
        _fail(store, str(error))
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error):
            place = "device" if isinstance(error, torch.OutOfMemoryError) else "host"
            _fail(store, f"Out of {place} memory. Besides the model's size, the need follows {_MEMORY_KEYS}.")
        if re.search(r"Timed out waiting \d+ms", str(error)):  # gloo's words; NCCL ends the process by itself
            _fail(store, "A rank waited longer than train.timeout_minutes for the others.")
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
    # A job that falls back to the CPU is hundreds of times slower, and holds its GPUs all the while.
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if device.type == "cpu" and not is_hidden and glob.glob(_GPU_DEVICE_FILES):
        log.warning(
            f"TRAINING ON THE CPU, THOUGH THIS MACHINE HAS A GPU: torch {torch.__version__} has no CUDA, or can't "
            "start it. To use the CPU on purpose, set CUDA_VISIBLE_DEVICES to an empty value."
        )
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
        raise UserError(f"CUDA can't start on GPU {device.index}: {reason(error)}.") from None


def _allow_many_connections() -> None:
    """Each gloo group connects every rank to every other, and a process may usually open only 1,024 files."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS has a limit that it doesn't tell
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if int(os.environ.get("WORLD_SIZE", 1)) > _MOST_RANKS_CONNECTED:
        os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")


def _wait_for_gloo() -> None:
    """Its threads outlive their group, and can't be joined. One that frees a tensor as Python ends would abort it."""
    time.sleep(0.2)


def _drop_unread_output() -> None:
    """Python would fail a finished job, with status 120, for what it can't flush to a pipe whose reader has gone."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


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


# What holds for the whole process: determinism, the allocators, threads, precision and random state


def set_up_process(config: TrainConfig, device: torch.device) -> None:
    """Applies the config's determinism, and tunes the host and the kernels for the device."""
    if config.enable_full_determinism or config.bitwise:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)  # an operation that can't comply raises
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if device.type == "cpu":
        keep_freed_memory()
    else:
        expand_segments(True)
        if config.accelerator.fsdp_config.offload:  # the update runs on the host, where torchrun allows one thread
            torch.set_num_threads(own_cores())
    if config.bitwise:  # threads divide sums between them, and torchrun chooses their number by that of the ranks
        torch.set_num_threads(1)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length, and ours keep changing


def expand_segments(expands: bool) -> None:
    """Lets CUDA's allocator grow its segments, or lengths that keep changing would fragment them. The call is private.

    A user's own setting stays.
    """
    if not os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}:
        torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{expands}")


def own_cores() -> int:
    """Returns this rank's share of the host's cores."""
    cores = len(os.sched_getaffinity(0))
    ranks_on_host = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(cores // ranks_on_host, torch.get_num_threads())


def keep_freed_memory() -> None:
    """Makes glibc keep freed memory for reuse.

    By default it maps each large tensor anew and unmaps it when freed, so a CPU step would spend much on page faults.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


@contextmanager
def scheduled_garbage_collection() -> Iterator[Callable[[], int]]:
    """Turns off automatic garbage collection, and yields a function that collects, to be called in each step.

    Left to itself, Python pauses each rank at another time, and all the others wait.
    """
    steps = itertools.count(1)
    was_enabled = gc.isenabled()
    gc.disable()
    gc.freeze()  # the libraries' millions of objects need never be visited again
    try:
        yield lambda: gc.collect(1 if next(steps) % _FULL_COLLECTION_STEPS else 2)  # the young generations, or all
    finally:
        gc.unfreeze()
        if was_enabled:
            gc.enable()


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Returns the dtype that `train.precision` stands for. With auto, that is bf16 where the device is fast at it."""
    if device.type == "cuda":
        bf16_is_fast = torch.cuda.is_bf16_supported(including_emulation=False)
        if precision == "bf16" and not bf16_is_fast:
            raise UserError("This GPU has no bf16 arithmetic: set train.precision to fp32.")
    else:
        bf16_is_fast = torch.cpu._is_amx_tile_supported()  # Intel's matrix unit. The function is private to torch
    return torch.bfloat16 if precision == "bf16" or (precision == "auto" and bf16_is_fast) else torch.float32


def seed_everything(seed: int) -> None:
    """Seeds Python, numpy and torch. Each step starts with a seed from its number, so no random state needs saving."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
