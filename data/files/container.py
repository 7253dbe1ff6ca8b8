"""Defines what every kind of file offers: chunks that can be read on their own, and records decoded on demand."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from isotrain.common.errors import RowError
from isotrain.data.files.storage import File

MAX_ROW_BYTES = 32 << 20
MAX_ROW_DEPTH = 64
TOO_LARGE = f"the row is larger than {MAX_ROW_BYTES >> 20} MiB. Split it into smaller rows"
TOO_DEEP = f"the row is nested more than {MAX_ROW_DEPTH} levels deep. Flatten it"
DECODER = json.JSONDecoder(strict=False)  # a raw tab or line break inside a string is harmless

Row = dict[str, Any]


class Selection(NamedTuple):
    """These are the columns to read from a file. See `Encoder.side_columns` for the difference."""

    main: list[str]
    side: list[str]

    @property
    def names(self) -> list[str]:
        return self.main + self.side


# Picks the columns to read from those that a file has, or raises RowError if they are of no known format.
Select = Callable[[Sequence[str]], Selection]


class Dropped(RowError):
    """`data.transform` has dropped a row, which is no fault. Code that passes over broken rows passes over it too."""


class Record(NamedTuple):
    """A record is a row as its file stores it. Only the rank that trains on the row decodes it."""

    container: "Container"
    where: int  # a position that `Container.describe` turns into words for messages
    raw: Any  # what `Container.decode` takes, or a RowError to raise instead
    size: int  # about its bytes in memory; a function of the data alone, since it decides where windows end
    offset: int  # the stored bytes of its chunk that come before it

    def decode(self) -> Row:
        if isinstance(self.raw, RowError):
            raise self.raw
        row = self.container.decode(self.raw)
        if isinstance(row, list) and row and isinstance(row[0], dict):  # a chat that is only the list of its messages
            row = {"messages": row}
        if not isinstance(row, dict):
            raise RowError(f"a row must be an object with named columns, not {type(row).__name__}")
        if self.container.file.partition:
            row = dict(self.container.file.partition) | row
        return self.container.transform(row, self) if self.container.transform else row

    def __str__(self) -> str:
        return f"{self.container.file}, {self.container.describe(self.where)}"


class Chunk(NamedTuple):
    """A chunk is a piece of a file that can be read without the rest. Shuffling permutes chunks before rows."""

    container: "Container"
    start: int  # a byte offset, or the number of a row group or record batch
    size: int  # stored bytes
    stop: int | None = None  # where the file's next chunk starts, if it has one


class Container:
    """A container reads one file, and has a subclass for each kind. Making it reads a footer or the first bytes only.

    Containers are sent to all ranks, so they hold nothing large.
    """

    is_sequential = False  # whether it is text that can only be read from the top
    footer_bytes = 0  # what must be read before any chunk can be
    unread_columns: Sequence[str] = ()  # those that the file has, and its rows come without
    transform: Callable[[Row, Record], Row] | None = None  # for `data.transform`

    def __init__(self, file: File) -> None:
        self.file = file

    def cut(self) -> dict[int, int]:
        """Returns the stored bytes of each chunk, by its start. Unless a subclass knows better, the file is one."""
        return {0: self.file.size}

    def read(self, chunk: Chunk) -> Iterator[Record]:
        """Yields a chunk's records in file order."""
        raise NotImplementedError

    def decode(self, raw: Any) -> Any:
        """Turns a record's `raw` value into a row, which is a new object each time."""
        raise NotImplementedError

    def detach(self, record: Record) -> Record:
        """Returns the record in a form that keeps no other row in memory."""
        return record

    def describe(self, where: int) -> str:
        """Says where in the file a record is, for messages."""
        return f"line {where}"


class Outline(NamedTuple):
    """What start-up learns of a file."""

    container: Container | None  # None for a blank file
    sizes: dict[int, int]  # see `Container.cut`
    digest: bytes  # of those sizes, and of its first and last bytes


def parse_json(text: str) -> Any:
    """Parses JSON text, and raises RowError for whatever is wrong with it."""
    try:
        return DECODER.decode(text)
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise RowError(f"not valid JSON ({error.msg}, at character {error.pos + 1})") from None
    except ValueError as error:
        raise RowError(f"not valid JSON ({error})") from None


def check_value(value: Any, depth: int = 0) -> None:
    """Refuses what would break the template or the tokenizer later: deep nesting, and text that isn't Unicode."""
    if isinstance(value, str):
        if not value.isascii():
            _check_unicode(value)
    elif isinstance(value, dict | list):
        if depth >= MAX_ROW_DEPTH:
            raise RowError(TOO_DEEP)
        if isinstance(value, dict):
            all_keys = "".join(map(str, value))
            check_value(all_keys)
            value = value.values()
        elif value and type(value[0]) is int:
            return  # token ids, which are checked as an array
        for item in value:
            check_value(item, depth + 1)


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RowError(
            "the text is not valid UTF-8: the file has another encoding, such as Windows-1252, or an escape "
            "is half a character. Save it as UTF-8"
        ) from None
