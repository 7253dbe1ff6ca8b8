"""The data stream. Row j of every step comes from lane j, which reads, tokenises and packs on its own.

So a step's rows are a function of the files, the recipe and the seed, whichever rank runs which lanes.
"""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from isotrain.configs.schema import TrainConfig
from isotrain.configs.seeds import derive_seed
from isotrain.data.batch import Sample
from isotrain.data.container import Record
from isotrain.data.corpus import Corpus
from isotrain.data.manifest import Manifest
from isotrain.data.reader import EPOCH_TICKS, Place, Reader, count_readers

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
    ticks: int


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
    taken: list[Pending] = field(default_factory=list)  # the same samples, with where they came from
    ticks: int = 0  # the data consumed, dropped rows included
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
        self.saved = state

    def reader(self, source: int, lane: int) -> Reader:
        seats = self.seats[source]
        if (key := (source, lane // seats)) not in self.readers:
            seed = derive_seed(self.seed, "source", source) if self.shuffles else None
            total = sum(manifest.size for manifest in self.sources)
            self.readers[key] = Reader(self.sources[source], key[1], self.width // seats, seats, seed, total)
        return self.readers[key]

    def __next__(self) -> Step:
        step = Step()
        for lane in self.lanes:
            if self.saved:
                lane.restore(self.saved[lane.number])
            lane.refill(step)
            if row := lane.pack():
                step.rows.append([item.sample for item in row])
                step.taken += row
                step.ticks += sum(item.ticks for item in row)
            lane.refill(step)  # now, to know whether this step is the last
            step.has_more |= bool(lane.pending) or self.epochs is None
            step.snapshots.append(Snapshot(tuple(lane.cursors), lane.draws, tuple(lane.pending)))
        self.saved = None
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

    def pack(self) -> list[Pending]:
        """The oldest pending sample, and then every one that still fits."""
        row, rest = self.pending[:1], self.pending[1:]
        if row and self.stream.packs:
            room, rest = self.stream.corpus.config.max_seq_len - len(row[0].sample), []
            for item in self.pending[1:]:
                if len(item.sample.ids) <= room:
                    row.append(item)
                    room -= len(item.sample.ids)
                else:
                    rest.append(item)
        self.pending = rest
        return row

    def refill(self, step: Step) -> None:
        dropped = 0
        while len(self.pending) < (_MIN_PENDING if self.stream.packs else 1):
            drawn: list[Drawn] = []
            size = 0
            while len(drawn) < _REFILL_ROWS and size < _REFILL_BYTES and (row := self._draw(drawn)):
                drawn.append(row)
                size += row[1].size
            if not drawn:
                return
            before = len(self.pending)
            unused = self._admit(drawn, step.counts)
            step.ticks += unused
            dropped = dropped + unused if len(self.pending) == before else 0
            # With no limit on epochs, data that gives no sample would keep this loop going for ever.
            if self.stream.epochs is None and dropped * self.stream.width > 2 * EPOCH_TICKS:
                return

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
        return (cursor, window.records[index], window.ticks_of(index)) if index < len(window.records) else None

    def _admit(self, drawn: list[Drawn], counts: Counter[str]) -> int:
        """Tokenise rows into `pending`, and return the ticks of those that were dropped."""
        unused = 0
        encoded = self.stream.corpus.encode([record for _, record, _ in drawn], counts)
        for (cursor, _, ticks), samples in zip(drawn, encoded, strict=True):
            count = len(samples)
            unused += 0 if samples else ticks
            for piece, sample in enumerate(samples):
                self.pending.append(
                    Pending(cursor, piece, sample, ticks * (piece + 1) // count - ticks * piece // count)
                )
        return unused

    def restore(self, state: LaneState) -> None:
        self.cursors, self.draws = [Cursor.unflat(cursor) for cursor in state["cursors"]], state["draws"]
        wanted = [(Cursor.unflat(numbers), numbers[-1]) for numbers in state["pending"]]
        self._admit(list(filter(None, map(self._read, sorted({cursor for cursor, _ in wanted})))), Counter())
        found = {(item.cursor, item.piece): item for item in self.pending}
        self.pending = [found[name] for name in wanted]
