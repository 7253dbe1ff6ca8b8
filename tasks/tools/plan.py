"""`isotrain plan`: a step's memory and traffic under each layout, measured on fake tensors and fake ranks."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from isotrain.common.errors import UserError, reason
from isotrain.configs.keys import build, show, values_of
from isotrain.configs.loader import load_any_config
from isotrain.configs.options.tasks import DistillConfig, DPOConfig, RewardConfig, RLConfig
from isotrain.configs.schema import Config, ModelConfig
from isotrain.data.batch import IGNORED, Batch, Sample, collate
from isotrain.modeling.attention import Unsupported
from isotrain.modeling.edges.build import build_model, transform_blocks
from isotrain.modeling.edges.hf_config import HFConfig, load_hf_config, vocab_size
from isotrain.modeling.edges.meta_model import allocate, build_meta_model, find_blocks
from isotrain.modeling.edges.norms import fuse_norms
from isotrain.modeling.head import CHUNK_TARGETS
from isotrain.modeling.model import ForwardPath, Model
from isotrain.parallel.edges.tensors import local
from isotrain.parallel.mesh import Mesh, build_mesh
from isotrain.parallel.options.experts import check_has_experts, find_experts, possible_ep_sizes
from isotrain.parallel.sharding import begin_micro_batch, shard
from isotrain.parallel.world import World
from isotrain.tasks.tools.meter import Meter
from isotrain.training.metrics import WEIGHT
from isotrain.training.objectives import language_model
from isotrain.training.optimizer import Optimizer
from isotrain.training.options.distillation import distill
from isotrain.training.options.frozen import Reference, teacher_layout
from isotrain.training.rl.cache import SlotCache
from isotrain.training.rl.rollout import Rollout
from isotrain.training.rl.sampler import Sampler

Loss = Callable[[Batch], Tensor]

_DEPTHS = (3, 4)  # of the models that stand in for a deep one
_UPDATE = {"grad_norm": 1.0, WEIGHT: 1.0}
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


@dataclasses.dataclass
class Estimate:
    """What the first rank holds and sends, in bytes."""

    state: int  # weights and optimizer state, any frozen model, and the weights that RL's sampler keeps
    peaks: dict[str, int]  # in each phase of the step
    sent: float  # in a step

    @property
    def peak(self) -> int:
        return max(self.peaks.values())


def estimate(config: Config, hf_config: HFConfig, gpus: int, device_memory: float = math.inf) -> Estimate:
    """Measures a step. Where each further block adds the same to every figure, two shallow models stand in."""
    depth = len(blocks := find_blocks(build_meta_model(hf_config, config.model.trust_remote_code)))
    kinds = {tuple((name, weight.shape) for name, weight in block.named_parameters()) for block in blocks}
    # One GPU and RL's sampler choose what to keep by the model's size, and the other two may tell layers apart.
    is_linear = gpus > 1 and not isinstance(config, RLConfig)
    is_linear &= len(kinds) == 1 and not (config.train.optimizer.lr_scales or config.model.lora.adapter_path)
    shallow = _shallow_configs(config) if is_linear and depth > sum(_DEPTHS) else []
    if not shallow:
        return measure(config, hf_config, gpus, device_memory)
    first, second = (measure(each, load_hf_config(each.model), gpus, device_memory) for each in shallow)

    def extended(smaller: float, larger: float) -> int:
        return round(larger + (larger - smaller) * (depth - _DEPTHS[1]))

    peaks = {phase: extended(peak, second.peaks[phase]) for phase, peak in first.peaks.items()}
    return Estimate(extended(first.state, second.state), peaks, extended(first.sent, second.sent))


def _shallow_configs(config: Config) -> list[Config]:
    """Returns the recipe at each of `_DEPTHS`, or nothing if its model's depth can't be set."""
    configs = []
    for depth in _DEPTHS:
        model = dataclasses.replace(config.model, model_config=config.model.model_config | {"num_hidden_layers": depth})
        try:
            if len(find_blocks(build_meta_model(load_hf_config(model), model.trust_remote_code))) != depth:
                return []
        except UserError:
            return []
        configs.append(dataclasses.replace(config, model=model))
    return configs


def measure(config: Config, hf_config: HFConfig, gpus: int, device_memory: float = math.inf) -> Estimate:
    """Measures the first rank's step, with the longest samples that the recipe allows, and as many targets."""
    train = config.train
    if train.precision == "auto":
        train.precision = "bf16"
    train.torch_compile.enable = False
    with _fake_world(gpus, device_memory) as (world, fake_tensors):
        mesh = build_mesh(train.accelerator, world)
        batch, passes = _micro_batch(config, mesh)
        model, frozen_models, loss = _build_task(config, hf_config, mesh)
        check_has_experts([model, *frozen_models], mesh)
        sample, sampling_model = _sampling(config, hf_config, model)
        with fake_tensors:
            for each in (model, *frozen_models):
                allocate(each, world.device)
            optimizer = Optimizer(model, train)
            if not optimizer.state:  # a class of torch.optim makes it in its first step
                for parameter in optimizer.parameters:
                    parameter.grad = torch.zeros_like(parameter)
                optimizer.clip_and_step(1e-3, _UPDATE)
            sample()

            weights = [parameter for each in (model, *frozen_models) for parameter in each.parameters()]
            weights += [parameter for parameter in sampling_model.parameters() if not parameter.is_meta]
            with Meter(map(local, [*weights, *optimizer.state.values()])) as meter:
                state = meter.held
                sample()
                sent_in_sampling, meter.sent = meter.sent, 0.0
                # The second pass holds the first one's gradients, and later ones repeat it.
                measured_passes = min(passes, 2)
                for number in range(1, measured_passes + 1):
                    sent_before_last = meter.sent
                    begin_micro_batch(model, is_last=number == measured_passes)
                    with _in_phases(meter, model.blocks, f"pass {number}"):
                        loss(batch).backward()
                meter.phases = ["update"]
                optimizer.clip_and_step(1e-3, _UPDATE)

    # A pass in the middle is like the first, but gathers no more than the last if the weights stay gathered.
    sent_in_middle_pass = sent_before_last
    if not train.accelerator.fsdp_config.reshard_after_backward:
        sent_in_middle_pass = min(sent_in_middle_pass, meter.sent - sent_before_last)
    sent_in_update = meter.sent + (passes - measured_passes) * sent_in_middle_pass
    updates = config.rl.num_iterations if isinstance(config, RLConfig) else 1
    return Estimate(state, meter.peaks, sent_in_sampling + updates * sent_in_update)


@contextmanager
def _in_phases(meter: Meter, blocks: list[nn.Module], name: str) -> Iterator[None]:
    """Has the meter tell apart the parts of a pass, whose peaks grow with the depth at different rates."""

    def begin(*phases: str) -> None:
        meter.phases = [f"{name}, {phase}" for phase in phases]

    def after_forward(index: int, block: nn.Module, inputs: Any, output: Any) -> None:
        states = output if isinstance(output, Tensor) else output[0]
        if states.requires_grad:
            if block is blocks[-1]:
                begin("head")
            # The two blocks at each end have their like at any depth. The peaks of all others lie between theirs.
            places = [place for place in (index, index - len(blocks)) if -2 <= place < 2] or [index]
            states.register_hook(lambda _: begin(*(f"backward of block {place}" for place in places)))

    begin("forward")
    with ExitStack() as hooks:
        for index, block in enumerate(blocks):
            hooks.enter_context(block.register_forward_hook(functools.partial(after_forward, index)))
        yield


def mixtures_of(config: Config, hf_config: HFConfig) -> list[nn.Module]:
    """Returns those of the task's models that have experts, on the meta device."""
    frozen = _frozen_config(config)
    hf_configs = [hf_config, load_hf_config(frozen)] if frozen else [hf_config]
    models = [build_meta_model(each, config.model.trust_remote_code) for each in hf_configs]
    return [model for model in models if find_experts(model)]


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


def _build_task(config: Config, hf_config: HFConfig, mesh: Mesh) -> tuple[Model, list[Model], Loss]:
    """Returns the model that trains, any frozen one, and a loss that takes the memory of the task's own."""
    scores = isinstance(config, RewardConfig)
    if scores:
        hf_config.num_labels = 1
    shares_prompts = isinstance(config, DPOConfig | RewardConfig | RLConfig)
    new_tokens = config.model.add_special_tokens
    model = build_model(config, hf_config, mesh, 0, None, scores, bool(new_tokens), shares_prompts).train()

    frozen_models = []
    reference = None
    if isinstance(config, DPOConfig) and config.dpo.loss_type != "simpo":
        reference = Reference(config, _frozen_config(config), model, mesh, 0, _build_frozen)
    elif isinstance(config, RLConfig) and config.rl.beta:
        reference = Reference(config, None, model, mesh, 0, _build_frozen)
    if reference and not reference.is_policy:
        frozen_models.append(reference.model)
    _shard_as_on_a_gpu(model, config)

    teacher = None
    teacher_config = None if isinstance(config, DPOConfig) else _frozen_config(config)
    if teacher_config:
        layout, teacher_mesh = teacher_layout(config, mesh)
        teacher = _build_frozen(layout, teacher_config, teacher_mesh, vocab_size(hf_config), shares_prompts)
        frozen_models.append(teacher)

    def from_logprobs(batch: Batch) -> Tensor:
        before = reference(batch) if reference else 0.0
        if teacher:
            with torch.no_grad():
                before = before + teacher.logprobs(batch)
        return (model.logprobs(batch) - before).sum()

    if teacher and isinstance(config, DistillConfig):
        return model, [teacher], lambda batch: distill(config.distill, teacher, model, batch).loss
    if scores:
        return model, [], lambda batch: model.scores(batch).sum()
    if shares_prompts:
        return model, frozen_models, from_logprobs
    return model, [], lambda batch: language_model(model, batch).loss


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


def _build_frozen(config: Config, frozen: ModelConfig, mesh: Mesh, tokens: int, shares_prompts: bool) -> Model:
    model = build_model(config, load_hf_config(frozen), mesh, tokens, frozen, shares_prompts=shares_prompts).eval()
    _shard_as_on_a_gpu(model, config)
    return model


def _shard_as_on_a_gpu(model: Model, config: Config) -> None:
    """The probe needs real values, so the model is taken to pass it."""
    model.chunk_targets, model.aligns_head = CHUNK_TARGETS["cuda"], True
    model.use(ForwardPath(flash=model.dtype == torch.bfloat16))
    if model.dtype == torch.bfloat16:  # a GPU's kernel keeps only its input, where the CPU's keeps fp32 copies
        for norm in fuse_norms(model.lm):
            norm.forward = functools.partial(checkpoint, norm.forward, use_reentrant=False)
    transform_blocks(model, config.train)
    shard(model, model.blocks, model.mesh, config.train, model.outer_layers)


def _sampling(config: Config, hf_config: HFConfig, policy: Model) -> tuple[Callable[[], None], nn.Module]:
    """Returns a function that takes RL's sampler to its peak, and the model that it samples from.

    That peak holds the whole weights, a full cache, and the prompts. vLLM's is its share of the GPU, if that is more.
    """
    if not isinstance(config, RLConfig):
        return lambda: None, nn.Module()
    uses_vllm = config.rl.engine == "vllm"
    config = dataclasses.replace(config, rl=dataclasses.replace(config.rl, engine="torch"))
    sampler = Sampler(config, hf_config, policy, policy.mesh, stop_ids=())
    sampler.model.use(policy.path)
    reserved = 0
    if uses_vllm:
        sampler.keeps_weights = False
        if math.isfinite(policy.world.device_memory):
            reserved = int(config.rl.vllm_gpu_memory_utilization * policy.world.device_memory)
    group, completion = config.rl.num_generations, _completion_length(config)
    ranks = 1 if config.train.bitwise else policy.world.size
    groups = min(math.ceil(config.train.global_batch_size / ranks), config.rl.groups_at_once)
    prompt = np.zeros(config.data.max_seq_len - completion, np.int64)
    rollouts = [Rollout(prompt, completion, seed=0) for _ in range(groups * group)]

    @torch.no_grad()
    def sample() -> None:
        torch.empty(reserved, dtype=torch.uint8)
        with sampler.gathered():
            cache = SlotCache(sampler.model, rollouts)
            states = cache.feed(rollouts[:groups]).repeat_interleave(group, 0)
            sampler.model.logits(states, temperature=1.0).log_softmax(-1).exp()

    return sample, sampler.model


@contextmanager
def _fake_world(size: int, device_memory: float = math.inf) -> Iterator[tuple[World, Any]]:
    """Gives a process group that sends nothing, and a mode for tensors with no memory. All is private to torch."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.distributed.tensor._sharding_prop import ShardingPropagator
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from torch.utils._python_dispatch import _disable_current_modes

    # DTensor works out each operation on full-size fakes, which the meter must not see.
    name = "_propagate_tensor_meta_non_cached"
    unmetered = _disable_current_modes()(getattr(ShardingPropagator, name))
    world = World(0, size, torch.device("cpu"), device_memory=device_memory)
    dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
    try:
        with mock.patch.object(ShardingPropagator, name, unmetered):
            yield world, FakeTensorMode(allow_non_fake_inputs=True)
    finally:
        dist.destroy_process_group()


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
    pairs = "2 x " if isinstance(config, DPOConfig | RewardConfig) else ""
    print(f"train_{config.task}.py, with {train.micro_batch_size} x {pairs}{config.data.max_seq_len} tokens a forward.")
    rows = train.global_batch_size
    if isinstance(config, RLConfig):
        rows *= config.rl.num_generations
        print("The sampler is counted, and a reward model is not.")
    data_size = max(1, gpus // train.accelerator.ulysses_size)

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
        print("\nNone fits. docs/parallelism.md lists the keys that save memory.")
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
