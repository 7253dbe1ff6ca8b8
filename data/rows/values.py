"""Reads the values of a row, which each kind of file stores in its own way, and notes which of them were read."""

import functools
import itertools
import json
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from isotrain.common.errors import RowError
from isotrain.data.files.container import Chunk, Container, check_value, parse_json
from isotrain.data.files.manifest import PEEKED_ROWS, read_chunk

Fields = dict[str, Any]  # a row, a message or a part of one, as the file has it


class Watched(Fields):
    """These fields remember which of them were looked up, so that no list of the names in use has to be kept."""

    def __init__(self, fields: Fields, container: Container | None = None) -> None:
        super().__init__(fields)
        self.container = container  # of the file that a row is from
        self.used: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.used.add(name)
        return dict.__getitem__(self, name)

    def get(self, name: str, default: Any = None) -> Any:
        self.used.add(name)
        return dict.get(self, name, default)

    def unused(self) -> list[str]:
        """Returns the names of the fields that hold something, and weren't looked up."""
        return [name for name, value in self.items() if name not in self.used and not is_blank(value)]


def mostly(row: Fields, column: str, test: Callable[[Any], Any]) -> bool:
    """Says whether a row's value passes a test, and at least half of those in its file's first rows do too.

    So a column is read in one way, even if one text in it happens to look like something else.
    """
    container = row.container if isinstance(row, Watched) else None
    return bool(test(row[column])) and (container is None or _passes_in_first_rows(container, column, test))


@functools.lru_cache(maxsize=4096)
def _passes_in_first_rows(container: Container, column: str, test: Callable[[Any], Any]) -> bool:
    votes = 0
    for record in itertools.islice(read_chunk(Chunk(container, 0, container.file.size)), PEEKED_ROWS):
        with suppress(RowError):
            value = record.decode().get(column)
            if not is_blank(value):
                votes += 1 if test(value) else -1
    return votes >= 0


def peek(fields: Fields, name: str) -> Any:
    """Returns a field that may yet turn out to be of no use. `Watched` doesn't count that as a look-up."""
    return dict.get(fields, name)


def use(fields: Fields, name: str) -> None:
    """Counts a field as used, after `peek`."""
    fields.get(name)


def is_blank(value: Any) -> bool:
    """Says whether a value stands for nothing. An empty cell is text in CSV, and NaN in what pandas writes."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or value == {} or is_nan(value)


def is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def first_filled(fields: Fields, *names: str) -> Any:
    """Returns the first of the named fields that isn't blank, or None."""
    for name in names:
        if name in fields and not is_blank(fields[name]):
            return fields[name]
    return None


def first_present(fields: Fields, *names: str) -> Any:
    """Returns the first of the named fields that isn't null, or None."""
    for name in names:
        value = fields.get(name)
        if value is not None:
            return value
    return None


def structured(value: Any, what: str) -> Any:
    """Parses a value if it is text, since CSV files and some data sets store lists and objects as JSON text."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        parsed = parse_json(value)
    except RowError as error:
        raise RowError(f"{what} is text, and {error}") from None
    check_value(parsed)
    return parsed


def may_be_json(text: str) -> bool:
    """Says whether text begins as a list or an object does."""
    return text.lstrip().startswith(("[", "{"))


def maybe_structured(value: Any) -> Any:
    """Parses a value if it is the JSON text of a list or an object, and otherwise returns it as it is."""
    if not isinstance(value, str) or not may_be_json(value):
        return value
    try:
        return structured(value, "a value")
    except RowError:
        return value


def as_list(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value]


def as_json(value: Any, what: str) -> str:
    """Returns JSON text. It refuses the dates, decimals and bytes that Parquet can hold, whose spelling is lost."""

    def refuse(other: Any) -> None:
        raise RowError(f"{what} holds a {type(other).__name__} value, which JSON lacks. Store it as JSON text")

    return json.dumps(value, ensure_ascii=False, default=refuse)
