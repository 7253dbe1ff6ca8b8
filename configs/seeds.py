"""Randomness is keyed by the seed and by what it is for, so that it doesn't depend on who draws it."""

import hashlib


def derive_seed(seed: int, *purpose: int | str) -> int:
    """A 32-bit seed. Stored checkpoints depend on these values: they must never change."""
    return int.from_bytes(hashlib.sha256("/".join(map(str, (seed, *purpose))).encode()).digest()[:4], "little")
