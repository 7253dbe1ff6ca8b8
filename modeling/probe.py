"""The start-up probe. It compares the fast path with the model's own forward pass, and turns off what differs."""

import itertools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from isotrain.configs.errors import UserError, reason
from isotrain.data.batch import Segment
from isotrain.modeling import attention
from isotrain.modeling.attention import Segments, Unsupported, flash_is_exact
from isotrain.modeling.flash import AttentionShape, choose_flash_kernel
from isotrain.modeling.head import mixed_matmul_works
from isotrain.modeling.hf_config import layer_values, vocab_size
from isotrain.modeling.model import Model
from isotrain.modeling.norms import fuse_norms
from isotrain.modeling.sdpa import Options
from isotrain.parallel.mesh import Mesh
from isotrain.parallel.sharding import reshard

log = logging.getLogger(__name__)

_FIRST, _SECOND = 7, 12  # the lengths of the two documents


def choose_path(model: Model, mesh: Mesh, max_seq_len: int) -> None:
    """Every rank runs the same few tokens, so sharded layers stay in step."""
    lm, name = model.lm, model.lm.config.model_type
    # SDPA can't cap scores, so such a model's own attention must be the plain one.
    is_capped = getattr(lm.config.get_text_config(), "attn_logit_softcapping", None)
    own_attention = "eager" if is_capped else lm.config._attn_implementation
    ids = torch.randint(vocab_size(lm.config), (1, _FIRST + _SECOND), generator=torch.Generator().manual_seed(0))
    layout = _Watched([Segment(0, _FIRST), Segment(_FIRST, _FIRST + _SECOND)], model.device, flash=False)

    def examine() -> tuple[str | None, ...]:
        lm.set_attn_implementation(own_attention)
        head_fault = _check_head(model, ids.to(model.device))
        model.chunks_head = not head_fault
        return head_fault, _check_attention(model, ids.to(model.device), layout, max_seq_len)

    model.eval()
    fuse_norms(lm)
    with torch.no_grad(), _quiet():
        head_fault, attention_fault = (mesh.world.first(fault) for fault in model(examine))
        lm.set_attn_implementation(own_attention if attention_fault else attention.NAME)
        model.packs, model.chunks_head = not attention_fault, not head_fault
        if attention_fault:
            padding_fault = model(lambda: _check_padding(model, ids.to(model.device), max_seq_len))
            model.pads = not mesh.world.first(padding_fault)
    reshard(model)
    if model.mixed_matmul:
        model.mixed_matmul = all(mesh.world.gather(mixed_matmul_works(model.device)))

    has_dropout = any(getattr(lm.config.get_text_config(), key, 0) for key in ("attention_dropout", "attn_pdrop"))
    if model.flash and model.packs:
        flash_fault = choose_flash_kernel(layout.flash_shapes, model.dtype, has_dropout, mesh.world)
        if flash_fault:
            model.flash = False
            log.warning(f"Flash attention is not used, which is slower: {flash_fault}.")

    if attention_fault and mesh.sequence_size > 1:
        raise UserError(f"{name} can't use train.accelerator.ulysses_size: {attention_fault}. Set it to 1.")
    if attention_fault:
        how = "samples of like length side by side" if model.pads else "one sample at a time"
        log.warning(f"{name} can't be packed, so it runs {how}, which is slower: {attention_fault}.")
    else:
        kind = "variable-length flash attention" if model.flash and layout.fits_flash else "per-segment attention"
        log.info(f"Attention: {kind}, checked against the model's own.")
        if model.flash and has_dropout:
            log.info("While its dropout is on, the model uses per-segment attention.")
    if head_fault:
        log.warning(f"{name} computes logits for every token, which takes more memory: {head_fault}.")


class _Watched(Segments):
    """Notes what each layer asks for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.windows: list[int | None] = []
        self.fits_flash = True
        self.flash_shapes: list[AttentionShape] = []

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        self.windows.append(options.window)
        shape = AttentionShape(q.shape[1], k.shape[1], q.shape[2], options.window)
        if not flash_is_exact(q, v, options):
            self.fits_flash = False
        elif shape not in self.flash_shapes:
            self.flash_shapes.append(shape)
        return super().attend(module, q, k, v, options)


def _check_head(model: Model, ids: Tensor) -> str | None:
    """Feed the model a wide range of products in place of its head's: real logits may be too small to show a cap."""
    if hasattr(model.lm, "score"):
        return None
    linear, seen = model.lm.get_output_embeddings(), {}
    is_plain = isinstance(linear, nn.Linear) and type(linear).forward is nn.Linear.forward  # FSDP makes a subclass
    if not is_plain or model.lm.base_model is model.lm:
        return "its output layer is not a plain linear one"

    def substitute(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        seen["hidden"] = inputs[0]
        seen["products"] = torch.linspace(-200, 200, output.shape[-1]).to(output).expand_as(output)
        return seen["products"].clone()

    with linear.register_forward_hook(substitute):
        logits = _own_forward(model, model.lm, ids).logits
    hidden = getattr(_own_forward(model, model.lm.base_model, ids), "last_hidden_state", None)
    if not seen or hidden is None or not agree(model, seen["hidden"], hidden, exact=True):
        return "it changes the hidden states before its output layer"
    if not agree(model, model.transform(seen["products"]), logits, exact=True):
        return "it changes the logits after its output layer, in a way that isotrain doesn't know"
    return None


def _own_forward(model: Model, module: nn.Module, ids: Tensor) -> Any:
    try:
        return module(input_ids=ids, use_cache=False)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise UserError(
            f"{model.lm.config.model_type} fails on plain token ids ({reason(error)}), so it can't be trained. "
            "Check model.model_config, or choose another model."
        ) from None


def _check_attention(model: Model, ids: Tensor, layout: _Watched, max_seq_len: int) -> str | None:
    lm = model.lm
    _own_forward(model, lm.base_model if model.chunks_head else lm, ids)
    alone, start = model.run(ids[:, _FIRST:])[0], model.run(ids[:, _FIRST : _FIRST + 4])[0]
    if not alone.isfinite().all():
        raise UserError("The model gives NaN or infinity before any training. Check its weights and its config.")
    if not agree(model, start, alone[:, :4]):
        raise UserError(f"{lm.config.model_type} lets tokens see later ones, so it can't learn to predict them.")

    lm.set_attn_implementation(attention.NAME)
    positions = torch.cat([torch.arange(_FIRST), torch.arange(_SECOND)])[None].to(ids.device)
    # NaN in the first document reaches the second by any leak, however small, and in any precision.
    poison = torch.tensor([torch.nan] * _FIRST + [0.0] * _SECOND, device=ids.device)[:, None]
    try:
        with lm.get_input_embeddings().register_forward_hook(lambda _, __, output: output + poison.to(output.dtype)):
            packed = model.run(ids, position_ids=positions, layout=layout)[0][:, _FIRST:]
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return str(error) if isinstance(error, Unsupported) else f"packing fails ({reason(error)})"
    if not layout.windows:
        return "its attention can't be replaced"
    if not packed.isfinite().all():
        return "its layers carry state from one packed document to the next"
    if not agree(model, packed, alone):
        return "packed documents give other results than separate ones"
    return _check_long_range(lm.config.get_text_config(), layout.windows, max_seq_len)


def _check_padding(model: Model, ids: Tensor, max_seq_len: int) -> str | None:
    """Compares two documents as the rows of a batch, the shorter padded on the right, with each on its own."""
    together = model.run(torch.cat([ids[:, :_SECOND], ids[:, _FIRST:]]))[0]
    first, second = model.run(ids[:, :_FIRST])[0], model.run(ids[:, _FIRST:])[0]
    if not agree(model, together[:1, :_FIRST], first) or not agree(model, together[1:], second):
        return "samples side by side give other results than separate ones"
    return _check_rope(model.lm.config.get_text_config(), max_seq_len)


def _check_long_range(config: Any, windows: list[int | None], max_seq_len: int) -> str | None:
    """What only shows on more tokens than the probe has."""
    kinds = list(getattr(config, "layer_types", None) or [])
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        return f"it has layers of the kind {min(others)}"
    sizes = layer_values(config, "sliding_window")
    if any(size and size < max_seq_len for size in sizes):
        layers = zip(kinds or ["sliding_attention"] * len(windows), itertools.cycle(sizes))
        if windows != [size if kind == "sliding_attention" else None for kind, size in layers]:
            return "only its own masks know its sliding window"
    return _check_rope(config, max_seq_len)


def _check_rope(config: Any, max_seq_len: int) -> str | None:
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        native = parameters.get("original_max_position_embeddings") or getattr(config, "max_position_embeddings", 0)
        if parameters.get("rope_type") in ("dynamic", "longrope") and native < max_seq_len:
            return f"beyond {native} tokens, its rotary tables depend on the longest document in a batch"
    return None


def agree(model: Model, ours: Tensor, theirs: Tensor, exact: bool = False) -> bool:
    """`exact` is for results of the same operations. Others differ by rounding, through every layer."""
    if ours.shape != theirs.shape:
        return False
    errors = (ours.float() - theirs.float()).norm(dim=-1) / theirs.float().norm(dim=-1).clamp(min=1e-20)
    if model.dtype == torch.float32:
        return not errors.max() > (1e-5 if exact else 1e-3)
    return not errors.median() > (1e-2 if exact else 1e-1)  # rounding can send a token to another expert


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers warns when a model's attention can't be changed, which the probe reports itself."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
