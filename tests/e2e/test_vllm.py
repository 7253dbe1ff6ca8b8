"""GRPO with vLLM itself, where it is installed. `pytest -m e2e -s` prints the figures."""

import importlib.util

import pytest

from support import column, flags, metrics
from support.ranks import torchrun
from support.rl import completions, rl_settings, save_policy

pytestmark = [
    pytest.mark.e2e,
    pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="vLLM is not installed"),
]
# Its attention kernels take no smaller head.
SIZES = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64, "initializer_range": 0.05}


@pytest.fixture(autouse=True)
def stay_on_this_machine(monkeypatch):
    settings = {"VLLM_HOST_IP": "127.0.0.1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


def launch(ranks, settings, folder):
    changes = {"rl.engine": "vllm", "rl.temperature": 0.8, "train.optimizer.lr": 1e-3, "train.precision": "fp32"}
    changes |= {"rl.vllm_gpu_memory_utilization": 0.1, "train.checkpoint.output_dir": folder}
    outcome = torchrun(ranks, "tasks/train_rl.py", *flags(settings | changes), timeout=900)
    assert outcome.status == 0, outcome.output
    return metrics(folder)


@pytest.mark.parametrize(
    ("family", "ranks", "more"),
    [("llama", 2, {}), ("qwen3", 2, {}), ("qwen3", 1, {"model.lora.enable": True})],
    ids=["untied", "tied", "lora"],
)
def test_vllm_samples_from_the_policy_of_each_step(family, ranks, more, tmp_path):
    settings = rl_settings(save_policy(tmp_path / "policy", family, **SIZES), tmp_path) | more
    lines = launch(ranks, settings, tmp_path / "run")
    print(family, more, "logprob_gap", column(lines, "logprob_gap"))
    assert len(lines) == 3 and min(column(lines, "grad_norm")) > 0
    assert 0 < max(column(lines, "logprob_gap")) < 1e-4
    assert len({tuple(ids) for ids in column(completions(tmp_path / "run"), "ids")}) > 20
