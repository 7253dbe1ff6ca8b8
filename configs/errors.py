"""Defines the one error type for users' mistakes, and helpers that word its messages."""

import difflib
import importlib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

from isotrain.configs.secrets import redact

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class UserError(Exception):
    """Reports something that the user can mend. The message names the key, or the file and row, and the remedy."""

    def __str__(self) -> str:
        return str(redact(super().__str__()))


class RowError(UserError):
    """One row of data is broken. Whoever knows the file and the row adds them to the message."""


def printable(text: str) -> str:
    """Spells out control characters, so that text from a file can't steer the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def brief(value: object, limit: int = 80) -> str:
    """Returns the value's repr, cut to `limit` characters."""
    text: str = redact(repr(value))  # first, since a URL that is cut may not be recognised
    if len(text) <= limit:
        return text
    return text[: limit - 3] + "..."


def reason(error: BaseException) -> str:
    """Returns the gist of a library's error, to quote in a message."""
    text = getattr(error, "strerror", None) or str(error)
    lines: list[str] = redact(str(text)).strip().splitlines()
    if not lines:
        return type(error).__name__
    return lines[0][:300].rstrip(".")


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns " Did you mean ...?" with the nearest known name, or nothing if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    if not nearest:
        return ""
    return f" Did you mean {nearest[0]}?"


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
        raise UserError(
            f"Could not write {path}: {reason(error)}. Check its free space and permissions, then run again."
        ) from error
