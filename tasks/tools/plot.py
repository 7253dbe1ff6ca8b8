"""Implements `isotrain plot`, which draws the curves of several runs over each other."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from isotrain.common.errors import UserError, import_extra, printable, refuse_url, suggestion, writing
from isotrain.common.metrics_file import FINGERPRINT, Line, MovingAverage, read_metrics

_PANELS = {
    "loss": "Loss",
    "eval_loss": "Evaluation loss",
    "reward": "Reward",
    "eval_reward": "Evaluation reward",
    "teacher_kl": "KL from the teacher",
    "completion_length": "Completion length",
    "accuracy": "Accuracy",
    "eval_accuracy": "Evaluation accuracy",
    "token_accuracy": "Token accuracy",
    "eval_token_accuracy": "Evaluation token accuracy",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "tokens_per_second": "Tokens a second",
}
_AXES = {"step": "Step", "tokens": "Tokens", "epoch": "Epoch"}
_STYLES = ("-", "--", "-.", ":")  # so that runs which agree don't hide each other
_MARKERS = "s^vD<>px"  # of evaluation sets
_NEVER_SMOOTHED = ("lr", "epoch", "step", "total_tokens", "peak_memory_gib")  # and evaluations
_MOST_PANELS = 48


def plot(
    runs: list[Path], output: Path, metrics: Sequence[str] = (), x: str = "step", smooth: float | None = None
) -> None:
    """Writes a figure with a panel for each of the `metrics`, or else for each usual one that any of the runs has."""
    refuse_url(output, "--output")
    if output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--output must end in .png, .svg or .pdf, not {output}.")
    if smooth is not None and not 0 <= smooth < 1:
        raise UserError(f"--smooth must be at least 0 and below 1, not {smooth}.")
    curves = [read_metrics(run) for run in runs]
    logged: dict[str, Any] = {}
    for run, lines in zip(runs, curves, strict=True):
        if not lines:
            raise UserError(f"{run} has no steps to draw yet.")
        for line in lines:
            logged |= line
    logged.pop(FINGERPRINT, None)
    panels = _choose_panels(metrics, list(logged))
    if not panels:
        raise UserError(f"{runs[0]} has no steps to draw yet.")
    positions = [_positions(run, lines, x) for run, lines in zip(runs, curves, strict=True)]
    matplotlib = import_extra("matplotlib", "isotrain plot", "matplotlib")
    figures = import_extra("matplotlib.figure", "isotrain plot", "matplotlib")

    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none", "axes.formatter.limits": (-3, 6)}):
        columns = _column_count(len(panels))
        rows = math.ceil(len(panels) / columns)
        figure = figures.Figure((4.2 * columns, 3 * rows + 0.4), dpi=120, layout="constrained")
        for place, name in enumerate(panels, 1):
            axes = figure.add_subplot(rows, columns, place, title=printable(_PANELS.get(name, name)), xlabel=_AXES[x])
            sets = [other for other in logged if name.startswith("eval_") and other.startswith(name + "/")]
            handles = []
            for number, lines in enumerate(curves):
                style = {"color": f"C{number % 10}", "linestyle": _STYLES[number % len(_STYLES)]}
                handles.append(_draw_curve(axes, positions[number], lines, name, smooth, style))
                _draw_sets(axes, positions[number], lines, sets, style, adds_legend=number == 0)
            axes.grid(alpha=0.25)
            axes.xaxis.get_major_locator().set_params(integer=x != "epoch", nbins=6)
        figure.legend(handles, _labels(runs), loc="outside upper center", ncols=columns, frameon=False)
        with writing(output):
            figure.savefig(output)


def _choose_panels(asked: Sequence[str], logged: list[str]) -> list[str]:
    panels = list(dict.fromkeys(name.strip() for name in asked if name.strip()))
    for name in panels:
        if name not in logged:
            raise UserError(f"No run has the metric {name}.{suggestion(name, logged)} They have {', '.join(logged)}.")
    if len(panels) > _MOST_PANELS:
        raise UserError(f"--metrics takes at most {_MOST_PANELS} names.")
    return panels or [name for name in _PANELS if name in logged]


def _column_count(panel_count: int) -> int:
    if panel_count <= 4:
        return min(panel_count, 2)
    if panel_count <= 6:
        return 3
    return 4


def _positions(run: Path, lines: list[Line], x: str) -> list[float]:
    """Returns each line's place on the horizontal axis. The first release logged no `total_tokens`."""
    positions: list[float] = []
    for line in lines:
        value = line.get("total_tokens" if x == "tokens" else x)
        if value is None and x == "tokens" and isinstance(line.get("tokens"), int):
            value = line["tokens"] + (positions[-1] if positions else 0)
        if not isinstance(value, int | float):
            raise UserError(f"{run} has no {x} at step {line['step']}. Leave --x out.")
        positions.append(value)
    return positions


def _points(positions: list[float], lines: list[Line], name: str) -> tuple[list[float], list[float]]:
    """Returns the places and the values of one metric, with NaN, which leaves a gap, where a value is null."""
    places = []
    values = []
    for position, line in zip(positions, lines, strict=True):
        if name in line:
            places.append(position)
            values.append(line[name] if isinstance(line[name], int | float) else math.nan)
    return places, values


def _draw_curve(
    axes: Any, positions: list[float], lines: list[Line], name: str, smooth: float | None, style: dict[str, str]
) -> Any:
    """Draws one metric of one run, smoothed over its faint raw values, and returns the line."""
    places, values = _points(positions, lines, name)
    if smooth is None:  # an average over about a twentieth of the run
        smooth = min(0.99, max(0.0, 1 - 20 / max(len(values), 1)))
    if smooth and name not in _NEVER_SMOOTHED and not name.startswith("eval_"):
        axes.plot(places, values, linewidth=0.8, color=style["color"], alpha=0.25)
        values = list(map(MovingAverage(smooth).add, values))
    return axes.plot(places, values, linewidth=1.4, marker="." if len(places) < 30 else "", **style)[0]


def _draw_sets(
    axes: Any, positions: list[float], lines: list[Line], names: list[str], style: dict[str, str], adds_legend: bool
) -> None:
    """Draws a metric for each evaluation set, in its run's colour and with a marker of its own."""
    handles = []
    for number, name in enumerate(names):
        places, values = _points(positions, lines, name)
        marks = {"marker": _MARKERS[number % len(_MARKERS)], "markersize": 4, "markevery": max(1, len(places) // 15)}
        handles += axes.plot(places, values, linewidth=0.7, alpha=0.7, fillstyle="none", **marks, **style)
    if names and adds_legend:
        axes.legend(handles, [printable(name.partition("/")[2]) for name in names], frameon=False, fontsize="small")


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
