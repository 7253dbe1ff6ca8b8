"""CUDA's rules for an operation: which devices it accepts, when it makes the host wait, and when it is slow.

Most rules about dtypes need no code here, since the CPU's kernels have the same ones.
"""

import torch

from dry import ledger
from dry.arguments import tensors_in
from dry.costs import MATMULS

_INDEXING = ("index", "index_put_", "_index_put_impl_")
_READS_VALUES = ("_local_scalar_dense", "equal")
_SHAPE_DEPENDS_ON_VALUES = (
    "nonzero",
    "masked_select",
    "bincount",
    "_unique",
    "_unique2",
    "unique_dim",
    "unique_consecutive",
)
_TAKES_HOST_SCALARS = ("fill_", "masked_fill_", "index_fill_", "_index_put_impl_")  # as pointwise operations do


def check(call):
    """Raise if CUDA would refuse the call, and note any wait or upload that it involves."""
    if call.name == "copy_":
        _note_transfer(call.named["self"], call.named["src"], call.named.get("non_blocking", False))
        return
    _check_devices(call)
    if call.name in _INDEXING:
        _note_indices(call)
    if call.name in MATMULS:
        _note_alignment(call)
    if call.name in _READS_VALUES:
        ledger.note(ledger.HOST_WAIT, "reading a value")
    is_unsized_repeat = call.name == "repeat_interleave" and call.named.get("output_size") is None
    if call.name in _SHAPE_DEPENDS_ON_VALUES or is_unsized_repeat:
        ledger.note(ledger.HOST_WAIT, f"{call.name}, whose shape depends on values")


def _check_devices(call):
    allowed = set()
    if call.name in _INDEXING:
        allowed |= {id(index) for index in tensors_in(call.named["indices"])}
    if _is_pointwise(call.operation) or call.name in _TAKES_HOST_SCALARS:
        allowed |= {id(tensor) for tensor in call.tensors if tensor.ndim == 0}
    allowed -= {id(tensor) for tensor in call.mutated()}
    for name, value in call.named.items():
        for tensor in tensors_in(value):
            if not tensor.is_cuda and id(tensor) not in allowed:
                raise RuntimeError(f"Expected all tensors on cuda:0, but {call.name} got {name} on {tensor.device}")
    if call.named.get("generator") is not None:
        raise RuntimeError(f"Expected a generator on cuda:0, but {call.name} got one on the CPU")


def _is_pointwise(operation):
    packet = operation.overloadpacket
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in packet.overloads())


def _note_indices(call):
    for index in tensors_in(call.named["indices"]):
        if not index.is_cuda:
            ledger.note(ledger.HOST_WAIT, "indices on the host")
            ledger.note(ledger.PAGEABLE_UPLOAD, "indices on the host")
        elif index.dtype == torch.bool:
            ledger.note(ledger.HOST_WAIT, "a boolean mask")


def _note_alignment(call):
    """cuBLAS's fast bf16 kernels need rows that start 16 bytes apart. A tiny model's few columns are let pass."""
    left, right = call.inputs()[-2:]
    row_lengths = [max(left.stride()[-2:]), max(right.stride()[-2:]), right.shape[-1]]
    if left.dtype == torch.bfloat16 and any(length > 256 and length % 8 for length in row_lengths):
        ledger.note(ledger.SLOW_KERNEL, "a matmul whose rows 8 doesn't divide")


def _note_transfer(target, source, non_blocking):
    if not source.numel():
        return
    if source.is_cuda and target.is_cpu:
        ledger.note(ledger.OFFLOAD if _is_fsdp_calling() else ledger.HOST_WAIT, "a copy to the host")
    if source.is_cpu and target.is_cuda:
        if not non_blocking:
            ledger.note(ledger.HOST_WAIT, "a blocking upload")
        if not source.is_pinned():
            ledger.note(ledger.PAGEABLE_UPLOAD, "a copy")
        elif not source.is_contiguous() and source.stride() != target.stride():
            # CUDA copies one dense block, so it first gathers the values into a temporary tensor.
            ledger.note(ledger.PAGEABLE_UPLOAD, "a copy of pinned memory with gaps")


def note_synchronize(*_):
    """Stands in for every `synchronize`."""
    ledger.note(ledger.OFFLOAD if _is_fsdp_calling() else ledger.HOST_WAIT, "synchronize")


def _is_fsdp_calling():
    """Whether FSDP is finishing a backward pass, where it copies to the host and waits only to offload gradients."""
    for frame in ledger.frames():
        if "/distributed/fsdp/" in frame.f_code.co_filename:
            return frame.f_code.co_name in ("foreach_reduce", "finalize_backward")
    return False
