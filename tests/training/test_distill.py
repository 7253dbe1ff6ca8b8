"""Distillation against the formula on the full logits of plain transformers models."""

import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer

from isotrain.configs.options.tasks import DistillOptions
from isotrain.modeling.head import Head, TargetLogits, Transform
from isotrain.tasks.tools.plan import Meter
from isotrain.training.options import objectives
from support import FSDP, MODES, assert_same_curve, column, write_jsonl
from support.models import load_plain, save_tiny_model
from support.ranks import attempt, train
from support.reference import packed_plain_loop, token_rows

TEMPERATURE, SFT_WEIGHT = 2.0, 0.3
OUT = "train.checkpoint.output_dir"
LAYOUTS = {
    "ddp": MODES["ddp"],
    "hsdp": MODES["hsdp"],
    "one rank": (1, {"train.micro_batch_size": 1}),
    "ulysses": (2, {"train.accelerator.ulysses_size": 2, "train.pad_to_length": True}),
    "offload, recomputed": (3, {FSDP + "offload": True, "train.gradient_checkpointing.enable": True}),
    "zero2": MODES["zero2"],
}


@pytest.fixture(scope="module")
def settings(settings):
    return settings | {"train.micro_batch_size": 4}


def formula(teacher, temperature=TEMPERATURE, sft_weight=SFT_WEIGHT):
    def loss(student, document):
        ids, labels = torch.tensor([document["input_ids"]]), torch.tensor(document["labels"][1:])
        is_target = labels != -100
        logits = student(ids, use_cache=False).logits[0, :-1][is_target]
        with torch.no_grad():
            taught = teacher(ids, use_cache=False).logits[0, :-1][is_target]
        # A teacher's surplus rows are left out, and those that it lacks have no probability.
        width = logits.shape[1]
        taught = torch.nn.functional.pad(taught, (0, width - taught.shape[1]), value=-1e9)
        p, log_q = (taught / temperature).softmax(-1), (logits / temperature).log_softmax(-1)
        kl = torch.nn.functional.kl_div(log_q, p, reduction="sum")
        cross_entropy = torch.nn.functional.cross_entropy(logits, labels[is_target], reduction="sum")
        return temperature**2 * kl + sft_weight * cross_entropy, int(is_target.sum())

    return loss


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """It is larger than the student, of another family, and its head isn't tied."""
    return save_tiny_model(tmp_path_factory.mktemp("teacher"), "llama", seed=1, hidden_size=48, num_hidden_layers=3)


@pytest.fixture(scope="module")
def recipe(settings, teacher):
    options = {"teacher_path": teacher, "temperature": TEMPERATURE, "sft_weight": SFT_WEIGHT}
    return settings | {f"distill.{name}": value for name, value in options.items()}


@pytest.fixture(scope="module")
def expected(settings, tiny, teacher):
    return packed_plain_loop(load_plain(tiny), settings, loss=formula(load_plain(teacher).eval()))


@pytest.mark.e2e
def test_the_other_layouts_give_the_formulas_curve(recipe, expected, tmp_path):
    """Each takes one step of the run."""
    one_step = {"train.checkpoint.save_steps": 1, "train.time_limit_minutes": 1e-9}
    for layout in ("hsdp", "offload, recomputed", "zero2", "one rank"):
        ranks, changes = LAYOUTS[layout]
        lines = train(recipe | one_step | changes, tmp_path, ranks, task="distill")
    assert_same_curve(lines, expected)


def test_it_resumes_on_other_layouts_and_only_with_its_teacher(recipe, expected, teacher, tiny, tmp_path):
    held_out = token_rows(5, seed=7)
    recipe = recipe | {"train.checkpoint.save_steps": 1, "data.eval_path": write_jsonl(tmp_path / "e.jsonl", held_out)}
    one_step = {"train.time_limit_minutes": 1e-9}
    train(recipe | one_step | LAYOUTS["ddp"][1], tmp_path / "run", 2, task="distill")
    train(recipe | one_step | LAYOUTS["ulysses"][1], tmp_path / "run", 2, task="distill")
    changed = recipe | {"distill.teacher_path": tiny, OUT: tmp_path / "run"}
    attempt(changed, task="distill").assert_refused("another recipe", "teacher")
    lines = train(recipe, tmp_path / "run", 2, task="distill")

    assert_same_curve(lines, expected)
    parts = [TEMPERATURE**2 * line["teacher_kl"] + SFT_WEIGHT * line["cross_entropy"] for line in lines]
    assert parts == pytest.approx(column(lines, "loss"), rel=1e-5)
    loss, student = formula(load_plain(teacher).eval(), sft_weight=0), load_plain(tmp_path / "run" / "model")
    sums, counts = zip(*(loss(student, row) for row in held_out), strict=True)
    assert lines[-1]["eval_teacher_kl"] == pytest.approx(sum(sums).item() / sum(counts) / TEMPERATURE**2, rel=1e-4)


@pytest.mark.parametrize(
    ("student_family", "student_changes", "teacher_family", "teacher_changes"),
    [
        ("hyperclovax", {"vocab_size": 520}, "gemma2", {}),  # a head that can't be chunked, and a capped one
        pytest.param("granite", {}, "hyperclovax", {"vocab_size": 530}, marks=pytest.mark.e2e),
        pytest.param("qwen3_moe", {}, "mamba", {}, marks=pytest.mark.e2e),  # a teacher that can't be packed
        pytest.param("lfm2", {}, "qwen3_5_text", {}, marks=pytest.mark.e2e),
        pytest.param("llama", {}, "qwen3_moe", {}, marks=pytest.mark.e2e),
    ],
)
def test_other_families_and_paddings(
    student_family, student_changes, teacher_family, teacher_changes, settings, tmp_path
):
    student = save_tiny_model(tmp_path / "student", student_family, **student_changes)
    teacher = save_tiny_model(tmp_path / "teacher", teacher_family, seed=1, **teacher_changes)
    settings = settings | {"model.model_path": student, "train.max_steps": 2}
    lines = train(settings | {"distill.teacher_path": teacher}, tmp_path / "run", 2, task="distill")
    loss = formula(load_plain(teacher).eval(), temperature=1, sft_weight=0)
    assert_same_curve(lines, packed_plain_loop(load_plain(student), settings, loss=loss))


def add_a_token(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|new|>"]})
    tokenizer.save_pretrained(folder)


def drop_the_merges(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["merges"] = []
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


@pytest.mark.parametrize(
    ("key", "change", "words"),
    [
        ("distill.teacher_path", add_a_token, "model.tokenizer_path"),
        ("model.model_path", add_a_token, "lacks <|new|>"),
        ("distill.teacher_path", drop_the_merges, "splits text differently"),
    ],
)
def test_another_tokenizer_is_refused(key, change, words, recipe, tmp_path):
    change(shutil.copytree(recipe[key], tmp_path / "model"))
    outcome = attempt(recipe | {key: tmp_path / "model", OUT: tmp_path / "run"}, task="distill")
    outcome.assert_refused("another tokenizer", words)


def test_tensors_of_the_vocabularys_width_do_not_grow_with_the_targets():
    width, vocabulary = 8, 2000
    weight = torch.randn(vocabulary, width, requires_grad=True)
    head = Head(weight, None, Transform(), chunk_targets=32)

    def peak_bytes(count):
        hidden, targets = torch.randn(count, width, requires_grad=True), torch.zeros(count, dtype=torch.int64)
        taught = TargetLogits(torch.randn(count, width), Head(weight.detach(), None, Transform(), chunk_targets=32))

        def loss(*arguments):
            return objectives._kl_losses(DistillOptions("teacher"), *arguments)

        with Meter([]) as meter:
            head.token_loss_sums(hidden, targets, loss, [taught])["loss"].backward()
        return meter.peak

    bytes_for_each_further_target = (peak_bytes(320) - peak_bytes(64)) / 256
    assert bytes_for_each_further_target < 0.02 * 4 * vocabulary
