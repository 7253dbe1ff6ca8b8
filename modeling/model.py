"""The model that training sees. It takes a batch and returns numbers for its targets, never the batch's logits."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isotrain.common.errors import UserError
from isotrain.configs.schema import Config, ModelConfig, parse_lr_scales
from isotrain.data.batch import Batch
from isotrain.modeling import attention
from isotrain.modeling.attention import Segments, has_flash
from isotrain.modeling.edges.hf_config import HFConfig, check_length, layer_values, vocab_size, with_vocabulary
from isotrain.modeling.edges.layer_kinds import set_precision
from isotrain.modeling.edges.linear import fuse_norms
from isotrain.modeling.edges.meta_model import (
    HFModel,
    build_meta_model,
    find_blocks,
    has_experts,
    outer_layers,
    tied_names,
)
from isotrain.modeling.edges.multimodal import set_other_parts_aside
from isotrain.modeling.edges.path import ForwardPath, known_to_be_unpacked, pad_sequences
from isotrain.modeling.head import (
    CHUNK_TARGETS,
    Head,
    Score,
    TargetLogits,
    TokenLoss,
    Transform,
    apply_token_loss,
    cross_entropy,
    score_logits,
)
from isotrain.modeling.options.adapter_files import adapted_config, embedding_rows
from isotrain.modeling.options.experts import (
    LoadCounter,
    balance,
    balance_coefficient,
    find_router_biases,
    token_weights,
)
from isotrain.modeling.options.lora import add_lora, train_embeddings, train_token_rows
from isotrain.modeling.options.lr_scales import freeze
from isotrain.modeling.options.quantize import quantize_blocks
from isotrain.parallel.collectives import sum_parts
from isotrain.parallel.edges.numerics import compute_dtype
from isotrain.parallel.mesh import Mesh
from isotrain.parallel.world import upload

T = TypeVar("T")
Arguments = ParamSpec("Arguments")
Method = Callable[Concatenate["Model", Arguments], T]


class _Output(NamedTuple):
    states: Tensor  # [T, H]
    router_logits: Sequence[Tensor]  # one tensor for each layer of experts
    router_rows: Tensor  # the packed row of each token that the routers saw, or -1


def _as_forward_pass(method: Method[Arguments, T]) -> Method[Arguments, T]:
    """FSDP gathers parameters only around a module's call, so every method that uses them runs inside one."""

    @functools.wraps(method)
    def call(model: "Model", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> T:
        compute = functools.partial(method, model, *args, **kwargs)
        if model.is_in_forward:
            return compute()
        result: T = model(compute)
        return result

    return call


class Model(nn.Module):
    """Wraps `lm`, a plain transformers model, whose parameter names are the ones that are saved.

    An objective's methods give the same result on any layout. Sharded ranks meet in every layer, so all must call the
    same ones in the same order. Shapes are those of `Batch`: T tokens and N targets.
    """

    def __init__(self, lm: HFModel, mesh: Mesh, dtype: torch.dtype, flash: bool, shares_prompts: bool = False) -> None:
        super().__init__()
        self.lm: HFModel = lm
        self.blocks = find_blocks(lm)
        self.has_experts = has_experts(lm)
        self.mesh, self.world, self.device, self.dtype = mesh, mesh.world, mesh.world.device, dtype
        self.sequence_group = mesh.sequence_group
        self.shares_prompts = shares_prompts  # whether its batches have prompts with children
        self.transform = Transform.of(lm.config)
        self.balance_coefficient = balance_coefficient(lm.config)
        self.load_counter = LoadCounter(lm)
        self.reads_router_logits = self.balance_coefficient is not None or self.load_counter.needs_router_logits
        self.z_loss = 0.0  # the weight of the z-loss, which `token_loss` adds
        self.is_bitwise = False  # as `train.bitwise`
        self.score: Score = score_logits
        self.chunk_targets = CHUNK_TARGETS[self.device.type]
        self.aligns_head = self.device.type == "cuda"
        self.is_in_forward = False
        # Until the probe has chosen, this is the fastest path that the device offers.
        self.path = ForwardPath(flash=flash, mixed_matmul=self.device.type == "cuda" and dtype == torch.bfloat16)
        # SDPA can't cap scores, so such a model's own attention must be the plain one.
        is_capped = getattr(lm.config.get_text_config(), "attn_logit_softcapping", None)
        self.own_attention: str = "eager" if is_capped else lm.config._attn_implementation

    @property
    def outer_layers(self) -> list[nn.Module]:
        """The embedding and then the head, which can be sharded apart from the root unless weights are tied."""
        if tied_names(self.lm):
            return []
        return list(outer_layers(self.lm).values())

    @property
    def body(self) -> Any:
        """The model without its head. Llama 4 names its own wrongly, and is then its own `base_model`."""
        if self.lm.base_model is self.lm and self.lm.config.model_type == "llama4_text":
            return self.lm.model
        return self.lm.base_model

    @functools.cached_property
    def router_biases(self) -> dict[int, str]:
        """The names of the routers' biases, by their row in the experts' load."""
        return find_router_biases(self.lm, self.load_counter.layers)

    def use(self, path: ForwardPath) -> None:
        """Takes this path from now on."""
        self.path = path
        self.lm.set_attn_implementation(attention.NAME if path.packs else self.own_attention)

    def forward(self, compute: Callable[[], T]) -> T:
        self.is_in_forward = True
        try:
            return compute()
        finally:
            self.is_in_forward = False

    @_as_forward_pass
    def cross_entropy_sums(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor | None]:
        """Returns the loss and the right first choices, summed over the targets, and any balancing loss of experts."""
        output = self.states(batch)
        states, own = self._select(output.states, batch.predicted_from)
        targets = self._upload(batch.targets[own])
        if self.path.chunks_head:
            sums = self._as_head(lambda states: self.head().cross_entropy_sums(states, targets), states)
        else:
            sums = apply_token_loss(cross_entropy, states, targets, ())
        return self._sum_over_sequence_group(sums), self._balance(output, batch)

    @_as_forward_pass
    def token_loss_sums(
        self, batch: Batch, loss: TokenLoss, inputs: Sequence[Tensor | TargetLogits]
    ) -> tuple[dict[str, Tensor], Tensor | None]:
        """Like `cross_entropy_sums`, for any loss of the logits. Objectives call it through `token_loss`."""
        output = self.states(batch)
        states, own = self._select(output.states, batch.predicted_from)
        targets = self._upload(batch.targets[own])
        own_inputs = [self._own_part(values, own, len(batch.targets)) for values in inputs]
        if self.path.chunks_head:
            sums = self._as_head(lambda states: self.head().token_loss_sums(states, targets, loss, own_inputs), states)
        else:
            sums = apply_token_loss(loss, states, targets, [values[:] for values in own_inputs])
        return self._sum_over_sequence_group(sums), self._balance(output, batch)

    @_as_forward_pass
    def logprobs(self, batch: Batch, temperature: float = 1.0) -> Tensor:
        """Returns each target's log-probability, [N]."""
        states, own = self._select(self.states(batch)[0], batch.predicted_from)
        targets = self._upload(batch.targets[own])
        if self.path.chunks_head:
            values = self._as_head(lambda states: self.head(temperature).logprobs(states, targets), states)
        else:
            values = -F.cross_entropy(self.logits(states, temperature), targets, reduction="none")
        return self._assemble(values, own, len(batch.targets))

    @_as_forward_pass
    def scores(self, batch: Batch) -> Tensor:
        """Returns a reward model's score at each sequence's last token, [sequences]."""
        states, own = self._select(self.states(batch)[0], batch.ends)
        scores = self.lm.score(states).float().flatten().clone()  # FSDP warns if the result is a view
        return self._assemble(scores, own, len(batch.ends))

    @torch.no_grad()
    @_as_forward_pass
    def target_logits(self, batch: Batch) -> TargetLogits:
        """Returns a frozen model's logits for the targets, to pass to `token_loss`, which computes them in chunks."""
        states, _ = self._select(self.states(batch)[0], batch.predicted_from)
        if not self.path.chunks_head:
            return TargetLogits(states, None)
        # The head stays gathered after this pass, since `shard` reshards it only after a backward pass.
        return self._as_head(lambda states: TargetLogits(states, self.head()), states)

    @_as_forward_pass
    def states(self, batch: Batch) -> _Output:
        """Returns the last hidden states of this rank's tokens, and their router logits.

        On a path with no chunked head, the states are the logits.
        """
        arguments: dict[str, Any] = {}
        if self.reads_router_logits:
            arguments["output_router_logits"] = True
        if self.path.packs:
            layout = Segments(batch.segments, self.device, self.path.flash, self.sequence_group, self.shares_prompts)
            ids = self._upload(self._own_tokens(batch.input_ids)[None])
            positions = self._upload(self._own_tokens(batch.positions)[None])
            states, output = self.run(ids, position_ids=positions, layout=layout, **arguments)
            states = states.flatten(0, 1)
            rows = self._own_tokens(batch.rows)
        else:
            padded = pad_sequences(batch)
            states, output = self.run(self._upload(padded.input_ids), **arguments)
            states = states.flatten(0, 1).index_select(0, self._upload(padded.indices))
            rows = torch.full((padded.input_ids.numel(),), -1).scatter_(0, padded.indices, batch.rows)
        router_logits = getattr(output, "router_logits", None) or ()
        # Evaluation and a reference's pass have no gradients, and aren't part of the load.
        if torch.is_grad_enabled() and (self.load_counter.layers or router_logits):
            weights = self._own_tokens(token_weights(batch)) if self.path.packs else padded.is_real.flatten().long()
            self.load_counter.add(self._upload(weights), router_logits)
        return _Output(states, router_logits, rows)

    @_as_forward_pass
    def logits(self, states: Tensor, temperature: float) -> Tensor:
        """Returns fp32 logits [n, V] for a few of those states, as sampling needs them."""
        if not self.path.chunks_head:
            return states.float() / temperature
        transform = dataclasses.replace(self.transform, temperature=temperature)
        return transform(self.lm.get_output_embeddings()(states)).float()

    def head(self, temperature: float = 1.0) -> Head:
        linear = self.lm.get_output_embeddings()
        transform = dataclasses.replace(self.transform, temperature=temperature)
        head = Head(linear.weight, linear.bias, transform, self.chunk_targets, self.score, self.path.mixed_matmul)
        return head.aligned() if self.aligns_head else head

    def run(self, ids: Tensor, use_cache: bool = False, **arguments: Any) -> tuple[Tensor, Any]:
        """Calls the transformers model, and returns the states that this path uses along with its whole output."""
        with nullcontext() if self.path.packs else known_to_be_unpacked():
            if self.path.chunks_head:
                output = self.body(input_ids=ids, use_cache=use_cache, **arguments)
                return output.last_hidden_state, output
            output = self.lm(input_ids=ids, use_cache=use_cache, **arguments)
            return output.logits, output

    def _balance(self, output: _Output, batch: Batch) -> Tensor | None:
        if not output.router_logits or self.balance_coefficient is None:
            return None
        top_k = self.lm.config.get_text_config().num_experts_per_tok
        rows = self._upload(output.router_rows)
        return balance(output.router_logits, rows, batch.row_count, top_k, self.sequence_group)

    def _as_head(self, compute: Callable[[Tensor], T], states: Tensor) -> T:
        """Runs `compute` as the output layer's forward pass, since FSDP hooks that call if it shards the layer."""
        linear = self.lm.get_output_embeddings()
        linear.forward = compute
        try:
            result: T = linear(states)
        finally:
            del linear.forward
        return result

    def _upload(self, tensor: Tensor) -> Tensor:
        return upload(tensor, self.device)

    # Under Ulysses each rank of a sequence group has a slice of the batch's tokens, and so some of its targets.

    def _own_tokens(self, values: Tensor) -> Tensor:
        if self.sequence_group is None:
            return values
        return values.chunk(self.sequence_group.size())[self.sequence_group.rank()]

    def _select(self, states: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor | slice]:
        """Returns the states of those `tokens` that this rank holds, and which of `tokens` they are."""
        if self.sequence_group is None:
            return states.index_select(0, self._upload(tokens)), slice(None)
        owners = np.array(tokens.tolist(), np.int64) // len(states)  # in numpy, which `isotrain plan` doesn't fake
        own = torch.from_numpy(np.flatnonzero(owners == self.sequence_group.rank()))
        return states.index_select(0, self._upload(tokens[own] % len(states))), own

    def _own_part(self, values: Tensor | TargetLogits, own: Tensor | slice, count: int) -> Tensor | TargetLogits:
        if isinstance(values, TargetLogits):  # the model that made them has the same slice
            return values
        if values.shape[:1] != (count,):
            raise UserError(f"An input of a token loss has shape {list(values.shape)}, not one entry for each target.")
        values = self._upload(values.detach())
        return values if isinstance(own, slice) else values.index_select(0, self._upload(own))

    def _sum_over_sequence_group(self, sums: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.sequence_group is None:
            return sums
        names = sorted(sums)
        totals = sum_parts(torch.stack([sums[name] for name in names]), self.sequence_group)
        return sums | {name: totals[index].clone() for index, name in enumerate(names)}

    def _assemble(self, values: Tensor, own: Tensor | slice, count: int) -> Tensor:
        """Puts the values of all ranks in the sequence group back in order."""
        if isinstance(own, slice):
            return values
        return sum_parts(values.new_zeros(count).index_copy(0, self._upload(own), values), self.sequence_group)


def build_model(
    config: Config,
    hf_config: HFConfig,
    mesh: Mesh,
    tokens: int,
    source: ModelConfig | None = None,
    scores: bool = False,
    new_tokens: bool = False,
    shares_prompts: bool = False,
    unseen_tokens: Sequence[int] = (),
) -> Model:
    """Builds the model on the meta device, with an embedding of at least `tokens` rows.

    A `source` other than the recipe's model gives a frozen one. With `new_tokens`, some tokens have rows that were
    never trained, even if a padded embedding already has room for them. Under LoRA, the rows of `unseen_tokens` train.
    """
    check_length(hf_config, config.data.max_seq_len)
    for heads in layer_values(hf_config, "num_attention_heads"):
        if (heads or 1) % mesh.sequence_size:
            raise UserError(f"train.accelerator.ulysses_size must divide the model's {heads or 1} attention heads.")
    grows = tokens > vocab_size(hf_config)
    hf_config = with_vocabulary(hf_config, tokens)
    lm = build_meta_model(hf_config, config.model.trust_remote_code, scores)
    lora = (source or config.model).lora
    if lora.adapter_path:
        hf_config = adapted_config(hf_config, lm, lora.adapter_path)
        hf_config = with_vocabulary(hf_config, embedding_rows(lora.adapter_path, lm))
        lm = build_meta_model(hf_config, config.model.trust_remote_code, scores)
    if scores and not hasattr(lm, "score"):
        raise UserError(f"transformers has no last-token classifier for {hf_config.model_type}. Choose another model.")

    fuse_norms(lm)

    device = mesh.world.device
    dtype = compute_dtype(config.train.precision, device)
    model = Model(lm, mesh, dtype, has_flash(device, dtype), shares_prompts)
    model.z_loss = config.train.z_loss
    model.is_bitwise = config.train.bitwise
    is_frozen = source is not None
    if config.train.router_bias_rate and not is_frozen and not model.router_biases:
        raise UserError(
            f"train.router_bias_rate needs routers with one bias for each expert, as DeepSeek-V3's have, and "
            f"{hf_config.model_type} has no such routers. Set it to 0. A mixture without them is balanced by the "
            "router_aux_loss_coef of model.model_config, if it has that."
        )
    if lora.enable:
        add_lora(lm, lora)
        if (grows or new_tokens) and not is_frozen:
            train_embeddings(lm, grows)
        train_token_rows(lm, list(unseen_tokens))
    set_other_parts_aside(lm)
    if is_frozen:
        lm.requires_grad_(False)
    else:
        freeze(lm, parse_lr_scales(config.train.optimizer.lr_scales), lora.enable, new_tokens)
    set_precision(lm, dtype)
    if lora.quantize:
        quantize_blocks(lm)
    return model
