"""Reads CSV and TSV files, as spreadsheets and people write them."""

import csv
import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from isotrain.common.errors import RowError, UserError
from isotrain.data.files.container import MAX_ROW_BYTES, TOO_LARGE, Select
from isotrain.data.files.textual import BLANKS, RawRows, SequentialContainer, TextFile, read_lines

_MAX_HEADER_LINE = 20


class _Header(NamedTuple):
    """A line cut at a delimiter, which may turn out to be the table's header."""

    line_number: int
    delimiter: str
    names: list[str]

    @property
    def filled_cells(self) -> int:
        return len(self.names) - self.names.count("")


class Table(SequentialContainer):
    """Reads a table. Its header is the first line with known columns under some delimiter; titles may precede it."""

    def __init__(self, text: TextFile, select: Select, wanted: list[str], is_tsv: bool) -> None:
        """Column names are put in lower case, except that those in `wanted` take the spelling that they have there."""
        super().__init__(text)
        delimiters = "\t,;|" if is_tsv else ",;\t|"
        self.header = _choose_header(_possible_headers(text.head, delimiters, wanted), select)
        for name in select(self.header.names).names:
            if name and self.header.names.count(name) > 1:
                raise UserError(f"{self.file} has two columns named {name}. Rename one.")

    def parse(self, stream: IO[str]) -> RawRows:
        csv.field_size_limit(MAX_ROW_BYTES)
        header = self.header
        for _ in range(header.line_number):
            header_text = stream.readline()
        has_spaces = header.delimiter + " " in header_text
        reader = csv.reader(_csv_lines(stream), delimiter=header.delimiter, skipinitialspace=has_spaces, strict=True)

        lower_names = [name.lower() for name in header.names]
        line_number = header.line_number + 1
        try:
            for cells in reader:
                is_blank = not any(map(str.strip, cells))
                repeats_header = [cell.strip(BLANKS).lower() for cell in cells] == lower_names
                if not is_blank and not repeats_header:
                    yield line_number, cells, sum(map(len, cells))
                line_number = header.line_number + reader.line_num + 1
        except csv.Error as error:
            raise UserError(
                f"{self.file}, line {line_number}: not valid CSV ({error}). A value that holds a quote must be put in "
                'quotes, with each " inside it doubled.'
            ) from None

    def decode(self, raw: list[str]) -> Any:
        names = self.header.names
        has_extra_values = any(raw[len(names) :])
        lacks_values = any(names[len(raw) :])
        if has_extra_values or lacks_values:
            raise RowError(
                f"the row has {len(raw)} values and the header has {len(names)}. "
                f"Put quotes around values that hold {self.header.delimiter!r} or a line break"
            )
        return dict(zip(names, raw, strict=False))


def _possible_headers(head: str, delimiters: str, wanted: list[str]) -> list[_Header]:
    """Cuts each of the first lines at each delimiter. For each line, the cut into most cells comes first."""
    spellings = {name.lower(): name for name in wanted}
    lines = re.split("\r\n|\r|\n", head)[:_MAX_HEADER_LINE]
    headers = []
    for line_number, line in enumerate(lines, 1):
        for delimiter in delimiters:
            names = []
            for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)):
                name = cell.strip().lower()
                names.append(spellings.get(name, name))
            headers.append(_Header(line_number, delimiter, names))
    return sorted(headers, key=lambda header: (header.line_number, -len(header.names)))


def _choose_header(candidates: list[_Header], select: Select) -> _Header:
    """Returns the first candidate that has known columns, and isn't a line of data."""
    known: list[tuple[_Header, int]] = []  # each with its number of known columns
    for header in candidates:
        try:
            used = select(header.names).main
        except RowError:
            continue
        if len(used) == len(header.names) or not _is_data(header, candidates):
            known.append((header, len(used)))
    if known:
        first, _ = known[0]
        wider = [header for header, used_count in known if used_count > 1]
        if first.filled_cells == 1 and wider:  # a title may spell a column's name, as History does
            return wider[0]
        return first
    # Raise the error of the first line that has any text, which lists the columns found there.
    select(next((header.names for header in candidates if header.filled_cells), []))
    return candidates[-1]


def _is_data(header: _Header, candidates: list[_Header]) -> bool:
    """Says whether a line only happens to spell a column's name.

    That is so if a line above it is as full, since such a line is no title, but the real header.
    """
    for other in candidates:
        is_above = other.line_number < header.line_number and other.delimiter == header.delimiter
        if is_above and other.filled_cells >= max(2, header.filled_cells):
            return True
    return False


def _csv_lines(stream: IO[str]) -> Iterator[str]:
    for line, _ in read_lines(stream):
        if isinstance(line, RowError):
            raise csv.Error(TOO_LARGE)
        yield line.rstrip("\x1a")
