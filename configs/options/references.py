"""Resolves `${oc.env:NAME}`, `${oc.env:NAME,default}` and `${a.real.key}` in a recipe. All else stays text.

OmegaConf's own interpolation would run any resolver, refuse the `${` of a regular expression or a template, and make
1.1 of a default of `1.10`.
"""

import json
import logging
import os
import re
from contextlib import suppress
from dataclasses import MISSING
from functools import cache, partial
from pathlib import Path
from typing import Any

from isotrain.common.errors import UserError
from isotrain.common.secrets import redact
from isotrain.configs.keys import Key, find_key, show
from isotrain.configs.recipes import MOST_REPEATED, Setting, final_value, map_leaves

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
        self.value_of = cache(self._value_of)

    def _value_of(self, name: str) -> Any:
        """Returns the value of a key. For a dict's field, it returns the dict, which may lack the other fields."""
        key = find_key(name, self.keys)
        assert key is not None
        settings = [each for each in self.stack.get(key.name, []) if name == key.name or each.name in (name, key.name)]
        return final_value(key, [self.resolve(setting) for setting in settings])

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
            if match["key"] in os.environ or "." in match["key"]:  # it may have been meant as one
                log.warning(setting.placed(f"{reference} stays text, since it is neither a key nor ${{oc.env:NAME}}."))
            return match[0]
        pairs, is_escaped = divmod(len(match["backslashes"]), 2)
        value = reference if is_escaped else self._look_up(setting, match)
        if not isinstance(value, str):
            raise _mistake(setting, f"{reference} is unset or a list, so it can't be a part of a text.")
        return "\\" * pairs + value

    def _look_up(self, setting: Setting, match: re.Match[str]) -> Any:
        if match["key"]:
            return self._typed_value(setting, match["key"])
        if match["variable"] in os.environ:
            return os.environ[match["variable"]]
        if match["default"] is None:
            raise _mistake(setting, f"the environment variable {match['variable']} is not set.")
        default = match["default"].strip()
        if default == "null":
            return None
        return self._resolve_text(setting, re.sub(r"""(?s)^(['"])(.*)\1$""", r"\2", default))

    def _typed_value(self, setting: Setting, name: str) -> Any:
        """Returns a value as a recipe would hold it. A list key's only item stands for it, as it may in a recipe."""
        value, key = self.value_of(name), find_key(name, self.keys)
        assert key is not None
        if name != key.name:
            value = (value or {}).get(name.removeprefix(key.name + "."), MISSING)
        elif key.is_list and isinstance(value, list) and len(value) == 1:
            value = value[0]
        if value is MISSING:
            raise _mistake(setting, f"${{{name}}} has no value, since nothing sets it.")
        if len(str(value)) > MOST_REPEATED:  # a few references to references can repeat a text billions of times
            raise _mistake(setting, f"${{{name}}} stands for over {MOST_REPEATED:,} characters.")
        return _as_typed(value)


def _mistake(setting: Setting, cause: str) -> UserError:
    return UserError(setting.placed(f"{setting.name}: {cause}"))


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
