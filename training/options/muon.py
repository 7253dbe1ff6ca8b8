"""The Muon optimizer, whose update is the momentum made orthogonal.

That takes the full matrix, so each sharded matrix is sent to one rank and back.
"""

import logging
import math
from collections.abc import Collection
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from isotrain.configs.schema import OptimizerConfig
from isotrain.modeling.edges.layer_kinds import matrices
from isotrain.modeling.model import Model
from isotrain.parallel.edges.tensors import local
from isotrain.parallel.mesh import Mesh
from isotrain.parallel.options.bitwise import one_matrix_at_a_time
from isotrain.parallel.world import upload

log = logging.getLogger(__name__)

MOMENTUM = 0.95
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # of the quintic Newton-Schulz iteration of Jordan et al.
_ITERATIONS = 5
_ADAM_RMS = 0.2  # updates are scaled to the size of AdamW's (Liu et al., 2025), so one learning rate serves both

_Pair = tuple[nn.Parameter, Tensor]  # a parameter and its momentum


class Muon:
    """Updates the blocks' matrices, and leaves the `others` that train to AdamW.

    A parameter keeps the kind of state that it has among the `stored` names of a checkpoint's tensors.
    """

    def __init__(
        self, model: Model, config: OptimizerConfig, factors: dict[str, float], stored: Collection[str]
    ) -> None:
        self.model, self.weight_decay = model, config.weight_decay
        self.state: dict[str, Tensor] = {}
        self.pairs: dict[float, list[_Pair]] = {}  # by their factor of the learning rate
        self.others: dict[str, nn.Parameter] = {}
        in_blocks = set(nn.ModuleList(model.blocks).parameters())
        is_hidden = matrices(model.lm)
        for name, factor in factors.items():
            parameter = model.lm.get_parameter(name)
            suits = parameter in in_blocks and is_hidden.get(name)
            if f"optimizer.{name}.momentum" in stored or (suits and f"optimizer.{name}.step" not in stored):
                momentum = self.state[f"{name}.momentum"] = torch.zeros_like(parameter)
                self.pairs.setdefault(factor, []).append((parameter, momentum))
            else:
                self.others[name] = parameter

        defaults = OptimizerConfig()
        if not self.others and (config.betas, config.eps) != (defaults.betas, defaults.eps):
            log.warning("train.optimizer.betas and eps do nothing here, since Muon updates all that trains.")

    def step(self, lr: float, scale: float) -> None:
        model = self.model
        for factor, pairs in self.pairs.items():
            gradients = [local(parameter.grad) for parameter, _ in pairs if parameter.grad is not None]
            if gradients:
                torch._foreach_mul_(gradients, scale)
                muon_step(pairs, lr * factor, self.weight_decay, model.mesh, model.dtype, model.is_bitwise)


def orthogonalize(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Brings the singular values of [..., rows, columns] near one. It computes in `dtype`, and returns fp32."""
    x: Tensor = matrix / torch.linalg.matrix_norm(matrix, keepdim=True).clamp(min=1e-12)
    is_tall = matrix.shape[-2] > matrix.shape[-1]
    if is_tall:  # the transpose has the smaller Gram matrix
        x = x.mT
    x = x.to(dtype)
    a, b, c = _COEFFICIENTS
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    if is_tall:
        x = x.mT
    return x.float()


@torch.no_grad()
def muon_step(
    pairs: list[_Pair], lr: float, decay: float, mesh: Mesh, dtype: torch.dtype, is_bitwise: bool = False
) -> None:
    """Updates the parameters that have a gradient. `pairs` holds each parameter with its momentum."""
    group = mesh.parameters.get_group("shard")
    for round_pairs in _split_into_rounds(pairs, group.size()):
        parameters = []
        updates = []
        for parameter, momentum in round_pairs:
            parameters.append(parameter)
            updates.append(upload(_nesterov_update(parameter, momentum), mesh.world.device))  # if it is offloaded

        # A stack of experts is sharded between its matrices, so a rank has each of its own in full.
        is_stack = parameters[0].ndim > 2
        if is_stack and is_bitwise:
            updates = [one_matrix_at_a_time(partial(orthogonalize, dtype=dtype), update) for update in updates]
        elif group.size() == 1 or is_stack:
            updates = [orthogonalize(update, dtype) for update in updates]
        else:
            shapes = [parameter.shape for parameter in parameters]
            updates = _orthogonalize_shards(updates, shapes, group, dtype)

        for parameter, update in zip(parameters, updates, strict=True):
            scale = _ADAM_RMS * math.sqrt(max(parameter.shape[-2:]))
            weight = local(parameter)
            weight.mul_(1 - lr * decay)
            weight.sub_(update.to(weight.device), alpha=lr * scale)


def _split_into_rounds(pairs: list[_Pair], ranks: int) -> list[list[_Pair]]:
    """Returns the work of a step in rounds. A round is one stack of experts, or one matrix for each rank."""
    with_gradient = [(parameter, momentum) for parameter, momentum in pairs if parameter.grad is not None]
    # Alike shapes go together, so that in each round the ranks have the same work.
    with_gradient.sort(key=lambda pair: pair[0].shape)
    rounds = []
    matrices = []
    for parameter, momentum in with_gradient:
        if parameter.ndim > 2:
            rounds.append([(parameter, momentum)])
        elif parameter.ndim == 2:
            matrices.append((parameter, momentum))
    for start in range(0, len(matrices), ranks):
        rounds.append(matrices[start : start + ranks])
    return rounds


def _nesterov_update(parameter: nn.Parameter, momentum: Tensor) -> Tensor:
    """Moves the momentum towards the gradient, and returns this rank's shard of the update."""
    assert parameter.grad is not None
    gradient = local(parameter.grad)
    velocity = local(momentum)
    velocity.lerp_(gradient, 1 - MOMENTUM)
    return gradient.lerp(velocity, MOMENTUM)


def _orthogonalize_shards(
    shards: list[Tensor], shapes: list[torch.Size], group: dist.ProcessGroup, dtype: torch.dtype
) -> list[Tensor]:
    """Rank i collects matrix i from all ranks, orthogonalises it, and sends each rank its shard back."""
    ranks = group.size()
    if group.rank() < len(shapes):
        rows, columns = shapes[group.rank()]
    else:  # the last round may have fewer matrices than there are ranks
        rows, columns = 0, 1
    receive_sizes = _shard_sizes(rows, columns, ranks)
    send_sizes = [0] * ranks
    for rank, shard in enumerate(shards):
        send_sizes[rank] = shard.numel()

    flat_shards = torch.cat([shard.flatten() for shard in shards])
    matrix = flat_shards.new_empty(rows * columns)
    dist.all_to_all_single(matrix, flat_shards, receive_sizes, send_sizes, group)
    if rows:
        matrix = orthogonalize(matrix.view(rows, columns), dtype).flatten()
    dist.all_to_all_single(flat_shards, matrix, send_sizes, receive_sizes, group)
    results = flat_shards.split(send_sizes)
    return [result.view_as(shard) for result, shard in zip(results, shards, strict=False)]


def _shard_sizes(rows: int, columns: int, ranks: int) -> list[int]:
    """Returns how many elements of a matrix FSDP gives each rank. The last ranks may have fewer, or none."""
    rows_per_rank = math.ceil(rows / ranks)
    sizes = []
    for rank in range(ranks):
        rows_left = max(0, rows - rows_per_rank * rank)
        sizes.append(min(rows_per_rank, rows_left) * columns)
    return sizes
