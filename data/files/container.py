"""What every kind of file offers: units that can be read on their own, and records that are decoded on demand."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from isotrain.configs.errors import RowError
from isotrain.data.files.storage import File

MAX_ROW_BYTES = 32 << 20
MAX_ROW_DEPTH = 64
TOO_LARGE = f"the row is larger than {MAX_ROW_BYTES >> 20} MiB. Split it into smaller rows"
TOO_DEEP = f"the row is nested more than {MAX_ROW_DEPTH} levels deep. Flatten it"
DECODER = json.JSONDecoder(strict=False)  # a raw tab or line break inside a string is harmless

Row = dict[str, Any]
# Picks the columns to read from those that a file has, or raises RowError if they are of no known format.
Select = Callable[[Sequence[str]], list[str]]


class Record(NamedTuple):
    """A row as stored. Ranks that don't own it never decode it."""

    container: "Container"
    where: int  # the container's own way to find the row again, for messages
    raw: Any
    size: int  # about what it holds in memory; a function of the data alone, since it cuts windows
    offset: int  # stored bytes of its unit that come before it

    def decode(self) -> Row:
        if isinstance(self.raw, RowError):
            raise self.raw
        row = self.container.decode(self.raw)
        if not isinstance(row, dict):
            raise RowError(f"a row must be an object with named columns, not {type(row).__name__}")
        return row

    def __str__(self) -> str:
        return f"{self.container.file}, {self.container.describe(self.where)}"


@dataclass(frozen=True)
class Unit:
    container: "Container"
    start: int  # a byte offset, or the number of a row group
    size: int  # stored bytes


class Container:
    """One file. Making it reads a footer or the first bytes, never the data."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.units = [Unit(self, 0, file.size)]

    def read(self, unit: Unit) -> Iterator[Record]:
        raise NotImplementedError

    def decode(self, raw: Any) -> Any:
        return raw

    def describe(self, where: int) -> str:
        return f"line {where}"


def parse_json(text: str) -> Any:
    try:
        return DECODER.decode(text)
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise RowError(f"not valid JSON ({error.msg}, at character {error.pos + 1})") from None
    except ValueError as error:
        raise RowError(f"not valid JSON ({error})") from None


def check_value(value: Any, depth: int = 0) -> None:
    """Refuse what would break the template or the tokenizer later: deep nesting, and text that isn't Unicode."""
    if isinstance(value, str):
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise RowError(
                    "the text is not valid UTF-8: the file has another encoding, such as Windows-1252, or an escape "
                    "is half a character. Save it as UTF-8"
                ) from None
    elif isinstance(value, dict | list):
        if depth >= MAX_ROW_DEPTH:
            raise RowError(TOO_DEEP)
        if isinstance(value, dict):
            check_value("".join(map(str, value)))
            value = value.values()
        elif value and type(value[0]) is int:
            return  # token ids, which are checked as an array
        for item in value:
            check_value(item, depth + 1)
