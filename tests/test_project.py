import ast
import runpy

from support import ROOT

LAYERS = ["configs", "data", "parallel", "modeling", "checkpoint", "training", "tasks"]
PEERS = ("accelerate", "trl", "deepspeed", "datasets", "transformers.Trainer")


def test_a_folder_imports_only_from_those_below_it_and_never_a_peer():
    for level, folder in enumerate(LAYERS):
        for path in (ROOT / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    for name in (".".join(filter(None, [getattr(node, "module", None), x.name])) for x in node.names):
                        assert not name.startswith(PEERS), path
                        assert not name.startswith("isotrain.") or name.split(".")[1] in LAYERS[: level + 1], path


def test_the_config_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "write_config_reference.py"))
    assert script["PAGE"].read_text() == script["render"](), "run scripts/write_config_reference.py"
