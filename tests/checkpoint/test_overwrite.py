"""`overwrite` sets the earlier run aside, and only once the first step has worked."""

import itertools
import json
import os
import re
import shutil
from pathlib import Path

import pytest

from isotrain.checkpoint.store import list_checkpoints
from isotrain.tasks import cli, train_text
from support import column, e2e, flags, metrics
from support.models import differing_files, files_of
from support.ranks import attempt, spawn, train
from support.rl import function, rl_settings

OUT = "train.checkpoint.output_dir"
OVERWRITE = {"train.checkpoint.overwrite": True, "train.tensorboard.enable": True}


@pytest.fixture(scope="module")
def finished(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train(settings | {"train.checkpoint.save_steps": 2, "train.tensorboard.enable": True}, folder)
    return folder


@pytest.fixture
def earlier(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def results(folder):
    return {name: content for name, content in files_of(folder).items() if not name.startswith((".", "wandb"))}


def broken_file(folder):
    (folder / "broken.jsonl").write_text('{"text": "a"}\n{"text": "b",}\n{"text": "c"}\n')
    return folder / "broken.jsonl"


def with_fault(fault, tiny, earlier, folder):
    """Returns the settings that bring a fault about, and words of its message."""
    if fault == "evaluation":
        return {"data.eval_path": broken_file(folder)}, "broken.jsonl, line 2"
    if fault == "first row":
        return {"data.train_path": broken_file(folder)}, "broken.jsonl, line 2"
    if fault == "wandb":
        return {"train.wandb.enable": True, "train.wandb.project": "a/b"}, "wandb could not start"
    if fault == "reward":
        return rl_settings(tiny, folder) | {"rl.rewards": function("too_few")}, "too_few"
    changes = {"train.checkpoint.load_path": earlier / "checkpoints" / "global_step_2", "train.max_steps": 2}
    return changes, "nothing to train"


@pytest.mark.parametrize(
    ("fault", "ranks"), [("evaluation", 1), ("reward", 1), ("no steps left", 1), e2e("first row", 2), e2e("wandb", 2)]
)
def test_a_launch_that_fails_changes_nothing(fault, ranks, settings, tiny, earlier, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    before = results(earlier)
    changes, words = with_fault(fault, tiny, earlier, tmp_path)
    task = "rl" if fault == "reward" else "text"
    attempt(settings | changes | OVERWRITE | {OUT: earlier}, ranks, task=task).assert_refused(words)
    assert results(earlier) == before


def set_aside(folder):
    """Returns the files in the `replaced-*` folders, by the paths that they had."""
    files = {re.subn(r"replaced-[^/]+/", "", name): content for name, content in results(folder).items()}
    return {name: content for (name, is_aside), content in files.items() if is_aside}


def test_a_launch_that_works_has_only_its_own_results_and_loses_no_file(settings, earlier, tmp_path):
    (earlier / "checkpoints").symlink_to((earlier / "checkpoints").rename(tmp_path / "scratch"))
    (earlier / "model/mine.txt").write_text("Mine")
    before, checkpoints = results(earlier), results(tmp_path / "scratch")
    changes = {"train.max_steps": 1, "train.checkpoint.save_steps": 1, "train.profile.enable": True}
    lines = train(settings | OVERWRITE | changes | {"train.profile.start_step": 1}, earlier, 2)
    assert column(lines, "step") == [1] and list(list_checkpoints(tmp_path / "scratch")) == [1]
    assert set_aside(earlier) == before and set_aside(tmp_path / "scratch") == checkpoints
    (events,) = (earlier / "runs").iterdir()
    assert f"runs/{events.name}" not in before and (earlier / "trace.json").exists()
    record = json.loads((earlier / "run.json").read_text())
    assert record["finished"] and record["id"] != json.loads(before["run.json"])["id"]


def test_going_back_to_a_checkpoint_replaces_only_what_came_after_it(settings, earlier):
    first, before = metrics(earlier), results(earlier)
    changes = {"train.checkpoint.load_path": earlier / "checkpoints" / "global_step_2", "train.max_steps": 3}
    lines = train(settings | OVERWRITE | changes | {"train.checkpoint.save_steps": 2}, earlier)
    assert lines[:2] == first[:2] and column(lines, "step") == [1, 2, 3]
    assert list(list_checkpoints(earlier / "checkpoints")) == [2, 3]
    assert (results(earlier) | set_aside(earlier)).items() >= before.items()


def dying_after_renames(argv, renames):
    rename, count = Path.rename, itertools.count(1)

    def rename_and_die(path, target):
        renamed = rename(path, target)
        if next(count) == renames:
            os._exit(9)
        return renamed

    Path.rename = rename_and_die
    train_text.main(argv)


@pytest.mark.parametrize("renames", [e2e(2), 5])  # of the export, two checkpoints, the metrics and TensorBoard's folder
def test_a_kill_while_results_move_loses_none(renames, settings, earlier):
    before, settings = results(earlier), settings | {"train.max_steps": 1}
    assert spawn(1, dying_after_renames, flags(settings | OVERWRITE | {OUT: earlier}), renames).status == 9
    assert {"run.json", "config.yaml"} < set_aside(earlier).keys()
    train(settings | OVERWRITE, earlier)
    assert set_aside(earlier) == before


def test_replaced_checkpoints_export_the_best_step(settings, tmp_path):
    best = {"data.eval_path": settings["data.train_path"], "train.checkpoint.keep_best": "eval_loss"}
    train(settings | best | {"train.max_steps": 2, "train.eval_steps": 1}, tmp_path)
    assert json.loads((tmp_path / "run.json").read_text())["best"]["step"] == 2  # which its own checkpoint can't know
    train(settings | {"train.checkpoint.overwrite": True, "train.max_steps": 1}, tmp_path)
    (checkpoints,) = tmp_path.glob("checkpoints/replaced-*")
    assert cli.main(["export", str(checkpoints), str(tmp_path / "again")]) == 0
    assert not differing_files(tmp_path / checkpoints.name / "model", tmp_path / "again")
