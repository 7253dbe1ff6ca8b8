import subprocess
import sys

from support import write_jsonl

SCRIPT = """
import contextlib, sys
from isotrain.tasks.cli import main
with contextlib.suppress(SystemExit):
    main(["--help"])
assert main(["compare", sys.argv[1], sys.argv[1]]) == 0
assert main(["plot", sys.argv[1], "-o", sys.argv[1] + "/curves.svg"]) == 0
assert main(["compare", "--exact", sys.argv[1], sys.argv[1]]) == 0
assert main(["runs", sys.argv[1]]) == 0
assert main(["regress", sys.argv[1] + "/curve.json", "--", "train.py"]) == 2
assert "torch" not in sys.modules
"""


def test_the_light_commands_run_without_torch(tmp_path):
    write_jsonl(tmp_path / "run.json", [{"recipe": {"train.seed": 1}, "fingerprints": {}}])
    write_jsonl(tmp_path / "metrics.jsonl", [{"step": 1, "loss": 2.0, "grad_norm": 1.0}])
    subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], check=True, timeout=120)
