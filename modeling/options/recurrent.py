"""Packs a hybrid model. Its mixers are the layers that carry state along the row, by a recurrence or a convolution.

Each mixer sees whole sequences, kept apart by its own kernels or as the rows of padded batches. All else stays packed.
"""

import functools
import itertools
import logging
from collections.abc import Callable, Collection
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from isotrain.common.errors import UserError, reason
from isotrain.data.batch import Sample, Segment
from isotrain.modeling.attention import Unsupported
from isotrain.modeling.edges.meta_model import is_within
from isotrain.modeling.edges.probe import agree
from isotrain.modeling.model import MIXER_BREAK, Model, OwnTokens
from isotrain.modeling.options.onednn import ChannelsLast
from isotrain.modeling.options.padded import group_by_length, pad_rows, sequences_of
from isotrain.parallel.edges.process import is_machine_fault
from isotrain.parallel.world import upload

log = logging.getLogger(__name__)

Forward = Callable[..., Any]

_CHECK_LENGTHS = (70, 1, 3, 130, 2, 67)  # some span a kernel's chunks, and some are shorter than a convolution
_KERNEL_LEAK = "given the boundaries, they still let NaN from one document reach another"


class Sequences:
    """Holds what the mixers run on for one batch: each sequence that has some of this rank's tokens, from its start.

    So a prompt runs once for each answer, and under Ulysses, the start of a sequence runs again on each later rank.
    """

    def __init__(self, segments: list[Segment], own_tokens: OwnTokens, device: torch.device, kernels: bool) -> None:
        self.own_tokens, self.length = own_tokens, segments[-1].stop // own_tokens.ranks
        own = range(own_tokens.rank * self.length, (own_tokens.rank + 1) * self.length)
        sequences = sequences_of(segments, own)
        self.boundaries = _boundaries(list(map(len, sequences)), device) if kernels else {}
        if kernels:
            groups = [[np.concatenate(sequences)]]
        else:
            samples = group_by_length([Sample(sequence, sequence) for sequence in sequences])
            groups = [[sample.ids for sample in group] for group in samples]
        self.shapes = [(len(group), len(group[0])) for group in groups]
        self.is_packed_row = own_tokens.ranks == 1 and self.shapes == [(1, self.length)]
        tokens, places = pad_rows(groups, segments[-1].stop)
        self.tokens, self.places = upload(tokens, device), upload(places[own.start : own.stop], device)

    @torch.compiler.disable(reason=MIXER_BREAK)  # type: ignore[untyped-decorator]  # no graph depends on the boundaries
    def run(self, forward: Forward, args: Any, kwargs: Any) -> Any:
        """Calls a mixer on each group of sequences. The tensors that it takes must all be [1, T, ...]."""
        if self.is_packed_row:
            return self._call(forward, args, kwargs)
        parts = {tensor: self._cut(tensor) for tensor in _tensors(args, kwargs)}
        outputs = []
        for group in zip(*parts.values(), strict=True):
            part_of = dict(zip(parts, group, strict=True))
            outputs.append(self._call(forward, *tree_map_only(Tensor, part_of.get, (args, kwargs))))
        return tree_map(self._join, *outputs)

    def _call(self, forward: Forward, args: Any, kwargs: Any) -> Any:
        with ChannelsLast() if self.tokens.is_cpu else nullcontext():
            return forward(*args, **kwargs | self.boundaries)

    def _cut(self, values: Tensor) -> list[Tensor]:
        if values.shape[:2] != (1, self.length):
            raise Unsupported("a layer that carries state takes a mask of its own")
        rows = self.own_tokens.whole(values.squeeze(0)).index_select(0, self.tokens)
        parts = rows.split([count * width for count, width in self.shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def _join(self, *parts: Any) -> Tensor | None:
        """Drops a result that has no entry for each token, such as the last state."""
        if not isinstance(parts[0], Tensor) or [part.shape[:2] for part in parts] != self.shapes:
            return None
        return torch.cat([part.flatten(0, 1) for part in parts]).index_select(0, self.places)[None]


def _boundaries(lengths: list[int], device: torch.device) -> dict[str, Tensor]:
    """transformers hands the offsets to flash-linear-attention, and the numbers to causal-conv1d and mamba-ssm."""
    offsets, numbers = np.cumsum([0, *lengths]), np.arange(len(lengths)).repeat(lengths)
    arrays = {"cu_seq_lens_q": offsets, "seq_idx": numbers[None]}
    return {name: upload(torch.from_numpy(array).int(), device) for name, array in arrays.items()}


def sequences_for(model: Model, segments: list[Segment], own_tokens: OwnTokens) -> Sequences:
    if not all(isinstance(model.lm.get_submodule(name).forward, functools.partial) for name in model.path.mixers):
        raise UserError("Documents would leak, since a recurrent layer's forward was replaced. Don't set use_kernels.")
    return Sequences(segments, own_tokens, model.device, model.path.mixer_kernels)


class _Relay:
    """Takes a batch's `Sequences` from a block to its mixers, since not every block passes its arguments on."""

    sequences: Sequences | None = None

    def run_block(self, forward: Forward, /, *args: Any, sequences: Sequences | None = None, **kwargs: Any) -> Any:
        self.sequences = sequences  # recomputation comes through here too, whatever batch has run since
        return forward(*args, **kwargs)

    def run_mixer(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        return self.sequences.run(forward, args, kwargs) if self.sequences else forward(*args, **kwargs)


def keep_apart(model: Model, names: tuple[str, ...], kernels: bool) -> None:
    """Has these layers keep sequences apart whenever the model runs packed."""
    model.use(replace(model.path, mixers=names, mixer_kernels=kernels))
    relay = _Relay()
    for layer in map(model.lm.get_submodule, names):
        layer.forward = functools.partial(relay.run_mixer, layer.forward)
    for block in model.blocks_with_mixers():
        block.forward = functools.partial(relay.run_block, block.forward)


def isolate_mixers(model: Model, run: Callable[[], Any], second: Segment, attending: Collection[Any]) -> None:
    """Takes the layers that let NaN into the `second` document for mixers. `run` packs that behind one of NaN."""
    names: list[str] = []
    fault = None

    def of_second(tree: Any) -> list[Tensor]:
        return [tensor[:, second.start :] for tensor in _tensors(tree) if tensor.shape[:2] == (1, second.stop)]

    def watch(name: str, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        nonlocal fault
        inputs, results = of_second((args, kwargs)), of_second(output)
        if not inputs or inputs[0].isnan().any() or not any(result.isnan().any() for result in results):
            return
        names[:] = [*(other for other in names if not is_within(other, [name])), name]
        for result in results:
            result.fill_(1)  # so that the layers after it are tested too
        # Only now has FSDP gathered its weights. It may have other kernels for training. Its dropout layers stay off.
        for mode in (True, False):
            layer.training = mode
            fault = fault or _check_kernels(model, layer.forward, (args, kwargs), second)

    inner = {layer for block in model.blocks for layer in block.modules()} - set(model.blocks)
    with ExitStack() as hooks:
        for name, layer in model.lm.named_modules():
            # Attention and experts need the packed row, and other ranks wait for each call of theirs.
            if layer in inner and not any(part in attending or hasattr(part, "experts") for part in layer.modules()):
                hooks.enter_context(layer.register_forward_hook(functools.partial(watch, name), with_kwargs=True))
        run()
    fault = model.world.first(fault)
    if fault == _KERNEL_LEAK or (fault and model.device.type == "cuda"):
        log.warning(f"The recurrent layers run document by document, which is slower: {fault}.")
    keep_apart(model, tuple(names), kernels=not fault)


@torch.enable_grad()
def _check_kernels(model: Model, forward: Forward, inputs: Any, clean: Segment) -> str | None:
    """Every other document is NaN, forward and backward. The others must come out as they do in rows of their own."""
    segments = [Segment(*bounds) for bounds in itertools.pairwise([0, *itertools.accumulate(_CHECK_LENGTHS)])]
    is_clean = torch.from_numpy(np.arange(len(segments)).repeat(_CHECK_LENGTHS) % 2 == 1).to(model.device)
    tokens = clean.start + torch.arange(len(is_clean), device=model.device) % (clean.stop - clean.start)

    def output_and_gradient(kernels: bool) -> list[Tensor]:
        args, kwargs = tree_map_only(Tensor, lambda values: values[:, tokens], inputs)
        states = _tensors(args, kwargs)[0]
        states[:, ~is_clean] = torch.nan
        states.requires_grad_()
        output = _tensors(Sequences(segments, OwnTokens(), model.device, kernels).run(forward, args, kwargs))[0]
        return [output[:, is_clean], torch.autograd.grad(output, states, output.detach())[0][:, is_clean]]

    try:
        pairs = list(zip(output_and_gradient(kernels=True), output_and_gradient(kernels=False), strict=True))
    except Exception as error:
        if is_machine_fault(error):
            raise
        return reason(error)
    return None if all(agree(model, ours, theirs) for ours, theirs in pairs) else _KERNEL_LEAK


def _tensors(*trees: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]
