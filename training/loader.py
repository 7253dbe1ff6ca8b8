"""The data loader, which turns the stream into each step's micro-batches, and the interface of any source of steps."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Protocol

from isotrain.checkpoint.edges.state import RunState
from isotrain.common.errors import UserError
from isotrain.common.metrics_file import Line
from isotrain.configs.schema import Config
from isotrain.data.batch import Batch, PackedRows, Sample, collate, join
from isotrain.data.edges.corpus import Corpus
from isotrain.data.edges.tail import Prefetcher, Tail
from isotrain.data.encoder import EVENTS, describe_events
from isotrain.data.files.manifest import Manifest
from isotrain.data.order import ONE_EPOCH, LaneState
from isotrain.data.stream import LocalStep, Stream, lanes_of
from isotrain.modeling.model import Model
from isotrain.parallel.collectives import Reducer
from isotrain.training.metrics import Metric, without_internal

log = logging.getLogger(__name__)

Totals = dict[str, int]


class Batcher:
    """Makes micro-batches that all of `models` can run.

    A packed row counts as 1 towards `train.micro_batch_size`, unless a method is given other `sizes`. A micro-batch
    has at most `longest` tokens, which is the length that `train.pad_to_length` pads it to.
    """

    def __init__(self, config: Config, models: Sequence[Model], longest: int) -> None:
        self.models = models
        self.mesh = models[0].mesh
        self.micro_batch_size = config.train.micro_batch_size
        self.isolates_documents = config.data.isolate_documents
        self.padded_length = longest if config.train.pad_to_length else 0
        self.reducer = Reducer(self.mesh.world)

    def collate(self, rows: PackedRows, sizes: Sequence[int] | None = None) -> list[Batch]:
        """Makes micro-batches of this rank's own rows, in their order. It never talks to other ranks."""
        return [self._batch(part) for part in self._lay_out(rows, sizes)]

    def balance(self, rows: PackedRows, sizes: Sequence[int] | None = None, numbers: Sequence[int] = ()) -> list[Batch]:
        """Is `collate` where ranks may first exchange rows, given each one's number in the whole step."""
        return self.collate(rows, sizes)

    def _lay_out(self, rows: PackedRows, sizes: Sequence[int] | None = None) -> list[PackedRows]:
        """Returns the rows of each micro-batch."""
        if not self.isolates_documents:
            rows = [[join(row)] if len(row) > 1 else row for row in rows]
        parts = self._split(rows, sizes or [1] * len(rows))
        if self._packs():
            return parts

        from isotrain.modeling.options.padded import padded_batches

        return padded_batches(parts, can_pad=all(model.path.pads for model in self.models))

    def synchronize(
        self, batches: list[Batch], counts: Mapping[str, int], at_least: int = 0, error: UserError | None = None
    ) -> tuple[list[Batch], Totals]:
        """Agrees with all other ranks on a step, in one collective. If any rank passes an `error`, all raise it.

        Returns the batches, and `counts` summed over the ranks. Each batch gets those as its `totals`, apart from
        names that start with an underscore. Ranks with fewer batches than others get dummy ones, so that all go
        through the sharded layers equally often.
        """
        sums = counts if self.mesh.is_first_in_sequence_group else {}
        maxima = {"_batches": max(len(batches), at_least), "_has_error": error is not None}
        reduced = self.reducer.reduce(sums, maxima)
        if reduced.pop("_has_error"):
            raise UserError(self.mesh.world.first(str(error) if error else None))

        missing = int(reduced.pop("_batches")) - len(batches)
        batches = batches + [self._batch([]) for _ in range(missing)]
        totals = {name: int(total) if total.is_integer() else total for name, total in reduced.items()}
        for batch in batches:
            batch.totals = without_internal(totals)
        return batches, totals

    def _split(self, rows: PackedRows, sizes: Sequence[int]) -> list[PackedRows]:
        parts: list[list[Sequence[Sample]]] = []
        filled = math.inf
        for row, size in zip(rows, sizes, strict=True):
            if filled + size > self.micro_batch_size:
                parts.append([])
                filled = 0
            parts[-1].append(row)
            filled += size
        return list(parts)

    def _packs(self) -> bool:
        return all(model.path.packs for model in self.models)

    def _batch(self, rows: PackedRows) -> Batch:
        length = self.padded_length if self._packs() else 0
        return collate(rows, length, multiple=self.mesh.sequence_size)


def batcher_for(config: Config, models: Sequence[Model], longest: int) -> Batcher:
    if config.train.bitwise:
        from isotrain.training.options.bitwise import WholeStepBatcher

        return WholeStepBatcher(config, models, longest)
    if models[0].mesh.balancing_group is not None:
        from isotrain.training.options.balancing import BalancingBatcher

        return BalancingBatcher(config, models, longest)
    return Batcher(config, models, longest)


@dataclass
class StepBatch:
    """One step's data, as this rank trains on it. Counts are over all ranks."""

    updates: list[list[Batch]]  # the micro-batches of each optimizer update; only RL makes more than one a step
    totals: Totals  # samples, tokens and target_tokens
    events: Counter[str]  # rows that were dropped or changed
    epoch_progress: int  # the data that the step consumes, in units of which ONE_EPOCH make an epoch
    is_last: bool  # whether the data ends with it
    local: LocalStep  # what this rank's lanes gave, and their state afterwards
    waited_seconds: float  # until the slowest rank had its data
    read_ahead: Callable[[], None]  # starts on a later step's data
    metrics: dict[str, Metric] = field(default_factory=dict)  # this rank's part of the source's own metrics
    completions: list[Line] | None = None  # for completions.jsonl
    tokens_by_source: dict[str, int] = field(default_factory=dict)  # for a mix, by the names of its sources
    epoch_share: float = 0.0  # an estimate of the step's share of an epoch's tokens; 0 if there is none
    more_metrics: list[dict[str, Metric]] = field(default_factory=list)  # further parts, which are added one by one


Steps = Generator[StepBatch, None, None]


class StepSource(Protocol):
    """What the loop takes its steps from. Every rank iterates at the same time, and a `UserError` reaches them all."""

    @property
    def eval_sets(self) -> Sequence[str]:
        """The names of the evaluation sets."""

    def steps(self, state: RunState) -> Steps:
        """Yields the training steps that follow `state`, until the data ends."""

    def eval_steps(self, name: str) -> Steps:
        """Yields every row of an evaluation set once."""


class DataLoader:
    """Reads this rank's lanes in the background, and makes micro-batches that all of `models` can run.

    With `collates` false its steps have rows but no micro-batches, for a source that makes its own from them.
    """

    def __init__(self, config: Config, corpus: Corpus, models: Sequence[Model], collates: bool = True) -> None:
        self.config, self.corpus, self.models, self.collates = config, corpus, models, collates
        mesh, train = models[0].mesh, config.train
        self.lanes = lanes_of(mesh.data_rank, mesh.data_size, train.global_batch_size)
        if collates and train.bitwise:  # which makes as many micro-batches on any number of ranks
            warn_of_idle_ranks(train.global_batch_size, train.micro_batch_size, "micro-batch(es)", mesh.data_size)
        elif not train.bitwise:
            warn_of_idle_ranks(train.global_batch_size, 1, "row(s)", mesh.data_size)

        # Rows that are packed full are all about as long, so balancing them would gain nothing.
        rows_are_full = config.data.packing and corpus.encoder.packs
        self.balances = train.bitwise or (mesh.balancing_group is not None and not rows_are_full)
        most_rows = train.micro_batch_size
        if train.bitwise:
            most_rows = min(most_rows, train.global_batch_size)
        elif not self.balances:
            most_rows = min(most_rows, math.ceil(train.global_batch_size / mesh.data_size))
        self.batcher = batcher_for(config, models, most_rows * corpus.encoder.sequences * config.data.max_seq_len)
        self.batcher.micro_batch_size = most_rows  # so that a topped-up step needs no more memory than those before

        for eval_set in corpus.eval_sets.values():
            from isotrain.training.options.evaluation import check_eval_set

            check_eval_set(eval_set.name, self._read(collates=False, eval_set=eval_set))

    @property
    def eval_sets(self) -> Sequence[str]:
        return list(self.corpus.eval_sets)

    def steps(self, state: RunState) -> Steps:
        """A step in which every row was dropped isn't yielded. The next one accounts for its data."""
        has_begun = False
        dropped_progress, dropped_events = 0, Counter[str]()
        with closing(self._read(self.collates, saved_lanes=state.lanes)) as steps:
            for step in steps:
                step.epoch_progress += dropped_progress
                step.events += dropped_events
                if step.totals["samples"]:
                    has_begun = True
                    dropped_progress, dropped_events = 0, Counter()
                    yield step
                elif has_begun or (step.is_last and state.step):
                    dropped_progress, dropped_events = step.epoch_progress, step.events
                else:  # the lanes give up only after they have gone through all the data
                    events = "; ".join(describe_events(state.counts + step.events))
                    raise UserError(f"The data gives nothing to learn ({events}). `isotrain inspect` shows its rows.")

    def eval_steps(self, name: str) -> Steps:
        return self._read(self.collates, eval_set=self.corpus.eval_sets[name])

    def _read(
        self, collates: bool, saved_lanes: Sequence[LaneState] | None = None, eval_set: Manifest | None = None
    ) -> Steps:
        stream = Stream(self.corpus, self.config.train, self.lanes, saved_lanes, eval_set)
        # Balancing needs other ranks, so it waits for the main thread.
        collates_ahead = collates and not self.balances

        def in_the_background() -> Iterator[tuple[LocalStep, list[Batch]]]:
            for local in stream:
                yield local, self.batcher.collate(local.rows) if collates_ahead else []

        with closing(stream), closing(Prefetcher(in_the_background())) as prefetcher:
            # At the end of any epoch, some lanes run out first. The tail then fills their places with other lanes' next
            # packed rows. It changes only which step a row is in, and does nothing until then.
            tail = Tail(stream, (local for local, _ in prefetcher), self.batcher.mesh.world)
            while True:
                step = self._next_step(prefetcher, tail, collates, stream.context.is_mix)
                yield step
                if step.is_last:
                    return

    def _next_step(
        self, prefetcher: Prefetcher[tuple[LocalStep, list[Batch]]], tail: Tail, collates: bool, is_mix: bool
    ) -> StepBatch:
        began = time.perf_counter()
        local, batches, error = LocalStep(), list[Batch](), None
        try:
            if tail.has_begun:
                local = tail.next_round()
            else:
                local, batches = next(prefetcher)  # the usual case
        except UserError as failure:  # this rank still meets the others, and tells them
            error = failure
        if collates and self.balances:
            batches = self.batcher.balance(local.rows, numbers=local.lanes)
        elif collates and tail.has_begun:
            batches = self.batcher.collate(local.rows)
        batches, totals = self.batcher.synchronize(batches, self._count(local, batches), error=error)

        if tail.is_needed(totals["_rows"], bool(totals["_has_more"]), bool(totals["_begins_epoch"])):
            local = tail.rearrange(local)
            batches = self.batcher.balance(local.rows, numbers=local.lanes) if collates else []
            batches, totals = self.batcher.synchronize(batches, self._count(local, batches))

        names = self.corpus.source_names if is_mix else []
        return StepBatch(
            updates=[batches],
            totals=without_internal(totals),
            events=Counter({event: totals[f"_{event}"] for event in EVENTS}),
            epoch_progress=totals["_epoch_progress"],
            is_last=not totals["_has_more"],
            local=local,
            waited_seconds=time.perf_counter() - began,
            read_ahead=prefetcher.refill,
            tokens_by_source={name: totals[f"_tokens/{number}"] for number, name in enumerate(names)},
            epoch_share=totals["tokens"] / max(totals["_known_tokens"], 1) * totals["_known_progress"] / ONE_EPOCH,
        )

    def _count(self, local: LocalStep, batches: list[Batch]) -> Totals:
        """Returns this rank's part of a step's totals."""
        samples = [item.sample for item in local.taken]
        tokens_by_source = [0] * len(self.corpus.sources)
        for item in local.taken:
            tokens_by_source[item.source] += len(item.sample)

        # Packing takes long samples first, so the pending ones too are needed to tell how many tokens an epoch has.
        pending = [item for snapshot in local.snapshots for item in snapshot.pending]
        return {
            "samples": len(samples),
            "tokens": sum(tokens_by_source),
            "target_tokens": sum(len(batch.targets) for batch in batches),
            "_rows": len(local.rows),
            "_epoch_progress": local.epoch_progress,
            "_has_more": local.has_more,
            "_begins_epoch": local.begins_epoch,
            "_known_tokens": sum(tokens_by_source) + sum(len(item.sample.ids) for item in pending),
            "_known_progress": local.epoch_progress + sum(item.epoch_progress for item in pending),
            **self.corpus.encoder.tally(samples),
            **{f"_{event}": local.counts[event] for event in EVENTS},
            **{f"_tokens/{number}": tokens for number, tokens in enumerate(tokens_by_source)},
        }


def warn_of_idle_ranks(rows: int, size: int, name: str, ranks: int) -> None:
    """A step's rows come in parts of `size`, which the ranks share out."""
    parts = math.ceil(rows / size)
    above = math.ceil(parts / ranks) * ranks
    if parts < above:
        log.warning(f"A step has {parts} {name}, which leaves {ranks} ranks {1 - parts / above:.0%} idle.")
