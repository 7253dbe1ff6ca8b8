"""Finds recipes and reads them, with their bases, as dotted keys and the text that was typed for each."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isotrain.configs.errors import UserError, reason, suggestion
from isotrain.configs.keys import Key, members_of
from isotrain.configs.mistakes import Mistakes
from isotrain.configs.references import References
from isotrain.configs.secrets import redact
from isotrain.configs.yaml_file import read_yaml

ADDED_KEYS = "added_keys"  # under this name, a recipe lists the keys or sections that a user's own script declares

_BUNDLED = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Recipe:
    """Holds one recipe file, with its scalars still as text."""

    path: Path
    sections: dict[str, Any]
    added_keys: list[str]
    anchor_holders: list[str]  # the top-level names that may be there only to hold anchors
    recorded_texts: set[str]  # see `_recorded_texts`


def locate(path: str) -> str:
    """Expands `~`, and finds `configs/...` among the bundled files when the working directory lacks it."""
    path = os.path.expanduser(path)
    bundled = _BUNDLED / path.removeprefix("configs/")
    if path.startswith("configs/") and not os.path.exists(path) and os.path.exists(bundled):
        return str(bundled)
    return path


def read_recipes(path: Path, mistakes: Mistakes, children: tuple[Path, ...] = ()) -> list[Recipe]:
    """Returns the bases of a recipe, and then the recipe itself. `children` are the recipes that extend it."""
    if path.resolve() in children:
        raise UserError(f"{path} extends itself, directly or through another recipe. Remove one `extends`.")
    try:
        sections, anchor_holders = read_yaml(path, mistakes)
    except OSError as error:
        bundled = [f"configs/{recipe.relative_to(_BUNDLED)}" for recipe in sorted(_BUNDLED.rglob("*.yaml"))]
        raise UserError(f"Can't read the recipe {path}: {reason(error)}.{suggestion(str(path), bundled)}") from None
    added_keys = sections.pop(ADDED_KEYS, [])
    if not isinstance(added_keys, list) or not all(isinstance(name, str) for name in added_keys):
        raise UserError(f"{path}: {ADDED_KEYS} takes a list of keys or sections, such as [my.smoothing].")
    try:
        base = References({}, lambda name: None).resolve(sections.pop("extends", None))  # no key has its value yet
    except UserError as error:
        raise UserError(f"{path}: extends: {error}") from None
    recipe = Recipe(path, sections, added_keys, anchor_holders, _recorded_texts(path))
    if base is None:
        return [recipe]
    if not isinstance(base, str):
        raise UserError(f"{path}: extends takes the path of one recipe.")
    base_path = path.parent / base
    if not base_path.exists():
        base_path = Path(locate(base))
    return [*read_recipes(base_path, mistakes, (*children, path.resolve())), recipe]


def _recorded_texts(path: Path) -> set[str]:
    """For a run's config.yaml, returns the texts that the run itself had as values, by the run.json beside it.

    Earlier releases resolved nothing, and so escaped nothing in that file.
    """
    if path.name != "config.yaml":
        return set()
    try:
        waiting = [json.loads(path.with_name("run.json").read_bytes())["recipe"]]
    except (OSError, ValueError, LookupError, TypeError):
        return set()
    texts = set()
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict):
            waiting += value.values()
        elif isinstance(value, list):
            waiting += value
        elif isinstance(value, str):
            texts.add(redact(value))
    return texts


def flatten(sections: dict[str, Any], keys: dict[str, Key], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each dotted name that a recipe sets, with its value. An empty section sets nothing."""
    for short_name, value in sections.items():
        name = prefix + short_name
        if isinstance(value, dict) and value and name not in keys:
            yield from flatten(value, keys, name + ".")
        elif value or not members_of(name, keys):
            yield name, value
