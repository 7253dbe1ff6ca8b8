"""Decides how many readers a source has, which chunks each one reads, and which lane gets each row.

Checkpoints depend on every number here. `data.order` 1 differs from 2 only in the number of readers, in leaving row
groups as they are, and in having no `Tail`.
"""

import functools
import heapq
import math
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from isotrain.configs.seeds import derive_seed
from isotrain.data.files.manifest import Manifest, read_chunk

WINDOW_BYTES = 64 << 20  # shared by the readers of a source
RECORD_OVERHEAD = 256  # bytes that a row counts for in a window, besides its content

_MAX_FIRST_READERS = 32  # in order 1
_MIN_CHUNKS_PER_READER = 32  # in order 1, so that their shares are even

_FEW_LANES = 64  # up to here, order 1 is good for files that can be cut
_MAX_READERS = 1024
_MIN_FILES_AT_ONCE = 64  # a small batch has several readers for each lane, so that it still mixes this many files
_MAX_READERS_PER_LANE = 8
_COST_OF_HALVING = 0.05  # half the readers is as bad as this share of the data coming too early or too late
_SAMPLED_FILES = 4
_SAMPLED_BYTES = 256 << 10  # stored bytes of each


class Readers(NamedTuple):
    """The number of a source's readers, and whether order 1 would read it in another way."""

    number: int
    is_new: bool = False


def most_merged_bytes(total_bytes: int, lanes: int, order: int) -> int:
    """Returns how large small row groups may grow by joining. That leaves enough chunks to share out evenly."""
    if order == 1 or lanes <= _FEW_LANES or total_bytes < 2 * WINDOW_BYTES:
        return 0
    return total_bytes // (8 * min(lanes, _MAX_READERS))


def choose_readers(manifest: Manifest, lanes: int, order: int) -> Readers:
    """Chooses the readers of a shuffled source. It may read the beginnings of a few files."""
    first_count = _count_first_readers(manifest, lanes)
    has_sequential_files = any(container.is_sequential for container in manifest.containers)
    if order == 1 or len(manifest.sizes) == 1 or (lanes <= _FEW_LANES and not has_sequential_files):
        return Readers(first_count)
    if _may_fit_one_window(manifest):
        return Readers(first_count, manifest.is_merged)
    count = _count_even_readers(manifest, lanes)
    return Readers(count, count != first_count or manifest.is_merged)


def _count_first_readers(manifest: Manifest, lanes: int) -> int:
    """Returns one for small or coarsely cut data, and more for large data. It is always a divisor of `lanes`."""
    most_with_even_shares = manifest.size // (_MIN_CHUNKS_PER_READER * int(manifest.sizes.max()))
    most = min(_MAX_FIRST_READERS, manifest.size // WINDOW_BYTES, most_with_even_shares)
    for count in range(most, 1, -1):
        if lanes % count == 0:
            return count
    return 1


def _may_fit_one_window(manifest: Manifest) -> bool:
    """Scales up from the beginning of the sampled file that expands least, so it errs towards yes."""
    expansions = []
    for chunk in manifest.spread_chunks(_SAMPLED_FILES):
        content, stored = 0, chunk.size
        for record in read_chunk(chunk):
            if record.offset > _SAMPLED_BYTES or (record.offset and content > WINDOW_BYTES):
                stored = record.offset
                break
            content += record.size + RECORD_OVERHEAD
        if content:
            expansions.append(content / stored)
    return min(expansions, default=1) * manifest.size < 1.1 * WINDOW_BYTES


def _count_even_readers(manifest: Manifest, lanes: int) -> int:
    """Returns as many readers as can have about equal shares of the bytes.

    All readers go at one pace, so one with a small share would repeat its rows before others had seen theirs.
    """
    wanted = max(lanes, min(_MIN_FILES_AT_ONCE, _MAX_READERS_PER_LANE * lanes))
    most = min(wanted, _MAX_READERS, len(manifest.sizes), 3 * manifest.size // (2 * int(manifest.sizes.max())))
    sizes = manifest.sizes[permutation(len(manifest.sizes), 0, "trial")]
    best_count, best_cost = 1, _COST_OF_HALVING * math.log2(most)
    count = most
    while _COST_OF_HALVING * math.log2(most / count) < best_cost:
        _, loads = _share_out(sizes, count)
        misplaced = sum(abs(load * count - manifest.size) for load in loads) / (2 * count * manifest.size)
        cost = misplaced + _COST_OF_HALVING * math.log2(most / count)
        if cost < best_cost:
            best_count, best_cost = count, cost
        count -= max(1, count // 64)
    return best_count


def permutation(count: int, seed: int, *purpose: int | str) -> npt.NDArray[np.int64]:
    # numpy promises never to change RandomState's output, and makes no such promise for Generator.
    return np.random.RandomState(derive_seed(seed, *purpose)).permutation(count)


def _share_out(sizes: npt.NDArray[np.int64], count: int) -> tuple[npt.NDArray[np.int16], list[int]]:
    """Gives each chunk in turn to the reader with the fewest bytes so far. Returns their readers, and those bytes."""
    readers = np.zeros(len(sizes), np.int16)
    if count == 1:
        return readers, [int(sizes.sum())]
    heap = list(range(count))  # each entry is a reader's bytes times `count`, plus its number
    reader_of = readers.data  # memory views are much quicker than arrays, item by item
    for position, size in enumerate(sizes.data):
        reader_of[position] = heapq.heapreplace(heap, heap[0] + size * count) % count
    return readers, [entry // count for entry in sorted(heap, key=lambda entry: entry % count)]


class Assignment(NamedTuple):
    """What one reader reads in one epoch."""

    chunks: npt.NDArray[np.int64]  # their numbers in the manifest
    bytes_before: int  # the stored bytes of the readers before this one
    size: int  # and its own


class SourceOrder:
    """Holds the order of one source. A `seed` of None keeps the files' own."""

    def __init__(self, manifest: Manifest, readers: Readers, lanes: int, seed: int | None) -> None:
        self.manifest = manifest
        self.reader_count, self.is_new = readers
        self.lanes = lanes
        self.seed = seed
        self.period = lanes // math.gcd(lanes, self.reader_count)  # a reader's turns repeat after this many rows
        self._epoch = functools.lru_cache(maxsize=2)(self._share_epoch)  # once for all of this rank's readers

    def readers_of(self, lane: int) -> range:
        """Returns the readers that give rows to a lane.

        The lanes lie side by side on a line, and so do the readers. A reader's rows go to the lanes that it overlaps,
        in proportion, so neither number has to divide the other.
        """
        first = lane * self.reader_count // self.lanes
        last = ((lane + 1) * self.reader_count - 1) // self.lanes
        return range(first, last + 1)

    def lane_of(self, reader: int, turn: int) -> int:
        """Returns the lane that gets a reader's row number `turn`, counted over all its windows."""
        return (reader * self.lanes + turn * self.reader_count % self.lanes) // self.reader_count

    def assignment(self, reader: int, epoch: int) -> Assignment:
        chunks, readers, loads = self._epoch(epoch)
        return Assignment(chunks[readers == reader], sum(loads[:reader]), loads[reader])

    def _share_epoch(self, epoch: int) -> tuple[npt.NDArray[np.int64], npt.NDArray[np.int16], list[int]]:
        sizes = self.manifest.sizes
        if self.seed is None:
            chunks = np.arange(len(sizes))
        else:
            chunks = permutation(len(sizes), self.seed, "units", epoch)  # the word is part of the seed
        return chunks, *_share_out(sizes[chunks], self.reader_count)
