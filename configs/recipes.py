"""Finds recipes and reads them with their bases. Scalars stay text: `OmegaConf.load` would make 7 of `007`."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from isotrain.common.errors import Mistakes, UserError, reason, suggestion
from isotrain.common.paths import BUNDLED, locate
from isotrain.common.secrets import redact
from isotrain.configs.keys import Key, members_of
from isotrain.configs.references import References
from isotrain.configs.values import MOST_LEVELS, Quoted

ADDED_KEYS = "added_keys"  # under this name, a recipe lists the keys or sections that a user's own script declares


_UTF32_MARKS = (b"\xff\xfe\0\0", b"\0\0\xfe\xff")  # YAML's reader knows the other byte order marks
_MOST_BYTES = 4 * 2**20
_MOST_REPEATED = 100_000  # characters that aliases may add


@dataclass(frozen=True)
class Recipe:
    """Holds one recipe file, with its scalars still as text."""

    path: Path
    sections: dict[str, Any]
    added_keys: list[str]
    anchor_holders: list[str]  # the top-level names that may be there only to hold anchors
    recorded_texts: set[str]  # see `_recorded_texts`


def read_recipes(path: Path, mistakes: Mistakes, children: tuple[Path, ...] = ()) -> list[Recipe]:
    """Returns the bases of a recipe, and then the recipe itself. `children` are the recipes that extend it."""
    if path.resolve() in children:
        raise UserError(f"{path} extends itself, directly or through another recipe. Remove one `extends`.")
    try:
        sections, anchor_holders = read_yaml(path, mistakes)
    except OSError as error:
        bundled = [f"configs/{recipe.relative_to(BUNDLED)}" for recipe in sorted(BUNDLED.rglob("*.yaml"))]
        raise UserError(f"Can't read the recipe {path}: {reason(error)}.{suggestion(str(path), bundled)}") from None
    data = sections.get("data")
    if isinstance(data, dict) and (path.name == "config.yaml" or "template_date" in data):
        data.pop("order", None)  # a run of format 2 stored it with its recipe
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


def read_yaml(path: Path, mistakes: Mistakes) -> tuple[dict[str, Any], list[str]]:
    """Returns the file's top-level mapping, and the names in it that may be there only to hold anchors."""
    try:
        with open(path, "rb") as file:
            content = file.read(_MOST_BYTES + 1)
        if len(content) > _MOST_BYTES:
            raise UserError(
                f"{path} is too large for a recipe, at over {_MOST_BYTES >> 20} MiB. Data goes in data.train_path, "
                "where a folder or a glob can stand for many files."
            )
        stream = content.decode("utf-32") if content.startswith(_UTF32_MARKS) else content
        root, anchored = _compose(stream)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        advice = "Indent with spaces, and put quotes around values that hold *, :, # or {."
        if "\xa0".encode() in content:
            advice = "The file has no-break spaces, which YAML takes for text. Type them as spaces."
        raise UserError(f"{path}, line {line}: not valid YAML ({error.problem}). {advice}") from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise UserError(f"{path} is not YAML text ({reason(error)}). Save it as UTF-8.") from None
    except RecursionError:
        raise _too_deep(path) from None
    if root is None or root.tag.endswith(":null"):
        return {}, []
    uses = count_uses(root, len(content) + _MOST_REPEATED, path)
    sections = _as_text(root, path, mistakes)
    if not isinstance(sections, dict):
        raise UserError(f"{path} is not a recipe: it should hold sections such as `model:`, `data:` and `train:`.")

    # One of its anchors must be in use, or a misspelt section that has an anchor would pass for a holder.
    holders = []
    for name, value in root.value:
        own = {node for node in anchored if node.start_mark.index > name.start_mark.index}  # and not aliases
        anchors = _outer_anchors(value, own) or []
        if name.value.startswith("x-") or any(uses[anchor] > 1 for anchor in anchors):
            holders.append(name.value)
    return sections, holders


def _compose(stream: str | bytes) -> tuple[yaml.Node | None, set[yaml.Node]]:
    """Returns the root, and the nodes that have an anchor. `yaml.compose` doesn't tell which those are."""
    loader = yaml.SafeLoader(stream)
    anchors = loader.anchors
    return loader.get_single_node(), set(anchors.values())


def _outer_anchors(node: yaml.Node, anchored: set[yaml.Node]) -> list[yaml.Node] | None:
    """Returns the anchored nodes that between them hold all of a node's values, or None if a value is in none."""
    if node in anchored:
        return [node]
    if isinstance(node, yaml.ScalarNode):
        return None
    children = node.value
    if isinstance(node, yaml.MappingNode):
        children = [value for _, value in node.value]
    anchors = []
    for child in children:
        found = _outer_anchors(child, anchored)
        if found is None:
            return None
        anchors += found
    return anchors


def count_uses(root: yaml.Node, most: int, path: object, remedy: str = "Write the values out.") -> Counter[yaml.Node]:
    """Walks the tree with its aliases written out, which ten lines can make billions of values, and gives up early."""
    uses: Counter[yaml.Node] = Counter()
    size = 0
    waiting = [(root, 0)]
    while waiting:
        node, level = waiting.pop()
        uses[node] += 1
        size += len(node.value)  # a scalar's characters, or a collection's entries
        if level > MOST_LEVELS:
            raise _too_deep(path, remedy)
        if size > most:
            raise UserError(f"{path} repeats too much through its aliases (*name). {remedy}")
        if isinstance(node, yaml.SequenceNode):
            waiting += [(item, level + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            for name, value in node.value:
                waiting += [(name, level + 1), (value, level + 1)]
    return uses


def _too_deep(path: object, remedy: str = "Flatten it.") -> UserError:
    return UserError(f"{path} is nested more than {MOST_LEVELS} levels deep, or an alias holds itself. {remedy}")


def _as_text(node: yaml.Node, path: Path, mistakes: Mistakes) -> Any:
    """Turns a YAML node into dicts, lists, text and None."""
    if node.tag.endswith(":null"):
        return None
    if isinstance(node, yaml.SequenceNode):
        return [_as_text(item, path, mistakes) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return _as_mapping(node, path, mistakes)
    if getattr(node, "style", None):
        return Quoted(node.value)
    if ":\xa0" in node.value:  # pasted from a page; YAML takes it for text
        raise UserError(f"{path}, line {node.start_mark.line + 1}: a no-break space follows a colon. Type a space.")
    return node.value


def _as_mapping(node: yaml.MappingNode, path: Path, mistakes: Mistakes) -> dict[str, Any]:
    """As YAML has it, a mapping's own keys win over those that `<<` merges in, and a list's first over its later."""
    merged: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for name_node, value_node in node.value:
        name = name_node.value
        place = f"{path}, line {name_node.start_mark.line + 1}"
        if not isinstance(name, str):
            raise UserError(f"{place}: a key's name must be text. Put quotes around a value that starts with {{ or [.")
        value = _as_text(value_node, path, mistakes)
        if not name_node.tag.endswith(":merge"):
            mistakes.require(name not in own, f"{place}: {name} is set twice. Keep one.")
            own[name] = value
            continue
        for base in reversed(value) if isinstance(value, list) else [value]:
            if not isinstance(base, dict):
                raise UserError(f"{place}: << takes a mapping or a list of them, as in `<<: *base`.")
            merged |= base
    return merged | own
