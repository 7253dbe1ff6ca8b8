"""Each family against plain transformers, with documents longer than its windows."""

import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from isotrain.modeling.model import Model
from isotrain.tasks import train_text
from support import SAMPLE, assert_same_curve, e2e, flags, metrics, quick_only
from support.models import FAMILIES, SLOW_FAMILIES, load_plain, logits_of, save_tiny_model
from support.ranks import attempt, spawn
from support.reference import packed_plain_loop


def run_family(family, settings, tmp_path, ranks=2, **changes):
    source = save_tiny_model(tmp_path / "source", family)
    settings = settings | {"model.model_path": source, "model.tokenizer_path": SAMPLE, "train.max_steps": 3} | changes
    outcome = attempt(settings | {"train.micro_batch_size": 2, "train.checkpoint.output_dir": tmp_path / "run"}, ranks)
    assert outcome.status == 0, outcome.output
    plain = load_plain(source)
    assert_same_curve(metrics(tmp_path / "run"), packed_plain_loop(plain, settings))
    exported = tmp_path / "run" / "model"
    torch.testing.assert_close(logits_of(load_plain(exported)), logits_of(plain), atol=5e-3, rtol=0)
    shapes = [{k: x.shape for k, x in load_file(folder / "model.safetensors").items()} for folder in (exported, source)]
    assert shapes[0] == shapes[1]
    return outcome.output


# Between them, these reach the code that the other families reach.
QUICK_FAMILIES = ["qwen3", "qwen2", "gemma2", "gemma4_text", "granite", "gpt2", "gpt_oss", "qwen3_moe"]
QUICK_SLOW_FAMILIES = ["lfm2", "bloom", "llama4_text", "mamba2", "hyperclovax"]


@pytest.mark.parametrize("family", quick_only(QUICK_FAMILIES, among=FAMILIES))
@pytest.mark.parametrize("ranks", [1, e2e(2)])
def test_family_takes_the_fast_path_and_matches(ranks, family, settings, tmp_path):
    output = run_family(family, settings, tmp_path, ranks)
    assert "Attention: per-segment attention" in output
    # transformers gives any tokenizer beside a Qwen2 model the rules of Qwen2's own, which is worth a warning.
    folders = (SAMPLE, tmp_path / "run" / "model")
    trained, served = (AutoTokenizer.from_pretrained(folder).encode("cafe\u0301 1234") for folder in folders)
    assert output.count("warning:") == output.count("AutoTokenizer reads this tokenizer's files") == (trained != served)


@pytest.mark.parametrize("family", quick_only(QUICK_SLOW_FAMILIES, among=SLOW_FAMILIES))
@pytest.mark.parametrize("ranks", [1, e2e(2)])
def test_the_probe_finds_a_slower_correct_path(ranks, family, settings, tmp_path):
    assert SLOW_FAMILIES[family][1] in run_family(family, settings, tmp_path, ranks)


@pytest.mark.parametrize("ranks", [2, e2e(3)])
def test_a_slower_path_keeps_ranks_in_step(ranks, settings, tmp_path):
    assert SLOW_FAMILIES["lfm2"][1] in run_family("lfm2", settings, tmp_path, ranks)


def test_ulysses_with_windows_sinks_and_experts(settings, tmp_path):
    run_family("gpt_oss", settings, tmp_path, **{"train.accelerator.ulysses_size": 2})


def test_the_probe_works_in_bf16(settings, tmp_path):
    for family, words in [("lfm2", "carry state"), ("gemma2", "Attention: per-segment"), ("mixtral", "Attention: per")]:
        changes = {"model.model_path": save_tiny_model(tmp_path / family, family), "train.precision": "bf16"}
        outcome = attempt(settings | changes | {"train.checkpoint.output_dir": tmp_path / f"{family}-run"})
        assert outcome.status == 0 and words in outcome.output and "logits for every" not in outcome.output


def test_rotary_tables_that_depend_on_the_batch_run_apart(settings, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    source = save_tiny_model(tmp_path / "source", "llama", max_position_embeddings=32, rope_parameters=rope)
    outcome = attempt(settings | {"model.model_path": source, "train.checkpoint.output_dir": tmp_path / "run"})
    assert outcome.status == 0 and "one sample at a time" in outcome.output and "rotary tables" in outcome.output


def test_a_model_that_sees_the_future_is_refused(settings, tmp_path):
    config = AutoConfig.for_model("bert", vocab_size=512, hidden_size=32, num_hidden_layers=1, num_attention_heads=2)
    config.initializer_range = 0.2
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "bert")
    changes = {"model.model_path": tmp_path / "bert", "model.tokenizer_path": SAMPLE}
    attempt(settings | changes | {"train.checkpoint.output_dir": tmp_path / "run"}).assert_refused("see later ones")


def test_ulysses_is_refused_for_a_model_that_runs_apart(settings, tmp_path):
    changes = {"model.model_path": save_tiny_model(tmp_path / "lfm2", "lfm2"), "train.accelerator.ulysses_size": 2}
    attempt(settings | changes | {"train.checkpoint.output_dir": tmp_path / "run"}, 2).assert_refused("ulysses_size")


def test_a_models_own_code_runs_only_when_asked(settings, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    source = save_tiny_model(tmp_path / "source", "llama")
    (source / "own.py").write_text(
        "import pathlib, transformers\n"
        f"pathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(transformers.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    auto_map = '"auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}'
    config = source / "config.json"
    config.write_text(config.read_text().replace('"model_type": "llama"', f'"model_type": "own", {auto_map}'))
    settings = settings | {"model.model_path": source, "train.checkpoint.output_dir": tmp_path / "run"}
    attempt(settings).assert_refused("model.trust_remote_code")
    assert not (tmp_path / "ran").exists()
    outcome = attempt(settings | {"model.trust_remote_code": True})
    assert outcome.status == 0, outcome.output
    assert (tmp_path / "ran").exists() and (tmp_path / "run" / "model" / "own.py").exists()


def print_the_shapes(argv):
    run = Model.run

    def printing(self, ids, **arguments):
        if torch.is_grad_enabled():
            print("Samples in a pass:", len(ids))
        return run(self, ids, **arguments)

    Model.run = printing
    train_text.main(argv)


def test_samples_side_by_side_give_the_run_and_the_balancing_loss_of_separate_ones(settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", "llama4_text", router_aux_loss_coef=1.0)
    settings = settings | {"model.model_path": source, "data.packing": False, "train.global_batch_size": 8}
    for size in (1, 8):
        changes = {"train.micro_batch_size": size, "train.checkpoint.output_dir": tmp_path / str(size)}
        outcome = spawn(1, print_the_shapes, flags(settings | changes))
        assert outcome.status == 0, outcome.output
    assert max(map(int, re.findall(r"Samples in a pass: (\d+)", outcome.output))) >= 4
    assert_same_curve(metrics(tmp_path / "8"), metrics(tmp_path / "1"), names=("loss", "grad_norm", "balance_loss"))
