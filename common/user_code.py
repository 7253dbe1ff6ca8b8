"""Finds the user's own code that a script has imported, and tells when it changes."""

import hashlib
import inspect
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

# These are isotrain, what torch generates, Python's own hooks, and the files that `fingerprint_named` covers.
_NOT_THE_USERS = (
    "isotrain.",
    "torch.",
    "_remote_module",
    "sitecustomize",
    "usercustomize",
    "__mp_main__",
    "_isotrain_",
)


def imported_code() -> dict[str, Path]:
    """Returns the files of the script with its package, of isotrain, and of all that isn't installed, by module."""
    script_package = getattr(sys.modules["__main__"], "__package__", None) or "__main__"
    files = {}
    for name, module in list(sys.modules.items()):
        path = Path(inspect.getattr_static(module, "__file__", None) or "")
        is_own = name.partition(".")[0] in ("__main__", "isotrain", script_package.partition(".")[0])
        if (is_own or not is_installed(path)) and path.suffix == ".py" and path.is_file():
            files[name] = path
    return files


def fingerprint_imports(earlier: Iterable[str] = ()) -> dict[str, str]:
    """Hashes the user's modules that are imported, and those of the `earlier` ones that may be imported later."""
    files = imported_code()
    for name in set(earlier) - files.keys():
        places = [Path(folder, *name.split(".")) for folder in sys.path]
        candidates = [file for place in places for file in (place.with_suffix(".py"), place / "__init__.py")]
        if found := next(filter(Path.is_file, candidates), None):
            files[name] = found
    digests: dict[str, list[str]] = {}
    for name, path in sorted(files.items()):
        if not name.startswith(_NOT_THE_USERS):
            name = re.sub(r"(transformers_modules\.).*\.", r"\1", name)  # a model's code, wherever its folder is
            digests.setdefault(name, []).append(hashlib.sha256(path.read_bytes()).hexdigest())
    return {name: " ".join(sorted(set(of_name))) for name, of_name in digests.items()}


def is_installed(path: Path) -> bool:
    """Says whether a file belongs to Python itself or to an installed package."""
    return path.is_relative_to(Path(os.__file__).parent) or not {"site-packages", "dist-packages"}.isdisjoint(
        path.parts
    )
