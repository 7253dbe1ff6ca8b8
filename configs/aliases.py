"""Released names keep working when a module moves or an argument is renamed, so that copied scripts still run."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")


def moved_module(old: str, new: str) -> None:
    """Makes `import old` give the module `new`. Call it in the `__init__.py` of the folder that `old` was in."""
    folder, _, name = old.rpartition(".")
    sys.modules[old] = importlib.import_module(new)
    setattr(sys.modules[folder], name, sys.modules[old])


def moved_names(module: str, **homes: str) -> Callable[[str], Any]:
    """Returns a `__getattr__` for `module`, which finds each of the names in the module that it has moved to."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(importlib.import_module(homes[name]), name)

    return find


def renamed_argument(old: str, new: str) -> Callable[[Callable[Arguments, Returned]], Callable[Arguments, Returned]]:
    """Lets a function take its keyword argument `new` under the name `old` too."""

    def decorate(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Returned:
            if old in kwargs:
                kwargs[new] = kwargs.pop(old)
            return function(*args, **kwargs)

        return call

    return decorate
