"""Reads a file's bytes, little more than are asked for, and takes checksums of local files."""

import io
import math
import os
import posixpath
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, BinaryIO

from fsspec.spec import AbstractBufferedFile

from isotrain.common.errors import UserError, reason

_BLOCK_BYTES = 8 << 10  # a file is read in whole blocks, and positions in compressed ones decide the epoch progress
_MOST_AHEAD = 1 << 20

_MOST_BYTES = 4 << 30  # that start-up reads in full
_SAMPLED_BYTES = 64 << 20  # of more than that
_PIECE_BYTES = 64 << 10

Span = tuple[str, int, int]  # a file, and the start and the end of some of its bytes

traffic = SimpleNamespace(bytes_read=0)  # by this process, from data files


@dataclass(frozen=True, repr=False)
class File:
    """A file as it was when it was listed. Any process can read it. One at a URL is a `RemoteFile`."""

    url: str  # or path
    size: int
    version: str = ""  # the commit for a file on the hub, or else the server's ETag, if it gives one
    blob_id: str = ""  # on the hub, a hash of its content
    partition: tuple[tuple[str, Any], ...] = field(default=(), compare=False)  # the columns that its folders name

    is_local = True

    def __str__(self) -> str:
        return self.url

    @property
    def name(self) -> str:
        return posixpath.basename(str(self))

    def read(self, start: int, stop: int) -> bytes:
        """Returns exactly these bytes."""
        with open(self.url, "rb", buffering=0) as stream:
            content = os.pread(stream.fileno(), stop - start, start)
            size = os.fstat(stream.fileno()).st_size
        if size != self.size or len(content) != stop - start:
            raise UserError(f"{self} changed size, or differs between nodes. Train on files that nothing writes to.")
        traffic.bytes_read += len(content)
        return content

    def open(self, until: int = 0) -> BinaryIO:
        """Opens it to be read in order. The bytes before `until` are sure to be needed, so they come in few reads."""
        return io.BufferedReader(_Ranges(self, "readahead", until), _BLOCK_BYTES)

    def open_unbuffered(self) -> BinaryIO:
        """Opens it for a reader that asks for exactly the ranges that it needs."""
        return _Ranges(self, "none")


class _Ranges(AbstractBufferedFile):  # type: ignore[misc]
    """This file object holds no descriptor or connection, so any number can be open."""

    def __init__(self, file: File, cache_type: str, until: int = 0) -> None:
        self.until = until
        self._fetch_range = file.read
        super().__init__(None, str(file), size=file.size, cache_type=cache_type)

    def read(self, length: int = -1) -> Any:
        """What isn't sure to be needed is read ahead by a fifth of the run so far, which bounds the waste."""
        if self.loc < self.until:
            self.cache.blocksize = min(self.until - self.loc, 2 * _MOST_AHEAD)
        else:
            self.cache.blocksize = min((self.loc - self.until) // 5, _MOST_AHEAD)
        return super().read(length)


def stride_for(total_bytes: int, most_bytes: int = _MOST_BYTES, sampled_bytes: int = _SAMPLED_BYTES) -> int:
    """Returns how far apart the pieces lie that are read of so many bytes."""
    if total_bytes <= most_bytes:
        return _PIECE_BYTES
    return _PIECE_BYTES * math.ceil(total_bytes / sampled_bytes)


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
