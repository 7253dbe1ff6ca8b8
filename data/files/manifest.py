"""Builds the manifest of a source: its files cut into chunks, and a fingerprint. This never scans the data."""

import hashlib
import itertools
import math
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa

from isotrain.configs.errors import RowError, UserError, reason
from isotrain.configs.schema import DataConfig
from isotrain.data.files.columnar import Arrow, Parquet
from isotrain.data.files.container import Chunk, Container, Record, Select
from isotrain.data.files.storage import File
from isotrain.data.files.tables import Table
from isotrain.data.files.text_file import HEAD_BYTES, TextFile
from isotrain.data.files.textual import JsonValues, Lines, Passages

LINE_CHUNK_BYTES = 1 << 20
_MAX_LINE_CHUNKS = 1 << 16  # in a source; more data gets larger chunks
_PEEKED_FILES = 32
_PEEKED_ROWS = 64

# Files of each kind begin with these bytes.
_PARQUET = b"PAR1"
_ARROW_FILE = b"ARROW1"
_ARROW_STREAM = b"\xff\xff\xff\xff"
_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"BZh9", b"\xfd7zXZ")  # zip and xlsx, xls, bzip2, xz


@dataclass(frozen=True)
class Manifest:
    """A manifest lists the chunks of a source, or of an evaluation set, in file order."""

    name: str
    chunks: list[Chunk]
    fingerprint: str  # of the chunks' sizes and each file's first and last bytes; not of names or paths

    @property
    def size(self) -> int:
        return sum(chunk.size for chunk in self.chunks)

    def peek(self) -> Iterator[Record]:
        """Yields the first rows of some files, spread over the source."""
        first_chunks = [chunk for chunk in self.chunks if chunk is chunk.container.chunks[0]]
        stride = math.ceil(len(first_chunks) / _PEEKED_FILES)
        for chunk in first_chunks[::stride]:
            yield from itertools.islice(read_chunk(chunk), _PEEKED_ROWS)


def build_manifest(name: str, files: list[File], config: DataConfig, select: Select) -> Manifest:
    """Cuts the files into chunks, and checks that they hold at least one row."""
    if len(set(files)) < len(files):
        repeated = next(file for file in files if files.count(file) > 1)
        raise UserError(f"{repeated} is listed twice. To repeat data, give it a larger share in data.weights.")
    total_bytes = sum(file.size for file in files)
    chunk_bytes = max(LINE_CHUNK_BYTES, total_bytes // _MAX_LINE_CHUNKS)

    chunks: list[Chunk] = []
    fingerprint = hashlib.sha256()
    with ThreadPoolExecutor(16) as pool:
        for file_chunks, digest in pool.map(lambda file: _examine(file, config, select, chunk_bytes), files):
            chunks += file_chunks
            fingerprint.update(digest)

    if not any(map(_has_rows, chunks)):
        raise UserError(f"{name} holds no rows. Check the path and the files.")
    return Manifest(name, chunks, fingerprint.hexdigest())


def read_chunk(chunk: Chunk) -> Iterator[Record]:
    """Yields a chunk's records, and names the file if it can't be read."""
    with _naming_errors(chunk.container.file):
        yield from chunk.container.read(chunk)


def _has_rows(chunk: Chunk) -> bool:
    return next(read_chunk(chunk), None) is not None


def _examine(file: File, config: DataConfig, select: Select, chunk_bytes: int) -> tuple[list[Chunk], bytes]:
    """Returns a file's chunks, and its part of the fingerprint."""
    chunks: list[Chunk] = []
    with _naming_errors(file), file.open() as stream:
        head = stream.read(HEAD_BYTES)
        stream.seek(max(len(head), file.size - HEAD_BYTES))
        tail = stream.read(HEAD_BYTES)
        if head.strip():
            chunks = _open_container(file, head, config, select, chunk_bytes).chunks
    sizes = [chunk.size for chunk in chunks]
    return chunks, hashlib.sha256(head + tail + repr(sizes).encode()).digest()


@contextmanager
def _naming_errors(file: File) -> Iterator[None]:
    """Turns an error in reading into a UserError that names the file."""
    try:
        yield
    except RowError as error:
        raise UserError(f"{file}: {error}.") from None
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise UserError(f"Can't read {file}: {reason(error)}. If it is damaged or cut short, copy it again.") from None


def _open_container(file: File, head: bytes, config: DataConfig, select: Select, chunk_bytes: int) -> Container:
    """Chooses the container for a file. Content decides where it can; the name only tells CSV and plain text apart."""
    uncompressed_name = re.sub(r"\.(gz|zstd?)$", "", file.name.lower())
    extension = uncompressed_name.rpartition(".")[2]
    if head.startswith(_PARQUET) and extension not in ("txt", "csv", "tsv"):
        return Parquet(file, select)
    if head.startswith((_ARROW_FILE, _ARROW_STREAM)):
        return Arrow(file, select, has_footer=head.startswith(_ARROW_FILE))
    if head.startswith(_ARCHIVES):
        raise RowError("it is an archive or a workbook. Unpack it, or save it as CSV; gzip and zstd are read as is")

    text = TextFile(file, head)
    if extension in ("csv", "tsv"):
        return Table(text, select, config.text_keys, is_tsv=extension == "tsv")

    first_line, _, rest = re.sub("\r\n?", "\n", text.head).lstrip().partition("\n")
    first_line = first_line.rstrip()
    starts_with_json_row = first_line.startswith('{"') and first_line.endswith("}")
    if extension == "txt" and not starts_with_json_row:
        column = config.text_keys[0] if config.text_keys else "text"
        if config.text_unit == "line":
            return Lines(text, chunk_bytes, column)
        return Passages(text, column, by_paragraph=config.text_unit == "paragraph")

    if extension not in ("json", "jsonl", "ndjson") and not first_line.startswith(("{", "[")):
        raise RowError("it is not Parquet, Arrow or JSON. For CSV, TSV or plain text, name it .csv, .tsv or .txt")
    first_row_runs_on = extension == "json" and rest.strip() and not first_line.endswith("}")
    if first_line.startswith("[") or first_line == "{" or first_row_runs_on:
        return JsonValues(text)
    return Lines(text, chunk_bytes, column=None)
