"""Lists and reads the files at a URL: on the hub, over HTTP, or in any store that fsspec knows.

Each read checks that the file is still the one that was listed. hf:// files are read at one commit, and only listing
them calls the hub's API, which has the lowest rate limit.
"""

import glob
import hashlib
import json
import os
import re
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote, unquote

import fsspec
from fsspec.asyn import sync
from huggingface_hub import HfApi, constants, get_session
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from isotrain.common.errors import UserError, reason, writing
from isotrain.common.options.retries import raising_rate_limits, with_retries
from isotrain.common.secrets import redact
from isotrain.data.files.container import Outline, Select
from isotrain.data.files.storage import File, traffic
from isotrain.data.options.columnar import Parquet

_WEB = ("http://", "https://")
_HUB = "hf://"
_HUB_URL = re.compile(
    r"hf://(?:(?P<kind>dataset|model|space|bucket)s/)?(?P<repo>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/convert/[^/]+|refs/pr/\d+|[^/]+))?(?P<path>/.*)?"
)
_READ_ROUNDS = 20  # of retries, or five minutes: a file that was listed exists, so a fault is an outage
_PAST_THE_END = 416  # the status for a range that the file doesn't have

_Response = tuple[int, Mapping[str, str], Iterator[bytes]]  # its status, its headers, and the blocks of its body

# The latest downloads are kept, as the kernel does for local files. So training doesn't fetch what start-up has read.
_MAX_RECENT_BYTES = 64 << 20
_MAX_RECENT_RANGES = 512
_recent: OrderedDict[tuple[File, int], bytes] = OrderedDict()  # by file and start, oldest first
# A server that ignores ranges sends whole files. The latest of those are kept too, in temporary files.
MAX_COPIED_BYTES = 4 << 30
_MAX_COPIES = 256
_copies: OrderedDict[File, IO[bytes]] = OrderedDict()  # the least recently read comes first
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
        fetch = _fetch_range if self.url.startswith((_HUB, *_WEB)) else _fetch_object
        content = with_retries(self, lambda: fetch(self, start, stop), _READ_ROUNDS)
        with _lock:
            traffic.bytes_read += len(content)
            _recent[self, start] = content
            while len(_recent) > _MAX_RECENT_RANGES or sum(map(len, _recent.values())) > _MAX_RECENT_BYTES:
                _recent.popitem(last=False)
        return content


def _fetch_object(file: File, start: int, stop: int) -> bytes:
    """Reads from a store such as S3. fsspec doesn't say which version it read, so that is asked afterwards."""
    filesystem, path = _filesystem(file.url)
    try:
        content: bytes = filesystem.cat_file(path, start=start, end=stop)
    finally:  # a range past the end of a file that was cut fails, and this tells why
        filesystem.invalidate_cache(path)
        entry = filesystem.info(path)
        _check_unchanged(file, entry["size"], _etag_of(entry))
    _check_length(len(content), stop - start)
    return content


def _fetch_range(file: File, start: int, stop: int) -> bytes:
    with _lock:
        if file in _copies:
            _copies.move_to_end(file)
            return os.pread(_copies[file].fileno(), stop - start, start)

    is_on_hub = file.url.startswith(_HUB)
    get = _get_from_hub if is_on_hub else _get_from_web
    with get(file, {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}) as (status, headers, blocks):
        size = headers.get("Content-Range", "").rpartition("/")[2]
        if status == 200 and headers.get("Content-Encoding", "identity") == "identity":
            size = headers.get("Content-Length", "")
        if status == _PAST_THE_END:
            size = "0"
        _check_unchanged(file, int(size) if size.isdecimal() else file.size, "" if is_on_hub else _etag_of(headers))
        if status == 206 or stop - start == file.size:
            content = b"".join(blocks)
            _check_length(len(content), stop - start)
            return content
        copy = _copy(blocks)
    _check_length(copy.tell(), file.size)
    with _lock:
        _copies[file] = copy
        while len(_copies) > _MAX_COPIES or (len(_copies) > 1 and sum(x.size for x in _copies) > MAX_COPIED_BYTES):
            _copies.popitem(last=False)[1].close()
        return os.pread(copy.fileno(), stop - start, start)


def _copy(blocks: Iterator[bytes]) -> IO[bytes]:
    """A failure to write is final, and one to receive a block may be tried again."""
    with writing(tempfile.gettempdir()):
        copy = tempfile.TemporaryFile()  # noqa: SIM115
    for block in blocks:
        with writing(tempfile.gettempdir()):
            copy.write(block)
            copy.flush()
    return copy


def _check_unchanged(file: File, size: int, etag: str) -> None:
    if size != file.size or (etag and file.version and etag != file.version):
        raise UserError(f"{file} was cut or replaced during the run. Train on files that nothing writes to.")


def _check_length(received: int, expected: int) -> None:
    if received != expected:
        raise OSError(f"received {received} of {expected} bytes")


def _etag_of(entry: Mapping[str, Any]) -> str:
    """Returns a version tag without the marks that differ between a server's kinds of answer."""
    return str(entry.get("ETag") or entry.get("etag") or "").removeprefix("W/").strip('"')


@contextmanager
def _get_from_web(file: File, headers: dict[str, str]) -> Iterator[_Response]:
    """Makes a request with fsspec's session and settings. fsspec's own reads hide the response's headers."""
    filesystem = fsspec.filesystem("http")
    options = filesystem.kwargs | {"headers": filesystem.kwargs.get("headers", {}) | headers}

    async def request() -> Any:
        session = await filesystem.set_session()
        return await session.get(filesystem.encode_url(file.url), **options)

    async def check() -> None:
        if response.status != _PAST_THE_END:
            response.raise_for_status()

    response = sync(filesystem.loop, request)
    try:
        sync(filesystem.loop, check)
        blocks = iter(lambda: sync(filesystem.loop, response.content.read, 1 << 20), b"")
        yield response.status, response.headers, blocks
    finally:
        filesystem.loop.call_soon_threadsafe(response.release)


@contextmanager
def _get_from_hub(file: File, headers: dict[str, str]) -> Iterator[_Response]:
    """Asks for a file directly. The hub's file system would first call the API, and would read 5 MiB ahead."""
    parts = _parse_hub_url(file.url)
    folder = f"{parts['repo']}/resolve/{file.version}".rstrip("/")
    if parts["kind"] not in (None, "model"):
        folder = f"{parts['kind']}s/{folder}"
    address = f"{constants.ENDPOINT}/{folder}{quote(parts['path'])}"
    headers = build_hf_headers() | headers
    with get_session().stream("GET", address, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as response:
        if response.status_code != _PAST_THE_END:
            hf_raise_for_status(response)
        yield response.status_code, response.headers, response.iter_bytes()


def _parse_hub_url(url: str) -> re.Match[str]:
    parts = _HUB_URL.fullmatch(url)
    if parts is None:
        raise UserError(f"Can't read {url}: it names no repository. Write hf://datasets/owner/name.")
    return parts


def _filesystem(url: str) -> Any:
    """Returns the fsspec file system for a URL, and the URL's path in it."""
    try:
        return fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise UserError(f"Can't read {url}: {reason(error)}.") from None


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


def _list_hub(url: str) -> tuple[dict[str, File], str]:
    """Lists a hub repository at the commit that it is at now, so that a push during the run changes nothing."""
    parts = _parse_hub_url(url)
    commit, pinned = "", url  # a bucket has no commits
    with raising_rate_limits():
        if parts["kind"] != "bucket":
            revision = unquote(parts["revision"] or "main")
            commit = str(HfApi().repo_info(parts["repo"], repo_type=parts["kind"], revision=revision, timeout=60).sha)
            pinned = f"{url[: parts.end('repo')]}@{commit}{parts['path'] or ''}"
        files, root = _list_store(pinned)
    as_named = url.removesuffix(parts["path"] or "")  # the repository with its branch or tag
    for path, file in files.items():
        files[path] = replace(file, url=as_named + _parse_hub_url(file.url)["path"], version=commit)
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
