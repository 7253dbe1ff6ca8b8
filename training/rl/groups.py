"""A group is a prompt with its completions. This file starts and scores groups, and turns them into samples."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from isotrain.common.errors import RowError, UserError, brief
from isotrain.common.metrics_file import Line
from isotrain.configs.options.tasks import RLConfig, RLOptions
from isotrain.data.batch import Sample
from isotrain.data.rows.tokenizer import TextTokenizer
from isotrain.training.metrics import Metric
from isotrain.training.rl.environments import load_environment, open_environments
from isotrain.training.rl.objectives import Outcome, is_flat
from isotrain.training.rl.prompts import PromptEncoder
from isotrain.training.rl.rewards import Floats, Rewards
from isotrain.training.rl.rollout import Rollout


@dataclass
class Group:
    """Prompts, rewards, advantages and notes have an entry for each rollout."""

    lane: int
    prompt: Sample
    rollouts: list[Rollout]
    prompts: list[Sample] = field(init=False)  # they differ from `prompt` by what an environment has added
    rewards: Floats = field(init=False)
    advantages: Floats = field(init=False)
    notes: list[Line] = field(init=False)  # for completions.jsonl

    def __post_init__(self) -> None:
        self.prompts = [self.prompt] * len(self.rollouts)
        self.advantages = np.zeros(len(self.rollouts))

    def by_prompt(self) -> list[list[int]]:
        """Returns the numbers of the rollouts that have each of the prompts."""
        members = defaultdict(list)
        for member, prompt in enumerate(self.prompts):
            members[prompt.ids.tobytes()].append(member)
        return list(members.values())


def start_rollout(prompt: Sample, seed: int, config: RLConfig) -> Rollout:
    is_chat = not isinstance(prompt.extra.content, str)
    limit = _room_after(prompt, config)
    return Rollout(prompt.ids, limit, seed, template_kwargs=prompt.extra.template_kwargs, is_chat=is_chat)


def _room_after(prompt: Sample, config: RLConfig) -> int:
    return min(config.rl.max_completion_length, config.data.max_seq_len - len(prompt))


@contextmanager
def in_environments(
    groups: Sequence[Group], config: RLConfig, encoder: PromptEncoder, columns: Sequence[str]
) -> Iterator[None]:
    """Gives each rollout its environment for the block, and adds what `reset` returns to its prompt."""
    kind = load_environment(str(config.rl.environment))
    rollouts, rows = [], []
    for group in groups:
        row = dict.fromkeys(columns) | group.prompt.extra.columns | {"prompt": group.prompt.extra.content}
        rollouts += group.rollouts
        rows += [row] * len(group.rollouts)

    with open_environments(kind, rollouts, rows) as observations:
        observation_of = dict(zip(rollouts, observations, strict=True))
        for group in groups:
            prompts = {"": group.prompt}  # by observation
            for member, rollout in enumerate(group.rollouts):
                observation = observation_of[rollout]
                if observation not in prompts:
                    try:
                        prompts[observation] = encoder.with_observation(group.prompt.extra, observation)
                    except RowError as error:
                        raise UserError(f"{kind.entry}: reset returned {brief(observation)}, and {error}.") from None
                prompt = group.prompts[member] = prompts[observation]
                rollout.prompt, rollout.limit = prompt.ids, _room_after(prompt, config)
        yield


def score_groups(
    groups: Sequence[Group], rewards: Rewards, trainer_state: Any, options: RLOptions
) -> dict[str, Metric]:
    """Gives each group its rewards and notes, and returns the metrics of these completions."""
    prompts, rollouts = [], []
    for group in groups:
        prompts += [prompt.extra for prompt in group.prompts]
        rollouts += group.rollouts
    scores = rewards(prompts, rollouts, trainer_state)
    reward_columns = {f"reward_{name}": values for name, values in scores.each.items()}
    if reward_columns:  # a teacher needs no rewards
        reward_columns = {"reward": scores.total} | reward_columns
    extra_columns = {name: values for name, values in scores.extras.items() if len(values) == len(rollouts)}
    columns: dict[str, Any] = {**extra_columns, **reward_columns}
    for number, group in enumerate(groups):
        members = range(number * options.num_generations, (number + 1) * options.num_generations)
        group.rewards = scores.total[members]
        group.notes = []
        for member in members:
            group.notes.append({name: values[member] for name, values in columns.items()})

    metrics = {}
    for name, values in reward_columns.items():
        metrics[name] = Metric(float(np.nansum(values)), int(np.count_nonzero(~np.isnan(values))))
    metrics |= _sampling_metrics(rollouts, options.has_tools)
    if reward_columns:
        metrics["flat_share"] = Metric(sum(is_flat(group.rewards) for group in groups), len(groups))
    for name, logged in scores.metrics.items():
        mean = sum(logged) / len(logged)
        metrics[f"logged_{name}"] = Metric(mean * len(rollouts), len(rollouts))
    return metrics


def _sampling_metrics(rollouts: Sequence[Rollout], has_tools: bool) -> dict[str, Metric]:
    sampled_tokens = sum(len(rollout.logprobs) for rollout in rollouts)
    tokens = itertools.chain.from_iterable(rollout.tokens for rollout in rollouts)
    metrics = {
        "completion_length": Metric(sampled_tokens, len(rollouts)),
        "entropy": Metric(sum(token.entropy for token in tokens), sampled_tokens),
        "cut_share": Metric(sum(rollout.is_cut for rollout in rollouts), len(rollouts)),
    }
    if has_tools:
        metrics["tool_calls"] = Metric(sum(rollout.calls for rollout in rollouts), len(rollouts))
        metrics["tool_failures"] = Metric(sum(rollout.failures for rollout in rollouts), len(rollouts))
    return metrics


def to_samples(
    groups: Sequence[Group], most_completions: int, keeps_all: bool, masks_truncated: bool = False
) -> list[Sample]:
    """Lays each group's completions out behind their prompt, in parts that fit a micro-batch.

    Unless it `keeps_all`, completions with no advantage are left out.
    """
    samples = []
    for group in groups:
        for members in group.by_prompt():
            kept = [member for member in members if group.advantages[member] or keeps_all]
            if masks_truncated:
                kept = [member for member in kept if not group.rollouts[member].is_truncated]
            for start in range(0, len(kept), most_completions):
                samples.append(_to_sample(group, kept[start : start + most_completions]))
    return samples


def _to_sample(group: Group, members: Sequence[int]) -> Sample:
    prompt = group.prompts[members[0]]
    ids, labels = prompt.ids.tolist(), prompt.labels.tolist()
    lengths, outcomes = [], []
    for member in members:
        rollout = group.rollouts[member]
        ids += rollout.ids
        labels += rollout.labels
        lengths.append(len(rollout.tokens))
        outcomes.append(Outcome(float(group.advantages[member]), rollout.logprobs, group.lane, member))
    return Sample(np.array(ids, np.int64), np.array(labels, np.int64), tuple(lengths), outcomes)


def count_tokens(groups: Sequence[Group], samples: Sequence[Sample], masks_truncated: bool = False) -> dict[str, int]:
    """Counts what was sampled, and how much of it is in the `samples` that the update learns from."""
    counts = dict.fromkeys(
        ["tokens", "completions", "target_tokens", "unmasked_tokens", "updated", "updated_tokens"], 0
    )
    for group in groups:
        counts["tokens"] += sum(len(group.prompts[members[0]]) for members in group.by_prompt())
        counts["completions"] += len(group.rollouts)
        for rollout in group.rollouts:
            counts["tokens"] += len(rollout.tokens)
            counts["target_tokens"] += len(rollout.logprobs)
            if not (masks_truncated and rollout.is_truncated):
                counts["unmasked_tokens"] += len(rollout.logprobs)
    for sample in samples:
        counts["updated"] += len(sample.extra)
        counts["updated_tokens"] += sum(len(outcome.logprobs) for outcome in sample.extra)
    return counts


def describe_group(group: Group, tokenizer: TextTokenizer) -> list[Line]:
    """Makes a line of completions.jsonl for each completion."""
    lines = []
    for rollout, advantage, notes in zip(group.rollouts, group.advantages, group.notes, strict=True):
        prompt = tokenizer.backend.decode(rollout.prompt.tolist(), skip_special_tokens=False)
        completion = tokenizer.backend.decode(rollout.ids, skip_special_tokens=False)
        lines.append({"prompt": prompt, "completion": completion, "advantage": advantage} | notes)
    return lines
