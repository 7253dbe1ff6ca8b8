"""Loads the functions and classes that a recipe names by their file or module, and tells when their code changes."""

import functools
import hashlib
import importlib
import importlib.util
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from isotrain.common.errors import UserError, brief, reason, suggestion
from isotrain.common.user_code import is_installed, locate

Function = Callable[..., Any]

_MODULE_PATH = re.compile(r"(?P<module>[^\W\d]\w*(?:\.[^\W\d]\w*)*)[:.](?P<name>[^\W\d]\w*)")


def names_a_function(entry: str) -> bool:
    """A file with no function counts too, so that it is refused as code and not as a model."""
    return _names_a_file(entry) or (bool(_MODULE_PATH.fullmatch(entry)) and not os.path.isdir(entry))


def split_entry(entry: str) -> tuple[str, str]:
    """Returns the file or the module that an entry names, and the name in it."""
    if entry.endswith(".py"):
        return entry, ""
    place, _, name = entry.rpartition(":" if ":" in entry else ".")
    return place, name


def load_function(key: str, entry: str, kind: str = "function") -> Function:
    """Returns the function or class that `entry` names. `key` is the config key that holds the entry, for messages."""
    module, _ = _import(key, entry)
    _, name = split_entry(entry)
    function: Function | None = getattr(module, name, None)
    if not callable(function):
        raise UserError(f"{key}: {entry} names no {kind}, as file.py:{kind} does.{suggestion(name, dir(module))}")
    return function


def fingerprint_named(entries_by_key: dict[str, list[str]]) -> dict[str, str]:
    """By each file or module that an entry names, hashes that and the files in its folder that it imports."""
    digests = {}
    for key, entries in entries_by_key.items():
        for entry in filter(names_a_function, entries):
            (place, _), (_, files) = split_entry(entry), _import(key, entry)
            digests[place] = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
    return digests


def describe(error: BaseException) -> str:
    """Describes an error in a user's code, with the last line outside libraries, since no traceback is shown."""
    location = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        path = Path(frame.f_code.co_filename)
        is_ours = frame.f_globals.get("__name__", "").startswith("isotrain.")
        if not is_ours and not is_installed(path) and path.suffix == ".py":
            location = f" ({path.name}, line {line})"
    return f"{type(error).__name__}: {reason(error)}{location}"


def _names_a_file(entry: str) -> bool:
    return ".py:" in entry or entry.endswith(".py")


def _import(key: str, entry: str) -> tuple[ModuleType, list[Path]]:
    if not names_a_function(entry):
        raise UserError(f"{key}: {brief(entry)} is neither file.py:name nor module:name.")
    place, _ = split_entry(entry)
    source: Path | str = place
    if _names_a_file(entry):
        source = Path(locate(place)).resolve()
        if not source.is_file():
            raise UserError(f"{key}: there is no file {place}. Give its path from the working directory.")
    try:
        return _import_once(source)
    except (Exception, SystemExit) as error:
        is_missing = isinstance(error, ModuleNotFoundError) and f"{place}.".startswith(f"{error.name}.")
        if is_missing and isinstance(source, str):
            raise UserError(f"{key}: there is no module {place}. Install it, or name a file as file.py:name.") from None
        raise UserError(f"{key}: importing {place} failed with {describe(error)}.") from None


@functools.cache
def _import_once(source: Path | str) -> tuple[ModuleType, list[Path]]:
    """Returns a module and its files. It runs once, so that a tool and a reward from one file share its state."""
    known = set(sys.modules)
    if isinstance(source, Path):
        module = _run_file(source)
    else:
        sys.path.append(os.getcwd())  # under torchrun, only the script's folder is there
        module = importlib.import_module(source)
    if not getattr(module, "__file__", None):
        return module, []

    own_file = Path(str(module.__file__))
    files = {own_file}
    for name in sys.modules.keys() - known:
        path = Path(inspect.getattr_static(sys.modules[name], "__file__", None) or "")
        is_beside = path.is_relative_to(own_file.parent) and not is_installed(path)
        is_own = name.startswith(f"{module.__name__}.") or (is_beside and not name.startswith("isotrain."))
        if is_own and path.suffix == ".py":
            files.add(path)
    return module, sorted(filter(Path.is_file, files))


def _run_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_isotrain_user_{len(sys.modules)}", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    sys.path.append(str(path.parent))  # it may import the files beside it, as it could when run as a script
    spec.loader.exec_module(module)
    return module
