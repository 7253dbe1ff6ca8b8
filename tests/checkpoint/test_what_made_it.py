"""A resume notices any change to the script, the user's code, the model and the data, but not isotrain's upgrade."""

import json
import shutil
import sys

import pytest
import torch

from isotrain.data.files import storage
from isotrain.tasks import cli, train_text
from support import ROOT, SAMPLE, flags, write_jsonl
from support.hub import MockHub
from support.models import save_tiny_model, store_weights, stored_weights
from support.ranks import attempt, command, spawn, train
from support.reference import base_settings

OUT, LOAD = "train.checkpoint.output_dir", "train.checkpoint.load_path"
STOPS = {"train.checkpoint.save_steps": 9, "train.time_limit_minutes": 1e-9}
SCRIPT = """
import sys
from isotrain.tasks import train_text
from isotrain.training import language_model
import factors

def objective(model, batch):
    from helpers import late
    result = language_model(model, batch)
    result.loss = result.loss * factors.FACTOR * late.FACTOR
    return result

train_text.language_model = objective
train_text.main(sys.argv[1:])
"""


def run_as_script(path, argv):
    import runpy

    sys.argv = [str(path), *argv]
    sys.path.insert(0, str(path.parent))
    runpy.run_path(str(path), run_name="__main__")


def test_the_script_and_what_it_imports(settings, tmp_path):
    (tmp_path / "helpers").mkdir()
    (tmp_path / "mine.py").write_text(SCRIPT)
    for file in ("factors.py", "helpers/late.py", "unused.py"):
        (tmp_path / file).write_text("FACTOR = 1\n")
    argv = flags(settings | STOPS | {OUT: tmp_path / "run"})
    assert spawn(1, run_as_script, tmp_path / "mine.py", argv).status == 0
    assert json.loads((tmp_path / "run/run.json").read_text())["script"] == str(tmp_path / "mine.py")
    (tmp_path / "unused.py").write_text("FACTOR = 2\n")
    assert spawn(1, run_as_script, tmp_path / "mine.py", argv).status == 0
    spawn(1, run_as_script, ROOT / "tasks/train_text.py", argv).assert_refused("the contents of the script")
    for edited in ("mine.py", "factors.py", "helpers/late.py"):
        with open(tmp_path / edited, "a") as stream:
            stream.write("FACTOR = 20\n")
    changes = [f"the contents of {name}" for name in ("the script", "the module factors", "the module helpers.late")]
    spawn(1, run_as_script, tmp_path / "mine.py", argv).assert_refused(*changes, "load_path")


@pytest.mark.e2e
def test_an_upgrade_of_isotrain_is_no_change(settings, tmp_path):
    for folder in ("checkpoint", "common", "configs", "data", "modeling", "parallel", "tasks", "training"):
        shutil.copytree(ROOT / folder, tmp_path / "isotrain" / folder)
    (tmp_path / "isotrain/__init__.py").touch()
    for file in ("tasks/train_text.py", "training/loop.py"):
        with open(tmp_path / "isotrain" / file, "a") as stream:
            stream.write("# A later release.\n")
    argv = flags(settings | STOPS | {OUT: tmp_path / "run"})
    assert command([sys.executable, ROOT / "tasks/train_text.py", *argv]).status == 0
    outcome = command([sys.executable, "-m", "isotrain.tasks.train_text", *argv], cwd=tmp_path)
    assert outcome.status == 0 and "Stopped at step 2" in outcome.output, outcome.output


def test_a_models_own_code_even_if_its_folder_has_moved(settings, tmp_path):
    source = shutil.copytree(ROOT / "docs/examples/own_model", tmp_path / "first")
    settings = settings | STOPS | {"model.model_path": None, "model.config_path": source, OUT: tmp_path / "run"}
    settings |= {"model.tokenizer_path": SAMPLE, "model.trust_remote_code": True}
    train(settings, tmp_path / "run")
    settings["model.config_path"] = moved = source.rename(tmp_path / "moved")
    train(settings, tmp_path / "run")
    code = moved / "modeling_own.py"
    code.write_text(code.read_text().replace(" + ", " - ", 1))
    attempt(settings).assert_refused("the contents of", "modeling_own")


@pytest.mark.parametrize("place", ["local", "on a server"])
def test_an_edit_of_the_same_length_in_the_middle_of_the_data(place, tiny, tmp_path):
    rows = [{"prompt": f"Is {number} even?", "completion": " yes"} for number in range(10_000)]
    path = write_jsonl(tmp_path / "data/train.jsonl", rows)
    with MockHub(tmp_path / "cache") as hub:
        hub.push("owner/set", path.parent)
        url = f"{hub.url}/owner/set/resolve/main/train.jsonl"
        settings = base_settings(tiny, path if place == "local" else url) | STOPS | {OUT: tmp_path / "run"}
        train(settings, tmp_path / "run")
        rows[5_000]["completion"] = " nay"
        write_jsonl(path, rows)
        hub.push("owner/set", path.parent)
        attempt(settings).assert_refused("files of data.train_path")


def test_a_tokenizer_that_differs_only_in_a_merge(tmp_path):
    source = save_tiny_model(tmp_path / "source", "llama")
    settings = base_settings(source, SAMPLE / "train.jsonl") | STOPS | {OUT: tmp_path / "run"}
    train(settings, tmp_path / "run")
    stored = json.loads((source / "tokenizer.json").read_text())
    stored["model"]["merges"].pop()
    (source / "tokenizer.json").write_text(json.dumps(stored))
    attempt(settings).assert_refused("the tokenizer's merges")


def as_if_it_were_large(argv):
    storage.stride_for.__defaults__ = (1, 1)
    train_text.main(argv)


@pytest.mark.parametrize("is_large", [False, True])
def test_a_lora_base_that_differs_only_in_a_norm(is_large, settings, tmp_path, capsys):
    source = save_tiny_model(tmp_path / "source", "llama", vocab_size=50_000)
    other = shutil.copytree(source, tmp_path / "other")
    store_weights(source, stored_weights(source))
    store_weights(other, stored_weights(source) | {"model.layers.1.input_layernorm.weight": torch.ones(32)})
    settings = settings | STOPS | {"model.lora.enable": True, "model.model_path": source, OUT: tmp_path / "run"}
    launch = (lambda settings: spawn(1, as_if_it_were_large, flags(settings))) if is_large else attempt
    assert launch(settings).status == 0
    launch(settings | {"model.model_path": other}).assert_refused("the model")
    if not is_large:
        assert cli.main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--model-path", str(other)]) == 2
        assert "not the model that was adapted" in capsys.readouterr().err


def test_the_checkpoint_that_a_run_began_from(settings, tmp_path):
    stable = settings | {"train.checkpoint.save_steps": 9, "train.max_steps": 1}
    anneal = stable | {LOAD: tmp_path / "stable/checkpoints/global_step_1", "train.max_steps": 2, OUT: tmp_path / "run"}
    train(stable, tmp_path / "stable")
    train(anneal, tmp_path / "run")
    train(stable | {"train.optimizer.lr": 1e-3, "train.checkpoint.overwrite": True}, tmp_path / "stable")
    attempt(anneal).assert_refused("the checkpoint that it began from")
    shutil.rmtree(tmp_path / "stable")
    assert "is finished" in attempt(anneal).output
