"""Access to sharded tensors. Each function takes a plain tensor too."""

import math
from typing import cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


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
    mesh = tensor.device_mesh
    rows_per_rank = math.ceil(len(tensor) / mesh.size(-1))
    start = min(rows_per_rank * mesh.get_local_rank("shard"), len(tensor))
    return slice(start, min(start + rows_per_rank, len(tensor)))


def full_tensor(tensor: Tensor) -> Tensor:
    """Gathers a tensor from its shards. Every rank must call this."""
    tensor = tensor.detach()
    if not isinstance(tensor, DTensor):
        return tensor
    return cast(DTensor, tensor.to(tensor.device_mesh.device_type)).full_tensor()  # offloaded ones are on the host
