"""Lists local and remote files, reads their bytes with bounded retries, and takes checksums of local ones."""

import functools
import glob
import math
import os
import posixpath
import re
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO

import fsspec

from isotrain.common.errors import UserError, reason
from isotrain.common.options import web
from isotrain.common.options.retries import with_retries
from isotrain.common.secrets import redact
from isotrain.data.files.ranges import open_ranges

_WEB = ("http://", "https://")
_HUB = "hf://"
_READ_ROUNDS = 20  # of retries, or five minutes: a file that was listed exists, so a fault is an outage

_MOST_BYTES = 4 << 30  # that start-up reads in full
_SAMPLED_BYTES = 64 << 20  # of more than that
_PIECE_BYTES = 64 << 10

Span = tuple[str, int, int]  # a file, and the start and the end of some of its bytes


@dataclass(frozen=True, repr=False)
class File:
    """A file is a local path or a URL that fsspec knows, as it was when it was listed. Any process can read it."""

    url: str
    size: int
    version: str = ""  # the commit for a file on the hub, or else the server's ETag, if it gives one
    blob_id: str = ""  # on the hub, a hash of its content
    partition: tuple[tuple[str, Any], ...] = field(default=(), compare=False)  # the columns that its folders name

    def __repr__(self) -> str:
        return f"File({str(self)!r}, {self.size})"

    def __str__(self) -> str:
        if self.is_local:
            return self.url
        return str(redact(self.url)).partition("?")[0]  # a query may hold a signature

    @property
    def name(self) -> str:
        return posixpath.basename(str(self))

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    def open(self) -> BinaryIO:
        """Returns a file object. It holds no descriptor or connection, so any number can be open."""
        return open_ranges(self)

    def read(self, start: int, stop: int) -> bytes:
        """Returns exactly these bytes. Each call is a request of its own, so a lost connection costs only a retry."""
        if not self.is_local:
            return with_retries(self, lambda: _fetch(self, start, stop), _READ_ROUNDS)
        with open(self.url, "rb", buffering=0) as stream:
            content = os.pread(stream.fileno(), stop - start, start)
            if os.fstat(stream.fileno()).st_size != self.size or len(content) != stop - start:
                raise UserError(
                    f"{self} changed size, or differs between nodes. Train on files that nothing writes to."
                )
        return content


def _fetch(file: File, start: int, stop: int) -> bytes:
    if start == stop:
        return b""
    try:
        if file.url.startswith(_HUB):
            get = functools.partial(web.get_file, file.url, file.version)
            return web.fetch_range(file, get, start, stop, file.size)
        if file.url.startswith(_WEB):
            get = functools.partial(web.get_url, file.url)
            return web.fetch_range(file, get, start, stop, file.size, etag=file.version)
        return _fetch_object(file, start, stop)
    except web.FileChanged:
        raise UserError(f"{file} was cut or replaced during the run. Train on files that nothing writes to.") from None


def _fetch_object(file: File, start: int, stop: int) -> bytes:
    """Reads from a store such as S3. fsspec doesn't say which version it read, so that is asked afterwards."""
    filesystem, path = _filesystem(file.url)
    try:
        content: bytes = filesystem.cat_file(path, start=start, end=stop)
    finally:  # a range past the end of a file that was cut fails, and this tells why
        filesystem.invalidate_cache(path)
        entry = filesystem.info(path)
        etag = _etag_of(entry)
        if entry["size"] != file.size or (etag and file.version and etag != file.version):
            raise web.FileChanged
    if len(content) != stop - start:
        raise OSError(f"received {len(content)} of {stop - start} bytes")
    return content


def _etag_of(entry: dict[str, Any]) -> str:
    return web.plain_etag(entry.get("ETag") or entry.get("etag") or "")


def _filesystem(url: str) -> tuple[Any, str]:
    """Returns the fsspec file system for a URL, and the URL's path in it."""
    try:
        filesystem, path = fsspec.core.url_to_fs(url)
    except ImportError as error:
        raise UserError(f"Can't read {url}: {reason(error)}.") from None
    except ValueError as error:
        raise UserError(f"Can't read {url}: {reason(error)}. Use a path, or hf://, s3:// or https://.") from None
    return filesystem, path


def list_files(location: str) -> tuple[dict[str, File], bool]:
    """Returns the files at a path, folder, glob or URL, and whether it named a single file.

    The files are keyed and sorted by their path below the location.
    """
    if location.startswith(_WEB):  # these have no folders, and `?` is no wildcard
        file = _http_file(location)
        return {file.name: file}, True
    if location.startswith(_HUB):
        files, root = with_retries(location, lambda: _list_hub(location))
    elif "://" in location:
        files, root = with_retries(location, lambda: _list_remote(location))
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
    entry = with_retries(shown, lambda: _filesystem(url)[0].info(url))
    if entry["size"] is None:
        raise UserError(f"The server gives no size for {shown}, so it can't be streamed. Download it first.")
    return File(url, entry["size"], _etag_of(entry))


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
            files[path] = File(
                filesystem.unstrip_protocol(path), entry["size"], _etag_of(entry), entry.get("blob_id", "")
            )
    return files, root


def _list_hub(location: str) -> tuple[dict[str, File], str]:
    """Lists a hub repository at the commit that it is at now, so that a push during the run changes nothing."""
    with web.raising_rate_limits():
        commit = web.resolve_commit(location)
        files, root = _list_remote(web.at_commit(location, commit))
    for path, file in files.items():
        files[path] = replace(file, url=web.as_named(file.url, location), version=commit)
    return files, root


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
