# MOVED
from isotrain.modeling.options.lora import adapted_config as adapted_config
from isotrain.modeling.options.lora import embedding_rows as embedding_rows
from isotrain.modeling.options.lora import import_bitsandbytes as import_bitsandbytes
from isotrain.modeling.options.lora import import_peft as import_peft
from isotrain.modeling.options.lora import load_settings as load_settings
from isotrain.modeling.options.lora import rename_layers as rename_layers
