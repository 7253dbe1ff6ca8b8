from isotrain.modeling.edges.build import transform_blocks

__all__ = ["transform_blocks"]
