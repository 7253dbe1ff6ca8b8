"""`isotrain compare`: are two runs the same run?"""

from pathlib import Path

from isotrain.configs.errors import UserError
from isotrain.configs.metrics_file import read_metrics

_COMPARED = ("loss", "grad_norm")
_RL_LOSS_SIZE = 0.1  # an RL loss is what is left when advantages cancel, and has the rounding error of their size


def compare(first: Path, second: Path, rtol: float) -> tuple[bool, str]:
    """Whether they agree, and a sentence that says so, or names the first step that differs or is missing."""
    if not rtol >= 0:
        raise UserError(f"--rtol must be 0 or more, not {rtol}.")
    ours, theirs = ({line["step"]: line for line in read_metrics(run)} for run in (first, second))
    steps = sorted(ours.keys() | theirs.keys())
    if not steps:
        raise UserError(f"{first} and {second} have no steps to compare.")
    worst = 0.0
    for step in range(steps[0], steps[-1] + 1):
        if step not in ours or step not in theirs:
            return False, f"Step {step} is missing from {second if step in ours else first}."
        for name in _COMPARED:
            a, b = ours[step].get(name), theirs[step].get(name)
            if not isinstance(a, int | float) or not isinstance(b, int | float):
                return False, f"Step {step} has no finite {name}: {a} against {b}."
            is_rl_loss = name == "loss" and "reward" in ours[step] | theirs[step]
            difference = abs(a - b) / (max(abs(a), abs(b), _RL_LOSS_SIZE * is_rl_loss) or 1.0)
            if not difference <= rtol:
                return (
                    False,
                    f"Step {step} differs: {name} is {a} against {b} ({difference:.1e} relative, over {rtol:g}).",
                )
            worst = max(worst, difference)
    return True, f"The runs agree over {len(steps)} steps: the largest relative difference is {worst:.1e}."
