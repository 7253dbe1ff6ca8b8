"""metrics.jsonl: one JSON object for each step."""

import json
import math
from pathlib import Path
from typing import Any

from isotrain.configs.errors import UserError, reason

Line = dict[str, Any]


def to_json(line: Line) -> str:
    """JSON has no NaN or infinity, so they are written as null."""
    finite = {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in line.items()}
    return json.dumps(finite, default=str)


def read_metrics(run: Path) -> list[Line]:
    """From a run's folder, or from the file itself. A last line that a crash cut short is left out."""
    path = run / "metrics.jsonl" if run.is_dir() else run
    try:
        *texts, last = path.read_text("utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise UserError(f"Can't read {path}: {reason(error)}. Name a run's folder.") from None
    lines = []
    for number, text in enumerate([*texts, last if last.rstrip().endswith("}") else ""], 1):
        try:
            lines += [json.loads(text)] if text.strip(" \r\0") else []
            if lines and not isinstance(lines[-1]["step"], int):
                raise ValueError
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{path}, line {number}: not a line of metrics. Mend or remove it.") from None
    return lines
