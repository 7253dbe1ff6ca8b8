"""The engine that needs only torch: each rank samples alone, from a whole copy of the policy's weights."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isotrain.configs.aliases import renamed_argument
from isotrain.configs.schema import RLConfig
from isotrain.modeling.hf_config import HFConfig, vocab_size
from isotrain.modeling.linear import prepacked
from isotrain.modeling.meta_model import assign, tied_names
from isotrain.modeling.model import Model, build_model
from isotrain.parallel.casting import uncast_parameters
from isotrain.parallel.mesh import Mesh
from isotrain.parallel.sharding import reshard
from isotrain.parallel.tensors import full_tensor
from isotrain.parallel.world import upload
from isotrain.training.rl.cache import OpenCache, choose_cache
from isotrain.training.rl.rollout import Respond, Rollout, Token


class Sampler:
    """Samples from a twin of the policy that has no sharding, recomputation or compilation.

    The twin holds weights only while it samples.
    """

    @renamed_argument("architecture", "hf_config")
    def __init__(
        self, config: RLConfig, hf_config: HFConfig, policy: Model, mesh: Mesh, stop_ids: Collection[int]
    ) -> None:
        self.options, self.policy, self.stop_ids = config.rl, policy, stop_ids
        self.model = build_model(config, hf_config, mesh, vocab_size(policy.lm.config)).eval()
        self.open_cache: OpenCache | None = None
        self.groups_at_once = self.options.groups_at_once

    @torch.no_grad()
    def sample(self, groups: Sequence[Sequence[Rollout]], respond: Respond) -> None:
        with self.gathered():
            if self.open_cache is None:  # only now are the policy's path and weights sure to be there
                self.model.use(self.policy.path)
                self.open_cache = choose_cache(self.model)
            with prepacked(self.model):
                for start in range(0, len(groups), self.groups_at_once):
                    self._sample(groups[start : start + self.groups_at_once], respond, self.open_cache)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Gives the twin the policy's full weights for the time being."""
        twin, policy = self.model.lm, self.policy.lm
        meta_parameters = dict(twin.named_parameters(remove_duplicate=False))
        ties = tied_names(twin)
        uncast = uncast_parameters(twin)
        reshard(self.policy)
        for name, parameter in meta_parameters.items():
            if name in ties:
                assign(twin, name, twin.get_parameter(ties[name]))
            else:
                dtype = parameter.dtype if parameter in uncast else self.model.dtype
                weight = full_tensor(policy.get_parameter(name).to(dtype)).to(self.model.device)
                assign(twin, name, nn.Parameter(weight, requires_grad=False))
        for name, _ in list(twin.named_buffers(remove_duplicate=False)):
            assign(twin, name, policy.get_buffer(name))
        yield
        for name, parameter in meta_parameters.items():
            assign(twin, name, parameter)

    def _sample(self, groups: Sequence[Sequence[Rollout]], respond: Respond, open_cache: OpenCache) -> None:
        in_turn = list(itertools.chain(*groups))  # those that have this turn
        running = in_turn  # those of them that haven't ended it yet
        generators = {rollout: np.random.default_rng(rollout.seed) for rollout in in_turn}

        # Each prompt is computed once, for the first of its group.
        cache = open_cache(in_turn)
        states = cache.feed([group[0] for group in groups]).repeat_interleave(len(groups[0]), 0)
        for first, *others in groups:
            cache.fork(first, others)

        while True:
            tokens = self._choose(states, [generators[rollout] for rollout in running])
            for rollout, token in zip(running, tokens, strict=True):
                rollout.tokens.append(token)
            running = [rollout for rollout in running if rollout.room and rollout.tokens[-1].id not in self.stop_ids]
            if not running:
                in_turn = respond(in_turn)
                running = in_turn
            if not running:
                return
            states = cache.feed(running)

    def _choose(self, states: Tensor, generators: Sequence[np.random.Generator]) -> list[Token]:
        logprobs = torch.log_softmax(self.model.logits(states, self.options.scoring_temperature), -1)
        probabilities = logprobs.exp()
        ids = draw(probabilities, generators) if self.options.temperature else logprobs.argmax(-1)
        chosen_logprobs = logprobs.gather(1, ids[:, None])[:, 0]
        entropies = -torch.linalg.vecdot(probabilities, logprobs)
        return list(map(Token, ids.tolist(), chosen_logprobs.tolist(), entropies.tolist()))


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
