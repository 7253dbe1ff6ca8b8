"""The attention function against a dense mask written out by hand, on both of its paths."""

import pytest
import torch

from isotrain.data.batch import Segment
from isotrain.modeling import attention
from isotrain.modeling.attention import Options, Segments
from support.flash import cpu_flash

SEGMENTS = [Segment(0, 9), Segment(9, 16), Segment(16, 27, 1), Segment(27, 28, 1), Segment(28, 29), Segment(29, 50)]


def dense(q, k, v, options):
    allowed = torch.zeros(len(q), len(q), dtype=torch.bool)
    for segment in SEGMENTS:
        parent = [] if segment.parent is None else list(range(*SEGMENTS[segment.parent][:2]))
        for token in range(segment.start, segment.stop):
            allowed[token, (parent + list(range(segment.start, token + 1)))[-(options.window or 99) :]] = True
    scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, 1)) * options.scale
    scores = torch.tanh(scores / options.softcap) * options.softcap if options.softcap else scores
    weights = scores.exp() * allowed.to(q.device)
    total = weights.sum(-1, keepdim=True) + (0 if options.sinks is None else options.sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, v.repeat_interleave(2, 1))


def check(flash, device="cpu", dtype=torch.float32, tolerance=1e-5, value_dim=16, **features):
    torch.manual_seed(0)
    shapes = [(50, 4, 16), (50, 2, 16), (50, 2, value_dim)]
    inputs = [torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in shapes]
    options, probe = Options(scale=0.3, **features), torch.randn(50, 4, value_dim, device=device)
    ours = Segments(SEGMENTS, torch.device(device), flash).attend(None, *inputs, options).float()
    theirs = dense(*(x.float() for x in inputs), options)
    for a, b in zip(*([x, *torch.autograd.grad((x * probe).sum(), inputs)] for x in (ours, theirs)), strict=True):
        torch.testing.assert_close(a, b, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("block", [4, 512])
@pytest.mark.parametrize(
    "features", [{}, {"window": 5}, {"softcap": 1.5}, {"sinks": torch.arange(4.0), "window": 12}], ids=str
)
def test_per_segment(features, block, monkeypatch):
    monkeypatch.setattr(attention, "_QUERY_BLOCK", block)
    check(flash=False, **features)


@pytest.mark.parametrize(
    ("features", "calls"), [({}, 1), ({"window": 5}, 1), ({"value_dim": 8}, 1), ({"softcap": 1.5}, 0)], ids=str
)
def test_the_flash_call_is_wired_right_and_used_only_where_exact(features, calls):
    with cpu_flash() as made:
        check(flash=True, **features)
    assert len(made) == calls


@pytest.mark.gpu
@pytest.mark.parametrize("flash", [True, False])
@pytest.mark.parametrize("features", [{}, {"window": 5}, {"value_dim": 8}, {"softcap": 1.5}], ids=str)
def test_on_a_gpu(features, flash):
    check(flash, "cuda", torch.bfloat16, 5e-2, **features)
