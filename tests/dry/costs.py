"""Counts the bytes that an operation moves, and the arithmetic of a matmul."""

import math
from dataclasses import dataclass

from dry.arguments import tensors_in

MATMULS = ("mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_")

_OVERWRITES = ("copy_", "zero_", "fill_", "_foreach_copy_", "_foreach_zero_")
_LOOKUPS = ("index_select", "gather", "index")


@dataclass
class Cost:
    bytes: int
    flops: int = 0


def bytes_of(tensors):
    """The memory that tensors cover. Each counts once, and a broadcast dimension takes none."""
    total = 0
    for tensor in {id(tensor): tensor for tensor in tensors}.values():
        sizes = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        total += math.prod(sizes) * tensor.element_size()
    return total


def cost_of(call, result):
    """The cost of one of torch's own kernels."""
    moved = _bytes_moved(call, result)
    if call.name in MATMULS:
        left, right = call.inputs()[-2:]
        return Cost(moved, flops=2 * left.numel() * right.shape[-1])
    if call.name == "_fused_rms_norm_backward":  # one kernel for the input's gradient and one for the weight's
        return Cost(moved + bytes_of(call.args[:2]))
    return Cost(moved)


def _bytes_moved(call, result):
    read, written = call.inputs(), call.mutated() + tensors_in(result)
    if call.name in _OVERWRITES:
        read = tensors_in(call.args[1:])
    if call.name in _LOOKUPS:  # these read only what they pick
        read = written
    if call.name == "scatter_":
        read = written = [call.named["index"]]
    if call.name == "_fused_adamw_" and call.named.get("grad_scale") is None:  # only scaled gradients are written back
        gradients = {id(gradient) for gradient in call.named["grads"]}
        written = [tensor for tensor in written if id(tensor) not in gradients]
    return bytes_of(read) + bytes_of(written)
