"""JSON Lines, JSON, CSV and plain text, compressed or not, in UTF-8 or what a byte-order mark announces."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import pyarrow as pa

from isotrain.configs.errors import RowError, UserError
from isotrain.data.files.container import (
    DECODER,
    MAX_ROW_BYTES,
    TOO_DEEP,
    TOO_LARGE,
    Container,
    Record,
    Select,
    Unit,
    parse_json,
)
from isotrain.data.files.storage import File

HEAD_BYTES = 64 << 10
_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_BLANK = " \t\r\n\ufeff\x1a"  # a byte-order mark is left inside when files are joined; DOS ends files with 1a
_BETWEEN_VALUES = re.compile(f"[{_BLANK},]*")

Parsed = Iterator[tuple[int, Any, int]]  # line number, raw row, size


class Text:
    """How a file's bytes become text, and how that begins."""

    def __init__(self, file: File, head: bytes) -> None:
        self.file = file
        self.compression = next((name for magic, name in _COMPRESSIONS.items() if head.startswith(magic)), None)
        if self.compression:
            with file.open() as stream:
                head = pa.CompressedInputStream(stream, self.compression).read(HEAD_BYTES)
        self.encoding = next((name for mark, name in _MARKS.items() if head.startswith(mark)), "utf-8-sig")
        self.head = head.decode(self.encoding, "ignore")
        if head.startswith(b"version https://git-lfs"):
            raise UserError(f"{file} is a Git LFS pointer, not the data. Run `git lfs pull` in its folder.")
        if self.head.count("\0") > len(self.head) // 10:
            raise UserError(f"{file} is binary, or UTF-16 without a byte-order mark. Save it as UTF-8 text.")

    @property
    def is_seekable(self) -> bool:
        """Whether a line can be found from any byte offset."""
        return not self.compression and self.encoding == "utf-8-sig" and ("\n" in self.head or "\r" not in self.head)

    @contextmanager
    def open(self) -> Iterator[tuple[IO[str], IO[bytes]]]:
        """The text, with every line end read as \\n and bad bytes kept for `check_value`, and the stored bytes."""
        with self.file.open() as stored:
            binary = pa.CompressedInputStream(stored, self.compression) if self.compression else stored
            errors = "surrogateescape" if self.encoding == "utf-8-sig" else "surrogatepass"
            yield io.TextIOWrapper(binary, self.encoding, errors), stored


def _lines(stream: IO[Any]) -> Iterator[tuple[Any, int]]:
    """Each line and its length. One that is too long comes as an error, without ever being held whole."""
    while line := stream.readline(MAX_ROW_BYTES + 1):
        if len(line) <= MAX_ROW_BYTES:
            yield line, len(line)
            continue
        length = len(line)
        while line and line[-1:] not in ("\n", b"\n"):
            line = stream.readline(1 << 20)
            length += len(line)
        yield RowError(TOO_LARGE), length


class Lines(Container):
    """One row to a line. A unit is a range of bytes, and holds the lines that begin in it."""

    def __init__(self, text: Text, unit_bytes: int, column: str | None) -> None:
        """With a `column`, each line is its text; without one, each line is a JSON object."""
        super().__init__(text.file)
        self.text, self.column, size = text, column, text.file.size
        if text.is_seekable:
            self.units = [Unit(self, start, min(unit_bytes, size - start)) for start in range(0, size, unit_bytes)]

    def read(self, unit: Unit) -> Iterator[Record]:
        for where, line, offset in self._range(unit) if self.text.is_seekable else self._whole():
            if isinstance(line, RowError):
                yield Record(self, where, line, 0, offset)
            elif line and not line.isspace():
                yield Record(self, where, line, len(line), offset)

    def _range(self, unit: Unit) -> Iterator[tuple[int, Any, int]]:
        with self.file.open() as stream:
            position = stream.seek(max(unit.start - 1, 0))
            if unit.start:  # the rest of a line that an earlier unit owns
                position += len(stream.readline(unit.size + 1))
            lines = _lines(stream)
            while position < unit.start + unit.size:
                line, length = next(lines)
                yield position, _without_marks(line), position - unit.start
                position += length

    def _whole(self) -> Iterator[tuple[int, Any, int]]:
        with self.text.open() as (stream, stored):
            for number, (line, _) in enumerate(_lines(stream), 1):
                yield number, _without_marks(line), stored.tell()

    def decode(self, raw: str | bytes) -> Any:
        line = raw if isinstance(raw, str) else raw.decode("utf-8", "surrogateescape")
        return {self.column: line.rstrip("\r\n")} if self.column else parse_json(line)

    def describe(self, where: int) -> str:
        if not self.text.is_seekable:
            return f"line {where}"
        with self.file.open() as stream:
            ends = sum(stream.read(min(1 << 22, where - at)).count(b"\n") for at in range(0, where, 1 << 22))
        return f"line {ends + 1}"


def _without_marks(line: Any) -> Any:
    if isinstance(line, bytes):
        return line.removeprefix(codecs.BOM_UTF8).removesuffix(b"\x1a")
    return line.strip("\ufeff\x1a") if isinstance(line, str) else line


class _Sequential(Container):
    """A file in which a row's start can only be found by reading from the top. It is one unit."""

    def __init__(self, text: Text) -> None:
        super().__init__(text.file)
        self.text = text

    def read(self, unit: Unit) -> Iterator[Record]:
        with self.text.open() as (stream, stored):
            for number, raw, size in self.parse(stream):
                yield Record(self, number, raw, size, stored.tell())

    def parse(self, stream: IO[str]) -> Parsed:
        raise NotImplementedError


class Passages(_Sequential):
    """Plain text, where a document is a paragraph or the whole file."""

    def __init__(self, text: Text, column: str, by_paragraph: bool) -> None:
        super().__init__(text)
        self.column, self.by_paragraph = column, by_paragraph

    def parse(self, stream: IO[str]) -> Parsed:
        passage, first = io.StringIO(), 1
        for number, (line, length) in enumerate(_lines(stream), 1):
            if passage.tell() + length > MAX_ROW_BYTES:
                raise UserError(f"{self.file}, line {first}: {TOO_LARGE}, or change data.text_unit.")
            if line.strip() or not self.by_paragraph:
                passage.write(line)
            else:
                yield from self._document(first, passage.getvalue())
                passage, first = io.StringIO(), number + 1
        yield from self._document(first, passage.getvalue())

    def _document(self, number: int, text: str) -> Parsed:
        if text.strip():
            yield number, {self.column: text.strip("\n")}, len(text)


class JsonValues(_Sequential):
    """A JSON array of rows, or rows that each take several lines."""

    def parse(self, stream: IO[str]) -> Parsed:
        buffer, at, number, in_array = "", 0, 1, False
        while True:
            start = _BETWEEN_VALUES.match(buffer, at).end()  # type: ignore[union-attr]
            number, at = number + buffer.count("\n", at, start), start
            if buffer[at : at + 1] == ("]" if in_array else "["):
                at, in_array = at + 1, not in_array
                continue
            try:
                _, end = DECODER.raw_decode(buffer, at)
            except RecursionError:
                raise UserError(f"{self.file}, line {number}: {TOO_DEEP}.") from None
            except json.JSONDecodeError as error:
                # A row that runs past the buffer fails near the buffer's end, or inside a string.
                may_go_on = error.pos > len(buffer) - 16 or error.msg.startswith("Unterminated")
                if may_go_on and len(buffer) - at > MAX_ROW_BYTES:
                    raise UserError(f"{self.file}, line {number}: {TOO_LARGE}.") from None
                if may_go_on and (more := stream.read(max(HEAD_BYTES, len(buffer) - at))):
                    buffer, at = buffer[at:] + more, 0
                    continue
                if at == len(buffer) and not in_array:
                    return
                number += buffer.count("\n", at, error.pos)
                problem = "the file ends early" if may_go_on else error.msg
                raise UserError(f"{self.file}, line {number}: not valid JSON ({problem}). Mend the file.") from None
            yield number, buffer[at:end] if end - at <= MAX_ROW_BYTES else RowError(TOO_LARGE), end - at
            number, at = number + buffer.count("\n", at, end), end

    def decode(self, raw: str) -> Any:
        return parse_json(raw)


class Table(_Sequential):
    """CSV or TSV. The header is the first line that has known columns under some delimiter; titles may precede it."""

    def __init__(self, text: Text, select: Select, wanted: list[str], is_tsv: bool) -> None:
        super().__init__(text)
        csv.field_size_limit(MAX_ROW_BYTES)
        spelling = {name.lower(): name for name in wanted}
        headers = [
            (number, delimiter, [spelling.get(cell.strip().lower(), cell.strip().lower()) for cell in cells])
            for number, line in enumerate(re.split("\r\n|\r|\n", text.head)[:20], 1)
            for delimiter in ("\t,;|" if is_tsv else ",;\t|")
            for cells in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        ]
        headers.sort(key=lambda header: (header[0], -len(header[2])))  # on each line, the delimiter that cuts most
        for self.header_line, self.delimiter, self.names in headers:
            with suppress(RowError):
                used = select(self.names)
                if len(used) == len(self.names) or not self._follows_a_header(headers):
                    break
        else:
            select(next((names for _, _, names in headers if any(names)), []))  # raises, listing what it found
        if twice := [name for name in used if name and self.names.count(name) > 1]:
            raise UserError(f"{self.file} has two columns named {twice[0]}. Rename one.")

    def _follows_a_header(self, lines: list[tuple[int, str, list[str]]]) -> bool:
        """A line as full as this one is no title. This one is then data that happens to spell a column's name."""
        above = [cells for number, cut_at, cells in lines if number < self.header_line and cut_at == self.delimiter]
        return any(sum(map(bool, cells)) >= max(2, sum(map(bool, self.names))) for cells in above)

    def parse(self, stream: IO[str]) -> Parsed:
        def lines() -> Iterator[str]:
            for line, _ in _lines(stream):
                if isinstance(line, RowError):
                    raise csv.Error(TOO_LARGE)
                yield line.rstrip("\x1a")

        for _ in range(self.header_line):
            header = stream.readline()
        spaced = self.delimiter + " " in header
        reader = csv.reader(lines(), delimiter=self.delimiter, skipinitialspace=spaced, strict=True)
        number = self.header_line + 1
        try:
            for cells in reader:
                repeats_header = [cell.strip(_BLANK).lower() for cell in cells] == [name.lower() for name in self.names]
                if any(cell.strip() for cell in cells) and not repeats_header:
                    yield number, cells, sum(map(len, cells))
                number = self.header_line + reader.line_num + 1
        except csv.Error as error:
            raise UserError(
                f"{self.file}, line {number}: not valid CSV ({error}). A value that holds a quote must be put in "
                'quotes, with each " inside it doubled.'
            ) from None

    def decode(self, raw: list[str]) -> Any:
        if any(raw[len(self.names) :]) or any(self.names[len(raw) :]):
            raise RowError(
                f"the row has {len(raw)} values and the header has {len(self.names)}. "
                f"Put quotes around values that hold {self.delimiter!r} or a line break"
            )
        return dict(zip(self.names, raw, strict=False))
