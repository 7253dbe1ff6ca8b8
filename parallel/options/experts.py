"""Implements expert parallelism: each rank of a group keeps some of a layer's experts, and tokens travel to them.

A row is one token's state on its way to one expert, so T tokens that choose k experts each make T k rows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from isotrain.common.errors import UserError
from isotrain.configs.schema import FSDPConfig
from isotrain.parallel.edges.tensors import cutting_dimensions, uncast_parameters
from isotrain.parallel.mesh import Mesh
from isotrain.parallel.sharding import shard_group

_KEY = "train.accelerator.ep_size"
_STACKS = {"gate_up_proj", "up_proj", "down_proj", "gate_up_proj_bias", "up_proj_bias", "down_proj_bias"}
# A rank that is sent fewer rows makes up the rest with zeros, so that it runs the same graph as the others.
_FEWEST_ROWS = 2
_NO_GROUP = ""


def find_experts(module: nn.Module) -> list[Any]:
    """Returns the modules that follow transformers' interface for experts, whose weights are stacks."""
    return [child for child in module.modules() if "has_gate" in vars(child) and hasattr(child, "down_proj")]


def find_split_experts(module: nn.Module) -> list[Any]:
    """Returns those of them that `split_experts` has shared out."""
    return [experts for experts in find_experts(module) if hasattr(experts, "ep_size")]


def possible_ep_sizes(model: nn.Module, shard_size: int) -> list[int]:
    """Returns the sizes that work for a model whose parameters are sharded over `shard_size` ranks."""
    layers = find_experts(model)
    if not layers or any(map(_other_tensors, layers)):
        return [1]
    counts = {shard_size, *(experts.num_experts for experts in layers)}
    return [size for size in range(1, min(counts) + 1) if all(count % size == 0 for count in counts)]


def _other_tensors(experts: nn.Module) -> list[str]:
    """Returns the names of the tensors that aren't known to have one entry for each expert, or that stay in fp32."""
    uncast = uncast_parameters(experts)
    tensors = [*experts.named_parameters(), *experts.named_buffers()]
    return [name for name, tensor in tensors if name not in _STACKS or tensor in uncast]


def check_has_experts(models: list[Any], mesh: Mesh) -> None:
    """Refuses a size that would do nothing. One mixture among a run's models is enough, such as the teacher."""
    if mesh.ep_size > 1 and not any(map(find_experts, models)):
        raise UserError(
            f"{_KEY} is {mesh.ep_size}, but {models[0].lm.config.model_type} has no experts that can be shared out: "
            "that takes the stacked experts of transformers' own interface. The only size that works is 1."
        )


def expert_mesh(parameters: DeviceMesh, ep_size: int) -> DeviceMesh | None:
    """Neighbouring ranks share out the experts, so that tokens stay within a node if they can.

    A size that doesn't divide gets no mesh. It is refused with the model, which tells what sizes would work.
    """
    *replicas, shard_size = parameters.shape
    if shard_size % ep_size:
        return None
    shape = (*replicas, shard_size // ep_size, ep_size)
    names = (*parameters.mesh_dim_names, "expert")  # type: ignore[misc]
    return init_device_mesh(parameters.device_type, shape, mesh_dim_names=names)


def split_experts(model: nn.Module, mesh: Mesh) -> None:
    """Leaves this rank its share of each layer's experts, and has the layers send their tokens to the owners."""
    layers = find_experts(model)
    if not layers:
        return
    shard_size = mesh.parameters.size(-1)
    if other := next((name for experts in layers for name in _other_tensors(experts)), None):
        raise UserError(
            f"{_KEY} can't share out {type(layers[0]).__name__}, whose {other} is no plain stack of experts. "
            "The only size that works is 1."
        )
    if mesh.ep_size not in (sizes := possible_ep_sizes(model, shard_size)):
        counts = " and ".join(map(str, sorted({experts.num_experts for experts in layers})))
        raise UserError(
            f"{_KEY} ({mesh.ep_size}) must divide both the model's {counts} experts and the {shard_size} rank(s) that "
            f"share a copy of the model. Sizes that work: {', '.join(map(str, sizes))}."
        )
    assert mesh.experts is not None
    group_mesh = mesh.experts["expert"]
    adapters: list[Any] = [module for module in model.modules() if hasattr(module, "get_delta_factors")]
    for experts in layers:
        for name, parameter in list(experts.named_parameters()):
            share = distribute_tensor(parameter.detach(), group_mesh, [Shard(0)], src_data_rank=None)
            experts.register_parameter(name, nn.Parameter(share, parameter.requires_grad))
        experts.ep_size, experts.ep_rank = mesh.ep_size, group_mesh.get_local_rank()
        experts.group_name = group_mesh.get_group().group_name
        experts.forward = MethodType(_forward, experts)
        experts.adapters = tuple(adapter for adapter in adapters if adapter.get_base_layer() is experts)
        for adapter in experts.adapters:
            adapter.forward = MethodType(_skip_adapter, adapter)


def shard_experts(
    model: nn.Module, block: nn.Module, mesh: DeviceMesh, config: FSDPConfig, dtype: torch.dtype, reshards: bool
) -> list[FSDPModule]:
    """Shards a block's experts, if it has any, as a group of their own, over the ranks that hold the same ones.

    The group's forward pass runs from the block's start to its end. Hooks on the experts themselves would break the
    block's graph.
    """
    if not find_experts(block):
        return []
    start, end = nn.Identity(), nn.Identity()  # they give FSDP's hooks a place to run
    start.experts = nn.ModuleList(find_experts(block))  # they stay where they are in the model too
    holders = mesh[mesh.mesh_dim_names[:-1]]  # type: ignore[index]
    sharded = shard_group([start, end], holders, config, dtype, reshards, ignored=set())
    block.register_forward_pre_hook(lambda _, args, kwargs: start((args, kwargs)), with_kwargs=True)
    block.register_forward_hook(lambda _, __, output: end(output))
    if not hasattr(model, "expert_groups"):
        model.expert_groups = nn.ModuleList()
    model.expert_groups.extend([start, end])  # type: ignore[union-attr, operator]
    return [sharded]


def gather_stack(tensor: DTensor) -> Tensor:
    """Gathers a stack that is cut twice: between the ranks of a group, and by FSDP."""
    mesh: Any = tensor.device_mesh
    # The cuts are undone one at a time, which needs nothing of torch's private code for uneven strided shards.
    first, second = cutting_dimensions(tensor)
    part = tensor.to_local()
    for dimension, rows in ((second, len(tensor) // mesh.size(first)), (first, len(tensor))):
        line, whole = mesh[mesh.mesh_dim_names[dimension]], torch.empty(rows, *part.shape[1:], device="meta")
        part = DTensor.from_local(part, line, [Shard(0)], shape=whole.shape, stride=whole.stride()).full_tensor()
    return part


@contextmanager
def without_exchanges(model: nn.Module) -> Iterator[None]:
    """Has each rank give all its rows to its own experts. The results mean nothing, but no rank waits for another."""
    group_names = {experts: experts.group_name for experts in find_split_experts(model)}
    for experts in group_names:
        experts.group_name = _NO_GROUP
    yield
    for experts, name in group_names.items():
        experts.group_name = name


class _OwnExperts:
    """Shows an experts module to its own forward pass as if it had only this rank's experts."""

    def __init__(self, experts: Any) -> None:
        self.experts = experts
        self.num_experts = experts.num_experts // experts.ep_size
        self.weights = {name: stack.to_local() for name, stack in experts.named_parameters()}
        # This rank's part of each LoRA adapter is added. FSDP shards those with the block, and so sums over the ranks.
        own = slice(experts.ep_rank * self.num_experts, (experts.ep_rank + 1) * self.num_experts)
        for adapter in experts.adapters:
            for name in adapter.active_adapters:
                if name in adapter.lora_A:
                    left, right, scaling = adapter.get_delta_factors(name)
                    weight = self.weights[adapter.parameter_name]
                    self.weights[adapter.parameter_name] = torch.baddbmm(weight, left[own], right[own], alpha=scaling)

    def __getattr__(self, name: str) -> Any:
        return self.weights[name] if name in self.weights else getattr(self.experts, name)


def _skip_adapter(adapter: Any, *args: Tensor, **kwargs: Tensor) -> Any:
    """Takes the place of the forward pass of peft's wrapper, which would add the adapter to all of the experts."""
    return adapter.base_layer(*args, **kwargs)


def _forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Takes the place of an experts module's forward pass. The states are [T, H], and the others are [T, k].

    Each row travels with its score, and comes back weighted by it. So the backward pass needs nothing of what returns.
    """
    group_name = experts.group_name
    order, arriving, splits = _plan_exchange(top_k_index, experts.num_experts, experts.ep_size, group_name)
    outgoing = [hidden_states[order // top_k_index.shape[1]], top_k_weights.reshape(-1, 1).index_select(0, order)]
    rows, row_scores = _exchange_rows(outgoing, splits, arriving.shape[0], group_name, is_return=False)

    results = type(experts).forward(_OwnExperts(experts), rows, arriving[:, None], row_scores)

    (returned,) = _exchange_rows([results], splits, order.shape[0], group_name, is_return=True)
    by_token = torch.empty_like(returned)
    by_token[order] = returned
    return by_token.view(*top_k_index.shape, -1).sum(1)


# The compiler sees the two exchanges as operators, so a block stays one graph although its sizes depend on values.


@torch.library.custom_op("isotrain::plan_exchange", mutates_args=())
def _plan_exchange(chosen: Tensor, experts: int, ranks: int, group_name: str) -> tuple[Tensor, Tensor, Tensor]:
    """Tells each rank how many rows its experts will get. Reading those numbers is the layer's one wait for the GPU.

    It returns the order that sorts this rank's rows by expert, and so by rank; the expert of each row that will
    arrive, numbered among this rank's; and on the host, the rows to send to and get from each rank, [2, ranks].
    """
    sorted_experts, order = chosen.flatten().sort(stable=True)
    boundaries = torch.searchsorted(sorted_experts, torch.arange(experts + 1, device=order.device))
    outgoing = boundaries.diff()  # [experts]
    incoming = torch.empty_like(outgoing)  # [ranks, own experts], flattened
    _all_to_all(incoming, outgoing, None, None, group_name)
    splits = torch.stack([outgoing, incoming]).view(2, ranks, -1).sum(-1).cpu()

    row_numbers = torch.arange(max(int(splits[1].sum()), _FEWEST_ROWS), device=order.device)
    arriving = torch.searchsorted(incoming.cumsum(0), row_numbers, right=True) % (experts // ranks)
    return order, arriving, splits


@_plan_exchange.register_fake
def _plan_without_values(chosen: Any, experts: int, ranks: int, group_name: str) -> tuple[Tensor, ...]:
    """The compiler gets an unknown size. `isotrain plan` has no such sizes, and takes the load to be even."""
    sent = received = chosen.numel()
    if chosen.fake_mode.shape_env is not None:  # this is private to torch
        received = torch.library.get_ctx().new_dynamic_size(min=_FEWEST_ROWS)
    splits = chosen.new_empty(2, ranks, device="cpu")
    return chosen.new_empty(sent), chosen.new_empty(received), splits


@torch.library.custom_op("isotrain::exchange_rows", mutates_args=())
def _exchange_rows(tensors: list[Tensor], splits: Tensor, count: int, group_name: str, is_return: bool) -> list[Tensor]:
    """Sends each tensor's rows to the ranks that `splits` names, or with `is_return` back, and returns `count` rows."""
    sent, received = splits.tolist()
    if is_return:
        sent, received = received, sent
    outputs = _new_rows(tensors, splits, count, group_name, is_return)
    for rows, output in zip(tensors, outputs, strict=True):
        _all_to_all(output[: sum(received)], rows[: sum(sent)].contiguous(), received, sent, group_name)
        if sum(received) < count:
            output[sum(received) :].zero_()
    return outputs


def _new_rows(tensors: list[Tensor], splits: Tensor, count: int, group_name: str, is_return: bool) -> list[Tensor]:
    return [rows.new_empty(count, rows.shape[1]) for rows in tensors]


def _save_exchange(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, splits, _, ctx.group_name, ctx.is_return = inputs
    ctx.count = tensors[0].shape[0]
    ctx.save_for_backward(splits)


def _exchange_gradients(ctx: Any, gradients: list[Tensor]) -> tuple[list[Tensor] | None, ...]:
    """Gradients take the rows' way backwards."""
    (splits,) = ctx.saved_tensors
    return _exchange_rows(gradients, splits, ctx.count, ctx.group_name, not ctx.is_return), None, None, None, None


_exchange_rows.register_fake(_new_rows)
_exchange_rows.register_autograd(_exchange_gradients, setup_context=_save_exchange)


def _all_to_all(
    output: Tensor, pieces: Tensor, received: list[int] | None, sent: list[int] | None, group_name: str
) -> None:
    """An operator can't take a process group, only its name. Looking that up is private to torch."""
    if group_name == _NO_GROUP:
        output.copy_(pieces)
        return
    group = dist.distributed_c10d._resolve_process_group(group_name)  # type: ignore[arg-type]
    dist.all_to_all_single(output, pieces, received, sent, group)
