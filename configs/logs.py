"""Messages for the user: plain lines, with nothing in them that could steer a terminal."""

import logging
from typing import TextIO

from isotrain.configs.errors import printable


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno >= logging.WARNING else "") + printable(record.getMessage())


def start_logging(stream: TextIO, speaks: bool = True) -> None:
    """In a job, one rank speaks for all."""
    handler = logging.StreamHandler(stream)
    handler.setFormatter(_Formatter())
    logger = logging.getLogger("isotrain")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO if speaks else logging.ERROR)
