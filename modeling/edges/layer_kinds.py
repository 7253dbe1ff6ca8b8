# MOVED
from isotrain.modeling.edges.meta_model import bypassed_layers as bypassed_layers
from isotrain.modeling.edges.meta_model import matrices as matrices
from isotrain.modeling.edges.meta_model import set_precision as set_precision
