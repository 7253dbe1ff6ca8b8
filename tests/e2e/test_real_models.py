"""SmolLM2-135M on real data. `pytest -m e2e -s` prints the figures."""

import filecmp
import itertools
import json
import math
import statistics
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import SAMPLE, assert_same_curve, flags, hub_model, metrics, real_data, timeless
from support.ranks import torchrun

pytestmark = [pytest.mark.e2e, pytest.mark.xdist_group("real models")]  # one at a time, for their memory
OUT = "train.checkpoint.output_dir"


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """Other tests run beside these, and threads that share a core wait for each other."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def launch(settings, folder, task="text", ranks=1):
    arguments = flags(settings | {"train.checkpoint.output_dir": folder, "train.checkpoint.save_steps": 0})
    outcome = torchrun(ranks, f"tasks/train_{task}.py", *arguments, timeout=1500)
    assert outcome.status == 0, outcome.output
    if settings.get("train.torch_compile.enable"):
        assert "Compiled, and checked" in outcome.output and "one graph" not in outcome.output, outcome.output
    return metrics(folder)


@pytest.mark.parametrize(
    ("changes", "limit"), [({}, 3.5), ({"data.packing": False}, 3.5), ({"data.isolate_documents": False}, 6.5)]
)
def test_pretraining_on_c4(changes, limit, tmp_path):
    settings = {
        "model.model_path": hub_model("HuggingFaceTB/SmolLM2-135M"),
        "data.train_path": real_data("c4_en_1000.jsonl"),
        "data.max_seq_len": 1024,
        "train.global_batch_size": 2,
        "train.max_steps": 2,
        "train.optimizer.lr": 1e-5,
        "train.tensorboard.enable": True,
    }
    launch(settings | changes, tmp_path)
    (event,) = EventAccumulator(str(tmp_path / "runs")).Reload().Scalars("train/train_loss")
    print(changes, "train/train_loss", event.value)
    assert 2.5 < event.value < limit
    assert (tmp_path / "model" / "model.safetensors").exists()


@pytest.mark.parametrize(
    "changes", [{"train.optimizer.lr": 2e-4}, {"model.lora.enable": True, "train.optimizer.lr": 1e-3}]
)
def test_fine_tuning_on_no_robots(changes, tmp_path):
    rows = real_data("no_robots_test_messages.jsonl").read_bytes().splitlines(keepends=True)
    (tmp_path / "train.jsonl").write_bytes(b"".join(rows[:480]))
    (tmp_path / "held_out.jsonl").write_bytes(b"".join(rows[480:]))
    settings = {
        "model.model_path": hub_model("HuggingFaceTB/SmolLM2-135M"),
        "data.train_path": tmp_path / "train.jsonl",
        "data.eval_path": tmp_path / "held_out.jsonl",
        "data.max_seq_len": 512,
        "train.global_batch_size": 2,
        "train.micro_batch_size": 2,
        "train.max_steps": 10,
        "train.eval_at_start": True,
    }
    lines = launch(settings | changes, tmp_path / "run")
    before, after = lines[0]["eval_loss"], lines[-1]["eval_loss"]
    print(changes, "held-out loss", before, "->", after)
    assert math.isfinite(before) and after < before - 0.05

    model = AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "model", dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run" / "model")
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    answer = tokenizer.decode(model.generate(**inputs, max_new_tokens=40)[0, inputs["input_ids"].shape[1] :])
    print(repr(answer))
    assert "Paris" in answer


@pytest.mark.parametrize(("task", "lr"), [("dpo", 2e-5), ("reward", 1e-4)])
def test_preference_training_on_orca(task, lr, tmp_path):
    rows = real_data("orca_dpo_openai_format.jsonl").read_bytes().splitlines(keepends=True)
    (tmp_path / "train.jsonl").write_bytes(b"".join(rows[:170]))
    (tmp_path / "held_out.jsonl").write_bytes(b"".join(rows[170:]))
    settings = {
        "model.model_path": hub_model("HuggingFaceTB/SmolLM2-135M-Instruct"),
        "data.train_path": tmp_path / "train.jsonl",
        "data.eval_path": tmp_path / "held_out.jsonl",
        "data.max_seq_len": 512,
        "train.global_batch_size": 4,
        "train.micro_batch_size": 2,
        "train.checkpoint.save_hf_weights": False,
    }
    # The untrained DPO policy ties with its reference on every pair, so "before" ranks by its own mean log-probability.
    untrained = {"train.max_steps": 1, "train.optimizer.lr": 0} | ({"dpo.loss_type": "simpo"} if task == "dpo" else {})
    before = launch(settings | untrained, tmp_path / "before", task=task)[-1]
    lines = launch(settings | {"train.optimizer.lr": lr}, tmp_path / "run", task=task)
    print(task, sum(line["samples"] for line in lines), "pairs; accuracy", before["eval_accuracy"], "->", lines[-1])
    assert lines[-1]["eval_accuracy"] > 0.5


def test_the_compiled_run_follows_the_eager_one_on_two_ranks(tmp_path):
    settings = {
        "model.model_path": hub_model("HuggingFaceTB/SmolLM2-135M"),
        "data.train_path": real_data("no_robots_test_messages.jsonl"),
        "data.max_seq_len": 256,
        "train.global_batch_size": 2,
        "train.max_steps": 5,
        "train.precision": "fp32",
        "train.optimizer.lr": 1e-4,
    }
    eager = launch(settings, tmp_path / "eager", ranks=2)
    compiled = launch(settings | {"train.torch_compile.enable": True}, tmp_path / "compiled", ranks=2)
    for name in ("loss", "grad_norm"):
        print(name, "differs by", max(abs(a[name] / b[name] - 1) for a, b in zip(compiled, eager, strict=True)))
    assert_same_curve(compiled, eager, rtol=1e-4)


def test_with_bitwise_one_rank_and_two_export_the_same_bytes(tmp_path):
    source = hub_model("HuggingFaceTB/SmolLM2-135M")
    settings = {
        "model.model_path": source,
        "data.train_path": real_data("c4_en_1000.jsonl"),
        "data.max_seq_len": 32,  # bf16 is slow on most CPUs
        "train.global_batch_size": 4,
        "train.max_steps": 4,
        "train.precision": "bf16",
        "train.bitwise": True,
    }
    one, two = (launch(settings, tmp_path / str(ranks), ranks=ranks) for ranks in (1, 2))
    print("weights_fingerprint", one[-1]["weights_fingerprint"])
    assert len(one) == 4 and timeless(one) == timeless(two)
    exports = [Path(folder, "model.safetensors") for folder in (tmp_path / "1/model", tmp_path / "2/model", source)]
    assert filecmp.cmp(exports[0], exports[1], shallow=False)
    assert not filecmp.cmp(exports[0], exports[2], shallow=False)


@torch.no_grad()
def test_a_dpo_export_in_bf16_keeps_the_margin(tmp_path):
    source = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    pairs = {"data.train_path": SAMPLE / "pairs.jsonl", "data.eval_path": SAMPLE / "pairs.jsonl"}
    settings = {"model.model_path": source, "train.precision": "fp32", "train.max_steps": 20} | pairs
    evaluated = launch(settings | {"train.micro_batch_size": 8}, tmp_path, "dpo")[-1]["eval_margin"]
    tokenizer = AutoTokenizer.from_pretrained(source)

    def lead(folder):
        model, total = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), 0.0
        rows = [json.loads(line) for line in (SAMPLE / "pairs.jsonl").read_text().splitlines()]
        for row, (side, sign) in itertools.product(rows, [("chosen", 1), ("rejected", -1)]):
            chat = [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row[side]}]
            start = len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"])
            ids = torch.tensor(tokenizer.apply_chat_template(chat)["input_ids"][:-1])
            total -= sign * F.cross_entropy(model(ids[None]).logits[0, start - 1 : -1], ids[start:], reduction="sum")
        return float(total) / len(rows)

    exported = 0.1 * (lead(tmp_path / "model") - lead(source))
    print(f"eval_margin {evaluated:.4f}, and {exported:.4f} from the export")
    assert exported == pytest.approx(evaluated, rel=0.1)


@torch.no_grad()
def test_lora_on_a_base_model_learns_to_end_its_answers(tmp_path):
    settings = {"model.model_path": hub_model("HuggingFaceTB/SmolLM2-135M"), "model.lora.enable": True}
    settings |= {"data.train_path": SAMPLE / "train.jsonl", "data.max_seq_len": 128, "train.max_steps": 40}
    launch(settings | {"train.global_batch_size": 4, "train.micro_batch_size": 4, "train.optimizer.lr": 1e-3}, tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32)
    chances = []
    for line in (SAMPLE / "validation.jsonl").read_text().splitlines():
        *ids, end, _ = tokenizer.apply_chat_template(json.loads(line)["messages"])["input_ids"]
        chances.append(float(model(torch.tensor([ids])).logits[0, -1].softmax(-1)[end]))
    print(f"An answer ends with a chance of {statistics.fmean(chances):.1%}")
    assert statistics.fmean(chances) > 0.9


def test_the_fine_tuning_recipe_keeps_a_vision_models_template(tmp_path):
    source = hub_model("HuggingFaceTB/SmolVLM-256M-Instruct")
    changes = {"model.model_path": source, "train.max_steps": 2, "train.sample_eval_rows": 0, "data.max_seq_len": 128}
    outcome = torchrun(1, "tasks/train_text.py", "configs/text/finetune.yaml", *flags(changes | {OUT: tmp_path}))
    assert outcome.status == 0 and "the tokenizer's template" in outcome.output, outcome.output
    for name in ("chat_template.json", "tokenizer_config.json", "preprocessor_config.json"):
        assert filecmp.cmp(Path(source, name), tmp_path / "model" / name, shallow=False)
