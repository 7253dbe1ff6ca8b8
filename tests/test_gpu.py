"""Every task and option on CUDA, stopped and resumed, against the same run in fp32 on the CPU.

Without a GPU the same cases can run on the CPU, under `make test-e2e`, so that they don't rot.
"""

import pytest
import torch

from support import FSDP, SAMPLE, assert_same_curve, column
from support.models import save_tiny_model
from support.ranks import train
from support.rl import rl_settings, save_policy

BF16 = {"train.precision": "bf16"}
RECOMPUTE = {"train.gradient_checkpointing.enable": True}
PAIRS = {"data.train_path": SAMPLE / "pairs.jsonl", "data.max_seq_len": 128, "train.optimizer.lr": 1e-4}
# The task, the model's family, what changes the run, and what must not.
CASES = {
    "fp32": ("text", "qwen3", {}, {FSDP + "offload": True, "train.enable_full_determinism": True}),
    "compiled": ("text", "llama", {}, BF16 | RECOMPUTE | {"train.torch_compile.enable": True}),
    "experts": ("text", "qwen3_moe", {}, BF16 | RECOMPUTE | {"train.gradient_checkpointing.selective": True}),
    "muon": ("text", "mistral", {"train.optimizer.type": "muon"}, BF16 | {FSDP + "fsdp_mode": "ddp"}),
    "dpo": ("dpo", "qwen3", PAIRS | {"model.lora.enable": True}, BF16),
    "reward": ("reward", "qwen3", PAIRS, BF16 | {"train.accelerator.ulysses_size": 2}),
}
DEVICES = [pytest.param("gpu", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.e2e)]


def ranks_on(device):
    return min(2, torch.cuda.device_count()) if device == "gpu" else 2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_follows_the_cpus(case, device, settings, tmp_path):
    task, family, recipe, layout = CASES[case]
    recipe = settings | recipe | {"model.model_path": save_tiny_model(tmp_path / "model", family), "train.max_steps": 3}
    expected, ranks = train(recipe, tmp_path / "cpu", task=task), ranks_on(device)
    layout = {name: value for name, value in layout.items() if ranks > 1 or "ulysses" not in name}
    for limit in (1e-9, None):
        saving = {"train.checkpoint.save_steps": 2, "train.time_limit_minutes": limit}
        lines = train(recipe | layout | saving, tmp_path / "run", ranks, task=task, gpu=device == "gpu")
    assert_same_curve(lines, expected, 1e-4 if case == "fp32" else 5e-2)


@pytest.mark.parametrize("device", DEVICES)
def test_rl_updates_on_what_it_sampled(device, tmp_path):
    recipe = rl_settings(save_policy(tmp_path / "model"), tmp_path) | BF16 | {"rl.beta": 0.1}
    lines = train(recipe, tmp_path / "run", ranks_on(device), task="rl", gpu=device == "gpu")
    assert max(column(lines, "logprob_gap")) < 0.03 and min(column(lines, "grad_norm")) > 0
