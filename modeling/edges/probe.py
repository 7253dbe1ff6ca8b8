"""The start-up probe. It compares the fast path with the model's own forward pass, and rules out what differs."""

import importlib.util
import itertools
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.nn.attention import activate_flash_attention_impl, current_flash_attention_impl, restore_flash_attention_impl

from isotrain.common.errors import UserError, reason
from isotrain.data.batch import Segment
from isotrain.modeling.attention import Segments, Unsupported, flash_is_exact
from isotrain.modeling.edges.hf_config import layer_values, vocab_size
from isotrain.modeling.edges.path import ForwardPath
from isotrain.modeling.edges.sdpa import Options
from isotrain.modeling.head import mixed_matmul_works
from isotrain.modeling.model import Model
from isotrain.parallel.mesh import Mesh
from isotrain.parallel.sharding import reshard
from isotrain.parallel.world import World, is_machine_fault

log = logging.getLogger(__name__)

_FIRST, _SECOND = 7, 12  # the lengths of the two documents
_MASKED = -1e30  # a logit below this stands for a token that the model rules out

_TOLERANCE = 5e-2  # bf16 rounding gives about a tenth of this
_REPEATS = 2  # how often a deterministic kernel must give the same bits again


def choose_path(model: Model, mesh: Mesh, max_seq_len: int) -> None:
    """Probes the model, and sets it on the path that it passed. It is left in evaluation mode."""
    if model.is_bitwise and _check_rope(model.lm.config.get_text_config(), max_seq_len, kinds=("dynamic",)):
        raise UserError(
            "train.bitwise can't hold for dynamic rope scaling, whose tables depend on what a rank has seen before. "
            "Keep data.max_seq_len within the model's own length, or choose a fixed scaling such as yarn."
        )
    model.eval()
    with torch.no_grad(), _quiet():
        model.use(_probe(model, mesh, max_seq_len))
    reshard(model)


def _probe(model: Model, mesh: Mesh, max_seq_len: int) -> ForwardPath:
    """Tries each path on the same few tokens on every rank, so that sharded layers stay in step."""
    name, world, offered = model.lm.config.model_type, mesh.world, model.path
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(vocab_size(model.lm.config), (1, _FIRST + _SECOND), generator=generator).to(model.device)

    model.use(ForwardPath(packs=False))
    model(lambda: _check_finite(model, ids))
    head_fault = world.first(model(lambda: _check_head(model, ids)))
    if head_fault:
        log.warning(f"{name} computes logits for every token, which takes more memory: {head_fault}.")
    mixed_matmul = offered.mixed_matmul and all(world.gather(mixed_matmul_works(model.device)))
    padded = ForwardPath(packs=False, chunks_head=not head_fault, mixed_matmul=mixed_matmul)

    layout = _Watched([Segment(0, _FIRST), Segment(_FIRST, _FIRST + _SECOND)], model.device, flash=False)
    model.use(padded)
    packing_fault = world.first(model(lambda: _check_packing(model, ids, layout, max_seq_len)))
    if not packing_fault:
        uses_flash = _choose_attention(model, layout, offered.flash, max_seq_len)
        return replace(padded, packs=True, flash=uses_flash, fits_flash=layout.fits_flash)
    if mesh.sequence_size > 1:
        raise UserError(f"{name} can't use train.accelerator.ulysses_size: {packing_fault}. Set it to 1.")

    model.use(padded)
    padding_fault = world.first(model(lambda: _check_padding(model, ids, max_seq_len)))
    if padding_fault and model.shares_prompts:  # a prompt's answers run side by side
        raise UserError(f"{name} can't score several answers to a prompt: {padding_fault}. Lower data.max_seq_len.")
    how = "one sample at a time" if padding_fault else "samples of like length side by side"
    log.warning(f"{name} can't be packed, so it runs {how}, which is slower: {packing_fault}.")
    return replace(padded, pads=not padding_fault)


def _choose_attention(model: Model, layout: "_Watched", has_flash: bool, max_seq_len: int) -> bool:
    """Checks the flash kernel on the shapes that the model's layers asked for, and returns whether to use it."""
    text_config = model.lm.config.get_text_config()
    has_dropout = any(getattr(text_config, key, 0) for key in ("attention_dropout", "attn_pdrop"))
    uses_flash = has_flash
    if has_flash:
        # A window that no sequence fills would only make the check longer.
        shapes = [each._replace(window=None) if (each.window or 0) >= max_seq_len else each for each in layout.shapes]
        fault = choose_flash_kernel(shapes, model.dtype, has_dropout, model.world)
        if fault:
            uses_flash = False
            log.warning(f"Flash attention is not used, which is slower: {fault}.")
    if uses_flash and has_dropout:
        log.info("While its dropout is on, the model uses per-segment attention.")
    return uses_flash


class _Watched(Segments):
    """Notes what each layer asks for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.windows: list[int | None] = []
        self.fits_flash = True
        self.shapes: list[AttentionShape] = []  # of the layers that flash attention can take

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        self.windows.append(options.window)
        shape = AttentionShape(q.shape[1], k.shape[1], q.shape[2], options.window, options.scale)
        if not flash_is_exact(q, v, options):
            self.fits_flash = False
        elif shape not in self.shapes:
            self.shapes.append(shape)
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
        advice = "The model's config.json or model.model_config may be at fault."
        if model.device.type == "cuda":
            advice = f"On a GPU, even eager code needs gcc and Python.h: install them if they are missing. {advice}"
        raise UserError(f"{model.lm.config.model_type} fails on plain token ids ({reason(error)}). {advice}") from None


def _check_packing(model: Model, ids: Tensor, layout: _Watched, max_seq_len: int) -> str | None:
    """Compares a document that is packed behind another with the same one alone, under the model's own attention."""
    lm = model.lm
    _own_forward(model, model.body if model.path.chunks_head else lm, ids)
    alone, _ = model.run(ids[:, _FIRST:])
    start, _ = model.run(ids[:, _FIRST : _FIRST + 4])
    if not agree(model, start, alone[:, :4]):
        raise UserError(f"{lm.config.model_type} lets tokens see later ones, so it can't learn to predict them.")

    model.use(replace(model.path, packs=True))
    positions = torch.cat([torch.arange(_FIRST), torch.arange(_SECOND)])[None].to(ids.device)
    # NaN in the first document reaches the second by any leak, however small, and in any precision.
    poison = torch.tensor([torch.nan] * _FIRST + [0.0] * _SECOND, device=ids.device)[:, None]
    try:
        with lm.get_input_embeddings().register_forward_hook(lambda _, __, output: output + poison.to(output.dtype)):
            packed = model.run(ids, position_ids=positions, layout=layout)[0][:, _FIRST:]
    except Unsupported as error:
        return str(error)
    except Exception as error:
        if is_machine_fault(error):
            raise
        return f"packing fails ({reason(error)})"
    if not layout.windows:
        return "its attention can't be replaced"
    if packed.isnan().any():
        return "its layers carry state from one packed document to the next"
    if not agree(model, packed, alone):
        return "packed documents give other results than separate ones"
    return _check_long_range(lm.config.get_text_config(), layout.windows, max_seq_len)


def _check_padding(model: Model, ids: Tensor, max_seq_len: int) -> str | None:
    """Compares two documents as the rows of a batch, the shorter padded on the right, with each on its own."""
    together, _ = model.run(torch.cat([ids[:, :_SECOND], ids[:, _FIRST:]]))
    first, _ = model.run(ids[:, :_FIRST])
    second, _ = model.run(ids[:, _FIRST:])
    if not agree(model, together[:1, :_FIRST], first) or not agree(model, together[1:], second):
        return "samples side by side give other results than separate ones"
    return _check_rope(model.lm.config.get_text_config(), max_seq_len)


def _check_long_range(config: Any, windows: list[int | None], max_seq_len: int) -> str | None:
    """Reads from the config what would only show on more tokens than the probe has."""
    kinds = list(getattr(config, "layer_types", None) or [])
    others = set(kinds) - {"full_attention", "sliding_attention"}
    if others:
        return f"it has layers of the kind {min(others)}"
    sizes = layer_values(config, "sliding_window")
    if any(size and size < max_seq_len for size in sizes):
        layers = zip(kinds or ["sliding_attention"] * len(windows), itertools.cycle(sizes))
        expected_windows = [size if kind == "sliding_attention" else None for kind, size in layers]
        if windows != expected_windows:
            return "only its own masks know its sliding window"
    return _check_rope(config, max_seq_len)


def _check_rope(config: Any, max_seq_len: int, kinds: tuple[str, ...] = ("dynamic", "longrope")) -> str | None:
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    for parameters in [rope, *by_layer_type]:
        native = parameters.get("original_max_position_embeddings") or getattr(config, "max_position_embeddings", 0)
        if parameters.get("rope_type") in kinds and native < max_seq_len:
            return f"beyond {native} tokens, its rotary tables depend on the longest document in a batch"
    return None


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
        tolerance = 1e-5 if exact else 1e-3
        return bool(errors.max() <= tolerance)
    tolerance = 1e-2 if exact else 1e-1
    return bool(errors.median() <= tolerance)  # rounding can send a token to another expert


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers warns when a model's attention can't be changed, which the probe reports itself."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


class AttentionShape(NamedTuple):
    """Describes one kind of attention layer that the model has."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int | None
    scale: float | None = None


def choose_flash_kernel(
    shapes: Sequence[AttentionShape], dtype: torch.dtype, has_dropout: bool, world: World
) -> str | None:
    """Activates the newest kernel that passes on every rank. If none does, returns the reason."""

    def find_fault() -> str | None:
        fault = None
        for shape in shapes:
            fault = _check_kernel(shape, dtype, world.device)
            if fault:
                break
        return world.first(fault)

    # Version 3 also takes over SDPA, and has no dropout.
    all_have_version_3 = all(world.gather(_has_version_3(world.device)))
    if has_dropout and current_flash_attention_impl() == "FA3":  # a teacher or a reference model has activated it
        restore_flash_attention_impl()
    if all_have_version_3 and shapes and not has_dropout:
        activation_fault = world.first(_activate_version_3())
        fault = activation_fault or find_fault()
        if not fault:
            log.info("Using FlashAttention 3.")
            return None
        restore_flash_attention_impl()
        log.warning(f"FlashAttention 3 is installed but not used: {fault}.")
    return find_fault()


def _has_version_3(device: torch.device) -> bool:
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
    return is_hopper and importlib.util.find_spec("flash_attn_interface") is not None


def _activate_version_3() -> str | None:
    """Activates FlashAttention 3, or returns why it can't."""
    try:
        activate_flash_attention_impl("FA3")
    except (ImportError, OSError, RuntimeError) as error:
        return f"it doesn't load ({reason(error)})"
    return None


def _check_kernel(shape: AttentionShape, dtype: torch.dtype, device: torch.device) -> str | None:
    """Returns what is wrong with the active kernel's output or gradients on random inputs, or None if nothing is."""
    generator = torch.Generator().manual_seed(0)
    # A prompt, its child, and short documents, beside which the prompt gets a deterministic backward call of its own.
    # It spans the window twice, and many of the kernel's tiles, whose order may differ from one run to the next.
    prompt = max(2 * (shape.window or 0), 1800) + 1
    ends = list(itertools.accumulate([0, prompt, 67, *range(1, 14)]))
    segments = [Segment(*bounds, 0 if bounds[0] == prompt else None) for bounds in itertools.pairwise(ends)]

    def random_tensor(heads: int) -> Tensor:
        return torch.randn(ends[-1], heads, shape.head_dim, generator=generator).to(device, dtype)

    q = random_tensor(shape.heads)
    if shape.scale:  # the scores get the usual spread, for which the tolerance holds
        q /= shape.scale * shape.head_dim**0.5
    k = random_tensor(shape.kv_heads)
    v = random_tensor(shape.kv_heads)
    output_gradient = random_tensor(shape.heads)

    @torch.enable_grad()
    def output_and_gradients(flash: bool, dtype: torch.dtype = dtype) -> list[Tensor]:
        query, key, value = (tensor.detach().to(dtype).requires_grad_() for tensor in (q, k, v))
        layout = Segments(segments, device, flash)
        output = layout.attend(nn.Module(), query, key, value, Options(shape.scale, window=shape.window))
        return [output.detach(), *torch.autograd.grad(output, [query, key, value], output_gradient.to(dtype))]

    # In bf16, SDPA may run the very kernel that is being checked. No flash kernel takes fp32.
    references = output_and_gradients(flash=False, dtype=torch.float32)
    try:
        results = output_and_gradients(flash=True)
        for result, reference in zip(results, references, strict=True):
            for tokens in (slice(prompt), slice(prompt, None)):  # or the short documents' large values would hide it
                difference = (result - reference)[tokens].norm()
                is_close = difference <= _TOLERANCE * reference[tokens].norm()  # false for NaN too
                if not is_close:
                    return "it gives other results than per-segment attention"
        if torch.are_deterministic_algorithms_enabled():
            for _ in range(_REPEATS):
                if not all(map(torch.equal, output_and_gradients(flash=True), results)):
                    return "its backward pass doesn't repeat bit for bit, as a deterministic run needs"
    except (RuntimeError, TypeError, ValueError) as error:
        if is_machine_fault(error):
            raise
        return f"it fails on this device ({reason(error)})"
    return None
