"""`isotrain inspect`: samples as they will be trained, and figures about them. It loads no weights."""

import dataclasses
import itertools
import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from isotrain.configs.errors import UserError, printable
from isotrain.configs.loader import load_any_config, load_config
from isotrain.configs.schema import Config, DPOConfig, RLConfig
from isotrain.data.batch import IGNORED, Sample
from isotrain.data.corpus import Corpus
from isotrain.data.files.container import Record
from isotrain.data.files.manifest import read_unit
from isotrain.data.reader import ONE_EPOCH
from isotrain.data.rows.encoder import Encoder, TextEncoder, describe_events
from isotrain.data.rows.formats import IS_A_PAIR
from isotrain.data.rows.pairs import PairEncoder, RewardEncoder
from isotrain.data.rows.tokenizer import TextTokenizer
from isotrain.data.stream import Stream
from isotrain.modeling.hf_config import load_hf_config, vocab_size
from isotrain.training.rl.collector import prompt_encoder
from isotrain.training.rl.tools import Tools

_SHOWN_SAMPLES, _SHOWN_CHARACTERS = 3, 600  # of each stretch of a sample
_ENCODERS: dict[str, type[Encoder]] = {
    "text": TextEncoder,
    "distill": TextEncoder,
    "dpo": PairEncoder,
    "reward": RewardEncoder,
}
_DEFAULT_LIMIT = 20_000


def inspect_data(argv: list[str], as_json: bool, limit: int | None) -> None:
    config = load_any_config(argv)
    try:
        _inspect(config, as_json, limit)
    except UserError as error:
        # A recipe with no section of a task's own may still be meant for pairs.
        if config.task != "text" or IS_A_PAIR not in str(error):
            raise
        _inspect(load_config(DPOConfig, argv), as_json, limit)


def _encoder(config: Config) -> Callable[[TextTokenizer, int], Encoder]:
    if isinstance(config, RLConfig):
        return prompt_encoder(config.rl, Tools(config.rl))
    return _ENCODERS[config.task]


def _inspect(config: Config, as_json: bool, limit: int | None) -> None:
    vocabulary = 0
    with suppress(UserError):  # a tokenizer is enough
        vocabulary = vocab_size(load_hf_config(config.model))
    corpus = Corpus(config, _encoder(config), vocabulary)
    if as_json:
        counts: Counter[str] = Counter()
        found = False
        for _, sample in itertools.islice(_in_file_order(corpus, counts), limit):
            found = True
            for sequence in sample.sequences():
                print(json.dumps({"input_ids": sequence.ids.tolist(), "labels": _labels(sequence)}))
        if not found:
            raise _nothing(counts)
        print(*describe_events(counts), sep="\n", end="\n" if counts.total() else "", file=sys.stderr)
        return
    in_colour = sys.stdout.isatty() and "NO_COLOR" not in os.environ
    marks = ("\x1b[30;42m", "\x1b[0m") if in_colour else ("\u27e6", "\u27e7")
    print(f"What is learned is marked {marks[0]}like this{marks[1]}.")
    for record, sample in itertools.islice(
        _in_file_order(corpus, Counter()), min(limit or _DEFAULT_LIMIT, _SHOWN_SAMPLES)
    ):
        print(f"\n--- {printable(str(record))}: {len(sample)} tokens, {sample.target_count} learned")
        edges = list(itertools.accumulate([0, len(sample) - sum(sample.children), *sample.children]))
        for name, (start, stop) in zip(["prompt", "chosen", "rejected"], itertools.pairwise(edges), strict=False):
            text = _highlight(sample.ids[start:stop].tolist(), _labels(sample)[start:stop], corpus, marks)
            print(f"[{name}]\n{text}" if sample.children else text)
    print("", *map(printable, _summary(config, corpus, limit or _DEFAULT_LIMIT)), sep="\n")


def _in_file_order(corpus: Corpus, counts: Counter[str]) -> Iterator[tuple[Record, Sample]]:
    records = (record for source in corpus.sources for unit in source.units for record in read_unit(unit))
    for size in itertools.chain([1] * 16, itertools.repeat(64)):  # row by row at first, for a small --limit
        if not (chunk := list(itertools.islice(records, size))):
            return
        for record, samples in zip(chunk, corpus.encode(chunk, counts), strict=True):
            yield from ((record, sample) for sample in samples)


def _labels(sample: Sample) -> list[int]:
    return [IGNORED, *sample.labels[1:].tolist()]  # nothing comes before the first token to predict it


def _highlight(ids: list[int], labels: list[int], corpus: Corpus, marks: tuple[str, str]) -> str:
    parts = []
    for learned, run in itertools.groupby(zip(ids, labels, strict=True), lambda x: x[1] != IGNORED):
        text = corpus.text_tokenizer.backend.decode([token for token, _ in run], skip_special_tokens=False)
        if (extra := len(text) - _SHOWN_CHARACTERS) > 50:
            text = f"{text[: _SHOWN_CHARACTERS // 2]} [... {extra:,} characters ...] {text[-_SHOWN_CHARACTERS // 2 :]}"
        parts.append(marks[0] + printable(text) + marks[1] if learned else printable(text))
    return "".join(parts)


def _summary(config: Config, corpus: Corpus, limit: int) -> Iterator[str]:
    """Run the real stream for an epoch, or until `limit` samples, and scale up from there."""
    train = dataclasses.replace(config.train, num_train_epochs=1, max_steps=None)
    counts: Counter[str] = Counter()
    lengths: list[int] = []
    fills: list[int] = []
    by_source: Counter[tuple[int, str]] = Counter()
    steps = epoch_progress = targets = 0
    for step in Stream(corpus, train, range(train.global_batch_size)):
        steps, epoch_progress, counts = (
            steps + bool(step.rows),
            epoch_progress + step.epoch_progress,
            counts + step.counts,
        )
        fills += [sum(map(len, row)) for row in step.rows]
        for item in step.taken:
            lengths.append(len(item.sample))
            targets += item.sample.target_count
            number = item.cursor.source
            by_source.update(
                {(number, "samples"): 1, (number, "tokens"): len(item.sample), (number, "ticks"): item.epoch_progress}
            )
        is_whole = not step.has_more or (len(corpus.sources) > 1 and epoch_progress >= ONE_EPOCH)
        if is_whole or len(lengths) >= limit:
            break
    if not lengths:
        raise _nothing(counts)

    share = 1.0 if is_whole else max(epoch_progress, 1) / ONE_EPOCH
    yield "One epoch:" if is_whole else f"The first {share:.2%} of an epoch (--limit reads more):"
    yield f"  samples          {len(lengths):,}"
    yield f"  tokens           {sum(lengths):,}, of which {targets:,} are learned ({targets / sum(lengths):.0%})"
    low, median, high, top = np.percentile(lengths, [0, 50, 95, 100], method="nearest")
    yield f"  lengths          shortest {low}, median {median}, 95th percentile {high}, longest {top}"
    if corpus.encoder.packs:
        row = config.data.max_seq_len
        yield f"  fill             {np.mean(fills) / row:.1%} of {row} tokens a row"
    yield f"  steps per epoch  {'' if is_whole else 'about '}{round(steps / share):,} of {train.global_batch_size} rows"
    yield from (f"  {event}" for event in describe_events(counts) or ["no rows dropped, cut or changed"])
    total = sum(source.size for source in corpus.sources)
    for number, source in enumerate(corpus.sources) if len(corpus.sources) > 1 else ():
        repeats = by_source[number, "ticks"] / max(epoch_progress, 1) * total / source.size
        yield (
            f"  {source.name}: {by_source[number, 'samples'] / len(lengths):.1%} of samples, "
            f"{by_source[number, 'tokens'] / sum(lengths):.1%} of tokens, repeated {repeats:.2f} times an epoch"
        )


def _nothing(counts: Counter[str]) -> UserError:
    return UserError(f"The data gives nothing to learn ({'; '.join(describe_events(counts))}). Check data.max_seq_len.")
