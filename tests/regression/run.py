"""Run recipes under each sharding mode through torchrun, and compare every run with the curve stored beside its recipe.

python tests/regression/run.py                          # the bundled cases
python tests/regression/run.py my.yaml --rewrite        # store my.jsonl, from one rank
python tests/regression/run.py my.yaml --modes zero3
python tests/regression/run.py my.yaml --exact          # under train.bitwise, with no tolerance
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from isotrain.common.errors import UserError, printable
from isotrain.common.metrics_file import read_metrics
from isotrain.configs.loader import load_any_config
from isotrain.tasks.tools.curves import OF_THE_MACHINE, compare, compare_exactly

CASES = sorted(Path(__file__).with_name("cases").glob("[!_]*.yaml"))
FSDP = "train.accelerator.fsdp_config."
ZERO3 = {FSDP + "fsdp_mode": "fsdp2", FSDP + "reshard_after_forward": True, "train.accelerator.dp_replicate_size": 1}
MODES = {
    "ddp": (2, ZERO3 | {FSDP + "fsdp_mode": "ddp"}),
    "zero2": (2, ZERO3 | {FSDP + "reshard_after_forward": False}),
    "zero3": (2, ZERO3),
    "hsdp": (4, ZERO3 | {"train.accelerator.dp_replicate_size": 2}),
}
ONE_RANK = ZERO3 | {"train.accelerator.ulysses_size": 1}
EXACT = {"train.bitwise": True, "train.accelerator.ulysses_size": 1}
EXACT_MODES = {"zero2": MODES["zero2"], "zero3": MODES["zero3"], "three": (3, ZERO3)}
COMMON = {
    "train.enable_full_determinism": True,
    "train.checkpoint.save_steps": 0,
    "train.checkpoint.save_hf_weights": False,
    "train.wandb.enable": False,
}


def launch(recipe, ranks, settings, folder, timeout):
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = ["-m", f"isotrain.tasks.train_{load_any_config([str(recipe)]).task}", str(recipe)]
    tolerant = {} if settings.get("train.bitwise") else {"train.precision": "fp32", "train.bitwise": False}
    settings = COMMON | tolerant | settings | {"train.checkpoint.output_dir": folder}
    overrides = [f"--{k}={v}" for k, v in settings.items()]
    words = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={ranks}", *loopback, *script, *overrides]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        try:
            output, _ = job.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            job.terminate()  # torchrun ends its ranks on this signal, which it couldn't if it were killed
            output = job.communicate()[0] + f"No end within {timeout} seconds."
    if job.returncode:
        raise UserError(f"The run failed:\n{output[-3000:]}")


def stored_curve(recipe, exact):
    return recipe.with_suffix(".exact.jsonl" if exact else ".jsonl")


def rewrite(recipe, exact, timeout):
    curve = stored_curve(recipe, exact)
    try:
        is_a_curve = not curve.exists() or any("grad_norm" in line for line in read_metrics(curve))
    except UserError:
        is_a_curve = False
    if not is_a_curve:
        raise UserError(f"{curve} is not a stored curve, so it is not replaced. Give the recipe another name.")
    with tempfile.TemporaryDirectory() as folder:
        launch(recipe, 1, ONE_RANK | (EXACT if exact else {}), folder, timeout)
        lines = read_metrics(Path(folder))
    if exact:
        lines = [{name: value for name, value in line.items() if name not in OF_THE_MACHINE} for line in lines]
    else:
        lines = [{name: line[name] for name in ("step", "loss", "grad_norm")} for line in lines]
    stored_curve(recipe, exact).write_text("".join(json.dumps(line) + "\n" for line in lines))
    print(printable(f"Wrote {stored_curve(recipe, exact)}."), flush=True)


def check_exactly(recipes, modes, timeout):
    """Bits depend on the hardware, so none are bundled. A recipe with none stored is compared with one rank's run."""
    failures = 0
    for recipe in recipes:
        with tempfile.TemporaryDirectory() as scratch:
            expected = stored_curve(recipe, exact=True)
            against = expected.name
            if not expected.exists():
                expected, against = Path(scratch, "one"), "one rank"
                launch(recipe, 1, ONE_RANK | EXACT, expected, timeout)
            for mode in modes:
                ranks, layout = EXACT_MODES[mode]
                launch(recipe, ranks, layout | EXACT, Path(scratch, mode), timeout)
                is_same, verdict = compare_exactly(Path(scratch, mode), expected)
                failures += not is_same
                print(printable(f"{recipe.stem}, {mode} against {against}: {verdict}"), flush=True)
    return not failures


def check(recipes, modes, rtol, timeout):
    """Prints each run's largest relative difference, and returns whether all agree."""
    width, failures = max(len(recipe.stem) for recipe in recipes) + 2, []
    print(" " * width + "".join(f"{mode:>10}" for mode in modes))
    for recipe in recipes:
        print(f"{printable(recipe.stem):{width}}", end="", flush=True)
        for mode in modes:
            try:
                if not (curve := stored_curve(recipe, exact=False)).exists():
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
    parser.add_argument("--modes", nargs="+", choices=MODES | EXACT_MODES, help="default: all that apply")
    strictness = parser.add_mutually_exclusive_group()
    strictness.add_argument("--rtol", type=float, default=1e-4, help="default: %(default)s")
    strictness.add_argument(
        "--exact", action="store_true", help="every metric and the weights, in the recipe's precision"
    )
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each run (default: %(default)s)")
    parser.add_argument("--rewrite", action="store_true", help="replace the stored curves")
    options = parser.parse_args()
    known = list(EXACT_MODES if options.exact else MODES)
    modes = options.modes or known
    if not set(modes) <= set(known):
        parser.error(f"{'with' if options.exact else 'without'} --exact, the modes are {', '.join(known)}")
    try:
        if options.rewrite:
            for chosen in options.recipes:
                rewrite(chosen, options.exact, options.timeout)
        elif options.exact:
            sys.exit(not check_exactly(options.recipes, modes, options.timeout))
        else:
            sys.exit(not check(options.recipes, modes, options.rtol, options.timeout))
    except UserError as error:
        sys.exit(printable(str(error)))
