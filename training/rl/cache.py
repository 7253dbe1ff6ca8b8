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

from isotrain.common.errors import reason
from isotrain.data.batch import Ints
from isotrain.modeling.edges.hf_config import vocab_size
from isotrain.modeling.edges.probe import agree
from isotrain.modeling.edges.sdpa import Options, causal, masked_attention
from isotrain.modeling.model import Model
from isotrain.modeling.options.padded import known_to_be_unpacked
from isotrain.parallel.edges.process import is_machine_fault
from isotrain.parallel.world import upload
from isotrain.training.rl.rollout import Rollout, Token

log = logging.getLogger(__name__)

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")
# A cache is checked on random texts of this length, which start with a prompt of this length.
_CHECK_TEXT_LENGTH = 12
_CHECK_PROMPT_LENGTH = 7


class SlotCache:
    """Holds keys and values in `slots` slots, which the rollouts take in turn. By default each has its own.

    It is also the attention layout of the forward pass, so each of the model's layers calls `attend` in turn.
    """

    def __init__(self, model: Model, rollouts: Sequence[Rollout], slots: int | None = None) -> None:
        self.model = model
        self.capacity = max(len(rollout.prompt) + rollout.limit for rollout in rollouts)
        self.slot_count = slots or len(rollouts)
        self.slots: dict[Rollout, int] = {}
        self.lengths: dict[Rollout, int] = {}  # how many tokens of each are cached
        self.layers: list[tuple[Tensor, Tensor]] = []  # keys and values, each [slots, kv heads, capacity, D]

        # `_run` sets these for `attend`. They describe the forward pass that is running.
        self.running_slots: list[int]
        self.query_lengths: list[int]  # for each running slot, the number of new tokens
        self.key_lengths: list[int]  # for each running slot, the number of all tokens
        self.token_slots: Tensor  # [T] the slot of each new token
        self.positions: Tensor  # [T] its position within the slot
        self.masks: dict[int | None, Tensor]  # by sliding window, for the layers to share
        self.next_layer: int

    def feed(self, rollouts: Sequence[Rollout]) -> Tensor:
        """Runs the tokens that are new since the last call, and returns each rollout's last hidden state."""
        self._admit(rollouts)
        new_ids = [rollout.after(self.lengths[rollout]) for rollout in rollouts]
        ids = _on_device(list(itertools.chain(*new_ids)), self.model)
        return self._run(rollouts, ids, list(map(len, new_ids)))

    def feed_ahead(self, rollouts: Sequence[Rollout], ids: Tensor) -> Tensor:
        """Runs one token of each rollout that the host has not yet seen. Call `rewind` once it has."""
        for rollout in rollouts:  # one that has run past its limit is over, and must only stay inside its slot
            self.lengths[rollout] = min(self.lengths[rollout], len(rollout.prompt) + rollout.limit - 1)
        return self._run(rollouts, ids, [1] * len(rollouts))

    def rewind(self, rollout: Rollout) -> None:
        """Forgets what was fed ahead of the rollout's last token."""
        self.lengths[rollout] = len(rollout.prompt) + len(rollout.tokens) - 1

    def fork(self, first: Rollout, others: Sequence[Rollout]) -> None:
        """Copies what is cached for `first` to the others, which share its prompt."""
        self._admit(others)
        first_slot = self.slots[first]
        other_slots = _on_device([self.slots[rollout] for rollout in others], self.model)
        length = self.lengths[first]
        for tensor in itertools.chain.from_iterable(self.layers):
            tensor[other_slots, :, :length] = tensor[first_slot, :, :length].clone()
        for rollout in others:
            self.lengths[rollout] = length

    def release(self, rollout: Rollout) -> None:
        """Frees the slot of a rollout that is over."""
        del self.slots[rollout], self.lengths[rollout]

    def _admit(self, rollouts: Sequence[Rollout]) -> None:
        """Gives the first free slots to those that have none."""
        taken = set(self.slots.values())
        free = (slot for slot in range(self.slot_count) if slot not in taken)
        for rollout in rollouts:
            if rollout not in self.slots:
                self.slots[rollout] = next(free)
                self.lengths[rollout] = 0

    def _run(self, rollouts: Sequence[Rollout], ids: Tensor, counts: list[int]) -> Tensor:
        """Runs `ids`, of which each rollout has its count, and returns each rollout's last hidden state."""
        if len(ids) == len(rollouts):  # decoding attends in the first slots, all at once
            self._move_to_first_slots(rollouts)
        starts = [0, *itertools.accumulate(counts)]
        self.running_slots = []
        self.query_lengths = []
        self.key_lengths = []
        tokens = []  # in the order of the slots: each one's index in `ids`, its slot and its position
        last_tokens = [0] * len(rollouts)
        for number in sorted(range(len(rollouts)), key=lambda number: self.slots[rollouts[number]]):
            rollout, count = rollouts[number], counts[number]
            slot, cached = self.slots[rollout], self.lengths[rollout]
            for offset in range(count):
                tokens.append((starts[number] + offset, slot, cached + offset))
            last_tokens[number] = len(tokens) - 1
            self.lengths[rollout] = cached + count
            self.running_slots.append(slot)
            self.query_lengths.append(count)
            self.key_lengths.append(cached + count)
        order, self.token_slots, self.positions = _on_device(tokens, self.model).T
        self.masks = {}
        self.next_layer = 0

        states = self.model.run(ids[order][None], position_ids=self.positions[None], layout=self)[0][0]
        return states[_on_device(last_tokens, self.model)]

    def _move_to_first_slots(self, rollouts: Sequence[Rollout]) -> None:
        """Swaps slots with those that are free or idle, so that these rollouts fill the first slots."""
        count = len(rollouts)
        behind = [self.slots[rollout] for rollout in rollouts if self.slots[rollout] >= count]
        if not behind:
            return
        gaps = sorted(set(range(count)) - {self.slots[rollout] for rollout in rollouts})
        moves = dict(zip(behind + gaps, gaps + behind, strict=True))
        moving = [rollout for rollout, slot in self.slots.items() if slot in moves]

        old_slots = [self.slots[rollout] for rollout in moving]
        new_slots = [moves[slot] for slot in old_slots]
        old_index, new_index = _on_device([old_slots, new_slots], self.model)
        longest = max(self.lengths[rollout] for rollout in moving)
        for tensor in itertools.chain.from_iterable(self.layers):
            tensor[new_index, :, :longest] = tensor[old_index, :, :longest]
        self.slots.update(zip(moving, new_slots, strict=True))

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
        return like.new_zeros(self.slot_count, kv_heads, self.capacity, head_dim)

    def _prefill(self, q: Tensor, keys: Tensor, values: Tensor, options: Options) -> Tensor:
        """Attends slot by slot, for when some have several new tokens: a prompt, or tool results."""
        outputs = []
        for slot, length, queries in zip(
            self.running_slots, self.key_lengths, q.split(self.query_lengths), strict=True
        ):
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

    `argument` is the name under which the model takes its cache. With None, each token rereads the whole text. Such a
    cache grows by itself, so there are no `slots` to set aside.
    """

    def __init__(
        self, model: Model, rollouts: Sequence[Rollout], argument: str | None, slots: int | None = None
    ) -> None:
        self.model = model
        self.argument = argument
        self.takes_positions = "position_ids" in _arguments_of(model)
        self.caches: dict[Rollout, tuple[Any, int]] = dict.fromkeys(rollouts, (None, 0))  # each with its length

    def feed(self, rollouts: Sequence[Rollout]) -> Tensor:
        """Runs the tokens that are new since the last call, and returns each rollout's last hidden state."""
        return torch.stack([self._feed_one(rollout) for rollout in rollouts])

    @known_to_be_unpacked()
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

    def release(self, rollout: Rollout) -> None:
        """Frees the cache of a rollout that is over."""
        del self.caches[rollout]


Cache = SlotCache | OwnCaches
OpenCache = Callable[..., Cache]  # takes the rollouts, and `slots` by keyword


def choose_cache(model: Model) -> OpenCache:
    """Returns the fastest kind of cache that gives the model's own results, and sets the model on the path for it."""
    if model.path.packs:
        slots = partial(SlotCache, model)
        fault = _find_fault(model, slots)
        if not fault:
            return slots
        log.warning(f"Completions are sampled one at a time, which is slower: with a batched cache, {fault}.")
        model.use(replace(model.path, packs=False))

    accepted = _arguments_of(model)
    argument = next((name for name in _CACHE_ARGUMENTS if name in accepted), None)
    own = partial(OwnCaches, model, argument=argument)
    fault = _find_fault(model, own) if argument else "it takes none that isotrain knows"
    if not fault:
        return own
    log.warning(f"Sampling rereads the whole text for each token, since the model's cache is of no use: {fault}.")
    return partial(OwnCaches, model, argument=None)


def _find_fault(model: Model, open_cache: OpenCache) -> str | None:
    """Decodes two texts side by side with a cache, and compares each with a plain pass under the model's attention."""
    texts = np.random.default_rng(0).integers(vocab_size(model.lm.config), size=(2, _CHECK_TEXT_LENGTH))
    path = model.path
    model.use(replace(path, packs=False))
    with known_to_be_unpacked():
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
    return inspect.signature(model.body.forward).parameters
