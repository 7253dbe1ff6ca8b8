# MOVED
from isotrain.modeling.options.lora import trained_rows as trained_rows
