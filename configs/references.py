"""Resolves `${oc.env:NAME}`, `${oc.env:NAME,default}` and `${a.real.key}` in a recipe. All else stays text.

OmegaConf's own interpolation would run any resolver, and would refuse the `${` of a regular expression or a template.
"""

import json
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from isotrain.common.errors import UserError
from isotrain.common.secrets import redact
from isotrain.configs.keys import Key, find_key, map_leaves, show

_REFERENCE = re.compile(
    r"""(?<!\\)(?P<backslashes>\\*)\$\{[ ]*(?:
        (?P<key>\w[\w.]*)
        | oc\.env[ ]*:[ ]*(?P<variable>\w+)[ ]*
          (?:,(?P<default>(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*))?  # which may hold references, two deep
    )[ ]*\}""",
    re.VERBOSE,
)
_MOST_LENGTH = 100_000  # of a value, since a few references to references can repeat one billions of times


@dataclass(frozen=True)
class References:
    """Resolves the references in what one recipe sets."""

    keys: dict[str, Key]
    value_of: Callable[[str], Any]  # gives a key's final value
    literal: Collection[str] = ()  # texts to leave as they are

    def are_in(self, typed: Any) -> bool:
        if not isinstance(typed, str) or redact(typed) in self.literal:
            return False
        return any(_is_reference(match, self.keys) for match in _REFERENCE.finditer(typed))

    def resolve(self, typed: Any) -> Any:
        """Returns what was typed as if the values had been typed in it. A reference alone may give a list or None."""
        return map_leaves(self._resolve_text, typed)

    def _resolve_text(self, typed: Any) -> Any:
        if not self.are_in(typed):
            return typed
        alone = _REFERENCE.fullmatch(typed)
        if alone and not alone["backslashes"]:
            return self._look_up(alone)
        return _REFERENCE.sub(self._replace, typed)

    def _replace(self, match: re.Match[str]) -> str:
        """As in OmegaConf, a backslash before a reference makes it text, and two stand for one."""
        if not _is_reference(match, self.keys):
            return match[0]
        pairs, is_escaped = divmod(len(match["backslashes"]), 2)
        reference = match[0].lstrip("\\")
        if is_escaped:
            return "\\" * pairs + reference
        value = self._look_up(match)
        if not isinstance(value, str):
            raise UserError(f"{reference} is unset or holds several values, so it can't be a part of a text.")
        return "\\" * pairs + value

    def _look_up(self, match: re.Match[str]) -> Any:
        if match["key"]:
            typed = _as_typed(self.value_of(match["key"]), self.keys.get(match["key"]))
            if len(str(typed)) > _MOST_LENGTH:
                raise UserError(f"{match[0]} stands for over {_MOST_LENGTH:,} characters. Write the value out.")
            return typed
        variable = match["variable"]
        if variable in os.environ:
            return os.environ[variable]
        if match["default"] is None:
            raise UserError(
                f"the environment variable {variable} is not set. Set it, or write ${{oc.env:{variable},DEFAULT}}."
            )
        default = match["default"].strip()
        if default == "null":
            return None
        if len(default) > 1 and default[0] == default[-1] and default[0] in "'\"":
            default = default[1:-1]
        return self.resolve(default)


def _is_reference(match: re.Match[str], keys: dict[str, Key]) -> bool:
    return bool(match["variable"]) or find_key(match["key"], keys) is not None


def _as_typed(value: Any, key: Key | None = None) -> Any:
    """Returns a value as a recipe would hold it. A list key's only item stands for it, as it may in a recipe."""
    if key and key.is_list and value and len(value) == 1:
        value = value[0]
    if value is None:
        return None
    if isinstance(value, list):
        return [_as_typed(item) for item in value]
    if isinstance(value, dict):
        return json.dumps(value)
    return show(value)


def unresolved_names(typed: Any, keys: dict[str, Key]) -> list[str]:
    """Returns each NAME of a `${NAME}` that is no key, and so stays text."""
    return [match["key"] for match in _REFERENCE.finditer(str(typed)) if not _is_reference(match, keys)]


def escape(value: Any, keys: dict[str, Key]) -> Any:
    """Returns a scalar for a recipe, with all that would resolve in it escaped."""

    def escape_one(match: re.Match[str]) -> str:
        if not _is_reference(match, keys):
            return match[0]
        return match["backslashes"] + "\\" + match[0]

    if isinstance(value, str):
        return _REFERENCE.sub(escape_one, value)
    return value
