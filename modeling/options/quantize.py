"""QLoRA: the blocks' frozen linear layers in 4-bit NormalFloat, through bitsandbytes.

A weight is cut into blocks of 64 values, each with 32 bytes of codes and a scale. Both are plain frozen parameters with
a row for each block, so FSDP shards them as any other, and a rank quantises only its own rows, to the same bits as
bitsandbytes gives the whole weight. The codes are typed as the compute dtype, so that mixed precision never casts them.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from isotrain.common.errors import UserError
from isotrain.modeling.edges.meta_model import HFModel, bypassed_layers, find_blocks
from isotrain.modeling.options.lora import import_bitsandbytes
from isotrain.parallel.edges.tensors import local, local_rows, uncast_parameters

_BLOCK = 64
_BLOCKS_AT_ONCE = 2**18  # quantising takes several fp32 copies of what it is given


class QuantizedLinear(nn.Linear):
    """A frozen linear layer, whose `weight` holds the codes. It is a `Linear` so that peft can adapt it."""

    def __init__(self, layer: nn.Linear | Conv1D) -> None:
        nn.Module.__init__(self)
        self.unquantized_shape = layer.weight.shape
        self.is_stored_transposed = isinstance(layer, Conv1D)
        self.out_features, self.in_features = (layer.weight.T if self.is_stored_transposed else layer.weight).shape
        blocks = math.ceil(layer.weight.numel() / _BLOCK)
        codes = layer.weight.new_empty(blocks, _BLOCK // 2 // layer.weight.itemsize)
        self.weight = nn.Parameter(codes, requires_grad=False)
        # A scale is the size of one of the block's values, so the weight's own dtype holds it exactly.
        self.scales = nn.Parameter(layer.weight.new_empty(blocks), requires_grad=False)
        self.bias = layer.bias

    def forward(self, x: Tensor) -> Tensor:
        apply: Callable[..., Tensor] = _Matmul.apply
        output = apply(x, self.weight, self.scales, self.out_features)
        return output if self.bias is None else output + self.bias

    def load(self, stored: Any, device: torch.device) -> None:
        """Quantises this rank's blocks on `device`, and reads no more of the stored weight than the rows they span."""
        bitsandbytes = import_bitsandbytes()
        own = local_rows(self.scales)
        codes, scales = local(self.weight).view(torch.uint8), local(self.scales)
        for first in range(own.start, own.stop, _BLOCKS_AT_ONCE):
            stop = min(first + _BLOCKS_AT_ONCE, own.stop)
            values = self._read(stored, first * _BLOCK, stop * _BLOCK).to(device, scales.dtype)
            packed, state = bitsandbytes.quantize_4bit(values, blocksize=_BLOCK, quant_type="nf4")
            rows = slice(first - own.start, stop - own.start)
            codes[rows].copy_(packed.view(-1, _BLOCK // 2))
            scales[rows].copy_(state.absmax)

    def _read(self, stored: Any, start: int, stop: int) -> Tensor:
        """Returns a range of the flattened weight [out, in], with zeros past its end."""
        rows = slice(start // self.in_features, min(math.ceil(stop / self.in_features), self.out_features))
        part = stored[:, rows].T if self.is_stored_transposed else stored[rows]
        skipped = start - rows.start * self.in_features
        values = part.flatten()[skipped : skipped + stop - start]
        return F.pad(values, (0, stop - start - len(values)))


def quantize_blocks(lm: HFModel) -> None:
    """Replaces the frozen linear layers in a meta model's blocks, but for those that it needs as they are."""
    _make_fsdp_copy_bits()
    blocks = nn.ModuleList(find_blocks(lm))
    uncast = uncast_parameters(blocks) | {lm.get_submodule(path).weight for path in bypassed_layers(lm)}
    for path, layer in list(blocks.named_modules()):
        is_linear = type(layer) in (nn.Linear, Conv1D) and ".lora_" not in path
        if is_linear and not layer.weight.requires_grad and layer.weight not in uncast:
            blocks.set_submodule(path, QuantizedLinear(layer))

    if not any(isinstance(layer, QuantizedLinear) for layer in blocks.modules()):
        raise UserError(f"model.lora.quantize: {lm.config.model_type} has no plain linear layer. Leave it out.")


@functools.cache
def _make_fsdp_copy_bits() -> None:
    """Has FSDP fill its all-gather buffer with whole numbers. The operator that does so is private to torch.

    On CUDA it copies bf16 through fp32, which turns every NaN into the same one, and one code in a thousand is a NaN.
    """
    copy_in = torch.ops.fsdp.all_gather_copy_in

    def copy_bits(shards: list[Tensor], buffer: Tensor, *places: Any) -> tuple[Tensor, Tensor]:
        bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[buffer.itemsize]
        own_part, _ = copy_in([shard.view(bits) for shard in shards], buffer.view(bits), *places)
        return own_part.view(buffer.dtype), buffer

    vars(copy_bits)["default"] = copy_in.default  # a dispatch mode, as in `isotrain plan`, looks it up by this name
    torch.ops.fsdp.all_gather_copy_in = copy_bits  # type: ignore[attr-defined]


@torch.library.custom_op("isotrain::dequantize", mutates_args=())
def _dequantize(codes: Tensor, scales: Tensor, rows: int, columns: int, like: Tensor) -> Tensor:
    """Returns the weight in the dtype of `like`, which is the tensor that it is about to multiply.

    That input also keeps a compiler from saving the forward pass's weight for the backward pass.
    """
    bitsandbytes = import_bitsandbytes()
    shape = torch.Size((len(scales), _BLOCK))
    state = bitsandbytes.QuantState(scales.float(), shape, blocksize=_BLOCK, quant_type="nf4", dtype=like.dtype)
    values: Tensor = bitsandbytes.dequantize_4bit(codes.view(torch.uint8).view(-1, 1), state)
    return values.flatten()[: rows * columns].view(rows, columns)


@_dequantize.register_fake
def _empty_weight(codes: Tensor, scales: Tensor, rows: int, columns: int, like: Tensor) -> Tensor:
    return like.new_empty(rows, columns)


class _Matmul(torch.autograd.Function):
    """Multiplies by a quantised weight. Each pass unpacks it anew, so only one layer's is ever in memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, scales: Tensor, out_features: int) -> Tensor:
        ctx.save_for_backward(codes, scales)
        ctx.shape = (out_features, x.shape[-1])
        return F.linear(x, _dequantize(codes, scales, *ctx.shape, x))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        codes, scales = ctx.saved_tensors
        return gradient @ _dequantize(codes, scales, *ctx.shape, gradient), None, None, None
