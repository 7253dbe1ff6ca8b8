"""Builds the model that a recipe describes, and applies each of the recipe's options to it."""

import inspect
from collections.abc import Sequence
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isotrain.common.errors import UserError
from isotrain.configs.schema import Config, ModelConfig, TrainConfig, parse_lr_scales
from isotrain.modeling.attention import has_flash
from isotrain.modeling.edges.hf_config import HFConfig, check_length, is_multimodal, vocab_size, with_vocabulary
from isotrain.modeling.edges.meta_model import build_meta_model, has_experts, set_precision
from isotrain.modeling.model import Model
from isotrain.parallel.edges.process import compute_dtype
from isotrain.parallel.mesh import Mesh


def build_model(
    config: Config,
    hf_config: HFConfig,
    mesh: Mesh,
    tokens: int,
    source: ModelConfig | None = None,
    scores: bool = False,
    new_tokens: bool = False,
    shares_prompts: bool = False,
    unseen_tokens: Sequence[int] = (),
) -> Model:
    """Builds the model on the meta device, with an embedding of at least `tokens` rows.

    A `source` other than the recipe's model gives a frozen one. With `new_tokens`, some tokens have rows that were
    never trained, even if a padded embedding already has room for them. Under LoRA, the rows of `unseen_tokens` train.
    """
    check_length(hf_config, config.data.max_seq_len)
    grows = tokens > vocab_size(hf_config)
    hf_config = with_vocabulary(hf_config, tokens)
    lm = build_meta_model(hf_config, config.model.trust_remote_code, scores)
    lora = (source or config.model).lora
    if lora.adapter_path:
        from isotrain.modeling.options.lora import adapted_config, embedding_rows

        hf_config = adapted_config(hf_config, lm, lora.adapter_path)
        hf_config = with_vocabulary(hf_config, embedding_rows(lora.adapter_path, lm))
        lm = build_meta_model(hf_config, config.model.trust_remote_code, scores)
    if scores and not hasattr(lm, "score"):
        raise UserError(f"transformers has no last-token classifier for {hf_config.model_type}. Choose another model.")
    fuse_norms(lm)

    device, is_frozen = mesh.world.device, source is not None
    dtype = compute_dtype(config.train.precision, device)
    model = Model(lm, mesh, dtype, has_flash(device, dtype), shares_prompts)
    model.z_loss, model.is_bitwise = config.train.z_loss, config.train.bitwise
    if mesh.sequence_group is not None:
        from isotrain.modeling.options.ulysses import TokenSlice

        model.own_tokens = TokenSlice(mesh.sequence_group, hf_config)
    if has_experts(lm):
        from isotrain.modeling.options.experts import Routers

        model.routers = Routers(lm, device)
    if config.train.router_bias_rate and not is_frozen and not (model.routers and model.routers.biases):
        raise UserError(
            f"train.router_bias_rate needs routers with one bias for each expert, as DeepSeek-V3's have, and "
            f"{hf_config.model_type} has no such routers. Set it to 0."
        )
    if lora.enable:
        from isotrain.modeling.options.lora import add_lora, train_tokens

        add_lora(lm, lora)
        train_tokens(lm, grows and not is_frozen, new_tokens and not is_frozen, list(unseen_tokens))
    if is_multimodal(lm.config):
        from isotrain.modeling.options.multimodal import set_other_parts_aside

        set_other_parts_aside(lm)
    if is_frozen:
        lm.requires_grad_(False)
    elif config.train.optimizer.lr_scales:
        from isotrain.modeling.options.lr_scales import freeze

        freeze(lm, parse_lr_scales(config.train.optimizer.lr_scales), lora.enable)
    set_precision(lm, dtype)
    if lora.quantize:
        from isotrain.modeling.options.quantize import quantize_blocks

        quantize_blocks(lm)
    return model


def transform_blocks(model: Model, config: TrainConfig) -> None:
    """Applies recomputation and compilation. Each replaces a block's `forward`, so that no wrapper gets into a name.

    Call it after the probe, in the mode that the model will train in, since each mode has a graph.
    """
    if model.device.type == "cpu" and model.dtype == torch.float32 and onednn_is_faster():
        from isotrain.modeling.options.onednn import use_onednn

        use_onednn(nn.ModuleList(model.blocks))
    # A mixer breaks its block's graph, and the compiler gives up on a recomputed function that has a break.
    with_mixers = model.blocks_with_mixers()
    _recompute([block for block in model.blocks if block not in with_mixers], config, model.mesh.ep_size)
    compiles = config.torch_compile.enable
    if compiles is None:
        # Layers that can't be packed often loop over the sequence in Python, and would compile anew for each length.
        compiles = model.device.type == "cuda" and model.path.packs
    if compiles:
        from isotrain.modeling.options.compiler import compile_blocks

        compiles = compile_blocks(model)
    _recompute(with_mixers, config, model.mesh.ep_size, is_compiled=compiles)


def _recompute(blocks: list[nn.Module], config: TrainConfig, ep_size: int, is_compiled: bool = False) -> None:
    if config.gradient_checkpointing.enable:
        from isotrain.modeling.options.recomputation import with_recomputation

        for block in blocks:
            block.forward = with_recomputation(block, config.gradient_checkpointing.selective, ep_size, is_compiled)


def onednn_is_faster() -> bool:
    """Tells whether oneDNN beats MKL on this CPU. It goes by the instruction set, since a timing would not repeat.

    On AMD, MKL leaves AVX-512 unused. With only AVX2, MKL is slightly ahead.
    """
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def fuse_norms(model: nn.Module) -> list[nn.Module]:
    """Gives torch's fused kernel to each module that is found to compute a plain RMSNorm, and returns them."""
    fused = []
    for module in model.modules():
        eps = _epsilon(module)
        if "RMSNorm" in type(module).__name__ and isinstance(eps, float) and _is_plain(module, eps):
            module.forward = MethodType(_fused_forward, module)
            fused.append(module)
    return fused


def _epsilon(module: nn.Module) -> Any:
    return getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)


@torch.no_grad()
def _is_plain(module: nn.Module, eps: float) -> bool:
    """Tells whether the module gives the results of `F.rms_norm`, and keeps bf16 as bf16.

    Its name proves nothing: Gemma adds one to its weight, and other norms have gates or groups.
    """
    tensors = dict([*module.named_parameters(), *module.named_buffers()])
    if list(tensors) != ["weight"] or tensors["weight"].ndim != 1:
        return False
    if len(inspect.signature(module.forward).parameters) != 1:
        return False

    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(tensors["weight"].shape, generator=generator)
    states = torch.randn(1, 3, len(weight), generator=generator)
    # The second token is small enough for epsilon to matter, and the third large enough for a clamp to.
    states = states * torch.tensor([[1.0], [eps**0.5], [1e4]])
    try:
        in_fp32 = torch.func.functional_call(module, {"weight": weight}, (states,))
        in_bf16 = torch.func.functional_call(module, {"weight": weight.bfloat16()}, (states.bfloat16(),))
        expected = F.rms_norm(states, weight.shape, weight, eps)
        is_close = torch.allclose(in_fp32, expected, rtol=1e-5, atol=1e-6)
    except (RuntimeError, TypeError, ValueError):  # such as a kernel that runs only on a GPU
        return False
    return is_close and in_bf16.dtype == torch.bfloat16


def _fused_forward(module: Any, hidden_states: Tensor) -> Any:
    """Runs the fused kernel, unless there are two dtypes, which it doesn't take."""
    if hidden_states.dtype != module.weight.dtype:
        return type(module).forward(module, hidden_states)
    return F.rms_norm(hidden_states, module.weight.shape, module.weight, _epsilon(module))
