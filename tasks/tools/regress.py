"""`isotrain regress` runs a job's first steps, compares them with a stored curve, and says why they differ.

The job's own side of it is `training/options/trial.py`.
"""

import json
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from isotrain.common.errors import UserError, printable, reason, refuse_url, writing
from isotrain.common.metrics_file import CHECKSUM, TRIAL, Line, read_metrics
from isotrain.common.user_code import is_same
from isotrain.configs.keys import show
from isotrain.tasks.tools.curves import OF_THE_MACHINE, relative_difference

Curve = dict[str, Any]

_FORMAT = "isotrain_curve"
_PARTS = {"steps", "bitwise", "recipe", "schedule", "data", "model", "script", "library", "arithmetic", "metrics"}
_MOST_BYTES = 64 << 20
_DEFAULT_STEPS = 10
_TOLERANCES = {"fp32": 1e-4, "bf16": 2e-2}
_RATE_TOLERANCE = 1e-9
_COMPARED = ("loss", "grad_norm", "reward")  # an accuracy jumps when rounding breaks a tie the other way
_RANKS = "the number of ranks"
_OF_ARITHMETIC = re.compile(
    r"train\.(accelerator|micro_batch_size|pad_to_length|gradient_checkpointing|torch_compile|bitwise|enable_full)"
)
_MOST_NAMED = 5
_LAUNCHERS_REPORT = re.compile(r"^[EW]\d{4} .* torch/distributed/elastic/", re.MULTILINE)  # follows the job's own


def regress(path: Path, job: list[str], rewrite: bool, steps: int | None, ranks: list[int] | None, exact: bool) -> bool:
    """Returns whether the job agrees on each number of ranks. With `rewrite`, the first of those gives the curve."""
    stored = _read_curve(path)
    if not job:
        raise UserError("Name the job after --, as torchrun takes it: -- SCRIPT RECIPE [overrides].")
    if not stored and not rewrite:
        raise UserError(f"There is no curve in {path}. Store one with --rewrite.")
    if steps and not rewrite and steps > stored["steps"]:
        raise UserError(f"{path} was stored with --steps {stored['steps']}, so it can't check {steps}.")
    steps = steps or stored.get("steps", _DEFAULT_STEPS)
    ranks = ranks or [stored["arithmetic"][_RANKS] if stored else 1]

    if rewrite:
        request = {"steps": steps, "bitwise": exact or stored.get("bitwise", False)}
        stored, failure = _run(job, ranks[0], request)
        if failure:
            raise failure
        del stored["repeats"], stored["decisive"], stored["new_keys"]
        stored = {_FORMAT: 1} | request | stored
        _write_curve(path, stored)
        print(printable(f"Wrote {path}, from {ranks[0]} rank(s)."), flush=True)
        ranks = ranks[1:]

    agrees = True
    request = {"steps": steps, "bitwise": stored["bitwise"], "template_date": stored["recipe"]["data.template_date"]}
    for count in ranks:
        now, failure = _run(job, count, request)
        is_whole = steps == stored["steps"] and not failure
        is_alike, verdict = _judge(stored, now, exact, is_whole)
        if failure and is_alike:
            raise failure
        print(printable(f"On {count} rank(s): {verdict}" + (f"\n{failure}" if failure else "")), flush=True)
        agrees &= is_alike
    return agrees


def _read_curve(path: Path) -> Curve:
    """Returns nothing if the file is empty or missing, and refuses any other that isn't a curve."""
    refuse_url(path, "CURVE")
    try:
        size = path.stat().st_size
        if path.is_file() and not size:
            return {}
        if path.is_file() and size < _MOST_BYTES:
            with suppress(ValueError, TypeError, KeyError, RecursionError):
                curve: Curve = json.loads(path.read_bytes())
                if curve[_FORMAT] == 1 and curve.keys() >= _PARTS:
                    return curve
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise UserError(f"Can't read {path}: {reason(error)}.") from None
    raise UserError(f"{path} is not a curve that `isotrain regress` stored, so it is left alone. Name another file.")


def _write_curve(path: Path, curve: Curve) -> None:
    with writing(path):
        place = path.resolve()
        place.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=place.parent) as folder:
            Path(folder, "curve").write_text(json.dumps(curve, indent=1) + "\n")
            Path(folder, "curve").replace(place)


def _run(job: list[str], ranks: int, request: dict[str, Any]) -> tuple[Curve, UserError | None]:
    """Returns the job's curve as far as it got, and its failure if it had one. Raises if it never began."""
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    words = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={ranks}", *loopback, *job]
    with tempfile.TemporaryDirectory(prefix="isotrain-") as folder:
        environment = os.environ | {TRIAL: json.dumps(request | {"folder": folder})}
        with subprocess.Popen(words, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as launcher:
            earlier = signal.signal(signal.SIGTERM, lambda *_: launcher.terminate())  # torchrun then ends its ranks
            output = launcher.communicate()[0].decode(errors="replace")
            signal.signal(signal.SIGTERM, earlier)

        output = _LAUNCHERS_REPORT.split(output)[0].rstrip()
        message = output.partition("isotrain: error: ")[2] or "\n" + output[-5000:]
        failure = UserError(f"The job failed on {ranks} rank(s): {message}") if launcher.returncode else None
        if not Path(folder, "trial.json").exists():
            raise failure or UserError("The job ended without training: its script must call `start` or `fit`.")
        lines = read_metrics(Path(folder)) if Path(folder, "metrics.jsonl").exists() else []
        metrics = [{name: value for name, value in line.items() if name not in OF_THE_MACHINE} for line in lines]
        if not metrics:
            failure = failure or UserError("The job ended without a step or an evaluation.")
        return json.loads(Path(folder, "trial.json").read_bytes()) | {"metrics": metrics}, failure


def _judge(stored: Curve, now: Curve, exact: bool, is_whole: bool) -> tuple[bool, str]:
    """A changed recipe, schedule, model or data is a difference by itself, since it may show only in later steps."""
    causes, suspects, arithmetic = _changes(stored, now)
    tolerance = first = 0.0 if exact else _TOLERANCES[stored["recipe"]["train.precision"]]
    has_same_versions = all(name.startswith("isotrain") for name in _differing(stored, now, "library"))
    if now["repeats"] and has_same_versions and not arithmetic:  # so the first step should round as it did
        first = min(tolerance, _TOLERANCES["fp32"])
    difference, worst = _compare_steps(stored["metrics"], now["metrics"], chain([first], repeat(tolerance)), is_whole)
    schedule = None if causes else _compare_schedules(stored["schedule"], now["schedule"])
    if not (difference or causes or schedule):
        closeness = "bit for bit" if exact else f"within {worst:.1e}, of {tolerance:.0e} allowed"
        lines = [f"{len(now['metrics'])} step(s) agree with the curve {closeness}."]
        return True, "\n".join(lines + [f"  Changed: {suspect}." for suspect in suspects])

    lines = [difference or schedule or f"The first {len(now['metrics'])} step(s) agree, but the job is another one."]
    if causes or suspects:
        lines += [f"  Cause: {cause}." for cause in causes or suspects]
        lines += [f"  Also changed: {other}." for other in (suspects if causes else arithmetic)]
    else:
        lines.append(f"  Cause: only the arithmetic ({'; '.join(arithmetic) or 'nothing that is recorded differs'}).")
    return False, "\n".join(lines)


def _compare_steps(stored: list[Line], now: list[Line], limits: Iterable[float], is_whole: bool) -> tuple[str, float]:
    """Returns a sentence on the first step that differs, if one does, and the largest difference before it."""
    worst = 0.0
    for before, line, tolerance in zip(stored, now, limits, strict=False):
        step = before["step"]
        if before.get(CHECKSUM) != line.get(CHECKSUM):
            return f"Step {step} differs: it trains on other tokens.", worst
        for name in sorted(before, key=lambda name: name != "lr"):  # a rate explains what follows it
            is_compared = name.removeprefix("eval_") in _COMPARED
            may_lack = not is_whole or "/" in name  # a source or a set is named after its file, which may move
            if (tolerance and not is_compared and name not in ("lr", "step")) or (may_lack and name not in line):
                continue
            old, new = before[name], line.get(name, "missing")
            difference = 0.0 if old == new else math.inf
            if isinstance(old, float) and isinstance(new, float):
                difference = relative_difference(name, old, new, line)
            if difference > (tolerance if is_compared else min(tolerance, _RATE_TOLERANCE)):
                return f"Step {step} differs: {name} was {json.dumps(old)}, and is {json.dumps(new)}.", worst
            worst = max(worst, difference)
    if is_whole and len(stored) != len(now):
        return f"The job takes {len(now)} step(s), and the curve has {len(stored)}.", worst
    return "", worst


def _compare_schedules(stored: list[float], now: list[float]) -> str | None:
    for point, (old, new) in enumerate(zip(stored, now, strict=True)):
        if not math.isclose(old, new, rel_tol=_RATE_TOLERANCE, abs_tol=_RATE_TOLERANCE * max(stored)):
            return f"The schedule differs at {point / (len(now) - 1):.0%} of the run: lr was {old:g}, and is {new:g}."
    return None


def _changes(stored: Curve, now: Curve) -> tuple[list[str], list[str], list[str]]:
    """Words what has changed: what makes it another job, what may move its curve, and what moves only its last bits."""
    causes, suspects = [], []
    arithmetic = [_as_change(x, stored["arithmetic"], now["arithmetic"]) for x in _differing(stored, now, "arithmetic")]
    for name, value in now["recipe"].items():
        if stored["recipe"].get(name, value if name in now["new_keys"] else None) == value:
            continue
        text = _as_change(name, stored["recipe"], now["recipe"])
        if _OF_ARITHMETIC.match(name):
            arithmetic.append(text)
        elif name in now["decisive"]:
            causes.append(f"the key {text}")
        elif not name.endswith(("_path", ".chat_template")):  # what those name has a fingerprint
            suspects.append(f"the key {text}")
    for kind, found in (("data", causes), ("model", causes), ("script", suspects), ("library", suspects)):
        names = list(_differing(stored, now, kind))
        if kind == "library":
            names = [x if x.startswith("isotrain.") else _as_change(x, stored[kind], now[kind]) for x in names]
        if names:
            more = f", and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
            label = "a library" if kind == "library" else f"the {kind}"
            found.append(label if names == [label] else f"{label} ({', '.join(names[:_MOST_NAMED])}{more})")
    return causes, suspects, arithmetic


def _differing(stored: Curve, now: Curve, kind: str) -> Iterator[str]:
    """Compares what both have. What a job imports, for one, depends on its layout."""
    return (name for name, value in now[kind].items() if not is_same(str(stored[kind].get(name, value)), str(value)))


def _as_change(name: str, before: dict[str, Any], after: dict[str, Any]) -> str:
    return f"{name}: {show(before.get(name))} -> {show(after[name])}"
