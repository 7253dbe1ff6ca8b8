"""Hands the stream's steps to training: made ahead on a thread, and kept full as the lanes reach an epoch's end."""

import itertools
import zlib
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from isotrain.data.batch import Sample
from isotrain.data.files.manifest import OneRank, Ranks
from isotrain.data.order import even_share
from isotrain.data.stream import Lane, LocalStep, Snapshot, Stream, Turn

T = TypeVar("T")

# A step may lack one row in this many. Topping it up would cost some ranks a micro-batch more, for little gain.
_SLACK = 32
_MOST_WAITING = 8  # a lane rests while this many of its turns wait


class Prefetcher(Iterator[T]):
    """Yields the items of an endless iterator in order. An error arrives in the place of the item that raised it."""

    def __init__(self, items: Iterator[T], depth: int = 4) -> None:
        self.items = items
        self.depth = depth
        self.pool = ThreadPoolExecutor(1, "prefetch")
        self.ahead: deque[Future[T]] = deque()
        self.refill()

    def refill(self) -> None:
        """Starts on the next items. Producing them holds the GIL, so call this just before you would wait anyway."""
        while len(self.ahead) < self.depth:
            self.ahead.append(self.pool.submit(next, self.items))

    def __next__(self) -> T:
        self.refill()  # in case the caller didn't
        return self.ahead.popleft().result()

    def close(self) -> None:
        self.pool.shutdown(cancel_futures=True)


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

    def __init__(self, stream: Stream, rounds: Iterator[LocalStep], ranks: Ranks) -> None:
        self.stream = stream
        self.lane_count = stream.context.lane_count
        self.rounds = rounds
        self.ranks = ranks
        self.waiting: dict[int, deque[Turn]] = {lane: deque() for lane in stream.mine}
        self.has_begun = False

    def next_round(self) -> LocalStep:
        """Returns one turn of each lane. Once the tail has begun, every step must start from this."""
        return LocalStep(self._queue(lane).popleft() for lane in self.stream.mine)

    def is_needed(self, rows: int, has_more: bool, begins_epoch: bool) -> bool:
        """Says whether a round is to be rearranged, given these facts about it over all ranks."""
        return self.stream.context.for_training and (begins_epoch or (has_more and 0 < rows < self._enough_rows))

    def rearrange(self, first_round: LocalStep) -> LocalStep:
        """Returns the step to train on in the place of a round. Every rank calls this."""
        self.has_begun = True
        step = LocalStep()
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

    def count(self, step: LocalStep) -> tuple[int, int]:
        """Returns the packed rows and the samples of all ranks. Those of a sequence group have the same lanes."""
        parts = set(self.ranks.gather((self.stream.mine.start, len(step.rows), len(step.taken))))
        return sum(part[1] for part in parts), sum(part[2] for part in parts)

    @property
    def _enough_rows(self) -> int:
        return self.lane_count - self.lane_count // _SLACK

    def _offer(self, lane: Lane) -> _Offer:
        turn = self._queue(lane.number)[0]
        return _Offer(
            len(turn.taken), turn.begins, _oldest_epochs(lane, turn.before), _oldest_epochs(lane, turn.snapshot)
        )

    def _queue(self, lane: int) -> deque[Turn]:
        """Returns a lane's turns that have been made and not used, of which there is at least one."""
        while not self.waiting[lane]:
            for turn in next(self.rounds).last_turns.values():
                self.waiting[turn.lane].append(turn)
            self.stream.resting = {lane for lane, turns in self.waiting.items() if len(turns) >= _MOST_WAITING}
        return self.waiting[lane]


def _oldest_epochs(lane: Lane, snapshot: Snapshot) -> dict[int, int]:
    """Returns the earliest epoch of each source in which a lane had a row left, at one of its snapshots."""
    cursors = [*snapshot.cursors, *(pending.cursor for pending in snapshot.pending)]
    cursors.sort(key=lambda cursor: -cursor.place.epoch)
    return {lane.source_of_feed[cursor.feed]: cursor.place.epoch for cursor in cursors}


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


def checksum_of(rows: list[list[Sample]]) -> int:
    """Hashes packed rows' ids and labels. It is a sum, so the ranks' parts of a step add up alike on any layout."""
    return sum(zlib.crc32(b"".join(x.ids.tobytes() + x.labels.tobytes() for x in row)) for row in rows)


def full_steps(stream: Stream, ranks: Ranks | None = None) -> Iterator[LocalStep]:
    """Yields the steps that training would take, with no prefetching. Without `ranks`, the stream has every lane."""
    ranks = ranks or OneRank()
    tail = Tail(stream, stream, ranks)
    while True:
        step = tail.next_round()
        has_more, begins_epoch = map(any, zip(*ranks.gather((step.has_more, step.begins_epoch)), strict=True))
        yield tail.rearrange(step) if tail.is_needed(tail.count(step)[0], has_more, begins_epoch) else step
