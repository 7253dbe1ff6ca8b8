"""Stochastic rounding, for an export in 16 bits of a run in fp32 or of a LoRA merge.

Where the export's type holds the source's values exactly, rounding to nearest would undo every small update.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from isotrain.checkpoint.edges.export import Layout, Trained
from isotrain.checkpoint.edges.files import is_finite
from isotrain.common.seeds import derive_seed

_AT_ONCE = 2**18  # elements, so that the temporaries stay in the processor's cache


class StochasticRounding:
    """Rounds the tensors that need it. What the run itself rounded to bf16 for each pass was evaluated that way."""

    def __init__(self, layout: Layout, trained: Trained) -> None:
        self.seed = trained.seed
        computed_in_bf16 = set()
        if layout.source.compute_dtype != "float32":
            held = {name: tensor for name, tensor in layout.tensors.items() if f"model.{name}" in trained.held}
            computed_in_bf16 = layout.as_stored(held).keys() - layout.exact_keys
        self.dtypes = {}  # by key
        for key in layout.stored.keys() & layout.entries.keys():
            dtype = layout.entries[key].dtype
            holds_source = dtype == layout.stored[key].dtype or str(dtype).split(".")[1] in layout.source.narrow_dtypes
            if (dtype == torch.float16 or (dtype == torch.bfloat16 and key not in computed_in_bf16)) and holds_source:
                self.dtypes[key] = dtype

    def __call__(self, tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        first_keys: dict[int, str] = {}  # a tied tensor must round alike under each of its keys
        for key, tensor in tensors.items():
            seed = derive_seed(self.seed, "rounding", first_keys.setdefault(id(tensor), key))
            if key in self.dtypes and tensor.dtype == torch.float32 and is_finite(tensor):
                tensor = round_stochastically(tensor, self.dtypes[key], seed)
            yield key, tensor


def round_stochastically(tensor: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Rounds a finite tensor up or down, by chances that make it right on average. What `dtype` can hold is kept.

    Random bits are added to those that are then dropped. They depend only on the seed and the element's place.
    """
    dropped = int(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps) - 1
    generator = np.random.PCG64(seed)
    rounded = torch.empty(tensor.shape, dtype=dtype)
    for values, target in zip(tensor.flatten().split(_AT_ONCE), rounded.view(-1).split(_AT_ONCE), strict=True):
        noise = generator.random_raw(len(values) // 4 + 1).view(np.uint16)[: len(values)] & dropped
        bits = values.view(torch.int32) + torch.from_numpy(noise.astype(np.int32))
        target.copy_((bits & ~dropped).view(torch.float32))
    return rounded
