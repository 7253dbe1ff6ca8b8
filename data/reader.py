"""Readers: a source's rows as shuffled windows, each a pure function of the place where it starts."""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from isotrain.configs.errors import UserError
from isotrain.configs.seeds import derive_seed
from isotrain.data.files.container import Record, Unit
from isotrain.data.files.manifest import Manifest, read_unit

# Progress is counted in whole ticks, so that sums over ranks are exact in any order.
ONE_EPOCH = 1 << 44
# These fix the data order, so checkpoints depend on them.
WINDOW_BYTES = 64 << 20  # shared by the readers of a source
_MAX_READERS = 32
_MIN_UNITS_PER_READER = 32  # so that their shares are even, and lanes run dry together
_RECORD_OVERHEAD = 256


class Place(NamedTuple):
    """Where a window starts."""

    epoch: int = 0
    unit: int = 0  # in the reader's list for this epoch
    row: int = 0  # in that unit
    dealt: int = 0  # rows dealt before it, modulo the reader's lanes


@dataclass(frozen=True)
class Window:
    records: list[Record]
    epoch_progress: int  # the share of an epoch that it holds
    size: int
    next: Place

    def progress_of(self, index: int) -> int:
        count = len(self.records)
        return self.epoch_progress * (index + 1) // count - self.epoch_progress * index // count


class _Item(NamedTuple):
    unit: int
    row: int
    stored: int  # stored bytes before it, in this epoch and over all readers
    record: Record | None  # None marks the end of the epoch


def count_readers(manifest: Manifest, lanes: int) -> int:
    """One for small or coarsely cut data, more for large data; always a divisor of `lanes`."""
    even_shares = manifest.size // (_MIN_UNITS_PER_READER * max(unit.size for unit in manifest.units))
    most = min(_MAX_READERS, manifest.size // WINDOW_BYTES, even_shares)
    return max(count for count in range(1, max(most, 1) + 1) if lanes % count == 0)


def _permutation(count: int, seed: int, *purpose: int | str) -> list[int]:
    # numpy promises never to change RandomState's output, and makes no such promise for Generator.
    order: list[int] = np.random.RandomState(derive_seed(seed, *purpose)).permutation(count).tolist()
    return order


class Reader:
    """Reader `index` of `count`, which deals to `lanes` lanes. A `seed` of None keeps the files' order."""

    def __init__(self, manifest: Manifest, index: int, count: int, lanes: int, seed: int | None, total: int) -> None:
        self.manifest, self.index, self.count, self.lanes, self.seed = manifest, index, count, lanes, seed
        self.total = total  # the stored bytes that make an epoch
        self.budget = WINDOW_BYTES // count
        self._cache: OrderedDict[Place, Window] = OrderedDict()
        # Where the last window ended, the row found there and those after it: the next window needs no seek.
        self._open: tuple[Place, list[_Item], Iterator[_Item]] | None = None

    def window(self, place: Place) -> Window:
        if place not in self._cache:
            # Lanes drift apart, so windows are kept for those behind; past a limit, they must read them again.
            while len(self._cache) > 64 or sum(window.size for window in self._cache.values()) > 2 * WINDOW_BYTES:
                self._cache.popitem(last=False)
            self._cache[place] = self._load(place)
        self._cache.move_to_end(place)
        return self._cache[place]

    def forget(self, before: Place) -> None:
        """Free the windows that every lane has left."""
        for place in [place for place in self._cache if place < before]:
            del self._cache[place]

    def _load(self, place: Place) -> Window:
        units, stored = self._deal(place.epoch)
        if self._open is None or self._open[0] != place:
            self._open = (place, [], self._items(units, stored, place))
        _, first, items = self._open
        taken: list[tuple[int, Record]] = []
        size, start = 0, stored
        for item in itertools.chain(first, items):
            if item.record is None or size >= self.budget:
                break
            if not taken and (place.unit or place.row):
                start = item.stored
            taken.append((units[item.unit], item.record))
            size += item.record.size + _RECORD_OVERHEAD
        if not taken:
            raise UserError(f"A large part of {self.manifest.name} holds no rows. Remove the empty files.")

        # Start from file order, so that data which fits one window is shuffled alike however it is cut.
        records = [record for _, record in sorted(taken, key=lambda pair: pair[0])]
        if self.seed is not None:
            records = [records[at] for at in _permutation(len(records), self.seed, "rows", self.index, *place[:3])]
        dealt = (place.dealt + len(records)) % self.lanes
        if item.record is None:
            after, self._open = Place(place.epoch + 1, dealt=dealt), None
        else:
            after = Place(place.epoch, item.unit, item.row, dealt)
            self._open = (after, [item], items)
        epoch_progress = ONE_EPOCH * item.stored // self.total - ONE_EPOCH * start // self.total
        return Window(records, epoch_progress, size, after)

    def _deal(self, epoch: int) -> tuple[list[int], int]:
        """This reader's units for an epoch, and the stored bytes that go to the readers before it."""
        units = self.manifest.units
        if self.seed is None:
            return list(range(len(units))), 0
        loads = [(0, reader) for reader in range(self.count)]
        mine = []
        for number in _permutation(len(units), self.seed, "units", epoch):
            load, reader = loads[0]
            heapq.heapreplace(loads, (load + units[number].size, reader))
            if reader == self.index:
                mine.append(number)
        return mine, sum(load for load, reader in loads if reader < self.index)

    def _items(self, numbers: list[int], stored: int, place: Place) -> Iterator[_Item]:
        for position, number in enumerate(numbers):
            unit: Unit = self.manifest.units[number]
            if position >= place.unit:
                skipped = place.row if position == place.unit else 0
                for row, record in itertools.islice(enumerate(read_unit(unit)), skipped, None):
                    yield _Item(position, row, stored + min(record.offset, unit.size), record)
            stored += unit.size
        yield _Item(len(numbers), 0, stored, None)
