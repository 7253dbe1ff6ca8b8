"""The start-up check of flash attention, on CPU kernels that stand in for good and bad ones."""

import itertools
from unittest.mock import Mock

import pytest
import torch

from isotrain.modeling import attention
from isotrain.modeling.options import flash
from isotrain.modeling.options.flash import AttentionShape, choose_flash_kernel
from isotrain.parallel.world import World
from support.flash import cpu_flash

SHAPES = [AttentionShape(2, 1, 8, None), AttentionShape(2, 1, 8, 30)]


@pytest.fixture(autouse=True)
def short_prompt(request, monkeypatch):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(flash, "_LEAST_PROMPT", 120)


def choose(has_dropout=False, dtype=torch.float32, shapes=SHAPES):
    with cpu_flash():
        return choose_flash_kernel(shapes, dtype, has_dropout, World(0, 1, torch.device("cpu")))


def change_gradients(monkeypatch, factor):
    """The kernel's forward pass stays right, and its gradients are multiplied by `factor()`."""
    kernel = attention.flash_attention

    def changed(*arguments, **options):
        output = kernel(*arguments, **options)
        output.register_hook(lambda gradient: gradient * factor())
        return output

    monkeypatch.setattr(attention, "flash_attention", changed)


def test_a_wrong_backward_pass_is_found(monkeypatch):
    assert choose() is None
    change_gradients(monkeypatch, lambda: 0.8)
    assert "other results" in choose()


def test_nan_is_found(monkeypatch):
    change_gradients(monkeypatch, lambda: torch.nan)
    assert "other results" in choose()


@pytest.mark.parametrize(
    ("shape", "ignored"),
    [(AttentionShape(2, 1, 8, 150), {"window_size": (-1, 0)}), (AttentionShape(2, 1, 8, None, 1.0), {"scale": None})],
)
def test_a_kernel_that_ignores_a_long_window_or_a_layers_scale_is_found(shape, ignored, monkeypatch):
    assert choose(shapes=[shape]) is None
    kernel = attention.varlen_attn
    monkeypatch.setattr(attention, "varlen_attn", lambda *arguments, **options: kernel(*arguments, **options | ignored))
    assert "other results" in choose(shapes=[shape])


def test_a_fault_that_sdpa_shares_in_bf16_is_found(monkeypatch):
    """On a GPU, SDPA runs the active flash kernel too."""
    attend = attention.Segments.attend

    def wrong_in_bf16(self, module, q, k, v, options):
        return attend(self, module, q, k, v, options) * (0.8 if q.dtype == torch.bfloat16 else 1.0)

    assert choose(dtype=torch.bfloat16) is None
    monkeypatch.setattr(attention.Segments, "attend", wrong_in_bf16)
    assert "other results" in choose(dtype=torch.bfloat16)


def test_a_kernel_that_fails_is_ruled_out_unless_memory_ran_out(monkeypatch):
    monkeypatch.setattr(attention, "varlen_attn", Mock(side_effect=RuntimeError("no kernel image")))
    assert "no kernel image" in choose()
    monkeypatch.setattr(attention, "varlen_attn", Mock(side_effect=RuntimeError("CUDA error: out of memory")))
    with pytest.raises(RuntimeError, match="out of memory"):
        choose()


def test_only_deterministic_mode_needs_the_backward_pass_to_repeat(monkeypatch):
    with monkeypatch.context() as deterministic:
        deterministic.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
        assert choose() is None
        calls = itertools.count()
        change_gradients(monkeypatch, lambda: 1 + 1e-6 * next(calls))
        assert "bit for bit" in choose()
    assert choose() is None


@pytest.mark.parametrize(
    ("is_right", "has_dropout", "stays"), [(True, False, True), (False, False, False), (True, True, False)]
)
def test_version_3_stays_only_if_it_passes(is_right, has_dropout, stays, monkeypatch):
    active = []
    monkeypatch.setattr(flash, "_has_version_3", lambda device: True)
    monkeypatch.setattr(flash, "activate_flash_attention_impl", active.append)
    monkeypatch.setattr(flash, "restore_flash_attention_impl", active.clear)
    change_gradients(monkeypatch, lambda: 0.5 if active and not is_right else 1.0)
    assert choose(has_dropout) is None
    assert active == ["FA3"] * stays


def test_version_3_is_never_active_unchecked_or_for_a_second_model_with_dropout(monkeypatch):
    active = []
    monkeypatch.setattr(flash, "_has_version_3", lambda device: True)
    monkeypatch.setattr(flash, "activate_flash_attention_impl", active.append)
    monkeypatch.setattr(flash, "restore_flash_attention_impl", active.clear)
    monkeypatch.setattr(flash, "current_flash_attention_impl", lambda: next(iter(active), None))
    assert choose(shapes=[]) is None and not active
    assert choose() is None and active
    assert choose(has_dropout=True) is None and not active


def test_a_version_3_that_does_not_load_leaves_version_2(monkeypatch):
    if flash.importlib.util.find_spec("flash_attn_interface"):
        pytest.skip("FlashAttention 3 is installed")
    monkeypatch.setattr(flash, "_has_version_3", lambda device: True)
    assert choose() is None
    assert torch.nn.attention.current_flash_attention_impl() is None


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 256])
def test_a_gpus_kernel_is_right_and_repeats(window):
    torch.use_deterministic_algorithms(True)
    try:
        world = World(0, 1, torch.device("cuda"))
        assert choose_flash_kernel([AttentionShape(16, 8, 128, window)], torch.bfloat16, False, world) is None
    finally:
        torch.use_deterministic_algorithms(False)
