"""Finds recipes and reads them, with their bases, as dotted keys and the text that was typed for each."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from isotrain.configs.errors import UserError, reason, suggestion
from isotrain.configs.keys import Key, members_of
from isotrain.configs.values import MOST_LEVELS

ADDED_KEYS = "added_keys"  # under this name, a recipe lists the keys or sections that a user's own script declares

_BUNDLED = Path(__file__).resolve().parent
_UTF32_MARKS = (b"\xff\xfe\0\0", b"\0\0\xfe\xff")  # YAML's reader knows the other byte order marks
_MOST_BYTES = 4 * 2**20
_MOST_REPEATED = 100_000  # characters that aliases may add


@dataclass(frozen=True)
class Recipe:
    """Holds one recipe file, with its scalars still as text."""

    path: Path
    sections: dict[str, Any]
    added_keys: list[str]


def locate(path: str) -> str:
    """Expands `~`, and finds `configs/...` among the bundled files when the working directory lacks it."""
    path = os.path.expanduser(path)
    bundled = _BUNDLED / path.removeprefix("configs/")
    if path.startswith("configs/") and not os.path.exists(path) and os.path.exists(bundled):
        return str(bundled)
    return path


def read_recipes(path: Path, children: tuple[Path, ...] = ()) -> list[Recipe]:
    """Returns the bases of a recipe, and then the recipe itself. `children` are the recipes that extend it."""
    if path.resolve() in children:
        raise UserError(f"{path} extends itself, directly or through another recipe. Remove one `extends`.")
    sections = _read_yaml(path)
    added_keys = sections.pop(ADDED_KEYS, [])
    if not isinstance(added_keys, list) or not all(isinstance(name, str) for name in added_keys):
        raise UserError(f"{path}: {ADDED_KEYS} takes a list of keys or sections, such as [my.smoothing].")
    base = sections.pop("extends", None)
    recipe = Recipe(path, sections, added_keys)
    if base is None:
        return [recipe]
    if not isinstance(base, str):
        raise UserError(f"{path}: extends takes the path of one recipe.")
    base_path = path.parent / base
    if not base_path.exists():
        base_path = Path(locate(base))
    return [*read_recipes(base_path, (*children, path.resolve())), recipe]


def flatten(sections: dict[str, Any], keys: dict[str, Key], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each dotted name that a recipe sets, with its value. An empty section sets nothing."""
    for short_name, value in sections.items():
        name = prefix + short_name
        if isinstance(value, dict) and value and name not in keys:
            yield from flatten(value, keys, name + ".")
        elif value or not members_of(name, keys):
            yield name, value


def _read_yaml(path: Path) -> dict[str, Any]:
    """Reads a recipe with its scalars left as text. `OmegaConf.load` would turn `no` into False and `007` into 7."""
    try:
        with open(path, "rb") as file:
            content = file.read(_MOST_BYTES + 1)
        if len(content) > _MOST_BYTES:
            raise UserError(
                f"{path} is too large for a recipe, at over {_MOST_BYTES >> 20} MiB. Data goes in data.train_path, "
                "where a folder or a glob can stand for many files."
            )
        stream = content.decode("utf-32") if content.startswith(_UTF32_MARKS) else content
        root = yaml.compose(stream, yaml.SafeLoader)
    except OSError as error:
        bundled = [f"configs/{recipe.relative_to(_BUNDLED)}" for recipe in _BUNDLED.rglob("*.yaml")]
        raise UserError(f"Can't read the recipe {path}: {reason(error)}.{suggestion(str(path), bundled)}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise UserError(
            f"{path}, line {line}: not valid YAML ({error.problem}). Indent with spaces, and put quotes around "
            "values that hold *, : or #."
        ) from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise UserError(f"{path} is not YAML text ({reason(error)}). Save it as UTF-8.") from None
    except RecursionError:
        raise _too_deep(path) from None
    if root is not None:
        _check_size(root, len(content) + _MOST_REPEATED, path)
    sections = _as_text(root, path)
    if not isinstance(sections, dict | None):
        raise UserError(f"{path} is not a recipe: it should hold sections such as `model:`, `data:` and `train:`.")
    return sections or {}


def _check_size(root: yaml.Node, most: int, path: Path) -> None:
    """Walks the tree with its aliases written out, which ten lines can make billions of values, and gives up early."""
    size = 0
    waiting = [(root, 0)]
    while waiting:
        node, level = waiting.pop()
        size += len(node.value)  # a scalar's characters, or a collection's entries
        if level > MOST_LEVELS:
            raise _too_deep(path)
        if size > most:
            raise UserError(f"{path} repeats too much through its aliases (*name). Write the values out.")
        if isinstance(node, yaml.SequenceNode):
            waiting += [(item, level + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            for name, value in node.value:
                waiting += [(name, level + 1), (value, level + 1)]


def _too_deep(path: Path) -> UserError:
    return UserError(f"{path} is nested more than {MOST_LEVELS} levels deep, or an alias holds itself. Flatten it.")


def _as_text(node: yaml.Node | None, path: Path) -> Any:
    """Turns a YAML node into dicts, lists, text and None."""
    if node is None or node.tag.endswith(":null"):
        return None
    if isinstance(node, yaml.SequenceNode):
        return [_as_text(item, path) for item in node.value]
    if not isinstance(node, yaml.MappingNode):
        if ":\xa0" in node.value and not getattr(node, "style", None):  # pasted from a page; YAML takes it for text
            raise UserError(f"{path}, line {node.start_mark.line + 1}: a no-break space follows a colon. Type a space.")
        return node.value
    mapping: dict[str, Any] = {}
    for name_node, value_node in node.value:
        name = name_node.value
        place = f"{path}, line {name_node.start_mark.line + 1}"
        if not isinstance(name, str):
            raise UserError(f"{place}: a key's name must be text. Put quotes around a value that starts with {{ or [.")
        if name in mapping:
            raise UserError(f"{place}: {name} is set twice. Keep one.")
        mapping[name] = _as_text(value_node, path)
    return mapping
