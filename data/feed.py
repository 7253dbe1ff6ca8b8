"""Shares each window out among a rank's own lanes, so that it is read once however far they drift apart."""

import bisect
from typing import NamedTuple

from isotrain.data.files.container import Record
from isotrain.data.order import RECORD_OVERHEAD, Place
from isotrain.data.reader import Reader, Window, even_share

# A lane that falls further behind gets no more rows until it asks for them, and they are then read again.
_MAX_QUEUED_BYTES = 16 << 20


class Row(NamedTuple):
    """A row that a lane has been given, but has not yet decoded or tokenised."""

    record: Record | None  # None only carries the epoch progress of chunks that hold no row
    epoch_progress: int  # the share of an epoch that it stands for
    epochs_before: float  # how far its reader had come


class _Share(NamedTuple):
    """A lane's rows of one window."""

    place: Place
    rows: list[Row]
    size: int  # about their bytes in memory


class Feed:
    """A feed is the queue of rows from one reader to one lane."""

    def __init__(self, splitter: "Splitter", lane: int) -> None:
        self.splitter = splitter
        self.shares: list[_Share] = []  # oldest first, and none of them empty
        self.size = 0
        self.next_place = splitter.start  # of the first window that it hasn't had
        splitter.feeds[lane] = self

    @property
    def has_room(self) -> bool:
        return len(self.shares) <= 2 or self.size < _MAX_QUEUED_BYTES

    def find(self, place: Place, taken: int, epoch_limit: float) -> tuple[Place, int, Row | None]:
        """Returns the row after the first `taken` from the window at `place`, with its own window and number in that.

        The row is None if it lies in the epoch `epoch_limit` or later, and the place is then one to go on from.
        """
        position = bisect.bisect_left(self.shares, place, key=lambda share: share.place)
        while True:
            while position == len(self.shares):
                if self.next_place.epoch >= epoch_limit:
                    return *max((place, taken), (self.next_place, 0)), None
                self.splitter.split(self.next_place, asking=self)
            share = self.shares[position]
            index = taken if share.place == place else 0
            if share.place >= place and index < len(share.rows):
                return share.place, index, share.rows[index] if share.place.epoch < epoch_limit else None
            position += 1

    def forget(self, before: Place) -> None:
        """Frees the rows of the windows before a place."""
        while self.shares and self.shares[0].place < before:
            self.size -= self.shares.pop(0).size


class Splitter:
    """A splitter reads one reader's windows, and keeps only the rows that go to this rank's feeds."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.start = reader.source.starts[reader.index]
        self.feeds: dict[int, Feed] = {}  # by lane

    def split(self, place: Place, asking: Feed | None = None) -> Place:
        """Reads a window, and gives each feed that waits for it its share. Returns the next window's place."""
        window = self.reader.read(place)
        indices_by_lane = self.reader.source.deal(self.reader.index, place, len(window.records))
        keeps_all = indices_by_lane.keys() <= self.feeds.keys()

        records = None  # a tiny source has many windows with no row for this rank, and those aren't shuffled
        for lane, feed in self.feeds.items():
            if feed.next_place != place or not (feed.has_room or feed is asking):
                continue
            feed.next_place = window.next
            if lane in indices_by_lane:
                records = records or self.reader.shuffled(window, place)
                share = _make_share(window, place, records, indices_by_lane[lane], detaches=not keeps_all)
                feed.shares.append(share)
                feed.size += share.size
        self.reader.close_scans(except_at={window.next, *(feed.next_place for feed in self.feeds.values())})
        return window.next

    def catch_up(self) -> None:
        """Reads in one pass from the earliest feed's place to the latest's, as they are when a run resumes."""
        places = [feed.next_place for feed in self.feeds.values()]
        place, last = min(places), max(places)
        while place < last:
            place = self.split(place)


def _make_share(
    window: Window, place: Place, records: list[Record | None], indices: list[int], detaches: bool
) -> _Share:
    start, stop = window.span
    rows = []
    size = 0
    for index in indices:
        record = records[index]
        if record is not None:
            size += record.size + RECORD_OVERHEAD
            if detaches:
                record = record.container.detach(record)
        progress = even_share(window.epoch_progress, index, len(records))
        rows.append(Row(record, progress, place.epoch + start + (stop - start) * index / len(records)))
    return _Share(place, rows, size)
