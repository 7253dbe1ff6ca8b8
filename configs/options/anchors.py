"""Bounds what a YAML file's aliases repeat, and finds the entries that are there only to hold their anchors."""

from collections import Counter

import yaml

from isotrain.common.errors import UserError

_MOST_REPEATED = 100_000  # characters that aliases may add to a recipe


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


def anchor_holders(root: yaml.MappingNode, anchored: set[yaml.Node], length: int, path: object) -> list[str]:
    """Returns the top-level names whose values all lie under anchors.

    One of those must be in use, or a misspelt section that has an anchor would pass for a holder.
    """
    uses = count_uses(root, length + _MOST_REPEATED, path)
    holders = []
    for name, value in root.value:
        own = {node for node in anchored if node.start_mark.index > name.start_mark.index}  # and not aliases
        if any(uses[anchor] > 1 for anchor in _outer_anchors(value, own) or []):
            holders.append(name.value)
    return holders


def _outer_anchors(node: yaml.Node, anchored: set[yaml.Node]) -> list[yaml.Node] | None:
    """Returns the anchored nodes that between them hold all of a node's values, or None if a value is in none."""
    anchors = []
    waiting = [node]
    while waiting:
        node = waiting.pop()
        if node in anchored:
            anchors.append(node)
        elif isinstance(node, yaml.ScalarNode):
            return None
        elif isinstance(node, yaml.MappingNode):
            waiting += [value for _, value in node.value]
        else:
            waiting += node.value
    return anchors
