"""The stored curves hold, on other processors' code paths too, and the command catches faults planted in the source."""

import runpy
import shutil
import sys
from pathlib import Path

import pytest

from isotrain.configs.loader import load_any_config
from isotrain.tasks.tools.curves import compare
from support import ROOT, e2e
from support.ranks import command, train

SCRIPT = Path(__file__).with_name("run.py")
CASES = runpy.run_path(str(SCRIPT))["CASES"]
FAULTS = {
    "loss scale": ("parallel/sharding.py", "sharded.set_gradient_divide_factor(1.0)", "pass"),
    "leak": ("data/batch.py", "first_position=0, parent=None)", "first_position=0, parent=0 if start else None)"),
    "shifted mask": (
        "data/rows/tokenizer.py",
        "            labels[first:last] =",
        "            first -= 1; labels[first:last] =",
    ),
}


@pytest.mark.parametrize("recipe", CASES, ids=lambda path: path.stem)
@pytest.mark.parametrize("ranks", [1, e2e(3)])
def test_the_stored_curve_holds(ranks, recipe, tmp_path):
    train({"train.precision": "fp32"}, tmp_path, ranks, task=load_any_config([str(recipe)]).task, recipe=[str(recipe)])
    is_same, verdict = compare(tmp_path, recipe.with_suffix(".jsonl"), 1e-4)
    assert is_same, verdict


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_still_has_its_place_in_the_source(fault):
    file, right, _ = FAULTS[fault]
    assert (ROOT / file).read_text().count(right) == 1


@pytest.mark.e2e
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, tmp_path):
    for folder in ("checkpoint", "common", "configs", "data", "modeling", "parallel", "tasks", "training"):
        shutil.copytree(ROOT / folder, tmp_path / "isotrain" / folder)
    (tmp_path / "isotrain" / "__init__.py").touch()
    file, right, wrong = FAULTS[fault]
    source = (ROOT / file).read_text()
    assert source.count(right) == 1
    (tmp_path / "isotrain" / file).write_text(source.replace(right, wrong))
    words = [sys.executable, SCRIPT, SCRIPT.with_name("cases") / "sft.yaml", "--modes", "zero3"]
    outcome = command(words, cwd=tmp_path, PYTHONPATH=str(tmp_path))
    print(outcome.output)
    assert outcome.status == 1 and "sft, zero3: Step 1 differs" in outcome.output


@pytest.mark.e2e
def test_the_curves_hold_without_vector_instructions():
    plain = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE", "ONEDNN_MAX_CPU_ISA": "SSE41"}
    outcome = command([sys.executable, SCRIPT, "--modes", "zero3"], 1800, **plain)
    print(outcome.output)
    assert outcome.status == 0


@pytest.mark.e2e
def test_a_recipe_of_ones_own(tmp_path):
    (recipe := tmp_path / "mine.yaml").write_text("extends: configs/text/demo.yaml\ntrain:\n  max_steps: 3\n")
    assert "--rewrite" in command([sys.executable, SCRIPT, recipe]).output
    assert command([sys.executable, SCRIPT, recipe, "--rewrite"]).status == 0
    assert command([sys.executable, SCRIPT, recipe, "--modes", "ddp"]).status == 0


@pytest.mark.e2e
def test_a_recipe_of_ones_own_bit_for_bit(tmp_path):
    text = "extends: configs/text/demo.yaml\ntrain:\n  max_steps: 3\n  precision: bf16\n"
    (recipe := tmp_path / "mine.yaml").write_text(text)
    check = [sys.executable, SCRIPT, recipe, "--exact", "--modes", "three"]
    outcome = command(check)
    assert outcome.status == 0 and "against one rank: The runs agree bit for bit" in outcome.output, outcome.output
    assert command([*check, "--rewrite"]).status == 0
    outcome = command(check)
    assert outcome.status == 0 and "mine.exact.jsonl" in outcome.output and "same fingerprint" in outcome.output
    recipe.write_text(text + "  optimizer:\n    eps: 1.001e-8\n")
    outcome = command(check)
    assert outcome.status == 1 and "differs" in outcome.output, outcome.output
