"""The device mesh: how ranks are arranged for parameters, and how for data."""

from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from isotrain.common.errors import UserError
from isotrain.configs.keys import values_of
from isotrain.configs.schema import AcceleratorConfig
from isotrain.parallel.world import World

T = TypeVar("T")

_MAX_BALANCING_RANKS = 8  # usually a node, and a cost that doesn't grow with the job


@dataclass(frozen=True)
class Mesh:
    """Parameters are sharded over all ranks. Data is divided over sequence groups, which without Ulysses are ranks."""

    world: World
    parameters: DeviceMesh  # (replicate, shard), or (shard,) with a single replica
    sequence_group: dist.ProcessGroup | None  # the ranks that share this one's rows under Ulysses
    sequence_size: int
    balancing_group: dist.ProcessGroup | None  # a few ranks with other rows, which even out their work with this one
    ep_size: int = 1
    experts: DeviceMesh | None = None  # `parameters`, with its shard dimension cut into (shard, expert)

    @property
    def data_rank(self) -> int:
        return self.world.rank // self.sequence_size

    @property
    def data_size(self) -> int:
        return self.world.size // self.sequence_size

    @property
    def dp_replicate(self) -> int:
        """How many replicas of each parameter the ranks hold."""
        return self.world.size // self.parameters.size(-1)

    @property
    def is_first_in_sequence_group(self) -> bool:
        """Of the ranks that share rows, only the first counts them."""
        return self.world.rank % self.sequence_size == 0

    def gather_parts(self, value: T) -> list[T]:
        """Returns the values of the ranks in this one's sequence group."""
        values = [value] * self.sequence_size
        if self.sequence_group is not None:
            dist.all_gather_object(values, value, self.sequence_group)
        return values


def build_mesh(config: AcceleratorConfig, world: World) -> Mesh:
    """Arranges the ranks as the recipe says. DDP is a mesh in which each rank is a replica."""
    world.check_same({f"train.accelerator.{key}": value for key, value in values_of(config).items()})
    for key, size in (("dp_replicate_size", config.dp_replicate_size), ("ulysses_size", config.ulysses_size)):
        if world.size % size:
            raise UserError(f"train.accelerator.{key} ({size}) must divide the number of ranks ({world.size}).")
    is_ddp = config.fsdp_config.fsdp_mode == "ddp"
    parameters = parameter_mesh(world, world.size if is_ddp else config.dp_replicate_size)

    data_size = world.size // config.ulysses_size
    balancing_size = max(size for size in range(1, _MAX_BALANCING_RANKS + 1) if data_size % size == 0)
    sequence_group = _group(world, config.ulysses_size, stride=1)
    balancing_group = _group(world, balancing_size, stride=config.ulysses_size)
    experts = None
    if config.ep_size > 1:
        from isotrain.parallel.options.experts import expert_mesh

        experts = expert_mesh(parameters, config.ep_size)
    return Mesh(world, parameters, sequence_group, config.ulysses_size, balancing_group, config.ep_size, experts)


def parameter_mesh(world: World, dp_replicate: int) -> DeviceMesh:
    if dp_replicate == 1:
        return init_device_mesh(world.device.type, (world.size,), mesh_dim_names=("shard",))
    shape = (dp_replicate, world.size // dp_replicate)
    return init_device_mesh(world.device.type, shape, mesh_dim_names=("replicate", "shard"))


def _group(world: World, size: int, stride: int) -> dist.ProcessGroup | None:
    """Returns this rank's group of `size` ranks that lie `stride` apart."""
    if size == 1:
        return None
    groups = torch.arange(world.size).view(-1, size, stride).mT.reshape(-1, size).tolist()
    own_group: dist.ProcessGroup = dist.new_subgroups_by_enumeration(groups)[0]
    return own_group
