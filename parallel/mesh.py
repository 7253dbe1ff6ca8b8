"""How ranks are arranged: for parameters, and for rows."""

from dataclasses import dataclass
from typing import TypeVar

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from isotrain.configs.schema import AcceleratorConfig, require
from isotrain.parallel.world import World

T = TypeVar("T")


@dataclass(frozen=True)
class Mesh:
    world: World
    parameters: DeviceMesh  # (replicate, shard), or (shard,) with a single copy
    sequence_group: dist.ProcessGroup | None  # the ranks that share this one's rows
    sequence_size: int

    @property
    def data_rank(self) -> int:
        return self.world.rank // self.sequence_size

    @property
    def data_size(self) -> int:
        return self.world.size // self.sequence_size

    @property
    def copies(self) -> int:
        """How many times the ranks hold each parameter."""
        return self.parameters.size(0) if self.parameters.ndim == 2 else 1

    @property
    def counts_rows(self) -> bool:
        """Of the ranks that share rows, one counts them."""
        return self.world.rank % self.sequence_size == 0

    def gather_parts(self, value: T) -> list[T]:
        """The values of the ranks that share this one's rows."""
        values = [value] * self.sequence_size
        if self.sequence_group is not None:
            dist.all_gather_object(values, value, self.sequence_group)
        return values


def build_mesh(config: AcceleratorConfig, world: World) -> Mesh:
    for key, size in (("dp_replicate_size", config.dp_replicate_size), ("ulysses_size", config.ulysses_size)):
        require(
            world.size % size == 0,
            f"train.accelerator.{key} ({size}) must divide the number of ranks ({world.size}). Change one of them.",
        )
    kind = world.device.type
    copies = world.size if config.fsdp_config.fsdp_mode == "ddp" else config.dp_replicate_size
    if copies > 1:
        parameters = init_device_mesh(kind, (copies, world.size // copies), mesh_dim_names=("replicate", "shard"))
    else:
        parameters = init_device_mesh(kind, (world.size,), mesh_dim_names=("shard",))
    group = None
    if config.ulysses_size > 1:
        shape = (world.size // config.ulysses_size, config.ulysses_size)
        group = init_device_mesh(kind, shape, mesh_dim_names=("data", "sequence")).get_group("sequence")
    return Mesh(world, parameters, group, config.ulysses_size)
