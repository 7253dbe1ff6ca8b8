"""`train.checkpoint.reset_data`: a source goes on with the rows that the lanes of earlier recipes have left."""

from collections import Counter
from collections.abc import Sequence

from isotrain.data.order import LaneState, Place, SourceState, Stage, lane_of, readers_of


def end_stage(sources: Sequence[SourceState], lanes: Sequence[LaneState]) -> int:
    """Adds to each source what the lanes have learned of it. Returns how many rows they leave partly learned."""
    for source in sources:
        source.stages.append(Stage(len(lanes)))
    partly_learned = 0
    for lane, state in enumerate(lanes):
        feeds = []
        for source in sources:
            feeds += [(source.stages[-1], reader) for reader in readers_of(lane, len(lanes), source.readers)]
        for (stage, reader), (_, *position) in zip(feeds, state["cursors"], strict=True):
            stage.cursors.append([reader, lane, *position])

        pieces_left = Counter((*cursor, pieces) for *cursor, _, pieces, _ in state["pending"])
        for (feed, *position, pieces), left in pieces_left.items():
            if left < pieces:
                partly_learned += 1
            else:
                stage, reader = feeds[feed]
                stage.waiting.append([reader, lane, *position])
    return partly_learned


class Learned:
    """Knows which rows of a source its earlier stages have learned."""

    def __init__(self, state: SourceState) -> None:
        self.readers = state.readers
        self.starts = [Place()] * state.readers  # of each reader's first window with a row that is left
        self._stages = []
        for stage in state.stages:
            cursors = {(reader, lane): (*window, taken) for reader, lane, *window, _, taken in stage.cursors}
            waiting = {(*window, taken) for *window, _, taken in stage.waiting}
            self._stages.append((stage.lanes, max(cursors.values())[0], cursors, waiting))
            for reader, _, *place, _ in sorted(stage.cursors + stage.waiting, key=lambda row: row[2:], reverse=True):
                self.starts[reader] = Place(*place)

    def rows_left(self, reader: int, place: Place, indices: Sequence[int]) -> Sequence[int]:
        """Returns those rows of a shuffled window that no stage has learned, by their numbers in it."""
        for lanes, last_epoch, cursors, waiting in self._stages:
            if place.epoch > last_epoch:
                continue
            left = []
            dealt: Counter[int] = Counter()
            for index in indices:
                lane = lane_of(reader, place.turn + index, lanes, self.readers)
                position = (place.epoch, place.chunk, place.row, dealt[lane])
                dealt[lane] += 1
                if position >= cursors[reader, lane] or (reader, lane, *position) in waiting:
                    left.append(index)
            indices = left
        return indices
