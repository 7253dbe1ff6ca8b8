"""Fetches a range of a file over HTTP or from the hub, and checks from the same response that it is unchanged.

hf:// files are read at one commit. Only resolving and listing call the hub's API, which has the lowest rate limit.
"""

import os
import re
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import IO, Any, NamedTuple
from urllib.parse import quote, unquote

import fsspec
from fsspec.asyn import sync
from huggingface_hub import HfApi, constants, get_session
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from isotrain.common.errors import UserError, writing

# A server that ignores ranges sends whole files. A process keeps the latest ones, in temporary files.
MAX_DOWNLOADED_BYTES = 4 << 30
_MAX_DOWNLOADED_FILES = 256
_BLOCK_BYTES = 1 << 20
PAST_THE_END = 416  # the status for a range that the file doesn't have

_URL = re.compile(
    r"hf://(?:(?P<kind>dataset|model|space|bucket)s/)?(?P<repo>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/convert/[^/]+|refs/pr/\d+|[^/]+))?(?P<path>/.*)?"
)


class Response(NamedTuple):
    """A response whose body is yet to be received."""

    status: int
    headers: Mapping[str, str]
    blocks: Iterator[bytes]


Get = Callable[[dict[str, str]], AbstractContextManager[Response]]  # asks for one file, with these headers


class FileChanged(Exception):
    """A remote file is no longer the one that was listed."""


_downloaded: OrderedDict[Hashable, IO[bytes]] = OrderedDict()  # the least recently read comes first
_lock = threading.Lock()


def fetch_range(key: Hashable, get: Get, start: int, stop: int, size: int, etag: str = "") -> bytes:
    """Returns these bytes of a file, which `key` identifies. It must still have this `size` and `etag`."""
    with _lock:
        if key in _downloaded:
            _downloaded.move_to_end(key)
            return os.pread(_downloaded[key].fileno(), stop - start, start)

    with get({"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}) as response:
        if response.status == PAST_THE_END or _size_of(response) not in (None, size):
            raise FileChanged
        if etag and plain_etag(response.headers.get("ETag", etag)) != etag:
            raise FileChanged
        if response.status == 206 or stop - start == size:
            content = b"".join(response.blocks)
            _check_length(len(content), stop - start)
            return content
        copy = _download(response, size)
    content = os.pread(copy.fileno(), stop - start, start)
    _keep(key, copy)
    return content


def plain_etag(etag: object) -> str:
    """Returns a version tag without the marks that differ between a server's kinds of answer."""
    return str(etag).removeprefix("W/").strip('"')


def _size_of(response: Response) -> int | None:
    """Returns the size of the whole file, if the response tells it."""
    total = response.headers.get("Content-Range", "").rpartition("/")[2]
    if total.isdecimal():
        return int(total)
    length = response.headers.get("Content-Length", "")
    is_encoded = response.headers.get("Content-Encoding", "identity") != "identity"
    if response.status == 200 and length.isdecimal() and not is_encoded:
        return int(length)
    return None


def _check_length(received: int, expected: int) -> None:
    if received != expected:
        raise OSError(f"received {received} of {expected} bytes")


def _download(response: Response, size: int) -> IO[bytes]:
    """Returns a temporary file that holds the response's body."""
    with writing(tempfile.gettempdir()):
        copy = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        for block in response.blocks:
            with writing(tempfile.gettempdir()):
                copy.write(block)
                copy.flush()
        _check_length(copy.tell(), size)
    except BaseException:
        copy.close()
        raise
    return copy


def _keep(key: Hashable, copy: IO[bytes]) -> None:
    """Keeps a downloaded file, however large, and drops the oldest others until the rest are within the bounds."""
    with _lock:
        if key in _downloaded:  # another thread was quicker
            _downloaded.pop(key).close()
        _downloaded[key] = copy
        total = sum(kept.tell() for kept in _downloaded.values())
        while len(_downloaded) > _MAX_DOWNLOADED_FILES or (total > MAX_DOWNLOADED_BYTES and len(_downloaded) > 1):
            _, oldest = _downloaded.popitem(last=False)
            total -= oldest.tell()
            oldest.close()


@contextmanager
def get_url(url: str, headers: dict[str, str]) -> Iterator[Response]:
    """Makes a request with fsspec's session and settings. fsspec's own reads hide the response's headers."""
    filesystem = fsspec.filesystem("http")
    options = filesystem.kwargs | {"headers": filesystem.kwargs.get("headers", {}) | headers}

    async def request() -> Any:
        session = await filesystem.set_session()
        return await session.get(filesystem.encode_url(url), **options)

    async def check() -> None:
        if response.status != PAST_THE_END:
            response.raise_for_status()

    response = sync(filesystem.loop, request)
    try:
        sync(filesystem.loop, check)
        blocks = iter(lambda: sync(filesystem.loop, response.content.read, _BLOCK_BYTES), b"")
        yield Response(response.status, response.headers, blocks)
    finally:
        filesystem.loop.call_soon_threadsafe(response.release)


def _parse(url: str) -> re.Match[str]:
    parts = _URL.fullmatch(url)
    if parts is None:
        raise UserError(f"Can't read {url}: it names no repository. Write hf://datasets/owner/name.")
    return parts


def resolve_commit(url: str) -> str:
    """Returns the commit that a URL's branch or tag is at now. A bucket has no commits, and gives an empty text."""
    parts = _parse(url)
    if parts["kind"] == "bucket":
        return ""
    revision = unquote(parts["revision"] or "main")
    info = HfApi().repo_info(parts["repo"], repo_type=parts["kind"], revision=revision, timeout=60)
    return str(info.sha)


def at_commit(url: str, commit: str) -> str:
    """Returns the URL with the commit in place of its branch or tag."""
    if not commit:
        return url
    parts = _parse(url)
    return f"{url[: parts.end('repo')]}@{commit}{parts['path'] or ''}"


def as_named(url: str, location: str) -> str:
    """Undoes `at_commit`: returns a URL that was found at `location` with that location's branch or tag."""
    repository = location.removesuffix(_parse(location)["path"] or "")
    return repository + (_parse(url)["path"] or "")


@contextmanager
def get_file(url: str, commit: str, headers: dict[str, str]) -> Iterator[Response]:
    """Asks for a file directly. The hub's file system would first call the API, and would read 5 MiB ahead."""
    parts = _parse(url)
    folder = f"{parts['repo']}/resolve/{commit}".rstrip("/")
    if parts["kind"] not in (None, "model"):
        folder = f"{parts['kind']}s/{folder}"
    address = f"{constants.ENDPOINT}/{folder}{quote(parts['path'])}"
    headers = build_hf_headers() | headers
    with get_session().stream("GET", address, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as response:
        if response.status_code != PAST_THE_END:
            hf_raise_for_status(response)
        yield Response(response.status_code, response.headers, response.iter_bytes())


class _RateLimited(Exception):
    def __init__(self, response: Any) -> None:
        super().__init__("too many requests")
        self.response = response


@contextmanager
def raising_rate_limits() -> Iterator[None]:
    """Makes the hub's client raise at a 429, so that the caller waits it out.

    Left alone, some of its calls give up at once, some warn at every try, and some answer from a stale cache.
    """

    def check(response: Any) -> None:
        if response.status_code == 429:
            raise _RateLimited(response)

    hooks = get_session().event_hooks["response"]
    hooks.append(check)
    try:
        yield
    finally:
        hooks.remove(check)
