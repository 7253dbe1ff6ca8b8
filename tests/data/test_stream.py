"""The order of the data. Each document's first two tokens name it."""

import random
from collections import Counter

import pytest

from isotrain.data import order
from isotrain.data.order import ONE_EPOCH
from isotrain.data.stream import Stream, lanes_of
from support import quick_only
from support.data import CONTAINERS, corpus_of, write
from support.streams import documents, flat, run


@pytest.mark.parametrize("seed", quick_only([x for x in range(16) if x != 6], among=range(18)))  # 6 and 17 are large
def test_any_corpus_is_seen_once_an_epoch_in_one_order_on_any_ranks_and_resumes(seed, tmp_path, small_windows):
    rng = random.Random(seed)
    count, epochs = rng.choice([1, 2, 5, 40, 300, 900]), rng.randint(1, 3)
    cuts = [0, *sorted(rng.sample(range(1, count), min(count - 1, rng.randint(0, 5)))), count]
    for shard in range(len(cuts) - 1):
        write(tmp_path, rng.choice(list(CONTAINERS)), documents(range(cuts[shard], cuts[shard + 1]), rng), f"s{shard}")
    config, corpus = corpus_of(
        tmp_path,
        data__max_seq_len=48,
        data__packing=rng.random() < 0.7,
        data__shuffle=rng.random() < 0.8,
        train__global_batch_size=rng.choice([1, 3, 4, 8]),
        train__num_train_epochs=epochs,
    )
    steps = run(config, corpus)
    assert Counter(flat(steps)) == dict.fromkeys(range(count), epochs)
    assert sum(epoch_progress for _, epoch_progress, _ in steps) == epochs * ONE_EPOCH
    assert all(rows for rows, _, _ in steps)
    assert run(config, corpus, ranks=rng.choice([2, 3, 5, 11])) == steps
    if len(steps) > 1:
        stop = rng.randrange(len(steps) - 1)
        assert run(config, corpus, rng.randint(1, 4), steps[stop][2]) == steps[stop + 1 :]


def test_large_data_has_several_readers_and_a_rank_reads_and_tokenises_only_its_share(
    tmp_path, small_windows, monkeypatch
):
    path = write(tmp_path, "jsonl", documents(range(4000), random.Random(0)))
    config, corpus = corpus_of(path, data__max_seq_len=64, train__num_train_epochs=1)
    assert corpus.decisions.sources[0].readers == 8
    steps = run(config, corpus, ranks=3)
    assert (
        sorted(flat(steps)) == list(range(4000)) and sum(epoch_progress for _, epoch_progress, _ in steps) == ONE_EPOCH
    )
    assert run(config, corpus, 2, steps[40][2]) == steps[41:]

    seen, encode, read = Counter(), corpus.encoder.encode_rows, order.read_chunk
    corpus.encoder.encode_rows = lambda rows, *more: seen.update(rows=len(rows)) or encode(rows, *more)
    monkeypatch.setattr(order, "read_chunk", lambda chunk: seen.update(bytes=chunk.size) or read(chunk))
    stream = Stream(corpus, config.train, lanes_of(1, 4, 8))
    while next(stream).has_more:
        pass
    assert seen["rows"] == pytest.approx(4000 / 4, rel=0.1)
    assert seen["bytes"] == pytest.approx(path.stat().st_size / 4, rel=0.1)


@pytest.mark.parametrize("container", ["jsonl", pytest.param("parquet", marks=pytest.mark.e2e)])
def test_a_corpus_sorted_by_source_comes_out_mixed(container, tmp_path, small_windows):
    config, corpus = corpus_of(
        write(tmp_path, container, documents(range(3000), random.Random(0))), data__max_seq_len=64
    )
    order = flat(run(config, corpus))
    for start in range(0, 3000, 500):
        sources = Counter(name // 1000 for name in order[start : start + 500])
        assert len(sources) == 3 and min(sources.values()) > 90


def test_each_epoch_and_each_seed_has_its_own_order(tmp_path):
    path = write(tmp_path, "jsonl", documents(range(80), random.Random(0)))
    first, second = (
        flat(run(*corpus_of(path, data__packing=False, train__num_train_epochs=2, train__seed=x))) for x in (1, 2)
    )
    assert sorted(first[:80]) == sorted(first[80:]) == list(range(80))
    assert first[:80] != first[80:] and first != second


def test_the_order_is_pinned_since_checkpoints_depend_on_it(tmp_path, small_windows):
    rows = [{"input_ids": [number // 500, number % 500, *[7] * (number * 7 % 23)]} for number in range(2000)]
    path = write(tmp_path, "jsonl", rows)
    steps = run(*corpus_of(path, data__max_seq_len=32, train__global_batch_size=2))
    assert len(steps) == 410
    assert steps[0][0] == [[983, 980, 1829], [225, 1274]]
    assert steps[300][0] == [[1443, 1160, 1567], [780, 420]]


def test_rows_are_full_and_never_too_long(tmp_path):
    config, corpus = corpus_of(
        write(tmp_path, "jsonl", documents(range(3000), random.Random(0), 200)), data__max_seq_len=512
    )
    stream = Stream(corpus, config.train, range(8))
    fills = [sum(map(len, row)) / 512 for _ in range(60) for row in next(stream).rows]
    assert max(fills) <= 1 and sum(fills) / len(fills) > 0.98


def test_mixing_holds_its_shares_cycles_without_replacement_and_resumes(tmp_path):
    rng = random.Random(0)
    paths = [write(tmp_path, "jsonl", documents(range(a, b), rng), f"s{a}") for a, b in [(0, 2000), (2000, 2040)]]
    config, corpus = corpus_of(paths, data__weights=[3, 1], data__max_seq_len=64, train__global_batch_size=4)
    steps = run(config, corpus, limit=120)
    seen = Counter(flat(steps))
    large, small = ([count for name, count in seen.items() if (name >= 2000) == which] for which in (False, True))
    assert sum(small) / seen.total() == pytest.approx(0.25, abs=0.02)
    assert set(large) == {1} and len(small) == 40 and max(small) - min(small) <= 4
    assert run(config, corpus, ranks=3, limit=120) == steps
    assert run(config, corpus, 2, steps[50][2], limit=69) == steps[51:]


def test_split_documents_resume_in_the_middle(tmp_path):
    rows = [{"input_ids": [x for piece in range(5) for x in (number, piece, 7, 7)]} for number in range(6)]
    config, corpus = corpus_of(write(tmp_path, "jsonl", rows), data__max_seq_len=4, train__global_batch_size=2)
    steps = run(config, corpus)
    assert len(set(flat(steps))) == 30 and run(config, corpus, 2, steps[6][2]) == steps[7:]
