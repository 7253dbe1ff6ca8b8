"""The data stream makes full steps. Packed row j of each comes from lane j, which reads and packs on its own.

So a step's packed rows are a function of the files, the recipe and the seed, whichever rank runs which lanes.
"""

import logging
import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from isotrain.configs.schema import TrainConfig
from isotrain.data.batch import Sample
from isotrain.data.corpus import Corpus
from isotrain.data.files.manifest import Manifest
from isotrain.data.lane import Cursor, Lane, LaneContext, LaneState, Pending, Snapshot
from isotrain.data.ranks import OneRank, Ranks
from isotrain.data.reader import even_share
from isotrain.data.token_mix import TokenMixLane, TokenMixSnapshot

log = logging.getLogger(__name__)

__all__ = ["Cursor", "LaneState", "Pending", "Snapshot", "Step", "Stream", "Turn", "lanes_of"]

# A step may lack one row in this many. Topping it up would cost some ranks a micro-batch more, for little gain.
_SLACK = 32


class Turn(NamedTuple):
    """What a lane gives when it is asked for a packed row."""

    lane: int
    taken: list[Pending]  # the packed row's samples; none if the lane has run dry
    epoch_progress: int
    counts: Counter[str]
    has_more: bool
    snapshot: Snapshot | TokenMixSnapshot


class Step:
    """A step holds one rank's part of the data for an optimizer step: a packed row from each lane that has one."""

    def __init__(self, turns: Iterable[Turn] = ()) -> None:
        self.rows: list[list[Sample]] = []  # the samples of each packed row
        self.lanes: list[int] = []  # each packed row's number in the step, which for a lane's first is the lane's
        self.taken: list[Pending] = []  # the same samples in one list, with where they came from
        self.epoch_progress = 0  # the data consumed, dropped rows included; reader.ONE_EPOCH of it make an epoch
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
    def snapshots(self) -> list[Snapshot | TokenMixSnapshot]:
        """Each lane's state after this step."""
        return [turn.snapshot for turn in self.last_turns.values()]


def lanes_of(rank: int, ranks: int, lanes: int) -> range:
    """Returns the lanes that a rank runs, when `lanes` are divided among `ranks` as evenly as possible."""
    return range(math.ceil(lanes * rank / ranks), math.ceil(lanes * (rank + 1) / ranks))


class Stream(Iterator[Step]):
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
        self.lanes: Sequence[Lane | TokenMixLane]
        if self.context.is_mix and corpus.config.weights_by == "tokens":
            self.lanes = [TokenMixLane(self.context, number) for number in mine]
        else:
            self.lanes = [Lane(self.context, number) for number in mine]
        self._saved_state = state
        self._has_begun = False

    def __next__(self) -> Step:
        if not self._has_begun:
            self._begin()
        return Step(self._take_turn(lane) for lane in self.lanes)

    def close(self) -> None:
        """Stops the tokenising threads, and frees the rows and the open files."""
        self.context.workers.shutdown(cancel_futures=True)
        for splitter in self.context.splitters.values():
            splitter.feeds.clear()
        self.context.splitters.clear()
        self.lanes = []

    def _begin(self) -> None:
        """Does the first reading. The constructor leaves it for here, where it runs on the prefetching thread."""
        if self._saved_state:
            states = [self._saved_state[lane.number] for lane in self.lanes]
            for lane, state in zip(self.lanes, states, strict=True):
                lane.seek(state)
            for splitter in self.context.splitters.values():
                splitter.catch_up()
            for lane, state in zip(self.lanes, states, strict=True):
                lane.restore(state)
        for lane in self.lanes:
            lane.encode_ahead()
        self._has_begun = True

    def _take_turn(self, lane: Lane | TokenMixLane) -> Turn:
        counts: Counter[str] = Counter()
        epoch_progress = lane.refill(counts)
        packed_row = lane.pack()
        epoch_progress += sum(pending.epoch_progress for pending in packed_row)
        epoch_progress += lane.refill(counts)  # again now, to know whether this turn is the last
        has_more = self.context.epochs is None or bool(lane.pending)
        return Turn(lane.number, packed_row, epoch_progress, counts, has_more, lane.snapshot())


class _Report(NamedTuple):
    """What a rank tells the others about its part of a step."""

    first_lane: int
    live_lanes: int  # those that have more rows
    rows: int
    samples: int


class Tail:
    """Takes further packed rows from the lanes that have any, by a rule that doesn't depend on who runs them.

    `rounds` are the stream's steps, which may be made ahead. Turns that aren't used at once wait here.
    """

    def __init__(self, stream: Stream, rounds: Iterator[Step], ranks: Ranks) -> None:
        self.mine = stream.mine
        self.lane_count = stream.context.lane_count
        self.is_enabled = stream.context.tops_up
        self.rounds = rounds
        self.ranks = ranks
        self.waiting: dict[int, deque[Turn]] = {lane: deque() for lane in self.mine}
        self.has_begun = False

    def next_round(self) -> Step:
        """Returns one turn of each lane. Once the tail has begun, every step must start from this."""
        return Step(self._take(lane) for lane in self.mine)

    def is_short(self, rows: int) -> bool:
        """Says whether a step with this many packed rows, over all ranks, is to be topped up."""
        return self.is_enabled and rows < self.lane_count - self.lane_count // _SLACK

    def top_up(self, step: Step) -> None:
        """Adds packed rows until the step is full or the data ends. Every rank calls this."""
        extra_rows: Counter[int] = Counter()  # by lane
        while True:
            live = [lane for lane, turn in step.last_turns.items() if turn.has_more]
            report = _Report(self.mine.start, len(live), len(step.rows), len(step.taken))
            reports = set(self.ranks.gather(report))  # the ranks of a sequence group have the same lanes
            all_live = sum(other.live_lanes for other in reports)
            rows = sum(other.rows for other in reports)
            if not all_live or not self.is_short(rows):
                return
            if not self.has_begun:
                log.info("Some lanes have run out of rows, so others now give several a step, unlike in data.order 1.")
                self.has_begun = True

            # The missing rows are spread evenly over the live lanes, from a start that differs from step to step.
            live_before = sum(other.live_lanes for other in reports if other.first_lane < self.mine.start)
            start = live_before + sum(other.samples for other in reports)
            with self.ranks.sync_errors():
                for index, lane in enumerate(live, start):
                    wanted = even_share(self.lane_count - rows, index % all_live, all_live)
                    while wanted and step.last_turns[lane].has_more:
                        wanted -= 1
                        extra_rows[lane] += 1
                        step.add(self._take(lane), number=lane + extra_rows[lane] * self.lane_count)

    def _take(self, lane: int) -> Turn:
        if not self.waiting[lane]:
            for turn in next(self.rounds).last_turns.values():
                self.waiting[turn.lane].append(turn)
        return self.waiting[lane].popleft()


def full_steps(stream: Stream, ranks: Ranks | None = None) -> Iterator[Step]:
    """Yields the steps that training would take, with no prefetching. Without `ranks`, the stream has every lane."""
    tail = Tail(stream, stream, ranks or OneRank())
    while True:
        step = tail.next_round()
        tail.top_up(step)
        yield step
