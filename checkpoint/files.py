"""Files and folders that appear complete or not at all, even if the machine dies."""

import os
import shutil
from pathlib import Path

from torch import Tensor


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
    """Makes an empty folder to fill, which `publish` turns into `folder`."""
    partial = partial_of(folder)
    remove(partial)
    partial.mkdir(parents=True)
    return partial


def publish(partial: Path, folder: Path) -> None:
    """Flushes a filled folder to disk, and renames it to take the place of `folder`."""
    for path in [*partial.rglob("*"), partial]:
        flush(path)
    move_into_place(partial, folder)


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
