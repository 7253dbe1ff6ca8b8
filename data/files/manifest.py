"""Builds the manifest of a source: its files cut into chunks, and a fingerprint. This never scans the data."""

import functools
import hashlib
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from huggingface_hub import constants

from isotrain.common.errors import RowError, UserError, reason
from isotrain.configs.schema import DataConfig
from isotrain.data.edges.ranks import Ranks
from isotrain.data.options.columnar import Arrow, Parquet
from isotrain.data.files.container import Chunk, Container, Record, Select, Selection
from isotrain.data.files.ranges import open_unbuffered
from isotrain.data.files.storage import File, checksums, stride_for
from isotrain.data.options.tables import Table
from isotrain.data.files.textual import (
    BLANKS,
    END_OF_TEXT,
    HEAD_BYTES,
    JsonValues,
    Lines,
    Passages,
    TextFile,
    begins_with_chat,
)

LINE_CHUNK_BYTES = 1 << 20
_MAX_LINE_CHUNKS = 1 << 16  # in a source; more data gets larger chunks
_CHUNK_OVER_FOOTER = 16  # reading a chunk may take reading its footer again, which should add little
_PEEKED_FILES = 32
PEEKED_ROWS = 64
_PEEKED_BYTES = 4 << 20  # of each file

# Files of each kind begin with these bytes.
_PARQUET = b"PAR1"
_ARROW_FILE = b"ARROW1"
_ARROW_STREAM = b"\xff\xff\xff\xff"
_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"BZh9", b"\xfd7zXZ")  # zip and xlsx, xls, bzip2, xz
_NEVER_EMPTY = (".parquet", ".arrow", ".gz", ".zst")


_Int64s = npt.NDArray[np.int64]
_Cut = tuple[Container | None, dict[int, int], bytes]  # a file's container, its chunks' sizes, and its digest


@dataclass(frozen=True, eq=False)
class Manifest:
    """A manifest lists the chunks of a source, or of an evaluation set. They are numbered in file order."""

    name: str
    containers: list[Container]  # of the files that have any chunk
    first_chunks: _Int64s  # the number of each container's first chunk, and then the number of chunks
    starts: _Int64s  # each chunk's `Chunk.start`
    sizes: _Int64s  # and its stored bytes
    fingerprint: str  # of each file's first and last bytes, and how it can be cut; not of names or paths
    files: Sequence[File] = ()
    merged_bytes: int = 0  # see `build_manifest`

    @functools.cached_property
    def size(self) -> int:
        return int(self.sizes.sum())

    def chunk(self, number: int) -> Chunk:
        file = int(np.searchsorted(self.first_chunks, number, side="right")) - 1
        stop = None
        if number + 1 < self.first_chunks[file + 1]:
            stop = int(self.starts[number + 1])
        return Chunk(self.containers[file], int(self.starts[number]), int(self.sizes[number]), stop)

    def records(self) -> Iterator[Record]:
        """Yields all rows in file order."""
        for number in range(len(self.sizes)):
            yield from read_chunk(self.chunk(number))

    def spread_chunks(self, count: int) -> list[Chunk]:
        """Returns the first chunks of up to `count` files, spread over the source."""
        stride = math.ceil(len(self.containers) / count)
        return [self.chunk(number) for number in self.first_chunks[:-1:stride]]

    def peek(self) -> Iterator[Record]:
        """Yields the first rows of some files, spread over the source."""
        for chunk in self.spread_chunks(_PEEKED_FILES):
            size = 0
            for record in itertools.islice(read_chunk(chunk), PEEKED_ROWS):
                yield record
                size += record.size
                if size > _PEEKED_BYTES:
                    break


class _ExaminedFile(NamedTuple):
    """A file's part of a manifest."""

    container: Container | None  # None for a blank file
    starts: _Int64s
    sizes: _Int64s
    digest: bytes


def build_manifest(
    name: str,
    files: Sequence[File],
    config: DataConfig,
    select: Callable[[Sequence[str]], list[str]],
    ranks: Ranks,
    most_merged_bytes: int = 0,
    side_columns: Callable[[Sequence[str]], Collection[str]] = lambda names: (),
) -> Manifest:
    """Cuts the files into chunks, and checks that they hold at least one row. Each rank examines a share of them.

    Small row groups are joined into chunks of up to about `most_merged_bytes`. `select` and `side_columns` are the
    encoder's methods of those names.
    """
    repeated, count = Counter(files).most_common(1)[0]
    if count > 1:
        raise UserError(f"{repeated} is listed twice. To repeat data, give it a larger share in data.weights.")
    total_bytes = sum(file.size for file in files)
    chunk_bytes = max(LINE_CHUNK_BYTES, total_bytes // _MAX_LINE_CHUNKS)

    def select_both(names: Sequence[str]) -> Selection:
        main = select(names)
        side = side_columns(names)
        return Selection(main, [column for column in names if column in side and column not in main])

    def examine(file: File) -> _ExaminedFile:
        return _examine(file, config, select_both, chunk_bytes, most_merged_bytes)

    first = len(files) * ranks.rank // ranks.size
    stop = len(files) * (ranks.rank + 1) // ranks.size
    with ranks.sync_errors(), ThreadPoolExecutor(16) as pool:
        share = list(pool.map(examine, files[first:stop]))
    examined = list(itertools.chain(*ranks.gather(share)))

    filled = [file for file in examined if len(file.sizes)]
    nothing = np.zeros(0, np.int64)
    manifest = Manifest(
        name,
        containers=[file.container for file in filled if file.container],
        first_chunks=np.cumsum([0, *(len(file.sizes) for file in filled)]),
        starts=np.concatenate([nothing, *(file.starts for file in filled)]),
        sizes=np.concatenate([nothing, *(file.sizes for file in filled)]),
        fingerprint=hashlib.sha256(b"".join(file.digest for file in examined)).hexdigest(),
        files=files,
        merged_bytes=most_merged_bytes,
    )
    if ranks.on_main(lambda: next(manifest.records(), None) is None):
        raise UserError(f"{name} holds no rows. Check the path and the files.")
    return manifest


def fingerprint_content(manifests: Iterable[Manifest], ranks: Ranks) -> str:
    """Returns a further part for the fingerprint of local files, which reads them, each rank a share."""
    files = [container.file for manifest in manifests for container in manifest.containers]
    if not all(file.is_local for file in files):
        return ""
    share = files[len(files) * ranks.rank // ranks.size : len(files) * (ranks.rank + 1) // ranks.size]
    with ranks.sync_errors():
        own = checksums([(file.url, 0, file.size) for file in share], stride_for(sum(file.size for file in files)))
    return ":" + hashlib.sha256(repr(list(itertools.chain(*ranks.gather(own)))).encode()).hexdigest()


def fingerprint_remote_content(manifests: Iterable[Manifest]) -> dict[str, str]:
    """Each server has its own ids of content, so their hash is under a name that only the same URLs give."""
    files = [container.file for manifest in manifests for container in manifest.containers]
    remote = {str(file): file.blob_id or file.version for file in files if not file.is_local}
    urls, ids = (hashlib.sha256(repr(list(part)).encode()).hexdigest() for part in (remote, remote.values()))
    return {f"remote/{urls}": ids} if remote else {}


def read_chunk(chunk: Chunk) -> Iterator[Record]:
    """Yields a chunk's records, and names the file if it can't be read."""
    with _naming_errors(chunk.container.file):
        yield from chunk.container.read(chunk)


def _examine(file: File, config: DataConfig, select: Select, chunk_bytes: int, most_merged_bytes: int) -> _ExaminedFile:
    container, sizes, digest = _recall(file, select) or _read_ends(file, config, select, chunk_bytes)
    merged = sizes
    if container:
        worth_reading = max(chunk_bytes, _CHUNK_OVER_FOOTER * container.footer_bytes)
        merged = _merge(sizes, min(worth_reading, most_merged_bytes))
    starts = np.array(list(merged), np.int64)
    return _ExaminedFile(container, starts, np.array(list(merged.values()), np.int64), digest)


def _read_ends(file: File, config: DataConfig, select: Select, chunk_bytes: int) -> _Cut:
    container = None
    sizes: dict[int, int] = {}
    with _naming_errors(file), open_unbuffered(file) as stream:
        head = stream.read(HEAD_BYTES)
        stream.seek(max(len(head), file.size - HEAD_BYTES))
        tail = stream.read(HEAD_BYTES)
        if head.strip() or file.name.lower().endswith(_NEVER_EMPTY):
            container = _open_container(file, head, tail, config, select, chunk_bytes)
            sizes = container.cut()
    digest = hashlib.sha256(head + tail + repr(list(sizes.values())).encode()).digest()
    note = _note_of(file)
    if note and isinstance(container, Parquet):
        with suppress(OSError):  # the cache may be read-only
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(json.dumps([container.names, container.footer_bytes, list(sizes.items()), digest.hex()]))
    return container, sizes, digest


def _note_of(file: File) -> Path | None:
    """Returns where the hub's cache keeps what was learned of a Parquet file at a commit, which spares its requests."""
    if not (file.url.startswith("hf://") and file.version):
        return None
    name = hashlib.sha256(f"{file.url} {file.version} {file.size}".encode()).hexdigest()
    return Path(constants.HF_ASSETS_CACHE, "isotrain", "parquet-1", f"{name}.json")


def _recall(file: File, select: Select) -> _Cut | None:
    note = _note_of(file)
    if note is None:
        return None
    with _naming_errors(file), suppress(OSError, ValueError):  # there is none, or another rank is just writing it
        names, footer_bytes, sizes, digest = json.loads(note.read_bytes())
        return Parquet(file, select, (names, footer_bytes)), dict(sizes), bytes.fromhex(digest)
    return None


def _merge(sizes: dict[int, int], least_bytes: int) -> dict[int, int]:
    """Joins each chunk with the following ones until it has `least_bytes`."""
    merged: dict[int, int] = {}
    last_start = 0
    for start, size in sizes.items():
        if merged and merged[last_start] < least_bytes:
            merged[last_start] += size
        else:
            merged[start] = size
            last_start = start
    return merged


@contextmanager
def _naming_errors(file: File) -> Iterator[None]:
    """Turns an error in reading into a UserError that names the file."""
    try:
        yield
    except RowError as error:
        raise UserError(f"{file}: {error}.") from None
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise UserError(f"Can't read {file}: {reason(error)}. If it is damaged or cut short, copy it again.") from None


def _open_container(
    file: File, head: bytes, tail: bytes, config: DataConfig, select: Select, chunk_bytes: int
) -> Container:
    """Chooses the container for a file. Content decides where it can; the name only tells CSV and plain text apart."""
    uncompressed_name = re.sub(r"\.(gz|zstd?)$", "", file.name.lower())
    extension = uncompressed_name.rpartition(".")[2]
    if not head:
        raise OSError("it is empty")
    if extension in ("bin", "idx", "npy", "npz"):
        raise RowError("it holds an array, as Megatron and NumPy write tokens. Save them as input_ids in Parquet")
    if head.startswith(_PARQUET) and extension not in ("txt", "csv", "tsv"):
        return Parquet(file, select)
    if head.startswith((_ARROW_FILE, _ARROW_STREAM)):
        return Arrow(file, select, has_footer=head.startswith(_ARROW_FILE))
    if head.startswith(_ARCHIVES):
        raise RowError("it is an archive or a workbook. Unpack it, or save it as CSV; gzip and zstd are read as is")

    text = TextFile(file, head)
    container = _open_text(text, tail, extension, config, select, chunk_bytes)
    text.forget_head()
    return container


def _open_text(
    text: TextFile, tail: bytes, extension: str, config: DataConfig, select: Select, chunk_bytes: int
) -> Container:
    if extension in ("csv", "tsv"):
        return Table(text, select, config.text_keys, is_tsv=extension == "tsv")

    first_line, _, rest = re.sub("\r\n?", "\n", text.head).lstrip().partition("\n")
    first_line = first_line.rstrip()
    starts_with_json_row = first_line.startswith('{"') and first_line.endswith("}")
    if extension == "txt" and not starts_with_json_row:
        column = config.text_keys[0] if config.text_keys else "text"
        ends = f"{text.head}\n{tail.decode(errors='ignore')}".replace("\r", "\n")
        if config.text_unit == "line" and not END_OF_TEXT.search(ends):
            return Lines(text, chunk_bytes, column)
        return Passages(text, column, config.text_unit)

    if extension not in ("json", "jsonl", "ndjson") and not first_line.startswith(("{", "[")):
        raise RowError("it is not Parquet, Arrow or JSON. For CSV, TSV or plain text, name it .csv, .tsv or .txt")
    if text.head.strip(BLANKS) and not re.search(r"(^|[\r\n])[ \t\ufeff]*[{\[]", text.head):
        raise RowError("it is not JSON, in spite of its name")
    reads_chats = config.data_type != "plaintext" and config.text_keys in ([], ["messages"])
    if reads_chats and begins_with_chat(text.head):
        if first_line.endswith("]") or (extension != "json" and not rest):  # or the line is longer than the head
            return Lines(text, chunk_bytes, column=None)
        return JsonValues(text, lists_are_rows=True)
    first_row_runs_on = extension == "json" and rest.strip() and not first_line.endswith("}")
    if first_line.startswith("[") or first_line == "{" or first_row_runs_on:
        return JsonValues(text)
    return Lines(text, chunk_bytes, column=None)
