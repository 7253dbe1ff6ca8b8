"""Estimates what an operation costs on an H100, from its arithmetic and the bytes that it moves."""

import math
from dataclasses import dataclass

from dry.arguments import tensors_in

MATMUL_FLOPS_PER_SECOND = 798e12
ATTENTION_FLOPS_PER_SECOND = 330e12
BYTES_PER_SECOND = 3.0e12
LAUNCH_SECONDS = 1.5e-6

MATMUL, ATTENTION, REST = "matmuls", "attention", "the rest"

_OVERWRITES = ("copy_", "zero_", "fill_", "_foreach_copy_", "_foreach_zero_")
_LOOKUPS = ("index_select", "gather", "index")
_MATMULS = ("mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_")

# The limits of one launch of a foreach kernel, from torch's MultiTensorApply.cuh.
_CHUNK_ELEMENTS, _CHUNKS_PER_LAUNCH = 65536, 320
_TENSORS_PER_LAUNCH = {1: 110, 2: 64, 3: 48, 4: 36, 5: 30}  # by the number of lists


@dataclass
class Cost:
    bytes: int
    launches: int = 1
    group: str = REST
    flops: float = 0  # for attention, those of one pair of a query and a key

    def seconds(self, attention_pairs):
        """The estimated time. The number of pairs is given, since offsets have no values when only counting."""
        if self.group == ATTENTION:
            arithmetic = self.flops * attention_pairs / ATTENTION_FLOPS_PER_SECOND
        else:
            arithmetic = self.flops / MATMUL_FLOPS_PER_SECOND
        return max(arithmetic, self.bytes / BYTES_PER_SECOND) + self.launches * LAUNCH_SECONDS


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
    if call.name in _MATMULS:
        left, right = call.inputs()[-2:]
        return Cost(moved, group=MATMUL, flops=2 * left.numel() * right.shape[-1])
    if call.name == "_grouped_mm":  # each row, or for a weight's gradient each column, is in one group
        left, right = call.args[:2]
        return Cost(moved, group=MATMUL, flops=2 * left.numel() * right.shape[-1])
    if call.name == "_flash_attention_forward":
        return Cost(moved, group=ATTENTION, flops=_flops_per_pair(call))
    if call.name == "_flash_attention_backward":  # three kernels, and two sums over the heads that share a KV head
        return Cost(moved, launches=5, group=ATTENTION, flops=2.5 * _flops_per_pair(call))
    if call.name == "_fused_rms_norm_backward":  # one kernel for the input's gradient and one for the weight's
        return Cost(moved + bytes_of(call.args[:2]), launches=2)
    if call.name.startswith(("_foreach", "_fused_adam")):
        return Cost(moved, launches=_foreach_launches(call))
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


def _flops_per_pair(call):
    _, heads, head_size = call.named["query"].shape
    return 4 * heads * head_size


def _foreach_launches(call):
    tensors = call.args[0]
    lists = sum(1 for argument in call.args if isinstance(argument, list) and tensors_in(argument))
    chunks = sum(math.ceil(tensor.numel() / _CHUNK_ELEMENTS) for tensor in tensors)
    launches = max(math.ceil(chunks / _CHUNKS_PER_LAUNCH), math.ceil(len(tensors) / _TENSORS_PER_LAUNCH[lists]))
    if call.name == "_foreach_norm":  # it zeroes its partial sums first, and adds them up last
        launches += 2
    return launches
