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
from typing import Any, BinaryIO, cast

from isotrain.common.errors import UserError, reason

_LEAST_AHEAD = 8 << 10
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
        return io.BufferedReader(_Ranges(self, until), _LEAST_AHEAD)

    def open_unbuffered(self) -> BinaryIO:
        """Opens it for a reader that asks for exactly the ranges that it needs."""
        return cast(BinaryIO, _Ranges(self, until=None))


class _Ranges(io.RawIOBase):
    """This file object holds no descriptor or connection, so any number can be open."""

    def __init__(self, file: File, until: int | None) -> None:
        self.file = file
        self.until = until  # None is for no reading ahead
        self.position = 0
        self.run_start = 0  # where the last seek went
        self.ahead = memoryview(b"")  # the bytes at `position`, as far as they have been fetched

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self.position, os.SEEK_END: self.file.size}
        if origins[whence] + offset != self.position:
            self.position = self.run_start = origins[whence] + offset
            self.ahead = memoryview(b"")
        return self.position

    def readinto(self, buffer: Any) -> int:
        """Fills the whole buffer if the file can, since positions in compressed files decide the epoch progress."""
        count = max(0, min(len(buffer), self.file.size - self.position))
        if count > len(self.ahead):
            stop = min(self.position + max(count, self._bytes_ahead()), self.file.size)
            more = self.file.read(self.position + len(self.ahead), stop)
            self.ahead = memoryview(bytes(self.ahead) + more)
        buffer[:count] = self.ahead[:count]
        self.ahead = self.ahead[count:] or memoryview(b"")  # an empty view would keep all its bytes alive
        self.position += count
        return count

    def _bytes_ahead(self) -> int:
        """What isn't sure to be needed is read ahead by a fifth of the run so far, which bounds the waste."""
        if self.until is None:
            return 0
        if self.position < self.until:
            return min(self.until - self.position, 2 * _MOST_AHEAD) + _LEAST_AHEAD
        return min((self.position - max(self.run_start, self.until)) // 5, _MOST_AHEAD)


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
