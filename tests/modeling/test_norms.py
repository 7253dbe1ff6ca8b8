import pytest
import torch
from torch.profiler import profile
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from isotrain.modeling.edges.build import fuse_norms
from support.models import load_plain, logits_of, save_tiny_model


@pytest.mark.parametrize(("family", "fused"), [("qwen3", 9), ("olmo2", 9), ("gemma2", 0), ("mamba2", 3), ("gpt2", 0)])
def test_only_plain_norms_are_fused_and_the_logits_stay(family, fused, tmp_path):
    model = load_plain(save_tiny_model(tmp_path, family))
    expected = logits_of(model)
    fuse_norms(model)
    with profile() as trace:
        torch.testing.assert_close(logits_of(model), expected, atol=1e-4, rtol=1e-4)
    assert [event.name for event in trace.events()].count("aten::rms_norm") == fused


@pytest.mark.parametrize(
    ("change", "is_fused"),
    [
        (lambda states: states, True),
        (lambda states: states.clamp(-100, 100), False),
        (lambda states: states * torch.nan, False),
        (lambda states: states.float(), False),
    ],
    ids=["plain", "clamped", "nan", "fp32 output"],
)
def test_a_norm_that_does_more_than_its_name_says_is_left_alone(change, is_fused):
    class OwnRMSNorm(LlamaRMSNorm):
        def forward(self, states):
            return super().forward(change(states))

    assert bool(fuse_norms(OwnRMSNorm(16))) == is_fused
