"""Finds the user's files: one that a recipe names, and the code that a script has imported, which it hashes."""

import hashlib
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

BUNDLED = Path(__file__).resolve().parents[1] / "configs"
_PYTHON = os.path.dirname(os.__file__) + "/"
# These are isotrain, the files that `fingerprint_named` covers, what torch generates, and Python's own hooks.
_NOT_THE_USERS = re.compile(r"isotrain\.|_isotrain_|torch\.|_remote_module|sitecustomize|usercustomize|__mp_main__")


def locate(path: str) -> str:
    """Expands `~`, and finds `configs/...` among the bundled files when the working directory lacks it."""
    path = os.path.expanduser(path)
    bundled = BUNDLED / path.removeprefix("configs/")
    if path.startswith("configs/") and not os.path.exists(path) and os.path.exists(bundled):
        return str(bundled)
    return path


def imported_code() -> dict[str, Path]:
    """Returns the files of the script with its package, of isotrain, and of all that isn't installed, by module."""
    script_package = getattr(sys.modules["__main__"], "__package__", None) or "__main__"
    files = {}
    for name, module in list(sys.modules.items()):
        file = str(_attributes(module).get("__file__"))  # text, since making thousands of paths is slow
        is_own = name.partition(".")[0] in ("__main__", "isotrain", script_package.partition(".")[0])
        if (is_own or not is_installed(file)) and file.endswith(".py") and os.path.isfile(file):
            files[name] = Path(file)
    return files


def _attributes(module: object) -> dict[str, object]:
    """Reads a module without waking it, if it is lazy."""
    return object.__getattribute__(module, "__dict__") if isinstance(module, ModuleType) else {}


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
        if not _NOT_THE_USERS.match(name):
            name = re.sub(r"(transformers_modules\.).*\.", r"\1", name)  # a model's code, wherever its folder is
            digests.setdefault(name, []).append(hashlib.sha256(path.read_bytes()).hexdigest())
    return {name: " ".join(sorted(set(of_name))) for name, of_name in digests.items()}


def is_same(fingerprint: str, other: str) -> bool:
    """Compares the parts that both have. A later release, or a file that is now local, may add one."""
    return all(ours == theirs for ours, theirs in zip(fingerprint.split(":"), other.split(":"), strict=False))


def is_installed(path: str | Path) -> bool:
    """Says whether a file belongs to Python itself or to an installed package."""
    return str(path).startswith(_PYTHON) or "/site-packages/" in str(path) or "/dist-packages/" in str(path)
