"""Repeats a failed request a few times, and waits out a server's rate limit."""

import functools
import logging
import random
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from huggingface_hub import get_session

from isotrain.common.errors import UserError, reason

log = logging.getLogger(__name__)

T = TypeVar("T")

RETRY_DELAYS = (0.25, 1, 2, 4, 8)  # seconds
_MOST_MINUTES = 15  # for a rate limit: three of the hub's windows, and half of the time that ranks wait for each other
_LASTING = {401: "access is refused", 403: "access is refused", 404: "not found", 416: "it was cut or replaced"}


def with_retries(what: object, request: Callable[[], T], rounds: int = 1) -> T:
    """Makes a request, and repeats it after each of the delays if another try could help. Errors name `what`."""
    delays = list(RETRY_DELAYS) * rounds
    while True:
        try:
            return wait_out_rate_limit(what, request)
        except UserError:
            raise
        except Exception as error:  # each backend has its own family of network errors
            # The library's error isn't chained, since it may quote a URL's signature.
            if problem := _lasting_problem(error):
                raise UserError(f"Can't read {what}: {problem}. Check the address and your credentials.") from None
            if not delays:
                cause = reason(error.__cause__ or error)
                raise UserError(f"Can't read {what}: {cause}, and retries didn't help.") from None
            time.sleep(delays.pop(0))


def _lasting_problem(error: Exception) -> str | None:
    """Returns what is wrong with a request that would fail every time."""
    status, _ = _response_of(error)
    # fsspec's HTTP backend reports any failure as a missing file, with the real cause attached.
    if isinstance(error, FileNotFoundError) and status < 500 and not hasattr(error.__cause__, "os_error"):
        return _LASTING.get(status or 404, f"status {status}")
    if status:
        return _LASTING.get(status)
    return reason(error) if isinstance(error, PermissionError | ImportError) else None


def wait_out_rate_limit(what: object, request: Callable[[], T]) -> T:
    """Repeats a request for as long as the server answers 429, up to a bound."""
    waited = 0.0
    while True:
        try:
            return request()
        except Exception as error:
            status, headers = _response_of(error)
            if status != 429:
                raise
        asked = re.fullmatch(r"(\d+)", headers.get("Retry-After", ""))
        asked = asked or re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))  # the hub's header
        seconds = (int(asked[1]) if asked else 0) or min(waited + 0.25, 60)  # or else the wait doubles
        if waited + seconds > _MOST_MINUTES * 60:
            raise UserError(
                f"Can't read {what}: the server's rate limit lasts over {_MOST_MINUTES} minutes. "
                "On the Hugging Face hub, `hf auth login` or HF_TOKEN raises it."
            )
        _notice(period=time.monotonic() // (_MOST_MINUTES * 60))
        time.sleep(seconds * random.SystemRandom().uniform(1, 1.1))  # so that the ranks don't all return at once
        waited += seconds


@functools.cache
def _notice(period: float) -> None:
    """Says why nothing happens, once for all the requests that are held up in a period."""
    log.warning(f"A server limits the rate of requests. Waiting for up to {_MOST_MINUTES} minutes.")


def _response_of(error: BaseException | None) -> tuple[int, Any]:
    """Returns the status and the headers of the response behind an error, or 0 and none if there was no response."""
    while error is not None:
        response = getattr(error, "response", None)
        if hasattr(response, "status_code"):  # the hub's client
            return response.status_code, response.headers  # type: ignore[union-attr]
        status = getattr(error, "status", None) or getattr(error, "code", None)  # aiohttp, or gcsfs
        if isinstance(status, int):
            return status, getattr(error, "headers", None) or {}
        error = error.__cause__
    return 0, {}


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
