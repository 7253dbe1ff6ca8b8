"""A fingerprint of sharded tensors that doesn't depend on the sharding. No rank sees more than its own shards."""

import hashlib
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from isotrain.parallel.mesh import Mesh
from isotrain.parallel.tensors import local_matrix, local_rows

_ELEMENTS = {"cpu": 2**18, "cuda": 2**25}  # hashed at once
_MULTIPLIERS = (6364136223846793005, 3935559000370003845)  # odd, and known to mix well modulo 2**64


@torch.no_grad()
def fingerprint(tensors: Mapping[str, Tensor], mesh: Mesh) -> str:
    """Returns 16 hex digits for the bits of fp32 tensors that are sharded over all ranks. Every rank calls this.

    Each row is hashed with its tensor's name and its place there, and the hashes are added modulo 2**64. Users keep
    these values, so they must never change. docs/bitwise.md has the formula.
    """
    hashes = []
    for name, tensor in tensors.items():
        rows = local_matrix(tensor).view(torch.int32)
        width = rows.shape[1]
        first_row = local_rows(tensor).start * math.prod(tensor.shape[1:-1])
        salt = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
        factors = _mix(torch.arange(1, width + 1, device=rows.device)) | 1  # odd, so any one change alters a row's sum
        for piece in rows.split(max(1, _ELEMENTS[rows.device.type] // width)):
            places = torch.arange(first_row, first_row + len(piece), device=rows.device)
            row_sums = (piece * factors).sum(1)
            hashes.append(_mix(row_sums + _mix(places + salt)).sum())
            first_row += len(piece)
    total = sum(mesh.world.gather(int(torch.stack(hashes).sum())))
    return f"{total % 2**64:016x}"


def _mix(x: Tensor) -> Tensor:
    """Scrambles 64-bit integers one to one."""
    for multiplier in _MULTIPLIERS:
        x = x * multiplier
        x = x ^ ((x >> 32) & 0xFFFFFFFF)
    return x
