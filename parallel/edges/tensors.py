"""Access to a rank's shards of tensors, and the mark on those parameters that mixed precision leaves alone."""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement

_NEVER_CAST = "_never_cast"  # the attribute of a module that names its parameters of that kind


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
    tensor = cast(DTensor, tensor.to(tensor.device_mesh.device_type))  # offloaded ones are on the host
    if not any(map(_is_strided, tensor.placements)):
        return tensor.full_tensor()
    from isotrain.parallel.options.experts import gather_stack

    return gather_stack(tensor)


def _is_strided(placement: Placement) -> bool:
    """The class of such placements is private to torch."""
    return hasattr(placement, "split_factor")


def never_cast(module: nn.Module, name: str) -> None:
    """Makes a parameter compute in its own dtype. The mark is on its module, since sharding replaces parameters."""
    setattr(module, _NEVER_CAST, {name, *getattr(module, _NEVER_CAST, ())})


def uncast_parameters(model: nn.Module) -> set[nn.Parameter]:
    """Returns the parameters that `never_cast` has marked."""
    return {getattr(module, name) for module in model.modules() for name in getattr(module, _NEVER_CAST, ())}
