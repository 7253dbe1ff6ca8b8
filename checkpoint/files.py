"""Files and folders that appear whole or not at all, even if the machine dies."""

import os
import shutil
from pathlib import Path

from torch import Tensor


def is_finite(tensor: Tensor) -> bool:
    """Checked before any tensor is written, with no temporary of its size."""
    return not tensor.numel() or not tensor.is_floating_point() or all(x.isfinite() for x in tensor.aminmax())


def partial_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def staging(folder: Path) -> Path:
    """An empty folder to fill, which `publish` turns into `folder`."""
    partial = partial_of(folder)
    remove(partial)
    partial.mkdir(parents=True)
    return partial


def publish(partial: Path, folder: Path) -> None:
    for path in [*partial.rglob("*"), partial]:
        flush(path)
    remove(folder)
    partial.rename(folder)
    flush(folder.parent)


def remove(path: Path) -> None:
    """A folder is renamed first, so that it is never seen half deleted."""
    if path.is_dir() and not path.is_symlink():
        doomed = path.with_name(f".{path.name.lstrip('.')}.deleted")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(path.rename(doomed))
    else:
        path.unlink(missing_ok=True)


def replace_file(path: Path, text: str) -> None:
    partial = partial_of(path)
    partial.write_text(text, "utf-8")
    flush(partial)
    partial.replace(path)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
