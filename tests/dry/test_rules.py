"""The pretend GPU's rules and costs, one operation at a time."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.varlen import varlen_attn

from dry import device, ledger, shim
from isotrain.data.batch import Segment
from isotrain.modeling.attention import Options, Segments
from support.ranks import spawn

pytestmark = pytest.mark.dry


def noted(kind, action):
    """The entries of one kind that an action leaves."""
    ledger.ENTRIES.clear()
    action()
    return ledger.select(ledger.ENTRIES, kind)


def check_waits():
    x, pinned = torch.arange(6.0, device="cuda"), torch.ones(6).pin_memory()
    indices = torch.arange(3, device="cuda")
    waits = [
        lambda: x.sum().item(),
        lambda: x.tolist(),
        lambda: bool(x.any()),
        lambda: x.cpu(),
        lambda: pinned.to("cuda"),
        lambda: torch.tensor([1, 2], device="cuda"),
        lambda: x[[0, 2]],
        lambda: x[torch.tensor([0, 2])],
        lambda: x[x > 2],
        lambda: x.nonzero(),
        lambda: x.unique(),
        lambda: x[:3].repeat_interleave(indices),
        lambda: torch.cuda.synchronize(),
    ]
    for number, action in enumerate(waits):
        assert noted(ledger.HOST_WAIT, action), number
    harmless = [
        lambda: pinned.to("cuda", non_blocking=True),
        lambda: x[indices] * torch.tensor(2.0),
        lambda: x.repeat_interleave(2),
        lambda: torch.where(x > 2, x, 0.0),
    ]
    for number, action in enumerate(harmless):
        assert not noted(ledger.HOST_WAIT, action) + noted(ledger.PAGEABLE_UPLOAD, action), number


def check_refusals():
    matrix = torch.ones(8, 8, device="cuda")
    q = torch.ones(4, 2, 8, device="cuda")
    offsets = torch.tensor([0, 4], dtype=torch.int32, device="cuda")
    half = q.bfloat16()
    by_head = half.transpose(0, 1).contiguous().transpose(0, 1)
    refusals = [
        ("cuda:0", lambda: matrix + torch.ones(8)),
        ("cuda:0", lambda: torch.zeros(()).add_(matrix.sum())),
        ("cuda:0", lambda: torch.cat([matrix, torch.ones(8, 8)])),
        ("dtype", lambda: torch.mm(matrix.bfloat16(), matrix, out_dtype=torch.float32)),
        ("bf16", lambda: varlen_attn(q, q, q, offsets, offsets, 4, 4)),
        ("int32", lambda: varlen_attn(half, half, half, offsets.long(), offsets.long(), 4, 4)),
        ("longer", lambda: varlen_attn(half, half, half, offsets, offsets, 3, 3)),
        ("order", lambda: varlen_attn(by_head, half, half, offsets, offsets, 4, 4)),
    ]
    for words, action in refusals:
        with pytest.raises(RuntimeError, match=words):
            action()


def check_costs():
    left, right = torch.ones(3, 5, device="cuda"), torch.ones(5, 7, device="cuda")
    (matmul,) = noted(ledger.OPERATION, lambda: left @ right)
    assert (matmul.cost.flops, matmul.cost.bytes) == (2 * 3 * 5 * 7, 4 * (15 + 35 + 21))
    assert not noted(ledger.OPERATION, lambda: left.T[1:].unsqueeze(0))

    sums = [torch.ones(2, device="cuda") for _ in range(65)]
    alike, unlike = [x.clone() for x in sums], [x.bfloat16() for x in sums]
    assert len(noted(ledger.OPERATION, lambda: torch._foreach_add_(sums, alike))) == 1
    assert len(noted(ledger.OPERATION, lambda: torch._foreach_add_(sums, unlike))) == 65


def check_nans():
    bits = torch.tensor([0x7FFB, 0x7FFC, 0x3F80], dtype=torch.int16, device="cuda")
    copy = torch.empty(3, dtype=torch.bfloat16, device="cuda")
    torch._foreach_copy_([copy], [bits.view(torch.bfloat16)])
    assert copy.view(torch.int16).tolist() == [0x7FC0, 0x7FC0, 0x3F80]  # as pytorch#159333 reports


def check_slow_kernels():
    hidden = torch.ones(4, 8, dtype=torch.bfloat16, device="cuda")
    for vocabulary, is_slow in ((514, True), (520, False)):
        weight = hidden.new_ones(vocabulary, 8)
        assert bool(noted(ledger.SLOW_KERNEL, partial(F.linear, hidden, weight))) == is_slow


def check_uneven_deterministic_attention():
    """One call for all segments is slow. Ours is not, and gives the same gradients, also around an empty prompt."""
    torch.use_deterministic_algorithms(True)
    lengths = [30] * 8 + [0, 1700, 20] + [40, 1] * 4
    ends = list(itertools.accumulate([0, *lengths]))
    parents = {9: 8, 10: 8, 12: 11}
    segments = [Segment(*bounds, parents.get(index)) for index, bounds in enumerate(itertools.pairwise(ends))]
    layout = Segments(segments, torch.device("cuda"), flash=True)
    q, k, v = (torch.randn(ends[-1], heads, 8).bfloat16().cuda().requires_grad_() for heads in (8, 2, 2))
    keys, values = (x.index_select(0, layout.key_index) for x in (k, v))
    bounds = (*layout.device_offsets, *layout.longest)
    at_once = varlen_attn(q, keys, values, *bounds, scale=0.3, window_size=(-1, 0), enable_gqa=True)
    ours, upstream = layout.attend(None, q, k, v, Options(scale=0.3)), torch.randn_like(q)

    gradients = []
    for output, is_slow in ((at_once, True), (ours, False)):
        ledger.ENTRIES.clear()
        gradients.append(torch.autograd.grad(output, (q, k, v), upstream))
        assert bool(ledger.select(ledger.ENTRIES, ledger.SLOW_KERNEL)) == is_slow
    assert sum(entry.name == "_flash_attention_backward" for entry in ledger.ENTRIES) == 3
    assert not ledger.select(ledger.ENTRIES, ledger.HOST_WAIT)
    assert all(map(torch.equal, *gradients))


def check_rms_norm():
    """The start-up check of this kernel runs on the CPU, so nothing else compares it with the CPU's."""
    results = []
    for place in ("cpu", "cuda"):
        torch.manual_seed(0)
        x, weight = (torch.randn(shape).to(place).requires_grad_() for shape in ((2, 3, 8), (8,)))
        output = F.rms_norm(x, (8,), weight, 1e-6)
        gradients = torch.autograd.grad(output, (x, weight), torch.randn(2, 3, 8).to(place))
        results.append([tensor.cpu() for tensor in (output, *gradients)])
    torch.testing.assert_close(*results)


def run_on_the_pretend_gpu():
    device.install()
    check_waits()
    check_refusals()
    check_costs()
    check_nans()
    check_slow_kernels()
    check_rms_norm()
    check_uneven_deterministic_attention()


def test_the_pretend_gpu_behaves_as_cuda_does():
    shim.build()
    outcome = spawn(1, run_on_the_pretend_gpu)
    assert outcome.status == 0, outcome.output
