"""Implements `isotrain compare`, which says whether two runs have the same loss and gradient norm at every step."""

from pathlib import Path

from isotrain.configs.errors import UserError
from isotrain.configs.metrics_file import Line, read_metrics

_COMPARED = ("loss", "grad_norm")
_RL_LOSS_SIZE = 0.1  # an RL loss is what is left when advantages cancel, and has the rounding error of their size


def compare(first: Path, second: Path, rtol: float) -> tuple[bool, str]:
    """Returns whether they agree, and a sentence that says so, or names the first step that differs or is missing."""
    if not rtol >= 0:
        raise UserError(f"--rtol must be 0 or more, not {rtol}.")
    ours, theirs = _trained_steps(first), _trained_steps(second)
    steps = sorted(ours.keys() | theirs.keys())
    if not steps:
        raise UserError(f"{first} and {second} have no steps to compare.")
    worst = 0.0
    for step in range(steps[0], steps[-1] + 1):
        if step not in ours:
            return False, f"Step {step} is missing from {first}."
        if step not in theirs:
            return False, f"Step {step} is missing from {second}."
        is_rl = "reward" in ours[step] or "reward" in theirs[step]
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
    return True, f"The runs agree over {len(steps)} steps: the largest relative difference is {worst:.1e}."


def _trained_steps(run: Path) -> dict[int, Line]:
    """Returns the lines by their step, without that of a baseline, which only evaluates."""
    lines = read_metrics(run)
    if lines and not any(name in lines[0] for name in _COMPARED):
        lines = lines[1:]
    return {line["step"]: line for line in lines}
