"""FSDP2 over a model's blocks. DDP is a mesh whose shard dimension is one."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from isotrain.configs.schema import FSDPConfig, TrainConfig
from isotrain.parallel.edges.process import compute_dtype
from isotrain.parallel.edges.tensors import local, uncast_parameters
from isotrain.parallel.mesh import Mesh


def shard(
    model: nn.Module,
    blocks: Sequence[nn.Module],
    mesh: Mesh,
    config: TrainConfig,
    outer_layers: Sequence[nn.Module] = (),
) -> None:
    """Applies FSDP2 to each block, to each of `outer_layers` (the embedding, then the head), and to the rest.

    Parameters that the model needs in fp32 are taken out of those, and sharded as one more group. With
    expert parallelism, each block's experts are a group too.
    """
    fsdp, world = config.accelerator.fsdp_config, mesh.world
    dtype = compute_dtype(config.precision, world.device)
    if world.size == 1 and not fsdp.offload and not config.bitwise and mesh.ep_size == 1:
        # On one rank FSDP has nothing to do but cast. Its hooks can change the order of autograd's sums, though.
        uncast = uncast_parameters(model)
        if all(parameter.dtype == dtype or parameter in uncast for parameter in model.parameters()):
            return
        from isotrain.parallel.options.weight_copies import WeightCopies, copies_fit

        if copies_fit(model, blocks, dtype, world.device_memory):
            model.weight_copies = WeightCopies(model, dtype)  # type: ignore[assignment]
            return
    if mesh.ep_size > 1:
        from isotrain.parallel.options.experts import shard_experts, split_experts

        split_experts(nn.ModuleList(blocks), mesh)

    dtypes = dict.fromkeys(_shard_uncast(model, mesh, fsdp), torch.float32)  # what each FSDP module computes in
    uncast = uncast_parameters(model)  # these are its shards now
    embedding, head = outer_layers[:1], outer_layers[1:]
    layers = [*embedding, *blocks, *head]
    resharding_blocks = []
    groups: dict[nn.Module, list[FSDPModule]] = {}  # what is gathered for each module
    for module in [*layers, model]:
        # The backward pass begins with the head and the last block, so it never pays to reshard those in between.
        # The embedding's backward pass would gather it again, for nothing.
        reshards = fsdp.reshard_after_forward and fsdp.fsdp_mode != "ddp" and module in blocks[:-1]
        experts: list[Any] = []
        if mesh.experts is not None and module in blocks:
            experts = shard_experts(model, module, mesh.experts, fsdp, dtype, reshards)
        ignored = uncast.union(*(group.parameters() for group in experts))
        groups[module] = [shard_group(module, mesh.parameters, fsdp, dtype, reshards, ignored), *experts]
        dtypes |= dict.fromkeys(groups[module], dtype)
        if reshards:
            resharding_blocks += groups[module]
    vars(model).update(fsdp_config=fsdp, fsdp_modules=list(dtypes), resharding_blocks=resharding_blocks)
    if config.bitwise and world.size > 1:
        from isotrain.parallel.options.bitwise import OrderedGradients

        model.ordered_gradients = OrderedGradients(model, dtypes, world, fsdp.offload)  # type: ignore[assignment]

    # Gather the next layer while this one computes. In the backward pass FSDP does so by itself, for one group.
    sharded_layers = cast(list[FSDPModule], layers)
    for current, following in itertools.pairwise(groups[layer] for layer in layers):
        current[0].set_modules_to_forward_prefetch(following)
        if len(current) > 1:
            following[0].set_modules_to_backward_prefetch(current)
    # Some models read these layers' weights before they call them, so both are gathered a little early.
    if embedding:
        model.register_forward_pre_hook(lambda *_: sharded_layers[0].unshard())
    if head:
        layers[-2].register_forward_hook(lambda *_: sharded_layers[-1].unshard())


def shard_group(
    modules: nn.Module | list[nn.Module],
    mesh: DeviceMesh,
    config: FSDPConfig,
    dtype: torch.dtype | None,
    reshards: bool,
    ignored: set[nn.Parameter],
) -> FSDPModule:
    """Shards the modules' parameters as one group, which is gathered in `dtype`, or with None as it is held."""
    fully_shard(
        modules,
        mesh=mesh,
        reshard_after_forward=reshards,
        mp_policy=MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
        offload_policy=CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda") if config.offload else OffloadPolicy(),
        ignored_params=ignored or None,
    )
    sharded = cast(FSDPModule, modules[0] if isinstance(modules, list) else modules)
    # Gradients are summed, not averaged: the step divides once, by the weight of the whole batch.
    if mesh.size() > 1:  # on one rank that is the default, and saying so would cost a pass over the gradients
        sharded.set_gradient_divide_factor(1.0)
    sharded.set_force_sum_reduction_for_comms(True)
    return sharded


def _shard_uncast(model: nn.Module, mesh: Mesh, config: FSDPConfig) -> list[FSDPModule]:
    """Shards the parameters that are never cast, if there are any, as one group: a group has only one dtype.

    A group for each of their modules would cost collectives in every block, break its graph, and miss the weights that
    a model reads without calling their module. This one is gathered as a forward pass starts, and FSDP reduces its
    gradients as the backward pass ends.
    """
    uncast = uncast_parameters(model)
    if not uncast:
        return []
    owners = [module for module in model.modules() if not uncast.isdisjoint(module.parameters(recurse=False))]
    group = nn.Sequential(*owners)  # it is never called, and the owners stay where they are in the model too
    others = set(group.parameters()) - uncast
    sharded = shard_group(group, mesh.parameters, config, dtype=None, reshards=False, ignored=others)
    model.add_module("uncast_group", group)
    model.register_forward_pre_hook(lambda *_: sharded.unshard())
    return [sharded]


def is_sharded(model: nn.Module) -> bool:
    return isinstance(model, FSDPModule)


def begin_micro_batch(model: nn.Module, is_last: bool) -> None:
    """Tells the model what follows this backward pass. Replicas exchange gradients only after the step's last."""
    if copies := getattr(model, "weight_copies", None):
        copies.is_last_backward = is_last
    if ordered_gradients := getattr(model, "ordered_gradients", None):
        ordered_gradients.begin_micro_batch(is_last)
    if isinstance(model, FSDPModule):
        config = cast(FSDPConfig, model.fsdp_config)
        is_ddp = config.fsdp_mode == "ddp"
        model.set_requires_gradient_sync(is_last or not is_ddp)
        model.set_requires_all_reduce(is_last)
        model.set_reshard_after_backward(is_last or (config.reshard_after_backward and not is_ddp))


def reshard(model: nn.Module) -> None:
    """Puts the fp32 shards back. A forward pass with no backward pass leaves parameters gathered, or cast."""
    if copies := getattr(model, "weight_copies", None):
        copies.swap_out()
    for module in getattr(model, "fsdp_modules", ()):
        module.reshard()


def squared_norm(tensors: Iterable[Tensor], mesh: Mesh) -> Tensor:
    """Returns this rank's part of the tensors' squared norm, in fp64. The parts of all ranks add up to the whole."""
    shards = [shard for shard in map(local, tensors) if shard.numel()]
    if not shards:
        return torch.zeros((), dtype=torch.float64)
    if shards[0].is_cuda:  # a few batched kernels, which sum in a tree
        norms = nn.utils.get_total_norm(shards, foreach=True)
    else:  # by rows first: the CPU's fp32 sum over millions of values is off by more than layouts may differ
        norms = torch.cat([torch.linalg.vector_norm(torch.atleast_2d(shard), dim=-1).flatten() for shard in shards])
    return norms.double().square().sum() / mesh.dp_replicate
