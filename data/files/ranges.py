"""Gives a file object over a file's ranges of bytes, which fetches little more than is read from it."""

import io
import os
import threading
from collections import OrderedDict
from typing import TYPE_CHECKING, Any, BinaryIO, cast

if TYPE_CHECKING:
    from isotrain.data.files.storage import File

_LEAST_AHEAD = 8 << 10
_MOST_AHEAD = 1 << 20
_MAX_RECENT_BYTES = 64 << 20
_MAX_RECENT_RANGES = 512


class _Fetcher:
    """Counts the bytes that this process reads, and keeps its latest downloads, as the kernel does for local files.

    So what start-up reads of a remote file isn't fetched again for training.
    """

    def __init__(self) -> None:
        self.bytes_read = 0
        self._recent: OrderedDict[tuple[File, int], bytes] = OrderedDict()  # by file and start, oldest first
        self._lock = threading.Lock()

    def read(self, file: "File", start: int, stop: int) -> bytes:
        if file.is_local:
            return self._fetch(file, start, stop)
        with self._lock:
            kept = [(first, content) for (other, first), content in self._recent.items() if other == file]

        parts = []
        for first, content in sorted(kept):
            if start < first < stop:
                parts.append(self._fetch(file, start, first))
                start = first
            if first <= start < stop:
                parts.append(content[start - first : stop - first])
                start += len(parts[-1])
        if start < stop:
            parts.append(self._fetch(file, start, stop))
        return b"".join(parts)

    def _fetch(self, file: "File", start: int, stop: int) -> bytes:
        content = file.read(start, stop)
        with self._lock:
            self.bytes_read += len(content)
            if not file.is_local:
                self._recent[file, start] = content
            while len(self._recent) > _MAX_RECENT_RANGES or sum(map(len, self._recent.values())) > _MAX_RECENT_BYTES:
                self._recent.popitem(last=False)
        return content


fetcher = _Fetcher()


def open_ranges(file: "File", until: int = 0) -> BinaryIO:
    """Opens a file to be read in order. The bytes before `until` are sure to be needed, so they come in few reads."""
    return io.BufferedReader(_Ranges(file, until), _LEAST_AHEAD)


def open_unbuffered(file: "File") -> BinaryIO:
    """Opens a file for a reader that asks for exactly the ranges that it needs."""
    return cast(BinaryIO, _Ranges(file, until=None))


class _Ranges(io.RawIOBase):
    def __init__(self, file: "File", until: int | None) -> None:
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
            more = fetcher.read(self.file, self.position + len(self.ahead), stop)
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
