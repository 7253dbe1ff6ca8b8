"""The data stream makes full steps. Packed row j of each comes from lane j, which reads and packs on its own.

So a step's packed rows are a function of the files, the recipe and the seed, whichever rank runs which lanes.
"""

import itertools
import math
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from isotrain.configs.schema import TrainConfig
from isotrain.data.batch import Sample
from isotrain.data.corpus import Corpus
from isotrain.data.decisions import LaneState
from isotrain.data.files.manifest import Manifest
from isotrain.data.lane import Lane, LaneContext, Pending, Snapshot
from isotrain.data.ranks import OneRank, Ranks
from isotrain.data.reader import even_share

# A step may lack one row in this many. Topping it up would cost some ranks a micro-batch more, for little gain.
_SLACK = 32
# Waiting for other lanes leaves ranks idle, and a mix may end an epoch of some source in every step. So above this
# many lanes, they wait only at the end of a source's first, and only in a mix by rows, where they reach it together.
_FEW_LANES = 32
_MOST_WAITING = 8  # a lane rests while this many of its turns wait


class Turn(NamedTuple):
    """What a lane gives when it is asked for a packed row."""

    lane: int
    taken: list[Pending]  # the packed row's samples; none if the lane has run dry
    epoch_progress: int
    counts: Counter[str]
    has_more: bool
    before: Snapshot
    snapshot: Snapshot
    begins: dict[int, int]  # by source, the epoch that the lane enters with it, if that must wait for other lanes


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
    def begins_epoch(self) -> bool:
        return any(turn.begins for turn in self.last_turns.values())

    @property
    def snapshots(self) -> list[Snapshot]:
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
        self.lanes = [Lane(self.context, number) for number in mine]
        self.resting: Collection[int] = ()  # the lanes that the next step leaves out
        self._saved_state = state
        self._has_begun = False
        self._last_paced_epoch = math.inf
        if self.context.is_mix and train.global_batch_size > _FEW_LANES:
            self._last_paced_epoch = 1 if corpus.config.weights_by == "rows" else 0

    def __next__(self) -> Step:
        if not self._has_begun:
            self._begin()
        return Step(self._take_turn(lane) for lane in self.lanes if lane.number not in self.resting)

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

    def _take_turn(self, lane: Lane) -> Turn:
        before = lane.snapshot()
        lane.refill()
        packed_row = lane.pack()
        lane.refill()  # again now, to know whether this turn is the last
        epoch_progress = sum(pending.epoch_progress for pending in packed_row) + lane.dropped.total()
        counts, lane.counts, lane.dropped = lane.counts, Counter(), Counter()
        has_more = self.context.epoch_limit == math.inf or bool(lane.pending)
        begins = {}
        for source in {pending.source for pending in packed_row}:
            if before.begun[source] < min(lane.begun[source], self._last_paced_epoch):
                begins[source] = lane.begun[source]
        return Turn(lane.number, packed_row, epoch_progress, counts, has_more, before, lane.snapshot(), begins)


class _Offer(NamedTuple):
    """What all ranks are told of a lane's next turn. Each dict has an epoch by source."""

    samples: int
    begins: dict[int, int]
    oldest_before: dict[int, int]
    oldest_after: dict[int, int]


class Tail:
    """Makes lanes wait at the end of an epoch, and fills their places with further packed rows of the others.

    No rule here depends on who runs a lane. `rounds` are the stream's steps, which may be made ahead.
    """

    def __init__(self, stream: Stream, rounds: Iterator[Step], ranks: Ranks) -> None:
        self.stream = stream
        self.lane_count = stream.context.lane_count
        self.rounds = rounds
        self.ranks = ranks
        self.waiting: dict[int, deque[Turn]] = {lane: deque() for lane in stream.mine}
        self.has_begun = False

    def next_round(self) -> Step:
        """Returns one turn of each lane. Once the tail has begun, every step must start from this."""
        return Step(self._queue(lane).popleft() for lane in self.stream.mine)

    def is_needed(self, rows: int, has_more: bool, begins_epoch: bool) -> bool:
        """Says whether a round is to be rearranged, given these facts about it over all ranks."""
        return self.stream.context.for_training and (begins_epoch or (has_more and 0 < rows < self._enough_rows))

    def rearrange(self, first_round: Step) -> Step:
        """Returns the step to train on in the place of a round. Every rank calls this."""
        self.has_begun = True
        step = Step()
        for lane, turn in first_round.last_turns.items():
            if turn.taken:
                self.waiting[lane].appendleft(turn)
                turn = Turn(lane, [], 0, Counter(), True, turn.before, turn.before, {})
            step.add(turn, lane)

        given: Counter[int] = Counter()  # by lane
        rows = samples = 0
        while rows < self._enough_rows:
            with self.ranks.sync_errors():
                own = {
                    lane.number: self._offer(lane)
                    for lane in self.stream.lanes
                    if step.last_turns[lane.number].has_more
                }
            offers = dict(itertools.chain(*(part.items() for part in self.ranks.gather(own))))
            ready = _ready_lanes(offers)
            if not ready:
                break

            # The missing rows are spread evenly over those lanes, from a start that differs from step to step.
            with self.ranks.sync_errors():
                for index, lane in enumerate(ready, samples):
                    wanted = even_share(self.lane_count - rows, index % len(ready), len(ready)) if rows else 1
                    for count in range(wanted if lane in self.waiting else 0):
                        queue = self._queue(lane)
                        if not queue[0].taken or (count and queue[0].begins):
                            break
                        step.add(queue.popleft(), number=lane + given[lane] * self.lane_count)
                        given[lane] += 1
            rows, samples = self.count(step)
        return step

    def count(self, step: Step) -> tuple[int, int]:
        """Returns the packed rows and the samples of all ranks. Those of a sequence group have the same lanes."""
        parts = set(self.ranks.gather((self.stream.mine.start, len(step.rows), len(step.taken))))
        return sum(part[1] for part in parts), sum(part[2] for part in parts)

    @property
    def _enough_rows(self) -> int:
        return self.lane_count - self.lane_count // _SLACK

    def _offer(self, lane: Lane) -> _Offer:
        turn = self._queue(lane.number)[0]
        return _Offer(len(turn.taken), turn.begins, lane.oldest_epochs(turn.before), lane.oldest_epochs(turn.snapshot))

    def _queue(self, lane: int) -> deque[Turn]:
        """Returns a lane's turns that have been made and not used, of which there is at least one."""
        while not self.waiting[lane]:
            for turn in next(self.rounds).last_turns.values():
                self.waiting[turn.lane].append(turn)
            self.stream.resting = {lane for lane, turns in self.waiting.items() if len(turns) >= _MOST_WAITING}
        return self.waiting[lane]


def _ready_lanes(offers: dict[int, _Offer]) -> list[int]:
    """Returns the lanes whose next turn begins no epoch that another lane needs more than one turn to reach."""
    offers = {lane: offer for lane, offer in sorted(offers.items()) if offer.samples}
    sources = {source for offer in offers.values() for source in offer.begins}
    reached = {source: min(offer.oldest_after[source] for offer in offers.values()) for source in sources}
    ready, behind = [], []
    for lane, offer in offers.items():
        # A turn may span several epochs of a tiny source. It can't wait if it has rows of one that others are leaving.
        if all(epoch <= reached[s] or offer.oldest_before[s] < reached[s] for s, epoch in offer.begins.items()):
            ready.append(lane)
        if all(offer.oldest_before[s] <= reached[s] for s in offer.begins):
            behind.append(lane)
    return ready or behind or list(offers)  # lanes may wait for each other on different sources


def full_steps(stream: Stream, ranks: Ranks | None = None) -> Iterator[Step]:
    """Yields the steps that training would take, with no prefetching. Without `ranks`, the stream has every lane."""
    ranks = ranks or OneRank()
    tail = Tail(stream, stream, ranks)
    while True:
        step = tail.next_round()
        has_more, begins_epoch = map(any, zip(*ranks.gather((step.has_more, step.begins_epoch)), strict=True))
        yield tail.rearrange(step) if tail.is_needed(tail.count(step)[0], has_more, begins_epoch) else step
