"""Files and folders that appear complete or not at all, even if the machine dies."""

import logging
import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

log = logging.getLogger(__name__)


def is_finite(tensor: Tensor) -> bool:
    """Checks a tensor before it is written. Looking at its extremes needs no temporary of its size."""
    if tensor.numel() == 0 or not tensor.is_floating_point():
        return True
    least, greatest = tensor.aminmax()
    return bool(least.isfinite() and greatest.isfinite())


def holds_something(path: Path) -> bool:
    """Returns whether `path` is a file with content, or a folder with an entry that isn't hidden."""
    if path.is_dir():
        return any(not entry.name.startswith(".") for entry in path.iterdir())
    return path.exists() and path.stat().st_size > 0


def partial_of(path: Path) -> Path:
    """Returns the hidden name that `path` has while it is being written."""
    return path.with_name(f".{path.name}.partial")


def staging(folder: Path) -> Path:
    """Makes an empty folder to fill, which `move_into_place` turns into `folder`."""
    partial = partial_of(folder)
    remove(partial)
    partial.mkdir(parents=True)
    return partial


def move_into_place(partial: Path, folder: Path) -> None:
    """Renames a folder that is on disk already, to take the place of `folder`."""
    remove(folder)
    partial.rename(folder)
    flush(folder.parent)


def remove(path: Path) -> None:
    """Deletes a file or a folder. A folder is renamed first, so that it is never seen half deleted."""
    if path.is_dir() and not path.is_symlink():
        hidden = path.with_name(f".{path.name.lstrip('.')}.deleted")
        shutil.rmtree(hidden, ignore_errors=True)
        path.rename(hidden)
        shutil.rmtree(hidden)
    else:
        path.unlink(missing_ok=True)


def discard(folder: Path, is_own: Callable[[Path], bool]) -> None:
    """Deletes a folder that a run has written. Files that are not its own, as it wrote them, move beside it first."""
    kept = folder.with_name(f"{folder.name}.kept-{uuid.uuid4().hex[:6]}")
    if folder.is_file():
        folder.rename(kept)
    for path in [] if folder.is_symlink() else sorted(folder.rglob("*")):
        if (path.is_symlink() or not path.is_dir()) and not is_own(path):
            target = kept / path.relative_to(folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
    if kept.exists():
        log.info(f"{folder} had files that are not the run's own. They are now in {kept}.")
    remove(folder)


def replace_file(path: Path, text: str) -> None:
    """Writes a text file, so that a reader finds either the old content or the new."""
    partial = partial_of(path)
    partial.write_text(text, "utf-8")
    flush(partial)
    partial.replace(path)


def flush(path: Path) -> None:
    """Waits until a file, or a folder's list of entries, is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
