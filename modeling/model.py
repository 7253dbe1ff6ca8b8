"""The model that training sees. It takes a batch and returns numbers for its targets, never logits."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import masking_utils

from isotrain.configs.aliases import renamed_argument
from isotrain.configs.errors import UserError
from isotrain.configs.schema import Config, ModelConfig
from isotrain.data.batch import Batch
from isotrain.modeling.attention import Segments, has_flash
from isotrain.modeling.experts import Balance, balance, balance_coefficient
from isotrain.modeling.head import CHUNK_TARGETS, Head, Score, Transform, score_logits
from isotrain.modeling.hf_config import HFConfig, check_length, layer_values, vocab_size
from isotrain.modeling.lora import add_lora
from isotrain.modeling.meta_model import HFModel, build_meta_model, find_blocks, tied_names
from isotrain.modeling.norms import fuse_norms
from isotrain.parallel.mesh import Mesh
from isotrain.parallel.numerics import compute_dtype
from isotrain.parallel.sequence import sum_parts
from isotrain.parallel.world import upload

T = TypeVar("T")


class Model(nn.Module):
    """The root of sharding. `lm` is the plain transformers model, and its names are the ones that are saved."""

    def __init__(self, lm: HFModel, mesh: Mesh, dtype: torch.dtype, flash: bool, shares_prompts: bool = False) -> None:
        super().__init__()
        self.lm: HFModel = lm
        self.blocks = find_blocks(lm)
        self.world, self.device, self.dtype, self.group = mesh.world, mesh.world.device, dtype, mesh.sequence_group
        self.shares_prompts = shares_prompts  # whether its batches have prompts with children
        self.transform = Transform.of(lm.config)
        self.balance_coefficient = balance_coefficient(lm.config)
        self.score: Score = score_logits
        self.chunk_targets = CHUNK_TARGETS[self.device.type]
        # The start-up probe turns these off for a model that they would get wrong.
        self.packs = True  # segments share a forward pass, through our attention function
        self.pads = True  # failing that, samples share one as the rows of a padded batch
        self.chunks_head = True
        self.flash = flash
        self.mixed_matmul = self.device.type == "cuda" and dtype == torch.bfloat16

    @property
    def outer_layers(self) -> list[nn.Module]:
        """The embedding and then the head, which can be sharded apart from the root unless weights are tied."""
        if tied_names(self.lm):
            return []
        layers = [self.lm.get_input_embeddings(), self.lm.get_output_embeddings()]
        return [layer for layer in layers if layer is not None]

    def follow(self, other: "Model") -> None:
        """Take the path that the probe chose for another model of this architecture."""
        self.packs, self.chunks_head = other.packs, other.chunks_head
        self.lm.set_attn_implementation(other.lm.config._attn_implementation)
        fuse_norms(self.lm)

    def forward(self, compute: Callable[[], T]) -> T:
        """FSDP gathers the root's parameters around this call, so all that uses them goes through it."""
        return compute()

    def loss_sum(self, batch: Batch) -> tuple[Tensor, Balance | None]:
        """Cross-entropy summed over the targets, and for a mixture of experts its balancing loss."""

        def compute() -> tuple[Tensor, Balance | None]:
            states, routers = self.states(batch)
            states, mine = self._select(states, batch.sources)
            targets = self._move(batch.targets[mine])
            if self.chunks_head:
                loss = self._as_head(lambda states: self.head().loss_sum(states, targets), states)
            else:
                loss = nn.functional.cross_entropy(states.float(), targets, reduction="sum")
            if not routers:
                return sum_parts(loss, self.group), None
            rows = self._slice(batch.rows)
            if not self.packs:
                ids, places = _side_by_side(batch)
                rows = torch.full((ids.numel(),), -1).scatter_(0, places, rows)
            top_k = self.lm.config.get_text_config().num_experts_per_tok
            return sum_parts(loss, self.group), balance(routers, self._move(rows), batch.row_count, top_k, self.group)

        result: tuple[Tensor, Balance | None] = self(compute)
        return result

    def logprobs(self, batch: Batch, temperature: float = 1.0) -> Tensor:
        """[N] each target's log-probability."""

        def compute() -> Tensor:
            states, mine = self._select(self.states(batch)[0], batch.sources)
            targets = self._move(batch.targets[mine])
            if self.chunks_head:
                values = self._as_head(lambda states: self.head(temperature).logprobs(states, targets), states)
            else:
                values = -nn.functional.cross_entropy(self.logits(states, temperature), targets, reduction="none")
            return self._assemble(values, mine, len(batch.targets))

        result: Tensor = self(compute)
        return result

    def scores(self, batch: Batch) -> Tensor:
        """[sequences] a reward model's score at each one's last token."""

        def compute() -> Tensor:
            states, mine = self._select(self.states(batch)[0], batch.ends)
            return self._assemble(self.lm.score(states).float().flatten().clone(), mine, len(batch.ends))

        result: Tensor = self(compute)
        return result

    def head(self, temperature: float = 1.0) -> Head:
        linear = self.lm.get_output_embeddings()
        transform = dataclasses.replace(self.transform, temperature=temperature)
        return Head(linear.weight, linear.bias, transform, self.chunk_targets, self.score, self.mixed_matmul)

    def _as_head(self, compute: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
        """Runs `compute` as the output layer's forward pass, since FSDP hooks that call if the layer is a unit."""
        linear = self.lm.get_output_embeddings()
        linear.forward = compute
        try:
            result: Tensor = linear(states)
        finally:
            del linear.forward
        return result

    def logits(self, states: Tensor, temperature: float) -> Tensor:
        """[n, V] in fp32, for sampling."""
        if not self.chunks_head:
            return states.float() / temperature
        return self.head(temperature).transform(self.lm.get_output_embeddings()(states)).float()

    def states(self, batch: Batch) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Gives this rank's last hidden states [T, H] (or logits, if the head can't be chunked), and router logits."""
        arguments: dict[str, Any] = {"output_router_logits": True} if self.balance_coefficient is not None else {}
        if self.packs:
            ids = self._slice(batch.input_ids)[None]
            arguments["position_ids"] = self._move(self._slice(batch.positions)[None])
            arguments["layout"] = Segments(batch.segments, self.device, self.flash, self.group, self.shares_prompts)
        else:
            ids, places = _side_by_side(batch)
        states, output = self.run(self._move(ids), **arguments)
        states = states.flatten(0, 1)
        if not self.packs:
            states = states.index_select(0, self._move(places))
        return states, getattr(output, "router_logits", None) or ()

    def run(self, ids: Tensor, use_cache: bool = False, **arguments: Any) -> tuple[Tensor, Any]:
        module = self.lm.base_model if self.chunks_head else self.lm
        with nullcontext() if self.packs else _rows_known_unpacked():
            output = module(input_ids=ids, use_cache=use_cache, **arguments)
        return output.last_hidden_state if self.chunks_head else output.logits, output

    def _move(self, tensor: Tensor) -> Tensor:
        return upload(tensor, self.device)

    def _slice(self, tokens: Tensor) -> Tensor:
        return tokens if self.group is None else tokens.chunk(self.group.size())[self.group.rank()]

    def _select(self, states: Tensor, places: Tensor) -> tuple[Tensor, Tensor | slice]:
        """The states at those of `places` that this rank holds, and which of `places` they are."""
        if self.group is None:
            return states.index_select(0, self._move(places)), slice(None)
        owners = np.array(places.tolist(), np.int64) // len(states)  # in numpy, which `isotrain plan` doesn't fake
        mine = torch.from_numpy(np.flatnonzero(owners == self.group.rank()))
        return states.index_select(0, self._move(places[mine] % len(states))), mine

    def _assemble(self, values: Tensor, mine: Tensor | slice, count: int) -> Tensor:
        if isinstance(mine, slice):
            return values
        return sum_parts(values.new_zeros(count).index_copy(0, self._move(mine), values), self.group)


@contextmanager
def _rows_known_unpacked() -> Iterator[None]:
    """transformers looks at the positions to see if a row is packed, which makes the host wait for the device."""
    find_packed = masking_utils.find_packed_sequence_indices
    masking_utils.find_packed_sequence_indices = lambda position_ids: None
    try:
        yield
    finally:
        masking_utils.find_packed_sequence_indices = find_packed


def _side_by_side(batch: Batch) -> tuple[Tensor, Tensor]:
    """Sequences as the rows of a plain batch, padded on the right, where a causal model needs no mask.

    Also gives the place of each of the batch's tokens in the flattened result.
    """
    spans = [torch.arange(segment.start, segment.stop) for segment in batch.segments]
    ends = set(batch.ends.tolist()) or {batch.segments[0].stop - 1}
    sequences = [
        span if segment.parent is None else torch.cat([spans[segment.parent], span])
        for segment, span in zip(batch.segments, spans, strict=True)
        if segment.stop - 1 in ends
    ]
    index = nn.utils.rnn.pad_sequence(sequences, batch_first=True)
    places = torch.zeros_like(batch.input_ids)
    for number, sequence in enumerate(sequences):
        places[sequence] = number * index.shape[1] + torch.arange(len(sequence))
    return batch.input_ids[index], places


@renamed_argument("architecture", "hf_config")
def build_model(
    config: Config,
    hf_config: HFConfig,
    mesh: Mesh,
    tokens: int,
    source: ModelConfig | None = None,
    scores: bool = False,
    new_tokens: bool = False,
) -> Model:
    """On the meta device, with room for `tokens` tokens. A `source` other than the recipe's gives a frozen model.

    With `new_tokens`, some have rows that were never trained, even if a padded embedding already has room for them.
    """
    train, device = config.train, mesh.world.device
    check_length(hf_config, config.data.max_seq_len)
    for heads in layer_values(hf_config, "num_attention_heads"):
        if (heads or 1) % mesh.sequence_size:
            raise UserError(f"train.accelerator.ulysses_size must divide the model's {heads or 1} attention heads.")
    grows = tokens > vocab_size(hf_config)
    if grows:  # never shrink: many models pad their embedding
        hf_config = type(hf_config).from_dict(hf_config.to_dict())
        hf_config.get_text_config().vocab_size = tokens
    lm = build_meta_model(hf_config, config.model.trust_remote_code, scores)
    dtype = compute_dtype(train.precision, device)
    model = Model(lm, mesh, dtype, has_flash(device, dtype), shares_prompts=config.task != "text")

    if scores and not hasattr(lm, "score"):
        raise UserError(f"transformers has no last-token classifier for {hf_config.model_type}. Choose another model.")
    if (lora := (source or config.model).lora).enable:
        add_lora(lm, lora, trains_embeddings=(grows or new_tokens) and source is None)
    if source is not None:
        lm.requires_grad_(False)
    for parameter in lm.parameters():
        if not parameter.requires_grad:  # no updates to lose, so no need for fp32
            parameter.data = parameter.data.to(dtype)
    return model
