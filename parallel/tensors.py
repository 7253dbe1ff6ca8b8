"""Access to sharded tensors. Each function takes a plain tensor too."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard


def local(tensor: Tensor) -> Tensor:
    """Returns this rank's shard, which shares the tensor's memory."""
    if isinstance(tensor, DTensor):
        with torch.no_grad():  # which makes it a plain attribute access
            tensor = tensor.to_local()
    return tensor.detach()


def local_matrix(tensor: Tensor) -> Tensor:
    """Returns this rank's shard as rows that no sharding cuts: along the last dimension, or of a vector one by one."""
    return local(tensor).reshape(-1, tensor.shape[-1] if tensor.ndim > 1 else 1)


def local_rows(tensor: Tensor) -> slice:
    """Returns which rows of the full tensor this rank's shard holds."""
    if not isinstance(tensor, DTensor):
        return slice(0, len(tensor))
    coordinate = tensor.device_mesh.get_coordinate()
    assert coordinate is not None
    return rows_at(tensor, coordinate)


def rows_at(tensor: DTensor, coordinate: Sequence[int]) -> slice:
    """Returns which rows of the full tensor the rank at a coordinate of the tensor's mesh holds."""
    start, stop = 0, len(tensor)
    for dimension in cutting_dimensions(tensor):
        rows_per_rank = math.ceil((stop - start) / tensor.device_mesh.size(dimension))
        start = min(start + rows_per_rank * coordinate[dimension], stop)
        stop = min(start + rows_per_rank, stop)
    return slice(start, stop)


def cutting_dimensions(tensor: DTensor) -> list[int]:
    """Returns the dimensions of the mesh along which a tensor's rows are cut, in the order of the cuts.

    A strided shard is what FSDP makes of a tensor that was already sharded, such as a stack of experts: it cuts last.
    """
    plain, strided = [], []
    for dimension, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            continue
        assert getattr(placement, "dim", None) == 0, f"{placement} does not shard by rows"
        if hasattr(placement, "split_factor"):
            strided.append(dimension)
        else:
            plain.append(dimension)
    return plain + strided


def full_tensor(tensor: Tensor) -> Tensor:
    """Gathers a tensor from its shards. Every rank must call this."""
    tensor = tensor.detach()
    if not isinstance(tensor, DTensor):
        return tensor
    mesh = tensor.device_mesh
    gathered = local(tensor).to(mesh.device_type)  # offloaded ones are on the host
    # The cuts are undone one at a time, the last one first, which is right for uneven strided shards too.
    dimensions = cutting_dimensions(tensor)
    lengths = [len(tensor)]
    for dimension in dimensions[:-1]:
        lengths.append(lengths[-1] // mesh.size(dimension))  # only the last cut may be uneven
    for dimension, length in reversed(list(zip(dimensions, lengths, strict=True))):
        whole = torch.empty(length, *tensor.shape[1:], device="meta")
        line = mesh[mesh.mesh_dim_names[dimension]]  # type: ignore[index]
        gathered = DTensor.from_local(
            gathered, line, [Shard(0)], shape=whole.shape, stride=whole.stride()
        ).full_tensor()
    return gathered
