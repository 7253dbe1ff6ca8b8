# MOVED
from isotrain.modeling.edges.meta_model import ADAPTER as ADAPTER
from isotrain.modeling.edges.meta_model import PEFT_PREFIX as PEFT_PREFIX
from isotrain.modeling.edges.meta_model import ROWS as ROWS
from isotrain.modeling.edges.meta_model import base_name as base_name
from isotrain.modeling.edges.meta_model import base_state_dict as base_state_dict
from isotrain.modeling.edges.meta_model import is_adapter as is_adapter
from isotrain.modeling.edges.meta_model import is_within as is_within
from isotrain.modeling.edges.meta_model import peft_name as peft_name
