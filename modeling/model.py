"""The model that training sees. It takes a batch and returns numbers for its targets, never the batch's logits."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isotrain.common.errors import UserError
from isotrain.data.batch import Batch, Segment
from isotrain.modeling import attention
from isotrain.modeling.attention import AttentionLayout, Segments
from isotrain.modeling.edges.meta_model import HFModel, find_blocks, outer_layers, tied_names
from isotrain.modeling.head import (
    CHUNK_TARGETS,
    EACH,
    Head,
    Score,
    TargetLogits,
    TokenLoss,
    Transform,
    apply_token_loss,
    cross_entropy,
    score_logits,
)
from isotrain.parallel.mesh import Mesh
from isotrain.parallel.world import upload

if TYPE_CHECKING:
    from isotrain.modeling.options.experts import Routers

T = TypeVar("T")
Arguments = ParamSpec("Arguments")
Method = Callable[Concatenate["Model", Arguments], T]
Places = Tensor | slice  # which of a batch's targets or sequences this rank has
Balance = Callable[[], Tensor | None]  # computes the loss that balances a pass's experts, for each packed row
MIXER_BREAK = "isotrain runs mixers outside the graph"  # the one reason for a graph break that is expected


@dataclass(frozen=True)
class ForwardPath:
    """Each field is a faster way, which the probe rules out for a model or a device that it would get wrong."""

    packs: bool = True  # segments share a forward pass, through our attention function
    pads: bool = True  # failing that, samples share one as the rows of a padded batch
    chunks_head: bool = True  # the output layer runs on targets only, in chunks
    flash: bool = False  # attention uses the variable-length flash kernel
    mixed_matmul: bool = False  # bf16 matmuls can add straight into an fp32 tensor
    fits_flash: bool = True  # every layer can use that kernel, where a soft cap or sinks rule it out for some
    mixers: tuple[str, ...] = ()  # the layers that would carry state from one segment to the next, and are kept from it
    mixer_kernels: bool = False  # their own kernels do that, given the boundaries

    def describe_attention(self) -> str:
        if not self.packs:
            return "the model's own, without packing"
        kind = "variable-length flash attention" if self.flash and self.fits_flash else "per-segment attention"
        if self.mixers:
            kind += f", with recurrent layers {'in packed kernels' if self.mixer_kernels else 'document by document'}"
        return f"{kind}, checked against the model's own"


class OwnTokens:
    """Says which of a batch's tokens this rank computes. Here it is all, and sequence parallelism has a subclass."""

    rank, ranks = 0, 1  # among those that share a batch

    def of(self, values: Tensor) -> Tensor:
        """Returns this rank's part of a tensor that has an entry for each token."""
        return values

    def whole(self, values: Tensor) -> Tensor:
        """Undoes `of`, with the parts of the other ranks."""
        return values

    def layout(self, segments: AttentionLayout) -> AttentionLayout:
        return segments

    def select(self, states: Tensor, tokens: Tensor) -> tuple[Tensor, Places]:
        """Returns the states of those `tokens` that this rank holds, and which of `tokens` they are."""
        return states.index_select(0, upload(tokens, states.device)), slice(None)

    def total(self, part: Tensor) -> Tensor:
        """Adds up the parts of the ranks that share the batch."""
        return part

    def totals(self, sums: dict[str, Tensor]) -> dict[str, Tensor]:
        return sums

    def assemble(self, values: Tensor, own: Places, count: int) -> Tensor:
        """Puts the values of those ranks back in order."""
        return values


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
        self.mesh, self.world, self.device, self.dtype = mesh, mesh.world, mesh.world.device, dtype
        self.own_tokens = OwnTokens()
        self.shares_prompts = shares_prompts  # whether its batches have prompts with children
        self.transform = Transform.of(lm.config)
        self.routers: Routers | None = None  # of a mixture of experts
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

    def blocks_with_mixers(self) -> list[nn.Module]:
        mixers = set(map(self.lm.get_submodule, self.path.mixers))
        return [block for block in self.blocks if not mixers.isdisjoint(block.modules())]

    def use(self, path: ForwardPath) -> None:
        """Takes this path from now on. The probe calls it at start-up, and a model such as Qwen3 gets the fastest."""
        self.path = path
        self.lm.set_attn_implementation(attention.NAME if path.packs else self.own_attention)

    def forward(self, compute: Callable[[], T]) -> T:
        """Is there only so that FSDP's hooks run around `compute`: see `_as_forward_pass`."""
        self.is_in_forward = True
        try:
            return compute()
        finally:
            self.is_in_forward = False

    @_as_forward_pass
    def cross_entropy_sums(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor | None]:
        """Returns the summed loss with the count of correct predictions, and any balancing loss of experts."""
        states, balance = self.states(batch)
        states, own = self.own_tokens.select(states, batch.predicted_from)  # from [T, H] to [N, H]
        targets = self._upload(batch.targets[own])
        if self.path.chunks_head:
            sums = self._as_head(lambda states: self.head().cross_entropy_sums(states, targets), states)
        else:
            sums = apply_token_loss(cross_entropy, states, targets, ())
        batch.memo[EACH] = sums.pop(EACH)
        return self.own_tokens.totals(sums), balance()

    @_as_forward_pass
    def token_loss_sums(
        self, batch: Batch, loss: TokenLoss, inputs: Sequence[Tensor | TargetLogits]
    ) -> tuple[dict[str, Tensor], Tensor | None]:
        """Like `cross_entropy_sums`, for any loss of the logits. Objectives call it through `token_loss`."""
        states, balance = self.states(batch)
        states, own = self.own_tokens.select(states, batch.predicted_from)
        targets = self._upload(batch.targets[own])
        own_inputs = [self._own_part(values, own, len(batch.targets)) for values in inputs]
        if self.path.chunks_head:
            sums = self._as_head(lambda states: self.head().token_loss_sums(states, targets, loss, own_inputs), states)
        else:
            sums = apply_token_loss(loss, states, targets, [values[:] for values in own_inputs])
        batch.memo[EACH] = sums.pop(EACH)
        return self.own_tokens.totals(sums), balance()

    @_as_forward_pass
    def logprobs(self, batch: Batch, temperature: float = 1.0) -> Tensor:
        """Returns each target's log-probability, [N]."""
        states, own = self.own_tokens.select(self.states(batch)[0], batch.predicted_from)
        targets = self._upload(batch.targets[own])
        if self.path.chunks_head:
            values = self._as_head(lambda states: self.head(temperature).logprobs(states, targets), states)
        else:
            values = -F.cross_entropy(self.logits(states, temperature), targets, reduction="none")
        return self.own_tokens.assemble(values, own, len(batch.targets))

    @_as_forward_pass
    def scores(self, batch: Batch) -> Tensor:
        """Returns a reward model's score at each sequence's last token, [sequences]."""
        states, own = self.own_tokens.select(self.states(batch)[0], batch.ends)
        scores = self.lm.score(states).float().flatten().clone()  # FSDP warns if the result is a view
        return self.own_tokens.assemble(scores, own, len(batch.ends))

    @torch.no_grad()
    @_as_forward_pass
    def target_logits(self, batch: Batch) -> TargetLogits:
        """Returns a frozen model's logits for the targets, to pass to `token_loss`, which computes them in chunks."""
        states, _ = self.own_tokens.select(self.states(batch)[0], batch.predicted_from)
        if not self.path.chunks_head:
            return TargetLogits(states, None)
        # The head stays gathered after this pass, since `shard` reshards it only after a backward pass.
        return self._as_head(lambda states: TargetLogits(states, self.head()), states)

    @_as_forward_pass
    def states(self, batch: Batch) -> tuple[Tensor, Balance]:
        """Returns the last hidden states of this rank's tokens, [T, H]. With no chunked head, they are the logits."""
        asked: dict[str, Any] = {"output_router_logits": True} if self.routers and self.routers.reads_logits else {}
        if self.path.packs:
            layout = self.own_tokens.layout(Segments(batch.segments, self.device, self.path.flash, self.shares_prompts))
            ids = self._upload(self.own_tokens.of(batch.input_ids)[None])
            positions = self._upload(self.own_tokens.of(batch.positions)[None])
            asked |= self.for_mixers(batch.segments, self.own_tokens)
            # transformers passes `layout` down to each layer's attention function, which `use` has made ours.
            states, output = self.run(ids, position_ids=positions, layout=layout, **asked)
            states, padded = states.flatten(0, 1), None
        else:
            from isotrain.modeling.options.padded import run_padded

            states, output, padded = run_padded(self, batch, asked)
        if self.routers:
            return states, self.routers.follow(batch, output, self.own_tokens, padded)
        return states, lambda: None

    def for_mixers(self, segments: list[Segment], own_tokens: OwnTokens) -> dict[str, Any]:
        """Returns what a hybrid model needs to know of a packed row, besides its layout."""
        if self.path.mixers:
            from isotrain.modeling.options.recurrent import sequences_for

            return {"sequences": sequences_for(self, segments, own_tokens)}
        return {}

    @_as_forward_pass
    def logits(self, states: Tensor, temperature: float) -> Tensor:
        """Returns fp32 logits [n, V] for a few of those states, as sampling needs them."""
        if not self.path.chunks_head:
            return states.float() / temperature
        transform = replace(self.transform, temperature=temperature)
        return transform(self.lm.get_output_embeddings()(states)).float()

    def head(self, temperature: float = 1.0) -> Head:
        linear = self.lm.get_output_embeddings()
        transform = replace(self.transform, temperature=temperature)
        head = Head(linear.weight, linear.bias, transform, self.chunk_targets, self.score, self.path.mixed_matmul)
        return head.aligned() if self.aligns_head else head

    def run(self, ids: Tensor, use_cache: bool = False, **arguments: Any) -> tuple[Tensor, Any]:
        """Calls the transformers model, and returns the states that this path uses along with its whole output."""
        if self.path.chunks_head:
            output = self.body(input_ids=ids, use_cache=use_cache, **arguments)
            return output.last_hidden_state, output
        output = self.lm(input_ids=ids, use_cache=use_cache, **arguments)
        return output.logits, output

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

    def _own_part(self, values: Tensor | TargetLogits, own: Places, count: int) -> Tensor | TargetLogits:
        if isinstance(values, TargetLogits):  # the model that made them has the same slice
            return values
        if values.shape[:1] != (count,):
            raise UserError(f"An input of a token loss has shape {list(values.shape)}, not one entry for each target.")
        values = self._upload(values.detach())
        return values if isinstance(own, slice) else values.index_select(0, self._upload(own))
