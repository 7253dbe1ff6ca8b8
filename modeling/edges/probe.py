"""The start-up probe. It compares the fast path with the model's own forward pass, and rules out what differs."""

import functools
import itertools
import logging
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from isotrain.common.errors import UserError, reason
from isotrain.data.batch import Segment
from isotrain.modeling.attention import Options, Segments, Unsupported, flash_is_exact
from isotrain.modeling.edges.hf_config import layer_values, vocab_size
from isotrain.modeling.model import ForwardPath, Model, OwnTokens
from isotrain.parallel.edges.process import is_machine_fault
from isotrain.parallel.mesh import Mesh
from isotrain.parallel.sharding import reshard
from isotrain.parallel.world import World

log = logging.getLogger(__name__)

_FIRST, _SECOND = 9, 12  # the lengths of the two documents, which are alike enough to run side by side
_SEGMENTS = [Segment(0, _FIRST), Segment(_FIRST, _FIRST + _SECOND)]
_MASKED = -1e30  # a logit below this stands for a token that the model rules out


def choose_path(model: Model, mesh: Mesh, max_seq_len: int) -> None:
    """Probes the model, and sets it on the path that it passed. It is left in evaluation mode."""
    if model.is_bitwise and check_rope(model.lm.config.get_text_config(), max_seq_len, kinds=("dynamic",)):
        raise UserError(
            "train.bitwise can't hold for dynamic rope scaling, whose tables depend on what a rank has seen before. "
            "Keep data.max_seq_len within the model's own length, or choose a fixed scaling such as yarn."
        )
    model.eval()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it warns if attention can't be changed, which the probe reports itself
    try:
        model.use(_probe(model, mesh.world, max_seq_len))
    finally:
        transformers.logging.set_verbosity(verbosity)
    reshard(model)


@torch.no_grad()
def _probe(model: Model, world: World, max_seq_len: int) -> ForwardPath:
    """Tries each path on the same few tokens on every rank, so that sharded layers stay in step."""
    name, offered = model.lm.config.model_type, model.path
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(vocab_size(model.lm.config), (1, _FIRST + _SECOND), generator=generator).to(model.device)

    model.use(ForwardPath(packs=False))
    model(lambda: _check_finite(model, ids))
    head_fault = world.first(model(lambda: _check_head(model, ids)))
    if head_fault:
        log.warning(f"{name} computes logits for every token, which takes more memory: {head_fault}.")
    mixed_matmul = offered.mixed_matmul and all(world.gather(mixed_matmul_works(model.device)))
    padded = ForwardPath(packs=False, chunks_head=not head_fault, mixed_matmul=mixed_matmul)

    layout = _Watched(model.device)
    model.use(padded)
    packing_fault = world.first(model(lambda: _check_packing(model, ids, layout, max_seq_len)))
    if not packing_fault:
        packed = replace(model.path, fits_flash=all(flash_is_exact(*call) for call in layout.calls))
        if not offered.flash:
            return packed
        from isotrain.modeling.options.flash import flash_works

        return replace(packed, flash=flash_works(model, layout.calls, max_seq_len))
    from isotrain.modeling.options.padded import can_pad

    model.use(padded)
    return replace(padded, pads=can_pad(model, ids, _FIRST, packing_fault, max_seq_len))


class _Watched(Segments):
    """Is the layout of the probe's two documents. It notes the queries, values and options that each layer passes."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(_SEGMENTS, device, flash=False)
        self.calls: list[tuple[Tensor, Tensor, Options]] = []
        self.attending: set[nn.Module] = set()

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        self.calls.append((q, v, options))
        self.attending.add(module)
        return super().attend(module, q, k, v, options)


def _check_finite(model: Model, ids: Tensor) -> None:
    """Comes first, since such a model would fail every comparison, and each would blame something else."""
    if hasattr(model.lm, "score"):
        values = _own_forward(model, model.body, ids).last_hidden_state
    else:
        values = _own_forward(model, model.lm, ids).logits.clamp(min=_MASKED)
    if not values.isfinite().all():
        raise UserError("The model gives NaN or infinity before any training. Check its weights and its config.")


def _check_head(model: Model, ids: Tensor) -> str | None:
    """Feeds the model a wide range of values in place of its head's output: real ones may be too small to hit a cap."""
    if hasattr(model.lm, "score"):
        return None
    linear = model.lm.get_output_embeddings()
    is_plain = isinstance(linear, nn.Linear) and type(linear).forward is nn.Linear.forward  # FSDP makes a subclass
    if not is_plain or model.body is model.lm:
        return "its output layer is not a plain linear one"
    seen = {}

    def substitute(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        seen["input"] = inputs[0]
        seen["output"] = torch.linspace(-200, 200, output.shape[-1]).to(output).expand_as(output)
        return seen["output"].clone()

    with linear.register_forward_hook(substitute):
        logits = _own_forward(model, model.lm, ids).logits
    hidden = getattr(_own_forward(model, model.body, ids), "last_hidden_state", None)
    if not seen or hidden is None or not agree(model, seen["input"], hidden, exact=True):
        return "it changes the hidden states before its output layer"
    if seen["input"].dtype != hidden.dtype:
        return "its output layer computes in another precision than the rest"
    if not agree(model, model.transform(seen["output"]), logits, exact=True):
        return "it changes the logits after its output layer, in a way that isotrain doesn't know"
    return None


def _own_forward(model: Model, module: nn.Module, ids: Tensor) -> Any:
    try:
        return module(input_ids=ids, use_cache=False)
    except Exception as error:
        if is_machine_fault(error):
            raise
        raise UserError(
            f"{model.lm.config.model_type} fails on plain token ids ({reason(error)}). Its config.json or "
            "model.model_config may be at fault, or on a GPU the lack of gcc or Python.h."
        ) from None


def _check_packing(model: Model, ids: Tensor, layout: _Watched, max_seq_len: int) -> str | None:
    """Compares a document that is packed behind another with the same one alone, under the model's own attention."""
    lm = model.lm
    alone, _ = model.run(ids[:, _FIRST:])
    start, _ = model.run(ids[:, _FIRST : _FIRST + 4])
    if not agree(model, start, alone[:, :4]):
        raise UserError(f"{lm.config.model_type} lets tokens see later ones, so it can't learn to predict them.")

    model.use(replace(model.path, packs=True))
    run_packed = functools.partial(_behind_nan, model, ids, layout)
    try:
        packed = run_packed()
        if not layout.calls and any(layer_values(lm.config, "num_attention_heads")):
            return "its attention can't be replaced"
        if packed.isnan().any():
            from isotrain.modeling.options.recurrent import isolate_mixers

            isolate_mixers(model, run_packed, _SEGMENTS[1], layout.attending)
            packed = run_packed()
    except Unsupported as error:
        return str(error)
    except Exception as error:
        if is_machine_fault(error):
            raise
        return f"packing fails ({reason(error)})"
    if packed.isnan().any():
        return "its layers carry state from one packed document to the next"
    if not agree(model, packed, alone):
        return "packed documents give other results than separate ones"
    return _check_long_range(model, layout, max_seq_len)


def _behind_nan(model: Model, ids: Tensor, layout: _Watched) -> Tensor:
    """Returns the second document's states. NaN in the first reaches them by any leak, in any precision."""
    layout.calls.clear()
    positions = torch.cat([torch.arange(_FIRST), torch.arange(_SECOND)])[None].to(ids.device)
    poison = torch.tensor([torch.nan] * _FIRST + [0.0] * _SECOND, device=ids.device)[:, None]
    with model.lm.get_input_embeddings().register_forward_hook(lambda _, __, output: output + poison.to(output.dtype)):
        states, _ = model.run(ids, position_ids=positions, layout=layout, **model.for_mixers(_SEGMENTS, OwnTokens()))
    return states[:, _FIRST:]


def _check_long_range(model: Model, layout: _Watched, max_seq_len: int) -> str | None:
    """Reads from the config what would only show on more tokens than the probe has."""
    config, windows = model.lm.config.get_text_config(), [options.window for _, _, options in layout.calls]
    sizes = layer_values(config, "sliding_window")
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(windows)
    layers = list(zip(kinds, itertools.cycle(sizes)))
    if model.path.mixers and len(layers) == len(model.blocks):  # only the blocks that attend have masks
        layers = list(itertools.compress(layers, (layout.attending & set(block.modules()) for block in model.blocks)))
    others = {kind for kind, _ in layers} - {"full_attention", "sliding_attention", "hybrid"}  # which has a mixer too
    if others:
        return f"it has layers of the kind {min(others)}"
    expected_windows = [None if kind == "full_attention" else size for kind, size in layers]
    if any(size and size < max_seq_len for size in sizes) and windows != expected_windows:
        return "only its own masks know its sliding window"
    return check_rope(config, max_seq_len)


def check_rope(config: Any, max_seq_len: int, kinds: tuple[str, ...] = ("dynamic", "longrope")) -> str | None:
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    for parameters in [rope, *by_layer_type]:
        native = parameters.get("original_max_position_embeddings") or getattr(config, "max_position_embeddings", 0)
        if parameters.get("rope_type") in kinds and native < max_seq_len:
            return f"beyond {native} tokens, its rotary tables depend on the longest document in a batch"
    return None


def mixed_matmul_works(device: torch.device) -> bool:
    """Only some builds of torch can add a bf16 matmul into an fp32 tensor. Small whole numbers make the test exact."""
    matrix = (torch.arange(64 * 64, device=device).view(64, 64) % 7).bfloat16()
    try:
        total = torch.mm(matrix.T, matrix, out_dtype=torch.float32)
        torch.addmm(total, matrix.T, matrix, out_dtype=torch.float32, out=total)
    except RuntimeError:
        return False
    return torch.equal(total, 2 * matrix.T.float() @ matrix.float())


def agree(model: Model, ours: Tensor, theirs: Tensor, exact: bool = False) -> bool:
    """Compares two results token by token. Unless they are `exact`, they may differ by every layer's rounding.

    Empty results never agree, nor do any that hold NaN or infinity, apart from logits that both rule out.
    """
    if ours.shape != theirs.shape or ours.numel() == 0:
        return False
    is_masked = (ours < _MASKED) & (theirs < _MASKED)  # beside these, any other difference would look small
    ours, theirs = ours.float().masked_fill(is_masked, 0), theirs.float().masked_fill(is_masked, 0)
    sizes = theirs.norm(dim=-1).clamp(min=1e-20)
    errors = (ours - theirs).norm(dim=-1) / sizes
    if not (sizes.isfinite() & errors.isfinite()).all():
        return False
    if model.dtype == torch.float32:
        return bool(errors.max() <= (1e-5 if exact else 1e-3))
    return bool(errors.median() <= (1e-2 if exact else 1e-1))  # rounding can send a token to another expert
