"""FSDP2 over a model's blocks, and access to sharded tensors. DDP is a mesh whose shard dimension is one."""

import itertools
from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from isotrain.configs.schema import FSDPConfig, TrainConfig
from isotrain.parallel.mesh import Mesh
from isotrain.parallel.numerics import compute_dtype


def shard(model: nn.Module, blocks: Sequence[nn.Module], mesh: Mesh, config: TrainConfig) -> None:
    """Each block is a unit. The embedding and the head stay in the root, which keeps tied weights one parameter."""
    fsdp, device = config.accelerator.fsdp_config, mesh.world.device
    dtype = compute_dtype(config.precision, device)
    if mesh.world.size == 1 and dtype == torch.float32 and not fsdp.offload:
        return  # FSDP would have nothing to do but copy
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    offload = CPUOffloadPolicy(pin_memory=device.type == "cuda") if fsdp.offload else OffloadPolicy()
    for unit in [*blocks, model]:
        # The root's backward pass begins where its forward pass ends, so it never pays to reshard it between.
        reshard = fsdp.reshard_after_forward and fsdp.fsdp_mode != "ddp" and unit is not model
        sharded = fully_shard(
            unit, mesh=mesh.parameters, reshard_after_forward=reshard, mp_policy=precision, offload_policy=offload
        )
        # Gradients are summed, not averaged: the step divides once, by the weight of the whole batch.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
    # Gather the next block while this one computes. FSDP does so by itself in the backward pass.
    for block, following in itertools.pairwise(cast(Sequence[FSDPModule], blocks)):
        block.set_modules_to_forward_prefetch([following])


def begin_micro_batch(model: nn.Module, config: FSDPConfig, is_last: bool) -> None:
    """Copies of the model exchange gradients only after the step's last micro-batch."""
    if isinstance(model, FSDPModule):
        is_ddp = config.fsdp_mode == "ddp"
        model.set_requires_gradient_sync(is_last or not is_ddp)
        model.set_requires_all_reduce(is_last)
        model.set_reshard_after_backward(is_last or (config.reshard_after_backward and not is_ddp))


def reshard(model: nn.Module) -> None:
    """A forward pass with no backward pass leaves parameters gathered."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def local(tensor: Tensor) -> Tensor:
    """This rank's rows, sharing their memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def local_rows(tensor: Tensor) -> slice:
    """Which rows of the whole those are."""
    if not isinstance(tensor, DTensor):
        return slice(0, len(tensor))
    mesh = tensor.device_mesh
    each = -(-len(tensor) // mesh.size(-1))
    start = min(each * mesh.get_local_rank("shard"), len(tensor))
    return slice(start, min(start + each, len(tensor)))


def whole(tensor: Tensor) -> Tensor:
    """Gather a tensor. Every rank must call this."""
    tensor = tensor.detach()
    if not isinstance(tensor, DTensor):
        return tensor
    return cast(DTensor, tensor.to(tensor.device_mesh.device_type)).full_tensor()  # offloaded ones are on the host


def global_norm(tensors: Iterable[Tensor], mesh: Mesh) -> float:
    # By rows first: a single fp32 sum over millions of values is off by more than layouts may differ.
    rows = [torch.linalg.vector_norm(torch.atleast_2d(local(tensor)), dim=-1).flatten() for tensor in tensors]
    square = torch.cat(rows).double().square().sum().item()
    return float((mesh.world.sum({"square": square})["square"] / mesh.copies) ** 0.5)
