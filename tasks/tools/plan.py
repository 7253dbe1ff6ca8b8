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
from isotrain.modeling.attention import Unsupported
from isotrain.modeling.blocks import transform_blocks
from isotrain.modeling.head import CHUNK_TARGETS
from isotrain.modeling.hf_config import HFConfig, load_hf_config
from isotrain.modeling.meta_model import allocate
from isotrain.modeling.model import Model, build_model
from isotrain.modeling.norms import fuse_norms
from isotrain.modeling.path import ForwardPath
from isotrain.parallel.mesh import Mesh, build_mesh
from isotrain.parallel.meter import Meter
from isotrain.parallel.sharding import begin_micro_batch, local, shard
from isotrain.parallel.world import World
from isotrain.training.objectives import language_model
from isotrain.training.optimizer import Optimizer

_GPUS_PER_NODE = 8
_MOST_GPUS = 2**17
_USABLE = 0.9  # the rest goes to the CUDA context, NCCL's buffers and fragmentation
_MODE = "train.accelerator.fsdp_config.fsdp_mode"
_RESHARD = "train.accelerator.fsdp_config.reshard_after_forward"
_REPLICAS = "train.accelerator.dp_replicate_size"
_RECOMPUTE = "train.gradient_checkpointing.enable"
_SELECTIVE = "train.gradient_checkpointing.selective"
_RESHARD_AFTER_BACKWARD = "train.accelerator.fsdp_config.reshard_after_backward"

Layouts = dict[str, dict[str, Any]]  # by name, the keys that each one changes


@dataclasses.dataclass
class Estimate:
    state: int  # bytes of weights and optimizer state
    peak: int
    sent: float  # bytes in a step


def plan(argv: list[str], gpus: int, gpu_memory: float, only_recipe: bool) -> bool:
    """Prints a table and the best layout's overrides. Returns whether any layout fits."""
    config = load_any_config(argv)
    train = config.train
    if config.task != "text" or train.accelerator.fsdp_config.offload:
        raise UserError("`isotrain plan` covers train_text.py recipes without offload.")
    if not gpu_memory > 0:
        raise UserError("--gpu-memory must be above 0.")
    if gpus > _MOST_GPUS:
        raise UserError(f"--gpus must be at most {_MOST_GPUS:,}.")
    hf_config, recipe = load_hf_config(config.model), values_of(config)
    print(
        f"{gpus} GPU(s) of {gpu_memory:g} GiB; {train.micro_batch_size} x {config.data.max_seq_len} tokens a forward."
    )
    data_size = max(1, gpus // train.accelerator.ulysses_size)
    if train.global_batch_size % data_size:
        print(f"Some GPUs would be idle: make train.global_batch_size a multiple of {data_size}.")

    layouts: Layouts = {"the recipe's": {}}
    if not only_recipe:
        layouts = _layouts(gpus, accumulates=train.global_batch_size > data_size * train.micro_batch_size)
    print(f"\n{'layout':36}{'state GiB':>10}{'peak GiB':>10}{'sent GiB/step':>15}  fits")
    traffic_of_fitting: dict[str, float] = {}
    for name, changes in layouts.items():
        if traffic_of_fitting and changes.get(_RECOMPUTE):
            break  # recomputation only ever costs time
        try:
            result = estimate(build(Config, recipe | changes), hf_config, gpus, gpu_memory * 2**30)
        except (RuntimeError, AttributeError, TypeError, Unsupported) as error:
            raise UserError(
                f"{hf_config.model_type} doesn't run on fake tensors under this recipe ({reason(error)}). "
                "`isotrain plan` needs the fast path, and bf16 for experts. Try a step of the real run instead."
            ) from None
        fits = result.peak <= _USABLE * gpu_memory * 2**30
        sizes = f"{result.state / 2**30:10.1f}{result.peak / 2**30:10.1f}{result.sent / 2**30:15.1f}"
        print(f"{name:36}{sizes}  {'yes' if fits else 'no'}", flush=True)
        if fits:
            traffic_of_fitting[name] = result.sent
    if not traffic_of_fitting:
        print("\nNone fits. Try a smaller train.micro_batch_size, more GPUs, ulysses_size, LoRA, or offload.")
        return False

    # Most of HSDP's traffic stays inside a node, where it is far cheaper.
    replicated = [name for name in traffic_of_fitting if name.startswith(("DDP", "HSDP"))]
    best = min(replicated or traffic_of_fitting, key=traffic_of_fitting.__getitem__)
    overrides = " ".join(f"--{key} {show(value)}" for key, value in layouts[best].items() if value != recipe[key])
    advice = f"Add: {overrides}" if overrides else "The recipe needs no overrides."
    print(f"\nBest that fits: {best}. {advice}")
    return True


def _layouts(gpus: int, accumulates: bool) -> Layouts:
    zero3 = {_MODE: "fsdp2", _RESHARD: True, _REPLICAS: 1, _RECOMPUTE: False, _SELECTIVE: False}
    if accumulates:  # with one micro-batch, this key makes no difference
        zero3[_RESHARD_AFTER_BACKWARD] = True
    layouts: Layouts = {}
    if gpus > 1:
        layouts["DDP"] = {_MODE: "ddp", _REPLICAS: 1, _RECOMPUTE: False, _SELECTIVE: False}
        layouts["ZeRO-2"] = zero3 | {_RESHARD: False}
    if gpus > 1 and accumulates:
        layouts["ZeRO-2, kept"] = zero3 | {_RESHARD: False, _RESHARD_AFTER_BACKWARD: False}
    if gpus > _GPUS_PER_NODE and gpus % _GPUS_PER_NODE == 0:
        nodes = gpus // _GPUS_PER_NODE
        layouts[f"HSDP {nodes} x {_GPUS_PER_NODE}"] = zero3 | {_REPLICAS: nodes}
    name = "ZeRO-3" if gpus > 1 else "one GPU"
    layouts[name] = zero3
    layouts[f"{name}, selective recomputation"] = zero3 | {_RECOMPUTE: True, _SELECTIVE: True}
    layouts[f"{name}, full recomputation"] = zero3 | {_RECOMPUTE: True}
    return layouts


def estimate(config: Config, hf_config: HFConfig, gpus: int, device_memory: float = math.inf) -> Estimate:
    """Measures the first rank's step, with full rows in which every token is a target."""
    train = config.train
    if train.precision == "auto":
        train.precision = "bf16"
    train.torch_compile.enable = False
    with _fake_world(gpus, device_memory) as (world, fake_tensors):
        mesh = build_mesh(train.accelerator, world)
        rows = math.ceil(train.global_batch_size / mesh.data_size)
        passes = math.ceil(rows / train.micro_batch_size)
        ids = np.zeros(config.data.max_seq_len, np.int64)
        batch = collate([[Sample(ids, ids)]] * min(rows, train.micro_batch_size), multiple=mesh.sequence_size)
        model = _build_as_on_a_gpu(config, hf_config, mesh)
        with fake_tensors:
            allocate(model, world.device)
            optimizer = Optimizer(model, mesh, train.optimizer)
            # DTensor works out each new operation on full-size fakes, which the meter must not see.
            for parameter in optimizer.parameters:
                parameter.grad = torch.zeros_like(parameter).add_(parameter.detach())
            optimizer.step(lr=1e-3, scale=1.0)
            optimizer.zero_grad()

            with Meter(map(local, [*model.parameters(), *optimizer.state.values()])) as meter:
                state = meter.held
                # The second pass holds the first one's gradients, and later ones repeat it.
                measured_passes = min(passes, 2)
                for number in range(1, measured_passes + 1):
                    sent_before_last = meter.sent
                    begin_micro_batch(model, train.accelerator.fsdp_config, is_last=number == measured_passes)
                    language_model(model, batch).loss.backward()
                optimizer.step(lr=1e-3, scale=1.0)

    # A pass in the middle is like the first, but gathers no more than the last if the weights stay gathered.
    sent_in_middle_pass = sent_before_last
    if not train.accelerator.fsdp_config.reshard_after_backward:
        sent_in_middle_pass = min(sent_in_middle_pass, meter.sent - sent_before_last)
    return Estimate(state, meter.peak, meter.sent + (passes - measured_passes) * sent_in_middle_pass)


def _build_as_on_a_gpu(config: Config, hf_config: HFConfig, mesh: Mesh) -> Model:
    """The probe needs real values, so the model is taken to pass it."""
    model = build_model(config, hf_config, mesh, 0).train()
    model.chunk_targets = CHUNK_TARGETS["cuda"]
    model.use(ForwardPath(flash=model.dtype == torch.bfloat16))
    if model.dtype == torch.bfloat16:  # a GPU's kernel keeps only its input, where the CPU's keeps fp32 copies
        for norm in fuse_norms(model.lm):
            norm.forward = functools.partial(checkpoint, norm.forward, use_reentrant=False)
    transform_blocks(model, config.train)
    shard(model, model.blocks, mesh, config.train, model.outer_layers)
    return model


@contextmanager
def _fake_world(size: int, device_memory: float = math.inf) -> Iterator[tuple[World, Any]]:
    """Gives a process group that sends nothing, and a mode for tensors with no memory. Both are private to torch."""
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
