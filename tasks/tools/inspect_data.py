"""Implements `isotrain inspect`, which shows samples as they will be trained, and what reading them costs.

It loads no weights.
"""

import dataclasses
import itertools
import json
import math
import os
import resource
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress

import numpy as np

from isotrain.common.errors import UserError, printable
from isotrain.configs.loader import load_any_config, load_tool_config
from isotrain.configs.options.tasks import DPOConfig, RLConfig
from isotrain.configs.schema import Config, TrainConfig
from isotrain.data.batch import IGNORED, Sample
from isotrain.data.edges.corpus import Corpus
from isotrain.data.edges.tail import full_steps
from isotrain.data.encoder import Encoder, TextEncoder, describe_events
from isotrain.data.files.container import Record
from isotrain.data.files.storage import File, traffic
from isotrain.data.options.pairs import PairEncoder, RewardEncoder
from isotrain.data.order import ONE_EPOCH
from isotrain.data.rows.formats import IS_A_PAIR
from isotrain.data.stream import LocalStep, Stream, lanes_of
from isotrain.modeling.edges.hf_config import load_hf_config, vocab_size
from isotrain.training.rl.collector import prompt_encoder
from isotrain.training.rl.tools import Tools

_SHOWN_SAMPLES = 3
_SHOWN_CHARACTERS = 600  # of each stretch of a sample that is learned, or not
_ENCODERS: dict[str, type[Encoder]] = {
    "text": TextEncoder,
    "distill": TextEncoder,
    "dpo": PairEncoder,
    "reward": RewardEncoder,
}
_DEFAULT_LIMIT = 20_000
_FEW_LANES = 8
_SAMPLES_PER_LANE = 16  # a lane tokenises several times this many before it gives any


def inspect_data(
    argv: list[str], as_json: bool, limit: int | None, steps: int | None = None, ranks: int | None = None
) -> None:
    """Prints the samples of the recipe in `argv`, either marked up and with a summary, or as JSON lines.

    With `steps`, it runs the stream as the first of `ranks` would, and reports on that instead.
    """
    if ranks and not steps:
        raise UserError("--ranks needs --steps, the number of steps to run.")
    if limit and steps:
        raise UserError("--limit counts samples, and --steps counts steps. Give only one of them.")

    def inspect(config: Config) -> None:
        began = time.perf_counter()
        corpus = _open_corpus(config)
        if steps and as_json:
            for number, step in enumerate(_first_steps(corpus, config.train, steps, ranks or 1), 1):
                line = {"step": number, "rows": len(step.rows), "tokens": _tokens(step), "files": _files(step)}
                print(json.dumps(line))
        elif steps:
            print(f"Opening the data took {time.perf_counter() - began:.1f} s. A job's ranks share that work.")
            print(*_describe_steps(corpus, config.train, steps, ranks or 1), sep="\n")
        elif as_json:
            _print_json(corpus, limit)
        else:
            _print_samples(corpus, min(limit or _DEFAULT_LIMIT, _SHOWN_SAMPLES))
            print("", *map(printable, _summary(config, corpus, limit or _DEFAULT_LIMIT)), sep="\n")

    config = load_any_config(argv)
    try:
        inspect(config)
    except UserError as error:
        # A recipe with no section of a task's own may still be meant for pairs.
        if config.task != "text" or IS_A_PAIR not in str(error):
            raise
        inspect(load_tool_config(DPOConfig, argv))


def _open_corpus(config: Config) -> Corpus:
    vocabulary = 0
    with suppress(UserError):  # a tokenizer is enough
        vocabulary = vocab_size(load_hf_config(config.model))
    encoder = prompt_encoder(config.rl, Tools(config.rl)) if isinstance(config, RLConfig) else _ENCODERS[config.task]
    return Corpus(config, encoder, vocabulary)


def _print_json(corpus: Corpus, limit: int | None) -> None:
    """Prints the ids and labels of each sequence, and then on stderr what was dropped, cut or changed."""
    counts: Counter[str] = Counter()
    found = False
    for _, sample in itertools.islice(_in_file_order(corpus, counts), limit):
        found = True
        for sequence in sample.sequences():
            print(json.dumps({"input_ids": sequence.ids.tolist(), "labels": _labels(sequence)}))
    if not found:
        raise _nothing_to_learn(counts)
    for event in describe_events(counts):
        print(event, file=sys.stderr)


def _print_samples(corpus: Corpus, count: int) -> None:
    """Prints the first samples as text, with marks around what is learned."""
    marks = ("\u27e6", "\u27e7")
    if sys.stdout.isatty() and "NO_COLOR" not in os.environ:
        marks = ("\x1b[30;42m", "\x1b[0m")
    shown = list(itertools.islice(_in_file_order(corpus, Counter()), count))
    print(f"What is learned is marked {marks[0]}like this{marks[1]}.")
    for record, sample in shown:
        print(f"\n--- {printable(str(record))}: {len(sample)} tokens, {sample.target_count} learned")
        ids = sample.ids.tolist()
        labels = _labels(sample)
        prompt_length = len(sample) - sum(sample.children)
        start = 0
        for name, length in zip(["prompt", "chosen", "rejected"], [prompt_length, *sample.children], strict=False):
            if sample.children:
                print(f"[{name}]")
            stop = start + length
            print(_highlight(ids[start:stop], labels[start:stop], corpus, marks))
            start = stop


def _in_file_order(corpus: Corpus, counts: Counter[str]) -> Iterator[tuple[Record, Sample]]:
    """Yields each sample with the row that it came from, and adds to `counts` what happens to the rows."""
    records = itertools.chain.from_iterable(source.records() for source in corpus.sources)
    for size in itertools.chain([1] * 16, itertools.repeat(64)):  # row by row at first, for a small --limit
        group = list(itertools.islice(records, size))
        if not group:
            return
        for record, samples in zip(group, corpus.encode(group, counts), strict=True):
            for sample in samples:
                yield record, sample


def _labels(sample: Sample) -> list[int]:
    return [IGNORED, *sample.labels[1:].tolist()]  # nothing comes before the first token to predict it


def _highlight(ids: list[int], labels: list[int], corpus: Corpus, marks: tuple[str, str]) -> str:
    """Returns the text of `ids`, with the learned stretches between `marks` and the middle of long ones left out."""
    parts = []
    for is_learned, stretch in itertools.groupby(zip(ids, labels, strict=True), lambda pair: pair[1] != IGNORED):
        tokens = [token for token, _ in stretch]
        text = corpus.text_tokenizer.backend.decode(tokens, skip_special_tokens=False)
        extra = len(text) - _SHOWN_CHARACTERS
        if extra > 50:
            half = _SHOWN_CHARACTERS // 2
            text = f"{text[:half]} [... {extra:,} characters ...] {text[-half:]}"
        text = printable(text)
        if is_learned:
            text = marks[0] + text + marks[1]
        parts.append(text)
    return "".join(parts)


@dataclasses.dataclass
class _Totals:
    """Holds what the stream gave in an epoch, or in its first part."""

    is_whole_epoch: bool = False
    steps: int = 0
    epoch_progress: int = 0
    packed_rows: int = 0
    samples: list[tuple[int, ...]] = dataclasses.field(default_factory=list)  # source, length, targets and progress
    counts: Counter[str] = dataclasses.field(default_factory=Counter)


def _read_epoch(config: Config, corpus: Corpus, limit: int, lanes: int) -> _Totals:
    """Runs the real stream's first `lanes` for an epoch, or until they have given `limit` samples."""
    train = dataclasses.replace(config.train, num_train_epochs=1, max_steps=None)
    totals = _Totals()
    stream = Stream(corpus, train, range(lanes))
    has_all_lanes = lanes == train.global_batch_size
    for step in full_steps(stream) if has_all_lanes else stream:
        totals.steps += bool(step.rows)
        totals.epoch_progress += step.epoch_progress
        totals.packed_rows += len(step.rows)
        totals.samples += [(x.source, len(x.sample), x.sample.target_count, x.epoch_progress) for x in step.taken]
        totals.counts += step.counts
        mix_is_through = len(corpus.sources) > 1 and totals.epoch_progress >= ONE_EPOCH
        totals.is_whole_epoch = has_all_lanes and (not step.has_more or mix_is_through)
        if totals.is_whole_epoch or not step.has_more or len(totals.samples) >= limit:
            break
    if totals.samples:
        return totals
    if has_all_lanes:
        raise _nothing_to_learn(totals.counts)
    return _read_epoch(config, corpus, limit, train.global_batch_size)


def _summary(config: Config, corpus: Corpus, limit: int) -> Iterator[str]:
    """Yields the lines of figures. Where only part of an epoch is read, the steps are scaled up from it."""
    few_lanes = max(_FEW_LANES, math.ceil(limit / _SAMPLES_PER_LANE))
    totals = _read_epoch(config, corpus, limit, min(few_lanes, config.train.global_batch_size))
    sources, lengths, targets, progress = np.array(totals.samples).T
    tokens = lengths.sum()
    epoch_progress = max(totals.epoch_progress, 1)
    if totals.is_whole_epoch:
        steps = f"{totals.steps:,}"
        yield "One epoch:"
    else:
        share = epoch_progress / ONE_EPOCH
        steps = f"about {math.ceil(totals.packed_rows / config.train.global_batch_size / share):,}"
        yield f"The first {share:.2%} of an epoch (--limit reads more):"
    yield f"  samples          {len(lengths):,}"
    yield f"  tokens           {tokens:,}, of which {targets.sum():,} are learned ({targets.sum() / tokens:.0%})"
    shortest, median, high, longest = np.percentile(lengths, [0, 50, 95, 100], method="nearest")
    yield f"  lengths          shortest {shortest}, median {median}, 95th percentile {high}, longest {longest}"
    if corpus.encoder.packs:
        max_seq_len = config.data.max_seq_len
        yield f"  fill             {tokens / totals.packed_rows / max_seq_len:.1%} of {max_seq_len} tokens a row"
    yield f"  steps per epoch  {steps} of {config.train.global_batch_size} rows"
    for event in describe_events(totals.counts) or ["no rows dropped, cut or changed"]:
        yield f"  {event}"
    if corpus.hold_out:
        yield f"  {corpus.hold_out} (data.eval_fraction)"
    for source in corpus.sources:
        corpus.survey.add(corpus, itertools.islice(source.records(), limit))
    for phrase in corpus.unused():
        yield f"  {phrase}"
    total_size = sum(source.size for source in corpus.sources)
    for number, source in enumerate(corpus.sources if len(corpus.sources) > 1 else []):
        is_its = sources == number
        repeats = progress[is_its].sum() / epoch_progress * total_size / source.size
        yield (
            f"  {source.name}: {is_its.mean():.1%} of samples, {lengths[is_its].sum() / tokens:.1%} of tokens, "
            f"repeated {repeats:.2f} times an epoch"
        )


def _describe_steps(corpus: Corpus, train: TrainConfig, count: int, ranks: int) -> Iterator[str]:
    """Yields the lines of a report on the steps."""
    bytes_before = traffic.bytes_read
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
    read = traffic.bytes_read - bytes_before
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


def _nothing_to_learn(counts: Counter[str]) -> UserError:
    return UserError(f"The data gives nothing to learn ({'; '.join(describe_events(counts))}). Check data.max_seq_len.")


def _first_lanes(train: TrainConfig, ranks: int) -> range:
    group_size = train.accelerator.ulysses_size
    if ranks % group_size:
        raise UserError(f"--ranks must be a multiple of train.accelerator.ulysses_size, which is {group_size}.")
    return lanes_of(0, ranks // group_size, train.global_batch_size)


def _first_steps(corpus: Corpus, train: TrainConfig, count: int, ranks: int) -> Iterator[LocalStep]:
    """Topping up the last steps takes all lanes, so it is done only if this rank has them all."""
    lanes = _first_lanes(train, ranks)
    with closing(Stream(corpus, train, lanes)) as stream:
        steps = full_steps(stream) if len(lanes) == train.global_batch_size else stream
        for number, step in enumerate(itertools.islice(steps, count)):
            if number == 0 and not step.rows:
                raise _nothing_to_learn(step.counts)
            yield step
            if not step.has_more:
                return


def _tokens(step: LocalStep) -> int:
    return sum(len(item.sample) for item in step.taken)


def _files(step: LocalStep) -> int:
    return len({item.file for item in step.taken})
