"""Defines what every kind of file offers, chunks that can be read on their own, and reads the commonest kind: lines."""

import codecs
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import pyarrow as pa

from isotrain.common.errors import RowError
from isotrain.data.files.storage import File

MAX_ROW_BYTES = 32 << 20
MAX_ROW_DEPTH = 64
TOO_LARGE = f"the row is larger than {MAX_ROW_BYTES >> 20} MiB"
TOO_DEEP = f"the row is nested more than {MAX_ROW_DEPTH} levels deep"
DECODER = json.JSONDecoder(strict=False)  # a raw tab or line break inside a string is harmless

HEAD_BYTES = 64 << 10
BLANKS = " \t\r\n\ufeff\x1a"  # a byte-order mark is left inside when files are joined; DOS ends files with 1a
_LINES = 1 << 40  # in text that is read from the top, `where` is the row's number times this, plus its line's
_UTF8 = "utf-8-sig"  # which skips a byte-order mark, if there is one
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd"}  # pzstd's is last

Row = dict[str, Any]
RawRows = Iterator[tuple[int, Any, int]]  # each row's line number, `Record.raw` and `Record.size`


class Selection(NamedTuple):
    """These are the columns to read from a file. See `Encoder.side_columns` for the difference."""

    main: list[str]
    side: list[str]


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
        return f"line {where % _LINES}"

    def row_numbers(self, wheres: list[int]) -> dict[int, int]:
        """Numbers the rows at some ascending positions, from 1. Where a row is a line, that is the line's number."""
        return {where: where % _LINES for where in wheres}


class TextFile(NamedTuple):
    file: File
    compression: str | None
    encoding: str


def open_text(file: File, first_bytes: bytes) -> tuple[TextFile, str]:
    """Learns a file's compression and encoding from its first bytes. Also returns the beginning of its text."""
    compression = next((name for mark, name in _COMPRESSIONS.items() if first_bytes.startswith(mark)), None)
    if compression:
        with file.open() as stream:
            first_bytes = pa.CompressedInputStream(stream, compression).read(HEAD_BYTES)
    encoding: str = json.detect_encoding(first_bytes)
    if encoding not in ("utf-16", "utf-32"):  # any other is a guess, made without a byte-order mark
        encoding = _UTF8
    head = first_bytes.decode(encoding, "ignore")
    if head.startswith("version https://git-lfs"):
        raise RowError("it is a Git LFS pointer, not the data. Run `git lfs pull` in its folder")
    if len(re.findall("[\0-\x08]", head)) > len(head) // 32 + 1:
        raise RowError("it is binary, or UTF-16 without a byte-order mark. Save it as UTF-8; gzip and zstd are fine")
    return TextFile(file, compression, encoding), head


class Text(Container):
    """Reads text from the top, as one chunk. Its rows are its lines, unless a subclass has another `parse`."""

    is_sequential = True

    def __init__(self, text: TextFile, column: str | None = None) -> None:
        """With a `column`, a row is that column's text. Without one, it is JSON."""
        super().__init__(text.file)
        self.text = text
        self.column = column

    def read(self, chunk: Chunk) -> Iterator[Record]:
        # Bad bytes are kept, so that `check_value` can report them with their row.
        errors = "surrogateescape" if self.text.encoding == _UTF8 else "surrogatepass"
        with self.file.open() as stored:
            binary = pa.CompressedInputStream(stored, self.text.compression) if self.text.compression else stored
            rows = self.parse(io.TextIOWrapper(binary, self.text.encoding, errors))
            for number, (line_number, raw, size) in enumerate(rows, 1):
                yield Record(self, number * _LINES + line_number, raw, size, stored.tell())

    def parse(self, stream: IO[str]) -> RawRows:
        """Cuts the text, in which every line end is \\n, into rows."""
        for line_number, (line, _) in enumerate(read_lines(stream), 1):
            if isinstance(line, RowError):
                yield line_number, line, 0
            elif (line := line.strip("\ufeff\x1a")) and not line.isspace():
                yield line_number, line, len(line)

    def decode(self, raw: Any) -> Any:
        return {self.column: raw.rstrip("\r\n")} if self.column else parse_json(raw)


class Lines(Text):
    """Reads plain UTF-8 from any place. A chunk holds the lines that begin in its bytes, and `where` is an offset."""

    is_sequential = False

    def __init__(self, text: TextFile, column: str | None, chunk_bytes: int) -> None:
        super().__init__(text, column)
        self.chunk_bytes = chunk_bytes

    def cut(self) -> dict[int, int]:
        size = self.file.size
        return {start: min(self.chunk_bytes, size - start) for start in range(0, size, self.chunk_bytes)}

    def read(self, chunk: Chunk) -> Iterator[Record]:
        with self.file.open(until=chunk.start + chunk.size) as stream:
            position = stream.seek(max(chunk.start - 1, 0))
            if chunk.start:  # skip the rest of a line that an earlier chunk holds
                position += len(stream.readline(chunk.size + 1))
            lines = read_lines(stream)
            while position < chunk.start + chunk.size:
                line, length = next(lines)
                if isinstance(line, RowError):
                    yield Record(self, position, line, 0, position - chunk.start)
                elif (line := line.removeprefix(codecs.BOM_UTF8).removesuffix(b"\x1a")) and not line.isspace():
                    yield Record(self, position, line, len(line), position - chunk.start)
                position += length

    def decode(self, raw: bytes) -> Any:
        return super().decode(raw.decode("utf-8", "surrogateescape"))

    def describe(self, where: int) -> str:
        return super().describe(self.row_numbers([where])[where])

    def row_numbers(self, wheres: list[int]) -> dict[int, int]:
        numbers, line = {}, 1
        for before, where in itertools.pairwise([0, *wheres]):
            for start in range(before, where, 4 << 20):
                line += self.file.read(start, min(start + (4 << 20), where)).count(b"\n")
            numbers[where] = line
        return numbers


class Counted(Text):
    """Is text whose rows don't go by their lines."""

    def row_numbers(self, wheres: list[int]) -> dict[int, int]:
        return {where: where // _LINES for where in wheres}


def open_lines(text: TextFile, head: str, column: str | None, chunk_bytes: int) -> Text:
    """Returns the container for a file with one row to a line."""
    ends_lines_with_return = "\r" in head and "\n" not in head
    if text.compression or text.encoding != _UTF8 or ends_lines_with_return:
        return Text(text, column)
    return Lines(text, column, chunk_bytes)


def read_lines(stream: IO[Any]) -> Iterator[tuple[Any, int]]:
    """Yields each line with its length. One that is too long comes as a RowError, and is never held in memory."""
    while line := stream.readline(MAX_ROW_BYTES + 1):
        length = len(line)
        if length > MAX_ROW_BYTES:
            while line and line[-1:] not in ("\n", b"\n"):
                line = stream.readline(1 << 20)
                length += len(line)
            line = RowError(TOO_LARGE)
        yield line, length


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
        try:
            if not value.isascii():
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
            check_value("".join(map(str, value)))  # its keys
            value = value.values()
        elif value and type(value[0]) is int:
            return  # token ids, which are checked as an array
        for item in value:
            check_value(item, depth + 1)
