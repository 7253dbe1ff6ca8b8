"""The rollout collector: a source of steps that samples completions of the loader's prompts, and scores them."""

import dataclasses
import itertools
import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from isotrain.checkpoint.format import RunState
from isotrain.configs.metrics_file import Line
from isotrain.configs.schema import RLConfig, RLOptions
from isotrain.configs.seeds import derive_seed
from isotrain.data.reader import ONE_EPOCH
from isotrain.data.rows.prompts import PromptEncoder
from isotrain.data.rows.tokenizer import TextTokenizer
from isotrain.training.batching import Batcher
from isotrain.training.frozen import Reference
from isotrain.training.loader import DataLoader, StepBatch, Steps
from isotrain.training.metrics import Metric
from isotrain.training.objectives import sum_by_sequence
from isotrain.training.rl.built_in import check_row
from isotrain.training.rl.groups import Group, count_tokens, describe_groups, score_groups, to_samples
from isotrain.training.rl.objectives import advantages_of
from isotrain.training.rl.rewards import Floats, Rewards
from isotrain.training.rl.rollout import Engine, Respond, Rollout
from isotrain.training.rl.tools import Tools

log = logging.getLogger(__name__)


def prompt_encoder(options: RLOptions, tools: Tools) -> Callable[[TextTokenizer, int], PromptEncoder]:
    """Returns the encoder of RL's rows. It shows the model the tools, and refuses rows that can't be scored."""
    return partial(PromptEncoder, tools=list(tools.schemas.values()), check=partial(check_row, options.rewards))


class RolloutCollector:
    """Wraps a loader of prompts. Each step is sampled when it is asked for, with the weights of that moment."""

    def __init__(
        self,
        prompts: DataLoader,
        config: RLConfig,
        state: RunState,
        engine: Engine,
        respond: Respond,
        rewards: Rewards,
        reference: Reference | None,
    ) -> None:
        self.prompts, self.config, self.options, self.state = prompts, config, config.rl, state
        self.engine, self.respond, self.rewards, self.reference = engine, respond, rewards, reference
        self.policy = prompts.models[0]
        self.mesh = self.policy.mesh
        size = config.train.micro_batch_size
        self.batcher = Batcher(config, prompts.models, longest=size * config.data.max_seq_len)
        if size < self.options.num_generations:
            log.info(
                f"train.micro_batch_size ({size}) is below rl.num_generations ({self.options.num_generations}), so the "
                "update computes a prompt once for each part of its group."
            )
        if not self.options.temperature:
            log.warning("At rl.temperature 0 a group's completions are all the same, so nothing will be learned.")

    @property
    def eval_sets(self) -> Sequence[str]:
        return self.prompts.eval_sets

    def steps(self, state: RunState) -> Steps:
        with closing(self.prompts.steps(state)) as steps:
            for prompts in steps:
                began = time.perf_counter()
                groups = self._sample(prompts, seed_purpose=("train", state.step))
                sampling_seconds = time.perf_counter() - began
                step, groups = self._make_step(prompts, groups, prompts.epoch_progress)
                step.metrics["sampling_seconds"] = Metric.max(sampling_seconds)
                step.completions = self._gather_completions(groups)
                yield step

    def eval_steps(self, name: str) -> Steps:
        """Every evaluation draws the same random numbers, so that their results differ by the model alone."""
        with closing(self.prompts.eval_steps(name)) as steps:
            for number, prompts in enumerate(steps):
                if prompts.totals["samples"]:
                    groups = self._sample(prompts, seed_purpose=("eval", number))
                    yield self._make_step(prompts, groups, epoch_progress=0)[0]

    def _sample(self, prompts: StepBatch, seed_purpose: tuple[str, int]) -> list[Group]:
        """Samples a group of completions for each prompt. The ranks of a sequence group each take a part."""
        groups = []
        for lane, (prompt,) in zip(prompts.local.lanes, prompts.local.rows, strict=True):
            limit = min(self.options.max_completion_length, self.config.data.max_seq_len - len(prompt))
            rollouts = []
            for number in range(self.options.num_generations):
                seed = derive_seed(self.config.train.seed, *seed_purpose, lane, number)
                rollouts.append(Rollout(prompt.ids, limit, seed, template_kwargs=prompt.extra.template_kwargs))
            groups.append(Group(lane, prompt, rollouts))
        own_groups = groups[self.mesh.world.rank % self.mesh.sequence_size :: self.mesh.sequence_size]
        self.engine.sample([group.rollouts for group in own_groups], self.respond)
        return own_groups

    def _make_step(self, prompts: StepBatch, groups: list[Group], epoch_progress: int) -> tuple[StepBatch, list[Group]]:
        """Scores the groups and lays them out as micro-batches. Also returns those of the whole sequence group."""
        with self.mesh.world.sync_errors():
            metrics = score_groups(groups, self.rewards, self._trainer_state(epoch_progress), self.options)
        groups = sorted(itertools.chain(*self.mesh.gather_parts(groups)), key=lambda group: group.lane)

        rewards = [group.rewards for group in groups]
        if self.options.beta and not self.options.kl_in_loss:
            kls = self._kl_from_reference(groups)
            rewards = [of_group - self.options.beta * kl for of_group, kl in zip(rewards, kls, strict=True)]
            if self.mesh.is_first_in_sequence_group:
                metrics["kl"] = Metric(float(kls.sum()), sum(group.sampled_tokens for group in groups))
        step_rewards = self._gather_rewards(rewards)
        for group, of_group in zip(groups, rewards, strict=True):
            group.advantages = advantages_of(of_group, step_rewards, self.options)

        # A completion with no advantage gives no gradient, unless a KL term does, so the update skips it.
        samples = to_samples(groups, self.config.train.micro_batch_size, keeps_all=self.options.kl_in_loss)
        batches = self.batcher.balance([[sample] for sample in samples], [len(sample.children) for sample in samples])
        batches, totals = self.batcher.synchronize(batches, count_tokens(groups, samples), at_least=1)
        updates = [batches] * self.options.num_iterations
        return dataclasses.replace(prompts, updates=updates, totals=prompts.totals | totals, metrics=metrics), groups

    def _trainer_state(self, epoch_progress: int) -> SimpleNamespace:
        """Makes what TRL passes to rewards. Unless `max_steps` ends the run, its number of steps is an estimate."""
        state, train = self.state, self.config.train
        epoch = state.epoch_progress / ONE_EPOCH
        if train.only_evaluates:
            return SimpleNamespace(global_step=state.step, max_steps=max(state.step, 1), epoch=epoch)
        steps_so_far = state.step + 1 if epoch_progress else state.step
        pace = steps_so_far / max(state.epoch_progress + epoch_progress, 1)
        steps = min(train.max_steps or math.inf, (train.epochs or math.inf) * ONE_EPOCH * pace)
        if train.max_tokens:
            tokens_a_step: float = (
                train.global_batch_size * self.options.num_generations * self.options.max_completion_length
            )
            if state.total_tokens:
                tokens_a_step = state.total_tokens / state.step
            steps = min(steps, train.max_tokens / tokens_a_step)
        return SimpleNamespace(global_step=state.step, max_steps=max(round(steps), 1), epoch=epoch)

    @torch.no_grad()
    def _kl_from_reference(self, groups: Sequence[Group]) -> Floats:
        """Returns each completion's log-probability less the reference's, as [groups, completions].

        The policy runs again: the sampler rounds differently, which would give equal rewards unequal advantages.
        """
        assert self.reference is not None
        temperature = self.options.scoring_temperature
        samples = to_samples(groups, self.config.train.micro_batch_size, keeps_all=True)
        batches = self.batcher.collate([[sample] for sample in samples], [len(sample.children) for sample in samples])
        batches, _ = self.batcher.synchronize(batches, {}, at_least=1)

        kls_by_sample: dict[int, list[float]] = {}  # since the batches may hold the samples in another order
        for batch in batches:
            gaps = self.policy.logprobs(batch, temperature) - self.reference(batch, temperature)
            kls_of_batch = iter(sum_by_sequence(gaps.cpu(), batch).tolist())
            for sample in batch.samples:
                kls_by_sample[id(sample)] = list(itertools.islice(kls_of_batch, len(sample.children)))
        kls = []
        for sample in samples:
            kls += kls_by_sample[id(sample)]
        return np.array(kls, np.float64).reshape(-1, self.options.num_generations)

    def _gather_rewards(self, rewards: list[Floats]) -> Floats:
        """Returns the rewards of the whole step if the advantages need them, and else none."""
        if self.options.scale_rewards != "batch":
            return np.zeros(0)
        gathered = self.mesh.world.gather(rewards if self.mesh.is_first_in_sequence_group else [])
        return np.concatenate(list(itertools.chain(*gathered)))

    def _gather_completions(self, groups: list[Group]) -> list[Line]:
        if not self.options.log_prompts:
            return []
        lines = []
        if self.mesh.is_first_in_sequence_group:
            shown = [group for group in groups if group.lane < self.options.log_prompts]
            lines = describe_groups(shown, self.prompts.corpus.text_tokenizer)
        return list(itertools.chain(*self.mesh.world.gather(lines)))


def Explorer(*args: Any, **kwargs: Any) -> Callable[[DataLoader], RolloutCollector]:  # the released name
    """Takes a collector's arguments without the loader, which the released `train` then supplies."""
    return lambda prompts: RolloutCollector(prompts, *args, **kwargs)
