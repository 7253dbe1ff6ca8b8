"""The sampler's KV caches: one batched cache for models that can be packed, and their own caches for the others."""

import copy
import inspect
import itertools
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from isotrain.configs.errors import reason
from isotrain.data.batch import Ints
from isotrain.modeling.hf_config import vocab_size
from isotrain.modeling.model import Model
from isotrain.modeling.probe import agree
from isotrain.modeling.sdpa import Options, causal, masked_attention
from isotrain.parallel.faults import is_machine_fault
from isotrain.parallel.world import upload
from isotrain.training.rl.rollout import Rollout, Token

log = logging.getLogger(__name__)

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")
# A cache is checked on random texts of this length, which start with a prompt of this length.
_CHECK_TEXT_LENGTH = 12
_CHECK_PROMPT_LENGTH = 7


class SlotCache:
    """Holds a slot of keys and values for each rollout. Those still running are kept in the first slots, with no gaps.

    It is also the attention layout of the forward pass, so each of the model's layers calls `attend` in turn.
    """

    def __init__(self, model: Model, rollouts: Sequence[Rollout]) -> None:
        self.model = model
        self.capacity = max(len(rollout.prompt) + rollout.limit for rollout in rollouts)
        self.slots = {rollout: slot for slot, rollout in enumerate(rollouts)}
        self.lengths = dict.fromkeys(rollouts, 0)  # how many tokens of each are cached
        self.layers: list[tuple[Tensor, Tensor]] = []  # keys and values, each [slots, kv heads, capacity, D]

        # `feed` sets these for `attend`. They describe the forward pass that is running.
        self.query_lengths: list[int]  # for each running slot, the number of new tokens
        self.key_lengths: list[int]  # for each running slot, the number of all tokens
        self.token_slots: Tensor  # [T] the slot of each new token
        self.positions: Tensor  # [T] its position within the slot
        self.masks: dict[int | None, Tensor]  # by sliding window, for the layers to share
        self.next_layer: int

    def feed(self, rollouts: Sequence[Rollout]) -> Tensor:
        """Runs the tokens that are new since the last call, and returns each rollout's last hidden state."""
        self._move_to_first_slots(rollouts)
        self.query_lengths = []
        self.key_lengths = []
        tokens = []
        for rollout in sorted(rollouts, key=self.slots.__getitem__):
            slot = self.slots[rollout]
            cached = self.lengths[rollout]
            new_ids = rollout.after(cached)
            for position, token_id in enumerate(new_ids, cached):
                tokens.append((token_id, slot, position))
            self.lengths[rollout] = cached + len(new_ids)
            self.query_lengths.append(len(new_ids))
            self.key_lengths.append(cached + len(new_ids))
        ids, self.token_slots, self.positions = _on_device(tokens, self.model).T
        self.masks = {}
        self.next_layer = 0

        states = self.model.run(ids[None], position_ids=self.positions[None], layout=self)[0][0]
        slot_ends = list(itertools.accumulate(self.query_lengths))
        last_tokens = [slot_ends[self.slots[rollout]] - 1 for rollout in rollouts]
        return states[_on_device(last_tokens, self.model)]

    def fork(self, first: Rollout, others: Sequence[Rollout]) -> None:
        """Copies what is cached for `first` to the others, which share its prompt."""
        first_slot = self.slots[first]
        other_slots = _on_device([self.slots[rollout] for rollout in others], self.model)
        length = self.lengths[first]
        for tensor in itertools.chain.from_iterable(self.layers):
            tensor[other_slots, :, :length] = tensor[first_slot, :, :length].clone()
        for rollout in others:
            self.lengths[rollout] = length

    def _move_to_first_slots(self, rollouts: Sequence[Rollout]) -> None:
        """Swaps slots with idle rollouts, so that these rollouts fill the first slots."""
        count = len(rollouts)
        behind = [rollout for rollout in rollouts if self.slots[rollout] >= count]
        if not behind:
            return
        running = set(rollouts)
        idle = []
        for rollout, slot in self.slots.items():
            if slot < count and rollout not in running:
                idle.append(rollout)

        old_slots = [self.slots[rollout] for rollout in behind + idle]
        new_slots = [self.slots[rollout] for rollout in idle + behind]
        old_index, new_index = _on_device([old_slots, new_slots], self.model)
        for tensor in itertools.chain.from_iterable(self.layers):
            tensor[new_index] = tensor[old_index]
        self.slots.update(zip(behind + idle, new_slots, strict=True))

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        """Stores a layer's new keys and values, and attends within each slot."""
        if self.next_layer == len(self.layers):  # only the first pass shows each layer's shapes
            self.layers.append((self._allocate(k), self._allocate(v)))
        keys, values = self.layers[self.next_layer]
        self.next_layer += 1
        keys[self.token_slots, :, self.positions] = k
        values[self.token_slots, :, self.positions] = v
        if len(q) > len(self.query_lengths):
            return self._prefill(q, keys, values, options)
        return self._decode(q, keys, values, options)

    def _allocate(self, like: Tensor) -> Tensor:
        _, kv_heads, head_dim = like.shape
        return like.new_zeros(len(self.slots), kv_heads, self.capacity, head_dim)

    def _prefill(self, q: Tensor, keys: Tensor, values: Tensor, options: Options) -> Tensor:
        """Attends slot by slot, for when some have several new tokens: a prompt, or tool results."""
        outputs = []
        for slot, queries in enumerate(q.split(self.query_lengths)):
            length = self.key_lengths[slot]
            slot_keys = keys[slot, :, :length].transpose(0, 1)
            slot_values = values[slot, :, :length].transpose(0, 1)
            outputs.append(causal(queries, slot_keys, slot_values, options))
        return torch.cat(outputs)

    def _decode(self, q: Tensor, keys: Tensor, values: Tensor, options: Options) -> Tensor:
        """Attends in all slots at once, for when each has one new token."""
        longest = max(self.key_lengths)
        if options.window not in self.masks:
            distance = self.positions[:, None, None, None] - torch.arange(longest, device=q.device)
            window = options.window or longest
            self.masks[options.window] = (distance >= 0) & (distance < window)

        if options.sinks is None:
            # The heads that share a KV head go in as its queries, so that the cache is read once and never copied.
            kv_heads = keys.shape[1]
            queries = q.unflatten(1, (kv_heads, -1))
        else:
            queries = q[:, :, None]  # each head has its own sink, so the heads stay apart
        keys = keys[: len(q), :, :longest]
        values = values[: len(q), :, :longest]
        output = masked_attention(queries, keys, values, self.masks[options.window], options)
        return output.flatten(1, 2)


class OwnCaches:
    """Keeps a cache of the model's own kind for each rollout, for models that can't be packed.

    `argument` is the name under which the model takes its cache. With None, each token rereads the whole text.
    """

    def __init__(self, model: Model, rollouts: Sequence[Rollout], argument: str | None) -> None:
        self.model = model
        self.argument = argument
        self.takes_positions = "position_ids" in _arguments_of(model)
        self.caches: dict[Rollout, tuple[Any, int]] = dict.fromkeys(rollouts, (None, 0))  # each with its length

    def feed(self, rollouts: Sequence[Rollout]) -> Tensor:
        """Runs the tokens that are new since the last call, and returns each rollout's last hidden state."""
        return torch.stack([self._feed_one(rollout) for rollout in rollouts])

    def _feed_one(self, rollout: Rollout) -> Tensor:
        cache, length = self.caches[rollout]
        ids = _on_device([rollout.after(length)], self.model)
        if self.argument is None:
            return self.model.run(ids)[0][0, -1]

        pieces: Sequence[Tensor] = [ids]
        if cache is not None:  # recurrent layers go on from their state only when they are given a single token
            pieces = ids.split(1, dim=1)
        for piece in pieces:
            start = length
            length += piece.shape[1]
            positions = torch.arange(start, length, device=ids.device)[None]
            arguments = {self.argument: cache}
            if self.takes_positions:
                arguments["position_ids"] = positions
            states, output = self.model.run(piece, use_cache=True, **arguments)
            cache = getattr(output, self.argument)
        self.caches[rollout] = (cache, length)
        return states[0, -1]

    def fork(self, first: Rollout, others: Sequence[Rollout]) -> None:
        """Copies what is cached for `first` to the others, which share its prompt."""
        for rollout in others:
            self.caches[rollout] = copy.deepcopy(self.caches[first])


OpenCache = Callable[[Sequence[Rollout]], SlotCache | OwnCaches]


def choose_cache(model: Model) -> OpenCache:
    """Returns the fastest kind of cache that gives the model's own results, and sets the model on the path for it."""
    if model.path.packs:
        slots = partial(SlotCache, model)
        fault = _find_fault(model, slots)
        if not fault:
            return slots
        log.warning(f"Completions are sampled one at a time, which is slower: with a batched cache, {fault}.")
        model.use(replace(model.path, packs=False))
    return partial(OwnCaches, model, argument=find_cache_argument(model))


def find_cache_argument(model: Model) -> str | None:
    """Returns the name under which the model takes its cache, or None if it has no cache that works."""
    accepted = _arguments_of(model)
    argument = next((name for name in _CACHE_ARGUMENTS if name in accepted), None)
    fault: str | None = "it takes none that isotrain knows"
    if argument:
        fault = _find_fault(model, partial(OwnCaches, model, argument=argument))
    if not fault:
        return argument
    log.warning(f"Sampling rereads the whole text for each token, since the model's cache is of no use: {fault}.")
    return None


def _find_fault(model: Model, open_cache: OpenCache) -> str | None:
    """Decodes two texts side by side with a cache, and compares each with a plain pass under the model's attention."""
    texts = np.random.default_rng(0).integers(vocab_size(model.lm.config), size=(2, _CHECK_TEXT_LENGTH))
    path = model.path
    model.use(replace(path, packs=False))
    expected = [model.run(_on_device([text], model))[0][0, _CHECK_PROMPT_LENGTH - 1 :] for text in texts.tolist()]
    model.use(path)
    try:
        decoded = _decode_texts(texts, open_cache)
    except Exception as error:  # a model's own code can raise anything
        if is_machine_fault(error):
            raise
        return f"decoding fails ({reason(error)})"
    for ours, theirs in zip(decoded, expected, strict=True):
        if not agree(model, ours, theirs):
            return "decoding gives other results than a plain pass"
    return None


def _decode_texts(texts: Ints, open_cache: OpenCache) -> Tensor:
    """Feeds the texts as sampling would, their prompts and then token by token. The states are [texts, steps, H]."""
    rollouts = [Rollout(text[:_CHECK_PROMPT_LENGTH], limit=len(text), seed=0) for text in texts]
    cache = open_cache(rollouts)
    states = [cache.feed(rollouts)]
    for position in range(_CHECK_PROMPT_LENGTH, _CHECK_TEXT_LENGTH):
        for rollout, text in zip(rollouts, texts, strict=True):
            rollout.tokens.append(Token(int(text[position])))
        states.append(cache.feed(rollouts))
    return torch.stack(states, dim=1)


def _on_device(indices: Sequence[Any], model: Model) -> Tensor:
    return upload(torch.tensor(indices, dtype=torch.int64), model.device)


def _arguments_of(model: Model) -> Collection[str]:
    return inspect.signature(model.lm.base_model.forward).parameters
