"""The limits of a run, anneals and short runs, against rates that are worked out by hand."""

import itertools
import json
import shutil

import pytest
import torch
import transformers

from isotrain.configs.schema import OptimizerConfig
from isotrain.training.schedule import learning_rate
from support import ROOT, SAMPLE, column, e2e, metrics, real_data
from support.ranks import attempt, train
from support.reference import LR

OUT, LOAD = "train.checkpoint.output_dir", "train.checkpoint.load_path"
STYLE, RESET = "train.optimizer.lr_decay_style", "train.checkpoint.reset_schedule"
ONE_STEP = {"train.time_limit_minutes": 1e-9}


@pytest.fixture(scope="module")
def settings(settings):
    return settings | {"train.micro_batch_size": 4}


def run(settings, folder, **options):
    outcome = attempt(settings | {OUT: folder}, **options)
    assert outcome.status == 0, outcome.output
    return metrics(folder), outcome.output


@pytest.fixture(scope="module")
def stable(settings, tmp_path_factory):
    """Four steps at a constant rate, and what it takes to go on from them."""
    folder = tmp_path_factory.mktemp("stable")
    recipe = settings | {STYLE: "constant", "train.checkpoint.save_steps": 100}
    lines = train(recipe, folder)
    return lines, recipe | {LOAD: folder / "checkpoints" / "global_step_4", STYLE: "linear"}


@pytest.mark.parametrize(("ratio", "steps"), [(0.5, 20), (1.0, 40), (0.0, 0)])
def test_wsd_decays_over_its_share(ratio, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    extra = {"num_decay_steps": steps, "decay_type": "linear"}
    (theirs,) = transformers.get_scheduler("warmup_stable_decay", optimizer, 10, 50, extra).lr_lambdas
    config = OptimizerConfig(lr=1.0, lr_decay_style="wsd", lr_decay_ratio=ratio, lr_warmup_steps=10)
    assert [learning_rate(config, step, step / 50) for step in range(50)] == pytest.approx(list(map(theirs, range(50))))


def test_a_token_budget_ends_the_run_past_an_epoch_drives_the_schedule_and_can_be_raised(settings, tmp_path):
    budget = settings | {"train.max_steps": None, "train.max_tokens": "1.6e3", STYLE: "linear"}
    budget |= {"train.checkpoint.save_steps": 100}
    train(budget | ONE_STEP, tmp_path)
    lines, output = run(budget, tmp_path)
    totals = list(itertools.accumulate(column(lines, "tokens")))
    assert column(lines, "total_tokens") == totals and totals[-2] < 1600 <= totals[-1] and lines[-1]["epoch"] > 1
    assert column(lines, "lr") == pytest.approx([LR * (1 - before / 1600) for before in [0, *totals[:-1]]])
    assert "jumps" not in output

    longer, output = run(budget | {"train.max_tokens": 2200}, tmp_path)
    assert longer[-2]["total_tokens"] < 2200 <= longer[-1]["total_tokens"] and "jumps from 0 to" in output


@pytest.mark.e2e
def test_a_token_budget_also_ends_whole_epochs(settings, tmp_path):
    lines = train(settings | {"train.max_steps": None, "train.num_train_epochs": 3, "train.max_tokens": 300}, tmp_path)
    assert lines[-2]["total_tokens"] < 300 <= lines[-1]["total_tokens"]


@pytest.mark.e2e
def test_a_token_budget_ends_rl(tmp_path):
    budget = {"train.max_steps": None, "train.max_tokens": 1000}
    lines = train(budget, tmp_path, task="rl", recipe=[str(ROOT / "tests/regression/cases/grpo.yaml")])
    assert lines[-2]["total_tokens"] < 1000 <= lines[-1]["total_tokens"] == sum(column(lines, "tokens"))


@pytest.mark.parametrize("has_metrics", [True, e2e(False)])
def test_the_tokens_of_a_format_1_checkpoint_are_recovered_or_estimated(has_metrics, tmp_path):
    fixture = ROOT / "tests" / "checkpoint" / "format_1"
    shutil.copytree(fixture, tmp_path / "old")
    saved = tmp_path / "old" / "checkpoints" / "global_step_3"
    before = sum(column(metrics(fixture), "tokens"))
    if has_metrics:  # which run ahead of the checkpoint, as after a crash
        shutil.copy(fixture / "expected.jsonl", tmp_path / "old" / "metrics.jsonl")
    else:
        (tmp_path / "old" / "metrics.jsonl").unlink()
        recipe = json.loads((saved / "state.json").read_text())["recipe"]
        before = 3 * recipe["train.global_batch_size"] * recipe["data.max_seq_len"]
    paths = {"model.config_path": fixture / "source", "data.train_path": fixture / "source" / "train.jsonl"}
    (line,), output = run(paths | ONE_STEP | {LOAD: saved}, tmp_path / "new", recipe=[str(fixture / "config.yaml")])
    assert line["total_tokens"] == before + line["tokens"]
    assert ("from an estimate" in output) != has_metrics and "jumps" not in output


def test_an_anneal_spans_the_rest_of_the_run_also_when_it_is_requeued(stable, tmp_path):
    anneal = stable[1] | {RESET: True, "train.max_steps": 8}
    first, output = run(anneal | ONE_STEP, tmp_path)
    lines, later_output = run(anneal, tmp_path)
    assert len(first) == 1 and column(lines, "step") == [5, 6, 7, 8]
    assert column(lines, "lr") == pytest.approx([LR, 0.75 * LR, 0.5 * LR, 0.25 * LR])
    assert "jumps" not in output + later_output


@pytest.mark.parametrize("limit", ["tokens", e2e("epochs"), e2e("epochs of new data")])
def test_an_anneal_by_tokens_or_epochs(limit, stable, tmp_path):
    last = stable[0][-1]
    anneal = stable[1] | {RESET: True, "train.max_steps": None, "train.checkpoint.reset_data": limit != "epochs"}
    if limit == "tokens":
        name, start, end = "total_tokens", last["total_tokens"], last["total_tokens"] + 700
        anneal |= {"train.max_tokens": end}
    else:
        name, start, end = "epoch", last["epoch"] if limit == "epochs" else 0, 2
        anneal |= {"train.num_train_epochs": end}
    lines = train(anneal, tmp_path)
    assert lines[0]["total_tokens"] == last["total_tokens"] + lines[0]["tokens"] and len(lines) > 2
    befores = [start, *column(lines, name)[:-1]]
    assert column(lines, "lr") == pytest.approx([LR * (end - before) / (end - start) for before in befores])


def test_a_jump_is_announced_and_a_late_reset_is_not_passed_over(stable, tmp_path):
    recipe = stable[1] | {"train.max_steps": 8}
    lines, output = run(recipe | ONE_STEP, tmp_path)
    assert lines[0]["lr"] == pytest.approx(LR / 2)
    assert "jumps from 0.002 to 0.001 after step 4" in output
    attempt(recipe | {OUT: tmp_path, RESET: True}).assert_refused("reset_schedule: false -> true", "global_step_5")
    attempt(recipe | {OUT: tmp_path, RESET: True, LOAD: "auto"}).assert_refused("reset_schedule needs")


@pytest.mark.e2e
def test_a_reset_schedule_warms_up_again(stable, tmp_path):
    recipe = stable[1] | {RESET: True, "train.max_steps": 8, "train.optimizer.lr_warmup_steps": 2}
    lines, output = run(recipe, tmp_path)
    assert column(lines, "lr") == pytest.approx([0, LR / 2, LR, LR / 2]) and "jumps from 0.002 to 0 " in output


@pytest.mark.parametrize(
    ("changes", "first_rate"),
    [
        ({"train.optimizer.lr_warmup_ratio": 0.03}, LR),
        ({"train.optimizer.lr_warmup_steps": 4}, LR / 4),
        ({"train.optimizer.lr_warmup_ratio": 0.03, "train.max_steps": 4}, 0),
        e2e({"train.optimizer.lr_warmup_ratio": 0.03, "train.max_steps": 99, "train.num_train_epochs": 1}, 0),
        ({"train.optimizer.lr_warmup_ratio": 0.03, "train.num_train_epochs": 5}, 0),
    ],
)
def test_only_a_large_step_of_a_run_in_epochs_skips_the_rate_of_zero(changes, first_rate, settings, tmp_path):
    (line,), _ = run(settings | {"train.max_steps": None} | changes | ONE_STEP, tmp_path)
    assert line["lr"] == pytest.approx(first_rate)


@pytest.mark.e2e
def test_a_small_real_set_wastes_no_step(tmp_path):
    recipe = {
        "model.config_path": SAMPLE,
        "model.model_config.max_position_embeddings": 2048,
        "data.train_path": real_data("alpaca_en.json"),
        "train.global_batch_size": 64,
        "train.optimizer.lr_warmup_ratio": 0.03,
    }
    lines, _ = run(recipe, tmp_path)
    assert len(lines) < 10 and min(column(lines, "lr")) > 0
