"""Tells a failure of the machine or the job from a failure of the code that a start-up check is trying."""

import re

import torch
import torch.distributed as dist

# torch has no class of error for these. They are the words of its allocators, of CUDA's libraries and of gloo.
_WORDS = re.compile(r"DefaultCPUAllocator|out of memory|ALLOC_FAILED|Timed out waiting|Connection (closed|reset) by")


def is_machine_fault(error: Exception) -> bool:
    """Tells whether memory ran out or a rank was lost. A check must raise such an error, not draw a conclusion."""
    if isinstance(error, (torch.OutOfMemoryError, MemoryError, dist.DistError)):
        return True
    return isinstance(error, RuntimeError) and _WORDS.search(str(error)) is not None
