"""Is imported by the fork server, so that no rank pays for these imports again.

Nothing here may start a thread or run a backward pass, since neither survives a fork.
"""

import gc
import importlib

MODULES = [
    "isotrain.tasks.train_text",
    "isotrain.tasks.train_dpo",
    "isotrain.tasks.train_reward",
    "isotrain.tasks.train_rl",
    "numpy.ctypeslib",
    "peft",
    "support.models",
    "support.ranks",
    "support.reference",
    "support.rl",
    "torch._dynamo",
    "torch.distributed.tensor.debug",
    "transformers.models.qwen3.modeling_qwen3",
]

gc.disable()  # imports make many objects and little garbage
try:
    for name in MODULES:
        importlib.import_module(name)
    import torch
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    from isotrain.modeling.options.lora import import_peft

    # The first call builds the table for all families, which every fresh rank would otherwise do again.
    get_checkpoint_conversion_mapping("qwen3")
    if not torch.cuda.is_available():  # with a GPU, bitsandbytes would start CUDA, which doesn't survive a fork
        import_peft()
finally:
    gc.freeze()  # a collection in a rank would otherwise visit, and so copy, every page of the server
    gc.enable()
