"""Muon: momentum, made orthogonal. A matrix must be whole for that, so each is sent to one rank and back."""

import math

import torch
import torch.distributed as dist
from torch import Tensor, nn

from isotrain.parallel.mesh import Mesh
from isotrain.parallel.sharding import local
from isotrain.parallel.world import upload

MOMENTUM = 0.95
_COEFFICIENTS, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5  # the quintic Newton-Schulz iteration of Jordan et al.
_ADAM_RMS = 0.2  # updates are scaled to the size of AdamW's (Liu et al., 2025), so one learning rate serves both


def orthogonalize(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring the singular values of [..., rows, columns] near one."""
    is_tall = matrix.shape[-2] > matrix.shape[-1]
    x: Tensor = matrix / torch.linalg.matrix_norm(matrix, keepdim=True).clamp(min=1e-12)
    x = (x.mT if is_tall else x).to(dtype)
    a, b, c = _COEFFICIENTS
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return (x.mT if is_tall else x).float()


@torch.no_grad()
def muon_step(
    pairs: list[tuple[nn.Parameter, Tensor]], lr: float, decay: float, mesh: Mesh, dtype: torch.dtype
) -> None:
    """`pairs` are parameters with their momenta."""
    group = mesh.parameters.get_group("shard")
    # Alike shapes go together, so that in each round the ranks have the same work.
    pairs = sorted((pair for pair in pairs if pair[0].grad is not None), key=lambda pair: pair[0].shape)
    stacks = [[pair] for pair in pairs if pair[0].ndim > 2]  # experts, each of which is whole on its rank
    matrices = [pair for pair in pairs if pair[0].ndim == 2]
    for batch in stacks + [matrices[at : at + group.size()] for at in range(0, len(matrices), group.size())]:
        updates = []
        for parameter, momentum in batch:
            assert parameter.grad is not None
            gradient, velocity = local(parameter.grad), local(momentum)
            update = gradient.lerp(velocity.lerp_(gradient, 1 - MOMENTUM), MOMENTUM)
            updates.append(upload(update, mesh.world.device))  # from the host, if offloaded
        if group.size() == 1 or batch[0][0].ndim > 2:
            updates = [orthogonalize(update, dtype) for update in updates]
        else:
            updates = _orthogonalize_shards(updates, [parameter.shape for parameter, _ in batch], group, dtype)
        for (parameter, _), update in zip(batch, updates, strict=True):
            weight, size = local(parameter), _ADAM_RMS * math.sqrt(max(parameter.shape[-2:]))
            weight.mul_(1 - lr * decay).sub_(update.to(weight.device), alpha=lr * size)


def _orthogonalize_shards(
    shards: list[Tensor], shapes: list[torch.Size], group: dist.ProcessGroup, dtype: torch.dtype
) -> list[Tensor]:
    """Rank i collects matrix i, works on it, and hands the rows back."""
    size, rank = group.size(), group.rank()
    rows, columns = shapes[rank] if rank < len(shapes) else (0, 1)
    each = -(-rows // size)
    collected = [max(0, min(each, rows - each * other)) * columns for other in range(size)]
    sent = [shard.numel() for shard in shards] + [0] * (size - len(shards))
    flat = torch.cat([shard.flatten() for shard in shards])
    matrix = flat.new_empty(rows * columns)
    dist.all_to_all_single(matrix, flat, collected, sent, group)
    if rows:
        matrix = orthogonalize(matrix.view(rows, columns), dtype).flatten()
    dist.all_to_all_single(flat, matrix, sent, collected, group)
    return [part.view_as(shard) for part, shard in zip(flat.split(sent), shards, strict=False)]
