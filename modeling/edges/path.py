from isotrain.modeling.model import ForwardPath

__all__ = ["ForwardPath"]
