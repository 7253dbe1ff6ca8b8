"""Reads files with a row to each line. Text may be compressed, and is UTF-8 or what a byte-order mark announces."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import pyarrow as pa

from isotrain.common.errors import RowError
from isotrain.data.files.container import MAX_ROW_BYTES, TOO_LARGE, Chunk, Container, Record, parse_json
from isotrain.data.files.storage import File

HEAD_BYTES = 64 << 10
BLANKS = " \t\r\n\ufeff\x1a"  # a byte-order mark is left inside when files are joined; DOS ends files with 1a
_UTF8 = "utf-8-sig"  # which skips a byte-order mark, if there is one
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd"}  # pzstd's is last
_COUNTING_BLOCK = 4 << 20

_PlacedLines = Iterator[tuple[int, Any, int]]  # each line's `Record.where`, its content, and its `Record.offset`


@dataclass
class TextFile:
    file: File
    compression: str | None
    encoding: str
    is_seekable: bool  # whether the next line can be found from any byte offset

    @contextmanager
    def open(self) -> Iterator[tuple[IO[str], IO[bytes]]]:
        """Opens the text, and also gives the stream of stored bytes, whose position shows how much has been read.

        Every line end is read as \\n. Bad bytes are kept, so that `check_value` can report them with their row.
        """
        errors = "surrogateescape" if self.encoding == _UTF8 else "surrogatepass"
        with self.file.open() as stored:
            binary = pa.CompressedInputStream(stored, self.compression) if self.compression else stored
            yield io.TextIOWrapper(binary, self.encoding, errors), stored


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
    ends_lines_with_return = "\r" in head and "\n" not in head
    is_seekable = not compression and encoding == _UTF8 and not ends_lines_with_return
    return TextFile(file, compression, encoding, is_seekable), head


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

    def __init__(self, text: TextFile, chunk_bytes: int, column: str | None = None) -> None:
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
        with self.file.open(until=chunk.start + chunk.size) as stream:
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


def _without_marks(line: bytes | str | RowError) -> bytes | str | RowError:
    """Removes a byte-order mark, and DOS's mark for the end of a file."""
    if isinstance(line, bytes):
        return line.removeprefix(codecs.BOM_UTF8).removesuffix(b"\x1a")
    if isinstance(line, str):
        return line.strip("\ufeff\x1a")
    return line
