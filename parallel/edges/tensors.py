"""Access to sharded tensors. No rank sees more than its own shards unless it asks."""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard


def local(tensor: Tensor) -> Tensor:
    """Returns this rank's shard, which shares the tensor's memory."""
    if isinstance(tensor, DTensor):
        with torch.no_grad():  # which makes it a plain attribute access
            tensor = tensor.to_local()
    return tensor.detach()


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
    cuts = {dimension: each for dimension, each in enumerate(tensor.placements) if not each.is_replicate()}
    for placement in cuts.values():
        assert getattr(placement, "dim", None) == 0, f"{placement} does not shard by rows"
    return sorted(cuts, key=lambda dimension: _is_strided(cuts[dimension]))


def full_tensor(tensor: Tensor) -> Tensor:
    """Gathers a tensor from its shards. Every rank must call this."""
    tensor = tensor.detach()
    if not isinstance(tensor, DTensor):
        return tensor
    mesh = tensor.device_mesh
    tensor = cast(DTensor, tensor.to(mesh.device_type))  # offloaded ones are on the host
    if not any(map(_is_strided, tensor.placements)):
        return tensor.full_tensor()
    # The cuts are undone one at a time, which needs nothing of torch's private code for uneven strided shards.
    first, second = cutting_dimensions(tensor)
    part = _gather_rows(tensor.to_local(), len(tensor) // mesh.size(first), mesh, second)
    return _gather_rows(part, len(tensor), mesh, first)


def _gather_rows(shard: Tensor, rows: int, mesh: DeviceMesh, dimension: int) -> Tensor:
    assert mesh.mesh_dim_names is not None
    line = mesh[mesh.mesh_dim_names[dimension]]
    whole = torch.empty(rows, *shard.shape[1:], device="meta")
    return DTensor.from_local(shard, line, [Shard(0)], shape=whole.shape, stride=whole.stride()).full_tensor()


def _is_strided(placement: Placement) -> bool:
    """The class of such placements is private to torch."""
    return hasattr(placement, "split_factor")


def __getattr__(name: str) -> Any:
    if name not in ("fingerprint", ""):
        raise AttributeError(name)
    return getattr(__import__("isotrain.parallel.options.bitwise", fromlist=[name]), name)
