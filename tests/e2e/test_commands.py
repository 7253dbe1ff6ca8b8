"""The three reference commands through the real torchrun, and the project installed away from its checkout."""

import sys
from pathlib import Path

import pytest

from support import ROOT, metrics
from support.ranks import command, torchrun

pytestmark = [pytest.mark.e2e, pytest.mark.xdist_group("fixed ports")]

HERE = Path(__file__).parent
SCRIPTS = {"sft.sh": "", "sft_no_reshard.sh": "-no-reshard", "sft_padded.sh": "-padded"}
TINY = {"CI_HF_MODELS_DIR": "", "CI_DATASET_DIR": "", "CUDA_VISIBLE_DEVICES": ""}


def run_and_compare(script, folder, precision, rtol, ranks=2):
    outcome = command([HERE / script, "--train.precision", precision], 900, folder, NPROC=str(ranks), **TINY)
    assert outcome.status == 0, outcome.output
    run = folder / f"Qwen3-0.6B-Base-sft{SCRIPTS[script]}"
    verdict = command(["isotrain", "compare", run, HERE / "sft_curve.jsonl", "--rtol", rtol])
    print(script, precision, ranks, verdict.output)
    assert verdict.status == 0 and "20 steps" in verdict.output, verdict.output


@pytest.mark.parametrize("script", SCRIPTS)
def test_script_gives_the_stored_curve(script, tmp_path):
    run_and_compare(script, tmp_path, "fp32", "1e-4")


def test_script_in_bf16(tmp_path):
    run_and_compare("sft_padded.sh", tmp_path, "bf16", "2e-2")


def test_eight_ranks(tmp_path):
    run_and_compare("sft.sh", tmp_path, "fp32", "1e-4", ranks=8)


def test_with_bitwise_the_scripts_agree_exactly_on_other_ranks(tmp_path):
    runs = []
    for script, ranks in (("sft.sh", "1"), ("sft_no_reshard.sh", "3")):
        words = [HERE / script, "--train.precision", "bf16", "--train.bitwise"]
        outcome = command(words, 900, tmp_path, NPROC=ranks, **TINY)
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
    lines = metrics(tmp_path / "output" / "demo")
    assert lines[-1]["loss"] < lines[0]["loss"] / 2
    assert command([python.with_name("isotrain"), "inspect", "configs/text/demo.yaml"], cwd=tmp_path).status == 0
