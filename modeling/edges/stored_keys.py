# MOVED
from isotrain.modeling.edges.weights import StoredKeys as StoredKeys
from isotrain.modeling.edges.weights import as_stored as as_stored
