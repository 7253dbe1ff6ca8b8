"""The z-loss, against its formula on plain transformers' logits."""

import pytest
import torch

from support import ROOT, assert_same_curve, column, e2e
from support.models import load_plain, save_tiny_model
from support.ranks import attempt, train
from support.reference import loss_sum, packed_plain_loop

WEIGHT = 0.05


def squared_log_normalisers(model, document):
    logits = model(torch.tensor([document["input_ids"]]), use_cache=False).logits[0, :-1]
    is_target = torch.tensor(document["labels"][1:]) != -100
    return logits[is_target].exp().sum(-1).log().square().sum()


def with_z_loss(model, document):
    cross_entropy, targets = loss_sum(model, document)
    return cross_entropy + WEIGHT * squared_log_normalisers(model, document), targets


@pytest.mark.parametrize(
    ("family", "ranks", "changes"),
    [
        ("qwen3", 1, {}),
        e2e("gemma2", 2, {"train.accelerator.ulysses_size": 2}),
        e2e("qwen3", 3, {}),
    ],
)
def test_it_is_minimised_and_logged_apart_from_the_loss(family, ranks, changes, settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", family)
    settings = settings | {"model.model_path": source, "train.z_loss": WEIGHT, "train.max_steps": 2}
    lines = train(settings | changes, tmp_path / "run", ranks)
    expected = packed_plain_loop(load_plain(source), settings, loss=with_z_loss)
    minimised = [line | {"loss": line["loss"] + WEIGHT * line["z_loss"]} for line in lines]
    assert_same_curve(minimised, expected)
    (plain,) = packed_plain_loop(load_plain(source), settings | {"train.max_steps": 1})
    assert lines[0]["loss"] == pytest.approx(plain["loss"], rel=1e-5)
    assert lines[0]["grad_norm"] != pytest.approx(plain["grad_norm"], rel=1e-3)


@pytest.mark.e2e
def test_distillation_adds_it_too(settings, tiny, tmp_path):
    """A student that equals its teacher has no other gradient."""
    settings = settings | {"train.z_loss": WEIGHT, "train.max_steps": 1}

    def z_loss_alone(model, document):
        return WEIGHT * squared_log_normalisers(model, document), loss_sum(model, document)[1]

    expected = packed_plain_loop(load_plain(tiny), settings, loss=z_loss_alone)
    lines = train(settings | {"distill.teacher_path": tiny}, tmp_path, task="distill")
    assert column(lines, "loss") == pytest.approx([0], abs=1e-6)
    assert_same_curve([line | {"loss": WEIGHT * line["z_loss"]} for line in lines], expected)


@pytest.mark.parametrize(("task", "case"), [("dpo", "dpo"), ("reward", "reward"), ("rl", "grpo")])
def test_the_other_tasks_refuse_it(task, case, tmp_path):
    recipe = [str(ROOT / "tests" / "regression" / "cases" / f"{case}.yaml")]
    settings = {"train.z_loss": WEIGHT, "train.checkpoint.output_dir": tmp_path}
    attempt(settings, task=task, recipe=recipe).assert_refused("train.z_loss applies to")
