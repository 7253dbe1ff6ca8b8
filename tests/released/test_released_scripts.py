"""The scripts in this folder are the task scripts of the first release, byte for byte. Users have copies of them."""

import hashlib
from pathlib import Path

import pytest
from transformers import Qwen3Config

from isotrain.configs.metrics_file import read_metrics
from isotrain.modeling.architecture import vocab_size
from isotrain.tasks.tools.compare import compare
from support import ROOT, assert_same_curve, column, flags, metrics, quick_only, timeless
from support.ranks import run_pooled, train

HERE = Path(__file__).parent
CASES = ROOT / "tests" / "regression" / "cases"
RECIPES = {"text": "sft", "dpo": "dpo", "reward": "reward", "rl": "grpo"}

# What a user could write against that release: its modules, fields and ways to call the model.
OWN_OBJECTIVE = """
import torch

from isotrain.data.batch import Batch
from isotrain.modeling.model import Model
from isotrain.training.objectives import Result


def own(stock, model: Model, batch: Batch) -> Result:
    result = stock(model, batch)
    states = model(lambda: model.states(batch)[0])[batch.sources]
    assert len(states) == len(batch.targets) == len(batch.sequences) and batch.totals["tokens"] > 0
    metrics = {**result.metrics, "stock_loss": result.loss.detach(), "one": torch.tensor(float(result.weight))}
    return Result(2 * result.loss + 0 * states.sum(), result.weight, metrics)


def main("""


def run_script(script, task, folder, **changes):
    settings = {"train.precision": "fp32", "train.checkpoint.output_dir": folder} | changes
    outcome = run_pooled(2, (str(script), "main"), [str(CASES / f"{RECIPES[task]}.yaml"), *flags(settings)])
    assert outcome.status == 0, outcome.output
    return metrics(folder)


def test_the_copies_are_unchanged():
    copies = b"".join((HERE / f"train_{task}.py").read_bytes() for task in RECIPES)
    assert hashlib.sha256(copies).hexdigest() == "8acede8e87efb8816e55c87e87537e95537c398b87140ebd89cf40fd3e013c8b"


@pytest.mark.parametrize("task", RECIPES)
def test_a_copy_gives_the_stored_curve(task, tmp_path):
    run_script(HERE / f"train_{task}.py", task, tmp_path)
    is_same, verdict = compare(tmp_path, CASES / f"{RECIPES[task]}.jsonl", 1e-4)
    assert is_same, verdict
    assert (tmp_path / "model" / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("task", "stock"),
    [
        ("text", "language_model"),
        ("dpo", "partial(dpo, config.dpo, reference)"),
        ("reward", "partial(bradley_terry, config.reward)"),
        ("rl", "partial(policy_gradient, config.rl, reference)"),
    ],
)
def test_a_copy_with_an_objective_of_its_own(task, stock, tmp_path):
    source = (HERE / f"train_{task}.py").read_text()
    assert source.count(f"corpus, {stock}") == 1
    source = source.replace(f"corpus, {stock}", f"corpus, lambda model, batch: own({stock}, model, batch)")
    script = tmp_path / "mine.py"
    script.write_text(source.replace("\ndef main(", OWN_OBJECTIVE))

    lines = run_script(script, task, tmp_path / "run", **{"train.max_steps": 1})
    stored = metrics_of_case(task)[:1]
    doubled = [{"loss": 2 * line["loss"], "grad_norm": 2 * line["grad_norm"]} for line in stored]
    assert_same_curve(lines, doubled, atol=1e-5)
    assert column(lines, "stock_loss") == pytest.approx(column(stored, "loss"), rel=1e-4, abs=1e-5)
    assert column(lines, "one") == pytest.approx([1])


def metrics_of_case(task):
    return read_metrics(CASES / f"{RECIPES[task]}.jsonl")


def test_released_keyword_arguments_still_work():
    assert vocab_size(architecture=Qwen3Config(vocab_size=77)) == 77


@pytest.mark.parametrize("task", quick_only(["rl"], RECIPES))
def test_a_copy_keeps_the_promise_of_bitwise(task, tmp_path):
    run_script(HERE / f"train_{task}.py", task, tmp_path / "copy", **{"train.bitwise": True})
    settings = {"train.precision": "fp32", "train.bitwise": True}
    today = train(settings, tmp_path / "today", task=task, recipe=[str(CASES / f"{RECIPES[task]}.yaml")])
    assert timeless(metrics(tmp_path / "copy")) == timeless(today)
