"""Reads hf:// files at one commit. Only resolving and listing call the hub's API, which has the lowest rate limit."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, unquote

from huggingface_hub import HfApi, constants, get_session
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from isotrain.configs.errors import UserError
from isotrain.data.files.web import PAST_THE_END, Response

_URL = re.compile(
    r"hf://(?:(?P<kind>dataset|model|space|bucket)s/)?(?P<repo>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/convert/[^/]+|refs/pr/\d+|[^/]+))?(?P<path>/.*)?"
)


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
