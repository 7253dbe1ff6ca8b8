"""Reads recipes and overrides as layers of settings, and converts what was typed to each key's type.

Scalars stay text until their key is known, since YAML would make 7 of `007` and false of `no`.
"""

import csv
import json
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from isotrain.common.errors import Mistakes, UserError, brief, reason, suggestion
from isotrain.common.user_code import BUNDLED, locate
from isotrain.configs.keys import Key, find_key, members_of

ADDED_KEYS = "added_keys"  # under this name, a recipe lists the keys or sections that a user's own script declares
MOST_LEVELS = 20  # of nesting, in a recipe or a field's value
MOST_REPEATED = 100_000  # characters that aliases may add to a recipe, or a reference to a value
_MOST_BYTES = 4 * 2**20

_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_BOOLEANS = {"true": True, "false": False, "yes": True, "no": False, "on": True, "off": False}
UNSET = (None, "null", "None", "")
# These values are refused unless they are the key's default, which config.yaml must be able to repeat.
_ONLY_AS_DEFAULT = [("", ""), (".inf", math.inf), ("-.inf", -math.inf)]
_LIMITS = {
    "least": (operator.ge, "at least"),
    "above": (operator.gt, "above"),
    "most": (operator.le, "at most"),
    "below": (operator.lt, "below"),
}


class Setting(NamedTuple):
    """Holds what a recipe or an override gives a key, or one field of a dict."""

    name: str
    typed: Any  # text, None, or a list or dict of them
    recipe: Path | None = None
    holds_anchors: bool = False  # then it needn't name a key

    def placed(self, message: object) -> str:
        return f"{self.recipe}: {message}" if self.recipe else str(message)


Layer = list[Setting]


class _Quoted(str):
    """Is text that a recipe has in quotes."""


class _TextLoader(yaml.SafeLoader):
    """Gives dicts, lists, text and None, whatever a value's tag or look."""

    yaml_constructors = {}  # noqa: RUF012

    def construct_scalar(self, node: Any) -> Any:
        if node.tag.endswith(":null"):
            return None
        return _Quoted(node.value) if node.style else node.value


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
            mistakes.append(f"Unexpected argument {brief(word)}. {usage}")
            while words and is_value(words[0]):  # the rest of what a glob matched
                words.pop(0)
        elif words and is_value(words[0]):
            yield Setting(name, words.pop(0))
        elif name in keys and (keys[name].item_type is not bool or keys[name].is_list):
            mistakes.append(f"--{name} needs a value.")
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
    base, added_keys = sections.pop("extends", None), sections.pop(ADDED_KEYS, [])
    if not isinstance(added_keys, list) or not all(isinstance(name, str) for name in added_keys):
        raise UserError(f"{path}: {ADDED_KEYS} takes a list of keys or sections, such as [my.smoothing].")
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
        loader = _TextLoader(text)
        root = loader.get_single_node()
        if root is None or root.tag.endswith(":null"):
            return {}, []
        if not isinstance(root, yaml.MappingNode):
            raise UserError(f"{path} is not a recipe: it should hold sections such as `model:`, `data:` and `train:`.")
        uses = count_uses(root, len(text) + MOST_REPEATED, path)
        for node in uses:
            _check_node(node, path, mistakes)
        holders = [name.value for name, value in root.value if _holds_anchors(value, name, uses)]
        return map_leaves(lambda leaf: leaf, loader.construct_document(root)), holders
    except OSError as error:
        bundled = [f"configs/{recipe.relative_to(BUNDLED)}" for recipe in sorted(BUNDLED.rglob("*.yaml"))]
        raise UserError(f"Can't read the recipe {path}: {reason(error)}.{suggestion(str(path), bundled)}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        remedy = "Indent with spaces, not tabs or no-break spaces, and quote values that hold *, :, # or {."
        raise UserError(f"{path}, line {line}: not valid YAML ({error.problem}). {remedy}") from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise UserError(f"{path} is not YAML text in UTF-8: {reason(error)}.") from None
    except RecursionError:
        raise UserError(f"{path} is nested more than {MOST_LEVELS} levels deep.") from None


def count_uses(root: yaml.Node, most: int, path: object, remedy: str = "Write the values out.") -> Counter[yaml.Node]:
    """Walks the tree with its aliases written out, which ten lines can make billions of values, and gives up early."""
    uses: Counter[yaml.Node] = Counter()
    size = 0
    waiting = [root]
    while waiting:
        node = waiting.pop()
        uses[node] += 1
        size += len(node.value)  # a scalar's characters, or a collection's entries
        if size > most:
            raise UserError(f"{path} repeats too much through its aliases (*name), or an alias holds itself. {remedy}")
        if isinstance(node, yaml.SequenceNode):
            waiting += node.value
        elif isinstance(node, yaml.MappingNode):
            waiting += [part for entry in node.value for part in entry]
    return uses


def _check_node(node: yaml.Node, path: Path, mistakes: Mistakes) -> None:
    """Refuses what PyYAML would misread: it keeps the last of two sections, and takes a pasted space for text."""
    if isinstance(node, yaml.ScalarNode) and not node.style and ":\xa0" in node.value:
        raise UserError(f"{path}, line {node.start_mark.line + 1}: a no-break space follows a colon.")
    seen = set()
    for name, _ in node.value if isinstance(node, yaml.MappingNode) else []:
        if isinstance(name, yaml.ScalarNode) and name.value != "<<":
            if name.value in seen:
                mistakes.append(f"{path}, line {name.start_mark.line + 1}: {name.value} is set twice.")
            seen.add(name.value)


def _holds_anchors(node: yaml.Node, name: yaml.Node, uses: Counter[yaml.Node]) -> bool:
    """Says whether aliases use all that is written under a name. A misspelt section may have an anchor too."""
    if uses[node] > 1:
        return bool(node.start_mark.index > name.start_mark.index)  # or else it is an alias itself
    if isinstance(node, yaml.ScalarNode):
        return False
    values = [value for _, value in node.value] if isinstance(node, yaml.MappingNode) else node.value
    return bool(values) and all(_holds_anchors(value, name, uses) for value in values)


def map_leaves(function: Callable[[Any], Any], value: Any, level: int = 0) -> Any:
    """Applies a function to a scalar, or to each scalar in nested lists and dicts, up to a depth."""
    if level > MOST_LEVELS:
        raise RecursionError
    if isinstance(value, list):
        return [map_leaves(function, item, level + 1) for item in value]
    if isinstance(value, dict):
        return {str(name): map_leaves(function, item, level + 1) for name, item in value.items()}
    return function(value)


def final_value(key: Key, settings: list[Setting]) -> Any:
    """Returns a key's value after its settings. Those of a dict add to each other's fields, but not to its default."""
    value = None if settings else key.default
    for setting in settings:
        try:
            value = _update_fields(key, value or {}, setting) if key.is_dict else _convert(key, setting.typed)
        except UserError as error:
            raise UserError(setting.placed(error)) from None
    return value


def _convert(key: Key, typed: Any) -> Any:
    if (typed, key.default) in _ONLY_AS_DEFAULT:
        return key.default
    if key.optional and typed in UNSET:
        return None
    if key.is_list:
        return [_convert_item(key, item) for item in _list_items(key, typed)]
    return _convert_item(key, typed)


def _update_fields(key: Key, fields: dict[str, Any], setting: Setting) -> dict[str, Any] | None:
    """Sets some fields of a dict such as `model.model_config`. Each is replaced whole, and its name may hold dots."""
    given = setting.typed if setting.name == key.name else {setting.name.removeprefix(key.name + "."): setting.typed}
    guessed = map_leaves(guess_type, given)
    map_leaves(str, guessed)  # checks the depth of what was JSON
    if guessed is None:
        return None if key.optional else {}
    if not isinstance(guessed, dict):
        raise UserError(f"{key.name} holds fields: set one as `--{key.name}.FIELD value`.")
    if key.item_type is Any:
        return fields | guessed
    texts = given if isinstance(given, dict) else map_leaves(str, guessed)
    return fields | {field: _convert_item(key, text) for field, text in texts.items()}


def guess_type(typed: Any) -> Any:
    """Returns a scalar of a field that has no declared type: JSON where the text parses, or else the text.

    A bare `no` or `off` is false, as it is for other keys. As text, a template would take it for true.
    """
    if typed is None:
        return None
    if typed in ("True", "False") or (typed.lower() in _BOOLEANS and not isinstance(typed, _Quoted)):
        return _BOOLEANS[typed.lower()]
    try:
        return json.loads(typed)
    except ValueError:
        return str(typed)


def _list_items(key: Key, typed: Any) -> list[Any]:
    """Returns the items of a YAML list or of `[a,b]`. Anything else is a list of one."""
    if typed in UNSET:
        return []
    if not (isinstance(typed, str) and typed.startswith("[") and typed.endswith("]")):
        return typed if isinstance(typed, list) else [typed]
    with suppress(ValueError):
        if all(isinstance(item, str) for item in json.loads(typed)):
            return list(json.loads(typed))
    inside = typed[1:-1]
    quote = "'" if inside.lstrip().startswith("'") else '"'
    if re.match(r"[^\[]*\]", re.sub(f"{quote}.*?{quote}", "", inside)):  # the first bracket closes before the end
        return [typed]
    try:
        items = next(csv.reader([inside], skipinitialspace=True, quotechar=quote))
    except csv.Error as error:
        raise UserError(f"{key.name} is not a list like [a,b], on one line: {reason(error)}.") from None
    return [re.sub(r"^'(.*)'$", r"\1", item.strip()) for item in items if item.strip()]


def _convert_item(key: Key, typed: Any) -> Any:
    if key.choices:
        if isinstance(typed, str) and typed in key.choices:
            return key.choices[typed]
        raise UserError(f"{key.name} must be one of {', '.join(key.choices)}, not {brief(typed)}.")
    value = _parse(key.item_type, str(typed)) if typed and isinstance(typed, str) else None
    if value is None:
        raise UserError(f"{key.name} must be {_TYPE_NAMES[key.item_type]}, not {brief(typed) if typed else 'empty'}.")
    for limit, bound in key.limits.items():
        holds, words = _LIMITS[limit]
        if key.item_type is not str and not holds(value, bound):
            raise UserError(f"{key.name} must be {words} {bound:,}, not {typed[:80]}.")
    return value


def _parse(kind: type, text: str) -> Any:
    """Returns the text as a `kind`, or None if it isn't one."""
    if kind is bool:
        return (_BOOLEANS | {"1": True, "0": False}).get(text.lower())
    if kind is int and re.fullmatch(r"\d{1,20}(\.\d{1,20})?[eE]\+?\d\d?", text):  # such as 2.6e9
        text = str(Fraction(text))
    with suppress(ValueError):
        value = kind(text)
        if kind is not float or math.isfinite(value):
            return value
    return None
