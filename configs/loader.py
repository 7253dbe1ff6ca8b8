"""A recipe and command-line overrides to a checked config."""

import dataclasses
import logging
import os
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml

from isotrain.configs.errors import UserError, brief, reason, suggestion
from isotrain.configs.keys import Key, build, keys_of, show, untyped
from isotrain.configs.schema import TASKS, Config

log = logging.getLogger(__name__)

ConfigT = TypeVar("ConfigT", bound=Config)

_BUNDLED = Path(__file__).resolve().parent
# Setting one key of a pair unsets the other, if that came from a base recipe or an override replaces it.
_ALTERNATIVES = [
    ("model.model_path", "model.config_path"),
    ("train.optimizer.lr_warmup_ratio", "train.optimizer.lr_warmup_steps"),
]


class OtherTask(UserError):
    def __init__(self, name: str, task: str) -> None:
        super().__init__(f"{name} belongs to another task. Run tasks/train_{task}.py, or remove it.")
        self.task = task


def load_any_config(argv: Sequence[str]) -> Config:
    """For the tools, which go by the recipe's sections."""
    try:
        return load_config(Config, argv)
    except OtherTask as error:
        return load_config(TASKS[error.task], argv)


def load_config(schema: type[ConfigT], argv: Sequence[str]) -> ConfigT:
    """Read `[RECIPE] [overrides]`: the schema's defaults, then the recipe's bases, the recipe, and the overrides."""
    keys = keys_of(schema)
    if "--help" in argv or "-h" in argv:
        if os.environ.get("RANK", "0") == "0":
            print(_help(keys))
        raise SystemExit(0)
    if not argv:
        raise UserError("Name a recipe, such as configs/text/qwen3.yaml. --help lists the keys.")
    recipe = locate(argv[0])
    has_recipe = os.path.isfile(recipe) or not (recipe.startswith("-") or "=" in recipe)
    values = dict(schema.defaults)
    for path, tree in _recipes(Path(recipe)) if has_recipe else ():
        try:
            _apply(values, _flatten(tree, keys), keys)
        except UserError as error:
            error.args = (f"{path}: {error}",)
            raise
    _apply(values, _overrides(argv[has_recipe:], keys), keys)
    config: ConfigT = build(schema, values)
    for start, cause in config.switched_off().items():
        for name in (name for name, value in values.items() if name.startswith(start) and value != keys[name].default):
            log.warning(f"{name} does nothing here, since {cause}.")
    return config


def dump_config(config: Config) -> str:
    """A recipe that repeats the run. It never asks to overwrite, so passing it back can't delete anything."""
    tree = dataclasses.asdict(config)
    tree["train"]["checkpoint"]["overwrite"] = False
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)


def locate(path: str) -> str:
    """Expand `~`, and find `configs/...` among the bundled files when the working directory lacks it."""
    path = os.path.expanduser(path)
    bundled = _BUNDLED / path.removeprefix("configs/")
    if path.startswith("configs/") and not os.path.exists(path) and os.path.exists(bundled):
        return str(bundled)
    return path


def _recipes(path: Path, children: tuple[Path, ...] = ()) -> Iterator[tuple[Path, dict[str, Any]]]:
    """A recipe after its bases."""
    if path.resolve() in children:
        raise UserError(f"{path} extends itself, directly or through another recipe. Remove one `extends`.")
    tree = _read_yaml(path)
    base = tree.pop("extends", None)
    if base is not None:
        if not isinstance(base, str):
            raise UserError(f"{path}: extends takes the path of one recipe.")
        beside = path.parent / base
        yield from _recipes(beside if beside.exists() else Path(locate(base)), (*children, path.resolve()))
    yield path, tree


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()
        is_utf32 = content.startswith((b"\xff\xfe\0\0", b"\0\0\xfe\xff"))  # YAML's reader knows the other marks
        tree = _plain(yaml.compose(content.decode("utf-32") if is_utf32 else content, yaml.SafeLoader), path)
    except OSError as error:
        bundled = [f"configs/{recipe.relative_to(_BUNDLED)}" for recipe in _BUNDLED.rglob("*.yaml")]
        raise UserError(f"Can't read the recipe {path}: {reason(error)}.{suggestion(str(path), bundled)}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise UserError(
            f"{path}, line {line}: not valid YAML ({error.problem}). Indent with spaces, and put quotes around "
            "values that hold *, : or #."
        ) from None
    except (yaml.YAMLError, UnicodeError, RecursionError) as error:
        raise UserError(f"{path} is not YAML text ({reason(error)}). Save it as UTF-8.") from None
    if not isinstance(tree, dict | None):
        raise UserError(f"{path} is not a recipe: it should hold sections such as `model:`, `data:` and `train:`.")
    return tree or {}


def _plain(node: yaml.Node | None, path: Path) -> Any:
    """YAML with its scalars left as text, for the declared types to convert."""
    if node is None or node.tag.endswith(":null"):
        return None
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, path) for item in node.value]
    if not isinstance(node, yaml.MappingNode):
        return node.value
    mapping: dict[str, Any] = {}
    for name, value in node.value:
        if str(name.value) in mapping:
            raise UserError(f"{path}, line {name.start_mark.line + 1}: {name.value} is set twice. Keep one.")
        mapping[str(name.value)] = _plain(value, path)
    return mapping


def _flatten(tree: dict[str, Any], keys: dict[str, Key], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        name = prefix + name
        if isinstance(value, dict) and value and name not in keys:
            yield from _flatten(value, keys, name + ".")
        elif value or not _members(name, keys):  # an empty section sets nothing
            yield name, value


def _overrides(argv: Sequence[str], keys: dict[str, Key]) -> Iterator[tuple[str, Any]]:
    words = [word for word in argv if word != "--"]
    while words:
        word = words.pop(0)
        name, equals, value = word.removeprefix("--").partition("=")
        if equals:
            yield name, value
        elif not word.startswith("--"):
            raise UserError(
                f"Unexpected argument {brief(word)}. The recipe comes first, an override is `--a.b value`, a list is "
                "`[a,b]`, and a glob needs quotes."
            )
        elif words and not words[0].startswith("--") and not ("=" in words[0] and _owner(words[0].split("=")[0], keys)):
            yield name, words.pop(0)
        elif name in keys and keys[name].type is not bool:
            raise UserError(f"--{name} needs a value.")
        else:
            yield name, "true"


def _apply(values: dict[str, Any], layer: Iterator[tuple[str, Any]], keys: dict[str, Key]) -> None:
    given = set()
    for name, raw in layer:
        key = _owner(name, keys)
        if key is None:
            raise _unknown(name, keys)
        values[key.name] = _merged(values.get(key.name, {}), name, raw, key) if key.is_mapping else key.convert(raw)
        if values[key.name]:
            given.add(key.name)
    for first, second in _ALTERNATIVES:
        if first in given and second in given:
            raise UserError(f"{first} and {second} are alternatives: set only one.")
        if first in given or second in given:
            values.pop(second if first in given else first, None)


def _merged(fields: dict[str, Any], name: str, raw: Any, key: Key) -> dict[str, Any]:
    value = untyped(raw)
    if name != key.name:
        return fields | {name.removeprefix(key.name + "."): value}
    if not isinstance(value, dict | None):
        raise UserError(f"{name} holds fields: set one as `--{name}.FIELD value`.")
    return {} if value is None else fields | value


def _owner(name: str, keys: dict[str, Key]) -> Key | None:
    """The key that `name` sets: itself, or the mapping that it is a field of."""
    mappings = (key for key in keys.values() if key.is_mapping and name.startswith(key.name + "."))
    return keys.get(name) or next(mappings, None)


def _members(section: str, keys: dict[str, Key]) -> list[str]:
    return [name for name in keys if name.startswith(section + ".")]


def _unknown(name: str, keys: dict[str, Key]) -> UserError:
    if members := _members(name, keys):
        return UserError(f"{name} is a section, not a key. Set a key in it, such as {members[0]}.")
    if (task := name.partition(".")[0]) in TASKS.keys() - {"text"} and not _members(task, keys):
        return OtherTask(name, task)
    misplaced = [known for known in keys if known.rpartition(".")[2] == name.rpartition(".")[2]]
    hint = f" Did you mean {misplaced[0]}?" if len(misplaced) == 1 else suggestion(name, keys)
    return UserError(f"Unknown key {name}.{hint or ' --help lists the keys.'}")


def _help(keys: dict[str, Key]) -> str:
    lines = ["usage: SCRIPT RECIPE.yaml [--key value | --key=value | key=value]...", ""]
    lines += ["A list is [a,b], null unsets a key, and a boolean flag alone means true.", ""]
    for key in keys.values():
        choices = f" One of: {', '.join(key.choices)}." if key.choices else ""
        lines.append(f"  --{key.name}  (default: {show(key.default)})")
        lines += textwrap.wrap(key.meaning + choices, 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)
