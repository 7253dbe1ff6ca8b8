"""Lists local and remote files, and reads their bytes with bounded retries."""

import functools
import glob
import os
import posixpath
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO, TypeVar

import fsspec

from isotrain.configs.errors import UserError, reason
from isotrain.data.files.ranges import open_ranges

T = TypeVar("T")

RETRY_DELAYS = (0.25, 1, 2, 4, 8)  # seconds


@dataclass(frozen=True)
class File:
    """A file is a local path or a URL that fsspec knows, with the size that it had when it was listed."""

    url: str
    size: int

    def __str__(self) -> str:
        if self.is_local:
            return self.url
        return self.url.partition("?")[0]  # a query may hold a signature

    @property
    def name(self) -> str:
        return posixpath.basename(str(self))

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    def open(self) -> BinaryIO:
        """Returns a file object. It holds no descriptor or connection, so any number can be open."""
        return open_ranges(self.read, self.size)

    def read(self, start: int, stop: int) -> bytes:
        """Returns exactly these bytes. Each call is a request of its own, so a lost connection costs only a retry."""
        if not self.is_local:
            return _with_retries(self, lambda: _fetch(self, start, stop))
        with open(self.url, "rb", buffering=0) as stream:
            content = os.pread(stream.fileno(), stop - start, start)
            if os.fstat(stream.fileno()).st_size != self.size or len(content) != stop - start:
                raise UserError(f"{self} changed size during the run. Train on files that nothing writes to.")
        return content


_downloaded: dict[File, bytes] = {}  # whole files, from a server that ignores ranges


def _fetch(file: File, start: int, stop: int) -> bytes:
    if file not in _downloaded:
        filesystem, path = _filesystem(file.url)
        content: bytes = filesystem.cat_file(path, start=start, end=stop)
        if len(content) == stop - start:
            return content
        if len(content) != file.size:
            raise OSError(f"received {len(content)} of {stop - start} bytes")
        _downloaded[file] = content
    return _downloaded[file][start:stop]


@functools.lru_cache(maxsize=1024)
def _filesystem(url: str) -> tuple[Any, str]:
    """Returns the fsspec file system for a URL, and the URL's path in it."""
    try:
        filesystem, path = fsspec.core.url_to_fs(url)
    except ImportError as error:
        raise UserError(f"Can't read {url}: {reason(error)}.") from None
    except ValueError as error:
        raise UserError(f"Can't read {url}: {reason(error)}. Use a path, or hf://, s3:// or https://.") from None
    return filesystem, path


def _with_retries(what: object, request: Callable[[], T]) -> T:
    """Makes a request, and repeats it after each of the delays if another try could help. Errors name `what`."""
    delays = list(RETRY_DELAYS)
    while True:
        try:
            return request()
        except UserError:
            raise
        except Exception as error:  # each backend has its own family of network errors
            problem, is_permanent = _diagnose(error)
            if is_permanent:
                raise UserError(f"Can't read {what}: {problem}. Check the address and your credentials.") from error
            if not delays:
                raise UserError(f"Can't read {what}: {problem}. Check the connection; retries didn't help.") from error
            time.sleep(delays.pop(0))


def _diagnose(error: Exception) -> tuple[str, bool]:
    """Returns what went wrong with a request, and whether it would go wrong every time."""
    cause = error.__cause__ or error
    response = getattr(cause, "response", None)
    status = getattr(cause, "status", None) or getattr(response, "status_code", 0)
    # fsspec's HTTP backend reports any failure as a missing file, with the real cause attached.
    is_missing = isinstance(error, FileNotFoundError) and status < 500 and not hasattr(cause, "os_error")
    if is_missing and status in (0, 404):
        return "not found", True
    return reason(cause), is_missing or isinstance(error, PermissionError) or status in (401, 403, 404)


def list_files(location: str) -> tuple[dict[str, File], bool]:
    """Returns the files at a path, folder, glob or URL, and whether it named a single file.

    The files are keyed and sorted by their path below the location.
    """
    if location.startswith(("http://", "https://")):  # these have no folders, and `?` is no wildcard
        file = _http_file(location)
        return {file.name: file}, True
    if "://" in location:
        files, root = _with_retries(location, lambda: _list_remote(location))
    else:
        files, root = _list_local(location), location

    if list(files) == [root]:
        return {posixpath.basename(root): files[root]}, True
    if glob.has_magic(root) and not all(path.startswith(root) for path in files):
        before_wildcard = re.split(r"[*?\[]", root)[0]
        root = posixpath.dirname(before_wildcard)
    return {path.removeprefix(root).lstrip("/"): files[path] for path in sorted(files)}, False


def _http_file(url: str) -> File:
    shown = File(url, 0)  # prints without the URL's query
    size = _with_retries(shown, lambda: _filesystem(url)[0].info(url)["size"])
    if size is None:
        raise UserError(f"The server gives no size for {shown}, so it can't be streamed. Download it first.")
    return File(url, size)


def _list_local(location: str) -> dict[str, File]:
    """Returns the files that a local path or glob matches, and those inside the folders that it matches."""
    matches = [location]
    if not os.path.exists(location):
        matches = glob.glob(location, recursive=True)
    files = {}
    try:
        for match in matches:
            paths = [match]
            if os.path.isdir(match):
                paths = glob.glob(os.path.join(glob.escape(match), "**"), recursive=True)
            for path in paths:
                if not os.path.isdir(path):
                    files[path] = File(path, os.path.getsize(path))
    except OSError as error:
        raise UserError(f"Can't read {error.filename}: {reason(error)}. Mend or remove it.") from None
    return files


def _list_remote(location: str) -> tuple[dict[str, File], str]:
    """Does the same for a URL, and also returns the URL's own path in its file system."""
    filesystem, root = _filesystem(location)
    root = root.rstrip("/")
    entries = filesystem.glob(root, detail=True) if glob.has_magic(root) else {root: filesystem.info(root)}
    for path, entry in list(entries.items()):
        if entry["type"] == "directory":
            entries |= filesystem.find(path, detail=True)

    files = {}
    for path, entry in entries.items():
        if entry["type"] == "file":
            files[path] = File(filesystem.unstrip_protocol(path), entry["size"])
    return files, root
