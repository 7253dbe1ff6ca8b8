"""What the sampler remembers of earlier tokens: one batched KV cache, or for other models their own caches."""

import copy
import inspect
import itertools
import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from isotrain.modeling.hf_config import vocab_size
from isotrain.modeling.model import Model
from isotrain.modeling.probe import agree
from isotrain.modeling.sdpa import Options, causal, masked_attention
from isotrain.parallel.world import upload
from isotrain.training.rl.rollout import Rollout, Token

log = logging.getLogger(__name__)

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")


class SlotCache:
    """A slot of keys and values for each rollout. Those still running are kept in the first slots, with no gaps."""

    def __init__(self, model: Model, rollouts: Sequence[Rollout]) -> None:
        self.model = model
        self.capacity = max(len(x.prompt) + x.limit for x in rollouts)
        self.slots = {rollout: slot for slot, rollout in enumerate(rollouts)}
        self.lengths = dict.fromkeys(rollouts, 0)
        self.tensors: list[Tensor] = []  # each layer's keys, then its values: [slots, kv heads, capacity, D]

    def feed(self, rollouts: Sequence[Rollout]) -> Tensor:
        """Run the tokens that are new since the last time, and give the state at each rollout's last one."""
        self._bring_forward(rollouts)
        chunks = {x: x.after(self.lengths[x]) for x in sorted(rollouts, key=self.slots.__getitem__)}
        self.sizes = [len(chunk) for chunk in chunks.values()]
        tokens = [
            (token, self.slots[x], position)
            for x, chunk in chunks.items()
            for position, token in enumerate(chunk, self.lengths[x])
        ]
        ids, self.token_slots, self.positions = _on_device(tokens, self.model).T
        self.lengths |= {x: self.lengths[x] + len(chunk) for x, chunk in chunks.items()}
        self.ends, self.layer = [self.lengths[x] for x in chunks], 0
        self.masks: dict[int | None, Tensor] = {}
        states = self.model.run(ids[None], position_ids=self.positions[None], layout=self)[0][0]
        stops = list(itertools.accumulate(self.sizes))
        return states[_on_device([stops[self.slots[x]] - 1 for x in rollouts], self.model)]

    def fork(self, first: Rollout, others: Sequence[Rollout]) -> None:
        slots, length = _on_device([self.slots[x] for x in others], self.model), self.lengths[first]
        for tensor in self.tensors:
            tensor[slots, :, :length] = tensor[self.slots[first], :, :length].clone()
        self.lengths |= dict.fromkeys(others, length)

    def _bring_forward(self, rollouts: Sequence[Rollout]) -> None:
        if not (behind := [x for x in rollouts if self.slots[x] >= len(rollouts)]):
            return
        running = set(rollouts)
        idle = [x for x, slot in self.slots.items() if slot < len(rollouts) and x not in running]
        old, new = ([self.slots[x] for x in order] for order in (behind + idle, idle + behind))
        sources, targets = _on_device([old, new], self.model)
        for tensor in self.tensors:
            tensor[targets] = tensor[sources]
        self.slots |= dict(zip(behind + idle, new, strict=True))

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        if len(self.tensors) == 2 * self.layer:
            self.tensors += [x.new_zeros(len(self.slots), x.shape[1], self.capacity, x.shape[2]) for x in (k, v)]
        keys, values = self.tensors[2 * self.layer : 2 * self.layer + 2]
        self.layer += 1
        keys[self.token_slots, :, self.positions], values[self.token_slots, :, self.positions] = k, v
        if len(q) > len(self.sizes):  # prompts, or tool results
            outputs = [
                causal(query, keys[slot, :, :end].transpose(0, 1), values[slot, :, :end].transpose(0, 1), options)
                for slot, (query, end) in enumerate(zip(q.split(self.sizes), self.ends, strict=True))
            ]
            return torch.cat(outputs)
        longest = max(self.ends)
        if options.window not in self.masks:
            behind = self.positions[:, None, None, None] - torch.arange(longest, device=q.device)
            self.masks[options.window] = (behind >= 0) & (behind < (options.window or longest))
        # The heads that share a KV head go in as its queries, so that the cache is read once and never copied.
        queries = q[:, :, None] if options.sinks is not None else q.unflatten(1, (k.shape[1], -1))
        seen = (x[: len(q), :, :longest] for x in (keys, values))
        return masked_attention(queries, next(seen), next(seen), self.masks[options.window], options).flatten(1, 2)


class OwnCaches:
    """For models that can't be packed. With no `argument` to take a cache, each token rereads the text."""

    def __init__(self, model: Model, rollouts: Sequence[Rollout], argument: str | None) -> None:
        self.model, self.argument = model, argument
        self.takes_positions = "position_ids" in _arguments_of(model)
        self.caches: dict[Rollout, tuple[Any, int]] = dict.fromkeys(rollouts, (None, 0))

    def feed(self, rollouts: Sequence[Rollout]) -> Tensor:
        return torch.stack([self._feed(rollout) for rollout in rollouts])

    def _feed(self, rollout: Rollout) -> Tensor:
        cache, length = self.caches[rollout]
        ids = _on_device([rollout.after(length)], self.model)
        if self.argument is None:
            return self.model.run(ids)[0][0, -1]
        # Recurrent layers go on from their state only when they are given a single token.
        for chunk in [ids] if cache is None else ids.split(1, 1):
            positions = torch.arange(length, length := length + chunk.shape[1], device=ids.device)[None]
            arguments = {self.argument: cache} | ({"position_ids": positions} if self.takes_positions else {})
            states, output = self.model.run(chunk, use_cache=True, **arguments)
            cache = getattr(output, self.argument)
        self.caches[rollout] = (cache, length)
        return states[0, -1]

    def fork(self, first: Rollout, others: Sequence[Rollout]) -> None:
        self.caches |= {rollout: copy.deepcopy(self.caches[first]) for rollout in others}


def find_cache_argument(model: Model) -> str | None:
    """The name under which a model takes its cache, if two texts decoded in turn with it match a plain pass."""
    argument = next((name for name in _CACHE_ARGUMENTS if name in _arguments_of(model)), None)
    texts = np.random.default_rng(0).integers(vocab_size(model.lm.config), size=(2, 12))

    def decode(name: str | None) -> Tensor:
        rollouts = [Rollout(text[:7], len(text), 0) for text in texts]
        caches, states = OwnCaches(model, rollouts, name), []
        for tokens in texts[:, 7:].T.tolist():
            states.append(caches.feed(rollouts))
            for rollout, token in zip(rollouts, tokens, strict=True):
                rollout.tokens.append(Token(token))
        return torch.cat(states)

    with suppress(AttributeError, TypeError, ValueError, IndexError, RuntimeError):
        if argument and agree(model, decode(argument), decode(None)):
            return argument
    log.warning("The model's cache doesn't match its plain pass, so sampling rereads the whole text for each token.")
    return None


def _on_device(indices: Sequence[Any], model: Model) -> Tensor:
    return upload(torch.tensor(indices, dtype=torch.int64), model.device)


def _arguments_of(model: Model) -> Collection[str]:
    return inspect.signature(model.lm.base_model.forward).parameters
