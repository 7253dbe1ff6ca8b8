"""The engine that needs only torch: each rank samples alone, from a whole copy of the policy's weights."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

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
from isotrain.parallel.mesh import Mesh
from isotrain.parallel.sharding import full_tensor, reshard
from isotrain.parallel.world import upload
from isotrain.training.rl.cache import OwnCaches, SlotCache, find_cache_argument
from isotrain.training.rl.rollout import Respond, Rollout, Token


class Sampler:
    """It runs a twin of the policy with no sharding, recomputation or compilation, which has weights only meanwhile."""

    @renamed_argument("architecture", "hf_config")
    def __init__(
        self, config: RLConfig, hf_config: HFConfig, policy: Model, mesh: Mesh, stop_ids: Collection[int]
    ) -> None:
        self.options, self.policy, self.stop_ids = config.rl, policy, stop_ids
        self.model = build_model(config, hf_config, mesh, vocab_size(policy.lm.config)).eval()
        self.model.follow(policy)
        self.open_cache: Callable[[Sequence[Rollout]], SlotCache | OwnCaches] = partial(SlotCache, self.model)
        if not self.model.packs:
            with torch.no_grad(), self._gathered():
                self.open_cache = partial(OwnCaches, self.model, argument=find_cache_argument(self.model))

    @torch.no_grad()
    def sample(self, groups: Sequence[Sequence[Rollout]], respond: Respond) -> None:
        together = max(1, self.options.sampling_batch_size // self.options.num_generations)
        with self._gathered(), prepacked(self.model):
            for at in range(0, len(groups), together):
                self._sample(groups[at : at + together], respond)

    @contextmanager
    def _gathered(self) -> Iterator[None]:
        twin, lm = self.model.lm, self.policy.lm
        empty, ties = dict(twin.named_parameters(remove_duplicate=False)), tied_names(twin)
        reshard(self.policy)
        for name in empty:
            if name in ties:
                assign(twin, name, twin.get_parameter(ties[name]))
            else:
                weight = full_tensor(lm.get_parameter(name).to(self.model.dtype)).to(self.model.device)
                assign(twin, name, nn.Parameter(weight, requires_grad=False))
        for name, _ in list(twin.named_buffers(remove_duplicate=False)):
            assign(twin, name, lm.get_buffer(name))
        yield
        for name, parameter in empty.items():
            assign(twin, name, parameter)

    def _sample(self, groups: Sequence[Sequence[Rollout]], respond: Respond) -> None:
        in_turn = running = [rollout for group in groups for rollout in group]
        generators = {rollout: np.random.default_rng(rollout.seed) for rollout in running}
        cache = self.open_cache(running)
        states = cache.feed([group[0] for group in groups]).repeat_interleave(len(groups[0]), 0)
        for first, *others in groups:
            cache.fork(first, others)
        while True:
            for rollout, token in zip(running, self._choose(states, [generators[x] for x in running]), strict=True):
                rollout.tokens.append(token)
            running = [x for x in running if x.room and x.tokens[-1].id not in self.stop_ids]
            if not running:
                in_turn = running = respond(in_turn)
            if not running:
                return
            states = cache.feed(running)

    def _choose(self, states: Tensor, generators: Sequence[np.random.Generator]) -> list[Token]:
        logprobs = torch.log_softmax(self.model.logits(states, self.options.scoring_temperature), -1)
        probabilities = logprobs.exp()
        ids = draw(probabilities, generators) if self.options.temperature else logprobs.argmax(-1)
        chosen, entropies = logprobs.gather(1, ids[:, None])[:, 0], -torch.linalg.vecdot(probabilities, logprobs)
        return list(map(Token, ids.tolist(), chosen.tolist(), entropies.tolist()))


def draw(probabilities: Tensor, generators: Sequence[np.random.Generator]) -> Tensor:
    """One index for each row of [n, V], with that row's own generator.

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
