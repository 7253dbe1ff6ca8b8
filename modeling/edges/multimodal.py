from isotrain.modeling.edges.names import is_within
from isotrain.modeling.options.multimodal import other_parts, prefixes_in_whole, replace_prefix, with_towers

__all__ = ["is_within", "other_parts", "prefixes_in_whole", "replace_prefix", "with_towers"]
