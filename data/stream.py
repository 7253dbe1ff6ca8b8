"""The data stream makes full steps. Packed row j of each comes from lane j, which reads and packs on its own.

So a step's packed rows are a function of the files, the recipe and the seed, whichever rank runs which lanes. A lane
draws rows from its feeds, and tokenises them into a short queue of pending samples. Each step it packs some of those.
Its state is a few numbers, from which it can read the queue again.
"""

import bisect
import itertools
import math
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Self

from isotrain.common.errors import UserError
from isotrain.configs.schema import TrainConfig
from isotrain.data.batch import Sample
from isotrain.data.edges.corpus import Corpus
from isotrain.data.files.container import Record
from isotrain.data.files.manifest import Manifest
from isotrain.data.order import (
    ONE_EPOCH,
    DealtRow,
    Feed,
    LaneState,
    Place,
    Reader,
    SourceOrder,
    SourceState,
    even_share,
    readers_of,
)

_MIN_PENDING = 48  # samples that packing can choose from
_REFILL_ROWS = 32  # a lane draws this many rows at a time,
_REFILL_BYTES = 1 << 20  # or fewer if they are large
_READING = 3  # raise this when a correction drops rows that were learned before, or gives them other tokens

_EncodedRows = tuple[list[list[Sample]], Counter[str]]  # what `Encoder.encode_rows` gives, and counts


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
    row: DealtRow


class Pending(NamedTuple):
    """A pending sample is tokenised, and waits in its lane's queue to be packed."""

    cursor: Cursor  # the row that it came from
    piece: int  # which of that row's samples it is; a long document is split into several
    pieces: int
    epoch_progress: int  # its part of the row's, and of those that were dropped around it
    sample: Sample
    source: int  # the number of its source in the data mix
    record: Record  # without its content


class Snapshot(NamedTuple):
    """A snapshot is a lane's state after some step, which is all that a checkpoint needs to resume the lane."""

    cursors: tuple[Cursor, ...]  # the next row to draw from each feed
    pending: tuple[Pending, ...]
    begun: tuple[int, ...]  # the latest epoch of each source that it has packed a row of
    amounts: tuple[int, ...] = ()  # these two are a `MixedLane`'s
    misses: tuple[int, ...] = ()

    def to_json(self) -> LaneState:
        """Stores where the pending samples came from, not their tokens. Resuming reads them again."""
        return {
            "cursors": [cursor.to_json() for cursor in self.cursors],
            "pending": [[*cursor.to_json(), *numbers] for cursor, *numbers, _, _, _ in self.pending],
            "begun": self.begun,
            "amounts": self.amounts,
            "misses": self.misses,
            "checksum": _checksum(self.pending),
            "reading": _READING,
        }


def _checksum(samples: Sequence[Pending]) -> int:
    checksum = 0
    for pending in samples:
        checksum = zlib.crc32(pending.sample.ids.astype("<i8").tobytes(), checksum)
    return checksum


class Turn(NamedTuple):
    """What a lane gives when it is asked for a packed row."""

    lane: int
    taken: list[Pending]  # the packed row's samples; none if the lane has run dry
    epoch_progress: int
    counts: Counter[str]
    has_more: bool
    before: Snapshot
    snapshot: Snapshot
    begins: dict[int, int]  # by source, the epoch that the lane enters with it, if `Tail` must wait for other lanes


class LaneContext:
    """The lanes of one stream share these settings, readers and tokenising threads."""

    def __init__(self, corpus: Corpus, train: TrainConfig, eval_set: Manifest | None) -> None:
        self.corpus = corpus
        self.lane_count = train.global_batch_size  # over all ranks
        self.sources = [eval_set] if eval_set else corpus.sources  # the chunks of data.train_path's files
        self.for_training = eval_set is None
        self.is_mix = len(self.sources) > 1
        self.packs = corpus.config.packing and corpus.encoder.packs
        self.epoch_bytes = sum(manifest.size for manifest in self.sources)
        states = [SourceState(eval_set.fingerprint, seed=None)] if eval_set else corpus.decisions.sources
        self.orders = [SourceOrder(*pair, self.lane_count) for pair in zip(self.sources, states, strict=False)]
        self.second_passes = [order.epoch_after(1) for order in self.orders]  # what happens there was counted before

        # Mixed sources cycle for ever, and the loop ends the run by the data consumed.
        self.epoch_limit = math.inf
        if eval_set:
            self.epoch_limit = 1
        elif train.epochs and not self.is_mix:
            self.epoch_limit = self.orders[0].epoch_after(math.ceil(train.epochs))
        self.readers: dict[tuple[int, int], Reader] = {}  # by the number of the source, and the reader's in it
        self.workers = ThreadPoolExecutor(3, "encode")

    def open_feeds(self, source: int, lane: int) -> list[Feed]:
        """Connects a lane to its readers of a source. A rank makes only the readers that its own lanes use."""
        feeds = []
        for index in readers_of(lane, self.lane_count, self.orders[source].state.readers):
            if (source, index) not in self.readers:
                self.readers[source, index] = Reader(self.orders[source], index, self.epoch_bytes)
            feeds.append(Feed(self.readers[source, index], lane))
        return feeds


class Lane:
    """A lane draws, tokenises and packs its rows without regard to any other lane, or to the rank that runs it."""

    last_paced_epoch = math.inf  # after this one, it begins an epoch without waiting for the other lanes

    def __init__(self, context: LaneContext, number: int) -> None:
        self.context = context
        self.number = number
        self.feeds: list[Feed] = []
        self.source_of_feed: list[int] = []
        self.feeds_by_source: list[range] = []
        for source in range(len(context.sources)):
            feeds = context.open_feeds(source, number)
            self.feeds_by_source.append(range(len(self.feeds), len(self.feeds) + len(feeds)))
            self.feeds += feeds
            self.source_of_feed += [source] * len(feeds)
        self.cursors = [Cursor(index, feed.next_place) for index, feed in enumerate(self.feeds)]
        self.pending: list[Pending] = []  # oldest first
        self.begun = [0] * len(context.sources)
        self.counts: Counter[str] = Counter()  # what has happened to rows since the lane's last turn
        self.dropped: Counter[int] = Counter()  # by source, epoch progress that no pending sample carries

        # These are the rows that `encode_ahead` expects to be drawn next, and their samples to come.
        self._expected: list[Cursor] = []
        self._encoded_ahead: Future[_EncodedRows] | None = None

    def next_packed_row(self) -> Turn:
        """Gives the lane's next packed row."""
        before = self.snapshot()
        self.refill()
        packed_row = self.pack()
        self.refill()  # again now, to know whether this turn is the last
        epoch_progress = sum(pending.epoch_progress for pending in packed_row) + self.dropped.total()
        counts, self.counts, self.dropped = self.counts, Counter(), Counter()
        has_more = self.context.epoch_limit == math.inf or bool(self.pending)
        begins = {}
        for source in {pending.source for pending in packed_row}:
            if before.begun[source] < min(self.begun[source], self.last_paced_epoch):
                begins[source] = self.begun[source]
        return Turn(self.number, packed_row, epoch_progress, counts, has_more, before, self.snapshot(), begins)

    def refill(self) -> None:
        """Tops up the pending samples: it draws rows, collects their samples, and has the next ones encoded ahead."""
        pending_before = len(self.pending)
        progress_without_sample = 0
        while self._needs_rows() and (rows := self._draw_rows()):
            are_kept = self._encode_and_enqueue(rows)  # usually `encode_ahead` has had a thread encode them
            self.encode_ahead()

            # With no limit on epochs, data that gives no sample would keep this loop going for ever.
            progress_without_sample += sum(row.epoch_progress for _, row in rows)
            if any(are_kept):
                progress_without_sample = 0
            has_seen_all = progress_without_sample * self.context.lane_count > 2 * ONE_EPOCH
            if has_seen_all and self.context.epoch_limit == math.inf:
                break
        self._pass_on_progress(range(pending_before, len(self.pending)))

    def _needs_rows(self) -> bool:
        return len(self.pending) < (_MIN_PENDING if self.context.packs else 1)

    def _draw_rows(self) -> list[Drawn]:
        """Draws the rows that are tokenised together."""
        rows = []
        size = 0
        for drawn in self._upcoming():
            rows.append(drawn)
            size += drawn.row.size
            if len(rows) == _REFILL_ROWS or size >= _REFILL_BYTES:
                break
        return rows

    def _upcoming(self) -> Iterator[Drawn]:
        """Draws rows one by one, of two epochs at most, or a packed row could hold a tiny data set many times over."""
        oldest = self.pending[0].cursor if self.pending else None
        while drawn := self._draw(0, min(self.context.epoch_limit, oldest.place.epoch + 2 if oldest else math.inf)):
            oldest = oldest or drawn.cursor
            yield drawn

    def _draw(self, source: int, epoch_limit: float) -> Drawn | None:
        """Takes the lane's next row of a source, unless that lies in `epoch_limit` or later."""
        # Of several readers, the one that is furthest behind comes next, so that all end an epoch together.
        chosen = None
        for feed in self.feeds_by_source[source]:
            drawn = self._read(self.cursors[feed], epoch_limit)
            if drawn is not None and (chosen is None or drawn.row.epochs_before < chosen.row.epochs_before):
                chosen = drawn
        if chosen is not None:
            feed, place, taken = chosen.cursor
            self.cursors[feed] = Cursor(feed, place, taken + 1)
        return chosen

    def _read(self, cursor: Cursor, epoch_limit: float) -> Drawn | None:
        """Returns the row at a cursor, or the first after it, unless that lies in `epoch_limit` or later."""
        place, taken, row = self.feeds[cursor.feed].find(cursor.place, cursor.taken, epoch_limit)
        return None if row is None else Drawn(Cursor(cursor.feed, place, taken), row)

    def encode_ahead(self) -> None:
        """Starts on the likely next rows, so that one lane's templating overlaps another's tokenising.

        It first moves each cursor on to its row, where that lies in a later window, and frees the windows before it.
        """
        for index, (feed, cursor) in enumerate(zip(self.feeds, self.cursors, strict=True)):
            place, taken, _ = feed.find(cursor.place, cursor.taken, self.context.epoch_limit)
            self.cursors[index] = Cursor(index, place, taken)
            feed.forget(before=place)
        cursors = list(self.cursors)  # this only peeks: `refill` draws the rows again, and collects their samples
        rows = self._draw_rows()
        self.cursors = cursors
        self._expected = [row.cursor for row in rows]
        self._encoded_ahead = self.context.workers.submit(self._encode, rows)

    def _encode(self, rows: list[Drawn]) -> _EncodedRows:
        """Returns the samples of the rows that have a record, and what happened to those that are new to the run."""
        counts: Counter[str] = Counter()
        records, counters = [], []
        for cursor, row in rows:
            if row.record is not None:
                is_new = cursor.place.epoch < self.context.second_passes[self.source_of_feed[cursor.feed]]
                records.append(row.record)
                counters.append(counts if is_new else Counter())
                counts["read"] += is_new
        return self.context.corpus.encoder.encode_rows(records, counters, self.context.for_training), counts

    def _encode_and_enqueue(self, rows: list[Drawn]) -> list[bool]:
        """Adds the samples of rows that were just drawn to the queue, and says of each row whether it gave any."""
        if self._encoded_ahead is not None and self._expected == [row.cursor for row in rows]:
            samples_by_row, counts = self._encoded_ahead.result()
        else:
            samples_by_row, counts = self._encode(rows)
        self.counts += counts
        return self._enqueue(rows, samples_by_row)

    def _enqueue(self, rows: list[Drawn], samples_by_row: list[list[Sample]]) -> list[bool]:
        are_kept = []
        encoded = iter(samples_by_row)
        for cursor, (record, row_progress, _) in rows:
            source, samples = self.source_of_feed[cursor.feed], next(encoded) if record else []
            are_kept.append(bool(samples))
            if record and samples:
                for piece, sample in enumerate(samples):
                    progress, origin = even_share(row_progress, piece, len(samples)), record._replace(raw=None)
                    self.pending.append(Pending(cursor, piece, len(samples), progress, sample, source, origin))
            else:
                self.dropped[source] += row_progress
        return are_kept

    def _pass_on_progress(self, new: range) -> None:
        """Lets samples carry the epoch progress of the rows that were dropped, if possible `new` ones of their source.

        A lane draws well ahead of what it packs. If those rows counted at once, a small run would skip its warm-up.
        """
        while self.dropped and self.pending:
            source, progress = self.dropped.popitem()
            heirs = [index for index in new if self.pending[index].source == source] or range(len(self.pending))
            for number, index in enumerate(heirs):
                total = self.pending[index].epoch_progress + even_share(progress, number, len(heirs))
                self.pending[index] = self.pending[index]._replace(epoch_progress=total)

    def pack(self) -> list[Pending]:
        """Takes the samples of the next packed row from the queue. Without packing, that is one sample."""
        if not self.pending:
            return []
        chosen = self._choose_samples() if self.context.packs else {0}
        packed_row = [self.pending[index] for index in sorted(chosen)]
        self.pending = [pending for index, pending in enumerate(self.pending) if index not in chosen]
        for pending in packed_row:
            self.begun[pending.source] = max(self.begun[pending.source], pending.cursor.place.epoch)
        return packed_row

    def _choose_samples(self) -> set[int]:
        """Returns the positions in the queue of the samples that make the next packed row.

        The oldest are taken while they fit half of it, and then the longest that fit, which saves short ones for gaps.
        A mix takes the oldest for all of it, which holds its shares. Only the oldest sample may begin an epoch of its
        source, so that no row comes again while others wait.
        """
        room = self.context.corpus.config.max_seq_len
        lengths = [len(pending.sample.ids) for pending in self.pending]
        share = room if self.context.is_mix else room // 2
        oldest = range(max(1, bisect.bisect_right(list(itertools.accumulate(lengths)), share)))
        others = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
        begun = list(self.begun)
        chosen: set[int] = set()
        while True:
            for index in [*oldest, *others]:
                if lengths[index] > room or index in chosen:
                    continue
                source, epoch = self.pending[index].source, self.pending[index].cursor.place.epoch
                if index in oldest or epoch <= begun[source]:
                    begun[source] = max(begun[source], epoch)
                    chosen.add(index)
                    room -= lengths[index]
            first = next((index for index in range(len(lengths)) if index not in chosen), None)
            if first is None or lengths[first] > room:
                return chosen
            oldest = range(first, first + 1)

    def snapshot(self) -> Snapshot:
        return Snapshot(tuple(self.cursors), tuple(self.pending), tuple(self.begun))

    def seek(self, state: LaneState) -> None:
        """Points the feeds at the first rows that `restore` needs. All of a rank's lanes do so before any reads."""
        self.cursors = [Cursor.from_json(numbers) for numbers in state["cursors"]]
        self.begun = list(state["begun"])
        if len(self.cursors) != len(self.feeds):
            raise self._changed_data()
        pending = [Cursor.from_json(numbers[:-3]) for numbers in state["pending"]]
        for cursor in sorted([*self.cursors, *pending], reverse=True):
            self.feeds[cursor.feed].next_place = cursor.place

    def restore(self, state: LaneState) -> None:
        """Goes back to a saved snapshot, by reading and tokenising its pending samples again."""
        wanted = {(Cursor.from_json(numbers), piece): progress for *numbers, piece, _, progress in state["pending"]}
        cursors = sorted({cursor for cursor, _ in wanted})
        rows = [row for cursor in cursors if (row := self._read(cursor, cursor.place.epoch + 1))]
        self._enqueue(rows, self._encode(rows)[0])  # their events were counted before the snapshot

        # Some pieces of a split document may have been packed already, and the queue had an order of its own.
        found = {(pending.cursor, pending.piece): pending for pending in self.pending}
        self.pending = []
        for key, progress in wanted.items():
            if key in found:
                own_progress = int(found[key].epoch_progress * state.get("stretch", 1))
                self.pending.append(found[key]._replace(epoch_progress=progress or own_progress))
        self._pass_on_progress(range(len(self.pending)))
        checksum = _checksum(self.pending)
        if len(self.pending) == len(wanted) and state.get("checksum", checksum) == checksum:
            return
        # Other rules may have read a row in another way, but they split a document alike, up to its last piece.
        lacks_a_piece = any(piece > 1 and (cursor, piece - 1) not in found for cursor, piece in wanted)
        if state.get("reading") == _READING or lacks_a_piece:
            raise self._changed_data()
        self.counts["reread"] += 1

    def _changed_data(self) -> UserError:
        names = ", ".join(source.name for source in self.context.sources)
        return UserError(
            f"The rows of {names} are not those that the checkpoint was reading: a file was changed or reordered, or "
            "is now transformed or tokenised in another way. Put it back. Or, to go on with the data as it is now, "
            "name the checkpoint in train.checkpoint.load_path and set train.checkpoint.reset_data."
        )


class LocalStep:
    """Holds one rank's part of the data for an optimizer step: a packed row from each lane that has one."""

    def __init__(self, turns: Iterable[Turn] = ()) -> None:
        self.rows: list[list[Sample]] = []  # the samples of each packed row
        self.lanes: list[int] = []  # each packed row's number in the step, which for a lane's first is the lane's
        self.taken: list[Pending] = []  # the same samples in one list, with where they came from
        self.epoch_progress = 0  # the data consumed, dropped rows included; ONE_EPOCH of it make an epoch
        self.counts: Counter[str] = Counter()  # how often each of encoder.EVENTS happened
        self.last_turns: dict[int, Turn] = {}  # by lane
        for turn in turns:
            self.add(turn, turn.lane)

    def add(self, turn: Turn, number: int) -> None:
        if turn.taken:
            self.rows.append([pending.sample for pending in turn.taken])
            self.lanes.append(number)
            self.taken += turn.taken
        self.epoch_progress += turn.epoch_progress
        self.counts.update(turn.counts)
        self.last_turns[turn.lane] = turn

    @property
    def has_more(self) -> bool:
        """Whether any of this rank's lanes has data for a later step."""
        return any(turn.has_more for turn in self.last_turns.values())

    @property
    def begins_epoch(self) -> bool:
        return any(turn.begins for turn in self.last_turns.values())

    @property
    def snapshots(self) -> list[Snapshot]:
        """Each lane's state after this step."""
        return [turn.snapshot for turn in self.last_turns.values()]


def lanes_of(rank: int, ranks: int, lanes: int) -> range:
    """Returns the lanes that a rank runs, when `lanes` are divided among `ranks` as evenly as possible."""
    return range(math.ceil(lanes * rank / ranks), math.ceil(lanes * (rank + 1) / ranks))


class Stream(Iterator[LocalStep]):
    """A stream yields the steps of the lanes in `mine`. It never ends: lanes that have run dry give no rows."""

    def __init__(
        self,
        corpus: Corpus,
        train: TrainConfig,
        mine: range,
        state: Sequence[LaneState] | None = None,
        eval_set: Manifest | None = None,
    ) -> None:
        """Streams the training data, going on from `state`, which has an entry for every lane of the job.

        With an `eval_set`, it makes one pass over that in file order instead.
        """
        self.context = LaneContext(corpus, train, eval_set)
        self.mine = mine
        kind = Lane
        if self.context.is_mix:
            from isotrain.data.options.mix import MixedLane

            kind = MixedLane
        self.lanes = [kind(self.context, number) for number in mine]
        self.resting: Collection[int] = ()  # the lanes that the next step leaves out
        self._saved_state = state
        self._has_begun = False

    def __next__(self) -> LocalStep:
        if not self._has_begun:
            self._begin()
        return LocalStep(lane.next_packed_row() for lane in self.lanes if lane.number not in self.resting)

    def close(self) -> None:
        """Stops the tokenising threads, and frees the rows and the open files."""
        self.context.workers.shutdown(cancel_futures=True)
        for reader in self.context.readers.values():
            reader.feeds.clear()
        self.context.readers.clear()
        self.lanes = []

    def _begin(self) -> None:
        """Does the first reading. The constructor leaves it for here, where it runs on the prefetching thread."""
        if self._saved_state:
            states = [self._saved_state[lane.number] for lane in self.lanes]
            for lane, state in zip(self.lanes, states, strict=True):
                lane.seek(state)
            for reader in self.context.readers.values():
                reader.catch_up()
            for lane, state in zip(self.lanes, states, strict=True):
                lane.restore(state)
        for lane in self.lanes:
            lane.encode_ahead()
        self._has_begun = True
