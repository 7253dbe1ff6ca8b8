"""Measures a step of any task for `isotrain plan`: the real models and sharding, on fake tensors and fake ranks."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from isotrain.configs.schema import Config, DistillConfig, DPOConfig, ModelConfig, RewardConfig, RLConfig
from isotrain.data.batch import IGNORED, Batch, Sample, collate
from isotrain.modeling.blocks import transform_blocks
from isotrain.modeling.head import CHUNK_TARGETS
from isotrain.modeling.hf_config import HFConfig, load_hf_config, vocab_size
from isotrain.modeling.meta_model import allocate, build_meta_model
from isotrain.modeling.model import Model, build_model
from isotrain.modeling.norms import fuse_norms
from isotrain.modeling.path import ForwardPath
from isotrain.parallel.experts import check_has_experts, find_experts
from isotrain.parallel.mesh import Mesh, build_mesh
from isotrain.parallel.meter import Meter
from isotrain.parallel.sharding import begin_micro_batch, shard
from isotrain.parallel.tensors import local
from isotrain.parallel.world import World
from isotrain.training.frozen import Reference, teacher_layout
from isotrain.training.objectives import distill, language_model
from isotrain.training.optimizer import Optimizer
from isotrain.training.rl.cache import SlotCache
from isotrain.training.rl.rollout import Rollout
from isotrain.training.rl.sampler import Sampler

Loss = Callable[[Batch], Tensor]


@dataclasses.dataclass
class Estimate:
    """What the first rank holds and sends, in bytes."""

    state: int  # weights and optimizer state, any frozen model, and the weights that RL's sampler keeps
    peak: int
    sent: float  # in a step


def estimate(config: Config, hf_config: HFConfig, gpus: int, device_memory: float = math.inf) -> Estimate:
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
            optimizer = Optimizer(model, mesh, train.optimizer)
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
                    begin_micro_batch(model, train.accelerator.fsdp_config, is_last=number == measured_passes)
                    loss(batch).backward()
                optimizer.step(lr=1e-3, scale=1.0)

    # A pass in the middle is like the first, but gathers no more than the last if the weights stay gathered.
    sent_in_middle_pass = sent_before_last
    if not train.accelerator.fsdp_config.reshard_after_backward:
        sent_in_middle_pass = min(sent_in_middle_pass, meter.sent - sent_before_last)
    sent_in_update = meter.sent + (passes - measured_passes) * sent_in_middle_pass
    updates = config.rl.num_iterations if isinstance(config, RLConfig) else 1
    return Estimate(state, meter.peak, sent_in_sampling + updates * sent_in_update)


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
    groups = min(math.ceil(config.train.global_batch_size / ranks), sampler.groups_at_once)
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
