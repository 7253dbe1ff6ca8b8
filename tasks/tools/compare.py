"""Implements `isotrain compare`, which says whether two runs have the same metrics at every step."""

import json
from pathlib import Path

from isotrain.common.errors import UserError
from isotrain.common.metrics_file import FINGERPRINT, Line, read_metrics

_COMPARED = ("loss", "grad_norm")
OF_THE_MACHINE = ("step_seconds", "data_seconds", "sampling_seconds", "tokens_per_second", "mfu", "peak_memory_gib")
_RL_LOSS_SIZE = 0.1  # an RL loss is what is left when advantages cancel, and has the rounding error of their size


def compare(first: Path, second: Path, rtol: float) -> tuple[bool, str]:
    """Returns whether they agree, and a sentence that says so, or names the first step that differs or is missing."""
    if not rtol >= 0:
        raise UserError(f"--rtol must be 0 or more, not {rtol}.")
    ours, theirs = _trained_steps(first), _trained_steps(second)
    worst = 0.0
    for step in _steps_of(ours, theirs, first, second):
        if step not in ours or step not in theirs:
            return False, f"Step {step} is missing from {second if step in ours else first}."
        is_rl = any(name in line for name in ("reward", "teacher_kl") for line in (ours[step], theirs[step]))
        for name in _COMPARED:
            our_value = ours[step].get(name)
            their_value = theirs[step].get(name)
            both = f"{our_value} against {their_value}"
            if not isinstance(our_value, int | float) or not isinstance(their_value, int | float):
                return False, f"Step {step} has no finite {name}: {both}."
            size = max(abs(our_value), abs(their_value))
            if is_rl and name == "loss":
                size = max(size, _RL_LOSS_SIZE)
            difference = abs(our_value - their_value) / (size or 1.0)
            if not difference <= rtol:  # also true of NaN
                return False, f"Step {step} differs: {name} is {both} ({difference:.1e} relative, over {rtol:g})."
            worst = max(worst, difference)
    return True, f"The runs agree over {len(ours)} steps: the largest relative difference is {worst:.1e}."


def compare_exactly(first: Path, second: Path) -> tuple[bool, str]:
    """Is like `compare` with no tolerance, for every value that both runs log at a step, apart from the machine's.

    One run may begin later than the other: it has no baseline, or it replays the other from a checkpoint.
    """
    ours, theirs = ({line["step"]: line for line in read_metrics(run)} for run in (first, second))
    steps = _steps_of(ours, theirs, first, second)
    start = max(min(ours, default=steps.start), min(theirs, default=steps.start))
    steps = range(start, steps.stop)

    values = 0
    fingerprinted = []
    for step in steps:
        if step not in ours or step not in theirs:
            before = " The runs agree bit for bit before it." if values else ""
            return False, f"Step {step} is missing from {second if step in ours else first}.{before}"
        shared = [name for name in ours[step] if name in theirs[step] and name not in ("step", *OF_THE_MACHINE)]
        if not shared:
            return False, f"Step {step} has no metric that both runs log."
        for name in shared:
            if ours[step][name] != theirs[step][name]:
                both = f"{json.dumps(ours[step][name])} against {json.dumps(theirs[step][name])}"
                return False, f"Step {step} differs: {name} is {both}."
        values += len(shared)
        if FINGERPRINT in shared:
            fingerprinted.append(step)

    verdict = f"The runs agree bit for bit from step {steps[0]} to step {steps[-1]}, in {values} values."
    if not fingerprinted:
        return True, f"{verdict} Their weights were not compared: that takes train.bitwise in both."
    return True, f"{verdict} Their weights have the same fingerprint, last at step {fingerprinted[-1]}."


def _steps_of(ours: dict[int, Line], theirs: dict[int, Line], first: Path, second: Path) -> range:
    """Returns all steps from the first to the last that either run has."""
    steps = ours.keys() | theirs.keys()
    if not steps:
        raise UserError(f"{first} and {second} have no steps to compare.")
    return range(min(steps), max(steps) + 1)


def _trained_steps(run: Path) -> dict[int, Line]:
    """Returns the lines by their step, without that of a baseline, which only evaluates."""
    lines = read_metrics(run)
    if lines and not any(name in lines[0] for name in _COMPARED):
        lines = lines[1:]
    return {line["step"]: line for line in lines}
