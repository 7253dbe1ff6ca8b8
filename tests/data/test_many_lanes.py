"""The stream with many files, lanes and ranks: what a rank reads, how files mix, and how an epoch ends."""

import gzip
import json
import math
import random
from collections import Counter

import pytest

from isotrain.data.files.storage import File
from isotrain.data.order import ONE_EPOCH
from isotrain.data.stream import Stream, lanes_of
from support import assert_same_curve, column, quick_only, write_jsonl
from support.data import corpus_of, write
from support.hub import MockHub
from support.ranks import train
from support.reference import base_settings
from support.streams import documents, flat, run


def write_shards(folder, container, files, rows_each, rng, longest=30):
    for shard in range(files):
        numbers = range(shard * rows_each, (shard + 1) * rows_each)
        write(folder, container, documents(numbers, rng, longest), f"s{shard:03}")
    return folder


def write_noisy_gzip(folder, files, rows_each):
    """Shards whose rows compress badly, so that they are far larger than what is read ahead."""
    rng = random.Random(0)
    folder.mkdir()
    for shard in range(files):
        rows = documents(range(shard * rows_each, (shard + 1) * rows_each), rng)
        lines = [json.dumps(row | {"id": rng.randbytes(1000).hex()}) + "\n" for row in rows]
        (folder / f"s{shard:03}.json.gz").write_bytes(gzip.compress("".join(lines).encode(), 1))
    return folder


@pytest.fixture
def reads(monkeypatch):
    """The bytes that have been read of each file."""
    counts, read = Counter(), File.read

    def counting_read(file, start, stop):
        counts[file] += stop - start
        return read(file, start, stop)

    monkeypatch.setattr(File, "read", counting_read)
    return counts


@pytest.mark.parametrize("seed", quick_only(range(3), among=range(16)))
def test_the_same_batches_on_any_ranks_and_after_any_step(seed, tmp_path, small_windows, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr("isotrain.data.order._FEW_LANES", 4)
    monkeypatch.setattr("isotrain.data.order._MAX_QUEUED_BYTES", rng.choice([0, 1 << 20]))  # lanes that lag read again
    files, rows_each, epochs = rng.choice([2, 7, 12]), rng.choice([15, 40]), rng.randint(1, 2)
    write_shards(tmp_path, rng.choice(["json.gz", "parquet", "file.arrow", "jsonl"]), files, rows_each, rng)
    book = [{"input_ids": [x for piece in range(40) for x in (100, piece, *[7] * 46)]}]  # its pieces are 50,000 and up
    write(tmp_path, "json.gz", book, "book")
    config, corpus = corpus_of(
        tmp_path,
        data__max_seq_len=48,
        train__global_batch_size=rng.choice([5, 12, 33]),
        train__num_train_epochs=epochs,
    )
    steps = run(config, corpus)
    assert Counter(flat(steps)) == dict.fromkeys([*range(files * rows_each), *range(50_000, 50_040)], epochs)
    assert sum(epoch_progress for _, epoch_progress, _ in steps) == epochs * ONE_EPOCH
    assert run(config, corpus, ranks=rng.choice([2, 3, 7])) == steps
    for stop in rng.sample(range(len(steps) - 1), min(len(steps) - 1, 3 if seed < 3 else 40)):
        assert run(config, corpus, rng.randint(1, 3), steps[stop][2], limit=4) == steps[stop + 1 : stop + 5]


def test_the_order_of_many_readers_is_pinned_since_checkpoints_depend_on_it(tmp_path, small_windows):
    for shard in range(6):  # UTF-16 is read from the top as gzip is, and its bytes depend on no library
        numbers = range(shard * 300, shard * 300 + 300)
        rows = [{"input_ids": [number // 500, number % 500, *[7] * (number * 7 % 23)]} for number in numbers]
        write(tmp_path, "utf16.jsonl", rows, f"s{shard}")
    steps = run(*corpus_of(tmp_path, data__max_seq_len=32, train__global_batch_size=4))
    assert len(steps) == 184
    assert steps[0][0] == [[301, 25], [907, 0, 910, 930], [1209, 1210], [1508, 1509]]
    assert steps[150][0] == [[521, 245, 552], [1133, 1171], [1424, 1445], [1734, 1743]]
    assert steps[-2][0] == [[592, 287, 596], [1181, 1187, 1190, 299], [1493, 1489], [885, 1782, 1795]]


@pytest.mark.parametrize(("files", "most"), [(8, 1.1), (4, 2.2), (3, 3)])
def test_a_rank_reads_little_more_than_it_trains_on(files, most, tmp_path, small_windows, reads):
    """An eighth of the data is this rank's. It can't do with less than one whole file."""
    folder = write_noisy_gzip(tmp_path / "data", files, 300)
    config, corpus = corpus_of(folder, data__max_seq_len=48, train__global_batch_size=16)
    reads.clear()
    stream = Stream(corpus, config.train, lanes_of(0, 8, 16))
    while next(stream).has_more:
        pass
    assert reads.total() < most * corpus.sources[0].size / 8


def test_resuming_reads_each_open_file_once(tmp_path, small_windows, reads):
    config, corpus = corpus_of(write_noisy_gzip(tmp_path / "data", 2, 1000), data__max_seq_len=48)
    steps = run(config, corpus)
    reads.clear()
    next(Stream(corpus, config.train, range(8), steps[-5][2]))
    assert len(reads) == 2 and all(0.9 * file.size < size <= file.size for file, size in reads.items())


@pytest.mark.parametrize(("lanes", "least"), [(64, 48), (8, 8)])
def test_a_step_draws_on_many_gzip_files(lanes, least, tmp_path, small_windows):
    write_shards(tmp_path, "json.gz", 60, 80, random.Random(0))
    steps = run(*corpus_of(tmp_path, data__max_seq_len=128, train__global_batch_size=lanes), limit=5)
    for rows, _, _ in steps:
        assert len({name // 80 for row in rows for name in row}) >= least


def test_a_tiny_source_in_a_mix_is_read_once(tmp_path, reads):
    rng = random.Random(0)
    paths = [write(tmp_path, "jsonl", documents(range(a, b), rng), f"s{a}") for a, b in [(0, 3000), (3000, 3020)]]
    config, corpus = corpus_of(paths, data__weights=[1, 1], data__max_seq_len=64, train__global_batch_size=64)
    reads.clear()
    stream = Stream(corpus, config.train, lanes_of(1, 8, 64))
    assert sum(item.source for _ in range(20) for item in next(stream).taken) > 200
    assert {file.name: size / file.size for file, size in reads.items()}[paths[1].name] == 1


@pytest.mark.parametrize("container", ["json.gz", "jsonl", "parquet"])
def test_the_hub_serves_little_more_than_its_files_hold(container, tmp_path):
    rng = random.Random(0)
    for shard in range(3):
        write(tmp_path / "set", container, [{"text": rng.randbytes(300).hex()} for _ in range(300)], f"s{shard}")
    with MockHub(tmp_path / "cache") as hub:
        hub.push("datasets/owner/set", tmp_path / "set")
        config, corpus = corpus_of("hf://datasets/owner/set", data__max_seq_len=1024)
        assert len(flat(run(config, corpus))) == 900
    assert hub.bytes_served < 1.3 * sum(path.stat().st_size for path in (tmp_path / "set").iterdir())


def test_small_row_groups_are_joined_for_many_lanes_only(tmp_path, small_windows):
    write_shards(tmp_path, "parquet", 3, 3000, random.Random(0))
    few, many = (corpus_of(tmp_path, train__global_batch_size=lanes)[1].sources[0] for lanes in (64, 65))
    assert len(few.sizes) == 3000 > 2 * len(many.sizes) and few.fingerprint == many.fingerprint
    assert [(str(record), record.decode()) for record in list(many.records())[::97]] == [
        (str(record), record.decode()) for record in list(few.records())[::97]
    ]


def with_books(count, rng):
    books = [{"input_ids": [rng.randrange(3, 500) for _ in range(length)]} for length in (1500, 2500)]
    return documents(range(count), rng) + books


def test_an_epoch_takes_few_more_steps_than_hold_its_tokens(tmp_path):
    rows = with_books(3000, random.Random(0))
    needed = math.ceil(sum(len(row["input_ids"]) for row in rows) / 32 / 128)
    path = write(tmp_path, "jsonl", rows)
    steps = run(*corpus_of(path, data__max_seq_len=128, train__global_batch_size=32))
    assert len(steps) <= needed + 1 and set(flat(steps)) >= set(range(3000))


@pytest.mark.parametrize("packing", quick_only([True], among=[True, False]))
def test_real_ranks_top_up_the_last_steps_alike_and_resume_among_them(packing, tiny, tmp_path):
    rows = with_books(20, random.Random(0))
    settings = base_settings(
        tiny,
        write_jsonl(tmp_path / "rows.jsonl", rows),
        data__packing=packing,
        train__global_batch_size=8,
        train__checkpoint__save_steps=4,
        train__checkpoint__keep_last=5,
    )
    one = train(settings, tmp_path / "one")
    assert sum(column(one, "tokens")) == sum(len(row["input_ids"]) for row in rows) and len(one) <= 11
    saved = tmp_path / "one" / "checkpoints" / "global_step_4"
    resumed = train(settings | {"train.checkpoint.load_path": saved}, tmp_path / "three", 3)
    assert_same_curve(resumed[4 - len(one) :], one[4:], names=("step", "loss", "tokens", "lr"))
