"""Compiles each block and the head's softmax, and checks at start-up that they give what eager code does."""

import functools
import gc
import itertools
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from isotrain.common.errors import UserError, reason
from isotrain.data.batch import Batch, Sample, collate
from isotrain.modeling.attention import Options, attend_piece, pieces
from isotrain.modeling.edges.build import fuse_norms
from isotrain.modeling.edges.hf_config import vocab_size
from isotrain.modeling.head import Head, Score, Scored, score_logits, split_evenly
from isotrain.modeling.model import MIXER_BREAK, Model, OwnTokens
from isotrain.modeling.options.experts import (
    collected_router_logits,
    make_grouped_mm_traceable,
    run_collecting_router_logits,
)
from isotrain.parallel.edges.process import is_machine_fault
from isotrain.parallel.edges.tensors import local
from isotrain.parallel.options.experts import find_split_experts, without_exchanges
from isotrain.parallel.sharding import reshard

log = logging.getLogger(__name__)

_INDUCTOR_OPTIONS: dict[str, Any] = {
    "fallback_random": True,  # dropout draws the masks that it would draw eagerly
    "emulate_precision_casts": True,  # bf16 rounds where it would eagerly, so a policy equals its reference
    "triton.mix_order_reduction_non_strict_mode": True,  # or a block compiles again when it passes 5,120 tokens
}

Forward = Callable[..., Any]

# The compiler tunes its kernels to the first size that it sees, so on a GPU this is a realistic one. No tile
# divides it, so the kernels' last, partial tiles are checked too.
_TOKENS = {"cpu": 97, "cuda": 4093}
_ROWS_COMPARED = 64  # the eager softmax and the comparison take some 14 bytes for each logit, so they go in pieces
_LONGEST_DOCUMENT = 1000
_MOST_REROUTED = 0.25  # of a block's tokens


def compile_blocks(model: Model) -> bool:
    """Compiles now, and tells whether that gave the eager path's results. If not, the model stays as it was."""
    log.info("Compiling, which can take a minute the first time.")
    _configure_dynamo()
    make_grouped_mm_traceable()
    options = _INDUCTOR_OPTIONS
    if find_split_experts(model):
        torch._dynamo.config.capture_dynamic_output_shape_ops = True  # other ranks decide how many rows experts get
        # Reordering goes by a rank's own sizes, and all ranks must make their exchanges in one order.
        options = options | {"reorder_for_peak_memory": False}
    # The compiler fuses a model's own norms with their neighbours. The check's eager side must round as they do.
    blocks = nn.ModuleList(model.blocks)
    for norm in fuse_norms(blocks):
        del norm.forward
    # Blocks of one class share their graph, in which the number of tokens and the boundaries are symbolic.
    forwards = [torch.compile(block.forward, dynamic=True, options=options) for block in model.blocks]
    if model.routers and model.routers.reads_logits:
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
        log.warning(f"torch.compile is not used, which is slower: {fault}.")
        return False
    guarded = never_recompiling if model.is_bitwise else _eager_on_failure
    for block, forward in zip(model.blocks, forwards, strict=True):
        block.forward = guarded(forward)
    model.score = guarded(score)
    # A compiled block returns a view of its own buffer. Autograd refuses to change that in place, so nothing is silent.
    warnings.filterwarnings("ignore", message="FSDP2-wrapped module .* returned a view tensor")
    log.info("Compiled, and checked against the eager path.")
    if _graph_breaks() > breaks_before:
        log.warning("A block doesn't compile as one graph, and so is slower. TORCH_LOGS=graph_breaks says why.")
    return True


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


def _graph_breaks() -> int:
    """Counts the places where Dynamo split a graph, other than at a mixer, and the functions that it gave up on."""
    counters = torch._dynamo.utils.counters
    breaks = counters["graph_break"] + counters["unimplemented"]
    return sum(count for why, count in breaks.items() if MIXER_BREAK not in why)


def never_recompiling(compiled: Forward) -> Forward:
    """Runs eagerly where no graph from start-up fits. A later graph would be tuned to this rank's first batch."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.compiler.set_stance("eager_on_recompile"):
            return compiled(*args, **kwargs)

    return call


def _eager_on_failure(compiled: Forward) -> Forward:
    """Evaluation's graph is compiled when it is first needed, which may be hours into the run."""
    guarded: Forward = torch._dynamo.config.patch(suppress_errors=True)(compiled)
    return guarded


def find_compile_fault(model: Model, forwards: Sequence[Forward], score: Score) -> str | None:
    """Gives the reason not to use these compiled blocks and this compiled softmax, the same on every rank."""
    fault = model.world.first(_check_score(model, score))
    if model.mesh.sequence_size > 1 or find_split_experts(model):
        # A rank whose compiler fails would leave the others waiting in a block's exchanges, so this pass has none.
        own_tokens, model.own_tokens = model.own_tokens, OwnTokens()
        with without_exchanges(model):
            fault = fault or model.world.first(_check_blocks(model, forwards, compares=False))
        model.own_tokens = own_tokens
    return fault or model.world.first(_check_blocks(model, forwards))


@torch.no_grad()
def _check_score(model: Model, score: Score) -> str | None:
    if not model.path.chunks_head or hasattr(model.lm, "score"):
        return None
    rows, vocabulary = min(model.chunk_targets - 1, _TOKENS[model.device.type]), vocab_size(model.lm.config)
    # A head of no width has the logits and the transform of the model's, whose weight may be sharded.
    head = Head(torch.empty(vocabulary, 0), None, model.transform, rows)
    head = head.aligned() if model.aligns_head else head
    logits = torch.randn(rows, len(head.weight), device=model.device, dtype=model.dtype).mul_(3)
    targets = torch.randint(vocabulary, (rows,), device=model.device)
    logits[::2].scatter_(1, targets[::2, None], logits[::2].amax(-1, keepdim=True) + 1)  # so half are the likeliest
    wants_accuracy = not model.shares_prompts  # the objectives that share prompts take only log-probabilities
    wants_gradient = any(parameter.requires_grad for parameter in model.parameters())
    settings = (head.transform, wants_gradient, wants_accuracy)
    try:
        results = score(logits, targets, *settings)
    except Exception as error:  # the compiler and its tools raise many kinds
        return f"it fails ({reason(error)})"
    for piece in split_evenly(rows, _ROWS_COMPARED):
        for ours, theirs in zip(results, score_logits(logits[piece], targets[piece], *settings), strict=True):
            if theirs is None:
                continue
            # Both start from the same logits, so they may differ only by the rounding of their result.
            tolerance = 1e-3 if theirs.dtype == torch.float32 else 1e-2
            if ours is None or not _are_close([ours[piece].float()], [theirs.float()], tolerance):
                return "the compiled output head gives other results than the eager one"
    return None


def _check_blocks(model: Model, forwards: Sequence[Forward], compares: bool = True) -> str | None:
    """The model's pass goes on with the eager results, so that sharded layers stay in step whatever fails.

    Unless it `compares`, it only checks that the compiled blocks run.
    """
    failures: list[str] = []
    matches: list[bool] = []
    needs_input_gradient = model.lm.get_input_embeddings().weight.requires_grad
    tolerance = _tolerance(model)

    def compare(
        block: nn.Module, eager: Forward, compiled: Forward, /, hidden_states: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        nonlocal needs_input_gradient
        hidden = hidden_states.detach().requires_grad_(needs_input_gradient)
        inputs = [tensor for tensor in (hidden, *block.parameters()) if tensor.requires_grad]
        needs_input_gradient = bool(inputs)
        eager_pass = _Pass(model, inputs, lambda: eager(hidden, *args, **kwargs))
        if failures:
            return eager_pass.output
        try:
            compiled_pass = _Pass(model, inputs, lambda: compiled(hidden, *args, **kwargs))
            matches.append(_agree(compiled_pass, eager_pass, tolerance))
        except Exception as error:
            failures.append(f"it fails ({reason(error)})")
        return eager_pass.output

    def run_model() -> None:
        try:
            model.states(_random_batch(model))
        except Exception as error:  # such as a block that changes its input in place
            if isinstance(error, UserError) or is_machine_fault(error):
                raise
            failures.append(f"its blocks can't be checked one by one ({reason(error)})")

    originals = [block.forward for block in model.blocks]
    for block, eager, compiled in zip(model.blocks, originals, forwards, strict=True):
        block.forward = functools.partial(compare, block, eager, compiled)
    with torch.no_grad():
        model(run_model)  # a failure is caught inside the pass, so that FSDP sees it end
    for block, eager in zip(model.blocks, originals, strict=True):
        block.forward = eager
    reshard(model)
    if failures:
        return failures[0]
    if model.blocks and not matches:
        return "its blocks can't be checked one by one (the model never calls them)"
    return None if all(matches) or not compares else "compiled blocks give other results than eager ones"


class _Pass:
    """Is a block's forward pass, whose backward pass can follow. No `.grad` is touched."""

    def __init__(self, model: Model, inputs: list[Tensor], forward: Callable[[], Any]) -> None:
        self.inputs = inputs  # those that need a gradient
        self.gpus = [model.device] if model.device.type == "cuda" else []
        router_logits = collected_router_logits()
        router_logits.clear()
        take_choices = model.routers.take_choices if model.routers else list
        take_choices()
        with torch.random.fork_rng(self.gpus), torch.set_grad_enabled(bool(inputs)):
            self.output = forward()
        states = self.output if isinstance(self.output, Tensor) else self.output[0]
        self.values = [states, *router_logits]
        self.choices = [chosen.sort().values for chosen in take_choices() if chosen is not None]

    def results(self, is_rerouted: Tensor | None) -> tuple[list[Tensor], list[Tensor]]:
        """Gives the hidden states and router logits, and all gradients, without the tokens that a mask [T] names."""
        values = self.values
        gradients: Sequence[Tensor] = []
        with torch.random.fork_rng(self.gpus), torch.enable_grad():
            if is_rerouted is not None:
                values = [value.reshape(len(is_rerouted), -1).masked_fill(is_rerouted[:, None], 0) for value in values]
            if self.inputs:
                learning = [value for value in values if value.requires_grad]
                upstream = [torch.randn(value.shape, dtype=value.dtype, device=value.device) for value in learning]
                gradients = torch.autograd.grad(learning, self.inputs, upstream, materialize_grads=True)
        return [value.detach() for value in values], [local(gradient) for gradient in gradients]


def _agree(compiled: _Pass, eager: _Pass, tolerance: float) -> bool:
    """Leaves out the tokens that rounding has sent to another expert, as long as they are few."""
    is_rerouted = None
    if eager.choices:
        is_rerouted = (torch.cat(compiled.choices, -1) != torch.cat(eager.choices, -1)).any(-1)
    values, gradients = compiled.results(is_rerouted)
    eager_values, eager_gradients = eager.results(is_rerouted)
    if is_rerouted is not None and is_rerouted.float().mean() > _MOST_REROUTED:
        return False
    return _are_close(values, eager_values, tolerance) and _are_close(gradients, eager_gradients, tolerance)


def _random_batch(model: Model) -> Batch:
    tokens = _TOKENS[model.device.type] * model.own_tokens.ranks
    positions = getattr(model.lm.config.get_text_config(), "max_position_embeddings", None) or _LONGEST_DOCUMENT
    length = min(_LONGEST_DOCUMENT, tokens // 3 + 1, max(positions, 2))
    ids = np.random.default_rng(0).integers(vocab_size(model.lm.config), size=tokens)
    documents = np.split(ids, range(length, tokens, length))
    return collate([[Sample(document, document) for document in documents]])


def _tolerance(model: Model) -> float:
    """Rounding can send a token to another expert, in any precision."""
    has_experts = model.routers and any(parameter.ndim == 3 for parameter in model.parameters())
    return 1e-3 if model.dtype == torch.float32 and not has_experts else 0.1


def _are_close(results: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> bool:
    """Some gradients, such as a key bias's, are only rounding noise, so the largest sets a floor for the error."""
    if [tensor.shape for tensor in results] != [tensor.shape for tensor in expected]:
        return False
    if not expected:  # a frozen block has no gradients
        return True
    sizes = torch.stack([tensor.float().norm() for tensor in expected])
    errors = torch.stack([(ours - theirs).float().norm() for ours, theirs in zip(results, expected, strict=True)])
    limits = tolerance * (sizes + 0.01 * sizes.max())
    return bool((limits.isfinite() & (errors <= limits)).all())


# Per-segment attention, as compiled blocks call it. Graphs in torch's cache on disk rely on these signatures.


@torch.library.custom_op("isotrain::segment_attention", mutates_args=())
def segment_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    query_offsets: Tensor,
    key_offsets: Tensor,
    scale: float | None,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    """Attends within all segments as one operator, so that a compiled graph never sees their boundaries.

    The offsets are on the host. There is no dropout, since the backward pass computes each piece again.
    """
    options = Options(scale, 0.0, window, softcap, sinks)
    output = _empty_output(q, k, v)
    for queries, keys in _all_pieces(query_offsets, key_offsets, options):
        output[queries] = attend_piece(q[queries], k[keys], v[keys], options)
    return output


@torch.library.custom_op("isotrain::segment_attention_backward", mutates_args=())
def _segment_attention_backward(
    gradient: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    query_offsets: Tensor,
    key_offsets: Tensor,
    scale: float | None,
    window: int | None,
    softcap: float | None,
) -> list[Tensor]:
    """Returns the gradients of q, k, v and any sinks. It computes one piece at a time, and adds up their shares."""

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        return attend_piece(q, k, v, Options(scale, 0.0, window, softcap, sinks))

    options = Options(scale, 0.0, window, softcap, sinks)
    totals = _zero_gradients(gradient, q, k, v, sinks)
    for queries, keys in _all_pieces(query_offsets, key_offsets, options):
        inputs = [q[queries], k[keys], v[keys], *([] if sinks is None else [sinks[:]])]
        shares = torch.func.vjp(attend, *inputs)[1](gradient[queries])
        for total, part, share in zip(totals, (queries, keys, keys, slice(None)), shares, strict=False):
            total[part].add_(share)
    return totals


def _all_pieces(query_offsets: Tensor, key_offsets: Tensor, options: Options) -> Iterator[tuple[slice, slice]]:
    """Yields the queries and the keys of each piece of each segment."""
    bounds = (itertools.pairwise(offsets.tolist()) for offsets in (query_offsets, key_offsets))
    for queries, keys in zip(*bounds, strict=True):
        yield from pieces(range(*queries), range(*keys), options)


def _empty_output(q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[1], v.shape[2])


def _zero_gradients(gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *_: Any) -> list[Tensor]:
    return [tensor.new_zeros(tensor.shape) for tensor in (q, k, v, sinks) if tensor is not None]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, scale, window, softcap = inputs
    ctx.save_for_backward(*tensors)
    ctx.settings = (scale, window, softcap)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    gradients = _segment_attention_backward(gradient, *ctx.saved_tensors, *ctx.settings)
    # Autograd wants an entry for every input, and the offsets and the settings have no gradient.
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


# The compiler learns the shapes of the results from the fake functions.
segment_attention.register_fake(_empty_output)
segment_attention.register_autograd(_backward, setup_context=_setup_context)
_segment_attention_backward.register_fake(_zero_gradients)
