"""The experts' load and the routers' biases, against a plain transformers loop."""

import json
import sys

import pytest
import torch
from safetensors.torch import load_file

from isotrain.tasks import cli
from support import assert_same_curve, column, e2e, flags, write_jsonl
from support.bits import bits_of, differing
from support.fp32_models import save_fp32_model
from support.models import load_plain, save_tiny_model, stored_weights
from support.ranks import attempt, command, train
from support.reference import loss_sum, streamed_rows, token_rows
from support.releases import unpack_release

RATE = "train.router_bias_rate"
OUT = "train.checkpoint.output_dir"


def biases_in(tensors):
    return {key: tensor for key, tensor in tensors.items() if key.endswith("e_score_correction_bias")}


def balanced_plain_loop(model, steps, rate, lr):
    """Follows section 2.1.2 of the DeepSeek-V3 report, and counts what each router returns."""
    routers = [module for module in model.modules() if hasattr(module, "e_score_correction_bias")]
    chosen = {router: [] for router in routers}
    for router in routers:
        router.register_forward_hook(lambda router, _, output: chosen[router].append(output[-1].flatten()))
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, betas=(0.9, 0.95), weight_decay=0)
    lines = []
    for rows in steps:
        sums, counts = zip(*(loss_sum(model, document) for row in rows for document in row), strict=True)
        loss = sum(sums) / sum(counts)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        busiest = []
        for router in routers:
            load = torch.cat(chosen[router]).bincount(minlength=8).double()
            chosen[router].clear()
            router.e_score_correction_bias[load > load.mean()] -= rate
            router.e_score_correction_bias[load < load.mean()] += rate
            busiest.append((load.max() / load.mean()).item())
        lines.append({"loss": loss.item(), "grad_norm": norm.item(), "expert_load_max": sum(busiest) / len(busiest)})
    return lines


@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [
        ("deepseek_v3", 1, {"train.pad_to_length": True, "train.gradient_checkpointing.enable": True}),
        e2e("glm4_moe", 2, {"train.accelerator.ulysses_size": 2, "train.micro_batch_size": 2}),
        e2e("deepseek_v3", 3, {"train.accelerator.fsdp_config.fsdp_mode": "ddp"}),
    ],
)
def test_the_biases_follow_deepseeks_rule_and_are_exported(family, ranks, layout, settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", family)
    settings = settings | {"model.model_path": source, RATE: 0.02, "train.optimizer.lr_decay_style": "constant"}
    settings["train.max_steps"] = 2
    held_out = {"data.eval_path": write_jsonl(tmp_path / "eval.jsonl", token_rows(3, seed=1)), "train.eval_steps": 1}
    lines = train(settings | layout | held_out, tmp_path / "run", ranks)

    plain = load_plain(source)
    expected = balanced_plain_loop(plain, streamed_rows(settings, 2), 0.02, settings["train.optimizer.lr"])
    assert_same_curve(lines, expected, names=("loss", "grad_norm", "expert_load_max"))
    exported = biases_in(load_plain(tmp_path / "run" / "model").state_dict())
    torch.testing.assert_close(exported, biases_in(plain.state_dict()), atol=0, rtol=0)
    assert not any(torch.equal(bias, stored_weights(source)[key]) for key, bias in exported.items())


@pytest.mark.parametrize("family", ["ernie4_5_moe", e2e("deepseek_v3")])
def test_biases_stay_in_fp32_through_a_resume_and_an_export_from_the_checkpoint(family, settings, tmp_path):
    """They are near 100, where bf16 would lose the steps. ERNIE calls its bias a parameter."""
    source = save_fp32_model(tmp_path / "source", family)
    settings = settings | {"model.model_path": source, RATE: 0.01, "train.precision": "bf16"}
    settings |= {"train.optimizer.lr_decay_style": "constant", "train.checkpoint.save_steps": 1}
    settings |= {"train.max_steps": 2, "train.micro_batch_size": 4}
    train(settings, tmp_path / "unbroken")
    train(settings | {"train.max_steps": 1}, tmp_path / "run")
    train(settings, tmp_path / "run")
    assert cli.main(["export", str(tmp_path / "run"), str(tmp_path / "again"), "--dtype", "bf16"]) == 0

    expected = biases_in(stored_weights(tmp_path / "unbroken" / "model"))
    for folder in (tmp_path / "run" / "model", tmp_path / "again"):
        torch.testing.assert_close(biases_in(stored_weights(folder)), expected, atol=0, rtol=0)
    for key, bias in expected.items():
        assert 0.009 < (bias - stored_weights(source)[key]).abs().max() < 0.021


@pytest.mark.e2e
def test_a_checkpoint_without_the_frozen_bias_resumes_with_the_sources(settings, tmp_path):
    settings = settings | {"model.model_path": save_fp32_model(tmp_path / "source"), "train.checkpoint.save_steps": 2}
    settings |= {"train.optimizer.lr_decay_style": "constant"}
    settings["data.train_path"] = write_jsonl(tmp_path / "tokens.jsonl", token_rows(400))  # no epoch ends
    script = [sys.executable, "-m", "isotrain.tasks.train_text"]
    argv = flags(settings | {"train.max_steps": 2, OUT: tmp_path / "run"})
    earlier = command([*script, *argv], cwd=unpack_release("a0faf26", tmp_path))
    assert earlier.status == 0, earlier.output
    assert not biases_in(load_file(tmp_path / "run" / "checkpoints" / "global_step_2" / "rank-00000.safetensors"))
    assert_same_curve(train(settings, tmp_path / "run"), train(settings, tmp_path / "unbroken"))
    exported, source = (biases_in(stored_weights(tmp_path / name)) for name in ("run/model", "source"))
    torch.testing.assert_close(exported, source, atol=0, rtol=0)


@pytest.mark.e2e
def test_the_best_steps_export_has_that_steps_biases(settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", "glm4_moe")
    settings = settings | {"model.model_path": None, "model.config_path": source, RATE: 0.1, "train.optimizer.lr": 1.0}
    settings |= {"data.eval_path": write_jsonl(tmp_path / "eval.jsonl", token_rows(3, seed=1)), "train.eval_steps": 1}
    train(settings | {"train.checkpoint.keep_best": "eval_loss"}, tmp_path / "run")
    assert json.loads((tmp_path / "run" / "run.json").read_text())["best"]["step"] == 1
    biases = torch.cat(list(biases_in(stored_weights(tmp_path / "run" / "model")).values()))
    assert biases.abs().max() == pytest.approx(0.1, rel=0.01)  # moved once


@pytest.mark.e2e
def test_bitwise_runs_have_the_same_biases_and_the_fingerprint_covers_them(settings, tmp_path):
    settings = settings | {"model.model_path": save_tiny_model(tmp_path / "source", "glm4_moe"), "train.bitwise": True}
    settings |= {"train.checkpoint.save_steps": 2, "train.max_steps": 2, "train.optimizer.lr": 0}
    fingerprints = {}
    for name, ranks, rate in [("one", 1, 0.01), ("three", 3, 0.01), ("faster", 1, 0.02)]:
        fingerprints[name] = train(settings | {RATE: rate}, tmp_path / name, ranks)[-1]["weights_fingerprint"]
    assert not differing(bits_of(tmp_path / "one"), bits_of(tmp_path / "three"))
    assert fingerprints["one"] == fingerprints["three"] != fingerprints["faster"]


@pytest.mark.parametrize(
    ("family", "task", "recipe"),
    [
        ("glm4_moe", "dpo", {"model.lora.enable": True}),
        e2e("mixtral", "reward", {}),
        e2e("qwen3_5_moe", "dpo", {}),
        e2e("llama4_text", "dpo", {}),  # its experts aren't told which of them were chosen
    ],
)
def test_pairs_log_the_load_of_both_sequences_in_full(family, task, recipe, settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", family)
    pairs = [{"prompt": f"Is {n} " + "so " * n, "chosen": f" yes {n}", "rejected": " no"} for n in range(4)]
    settings = settings | {"model.model_path": source, "train.max_steps": 1, "data.packing": False}
    data = {"data.train_path": write_jsonl(tmp_path / "pairs.jsonl", pairs), "train.micro_batch_size": 3}
    lines = train(settings | recipe | data, tmp_path / "run", task=task)

    rows = [{"prompt": pair["prompt"], "completion": pair[side]} for pair in pairs for side in ("chosen", "rejected")]
    data = {"data.train_path": write_jsonl(tmp_path / "rows.jsonl", rows), "train.global_batch_size": 8}
    assert_same_curve(lines, train(settings | data, tmp_path / "text"), 1e-12, ("expert_load_max", "expert_load_min"))
    assert column(lines, "expert_load_max")[0] > 1


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("qwen3", {}, "qwen3 has no such routers"),
        ("mixtral", {}, "mixtral has no such routers"),
        ("glm4_moe", {"model.lora.enable": True}, "an adapter can't hold"),
    ],
)
def test_a_rate_that_would_do_nothing_or_be_lost_is_refused(family, changes, words, settings, tmp_path):
    changes = changes | {"model.model_path": save_tiny_model(tmp_path / "source", family), RATE: 1e-3}
    attempt(settings | changes | {OUT: tmp_path / "run"}).assert_refused(RATE, words)
