"""`isotrain inspect --steps`, and `--limit` with a large batch."""

import json
import random
import re

import pytest

from isotrain.data.edges.corpus import Corpus
from isotrain.tasks import cli
from support import SAMPLE, column, flags
from support.data import write
from support.ranks import train
from support.reference import base_settings
from support.streams import documents


@pytest.fixture
def settings(tmp_path):
    rng = random.Random(0)
    for shard in range(4):
        write(tmp_path / "data", "jsonl", documents(range(shard * 50, shard * 50 + 50), rng), f"s{shard}")
    return {"model.config_path": SAMPLE, "data.train_path": tmp_path / "data", "data.max_seq_len": 64}


def inspect(capsys, settings, *options):
    assert cli.main(["inspect", *flags(settings), *options]) == 0
    return capsys.readouterr().out


def test_one_rank_has_the_steps_of_a_real_run(settings, tiny, tmp_path, capsys):
    settings = base_settings(tiny, settings["data.train_path"], train__global_batch_size=16)
    lines = [json.loads(line) for line in inspect(capsys, settings, "--steps=100", "--json").splitlines()]
    trained = train(settings, tmp_path / "run")
    assert [list(line) for line in lines] == [["step", "rows", "tokens", "files"]] * len(trained)
    assert column(lines, "step") == column(trained, "step") and column(lines, "tokens") == column(trained, "tokens")
    assert (lines[0]["rows"], lines[0]["files"]) == (16, 4)


@pytest.mark.parametrize(("ranks", "ulysses_size", "rows"), [(4, 1, 2), (4, 2, 4), (1024, 1, 1)])
def test_the_first_rank_has_its_share(ranks, ulysses_size, rows, settings, capsys):
    settings["train.accelerator.ulysses_size"] = ulysses_size
    output = inspect(capsys, settings, "--steps=3", f"--ranks={ranks}", "--json")
    assert [json.loads(line)["rows"] for line in output.splitlines()] == [rows] * 3


@pytest.mark.parametrize("ranks", [1, 4])
def test_the_report_says_that_every_rank_reads_all_of_a_small_data_set(ranks, settings, capsys):
    output = inspect(capsys, settings, "--steps=100", f"--ranks={ranks}")
    assert float(re.search(r"read +([\d.]+) bytes", output)[1]) == pytest.approx(ranks, rel=0.01)
    assert all(words in output for words in ("its data ends", "CPU time", "memory", "4 of 4 in all"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--ranks=2"], "needs --steps"),
        (["--steps=2", "--limit=2"], "only one"),
        (["--steps=2", "--ranks=3", "--train.accelerator.ulysses_size=2"], "multiple of"),
    ],
)
def test_options_that_do_not_go_together(options, words, settings, capsys):
    assert cli.main(["inspect", *flags(settings), *options]) == 2
    assert words in capsys.readouterr().err


def test_a_small_limit_tokenises_few_rows_at_any_batch_size(settings, tmp_path, capsys, monkeypatch):
    settings["data.train_path"] = write(tmp_path, "jsonl", documents(range(20_000), random.Random(0)))
    encoded, encode = [], Corpus.encode
    monkeypatch.setattr(Corpus, "encode", lambda *arguments: encoded.extend(arguments[1]) or encode(*arguments))
    output = inspect(capsys, settings | {"train.global_batch_size": 1024}, "--limit=1")
    assert len(encoded) < 300
    assert re.search(r"steps per epoch +about [5-8] of 1024 rows", output), output  # they hold 5.2 steps' tokens
