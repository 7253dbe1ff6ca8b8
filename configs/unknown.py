"""Words the error for a name that is no key."""

from isotrain.configs.errors import UserError, close_names, did_you_mean
from isotrain.configs.keys import Key, members_of
from isotrain.configs.migration import our_name_for
from isotrain.configs.schema import TASKS


class OtherTask(UserError):
    """A key is in the section of another task."""

    def __init__(self, name: str, task: str) -> None:
        super().__init__(f"{name} belongs to another task. Run tasks/train_{task}.py, or remove it.")
        self.task = task


class UnknownKey(UserError):
    """A key is in no schema, so it is a typo or belongs to a user's own script."""

    def __init__(self, name: str, hint: str) -> None:
        super().__init__(f"Unknown key {name}.{hint}")
        self.name = name


def unknown(name: str, keys: dict[str, Key]) -> UserError:
    """Returns the error for a name that is no key, with the likeliest remedy."""
    members = members_of(name, keys)
    if members:
        example = min(members, key=lambda member: keys[member].dangerous)
        return UserError(f"{name} is a section, not a key. Set a key in it, such as {example}.")
    section = name.partition(".")[0]
    if section in TASKS and section != "text" and not members_of(section, keys):
        return OtherTask(name, section)
    return UnknownKey(name, did_you_mean(likely_keys(name, keys)) or " --help lists the keys.")


def likely_keys(name: str, keys: dict[str, Key]) -> list[str]:
    """Returns the keys that `name` may stand for. Dangerous ones are left out last, so no other takes their place."""
    candidates = _close_keys(name, keys)
    from_a_peer = our_name_for(name)
    if not candidates and from_a_peer and from_a_peer in keys:
        candidates = [from_a_peer]
    return [known for known in candidates if not keys[known].dangerous]


def _close_keys(name: str, keys: dict[str, Key]) -> list[str]:
    """Looks for a misspelt key in the right section, then for a key in the wrong place, and then at whole names."""
    section, _, last = name.rpartition(".")
    siblings = [known.rpartition(".")[2] for known in keys if known.rpartition(".")[0] == section]
    close = close_names(last, siblings)
    if close:
        return [f"{section}.{sibling}".lstrip(".") for sibling in close]

    # A single word, such as `name` or `enable`, says too little to be looked for in unrelated sections.
    in_reach = members_of(section, keys)
    if not section or "_" in last:
        same_name = [known for known in keys if known.rpartition(".")[2] == last]
        in_reach = same_name or in_reach or list(keys)
    close = close_names(last, dict.fromkeys(known.rpartition(".")[2] for known in in_reach))
    elsewhere = [known for known in in_reach if known.rpartition(".")[2] in close]
    if close and len(elsewhere) == len(close):
        return elsewhere

    close = close_names(name, keys)
    if close or members_of(section, keys):
        return close

    # The name of a mapping's field is the user's own, so only what comes before it can be misspelt.
    return close_names(section, [known for known, key in keys.items() if key.is_mapping])
