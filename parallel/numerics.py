"""Process-wide settings: precision, determinism, random state and the host's allocator and threads."""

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

from isotrain.configs.errors import UserError
from isotrain.configs.schema import TrainConfig

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h
_FULL_COLLECTION_STEPS = 100


def set_up_process(config: TrainConfig, device: torch.device) -> None:
    if config.enable_full_determinism:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)  # an operation that can't comply raises
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if device.type == "cpu":
        keep_freed_memory()
    elif config.accelerator.fsdp_config.offload:  # the update runs on the host, where torchrun allows one thread
        share = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        torch.set_num_threads(max(share, torch.get_num_threads()))
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length, and ours keep changing


def keep_freed_memory() -> None:
    """glibc maps each large tensor anew and unmaps it when freed, so a CPU step would spend much on page faults."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


@contextmanager
def scheduled_garbage_collection() -> Iterator[Callable[[], None]]:
    """Gives a function to call in each step. Left to itself, Python pauses each rank at another time, and all wait."""
    steps = itertools.count(1)

    def collect() -> None:
        gc.collect(2 if next(steps) % _FULL_COLLECTION_STEPS == 0 else 1)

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
    if device.type == "cuda":
        is_fast = torch.cuda.is_bf16_supported(including_emulation=False)
        if precision == "bf16" and not is_fast:
            raise UserError("This GPU has no bf16 arithmetic: set train.precision to fp32.")
    else:
        is_fast = _has_matrix_unit()
    return torch.bfloat16 if precision == "bf16" or (precision == "auto" and is_fast) else torch.float32


def _has_matrix_unit() -> bool:
    return bool(torch.cpu._is_amx_tile_supported())


def seed_everything(seed: int) -> None:
    """Called before each step with a seed derived from its number, which leaves no random state to save."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
