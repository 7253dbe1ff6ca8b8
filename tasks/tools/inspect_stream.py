"""Implements `isotrain inspect --steps`, which runs the first rank's share of the stream and says what that costs."""

import itertools
import json
import resource
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing

from isotrain.configs.errors import UserError
from isotrain.configs.schema import TrainConfig
from isotrain.data.corpus import Corpus
from isotrain.data.files.ranges import fetcher
from isotrain.data.files.storage import File
from isotrain.data.reader import ONE_EPOCH
from isotrain.data.rows.encoder import describe_events
from isotrain.data.stream import Step, Stream, lanes_of
from isotrain.data.tail import full_steps


def print_steps(corpus: Corpus, train: TrainConfig, count: int, ranks: int) -> None:
    """Prints a JSON line for each step."""
    for number, step in enumerate(_first_steps(corpus, train, count, ranks), 1):
        print(json.dumps({"step": number, "rows": len(step.rows), "tokens": _tokens(step), "files": _files(step)}))


def describe_steps(corpus: Corpus, train: TrainConfig, count: int, ranks: int) -> Iterator[str]:
    """Yields the lines of a report on the steps."""
    bytes_before = fetcher.bytes_read
    clock = [time.process_time()]
    files_by_step = []
    files: set[File] = set()
    tokens = epoch_progress = 0
    for step in _first_steps(corpus, train, count, ranks):
        clock.append(time.process_time())
        files_by_step.append(_files(step))
        files.update(item.file for item in step.taken)
        tokens += _tokens(step)
        epoch_progress += step.epoch_progress

    steps = len(files_by_step)
    read = fetcher.bytes_read - bytes_before
    trained = epoch_progress / ONE_EPOCH * sum(source.size for source in corpus.sources)
    peak_mebibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    all_files = sum(len(source.containers) for source in corpus.sources)
    times = f"{clock[1] - clock[0]:.2f} s for the first step"
    if steps > 1:
        times += f", then {1000 * (clock[-1] - clock[1]) / (steps - 1):,.1f} ms a step"

    lanes = len(_first_lanes(train, ranks))
    yield f"The first of {ranks:,} rank(s) makes {lanes:,} of a step's {train.global_batch_size:,} rows."
    yield f"  steps     {steps:,}" + (", and then its data ends" if steps < count else "")
    yield f"  tokens    {tokens:,}"
    yield f"  read      {read / max(trained, 1):,.2f} bytes for each that it trains on ({read / 2**20:,.1f} MiB in all)"
    yield f"  CPU time  {times}"
    yield f"  memory    {peak_mebibytes:,.0f} MiB at most, with the libraries"
    yield (
        f"  files     {statistics.fmean(files_by_step):,.1f} feed a step on average, and at least "
        f"{min(files_by_step):,}; {len(files):,} of {all_files:,} in all"
    )


def nothing_to_learn(counts: Counter[str]) -> UserError:
    return UserError(f"The data gives nothing to learn ({'; '.join(describe_events(counts))}). Check data.max_seq_len.")


def _first_lanes(train: TrainConfig, ranks: int) -> range:
    group_size = train.accelerator.ulysses_size
    if ranks % group_size:
        raise UserError(f"--ranks must be a multiple of train.accelerator.ulysses_size, which is {group_size}.")
    return lanes_of(0, ranks // group_size, train.global_batch_size)


def _first_steps(corpus: Corpus, train: TrainConfig, count: int, ranks: int) -> Iterator[Step]:
    """Topping up the last steps takes all lanes, so it is done only if this rank has them all."""
    lanes = _first_lanes(train, ranks)
    with closing(Stream(corpus, train, lanes)) as stream:
        steps = full_steps(stream) if len(lanes) == train.global_batch_size else stream
        for number, step in enumerate(itertools.islice(steps, count)):
            if number == 0 and not step.rows:
                raise nothing_to_learn(step.counts)
            yield step
            if not step.has_more:
                return


def _tokens(step: Step) -> int:
    return sum(len(item.sample) for item in step.taken)


def _files(step: Step) -> int:
    return len({item.file for item in step.taken})
