"""Notes each graph that `torch.compile` makes, and each call of one."""

import torch
from torch._dynamo.backends.debugging import aot_eager
from transformers.modeling_layers import GradientCheckpointingLayer

from dry import ledger

# What a graph is called for.
BLOCK = "a block"
REST_OF_BLOCK = "more of a block, after a graph break"
OTHER = "no block"


def install(uses_inductor):
    """Without Inductor, graphs are traced and partitioned as usual, and then run one operation at a time."""
    inductor = torch._TorchCompileInductorWrapper.__call__
    last_block_call = None

    def note_call():
        nonlocal last_block_call
        block_call = _running_block_call()
        if block_call is None:
            ledger.note(ledger.GRAPH_CALL, OTHER)
        else:
            ledger.note(ledger.GRAPH_CALL, REST_OF_BLOCK if block_call is last_block_call else BLOCK)
        last_block_call = block_call

    def backend(wrapper, graph, inputs, **options):
        ledger.note(ledger.COMPILATION, OTHER if _running_block_call() is None else BLOCK)
        compiled = inductor(wrapper, graph, inputs, **options) if uses_inductor else aot_eager(graph, inputs)

        def run(*args):
            note_call()
            return compiled(*args)

        return run

    torch._TorchCompileInductorWrapper.__call__ = backend


def _running_block_call():
    """The frame that calls a block, if one's forward pass is running. transformers' blocks share a base class."""
    for frame in ledger.frames():
        if frame.f_code.co_name == "_call_impl" and isinstance(frame.f_locals["self"], GradientCheckpointingLayer):
            return frame
    return None
