"""CPU kernels for torch's variable-length flash attention, so that its real call site runs without a GPU.

They follow FlashAttention's documented rules: masks align to the last key, and a window counts keys to the left.
"""

from contextlib import contextmanager

import torch


def _attend(q, k, v, cu_q, cu_k, max_q, max_k, is_causal, scale, window):
    assert cu_q.dtype == cu_k.dtype == torch.int32 and cu_q.is_contiguous() and cu_k.is_contiguous()
    assert (cu_q.diff().max(), cu_k.diff().max(), cu_q[-1], cu_k[-1]) == (max_q, max_k, len(q), len(k))
    assert is_causal or window[1] == 0
    assert q.shape[-1] == k.shape[-1] == v.shape[-1]
    outputs = []
    for query, key, value in zip(
        q.split(cu_q.diff().tolist()), *(x.split(cu_k.diff().tolist()) for x in (k, v)), strict=True
    ):
        key, value = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (key, value))
        distance = torch.arange(len(query))[:, None] + len(key) - len(query) - torch.arange(len(key))
        hidden = (distance < 0) | (distance > window[0] if window[0] >= 0 else False)
        scores = torch.einsum("qhd,khd->hqk", query, key) * (scale or q.shape[-1] ** -0.5)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), value))
    return torch.cat(outputs)


@contextmanager
def cpu_flash():
    calls = []

    def forward(q, k, v, cu_q, cu_k, max_q, max_k, is_causal=False, scale=None, window=(-1, -1), *_):
        calls.append(len(q))
        output = _attend(q, k, v, cu_q, cu_k, max_q, max_k, is_causal, scale, window)
        return output, torch.zeros(q.shape[1], len(q)), torch.zeros(2, dtype=torch.uint64)

    def backward(gradient, q, k, v, output, lse, cu_q, cu_k, max_q, max_k, is_causal, rng, scale=None, window=(-1, -1)):
        # Kernels run below autograd, so it is switched back on for the reference's own gradient.
        with (
            torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False),
            torch.enable_grad(),
        ):
            inputs = [x.detach().requires_grad_() for x in (q, k, v)]
            return torch.autograd.grad(
                _attend(*inputs, cu_q, cu_k, max_q, max_k, is_causal, scale, window), inputs, gradient
            )

    with torch.library._scoped_library("torch_attn", "FRAGMENT") as library:
        library.impl("_varlen_attn", forward, "CPU")
        library.impl("_varlen_attn_backward", backward, "CPU")
        yield calls
