"""Turns a file's bytes into text. They may be compressed, and are UTF-8 or what a byte-order mark announces."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa

from isotrain.configs.errors import RowError, UserError
from isotrain.data.files.container import MAX_ROW_BYTES, TOO_LARGE, Chunk, Container, Record
from isotrain.data.files.storage import File

HEAD_BYTES = 64 << 10
BLANKS = " \t\r\n\ufeff\x1a"  # a byte-order mark is left inside when files are joined; DOS ends files with 1a
_UTF8 = "utf-8-sig"  # which skips a byte-order mark, if there is one
_ENCODINGS = {  # UTF-32's little-endian mark begins with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}

RawRows = Iterator[tuple[int, Any, int]]  # each row's line number, raw value and size


class TextFile:
    """A text file knows its compression and encoding. Until `forget_head`, `head` is the beginning of its text."""

    def __init__(self, file: File, head: bytes) -> None:
        self.file = file
        self.compression = _match_prefix(head, _COMPRESSIONS)
        if self.compression:
            with file.open() as stream:
                head = pa.CompressedInputStream(stream, self.compression).read(HEAD_BYTES)
        self.encoding = _match_prefix(head, _ENCODINGS) or _UTF8
        self.head = head.decode(self.encoding, "ignore")
        if head.startswith(b"version https://git-lfs"):
            raise UserError(f"{file} is a Git LFS pointer, not the data. Run `git lfs pull` in its folder.")
        if self.head.count("\0") > len(self.head) // 10:
            raise UserError(f"{file} is binary, or UTF-16 without a byte-order mark. Save it as UTF-8 text.")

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


def _match_prefix(head: bytes, names_by_prefix: dict[bytes, str]) -> str | None:
    for prefix, name in names_by_prefix.items():
        if head.startswith(prefix):
            return name
    return None
