"""Messages for the user: plain lines, with nothing in them that could steer a terminal."""

import logging
import os
import sys
from contextlib import suppress
from typing import TextIO

from isotrain.configs.errors import printable


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno >= logging.WARNING else "") + printable(record.getMessage())


class _Handler(logging.StreamHandler[TextIO]):
    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), BrokenPipeError):
            return super().handleError(record)
        with suppress(OSError):  # Ctrl-C ends a `| tee` at once, while the run still has its last words to say
            os.dup2(sys.stderr.fileno(), self.stream.fileno())
            self.flush()


def start_logging(stream: TextIO, speaks: bool = True) -> None:
    """In a job, one rank speaks for all."""
    handler = _Handler(stream)
    handler.setFormatter(_Formatter())
    logger = logging.getLogger("isotrain")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO if speaks else logging.ERROR)
