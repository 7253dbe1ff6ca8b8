"""Lists and reads the files at a URL: on the hub, over HTTP, or in any store that fsspec knows.

Each read checks that the file is still the one that was listed. hf:// files are read at one commit, and only listing
them calls the hub's API, which has the lowest rate limit.
"""

import glob
import hashlib
import json
import os
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import fsspec
from huggingface_hub import HfApi, HfUri, constants, get_session, hf_hub_url, parse_hf_uri
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from isotrain.common.errors import UserError, reason, writing
from isotrain.common.options.retries import raising_rate_limits, with_retries
from isotrain.common.secrets import redact
from isotrain.data.files.container import Select
from isotrain.data.files.manifest import Outline
from isotrain.data.files.storage import File, traffic
from isotrain.data.options.columnar import Parquet

_WEB = ("http://", "https://")
_READ_ROUNDS = 20  # of retries, or five minutes: a file that was listed exists, so a fault is an outage

# The latest downloads are kept, as the kernel does for local files. So training doesn't fetch what start-up has read.
_MAX_RECENT_BYTES = 64 << 20
_MAX_RECENT_RANGES = 512
_recent: OrderedDict[tuple[File, int], bytes] = OrderedDict()  # by file and start, oldest first
# A server that ignores ranges sends whole files. The latest of those are kept too, in temporary files.
MAX_COPIED_BYTES = 4 << 30
_MAX_COPIES = 256
_copies: OrderedDict[File, IO[bytes]] = OrderedDict()  # the least recently read comes first
_lock = threading.Lock()


@dataclass(frozen=True, repr=False)
class RemoteFile(File):
    hub_address: str = ""  # where the hub serves it at its commit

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
        fetch = self._fetch_range if self.hub_address or self.url.startswith(_WEB) else self._fetch_object
        content = with_retries(self, lambda: fetch(start, stop), _READ_ROUNDS)
        with _lock:
            traffic.bytes_read += len(content)
            _recent[self, start] = content
            while len(_recent) > _MAX_RECENT_RANGES or sum(map(len, _recent.values())) > _MAX_RECENT_BYTES:
                _recent.popitem(last=False)
        return content

    def _fetch_object(self, start: int, stop: int) -> bytes:
        """Reads from a store such as S3. fsspec doesn't say which version it read, so that is asked afterwards."""
        filesystem, path = fsspec.url_to_fs(self.url)
        try:
            content: bytes = filesystem.cat_file(path, start=start, end=stop)
        finally:  # a range past the end of a file that was cut fails, and this tells why
            filesystem.invalidate_cache(path)
            entry = filesystem.info(path)
            self._check_unchanged(entry["size"], _etag_of(entry))
        _check_length(len(content), stop - start)
        return content

    def _fetch_range(self, start: int, stop: int) -> bytes:
        with _lock:
            if self in _copies:
                _copies.move_to_end(self)
                return os.pread(_copies[self].fileno(), stop - start, start)

        asked = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with self._get(asked) as (status, headers, blocks):
            size = headers.get("Content-Range", "").rpartition("/")[2]
            if status == 200 and headers.get("Content-Encoding", "identity") == "identity":
                size = headers.get("Content-Length", "")
            self._check_unchanged(int(size) if size.isdecimal() else self.size, _etag_of(headers))
            if status == 206 or stop - start == self.size:
                content = b"".join(blocks)
                _check_length(len(content), stop - start)
                return content
            copy = _copy(blocks)
        _check_length(copy.tell(), self.size)
        with _lock:
            _copies[self] = copy
            while len(_copies) > _MAX_COPIES or (len(_copies) > 1 and sum(x.size for x in _copies) > MAX_COPIED_BYTES):
                _copies.popitem(last=False)[1].close()
            return os.pread(copy.fileno(), stop - start, start)

    @contextmanager
    def _get(self, headers: dict[str, str]) -> Iterator[tuple[int, Mapping[str, str], Iterator[bytes]]]:
        """Gives a response's status, headers and body. `HfFileSystem` would call the API on every rank."""
        if self.hub_address:
            headers, timeout = build_hf_headers() | headers, constants.HF_HUB_DOWNLOAD_TIMEOUT
            with get_session().stream("GET", self.hub_address, headers=headers, timeout=timeout) as response:
                hf_raise_for_status(response)
                yield response.status_code, response.headers, response.iter_bytes()
        else:
            web = fsspec.filesystem("http")
            headers = web.kwargs.get("headers", {}) | headers
            with web.open(self.url, block_size=0, size=self.size, headers=headers) as stream:
                yield stream.r.status, stream.r.headers, iter(lambda: stream.read(1 << 20), b"")

    def _check_unchanged(self, size: int, etag: str) -> None:
        if size != self.size or (etag and self.version and not self.hub_address and etag != self.version):
            raise UserError(f"{self} was cut or replaced during the run. Train on files that nothing writes to.")


def _copy(blocks: Iterator[bytes]) -> IO[bytes]:
    """A failure to write is final, and one to receive a block may be tried again."""
    with writing(tempfile.gettempdir()):
        copy = tempfile.TemporaryFile()  # noqa: SIM115
    for block in blocks:
        with writing(tempfile.gettempdir()):
            copy.write(block)
            copy.flush()
    return copy


def _check_length(received: int, expected: int) -> None:
    if received != expected:
        raise OSError(f"received {received} of {expected} bytes")


def _etag_of(entry: Mapping[str, Any]) -> str:
    """Returns a version tag without the marks that differ between a server's kinds of answer."""
    return str(entry.get("ETag") or entry.get("etag") or "").removeprefix("W/").strip('"')


def list_url(url: str) -> tuple[dict[str, File], str]:
    """Returns the files at a URL by their paths in its file system, and the URL's own path there."""
    if url.startswith(_WEB):  # these have no folders, and `?` is no wildcard
        shown = RemoteFile(url, 0)  # prints without the URL's query
        entry = with_retries(shown, lambda: fsspec.filesystem("http").info(url))
        if entry["size"] is None:
            raise UserError(f"The server gives no size for {shown}, so it can't be streamed. Download it first.")
        return {shown.name: RemoteFile(url, entry["size"], _etag_of(entry))}, shown.name
    try:
        fsspec.url_to_fs(url)
        uri = parse_hf_uri(url) if url.startswith("hf://") else None
    except (ImportError, ValueError) as error:
        raise UserError(f"Can't read {url}: {reason(error)}.") from None
    return with_retries(url, lambda: _list_hub(url, uri) if uri and uri.is_repo else _list_store(url))


def _list_store(url: str) -> tuple[dict[str, File], str]:
    filesystem, root = fsspec.url_to_fs(url)
    root = root.rstrip("/")
    entries = filesystem.glob(root, detail=True) if glob.has_magic(root) else {root: filesystem.info(root)}
    for path, entry in list(entries.items()):
        if entry["type"] == "directory":
            entries |= filesystem.find(path, detail=True)
    return {
        path: RemoteFile(filesystem.unstrip_protocol(path), entry["size"], _etag_of(entry), entry.get("blob_id", ""))
        for path, entry in entries.items()
        if entry["type"] == "file"
    }, root


def _list_hub(url: str, uri: HfUri) -> tuple[dict[str, File], str]:
    """Lists a hub repository at the commit that it is at now, so that a push during the run changes nothing."""
    kind = "" if uri.type == "model" else f"{uri.type}s/"
    with raising_rate_limits():
        commit = str(HfApi().repo_info(uri.id, repo_type=uri.type, revision=uri.revision, timeout=60).sha)
        files, root = _list_store(f"hf://{kind}{uri.id}@{commit}/{uri.path_in_repo}")
    as_named = url.rstrip("/").removesuffix(uri.path_in_repo).rstrip("/")  # the repository with its branch or tag
    for path, file in files.items():
        inside = path.partition(f"@{commit}/")[2]
        address = hf_hub_url(uri.id, inside, repo_type=uri.type, revision=commit)
        files[path] = RemoteFile(f"{as_named}/{inside}", file.size, commit, file.blob_id, hub_address=address)
    return files, root


def cached_outline(file: File, select: Select, read_outline: Callable[[], Outline]) -> Outline:
    """Keeps what is learned of a Parquet file at a commit in the hub's cache, which spares later launches' requests."""
    if not (isinstance(file, RemoteFile) and file.hub_address):
        return read_outline()
    name = hashlib.sha256(f"{file.url} {file.version} {file.size}".encode()).hexdigest()
    note = Path(constants.HF_ASSETS_CACHE, "isotrain", "parquet-1", f"{name}.json")
    with suppress(OSError, ValueError):  # there is none, or another rank is just writing it
        names, footer_bytes, sizes, digest = json.loads(note.read_bytes())
        return Parquet(file, select, (names, footer_bytes)), dict(sizes), bytes.fromhex(digest)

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
