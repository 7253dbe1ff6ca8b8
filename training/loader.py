"""The data loader, which turns the stream into each step's micro-batches, and the interface of any source of steps."""

import dataclasses
import itertools
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from isotrain.checkpoint.edges.format import RunState
from isotrain.common.errors import UserError
from isotrain.common.metrics_file import Line
from isotrain.configs.schema import Config, RLConfig
from isotrain.data.batch import Batch, Sample, collate, join
from isotrain.data.edges.corpus import Corpus
from isotrain.data.edges.decisions import LaneState
from isotrain.data.edges.prefetch import Prefetcher
from isotrain.data.files.manifest import Manifest
from isotrain.data.options.balancing import balance_by_length, fill_micro_batches, group_by_length, padded_size
from isotrain.data.order import ONE_EPOCH
from isotrain.data.rows.encoder import EVENTS, describe_events
from isotrain.data.stream import Pending, Step, Stream, Tail, lanes_of
from isotrain.modeling.model import Model
from isotrain.parallel.collectives import ObjectGatherer, Reducer
from isotrain.parallel.options.bitwise import Item, Partitioner
from isotrain.training.metrics import Metric, without_internal

log = logging.getLogger(__name__)

PackedRows = Sequence[Sequence[Sample]]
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
        self.gatherer = None
        if self.mesh.balancing_group is not None:
            self.gatherer = ObjectGatherer(self.mesh.balancing_group)
        self.partitioner = Partitioner(self.mesh.world) if config.train.bitwise else None

    def collate(self, rows: PackedRows, sizes: Sequence[int] | None = None) -> list[Batch]:
        """Makes micro-batches of this rank's own rows, in their order. It never talks to other ranks."""
        return [self._batch(part) for part in self._lay_out(rows, sizes)]

    def _lay_out(self, rows: PackedRows, sizes: Sequence[int] | None = None) -> list[PackedRows]:
        """Returns the rows of each micro-batch."""
        if not self.isolates_documents:
            rows = [[join(row)] if len(row) > 1 else row for row in rows]
        parts = self._split(rows, sizes or [1] * len(rows))
        if self._packs():
            return parts

        # A padded batch takes no more room than the largest micro-batch would, had it been packed.
        token_budget = 0
        if all(model.path.pads for model in self.models):
            for part in parts:
                token_budget = max(token_budget, sum(map(padded_size, itertools.chain(*part))))
        groups = group_by_length(list(itertools.chain(*rows)), token_budget)
        return [[[sample] for sample in group] for group in groups]

    def balance(
        self, rows: PackedRows, sizes: Sequence[int] | None = None, numbers: Sequence[int] | None = None
    ) -> list[Batch]:
        """Like `collate`, after ranks have pooled their rows and taken about as many tokens each.

        A group of nearby ranks does so, or under `train.bitwise` all, given each row's number in the whole step.
        """
        if self.partitioner and numbers is not None:
            return self._cut_from_whole_step(self.partitioner, rows, numbers, sizes or [1] * len(rows))
        if self.gatherer is None:
            return self.collate(rows, sizes)
        pooled_rows: list[Sequence[Sample]] = []
        pooled_sizes: list[int] = []
        for rows_of_rank, sizes_of_rank in self.gatherer.gather((rows, sizes or [1] * len(rows))):
            pooled_rows += rows_of_rank
            pooled_sizes += sizes_of_rank

        group = self.gatherer.group
        lengths = [sum(map(len, row)) for row in pooled_rows]
        assignments = balance_by_length(lengths, pooled_sizes, self.micro_batch_size, group.size())
        batches = []
        for indices in assignments[group.rank()]:
            batches += self.collate([pooled_rows[index] for index in indices])
        return batches

    def _cut_from_whole_step(
        self, partitioner: Partitioner, rows: PackedRows, numbers: Sequence[int], sizes: Sequence[int]
    ) -> list[Batch]:
        items = []
        for row, number, size in zip(rows, numbers, sizes, strict=True):
            items.append(Item((number,), row, sum(map(len, row)), size))
        parts = partitioner.divide(items, partial(fill_micro_batches, room=self.micro_batch_size))

        items = []
        for number, part in parts.items():
            items += [Item((number, index), piece) for index, piece in enumerate(self._lay_out(part))]
        if self._packs():
            pieces = {item.key[0]: [item.content] for item in items}
        else:  # each part has become several padded batches, which must take their turns too
            pieces = partitioner.in_runs(items, 1)
        return [dataclasses.replace(self._batch(piece), number=number) for number, (piece,) in pieces.items()]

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


@dataclass
class StepBatch:
    """One step's data, as this rank trains on it. Counts are over all ranks."""

    updates: list[list[Batch]]  # the micro-batches of each optimizer update; only RL makes more than one a step
    totals: Totals  # samples, tokens and target_tokens
    events: Counter[str]  # rows that were dropped or changed
    epoch_progress: int  # the data that the step consumes
    is_last: bool  # whether the data ends with it
    local: Step  # what this rank's lanes gave, and their state afterwards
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
        _warn_of_idle_ranks(config, mesh.data_size)

        # Rows that are packed full are all about as long, so balancing them would gain nothing.
        rows_are_full = config.data.packing and corpus.encoder.packs
        self.balances = train.bitwise or (mesh.balancing_group is not None and not rows_are_full)
        most_rows = train.micro_batch_size
        if train.bitwise:
            most_rows = min(most_rows, train.global_batch_size)
        elif not self.balances:
            most_rows = min(most_rows, math.ceil(train.global_batch_size / mesh.data_size))
        self.batcher = Batcher(config, models, longest=most_rows * corpus.encoder.sequences * config.data.max_seq_len)
        self.batcher.micro_batch_size = most_rows  # so that a topped-up step needs no more memory than those before

        for eval_set in corpus.eval_sets.values():
            self._check_eval_set(eval_set)

    @property
    def eval_sets(self) -> Sequence[str]:
        return list(self.corpus.eval_sets)

    def steps(self, state: RunState) -> Steps:
        """A step in which every row was dropped isn't yielded. The next one accounts for its data."""
        has_begun = False
        dropped_progress, dropped_events = 0, Counter[str]()
        with closing(self._read(self.collates, lanes=state.lanes)) as steps:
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
                    raise UserError(
                        f"The data gives nothing to learn ({'; '.join(describe_events(state.counts + step.events))}). "
                        "See what is read with `isotrain inspect`, and check data.max_seq_len."
                    )

    def eval_steps(self, name: str) -> Steps:
        return self._read(self.collates, eval_set=self.corpus.eval_sets[name])

    def _check_eval_set(self, eval_set: Manifest) -> None:
        """Reads the set once before training, so that a broken row doesn't show only at the end."""
        samples, events = 0, Counter[str]()
        for step in self._read(collates=False, eval_set=eval_set):
            samples += step.totals["samples"]
            events += step.events
        summary = "; ".join(describe_events(events))
        if not samples:
            raise UserError(
                f"{eval_set.name} has nothing to evaluate ({summary}). "
                "Check data.max_seq_len, and data.eval_path or data.eval_fraction."
            )
        if summary:
            log.info(f"Evaluation data, {eval_set.name}: {summary}.")

    def _read(
        self, collates: bool, lanes: Sequence[LaneState] | None = None, eval_set: Manifest | None = None
    ) -> Steps:
        stream = Stream(self.corpus, self.config.train, self.lanes, lanes, eval_set)
        # Balancing needs other ranks, so it waits for the main thread.
        collates_ahead = collates and not self.balances

        def in_the_background() -> Iterator[tuple[Step, list[Batch]]]:
            for local in stream:
                yield local, self.batcher.collate(local.rows) if collates_ahead else []

        with closing(stream), closing(Prefetcher(in_the_background())) as prefetcher:
            tail = Tail(stream, (local for local, _ in prefetcher), self.batcher.mesh.world)
            while True:
                step = self._next_step(prefetcher, tail, collates, stream.context.is_mix)
                yield step
                if step.is_last:
                    return

    def _next_step(
        self, prefetcher: Prefetcher[tuple[Step, list[Batch]]], tail: Tail, collates: bool, is_mix: bool
    ) -> StepBatch:
        began = time.perf_counter()
        local, batches, error = Step(), list[Batch](), None
        try:
            if tail.has_begun:
                local = tail.next_round()
            else:
                local, batches = next(prefetcher)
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

    def _count(self, local: Step, batches: list[Batch]) -> Totals:
        """Returns this rank's part of a step's totals."""
        samples = [item.sample for item in local.taken]
        tokens_by_source = [0] * len(self.corpus.sources)
        for item in local.taken:
            tokens_by_source[item.source] += len(item.sample)

        # Packing takes long samples first, so the pending ones too are needed to tell how many tokens an epoch has.
        pending: list[Pending] = []
        for snapshot in local.snapshots:
            pending += snapshot.pending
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


def _warn_of_idle_ranks(config: Config, ranks: int) -> None:
    """A bitwise step has as many parts on any number of ranks. In RL, only those of sampling are known in advance."""
    name, size = "row(s)", 1
    if config.train.bitwise and isinstance(config, RLConfig):
        name, size = "batch(es) of rl.sampling_batch_size", config.rl.groups_at_once
    elif config.train.bitwise:
        name, size = "micro-batch(es)", config.train.micro_batch_size
    parts = math.ceil(config.train.global_batch_size / size)
    above = math.ceil(parts / ranks) * ranks
    if parts < above:
        log.warning(
            f"A step has {parts} {name}, which leaves {ranks} ranks {1 - parts / above:.0%} idle. "
            f"A train.global_batch_size of {above * size} would divide, or use a number of ranks that divides {parts}."
        )
