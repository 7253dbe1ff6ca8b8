"""Reads a source's rows in shuffled windows.

Each epoch permutes the source's chunks and divides them among its readers. A reader reads its chunks in order, one
window of rows at a time, and shuffles each window. Its lanes then take the window's rows in turn. A window depends
only on the place where it starts, so any rank can read it again when a run resumes.
"""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from isotrain.configs.errors import UserError
from isotrain.configs.seeds import derive_seed
from isotrain.data.files.container import Record
from isotrain.data.files.manifest import Manifest, read_chunk

# Epoch progress is a whole number, so that its sum over ranks is exact in any order. This much is one epoch.
ONE_EPOCH = 1 << 44

# These fix the data order, so checkpoints depend on them.
WINDOW_BYTES = 64 << 20  # shared by the readers of a source
_MAX_READERS = 32
_MIN_CHUNKS_PER_READER = 32  # so that their shares are even, and lanes run dry together
_RECORD_OVERHEAD = 256  # bytes that a row counts for in a window, besides its content

_MAX_CACHED_WINDOWS = 64


class Place(NamedTuple):
    """A place says where in a reader's data a window starts. Earlier places compare as smaller."""

    epoch: int = 0
    chunk: int = 0  # the position in the reader's list of chunks for this epoch
    row: int = 0  # the position in that chunk
    first_lane: int = 0  # which of the reader's lanes takes the first row; the turns go on from the window before


@dataclass(frozen=True)
class Window:
    """A window holds the rows that a reader has in memory together, in their shuffled order."""

    records: list[Record]
    epoch_progress: int  # the share of an epoch that it holds
    size: int  # about its bytes in memory
    next: Place  # where the following window starts

    def progress_of(self, index: int) -> int:
        """Returns the epoch progress of one of the window's rows."""
        return even_share(self.epoch_progress, index, len(self.records))


class _ScannedRow(NamedTuple):
    """A row with its position, as a reader meets it on the way through its chunks."""

    chunk: int  # as in `Place`
    row: int
    bytes_before: int  # stored bytes before it in this epoch, counting all those of the readers before this one
    record: Record | None  # None marks the end of the epoch


def even_share(total: int, index: int, count: int) -> int:
    """Returns part `index` of `total`, when that is cut into `count` whole parts that add up to it exactly."""
    return total * (index + 1) // count - total * index // count


def count_readers(manifest: Manifest, lanes: int) -> int:
    """Returns one for small or coarsely cut data, and more for large data. It is always a divisor of `lanes`."""
    largest_chunk = max(chunk.size for chunk in manifest.chunks)
    most_with_even_shares = manifest.size // (_MIN_CHUNKS_PER_READER * largest_chunk)
    most = min(_MAX_READERS, manifest.size // WINDOW_BYTES, most_with_even_shares)
    for count in range(most, 1, -1):
        if lanes % count == 0:
            return count
    return 1


def _permutation(count: int, seed: int, *purpose: int | str) -> list[int]:
    # numpy promises never to change RandomState's output, and makes no such promise for Generator.
    generator = np.random.RandomState(derive_seed(seed, *purpose))
    order: list[int] = generator.permutation(count).tolist()
    return order


class Reader:
    """A reader makes the windows for `lanes` lanes. It is number `index` of the `count` readers of its source."""

    def __init__(
        self, manifest: Manifest, index: int, count: int, lanes: int, seed: int | None, epoch_bytes: int
    ) -> None:
        """A `seed` of None keeps the files' order. `epoch_bytes` are the stored bytes that make an epoch."""
        self.manifest = manifest
        self.index = index
        self.count = count
        self.lanes = lanes
        self.seed = seed
        self.epoch_bytes = epoch_bytes
        self.window_bytes = WINDOW_BYTES // count
        self._cache: OrderedDict[Place, Window] = OrderedDict()  # the least recently used comes first
        # The scan stays open where the last window ended, so that the next window needs no seek. Ending a window
        # takes one row more from the scan, which is kept here for the next.
        self._scan: Iterator[_ScannedRow] = iter(())
        self._scan_place: Place | None = None
        self._leftover: list[_ScannedRow] = []

    def window(self, place: Place) -> Window:
        """Returns the window that starts at `place`, and reads it if it isn't in memory."""
        if place not in self._cache:
            # Lanes drift apart, so windows are kept for those behind; past a limit, they must read them again.
            while self._is_cache_full():
                self._cache.popitem(last=False)
            self._cache[place] = self._read_window(place)
        self._cache.move_to_end(place)
        return self._cache[place]

    def forget(self, before: Place) -> None:
        """Frees the windows that start before a place, which every lane has reached."""
        for place in list(self._cache):
            if place < before:
                del self._cache[place]

    def _is_cache_full(self) -> bool:
        cached_bytes = sum(window.size for window in self._cache.values())
        return len(self._cache) > _MAX_CACHED_WINDOWS or cached_bytes > 2 * WINDOW_BYTES

    def _read_window(self, place: Place) -> Window:
        chunk_numbers, first_byte = self._assign_chunks(place.epoch)
        if place != self._scan_place:
            self._scan = self._scan_rows(chunk_numbers, first_byte, place)
            self._scan_place = place
            self._leftover = []

        starts_epoch = place.chunk == 0 and place.row == 0
        taken: list[tuple[int, Record]] = []  # each with the number of its chunk in the manifest
        size = 0
        for scanned in itertools.chain(self._leftover, self._scan):
            if scanned.record is None or size >= self.window_bytes:
                break
            if not taken and not starts_epoch:
                first_byte = scanned.bytes_before
            taken.append((chunk_numbers[scanned.chunk], scanned.record))
            size += scanned.record.size + _RECORD_OVERHEAD
        if not taken:
            raise UserError(f"A large part of {self.manifest.name} holds no rows. Remove the empty files.")

        # `scanned` is now the first row that the window doesn't hold.
        next_lane = (place.first_lane + len(taken)) % self.lanes
        if scanned.record is None:
            next_place = Place(place.epoch + 1, first_lane=next_lane)
            self._scan_place = None
        else:
            next_place = Place(place.epoch, scanned.chunk, scanned.row, next_lane)
            self._scan_place = next_place
            self._leftover = [scanned]
        epoch_progress = self._progress_at(scanned.bytes_before) - self._progress_at(first_byte)
        return Window(self._shuffle(taken, place), epoch_progress, size, next_place)

    def _progress_at(self, stored_bytes: int) -> int:
        return ONE_EPOCH * stored_bytes // self.epoch_bytes

    def _shuffle(self, taken: list[tuple[int, Record]], place: Place) -> list[Record]:
        # Starting from file order, data that fits one window is shuffled alike however it is cut into chunks.
        in_file_order = sorted(taken, key=lambda pair: pair[0])
        records = [record for _, record in in_file_order]
        if self.seed is None:
            return records
        order = _permutation(len(records), self.seed, "rows", self.index, place.epoch, place.chunk, place.row)
        return [records[index] for index in order]

    def _assign_chunks(self, epoch: int) -> tuple[list[int], int]:
        """Returns the numbers of this reader's chunks for an epoch, and the stored bytes of the readers before it.

        The chunks are permuted, and each goes to the reader that has the fewest bytes so far.
        """
        chunks = self.manifest.chunks
        if self.seed is None:
            return list(range(len(chunks))), 0
        loads = [(0, reader) for reader in range(self.count)]  # a heap
        own_chunks = []
        for number in _permutation(len(chunks), self.seed, "units", epoch):  # the word is part of the seed
            load, reader = loads[0]
            heapq.heapreplace(loads, (load + chunks[number].size, reader))
            if reader == self.index:
                own_chunks.append(number)
        bytes_before = sum(load for load, reader in loads if reader < self.index)
        return own_chunks, bytes_before

    def _scan_rows(self, chunk_numbers: list[int], bytes_before: int, start: Place) -> Iterator[_ScannedRow]:
        """Yields this reader's rows from `start` on, and then a mark for the end of the epoch."""
        for position, number in enumerate(chunk_numbers):
            chunk = self.manifest.chunks[number]
            if position >= start.chunk:
                rows: Iterator[tuple[int, Record]] = enumerate(read_chunk(chunk))
                if position == start.chunk:
                    rows = itertools.islice(rows, start.row, None)
                for row, record in rows:
                    yield _ScannedRow(position, row, bytes_before + min(record.offset, chunk.size), record)
            bytes_before += chunk.size
        yield _ScannedRow(len(chunk_numbers), 0, bytes_before, None)
