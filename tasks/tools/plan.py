"""`isotrain plan`: a step of the real model under each layout, on fake tensors and a fake process group."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from isotrain.configs.errors import UserError, reason
from isotrain.configs.keys import build, show, values_of
from isotrain.configs.loader import load_any_config
from isotrain.configs.schema import Config
from isotrain.data.batch import Sample, collate
from isotrain.modeling import attention
from isotrain.modeling.blocks import transform_blocks
from isotrain.modeling.head import CHUNK_TARGETS
from isotrain.modeling.hf_config import HFConfig, load_hf_config
from isotrain.modeling.meta_model import allocate
from isotrain.modeling.model import build_model
from isotrain.modeling.norms import fuse_norms
from isotrain.parallel.mesh import build_mesh
from isotrain.parallel.meter import Meter
from isotrain.parallel.sharding import local, shard
from isotrain.parallel.world import World
from isotrain.training.objectives import language_model
from isotrain.training.optimizer import Optimizer
from isotrain.training.step import accumulate

_GPUS_PER_NODE = 8
_USABLE = 0.9  # the rest goes to the CUDA context, NCCL's buffers and fragmentation
_MODE, _RESHARD = (f"train.accelerator.fsdp_config.{name}" for name in ("fsdp_mode", "reshard_after_forward"))
_COPIES, _RECOMPUTE = "train.accelerator.dp_replicate_size", "train.gradient_checkpointing.enable"
_SELECTIVE = "train.gradient_checkpointing.selective"
_RESHARD_AFTER_BACKWARD = "train.accelerator.fsdp_config.reshard_after_backward"


@dataclasses.dataclass
class Estimate:
    state: int  # bytes of weights and optimizer state
    peak: int
    sent: float  # bytes in a step


def plan(argv: list[str], gpus: int, gpu_memory: float, only_recipe: bool) -> bool:
    """Prints a table and the best layout's overrides. Returns whether any layout fits."""
    config = load_any_config(argv)
    if config.task != "text" or config.train.accelerator.fsdp_config.offload:
        raise UserError("`isotrain plan` covers train_text.py recipes without offload.")
    if not gpu_memory > 0:
        raise UserError("--gpu-memory must be above 0.")
    hf_config, given = load_hf_config(config.model), values_of(config)
    train = config.train
    print(
        f"{gpus} GPU(s) of {gpu_memory:g} GiB; {train.micro_batch_size} x {config.data.max_seq_len} tokens a forward."
    )
    if train.global_batch_size % (ranks := max(1, gpus // train.accelerator.ulysses_size)):
        print(f"Some GPUs would be idle: make train.global_batch_size a multiple of {ranks}.")
    print(f"\n{'layout':36}{'state GiB':>10}{'peak GiB':>10}{'sent GiB/step':>15}  fits")
    fitting: list[Any] = []
    accumulates = train.global_batch_size > ranks * train.micro_batch_size
    for name, changes in {"the recipe's": {}}.items() if only_recipe else _layouts(gpus, accumulates):
        if fitting and changes.get(_RECOMPUTE):
            break  # recomputation only ever costs time
        try:
            result = estimate(build(Config, given | changes), hf_config, gpus, gpu_memory * 2**30)
        except (RuntimeError, AttributeError, TypeError, attention.Unsupported) as error:
            raise UserError(
                f"{hf_config.model_type} doesn't run on fake tensors under this recipe ({reason(error)}). "
                "`isotrain plan` needs the fast path, and bf16 for experts. Try a step of the real run instead."
            ) from None
        fits = result.peak <= _USABLE * gpu_memory * 2**30
        sizes = f"{result.state / 2**30:10.1f}{result.peak / 2**30:10.1f}{result.sent / 2**30:15.1f}"
        print(f"{name:36}{sizes}  {'yes' if fits else 'no'}", flush=True)
        fitting += [(result.sent, name, changes)] if fits else []
    if not fitting:
        print("\nNone fits. Try a smaller train.micro_batch_size, more GPUs, ulysses_size, LoRA, or offload.")
        return False
    # Most of HSDP's traffic stays inside a node, where it is far cheaper.
    _, name, changes = min(fitting, key=lambda entry: (not entry[1].startswith(("DDP", "HSDP")), entry[0]))
    overrides = " ".join(f"--{key} {show(value)}" for key, value in changes.items() if value != given[key])
    print(f"\nBest that fits: {name}. {'Add: ' + overrides if overrides else 'The recipe needs no overrides.'}")
    return True


def _layouts(gpus: int, accumulates: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    zero3 = {_MODE: "fsdp2", _RESHARD: True, _COPIES: 1, _RECOMPUTE: False, _SELECTIVE: False}
    if accumulates:  # with one micro-batch, this key makes no difference
        zero3[_RESHARD_AFTER_BACKWARD] = True
    if gpus > 1:
        yield "DDP", {_MODE: "ddp", _COPIES: 1, _RECOMPUTE: False, _SELECTIVE: False}
        yield "ZeRO-2", zero3 | {_RESHARD: False}
    if gpus > 1 and accumulates:
        yield "ZeRO-2, kept", zero3 | {_RESHARD: False, _RESHARD_AFTER_BACKWARD: False}
    if gpus > _GPUS_PER_NODE and gpus % _GPUS_PER_NODE == 0:
        yield f"HSDP {gpus // _GPUS_PER_NODE} x {_GPUS_PER_NODE}", zero3 | {_COPIES: gpus // _GPUS_PER_NODE}
    name = "ZeRO-3" if gpus > 1 else "one GPU"
    yield name, zero3
    yield f"{name}, selective recomputation", zero3 | {_RECOMPUTE: True, _SELECTIVE: True}
    yield f"{name}, full recomputation", zero3 | {_RECOMPUTE: True}


def estimate(config: Config, hf_config: HFConfig, gpus: int, device_memory: float = math.inf) -> Estimate:
    """For the first rank, with full rows in which every token is a target."""
    train, length = config.train, config.data.max_seq_len
    train.precision = "fp32" if train.precision == "fp32" else "bf16"
    train.torch_compile.enable = False
    with _fake_world(gpus, device_memory) as (world, fake_tensors):
        mesh = build_mesh(train.accelerator, world)
        rows = -(-train.global_batch_size // mesh.data_size)
        passes, ids = -(-rows // train.micro_batch_size), np.zeros(length, np.int64)
        batch = collate([[Sample(ids, ids)]] * min(rows, train.micro_batch_size), multiple=mesh.sequence_size)
        model = build_model(config, hf_config, mesh, 0)
        model.flash, model.chunk_targets = model.dtype == torch.bfloat16, CHUNK_TARGETS["cuda"]  # as on a GPU
        model.lm.set_attn_implementation(attention.NAME)
        fused_norms = fuse_norms(model.lm)
        if model.dtype == torch.bfloat16:  # a GPU's kernel keeps only its input, where the CPU's keeps fp32 copies
            for norm in fused_norms:
                norm.forward = functools.partial(checkpoint, norm.forward, use_reentrant=False)
        transform_blocks(model, train)
        shard(model, model.blocks, mesh, train, model.outer_layers)
        with fake_tensors:
            allocate(model, world.device)
            optimizer = Optimizer(model, mesh, train.optimizer)
            # DTensor works out each new operation on whole-size fakes, which the meter must not see.
            for parameter in optimizer.parameters:
                parameter.grad = torch.zeros_like(parameter).add_(parameter.detach())
            optimizer.step(lr=1e-3, scale=1.0)
            optimizer.zero_grad()
            sent_before = []

            def objective(*arguments: Any) -> Any:
                sent_before.append(meter.sent)
                return language_model(*arguments)

            with Meter(map(local, [*model.parameters(), *optimizer.state.values()])) as meter:
                state = meter.held
                # The second pass holds the first one's gradients, and later ones repeat it.
                accumulate(model.train(), objective, [batch] * min(passes, 2), train)
                optimizer.step(lr=1e-3, scale=1.0)
    repeats = (passes - 2) * sent_before[1] if passes > 2 else 0
    if not train.accelerator.fsdp_config.reshard_after_backward:
        repeats = min(repeats, (passes - 2) * (meter.sent - sent_before[-1]))
    return Estimate(state, meter.peak, meter.sent + max(repeats, 0))


@contextmanager
def _fake_world(size: int, device_memory: float = math.inf) -> Iterator[tuple[World, Any]]:
    """Both fakes are private to torch."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
    try:
        yield (
            World(0, size, torch.device("cpu"), device_memory=device_memory),
            FakeTensorMode(allow_non_fake_inputs=True),
        )
    finally:
        dist.destroy_process_group()
