"""Reads Parquet and Arrow files. Each is read with its own schema, and only the columns that are needed."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from isotrain.configs.errors import RowError
from isotrain.data.files.container import MAX_ROW_BYTES, TOO_LARGE, Chunk, Container, Record, Select
from isotrain.data.files.storage import File

_BATCH_ROWS = 128
_SMALL_STREAM = 16 << 20
# An Arrow record's `where` is its chunk's number times this, plus its row's number in that chunk.
_ROWS_PER_CHUNK = 1 << 32


class _Columnar(Container):
    """Parquet and Arrow both arrive in record batches. A record's raw value is a batch and a row's index in it."""

    def records(self, batch: pa.RecordBatch, first_row: int, start: int, stop: int) -> Iterator[Record]:
        """Yields the rows of a batch that is stored between the bytes `start` and `stop` of its chunk."""
        for part_start in range(0, len(batch), _BATCH_ROWS):
            part = batch.slice(part_start, _BATCH_ROWS)
            part_bytes = _batch_bytes(part)
            row_bytes = part_bytes // len(part)
            for index in range(len(part)):
                raw: Any = (part, index)
                if part_bytes > MAX_ROW_BYTES and _batch_bytes(part.slice(index, 1)) > MAX_ROW_BYTES:
                    raw = RowError(TOO_LARGE)
                row = part_start + index
                offset = start + (stop - start) * row // len(batch)
                yield Record(self, first_row + row, raw, row_bytes, offset)

    def decode(self, raw: tuple[pa.RecordBatch, int]) -> Any:
        batch, index = raw
        try:
            row = batch.slice(index, 1).to_pylist(maps_as_pydicts="lossy")[0]
        except UnicodeDecodeError:
            raise RowError("the text is not valid UTF-8") from None
        return {name: _without_null_fields(value) for name, value in row.items()}

    def describe(self, where: int) -> str:
        return f"row {where + 1}"


class Parquet(_Columnar):
    """Reads a Parquet file. A chunk is a row group."""

    def __init__(self, file: File, select: Select) -> None:
        super().__init__(file)
        footer = _footer(file)
        self.columns = select(footer.schema.to_arrow_schema().names)
        self.first_rows = [0]  # of each row group, and then the number of rows
        self.chunks = []
        for number in range(footer.num_row_groups):
            group = footer.row_group(number)
            self.first_rows.append(self.first_rows[-1] + group.num_rows)
            if group.num_rows:
                size = sum(group.column(column).total_compressed_size for column in range(group.num_columns))
                self.chunks.append(Chunk(self, number, size))

    def read(self, chunk: Chunk) -> Iterator[Record]:
        first_row = self.first_rows[chunk.start]
        row_count = self.first_rows[chunk.start + 1] - first_row
        rows_read = 0
        with self.file.open() as stream:
            # Without a buffer size, Arrow reads all of a row group's column at once.
            reader = pq.ParquetFile(
                stream,
                metadata=_footer(self.file),
                buffer_size=1 << 20,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            for batch in reader.iter_batches(_BATCH_ROWS, [chunk.start], self.columns, use_threads=False):
                start = chunk.size * rows_read // row_count
                stop = chunk.size * (rows_read + len(batch)) // row_count
                yield from self.records(batch, first_row + rows_read, start, stop)
                rows_read += len(batch)


@functools.lru_cache(maxsize=64)
def _footer(file: File) -> pq.FileMetaData:
    with file.open() as stream:
        return pq.read_metadata(stream)


class Arrow(_Columnar):
    """Reads either Arrow IPC layout: a file, which has a footer, or a stream, which has none.

    A chunk is a record batch. But a stream is one chunk if it is small, or would have to be downloaded to be cut.
    """

    def __init__(self, file: File, select: Select, has_footer: bool) -> None:
        super().__init__(file)
        self.has_footer = has_footer
        self.is_cut = has_footer or (file.is_local and file.size > _SMALL_STREAM)
        with self._open() as stream:
            reader = pa.ipc.open_file(stream) if has_footer else pa.ipc.open_stream(stream)
            self.columns = select(reader.schema.names)
            if self.is_cut:
                count = self._count_batches(reader)
                self.chunks = [Chunk(self, number, file.size // count) for number in range(count)]

    def read(self, chunk: Chunk) -> Iterator[Record]:
        first_row = chunk.start * _ROWS_PER_CHUNK
        start = 0
        with self._open() as stream:
            batches = self._batches(stream, chunk.start)
            if self.is_cut:
                batches = itertools.islice(batches, 1)
            for batch in batches:
                stop = chunk.size if self.is_cut else stream.tell()
                yield from self.records(batch.select(self.columns), first_row, start, stop)
                first_row += len(batch)
                start = stop

    def describe(self, where: int) -> str:
        chunk_number, row = divmod(where, _ROWS_PER_CHUNK)
        with self._open() as stream:
            earlier_batches = itertools.islice(self._batches(stream, 0), chunk_number)
            earlier_rows = sum(map(len, earlier_batches))
        return super().describe(earlier_rows + row)

    def _open(self) -> Any:
        """Opens the file, as a memory map if it is local."""
        stream = self.file.open()  # which also checks that a local file hasn't changed
        if not self.file.is_local:
            return stream
        stream.close()
        return pa.memory_map(self.file.url)

    def _count_batches(self, reader: Any) -> int:
        if self.has_footer:
            return int(reader.num_record_batches)
        return sum(1 for _ in reader)  # the file is mapped, so this reads only the headers

    def _batches(self, stream: Any, start: int) -> Iterable[pa.RecordBatch]:
        """Returns the record batches from number `start` on."""
        if not self.has_footer:
            return itertools.islice(pa.ipc.open_stream(stream), start, None)
        reader = pa.ipc.open_file(stream)
        return map(reader.get_batch, range(start, reader.num_record_batches))


def _batch_bytes(batch: pa.RecordBatch) -> int:
    return sum(map(_content_bytes, batch.columns))


def _content_bytes(array: pa.Array) -> int:
    """Returns the size of an array's values. Arrow's own `nbytes` depends on its version; the data order must not."""
    kind = array.type
    if isinstance(array, pa.ExtensionArray):
        return _content_bytes(array.storage)
    if pa.types.is_dictionary(kind):
        return _content_bytes(array.dictionary_decode())
    if pa.types.is_struct(kind):
        return sum(map(_content_bytes, array.flatten()))
    if pa.types.is_map(kind):
        list_of_pairs = pa.list_(pa.struct([kind.key_field, kind.item_field]))
        return _content_bytes(array.cast(list_of_pairs))
    if pa.types.is_nested(kind):
        return _content_bytes(array.flatten())
    if pa.types.is_string_view(kind):
        return _content_bytes(array.cast(pa.large_string()))
    if kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return int(pc.sum(pc.binary_length(array)).as_py() or 0)
    return 8 * len(array)


def _without_null_fields(value: Any) -> Any:
    """Removes null fields at any depth, since Arrow gives every struct the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {name: _without_null_fields(item) for name, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_null_fields(item) for item in value]
    return value
