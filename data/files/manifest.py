"""Builds the manifest of a source: its files cut into chunks, and a fingerprint. This never scans the data."""

import functools
import hashlib
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
import pyarrow as pa

from isotrain.common.errors import RowError, UserError, reason
from isotrain.configs.schema import DataConfig
from isotrain.data.batch import Ints
from isotrain.data.files.container import (
    BLANKS,
    HEAD_BYTES,
    Chunk,
    Container,
    Record,
    Select,
    Selection,
    open_lines,
    open_text,
)
from isotrain.data.files.storage import File

T = TypeVar("T")

LINE_CHUNK_BYTES = 1 << 20
_MAX_LINE_CHUNKS = 1 << 16  # in a source; more data gets larger chunks
PEEKED_ROWS = 64
_PEEKED_BYTES = 4 << 20  # of each file

# Files of each kind begin with these bytes.
_PARQUET = b"PAR1"
_ARROW_FILE = b"ARROW1"
_ARROW_STREAM = b"\xff\xff\xff\xff"
_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"BZh9", b"\xfd7zXZ")  # zip and xlsx, xls, bzip2, xz
_NEVER_EMPTY = (".parquet", ".arrow", ".gz", ".zst")

# What start-up learns of a file: its container unless it is blank, `Container.cut`, and a digest of that and its ends.
Outline = tuple[Container | None, dict[int, int], bytes]


class Ranks(Protocol):
    """The part of `parallel.World` by which a job opens its data once for all ranks. The bodies serve a lone one."""

    @property
    def rank(self) -> int:
        return 0

    @property
    def size(self) -> int:
        return 1

    def gather(self, value: T) -> list[T]:
        return [value]

    def on_main(self, action: Callable[[], T]) -> T:
        return action()

    def sync_errors(self) -> AbstractContextManager[None]:
        return nullcontext()


class OneRank(Ranks):
    """Stands for a process that does all the work itself."""


def share_of(items: Sequence[T], ranks: Ranks) -> Sequence[T]:
    """Returns this rank's run of the items."""
    return items[len(items) * ranks.rank // ranks.size : len(items) * (ranks.rank + 1) // ranks.size]


@dataclass(frozen=True, eq=False)
class Manifest:
    """A manifest lists the chunks of a source, or of an evaluation set. They are numbered in file order."""

    name: str
    containers: list[Container]  # of the files that have any chunk
    first_chunks: Ints  # the number of each container's first chunk, and then the number of chunks
    starts: Ints  # each chunk's `Chunk.start`
    sizes: Ints  # and its stored bytes
    fingerprint: str  # of each file's first and last bytes, and how it can be cut; not of names or paths
    files: Sequence[File] = ()
    merged_bytes: int = 0  # see `build_manifest`

    @functools.cached_property
    def size(self) -> int:
        return int(self.sizes.sum())

    def chunk(self, number: int) -> Chunk:
        file = int(np.searchsorted(self.first_chunks, number, side="right")) - 1
        stop = int(self.starts[number + 1]) if number + 1 < self.first_chunks[file + 1] else None
        return Chunk(self.containers[file], int(self.starts[number]), int(self.sizes[number]), stop)

    def records(self, chunks: Iterable[int] | None = None, rows_of_each: int | None = None) -> Iterator[Record]:
        """Yields the rows of the chunks with these numbers, or else all rows in file order."""
        for number in range(len(self.sizes)) if chunks is None else chunks:
            yield from itertools.islice(read_chunk(self.chunk(number)), rows_of_each)

    def spread_files(self, count: int = 32) -> list[range]:
        """Returns the numbers of the chunks of up to `count` files, spread over the source."""
        files = [range(*bounds) for bounds in itertools.pairwise(self.first_chunks.tolist())]
        return files[:: math.ceil(len(files) / count)]

    def peek(self) -> Iterator[Record]:
        """Yields the first rows of some files, spread over the source."""
        for chunks in self.spread_files():
            yield from first_few(self.records(chunks[:1]))


def first_few(records: Iterable[Record]) -> Iterator[Record]:
    size = 0
    for record in itertools.islice(records, PEEKED_ROWS):
        yield record
        size += record.size
        if size > _PEEKED_BYTES:
            return


def read_chunk(chunk: Chunk) -> Iterator[Record]:
    """Yields a chunk's records, and names the file if it can't be read."""
    with _naming_errors(chunk.container.file):
        yield from chunk.container.read(chunk)


def build_manifest(
    name: str, files: Sequence[File], config: DataConfig, select: Select, ranks: Ranks, merged_bytes: int = 0
) -> Manifest:
    """Cuts the files into chunks, and checks that they hold at least one row. Each rank examines a share of them.

    Small row groups are joined into chunks of up to about `merged_bytes`.
    """
    repeated, count = Counter(files).most_common(1)[0]
    if count > 1:
        raise UserError(f"{repeated} is listed twice. To repeat data, give it a larger share in data.weights.")
    chunk_bytes = max(LINE_CHUNK_BYTES, sum(file.size for file in files) // _MAX_LINE_CHUNKS)

    def examine(file: File) -> tuple[Container | None, Ints, bytes]:
        """Returns its container, a row with each chunk's start and size, and its digest."""
        read_outline = functools.partial(_read_outline, file, config, select, chunk_bytes)
        with _naming_errors(file):
            if file.is_local:
                container, sizes, digest = read_outline()
            else:
                from isotrain.data.options.remote import cached_outline

                container, sizes, digest = cached_outline(file, _all_if_transformed(select, config), read_outline)
        if container and merged_bytes:
            from isotrain.data.options.many_readers import merge_chunks

            sizes = merge_chunks(container, sizes, chunk_bytes, merged_bytes)
        return container, np.array(list(sizes.items()), np.int64).reshape(-1, 2), digest

    with ranks.sync_errors(), ThreadPoolExecutor(16) as pool:
        share = list(pool.map(examine, share_of(files, ranks)))
    containers, chunks, digests = zip(*itertools.chain(*ranks.gather(share)), strict=True)
    starts, sizes = np.concatenate(chunks).T.copy()
    manifest = Manifest(
        name,
        containers=list(itertools.compress(containers, map(len, chunks))),
        first_chunks=np.cumsum([0, *filter(None, map(len, chunks))]),
        starts=starts,
        sizes=sizes,
        fingerprint=hashlib.sha256(b"".join(digests)).hexdigest(),
        files=files,
        merged_bytes=merged_bytes,
    )
    if ranks.on_main(lambda: next(manifest.records(), None) is None):
        raise UserError(f"{name} holds no rows.")
    return manifest


@contextmanager
def _naming_errors(file: File) -> Iterator[None]:
    """Turns an error in reading into a UserError that names the file."""
    try:
        yield
    except RowError as error:
        raise UserError(f"{file}: {error}.") from None
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise UserError(f"Can't read {file}: {reason(error)}. If it is damaged or cut short, copy it again.") from None


def _all_if_transformed(select: Select, config: DataConfig) -> Select:
    return (lambda names: Selection(list(names), [])) if config.transform else select


def _read_outline(file: File, config: DataConfig, select: Select, chunk_bytes: int) -> Outline:
    head = file.read(0, min(HEAD_BYTES, file.size))
    tail = file.read(max(len(head), file.size - HEAD_BYTES), file.size)
    container = None
    if head.strip() or file.name.lower().endswith(_NEVER_EMPTY):
        container = _open_container(file, head, tail, config, select, chunk_bytes)
    sizes = container.cut() if container else {}
    return container, sizes, hashlib.sha256(head + tail + repr(list(sizes.values())).encode()).digest()


def _open_container(
    file: File, first_bytes: bytes, tail: bytes, config: DataConfig, select: Select, chunk_bytes: int
) -> Container:
    """Chooses the container for a file. Content decides where it can; the name only tells CSV and plain text apart."""
    extension = re.sub(r"\.(gz|zstd?)$", "", file.name.lower()).rpartition(".")[2]
    if not first_bytes:
        raise OSError("it is empty")
    if extension in ("bin", "idx", "npy", "npz"):
        raise RowError("it holds an array, as Megatron and NumPy write tokens. Save them as input_ids in Parquet")
    if first_bytes.startswith(_ARCHIVES):
        raise RowError("it is an archive or a workbook. Unpack it, or save it as CSV; gzip and zstd are read as is")
    is_parquet = first_bytes.startswith(_PARQUET) and extension not in ("txt", "csv", "tsv")
    if is_parquet or first_bytes.startswith((_ARROW_FILE, _ARROW_STREAM)):
        from isotrain.data.options.columnar import Arrow, Parquet

        select = _all_if_transformed(select, config)
        return Parquet(file, select) if is_parquet else Arrow(file, select, first_bytes.startswith(_ARROW_FILE))

    text, head = open_text(file, first_bytes)
    if extension in ("csv", "tsv"):
        from isotrain.data.options.sequential import Table

        return Table(text, head, select, config, is_tsv=extension == "tsv")

    first_line, _, rest = re.sub("\r\n?", "\n", head).lstrip().partition("\n")
    first_line = first_line.rstrip()
    text_keys = [] if config.transform else config.text_keys  # they name the columns that a transform gives
    if extension == "txt" and not (first_line.startswith('{"') and first_line.endswith("}")):
        from isotrain.data.options.sequential import END_OF_TEXT, Passages

        column = text_keys[0] if text_keys else "text"
        ends = f"{head}\n{tail.decode(errors='ignore')}".replace("\r", "\n")
        if config.text_unit == "line" and not END_OF_TEXT.search(ends):
            return open_lines(text, head, column, chunk_bytes)
        return Passages(text, column, config.text_unit)

    if extension not in ("json", "jsonl", "ndjson") and not first_line.startswith(("{", "[")):
        raise RowError("it is not Parquet, Arrow or JSON. For CSV, TSV or plain text, name it .csv, .tsv or .txt")
    if head.strip(BLANKS) and not re.search(r"(^|[\r\n])[ \t\ufeff]*[{\[]", head):
        raise RowError("it is not JSON, in spite of its name")
    first_row_runs_on = first_line == "{" or (extension == "json" and rest.strip() and not first_line.endswith("}"))
    if head.lstrip(BLANKS).startswith("[") or first_row_runs_on:
        from isotrain.data.options.sequential import JsonValues, begins_with_chat

        lists_are_rows = config.data_type != "plaintext" and text_keys in ([], ["messages"]) and begins_with_chat(head)
        fills_a_line = first_line.endswith("]") or (extension != "json" and not rest)  # or is longer than the head
        if not (lists_are_rows and fills_a_line):
            return JsonValues(text, lists_are_rows)
    return open_lines(text, head, None, chunk_bytes)
