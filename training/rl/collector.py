"""From a step's prompts to its micro-batches: sample, score, weigh, and lay each group out behind its prompt."""

import dataclasses
import itertools
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from isotrain.checkpoint.format import RunState
from isotrain.configs.schema import RLConfig, RLOptions
from isotrain.configs.seeds import derive_seed
from isotrain.data.batch import Batch, Sample
from isotrain.data.reader import ONE_EPOCH
from isotrain.data.rows.prompts import PromptEncoder
from isotrain.data.rows.tokenizer import TextTokenizer
from isotrain.training.feed import Fed, Feed, Rows
from isotrain.training.metrics import Means
from isotrain.training.reference import Reference
from isotrain.training.rl.built_in import check_row
from isotrain.training.rl.objectives import Outcome, advantages_of, is_flat
from isotrain.training.rl.rewards import Floats, Rewards
from isotrain.training.rl.rollout import Engine, Respond, Rollout
from isotrain.training.rl.tools import Tools

log = logging.getLogger(__name__)


def prompt_encoder(options: RLOptions, tools: Tools) -> Callable[[TextTokenizer, int], PromptEncoder]:
    return partial(PromptEncoder, tools=list(tools.schemas.values()), check=partial(check_row, options.rewards))


@dataclass
class Group:
    lane: int
    prompt: Sample
    rollouts: list[Rollout]
    rewards: Floats = dataclasses.field(default_factory=lambda: np.zeros(0))
    notes: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # for completions.jsonl


@dataclass
class Explorer:
    config: RLConfig
    state: RunState
    engine: Engine
    respond: Respond
    rewards: Rewards
    reference: Reference | None

    def __post_init__(self) -> None:
        size, options = self.config.train.micro_batch_size, self.config.rl
        if size < options.num_generations:
            log.info(
                f"train.micro_batch_size ({size}) is below rl.num_generations ({options.num_generations}), so the "
                "update computes a prompt once for each part of its group."
            )
        if not options.temperature:
            log.warning("At rl.temperature 0 a group's completions are all the same, so nothing will be learned.")

    def __call__(self, feed: Feed, fed: Fed, eval_step: int | None) -> Fed:
        """Every evaluation draws the same random numbers, so that their results differ by the model alone."""
        options, mesh, began = self.config.rl, feed.mesh, time.perf_counter()
        occasion = ("train", self.state.step) if eval_step is None else ("eval", eval_step)
        lanes = zip(fed.local.lanes, fed.local.rows, strict=True)
        groups = [self._group(lane, prompt, occasion) for lane, (prompt,) in lanes]
        # Ranks that share rows in the update each sample and score a part of them.
        groups = groups[mesh.world.rank % mesh.sequence_size :: mesh.sequence_size]
        self.engine.sample([group.rollouts for group in groups], self.respond)
        sampling_seconds = mesh.world.max(time.perf_counter() - began) if eval_step is None else 0.0
        with mesh.world.sync_errors():
            means = self._score(groups, self._trainer_state(fed.totals["ticks"] if eval_step is None else 0))
        groups = sorted(itertools.chain(*mesh.gather_parts(groups)), key=lambda group: group.lane)

        rewards = [group.rewards for group in groups]
        if options.beta and not options.kl_in_loss:
            kls = self._kl(feed, groups)
            rewards = [values - options.beta * kl for values, kl in zip(rewards, kls, strict=True)]
            sampled = sum(len(x.logprobs) for group in groups for x in group.rollouts)
            means.add(
                "kl", float(kls.sum()) * mesh.is_first_in_sequence_group, sampled * mesh.is_first_in_sequence_group
            )
        gathered = mesh.world.gather((means, rewards if mesh.is_first_in_sequence_group else []))
        everyone = np.concatenate([values for _, part in gathered for values in part])
        advantages = [advantages_of(values, everyone, options) for values in rewards]

        batches, totals = self._lay_out(feed, groups, advantages)
        means = sum((part for part, _ in gathered), Means())
        if eval_step is None:
            means.add("sampling_seconds", sampling_seconds)
        shown = self._examples(feed, groups, advantages) if eval_step is None else []
        return dataclasses.replace(
            fed, batches=batches, totals=fed.totals | totals, means=means, passes=options.num_iterations, examples=shown
        )

    def _group(self, lane: int, prompt: Sample, occasion: tuple[str, int]) -> Group:
        options = self.config.rl
        limit = min(options.max_completion_length, self.config.data.max_seq_len - len(prompt))
        seeds = (derive_seed(self.config.train.seed, *occasion, lane, at) for at in range(options.num_generations))
        return Group(lane, prompt, [Rollout(prompt.ids, limit, seed) for seed in seeds])

    def _trainer_state(self, epoch_progress: int) -> SimpleNamespace:
        """A run that ends by epochs has its number of steps estimated from the data consumed so far."""
        state, train = self.state, self.config.train
        pace = (state.step + bool(epoch_progress)) / max(state.epoch_progress + epoch_progress, 1)
        steps = min(train.max_steps or math.inf, (train.epochs or math.inf) * ONE_EPOCH * pace)
        return SimpleNamespace(
            global_step=state.step, max_steps=max(round(steps), 1), epoch=state.epoch_progress / ONE_EPOCH
        )

    def _score(self, groups: Sequence[Group], progress: SimpleNamespace) -> Means:
        size = self.config.rl.num_generations
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        scores = self.rewards([group.prompt.extra for group in groups for _ in range(size)], rollouts, progress)
        columns = {"reward": scores.total} | {f"reward_{name}": values for name, values in scores.each.items()}
        noted: dict[str, Any] = {name: x for name, x in scores.extras.items() if len(x) == len(rollouts)} | columns
        for number, group in enumerate(groups):
            members = range(number * size, (number + 1) * size)
            group.rewards = scores.total[members]
            group.notes = [{name: values[at] for name, values in noted.items()} for at in members]

        means, sampled = Means(), sum(len(x.logprobs) for x in rollouts)
        for name, values in columns.items():
            means.add(name, float(np.nansum(values)), int(np.count_nonzero(~np.isnan(values))))
        means.add("completion_length", sampled, len(rollouts))
        means.add("entropy", sum(token.entropy for x in rollouts for token in x.tokens), sampled)
        means.add("cut_share", sum(x.is_cut for x in rollouts), len(rollouts))
        means.add("flat_share", sum(is_flat(group.rewards) for group in groups), len(groups))
        if self.config.rl.tools:
            means.add("tool_calls", sum(x.calls for x in rollouts), len(rollouts))
            means.add("tool_failures", sum(x.failures for x in rollouts), len(rollouts))
        for name, logged in scores.metrics.items():
            means.add(f"logged_{name}", sum(logged) / len(logged) * len(rollouts), len(rollouts))
        return means

    @torch.no_grad()
    def _kl(self, feed: Feed, groups: Sequence[Group]) -> Floats:
        """[groups, G] each completion's log-probability less the reference's.

        The policy runs again: the sampler rounds differently, which would give equal rewards unequal advantages.
        """
        assert self.reference is not None
        temperature = self.config.rl.scoring_temperature
        rows, sizes = self._rows([(group.prompt, [(x, 0.0) for x in group.rollouts]) for group in groups])
        by_sample: dict[int, list[float]] = {}  # since batches may hold the samples in another order
        for batch in feed.fill(feed.collate(rows, sizes), least=1):
            gaps = (feed.model.logprobs(batch, temperature) - self.reference(batch, temperature)).cpu()
            sums = iter(gaps.new_zeros(len(batch.ends)).index_add(0, batch.sequences, gaps).tolist())
            for sample in batch.samples:
                by_sample[id(sample)] = [next(sums) for _ in sample.children]
        kls = [kl for (sample,) in rows for kl in by_sample[id(sample)]]
        return np.array(kls, np.float64).reshape(-1, self.config.rl.num_generations)

    def _lay_out(self, feed: Feed, groups: list[Group], advantages: list[Floats]) -> tuple[list[Batch], dict[str, int]]:
        """A completion with no advantage gives no gradient, unless a KL term does, and is skipped."""
        kept = [
            (group.prompt, [x for x in zip(group.rollouts, values, strict=True) if x[1] or self.config.rl.kl_in_loss])
            for group, values in zip(groups, advantages, strict=True)
        ]
        rollouts, updated = [x for group in groups for x in group.rollouts], [x for _, part in kept for x, _ in part]
        totals = feed.total(
            {
                "tokens": sum(len(group.prompt) for group in groups) + sum(len(x.tokens) for x in rollouts),
                "completions": len(rollouts),
                "target_tokens": sum(len(x.logprobs) for x in rollouts),
                "updated": len(updated),
                "updated_tokens": sum(len(x.logprobs) for x in updated),
            }
        )
        batches = feed.fill(feed.trade(*self._rows(kept)), least=1)
        return [dataclasses.replace(batch, totals=totals) for batch in batches], totals

    def _rows(self, groups: Sequence[tuple[Sample, list[tuple[Rollout, float]]]]) -> tuple[Rows, list[int]]:
        """Each group in parts that fit a micro-batch, and how many completions each part has."""
        size = self.config.train.micro_batch_size
        samples = [_sample(prompt, part[at : at + size]) for prompt, part in groups for at in range(0, len(part), size)]
        return [[x] for x in samples], [len(x.children) for x in samples]

    def _examples(self, feed: Feed, groups: list[Group], advantages: list[Floats]) -> list[dict[str, Any]]:
        def text(ids: list[int]) -> str:
            return str(feed.corpus.text_tokenizer.backend.decode(ids, skip_special_tokens=False))

        mine = [
            {"prompt": text(group.prompt.ids.tolist()), "completion": text(rollout.ids), "advantage": advantage} | notes
            for group, values in zip(groups, advantages, strict=True)
            if group.lane < self.config.rl.log_prompts and feed.mesh.is_first_in_sequence_group
            for rollout, advantage, notes in zip(group.rollouts, values, group.notes, strict=True)
        ]
        return list(itertools.chain(*feed.mesh.world.gather(mine)))


def _sample(prompt: Sample, members: Sequence[tuple[Rollout, float]]) -> Sample:
    rollouts = [rollout for rollout, _ in members]
    return Sample(
        np.concatenate([prompt.ids, *(x.ids for x in rollouts)]),
        np.concatenate([prompt.labels, *(x.labels for x in rollouts)]),
        tuple(len(x.tokens) for x in rollouts),
        [Outcome(float(advantage), rollout.logprobs) for rollout, advantage in members],
    )
