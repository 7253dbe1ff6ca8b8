"""The engine that needs only torch: each rank samples alone, from a whole copy of the policy's weights.

Models that can be packed share one batched KV cache, and the others use caches of their own kind.
"""

import copy
import inspect
import itertools
import logging
import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isotrain.common.errors import reason
from isotrain.configs.options.tasks import RLConfig
from isotrain.configs.schema import require
from isotrain.modeling.attention import Options, causal, masked_attention
from isotrain.modeling.edges.build import build_model
from isotrain.modeling.edges.hf_config import HFConfig, vocab_size
from isotrain.modeling.edges.meta_model import assign, tied_names
from isotrain.modeling.edges.probe import agree
from isotrain.modeling.model import Model
from isotrain.modeling.options.onednn import prepacked
from isotrain.modeling.options.padded import known_to_be_unpacked
from isotrain.parallel.edges.process import is_machine_fault
from isotrain.parallel.edges.tensors import full_tensor, uncast_parameters
from isotrain.parallel.mesh import Mesh
from isotrain.parallel.sharding import reshard
from isotrain.parallel.world import upload
from isotrain.training.rl.rollout import Respond, Rollout, Token

log = logging.getLogger(__name__)

# How many tokens of each rollout are sampled before the host reads them. A read makes a GPU wait, so there it pays to
# compute a few tokens past a turn's end, and throw them away. On a CPU a read is free.
TOKENS_AT_ONCE = {"cpu": 1, "cuda": 16}
_MAX_KEPT_SHARE = 0.1  # of a GPU's memory; up to this, the sampler's weights stay in place during the update
_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")
_CHECK_PROMPT_LENGTH, _CHECK_TEXT_LENGTH = 7, 12  # of the random texts on which a cache is checked

Generators = dict[Rollout, np.random.Generator]
OpenCache = Callable[..., "SlotCache | OwnCaches"]  # takes the rollouts, and optionally a number of slots


class Sampler:
    """Samples from a twin of the policy that has no sharding, recomputation or compilation."""

    def __init__(
        self, config: RLConfig, hf_config: HFConfig, policy: Model, mesh: Mesh, stop_ids: Collection[int]
    ) -> None:
        require(config.rl.engine == "torch", f"rl.engine is {config.rl.engine}, but this script samples with torch.")
        self.options, self.policy, self.stop_ids = config.rl, policy, stop_ids
        self.model = build_model(config, hf_config, mesh, vocab_size(policy.lm.config)).eval()
        self.open_cache: OpenCache | None = None
        self.slots = self.options.groups_at_once * self.options.num_generations
        self.meta_parameters = dict(self.model.lm.named_parameters(remove_duplicate=False))
        size = sum(parameter.numel() for parameter in self.model.parameters()) * self.model.dtype.itemsize
        self.keeps_weights = size <= _MAX_KEPT_SHARE * mesh.world.device_memory

    @torch.no_grad()
    def sample(self, groups: Sequence[Sequence[Rollout]], respond: Respond) -> None:
        # Under `train.bitwise` no slot is refilled, since neighbours change rounding, and differ with the ranks.
        batches = defaultdict(list)
        for group, earlier in zip(groups, itertools.accumulate(map(len, groups), initial=0), strict=False):
            batches[earlier // self.slots if self.policy.is_bitwise else 0].append(group)
        with self.gathered():
            if self.open_cache is None:  # only now are the policy's path and weights sure to be there
                self.model.use(self.policy.path)
                self.open_cache = choose_cache(self.model)
            with prepacked(self.model):
                for batch in batches.values():
                    self._sample(batch, respond, self.open_cache)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Gives the twin the policy's current weights. Unless they are large, it keeps them, at the same addresses."""
        twin, policy = self.model.lm, self.policy.lm
        ties, uncast = tied_names(twin), uncast_parameters(twin)
        reshard(self.policy)
        for name, held in list(twin.named_parameters(remove_duplicate=False)):
            source = policy.get_parameter(name)
            dtype = held.dtype if held in uncast else self.model.dtype
            if name in ties:
                assign(twin, name, twin.get_parameter(ties[name]))
            elif held is self.meta_parameters[name]:
                weight = full_tensor(source.to(dtype)).to(self.model.device)
                assign(twin, name, nn.Parameter(weight, requires_grad=False))
            elif source.requires_grad:
                held.copy_(full_tensor(source.to(dtype)))
        for name, _ in list(twin.named_buffers(remove_duplicate=False)):
            assign(twin, name, policy.get_buffer(name))
        yield
        if not self.keeps_weights:
            for name, parameter in self.meta_parameters.items():
                assign(twin, name, parameter)

    def _sample(self, groups: Sequence[Sequence[Rollout]], respond: Respond, open_cache: OpenCache) -> None:
        """Runs the groups through a fixed number of slots. A group starts as soon as enough of them are free."""
        rollouts = list(itertools.chain(*groups))
        places = {rollout: place for place, rollout in enumerate(rollouts)}
        generators = {rollout: np.random.default_rng(rollout.seed) for rollout in rollouts}
        free = min(len(rollouts), max(self.slots, *map(len, groups)))
        cache = open_cache(rollouts, free)
        waiting = deque(groups)
        running: list[Rollout] = []
        ended: list[Rollout] = []  # those that have ended a turn, and may yet get another

        while waiting or running or ended:
            continuing = []
            are_enough = len(ended) >= len(running) or not self.options.has_tools  # slow tools should overlap
            if ended and (not running or (waiting and are_enough)):
                continuing = respond(sorted(ended, key=places.__getitem__))
                for rollout in set(ended) - set(continuing):
                    cache.release(rollout)
                    free += 1
                ended = []
            starting = []
            while waiting and len(waiting[0]) <= free:
                free -= len(waiting[0])
                starting.append(waiting.popleft())

            states = [cache.feed(part) for part in (running, continuing) if part]
            if starting:  # a group's prompt is computed once
                for group, state in zip(starting, cache.feed([group[0] for group in starting]), strict=True):
                    cache.fork(group[0], group[1:])
                    states.append(state.expand(len(group), -1))
            running += itertools.chain(continuing, *starting)
            if running:
                self._extend(cache, running, torch.cat(states), generators)
                ended += filter(self._has_ended, running)
                running = list(itertools.filterfalse(self._has_ended, running))

    def _has_ended(self, rollout: Rollout) -> bool:
        return not rollout.room or rollout.tokens[-1].id in self.stop_ids

    def _extend(
        self, cache: "SlotCache | OwnCaches", rollouts: list[Rollout], states: Tensor, generators: Generators
    ) -> None:
        """Samples some tokens of each rollout on the device, then reads them at once, and keeps those of the turn."""
        own_generators = [generators[rollout] for rollout in rollouts]
        ids, choices = self._choose(states, own_generators)
        steps = [choices]
        random_states = []  # as they were before each further token
        if isinstance(cache, SlotCache):  # a model's own cache can't be rewound
            count = min(TOKENS_AT_ONCE[self.model.device.type], max(rollout.room for rollout in rollouts))
            for _ in range(count - 1):
                random_states.append([generator.bit_generator.state for generator in own_generators])
                ids, choices = self._choose(cache.feed_ahead(rollouts, ids), own_generators)
                steps.append(choices)

        for row, (rollout, tokens) in enumerate(zip(rollouts, torch.stack(steps, dim=1).tolist(), strict=True)):
            for step, (token_id, logprob, entropy) in enumerate(tokens):
                if step and self._has_ended(rollout):  # the next turn goes on as if nothing had been sampled ahead
                    cache.lengths[rollout] = len(rollout.prompt) + len(rollout.tokens) - 1
                    generators[rollout].bit_generator.state = random_states[step - 1][row]
                    break
                rollout.tokens.append(Token(int(token_id), logprob, entropy))

    def _choose(self, states: Tensor, generators: Sequence[np.random.Generator]) -> tuple[Tensor, Tensor]:
        """Returns a token for each state [n], and beside its id its log-probability and the entropy [n, 3]."""
        logprobs = torch.log_softmax(self.model.logits(states, self.options.scoring_temperature), -1)
        probabilities = logprobs.exp()
        ids = draw(probabilities, generators) if self.options.temperature else logprobs.argmax(-1)
        chosen_logprobs = logprobs.gather(1, ids[:, None])[:, 0]
        entropies = -torch.linalg.vecdot(probabilities, logprobs)
        return ids, torch.stack([ids.float(), chosen_logprobs, entropies], dim=1)  # fp32 holds any id exactly


def draw(probabilities: Tensor, generators: Sequence[np.random.Generator]) -> Tensor:
    """Draws one index for each row of [n, V], with that row's own generator.

    The winner of a race of exponentials almost never changes with rounding, where a search of the running sum often
    would. Racing blocks of the vocabulary, and then the winner's members, takes 2 sqrt(V) numbers rather than V.
    """
    count, size = probabilities.shape
    side = math.isqrt(size - 1) + 1
    times = np.stack([generator.standard_exponential((2, side)) for generator in generators])
    uploaded = upload(torch.from_numpy(times).to(probabilities.dtype), probabilities.device)
    first, second = uploaded.clamp(min=1e-30).unbind(1)
    blocks = F.pad(probabilities, (0, side * side - size)).view(count, side, side)
    block = (blocks.sum(-1) / first).argmax(-1)
    return block * side + (blocks[torch.arange(count, device=block.device), block] / second).argmax(-1)


class SlotCache:
    """Holds keys and values in `slots` slots, which the rollouts take in turn. By default each has its own.

    It is also the attention layout of the forward pass, so each of the model's layers calls `attend` in turn.
    """

    def __init__(self, model: Model, rollouts: Sequence[Rollout], slots: int | None = None) -> None:
        self.model = model
        self.capacity = max(len(rollout.prompt) + rollout.limit for rollout in rollouts)
        self.slot_count = slots or len(rollouts)
        self.slots: dict[Rollout, int] = {}
        self.lengths = dict.fromkeys(rollouts, 0)  # how many tokens of each are cached
        self.layers: list[list[Tensor]] = []  # keys and values, each [slots, kv heads, capacity, D]

    def feed(self, rollouts: Sequence[Rollout]) -> Tensor:
        """Runs the tokens that are new since the last call, and returns each rollout's last hidden state."""
        self._admit(rollouts)
        new_ids = [rollout.after(self.lengths[rollout]) for rollout in rollouts]
        return self._run(rollouts, _on_device(list(itertools.chain(*new_ids)), self.model), list(map(len, new_ids)))

    def feed_ahead(self, rollouts: Sequence[Rollout], ids: Tensor) -> Tensor:
        """Runs one token of each rollout that the host has not yet seen. Lowering its length forgets that again."""
        for rollout in rollouts:  # one that has run past its limit is over, and must only stay inside its slot
            self.lengths[rollout] = min(self.lengths[rollout], len(rollout.prompt) + rollout.limit - 1)
        return self._run(rollouts, ids, [1] * len(rollouts))

    def fork(self, first: Rollout, others: Sequence[Rollout]) -> None:
        """Copies what is cached for `first` to the others, which share its prompt."""
        self._admit(others)
        other_slots, length = _on_device([self.slots[rollout] for rollout in others], self.model), self.lengths[first]
        for tensor in itertools.chain(*self.layers):
            tensor[other_slots, :, :length] = tensor[self.slots[first], :, :length].clone()
        self.lengths |= dict.fromkeys(others, length)

    def release(self, rollout: Rollout) -> None:
        del self.slots[rollout]

    def _admit(self, rollouts: Sequence[Rollout]) -> None:
        """Gives the first free slots to those that have none."""
        free = sorted(set(range(self.slot_count)) - set(self.slots.values()))
        self.slots.update(zip([rollout for rollout in rollouts if rollout not in self.slots], free, strict=False))

    def _run(self, rollouts: Sequence[Rollout], ids: Tensor, counts: list[int]) -> Tensor:
        """Runs `ids`, of which each rollout has its count, in the order of the slots."""
        if len(ids) == len(rollouts):  # decoding attends in the first slots, all at once
            self._move_to_first_slots(rollouts)
        tokens: list[tuple[int, int, int]] = []  # each one's slot, position, and index in `ids`
        self.running = []  # for each slot, its number, how many tokens are new, and how many it has in all
        for rollout, count in zip(rollouts, counts, strict=True):
            slot, cached, start = self.slots[rollout], self.lengths[rollout], len(tokens)
            tokens += [(slot, cached + offset, start + offset) for offset in range(count)]
            self.running.append((slot, count, cached + count))
            self.lengths[rollout] += count
        self.running.sort()
        tokens.sort()
        self.token_slots, self.positions, order = _on_device(tokens, self.model).T
        self.masks: dict[int | None, Tensor] = {}  # by sliding window, for the layers to share
        self.next_layer = 0

        states = self.model.run(ids[order][None], position_ids=self.positions[None], layout=self)[0][0]
        last_tokens = {slot: index for index, (slot, _, _) in enumerate(tokens)}
        return states[_on_device([last_tokens[self.slots[rollout]] for rollout in rollouts], self.model)]

    def _move_to_first_slots(self, rollouts: Sequence[Rollout]) -> None:
        """Swaps slots with those that are free or idle, so that these rollouts fill the first slots."""
        behind = [self.slots[rollout] for rollout in rollouts if self.slots[rollout] >= len(rollouts)]
        if not behind:
            return
        gaps = sorted(set(range(len(rollouts))) - {self.slots[rollout] for rollout in rollouts})
        swaps = dict(zip(behind + gaps, gaps + behind, strict=True))
        moves = {rollout: swaps[slot] for rollout, slot in self.slots.items() if slot in swaps}
        old, new = _on_device([[self.slots[rollout] for rollout in moves], list(moves.values())], self.model)
        longest = max(self.lengths[rollout] for rollout in moves)
        for tensor in itertools.chain(*self.layers):
            tensor[new, :, :longest] = tensor[old, :, :longest]
        self.slots |= moves

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        """Stores a layer's new keys and values, each [tokens, kv heads, D], and attends within each slot."""
        if self.next_layer == len(self.layers):  # only the first pass shows each layer's shapes
            self.layers.append([x.new_zeros(self.slot_count, x.shape[1], self.capacity, x.shape[2]) for x in (k, v)])
        keys, values = self.layers[self.next_layer]
        self.next_layer += 1
        keys[self.token_slots, :, self.positions] = k
        values[self.token_slots, :, self.positions] = v
        if len(q) == len(self.running):
            return self._decode(q, keys, values, options)

        outputs = []  # slot by slot, since some have several new tokens: a prompt, or tool results
        for (slot, _, length), queries in zip(self.running, q.split([new for _, new, _ in self.running]), strict=True):
            slot_keys, slot_values = keys[slot, :, :length].transpose(0, 1), values[slot, :, :length].transpose(0, 1)
            outputs.append(causal(queries, slot_keys, slot_values, options))
        return torch.cat(outputs)

    def _decode(self, q: Tensor, keys: Tensor, values: Tensor, options: Options) -> Tensor:
        """Attends in all slots at once, for when each has one new token."""
        if options.window not in self.masks:
            longest = max(length for _, _, length in self.running)
            distance = self.positions[:, None, None, None] - torch.arange(longest, device=q.device)
            self.masks[options.window] = (distance >= 0) & (distance < (options.window or longest))
        mask = self.masks[options.window]
        # The heads that share a KV head go in as its queries, so that the cache is read once and never copied. With
        # sinks they stay apart, since each head has its own.
        queries = q.unflatten(1, (keys.shape[1], -1)) if options.sinks is None else q[:, :, None]
        keys, values = keys[: len(q), :, : mask.shape[-1]], values[: len(q), :, : mask.shape[-1]]
        return masked_attention(queries, keys, values, mask, options).flatten(1, 2)


class OwnCaches:
    """Has `SlotCache`'s methods, and a cache of the model's own kind for each rollout, which needs no `slots`.

    `argument` is the name under which the model takes its cache. With None, each token rereads the whole text.
    """

    def __init__(self, model: Model, argument: str | None, rollouts: Sequence[Rollout], slots: int = 0) -> None:
        self.model, self.argument = model, argument
        self.takes_positions = "position_ids" in _arguments_of(model)
        self.caches: dict[Rollout, Any] = dict.fromkeys(rollouts)
        self.lengths = dict.fromkeys(rollouts, 0)

    def feed(self, rollouts: Sequence[Rollout]) -> Tensor:
        return torch.stack([self._feed_one(rollout) for rollout in rollouts])

    @known_to_be_unpacked()
    def _feed_one(self, rollout: Rollout) -> Tensor:
        ids = _on_device([rollout.after(self.lengths[rollout])], self.model)
        if self.argument is None:
            return self.model.run(ids)[0][0, -1]
        # Recurrent layers go on from their state only when they are given a single token.
        for piece in [ids] if self.caches[rollout] is None else ids.split(1, dim=1):
            start = self.lengths[rollout]
            self.lengths[rollout] += piece.shape[1]
            arguments = {self.argument: self.caches[rollout]}
            if self.takes_positions:
                arguments["position_ids"] = torch.arange(start, self.lengths[rollout], device=ids.device)[None]
            states, output = self.model.run(piece, use_cache=True, **arguments)
            self.caches[rollout] = getattr(output, self.argument)
        return states[0, -1]

    def fork(self, first: Rollout, others: Sequence[Rollout]) -> None:
        for rollout in others:
            self.caches[rollout], self.lengths[rollout] = copy.deepcopy(self.caches[first]), self.lengths[first]

    def release(self, rollout: Rollout) -> None:
        del self.caches[rollout]


def choose_cache(model: Model) -> OpenCache:
    """Returns the fastest kind of cache that gives the model's own results, and sets the model on the path for it."""
    if model.path.packs:
        fault = "recurrent layers keep no state" if model.path.mixers else _find_fault(model, partial(SlotCache, model))
        if not fault:
            return partial(SlotCache, model)
        log.warning(f"Completions are sampled one at a time, which is slower: with a batched cache, {fault}.")
        model.use(replace(model.path, packs=False))

    argument = next((name for name in _CACHE_ARGUMENTS if name in _arguments_of(model)), None)
    fault = _find_fault(model, partial(OwnCaches, model, argument)) if argument else "it takes none that isotrain knows"
    if fault:
        log.warning(f"Sampling rereads the whole text for each token, since the model's cache is of no use: {fault}.")
    return partial(OwnCaches, model, None if fault else argument)


def _find_fault(model: Model, open_cache: OpenCache) -> str | None:
    """Decodes two texts side by side with a cache, and compares each with a plain pass under the model's attention."""
    texts = np.random.default_rng(0).integers(vocab_size(model.lm.config), size=(2, _CHECK_TEXT_LENGTH))
    path = model.path
    model.use(replace(path, packs=False))
    with known_to_be_unpacked():
        expected = [model.run(_on_device([text], model))[0][0, _CHECK_PROMPT_LENGTH - 1 :] for text in texts.tolist()]
    model.use(path)
    rollouts = [Rollout(text[:_CHECK_PROMPT_LENGTH], limit=len(text), seed=0) for text in texts]
    try:
        cache = open_cache(rollouts)
        states = [cache.feed(rollouts)]
        for next_ids in texts[:, _CHECK_PROMPT_LENGTH:].T.tolist():
            for rollout, token_id in zip(rollouts, next_ids, strict=True):
                rollout.tokens.append(Token(token_id))
            states.append(cache.feed(rollouts))
    except Exception as error:  # a model's own code can raise anything
        if is_machine_fault(error):
            raise
        return f"decoding fails ({reason(error)})"
    is_right = all(map(partial(agree, model), torch.stack(states, dim=1), expected))
    return None if is_right else "decoding gives other results than a plain pass"


def _on_device(indices: Sequence[Any], model: Model) -> Tensor:
    return upload(torch.tensor(indices, dtype=torch.int64), model.device)


def _arguments_of(model: Model) -> Collection[str]:
    return inspect.signature(model.body.forward).parameters
