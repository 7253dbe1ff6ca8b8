"""Reads CSV, JSON arrays and passages of plain text, in which a row's start can only be found from the top."""

import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any, NamedTuple

from isotrain.common.errors import RowError, UserError
from isotrain.configs.schema import DataConfig
from isotrain.data.files.container import (
    BLANKS,
    DECODER,
    HEAD_BYTES,
    MAX_ROW_BYTES,
    TOO_DEEP,
    TOO_LARGE,
    Counted,
    RawRows,
    Select,
    Text,
    TextFile,
    read_lines,
)

_MAX_HEADER_LINE = 20
END_OF_TEXT = re.compile(r"^(<\|end_?of_?text\|>|</s>|<eos>)\s*$", re.MULTILINE)  # a line that ends a document
_BETWEEN_VALUES = re.compile(f"[{BLANKS},]*")
_LIST_OF_OBJECTS = re.compile(rf"[{BLANKS}]*\[\s*(?=\{{)")
_SPEAKERS = ("system", "developer", "user", "human", "assistant", "gpt", "model")
_MESSAGE_OPENING = re.compile(rf'\{{\s*"(role|from)"\s*:\s*"({"|".join(_SPEAKERS)})"\s*,\s*"(content|value|parts)"')


class _Header(NamedTuple):
    """A line cut at a delimiter, which may turn out to be the table's header."""

    line_number: int
    delimiter: str
    names: list[str]  # in lower case, or as `data.text_keys` spells them
    cells: list[str]  # as the file spells them
    filled: int  # how many of those aren't empty


class Table(Counted):
    """Reads a table. Its header is the first line with known columns under some delimiter; titles may precede it."""

    def __init__(self, text: TextFile, head: str, select: Select, config: DataConfig, is_tsv: bool) -> None:
        """`head` is the beginning of the text. A transform gets the columns' names as the file spells them."""
        super().__init__(text)
        candidates = _possible_headers(head, "\t,;|" if is_tsv else ",;\t|", config.text_keys)
        self.header = _known_header(candidates, select) or _first_after_titles(candidates)
        self.names = self.header.cells if config.transform else self.header.names
        main, side = (self.names, []) if config.transform else select(self.names)
        for name in main + side:
            if name and self.names.count(name) > 1:
                raise RowError(f"it has two columns named {name}")

    def parse(self, stream: IO[str]) -> RawRows:
        csv.field_size_limit(MAX_ROW_BYTES)
        header = self.header
        for _ in range(header.line_number):
            header_text = stream.readline()
        has_spaces = header.delimiter + " " in header_text
        reader = csv.reader(_csv_lines(stream), delimiter=header.delimiter, skipinitialspace=has_spaces, strict=True)

        lower_names = [name.lower() for name in self.names]
        line_number = header.line_number + 1
        try:
            for cells in reader:
                repeats_header = [cell.strip(BLANKS).lower() for cell in cells] == lower_names
                if any(map(str.strip, cells)) and not repeats_header:
                    yield line_number, cells, sum(map(len, cells))
                line_number = header.line_number + reader.line_num + 1
        except csv.Error as error:
            raise UserError(f"{self.file}, line {line_number}: not valid CSV ({error}). Check its quotes.") from None

    def decode(self, raw: list[str]) -> Any:
        if any(raw[len(self.names) :]) or any(self.names[len(raw) :]):
            raise RowError(
                f"the row has {len(raw)} values and the header has {len(self.names)}. "
                f"Put quotes around values that hold {self.header.delimiter!r} or a line break"
            )
        return {name: value for name, value in zip(self.names, raw, strict=False) if name}


def _possible_headers(head: str, delimiters: str, wanted: list[str]) -> list[_Header]:
    """Cuts each of the first lines at each delimiter. For each line, the cut into most cells comes first."""
    spellings = {name.lower(): name for name in wanted}
    headers = []
    for line_number, line in enumerate(re.split("\r\n|\r|\n", head)[:_MAX_HEADER_LINE], 1):
        for delimiter in delimiters:
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
            names = [spellings.get(cell.lower(), cell.lower()) for cell in cells]
            headers.append(_Header(line_number, delimiter, names, cells, sum(map(bool, cells))))
    return sorted(headers, key=lambda header: (header.line_number, -len(header.names)))


def _known_header(candidates: list[_Header], select: Select) -> _Header | None:
    known = []
    for header in candidates:
        with suppress(RowError):
            is_all_known = len(select(header.names).main) == len(header.names)
            # A line only happens to spell a column's name if one above it is as full, since that is no title.
            above = [x for x in candidates if x.line_number < header.line_number and x.delimiter == header.delimiter]
            if is_all_known or all(other.filled < max(2, header.filled) for other in above):
                known.append(header)
    if known and known[0].filled == 1:  # a title may spell a column's name, as History does
        return next((header for header in known if len(select(header.names).main) > 1), known[0])
    return known[0] if known else None


def _first_after_titles(candidates: list[_Header]) -> _Header:
    """Without known columns, only a lone cell with empty ones beside it, as spreadsheets write it, is a title."""
    titles = {header.line_number for header in candidates if len(header.names) > 1 or not header.filled}
    titles -= {header.line_number for header in candidates if header.filled > 1}
    return next((header for header in candidates if header.line_number not in titles), candidates[0])


def _csv_lines(stream: IO[str]) -> Iterator[str]:
    for line, _ in read_lines(stream):
        if isinstance(line, RowError):
            raise csv.Error(TOO_LARGE)
        yield line.rstrip("\x1a")


class Passages(Text):
    """Reads plain text in which a row is a paragraph, the whole file, or else ends in `END_OF_TEXT`."""

    def __init__(self, text: TextFile, column: str, unit: str) -> None:
        super().__init__(text, column)
        self.unit = unit

    def parse(self, stream: IO[str]) -> RawRows:
        return ((number, text.strip("\n"), len(text)) for number, text in self._passages(stream) if text.strip())

    def _passages(self, stream: IO[str]) -> Iterator[tuple[int, str]]:
        first_line, passage = 1, io.StringIO()
        for line_number, (line, length) in enumerate(read_lines(stream), 1):
            if passage.tell() + length > MAX_ROW_BYTES:
                raise UserError(f"{self.file}, line {first_line}: {TOO_LARGE}. Split it, or change data.text_unit.")
            if self.unit != "file" and (END_OF_TEXT.match(line) or (self.unit == "paragraph" and line.isspace())):
                yield first_line, passage.getvalue()
                first_line, passage = line_number + 1, io.StringIO()
            else:
                passage.write(line)
        yield first_line, passage.getvalue()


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


class JsonValues(Counted):
    """Reads a JSON array of rows, or JSON rows that each take several lines, without holding the whole file."""

    def __init__(self, text: TextFile, lists_are_rows: bool) -> None:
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
            if buffer.startswith("]" if in_array else "[", position) and not self.lists_are_rows:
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
                if may_go_on and unparsed > MAX_ROW_BYTES:
                    raise UserError(f"{self.file}, line {line_number}: {TOO_LARGE}.") from None
                if may_go_on and (more := stream.read(max(HEAD_BYTES, unparsed))):  # doubling, so retries are few
                    buffer, position = buffer[position:] + more, 0
                    continue
                if not unparsed and not in_array:
                    return
                line_number += buffer.count("\n", position, error.pos)
                problem = "the file ends early" if may_go_on else error.msg
                raise UserError(f"{self.file}, line {line_number}: not valid JSON ({problem}).") from None

            size = end - position
            yield line_number, buffer[position:end] if size <= MAX_ROW_BYTES else RowError(TOO_LARGE), size
            line_number += buffer.count("\n", position, end)
            position = end
