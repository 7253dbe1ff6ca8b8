"""Finds the files that a recipe names."""

import os
from pathlib import Path

BUNDLED = Path(__file__).resolve().parents[1] / "configs"


def locate(path: str) -> str:
    """Expands `~`, and finds `configs/...` among the bundled files when the working directory lacks it."""
    path = os.path.expanduser(path)
    bundled = BUNDLED / path.removeprefix("configs/")
    if path.startswith("configs/") and not os.path.exists(path) and os.path.exists(bundled):
        return str(bundled)
    return path
