"""metrics.jsonl: one JSON object for each step."""

import json
import math
from pathlib import Path
from typing import Any

from isotrain.configs.errors import UserError, reason

Line = dict[str, Any]


class Means:
    """Means by name, kept as sums and counts so that those of several ranks or steps can be added."""

    def __init__(self) -> None:
        self.parts: dict[str, tuple[float, float]] = {}

    def add(self, name: str, total: float, count: float = 1) -> None:
        before = self.parts.get(name, (0.0, 0.0))
        self.parts[name] = (before[0] + total, before[1] + count)

    def __add__(self, other: "Means") -> "Means":
        both = Means()
        for name, part in [*self.parts.items(), *other.parts.items()]:
            both.add(name, *part)
        return both

    def values(self) -> dict[str, float]:
        return {name: float(total / count) if count else math.nan for name, (total, count) in self.parts.items()}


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
