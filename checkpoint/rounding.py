"""Stochastic rounding, which keeps the updates that are under half a step of the export's type."""

import numpy as np
import torch
from torch import Tensor

_AT_ONCE = 2**18  # elements, so that the temporaries stay in the processor's cache


def round_stochastically(tensor: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Rounds a finite tensor up or down, by chances that make it right on average. What `dtype` can hold is kept.

    Random bits are added to those that are then dropped. They depend only on the seed and the element's place.
    """
    dropped = int(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps) - 1
    generator = np.random.PCG64(seed)
    rounded = torch.empty(tensor.shape, dtype=dtype)
    for values, target in zip(tensor.flatten().split(_AT_ONCE), rounded.view(-1).split(_AT_ONCE), strict=True):
        noise = generator.random_raw(len(values) // 4 + 1).view(np.uint16)[: len(values)] & dropped
        bits = values.float().view(torch.int32) + torch.from_numpy(noise.astype(np.int32))
        target.copy_((bits & ~dropped).view(torch.float32))
    return rounded
