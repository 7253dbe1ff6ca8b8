"""Implements `isotrain plot`, which draws the curves of several runs over each other."""

import math
import os
from pathlib import Path
from typing import Any

from isotrain.configs.errors import UserError, import_extra, printable, writing
from isotrain.configs.metrics_file import Line, read_metrics
from isotrain.configs.paths import refuse_url

_PANELS = {
    "loss": "Loss",
    "eval_loss": "Evaluation loss",
    "reward": "Reward",
    "eval_reward": "Evaluation reward",
    "completion_length": "Completion length",
    "accuracy": "Accuracy",
    "eval_accuracy": "Evaluation accuracy",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "tokens_per_second": "Tokens a second",
}
_STYLES = ("-", "--", "-.", ":")  # so that runs which agree don't hide each other


def plot(runs: list[Path], output: Path) -> None:
    """Writes a figure with a panel for each metric that any of the runs has."""
    refuse_url(output, "--output", is_output=True)
    if output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--output must end in .png, .svg or .pdf, not {output}.")
    curves = [read_metrics(run) for run in runs]
    logged: set[str] = set()
    for run, lines in zip(runs, curves, strict=True):
        if not lines:
            raise UserError(f"{run} has no steps to draw yet.")
        logged.update(*lines)
    panels = [name for name in _PANELS if name in logged]
    if not panels:
        raise UserError(f"{runs[0]} has no steps to draw yet.")
    matplotlib = import_extra("matplotlib", "isotrain plot", "matplotlib")
    figures = import_extra("matplotlib.figure", "isotrain plot", "matplotlib")

    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none", "axes.formatter.limits": (-3, 6)}):
        columns = _column_count(len(panels))
        rows = math.ceil(len(panels) / columns)
        figure = figures.Figure((4.2 * columns, 3 * rows + 0.4), dpi=120, layout="constrained")
        for place, name in enumerate(panels, 1):
            axes = figure.add_subplot(rows, columns, place, title=_PANELS[name], xlabel="Step")
            for number, lines in enumerate(curves):
                _draw_curve(axes, lines, name, _STYLES[number % len(_STYLES)])
            axes.grid(alpha=0.25)
            axes.xaxis.get_major_locator().set_params(integer=True)
        figure.legend(figure.axes[0].lines, _labels(runs), loc="outside upper center", ncols=columns, frameon=False)
        with writing(output):
            figure.savefig(output)


def _column_count(panel_count: int) -> int:
    if panel_count <= 4:
        return 2
    if panel_count <= 6:
        return 3
    return 4


def _draw_curve(axes: Any, lines: list[Line], name: str, linestyle: str) -> None:
    """Draws one metric of one run, with a gap where its value is null."""
    steps = []
    values = []
    for line in lines:
        if name in line:
            is_number = isinstance(line[name], int | float)
            steps.append(line["step"])
            values.append(line[name] if is_number else math.nan)
    marker = "." if len(steps) < 30 else ""
    axes.plot(steps, values, linewidth=1.2, linestyle=linestyle, marker=marker)


def _labels(runs: list[Path]) -> list[str]:
    """Returns each run's path, without the folders that all of them have in common."""
    paths = []
    for run in runs:
        path = run.resolve()
        if run.name == "metrics.jsonl":
            path = path.parent
        paths.append(path)
    shared = os.path.commonpath([path.parent for path in paths])
    return [printable(str(path.relative_to(shared))) for path in paths]
