"""`isotrain plan`: the memory and the traffic of a recipe's step under each layout, and the best one that fits."""

import math
from typing import Any

from torch import nn

from isotrain.configs.errors import UserError, reason
from isotrain.configs.keys import build, show, values_of
from isotrain.configs.loader import load_any_config
from isotrain.configs.schema import Config, RLConfig
from isotrain.modeling.attention import Unsupported
from isotrain.modeling.hf_config import load_hf_config
from isotrain.parallel.experts import possible_ep_sizes
from isotrain.tasks.tools.estimate import estimate, mixtures_of

_GPUS_PER_NODE = 8
_MOST_GPUS = 2**17
_USABLE = 0.9  # the rest goes to the CUDA context, NCCL's buffers and fragmentation
_MODE = "train.accelerator.fsdp_config.fsdp_mode"
_RESHARD = "train.accelerator.fsdp_config.reshard_after_forward"
_REPLICAS = "train.accelerator.dp_replicate_size"
_EP = "train.accelerator.ep_size"
_RECOMPUTE = "train.gradient_checkpointing.enable"
_SELECTIVE = "train.gradient_checkpointing.selective"
_RESHARD_AFTER_BACKWARD = "train.accelerator.fsdp_config.reshard_after_backward"
_REPLICATED = ("DDP", "HSDP")  # how the names of those layouts begin

Layouts = dict[str, dict[str, Any]]  # by name, the keys that each one changes


def plan(argv: list[str], gpus: int, gpu_memory: float, only_recipe: bool) -> bool:
    """Prints a table and the best layout's overrides. Returns whether any layout fits."""
    config = load_any_config(argv)
    train = config.train
    if train.accelerator.fsdp_config.offload:
        raise UserError("`isotrain plan` doesn't cover offload: set train.accelerator.fsdp_config.offload to false.")
    if not gpu_memory > 0:
        raise UserError("--gpu-memory must be above 0.")
    if gpus > _MOST_GPUS:
        raise UserError(f"--gpus must be at most {_MOST_GPUS:,}.")
    hf_config, recipe = load_hf_config(config.model), values_of(config)
    print(f"{gpus} GPU(s) of {gpu_memory:g} GiB, of which {_USABLE * gpu_memory:.1f} are for tensors.")
    print(f"train_{config.task}.py, with {train.micro_batch_size} x {_describe_row(config)} a forward.")
    rows = train.global_batch_size
    if isinstance(config, RLConfig):
        rows *= config.rl.num_generations
        print("The sampler is counted, and a reward model is not.")
    data_size = max(1, gpus // train.accelerator.ulysses_size)
    if train.global_batch_size % data_size:
        print(f"Some GPUs would be idle: make train.global_batch_size a multiple of {data_size}.")
    elif train.bitwise and math.ceil(rows / train.micro_batch_size) % data_size:
        print("Some GPUs would be idle: under train.bitwise they share out whole micro-batches, so make those smaller.")

    layouts: Layouts = {"the recipe's": {}}
    if not only_recipe:
        layouts = _layouts(gpus, accumulates=rows > data_size * train.micro_batch_size)
    if train.bitwise:
        layouts = {name: changes for name, changes in layouts.items() if not name.startswith(_REPLICATED)}
    elif not only_recipe:
        layouts = _with_ep_sizes(layouts, mixtures_of(config, hf_config), gpus)
    width = max(36, *map(len, layouts))
    print(f"\n{'layout':{width}}{'state GiB':>10}{'peak GiB':>10}{'sent GiB/step':>15}  fits")
    traffic_of_fitting: dict[str, float] = {}
    for name, changes in layouts.items():
        if _only_costs_time(changes, [layouts[fitting] for fitting in traffic_of_fitting]):
            continue
        try:
            result = estimate(build(type(config), recipe | changes), hf_config, gpus, gpu_memory * 2**30)
        except (RuntimeError, AttributeError, TypeError, Unsupported) as error:
            raise UserError(
                f"{hf_config.model_type} doesn't run on fake tensors under this recipe ({reason(error)}). "
                "`isotrain plan` needs the fast path, and bf16 for experts. Try a step of the real run instead."
            ) from None
        fits = result.peak <= _USABLE * gpu_memory * 2**30
        sizes = f"{result.state / 2**30:10.1f}{result.peak / 2**30:10.1f}{result.sent / 2**30:15.1f}"
        print(f"{name:{width}}{sizes}  {'yes' if fits else 'no'}", flush=True)
        if fits:
            traffic_of_fitting[name] = result.sent
    if not traffic_of_fitting:
        print(f"\nNone fits. Try {', '.join(_remedies(config))}, more GPUs, or offload.")
        return False

    best = _choose(layouts, traffic_of_fitting, gpus)
    overrides = " ".join(f"--{key} {show(value)}" for key, value in layouts[best].items() if value != recipe[key])
    advice = f"Add: {overrides}" if overrides else "The recipe needs no overrides."
    print(f"\nBest that fits: {best}. {advice}")
    return True


def _choose(layouts: Layouts, traffic: dict[str, float], gpus: int) -> str:
    """Returns the best of the layouts that fit, given their traffic."""
    has_expert_parallelism = any(layouts[name].get(_EP, 1) > 1 for name in traffic)
    names = list(traffic)
    # Traffic inside a node is far cheaper. Most of HSDP's stays there, and that of experts which one node shares out.
    if gpus > _GPUS_PER_NODE or not has_expert_parallelism:
        names = [name for name in names if name.startswith(_REPLICATED)] or names
    names = [name for name in names if layouts[name].get(_EP, 1) <= _GPUS_PER_NODE] or names
    return min(names, key=traffic.__getitem__)


def _describe_row(config: Config) -> str:
    tokens = f"{config.data.max_seq_len} tokens"
    return f"2 x {tokens}" if config.task in ("dpo", "reward") else tokens


def _remedies(config: Config) -> list[str]:
    lora = config.model.lora
    remedies = []
    if config.train.micro_batch_size > 1:
        remedies.append("a smaller train.micro_batch_size")
    if isinstance(config, RLConfig):
        remedies.append("a smaller rl.sampling_batch_size")
    if not lora.enable:
        remedies.append("model.lora.enable")
    if lora.quantize:
        remedies.append("a lower model.lora.rank")
    else:
        remedies.append("model.lora.quantize nf4")
    remedies.append("a lower data.max_seq_len")
    if not config.train.bitwise:
        remedies.append("ulysses_size")
    return remedies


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


def _with_ep_sizes(layouts: Layouts, mixtures: list[nn.Module], gpus: int) -> Layouts:
    """Follows each layout with its expert-parallel forms: the largest size within a node, and the largest of all."""
    all_layouts: Layouts = {}
    for name, changes in layouts.items():
        all_layouts[name] = changes | {_EP: 1}
        if not mixtures or changes[_MODE] == "ddp":
            continue
        sizes = possible_ep_sizes(nn.ModuleList(mixtures), gpus // changes[_REPLICAS])
        within_node = [size for size in sizes if _GPUS_PER_NODE % size == 0 or gpus <= _GPUS_PER_NODE]
        for size in sorted({max(within_node), max(sizes)} - {1}):
            all_layouts[f"{name}, ep_size {size}"] = changes | {_EP: size}
    return all_layouts


def _only_costs_time(changes: dict[str, Any], fitting: list[dict[str, Any]]) -> bool:
    """Says whether a layout recomputes, although an earlier one fits.

    That can pay only by making room for expert parallelism, which may save far more in traffic.
    """
    if not changes.get(_RECOMPUTE):
        return False
    return any(other.get(_EP, 1) > 1 or changes.get(_EP, 1) == 1 for other in fitting)
