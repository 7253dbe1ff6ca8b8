"""The rollout collector: a source of steps that samples completions of the loader's prompts, and scores them."""

import dataclasses
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from types import SimpleNamespace
from typing import TypeVar

import numpy as np
import torch

from isotrain.checkpoint.edges.state import RunState
from isotrain.common.errors import RowError, UserError, brief
from isotrain.common.metrics_file import Line
from isotrain.common.seeds import derive_seed
from isotrain.configs.options.tasks import RLConfig
from isotrain.data.batch import IGNORED, Batch, Ints, Sample
from isotrain.data.order import ONE_EPOCH
from isotrain.parallel.options.bitwise import Item
from isotrain.training.loader import DataLoader, StepBatch, Steps, batcher_for, warn_of_idle_ranks
from isotrain.training.metrics import SIGNAL, Metric
from isotrain.training.objectives import sum_by_sequence
from isotrain.training.options.bitwise import WholeStepBatcher
from isotrain.training.options.objectives import Reference
from isotrain.training.rl.objectives import Outcome, advantages_of, is_flat, outcomes_of
from isotrain.training.rl.prompts import PromptEncoder
from isotrain.training.rl.rewards import Rewards
from isotrain.training.rl.rollout import Engine, Respond, Rollout
from isotrain.training.rl.tools import open_environments
from isotrain.training.rl.vllm_engine import check_gap

T = TypeVar("T")
Group = list[Rollout]  # the completions of one row
# The groups that are scored and measured together. A rank has one part, except under `train.bitwise`.
Part = list[Group]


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
        self.sampling_seconds = 0.0  # of the last step
        self.is_engine_unchecked = self.options.engine == "vllm"  # the built-in one checks its cache by itself
        self.batcher = batcher_for(config, prompts.models, config.train.micro_batch_size * config.data.max_seq_len)
        if config.train.bitwise:
            name = "batch(es) of rl.sampling_batch_size"
            warn_of_idle_ranks(config.train.global_batch_size, config.rl.groups_at_once, name, self.mesh.data_size)

    @property
    def eval_sets(self) -> Sequence[str]:
        return self.prompts.eval_sets

    def steps(self, state: RunState) -> Steps:
        with closing(self.prompts.steps(state)) as steps:
            for prompts in steps:
                parts, metrics = self._collect(prompts, ("train", state.step), prompts.epoch_progress)
                step = self._make_step(prompts, parts, metrics)
                step.metrics["sampling_seconds"] = Metric.max(self.sampling_seconds)
                step.completions = self._gather_completions(_flat(parts))
                yield step

    def eval_steps(self, name: str) -> Steps:
        """Every evaluation draws the same random numbers, so that their results differ by the model alone."""
        with closing(self.prompts.eval_steps(name)) as steps:
            for number, prompts in enumerate(steps):
                if prompts.totals["samples"]:
                    yield self._make_step(prompts, *self._collect(prompts, ("eval", number), epoch_progress=0))

    def _collect(
        self, prompts: StepBatch, seed_purpose: tuple[str, int], epoch_progress: int
    ) -> tuple[list[Part], list[dict[str, Metric]]]:
        """Samples and scores a group for each prompt. Returns the sequence group's, and this rank's metrics."""
        began = time.perf_counter()
        lanes = zip(prompts.local.lanes, prompts.local.rows, strict=True)
        parts = self._own_batches([self._start_group(prompt, lane, seed_purpose) for lane, (prompt,) in lanes])
        rollouts = _flat(_flat(parts))
        with ExitStack() as stack:
            if self.options.environment:
                with self.mesh.world.sync_errors():
                    opening = open_environments(self.options.environment, rollouts, self.rewards.columns)
                    self._extend_prompts(rollouts, stack.enter_context(opening))
            self.engine.sample(_by_prompt(rollouts), self.respond)
            self.sampling_seconds = time.perf_counter() - began
            with self.mesh.world.sync_errors():
                metrics = [self._score(part, self._trainer_state(epoch_progress)) for part in parts]
        if self.mesh.sequence_size > 1:
            parts = [_flat(self.mesh.gather_parts(parts[0]))]
        return [sorted(part, key=lambda group: group[0].lane) for part in parts], metrics

    def _start_group(self, prompt: Sample, lane: int, seed_purpose: tuple[str, int]) -> Group:
        group = []
        for member in range(self.options.num_generations):
            seed = derive_seed(self.config.train.seed, *seed_purpose, lane, member)
            group.append(Rollout(prompt.ids, self._room_after(prompt.ids), seed, prompt.extra, lane, member))
        return group

    def _room_after(self, prompt: Ints) -> int:
        return min(self.options.max_completion_length, self.config.data.max_seq_len - len(prompt))

    def _own_batches(self, groups: list[Group]) -> list[Part]:
        """The ranks of a sequence group each take a share. `train.bitwise` cuts the sampler's batches from the step."""
        if not isinstance(self.batcher, WholeStepBatcher):
            return [groups[self.mesh.world.rank % self.mesh.sequence_size :: self.mesh.sequence_size]]
        items = [Item((group[0].lane,), group) for group in groups]
        return list(self.batcher.partitioner.in_runs(items, self.options.groups_at_once).values()) or [[]]

    def _extend_prompts(self, rollouts: list[Rollout], observations: list[str]) -> None:
        """Adds to each prompt what its environment's `reset` returned."""
        encoder = self.prompts.corpus.encoder
        assert isinstance(encoder, PromptEncoder)
        sharing = defaultdict(list)
        for rollout, observation in zip(rollouts, observations, strict=True):
            if observation:
                sharing[rollout.lane, observation].append(rollout)
        for (_, observation), members in sharing.items():
            try:
                prompt = encoder.with_observation(members[0].row, observation)
            except RowError as error:
                entry = self.options.environment
                raise UserError(f"{entry}: reset returned {brief(observation)}, and {error}.") from None
            for rollout in members:
                rollout.prompt, rollout.row, rollout.limit = prompt.ids, prompt.extra, self._room_after(prompt.ids)

    def _score(self, groups: Part, trainer_state: SimpleNamespace) -> dict[str, Metric]:
        """Gives each completion its reward, and returns the metrics of them all."""
        rollouts = _flat(groups)
        metrics = self.rewards(rollouts, trainer_state)
        sampled_tokens = _sampled_tokens(rollouts)
        metrics["completion_length"] = Metric(sampled_tokens, len(rollouts))
        entropy = sum(token.entropy for rollout in rollouts for token in rollout.tokens)
        metrics["entropy"] = Metric(entropy, sampled_tokens)
        metrics["cut_share"] = Metric(sum(rollout.is_cut for rollout in rollouts), len(rollouts))
        if self.options.has_tools:
            metrics["tool_calls"] = Metric(sum(rollout.calls for rollout in rollouts), len(rollouts))
            metrics["tool_failures"] = Metric(sum(rollout.failures for rollout in rollouts), len(rollouts))
        flat_groups = sum(is_flat(_rewards(group)) for group in groups)
        if "reward" in metrics:  # a teacher needs no rewards
            metrics["flat_share"] = Metric(flat_groups, len(groups))
        metrics[SIGNAL] = Metric.sum(len(groups) - flat_groups + bool(self.options.teacher_path))
        return metrics

    def _trainer_state(self, epoch_progress: int) -> SimpleNamespace:
        """Makes what TRL passes to rewards. Unless `max_steps` ends the run, its number of steps is an estimate."""
        state, train = self.state, self.config.train
        steps_so_far = state.step + 1 if epoch_progress else state.step
        pace = steps_so_far / max(state.epoch_progress + epoch_progress, 1)
        steps = min(train.max_steps or math.inf, (train.epochs or math.inf) * ONE_EPOCH * pace)
        if train.only_evaluates:
            steps = state.step
        elif train.max_tokens:
            most_tokens = train.global_batch_size * self.options.num_generations * self.options.max_completion_length
            tokens_a_step = state.total_tokens / state.step if state.total_tokens else most_tokens
            steps = min(steps, train.max_tokens / tokens_a_step)
        epoch = state.epoch_progress / ONE_EPOCH
        return SimpleNamespace(global_step=state.step, max_steps=max(round(steps), 1), epoch=epoch)

    def _make_step(self, prompts: StepBatch, parts: list[Part], metrics: list[dict[str, Metric]]) -> StepBatch:
        """Gives scored completions their advantages, and lays them out as micro-batches."""
        groups = _flat(parts)
        if self.is_engine_unchecked:
            check_gap(self._forward_batches(map(_flat, parts)), self.policy, self.options)
            self.is_engine_unchecked = False
        if self.options.beta and not self.options.kl_in_loss:
            self._subtract_kl(parts, metrics)
        step_rewards = []
        if self.options.scale_rewards == "batch":
            step_rewards = self._gather_by_lane({group[0].lane: _rewards(group) for group in groups})

        # A completion with no advantage gives no gradient, unless a KL term or a teacher does, so it is skipped.
        keeps_all = self.options.kl_in_loss or self.options.teacher_path
        samples, numbers = [], []
        for group in groups:
            advantages = advantages_of(_rewards(group), step_rewards, self.options)
            for rollout, advantage in zip(group, advantages.tolist(), strict=True):
                rollout.advantage = advantage
            of_group = self._to_samples(rollout for rollout in self._unmasked(group) if rollout.advantage or keeps_all)
            samples += of_group
            numbers += [group[0].lane * len(group) + index for index in range(len(of_group))]

        sizes = [len(sample.children) for sample in samples]
        batches = self.batcher.balance([[sample] for sample in samples], sizes, numbers)
        batches, totals = self.batcher.synchronize(batches, self._count(_flat(groups), samples), at_least=1)
        updates = [batches] * self.options.num_iterations
        step = dataclasses.replace(prompts, updates=updates, totals=prompts.totals | totals)
        step.metrics, *step.more_metrics = metrics
        return step

    def _unmasked(self, rollouts: list[Rollout]) -> list[Rollout]:
        masks_truncated = self.options.mask_truncated_completions
        return [rollout for rollout in rollouts if not (masks_truncated and rollout.is_truncated)]

    def _to_samples(self, rollouts: Iterable[Rollout]) -> list[Sample]:
        """Lays completions out behind their prompt, as many as fit a micro-batch."""
        size = self.config.train.micro_batch_size
        samples = []
        for sharing in _by_prompt(rollouts):
            samples += [_to_sample(sharing[start : start + size]) for start in range(0, len(sharing), size)]
        return samples

    def _count(self, rollouts: list[Rollout], samples: list[Sample]) -> dict[str, int]:
        """Counts what was sampled, and how much of it is in the `samples` that the update learns from."""
        prompt_tokens = sum(len(sharing[0].prompt) for sharing in _by_prompt(rollouts))
        return {
            "tokens": prompt_tokens + sum(len(rollout.tokens) for rollout in rollouts),
            "completions": len(rollouts),
            "target_tokens": _sampled_tokens(rollouts),
            "unmasked_tokens": _sampled_tokens(self._unmasked(rollouts)),
            "updated": sum(len(sample.extra) for sample in samples),
            "updated_tokens": sum(len(outcome.logprobs) for sample in samples for outcome in sample.extra),
        }

    @torch.no_grad()
    def _subtract_kl(self, parts: list[Part], metrics: list[dict[str, Metric]]) -> None:
        """Takes RLOO's penalty off each reward: the completion's log-probability less the reference's.

        The policy runs again: the sampler rounds differently, which would give equal rewards unequal advantages.
        """
        assert self.reference is not None
        temperature = self.options.scoring_temperature
        kls: dict[tuple[int, int], float] = defaultdict(float)
        for batch in self._forward_batches(self._unmasked(_flat(part)) for part in parts):
            gaps = self.policy.logprobs(batch, temperature) - self.reference(batch, temperature)
            for outcome, kl in zip(outcomes_of(batch), sum_by_sequence(gaps.cpu(), batch).tolist(), strict=False):
                kls[outcome.lane, outcome.member] = kl
        for rollouts, of_part in zip(map(_flat, parts), metrics, strict=True):
            for rollout in rollouts:
                rollout.reward -= self.options.beta * kls[rollout.lane, rollout.member]
            if self.mesh.is_first_in_sequence_group:
                total = np.sum([kls[rollout.lane, rollout.member] for rollout in rollouts])
                of_part["kl"] = Metric(float(total), _sampled_tokens(self._unmasked(rollouts)))

    def _forward_batches(self, parts: Iterable[list[Rollout]]) -> list[Batch]:
        """Makes micro-batches of completions that stay on this rank, for a forward pass."""
        batches = []
        for samples in map(self._to_samples, parts):
            sizes = [len(sample.children) for sample in samples]
            batches += self.batcher.collate([[sample] for sample in samples], sizes)
        return self.batcher.synchronize(batches, {}, at_least=1)[0]

    def _gather_completions(self, groups: list[Group]) -> list[Line]:
        """Makes the step's lines of completions.jsonl."""
        if not self.options.log_prompts:
            return []
        decode = self.prompts.corpus.text_tokenizer.backend.decode
        lines = defaultdict(list)
        for rollout in _flat(group for group in groups if group[0].lane < self.options.log_prompts):
            prompt = decode(rollout.prompt.tolist(), skip_special_tokens=False)
            completion = decode(rollout.ids, skip_special_tokens=False)
            line = {"prompt": prompt, "completion": completion, "advantage": rollout.advantage}
            lines[rollout.lane].append(line | rollout.notes)
        return self._gather_by_lane(lines)

    def _gather_by_lane(self, values: dict[int, list[T]]) -> list[T]:
        """Returns the values of all ranks' groups, in the order of the step."""
        gathered: dict[int, list[T]] = {}
        for of_rank in self.mesh.world.gather(values if self.mesh.is_first_in_sequence_group else {}):
            gathered |= of_rank
        return _flat(gathered[lane] for lane in sorted(gathered))


def _flat(lists: Iterable[list[T]]) -> list[T]:
    return list(itertools.chain.from_iterable(lists))


def _rewards(group: Group) -> list[float]:
    return [rollout.reward for rollout in group]


def _sampled_tokens(rollouts: list[Rollout]) -> int:
    return sum(len(rollout.logprobs) for rollout in rollouts)


def _by_prompt(rollouts: Iterable[Rollout]) -> list[list[Rollout]]:
    """Returns the rollouts that share each prompt. That is their whole group, unless an environment added to it."""
    sharing = defaultdict(list)
    for rollout in rollouts:
        sharing[rollout.lane, rollout.prompt.tobytes()].append(rollout)
    return list(sharing.values())


def _to_sample(rollouts: list[Rollout]) -> Sample:
    prompt = rollouts[0].prompt.tolist()
    ids = prompt + _flat(rollout.ids for rollout in rollouts)
    labels = [IGNORED] * len(prompt) + _flat(rollout.labels for rollout in rollouts)
    lengths = tuple(len(rollout.tokens) for rollout in rollouts)
    outcomes = [Outcome(rollout.advantage, rollout.logprobs, rollout.lane, rollout.member) for rollout in rollouts]
    return Sample(np.array(ids, np.int64), np.array(labels, np.int64), lengths, outcomes)
