"""Lists and reads the files at a URL: on the hub, over HTTP, or in any store that fsspec knows."""

import functools
import glob
import hashlib
import json
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import fsspec
from huggingface_hub import constants

from isotrain.common.errors import UserError, reason
from isotrain.common.options import web
from isotrain.common.options.retries import with_retries
from isotrain.common.secrets import redact
from isotrain.data.files.container import Outline, Select
from isotrain.data.files.storage import File, traffic
from isotrain.data.options.columnar import Parquet

_WEB = ("http://", "https://")
_HUB = "hf://"
_READ_ROUNDS = 20  # of retries, or five minutes: a file that was listed exists, so a fault is an outage

# The latest downloads are kept, as the kernel does for local files. So training doesn't fetch what start-up has read.
_MAX_RECENT_BYTES = 64 << 20
_MAX_RECENT_RANGES = 512
_recent: OrderedDict[tuple[File, int], bytes] = OrderedDict()  # by file and start, oldest first
_lock = threading.Lock()


class RemoteFile(File):
    is_local = False

    def __str__(self) -> str:
        return str(redact(self.url)).partition("?")[0]  # a query may hold a signature

    def read(self, start: int, stop: int) -> bytes:
        with _lock:
            kept = [(first, content) for (other, first), content in _recent.items() if other == self]
        parts = []
        for first, content in sorted(kept):
            if start < first < stop:
                parts.append(self.download(start, first))
                start = first
            if first <= start < stop:
                parts.append(content[start - first : stop - first])
                start += len(parts[-1])
        if start < stop:
            parts.append(self.download(start, stop))
        return b"".join(parts)

    def download(self, start: int, stop: int) -> bytes:
        """Each call is a request of its own, so a lost connection costs only a retry."""
        content = with_retries(self, lambda: _fetch(self, start, stop), _READ_ROUNDS)
        with _lock:
            traffic.bytes_read += len(content)
            _recent[self, start] = content
            while len(_recent) > _MAX_RECENT_RANGES or sum(map(len, _recent.values())) > _MAX_RECENT_BYTES:
                _recent.popitem(last=False)
        return content


def _fetch(file: File, start: int, stop: int) -> bytes:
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


def list_url(url: str) -> tuple[dict[str, File], str]:
    """Returns the files at a URL by their paths in its file system, and the URL's own path there."""
    if url.startswith(_WEB):  # these have no folders, and `?` is no wildcard
        shown = RemoteFile(url, 0)  # prints without the URL's query
        entry = with_retries(shown, lambda: _filesystem(url)[0].info(url))
        if entry["size"] is None:
            raise UserError(f"The server gives no size for {shown}, so it can't be streamed. Download it first.")
        return {shown.name: RemoteFile(url, entry["size"], _etag_of(entry))}, shown.name
    return with_retries(url, lambda: _list_hub(url) if url.startswith(_HUB) else _list_store(url))


def _list_store(location: str) -> tuple[dict[str, File], str]:
    filesystem, root = _filesystem(location)
    root = root.rstrip("/")
    entries = filesystem.glob(root, detail=True) if glob.has_magic(root) else {root: filesystem.info(root)}
    for path, entry in list(entries.items()):
        if entry["type"] == "directory":
            entries |= filesystem.find(path, detail=True)

    files: dict[str, File] = {}
    for path, entry in entries.items():
        if entry["type"] == "file":
            files[path] = RemoteFile(
                filesystem.unstrip_protocol(path), entry["size"], _etag_of(entry), entry.get("blob_id", "")
            )
    return files, root


def _list_hub(location: str) -> tuple[dict[str, File], str]:
    """Lists a hub repository at the commit that it is at now, so that a push during the run changes nothing."""
    with web.raising_rate_limits():
        commit = web.resolve_commit(location)
        files, root = _list_store(web.at_commit(location, commit))
    for path, file in files.items():
        files[path] = replace(file, url=web.as_named(file.url, location), version=commit)
    return files, root


def cached_outline(file: File, select: Select, read_outline: Callable[[], Outline]) -> Outline:
    """Keeps what is learned of a Parquet file at a commit in the hub's cache, which spares later launches' requests."""
    if not (file.url.startswith(_HUB) and file.version):
        return read_outline()
    name = hashlib.sha256(f"{file.url} {file.version} {file.size}".encode()).hexdigest()
    note = Path(constants.HF_ASSETS_CACHE, "isotrain", "parquet-1", f"{name}.json")
    with suppress(OSError, ValueError):  # there is none, or another rank is just writing it
        names, footer_bytes, sizes, digest = json.loads(note.read_bytes())
        return Outline(Parquet(file, select, (names, footer_bytes)), dict(sizes), bytes.fromhex(digest))

    container, sizes, digest = outline = read_outline()
    if isinstance(container, Parquet):
        with suppress(OSError):  # the cache may be read-only
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(json.dumps([container.names, container.footer_bytes, list(sizes.items()), digest.hex()]))
    return outline


def fingerprint_remote(files: Iterable[File]) -> dict[str, str]:
    """Each server has its own ids of content, so their hash is under a name that only the same URLs give."""
    remote = {str(file): file.blob_id or file.version for file in files if not file.is_local}
    urls, ids = (hashlib.sha256(repr(list(part)).encode()).hexdigest() for part in (remote, remote.values()))
    return {f"remote/{urls}": ids}
