"""The scripts in docs/examples on two ranks, against plain transformers, and what else a user's script may try."""

import runpy
import sys

import pytest
import torch
import torch.nn.functional as F

from isotrain.configs import Config, load_config
from isotrain.data import TextEncoder
from isotrain.parallel import build_mesh, shard, start_world
from isotrain.tasks import cli
from isotrain.training import Result, fit, set_up, token_loss
from support import ROOT, assert_same_curve, flags, metrics
from support.models import load_plain
from support.ranks import attempt, run_pooled
from support.reference import packed_plain_loop, streamed_rows

EXAMPLES = ROOT / "docs" / "examples"
ULYSSES = {"train.accelerator.ulysses_size": 2}


@pytest.fixture(scope="module")
def uneven(settings):
    """Three rows on two ranks, so one of them takes a dummy batch in every step."""
    return settings | {"train.global_batch_size": 3, "train.max_steps": 2}


def run_as_script(path, argv):
    sys.argv = [path, *argv]
    runpy.run_path(path, run_name="__main__")


def run_example(name, settings, folder):
    argv = flags(settings | {"train.checkpoint.output_dir": folder})
    outcome = run_pooled(2, (__file__, "run_as_script"), str(EXAMPLES / name), argv)
    assert outcome.status == 0, outcome.output
    return metrics(folder)


def targets_of(model, document):
    """The logits that predict a document's targets, and those targets."""
    labels = torch.tensor(document["labels"][1:])
    logits = model(torch.tensor([document["input_ids"]]), use_cache=False).logits[0, :-1]
    return logits[labels != -100], labels[labels != -100]


def first_step(tiny, settings):
    model = load_plain(tiny)
    with torch.no_grad():
        return [targets_of(model, document) for row in streamed_rows(settings, 1)[0] for document in row]


@pytest.mark.parametrize("layout", [{}, pytest.param(ULYSSES, marks=pytest.mark.e2e)], ids=["zero3", "ulysses"])
def test_an_objective_of_ones_own(layout, uneven, tiny, tmp_path):
    def focal(model, document):
        logits, targets = targets_of(model, document)
        p = logits.softmax(-1)[torch.arange(len(targets)), targets]
        return -((1 - p) ** 2 * p.log()).sum(), len(targets)

    lines = run_example("own_objective.py", uneven | layout, tmp_path)
    assert_same_curve(lines, packed_plain_loop(load_plain(tiny), uneven, loss=focal))
    logits, targets = map(torch.cat, zip(*first_step(tiny, uneven), strict=True))
    assert lines[0]["cross_entropy"] == pytest.approx(F.cross_entropy(logits, targets).item(), rel=1e-4)
    assert lines[0]["token_accuracy"] == pytest.approx((logits.argmax(-1) == targets).float().mean().item())


@pytest.mark.parametrize("layout", [{}, pytest.param(ULYSSES, marks=pytest.mark.e2e)], ids=["zero3", "ulysses"])
def test_keys_of_ones_own(layout, uneven, tiny, tmp_path, capsys):
    def by_length(model, document):
        logits, targets = targets_of(model, document)
        return F.cross_entropy(logits, targets, reduction="sum") / len(targets) ** 0.5, 1

    lines = run_example("own_keys.py", uneven | layout | {"length.power": 0.5}, tmp_path)
    assert_same_curve(lines, packed_plain_loop(load_plain(tiny), uneven, loss=by_length))
    documents = first_step(tiny, uneven)
    logits, targets = map(torch.cat, zip(*documents, strict=True))
    assert lines[0]["cross_entropy"] == pytest.approx(F.cross_entropy(logits, targets).item(), rel=1e-4)
    assert lines[0]["longest_answer"] == max(len(targets) for _, targets in documents)

    assert "power: 0.5" in (tmp_path / "config.yaml").read_text()
    assert cli.main(["inspect", str(tmp_path / "config.yaml"), "--limit", "4"]) == 0
    assert "steps per epoch" in capsys.readouterr().out
    attempt(uneven | layout | {"train.checkpoint.output_dir": tmp_path}, 2).assert_refused("length.power")


def weighted(logits, targets, weights):
    return {"loss": weights * F.cross_entropy(logits, targets, reduction="none")}


OBJECTIVES = {
    "a mean times the count": lambda model, batch: Result(
        -model.logprobs(batch).mean() * len(batch.targets), len(batch.targets)
    ),
    "an input for each target": lambda model, batch: token_loss(model, batch, weighted, (batch.targets % 3).float()),
    "an input for each token": lambda model, batch: token_loss(model, batch, weighted, batch.input_ids),
    "no sum": lambda model, batch: Result(-model.logprobs(batch), len(batch.targets)),
    "a mean of a chunk": lambda model, batch: token_loss(model, batch, lambda x, y: {"loss": F.cross_entropy(x, y)}),
    "no dict": lambda model, batch: token_loss(model, batch, lambda x, y: x[:, 0]),
    "no model": lambda model, batch: Result(torch.zeros(()), 0),
}


def train_with(name, argv):
    with start_world() as world:
        config = load_config(Config, argv)
        mesh = build_mesh(config.train.accelerator, world)
        job = set_up(config, mesh, TextEncoder)
        if name != "no sharding":
            shard(job.model, job.model.blocks, mesh, config.train, job.model.outer_layers)
        fit(job, OBJECTIVES.get(name))


def attempt_with(name, ranks, settings, folder):
    return run_pooled(ranks, (__file__, "train_with"), name, flags(settings | {"train.checkpoint.output_dir": folder}))


def test_a_mean_over_a_dummy_batch_does_no_harm(uneven, tiny, tmp_path):
    outcome = attempt_with("a mean times the count", 2, uneven, tmp_path)
    assert outcome.status == 0, outcome.output
    assert_same_curve(metrics(tmp_path), packed_plain_loop(load_plain(tiny), uneven))


def test_inputs_follow_their_targets_under_ulysses(uneven, tiny, tmp_path):
    def loss(model, document):
        logits, targets = targets_of(model, document)
        return weighted(logits, targets, targets % 3)["loss"].sum(), len(targets)

    outcome = attempt_with("an input for each target", 2, uneven | ULYSSES, tmp_path)
    assert outcome.status == 0, outcome.output
    assert_same_curve(metrics(tmp_path), packed_plain_loop(load_plain(tiny), uneven, loss=loss))


@pytest.mark.parametrize(
    ("name", "ranks", "words"),
    [
        ("an input for each token", 1, "not one entry for each target"),
        ("no sum", 1, "Sum it to one number"),
        ("a mean of a chunk", 1, 'reduction="none"'),
        ("no dict", 1, "returns a dict"),
        ("no model", 1, "dummy batch"),
        ("no sharding", 2, "Call `shard`"),
    ],
)
def test_a_mistake_that_would_depend_on_the_layout_is_refused(name, ranks, words, uneven, tmp_path):
    attempt_with(name, ranks, uneven, tmp_path).assert_refused(words)
