"""Checkpoints of formats 1 and 2 go on with every remaining row once, on either of their orders.

Each fixture in `stored/` is a run of an earlier release on the data below, stopped at step 3, and is never written
again. Its `learned.json` has the rows that the release had trained on.
"""

import itertools
import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from support import ROOT, column, e2e, metrics
from support.recording import learn

STORED = Path(__file__).parent / "stored"


def row(number, padding=0):
    """Its first two tokens name it, and a second row has the same prompt. Every seventh is marked as bad."""
    ids = [number // 2, 400 + number % 2, *[7] * (number * 5 % 23 + 1)]
    labels = [-100, *ids[1:]]
    return {"input_ids": [9, *ids], "labels": [-100, *labels], "label": number % 7 > 0, "padding": "x" * padding}


def name(ids):
    return 2 * ids[1] + ids[2] - 400


def write_rows(path, numbers, padding=0, encoding="utf-8"):
    with open(path, "w", encoding=encoding, newline="") as file:
        file.writelines(json.dumps(row(number, padding)) + "\n" for number in numbers)
    return path


def one_file(folder):
    return [write_rows(folder / "rows.jsonl", range(400))]


def large_file(folder):
    return [write_rows(folder / "rows.jsonl", range(400), padding=350_000)]


def sequential_files(folder):
    """UTF-16 is read from the top as gzip is, and its bytes depend on no library."""
    return [write_rows(folder / f"{x}.jsonl", range(x, 400, 8), 200_000, "utf-16") for x in range(8)]


def two_files(folder):
    return [write_rows(folder / f"{x}.jsonl", range(x, x + 200)) for x in (0, 200)]


# The data, and the readers that the run had for each source.
CASES = {
    "format_1_order_1": (large_file, [2]),
    "format_2_order_1": (one_file, [1]),
    "many_readers": (sequential_files, [8]),
    "held_out": (one_file, [1]),
    "mix_by_rows": (two_files, [1, 1]),
    "mix_by_tokens": (two_files, [1, 1]),
}
GOOD = {number for number in range(400) if number % 7}


@pytest.fixture
def stored(request, tmp_path, monkeypatch):
    """Returns the copied run, its recipe, the settings that point at the data, and the rows that it has learned."""
    monkeypatch.chdir(ROOT)
    case = request.node.callspec.params["case"]
    run = shutil.copytree(STORED / case, tmp_path / "run")
    settings = {"data.train_path": CASES[case][0](tmp_path), "train.time_limit_minutes": None}
    return run, [str(STORED / case / "config.yaml")], settings, json.loads((run / "learned.json").read_text())


@pytest.mark.parametrize("case", CASES)
def test_every_remaining_row_is_trained_once_and_the_schedule_goes_on(case, stored):
    run, recipe, settings, before = stored
    after = []
    if case in ("format_1_order_1", "mix_by_tokens"):  # these go through a checkpoint of today's format as well
        after += [name(ids) for ids in learn(settings | {"train.time_limit_minutes": 1e-9}, run, 2, recipe)]
    after += [name(ids) for ids in learn(settings, run, 1, recipe)]

    lines = metrics(run)
    assert lines[:3] == metrics(STORED / case) and column(lines, "step") == list(range(1, len(lines) + 1))
    assert column(lines, "epoch") == sorted(column(lines, "epoch")) and lines[-1]["epoch"] == pytest.approx(1, abs=0.07)
    assert all(abs(line["lr"] - earlier["lr"]) < 0.0015 for earlier, line in itertools.pairwise(lines[2:]))
    state = json.loads((run / f"checkpoints/global_step_{len(lines)}/state.json").read_text())
    assert [source["readers"] for source in state["state"]["decisions"]["sources"]] == CASES[case][1]

    expected = GOOD - set(before)
    if case == "held_out":
        expected -= set(json.loads((run / "held_out.json").read_text()))
    if case.startswith("mix"):  # its epoch ends by the bytes read, so only the order within a source is fixed
        for source in (range(200), range(200, 400)):
            seen = Counter(number for number in before + after if number in source)
            assert len(seen) > 150 and sum(seen.values()) - len(seen) <= max(column(lines, "samples"))
    else:
        assert sorted(after) == sorted(expected)


@pytest.mark.parametrize("case", ["format_2_order_1", "mix_by_tokens", e2e("many_readers"), e2e("held_out")])
def test_another_batch_goes_on_with_the_rows_that_are_left(case, stored, tmp_path):
    run, recipe, settings, before = stored
    settings |= {"train.checkpoint.load_path": run / "checkpoints/global_step_3", "train.checkpoint.reset_data": True}
    settings |= {"train.global_batch_size": 6, "train.max_steps": 9}
    if case.startswith("mix"):
        settings |= {"data.train_path": settings["data.train_path"][1:], "data.weights": None}
        settings["train.max_steps"] = 7
    after = [name(ids) for ids in learn(settings, tmp_path / "next", 1, recipe)]
    assert len(after) == len(set(after) - set(before)) > 60
