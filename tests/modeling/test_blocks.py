"""Options for speed and memory change neither the curve nor the names."""

import json

import pytest
from transformers.models.qwen3.modeling_qwen3 import Qwen3MLP

from isotrain.modeling.edges import build
from isotrain.modeling.options import flash
from isotrain.tasks import train_text
from support import assert_same_curve, e2e, flags, metrics
from support.flash import cpu_flash
from support.models import load_plain, save_tiny_model
from support.ranks import spawn, train
from support.reference import packed_plain_loop

RECOMPUTE = {"train.gradient_checkpointing.enable": True}
SELECTIVE = RECOMPUTE | {"train.gradient_checkpointing.selective": True}
OUT = "train.checkpoint.output_dir"


@pytest.fixture(scope="module")
def wide(settings, tmp_path_factory):
    """Wide enough for oneDNN's matmuls, and with biases."""
    shape = {"hidden_size": 128, "intermediate_size": 160, "head_dim": 32, "initializer_range": 0.1}
    source = save_tiny_model(tmp_path_factory.mktemp("wide"), "llama", attention_bias=True, **shape)
    settings = settings | {"model.model_path": source, "train.max_steps": 3}
    return settings, packed_plain_loop(load_plain(source), settings)


@pytest.mark.parametrize(("ranks", "changes"), [(2, RECOMPUTE), e2e(1, SELECTIVE)])
def test_recomputation(ranks, changes, wide, tmp_path):
    assert_same_curve(train(wide[0] | changes, tmp_path, ranks), wide[1])


def with_onednn(argv):
    build.onednn_is_faster = lambda: True
    train_text.main(argv)


@pytest.mark.parametrize("ranks", [1, e2e(2)])
def test_onednn_on_any_processor(ranks, wide, tmp_path):
    outcome = spawn(ranks, with_onednn, flags(wide[0] | SELECTIVE | {OUT: tmp_path}))
    assert outcome.status == 0, outcome.output
    assert_same_curve(metrics(tmp_path), wide[1])


@pytest.mark.parametrize("family", ["gpt_oss", e2e("qwen3_moe"), e2e("gemma2"), e2e("gpt2")])
def test_selective_recomputation_of_other_blocks(family, settings, tmp_path):
    settings = settings | {"model.model_path": save_tiny_model(tmp_path / "source", family), "train.max_steps": 2}
    expected = packed_plain_loop(load_plain(tmp_path / "source"), settings)
    assert_same_curve(train(settings | SELECTIVE, tmp_path / "run"), expected)


def through_flash(argv):
    build.has_flash, flash._LEAST_PROMPT = lambda *_: True, 120
    with cpu_flash() as calls:
        train_text.main(argv)
    assert calls


def test_a_whole_run_through_the_flash_call(wide, tmp_path):
    outcome = spawn(1, through_flash, flags(wide[0] | {"train.pad_to_length": True, OUT: tmp_path}))
    assert outcome.status == 0 and "variable-length flash attention" in outcome.output, outcome.output
    assert_same_curve(metrics(tmp_path), wide[1])


def without_the_flash_kernel(argv):
    build.has_flash, flash._LEAST_PROMPT = lambda *_: True, 120
    train_text.main(argv)


def test_the_probe_turns_off_a_flash_kernel_that_fails(wide, tmp_path):
    outcome = spawn(2, without_the_flash_kernel, flags(wide[0] | {OUT: tmp_path}))
    assert outcome.status == 0 and "Flash attention is not used" in outcome.output, outcome.output
    assert_same_curve(metrics(tmp_path), wide[1])


def test_the_profiler_writes_a_chrome_trace(settings, tmp_path):
    train(settings | {"train.profile.enable": True}, tmp_path, 2)
    names = [event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]]
    assert names.count("Optimizer.step#AdamW.step") == 1 and "aten::mm" in names


def with_a_result_changed_in_place(argv):
    Qwen3MLP.forward = lambda mlp, states: mlp.down_proj(mlp.up_proj(states).mul_(2) * mlp.gate_proj(states))
    train_text.main(argv)


def test_selective_recomputation_refuses_a_result_that_is_changed_in_place(settings, tmp_path):
    outcome = spawn(1, with_a_result_changed_in_place, flags(settings | SELECTIVE | {OUT: tmp_path}))
    outcome.assert_refused("gradient_checkpointing.selective", "in place")
