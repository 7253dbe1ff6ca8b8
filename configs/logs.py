"""Prints messages for the user as plain lines, with nothing in them that could steer a terminal."""

import logging
import os
import sys
from contextlib import suppress
from typing import TextIO

from isotrain.configs.errors import printable


class _Formatter(logging.Formatter):
    """Marks warnings, and spells out control characters."""

    def format(self, record: logging.LogRecord) -> str:
        message = printable(record.getMessage())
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


def start_logging(stream: TextIO, speaks: bool = True) -> None:
    """Sends isotrain's log to `stream`. In a job, one rank `speaks` for all, and the others log only errors."""
    handler = _Handler(stream)
    handler.setFormatter(_Formatter())
    logger = logging.getLogger("isotrain")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO if speaks else logging.ERROR)
