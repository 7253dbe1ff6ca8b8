"""Prints messages for the user as plain lines, with nothing in them that could steer a terminal, and no secret."""

import logging
import os
import sys
import threading
import traceback
from contextlib import suppress
from types import TracebackType
from typing import TextIO

from isotrain.common.errors import printable
from isotrain.common.secrets import redact


class _Formatter(logging.Formatter):
    """Marks warnings, and spells out control characters."""

    def format(self, record: logging.LogRecord) -> str:
        message = printable(redact(record.getMessage()))
        if record.levelno >= logging.WARNING:
            return f"warning: {message}"
        return message


class _Handler(logging.StreamHandler[TextIO]):
    """Goes on in stderr when the stream's reader has gone."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), BrokenPipeError):
            return super().handleError(record)
        with suppress(OSError):  # Ctrl-C ends a `| tee` at once, while the run still has its last words to say
            os.dup2(sys.stderr.fileno(), self.stream.fileno())
            self.flush()


def _print_traceback(kind: type[BaseException], error: BaseException | None, stack: TracebackType | None) -> None:
    """Libraries quote the URL of a request that failed, signature and all."""
    print(redact("".join(traceback.format_exception(kind, error, stack))), end="", file=sys.stderr, flush=True)


def _print_thread_traceback(failure: threading.ExceptHookArgs) -> None:
    if failure.exc_type is not SystemExit:
        _print_traceback(failure.exc_type, failure.exc_value, failure.exc_traceback)


def start_logging(stream: TextIO, speaks: bool = True) -> None:
    """Sends isotrain's log to `stream`. In a job, one rank `speaks` for all, and the others log only errors."""
    handler = _Handler(stream)
    handler.setFormatter(_Formatter())
    logger = logging.getLogger("isotrain")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO if speaks else logging.ERROR)
    if sys.excepthook is sys.__excepthook__:  # a script's own hook stays
        sys.excepthook = _print_traceback
    if threading.excepthook is threading.__excepthook__:
        threading.excepthook = _print_thread_traceback
