"""The order of the rows: which chunks each of a source's readers reads, and which lane gets each row.

A reader goes through its chunks for an epoch in order, one window of rows at a time. A window depends only on the place
where it starts, so any rank can read it again when a run resumes. Stored cursors depend on the windows' size, on the
permutations, and on how chunks are shared out.
"""

import bisect
import functools
import heapq
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt

from isotrain.common.seeds import derive_seed
from isotrain.data.batch import Ints
from isotrain.data.files.container import Record
from isotrain.data.files.manifest import Manifest, read_chunk

WINDOW_BYTES = 64 << 20  # shared by the readers of a source
RECORD_OVERHEAD = 256  # bytes that a row counts for in a window, besides its content

_FEW_LANES = 64  # up to here, a few readers are enough for files that can be cut
_MAX_FEW_READERS = 32
_MIN_CHUNKS_PER_READER = 32  # of those few, so that their shares are even
MAX_READERS = 1024

# Epoch progress is a whole number, so that its sum over ranks is exact in any order. This much is one epoch.
ONE_EPOCH = 1 << 44

_MAX_QUEUED_BYTES = 16 << 20  # a lane that falls further behind reads its rows again when it asks for them

_Records = list[Record | None]
LaneState = dict[str, Any]  # a lane's snapshot as JSON


@dataclass
class Stage:
    """What the lanes of an earlier recipe learned of a source: the rows before their cursors, less the waiting ones.

    Each of those is a reader, a lane, the four numbers of a window's place, and a row's number in the lane's share.
    """

    lanes: int
    cursors: list[list[int]] = field(default_factory=list)
    waiting: list[list[int]] = field(default_factory=list)


@dataclass
class SourceState:
    """Fixes the order of a source's rows, whatever the batch and the other sources are."""

    fingerprint: str
    seed: int | None  # None keeps the files' own order
    readers: int = 1
    merged_bytes: int = 0  # how large small row groups may grow by joining
    smooths: bool = False  # whether the rows of a block of compressed text are spread over its bytes
    eval_fraction: float = 0.0  # the share that has never been trained on
    stages: list[Stage] = field(default_factory=list)


@dataclass
class Decisions:
    """What a run has decided about its data, and how far earlier recipes got in each source. Checkpoints store it."""

    sources: list[SourceState] = field(default_factory=list)  # the recipe's, and then those that only earlier ones had
    holds_out_prompts: bool = True  # or else whole rows
    zero_label: str = ""  # whether a label of 0 beside a prompt and a completion is "bad" or a "class", if known
    added_tokens: list[str] = field(default_factory=list)  # for the chat template

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        sources = []
        for source in stored.get("sources", []):
            sources.append(SourceState(**source | {"stages": [Stage(**stage) for stage in source["stages"]]}))
        return replace(cls(**stored), sources=sources)


class Place(NamedTuple):
    """A place says where in a reader's data a window starts. Earlier places compare as smaller."""

    epoch: int = 0
    chunk: int = 0  # the position in the reader's list of chunks for this epoch
    row: int = 0  # the position in that chunk
    turn: int = 0  # decides which lane gets the first row; the turns go on from the window before


def readers_of(lane: int, lanes: int, readers: int) -> range:
    """Returns the readers that give rows to a lane.

    The lanes lie side by side on a line, and so do the readers. A reader's rows go to the lanes that it overlaps, in
    proportion, so neither number has to divide the other.
    """
    return range(lane * readers // lanes, ((lane + 1) * readers - 1) // lanes + 1)


def lane_of(reader: int, turn: int, lanes: int, readers: int) -> int:
    """Returns the lane that gets a reader's row number `turn`, counted over all its windows."""
    return (reader * lanes + turn * readers % lanes) // readers


def permutation(count: int, seed: int, *purpose: int | str) -> Ints:
    # numpy promises never to change RandomState's output, and makes no such promise for Generator.
    return np.random.RandomState(derive_seed(seed, *purpose)).permutation(count)


def even_share(total: int, index: int, count: int) -> int:
    """Returns part `index` of `total`, when that is cut into `count` whole parts that add up to it exactly."""
    return total * (index + 1) // count - total * index // count


def share_out(sizes: Ints, count: int) -> tuple[npt.NDArray[np.int16], list[int]]:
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

    chunks: Ints  # their numbers in the manifest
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

        self.starts = [Place()] * state.readers  # of each reader's first window
        self._learned = None
        if state.stages:
            from isotrain.data.options.stages import Learned

            self._learned = Learned(state)
            self.starts = self._learned.starts

    def epoch_after(self, epochs: int) -> int:
        """Returns the first epoch that isn't needed for so many. After earlier stages, the first is only a part."""
        return min(self.starts).epoch + epochs + bool(self.state.stages)

    def deal(self, reader: int, place: Place, rows: int) -> dict[int, list[int]]:
        """Returns the rows that each lane gets of a shuffled window, by their numbers in it."""
        indices = self._learned.rows_left(reader, place, range(rows)) if self._learned else range(rows)
        shares: dict[int, list[int]] = {}
        for index in indices:
            shares.setdefault(lane_of(reader, place.turn + index, self.lanes, self.state.readers), []).append(index)
        return shares

    def assignment(self, reader: int, epoch: int) -> Assignment:
        chunks, readers, loads = self._epoch(epoch)
        return Assignment(chunks[readers == reader], sum(loads[:reader]), loads[reader])

    def _share_epoch(self, epoch: int) -> tuple[Ints, npt.NDArray[np.int16], list[int]]:
        sizes = self.manifest.sizes
        if self.state.seed is None:
            chunks = np.arange(len(sizes))
        else:
            chunks = permutation(len(sizes), self.state.seed, "units", epoch)  # the word is part of the seed
        return chunks, *share_out(sizes[chunks], self.state.readers)


@dataclass(frozen=True)
class Window:
    """A window holds the rows that are shuffled together."""

    records: _Records  # in file order; a lone None stands for an epoch in which the reader has no row
    epoch_progress: int  # the share of an epoch that it holds
    span: tuple[float, float]  # the shares of the reader's epoch that lie before its start, and before its end
    next: Place  # where the following window starts


class _ScannedRow(NamedTuple):
    """A row with its position, as a reader meets it on the way through its chunks."""

    chunk: int  # as in `Place`
    row: int
    number: int  # of the chunk in the manifest
    offset: int  # the reader's stored bytes before it in this epoch
    record: Record | None  # None marks the end of the epoch


class DealtRow(NamedTuple):
    """A row that a lane has been given, but has not yet decoded or tokenised."""

    record: Record | None  # None only carries the epoch progress of chunks that hold no row
    epoch_progress: int  # the share of an epoch that it stands for
    epochs_before: float  # how far its reader had come

    @property
    def size(self) -> int:
        return self.record.size if self.record else 0


class _Share(NamedTuple):
    """A lane's rows of one window."""

    place: Place
    rows: list[DealtRow]
    size: int  # about their bytes in memory


class Reader:
    """Reader number `index` of a source keeps only the rows that go to this rank's feeds."""

    def __init__(self, source: SourceOrder, index: int, epoch_bytes: int) -> None:
        self.source = source
        self.index = index
        self.epoch_bytes = epoch_bytes  # the stored bytes that make an epoch
        self.window_bytes = WINDOW_BYTES // source.state.readers
        self.feeds: dict[int, Feed] = {}  # by lane
        # A scan stays open where a window ended, with its next row, so that the next window needs no seek.
        self._scans: dict[Place, tuple[Assignment, _ScannedRow, Iterator[_ScannedRow]]] = {}
        self._whole_source: Window | None = None  # one that fits a window is read only once, however often it repeats

    def _scan_rows(self, assignment: Assignment, start: Place) -> Iterator[_ScannedRow]:
        """Yields this reader's rows from `start` on, and then a mark for the end of the epoch."""
        manifest = self.source.manifest
        offset = int(manifest.sizes[assignment.chunks[: start.chunk]].sum())
        for position in range(start.chunk, len(assignment.chunks)):
            number = int(assignment.chunks[position])
            chunk = manifest.chunk(number)
            records = read_chunk(chunk)  # in JSON Lines, each holds a line that its `decode` will parse
            if self.source.state.smooths and chunk.container.is_sequential:
                from isotrain.data.options.many_readers import smooth_offsets

                records = smooth_offsets(records)
            skipped = start.row if position == start.chunk else 0
            for row, record in itertools.islice(enumerate(records), skipped, None):
                yield _ScannedRow(position, row, number, offset + min(record.offset, chunk.size), record)
            offset += chunk.size
        yield _ScannedRow(len(assignment.chunks), 0, -1, offset, None)

    def read(self, place: Place) -> Window:
        """Returns the window that starts at `place`."""
        if self._whole_source:
            turn = (place.turn + len(self._whole_source.records)) % self.source.period
            return replace(self._whole_source, next=Place(place.epoch + 1, turn=turn))

        if place not in self._scans:
            assignment = self.source.assignment(self.index, place.epoch)
            rest = self._scan_rows(assignment, place)
            self._scans[place] = assignment, next(rest), rest
        assignment, first, rest = self._scans.pop(place)
        taken = []
        size = 0
        for scanned in itertools.chain([first], rest):
            if scanned.record is None or size >= self.window_bytes:
                break
            taken.append(scanned)
            size += scanned.record.size + RECORD_OVERHEAD
        # Starting from file order, data that fits one window is shuffled alike however it is cut into chunks.
        records = [row.record for row in sorted(taken, key=lambda row: row.number)] or [None]

        # `scanned` is now the first row that the window doesn't hold.
        next_place = Place(place.epoch + 1, turn=(place.turn + len(records)) % self.source.period)
        if scanned.record is not None:
            next_place = Place(place.epoch, scanned.chunk, scanned.row, next_place.turn)
            self._scans[next_place] = assignment, scanned, rest

        starts_epoch = place.chunk == 0 and place.row == 0
        start, stop = 0 if starts_epoch else first.offset, scanned.offset
        before, after = (ONE_EPOCH * (assignment.bytes_before + at) // self.epoch_bytes for at in (start, stop))
        span = (start / assignment.size, stop / assignment.size)
        window = Window(records, after - before, span, next_place)
        if self.source.state.readers == 1 and starts_epoch and size < self.window_bytes:
            self._whole_source = window
        return window

    def deal_window(self, place: Place, asking: "Feed | None" = None) -> Place:
        """Reads and shuffles a window, and gives each feed that waits for it its share. Returns the next's place."""
        window = self.read(place)
        indices_by_lane = self.source.deal(self.index, place, len(window.records))
        keeps_all = indices_by_lane.keys() <= self.feeds.keys()

        records = None  # a tiny source has many windows with no row for this rank, and those aren't shuffled
        for lane, feed in self.feeds.items():
            if feed.next_place != place or not (feed.has_room or feed is asking):
                continue
            feed.next_place = window.next
            if lane in indices_by_lane:
                records = records or self._shuffled(window.records, place)
                feed.add(window, place, records, indices_by_lane[lane], detaches=not keeps_all)
        wanted = {window.next, *(feed.next_place for feed in self.feeds.values())}
        self._scans = {place: scan for place, scan in self._scans.items() if place in wanted}
        return window.next

    def catch_up(self) -> None:
        """Reads in one pass from the earliest feed's place to the latest's, as they are when a run resumes."""
        places = [feed.next_place for feed in self.feeds.values()]
        place, last = min(places), max(places)
        while place < last:
            place = self.deal_window(place)

    def _shuffled(self, records: _Records, place: Place) -> _Records:
        seed = self.source.state.seed
        if seed is None:
            return records
        indices = permutation(len(records), seed, "rows", self.index, place.epoch, place.chunk, place.row)
        return [records[index] for index in indices.tolist()]


class Feed:
    """A feed is the queue of rows from one reader to one lane."""

    def __init__(self, reader: Reader, lane: int) -> None:
        self.reader = reader
        self.shares: list[_Share] = []  # oldest first, and none of them empty
        self.size = 0
        self.next_place = reader.source.starts[reader.index]  # of the first window that it hasn't had
        reader.feeds[lane] = self

    @property
    def has_room(self) -> bool:
        return len(self.shares) <= 2 or self.size < _MAX_QUEUED_BYTES

    def add(self, window: Window, place: Place, records: _Records, indices: list[int], detaches: bool) -> None:
        """Queues these of a window's shuffled records."""
        start, stop = window.span
        rows = []
        for index in indices:
            record = records[index]
            if record and detaches:
                record = record.container.detach(record)
            progress = even_share(window.epoch_progress, index, len(records))
            rows.append(DealtRow(record, progress, place.epoch + start + (stop - start) * index / len(records)))
        size = sum(row.size + RECORD_OVERHEAD for row in rows if row.record)
        self.shares.append(_Share(place, rows, size))
        self.size += size

    def find(self, place: Place, taken: int, epoch_limit: float) -> tuple[Place, int, DealtRow | None]:
        """Returns the row after the first `taken` from the window at `place`, with its own window and number in that.

        The row is None if it lies in the epoch `epoch_limit` or later, and the place is then one to go on from.
        """
        position = bisect.bisect_left(self.shares, place, key=lambda share: share.place)
        while True:
            while position == len(self.shares):
                if self.next_place.epoch >= epoch_limit:
                    return *max((place, taken), (self.next_place, 0)), None
                self.reader.deal_window(self.next_place, asking=self)
            share = self.shares[position]
            index = taken if share.place == place else 0
            if share.place >= place and index < len(share.rows):
                return share.place, index, share.rows[index] if share.place.epoch < epoch_limit else None
            position += 1

    def forget(self, before: Place) -> None:
        """Frees the rows of the windows before a place."""
        while self.shares and self.shares[0].place < before:
            self.size -= self.shares.pop(0).size


def most_merged_bytes(total_bytes: int, lanes: int) -> int:
    """Returns how large small row groups may grow by joining. That leaves enough chunks to share out evenly."""
    if lanes <= _FEW_LANES or total_bytes < 2 * WINDOW_BYTES:
        return 0
    return total_bytes // (8 * min(lanes, MAX_READERS))


def choose_readers(manifest: Manifest, lanes: int) -> int:
    """Chooses the readers of a shuffled source. It may read the beginnings of a few files."""
    has_sequential_files = any(container.is_sequential for container in manifest.containers)
    if len(manifest.sizes) > 1 and (lanes > _FEW_LANES or has_sequential_files):
        from isotrain.data.options.many_readers import count_even_readers, may_fit_window

        if not may_fit_window(manifest):
            return count_even_readers(manifest, lanes)
    return count_few_readers(manifest, lanes)


def count_few_readers(manifest: Manifest, lanes: int) -> int:
    """Returns one for small or coarsely cut data, and more for large data. It is always a divisor of `lanes`."""
    most_with_even_shares = manifest.size // (_MIN_CHUNKS_PER_READER * int(manifest.sizes.max()))
    most = min(_MAX_FEW_READERS, manifest.size // WINDOW_BYTES, most_with_even_shares)
    for count in range(most, 1, -1):
        if lanes % count == 0:
            return count
    return 1
