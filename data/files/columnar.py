"""Parquet and Arrow files. Each is read with its own schema, and only the columns that are needed."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from isotrain.configs.errors import RowError
from isotrain.data.files.container import MAX_ROW_BYTES, TOO_LARGE, Container, Record, Select, Unit
from isotrain.data.files.storage import File

_BATCH_ROWS = 128
_SMALL_STREAM = 16 << 20


class _Columnar(Container):
    def records(self, batch: pa.RecordBatch, first_row: int, start: int, stop: int) -> Iterator[Record]:
        """The rows of a batch that is stored between `start` and `stop` of its unit."""
        for at in range(0, len(batch), _BATCH_ROWS):
            part = batch.slice(at, _BATCH_ROWS)
            size = sum(map(_content_bytes, part.columns))
            for index in range(len(part)):
                raw: Any = (part, index)
                if size > MAX_ROW_BYTES and sum(map(_content_bytes, part.slice(index, 1).columns)) > MAX_ROW_BYTES:
                    raw = RowError(TOO_LARGE)
                offset = start + (stop - start) * (at + index) // len(batch)
                yield Record(self, first_row + at + index, raw, size // len(part), offset)

    def decode(self, raw: tuple[pa.RecordBatch, int]) -> Any:
        batch, index = raw
        try:
            row = batch.slice(index, 1).to_pylist(maps_as_pydicts="lossy")[0]
        except UnicodeDecodeError:
            raise RowError("the text is not valid UTF-8") from None
        return {name: _without_filler(value) for name, value in row.items()}

    def describe(self, where: int) -> str:
        return f"row {where + 1}"


class Parquet(_Columnar):
    """A unit is a row group."""

    def __init__(self, file: File, select: Select) -> None:
        super().__init__(file)
        footer = _footer(file)
        self.columns = select(footer.schema.to_arrow_schema().names)
        groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
        self.first_rows = [0, *itertools.accumulate(group.num_rows for group in groups)]
        self.units = [
            Unit(self, index, sum(group.column(column).total_compressed_size for column in range(group.num_columns)))
            for index, group in enumerate(groups)
            if group.num_rows
        ]

    def read(self, unit: Unit) -> Iterator[Record]:
        first, done = self.first_rows[unit.start], 0
        rows = self.first_rows[unit.start + 1] - first
        with self.file.open() as stream:
            # Without a buffer size, Arrow reads a whole column chunk at once.
            reader = pq.ParquetFile(
                stream,
                metadata=_footer(self.file),
                buffer_size=1 << 20,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            for batch in reader.iter_batches(_BATCH_ROWS, [unit.start], self.columns, use_threads=False):
                start, stop = unit.size * done // rows, unit.size * (done + len(batch)) // rows
                yield from self.records(batch, first + done, start, stop)
                done += len(batch)


@functools.lru_cache(maxsize=64)
def _footer(file: File) -> pq.FileMetaData:
    with file.open() as stream:
        return pq.read_metadata(stream)


class Arrow(_Columnar):
    """Either IPC layout. A unit is a record batch, except in a stream that is small or would have to be downloaded."""

    def __init__(self, file: File, select: Select, has_footer: bool) -> None:
        super().__init__(file)
        self.has_footer = has_footer
        self.is_cut = has_footer or (file.is_local and file.size > _SMALL_STREAM)
        with self._open() as stream:
            reader = pa.ipc.open_file(stream) if has_footer else pa.ipc.open_stream(stream)
            self.columns = select(reader.schema.names)
            if self.is_cut:
                count = reader.num_record_batches if has_footer else sum(1 for _ in reader)  # mapped, so headers only
                self.units = [Unit(self, index, file.size // count) for index in range(count)]

    def _open(self) -> Any:
        stream = self.file.open()
        if not self.file.is_local:
            return stream
        stream.close()
        return pa.memory_map(self.file.url)

    def _batches(self, stream: Any, start: int) -> Iterable[pa.RecordBatch]:
        if not self.has_footer:
            return itertools.islice(pa.ipc.open_stream(stream), start, None)
        reader = pa.ipc.open_file(stream)
        return map(reader.get_batch, range(start, reader.num_record_batches))

    def read(self, unit: Unit) -> Iterator[Record]:
        first, start = unit.start << 32, 0  # `where` is a batch, and a row counted from its start
        with self._open() as stream:
            for batch in itertools.islice(self._batches(stream, unit.start), 1 if self.is_cut else None):
                stop = unit.size if self.is_cut else stream.tell()
                yield from self.records(batch.select(self.columns), first, start, stop)
                first, start = first + len(batch), stop

    def describe(self, where: int) -> str:
        with self._open() as stream:
            before = sum(map(len, itertools.islice(self._batches(stream, 0), where >> 32)))
        return super().describe(before + (where & 0xFFFFFFFF))


def _content_bytes(array: pa.Array) -> int:
    """The size of the values. Arrow's own `nbytes` depends on its version, and the data order must not."""
    kind = array.type
    if isinstance(array, pa.ExtensionArray):
        return _content_bytes(array.storage)
    if pa.types.is_dictionary(kind):
        return _content_bytes(array.dictionary_decode())
    if pa.types.is_struct(kind):
        return sum(map(_content_bytes, array.flatten()))
    if pa.types.is_map(kind):
        return _content_bytes(array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
    if pa.types.is_nested(kind):
        return _content_bytes(array.flatten())
    if pa.types.is_string_view(kind):
        return _content_bytes(array.cast(pa.large_string()))
    if kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return int(pc.sum(pc.binary_length(array)).as_py() or 0)
    return 8 * len(array)


def _without_filler(value: Any) -> Any:
    """Arrow gives every struct the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {name: _without_filler(item) for name, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_filler(item) for item in value]
    return value
