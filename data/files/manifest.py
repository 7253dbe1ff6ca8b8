"""The manifest of a source: its files cut into units, and a fingerprint. Making it never scans the data."""

import hashlib
import itertools
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa

from isotrain.configs.errors import RowError, UserError, reason
from isotrain.configs.schema import DataConfig
from isotrain.data.files.columnar import Arrow, Parquet
from isotrain.data.files.container import Container, Record, Select, Unit
from isotrain.data.files.storage import File
from isotrain.data.files.textual import HEAD_BYTES, JsonValues, Lines, Passages, Table, Text

LINE_UNIT_BYTES = 1 << 20
_MAX_LINE_UNITS = 1 << 16
_PEEKED_FILES, _PEEKED_ROWS = 32, 64


@dataclass(frozen=True)
class Manifest:
    name: str
    units: list[Unit]
    fingerprint: str  # of sizes, cuts, and each file's first and last bytes; not of names or places

    @property
    def size(self) -> int:
        return sum(unit.size for unit in self.units)

    def peek(self) -> Iterator[Record]:
        """The first rows of some files, spread over the source."""
        firsts = [unit for unit in self.units if unit is unit.container.units[0]]
        for unit in firsts[:: -(-len(firsts) // _PEEKED_FILES)]:
            yield from itertools.islice(read_unit(unit), _PEEKED_ROWS)


def build_manifest(name: str, files: list[File], config: DataConfig, select: Select) -> Manifest:
    if len(set(files)) < len(files):
        twice = next(file for file in files if files.count(file) > 1)
        raise UserError(f"{twice} is listed twice. To repeat data, give it a larger share in data.weights.")
    unit_bytes = max(LINE_UNIT_BYTES, sum(file.size for file in files) // _MAX_LINE_UNITS)

    def examine(file: File) -> tuple[list[Unit], bytes]:
        with _reading(file), file.open() as stream:
            head = stream.read(HEAD_BYTES)
            stream.seek(max(len(head), file.size - HEAD_BYTES))
            ends = head + stream.read(HEAD_BYTES)
            units = _container(file, head, config, select, unit_bytes).units if head.strip() else []
        return units, hashlib.sha256(ends + repr([unit.size for unit in units]).encode()).digest()

    with ThreadPoolExecutor(16) as pool:
        examined = list(pool.map(examine, files))
    fingerprint = hashlib.sha256(b"".join(digest for _, digest in examined)).hexdigest()
    manifest = Manifest(name, [unit for units, _ in examined for unit in units], fingerprint)
    if not any(next(read_unit(unit), None) for unit in manifest.units):
        raise UserError(f"{name} holds no rows. Check the path and the files.")
    return manifest


def read_unit(unit: Unit) -> Iterator[Record]:
    with _reading(unit.container.file):
        yield from unit.container.read(unit)


@contextmanager
def _reading(file: File) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        raise UserError(f"{file}: {error}.") from None
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise UserError(f"Can't read {file}: {reason(error)}. If it is damaged or cut short, copy it again.") from None


def _container(file: File, head: bytes, config: DataConfig, select: Select, unit_bytes: int) -> Container:
    """Content decides where it can. The name only tells CSV and plain text apart."""
    extension = re.sub(r"\.(gz|zstd?)$", "", file.name.lower()).rpartition(".")[2]
    if head.startswith(b"PAR1") and extension not in ("txt", "csv", "tsv"):
        return Parquet(file, select)
    if head.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return Arrow(file, select, has_footer=head.startswith(b"ARROW1"))
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"BZh9", b"\xfd7zXZ")):
        raise RowError("it is an archive or a workbook. Unpack it, or save it as CSV; gzip and zstd are read as is")
    text = Text(file, head)
    if extension in ("csv", "tsv"):
        return Table(text, select, config.text_keys, is_tsv=extension == "tsv")
    first_line, _, rest = re.sub("\r\n?", "\n", text.head).lstrip().partition("\n")
    first_line = first_line.rstrip()
    if extension == "txt" and not (first_line.startswith('{"') and first_line.endswith("}")):
        column = (config.text_keys or ["text"])[0]
        if config.text_unit == "line":
            return Lines(text, unit_bytes, column)
        return Passages(text, column, by_paragraph=config.text_unit == "paragraph")
    if extension not in ("json", "jsonl", "ndjson") and not first_line.startswith(("{", "[")):
        raise RowError("it is not Parquet, Arrow or JSON. For CSV, TSV or plain text, name it .csv, .tsv or .txt")
    runs_on = extension == "json" and rest.strip() and not first_line.endswith("}")
    if first_line.startswith("[") or first_line == "{" or runs_on:
        return JsonValues(text)
    return Lines(text, unit_bytes, column=None)
