"""Rules for the source as a whole."""

import ast
import re
import runpy
import sys

import pytest

from support import ROOT, SAMPLE, flags
from support.ranks import command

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


def is_option(module):
    return ".options" in module or module.startswith("isotrain.training.rl")


def imported_at_once(source):
    """Returns the full names that a module imports as it loads, and not within a function or an `if`."""
    imports = [node for node in ast.parse(source).body if isinstance(node, ast.Import | ast.ImportFrom)]
    return names_used("\n".join(map(ast.unparse, imports)))


def test_the_core_imports_no_option():
    paths = [ROOT / "tasks/train_text.py", *(path for folder in LAYERS[:-1] for path in (ROOT / folder).rglob("*.py"))]
    modules = {".".join(["isotrain", *path.relative_to(ROOT).parts]): path.read_text() for path in paths}
    found = {name: sorted(filter(is_option, imported_at_once(source))) for name, source in modules.items()}
    assert found["isotrain.training.rl.collector.py"]
    assert not {name: options for name, options in found.items() if options and not is_option(name)}


def test_plain_sft_imports_no_option(tmp_path):
    settings = {"model.config_path": SAMPLE, "data.train_path": SAMPLE / "train.jsonl", "data.max_seq_len": 128}
    settings |= {"train.max_steps": 2, "train.checkpoint.output_dir": tmp_path}
    code = "import sys; from isotrain.tasks.train_text import main; main(sys.argv[1:]); print(*sys.modules)"
    outcome = command([sys.executable, "-c", code, *flags(settings)], CUDA_VISIBLE_DEVICES="")
    modules = [word for word in outcome.output.split() if word.startswith("isotrain.")]
    assert outcome.status == 0 and "isotrain.training.loop" in modules, outcome.output
    assert not list(filter(is_option, modules))


def test_the_architecture_page_lists_the_whole_spine_and_it_stays_short():
    section = (ROOT / "docs/architecture.md").read_text().partition("## The spine")[2].partition("\n## ")[0]
    listed = re.findall(r"^\| \d+ \| `(\S+)`", section, re.MULTILINE)
    spine = [path for folder in LAYERS[2:-1] for path in (ROOT / folder).glob("[!_]*.py")]
    assert sorted(ROOT / name for name in listed) == sorted([*spine, ROOT / "tasks/train_text.py"])
    assert sum(len((ROOT / name).read_text().splitlines()) for name in listed) <= 4500


@pytest.mark.parametrize("name", ["write_config_reference.py"])
def test_a_generated_page_is_current(name):
    script = runpy.run_path(str(ROOT / "scripts" / name))
    assert script["PAGE"].read_text() == script["render"](), f"run scripts/{name}"
