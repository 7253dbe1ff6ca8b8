"""Randomness is keyed by the seed and by what it is for, so that it doesn't depend on who draws it."""

import hashlib


def derive_seed(seed: int, *purpose: int | str) -> int:
    """Returns a 32-bit seed. Stored checkpoints depend on these values: they must never change."""
    text = "/".join(str(part) for part in (seed, *purpose))
    digest = hashlib.sha256(text.encode()).digest()
    return int.from_bytes(digest[:4], "little")
