"""Decides how many readers a source has, which chunks each one reads, and which lane gets each row.

Stored cursors depend on the windows' size, on the permutations, and on how chunks are shared out.
"""

import functools
import heapq
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from isotrain.configs.seeds import derive_seed
from isotrain.data.decisions import SourceState, lane_of
from isotrain.data.files.manifest import Manifest, read_chunk

WINDOW_BYTES = 64 << 20  # shared by the readers of a source
RECORD_OVERHEAD = 256  # bytes that a row counts for in a window, besides its content

_FEW_LANES = 64  # up to here, a few readers are enough for files that can be cut
_MAX_FEW_READERS = 32
_MIN_CHUNKS_PER_READER = 32  # of those few, so that their shares are even

_MAX_READERS = 1024
_MIN_FILES_AT_ONCE = 64  # a small batch has several readers for each lane, so that it still mixes this many files
_MAX_READERS_PER_LANE = 8
_COST_OF_HALVING = 0.05  # half the readers is as bad as this share of the data coming too early or too late
_SAMPLED_FILES = 4
_SAMPLED_BYTES = 256 << 10  # stored bytes of each


class Place(NamedTuple):
    """A place says where in a reader's data a window starts. Earlier places compare as smaller."""

    epoch: int = 0
    chunk: int = 0  # the position in the reader's list of chunks for this epoch
    row: int = 0  # the position in that chunk
    turn: int = 0  # decides which lane gets the first row; the turns go on from the window before


def most_merged_bytes(total_bytes: int, lanes: int) -> int:
    """Returns how large small row groups may grow by joining. That leaves enough chunks to share out evenly."""
    if lanes <= _FEW_LANES or total_bytes < 2 * WINDOW_BYTES:
        return 0
    return total_bytes // (8 * min(lanes, _MAX_READERS))


def choose_readers(manifest: Manifest, lanes: int) -> int:
    """Chooses the readers of a shuffled source. It may read the beginnings of a few files."""
    has_sequential_files = any(container.is_sequential for container in manifest.containers)
    if len(manifest.sizes) > 1 and (lanes > _FEW_LANES or has_sequential_files) and not _may_fit_window(manifest):
        return _count_even_readers(manifest, lanes)
    return count_few_readers(manifest, lanes)


def count_few_readers(manifest: Manifest, lanes: int) -> int:
    """Returns one for small or coarsely cut data, and more for large data. It is always a divisor of `lanes`."""
    most_with_even_shares = manifest.size // (_MIN_CHUNKS_PER_READER * int(manifest.sizes.max()))
    most = min(_MAX_FEW_READERS, manifest.size // WINDOW_BYTES, most_with_even_shares)
    for count in range(most, 1, -1):
        if lanes % count == 0:
            return count
    return 1


def _may_fit_window(manifest: Manifest) -> bool:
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
    """Holds the order of one source, less the rows that earlier stages have learned."""

    def __init__(self, manifest: Manifest, state: SourceState, lanes: int) -> None:
        self.manifest = manifest
        self.state = state
        self.lanes = lanes
        counts = [lanes, *(stage.lanes for stage in state.stages)]
        # A reader's turns repeat after this many rows, for the lanes of any stage.
        self.period = math.lcm(*(count // math.gcd(count, state.readers) for count in counts))
        self._epoch = functools.lru_cache(maxsize=2)(self._share_epoch)  # once for all of this rank's readers

        self.starts = [Place()] * state.readers  # of each reader's first window with a row that is left
        self._learned = []
        for stage in state.stages:
            cursors = {(reader, lane): (*window, taken) for reader, lane, *window, _, taken in stage.cursors}
            waiting = {(*window, taken) for *window, _, taken in stage.waiting}
            self._learned.append((stage.lanes, max(cursors.values())[0], cursors, waiting))
            for reader, _, *place, _ in sorted(stage.cursors + stage.waiting, key=lambda row: row[2:], reverse=True):
                self.starts[reader] = Place(*place)

    def epoch_after(self, epochs: int) -> int:
        """Returns the first epoch that isn't needed for so many. After earlier stages, the first is only a part."""
        return min(self.starts).epoch + epochs + bool(self.state.stages)

    def deal(self, reader: int, place: Place, rows: int) -> dict[int, list[int]]:
        """Returns the rows that each lane gets of a shuffled window, by their numbers in it."""
        readers = self.state.readers
        indices: Sequence[int] = range(rows)
        for lanes, last_epoch, cursors, waiting in self._learned:
            if place.epoch > last_epoch:
                continue
            left = []
            dealt: Counter[int] = Counter()
            for index in indices:
                lane = lane_of(reader, place.turn + index, lanes, readers)
                position = (place.epoch, place.chunk, place.row, dealt[lane])
                dealt[lane] += 1
                if position >= cursors[reader, lane] or (reader, lane, *position) in waiting:
                    left.append(index)
            indices = left
        shares: dict[int, list[int]] = {}
        for index in indices:
            shares.setdefault(lane_of(reader, place.turn + index, self.lanes, readers), []).append(index)
        return shares

    def assignment(self, reader: int, epoch: int) -> Assignment:
        chunks, readers, loads = self._epoch(epoch)
        return Assignment(chunks[readers == reader], sum(loads[:reader]), loads[reader])

    def _share_epoch(self, epoch: int) -> tuple[npt.NDArray[np.int64], npt.NDArray[np.int16], list[int]]:
        sizes = self.manifest.sizes
        if self.state.seed is None:
            chunks = np.arange(len(sizes))
        else:
            chunks = permutation(len(sizes), self.state.seed, "units", epoch)  # the word is part of the seed
        return chunks, *_share_out(sizes[chunks], self.state.readers)
