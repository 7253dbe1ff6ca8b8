"""Data that changes under a run, and files that are far larger than they look."""

import os
import random
import resource

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from isotrain.common.errors import UserError
from isotrain.data.stream import Stream
from isotrain.tasks import cli
from support import SAMPLE, metrics, quick_only, write_jsonl
from support.data import CONTAINERS, corpus_of, write
from support.ranks import attempt, spawn, start, train
from support.reference import base_settings
from support.streams import documents, run


@pytest.mark.parametrize(
    ("change", "container"),
    [*(("cut", x) for x in CONTAINERS), *(("removed", x) for x in ("jsonl", "json.gz", "parquet", "file.arrow"))],
)
def test_a_file_that_is_cut_or_removed_while_it_is_read_is_named(change, container, tmp_path, small_windows):
    path = write(tmp_path, container, documents(range(600), random.Random(0)))
    config, corpus = corpus_of(path, data__max_seq_len=48, train__global_batch_size=1, train__num_train_epochs=2)
    stream = Stream(corpus, config.train, range(1))
    next(stream)
    if change == "cut":
        os.truncate(path, path.stat().st_size // 2)
    else:
        path.unlink()
    with pytest.raises(UserError, match=path.name):
        while next(stream).has_more:
            pass


@pytest.mark.e2e
def test_a_run_whose_file_is_cut_saves_and_goes_on_once_it_is_back(tiny, tmp_path):
    rng = random.Random(0)
    path = write_jsonl(tmp_path / "rows.jsonl", [row | {"id": "x" * 500_000} for row in documents(range(140), rng)])
    content, folder = path.read_bytes(), tmp_path / "run"
    settings = base_settings(tiny, path, train__max_steps=10_000, train__checkpoint__output_dir=folder)
    settings["train.checkpoint.save_steps"] = 10_000
    job = start(settings, ranks=2)
    job.wait_for(lambda: (folder / "metrics.jsonl").exists() and (folder / "metrics.jsonl").stat().st_size)
    os.truncate(path, len(content) // 2)
    job.wait().assert_refused(path, "changed size")
    last_step = metrics(folder)[-1]["step"]
    assert (folder / "checkpoints" / f"global_step_{last_step}").is_dir()
    path.write_bytes(content)
    assert train(settings | {"train.max_steps": last_step + 1}, folder)[-1]["step"] == last_step + 1


def reorder_the_middle(path):
    """Leaves the size and both ends as they are, which is all that start-up looks at."""
    lines = path.read_bytes().splitlines(keepends=True)
    third = len(lines) // 3
    path.write_bytes(b"".join([*lines[:third], *reversed(lines[third:-third]), *lines[-third:]]))


@pytest.mark.parametrize("has_checksums", [True, False])
def test_rows_that_were_reordered_are_noticed_on_resuming(has_checksums, tmp_path):
    """Without checksums, as in format 1, it shows when a piece of a long document is missing."""
    path = write(tmp_path, "jsonl", documents(range(900), random.Random(0), longest=300))
    state = run(*corpus_of(path, data__max_seq_len=48), limit=3)[-1][2]
    if not has_checksums:
        state = [{key: value for key, value in lane.items() if key != "checksum"} for lane in state]
    assert run(*corpus_of(path, data__max_seq_len=48), state=state, limit=1)
    reorder_the_middle(path)
    with pytest.raises(UserError, match="changed or reordered"):
        run(*corpus_of(path, data__max_seq_len=48), state=state, limit=1)


def test_a_run_whose_file_was_reordered_keeps_its_checkpoint_and_says_what_to_do(tiny, tmp_path):
    path = write(tmp_path, "jsonl", documents(range(6000), random.Random(0)))
    settings = base_settings(tiny, path, train__max_steps=2, train__checkpoint__save_steps=2)
    lines = train(settings, tmp_path / "run")
    reorder_the_middle(path)
    longer = settings | {"train.max_steps": 4, "train.checkpoint.output_dir": tmp_path / "run"}
    attempt(longer, 2).assert_refused("the files of data.train_path", "reset_data")
    assert metrics(tmp_path / "run") == lines
    saved = {"train.checkpoint.load_path": tmp_path / "run" / "checkpoints" / "global_step_2"}
    assert train(longer | saved | {"train.checkpoint.reset_data": True}, tmp_path / "next")[-1]["step"] == 4


def _one_text_many_times(path):
    column = pa.DictionaryArray.from_arrays(pa.array([0] * 200, pa.int32()), pa.array(["a " * (20 << 20)]))
    pq.write_table(pa.table({"text": column}), path, compression="zstd", store_schema=False, write_statistics=False)


def _one_huge_text(path):
    table = pa.table({"text": ["a" * (300 << 20)]})
    pq.write_table(table, path, compression="zstd", use_dictionary=False, write_statistics=False)


def _one_huge_list(path):
    ids = pa.ListArray.from_arrays([0, 1 << 26], pa.repeat(pa.scalar(5, pa.int8()), 1 << 26))
    pq.write_table(pa.table({"input_ids": ids}), path, compression="zstd")


BOMBS = {"repeated": _one_text_many_times, "text": _one_huge_text, "list": _one_huge_list}


def inspect_and_measure(path):
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    status = cli.main(["inspect", f"--model.config_path={SAMPLE}", f"--data.train_path={path}"])
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 600 << 10
    raise SystemExit(status)


@pytest.mark.parametrize("kind", quick_only(["repeated"], among=BOMBS))
def test_a_small_parquet_file_that_expands_to_gigabytes_is_refused_in_little_memory(kind, tmp_path):
    BOMBS[kind](tmp_path / "rows.parquet")
    assert (tmp_path / "rows.parquet").stat().st_size < 100_000
    spawn(1, inspect_and_measure, tmp_path / "rows.parquet").assert_refused("rows.parquet", "MiB")
