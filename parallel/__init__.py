"""The process group, the device mesh, sharding with FSDP2, and what ranks exchange."""

from isotrain.parallel.mesh import Mesh, build_mesh
from isotrain.parallel.sharding import shard
from isotrain.parallel.world import World, start_world, upload

__all__ = ["Mesh", "World", "build_mesh", "shard", "start_world", "upload"]
