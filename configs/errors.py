"""Defines the one error type for users' mistakes, and helpers that word its messages."""

import difflib
import importlib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

from isotrain.configs.secrets import redact

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_CLOSE = 0.75  # the share of letters that two spellings have in common, as when two of four are swapped
_MOST_HINTS = 3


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
    """Returns " Did you mean ...?" with the known names that are close, or nothing if none is."""
    return did_you_mean(close_names(name, known))


def did_you_mean(names: list[str]) -> str:
    if not names:
        return ""
    return f" Did you mean {' or '.join(names)}?"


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
    if len(longer) > _MOST_HINTS:
        return []
    return longer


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
        raise UserError(
            f"Could not write {path}: {reason(error)}. Check its free space and permissions, then run again."
        ) from error
