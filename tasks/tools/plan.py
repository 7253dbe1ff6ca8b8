"""`isotrain plan`: a step's memory and traffic under each layout, measured on fake tensors and fake ranks."""

import functools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Self
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from isotrain.common.errors import UserError, reason
from isotrain.configs.keys import build, show, values_of
from isotrain.configs.loader import load_any_config
from isotrain.configs.options.tasks import DistillConfig, DPOConfig, RewardConfig, RLConfig
from isotrain.configs.schema import AcceleratorConfig, Config, ModelConfig
from isotrain.data.batch import IGNORED, Batch, Sample, collate
from isotrain.data.rows.tokenizer import load_tokenizer
from isotrain.modeling.attention import Unsupported
from isotrain.modeling.edges.build import build_model, fuse_norms, transform_blocks
from isotrain.modeling.edges.hf_config import HFConfig, load_hf_config, vocab_size, with_vocabulary
from isotrain.modeling.edges.meta_model import allocate
from isotrain.modeling.head import CHUNK_TARGETS
from isotrain.modeling.model import ForwardPath, Model
from isotrain.modeling.options import overrides
from isotrain.modeling.options.recurrent import keep_apart
from isotrain.parallel.edges.process import scheduled_garbage_collection
from isotrain.parallel.edges.tensors import local
from isotrain.parallel.mesh import Mesh, build_mesh
from isotrain.parallel.options import weight_copies
from isotrain.parallel.options.experts import check_has_experts, possible_ep_sizes
from isotrain.parallel.sharding import begin_micro_batch, shard
from isotrain.parallel.world import World
from isotrain.training.metrics import WEIGHT
from isotrain.training.objectives import language_model
from isotrain.training.optimizer import Optimizer
from isotrain.training.options.objectives import Reference, distill, teacher_layout
from isotrain.training.rl.rollout import Rollout
from isotrain.training.rl.sampler import Sampler, SlotCache

# In a ring, a rank sends the call's largest tensor this many times, less its own share of that tensor.
_TRAFFIC = {"allgather": 1, "reduce_scatter": 1, "alltoall": 1, "allreduce": 2}
_VIEWS = {f"aten::{name}" for name in ("view", "detach", "t", "transpose.int", "slice.Tensor", "unsqueeze")}
_UPDATE = {"grad_norm": 1.0, WEIGHT: 1.0}
_GPUS_PER_NODE = 8
_MOST_GPUS = 2**17
_USABLE = 0.9  # the rest goes to the CUDA context, NCCL's buffers and fragmentation
_MODE = "train.accelerator.fsdp_config.fsdp_mode"
_RESHARD = "train.accelerator.fsdp_config.reshard_after_forward"
_RESHARD_AFTER_BACKWARD = "train.accelerator.fsdp_config.reshard_after_backward"
_REPLICAS = "train.accelerator.dp_replicate_size"
_EP = "train.accelerator.ep_size"
_RECOMPUTE = "train.gradient_checkpointing.enable"
_SELECTIVE = "train.gradient_checkpointing.selective"

Layouts = dict[str, dict[str, Any]]  # by name, the keys that each one changes
Phase = tuple[int, str]  # the number of a pass, or 0 outside the passes, and a part of it


@dataclass
class Estimate:
    """What the first rank holds and sends, in bytes."""

    state: int  # weights and optimizer state, any frozen model, and the weights that RL's sampler keeps
    peaks: dict[Phase, int]
    sent: float  # in a step

    @property
    def peak(self) -> int:
        return max(self.peaks.values())


@dataclass
class StandIn:
    """Is measured in a model's place. It may have fewer blocks, since each one costs time."""

    hf_config: HFConfig
    model: Model  # on the meta device
    share: float = 1.0  # of the real model's parameters
    missing_blocks: int = 0
    shallower: "StandIn | None" = None  # has one block less


def plan(argv: list[str], gpus: int, gpu_memory: float, only_recipe: bool) -> bool:
    """Prints a table and the best layout's overrides. Returns whether any layout fits."""
    config = load_any_config(argv)
    if config.train.accelerator.fsdp_config.offload:
        raise UserError("`isotrain plan` doesn't cover offload: set train.accelerator.fsdp_config.offload to false.")
    if not gpu_memory > 0:
        raise UserError("--gpu-memory must be above 0.")
    if gpus > _MOST_GPUS:
        raise UserError(f"--gpus must be at most {_MOST_GPUS:,}.")
    transformers.logging.set_verbosity_error()  # it would warn that a GPU's kernels don't run here
    models, recipe = stand_ins(config), values_of(config)
    layouts: Layouts = {"the recipe's": {}} if only_recipe else _layouts(config, models, gpus)

    print(f"{gpus} GPU(s) of {gpu_memory:g} GiB, of which {_USABLE * gpu_memory:.1f} are for tensors.")
    pairs = "2 x " if isinstance(config, DPOConfig | RewardConfig) else ""
    tokens = f"{config.train.micro_batch_size} x {pairs}{config.data.max_seq_len}"
    print(f"train_{config.task}.py, with {tokens} tokens a forward.")
    if isinstance(config, RLConfig):
        print("The sampler is counted, and a reward model is not.")
    width = max(36, *map(len, layouts))
    print(f"\n{'layout':{width}}{'state GiB':>10}{'peak GiB':>10}{'sent GiB/step':>15}  fits")
    traffic_of_fitting: dict[str, float] = {}
    for name, changes in layouts.items():
        if not traffic_of_fitting and name.startswith(("HSDP", "ZeRO-2", "DDP")):  # they hold more than ZeRO-3 did
            continue
        # Once a layout fits, recomputation can pay only by making room for expert parallelism.
        if changes.get(_RECOMPUTE) and any(layouts[each][_EP] > 1 or changes[_EP] == 1 for each in traffic_of_fitting):
            continue
        try:
            result = estimate(build(type(config), recipe | changes), models, gpus, gpu_memory * 2**30)
        except (RuntimeError, AttributeError, TypeError, Unsupported) as error:
            raise UserError(
                f"{models[0].hf_config.model_type} doesn't run on fake tensors under this recipe "
                f"({reason(error)}). `isotrain plan` needs the fast path, and bf16 for experts."
            ) from None
        fits = result.peak <= _USABLE * gpu_memory * 2**30
        sizes = f"{result.state / 2**30:10.1f}{result.peak / 2**30:10.1f}{result.sent / 2**30:15.1f}"
        print(f"{name:{width}}{sizes}  {'yes' if fits else 'no'}", flush=True)
        if fits:
            traffic_of_fitting[name] = result.sent
    if not traffic_of_fitting:
        print("\nNone fits. docs/scaling.md lists the keys that save memory.")
        return False

    best = _choose(layouts, traffic_of_fitting, gpus)
    flags = " ".join(f"--{key} {show(value)}" for key, value in layouts[best].items() if value != recipe[key])
    advice = f"Add: {flags}" if flags else "The recipe needs no overrides."
    print(f"\nBest that fits: {best}. {advice}")
    return True


def _layouts(config: Config, models: Sequence[StandIn], gpus: int) -> Layouts:
    """Returns the layouts to try. A mixture also gets the largest `ep_size` within a node, and the largest of all."""
    train = config.train
    rows = train.global_batch_size * (config.rl.num_generations if isinstance(config, RLConfig) else 1)
    ulysses_size = math.gcd(train.accelerator.ulysses_size, gpus)  # the recipe's, if that divides them
    accumulates = rows > gpus // ulysses_size * train.micro_batch_size
    zero3 = {_MODE: "fsdp2", _RESHARD: True, _REPLICAS: 1, _RECOMPUTE: False, _SELECTIVE: False}
    if accumulates:  # with one micro-batch, this key makes no difference
        zero3[_RESHARD_AFTER_BACKWARD] = True
    name = "ZeRO-3" if gpus > 1 else "one GPU"
    plain: Layouts = {name: zero3}
    if gpus > _GPUS_PER_NODE and gpus % _GPUS_PER_NODE == 0 and not train.bitwise:
        plain[f"HSDP {gpus // _GPUS_PER_NODE} x {_GPUS_PER_NODE}"] = zero3 | {_REPLICAS: gpus // _GPUS_PER_NODE}
    if gpus > 1:
        plain["ZeRO-2"] = zero3 | {_RESHARD: False}
    if gpus > 1 and accumulates:
        plain["ZeRO-2, kept"] = zero3 | {_RESHARD: False, _RESHARD_AFTER_BACKWARD: False}
    if gpus > 1 and not train.bitwise:
        plain["DDP"] = {_MODE: "ddp", _REPLICAS: 1, _RECOMPUTE: False, _SELECTIVE: False}
    plain[f"{name}, selective recomputation"] = zero3 | {_RECOMPUTE: True, _SELECTIVE: True}
    plain[f"{name}, full recomputation"] = zero3 | {_RECOMPUTE: True}

    layouts: Layouts = {}
    for name, changes in plain.items():
        changes = changes | {"train.accelerator.ulysses_size": ulysses_size}
        layouts[name] = changes | {_EP: 1}
        if name != "DDP" and not train.bitwise:
            sizes = possible_ep_sizes(nn.ModuleList(each.model for each in models), gpus // changes[_REPLICAS])
            within_node = [size for size in sizes if _GPUS_PER_NODE % size == 0 or gpus <= _GPUS_PER_NODE]
            for size in sorted({max(within_node), max(sizes)} - {1}):
                layouts[f"{name}, ep_size {size}"] = changes | {_EP: size}
    return layouts


def _choose(layouts: Layouts, traffic: dict[str, float], gpus: int) -> str:
    """Returns the best of the layouts that fit, given their traffic."""
    has_expert_parallelism = any(layouts[name].get(_EP, 1) > 1 for name in traffic)
    names = list(traffic)
    # Traffic inside a node is far cheaper. Most of HSDP's stays there, and that of experts which one node shares out.
    if gpus > _GPUS_PER_NODE or not has_expert_parallelism:
        names = [name for name in names if name.startswith(("DDP", "HSDP"))] or names
    names = [name for name in names if layouts[name].get(_EP, 1) <= _GPUS_PER_NODE] or names
    return min(names, key=traffic.__getitem__)


# Shallow models in a deep one's place


def stand_ins(config: Config) -> list[StandIn]:
    """Returns one for the model that trains, and one for any teacher or reference model that the recipe names."""
    named = _frozen_config(config)
    with _fake_world(1) as (world, _):
        mesh = build_mesh(AcceleratorConfig(), world)
        return [_stand_in(config, mesh, frozen) for frozen in ([None, named] if named else [None])]


def _stand_in(config: Config, mesh: Mesh, frozen: ModelConfig | None) -> StandIn:
    """If all of a model's blocks are alike, three of them stand for it: the first, one in the middle, and the last."""
    source = frozen or config.model
    tokens = len(load_tokenizer(source)) if source.tokenizer_path else 0  # the embedding grows to hold them

    def build_with(**fields: int) -> StandIn:
        hf_config = load_hf_config(replace(source, model_config=source.model_config | fields))
        hf_config = with_vocabulary(hf_config, tokens)
        return StandIn(hf_config, _build(config, hf_config, mesh, frozen))

    def size(stand_in: StandIn) -> int:
        return sum(weight.numel() for weight in stand_in.model.parameters())

    whole = build_with()
    blocks = whole.model.blocks
    kinds = {tuple((name, x.shape, x.requires_grad) for name, x in block.named_parameters()) for block in blocks}
    if len(kinds) == 1 and len(blocks) > 2 + 3:
        # The depth may not be settable, or the recipe may name a deeper block. What follows from it is no news.
        with suppress(UserError), mock.patch.object(overrides.log, "disabled", True):
            two, three = build_with(num_hidden_layers=2), build_with(num_hidden_layers=3)
            if len(three.model.blocks) == 3:
                two.share, three.share = size(two) / size(whole), size(three) / size(whole)
                return replace(three, missing_blocks=len(blocks) - 3, shallower=two)
    return whole


def estimate(config: Config, models: Sequence[StandIn], gpus: int, device_memory: float = math.inf) -> Estimate:
    """Measures the stand-ins, and for each block that one lacks, adds what its third block added."""
    measured = measure(config, models, gpus, device_memory)
    total = replace(measured, peaks=dict(measured.peaks))
    for model in models:
        if model.shallower is None:
            continue
        smaller = measure(config, [model.shallower if each is model else each for each in models], gpus, device_memory)
        total.state += model.missing_blocks * (measured.state - smaller.state)
        total.sent += model.missing_blocks * (measured.sent - smaller.sent)
        for number, part in measured.peaks:
            # Of the blocks in the middle, the one with the highest peak lies next to the first or to the last.
            like = [(number, "first block"), (number, "last block")] if part == "middle block" else [(number, part)]
            growth = max(measured.peaks[phase] - smaller.peaks[phase] for phase in like)
            total.peaks[number, part] += model.missing_blocks * growth
    if isinstance(config, RLConfig) and config.rl.engine == "vllm" and math.isfinite(device_memory):
        total.peaks[0, "vLLM's share"] = total.state + int(config.rl.vllm_gpu_memory_utilization * device_memory)
    return total


# One step


def measure(config: Config, models: Sequence[StandIn], gpus: int, device_memory: float = math.inf) -> Estimate:
    """Measures the first rank's step, with the longest samples that the recipe allows, and as many targets."""
    precision = "bf16" if config.train.precision == "auto" else config.train.precision
    train = replace(config.train, precision=precision, torch_compile=replace(config.train.torch_compile, enable=False))
    config = replace(config, train=train)
    # One GPU and RL's sampler choose what to keep by the model's share of the memory, so that must be the real one's.
    with _fake_world(gpus, device_memory * models[0].share) as (world, fake_tensors), scheduled_garbage_collection():
        mesh = build_mesh(train.accelerator, world)
        batch, passes = _micro_batch(config, mesh)
        hf_configs = [each.hf_config for each in models]
        model, frozen_models, loss = _build_task(config, hf_configs, mesh)
        check_has_experts([model, *frozen_models], mesh)
        sample = _sampling(config, hf_configs[0], model)
        # One GPU moves its gradients to fp32 in batches of 256 MiB, which would make some blocks differ from others.
        with fake_tensors, mock.patch.object(weight_copies, "_FLUSH_ELEMENTS", 0):
            for each in (model, *frozen_models):
                allocate(each, world.device)
            optimizer = Optimizer(model, config)
            if not optimizer.state:  # a class of torch.optim makes it in its first step
                for parameter in optimizer.parameters:
                    parameter.grad = torch.zeros_like(parameter)
                optimizer.clip_and_step(1e-3, _UPDATE)

            weights = [parameter for each in (model, *frozen_models) for parameter in each.parameters()]
            with Meter(map(local, [*weights, *optimizer.state.values()])) as meter:
                sample()  # the sampler may keep frozen weights from its first call
                meter.sent = 0.0
                sample()
                state, sent_in_sampling, meter.sent = meter.held, meter.sent, 0.0
                # The second pass holds the first one's gradients, and later ones repeat it.
                measured_passes = min(passes, 2)
                for number in range(1, measured_passes + 1):
                    sent_before_last = meter.sent
                    begin_micro_batch(model, is_last=number == measured_passes)
                    with _in_phases(meter, model.blocks, number):
                        loss(batch).backward()
                meter.phase = (0, "update")
                optimizer.clip_and_step(1e-3, _UPDATE)

    # A pass in the middle is like the first, but gathers no more than the last if the weights stay gathered.
    sent_in_middle_pass = sent_before_last
    if not train.accelerator.fsdp_config.reshard_after_backward:
        sent_in_middle_pass = min(sent_in_middle_pass, meter.sent - sent_before_last)
    sent_in_update = meter.sent + (passes - measured_passes) * sent_in_middle_pass
    updates = config.rl.num_iterations if isinstance(config, RLConfig) else 1
    return Estimate(state, meter.peaks, sent_in_sampling + updates * sent_in_update)


@contextmanager
def _in_phases(meter: "Meter", blocks: list[nn.Module], number: int) -> Iterator[None]:
    """Has the meter tell apart the parts of a pass, whose peaks grow with the depth at different rates."""

    def begin(part: str) -> None:
        meter.phase = (number, part)

    def after_forward(block: nn.Module, inputs: Any, output: Any) -> None:
        states = output if isinstance(output, Tensor) else output[0]
        if states.requires_grad:
            if block is blocks[-1]:
                begin("head")
            part = {blocks[0]: "first block", blocks[-1]: "last block"}.get(block, "middle block")
            states.register_hook(lambda _: begin(part))  # as the block's backward pass starts

    begin("forward")
    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_hook(after_forward))
        yield


def _micro_batch(config: Config, mesh: Mesh) -> tuple[Batch, int]:
    """Returns the largest micro-batch, and how many of them a rank has in an update."""
    length, size = config.data.max_seq_len, config.train.micro_batch_size
    # These ranks divide a step between them before it is cut into micro-batches.
    ranks = 1 if config.train.bitwise else mesh.data_size
    count = math.ceil(config.train.global_batch_size / ranks)
    if isinstance(config, RLConfig):  # a micro-batch counts completions, and those of a group share their prompt
        group = config.rl.num_generations
        count *= group
        completion, completions = _completion_length(config), min(count, size)
        sizes = [min(group, completions - start) for start in range(0, completions, group)]
        samples = [_sample(length - completion, (completion,) * children) for children in sizes]
    elif isinstance(config, DPOConfig | RewardConfig):
        samples = [_sample(1, (length - 1,) * 2)] * min(count, size)
    else:
        ids = np.zeros(length, np.int64)
        samples = [Sample(ids, ids)] * min(count, size)
    passes = math.ceil(math.ceil(count / size) * ranks / mesh.data_size)
    return collate([[sample] for sample in samples], multiple=mesh.sequence_size), passes


def _sample(prompt_length: int, children: tuple[int, ...]) -> Sample:
    ids = np.zeros(prompt_length + sum(children), np.int64)
    return Sample(ids, np.where(np.arange(len(ids)) < prompt_length, IGNORED, ids), children)


def _completion_length(config: RLConfig) -> int:
    return min(config.rl.max_completion_length, config.data.max_seq_len - 1)


def _build(config: Config, hf_config: HFConfig, mesh: Mesh, frozen: ModelConfig | None) -> Model:
    """Builds the model that trains, or the `frozen` one."""
    scores = isinstance(config, RewardConfig)
    if scores:
        hf_config.num_labels = 1
    new_tokens = bool(config.model.add_special_tokens) and not frozen
    shares_prompts = isinstance(config, DPOConfig | RewardConfig | RLConfig)
    return build_model(config, hf_config, mesh, 0, frozen, scores, new_tokens, shares_prompts).train(not frozen)


def _build_task(
    config: Config, hf_configs: Sequence[HFConfig], mesh: Mesh
) -> tuple[Model, list[Model], Callable[[Batch], Tensor]]:
    """Returns the model that trains, any frozen one, and a loss that takes the memory of the task's own."""
    named = _frozen_config(config)
    model = _build(config, hf_configs[0], mesh, None)
    reference = teacher = None
    if isinstance(config, DPOConfig) and config.dpo.loss_type != "simpo":
        reference = Reference(config, named, model, mesh, 0, functools.partial(_build_frozen, hf_configs[-1]))
    elif isinstance(config, RLConfig) and config.rl.beta:
        reference = Reference(config, None, model, mesh, 0, functools.partial(_build_frozen, hf_configs[0]))
    _shard_as_on_a_gpu(model, config)
    frozen_models = [reference.model] if reference and not reference.is_policy else []
    if named and not isinstance(config, DPOConfig):
        layout, teacher_mesh = teacher_layout(config, mesh)
        teacher = _build_frozen(with_vocabulary(hf_configs[1], vocab_size(hf_configs[0])), layout, named, teacher_mesh)
        frozen_models.append(teacher)

    def loss(batch: Batch) -> Tensor:
        if teacher and isinstance(config, DistillConfig):
            return distill(config.distill, teacher, model, batch).loss
        if isinstance(config, RewardConfig):
            return model.scores(batch).sum()
        if not model.shares_prompts:
            return language_model(model, batch).loss
        with torch.no_grad():
            before = (reference(batch) if reference else 0.0) + (teacher.logprobs(batch) if teacher else 0.0)
        return (model.logprobs(batch) - before).sum()

    return model, frozen_models, loss


def _frozen_config(config: Config) -> ModelConfig | None:
    """Describes the teacher or the reference model that the recipe names, if any."""
    path = None
    if isinstance(config, DistillConfig):
        path = config.distill.teacher_path
    elif isinstance(config, DPOConfig):
        path = config.dpo.ref_model_path
    elif isinstance(config, RLConfig):
        path = config.rl.teacher_path
    if path is None:
        return None
    return ModelConfig(model_path=path, trust_remote_code=config.model.trust_remote_code)


def _build_frozen(hf_config: HFConfig, config: Config, frozen: ModelConfig, mesh: Mesh, *_: Any) -> Model:
    model = _build(config, hf_config, mesh, frozen)
    _shard_as_on_a_gpu(model, config)
    return model


def _shard_as_on_a_gpu(model: Model, config: Config) -> None:
    """The probe needs real values, so the model is taken to pass it."""
    model.chunk_targets, model.aligns_head = CHUNK_TARGETS["cuda"], True
    model.use(ForwardPath(flash=model.dtype == torch.bfloat16))
    # Nearly every mixer has a convolution. They run on torch's own operations, which take more memory than kernels.
    convolutions = [name for name, layer in model.lm.named_modules() if isinstance(layer, nn.Conv1d)]
    keep_apart(model, tuple({name.rpartition(".")[0]: None for name in convolutions}), kernels=False)
    model.own_tokens.rank = model.own_tokens.ranks - 1  # only mixers read it, and the last rank has the most of them
    if model.dtype == torch.bfloat16:
        # A GPU's RMSNorm is one kernel that keeps only its input, as LayerNorm is. The CPU's keeps fp32 copies.
        for norm in fuse_norms(model.lm):
            norm.forward = lambda states, norm=norm: F.layer_norm(states, states.shape[-1:], norm.weight.to(states))
    transform_blocks(model, config.train)
    shard(model, model.blocks, model.mesh, config.train, model.outer_layers)


def _sampling(config: Config, hf_config: HFConfig, policy: Model) -> Callable[[], None]:
    """Returns a function that takes RL's sampler to its peak: the whole weights, a full cache, and the prompts."""
    if not isinstance(config, RLConfig):
        return lambda: None
    sampler = Sampler(replace(config, rl=replace(config.rl, engine="torch")), hf_config, policy, policy.mesh, ())
    sampler.model.use(policy.path)
    if config.rl.engine == "vllm":
        sampler.keeps_weights = False
    group, completion = config.rl.num_generations, _completion_length(config)
    ranks = 1 if config.train.bitwise else policy.world.size
    groups = min(math.ceil(config.train.global_batch_size / ranks), config.rl.groups_at_once)
    prompt = np.zeros(config.data.max_seq_len - completion, np.int64)
    rollouts = [Rollout(prompt, completion, seed=0) for _ in range(groups * group)]

    @torch.no_grad()
    def sample() -> None:
        with sampler.gathered():
            cache = SlotCache(sampler.model, rollouts)
            states = cache.feed(rollouts[:groups]).repeat_interleave(group, 0)
            sampler.model.logits(states, temperature=1.0).log_softmax(-1).exp()

    return sample


# Fake ranks and tensors, and what they hold and send. Nearly all that this calls is private to torch.


@contextmanager
def _fake_world(size: int, device_memory: float = math.inf) -> Iterator[tuple[World, FakeTensorMode]]:
    """Gives a process group that sends nothing, and a mode for tensors with no memory."""
    # DTensor works out each operation on full-size fakes, which the meter must not see.
    name = "_propagate_tensor_meta_non_cached"
    unmetered = _disable_current_modes()(getattr(ShardingPropagator, name))
    world = World(0, size, torch.device("cpu"), device_memory=device_memory)
    dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
    try:
        with mock.patch.object(ShardingPropagator, name, unmetered):
            yield world, _QuickFakes(allow_non_fake_inputs=True)
    finally:
        dist.destroy_process_group()


class _QuickFakes(FakeTensorMode):
    """Takes a view straight from the meta kernel. Half of a step's operations are views, and the cache is slower."""

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.name() not in _VIEWS or not isinstance(args[0], FakeTensor) or args[0].constant is not None:
            return super().dispatch(func, types, args, kwargs)
        with in_kernel_invocation_manager(args[0].fake_mode):
            view = func(*args, **(kwargs or {}))
        return FakeTensor(args[0].fake_mode, view, args[0].fake_device)


class Meter(TorchDispatchMode):
    """Counts the bytes that tensors hold and that collectives send. The `existing` tensors are held from the start."""

    def __init__(self, existing: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.sizes: dict[int, int] = {}  # of each live storage, by its id
        self.held, self.sent = 0, 0.0
        self.phase: Phase = (0, "start")
        self.peaks: Counter[Phase] = Counter()
        for tensor in existing:
            self._track(tensor.untyped_storage())

    @property
    def peak(self) -> int:
        return max(self.peaks.values(), default=0)

    def _track(self, storage: Any) -> None:
        """Counts a storage at its present size, until it is freed."""
        if id(storage) not in self.sizes:
            weakref.finalize(storage, self._forget, id(storage))
        self.held += storage.nbytes() - self.sizes.get(id(storage), 0)
        self.sizes[id(storage)] = storage.nbytes()
        self.peaks[self.phase] = max(self.peaks[self.phase], self.held)

    def _forget(self, storage_id: int) -> None:
        self.held -= self.sizes.pop(storage_id)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as an operation on the local shards
        if operation is torch.ops.prim.device.default:  # a fake tensor answers this itself, far sooner than its mode
            return args[0].__torch_dispatch__(operation, types, args)
        if operation.namespace == "c10d":
            group = next(dist.ProcessGroup.unbox(each) for each in args if isinstance(each, torch.ScriptObject))
            largest = max(leaf.nbytes for leaf in tree_leaves(args) if isinstance(leaf, Tensor))
            times = sum(times for kind, times in _TRAFFIC.items() if kind in operation.name())
            self.sent += times * largest * (1 - 1 / group.size())
        elif operation.name() == "isotrain::exchange_rows":  # no mode sees the all-to-all inside it
            tensors, splits, *_ = args
            self.sent += sum(rows.nbytes for rows in tensors) * (1 - 1 / splits.shape[1])
        result = operation(*args, **(kwargs or {}))
        for output in result if isinstance(result, tuple | list) else [result]:
            if isinstance(output, Tensor):
                self._track(output.untyped_storage())
        return result

    def __enter__(self) -> Self:
        # FSDP frees and regains a gathered parameter by resizing its storage, which a dispatch mode doesn't see.
        resize = self.resize = torch.UntypedStorage.resize_
        torch.UntypedStorage.resize_ = lambda storage, size: self._track(resize(storage, size))  # type: ignore[method-assign, assignment]
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *details: Any) -> None:
        torch.UntypedStorage.resize_ = self.resize  # type: ignore[method-assign]
        super().__exit__(*details)  # type: ignore[no-untyped-call]
