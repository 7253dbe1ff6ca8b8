"""The three reference commands through the real torchrun, and the project installed away from its checkout."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from support import ROOT, assert_same_curve, metrics
from support.guides import blocks
from support.models import save_tiny_model
from support.ranks import command, torchrun

pytestmark = [pytest.mark.e2e, pytest.mark.xdist_group("fixed ports")]

HERE = Path(__file__).parent
SCRIPTS = {"sft.sh": "", "sft_no_reshard.sh": "-no-reshard", "sft_padded.sh": "-padded"}
TINY = {"CI_HF_MODELS_DIR": "", "CI_DATASET_DIR": "", "CUDA_VISIBLE_DEVICES": ""}


def run(script, folder, *arguments, ranks=2, **environment):
    return command([HERE / script, *arguments], 900, folder, NPROC=str(ranks), **TINY | environment)


@pytest.mark.parametrize(("script", "ranks"), [*((script, 2) for script in SCRIPTS), ("sft.sh", 8)])
def test_script_gives_the_stored_curve(script, ranks, tmp_path):
    outcome = run(script, tmp_path, ranks=ranks)
    assert outcome.status == 0 and "20 step(s) agree" in outcome.output, outcome.output
    stored = json.loads((HERE / "sft_stand_ins.json").read_text())["metrics"]
    assert_same_curve(metrics(tmp_path / f"Qwen3-0.6B-Base-sft{SCRIPTS[script]}"), stored)


@pytest.mark.parametrize("script", SCRIPTS)
def test_script_fails_when_its_curve_moves(script, tmp_path):
    outcome = run(script, tmp_path, "--train.optimizer.lr", "0.5")
    assert outcome.status == 1 and "Cause: the key train.optimizer.lr: 2e-05 -> 0.5" in outcome.output, outcome.output


def test_named_weights_and_data_are_guarded_once_a_curve_is_stored(tmp_path):
    """They run in bf16, which keeps close to the curve in fp32."""
    real = shutil.copytree(HERE / "stand_ins", tmp_path / "real")
    named = {"CI_HF_MODELS_DIR": str(real), "CI_DATASET_DIR": str(real), "CURVE": str(tmp_path / "curve.json")}
    assert run("sft.sh", tmp_path, "--train.precision=bf16", **named, REWRITE="1").status == 0
    outcome = run("sft_padded.sh", tmp_path, "--train.precision=bf16", **named)
    assert outcome.status == 0 and "20 step(s) agree" in outcome.output, outcome.output
    in_fp32 = json.loads((HERE / "sft_stand_ins.json").read_text())["metrics"]
    assert_same_curve(metrics(tmp_path / "Qwen3-0.6B-Base-sft-padded"), in_fp32, rtol=2e-2)

    save_tiny_model(real / "Qwen/Qwen3-0.6B-Base", seed=1)
    outcome = run("sft.sh", tmp_path, "--train.precision=bf16", **named)
    assert outcome.status == 1 and "Cause: the model" in outcome.output, outcome.output


def test_with_bitwise_the_scripts_agree_exactly_on_other_ranks(tmp_path):
    runs = []
    for script, ranks in (("sft.sh", "1"), ("sft_no_reshard.sh", "3")):
        own_curve = {"CURVE": str(tmp_path / "curve.json"), "REWRITE": "" if runs else "1"}
        outcome = run(script, tmp_path, "--train.precision", "bf16", "--train.bitwise", ranks=ranks, **own_curve)
        assert outcome.status == 0, outcome.output
        runs.append(tmp_path / f"Qwen3-0.6B-Base-sft{SCRIPTS[script]}")
    verdict = command(["isotrain", "compare", "--exact", *runs])
    assert verdict.status == 0 and "same fingerprint, last at step 20" in verdict.output, verdict.output


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_it_trains_outside_the_checkout(source, tmp_path):
    requirement = f"git+file://{ROOT}"
    if source == "wheel":
        assert command([sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, requirement]).status == 0
        (requirement,) = tmp_path.glob("*.whl")
    assert command([sys.executable, "-m", "venv", tmp_path / "venv"]).status == 0
    python = tmp_path / "venv" / "bin" / "python"
    assert command([python, "-m", "pip", "install", "--no-deps", requirement]).status == 0
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    assert not {"data", "tasks", "configs", "tests"} & {path.name for path in packages.iterdir()}
    # The dependencies are borrowed. A folder added this way doesn't bring the editable install along.
    (packages / "borrowed.pth").write_text(str(Path(pytest.__file__).parents[1]))
    place = command([python, "-c", "import isotrain.data as d; print(d.__file__)"], cwd=tmp_path)
    assert str(packages) in place.output
    arguments = ["-m", "isotrain.tasks.train_text", "configs/text/demo.yaml", "--train.max_steps", "30"]
    outcome = torchrun(2, *arguments, cwd=tmp_path, python=python)
    assert outcome.status == 0, outcome.output
    trained = metrics(tmp_path / "output" / "demo")
    assert trained[-1]["loss"] < trained[0]["loss"] / 2
    assert command([python.with_name("isotrain"), "inspect", "configs/text/demo.yaml"], cwd=tmp_path).status == 0

    # The guide's two commands guard a script and a recipe of one's own.
    script = shutil.copy(ROOT / "docs/examples/own_objective.py", tmp_path / "train.py")
    (tmp_path / "recipe.yaml").write_text("extends: configs/text/demo.yaml\n")
    lines = "".join(blocks("reproducing", "bash")).splitlines()
    store, check = (line.split() for line in lines if line.startswith("isotrain regress"))
    for words in (store, check):
        outcome = command([python.with_name("isotrain"), *words[1:]], cwd=tmp_path)
        assert outcome.status == 0, outcome.output
    script.write_text(script.read_text().replace("** 2", "** 3"))
    outcome = command([python.with_name("isotrain"), *check[1:]], cwd=tmp_path)
    assert outcome.status == 1 and "Cause: the script" in outcome.output, outcome.output
    assert metrics(tmp_path / "output" / "demo") == trained
