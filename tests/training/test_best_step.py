"""`keep_best` and early stopping, on a run that is made to overfit."""

import json
import random
import shutil

import pytest
import torch

from isotrain.checkpoint.store import list_checkpoints
from isotrain.common.errors import UserError
from isotrain.configs.schema import parse_goal
from isotrain.tasks import cli
from support import assert_same_curve, column, e2e, metrics, write_jsonl
from support.models import differing_files, load_plain
from support.ranks import attempt, start, train
from support.reference import base_settings, loss_sum

OUT = "train.checkpoint.output_dir"
PATIENCE = "train.early_stopping_patience"
STEPS = 30


def random_rows(count, seed):
    """Only a few tokens occur, which is all that can be learned of them. The rest is memorising."""
    rng = random.Random(seed)
    rows = [[rng.randrange(3, 35) for _ in range(16)] for _ in range(count)]
    return [{"input_ids": ids, "labels": ids} for ids in rows]


HELD = random_rows(16, seed=1)


@pytest.fixture(scope="module")
def overfits(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("overfits")
    return base_settings(
        tiny,
        write_jsonl(folder / "train.jsonl", random_rows(16, seed=0)),
        data__eval_path=write_jsonl(folder / "held.jsonl", HELD),
        train__max_steps=STEPS,
        train__micro_batch_size=4,
        train__eval_steps=2,
        train__eval_at_start=True,
        train__optimizer__lr=2e-2,
        train__optimizer__lr_decay_style="constant",
        train__checkpoint__save_steps=3,
        train__checkpoint__keep_last=1,
        train__checkpoint__keep_best="eval_loss",
    )


@pytest.fixture(scope="module")
def unbroken(overfits, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(overfits, folder)
    return folder


def evaluations(run):
    return [line for line in metrics(run) if "eval_loss" in line]


def best_of(run):
    return min(evaluations(run), key=lambda line: line["eval_loss"])


@torch.no_grad()
def loss_in_transformers(folder):
    model = load_plain(folder)
    sums, counts = zip(*(loss_sum(model, row) for row in HELD), strict=True)
    return float(sum(sums) / sum(counts))


def test_the_best_step_is_kept_and_exported(unbroken, tmp_path):
    best, last = best_of(unbroken), metrics(unbroken)[-1]
    assert 0 < best["step"] <= STEPS - 12 and last["eval_loss"] > 1.05 * best["eval_loss"]
    assert loss_in_transformers(unbroken / "model") == pytest.approx(best["eval_loss"], rel=1e-5)
    assert list(list_checkpoints(unbroken / "checkpoints")) == [best["step"], STEPS]
    record = json.loads((unbroken / "run.json").read_text())
    assert record["best"] == {"metric": "eval_loss", "value": best["eval_loss"], "step": best["step"]}

    assert cli.main(["export", str(unbroken), str(tmp_path / "best")]) == 0
    assert not differing_files(unbroken / "model", tmp_path / "best")
    assert cli.main(["export", str(unbroken / f"checkpoints/global_step_{STEPS}"), str(tmp_path / "last")]) == 0
    assert loss_in_transformers(tmp_path / "last") == pytest.approx(last["eval_loss"], rel=1e-5)


@pytest.mark.parametrize(("first_ranks", "later_ranks", "after_best"), [(1, 2, 3), e2e(2, 1, -2), e2e(1, 1, 0)])
def test_both_survive_a_kill_and_other_ranks(first_ranks, later_ranks, after_best, overfits, unbroken, tmp_path):
    best = best_of(unbroken)
    settings = overfits | {PATIENCE: 5, OUT: tmp_path}
    job = start(settings, first_ranks)
    job.wait_for(lambda: max(list_checkpoints(tmp_path / "checkpoints"), default=0) >= best["step"] + after_best)
    job.kill()
    assert not (tmp_path / "model").exists()

    outcome = attempt(settings, later_ranks)
    assert outcome.status == 0 and f"Stopped early at step {best['step'] + 10}," in outcome.output, outcome.output
    expected = [line for line in evaluations(unbroken) if line["step"] <= best["step"] + 10]
    assert_same_curve(evaluations(tmp_path), expected, rtol=1e-3, names=("step", "eval_loss"))
    assert loss_in_transformers(tmp_path / "model") == pytest.approx(best["eval_loss"], rel=1e-4)


def test_an_early_stop_is_final_until_the_patience_is_raised(overfits, unbroken, tmp_path):
    best_step = best_of(unbroken)["step"]
    settings = overfits | {PATIENCE: 3, "train.checkpoint.keep_best": None}
    lines = train(settings, tmp_path)
    assert lines[-1]["step"] == best_step + 6
    assert loss_in_transformers(tmp_path / "model") == pytest.approx(lines[-1]["eval_loss"], rel=1e-5)
    assert "raise train.early_stopping_patience" in attempt(settings | {OUT: tmp_path}).output
    assert column(train(settings | {PATIENCE: 4}, tmp_path), "step") == list(range(best_step + 9))


def test_lora_needs_no_save_steps_and_an_accuracy_is_maximised(overfits, tmp_path):
    changes = {"train.checkpoint.save_steps": 0, "train.checkpoint.keep_best": "eval_token_accuracy"}
    train(overfits | changes | {"model.lora.enable": True}, tmp_path / "run")
    best = max(evaluations(tmp_path / "run"), key=lambda line: line["eval_token_accuracy"])
    assert 0 < best["step"] < STEPS
    assert loss_in_transformers(tmp_path / "run/model") == pytest.approx(best["eval_loss"], rel=1e-4)
    assert cli.main(["export", str(tmp_path / "run"), str(tmp_path / "adapter"), "--adapter"]) == 0
    assert not differing_files(tmp_path / "run/adapter", tmp_path / "adapter")


def test_if_no_step_beats_the_baseline_the_run_fails(overfits, tmp_path):
    changes = {"train.checkpoint.keep_best": "max:eval_loss", "train.max_steps": 4, OUT: tmp_path}
    attempt(overfits | changes).assert_refused("No step evaluated better", "global_step_4")
    assert not (tmp_path / "model").exists()
    assert cli.main(["export", str(tmp_path), str(tmp_path / "again")]) == 2


@pytest.mark.parametrize("cause", ["is missing", "is not as it was written", "another folder"])
def test_a_best_step_that_cannot_stand_is_forgotten(cause, overfits, unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    settings = overfits | {"train.max_steps": STEPS + 2, OUT: run}
    if cause == "is missing":
        shutil.rmtree(run / f"checkpoints/global_step_{best_of(run)['step']}")
    elif cause == "another folder":
        run = tmp_path / "new"
        settings |= {"train.checkpoint.load_path": unbroken / f"checkpoints/global_step_{STEPS}", OUT: run}
    else:
        (run / f"checkpoints/global_step_{best_of(run)['step']}/rank-00000.safetensors").write_bytes(b"damaged")
    outcome = attempt(settings)
    assert outcome.status == 0 and f"The best step is {STEPS + 2}," in outcome.output, outcome.output
    if cause == "another folder":
        assert column(evaluations(run), "step") == [STEPS, STEPS + 2]
    else:
        assert cause in outcome.output.partition(f"step {STEPS + 1} ")[0]


@pytest.mark.parametrize("change", ["a blank line", "other rows", "the key is left off"])
def test_the_best_is_never_deleted_unasked(change, overfits, unbroken, tmp_path):
    run, best = shutil.copytree(unbroken, tmp_path / "run"), best_of(unbroken)
    held = write_jsonl(tmp_path / "held.jsonl", HELD[:8] if change == "other rows" else HELD)
    changes = {"data.eval_path": held}
    if change == "a blank line":
        held.write_text(held.read_text() + "\n")
    if change == "the key is left off":
        changes = {"train.checkpoint.keep_best": None}
        assert "is finished" in attempt(overfits | changes | {OUT: run}).output
        assert not differing_files(unbroken / "model", run / "model")
    train(overfits | changes | {"train.max_steps": STEPS + 4}, run)
    assert list(list_checkpoints(run / "checkpoints")) == [best["step"], STEPS + 4]
    if change == "the key is left off":
        train(overfits | {"train.max_steps": STEPS + 4}, run)
    assert not differing_files(unbroken / "model", run / "model")
    value = json.loads((run / "run.json").read_text())["best"]["value"]
    assert (value == pytest.approx(best["eval_loss"], rel=1e-6)) == (change != "other rows")


def test_a_metric_that_the_evaluation_lacks_is_named_and_no_step_is_lost(overfits, tmp_path):
    settings = overfits | {"train.eval_at_start": False, "train.max_steps": 4, OUT: tmp_path}
    attempt(settings | {"train.checkpoint.keep_best": "eval_accuracy"}).assert_refused("eval_token_accuracy")
    assert list(list_checkpoints(tmp_path / "checkpoints")) == [2]
    assert column(train(settings, tmp_path), "step") == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("text", "maximises"),
    [
        ("eval_loss", False),
        ("eval_loss/reward", False),
        ("eval_teacher_kl", False),
        ("eval_accuracy", True),
        ("eval_reward_no_loss", True),
        ("min:eval_completion_length", False),
        ("max:eval_f1", True),
    ],
)
def test_which_way_is_better(text, maximises):
    assert parse_goal(text).maximises == maximises


@pytest.mark.parametrize(("text", "words"), [("loss", "such as eval_loss"), ("eval_f1", "min:eval_f1 or max:eval_f1")])
def test_a_goal_that_is_unclear_is_refused(text, words):
    with pytest.raises(UserError, match=words):
        parse_goal(text)
