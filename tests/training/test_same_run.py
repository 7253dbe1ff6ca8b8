"""The promise: one curve, that of a plain transformers loop, on every layout."""

import pytest
import torch

from support import FSDP, MODES, SAMPLE, assert_same_curve, column, e2e, metrics, timeless, write_jsonl
from support.models import load_plain, logits_of
from support.ranks import attempt, train
from support.reference import base_settings, loss_sum, packed_plain_loop, plain_loop, streamed_rows, token_rows

RECOMPUTED = {"train.gradient_checkpointing.enable": True}
LAYOUTS = MODES | {
    "one rank": (1, {}),
    "micro-batches of 3": (1, {"train.micro_batch_size": 3}),
    "padded and recomputed": (2, {"train.pad_to_length": True, "train.micro_batch_size": 2} | RECOMPUTED),
    "offloaded, with dummy batches": (3, {FSDP + "offload": True}),
    "kept gathered": (2, {FSDP + "reshard_after_forward": False, FSDP + "reshard_after_backward": False}),
    "kept gathered after backward only": (2, {FSDP + "reshard_after_backward": False}),
    "offloaded on one rank": (1, {FSDP + "offload": True}),
    "ulysses": (2, {"train.accelerator.ulysses_size": 2}),
    "ulysses 2 x 2": (4, {"train.accelerator.ulysses_size": 2} | RECOMPUTED),
    "ulysses beyond the kv heads": (4, {"train.accelerator.ulysses_size": 4, "train.micro_batch_size": 4}),
}
E2E_LAYOUTS = ["kept gathered after backward only", "offloaded on one rank", "ulysses 2 x 2"]
COVERED = ["zero3", "ulysses"]  # by the layouts that add something to them


@pytest.fixture(scope="module")
def settings(settings):
    return settings | {"train.max_steps": 2}


@pytest.fixture(scope="module")
def plain(tiny, settings):
    model = load_plain(tiny)
    lines = packed_plain_loop(model, settings)
    with torch.no_grad():
        sums, counts = zip(*(loss_sum(model, row) for row in token_rows(3, seed=1)), strict=True)
    return lines, logits_of(model), sum(sums).item() / sum(counts)


@pytest.mark.parametrize(
    "layout", [e2e(name) if name in E2E_LAYOUTS else name for name in LAYOUTS if name not in COVERED]
)
def test_every_layout_gives_the_plain_loops_curve_evaluation_and_weights(layout, settings, plain, tmp_path):
    ranks, changes = LAYOUTS[layout]
    held_out = {"data.eval_path": write_jsonl(tmp_path / "eval.jsonl", token_rows(3, seed=1)), "train.eval_steps": 1}
    lines = train(settings | changes | held_out, tmp_path / "run", ranks)
    assert_same_curve(lines, plain[0], names=("loss", "grad_norm", "lr"))
    assert [line["step"] for line in lines if "eval_loss" in line] == [1, 2]
    assert lines[-1]["eval_loss"] == pytest.approx(plain[2], rel=1e-4)
    torch.testing.assert_close(logits_of(load_plain(tmp_path / "run" / "model")), plain[1], atol=2e-3, rtol=0)


def test_unpacked_steps_follow_the_file_with_a_short_last_step_warm_up_and_decay(tiny, tmp_path):
    rows = token_rows(18)
    settings = base_settings(tiny, write_jsonl(tmp_path / "rows.jsonl", rows), data__packing=False, data__shuffle=False)
    settings |= {"train.max_steps": 5, "train.num_train_epochs": 1, "train.optimizer.lr_decay_style": "cosine"}
    settings["train.micro_batch_size"] = 2
    lines = train(
        settings | {"train.optimizer.lr_warmup_steps": 5, "train.optimizer.weight_decay": 20}, tmp_path / "run", 2
    )
    steps = [rows[at : at + 4] for at in range(0, 18, 4)]
    assert_same_curve(lines, plain_loop(load_plain(tiny), steps, warmup=5, decay=20), names=("loss", "grad_norm", "lr"))
    assert column(lines, "samples") == [4, 4, 4, 4, 2]
    assert column(lines, "tokens") == [sum(len(row["input_ids"]) for row in step) for step in steps]
    assert column(lines, "target_tokens") == [sum(x != -100 for row in step for x in row["labels"]) for step in steps]
    assert lines[-1]["epoch"] == 1


def test_without_isolation_a_row_is_one_document(tiny, settings, tmp_path):
    lines = train(settings | {"data.isolate_documents": False, "train.micro_batch_size": 2}, tmp_path)
    steps = [
        [{name: [x for document in row for x in document[name]] for name in ("input_ids", "labels")} for row in rows]
        for rows in streamed_rows(settings, 2)
    ]
    assert_same_curve(lines, plain_loop(load_plain(tiny), steps))


def test_fewer_rows_than_ranks_and_a_warning_of_how_idle_they_are(tiny, tmp_path):
    rows = token_rows(2)
    settings = base_settings(tiny, write_jsonl(tmp_path / "rows.jsonl", rows), train__global_batch_size=2)
    outcome = attempt(settings | {"train.checkpoint.output_dir": tmp_path / "run"}, 3)
    assert outcome.status == 0 and "leaves 3 ranks 33% idle" in outcome.output, outcome.output
    assert_same_curve(metrics(tmp_path / "run"), plain_loop(load_plain(tiny), [rows]))


@pytest.mark.parametrize("ranks", [1, e2e(2)])
def test_a_deterministic_run_repeats_bit_for_bit_even_with_dropout(ranks, settings, tmp_path):
    settings = settings | {"train.enable_full_determinism": True, "model.model_config.attention_dropout": 0.3}
    first, second = (train(settings, tmp_path / name, ranks) for name in "ab")
    assert timeless(first) == timeless(second)
    assert len({(tmp_path / name / "model" / "model.safetensors").read_bytes() for name in "ab"}) == 1
    assert (
        train(settings | {"model.model_config.attention_dropout": 0.0}, tmp_path / "c")[0]["loss"] != first[0]["loss"]
    )


def test_random_weights_are_the_same_on_any_layout_and_follow_the_seed(settings, tmp_path):
    settings = settings | {"model.model_path": None, "model.config_path": SAMPLE, "train.optimizer.lr": 0}
    for name, ranks, seed in [("one", 1, 1), ("two", 2, 1), ("other", 1, 2)]:
        train(
            settings | {"train.seed": seed, "train.max_steps": 1, "train.global_batch_size": 2}, tmp_path / name, ranks
        )
    one, two, other = (load_plain(tmp_path / name / "model").state_dict() for name in ("one", "two", "other"))
    torch.testing.assert_close(one, two, atol=0, rtol=0)
    first, second = (one[f"model.layers.{layer}.mlp.up_proj.weight"] for layer in (0, 1))
    assert first.std().item() == pytest.approx(0.02, rel=0.05)
    assert not torch.equal(first, second)
    assert not torch.equal(first, other["model.layers.0.mlp.up_proj.weight"])
    assert one["model.norm.weight"].eq(1).all()


@pytest.mark.parametrize(
    "layout", ["one rank", "zero3", *map(e2e, ["ddp", "hsdp", "offloaded, with dummy batches", "ulysses"])]
)
def test_bf16_stays_near_fp32(layout, settings, plain, tmp_path):
    ranks, changes = LAYOUTS[layout]
    lines = train(settings | changes | {"train.precision": "bf16"}, tmp_path, ranks)
    assert_same_curve(lines, plain[0], rtol=2e-2)
    assert lines[0]["loss"] != pytest.approx(plain[0][0]["loss"], rel=1e-6)
