# MOVED
from isotrain.modeling.edges.weights import grow_embedding as grow_embedding
