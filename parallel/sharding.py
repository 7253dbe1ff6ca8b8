"""FSDP2 over a model's blocks, and access to sharded tensors. DDP is a mesh whose shard dimension is one."""

import itertools
from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from isotrain.configs.schema import FSDPConfig, TrainConfig
from isotrain.parallel.casting import WeightCopies
from isotrain.parallel.mesh import Mesh
from isotrain.parallel.numerics import compute_dtype

_MAX_STATE_SHARE = 0.75  # of a GPU's memory; past it, one GPU does without copies of the weights


def shard(
    model: nn.Module,
    blocks: Sequence[nn.Module],
    mesh: Mesh,
    config: TrainConfig,
    outer_layers: Sequence[nn.Module] = (),
) -> None:
    """Makes a unit of each block, and of each of `outer_layers`: the embedding and the head. The rest is the root's."""
    fsdp, device = config.accelerator.fsdp_config, mesh.world.device
    dtype = compute_dtype(config.precision, device)
    if mesh.world.size == 1 and not fsdp.offload:  # FSDP would have nothing to do but copy
        if all(parameter.dtype == dtype for parameter in model.parameters()):
            return
        if _bytes_with_copies(model, dtype) <= _MAX_STATE_SHARE * mesh.world.device_memory:
            model.weight_copies = WeightCopies(model, dtype)  # type: ignore[assignment]
            return
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    offload = CPUOffloadPolicy(pin_memory=device.type == "cuda") if fsdp.offload else OffloadPolicy()
    in_order = [*outer_layers[:1], *blocks, *outer_layers[1:]]
    for unit in [*in_order, model]:
        # The backward pass begins with the head and the last block, so it never pays to reshard those in between.
        # The embedding's backward pass would gather it again, for nothing.
        reshard = fsdp.reshard_after_forward and fsdp.fsdp_mode != "ddp" and unit in blocks[:-1]
        sharded = fully_shard(
            unit, mesh=mesh.parameters, reshard_after_forward=reshard, mp_policy=precision, offload_policy=offload
        )
        # Gradients are summed, not averaged: the step divides once, by the weight of the whole batch.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
    # Gather the next unit while this one computes. FSDP does so by itself in the backward pass.
    units = cast(list[FSDPModule], in_order)
    for current, following in itertools.pairwise(units):
        current.set_modules_to_forward_prefetch([following])
    # Some models read these layers' weights before they call them, so both are gathered a little early.
    if outer_layers:
        model.register_forward_pre_hook(lambda *_: units[0].unshard())
    if len(outer_layers) > 1:
        in_order[-2].register_forward_hook(lambda *_: units[-1].unshard())


def _bytes_with_copies(model: nn.Module, dtype: torch.dtype) -> int:
    """A weight that trains has a gradient and two moments, all in fp32, besides its copy."""
    return sum(x.numel() * (dtype.itemsize + (16 if x.requires_grad else 0)) for x in model.parameters())


def begin_micro_batch(model: nn.Module, config: FSDPConfig, is_last: bool) -> None:
    """Copies of the model exchange gradients only after the step's last micro-batch."""
    if isinstance(model, FSDPModule):
        is_ddp = config.fsdp_mode == "ddp"
        model.set_requires_gradient_sync(is_last or not is_ddp)
        model.set_requires_all_reduce(is_last)
        model.set_reshard_after_backward(is_last or (config.reshard_after_backward and not is_ddp))
    elif copies := _weight_copies(model):
        copies.is_last_backward = is_last


def reshard(model: nn.Module) -> None:
    """A forward pass with no backward pass leaves parameters gathered, or their copies in their place."""
    if copies := _weight_copies(model):
        copies.swap_out()
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def _weight_copies(model: nn.Module) -> WeightCopies | None:
    return getattr(model, "weight_copies", None)


def local(tensor: Tensor) -> Tensor:
    """This rank's rows, sharing their memory."""
    if isinstance(tensor, DTensor):
        with torch.no_grad():  # which makes it a plain attribute access
            tensor = tensor.to_local()
    return tensor.detach()


def local_rows(tensor: Tensor) -> slice:
    """Which rows of the whole those are."""
    if not isinstance(tensor, DTensor):
        return slice(0, len(tensor))
    mesh = tensor.device_mesh
    each = -(-len(tensor) // mesh.size(-1))
    start = min(each * mesh.get_local_rank("shard"), len(tensor))
    return slice(start, min(start + each, len(tensor)))


def full_tensor(tensor: Tensor) -> Tensor:
    """Gather a tensor. Every rank must call this."""
    tensor = tensor.detach()
    if not isinstance(tensor, DTensor):
        return tensor
    return cast(DTensor, tensor.to(tensor.device_mesh.device_type)).full_tensor()  # offloaded ones are on the host


def global_norm(tensors: Iterable[Tensor], mesh: Mesh) -> float:
    shards = [shard for shard in map(local, tensors) if shard.numel()]
    square = 0.0
    if shards and shards[0].is_cuda:  # a few batched kernels, which sum in a tree
        square = nn.utils.get_total_norm(shards, foreach=True).item() ** 2
    elif shards:  # by rows first: the CPU's fp32 sum over millions of values is off by more than layouts may differ
        rows = [torch.linalg.vector_norm(torch.atleast_2d(shard), dim=-1).flatten() for shard in shards]
        square = torch.cat(rows).double().square().sum().item()
    return float((mesh.world.sum({"square": square})["square"] / mesh.dp_replicate) ** 0.5)
