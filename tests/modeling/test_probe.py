"""The start-up checks can fail: each test breaks what one of them guards."""

import functools
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from isotrain.common.errors import UserError
from isotrain.data.batch import Sample, collate
from isotrain.modeling.attention import Segments
from isotrain.modeling.edges.probe import agree, choose_path, mixed_matmul_works
from isotrain.modeling.head import score_logits
from isotrain.modeling.options.compiler import find_compile_fault
from support.in_process import wrap
from support.models import load_plain, save_tiny_model

DTYPES = [torch.float32, torch.bfloat16]


def probed(lm):
    model = wrap(lm)
    choose_path(model, model.mesh, 64)
    return model


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("exact", [False, True])
def test_nothing_agrees_with_nan_infinity_or_nothing(exact, dtype):
    same = functools.partial(agree, SimpleNamespace(dtype=dtype), exact=exact)
    good = torch.randn(1, 12, 8, dtype=dtype)
    assert same(good, good) and not same(good, 1.2 * good) and not same(good, good[:, :1])
    assert not same(good[:, :0], good[:, :0])
    for value in (torch.nan, torch.inf):
        bad = good.clone()
        bad[0, 3, 0] = value
        assert not same(bad, good) and not same(good, bad) and not same(bad, bad)
    for value in (-torch.inf, torch.finfo(dtype).min):
        masked = good.index_fill(-1, torch.tensor([0]), value)
        assert same(masked, masked) and not same(good, masked) and not same(masked, good)
        assert not same(masked + 1, masked)


@pytest.mark.parametrize("name", ["model.norm.weight", "lm_head.weight"])
def test_a_model_that_gives_nan_is_refused_and_nothing_else_is_blamed(name, tmp_path, caplog):
    lm = load_plain(save_tiny_model(tmp_path, "llama"))
    lm.get_parameter(name).detach()[7] = torch.nan
    with pytest.raises(UserError, match="NaN or infinity"):
        probed(lm)
    assert not caplog.text


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [-torch.inf, -3e38])
def test_a_model_that_rules_tokens_out_keeps_its_own_loss(value, dtype, tiny):
    def rule_out(module, inputs, output):
        output.logits = output.logits.index_fill(-1, torch.arange(256, 512), value)

    lm = load_plain(tiny).to(dtype)
    lm.register_forward_hook(rule_out)
    ids = torch.arange(5, 25)
    expected = lm(ids[None], labels=None).logits[0, :-1].float().log_softmax(-1).gather(1, ids[1:, None]).sum()
    model = probed(lm)
    assert model.path.packs and not model.path.chunks_head
    loss = model.cross_entropy_sums(collate([[Sample(ids.numpy(), ids.numpy())]]))[0]["loss"]
    assert loss.item() == pytest.approx(-expected.item(), rel=1e-2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda output: output, None),
        (lambda output: 2 * output, "other results"),
        (lambda output: output + 1e-30 * output.roll(1, 0), "carry state"),
        (Mock(side_effect=RuntimeError("shapes differ")), "shapes differ"),
    ],
)
def test_faulty_packing_is_ruled_out(change, words, dtype, tiny, monkeypatch, caplog):
    attend = Segments.attend
    monkeypatch.setattr(Segments, "attend", lambda *arguments: change(attend(*arguments)))
    assert probed(load_plain(tiny).to(dtype)).path.packs == (words is None)
    assert (words or "") in caplog.text


def test_samples_that_disturb_each_other_run_one_at_a_time(tmp_path):
    lm = load_plain(save_tiny_model(tmp_path, "bloom"))
    assert probed(lm).path.pads
    lm.get_input_embeddings().register_forward_hook(lambda _, __, output: output / (2 - len(output)))
    assert not probed(lm).path.pads  # a batch of two gives NaN


def host_out_of_memory():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    return caught.value


@pytest.mark.parametrize("place", ["packed pass", "own pass"])
@pytest.mark.parametrize("make_error", [torch.OutOfMemoryError, MemoryError, host_out_of_memory, dist.DistBackendError])
def test_a_failure_of_the_machine_is_not_blamed_on_the_model(make_error, place, tiny, monkeypatch):
    lm, error = load_plain(tiny), make_error()
    if place == "packed pass":
        monkeypatch.setattr(Segments, "attend", Mock(side_effect=error))
    else:
        lm.model.norm.forward = Mock(side_effect=error)
    with pytest.raises(type(error)):
        probed(lm)


def test_a_mixed_matmul_that_rounds_or_fails_is_ruled_out(monkeypatch):
    def works_with(through):
        def mm(first, second, out_dtype):
            return (first.float() @ second.float()).to(through).to(out_dtype)

        monkeypatch.setattr(torch, "mm", mm)
        monkeypatch.setattr(torch, "addmm", lambda total, *pair, out_dtype, out: out.add_(mm(*pair, out_dtype)))
        return mixed_matmul_works(torch.device("cpu"))

    assert works_with(torch.float32) and not works_with(torch.bfloat16)
    monkeypatch.setattr(torch, "mm", Mock(side_effect=RuntimeError))
    assert not mixed_matmul_works(torch.device("cpu"))


def compile_fault(model, change_block=lambda states: states, change_score=lambda scored: scored):
    """Eager code with a change stands in for the compiler's."""

    def changed(forward, *args, **kwargs):
        return change_block(forward(*args, **kwargs))

    forwards = [functools.partial(changed, block.forward) for block in model.blocks]
    return find_compile_fault(model, forwards, lambda *arguments: change_score(score_logits(*arguments)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_faulty_compiled_head_is_found(dtype, tiny):
    model = probed(load_plain(tiny).to(dtype))
    assert compile_fault(model) is None
    for change in (
        lambda scored: scored._replace(logprobs=scored.logprobs + 0.1),
        lambda scored: scored._replace(gradient=scored.gradient * 1.05),
        lambda scored: scored._replace(gradient=None),
        lambda scored: scored._replace(logprobs=scored.logprobs[None]),
        lambda scored: scored._replace(logprobs=scored.logprobs * torch.nan),
        lambda scored: scored._replace(is_likeliest=torch.zeros_like(scored.is_likeliest)),
    ):
        assert "output head gives other results" in compile_fault(model, change_score=change)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_faulty_compiled_block_is_found(dtype, tiny):
    model = probed(load_plain(tiny).to(dtype))
    for change in (
        lambda states: 1.2 * states,
        lambda states: states * torch.nan,
        lambda states: 2 * states - states.detach(),  # only its gradient is wrong
    ):
        assert "blocks give other results" in compile_fault(model, change_block=change)


def test_compiled_blocks_do_not_pass_for_want_of_a_comparison(tiny):
    model = probed(load_plain(tiny).requires_grad_(False))
    model.lm.model.layers[-1].mlp.down_proj.weight.mul_(1e30)  # the norm of its output overflows
    assert "other results" in compile_fault(model, change_block=lambda states: states.clamp(-1e9, 1e9))
    model.blocks = load_plain(tiny).model.layers  # which the model doesn't call
    assert "never calls them" in compile_fault(model)
