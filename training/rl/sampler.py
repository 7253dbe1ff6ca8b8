"""The engine that needs only torch: each rank samples alone, from a whole copy of the policy's weights."""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isotrain.configs.options.tasks import RLConfig
from isotrain.configs.schema import require
from isotrain.modeling.edges.build import build_model
from isotrain.modeling.edges.hf_config import HFConfig, vocab_size
from isotrain.modeling.edges.meta_model import assign, tied_names
from isotrain.modeling.model import Model
from isotrain.modeling.options.onednn import prepacked
from isotrain.parallel.edges.tensors import full_tensor, uncast_parameters
from isotrain.parallel.mesh import Mesh
from isotrain.parallel.sharding import reshard
from isotrain.parallel.world import upload
from isotrain.training.rl.cache import Cache, OpenCache, SlotCache, choose_cache
from isotrain.training.rl.rollout import Respond, Rollout, Token

# How many tokens of each rollout are sampled before the host reads them. A read makes a GPU wait, so there it pays to
# compute a few tokens past a turn's end, and throw them away. On a CPU a read is free.
TOKENS_AT_ONCE = {"cpu": 1, "cuda": 16}
_MAX_KEPT_SHARE = 0.1  # of a GPU's memory; up to this, the sampler's weights stay in place during the update

Generators = dict[Rollout, np.random.Generator]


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
        with self.gathered():
            if self.open_cache is None:  # only now are the policy's path and weights sure to be there
                self.model.use(self.policy.path)
                self.open_cache = choose_cache(self.model)
            with prepacked(self.model):
                for batch in self._batches(groups):
                    self._sample(batch, respond, self.open_cache)

    def _batches(self, groups: Sequence[Sequence[Rollout]]) -> list[list[Sequence[Rollout]]]:
        """Under `train.bitwise` no slot is refilled, since neighbours change rounding, and differ with the ranks."""
        batches: dict[int, list[Sequence[Rollout]]] = defaultdict(list)
        earlier_rollouts = 0
        for group in groups:
            number = earlier_rollouts // self.slots if self.policy.is_bitwise else 0
            batches[number].append(group)
            earlier_rollouts += len(group)
        return list(batches.values())

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Gives the twin the policy's current weights. Unless they are large, it keeps them, at the same addresses."""
        twin, policy = self.model.lm, self.policy.lm
        ties = tied_names(twin)
        uncast = uncast_parameters(twin)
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
        cache = open_cache(rollouts, slots=free)
        waiting = deque(groups)
        running: list[Rollout] = []
        ended: list[Rollout] = []  # those that have ended a turn, and may yet get another

        while waiting or running or ended:
            continuing = []
            if ended and self._is_time_to_respond(len(running), len(ended), bool(waiting)):
                ended.sort(key=places.__getitem__)
                continuing = respond(ended)
                for rollout in set(ended) - set(continuing):
                    cache.release(rollout)
                    free += 1
                ended = []
            starting = []
            while waiting and len(waiting[0]) <= free:
                free -= len(waiting[0])
                starting.append(waiting.popleft())

            states = [cache.feed(part) for part in (running, continuing) if part]
            if starting:
                states.append(self._start(cache, starting))
            running += itertools.chain(continuing, *starting)
            if running:
                self._extend(cache, running, torch.cat(states), generators)
                ended += filter(self._has_ended, running)
                running = list(itertools.filterfalse(self._has_ended, running))

    def _is_time_to_respond(self, running: int, ended: int, groups_wait: bool) -> bool:
        """Says whether to answer the turns that have ended. Tools may be slow, so their calls are run many at once."""
        if not running:
            return True
        if self.options.has_tools:
            return groups_wait and ended >= running
        return groups_wait

    def _has_ended(self, rollout: Rollout) -> bool:
        return not rollout.room or rollout.tokens[-1].id in self.stop_ids

    def _start(self, cache: Cache, groups: Sequence[Sequence[Rollout]]) -> Tensor:
        """Computes each group's prompt once, and returns its last hidden state for each of the group's rollouts."""
        states = cache.feed([group[0] for group in groups])
        for first, *others in groups:
            cache.fork(first, others)
        return torch.cat([state.expand(len(group), -1) for state, group in zip(states, groups, strict=True)])

    def _extend(self, cache: Cache, rollouts: list[Rollout], states: Tensor, generators: Generators) -> None:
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

        by_rollout = torch.stack(steps, dim=1).tolist()
        for row, (rollout, tokens) in enumerate(zip(rollouts, by_rollout, strict=True)):
            for step, (token_id, logprob, entropy) in enumerate(tokens):
                if step and self._has_ended(rollout):  # the next turn goes on as if nothing had been sampled ahead
                    assert isinstance(cache, SlotCache)
                    cache.rewind(rollout)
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
