"""The stored curves hold, and `isotrain regress` catches what is planted in a job, and names its cause."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from isotrain.configs.loader import load_any_config
from isotrain.tasks.cli import main
from isotrain.tasks.tools.curves import compare
from support import FSDP, ROOT, SAMPLE, assert_same_curve, e2e, metrics, quick_only, write_jsonl
from support.models import files_of
from support.ranks import command, train

CASES = sorted(Path(__file__).with_name("cases").glob("[!_]*.yaml"))
JOB = ["--", "train.py", "recipe.yaml"]
# The curve's three steps lie in the warm-up, and train on the first rows of train.jsonl.
RECIPE = """
model: {config_path: start, model_config: {initializer_range: 0.2}}
data:
  {train_path: train.jsonl, eval_path: validation.jsonl, chat_template: chat.jinja, max_seq_len: 128, shuffle: false}
train:
  global_batch_size: 4
  micro_batch_size: 2
  max_steps: 100
  precision: fp32
  optimizer: {lr: 3e-3, lr_warmup_steps: 4, lr_decay_style: cosine}
  checkpoint: {output_dir: run, overwrite: true, keep_best: eval_loss}
"""
COSINE = "height = (1 + math.cos(math.pi * decayed)) / 2"
LEAK = "first_position=0, parent=None)", "first_position=0, parent=0 if start else None)"
MASK = "            labels[first:last] ="
# Each is a file with its old and new text, or else overrides; and then the first line's words, and the cause's.
PLANTED = {
    "later schedule": (
        ("recipe.yaml", "cosine", "linear"),
        "3 step(s) agree",
        "the key train.optimizer.lr_decay_style",
    ),
    "length": (["--train.max_steps=200"], "3 step(s) agree", "the key train.max_steps: 100 -> 200"),
    "rate": (["--train.optimizer.lr=3.001e-3"], "Step 2 differs: lr", "the key train.optimizer.lr"),
    "precision": (["--train.precision=bf16"], "Step 1 differs", "the key train.precision: fp32 -> bf16"),
    "seed": (["--train.seed=1"], "Step 1 differs", "the key train.seed"),
    "template": (("chat.jinja", "<|im_start|>", "<|im_start|> "), "Step 1 differs", "the data (the chat template"),
    "early row": (
        ("train.jsonl", "France is Paris", "France is Lyons"),
        "Step 1 differs: it trains",
        "data.train_path",
    ),
    "late row": (("train.jsonl", "radon is Rn", "radon is Ra"), "3 step(s) agree", "data.train_path"),
    "evaluation": (("validation.jsonl", "the", "a"), "Step 3 differs: eval_loss", "the data (the evaluation sets"),
    "model": (("start/config.json", "192", "128"), "Step 1 differs", "the model"),
    "objective": (("train.py", "** 2", "** 3"), "Step 1 differs: loss", "the script"),
    "gradient in a script": (
        (
            "train.py",
            "return token_loss(",
            "model.lm.model.norm.weight.register_hook(lambda x: 2 * x); return token_loss(",
        ),
        "Step 1 differs: grad_norm",
        "the script",
    ),
    "gradient scale": (
        ("isotrain/parallel/sharding.py", "sharded.set_gradient_divide_factor(1.0)", "pass"),
        "Step 1 differs: grad_norm",
        "a library (isotrain.parallel.sharding)",
    ),
    "leak": (("isotrain/data/batch.py", *LEAK), "Step 1 differs", "a library (isotrain.data.batch)"),
    "mask": (
        ("isotrain/data/rows/tokenizer.py", MASK, "            first -= 1; " + MASK.lstrip()),
        "Step 1 differs: it trains on other tokens",
        "a library (isotrain.data.rows.tokenizer)",
    ),
    "schedule's formula": (
        ("isotrain/training/schedule.py", COSINE, "height = 1 - decayed"),
        "The schedule differs at 5% of the run",
        "a library (isotrain.training.schedule)",
    ),
}


def regress(folder, *words):
    """A copy of isotrain in the folder takes the place of the installed one."""
    environment = {"PYTHONPATH": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    outcome = command([sys.executable, "-m", "isotrain.tasks.cli", "regress", *words], 900, folder, **environment)
    print(outcome.output)
    return outcome


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """A user's folder, with a script, a recipe, an earlier run's files, and a curve."""
    folder = tmp_path_factory.mktemp("guarded")
    shutil.copytree(SAMPLE, folder / "start")
    for name in ("train.jsonl", "validation.jsonl"):
        shutil.copy(SAMPLE / name, folder)
    shutil.copy(ROOT / "data/rows/chatml.jinja", folder / "chat.jinja")
    shutil.copy(ROOT / "docs/examples/own_objective.py", folder / "train.py")
    (folder / "recipe.yaml").write_text(RECIPE)
    shutil.copytree(ROOT / "tests/checkpoint/format_2", folder / "run")
    before = files_of(folder)
    assert regress(folder, "curve.json", "--rewrite", "--steps", "3", *JOB).status == 0
    after = files_of(folder)
    assert {name: after[name] for name in before} == before and len(after) == len(before) + 1
    return folder


@pytest.fixture
def project(guarded, tmp_path):
    return shutil.copytree(guarded, tmp_path / "moved")


@pytest.mark.parametrize("recipe", CASES, ids=lambda path: path.stem)
@pytest.mark.parametrize("ranks", [1, e2e(3)])
def test_the_stored_curve_holds(ranks, recipe, tmp_path):
    task = load_any_config([str(recipe)]).task
    stored = json.loads(recipe.with_suffix(".json").read_text())["metrics"]
    train({}, tmp_path / "run", ranks, task=task, recipe=[str(recipe)])
    is_same, verdict = compare(tmp_path / "run", write_jsonl(tmp_path / "stored.jsonl", stored), 1e-4)
    assert is_same, verdict


def test_each_fault_still_has_its_place_in_the_source():
    for (file, old, _), *_ in filter(lambda planted: planted[0][0].startswith("isotrain/"), PLANTED.values()):
        assert (ROOT / file.removeprefix("isotrain/")).read_text().count(old) == 1


@pytest.mark.parametrize("name", quick_only(["objective"], PLANTED))
def test_a_planted_change_is_caught_with_its_cause(name, project):
    change, place, cause = PLANTED[name]
    overrides, ranks = change if isinstance(change, list) else [], "2" if name == "gradient scale" else "1"
    if not overrides:
        file, old, new = change
        if file.startswith("isotrain/"):
            for part in ("checkpoint", "common", "configs", "data", "modeling", "parallel", "tasks", "training"):
                shutil.copytree(ROOT / part, project / "isotrain" / part)
            (project / "isotrain" / "__init__.py").touch()
        text = (project / file).read_text()
        (project / file).write_text(text.replace(old, new, 1 if "row" in name else -1))
    curve = (project / "curve.json").read_bytes()
    outcome = regress(project, "curve.json", "--ranks", ranks, *JOB, *overrides)
    first, *others = outcome.output.splitlines()
    (named,) = [line for line in others if line.startswith("  Cause: ")]
    assert outcome.status == 1 and place in first and cause in named
    assert (project / "curve.json").read_bytes() == curve


@pytest.mark.parametrize(
    "content", [(SAMPLE / "train.jsonl").read_bytes(), b'{"step": 1, "loss": 2.0, "grad_norm": 1.0}\n', b"[1]", b"\xff"]
)
def test_only_a_curve_is_replaced(content, tmp_path, capsys):
    (tmp_path / "support.jsonl").write_bytes(content)
    for path in (tmp_path / "support.jsonl", tmp_path):
        assert main(["regress", str(path), "--rewrite", *JOB]) == 2
        assert "is not a curve" in capsys.readouterr().err
    assert (tmp_path / "support.jsonl").read_bytes() == content


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["none.json", *JOB], "--rewrite"),
        (["none.json", "--rewrite"], "after --"),
        ([str(CASES[0].with_suffix(".json")), "--steps", "11", *JOB], "--steps 10"),
    ],
)
def test_what_cannot_run_is_refused(words, cause, capsys):
    assert main(["regress", *words]) == 2 and cause in capsys.readouterr().err


@pytest.mark.e2e
def test_the_curve_is_that_of_the_job_as_it_really_runs(project):
    assert command([sys.executable, "train.py", "recipe.yaml", "--train.eval_steps=3"], cwd=project).status == 0
    stored, real = json.loads((project / "curve.json").read_text())["metrics"], metrics(project / "run")
    assert_same_curve(stored, real[:3], names=("loss", "cross_entropy", "grad_norm", "lr"))
    assert [line.get("eval_loss") for line in stored] == [None, None, pytest.approx(real[2]["eval_loss"], rel=1e-4)]


@pytest.mark.e2e
@pytest.mark.parametrize("layout", [[], [f"--{FSDP}reshard_after_forward=false"], ["--train.pad_to_length"]])
def test_the_same_job_passes_on_any_layout_after_a_move_and_a_harmless_edit(layout, project):
    (project / "train.py").write_text((project / "train.py").read_text() + "# A comment.\n")
    (project / "train.jsonl").rename(project / "chats.jsonl")
    outcome = regress(project, "curve.json", "--ranks", "1", "2", "3", *JOB, "--data.train_path=chats.jsonl", *layout)
    assert outcome.status == 0 and outcome.output.count("3 step(s) agree with the curve") == 3
    assert "Changed: the script." in outcome.output


@pytest.mark.e2e
def test_sources_may_be_renamed(project):
    shutil.copy(project / "validation.jsonl", project / "renamed.jsonl")
    for words, name in [(["--rewrite"], "validation"), ([], "renamed")]:
        mix = [f"--data.train_path=[train.jsonl,{name}.jsonl]", "--data.weights=[1,1]"]
        assert regress(project, "curve.json", *words, *JOB, *mix).status == 0


@pytest.mark.e2e
def test_small_changes_show_in_bf16_too(project):
    job, script = [*JOB, "--train.precision=bf16"], (project / "train.py").read_text()
    outcome = regress(project, "curve.json", "--rewrite", "--ranks", "1", "3", *job, "--train.pad_to_length")
    assert outcome.status == 0
    for old, new in [("** 2", "** 2 * 1.002"), ('"none"', '"none", label_smoothing=0.01')]:
        (project / "train.py").write_text(script.replace(old, new))
        outcome = regress(project, "curve.json", *job, "--train.pad_to_length")
        assert outcome.status == 1 and "Step 1 differs" in outcome.output and "Cause: the script." in outcome.output


@pytest.mark.e2e
def test_a_library_is_named_with_its_versions(project):
    curve = json.loads((project / "curve.json").read_text())
    curve["library"]["transformers"] = "5.0.0"
    (project / "curve.json").write_text(json.dumps(curve))
    assert regress(project, "curve.json", "--steps", "2", *JOB).status == 0
    curve["metrics"][1]["loss"] *= 1.001
    (project / "curve.json").write_text(json.dumps(curve))
    outcome = regress(project, "curve.json", *JOB)
    assert outcome.status == 1 and "Step 2 differs: loss" in outcome.output
    assert "Cause: a library (transformers: 5.0.0 -> " in outcome.output


@pytest.mark.e2e
def test_exact_allows_no_differing_bit(project):
    assert regress(project, "curve.json", "--exact", *JOB).status == 0
    outcome = regress(project, "curve.json", "--exact", "--ranks", "3", *JOB)
    assert outcome.status == 1 and "Cause: only the arithmetic (the number of ranks: 1 -> 3)" in outcome.output

    job = [*JOB, "--train.precision=bf16"]
    outcome = regress(project, "curve.json", "--exact", "--rewrite", "--ranks", "1", "2", "3", *job)
    assert outcome.status == 0 and outcome.output.count("bit for bit") == 2
    (project / "train.py").write_text((project / "train.py").read_text().replace("** 2", "** 2.0001"))
    assert regress(project, "curve.json", *job).status == 0
    assert regress(project, "curve.json", "--exact", *job).status == 1
    assert regress(project, "curve.json", "--rewrite", *job).status == 0  # which keeps it exact
    assert regress(project, "curve.json", "--exact", "--ranks", "3", *job).status == 0


@pytest.mark.e2e
def test_a_job_that_fails_leaves_the_curve_and_exits_with_2(project):
    before = files_of(project)
    outcome = regress(project, "curve.json", "--rewrite", *JOB, "--train.optimizer.lrr=1")
    assert outcome.status == 2 and "Unknown key" in outcome.output and "Traceback" not in outcome.output
    assert files_of(project) == before
    (project / "train.py").write_text((project / "train.py").read_text().replace("** 2", "** unknown"))
    outcome = regress(project, "curve.json", *JOB)
    assert outcome.status == 2 and "NameError" in outcome.output


@pytest.mark.e2e
def test_a_script_that_chooses_its_own_folder_and_checkpoint_is_guarded_too(project):
    assert command([sys.executable, "train.py", "recipe.yaml", "--train.stop_step=2"], cwd=project).status == 0
    script = (project / "train.py").read_text()
    own_folder = 'open(config.train.checkpoint.output_dir + "/notes", "w"); '
    own_folder += 'config.train.checkpoint.output_dir = "run"; mesh = '
    (project / "train.py").write_text(
        script.replace("mesh = ", own_folder).replace("(Config, argv)", "(Config, argv[:3])")
    )
    job, before = [*JOB, "--train.checkpoint.load_path", "run/checkpoints/global_step_2"], files_of(project / "run")
    assert regress(project, "later.json", "--rewrite", "--steps", "2", *job).status == 0
    assert [line["step"] for line in json.loads((project / "later.json").read_text())["metrics"]] == [3, 4]
    outcome = regress(project, "later.json", *JOB)
    assert outcome.status == 1 and "the checkpoint that it begins from" in outcome.output
    assert files_of(project / "run") == before


@pytest.mark.e2e
def test_a_template_prints_the_date_of_the_curve(project):
    (project / "chat.jinja").write_text('{{ strftime_now("%d %b %Y") }}' + (project / "chat.jinja").read_text())
    assert regress(project, "curve.json", "--rewrite", *JOB, "--data.template_date=2020-02-03").status == 0
    assert regress(project, "curve.json", *JOB).status == 0


@pytest.mark.e2e
def test_a_signal_ends_the_job_and_stores_nothing(project):
    (scratch := project / "scratch").mkdir()
    words = [sys.executable, "-m", "isotrain.tasks.cli", "regress", "new.json", "--rewrite", "--steps=99999", *JOB]
    environment = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen([*words, "--train.max_steps=99999"], cwd=project, env=environment) as tool:
        deadline = time.monotonic() + 120
        while not any(path.stat().st_size for path in scratch.glob("*/metrics.jsonl")) and time.monotonic() < deadline:
            time.sleep(0.1)
        tool.send_signal(signal.SIGTERM)
        assert tool.wait(60) != 0
    assert not (project / "new.json").exists() and not list(scratch.glob("isotrain-*"))


@pytest.mark.e2e
@pytest.mark.parametrize("recipe", CASES, ids=lambda path: path.stem)
def test_the_curves_hold_without_vector_instructions(recipe):
    plain = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE", "ONEDNN_MAX_CPU_ISA": "SSE41"}
    job = [f"tasks/train_{load_any_config([str(recipe)]).task}.py", recipe]
    outcome = command(["isotrain", "regress", recipe.with_suffix(".json"), "--ranks", "2", "--", *job], **plain)
    assert outcome.status == 0, outcome.output
