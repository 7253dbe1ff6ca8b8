"""`isotrain plot`: runs' curves, overlaid."""

import math
import os
from pathlib import Path

from isotrain.configs.errors import UserError, import_extra, printable, writing
from isotrain.configs.metrics_file import read_metrics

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
    if output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--output must end in .png, .svg or .pdf, not {output}.")
    curves = [read_metrics(run) for run in runs]
    panels = [name for name in _PANELS if any(name in line for lines in curves for line in lines)]
    if not all(curves) or not panels:
        raise UserError(f"{runs[curves.index([]) if [] in curves else 0]} has no steps to draw yet.")
    matplotlib, figures = (import_extra(x, "isotrain plot", "matplotlib") for x in ("matplotlib", "matplotlib.figure"))

    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none", "axes.formatter.limits": (-3, 6)}):
        columns = 2 if len(panels) <= 4 else 3 if len(panels) <= 6 else 4
        rows = -(-len(panels) // columns)
        figure = figures.Figure((4.2 * columns, 3 * rows + 0.4), dpi=120, layout="constrained")
        for place, name in enumerate(panels, 1):
            axes = figure.add_subplot(rows, columns, place, title=_PANELS[name], xlabel="Step")
            for number, lines in enumerate(curves):
                points = [line for line in lines if name in line]
                values = [line[name] if isinstance(line[name], int | float) else math.nan for line in points]
                style = {"linestyle": _STYLES[number % len(_STYLES)], "marker": "." if len(points) < 30 else ""}
                axes.plot([line["step"] for line in points], values, linewidth=1.2, **style)
            axes.grid(alpha=0.25)
            axes.xaxis.get_major_locator().set_params(integer=True)
        figure.legend(figure.axes[0].lines, _labels(runs), loc="outside upper center", ncols=columns, frameon=False)
        with writing(output):
            figure.savefig(output)


def _labels(runs: list[Path]) -> list[str]:
    """Each path less what all have in common."""
    paths = [run.resolve().parent if run.name == "metrics.jsonl" else run.resolve() for run in runs]
    shared = os.path.commonpath([path.parent for path in paths])
    return [printable(str(path.relative_to(shared))) for path in paths]
