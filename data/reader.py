"""Reads a source's rows in windows.

A reader goes through its chunks for an epoch in order, one window of rows at a time. A window depends only on the place
where it starts, so any rank can read it again when a run resumes.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from isotrain.data import order
from isotrain.data.files.container import Record
from isotrain.data.files.manifest import read_chunk
from isotrain.data.order import RECORD_OVERHEAD, Place, SourceOrder, permutation

# Epoch progress is a whole number, so that its sum over ranks is exact in any order. This much is one epoch.
ONE_EPOCH = 1 << 44

_MAX_SMOOTHED_BYTES = 4 << 20


@dataclass(frozen=True)
class Window:
    """A window holds the rows that are shuffled together."""

    records: list[Record | None]  # in file order; a lone None stands for an epoch in which the reader has no row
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


class _Scan(NamedTuple):
    """A scan stays open where a window ended, so that the next window needs no seek."""

    assignment: order.Assignment
    first: _ScannedRow
    rest: Iterator[_ScannedRow]


def even_share(total: int, index: int, count: int) -> int:
    """Returns part `index` of `total`, when that is cut into `count` whole parts that add up to it exactly."""
    return total * (index + 1) // count - total * index // count


class Reader:
    """Reader number `index` of a source. `epoch_bytes` are the stored bytes that make an epoch."""

    def __init__(self, source: SourceOrder, index: int, epoch_bytes: int) -> None:
        self.source = source
        self.index = index
        self.epoch_bytes = epoch_bytes
        self.window_bytes = order.WINDOW_BYTES // source.state.readers
        self._scans: dict[Place, _Scan] = {}
        self._whole_source: Window | None = None  # one that fits a window is read only once, however often it repeats

    def read(self, place: Place) -> Window:
        """Returns the window that starts at `place`."""
        if self._whole_source:
            turn = self._turn_after(place, self._whole_source.records)
            return replace(self._whole_source, next=Place(place.epoch + 1, turn=turn))

        if place not in self._scans:
            self._scans[place] = self._open_scan(place)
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
        next_place = Place(place.epoch + 1, turn=self._turn_after(place, records))
        if scanned.record is not None:
            next_place = Place(place.epoch, scanned.chunk, scanned.row, next_place.turn)
            self._scans[next_place] = _Scan(assignment, scanned, rest)

        starts_epoch = place.chunk == 0 and place.row == 0
        start = 0 if starts_epoch else first.offset
        before = assignment.bytes_before
        progress = self._progress_at(before + scanned.offset) - self._progress_at(before + start)
        window = Window(records, progress, (start / assignment.size, scanned.offset / assignment.size), next_place)
        if self.source.state.readers == 1 and starts_epoch and size < self.window_bytes:
            self._whole_source = window
        return window

    def shuffled(self, window: Window, place: Place) -> list[Record | None]:
        """Returns a window's rows in the order in which they are given out."""
        seed = self.source.state.seed
        if seed is None:
            return window.records
        indices = permutation(len(window.records), seed, "rows", self.index, place.epoch, place.chunk, place.row)
        return [window.records[index] for index in indices.tolist()]

    def close_scans(self, except_at: set[Place]) -> None:
        self._scans = {place: scan for place, scan in self._scans.items() if place in except_at}

    def _turn_after(self, place: Place, records: list[Record | None]) -> int:
        return (place.turn + len(records)) % self.source.period

    def _progress_at(self, stored_bytes: int) -> int:
        return ONE_EPOCH * stored_bytes // self.epoch_bytes

    def _open_scan(self, place: Place) -> _Scan:
        assignment = self.source.assignment(self.index, place.epoch)
        rows = self._scan_rows(assignment, place)
        return _Scan(assignment, next(rows), rows)

    def _scan_rows(self, assignment: order.Assignment, start: Place) -> Iterator[_ScannedRow]:
        """Yields this reader's rows from `start` on, and then a mark for the end of the epoch."""
        manifest = self.source.manifest
        offset = int(manifest.sizes[assignment.chunks[: start.chunk]].sum())
        for position in range(start.chunk, len(assignment.chunks)):
            number = int(assignment.chunks[position])
            chunk = manifest.chunk(number)
            records = read_chunk(chunk)
            if self.source.state.smooths and chunk.container.is_sequential:
                records = _smooth_offsets(records)
            skipped = start.row if position == start.chunk else 0
            for row, record in itertools.islice(enumerate(records), skipped, None):
                yield _ScannedRow(position, row, number, offset + min(record.offset, chunk.size), record)
            offset += chunk.size
        yield _ScannedRow(len(assignment.chunks), 0, -1, offset, None)


def _smooth_offsets(records: Iterable[Record]) -> Iterator[Record]:
    """Spreads rows over the stored bytes that they came from.

    A text file is read in blocks, and its rows only know where their block ended. With many readers a window is no
    larger than a block, so the epoch progress, and with it the schedule, would run far ahead of the data.
    """
    start = 0
    for stop, block in itertools.groupby(records, key=lambda record: record.offset):
        held = []
        size = 0
        for record in block:
            held.append(record)
            size += record.size + RECORD_OVERHEAD
            if size > _MAX_SMOOTHED_BYTES:
                break
        for index, record in enumerate(held):
            yield record._replace(offset=start + (stop - start) * index // len(held))
        yield from block  # noqa: B031  # the rest of a block that was too large to hold
        start = stop
