"""Reads CSV and TSV files, as spreadsheets and people write them."""

import csv
import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from isotrain.common.errors import RowError, UserError
from isotrain.configs.schema import DataConfig
from isotrain.data.files.container import MAX_ROW_BYTES, TOO_LARGE, Select
from isotrain.data.files.textual import BLANKS, TextFile, read_lines
from isotrain.data.options.sequential import RawRows, SequentialContainer

_MAX_HEADER_LINE = 20


class _Header(NamedTuple):
    """A line cut at a delimiter, which may turn out to be the table's header."""

    line_number: int
    delimiter: str
    names: list[str]  # in lower case, or as `data.text_keys` spells them
    cells: list[str]  # as the file spells them

    @property
    def filled_cells(self) -> int:
        return len(self.names) - self.names.count("")


class Table(SequentialContainer):
    """Reads a table. Its header is the first line with known columns under some delimiter; titles may precede it."""

    def __init__(self, text: TextFile, head: str, select: Select, config: DataConfig, is_tsv: bool) -> None:
        """`head` is the beginning of the text. A transform gets the columns' names as the file spells them."""
        super().__init__(text)
        candidates = _possible_headers(head, "\t,;|" if is_tsv else ",;\t|", config.text_keys)
        header = _known_header(candidates, select) or _first_after_titles(candidates)
        self.header = header._replace(names=header.cells) if config.transform else header
        for name in header.cells if config.transform else select(header.names).names:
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
        return {name: value for name, value in zip(names, raw, strict=False) if name}


def _possible_headers(head: str, delimiters: str, wanted: list[str]) -> list[_Header]:
    """Cuts each of the first lines at each delimiter. For each line, the cut into most cells comes first."""
    spellings = {name.lower(): name for name in wanted}
    lines = re.split("\r\n|\r|\n", head)[:_MAX_HEADER_LINE]
    headers = []
    for line_number, line in enumerate(lines, 1):
        for delimiter in delimiters:
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
            names = [spellings.get(cell.lower(), cell.lower()) for cell in cells]
            headers.append(_Header(line_number, delimiter, names, cells))
    return sorted(headers, key=lambda header: (header.line_number, -len(header.names)))


def _known_header(candidates: list[_Header], select: Select) -> _Header | None:
    """Returns the first candidate that has known columns, and isn't a line of data."""
    known: list[tuple[_Header, int]] = []  # each with its number of known columns
    for header in candidates:
        try:
            used = select(header.names).main
        except RowError:
            continue
        if len(used) == len(header.names) or not _is_data(header, candidates):
            known.append((header, len(used)))
    wider = [header for header, used_count in known if used_count > 1]
    if wider and known[0][0].filled_cells == 1:  # a title may spell a column's name, as History does
        return wider[0]
    return known[0][0] if known else None


def _first_after_titles(candidates: list[_Header]) -> _Header:
    """Without known columns, only a lone cell with empty ones beside it, as spreadsheets write it, is a title."""
    titles = {header.line_number for header in candidates if len(header.names) > 1 or not header.filled_cells}
    titles -= {header.line_number for header in candidates if header.filled_cells > 1}
    return next((header for header in candidates if header.line_number not in titles), candidates[0])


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
