"""Reads JSON arrays and passages of plain text, in which a row's start can only be found by reading from the top."""

import io
import json
import re
from collections.abc import Iterator
from typing import IO, Any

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
from isotrain.data.files.textual import BLANKS, HEAD_BYTES, Lines, TextFile, read_lines

RawRows = Iterator[tuple[int, Any, int]]  # each row's line number, raw value and size

_END_OF_TEXT = re.compile(r"^(<\|end_?of_?text\|>|</s>|<eos>)\s*$", re.MULTILINE)  # a line that ends a document
_BETWEEN_VALUES = re.compile(f"[{BLANKS},]*")
_LIST_OF_OBJECTS = re.compile(rf"[{BLANKS}]*\[\s*(?=\{{)")
_SPEAKERS = ("system", "developer", "user", "human", "assistant", "gpt", "model")
_MESSAGE_OPENING = re.compile(rf'\{{\s*"(role|from)"\s*:\s*"({"|".join(_SPEAKERS)})"\s*,\s*"(content|value|parts)"')


class SequentialContainer(Container):
    """Reads a text file as one chunk."""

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


def open_plain_text(text: TextFile, head: str, tail: bytes, column: str, unit: str, chunk_bytes: int) -> Container:
    """`unit` is `data.text_unit`. Lines at either end of the file that end documents overrule that of a line."""
    if unit == "line" and not _END_OF_TEXT.search(f"{head}\n{tail.decode(errors='ignore')}".replace("\r", "\n")):
        return Lines(text, chunk_bytes, column)
    return Passages(text, column, unit)


class Passages(SequentialContainer):
    """Reads plain text in which a row is a paragraph, the whole file, or else ends in `_END_OF_TEXT`."""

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
            if self.unit == "file" or not (_END_OF_TEXT.match(line) or (self.unit == "paragraph" and line.isspace())):
                passage.write(line)
            else:
                yield from self._row_unless_blank(first_line, passage.getvalue())
                passage = io.StringIO()
                first_line = line_number + 1
        yield from self._row_unless_blank(first_line, passage.getvalue())

    def _row_unless_blank(self, line_number: int, text: str) -> RawRows:
        if text.strip():
            yield line_number, text.strip("\n"), len(text)

    def decode(self, raw: str) -> Any:
        return {self.column: raw}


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
