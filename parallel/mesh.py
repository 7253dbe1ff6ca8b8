"""How ranks are arranged: for parameters, and for rows."""

from dataclasses import dataclass
from typing import TypeVar

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from isotrain.configs.schema import AcceleratorConfig, require
from isotrain.parallel.world import World

T = TypeVar("T")

_MAX_NEIGHBOURS = 8  # usually a node, and a cost that doesn't grow with the job


@dataclass(frozen=True)
class Mesh:
    world: World
    parameters: DeviceMesh  # (replicate, shard), or (shard,) with a single copy
    sequence_group: dist.ProcessGroup | None  # the ranks that share this one's rows
    sequence_size: int
    balancing_group: dist.ProcessGroup | None  # a few ranks with other rows, which may trade them with this one

    @property
    def data_rank(self) -> int:
        return self.world.rank // self.sequence_size

    @property
    def data_size(self) -> int:
        return self.world.size // self.sequence_size

    @property
    def dp_replicate(self) -> int:
        """How many times the ranks hold each parameter."""
        return self.parameters.size(0) if self.parameters.ndim == 2 else 1

    @property
    def is_first_in_sequence_group(self) -> bool:
        """Of the ranks that share rows, one counts them."""
        return self.world.rank % self.sequence_size == 0

    copies, counts_rows = dp_replicate, is_first_in_sequence_group  # the released names

    def gather_parts(self, value: T) -> list[T]:
        """The values of the ranks that share this one's rows."""
        return _gather(value, self.sequence_group)

    def gather_neighbours(self, value: T) -> list[T]:
        return _gather(value, self.balancing_group)


def _gather(value: T, group: dist.ProcessGroup | None) -> list[T]:
    if group is None:
        return [value]
    values = [value] * group.size()
    dist.all_gather_object(values, value, group)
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
    data_size = world.size // config.ulysses_size
    near = max(size for size in range(1, _MAX_NEIGHBOURS + 1) if data_size % size == 0)
    sequence_group, balancing_group = _group(world, config.ulysses_size, 1), _group(world, near, config.ulysses_size)
    return Mesh(world, parameters, sequence_group, config.ulysses_size, balancing_group)


def _group(world: World, size: int, stride: int) -> dist.ProcessGroup | None:
    """This rank's group of `size` ranks that lie `stride` apart."""
    if size == 1:
        return None
    starts = [block + at for block in range(0, world.size, size * stride) for at in range(stride)]
    group: dist.ProcessGroup = dist.new_subgroups_by_enumeration(
        [list(range(start, start + size * stride, stride)) for start in starts]
    )[0]
    return group
