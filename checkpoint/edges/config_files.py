from isotrain.checkpoint.edges.assets import CONFIG, stop_ids_of

__all__ = ["CONFIG", "stop_ids_of"]
