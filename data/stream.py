"""The data stream. Row j of every step comes from lane j, which reads, tokenises and packs on its own.

So a step's rows are a function of the files, the recipe and the seed, whichever rank runs which lanes.
"""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from isotrain.configs.schema import TrainConfig
from isotrain.configs.seeds import derive_seed
from isotrain.data.batch import Sample
from isotrain.data.corpus import Corpus
from isotrain.data.files.container import Record
from isotrain.data.files.manifest import Manifest
from isotrain.data.reader import ONE_EPOCH, Place, Reader, count_readers

# These fix the data order, so checkpoints depend on them.
_MIN_PENDING, _REFILL_ROWS, _REFILL_BYTES = 48, 32, 1 << 20
_GOLDEN = 2654435769  # 2**32 over the golden ratio: its multiples spread evenly, so shares hold over few draws

LaneState = dict[str, Any]  # JSON


class Cursor(NamedTuple):
    """Names one row: the window, and how many rows of it this lane took before."""

    source: int
    place: Place = Place()
    taken: int = 0

    def flat(self) -> list[int]:
        return [self.source, *self.place, self.taken]

    @classmethod
    def unflat(cls, numbers: Sequence[int]) -> Self:
        return cls(numbers[0], Place(*numbers[1:5]), numbers[5])


Drawn = tuple[Cursor, Record, int]  # a row, with its ticks


class Pending(NamedTuple):
    cursor: Cursor
    piece: int  # of a document that was split
    sample: Sample
    epoch_progress: int


class Snapshot(NamedTuple):
    """A lane after some step. Pending samples are named, not stored: resuming reads them again."""

    cursors: tuple[Cursor, ...]
    draws: int
    pending: tuple[Pending, ...]

    def to_json(self) -> LaneState:
        return {
            "cursors": [cursor.flat() for cursor in self.cursors],
            "draws": self.draws,
            "pending": [[*item.cursor.flat(), item.piece] for item in self.pending],
        }


@dataclass
class Step:
    """One rank's part of a step."""

    rows: list[list[Sample]] = field(default_factory=list)
    lanes: list[int] = field(default_factory=list)  # the number of each row's lane
    taken: list[Pending] = field(default_factory=list)  # the same samples, with where they came from
    epoch_progress: int = 0  # the data consumed, dropped rows included
    counts: Counter[str] = field(default_factory=Counter)  # see encoder.EVENTS
    has_more: bool = False
    snapshots: list[Snapshot] = field(default_factory=list)  # one for each lane


def lanes_of(rank: int, ranks: int, lanes: int) -> range:
    return range(-(-lanes * rank // ranks), -(-lanes * (rank + 1) // ranks))


class Stream(Iterator[Step]):
    """The steps of some lanes. It never ends: lanes that have run dry give no rows."""

    def __init__(
        self,
        corpus: Corpus,
        train: TrainConfig,
        mine: range,
        state: Sequence[LaneState] | None = None,
        eval_set: Manifest | None = None,
    ) -> None:
        """With an `eval_set`, one pass over that in file order; otherwise the training data, going on from `state`."""
        config = corpus.config
        self.corpus, self.width, self.seed = corpus, train.global_batch_size, train.seed
        self.sources = [eval_set] if eval_set else corpus.sources
        self.shuffles = config.shuffle and not eval_set
        self.packs = config.packing and corpus.encoder.packs
        # Mixed sources cycle for ever, and the loop ends the run by the data consumed.
        epochs = 1 if eval_set else train.epochs if len(self.sources) == 1 else None
        self.epochs = math.ceil(epochs) if epochs else None
        weights = config.weights if len(self.sources) > 1 else [1.0]
        self.thresholds = [total / sum(weights) * 2**32 for total in itertools.accumulate(weights[:-1])]
        self.seats = [self.width // (count_readers(x, self.width) if self.shuffles else 1) for x in self.sources]
        self.readers: dict[tuple[int, int], Reader] = {}
        self.lanes = [Lane(self, number) for number in mine]
        self.saved, self.has_begun = state, False
        self.workers = ThreadPoolExecutor(3, "encode")

    def close(self) -> None:
        """Lanes and their stream refer to each other, so their windows would wait for the cycle collector."""
        self.workers.shutdown(cancel_futures=True)
        self.readers.clear()

    def reader(self, source: int, lane: int) -> Reader:
        seats = self.seats[source]
        if (key := (source, lane // seats)) not in self.readers:
            seed = derive_seed(self.seed, "source", source) if self.shuffles else None
            total = sum(manifest.size for manifest in self.sources)
            self.readers[key] = Reader(self.sources[source], key[1], self.width // seats, seats, seed, total)
        return self.readers[key]

    def __next__(self) -> Step:
        step = Step()
        for lane in self.lanes if not self.has_begun else ():
            if self.saved:
                lane.restore(self.saved[lane.number])
            lane.encode_ahead()
        self.has_begun = True
        for lane in self.lanes:
            lane.refill(step)
            if row := lane.pack():
                step.rows.append([item.sample for item in row])
                step.lanes.append(lane.number)
                step.taken += row
                step.epoch_progress += sum(item.epoch_progress for item in row)
            lane.refill(step)  # now, to know whether this step is the last
            step.has_more |= bool(lane.pending) or self.epochs is None
            step.snapshots.append(Snapshot(tuple(lane.cursors), lane.draws, tuple(lane.pending)))
        for (source, index), reader in self.readers.items():
            seats = self.seats[source]
            reader.forget(min(lane.cursors[source].place for lane in self.lanes if lane.number // seats == index))
        return step


class Lane:
    def __init__(self, stream: Stream, number: int) -> None:
        self.stream, self.number = stream, number
        self.cursors = [Cursor(source) for source in range(len(stream.sources))]
        self.draws = 0
        self.offset = derive_seed(stream.seed, "mix", number)
        self.pending: list[Pending] = []  # oldest first
        self.ahead: tuple[list[Cursor], Future[tuple[list[list[Sample]], Counter[str]]]] | None = None

    def pack(self) -> list[Pending]:
        """Samples by age while they fit half a row, then the longest that fit, which saves short ones for gaps."""
        if not self.stream.packs or not self.pending:
            return [self.pending.pop(0)] if self.pending else []
        limit = self.stream.corpus.config.max_seq_len
        sizes = [len(item.sample.ids) for item in self.pending]
        oldest = max(1, bisect.bisect_right(list(itertools.accumulate(sizes)), limit // 2))
        taken, room = set(range(oldest)), limit - sum(sizes[:oldest])
        # One source's epoch is finished before the next, as far as the gaps allow.
        epochs = [item.cursor.place.epoch * (len(self.cursors) == 1) for item in self.pending]
        for at in sorted(range(oldest, len(sizes)), key=lambda at: (epochs[at], -sizes[at])):
            if sizes[at] <= room:
                taken.add(at)
                room -= sizes[at]
        row = [self.pending[at] for at in sorted(taken)]
        self.pending = [item for at, item in enumerate(self.pending) if at not in taken]
        return row

    def refill(self, step: Step) -> None:
        dropped = 0
        while len(self.pending) < (_MIN_PENDING if self.stream.packs else 1) and (drawn := self._draw_chunk()):
            before = len(self.pending)
            unused = self._admit(drawn, step.counts)
            self.encode_ahead()
            step.epoch_progress += unused
            dropped = dropped + unused if len(self.pending) == before else 0
            # With no limit on epochs, data that gives no sample would keep this loop going for ever.
            if self.stream.epochs is None and dropped * self.stream.width > 2 * ONE_EPOCH:
                return

    def _draw_chunk(self) -> list[Drawn]:
        drawn: list[Drawn] = []
        size = 0
        while len(drawn) < _REFILL_ROWS and size < _REFILL_BYTES and (row := self._draw(drawn)):
            drawn.append(row)
            size += row[1].size
        return drawn

    def encode_ahead(self) -> None:
        """Start on the likely next chunk, so that one lane's templating overlaps another's tokenising.

        The cursors are put back, so this changes neither the order nor the state.
        """
        cursors, draws = list(self.cursors), self.draws
        drawn = self._draw_chunk()
        self.cursors, self.draws = cursors, draws
        self.ahead = ([cursor for cursor, _, _ in drawn], self.stream.workers.submit(self._encode, drawn))

    def _encode(self, drawn: list[Drawn]) -> tuple[list[list[Sample]], Counter[str]]:
        counts: Counter[str] = Counter()
        return self.stream.corpus.encode([record for _, record, _ in drawn], counts), counts

    def _draw(self, drawn: list[Drawn]) -> Drawn | None:
        """The lane's next row and its ticks, unless that lies beyond the run, or too far ahead."""
        stream = self.stream
        source = bisect.bisect_right(stream.thresholds, (self.offset + self.draws * _GOLDEN) % 2**32)
        end = stream.epochs or math.inf
        if len(stream.sources) == 1 and (oldest := self.pending or drawn):
            end = min(end, oldest[0][0].place.epoch + 2)  # or a tiny data set's short rows would run ahead
        while (cursor := self.cursors[source]).place.epoch < end:
            if found := self._read(cursor):
                self.cursors[source] = Cursor(source, cursor.place, cursor.taken + 1)
                self.draws += 1
                return found
            self.cursors[source] = Cursor(source, stream.reader(source, self.number).window(cursor.place).next)
        return None

    def _read(self, cursor: Cursor) -> Drawn | None:
        reader = self.stream.reader(cursor.source, self.number)
        window = reader.window(cursor.place)
        index = (self.number - cursor.place.dealt) % reader.lanes + cursor.taken * reader.lanes
        return (cursor, window.records[index], window.progress_of(index)) if index < len(window.records) else None

    def _admit(self, drawn: list[Drawn], counts: Counter[str]) -> int:
        """Tokenise rows into `pending`, and return the ticks of those that were dropped."""
        unused = 0
        was_foreseen = self.ahead is not None and self.ahead[0] == [cursor for cursor, _, _ in drawn]
        encoded, events = self.ahead[1].result() if self.ahead and was_foreseen else self._encode(drawn)
        counts += events
        for (cursor, _, epoch_progress), samples in zip(drawn, encoded, strict=True):
            count = len(samples)
            unused += 0 if samples else epoch_progress
            for piece, sample in enumerate(samples):
                self.pending.append(
                    Pending(
                        cursor, piece, sample, epoch_progress * (piece + 1) // count - epoch_progress * piece // count
                    )
                )
        return unused

    def restore(self, state: LaneState) -> None:
        self.cursors, self.draws = [Cursor.unflat(cursor) for cursor in state["cursors"]], state["draws"]
        wanted = [(Cursor.unflat(numbers), numbers[-1]) for numbers in state["pending"]]
        self._admit(list(filter(None, map(self._read, sorted({cursor for cursor, _ in wanted})))), Counter())
        found = {(item.cursor, item.piece): item for item in self.pending}
        self.pending = [found[name] for name in wanted]
