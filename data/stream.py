"""The data stream makes steps. Packed row j of every step comes from lane j, which reads and packs on its own.

So a step's packed rows are a function of the files, the recipe and the seed, whichever rank runs which lanes.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from isotrain.configs.schema import TrainConfig
from isotrain.data.batch import Sample
from isotrain.data.corpus import Corpus
from isotrain.data.files.manifest import Manifest
from isotrain.data.lane import Cursor, Lane, LaneContext, LaneState, Pending, Snapshot

__all__ = ["Cursor", "LaneState", "Pending", "Snapshot", "Step", "Stream", "lanes_of"]


@dataclass
class Step:
    """A step holds one rank's part of the data for an optimizer step: a packed row from each lane that has one."""

    rows: list[list[Sample]] = field(default_factory=list)  # the samples of each packed row
    lanes: list[int] = field(default_factory=list)  # the number of the lane that each packed row came from
    taken: list[Pending] = field(default_factory=list)  # the same samples in one list, with where they came from
    epoch_progress: int = 0  # the data consumed, dropped rows included; reader.ONE_EPOCH of it make an epoch
    counts: Counter[str] = field(default_factory=Counter)  # how often each of encoder.EVENTS happened
    has_more: bool = False  # whether any of this rank's lanes has data for a later step
    snapshots: list[Snapshot] = field(default_factory=list)  # each lane's state after this step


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
        self.lanes = [Lane(self.context, number) for number in mine]
        self._saved_state = state
        self._has_begun = False

    def __next__(self) -> Step:
        if not self._has_begun:
            self._begin()
        step = Step()
        for lane in self.lanes:
            step.epoch_progress += lane.refill(step.counts)
            packed_row = lane.pack()
            if packed_row:
                step.rows.append([pending.sample for pending in packed_row])
                step.lanes.append(lane.number)
                step.taken += packed_row
                step.epoch_progress += sum(pending.epoch_progress for pending in packed_row)
            step.epoch_progress += lane.refill(step.counts)  # again now, to know whether this step is the last
            if lane.pending or self.context.epochs is None:
                step.has_more = True
            step.snapshots.append(lane.snapshot())
        self._forget_passed_windows()
        return step

    def close(self) -> None:
        """Stops the tokenising threads, and frees the windows."""
        self.context.workers.shutdown(cancel_futures=True)
        self.context.readers.clear()

    def _begin(self) -> None:
        """Does the first reading. The constructor leaves it for here, where it runs on the prefetching thread."""
        for lane in self.lanes:
            if self._saved_state:
                lane.restore(self._saved_state[lane.number])
            lane.encode_ahead()
        self._has_begun = True

    def _forget_passed_windows(self) -> None:
        for (source, index), reader in self.context.readers.items():
            its_lanes = [lane for lane in self.lanes if lane.number // reader.lanes == index]
            reader.forget(before=min(lane.cursors[source].place for lane in its_lanes))
