from isotrain.checkpoint.store import Tensors

__all__ = ["Tensors"]
