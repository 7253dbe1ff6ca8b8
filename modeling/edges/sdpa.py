# MOVED
from isotrain.modeling.attention import Options as Options
from isotrain.modeling.attention import attend_piece as attend_piece
from isotrain.modeling.attention import causal as causal
from isotrain.modeling.attention import masked_attention as masked_attention
from isotrain.modeling.attention import pieces as pieces
