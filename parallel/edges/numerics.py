"""Sets what holds for the whole process: precision, determinism, random state, the host's allocator and threads."""

import ctypes
import gc
import itertools
import os
import platform
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from isotrain.common.errors import UserError
from isotrain.configs.schema import TrainConfig

# These are the numbers of two `mallopt` settings, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_FULL_COLLECTION_STEPS = 100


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
def scheduled_garbage_collection() -> Iterator[Callable[[], None]]:
    """Turns off automatic garbage collection, and yields a function that collects, to be called in each step.

    Left to itself, Python pauses each rank at another time, and all the others wait.
    """
    steps = itertools.count(1)

    def collect() -> None:
        if next(steps) % _FULL_COLLECTION_STEPS == 0:
            gc.collect(2)  # all generations
        else:
            gc.collect(1)  # the young ones

    was_enabled = gc.isenabled()
    gc.disable()
    gc.freeze()  # the libraries' millions of objects need never be visited again
    try:
        yield collect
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
    if precision == "bf16" or (precision == "auto" and bf16_is_fast):
        return torch.bfloat16
    return torch.float32


def seed_everything(seed: int) -> None:
    """Seeds Python, numpy and torch. Each step starts with a seed from its number, so no random state needs saving."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
