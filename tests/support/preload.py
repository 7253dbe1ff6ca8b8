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
finally:
    gc.freeze()  # a collection in a rank would otherwise visit, and so copy, every page of the server
    gc.enable()
