"""A lane makes one packed row for each step.

It draws rows from its feeds, and tokenises them into a short queue of pending samples. Each step it packs some of
those. Its state is a few numbers, from which it can read the queue again.
"""

import bisect
import itertools
import math
import zlib
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Self

from isotrain.configs.errors import UserError
from isotrain.configs.schema import TrainConfig
from isotrain.configs.seeds import derive_seed
from isotrain.data.batch import Sample
from isotrain.data.corpus import Corpus
from isotrain.data.feed import Feed, Row, Splitter
from isotrain.data.files.manifest import Manifest
from isotrain.data.files.storage import File
from isotrain.data.order import Readers, SourceOrder
from isotrain.data.reader import ONE_EPOCH, Place, Reader, even_share

# These fix the data order, so checkpoints depend on them.
_MIN_PENDING = 48  # samples that packing can choose from
_REFILL_ROWS = 32  # a lane draws this many rows at a time,
_REFILL_BYTES = 1 << 20  # or fewer if they are large
_GOLDEN = 2654435769  # 2**32 over the golden ratio: its multiples spread evenly, so shares hold over few draws
_READING = 2  # raise this when a correction drops rows that were learned before, or gives them other tokens

LaneState = dict[str, Any]  # a `Snapshot` as JSON
_EncodedRows = tuple[list[list[Sample] | None], Counter[str]]  # what `Corpus.encode_rows` gives, and counts


class Cursor(NamedTuple):
    """A cursor points at one of a lane's rows, precisely enough to read it again."""

    feed: int  # the number of the feed among the lane's; where each source has one, that is the source's number
    place: Place = Place()  # where the row's window starts
    taken: int = 0  # how many rows of that window the lane took before this one

    def to_json(self) -> list[int]:
        return [self.feed, *self.place, self.taken]

    @classmethod
    def from_json(cls, numbers: Sequence[int]) -> Self:
        feed, *place, taken = numbers
        return cls(feed, Place(*place), taken)


class Drawn(NamedTuple):
    """A drawn row is one that a lane has taken from a feed."""

    cursor: Cursor
    row: Row


class Pending(NamedTuple):
    """A pending sample is tokenised, and waits in its lane's queue to be packed."""

    cursor: Cursor  # the row that it came from
    piece: int  # which of that row's samples it is; a long document is split into several
    sample: Sample
    epoch_progress: int  # its part of the row's
    source: int  # the number of its source in the data mix
    file: File


class Snapshot(NamedTuple):
    """A snapshot is a lane's state after some step, which is all that a checkpoint needs to resume the lane."""

    cursors: tuple[Cursor, ...]  # the next row to draw from each feed
    draws: int  # the rows drawn so far, which decides the next row's source
    pending: tuple[Pending, ...]

    def to_json(self) -> LaneState:
        """Stores where the pending samples came from, not their tokens. Resuming reads them again."""
        return {
            "cursors": [cursor.to_json() for cursor in self.cursors],
            "draws": self.draws,
            "pending": [[*pending.cursor.to_json(), pending.piece] for pending in self.pending],
            "checksum": _checksum(self.pending),
            "reading": _READING,
        }


def _checksum(samples: Sequence[Pending]) -> int:
    checksum = 0
    for pending in samples:
        checksum = zlib.crc32(pending.sample.ids.astype("<i8").tobytes(), checksum)
    return checksum


class LaneContext:
    """The lanes of one stream share these settings, readers and tokenising threads."""

    def __init__(self, corpus: Corpus, train: TrainConfig, eval_set: Manifest | None) -> None:
        self.corpus = corpus
        self.seed = train.seed
        self.lane_count = train.global_batch_size  # over all ranks
        self.sources = [eval_set] if eval_set else corpus.sources
        self.for_training = eval_set is None
        self.hold_outs = corpus.hold_outs if self.for_training else []
        self.is_mix = len(self.sources) > 1
        self.packs = corpus.config.packing and corpus.encoder.packs
        self.epoch_bytes = sum(manifest.size for manifest in self.sources)

        # None is no limit. Mixed sources cycle for ever, and the loop ends the run by the data consumed.
        self.epochs: int | None = None
        if eval_set:
            self.epochs = 1
        elif train.epochs and not self.is_mix:
            self.epochs = math.ceil(train.epochs)
        self.tops_up = corpus.order > 1 and self.epochs is not None and not eval_set  # see `Tail`

        self.orders = []
        for number, manifest in enumerate(self.sources):
            if corpus.config.shuffle and not eval_set:
                seed = derive_seed(self.seed, "source", number)
                self.orders.append(SourceOrder(manifest, corpus.readers[number], self.lane_count, seed))
            else:
                self.orders.append(SourceOrder(manifest, Readers(1), self.lane_count, seed=None))
        self.splitters: dict[tuple[int, int], Splitter] = {}  # by the number of the source, and the reader's in it
        self.workers = ThreadPoolExecutor(3, "encode")

    def open_feeds(self, source: int, lane: int) -> list[Feed]:
        """Connects a lane to its readers of a source. A rank makes only the readers that its own lanes use."""
        feeds = []
        for index in self.orders[source].readers_of(lane):
            if (source, index) not in self.splitters:
                self.splitters[source, index] = Splitter(Reader(self.orders[source], index, self.epoch_bytes))
            feeds.append(Feed(self.splitters[source, index], lane))
        return feeds


class Lane:
    """A lane draws, tokenises and packs its rows without regard to any other lane, or to the rank that runs it."""

    def __init__(self, context: LaneContext, number: int, only_source: int | None = None) -> None:
        self.context = context
        self.number = number
        sources = range(len(context.sources)) if only_source is None else [only_source]
        self.feeds: list[Feed] = []
        self.source_of_feed: list[int] = []
        self.feeds_by_source: list[range] = []
        for source in sources:
            feeds = context.open_feeds(source, number)
            self.feeds_by_source.append(range(len(self.feeds), len(self.feeds) + len(feeds)))
            self.feeds += feeds
            self.source_of_feed += [source] * len(feeds)
        self.cursors = [Cursor(feed) for feed in range(len(self.feeds))]
        self.draws = 0
        self.pending: list[Pending] = []  # oldest first

        # These cut the numbers below 2**32 into a range for each source, in proportion to its weight.
        weights = context.corpus.config.scaled_weights if len(sources) > 1 else []
        self._source_bounds = [total / sum(weights) * 2**32 for total in itertools.accumulate(weights[:-1])]
        self._mix_offset = derive_seed(context.seed, "mix", number)
        # This is the epoch progress of going through its sources once.
        self._one_pass = ONE_EPOCH * sum(context.sources[source].size for source in sources) // context.epoch_bytes
        # These are the rows that `encode_ahead` expects to be drawn next, and their samples to come.
        self._expected: list[Cursor] = []
        self._encoded_ahead: Future[_EncodedRows] | None = None
        # Set if `restore` found rows that are now read differently. It is the epoch progress of those now dropped.
        self._reread_progress: int | None = None

    def refill(self, counts: Counter[str], most_draws: float = math.inf) -> int:
        """Tops up the pending samples. Returns the epoch progress of the rows that were dropped on the way.

        It stops early once the lane has drawn `most_draws` rows in all.
        """
        context = self.context
        wanted = _MIN_PENDING if context.packs else 1
        dropped_progress = 0
        if self._reread_progress is not None:
            counts["reread"] += 1
            dropped_progress, self._reread_progress = self._reread_progress, None
        progress_without_sample = 0
        while len(self.pending) < wanted and self.draws < most_draws:
            rows = self._draw_rows()
            if not rows:
                break
            pending_before = len(self.pending)
            dropped_progress += self._enqueue(rows, counts)
            self._forget_drawn_rows()
            self.encode_ahead()

            # With no limit on epochs, data that gives no sample would keep this loop going for ever.
            if len(self.pending) == pending_before:
                progress_without_sample += sum(row.epoch_progress for _, row in rows)
            else:
                progress_without_sample = 0
            if context.epochs is None and progress_without_sample * context.lane_count > 2 * self._one_pass:
                break
        return dropped_progress

    def pack(self) -> list[Pending]:
        """Takes the samples of the next packed row from the queue. Without packing, that is one sample."""
        if not self.pending:
            return []
        if not self.context.packs:
            return [self.pending.pop(0)]
        chosen = self._choose_samples()
        packed_row = [self.pending[index] for index in sorted(chosen)]
        self.pending = [pending for index, pending in enumerate(self.pending) if index not in chosen]
        return packed_row

    def encode_ahead(self) -> None:
        """Starts on the likely next rows, so that one lane's templating overlaps another's tokenising.

        The cursors are put back, so this changes neither the order nor the state.
        """
        cursors, draws = list(self.cursors), self.draws
        rows = self._draw_rows()
        self.cursors, self.draws = cursors, draws
        self._expected = [row.cursor for row in rows]
        self._encoded_ahead = self.context.workers.submit(self._encode, rows)

    def snapshot(self) -> Snapshot:
        return Snapshot(tuple(self.cursors), self.draws, tuple(self.pending))

    def seek(self, state: LaneState) -> None:
        """Points the feeds at the first rows that `restore` needs. All of a rank's lanes do so before any reads."""
        self.cursors = [Cursor.from_json(numbers) for numbers in state["cursors"]]
        self.draws = state["draws"]
        if len(self.cursors) != len(self.feeds):
            raise self._changed_data()
        pending = [Cursor.from_json(numbers) for *numbers, _ in state["pending"]]
        for cursor in sorted([*self.cursors, *pending], reverse=True):
            self.feeds[cursor.feed].next_place = cursor.place

    def restore(self, state: LaneState) -> None:
        """Goes back to a saved snapshot, by reading and tokenising its pending samples again."""
        wanted = [(Cursor.from_json(numbers), piece) for *numbers, piece in state["pending"]]
        rows = []
        for cursor in sorted({cursor for cursor, _ in wanted}):
            row = self._read(cursor, cursor.place.epoch + 1)
            if row is not None:
                rows.append(row)
        dropped_progress = self._enqueue(rows, Counter())  # their events were counted before the snapshot
        self._forget_drawn_rows()

        # Some pieces of a split document may have been packed already, and the queue had an order of its own.
        found = {(pending.cursor, pending.piece): pending for pending in self.pending}
        self.pending = [found[key] for key in wanted if key in found]
        checksum = _checksum(self.pending)
        if len(self.pending) == len(wanted) and state.get("checksum", checksum) == checksum:  # format 1 has none
            return
        # An earlier release's checkpoint may wait on a row that it misread. But documents were always split alike.
        lacks_a_piece = any(piece > 0 and (cursor, piece) not in found for cursor, piece in wanted)
        if state.get("reading") == _READING or lacks_a_piece:
            raise self._changed_data()
        self._reread_progress = dropped_progress

    def _changed_data(self) -> UserError:
        names = ", ".join(source.name for source in self.context.sources)
        return UserError(
            f"The rows of {names} are not those that the checkpoint was reading: a file was changed or reordered, or "
            "is now tokenised in another way. Put it back. Or, to keep the weights and start the data anew, name the "
            "checkpoint in train.checkpoint.load_path and set train.checkpoint.reset_data."
        )

    def _forget_drawn_rows(self) -> None:
        for feed, cursor in zip(self.feeds, self.cursors, strict=True):
            feed.forget(before=cursor.place)

    def _choose_samples(self) -> set[int]:
        """Returns the positions in the queue of the samples that make the next packed row.

        The oldest are taken while they fit half of it, and then the longest that fit, which saves short ones for gaps.
        """
        limit = self.context.corpus.config.max_seq_len
        lengths = [len(pending.sample.ids) for pending in self.pending]
        running_totals = list(itertools.accumulate(lengths))
        oldest_count = max(1, bisect.bisect_right(running_totals, limit // 2))
        chosen = set(range(oldest_count))
        room = limit - sum(lengths[:oldest_count])

        others = sorted(range(oldest_count, len(lengths)), key=lengths.__getitem__, reverse=True)
        if not self.context.is_mix:  # one epoch is finished before the next, as far as the gaps allow
            others.sort(key=lambda index: self.pending[index].cursor.place.epoch)
        for index in others:
            if lengths[index] <= room:
                chosen.add(index)
                room -= lengths[index]
        return chosen

    def _draw_rows(self) -> list[Drawn]:
        """Draws the rows that are tokenised together."""
        rows: list[Drawn] = []
        size = 0
        while len(rows) < _REFILL_ROWS and size < _REFILL_BYTES:
            row = self._draw(self._epoch_limit(rows))
            if row is None:
                break
            rows.append(row)
            if row.row.record is not None:
                size += row.row.record.size
        return rows

    def _epoch_limit(self, drawn: list[Drawn]) -> float:
        """Returns the first epoch that may not be drawn from now."""
        limit = self.context.epochs or math.inf
        waiting = self.pending or drawn
        if waiting and not self.context.is_mix:
            # Or the short rows of a tiny data set would run many epochs ahead of its long ones.
            limit = min(limit, waiting[0].cursor.place.epoch + 2)
        return limit

    def _draw(self, epoch_limit: float) -> Drawn | None:
        """Chooses a source and takes the lane's next row of it, unless that lies in `epoch_limit` or later."""
        point = (self._mix_offset + self.draws * _GOLDEN) % 2**32
        feeds = self.feeds_by_source[bisect.bisect_right(self._source_bounds, point)]

        # Of several readers, the one that is furthest behind comes next, so that all end an epoch together.
        chosen = None
        for feed in feeds:
            drawn = self._read(self.cursors[feed], epoch_limit)
            if drawn is not None and (chosen is None or drawn.row.epochs_before < chosen.row.epochs_before):
                chosen = drawn
        if chosen is not None:
            feed, place, taken = chosen.cursor
            self.cursors[feed] = Cursor(feed, place, taken + 1)
            self.draws += 1
        return chosen

    def _read(self, cursor: Cursor, epoch_limit: float) -> Drawn | None:
        """Returns the row at a cursor, or the first after it, unless that lies in `epoch_limit` or later."""
        found = self.feeds[cursor.feed].find(cursor.place, cursor.taken, epoch_limit)
        if found is None:
            return None
        place, taken, row = found
        return Drawn(Cursor(cursor.feed, place, taken), row)

    def _encode(self, rows: list[Drawn]) -> _EncodedRows:
        """Returns the samples of the rows that have a record."""
        counts: Counter[str] = Counter()
        records = [row.record for _, row in rows if row.record is not None]
        return self.context.corpus.encode_rows(records, counts, self.context.for_training), counts

    def _enqueue(self, rows: list[Drawn], counts: Counter[str]) -> int:
        """Adds the rows' samples to the queue. Returns the epoch progress of the rows that gave none."""
        if self._encoded_ahead is not None and self._expected == [row.cursor for row in rows]:
            samples_by_row, events = self._encoded_ahead.result()
        else:
            samples_by_row, events = self._encode(rows)
        counts += events

        dropped_progress = 0
        encoded = iter(samples_by_row)
        for cursor, row in rows:
            samples = [] if row.record is None else next(encoded)
            if samples is None:  # it is held out
                continue
            source, row_progress = self.source_of_feed[cursor.feed], row.epoch_progress
            if self.context.hold_outs:
                row_progress = self.context.hold_outs[source].stretch(row_progress)
            if row.record is None or not samples:
                dropped_progress += row_progress
                continue
            for piece, sample in enumerate(samples):
                progress = even_share(row_progress, piece, len(samples))
                self.pending.append(Pending(cursor, piece, sample, progress, source, row.record.container.file))
        return dropped_progress
