"""Reads JSON Lines, JSON and plain text, which may be compressed, and is UTF-8 or what a byte-order mark announces."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa

from isotrain.common.errors import RowError, UserError
from isotrain.data.files.container import (
    DECODER,
    MAX_ROW_BYTES,
    TOO_DEEP,
    TOO_LARGE,
    Chunk,
    Container,
    Record,
    parse_json,
)
from isotrain.data.files.ranges import open_ranges
from isotrain.data.files.storage import File

HEAD_BYTES = 64 << 10
BLANKS = " \t\r\n\ufeff\x1a"  # a byte-order mark is left inside when files are joined; DOS ends files with 1a
_UTF8 = "utf-8-sig"  # which skips a byte-order mark, if there is one
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd"}  # pzstd's is last
END_OF_TEXT = re.compile(r"^(<\|end_?of_?text\|>|</s>|<eos>)\s*$", re.MULTILINE)  # a line that ends a document

RawRows = Iterator[tuple[int, Any, int]]  # each row's line number, raw value and size

_BETWEEN_VALUES = re.compile(f"[{BLANKS},]*")
_COUNTING_BLOCK = 4 << 20
_LIST_OF_OBJECTS = re.compile(rf"[{BLANKS}]*\[\s*(?=\{{)")
_SPEAKERS = ("system", "developer", "user", "human", "assistant", "gpt", "model")
_MESSAGE_OPENING = re.compile(rf'\{{\s*"(role|from)"\s*:\s*"({"|".join(_SPEAKERS)})"\s*,\s*"(content|value|parts)"')

_PlacedLines = Iterator[tuple[int, Any, int]]  # each line's `Record.where`, its content, and its `Record.offset`


class TextFile:
    """A text file knows its compression and encoding. Until `forget_head`, `head` is the beginning of its text."""

    def __init__(self, file: File, head: bytes) -> None:
        self.file = file
        self.compression = next((name for mark, name in _COMPRESSIONS.items() if head.startswith(mark)), None)
        if self.compression:
            with file.open() as stream:
                head = pa.CompressedInputStream(stream, self.compression).read(HEAD_BYTES)
        self.encoding: str = json.detect_encoding(head)
        if self.encoding not in ("utf-16", "utf-32"):  # any other is a guess, made without a byte-order mark
            self.encoding = _UTF8
        self.head = head.decode(self.encoding, "ignore")
        if head.startswith(b"version https://git-lfs"):
            raise UserError(f"{file} is a Git LFS pointer, not the data. Run `git lfs pull` in its folder.")
        if len(re.findall("[\0-\x08]", self.head)) > len(self.head) // 32 + 1:
            raise UserError(
                f"{file} is binary, or UTF-16 without a byte-order mark. Save it as UTF-8 text; gzip and zstd are fine."
            )

        # In a seekable file, the next line can be found from any byte offset.
        ends_lines_with_return = "\r" in self.head and "\n" not in self.head
        self.is_seekable = not self.compression and self.encoding == _UTF8 and not ends_lines_with_return

    def forget_head(self) -> None:
        self.head = ""

    @contextmanager
    def open(self) -> Iterator[tuple[IO[str], IO[bytes]]]:
        """Opens the text, and also gives the stream of stored bytes, whose position shows how much has been read.

        Every line end is read as \\n. Bad bytes are kept, so that `check_value` can report them with their row.
        """
        errors = "surrogateescape" if self.encoding == _UTF8 else "surrogatepass"
        with self.file.open() as stored:
            binary = stored
            if self.compression:
                binary = pa.CompressedInputStream(stored, self.compression)
            yield io.TextIOWrapper(binary, self.encoding, errors), stored


class SequentialContainer(Container):
    """Reads a text file in which a row's start can only be found by reading from the top. It is one chunk."""

    is_sequential = True

    def __init__(self, text: TextFile) -> None:
        super().__init__(text.file)
        self.text = text

    def read(self, chunk: Chunk) -> Iterator[Record]:
        with self.text.open() as (stream, stored):
            for line_number, raw, size in self.parse(stream):
                yield Record(self, line_number, raw, size, stored.tell())

    def parse(self, stream: IO[str]) -> RawRows:
        """Cuts the text into rows."""
        raise NotImplementedError


def read_lines(stream: IO[Any]) -> Iterator[tuple[Any, int]]:
    """Yields each line with its length. One that is too long comes as a RowError, and is never held in memory."""
    while True:
        line = stream.readline(MAX_ROW_BYTES + 1)
        length = len(line)
        if not line:
            return
        if length <= MAX_ROW_BYTES:
            yield line, length
            continue
        while line and line[-1:] not in ("\n", b"\n"):
            line = stream.readline(1 << 20)
            length += len(line)
        yield RowError(TOO_LARGE), length


class Lines(Container):
    """Reads a file with one row to a line. A chunk is a range of bytes, and holds the lines that begin in it.

    A file that isn't seekable is one chunk. A record's `where` is then a line number, and otherwise a byte offset.
    """

    def __init__(self, text: TextFile, chunk_bytes: int, column: str | None) -> None:
        """With a `column`, each line is that column's text. Without one, each line is a JSON object."""
        super().__init__(text.file)
        self.text = text
        self.column = column
        self.is_sequential = not text.is_seekable
        self.chunk_bytes = chunk_bytes

    def cut(self) -> dict[int, int]:
        if self.is_sequential:
            return super().cut()
        size = self.file.size
        return {start: min(self.chunk_bytes, size - start) for start in range(0, size, self.chunk_bytes)}

    def read(self, chunk: Chunk) -> Iterator[Record]:
        lines = self._lines_in(chunk) if self.text.is_seekable else self._all_lines()
        for where, line, offset in lines:
            if isinstance(line, RowError):
                yield Record(self, where, line, 0, offset)
            elif line and not line.isspace():
                yield Record(self, where, line, len(line), offset)

    def decode(self, raw: str | bytes) -> Any:
        if isinstance(raw, bytes):
            raw = raw.decode("utf-8", "surrogateescape")
        if self.column:
            return {self.column: raw.rstrip("\r\n")}
        return parse_json(raw)

    def describe(self, where: int) -> str:
        if not self.text.is_seekable:
            return f"line {where}"
        line_number = 1
        with self.file.open() as stream:
            for position in range(0, where, _COUNTING_BLOCK):
                block = stream.read(min(_COUNTING_BLOCK, where - position))
                line_number += block.count(b"\n")
        return f"line {line_number}"

    def _lines_in(self, chunk: Chunk) -> _PlacedLines:
        with open_ranges(self.file, until=chunk.start + chunk.size) as stream:
            position = stream.seek(max(chunk.start - 1, 0))
            if chunk.start:  # skip the rest of a line that an earlier chunk holds
                position += len(stream.readline(chunk.size + 1))
            lines = read_lines(stream)
            while position < chunk.start + chunk.size:
                line, length = next(lines)
                yield position, _without_marks(line), position - chunk.start
                position += length

    def _all_lines(self) -> _PlacedLines:
        with self.text.open() as (stream, stored):
            for line_number, (line, _) in enumerate(read_lines(stream), 1):
                yield line_number, _without_marks(line), stored.tell()


def begins_with_chat(head: str) -> bool:
    """Says whether JSON text begins with a list of messages, and not with an array of rows."""
    opening = _LIST_OF_OBJECTS.match(head)
    if not opening:
        return False
    position = opening.end()
    for _ in range(2):  # the second decides if the first has a mistake, which can then be named
        try:
            item, end = DECODER.raw_decode(head, position)
        except (ValueError, RecursionError):  # it may be longer than the head
            return bool(_MESSAGE_OPENING.match(head, position))
        if not isinstance(item, dict):
            return False
        speaker = str(item.get("role") or item.get("from")).strip().lower()
        if speaker in _SPEAKERS and not item.keys().isdisjoint(("content", "value", "parts")):
            return True
        position = len(head) - len(head[end:].lstrip(BLANKS + ","))
    return False


def _without_marks(line: bytes | str | RowError) -> bytes | str | RowError:
    """Removes a byte-order mark, and DOS's mark for the end of a file."""
    if isinstance(line, bytes):
        return line.removeprefix(codecs.BOM_UTF8).removesuffix(b"\x1a")
    if isinstance(line, str):
        return line.strip("\ufeff\x1a")
    return line


class Passages(SequentialContainer):
    """Reads plain text in which a row is a paragraph, the whole file, or else ends in `END_OF_TEXT`."""

    def __init__(self, text: TextFile, column: str, unit: str) -> None:
        super().__init__(text)
        self.column = column
        self.unit = unit

    def parse(self, stream: IO[str]) -> RawRows:
        passage = io.StringIO()
        first_line = 1
        for line_number, (line, length) in enumerate(read_lines(stream), 1):
            if passage.tell() + length > MAX_ROW_BYTES:
                raise UserError(f"{self.file}, line {first_line}: {TOO_LARGE}, or change data.text_unit.")
            if self.unit == "file" or not (END_OF_TEXT.match(line) or (self.unit == "paragraph" and line.isspace())):
                passage.write(line)
            else:
                yield from self._row_unless_blank(first_line, passage.getvalue())
                passage = io.StringIO()
                first_line = line_number + 1
        yield from self._row_unless_blank(first_line, passage.getvalue())

    def _row_unless_blank(self, line_number: int, text: str) -> RawRows:
        if text.strip():
            yield line_number, {self.column: text.strip("\n")}, len(text)


class JsonValues(SequentialContainer):
    """Reads a JSON array of rows, or JSON rows that each take several lines, without holding the whole file."""

    def __init__(self, text: TextFile, lists_are_rows: bool = False) -> None:
        super().__init__(text)
        self.lists_are_rows = lists_are_rows  # whether an outermost list is a chat, and not an array of rows

    def parse(self, stream: IO[str]) -> RawRows:
        buffer = ""
        position = 0  # in the buffer; all before it has been parsed
        line_number = 1  # at that position
        in_array = False
        while True:
            start = _BETWEEN_VALUES.match(buffer, position).end()  # type: ignore[union-attr]
            line_number += buffer.count("\n", position, start)
            position = start
            bracket = "]" if in_array else "["
            if buffer.startswith(bracket, position) and not self.lists_are_rows:
                position += 1
                in_array = not in_array
                continue

            try:
                _, end = DECODER.raw_decode(buffer, position)
            except RecursionError:
                raise UserError(f"{self.file}, line {line_number}: {TOO_DEEP}.") from None
            except json.JSONDecodeError as error:
                # A row that runs past the buffer fails near the buffer's end, or inside a string.
                may_go_on = error.pos > len(buffer) - 16 or error.msg.startswith("Unterminated")
                unparsed = len(buffer) - position
                problem = error.msg
                if may_go_on:
                    if unparsed > MAX_ROW_BYTES:
                        raise UserError(f"{self.file}, line {line_number}: {TOO_LARGE}.") from None
                    more = stream.read(max(HEAD_BYTES, unparsed))  # doubling, so that a long row is retried few times
                    if more:
                        buffer = buffer[position:] + more
                        position = 0
                        continue
                    problem = "the file ends early"
                if not unparsed and not in_array:
                    return
                line_number += buffer.count("\n", position, error.pos)
                message = f"{self.file}, line {line_number}: not valid JSON ({problem}). Mend the file."
                raise UserError(message) from None

            size = end - position
            if size <= MAX_ROW_BYTES:
                yield line_number, buffer[position:end], size
            else:
                yield line_number, RowError(TOO_LARGE), size
            line_number += buffer.count("\n", position, end)
            position = end

    def decode(self, raw: str) -> Any:
        return parse_json(raw)
