"""Mixing sources by their shares of tokens."""

import logging
import random
from collections import Counter

import pytest

from isotrain.data.order import ONE_EPOCH
from isotrain.data.stream import Stream
from support.data import corpus_of, write
from support.streams import documents, run


@pytest.fixture
def paths(tmp_path):
    """Short rows, documents that fill many packed rows, and a source that repeats."""
    rng = random.Random(0)
    shapes = {"short": (range(2000), 6), "long": (range(2000, 2100), 900), "tiny": (range(3000, 3005), 30)}
    return [write(tmp_path, "jsonl", documents(x, rng, longest), name) for name, (x, longest) in shapes.items()]


def token_shares(config, corpus, steps):
    stream, tokens = Stream(corpus, config.train, range(config.train.global_batch_size)), Counter()
    for _ in range(steps):
        for item in next(stream).taken:
            tokens[item.record.container.file.name.partition(".")[0]] += len(item.sample.ids)
    return {name: count / tokens.total() for name, count in tokens.items()}


@pytest.mark.parametrize(("lanes", "steps", "packing"), [(1, 1000, True), (32, 20, True), (16, 300, False)])
def test_shares_hold_whatever_the_lengths(lanes, steps, packing, paths):
    settings = {"data__max_seq_len": 64, "data__packing": packing, "train__global_batch_size": lanes}
    shares = token_shares(*corpus_of(paths, data__weights=[6, 3, 1], data__weights_by="tokens", **settings), steps)
    assert shares == pytest.approx({"short": 0.6, "long": 0.3, "tiny": 0.1}, rel=0.02)
    assert token_shares(*corpus_of(paths, data__weights=[6, 3, 1], **settings), steps)["long"] > 0.8


def test_the_same_batches_on_any_ranks_and_after_a_resume(paths):
    config, corpus = corpus_of(paths, data__weights=[6, 3, 1], data__weights_by="tokens", data__max_seq_len=64)
    steps = run(config, corpus, limit=40)
    assert run(config, corpus, ranks=3, limit=40) == steps
    for stop in (0, 17, 30):
        assert run(config, corpus, 2, steps[stop][2], limit=9) == steps[stop + 1 : stop + 10]


@pytest.mark.parametrize("weights_by", ["rows", "tokens"])
def test_a_source_that_gives_nothing_is_named_and_the_others_go_on(weights_by, paths, tmp_path, caplog):
    empty = write(tmp_path, "jsonl", [{"input_ids": [5, 6, 7], "labels": [-100] * 3}] * 50, "masked")
    with caplog.at_level(logging.WARNING):
        config, corpus = corpus_of([paths[0], empty], data__weights=[1, 1], data__weights_by=weights_by)
    assert f"{empty} gives nothing to learn" in caplog.text and "short" not in caplog.text
    assert token_shares(config, corpus, 2) == {"short": 1}


def test_a_large_source_that_gives_nothing_is_not_searched_and_does_not_end_the_epoch(paths, tmp_path):
    empty = write(tmp_path, "jsonl", [{"input_ids": [5, 6, 7], "labels": [-100] * 3}] * 20_000, "masked")
    config, corpus = corpus_of([paths[0], empty], data__weights=[1, 1], data__weights_by="tokens", data__max_seq_len=64)
    stream = Stream(corpus, config.train, range(8))
    steps = [next(stream) for _ in range(5)]
    assert sum(step.counts["empty"] for step in steps) < 8 * 600
    assert sum(step.epoch_progress for step in steps) < ONE_EPOCH / 50


def test_a_source_whose_first_rows_give_nothing_still_gets_its_share(paths, tmp_path):
    rows = [{"input_ids": [5, 6, 7], "labels": [-100] * 3}] * 100 + documents(range(900), random.Random(0))
    late = write(tmp_path, "jsonl", rows, "late")
    config, corpus = corpus_of([paths[0], late], data__weights=[1, 1], data__weights_by="tokens", data__max_seq_len=64)
    assert corpus.barren_sources == {1}
    assert token_shares(config, corpus, 30)["late"] == pytest.approx(0.5, rel=0.02)
