"""The vLLM engine: against a stand-in that holds it to the protocol. tests/e2e runs the real one."""

import os
import sys

import pytest
import torch
from transformers import AutoTokenizer

from isotrain.tasks import train_rl
from isotrain.training.rl import vllm_engine
from support import SAMPLE, column, e2e, metrics, stand_in_vllm
from support.models import load_plain
from support.rl import GROUP, STOPS, attempt_with, completions, save_policy, train_with

VLLM = {"rl.engine": "vllm", "rl.temperature": 0.8, "train.optimizer.lr": 1e-2, "train.max_steps": 2}
VLLM |= {"rl.max_completion_length": 6}
LORA = {"model.lora.enable": True}


def with_stand_in(argv, fault=None):
    """It also sleeps, as vLLM does on a GPU."""
    stand_in_vllm.FAULT = fault
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "vllm", None if fault == "missing" else stand_in_vllm)
        patch.setattr(vllm_engine, "SLEEPS_ON", {"cpu"})
        train_rl.main(argv)


@pytest.mark.parametrize(
    ("family", "ranks", "more"),
    [
        ("qwen3", 2, LORA | {"model.add_special_tokens": "<wave>", "model.model_config.rms_norm_eps": 0.1}),
        ("qwen3_moe", 1, {"data.eval_fraction": 0.3}),
        e2e("qwen3_moe", 2, LORA | {"train.accelerator.ep_size": 2}),
        e2e("deepseek_v3", 2, {"train.router_bias_rate": 0.1}),
        e2e("gpt2", 2, {"train.accelerator.ulysses_size": 2, "rl.algorithm": "rloo", "train.global_batch_size": 1}),
    ],
)
def test_vllm_gets_each_steps_weights_as_they_would_be_saved(family, ranks, more, rl, tmp_path):
    changes = {"model.model_path": save_policy(tmp_path / "policy", family)}
    train_with(with_stand_in, rl | VLLM | more | changes, tmp_path / "run", ranks=ranks)
    lines = metrics(tmp_path / "run")
    assert 0 < max(column(lines, "logprob_gap")) < 1e-5 and min(column(lines, "grad_norm")) > 0
    rollouts = column(completions(tmp_path / "run"), "ids")
    assert len(set(map(tuple, rollouts))) > len(rollouts) / 2
    assert not any(set(ids[:-1]) & set(STOPS) for ids in rollouts)


@pytest.mark.parametrize("algorithm", ["grpo", "rloo"])
def test_the_update_corrects_for_the_samplers_probabilities(algorithm, policy, rl, tmp_path):
    changes = {"rl.vllm_max_logprob_gap": 9, "rl.vllm_importance_sampling_clip_max": 1.2, "rl.algorithm": algorithm}
    train_with(with_stand_in, rl | VLLM | changes | {"train.max_steps": 1}, tmp_path, "too hot")

    (line,), model, tokenizer = metrics(tmp_path), load_plain(policy).eval(), AutoTokenizer.from_pretrained(SAMPLE)
    surrogate, all_weights = 0, []
    for rollout in completions(tmp_path):
        prompt, ids = tokenizer.encode(rollout["prompt"]), rollout["ids"]
        logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
        ours, theirs = ((logits / x).log_softmax(-1)[range(len(ids)), ids] for x in (0.8, 1.0))
        if algorithm == "rloo":
            ours, theirs = ours.sum(0, keepdim=True), theirs.sum(0, keepdim=True)
        weights = (ours - theirs).detach().exp().clamp(max=1.2)
        all_weights += weights.tolist()
        surrogate -= rollout["advantage"] * (weights * ours).sum()
    (surrogate / (3 * GROUP if algorithm == "rloo" else line["target_tokens"])).backward()
    norm = torch.nn.utils.get_total_norm([x.grad for x in model.parameters()]).item()
    assert line["grad_norm"] == pytest.approx(norm, rel=1e-4)
    assert min(all_weights) < 0.9 and max(all_weights) == pytest.approx(1.2)


def test_a_stale_head_stops_the_run_before_any_update_though_no_group_has_an_advantage(rl, tmp_path):
    changes = {"rl.rewards": "format", "rl.format_pattern": "^"}
    outcome = attempt_with(with_stand_in, rl | VLLM | changes, tmp_path, "stale head", ranks=2)
    outcome.assert_refused("vLLM samples from another model", "rl.vllm_max_logprob_gap")
    assert not (tmp_path / "model").exists() and not list(tmp_path.glob("checkpoints/*"))


def without_torchrun(argv):
    del os.environ["RANK"]
    with_stand_in(argv)


def test_it_runs_under_plain_python(rl, tmp_path):
    train_with(without_torchrun, rl | VLLM | {"train.max_steps": 1}, tmp_path)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, ["pip install vllm"]),
        ({"train.bitwise": True}, ["train.bitwise", "rl.engine to torch"]),
        (LORA | {"model.lora.quantize": "nf4"}, ["model.lora.quantize", "rl.engine to torch"]),
    ],
)
def test_mistakes(changes, words, rl, tmp_path):
    attempt_with(with_stand_in, rl | VLLM | changes, tmp_path, "missing").assert_refused(*words)
