"""Every task and option on CUDA, stopped and resumed, against the same run in fp32 on the CPU.

Each case runs on three devices: a real GPU, the pretend one of tests/dry, and the CPU.
"""

import importlib
import importlib.util
import os
import re
from dataclasses import dataclass, field, replace

import pytest
import torch

from dry import graphs, ledger
from dry.launch import dry_run, use_gloo_for_nccl
from support import FSDP, SAMPLE, assert_same_curve, column, flags, metrics, write_jsonl
from support.bits import bits_of, differing
from support.models import HYBRID_FAMILIES, SLOW_FAMILIES, load_plain, logits_of, save_tiny_model
from support.ranks import Job, attempt, train
from support.reference import token_rows
from support.rl import rl_settings, save_policy

FP32 = {"train.precision": "fp32"}
EAGER = {"train.torch_compile.enable": False}
COMPILED = {"train.torch_compile.enable": True}
RECOMPUTE = {"train.gradient_checkpointing.enable": True}
SELECTIVE = RECOMPUTE | {"train.gradient_checkpointing.selective": True}
DETERMINISTIC = {"train.enable_full_determinism": True}
OFFLOAD = {FSDP + "offload": True}
ZERO2 = {FSDP + "reshard_after_forward": False}
DDP = {FSDP + "fsdp_mode": "ddp"}
HSDP = {"train.accelerator.dp_replicate_size": 2}
ULYSSES = {"train.accelerator.ulysses_size": 2}
EXPERT_PARALLEL = {"train.accelerator.ep_size": 2}
LORA = {"model.lora.enable": True}
MUON = {"train.optimizer.type": "muon"}
BIASED = {"train.router_bias_rate": 1e-3}
QLORA = {"model.lora.enable": True, "model.lora.quantize": "nf4"}
NEW_TOKENS = {"model.add_special_tokens": ["<a>", "<b>"]}  # so that 8 doesn't divide the vocabulary
SAMPLES = {"train.sample_eval_rows": 2, "train.sample_max_new_tokens": 3}
PAIRS = {"data.train_path": SAMPLE / "pairs.jsonl", "data.max_seq_len": 128, "train.optimizer.lr": 1e-4}


@dataclass
class Case:
    """Unless its layout says otherwise, a case runs in bf16, and is compiled wherever that is the default."""

    task: str
    family: str  # qwen3 ties its head to its embedding, and the others don't
    ranks: int
    layout: dict  # what must not change the run
    recipe: dict = field(default_factory=dict)  # what does
    is_quick: bool = False  # whether the quick suite runs it on the pretend GPU
    fields: dict = field(default_factory=dict)  # of the model's config, where bf16 would soon take another course

    @property
    def packs(self):
        return self.family not in SLOW_FAMILIES


CASES = {
    "one_gpu": Case("text", "qwen3", 1, {}),
    "zero3": Case("text", "llama", 2, EAGER),
    "zero2_recomputed": Case("text", "llama", 2, ZERO2 | RECOMPUTE | COMPILED),
    "hsdp": Case("text", "qwen3", 4, HSDP | EAGER | SELECTIVE),
    "ulysses": Case("text", "qwen3", 2, ULYSSES),
    "muon_ddp": Case("text", "mistral", 2, DDP | EAGER, MUON),
    "muon_offloaded": Case("text", "qwen3", 2, OFFLOAD | EAGER, MUON),
    "fp32_offloaded": Case("text", "qwen3", 2, FP32 | OFFLOAD | DETERMINISTIC | EAGER),
    "deterministic": Case("text", "qwen3", 1, DETERMINISTIC | SELECTIVE, LORA),
    "deterministic_padded": Case("text", "qwen3", 2, DETERMINISTIC | ZERO2 | {"train.pad_to_length": True}),
    "new_tokens": Case("text", "llama", 1, {}, NEW_TOKENS),
    "new_tokens_dpo": Case("dpo", "qwen3", 2, EAGER, PAIRS | NEW_TOKENS),
    "partial_rotary": Case("text", "gpt_neox", 1, {}),
    "qlora": Case("text", "qwen3", 1, {"train.gradient_checkpointing.enable": True}, QLORA | SAMPLES),
    "qlora_zero3": Case("text", "llama", 2, EAGER, QLORA | SAMPLES),
    "experts": Case("text", "qwen3_moe", 2, SELECTIVE),
    "expert_parallel": Case("text", "qwen3_moe", 2, EXPERT_PARALLEL | RECOMPUTE),
    "expert_parallel_offloaded": Case("text", "glm4_moe", 4, EXPERT_PARALLEL | OFFLOAD | EAGER, MUON | BIASED),
    "unpacked": Case("text", "mamba", 1, {}),
    "hybrid": Case("text", "qwen3_5_text", 1, RECOMPUTE, fields={"initializer_range": 0.05}),
    "hybrid_dpo_ulysses": Case("dpo", "lfm2", 2, ULYSSES | EAGER, PAIRS),
    "latent_attention": Case("text", "deepseek_v3", 1, {}, fields={"first_k_dense_replace": 3}),
    "distill": Case("distill", "llama", 2, {}, {"distill.sft_weight": 0.5}),
    "dpo_lora": Case("dpo", "qwen3", 1, EAGER, PAIRS | LORA),
    "dpo": Case("dpo", "llama", 2, {}, PAIRS),
    "reward_ulysses": Case("reward", "qwen3", 2, ULYSSES | EAGER, PAIRS),
}
BITWISE_CASES = {
    "compiled": Case("text", "qwen3", 3, {}, LORA | {"model.lora.dropout": 0.1}),
    "experts_muon": Case("text", "qwen3_moe", 3, EAGER, MUON),
    "dpo_offloaded": Case("dpo", "llama", 2, OFFLOAD | EAGER, PAIRS),
}
RL_CASES = {
    "one_gpu": Case("rl", "qwen3", 1, EAGER, is_quick=True),
    "zero3": Case("rl", "llama", 2, {}),
    "hybrid": Case("rl", "lfm2", 1, EAGER),
}


def on_each_device(cases):
    parameters = []
    for name, case in cases.items():
        dry_marks = [pytest.mark.dry] if case.is_quick else [pytest.mark.dry, pytest.mark.e2e]
        for device, marks in (("gpu", pytest.mark.gpu), ("dry", dry_marks), ("cpu", pytest.mark.e2e)):
            parameters.append(pytest.param(case, device, marks=marks, id=f"{name}-{device}"))
    return pytest.mark.parametrize(("case", "device"), parameters)


def train_on(device, case, recipe, folder):
    """Run a case in its layout, and give the metrics. With too few real GPUs for the layout, it runs on one."""
    ranks, layout = case.ranks, case.layout
    if device == "gpu" and ranks > torch.cuda.device_count():
        ranks = 1
        layout = {key: value for key, value in layout.items() if key not in HSDP | ULYSSES | EXPERT_PARALLEL}
    settings = recipe | {"train.precision": "bf16", "train.checkpoint.output_dir": folder} | layout

    if device == "dry":
        outcome = dry_run(settings, ranks, case.task)
        print(outcome.summary())
    else:
        outcome = attempt(settings, ranks, timeout=400, task=case.task, gpu=device == "gpu")
    assert outcome.status == 0, outcome.output
    if device != "cpu":
        assert_took_the_fast_path(case, outcome.output)
    if device == "dry":
        assert_kept_the_gpu_busy(case, outcome)
    return metrics(folder)


def assert_took_the_fast_path(case, output):
    """A failed start-up check only warns, and the slower path gives the same curve."""
    assert "is not used" not in output, output
    assert "WON'T CONVERT" not in output, output  # Dynamo's words, for a graph that fails after start-up
    if case.family == "qwen3_5_text" and all(map(importlib.util.find_spec, ["fla", "causal_conv1d"])):
        assert "in packed kernels" in output or not torch.cuda.is_available(), output
    if case.packs and case.layout.get("train.precision") != "fp32":
        assert "Attention: variable-length flash attention" in output, output


def assert_kept_the_gpu_busy(case, run):
    faults = run.faults()
    if case.task == "rl" and case.family in HYBRID_FAMILIES:  # its own cache uploads a counter for each prompt
        faults = [x for x in faults if not re.match(r"pageable upload in a step .* transformers/cache_utils", x)]
    if "train.accelerator.ep_size" in case.layout:  # tests/dry/test_step.py counts these
        faults = [x for x in faults if not x.startswith("host wait in a micro-batch at parallel/options/experts.py")]
    assert not faults, "\n".join(faults)
    assert ledger.select(run.entries, ledger.OPERATION, ledger.MICRO_BATCH)
    called = {entry.name for entry in ledger.select(run.entries, ledger.GRAPH_CALL, ledger.MICRO_BATCH)}
    assert (graphs.BLOCK in called) == case.layout.get("train.torch_compile.enable", case.packs), run.output
    assert graphs.REST_OF_BLOCK not in called or case.family in HYBRID_FAMILIES


@on_each_device(CASES)
def test_a_resumed_run_follows_the_cpus(case, device, settings, tmp_path):
    recipe = settings | case.recipe | {"train.max_steps": 3}
    recipe["model.model_path"] = save_tiny_model(tmp_path / "model", case.family, **case.fields)
    if case.task == "distill":
        recipe["distill.teacher_path"] = save_tiny_model(tmp_path / "teacher", seed=1, hidden_size=48)
    if case.task in ("text", "distill"):
        recipe["data.eval_path"] = write_jsonl(tmp_path / "eval.jsonl", token_rows(5))
    else:
        pairs = (SAMPLE / "pairs.jsonl").read_text().splitlines(keepends=True)
        recipe["data.eval_path"] = tmp_path / "eval.jsonl"
        recipe["data.eval_path"].write_text("".join(pairs[:3]))
    expected = train(recipe, tmp_path / "cpu", task=case.task)

    # The first run stops after one step. The second saves in the background, evaluates, saves again and exports.
    for minutes in (1e-9, None):
        saving = {"train.checkpoint.save_steps": 2, "train.time_limit_minutes": minutes}
        lines = train_on(device, case, recipe | saving, tmp_path / "run")

    tolerance = 1e-4 if case.layout.get("train.precision") == "fp32" else 5e-2
    assert_same_curve(lines, expected, tolerance)
    assert_same_curve(lines[-1:], expected[-1:], tolerance, names=["eval_loss"])
    if case.task == "text" and not case.recipe.keys() & (LORA | NEW_TOKENS):
        assert_same_export(tmp_path / "run" / "model", tmp_path / "cpu" / "model", tmp_path / "model")


def assert_same_export(ours, expected, start):
    """Our model is much nearer to the expected one than the starting model is."""
    ours, expected, start = (logits_of(load_plain(folder)) for folder in (ours, expected, start))
    assert (ours - expected).norm() < 0.3 * (start - expected).norm()


def sharing_one_gpu(task, argv):
    """NCCL wants a GPU for each rank. gloo carries CUDA tensors too, so one GPU can show how its kernels round."""
    os.environ["LOCAL_RANK"] = "0"
    use_gloo_for_nccl()
    importlib.import_module(f"isotrain.tasks.train_{task}").main(argv)


@on_each_device(BITWISE_CASES)
def test_bitwise_gives_the_same_bits_on_other_ranks(case, device, settings, tmp_path):
    recipe = settings | case.recipe | {"train.bitwise": True, "train.global_batch_size": 5, "train.max_steps": 3}
    recipe |= {"model.model_path": save_tiny_model(tmp_path / "model", case.family), "train.checkpoint.save_steps": 2}
    if case.task == "text":
        recipe["data.eval_path"] = write_jsonl(tmp_path / "eval.jsonl", token_rows(9))
    train_on(device, replace(case, ranks=1), recipe, tmp_path / "one")

    if device == "gpu" and case.ranks > torch.cuda.device_count():
        argv = flags(
            recipe | {"train.precision": "bf16", "train.checkpoint.output_dir": tmp_path / "more"} | case.layout
        )
        outcome = Job(case.ranks, (__file__, "sharing_one_gpu"), case.task, argv, gpu=True).wait(400)
        assert outcome.status == 0, outcome.output
    else:
        train_on(device, case, recipe, tmp_path / "more")
    assert not differing(bits_of(tmp_path / "more"), bits_of(tmp_path / "one"))


@on_each_device(RL_CASES)
def test_rl_updates_on_what_it_sampled(case, device, tmp_path):
    recipe = rl_settings(save_policy(tmp_path / "model", case.family), tmp_path) | {"rl.beta": 0.1}
    lines = train_on(device, case, recipe, tmp_path / "run")
    assert max(column(lines, "logprob_gap")) < 0.03
    assert min(column(lines, "grad_norm")) > 0
