"""Reads Parquet and Arrow files. Each is read with its own schema, and only the columns that are needed."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from isotrain.common.errors import RowError, reason
from isotrain.data.files.container import MAX_ROW_BYTES, TOO_LARGE, Chunk, Container, Record, Select, parse_json
from isotrain.data.files.storage import File, traffic

_BATCH_ROWS = 128
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_SMALL_STREAM = 16 << 20
_MAX_EXPANDED_BYTES = 256 << 20
_MAX_EXPANSION = 200
_SIDE_ALLOWANCE = 2  # side columns may be this many times as large as the main ones
# A record's `where` is its chunk's start times this, plus its row's number in that chunk.
_ROWS_PER_CHUNK = 1 << 32


class _Columnar(Container):
    """Parquet and Arrow both arrive in record batches. A record's raw value is a batch and a row's index in it."""

    def select_columns(self, names: list[str], select: Select) -> None:
        self.selection = select(names)
        self.columns = self.selection.main + self.selection.side
        self.unread_columns = [name for name in names if name not in self.columns]

    def records(self, batch: pa.RecordBatch, first_row: int, start: int, stop: int) -> Iterator[Record]:
        """Yields the rows of a batch that is stored between the bytes `start` and `stop` of its chunk."""
        for part_start in range(0, len(batch), _BATCH_ROWS):
            part = self.part(batch, part_start)
            part_bytes = self._size(part)
            row_bytes = part_bytes // len(part)
            for index in range(len(part)):
                raw: Any = (part, index)
                if part_bytes > MAX_ROW_BYTES and self._size(part.slice(index, 1)) > MAX_ROW_BYTES:
                    raw = RowError(TOO_LARGE)
                row = part_start + index
                offset = start + (stop - start) * row // len(batch)
                yield Record(self, first_row + row, raw, row_bytes, offset)

    def decode(self, raw: tuple[pa.RecordBatch, int]) -> Any:
        batch, index = raw
        try:
            row = batch.slice(index, 1).to_pylist(maps_as_pydicts="lossy")[0]
        except (ValueError, OverflowError) as error:  # such as bad UTF-8, or a date that Python can't hold
            raise RowError(f"a value can't be read ({reason(error)})") from None
        row = {name: _without_null_fields(value) for name, value in row.items()}
        for name, kind in _json_columns(batch.schema):
            row[name] = _parse_json_values(row[name], kind, name)
        return row

    def detach(self, record: Record) -> Record:
        if isinstance(record.raw, RowError):
            return record
        batch, index = record.raw
        return record._replace(raw=(pa.concat_batches([batch.slice(index, 1)]), 0))  # concatenating makes a copy

    def describe(self, where: int) -> str:
        return f"row {self.row_numbers([where])[where]}"

    def row_numbers(self, wheres: list[int]) -> dict[int, int]:
        rows_before = functools.cache(self.rows_before)
        return {where: rows_before(where // _ROWS_PER_CHUNK) + where % _ROWS_PER_CHUNK + 1 for where in wheres}

    def part(self, batch: pa.RecordBatch, start: int) -> pa.RecordBatch:
        """Returns the rows from `start` on that are measured together, and that records will refer to."""
        return batch.slice(start, _BATCH_ROWS)

    def rows_before(self, start: int) -> int:
        """Counts the file's rows before the chunk that has this `start`."""
        raise NotImplementedError

    def _size(self, batch: pa.RecordBatch) -> int:
        """Returns the bytes of the main columns. Side columns count only where they'd fill the memory, as images do."""
        main, side = (sum(map(_content_bytes, batch.select(names).columns)) for names in self.selection)
        return max(main, side // _SIDE_ALLOWANCE)


class Parquet(_Columnar):
    """Reads a Parquet file, which is cut between row groups."""

    def __init__(self, file: File, select: Select, outline: tuple[list[str], int] | None = None) -> None:
        """An `outline` from an earlier launch has the columns' names and the footer's bytes, and saves reading that."""
        super().__init__(file)
        if outline is None:
            footer = _footer(file)
            # `footer.schema` would make a cycle, and thousands of footers would wait for the garbage collector.
            outline = pq.ParquetFile(file.open_unbuffered(), metadata=footer).schema_arrow.names, footer.serialized_size
        self.names, self.footer_bytes = outline
        self.select_columns(self.names, select)

    def cut(self) -> dict[int, int]:
        footer = _footer(self.file)
        columns = range(footer.num_columns)
        sizes = {}
        for number in range(footer.num_row_groups):
            group = footer.row_group(number)
            if group.num_rows:
                sizes[number] = sum([group.column(column).total_compressed_size for column in columns])
        return sizes

    def read(self, chunk: Chunk) -> Iterator[Record]:
        footer = _footer(self.file)
        numbers = range(chunk.start, chunk.stop or footer.num_row_groups)
        row_count = sum(footer.row_group(number).num_rows for number in numbers)
        rows_read = 0
        for number in numbers:
            for batch in self._batches(footer, number):
                start = chunk.size * rows_read // row_count
                stop = chunk.size * (rows_read + len(batch)) // row_count
                yield from self.records(batch, chunk.start * _ROWS_PER_CHUNK + rows_read, start, stop)
                rows_read += len(batch)

    def rows_before(self, start: int) -> int:
        footer = _footer(self.file)
        return sum(footer.row_group(number).num_rows for number in range(start))

    def _batches(self, footer: pq.FileMetaData, number: int) -> Iterator[pa.RecordBatch]:
        group = footer.row_group(number)
        leaves = [group.column(column) for column in range(group.num_columns)]
        prefixes = tuple(f"{name}." for name in self.columns)
        leaves = [leaf for leaf in leaves if f"{leaf.path_in_schema}.".startswith(prefixes)]
        _check_expansion(leaves, number)
        reader = pq.ParquetFile(
            self.file.open_unbuffered(),
            metadata=footer,
            read_dictionary=[leaf.path_in_schema for leaf in leaves if _repeats_long_text(leaf, group.num_rows)],
            buffer_size=1 << 20,  # without one, Arrow reads all of a row group's column at once
            pre_buffer=False,
            page_checksum_verification=True,
        )
        yield from reader.iter_batches(_BATCH_ROWS, [number], self.columns, use_threads=False)


@functools.lru_cache(maxsize=64)
def _footer(file: File) -> pq.FileMetaData:
    return pq.read_metadata(file.open_unbuffered())


def _check_expansion(leaves: list[pq.ColumnChunkMetaData], number: int) -> None:
    """Refuses a row group by its footer, before a few bytes of it can fill the memory."""
    stored = sum(leaf.total_compressed_size for leaf in leaves)
    expanded = sum(max(leaf.total_uncompressed_size, 8 * leaf.num_values) for leaf in leaves)
    if expanded > max(_MAX_EXPANDED_BYTES, _MAX_EXPANSION * stored):
        raise RowError(
            f"row group {number + 1} expands from {stored:,} bytes to {expanded >> 20:,} MiB. The limit is "
            f"{_MAX_EXPANDED_BYTES >> 20} MiB or {_MAX_EXPANSION} times, whichever is more. Write smaller row groups"
        )


def _repeats_long_text(leaf: pq.ColumnChunkMetaData, rows: int) -> bool:
    """Says whether a batch of a column might be huge, if each of its values were copied out of its dictionary."""
    if leaf.physical_type != "BYTE_ARRAY" or not leaf.has_dictionary_page:
        return False
    index_bytes = leaf.total_compressed_size - (leaf.data_page_offset - leaf.dictionary_page_offset)
    repeats = index_bytes < leaf.num_values + 256  # values that all differ take over a byte each, after a header
    batch_values = leaf.num_values * _BATCH_ROWS // max(rows, _BATCH_ROWS)
    return bool(repeats and batch_values * leaf.total_uncompressed_size > _MAX_EXPANDED_BYTES)


class Arrow(_Columnar):
    """Reads either Arrow IPC layout: a file, which has a footer, or a stream, which has none.

    It is cut between record batches. But a stream is one chunk if it is small, or would have to be downloaded first.
    """

    def __init__(self, file: File, select: Select, has_footer: bool) -> None:
        super().__init__(file)
        self.has_footer = has_footer
        self.is_cut = has_footer or (file.is_local and file.size > _SMALL_STREAM)
        with self._open() as stream:
            reader = self._reader(stream)
            self.select_columns(reader.schema.names, select)
            self.batch_count = 1
            if has_footer:
                self.batch_count = reader.num_record_batches
            elif self.is_cut:
                self.batch_count = sum(1 for _ in reader)  # the file is mapped, so this reads only the headers

    def cut(self) -> dict[int, int]:
        return dict.fromkeys(range(self.batch_count), self.file.size // self.batch_count)

    def read(self, chunk: Chunk) -> Iterator[Record]:
        first_row = chunk.start * _ROWS_PER_CHUNK
        start = 0
        with self._open() as stream:
            for batch in self._batches(stream, chunk.start, chunk.stop):
                stop = stream.tell()
                if self.is_cut:
                    stop = start + self.file.size // self.batch_count
                yield from self.records(batch.select(self.columns), first_row, start, stop)
                first_row += len(batch)
                start = stop

    def rows_before(self, start: int) -> int:
        with self._open() as stream:
            return sum(map(len, self._batches(stream, 0, start)))

    def part(self, batch: pa.RecordBatch, start: int) -> pa.RecordBatch:
        """Copies the rows out of the memory map, since touching one whose file has been cut short ends the process."""
        self._check_size()
        part = pa.concat_batches([super().part(batch, start)])
        if self.file.is_local:
            traffic.bytes_read += part.nbytes
        return part

    def _check_size(self) -> None:
        if self.file.is_local:
            self.file.read(0, 1)

    def _open(self) -> Any:
        """Opens the file, as a memory map if it is local."""
        self._check_size()
        if self.file.is_local:
            return pa.memory_map(self.file.url)
        return self.file.open_unbuffered() if self.has_footer else self.file.open()

    def _reader(self, stream: Any) -> Any:
        return pa.ipc.open_file(stream) if self.has_footer else pa.ipc.open_stream(stream)

    def _batches(self, stream: Any, start: int, stop: int | None) -> Iterator[pa.RecordBatch]:
        """Yields the record batches from number `start` on, up to `stop` or the end."""
        reader = self._reader(stream)
        batches: Iterator[pa.RecordBatch]
        if self.has_footer:
            batches = map(reader.get_batch, range(reader.num_record_batches)[start:stop])
        else:
            batches = itertools.islice(reader, start, stop)
        for batch in batches:
            yield batch
            self._check_size()


def _content_bytes(array: pa.Array) -> int:
    """Returns the size of an array's values. Arrow's own `nbytes` depends on its version; the data order must not."""
    kind = array.type
    if isinstance(array, pa.ExtensionArray):
        return _content_bytes(array.storage)
    if pa.types.is_dictionary(kind):
        if kind.value_type not in _TEXT_TYPES:
            return _content_bytes(array.dictionary_decode())
        lengths = pc.binary_length(array.dictionary).take(array.indices)  # decoding could take gigabytes
        return int(pc.sum(lengths).as_py() or 0)
    if pa.types.is_struct(kind):
        return sum(map(_content_bytes, array.flatten()))
    if pa.types.is_map(kind):
        list_of_pairs = pa.list_(pa.struct([kind.key_field, kind.item_field]))
        return _content_bytes(array.cast(list_of_pairs))
    if pa.types.is_nested(kind):
        return _content_bytes(array.flatten())
    if pa.types.is_string_view(kind):
        return _content_bytes(array.cast(pa.large_string()))
    if kind in _TEXT_TYPES:
        return int(pc.sum(pc.binary_length(array)).as_py() or 0)
    return 8 * len(array)


@functools.lru_cache
def _json_columns(schema: pa.Schema) -> list[tuple[str, pa.DataType]]:
    return [(column.name, column.type) for column in schema if "arrow.json" in str(column.type)]


def _parse_json_values(value: Any, kind: pa.DataType, name: str) -> Any:
    """Parses what has Arrow's JSON type, which `datasets` gives to values whose types differ from row to row."""
    if isinstance(value, list):
        return [_parse_json_values(item, getattr(kind, "value_type", kind), name) for item in value]
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {key: _parse_json_values(item, kind.field(key).type, key) for key, item in value.items()}
    if not isinstance(value, str) or not isinstance(kind, pa.JsonType):
        return value
    parsed = parse_json(value)
    # It stores a text that is itself JSON, such as 1.50 or true, without quotes.
    return value if name in ("content", "value") and not isinstance(parsed, str | list | None) else parsed


def _without_null_fields(value: Any) -> Any:
    """Removes null fields at any depth, since Arrow gives every struct the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {name: _without_null_fields(item) for name, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_null_fields(item) for item in value]
    return value
