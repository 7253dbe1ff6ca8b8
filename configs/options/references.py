"""Resolves `${oc.env:NAME}`, `${oc.env:NAME,default}` and `${a.real.key}` in a recipe. All else stays text.

OmegaConf's own interpolation would run any resolver, refuse the `${` of a regular expression or a template, and make
1.1 of a default of `1.10`.
"""

import json
import logging
import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from isotrain.common.errors import UserError, suggestion
from isotrain.common.secrets import redact
from isotrain.configs.keys import Key, find_key, members_of, show
from isotrain.configs.recipes import MOST_LEVELS, MOST_REPEATED, Setting, final_value, map_leaves

log = logging.getLogger(__name__)

_REFERENCE = re.compile(
    r"""(?<!\\)(?P<backslashes>\\*)\$\{[ ]*(?:
        (?P<key>\w[\w.]*)
        | oc\.env[ ]*:[ ]*(?P<variable>\w+)[ ]*
          (?:,(?P<default>(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*))?  # which may hold references, two deep
    )[ ]*\}""",
    re.VERBOSE,
)


class References:
    """Gives keys their final values, from the settings that `stack` has for each. Only recipes' are resolved."""

    def __init__(self, keys: dict[str, Key], stack: dict[str, list[Setting]]) -> None:
        self.keys, self.stack = keys, stack
        self._values: dict[str, Any] = {}
        self._resolving: list[str] = []

    def value_of(self, name: str) -> Any:
        """Returns the value of a key. For a dict's field, it returns the dict, which may lack the other fields."""
        if name in self._resolving or len(self._resolving) > MOST_LEVELS:
            circle = self._resolving[self._resolving.index(name) :] if name in self._resolving else self._resolving
            raise UserError(f"The references of {' and '.join(sorted(circle))} go in a circle, or too far.")
        if name not in self._values:
            key = find_key(name, self.keys)
            assert key is not None
            settings = self.stack.get(key.name, [])
            if name != key.name:
                settings = [setting for setting in settings if setting.name in (name, key.name)]
            self._resolving.append(name)
            try:
                self._values[name] = final_value(key, [self.resolve(setting) for setting in settings])
            finally:
                self._resolving.pop()
        return self._values[name]

    def resolve(self, setting: Setting) -> Setting:
        """Returns a setting as if the values had been typed in it. A reference alone may give a list or None."""
        return setting._replace(typed=map_leaves(partial(self._resolve_text, setting), setting.typed))

    def _resolve_text(self, setting: Setting, text: Any) -> Any:
        if not setting.recipe or not isinstance(text, str) or "${" not in text or _is_recorded(text, setting.recipe):
            return text
        alone = _REFERENCE.fullmatch(text)
        if alone and not alone["backslashes"] and _is_reference(alone, self.keys):
            return self._look_up(setting, alone)
        return _REFERENCE.sub(partial(self._replace, setting), text)

    def _replace(self, setting: Setting, match: re.Match[str]) -> str:
        """As in OmegaConf, a backslash before a reference makes it text, and two stand for one."""
        reference = match[0].lstrip("\\")
        if not _is_reference(match, self.keys):
            word = match["key"]
            if word in os.environ or ("." in word and members_of(word.partition(".")[0], self.keys)):
                hint = f" Did you mean ${{oc.env:{word}}}?" if word in os.environ else suggestion(word, self.keys)
                log.warning(f"{setting.recipe}: {reference} names no key, so it stays text in {setting.name}.{hint}")
            return match[0]
        pairs, is_escaped = divmod(len(match["backslashes"]), 2)
        value = reference if is_escaped else self._look_up(setting, match)
        if not isinstance(value, str):
            raise setting.mistake(f"{setting.name}: {reference} is unset or a list, so it can't be a part of a text.")
        return "\\" * pairs + value

    def _look_up(self, setting: Setting, match: re.Match[str]) -> Any:
        if match["key"]:
            return self._typed_value(setting, match["key"])
        if match["variable"] in os.environ:
            return os.environ[match["variable"]]
        if match["default"] is None:
            raise setting.mistake(f"{setting.name}: the environment variable {match['variable']} is not set.")
        default = match["default"].strip()
        if default == "null":
            return None
        return self._resolve_text(setting, re.sub(r"""(?s)^(['"])(.*)\1$""", r"\2", default))

    def _typed_value(self, setting: Setting, name: str) -> Any:
        """Returns a value as a recipe would hold it. A list key's only item stands for it, as it may in a recipe."""
        value, key = self.value_of(name), find_key(name, self.keys)
        assert key is not None
        if name != key.name:
            field = name.removeprefix(key.name + ".")
            if field not in (value or {}):
                raise setting.mistake(f"{setting.name}: ${{{name}}} has no value, since nothing sets that field.")
            value = value[field]
        elif key.is_list and len(value or []) == 1:
            value = value[0]
        if len(str(value)) > MOST_REPEATED:  # a few references to references can repeat a text billions of times
            raise setting.mistake(f"{setting.name}: ${{{name}}} stands for over {MOST_REPEATED:,} characters.")
        return _as_typed(value)


def _as_typed(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_typed(item) for item in value]
    if isinstance(value, dict):
        return json.dumps(value)
    return None if value is None else show(value)


def _is_reference(match: re.Match[str], keys: dict[str, Key]) -> bool:
    return bool(match["variable"] or find_key(match["key"], keys))


def _is_recorded(text: str, recipe: Path) -> bool:
    """Says whether a run had this very text as a value. The first release escaped nothing in its config.yaml."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        if recipe.name == "config.yaml":
            recorded = json.loads(recipe.with_name("run.json").read_bytes())["recipe"]
            return json.dumps(redact(text)) in json.dumps(redact(recorded))
    return False


def escape(text: str, keys: dict[str, Key]) -> str:
    """Returns a text for a recipe, with all that would resolve in it escaped."""

    def escape_one(match: re.Match[str]) -> str:
        return match["backslashes"] + "\\" + match[0] if _is_reference(match, keys) else match[0]

    return _REFERENCE.sub(escape_one, text)
