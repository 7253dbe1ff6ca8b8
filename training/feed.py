"""From a stream to each step's micro-batches, with the ranks agreed on their number and on the totals."""

import dataclasses
import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

from isotrain.configs.errors import UserError
from isotrain.configs.metrics_file import Line
from isotrain.configs.schema import Config
from isotrain.data.balancing import balance_by_length
from isotrain.data.batch import Batch, Sample, collate, join
from isotrain.data.corpus import Corpus
from isotrain.data.files.manifest import Manifest
from isotrain.data.grouping import group_by_length, padded_size
from isotrain.data.prefetch import Prefetcher, prefetch
from isotrain.data.rows.encoder import EVENTS, describe_events
from isotrain.data.stream import LaneState, Step, Stream, lanes_of
from isotrain.modeling.model import Model
from isotrain.parallel.mesh import Mesh
from isotrain.training.metrics import Means

log = logging.getLogger(__name__)

Rows = Sequence[Sequence[Sample]]


@dataclass
class Fed:
    local: Step
    batches: list[Batch]
    totals: dict[str, int]  # over all ranks: samples, tokens, target_tokens, ticks, has_more
    counts: Counter[str]  # likewise
    waited: float  # seconds, until the slowest rank had its batches
    read_ahead: Callable[[], None] = lambda: None  # starts on a later step's data
    # RL adds these:
    means: Means = dataclasses.field(default_factory=Means)  # figures about the sampling, over all ranks
    passes: int = 1  # updates on these batches
    examples: list[Line] = dataclasses.field(default_factory=list)  # for completions.jsonl


# For RL: turns a step of prompts into batches to learn from. In an evaluation it is told which step of that this is.
Explore = Callable[["Feed", Fed, int | None], Fed]


class Feed:
    def __init__(
        self, config: Config, corpus: Corpus, model: Model, mesh: Mesh, explore: Explore | None = None
    ) -> None:
        self.config, self.corpus, self.model, self.mesh, self.explore = config, corpus, model, mesh, explore
        rows, ranks = config.train.global_batch_size, mesh.data_size
        self.lanes = lanes_of(mesh.data_rank, ranks, rows)
        # Packed rows are all about as long, and RL's prompts are not yet what it learns from.
        self.trades = bool(mesh.balancing_group) and not explore and not (config.data.packing and corpus.encoder.packs)
        if rows % ranks:
            above = -(-rows // ranks) * ranks
            sizes = " or ".join(str(size) for size in (above - ranks, above) if size)
            log.warning(
                f"{rows} rows a step don't divide over {ranks} ranks, which leaves them {1 - rows / above:.0%} idle. "
                f"A train.global_batch_size of {sizes} would divide."
            )

    @contextmanager
    def open(
        self, state: Sequence[LaneState] | None = None, eval_set: Manifest | None = None
    ) -> Iterator[Iterator[Fed]]:
        stream = Stream(self.corpus, self.config.train, self.lanes, state, eval_set)
        collated = ((step, [] if self.trades else self.collate(step.rows)) for step in stream)
        with closing(stream), prefetch(collated) as steps:
            yield iter(lambda: self._agree(steps), None)

    def one_pass(self, eval_set: Manifest) -> Iterator[Fed]:
        with self.open(eval_set=eval_set) as steps:
            for fed in steps:
                yield fed
                if not fed.totals["has_more"]:
                    return

    def complete(self, fed: Fed, eval_step: int | None = None) -> Fed:
        """What depends on the current weights, and so can't be prefetched."""
        return self.explore(self, fed, eval_step) if self.explore and fed.totals["samples"] else fed

    def check_eval_sets(self) -> None:
        """Read them once before training, so that a broken row doesn't show only at the end."""
        for manifest in self.corpus.eval_sets.values():
            counts: Counter[str] = Counter()
            for fed in self.one_pass(manifest):
                counts += fed.counts + Counter(samples=fed.totals["samples"])
            events = "; ".join(describe_events(counts))
            if not counts["samples"]:
                raise UserError(
                    f"data.eval_path: {manifest.name} has nothing to evaluate ({events}). Check data.max_seq_len."
                )
            if events:
                log.info(f"Evaluation data, {manifest.name}: {events}.")

    def _agree(self, steps: Prefetcher[tuple[Step, list[Batch]]]) -> Fed:
        asked = time.perf_counter()
        with self.mesh.world.sync_errors():
            step, batches = next(steps)
        if self.trades:
            batches = self.trade(step.rows)
        mine = count_tokens(step.rows, batches) | {"ticks": step.epoch_progress, "has_more": int(step.has_more)}
        mine |= self.corpus.encoder.tally([item.sample for item in step.taken])
        totals = self.total(mine | {event: step.counts[event] for event in EVENTS})
        batches = [dataclasses.replace(batch, totals=totals) for batch in self.fill(batches)]
        counts = Counter({event: totals.pop(event) for event in EVENTS})
        return Fed(step, batches, totals, counts, time.perf_counter() - asked, steps.refill)

    def total(self, values: dict[str, int]) -> dict[str, int]:
        return self.mesh.world.sum(
            {name: value * self.mesh.is_first_in_sequence_group for name, value in values.items()}
        )

    def collate(self, rows: Rows, sizes: Sequence[int] | None = None) -> list[Batch]:
        """`sizes` are what each row counts for in `micro_batch_size`, if not 1."""
        if not self.config.data.isolate_documents:
            rows = [[join(row)] if len(row) > 1 else row for row in rows]
        parts: list[list[Sequence[Sample]]] = []
        room = 0
        for row, size in zip(rows, sizes or [1] * len(rows), strict=True):
            if size > room:
                parts.append([])
                room = self.config.train.micro_batch_size
            parts[-1].append(row)
            room -= size
        if self.model.packs:
            return [self._batch(part) for part in parts]
        samples = [sample for row in rows for sample in row]
        # A padded batch takes no more room than the largest micro-batch would, had it been packed.
        budget = max((sum(padded_size(x) for row in part for x in row) for part in parts), default=0)
        groups = group_by_length(samples, budget if self.model.pads else 0)
        return [self._batch([[sample] for sample in group]) for group in groups]

    def trade(self, rows: Rows, sizes: Sequence[int] | None = None) -> list[Batch]:
        """Like `collate`, after neighbouring ranks have pooled their rows and taken about as many tokens each."""
        if (group := self.mesh.balancing_group) is None:
            return self.collate(rows, sizes)
        offered = list(zip(rows, sizes or [1] * len(rows), strict=True))
        pool = list(itertools.chain(*self.mesh.gather_neighbours(offered)))
        lengths, room = [sum(map(len, row)) for row, _ in pool], self.config.train.micro_batch_size
        hand = balance_by_length(lengths, [size for _, size in pool], room, group.size())[group.rank()]
        return [batch for part in hand for batch in self.collate([pool[row][0] for row in part])]

    def fill(self, batches: list[Batch], least: int = 0) -> list[Batch]:
        """Add fillers of weight zero, so that every rank goes through the sharded layers as often."""
        missing = int(self.mesh.world.max(max(len(batches), least))) - len(batches)
        return batches + [self._batch([]) for _ in range(missing)]

    def _batch(self, rows: Rows) -> Batch:
        train = self.config.train
        most_rows = train.micro_batch_size
        if not self.trades and not self.explore:  # this rank never has more than its own
            most_rows = min(most_rows, -(-train.global_batch_size // self.mesh.data_size))
        longest = most_rows * self.config.data.max_seq_len * self.corpus.encoder.sequences
        batch = collate(rows, longest if train.pad_to_length and self.model.packs else 0, self.mesh.sequence_size)
        return batch.pinned() if self.model.device.type == "cuda" else batch


def count_tokens(rows: Rows, batches: list[Batch]) -> dict[str, int]:
    return {
        "samples": sum(map(len, rows)),
        "tokens": sum(len(sample) for row in rows for sample in row),
        "target_tokens": sum(len(batch.targets) for batch in batches),
    }
