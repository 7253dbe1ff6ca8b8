"""Nodes that differ are refused before any weight loads. They are forked ranks, or torchrun agents."""

import os
import runpy
import shutil
import sys

import pytest

from isotrain.checkpoint.options import nodes
from support import ROOT, assert_same_curve, e2e, flags, metrics, write_jsonl
from support.models import edit_json, save_tiny_model
from support.nodes import Cluster
from support.ranks import spawn, train
from support.reference import base_settings

OUT = "train.checkpoint.output_dir"
SCRIPT = """
import sys

import helper
from isotrain.tasks import train_text

train_text.main(sys.argv[1:])
"""
PRETEND_GPU = """
import os

if not os.path.exists("broken"):
    from dry import device

    device.install()
"""


def write_shard(path, word):
    """The word is in the middle of 200 KB, far from the two ends that the manifest reads."""
    rows = [{"text": "The ferry is late. " * 10}] * 500
    write_jsonl(path, [*rows, {"text": word}, *rows])


@pytest.fixture
def folders(tiny, tmp_path):
    """Two nodes' working folders, with copies of everything."""
    first, second = tmp_path / "first", tmp_path / "second"
    shutil.copytree(tiny, first / "model")
    for shard in range(4):
        write_shard(first / "data" / f"{shard}.jsonl", "north")
    (first / "recipe.yaml").write_text("train:\n  max_steps: 2\n")
    (first / "train.py").write_text(SCRIPT)
    (first / "helper.py").write_text("FACTOR = 1\n")
    shutil.copytree(first, second)
    return first, second


def as_a_node(folders, argv):
    rank = os.environ["RANK"]
    os.environ.update(GROUP_RANK=rank, LOCAL_RANK="0")
    os.chdir(folders[int(rank)])
    sys.path.insert(0, os.getcwd())
    sys.argv[1:] = argv
    runpy.run_path("train.py", run_name="__main__")


def run_nodes(folders, changes, uses_torchrun):
    settings = base_settings("model", "data") | {OUT: folders[0].parent / "run"} | changes
    del settings["train.optimizer.lr"]
    argv = ["recipe.yaml", *flags(settings)]
    if not uses_torchrun:
        outcome = spawn(2, as_a_node, folders, argv)
        return [outcome.status], outcome.output
    with Cluster(nnodes=2) as cluster:
        agents = [cluster.start(folder, "train.py", *argv, PYTHONPATH=str(ROOT / "tests")) for folder in folders]
        outcomes = [agent.wait() for agent in agents]
    return [outcome.status for outcome in outcomes], "".join(outcome.output for outcome in outcomes)


def append(name, text):
    return lambda folder: (folder / name).write_text((folder / name).read_text() + text)


def change_two_shards(folder):
    for shard in (0, 2):
        write_shard(folder / "data" / f"{shard}.jsonl", "south")


def install_another_version(folder):
    (folder / "peft-0.1.dist-info").mkdir()
    (folder / "peft-0.1.dist-info" / "METADATA").write_text("Metadata-Version: 2.1\nName: peft\nVersion: 0.1\n")


def break_the_gpu(folder):
    for each in (folder, folder.with_name("first")):
        (each / "helper.py").write_text(PRETEND_GPU)
    (folder / "broken").touch()


# What is done to the second node's folder, the recipe's changes on both, and what the message must name.
DIFFERENCES = {
    "weights": (lambda folder: save_tiny_model(folder / "model", seed=1), {}, "model.safetensors in model.model_path"),
    "config": (lambda folder: edit_json(folder / "model/config.json", rms_norm_eps=0.1), {}, "config.json in model"),
    "no model": (lambda folder: shutil.rmtree(folder / "model"), {}, "model.model_path"),
    "checkpoint": (append("recipe.yaml", "  checkpoint:\n    load_path: model\n"), {}, "train.checkpoint.load_path"),
    "rate": (append("recipe.yaml", "  optimizer:\n    lr: 1e-9\n"), {}, "train.optimizer.lr"),
    "layout": (append("recipe.yaml", "  accelerator:\n    ulysses_size: 2\n"), {}, "train.accelerator.ulysses_size"),
    "data": (change_two_shards, {"train.bitwise": True}, "data/0.jsonl"),
    "script": (append("train.py", "# edited\n"), {}, "the script"),
    "module": (append("helper.py", "FACTOR = -1\n"), {}, "helper.py"),
    "library": (install_another_version, {}, "peft's version"),
    "folder": (lambda folder: None, {OUT: "run"}, "train.checkpoint.output_dir"),
    "gpu": (break_the_gpu, {}, "whether CUDA starts"),
}


@pytest.mark.parametrize(
    ("name", "uses_torchrun"),
    [
        *(pytest.param(name, False, marks=[pytest.mark.dry] * (name == "gpu")) for name in DIFFERENCES),
        e2e("weights", True),
        e2e("folder", True),
    ],
)
def test_a_difference_is_refused_by_node_and_name(name, uses_torchrun, folders):
    change, changes, words = DIFFERENCES[name]
    change(folders[1])
    statuses, output = run_nodes(folders, changes, uses_torchrun)
    assert all(statuses) and output.count("isotrain: error:") == 1, output
    message = output.partition("isotrain: error:")[2].splitlines()[0]
    assert words in message and "node 1 (rank 1 on " in message, output
    assert "Loading the weights" not in output


@pytest.mark.parametrize("shard", [0, 3])
def test_a_missing_shard_is_named_whichever_node_examines_it(shard, folders):
    (folders[1] / "data" / f"{shard}.jsonl").unlink()
    statuses, output = run_nodes(folders, {}, uses_torchrun=False)
    assert all(statuses) and f"data/{shard}.jsonl" in output and "node 1 (" in output, output
    assert "Traceback" not in output


def test_copies_train_as_one_wherever_a_node_keeps_its_model(folders, tmp_path):
    (folders[1] / "model").rename(folders[1] / "elsewhere")
    (folders[1] / "elsewhere" / "README.md").write_text("No loader reads this.")
    for folder, name in zip(folders, ("model", "elsewhere"), strict=True):
        (folder / "train.py").write_text(SCRIPT.replace("argv[1:]", "argv[1:] + open('own').read().split()"))
        (folder / "own").write_text(f"--model.model_path {name} --train.optimizer.lr 2e-3")
    statuses, output = run_nodes(folders, {}, uses_torchrun=False)
    assert statuses == [0], output
    settings = base_settings(folders[0] / "model", folders[0] / "data", train__max_steps=2)
    assert_same_curve(metrics(tmp_path / "run"), train(settings, tmp_path / "one"))


def test_files_past_the_limit_are_sampled_from_all_over(tmp_path, monkeypatch):
    content, read = bytearray(64 << 20), []
    pread = os.pread
    monkeypatch.setattr(os, "pread", lambda *arguments: read.append(arguments[1]) or pread(*arguments))
    checksums = set()
    for start in (None, 0, 40 << 20, (64 << 20) - 1):
        if start is not None:
            content[start : start + (1 << 20)] = b"x" * len(content[start : start + (1 << 20)])
        (tmp_path / "file").write_bytes(content)
        read.clear()
        checksums.add(nodes._checksums({"file": tmp_path / "file"}, 4 << 20)["file"])
        assert sum(read) < 5 << 20
    assert len(checksums) == 4
