import pytest
import torch

from isotrain.modeling.edges.probe import mixed_matmul_works
from isotrain.modeling.head import Head, Transform, cross_entropy


@pytest.mark.parametrize("count", [0, 3, 11])
@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize(("scale", "cap", "temperature"), [(1.0, None, 1.0), (0.5, None, 0.7), (2.0, 3.0, 0.7)])
@pytest.mark.parametrize("is_aligned", [False, True])
def test_chunks_give_the_values_and_gradients_of_the_formula(is_aligned, count, trains, scale, cap, temperature):
    torch.manual_seed(0)
    hidden, weight, bias = torch.randn(count, 8), torch.randn(20, 8), torch.randn(20)
    inputs = [x.requires_grad_() for x in ([hidden, weight, bias] if trains else [hidden])]
    targets, factors = torch.randint(20, (count,)), torch.randn(count)
    logits = (hidden @ weight.T + bias) * scale
    distribution = ((torch.tanh(logits / cap) * cap if cap else logits) / temperature).softmax(-1)
    expected = distribution[torch.arange(count), targets].log()

    ours = Head(weight, bias, Transform(scale, cap, temperature), chunk_targets=4)
    if is_aligned:
        ours = ours.aligned()
        assert len(ours.weight) == 24
    torch.testing.assert_close(ours.logits(hidden).softmax(-1), distribution)
    for a, b in [
        (3 * ours.cross_entropy_sums(hidden, targets)["loss"], -3 * expected.sum()),
        (ours.token_loss_sums(hidden, targets, cross_entropy, ())["loss"], -expected.sum()),
        (ours.logprobs(hidden, targets) @ factors, expected @ factors),
    ]:
        torch.testing.assert_close(a, b)
        gradients = [torch.autograd.grad(x, inputs, retain_graph=True) for x in (a, b)]
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
def test_a_gpu_adds_the_weights_gradient_up_in_place():
    assert mixed_matmul_works(torch.device("cuda"))
    torch.manual_seed(0)
    hidden, weight = (torch.randn(rows, 256, device="cuda").bfloat16().requires_grad_() for rows in (1000, 4096))
    targets = torch.randint(4096, (1000,), device="cuda")
    loss = Head(weight, None, Transform(), chunk_targets=300, mixed_matmul=True).cross_entropy_sums(hidden, targets)[
        "loss"
    ]
    expected = torch.nn.functional.cross_entropy((hidden @ weight.T).float(), targets, reduction="sum")
    (ours,), (theirs,) = (torch.autograd.grad(x, weight) for x in (loss, expected))
    assert (ours - theirs).float().norm() < 2e-2 * theirs.float().norm()
