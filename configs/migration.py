"""Recipes from elsewhere. VeOmni's is translated as it loads. One of TRL's or axolotl's is answered key by key."""

import logging
from collections.abc import Iterable
from typing import Any

from isotrain.configs.errors import Mistakes, UserError, brief
from isotrain.configs.keys import Key, find_key, members_of
from isotrain.configs.peers import ENTRIES, Entry
from isotrain.configs.recipes import Recipe

log = logging.getLogger(__name__)

Layer = list[tuple[str, Any]]

_MOST_LISTED = 100


def _by_name(*columns: str) -> dict[str, Entry]:
    return {name: entry for entry in ENTRIES for column in columns for name in getattr(entry, column).split()}


_VEOMNI = _by_name("veomni")
_FLAT = _by_name("hf", "trl", "axolotl")
_OWN = _by_name("ours")


def our_name_for(name: str) -> str | None:
    """Returns our key for one of TRL's or axolotl's, if there is one."""
    entry = _FLAT.get(name)
    return (entry and entry.ours) or None


def refuse_flat_recipe(recipe: Recipe, keys: dict[str, Key]) -> None:
    """Raises for a recipe of TRL's or axolotl's, with our name for each of its keys."""
    names = [name for name in recipe.sections if name not in recipe.anchor_holders]
    is_ours = any(find_key(name, keys) or members_of(name, keys) for name in names if name not in _FLAT)
    is_ours = is_ours or bool(recipe.added_keys)
    known = [name for name in names if name in _FLAT and name not in keys and not _is_our_section(recipe, name)]
    if is_ours or not known:
        return
    lines = [f"{recipe.path} is a recipe for TRL or axolotl. Start from configs/text/finetune.yaml, with these keys:"]
    lines += [f"  {name[:80]}: {_advice(_FLAT.get(name))}" for name in names[:_MOST_LISTED]]
    lines.append("Batch sizes count packed rows here. docs/migrating.md says where else meanings differ.")
    raise UserError("\n".join(lines))


def _is_our_section(recipe: Recipe, name: str) -> bool:
    """axolotl's `rl` names a method, and ours holds keys."""
    return name == "rl" and isinstance(recipe.sections[name], dict | None)


def _advice(entry: Entry | None) -> str:
    if entry is None:
        return "no equivalent is known; --help lists the keys"
    if entry.fate == "unneeded":
        return f"not needed ({entry.note})"
    if not entry.ours:
        return f"no such key ({entry.note})"
    if entry.note:
        return f"{entry.ours} ({entry.note})"
    return entry.ours


class VeOmniKeys:
    """Translates the layers of one config, and then says what it did."""

    def __init__(self, keys: dict[str, Key], mistakes: Mistakes) -> None:
        self.keys, self.mistakes = keys, mistakes
        self.is_veomnis = False  # whether any key so far could only be VeOmni's
        self.translated: list[str] = []
        self.unneeded: list[str] = []
        self.differences: dict[str, str] = {}  # by key

    def translate(self, settings: Iterable[tuple[str, Any]], users_own: Iterable[str]) -> Layer:
        """Returns a layer in our keys. Where it has both a key of ours and VeOmni's for the same, ours counts."""
        layer = list(settings)
        kept = tuple(f"{name}." for name in users_own)
        foreign = {name for name, _ in layer if not find_key(name, self.keys) and not f"{name}.".startswith(kept)}
        self.is_veomnis = self.is_veomnis or any(map(self._is_only_veomnis, foreign))

        own_names = {name for name, _ in layer} - foreign
        translated: Layer = []
        for name, typed in layer:
            ours: str | None = name
            if name in foreign and self.is_veomnis:
                ours = self._our_name(name, typed)
            if ours != name and ours in own_names:
                self.unneeded.append(name)
            elif ours:
                translated.append((ours, self._our_value(name, ours, typed)))
        return translated

    def _is_only_veomnis(self, name: str) -> bool:
        """Some of VeOmni's older keys, such as train.lr, are also what a slip in a recipe of ours looks like."""
        entry = _find_entry(name)
        if entry is None or members_of(name, self.keys):
            return False
        is_misplaced = entry.ours.endswith("." + name.rpartition(".")[2])
        return not is_misplaced

    def _our_name(self, name: str, typed: Any) -> str | None:
        """Returns None for a key that sets nothing, and the name itself if it isn't VeOmni's either."""
        current = name
        entry = _find_entry(current)
        while entry and entry.ours.endswith("."):  # a section that has moved
            current = entry.ours + current.removeprefix(entry.veomni)
            if find_key(current, self.keys):
                return current
            entry = _find_entry(current)
        if entry is None:
            return name
        if entry.fate == "translated":
            return entry.ours

        self.differences.pop(name, None)
        if entry.fate == "unneeded" or not typed or typed in entry.idle.split():
            self.unneeded.append(name)
        elif entry.fate == "differs":
            self.differences[name] = entry.note
        else:
            self.mistakes.add(UserError(f"{name} is {brief(typed)}, which isotrain can't follow: {entry.note}."))
        return None

    def _our_value(self, name: str, ours: str, typed: Any) -> Any:
        value = typed
        is_theirs = name != ours or self.is_veomnis or typed == "fsdp1"
        if is_theirs and ours in _OWN and isinstance(typed, str):
            value = _OWN[ours].values.get(typed.lower(), typed)
        if value != typed and name == ours:
            self.translated.append(f"{name} {typed} as {value}")
        elif value != typed:
            self.translated.append(f"{name} {typed} as {ours} {value}")
        elif name != ours:
            self.translated.append(f"{name} as {ours}")
        return value

    def report(self) -> None:
        if self.translated:
            log.info(f"Read from VeOmni's keys: {'; '.join(dict.fromkeys(self.translated))}.")
        if self.unneeded:
            log.info(f"Passed over, since they can't change the result: {', '.join(dict.fromkeys(self.unneeded))}.")
        if self.differences:
            notes = [f"Without {name}, {note}." for name, note in self.differences.items()]
            log.warning(f"This run differs from VeOmni's. {' '.join(notes)}")


def _find_entry(name: str) -> Entry | None:
    """Returns the entry of a key of VeOmni's, or else that of the innermost section that holds it."""
    parts = name.split(".")
    sections = [".".join(parts[:length]) + "." for length in range(len(parts), 0, -1)]
    return next((_VEOMNI[candidate] for candidate in [name, *sections] if candidate in _VEOMNI), None)
