"""With `overwrite`, a launch that fails before its first step is done leaves the earlier run as it was."""

import json
import shutil

import pytest

from isotrain.checkpoint.store import list_checkpoints
from support import ROOT, column, e2e, metrics, quick_only, write_jsonl
from support.models import files_of
from support.ranks import attempt, train
from support.rl import function, rl_settings

OUT = "train.checkpoint.output_dir"
OVERWRITE = {"train.checkpoint.overwrite": True, "train.tensorboard.enable": True}
FAULTS = ["evaluation", "first row", "nothing to learn", "template", "weights", "wandb", "reward", "no steps left"]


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
    if fault == "nothing to learn":
        rows = [{"input_ids": [5, 6], "labels": [-100, -100]}]
        return {"data.train_path": write_jsonl(folder / "rows.jsonl", rows)}, "nothing to learn"
    if fault == "template":
        (folder / "broken.jinja").write_text("{% for %}")
        chats = ROOT / "configs" / "sample" / "train.jsonl"
        return {"data.train_path": chats, "data.chat_template": folder / "broken.jinja"}, "template"
    if fault == "weights":
        return {"model.model_config.intermediate_size": 40}, "proj"
    if fault == "wandb":
        return {"train.wandb.enable": True, "train.wandb.project": "a/b"}, "wandb could not start"
    if fault == "reward":
        return rl_settings(tiny, folder) | {"rl.rewards": function("too_few")}, "too_few"
    changes = {"train.checkpoint.load_path": earlier / "checkpoints" / "global_step_2", "train.max_steps": 2}
    return changes, "nothing to train"


@pytest.mark.parametrize("ranks", [1, e2e(2)])
@pytest.mark.parametrize("fault", quick_only(["evaluation", "first row", "reward", "no steps left"], among=FAULTS))
def test_a_launch_that_fails_deletes_nothing(fault, ranks, settings, tiny, earlier, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    before = results(earlier)
    changes, words = with_fault(fault, tiny, earlier, tmp_path)
    task = "rl" if fault == "reward" else "text"
    attempt(settings | changes | OVERWRITE | {OUT: earlier}, ranks, task=task).assert_refused(words)
    assert results(earlier) == before


@pytest.mark.parametrize("ranks", [1, e2e(2)])
def test_a_launch_that_works_leaves_only_its_own_results(ranks, settings, earlier):
    before = results(earlier)
    changes = {"train.max_steps": 1, "train.checkpoint.save_steps": 1, "train.profile.enable": ranks > 1}
    lines = train(settings | OVERWRITE | changes | {"train.profile.start_step": 1}, earlier, ranks)
    assert column(lines, "step") == [1] and list(list_checkpoints(earlier / "checkpoints")) == [1]
    (events,) = (earlier / "runs").iterdir()
    assert f"runs/{events.name}" not in before and (earlier / "trace.json").exists() == (ranks > 1)
    record = json.loads((earlier / "run.json").read_text())
    assert record["finished"] and record["id"] != json.loads(before["run.json"])["id"]


def test_going_back_to_a_checkpoint_replaces_only_what_came_after_it(settings, earlier):
    first = metrics(earlier)
    changes = {"train.checkpoint.load_path": earlier / "checkpoints" / "global_step_2", "train.max_steps": 3}
    lines = train(settings | OVERWRITE | changes | {"train.checkpoint.save_steps": 2}, earlier)
    assert lines[:2] == first[:2] and column(lines, "step") == [1, 2, 3]
    assert list(list_checkpoints(earlier / "checkpoints")) == [2, 3]
