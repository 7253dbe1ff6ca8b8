"""The process group, the device mesh, sharding with FSDP2, and what ranks exchange."""

from isotrain.parallel.edges.process import start_world
from isotrain.parallel.mesh import Mesh, build_mesh
from isotrain.parallel.sharding import shard
from isotrain.parallel.world import World, upload

__all__ = ["Mesh", "World", "build_mesh", "shard", "start_world", "upload"]
