"""Defines the one error type for users' mistakes, and helpers that word and gather them."""

import difflib
import importlib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from isotrain.common.secrets import redact

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_CLOSE = 0.75  # the share of letters that two spellings have in common, as when two of four are swapped
_MOST_HINTS = 3
_MOST_SHOWN = 30
_SCHEME = re.compile(r"\s*([A-Za-z][\w+.:-]+):/")  # one slash, since `Path` drops the second


class UserError(Exception):
    """Reports something that the user can mend. The message names the key, or the file and row, and the remedy."""

    def __str__(self) -> str:
        return str(redact(super().__str__()))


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


class SeveralMistakes(UserError):
    """Lists mistakes, each on a line of its own."""

    def __init__(self, errors: list[UserError]) -> None:
        lines = [f"There are {len(errors)} mistakes to mend:"]
        lines += [f"  - {error}" for error in errors[:_MOST_SHOWN]]
        if len(errors) > _MOST_SHOWN:
            lines.append(f"  - and {len(errors) - _MOST_SHOWN} more.")
        super().__init__("\n".join(lines))
        self.errors = errors


class Mistakes:
    """Collects errors without stopping. As a context manager, it raises them at the end of its block."""

    def __init__(self) -> None:
        self._by_message: dict[str, UserError] = {}

    @property
    def errors(self) -> list[UserError]:
        return list(self._by_message.values())

    def add(self, error: UserError) -> None:
        if isinstance(error, SeveralMistakes):
            for part in error.errors:
                self.add(part)
        else:
            self._by_message.setdefault(str(error), error)

    def require(self, condition: object, message: str) -> None:
        """Notes `message` unless `condition` holds."""
        if not condition:
            self.add(UserError(message))

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Notes a `UserError` that ends the block, and goes on after it."""
        try:
            yield
        except UserError as error:
            self.add(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, stack: Any) -> None:
        if isinstance(error, UserError):
            self.add(error)
        elif error is not None:
            return
        errors = self.errors
        if len(errors) > 1:
            raise SeveralMistakes(errors) from None
        if errors:
            raise errors[0]


def refuse_url(path: str | Path, name: str) -> None:
    """Raises if `path` is a URL, which would pass for a folder named `s3:`. `name` is the key or the argument."""
    if match := _SCHEME.match(str(path)):
        raise UserError(f"{name} must be a path on a local or mounted file system, not a URL ({match[1]}://...).")
