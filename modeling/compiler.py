"""One compiled graph for each block, with attention and recomputation inside, and one for the head's softmax."""

import functools
import gc
import logging
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.configs.errors import UserError
from isotrain.modeling.compile_check import Forward, find_compile_fault
from isotrain.modeling.experts import make_grouped_mm_traceable, run_collecting_router_logits
from isotrain.modeling.head import Score, Scored, score_logits
from isotrain.modeling.model import Model
from isotrain.modeling.norms import fuse_norms
from isotrain.parallel.bitwise import never_recompiling
from isotrain.parallel.experts import find_split_experts

log = logging.getLogger(__name__)

_INDUCTOR_OPTIONS: dict[str, Any] = {
    "fallback_random": True,  # dropout draws the masks that it would draw eagerly
    "emulate_precision_casts": True,  # bf16 rounds where it would eagerly, so a policy equals its reference
    "triton.mix_order_reduction_non_strict_mode": True,  # or a block compiles again when it passes 5,120 tokens
}


def compile_blocks(model: Model) -> None:
    """Compiles now, and checks the result against the eager path. On any failure, the model stays as it was."""
    log.info("Compiling, which can take a minute the first time.")
    _configure_dynamo()
    make_grouped_mm_traceable()
    options = _INDUCTOR_OPTIONS
    if find_split_experts(model):
        options = options | _prepare_for_exchanges()
    # The compiler fuses a model's own norms with their neighbours. The check's eager side must round as they do.
    blocks = nn.ModuleList(model.blocks)
    for norm in fuse_norms(blocks):
        del norm.forward
    # Blocks of one class share their graph, in which the number of tokens and the boundaries are symbolic.
    forwards = [torch.compile(block.forward, dynamic=True, options=options) for block in model.blocks]
    if model.reads_router_logits:
        forwards = [functools.partial(run_collecting_router_logits, forward) for forward in forwards]
    score: Score = functools.partial(_score_any_rows, torch.compile(score_logits, dynamic=False))

    breaks_before = _graph_breaks()
    with torch._dynamo.config.patch(suppress_errors=False):
        fault = find_compile_fault(model, forwards, score)
    gc.collect()  # the compiler leaves tensors in cycles
    if fault and model.is_bitwise:  # the cause may be this machine's, and eager code rounds otherwise
        raise UserError(
            f"torch.compile can't be used: {fault}. Under train.bitwise it isn't left out unasked: mend that, or set "
            "train.torch_compile.enable to false."
        )
    if fault:
        fuse_norms(blocks)
        log.warning(
            f"torch.compile is not used, which is slower: {fault}. "
            "Set train.torch_compile.enable to false to start without trying it."
        )
        return
    guarded = never_recompiling if model.is_bitwise else _eager_on_failure
    for block, forward in zip(model.blocks, forwards, strict=True):
        block.forward = guarded(forward)
    model.score = guarded(score)
    # A compiled block returns a view of its own buffer. Autograd refuses to change that in place, so nothing is silent.
    warnings.filterwarnings("ignore", message="FSDP2-wrapped module .* returned a view tensor")
    log.info("Compiled, and checked against the eager path.")
    if _graph_breaks() > breaks_before:
        log.warning(
            "A block doesn't compile as one graph, so parts of it run eagerly, or with recomputation all of it. "
            "Attention dropout has that effect, and TORCH_LOGS=graph_breaks shows any other cause."
        )


def _score_any_rows(compiled: Score, logits: Tensor, targets: Tensor, *settings: Any) -> Scored:
    """Leaves only the number of rows symbolic: with a static vocabulary, the softmax takes fewer passes."""
    if len(logits) == 1:  # it would get a graph of its own
        return score_logits(logits, targets, *settings)
    targets = targets.clone()  # or the graph would depend on the tensor that it is a slice of
    for tensor in (logits, targets):
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return compiled(logits, targets, *settings)


def _configure_dynamo() -> None:
    """These settings are private to torch."""
    from torch.fx.experimental import _config as shapes_config

    shapes_config.use_duck_shape = False  # or sizes that happen to be equal at first are taken to stay so
    torch._dynamo.config.specialize_float = True  # scales and epsilons are constants
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True  # router logits are collected once
    # Each kind of layer has a graph for training, one for evaluation and one for a reference model.
    torch._dynamo.config.recompile_limit = 64
    # transformers caches what it knows of the device, which doesn't change. Every rank would warn of it.
    warnings.filterwarnings("ignore", message="Dynamo detected a call to a `functools.lru_cache`")


def _prepare_for_exchanges() -> dict[str, Any]:
    """Lets a block compute on as many rows as other ranks send its experts, and returns more options for Inductor."""
    torch._dynamo.config.capture_dynamic_output_shape_ops = True
    # Reordering goes by a rank's own sizes, and all ranks must make their exchanges in one order.
    return {"reorder_for_peak_memory": False}


def _graph_breaks() -> int:
    """Counts the places where Dynamo split a graph, and the functions that it gave up on."""
    counters = torch._dynamo.utils.counters
    return sum(counters["graph_break"].values()) + sum(counters["unimplemented"].values())


def _eager_on_failure(compiled: Forward) -> Forward:
    """Evaluation's graph is compiled when it is first needed, which may be hours into the run."""
    guarded: Forward = torch._dynamo.config.patch(suppress_errors=True)(compiled)
    return guarded
