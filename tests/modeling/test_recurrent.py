"""Hybrid models in packed rows, against plain transformers on each sequence alone."""

import functools
import itertools
import json
import random
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoTokenizer
from transformers.models.nemotron_h import modeling_nemotron_h as nemotron_h
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen3_5

from isotrain.common.errors import UserError
from isotrain.data.batch import Sample, collate
from isotrain.modeling.edges.probe import choose_path
from isotrain.modeling.options import compiler
from isotrain.tasks import train_dpo, train_text
from isotrain.training import language_model
from support import assert_same_curve, e2e, flags, metrics, quick_only, write_jsonl
from support.in_process import wrap
from support.models import HYBRID_FAMILIES, load_plain, save_tiny_model
from support.ranks import spawn, train
from support.reference import base_settings, loss_sum
from support.steps import around_each_step

NAMED = ["qwen3_5_text", "qwen3_5_moe_text", "lfm2", "granitemoehybrid", "nemotron_h"]
# Some are shorter than a convolution, some span a kernel's chunks, and one spans the slices of three ranks out of four.
LENGTHS = [1, 2, 7, 150, 1, 3, 66, 8, 1, 5]
DOCUMENTS = [np.random.default_rng(length).integers(3, 512, length) for length in LENGTHS]
ROWS = [[Sample(ids, ids) for ids in DOCUMENTS]]
# After this step, the weights have moved by their gradient.
ONE_STEP = {"train.optimizer.type": "torch.optim:SGD", "train.optimizer.lr": 1, "train.optimizer.max_grad_norm": 0}
ONE_STEP |= {"train.max_steps": 1, "train.global_batch_size": 6, "train.micro_batch_size": 6, "data.max_seq_len": 256}
RECOMPUTE = {"train.gradient_checkpointing.enable": True}
SELECTIVE = RECOMPUTE | {"train.gradient_checkpointing.selective": True}
LORA = {"model.lora.enable": True}


def ulysses(ranks):
    return {"train.accelerator.ulysses_size": ranks}


# Stand-ins for the GPU's kernels. Each has a fault, or keeps to its boundaries.


def conv_kernel(reference, fault, states, *args, seq_idx=None, **kwargs):
    assert seq_idx is None or (seq_idx.dtype, seq_idx.shape) == (torch.int32, (1, states.shape[-1]))
    whole = reference(states, *args, **kwargs)
    if seq_idx is None or fault == "convolution":
        return whole
    lengths = seq_idx.unique_consecutive(return_counts=True)[1].tolist()
    apart = torch.cat([reference(part, *args, **kwargs) for part in states.split(lengths, -1)], -1)
    return _WithGradientOf.apply(apart.detach(), whole) if fault == "backward pass" else apart


class _WithGradientOf(torch.autograd.Function):
    forward = staticmethod(lambda ctx, values, others: values.clone())
    backward = staticmethod(lambda ctx, gradient: (None, gradient))


def delta_kernel(reference, fault, q, k, v, g, beta, cu_seqlens=None, seq_idx=None, **kwargs):
    if cu_seqlens is None or fault == "recurrence":
        return reference(q, k, v, g, beta, **kwargs)
    assert cu_seqlens.dtype == torch.int32 and q.shape[:2] == (1, cu_seqlens[-1])
    parts = zip(*(tensor.split(cu_seqlens.diff().tolist(), 1) for tensor in (q, k, v, g, beta)), strict=True)
    return torch.cat([reference(*part, **kwargs)[0] for part in parts], 1), None


def install_kernels(fault, assign=setattr):
    for name, kernel in (("causal_conv1d_fn", conv_kernel), ("torch_chunk_gated_delta_rule", delta_kernel)):
        assign(qwen3_5, name, functools.partial(kernel, getattr(qwen3_5, name), fault))


# One step of a real run


def run_task(task, argv, kernels):
    """A loader drops documents of one token, so the text task's objective brings its own batch."""
    if kernels:
        install_kernels(kernels)

    def on_documents(model, batch):
        return language_model(model, collate(ROWS, multiple=model.own_tokens.ranks))

    train_text.language_model = on_documents
    {"text": train_text, "dpo": train_dpo}[task].main(argv)


def make_pairs():
    rng = random.Random(0)
    words = [(1, 1, 9), (30, 2, 25), (2, 40, 1), (5, 5, 5), (1, 1, 2), (8, 3, 12)]
    texts = [["".join(rng.choices([" the", " of", " is", " gold"], k=count)) for count in counts] for counts in words]
    return [{"prompt": "A" + prompt, "chosen": " a" + better, "rejected": worse} for prompt, better, worse in texts]


def plain_loss(task, source, reference):
    model = load_plain(source)
    if task == "text":
        sums = [loss_sum(model, {"input_ids": ids.tolist(), "labels": ids.tolist()})[0] for ids in DOCUMENTS]
        return model, sum(sums) / (sum(LENGTHS) - len(LENGTHS))
    tokenizer, frozen = AutoTokenizer.from_pretrained(source), load_plain(reference)

    def reward(pair, side):
        prompt = len(tokenizer.encode(pair["prompt"]))
        ids = [*tokenizer.encode(pair["prompt"] + pair[side]), tokenizer.eos_token_id]
        sequence = {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}
        return 0.1 * (loss_sum(frozen, sequence)[0] - loss_sum(model, sequence)[0])

    margins = torch.stack([reward(pair, "chosen") - reward(pair, "rejected") for pair in make_pairs()])
    return model, -F.logsigmoid(margins).mean()


def check_one_step(family, task, ranks, tokens, folder, changes=None, kernels=None):
    """Compares the loss and each weight's gradient, and returns what the run printed."""
    source, reference = (save_tiny_model(folder / str(seed), family, seed=seed) for seed in (0, 1))
    settings = base_settings(source, tokens) | ONE_STEP | ulysses(ranks) | (changes or {})
    if task == "dpo":
        pairs = write_jsonl(folder / "pairs.jsonl", make_pairs())
        settings |= {"data.train_path": pairs, "dpo.ref_model_path": reference}
    outcome = spawn(ranks, run_task, task, flags(settings | {"train.checkpoint.output_dir": folder / "run"}), kernels)
    assert outcome.status == 0, outcome.output

    plain, loss = plain_loss(task, source, reference)
    loss.backward()
    loss_error = abs(metrics(folder / "run")[0]["loss"] / loss.item() - 1)
    moved = dict(load_plain(folder / "run" / "model").named_parameters())
    errors = torch.stack([(x - moved[name] - x.grad).norm() for name, x in plain.named_parameters()])
    sizes = torch.stack([x.grad.norm() for x in plain.parameters()])
    print(f"\n{family}, {task}, {ranks}: loss off by {loss_error:.0e}, gradient by {errors.norm() / sizes.norm():.0e}")
    assert loss_error <= 1e-4 and errors.norm() <= 1e-4 * sizes.norm()
    assert (errors <= 1e-4 * sizes + 1e-6 * sizes.max() + 2e-6).all()  # the weights round what they move by
    return outcome.output


QUICK = [("qwen3_5_text", "text", 2), ("nemotron_h", "dpo", 1)]
CASES = [
    *itertools.product(NAMED, ["text", "dpo"], [1, 2]),
    ("lfm2", "text", 4),
    ("mamba2", "dpo", 2),
    ("qwen3_5_moe_text", "dpo", 4),
]


@pytest.mark.parametrize(("family", "task", "ranks"), [case if case in QUICK else e2e(*case) for case in CASES])
def test_a_step_has_the_loss_and_gradients_of_each_sequence_alone(family, task, ranks, tokens, tmp_path):
    output = check_one_step(family, task, ranks, tokens, tmp_path)
    assert "recurrent layers document by document" in output and "warning:" not in output


@pytest.mark.e2e
@pytest.mark.parametrize("changes", [RECOMPUTE, SELECTIVE], ids=["full", "selective"])
@pytest.mark.parametrize(("family", "task"), [("jamba", "dpo"), ("qwen3_5_text", "text"), ("nemotron_h", "text")])
def test_recomputation_changes_no_gradient(family, task, changes, tokens, tmp_path):
    check_one_step(family, task, 2, tokens, tmp_path, changes)


@pytest.mark.parametrize(("task", "ranks"), [e2e("text", 1), e2e("text", 2), e2e("dpo", 1), ("dpo", 2)])
def test_kernels_that_keep_to_the_boundaries_are_handed_them(task, ranks, tokens, tmp_path):
    output = check_one_step("qwen3_5_text", task, ranks, tokens, tmp_path, kernels="none")
    assert "recurrent layers in packed kernels" in output and "warning:" not in output


@pytest.mark.parametrize("fault", quick_only(["recurrence"], among=["recurrence", "convolution", "backward pass"]))
def test_a_kernel_that_ignores_the_boundaries_is_caught_and_the_run_is_right(fault, tokens, tmp_path):
    output = check_one_step("qwen3_5_text", "text", 1, tokens, tmp_path, kernels=fault)
    assert "warning: The recurrent layers run document by document" in output and "reach another" in output


# The probe


def probed(lm):
    lm.use_kernels = False  # as a run has it, which builds the model from its config
    model = wrap(lm)
    choose_path(model, model.mesh, 256)
    return model


def assert_packs_exactly(model, plain):
    assert model.path.packs and model.path.mixers
    losses = [model.cross_entropy_sums(collate(ROWS))[0]["loss"]]
    losses.append(sum(loss_sum(plain, {"input_ids": ids.tolist(), "labels": ids.tolist()})[0] for ids in DOCUMENTS))
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=1e-5)
    sum(losses).backward()
    ours, theirs = (torch.cat([x.grad.flatten() for x in lm.parameters()]) for lm in (model.lm, plain))
    assert (ours - theirs).norm() <= 1e-4 * theirs.norm()


@pytest.mark.parametrize("family", HYBRID_FAMILIES)
def test_each_family_packs_exactly(family, tmp_path):
    source = save_tiny_model(tmp_path, family)
    assert_packs_exactly(probed(load_plain(source)).train(), load_plain(source))


class RunningMean(nn.Module):
    def forward(self, states):
        return states.cumsum(1) / torch.arange(1, states.shape[1] + 1)[:, None]


def test_a_layer_of_no_known_kind_is_found(tiny):
    models = [load_plain(tiny), load_plain(tiny)]
    for lm in models:
        lm.model.layers[1].mlp.act_fn = nn.Sequential(nn.SiLU(), RunningMean())
    model = probed(models[0])
    assert model.path.mixers == ("model.layers.1.mlp.act_fn.1",)
    assert_packs_exactly(model, models[1])


def test_state_outside_the_blocks_leaves_the_model_padded(tmp_path, caplog):
    lm = load_plain(save_tiny_model(tmp_path, "lfm2"))
    lm.model.embedding_norm = RunningMean()
    path = probed(lm).path
    assert not path.packs and not path.mixers and "carry state" in caplog.text


def test_a_window_that_only_masks_know_leaves_a_hybrid_padded(tmp_path, caplog):
    assert not probed(load_plain(save_tiny_model(tmp_path, "falcon_h1", sliding_window=32))).path.packs
    assert "sliding window" in caplog.text


@pytest.mark.parametrize("fault", ["none", "recurrence", "convolution", "backward pass"])
def test_a_leak_shows_in_bf16_too(fault, tmp_path, monkeypatch):
    install_kernels(fault, monkeypatch.setattr)
    path = probed(load_plain(save_tiny_model(tmp_path, "qwen3_5_text", initializer_range=0.02)).bfloat16()).path
    assert path.packs and path.mixer_kernels == (fault == "none")


@pytest.mark.parametrize("leaks", [False, True])
def test_a_kernel_that_only_training_uses_is_checked_too(leaks, tmp_path, monkeypatch):
    forward = nemotron_h.NemotronHMamba2Mixer.forward

    def fused(layer, states, seq_idx=None, **_):
        if seq_idx is None or (leaks and layer.training):
            return forward(layer, states)
        return torch.cat([forward(layer, states[seq_idx == number][None]) for number in seq_idx.unique()], 1)

    monkeypatch.setattr(nemotron_h.NemotronHMamba2Mixer, "forward", fused)
    model = probed(load_plain(save_tiny_model(tmp_path, "nemotron_h")))
    assert model.path.mixer_kernels == (not leaks) and not any(layer.training for layer in model.modules())


def test_a_mixer_whose_forward_is_replaced_later_stops_the_run(tmp_path):
    """transformers does that to every layer that the hub may have a kernel for."""
    model = probed(load_plain(save_tiny_model(tmp_path, "qwen3_5_text")))
    model.lm.reset_kernels()
    with pytest.raises(UserError, match="would leak"):
        model.logprobs(collate(ROWS))


# Compilation


def compile_at_start_up(argv, backend_name, path):
    """Notes the blocks' weights, outside their mixers, that no graph computed with in the last step."""
    compile_, called = torch.compile, set()

    def backend(graph, inputs):
        compiled = torch._dynamo.lookup_backend(backend_name)(graph, inputs)

        def noting(*arguments):
            called.update(map(id, arguments))
            return compiled(*arguments)

        return noting

    @contextmanager
    def step(model, *_):
        called.clear()
        with torch.compiler.set_stance("fail_on_recompile"):
            yield
        eager = [name for name, x in model.lm.named_parameters() if ".layers." in name and id(x) not in called]
        path.write_text(json.dumps([name for name in eager if not name.startswith(model.path.mixers)]))

    around_each_step(step)
    compiler._eager_on_failure = lambda compiled: compiled
    torch.compile = lambda function, options=None, **others: compile_(function, backend=backend, **others)
    train_text.main(argv)


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("family", "ranks", "changes", "backend"),
    [
        ("qwen3_5_text", 1, SELECTIVE, "inductor"),
        ("qwen3_5_text", 2, ulysses(2), "aot_eager"),
        ("qwen3_5_moe_text", 2, RECOMPUTE | {"train.accelerator.ep_size": 2}, "inductor"),
        ("nemotron_h", 1, LORA | RECOMPUTE, "aot_eager"),
        ("lfm2", 1, LORA, "aot_eager"),
    ],
)
def test_blocks_compile_around_their_mixers_once(family, ranks, changes, backend, settings, tmp_path):
    balanced = {"router_aux_loss_coef": 0.1} if "moe" in family else {}
    settings = settings | changes | {"model.model_path": save_tiny_model(tmp_path / "source", family, **balanced)}
    argv = flags(settings | {"train.torch_compile.enable": True, "train.checkpoint.output_dir": tmp_path / "run"})
    outcome = spawn(ranks, compile_at_start_up, argv, backend, tmp_path / "eager.json", timeout=900)
    assert outcome.status == 0 and "Compiled, and checked" in outcome.output, outcome.output
    assert "warning:" not in outcome.output, outcome.output
    assert ranks > 1 or json.loads((tmp_path / "eager.json").read_text()) == []  # FSDP swaps the weights
    assert_same_curve(metrics(tmp_path / "run"), train(settings, tmp_path / "eager", ranks))
