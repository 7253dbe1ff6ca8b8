"""Rules for the source as a whole."""

import ast
import runpy

import pytest

from support import ROOT

LAYERS = ["common", "configs", "data", "parallel", "modeling", "checkpoint", "training", "tasks"]
PEERS = ("accelerate", "trl", "deepspeed", "datasets", "transformers.Trainer", "transformers.trainer")


def names_used(source):
    """Returns the full dotted name of everything that the source imports, or reads as an attribute of an import."""
    nodes = list(ast.walk(ast.parse(source)))
    names = set()
    meanings = {}  # the full name that each local name stands for

    def full_name(node):
        if isinstance(node, ast.Name):
            return meanings.get(node.id)
        if isinstance(node, ast.Attribute) and full_name(node.value):
            return f"{full_name(node.value)}.{node.attr}"
        return None

    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                names.add(alias.name)
                package = alias.name.partition(".")[0]
                meanings[alias.asname or package] = alias.name if alias.asname else package
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                names.add(f"{node.module}.{alias.name}")
                meanings[alias.asname or alias.name] = f"{node.module}.{alias.name}"
    for node in nodes:
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name) and full_name(node.value):
            meanings.setdefault(node.targets[0].id, full_name(node.value))
    return names | set(filter(None, map(full_name, nodes)))


def forbidden_names(source, folder):
    """Returns what the source uses of a peer library, or of a folder above its own."""
    allowed = LAYERS[: LAYERS.index(folder) + 1]
    forbidden = set()
    for name in names_used(source):
        is_from_above = name.startswith("isotrain.") and name.split(".")[1] not in allowed
        if is_from_above or name.startswith(PEERS):
            forbidden.add(name)
    return forbidden


@pytest.mark.parametrize("folder", LAYERS)
def test_a_folder_imports_only_from_those_below_it_and_never_a_peer(folder):
    paths = list((ROOT / folder).rglob("*.py"))
    assert paths
    for path in paths:
        assert not forbidden_names(path.read_text(), folder), path


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("import trl", "trl"),
        ("def load():\n    from datasets import load_dataset", "datasets.load_dataset"),
        ("from transformers import Trainer as Loop", "transformers.Trainer"),
        ("from transformers.trainer import Trainer", "transformers.trainer.Trainer"),
        ("import transformers\ntransformers.Trainer(model).train()", "transformers.Trainer"),
        ("import transformers.utils\nclass Mine(transformers.Trainer): ...", "transformers.Trainer"),
        ("import transformers as hf\nhf.Trainer", "transformers.Trainer"),
        ("import transformers\nhf = transformers\nhf.Trainer", "transformers.Trainer"),
        ("from isotrain.training.loop import train", "isotrain.training.loop.train"),
        ("from isotrain import tasks", "isotrain.tasks"),
        ("import isotrain.data\nisotrain.training.train()", "isotrain.training.train"),
    ],
)
def test_the_import_check_finds_a_planted_use(source, name):
    assert name in forbidden_names(source, "modeling")


@pytest.mark.parametrize("name", ["write_config_reference.py"])
def test_a_generated_page_is_current(name):
    script = runpy.run_path(str(ROOT / "scripts" / name))
    assert script["PAGE"].read_text() == script["render"](), f"run scripts/{name}"
