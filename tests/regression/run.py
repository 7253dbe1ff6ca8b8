"""Run recipes under each sharding mode through torchrun, and compare every run with the curve stored beside its recipe.

python tests/regression/run.py                          # the bundled cases
python tests/regression/run.py my.yaml --rewrite        # store my.jsonl, from one rank
python tests/regression/run.py my.yaml --modes zero3
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from isotrain.configs.errors import UserError, printable
from isotrain.configs.loader import load_any_config
from isotrain.configs.metrics_file import read_metrics
from isotrain.tasks.tools.compare import compare

CASES = sorted(Path(__file__).with_name("cases").glob("[!_]*.yaml"))
FSDP = "train.accelerator.fsdp_config."
ZERO3 = {FSDP + "fsdp_mode": "fsdp2", FSDP + "reshard_after_forward": True, "train.accelerator.dp_replicate_size": 1}
MODES = {
    "ddp": (2, ZERO3 | {FSDP + "fsdp_mode": "ddp"}),
    "zero2": (2, ZERO3 | {FSDP + "reshard_after_forward": False}),
    "zero3": (2, ZERO3),
    "hsdp": (4, ZERO3 | {"train.accelerator.dp_replicate_size": 2}),
}
COMMON = {
    "train.precision": "fp32",
    "train.enable_full_determinism": True,
    "train.checkpoint.save_steps": 0,
    "train.checkpoint.save_hf_weights": False,
    "train.wandb.enable": False,
}


def launch(recipe, ranks, settings, folder, timeout):
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = ["-m", f"isotrain.tasks.train_{load_any_config([str(recipe)]).task}", str(recipe)]
    overrides = [f"--{k}={v}" for k, v in (COMMON | settings | {"train.checkpoint.output_dir": folder}).items()]
    words = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={ranks}", *loopback, *script, *overrides]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        try:
            output, _ = job.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            job.terminate()  # torchrun ends its ranks on this signal, which it couldn't if it were killed
            output = job.communicate()[0] + f"No end within {timeout} seconds."
    if job.returncode:
        raise UserError(f"The run failed:\n{output[-3000:]}")


def rewrite(recipe, timeout):
    with tempfile.TemporaryDirectory() as folder:
        launch(recipe, 1, ZERO3 | {"train.accelerator.ulysses_size": 1}, folder, timeout)
        lines = [{name: line[name] for name in ("step", "loss", "grad_norm")} for line in read_metrics(Path(folder))]
    recipe.with_suffix(".jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    print(printable(f"Wrote {recipe.with_suffix('.jsonl')}."), flush=True)


def check(recipes, modes, rtol, timeout):
    """Prints each run's largest relative difference, and returns whether all agree."""
    width, failures = max(len(recipe.stem) for recipe in recipes) + 2, []
    print(" " * width + "".join(f"{mode:>10}" for mode in modes))
    for recipe in recipes:
        print(f"{printable(recipe.stem):{width}}", end="", flush=True)
        for mode in modes:
            try:
                if not (curve := recipe.with_suffix(".jsonl")).exists():
                    raise UserError(f"There is no {curve}: store it with --rewrite.")
                with tempfile.TemporaryDirectory() as folder:
                    launch(recipe, *MODES[mode], folder, timeout)
                    is_same, verdict = compare(Path(folder), curve, rtol)
            except UserError as error:
                is_same, verdict = False, str(error)
            failures += [] if is_same else [f"{recipe.stem}, {mode}: {verdict}"]
            print(f"{verdict.split()[-1].rstrip('.') if is_same else 'FAILED':>10}", end="", flush=True)
        print()
    print("", *map(printable, failures or [f"Every run agrees with its stored curve within {rtol:g}."]), sep="\n")
    return not failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recipes", nargs="*", type=Path, default=CASES)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--rtol", type=float, default=1e-4, help="default: %(default)s")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each run (default: %(default)s)")
    parser.add_argument("--rewrite", action="store_true", help="replace the stored curves")
    options = parser.parse_args()
    try:
        for chosen in options.recipes if options.rewrite else ():
            rewrite(chosen, options.timeout)
    except UserError as error:
        sys.exit(printable(str(error)))
    sys.exit(0 if options.rewrite or check(options.recipes, options.modes, options.rtol, options.timeout) else 1)
