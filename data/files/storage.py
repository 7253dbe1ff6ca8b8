"""Files, local or remote: listing them, and reading bytes with bounded retries."""

import functools
import glob
import io
import os
import posixpath
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO, TypeVar

import fsspec

from isotrain.configs.errors import UserError, reason

T = TypeVar("T")

RETRY_DELAYS = (0.25, 1, 2, 4, 8)  # seconds
_REMOTE_BLOCK = 256 << 10


@dataclass(frozen=True)
class File:
    url: str  # a local path, or a URL that fsspec knows
    size: int

    def __str__(self) -> str:
        return self.url if self.is_local else self.url.partition("?")[0]  # a query may hold a signature

    @property
    def name(self) -> str:
        return posixpath.basename(str(self))

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    def open(self) -> BinaryIO:
        if not self.is_local:
            return io.BufferedReader(_RemoteBytes(self), _REMOTE_BLOCK)
        if os.path.getsize(self.url) != self.size:
            raise UserError(f"{self} changed size during the run. Train on files that nothing writes to.")
        return open(self.url, "rb")


class _RemoteBytes(io.RawIOBase):
    """Every read is a range request of its own, so a dropped connection costs one retry and no state."""

    def __init__(self, file: File) -> None:
        self.file, self.position = file, 0
        self.whole: bytes | None = None  # from a server that ignores ranges

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = offset + (0, self.position, self.file.size)[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        start, stop = self.position, min(self.position + len(buffer), self.file.size)
        if start >= stop:
            return 0
        buffer[: stop - start] = _retried(self.file, lambda: self._fetch(start, stop))
        self.position = stop
        return stop - start

    def _fetch(self, start: int, stop: int) -> bytes:
        if self.whole is None:
            filesystem, path = _filesystem(self.file.url)
            content: bytes = filesystem.cat_file(path, start=start, end=stop)
            if len(content) == stop - start:
                return content
            if len(content) != self.file.size:
                raise OSError(f"received {len(content)} of {stop - start} bytes")
            self.whole = content
        return self.whole[start:stop]


@functools.lru_cache(maxsize=1024)
def _filesystem(url: str) -> tuple[Any, str]:
    try:
        filesystem, path = fsspec.core.url_to_fs(url)
    except ImportError as error:
        raise UserError(f"Can't read {url}: {reason(error)}.") from None
    except ValueError as error:
        raise UserError(f"Can't read {url}: {reason(error)}. Use a path, or hf://, s3:// or https://.") from None
    return filesystem, path


def _retried(what: object, request: Callable[[], T]) -> T:
    delays = iter(RETRY_DELAYS)
    while True:
        try:
            return request()
        except UserError:
            raise
        except Exception as error:  # each backend has its own family of network errors
            cause = error.__cause__ or error
            status = getattr(cause, "status", None) or getattr(getattr(cause, "response", None), "status_code", 0)
            # fsspec's HTTP backend reports any failure as a missing file, with the real cause attached.
            is_missing = isinstance(error, FileNotFoundError) and not (status >= 500 or hasattr(cause, "os_error"))
            is_final = is_missing or isinstance(error, PermissionError) or status in (401, 403, 404)
            if is_final or (delay := next(delays, None)) is None:
                problem = "not found" if is_missing and status in (0, 404) else reason(cause)
                remedy = "the address and your credentials" if is_final else "the connection; retries didn't help"
                raise UserError(f"Can't read {what}: {problem}. Check {remedy}.") from error
            time.sleep(delay)


def list_files(location: str) -> tuple[dict[str, File], bool]:
    """The files at a path, folder, glob or URL, sorted by their path below it, and whether it named one file."""
    if "://" not in location:
        sizes, root = _list_local(location)
        url = str
    elif location.startswith(("http://", "https://")):  # these have no folders, and `?` is no wildcard
        file = File(location, 0)
        size = _retried(file, lambda: _filesystem(location)[0].info(location)["size"])
        if size is None:
            raise UserError(f"The server gives no size for {file}, so it can't be streamed. Download it first.")
        return {file.name: File(location, size)}, True
    else:
        sizes, root = _retried(location, lambda: _list_remote(location))
        url = _filesystem(location)[0].unstrip_protocol
    if list(sizes) == [root]:
        return {posixpath.basename(root): File(url(root), sizes[root])}, True
    if glob.has_magic(root) and not all(path.startswith(root) for path in sizes):
        root = posixpath.dirname(root[: min(root.find(mark) for mark in "*?[" if mark in root)])
    return {path.removeprefix(root).lstrip("/"): File(url(path), sizes[path]) for path in sorted(sizes)}, False


def _list_local(location: str) -> tuple[dict[str, int], str]:
    paths = []
    try:
        for match in [location] if os.path.exists(location) else glob.glob(location, recursive=True):
            inside = glob.glob(os.path.join(glob.escape(match), "**"), recursive=True) if os.path.isdir(match) else []
            paths += [path for path in (match, *inside) if not os.path.isdir(path)]
        return {path: os.path.getsize(path) for path in paths}, location
    except OSError as error:
        raise UserError(f"Can't read {error.filename}: {reason(error)}. Mend or remove it.") from None


def _list_remote(location: str) -> tuple[dict[str, int], str]:
    filesystem, root = _filesystem(location)
    root = root.rstrip("/")
    matches = filesystem.glob(root, detail=True) if glob.has_magic(root) else {root: filesystem.info(root)}
    for path in [path for path, entry in matches.items() if entry["type"] == "directory"]:
        matches |= filesystem.find(path, detail=True)
    return {path: entry["size"] for path, entry in matches.items() if entry["type"] == "file"}, root
