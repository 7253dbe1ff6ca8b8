"""The rollout collector: a source of steps that samples completions of the loader's prompts, and scores them."""

import dataclasses
import itertools
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from types import SimpleNamespace
from typing import TypeVar

import numpy as np
import torch

from isotrain.checkpoint.edges.state import RunState
from isotrain.common.metrics_file import Line
from isotrain.common.seeds import derive_seed
from isotrain.configs.options.tasks import RLConfig, RLOptions
from isotrain.data.batch import Batch
from isotrain.data.order import ONE_EPOCH
from isotrain.data.rows.tokenizer import TextTokenizer
from isotrain.parallel.options.bitwise import Item
from isotrain.training.loader import DataLoader, StepBatch, Steps, batcher_for, warn_of_idle_ranks
from isotrain.training.metrics import Metric
from isotrain.training.objectives import sum_by_sequence
from isotrain.training.options.bitwise import WholeStepBatcher
from isotrain.training.options.frozen import Reference
from isotrain.training.rl.built_in import check_row
from isotrain.training.rl.groups import (
    Group,
    count_tokens,
    describe_group,
    in_environments,
    score_groups,
    start_rollout,
    to_samples,
)
from isotrain.training.rl.objectives import advantages_of, outcomes_of
from isotrain.training.rl.prompts import PromptEncoder
from isotrain.training.rl.rewards import Floats, Rewards
from isotrain.training.rl.rollout import Engine, Respond
from isotrain.training.rl.tools import Tools
from isotrain.training.rl.vllm_engine import check_gap

log = logging.getLogger(__name__)

T = TypeVar("T")


def prompt_encoder(options: RLOptions, tools: Tools) -> Callable[[TextTokenizer, int], PromptEncoder]:
    """Returns the encoder of RL's rows. It shows the model the tools, and refuses rows that can't be scored."""
    schemas, check = list(tools.schemas.values()), partial(check_row, options.rewards)
    return partial(PromptEncoder, tools=schemas, check=check, has_environment=bool(options.environment))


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
        self.sampling_seconds = 0.0  # of the last batch
        self.is_engine_unchecked = self.options.engine == "vllm"  # the built-in one checks its cache by itself
        size = config.train.micro_batch_size
        self.batcher = batcher_for(config, prompts.models, longest=size * config.data.max_seq_len)
        if config.train.bitwise:
            name = "batch(es) of rl.sampling_batch_size"
            warn_of_idle_ranks(config.train.global_batch_size, config.rl.groups_at_once, name, self.mesh.data_size)
        if size < self.options.num_generations:
            log.info(
                f"train.micro_batch_size ({size}) is below rl.num_generations ({self.options.num_generations}), so the "
                "update computes a prompt once for each part of its group."
            )
        if not self.options.temperature and not self.options.teacher_path and not self.options.environment:
            log.warning("At rl.temperature 0 a group's completions are all the same, so nothing will be learned.")

    @property
    def eval_sets(self) -> Sequence[str]:
        return self.prompts.eval_sets

    def steps(self, state: RunState) -> Steps:
        with closing(self.prompts.steps(state)) as steps:
            for prompts in steps:
                batches, metrics = self._collect(prompts, ("train", state.step), prompts.epoch_progress)
                step, groups = self._make_step(prompts, batches, metrics)
                step.metrics["sampling_seconds"] = Metric.max(self.sampling_seconds)
                step.completions = self._gather_completions(groups)
                yield step

    def eval_steps(self, name: str) -> Steps:
        """Every evaluation draws the same random numbers, so that their results differ by the model alone."""
        with closing(self.prompts.eval_steps(name)) as steps:
            for number, prompts in enumerate(steps):
                if prompts.totals["samples"]:
                    batches, metrics = self._collect(prompts, ("eval", number), epoch_progress=0)
                    yield self._make_step(prompts, batches, metrics)[0]

    def _collect(
        self, prompts: StepBatch, seed_purpose: tuple[str, int], epoch_progress: int
    ) -> tuple[list[list[Group]], list[dict[str, Metric]]]:
        """Samples and scores a group for each prompt. Returns this rank's in batches, with the metrics of each."""
        began = time.perf_counter()
        batches = self._own_batches(self._make_groups(prompts, seed_purpose))
        groups = list(itertools.chain(*batches))
        with ExitStack() as stack:
            if self.options.environment:
                encoder = self.prompts.corpus.encoder
                assert isinstance(encoder, PromptEncoder)
                with self.mesh.world.sync_errors():
                    stack.enter_context(in_environments(groups, self.config, encoder, self.rewards.columns))
            sharing = [[group.rollouts[member] for member in part] for group in groups for part in group.by_prompt()]
            self.engine.sample(sharing, self.respond)
            self.sampling_seconds = time.perf_counter() - began

            trainer_state = self._trainer_state(epoch_progress)
            with self.mesh.world.sync_errors():
                metrics = [score_groups(batch, self.rewards, trainer_state, self.options) for batch in batches]
        return batches, metrics

    def _make_groups(self, prompts: StepBatch, seed_purpose: tuple[str, int]) -> list[Group]:
        groups = []
        members = range(self.options.num_generations)
        for lane, (prompt,) in zip(prompts.local.lanes, prompts.local.rows, strict=True):
            seeds = [derive_seed(self.config.train.seed, *seed_purpose, lane, number) for number in members]
            groups.append(Group(lane, prompt, [start_rollout(prompt, seed, self.config) for seed in seeds]))
        return groups

    def _own_batches(self, groups: list[Group]) -> list[list[Group]]:
        """The ranks of a sequence group each take a part. `train.bitwise` cuts the sampler's batches from the step."""
        if not isinstance(self.batcher, WholeStepBatcher):
            return [groups[self.mesh.world.rank % self.mesh.sequence_size :: self.mesh.sequence_size]]
        items = [Item((group.lane,), group) for group in groups]
        return list(self.batcher.partitioner.in_runs(items, self.options.groups_at_once).values()) or [[]]

    def _make_step(
        self, prompts: StepBatch, sampled: list[list[Group]], metrics: list[dict[str, Metric]]
    ) -> tuple[StepBatch, list[Group]]:
        """Lays scored groups out as micro-batches. Also returns those of the whole sequence group."""
        if self.mesh.sequence_size > 1:
            sampled = [list(itertools.chain(*self.mesh.gather_parts(sampled[0])))]
        sampled = [sorted(batch, key=lambda group: group.lane) for batch in sampled]
        groups = list(itertools.chain(*sampled))

        if self.is_engine_unchecked:
            check_gap(self._batches_of_all(sampled, masks_truncated=False), self.policy, self.options)
            self.is_engine_unchecked = False

        masks_truncated = self.options.mask_truncated_completions
        rewards = [group.rewards for group in groups]
        if self.options.beta and not self.options.kl_in_loss:
            kls = self._kl_from_reference(sampled)
            rewards = [of_group - self.options.beta * kl for of_group, kl in zip(rewards, np.vstack(kls), strict=True)]
            if self.mesh.is_first_in_sequence_group:
                for part, batch, of_batch in zip(metrics, sampled, kls, strict=True):
                    tokens = count_tokens(batch, [], masks_truncated)["unmasked_tokens"]
                    part["kl"] = Metric(float(of_batch.sum()), tokens)
        step_rewards = self._gather_rewards(groups, rewards)
        for group, of_group in zip(groups, rewards, strict=True):
            group.advantages = advantages_of(of_group, step_rewards, self.options)

        # A completion with no advantage gives no gradient, unless a KL term or a teacher does, so it is skipped.
        keeps_all = self.options.kl_in_loss or bool(self.options.teacher_path)
        samples, numbers = [], []
        for group in groups:
            parts = to_samples([group], self.config.train.micro_batch_size, keeps_all, masks_truncated)
            samples += parts
            numbers += [group.lane * self.options.num_generations + index for index in range(len(parts))]
        sizes = [len(sample.children) for sample in samples]
        batches = self.batcher.balance([[sample] for sample in samples], sizes, numbers)
        batches, totals = self.batcher.synchronize(batches, count_tokens(groups, samples, masks_truncated), at_least=1)
        updates = [batches] * self.options.num_iterations
        step = dataclasses.replace(prompts, updates=updates, totals=prompts.totals | totals)
        step.metrics, *step.more_metrics = metrics
        return step, groups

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
    def _kl_from_reference(self, sampled: list[list[Group]]) -> list[Floats]:
        """Returns each completion's log-probability less the reference's, as [groups, completions] for each batch.

        The policy runs again: the sampler rounds differently, which would give equal rewards unequal advantages.
        """
        assert self.reference is not None
        temperature = self.options.scoring_temperature
        by_lane: dict[int, Floats] = defaultdict(lambda: np.zeros(self.options.num_generations))
        for batch in self._batches_of_all(sampled, self.options.mask_truncated_completions):
            gaps = self.policy.logprobs(batch, temperature) - self.reference(batch, temperature)
            for outcome, kl in zip(outcomes_of(batch), sum_by_sequence(gaps.cpu(), batch).tolist(), strict=False):
                by_lane[outcome.lane][outcome.member] = kl
        kls = [np.array([by_lane[group.lane] for group in groups]) for groups in sampled]
        return [of_batch.reshape(-1, self.options.num_generations) for of_batch in kls]

    def _batches_of_all(self, sampled: list[list[Group]], masks_truncated: bool) -> list[Batch]:
        """Makes micro-batches of this rank's completions, with or without an advantage, for a forward pass."""
        batches = []
        for groups in sampled:
            samples = to_samples(groups, self.config.train.micro_batch_size, True, masks_truncated)
            sizes = [len(sample.children) for sample in samples]
            batches += self.batcher.collate([[sample] for sample in samples], sizes)
        return self.batcher.synchronize(batches, {}, at_least=1)[0]

    def _gather_rewards(self, groups: list[Group], rewards: list[Floats]) -> Floats:
        """Returns the rewards of the whole step in its order if the advantages need them, and else none."""
        if self.options.scale_rewards != "batch":
            return np.zeros(0)
        by_lane = {group.lane: of_group for group, of_group in zip(groups, rewards, strict=True)}
        return np.concatenate(self._gather_by_lane(by_lane))

    def _gather_completions(self, groups: list[Group]) -> list[Line]:
        if not self.options.log_prompts:
            return []
        tokenizer = self.prompts.corpus.text_tokenizer
        shown = [group for group in groups if group.lane < self.options.log_prompts]
        lines = {group.lane: describe_group(group, tokenizer) for group in shown}
        return list(itertools.chain(*self._gather_by_lane(lines)))

    def _gather_by_lane(self, values: dict[int, T]) -> list[T]:
        """Returns the values of all ranks' groups, in the order of the step."""
        gathered: dict[int, T] = {}
        for of_rank in self.mesh.world.gather(values if self.mesh.is_first_in_sequence_group else {}):
            gathered |= of_rank
        return [gathered[lane] for lane in sorted(gathered)]
