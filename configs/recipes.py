"""Reads recipes and overrides as layers of settings. Scalars stay text: `OmegaConf.load` would make 7 of `007`."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from isotrain.common.errors import Mistakes, UserError, brief, reason, suggestion
from isotrain.common.paths import BUNDLED, locate
from isotrain.configs.keys import Key, find_key, members_of
from isotrain.configs.values import MOST_LEVELS, Quoted, Setting

ADDED_KEYS = "added_keys"  # under this name, a recipe lists the keys or sections that a user's own script declares
_MOST_BYTES = 4 * 2**20

Layer = list[Setting]


def read_overrides(argv: Sequence[str], keys: dict[str, Key], mistakes: Mistakes) -> Iterator[Setting]:
    """Reads `--a.b value`, `--a.b=value`, `a.b=value` and a bare `--a.b`."""

    def is_value(word: str) -> bool:
        return not word.startswith("--") and not ("=" in word and find_key(word.partition("=")[0], keys))

    words = [word for word in argv if word != "--"]
    while words:
        word = words.pop(0)
        name, equals, value = word.removeprefix("--").partition("=")
        if equals:
            yield Setting(name, value)
        elif not word.startswith("--"):
            usage = "The recipe comes first, an override is `--a.b value`, a list is `[a,b]`, and a glob needs quotes."
            mistakes.add(UserError(f"Unexpected argument {brief(word)}. {usage}"))
            while words and is_value(words[0]):  # the rest of what a glob matched
                words.pop(0)
        elif words and is_value(words[0]):
            yield Setting(name, words.pop(0))
        elif name in keys and (keys[name].item_type is not bool or keys[name].is_list):
            mistakes.add(UserError(f"--{name} needs a value."))
        else:
            yield Setting(name, "true")


def read_recipe(
    path: Path, keys: dict[str, Key], mistakes: Mistakes, children: tuple[Path, ...] = ()
) -> tuple[list[Layer], list[str]]:
    """Returns the layers of a recipe's bases and its own, and their `added_keys`. `children` extend the recipe."""
    if path.resolve() in children:
        raise UserError(f"{path} extends itself, directly or through another recipe.")
    sections, holders = read_yaml(path, mistakes)
    data = sections.get("data")
    if isinstance(data, dict) and (path.name == "config.yaml" or "template_date" in data):
        data.pop("order", None)  # a run of format 2 stored it with its recipe
    added_keys = sections.pop(ADDED_KEYS, [])
    if not isinstance(added_keys, list) or not all(isinstance(name, str) for name in added_keys):
        raise UserError(f"{path}: {ADDED_KEYS} takes a list of keys or sections, such as [my.smoothing].")
    base = sections.pop("extends", None)
    layer = [
        Setting(name, typed, path, holds_anchors=section in holders or section.startswith("x-"))
        for section, value in sections.items()
        for name, typed in _flatten(section, value, keys)
    ]

    if "${" in str(base):
        from isotrain.configs.options.references import References

        base = References({}, {}).resolve(Setting("extends", base, path)).typed  # no key has its value yet
    if base is None:
        return [layer], added_keys
    if not isinstance(base, str):
        raise UserError(f"{path}: extends takes the path of one recipe.")
    base_path = path.parent / base if (path.parent / base).exists() else Path(locate(base))
    layers, added_by_bases = read_recipe(base_path, keys, mistakes, (*children, path.resolve()))
    return [*layers, layer], added_by_bases + added_keys


def _flatten(name: str, value: Any, keys: dict[str, Key]) -> Iterator[tuple[str, Any]]:
    """Yields the dotted name and the value of each key, and of each field of a dict. An empty section sets nothing."""
    has_fields = isinstance(value, dict) and value
    if has_fields and name not in keys:
        for member, item in value.items():
            yield from _flatten(f"{name}.{member}", item, keys)
    elif has_fields and keys[name].is_dict:
        yield from ((f"{name}.{field}", item) for field, item in value.items())
    elif value or not members_of(name, keys):
        yield name, value


def read_yaml(path: Path, mistakes: Mistakes) -> tuple[dict[str, Any], list[str]]:
    """Returns the file's top-level mapping, and the names in it that hold only anchors."""
    try:
        with open(path, "rb") as file:
            content = file.read(_MOST_BYTES + 1)
        if len(content) > _MOST_BYTES:
            raise UserError(f"{path} is too large for a recipe, at over {_MOST_BYTES >> 20} MiB.")
        text = content.decode(json.detect_encoding(content))
        loader = yaml.SafeLoader(text)
        anchors = loader.anchors  # which it forgets at the end of the document
        root = loader.get_single_node()
    except OSError as error:
        bundled = [f"configs/{recipe.relative_to(BUNDLED)}" for recipe in sorted(BUNDLED.rglob("*.yaml"))]
        raise UserError(f"Can't read the recipe {path}: {reason(error)}.{suggestion(str(path), bundled)}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        cause = "Indent with spaces, and put quotes around values that hold *, :, # or {."
        if "\xa0" in text:
            cause = "The file has no-break spaces, which YAML takes for text."
        raise UserError(f"{path}, line {line}: not valid YAML ({error.problem}). {cause}") from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise UserError(f"{path} is not YAML text in UTF-8: {reason(error)}.") from None
    except RecursionError:
        raise UserError(f"{path} is nested more than {MOST_LEVELS} levels deep.") from None
    if root is None or root.tag.endswith(":null"):
        return {}, []
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} is not a recipe: it should hold sections such as `model:`, `data:` and `train:`.")

    holders = []
    if anchors:
        from isotrain.configs.options.anchors import anchor_holders

        holders = anchor_holders(root, set(anchors.values()), len(text), path)
    return _as_text(root, path, mistakes), holders


def _as_text(node: yaml.Node, path: Path, mistakes: Mistakes, level: int = 0) -> Any:
    """Turns a YAML node into dicts, lists, text and None."""
    if level > MOST_LEVELS:
        raise UserError(f"{path} is nested more than {MOST_LEVELS} levels deep.")
    if node.tag.endswith(":null"):
        return None
    if isinstance(node, yaml.SequenceNode):
        return [_as_text(item, path, mistakes, level + 1) for item in node.value]
    if isinstance(node, yaml.ScalarNode):
        if not node.style and ":\xa0" in node.value:  # pasted from a page; YAML takes it for text
            raise UserError(f"{path}, line {node.start_mark.line + 1}: a no-break space follows a colon.")
        return Quoted(node.value) if node.style else node.value

    # As YAML has it, a mapping's own keys win over those that `<<` merges in, and a list's first over its later.
    merged: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for name, value_node in node.value:
        place = f"{path}, line {name.start_mark.line + 1}"
        if not isinstance(name, yaml.ScalarNode):
            raise UserError(f"{place}: a key's name must be text. Put quotes around a value that starts with {{ or [.")
        value = _as_text(value_node, path, mistakes, level + 1)
        if not name.tag.endswith(":merge"):
            mistakes.require(name.value not in own, f"{place}: {name.value} is set twice.")
            own[name.value] = value
            continue
        for base in reversed(value) if isinstance(value, list) else [value]:
            if not isinstance(base, dict):
                raise UserError(f"{place}: << takes a mapping or a list of them, as in `<<: *base`.")
            merged |= base
    return merged | own
