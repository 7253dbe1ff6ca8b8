"""Words what a user is told: the one error type for mistakes, and the log. Neither shows a secret."""

import difflib
import importlib
import logging
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any, Self, TextIO

from isotrain.common.secrets import redact

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_CLOSE = 0.75  # the share of letters that two spellings have in common, as when two of four are swapped
_MOST_HINTS = 3
_MOST_SHOWN = 30
_SCHEME = re.compile(r"\s*([A-Za-z][\w+.:-]+):/")  # one slash, since `Path` drops the second


class UserError(Exception):
    """Reports what the user can mend, with a message for each mistake: the key, or the file and row, and the cause."""

    def __str__(self) -> str:
        if len(self.args) < 2:
            return str(redact(super().__str__()))
        shown = "".join(f"\n  - {redact(message)}" for message in self.args[:_MOST_SHOWN])
        return f"There are {len(self.args)} mistakes to mend:{shown}"


class RowError(UserError):
    """One row of data is broken. Whoever knows the file and the row adds them to the message."""


class Misread(RowError):
    """A row's columns may not mean what they would be read as. That holds for its file, so it is never skipped."""


def printable(text: str) -> str:
    """Spells out control characters, so that text from a file can't steer the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def brief(value: object, limit: int = 80) -> str:
    """Returns the value's repr, cut to `limit` characters."""
    text: str = redact(repr(value))  # first, since a URL that is cut may not be recognised
    return text if len(text) <= limit else text[: limit - 3] + "..."


def reason(error: BaseException) -> str:
    """Returns the gist of a library's error, to quote in a message."""
    text = getattr(error, "strerror", None) or str(error)
    lines: list[str] = redact(str(text)).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns " Did you mean ...?" with the known names that are close, or nothing if none is."""
    names = close_names(name, known)
    return f" Did you mean {' or '.join(names)}?" if names else ""


def close_names(name: str, known: Iterable[str]) -> list[str]:
    """Returns the known name that `name` misspells, or else the few that it shortens by leaving words out.

    Only the words that differ are compared. A long shared part would make any two names look alike.
    """
    words = _words(name)
    likeness = {}
    longer = []
    for candidate in known:
        its_words = _words(candidate)
        only_typed = "".join(word for word in words if word not in its_words)
        only_known = "".join(word for word in its_words if word not in words)
        likeness[candidate] = difflib.SequenceMatcher(None, only_typed, only_known).ratio()
        if words and not only_typed:
            longer.append(candidate)
    nearest = max(likeness, key=likeness.__getitem__, default="")
    if likeness.get(nearest, 0) >= _CLOSE:
        return [nearest]
    return longer if len(longer) <= _MOST_HINTS else []


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def import_extra(module: str, key: str, package: str) -> ModuleType:
    """Imports an optional dependency that `key` needs, or says which package to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{key} needs {package}, which failed to import: run `pip install {package}`.") from error


@contextmanager
def writing(path: object) -> Iterator[None]:
    """Turns a failed write into a message that names the place."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Could not write {path}: {reason(error)}.") from error


class Mistakes(list[str]):
    """Collects messages without stopping. As a context manager, it raises them as one error at the end of its block."""

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Notes a `UserError` that ends the block, and goes on after it."""
        try:
            yield
        except UserError as error:
            self.extend(error.args)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, stack: Any) -> None:
        if isinstance(error, UserError):
            self.extend(error.args)
        if self and isinstance(error, UserError | None):
            raise UserError(*dict.fromkeys(self)) from None


def refuse_url(path: str | Path, name: str) -> None:
    """Raises if `path` is a URL, which would pass for a folder named `s3:`. `name` is the key or the argument."""
    if match := _SCHEME.match(str(path)):
        raise UserError(f"{name} must be a path on a local or mounted file system, not a URL ({match[1]}://...).")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        mark = "warning: " if record.levelno >= logging.WARNING else ""
        return mark + printable(redact(record.getMessage()))


class _Handler(logging.StreamHandler[TextIO]):
    """Goes on in stderr when the stream's reader has gone."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), BrokenPipeError):
            return super().handleError(record)
        with suppress(OSError):  # Ctrl-C ends a `| tee` at once, while the run still has its last words to say
            os.dup2(sys.stderr.fileno(), self.stream.fileno())
            self.flush()


class _Transcript(logging.Handler):
    """Holds the log's lines until it is told how to write them."""

    def __init__(self) -> None:
        super().__init__()
        self.waiting: list[str] = []
        self.write: Callable[[str], None] | None = None

    def emit(self, record: logging.LogRecord) -> None:
        self.add(self.format(record))

    def add(self, text: str) -> None:
        self.waiting.append(f"{time.strftime('%F %T')} {text}\n")
        self.flush()

    def flush(self) -> None:
        if self.write:
            lines, self.waiting = self.waiting, []
            self.write("".join(lines))


@contextmanager
def keeping_log(path: Path, is_lost: Callable[[], bool]) -> Iterator[None]:
    """Adds the log so far to a file, then the block's and its error, while the folder is this job's and has room."""

    def write(text: str) -> None:
        with suppress(OSError):
            if not file.closed and not is_lost():
                file.write(text.encode())

    handlers = logging.getLogger("isotrain").handlers
    transcript = next((handler for handler in handlers if isinstance(handler, _Transcript)), _Transcript())
    with open(path, "ab", buffering=0) as file:
        transcript.write = write
        transcript.flush()
        yield
        if isinstance(error := sys.exception(), UserError):
            transcript.add(f"error: {printable(str(error))}")
        elif error:
            transcript.add(printable(redact("".join(traceback.format_exception(error)))))


def _print_traceback(kind: type[BaseException], error: BaseException | None, stack: TracebackType | None) -> None:
    """Libraries quote the URL of a request that failed, signature and all."""
    if kind is not SystemExit:  # which ends a thread quietly
        print(redact("".join(traceback.format_exception(kind, error, stack))), end="", file=sys.stderr, flush=True)


def start_logging(stream: TextIO, speaks: bool = True) -> None:
    """Sends isotrain's log to `stream`. In a job, one rank `speaks` for all, and the others log only errors."""
    logger = logging.getLogger("isotrain")
    logger.handlers = [_Handler(stream), _Transcript()]
    for handler in logger.handlers:
        handler.setFormatter(_Formatter())
    logger.propagate = False
    logger.setLevel(logging.INFO if speaks else logging.ERROR)
    if sys.excepthook is sys.__excepthook__:  # a script's own hook stays
        sys.excepthook = _print_traceback
    if threading.excepthook is threading.__excepthook__:
        threading.excepthook = lambda it: _print_traceback(it.exc_type, it.exc_value, it.exc_traceback)
