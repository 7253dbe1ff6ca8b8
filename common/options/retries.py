"""Repeats a failed request a few times, and waits out a server's rate limit."""

import logging
import math
import random
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from huggingface_hub import get_session

from isotrain.common.errors import UserError, reason

log = logging.getLogger(__name__)

T = TypeVar("T")

RETRY_DELAYS = (0.25, 1, 2, 4, 8)  # seconds
MAX_RATE_LIMIT_SECONDS = 15 * 60  # three of the hub's windows, and half of the time that ranks wait for each other
# If the server doesn't say how long to wait, the wait doubles between these.
_FIRST_GUESS_SECONDS = 0.25
_LONGEST_GUESS_SECONDS = 60
_RATE_LIMIT_REMEDY = "On the Hugging Face hub, `hf auth login` or HF_TOKEN raises the limit."

_noticed_at = -math.inf
_notice_lock = threading.Lock()


def with_retries(what: object, request: Callable[[], T], rounds: int = 1) -> T:
    """Makes a request, and repeats it after each of the delays if another try could help. Errors name `what`."""
    delays = list(RETRY_DELAYS) * rounds
    while True:
        try:
            return wait_out_rate_limit(what, request)
        except UserError:
            raise
        except Exception as error:  # each backend has its own family of network errors
            problem, is_permanent = _diagnose(error)
            # The library's error isn't chained, since it may quote a URL's signature.
            if is_permanent:
                raise UserError(f"Can't read {what}: {problem}. Check the address and your credentials.") from None
            if not delays:
                raise UserError(f"Can't read {what}: {problem}. Check the connection; retries didn't help.") from None
            time.sleep(delays.pop(0))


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
        seconds = _asked_wait(headers) or min(waited + _FIRST_GUESS_SECONDS, _LONGEST_GUESS_SECONDS)
        if waited + seconds > MAX_RATE_LIMIT_SECONDS:
            raise UserError(
                f"Can't read {what}: the server's rate limit lasts over {MAX_RATE_LIMIT_SECONDS / 60:g} minutes. "
                f"Run again later, or download it first. {_RATE_LIMIT_REMEDY}"
            )
        _notice(what)
        time.sleep(seconds * random.SystemRandom().uniform(1, 1.1))  # so that the ranks don't all return at once
        waited += seconds


def _notice(what: object) -> None:
    """Says once, for all the requests that one limit holds up, why nothing happens."""
    global _noticed_at
    with _notice_lock:
        if time.monotonic() - _noticed_at < MAX_RATE_LIMIT_SECONDS:
            return
        _noticed_at = time.monotonic()
    log.warning(
        f"The server of {what} limits the rate of requests. Waiting for up to {MAX_RATE_LIMIT_SECONDS / 60:g} minutes. "
        + _RATE_LIMIT_REMEDY
    )


def _asked_wait(headers: Any) -> int:
    """Returns the seconds that the server asks for, in the standard header or in the hub's, or else 0."""
    asked = re.fullmatch(r"(\d+)", headers.get("Retry-After", ""))
    asked = asked or re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))
    return int(asked[1]) if asked else 0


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


def _diagnose(error: Exception) -> tuple[str, bool]:
    """Returns what went wrong with a request, and whether it would go wrong every time."""
    cause = error.__cause__ or error
    status, _ = _response_of(error)
    # fsspec's HTTP backend reports any failure as a missing file, with the real cause attached.
    is_missing = isinstance(error, FileNotFoundError) and status < 500 and not hasattr(cause, "os_error")
    if status == 404 or (is_missing and status == 0):
        return "not found", True
    return reason(cause), is_missing or isinstance(error, PermissionError) or status in (401, 403)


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
