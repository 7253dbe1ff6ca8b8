"""Gives a file object for anything that can read a range of bytes."""

import io
import os
from collections.abc import Callable
from typing import Any, BinaryIO

_BLOCK = 256 << 10

ReadRange = Callable[[int, int], bytes]


def open_ranges(read: ReadRange, size: int) -> BinaryIO:
    return io.BufferedReader(_Ranges(read, size), _BLOCK)


class _Ranges(io.RawIOBase):
    def __init__(self, read: ReadRange, size: int) -> None:
        self.read_range = read
        self.size = size
        self.position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self.position, os.SEEK_END: self.size}
        self.position = origins[whence] + offset
        return self.position

    def readinto(self, buffer: Any) -> int:
        start = self.position
        stop = min(start + len(buffer), self.size)
        if start >= stop:
            return 0
        buffer[: stop - start] = self.read_range(start, stop)
        self.position = stop
        return stop - start
