# MOVED
from isotrain.modeling.edges.build import fuse_norms as fuse_norms
