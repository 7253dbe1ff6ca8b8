"""Checksums of local files: of every byte up to a limit, and past it of samples from all over."""

import math
import os
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from isotrain.configs.errors import UserError, reason

_MOST_BYTES = 4 << 30  # that start-up reads in full
_SAMPLED_BYTES = 64 << 20  # of more than that
_PIECE_BYTES = 64 << 10

Span = tuple[str, int, int]  # a file, and the start and the end of some of its bytes


def stride_for(total_bytes: int, most_bytes: int = _MOST_BYTES) -> int:
    """Returns how far apart the pieces lie that are read of so many bytes."""
    if total_bytes <= most_bytes:
        return _PIECE_BYTES
    return _PIECE_BYTES * math.ceil(total_bytes / min(most_bytes, _SAMPLED_BYTES))


def checksums(spans: Sequence[Span], stride: int) -> list[int]:
    """Returns a CRC-32 for each span, which always covers its first and last piece."""

    def checksum(span: Span) -> int:
        path, start, stop = span
        crc = 0
        try:
            with open(path, "rb", buffering=0) as file:
                for first in [*range(start, stop - _PIECE_BYTES, stride), max(start, stop - _PIECE_BYTES)]:
                    crc = zlib.crc32(os.pread(file.fileno(), min(_PIECE_BYTES, stop - first), first), crc)
        except OSError as error:
            raise UserError(f"Can't read {path}: {reason(error)}.") from None
        return crc

    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(checksum, spans))
