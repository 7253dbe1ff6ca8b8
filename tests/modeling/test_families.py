"""Each family against plain transformers, with documents longer than its windows."""

import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from isotrain.common.errors import UserError
from isotrain.data.batch import Sample, collate
from isotrain.modeling.edges.probe import choose_path
from isotrain.modeling.model import Model
from isotrain.tasks import train_text
from support import SAMPLE, assert_same_curve, flags, metrics, quick_only
from support.in_process import wrap
from support.models import FAMILIES, SLOW_FAMILIES, load_plain, logits_of, save_tiny_model
from support.ranks import attempt, spawn, train
from support.reference import loss_sum, packed_plain_loop, token_rows


def run_family(family, settings, tmp_path, **changes):
    source = save_tiny_model(tmp_path / "source", family)
    settings = settings | {"model.model_path": source, "model.tokenizer_path": SAMPLE, "train.max_steps": 2} | changes
    outcome = attempt(settings | {"train.micro_batch_size": 2, "train.checkpoint.output_dir": tmp_path / "run"}, 2)
    assert outcome.status == 0, outcome.output
    plain = load_plain(source)
    assert_same_curve(metrics(tmp_path / "run"), packed_plain_loop(plain, settings))
    exported = tmp_path / "run" / "model"
    torch.testing.assert_close(logits_of(load_plain(exported)), logits_of(plain), atol=5e-3, rtol=0)
    shapes = [{k: x.shape for k, x in load_file(folder / "model.safetensors").items()} for folder in (exported, source)]
    assert shapes[0] == shapes[1]
    return outcome.output


@pytest.mark.parametrize("family", quick_only(["gpt2", "qwen3_moe"], among=FAMILIES))
def test_family_takes_the_fast_path_and_matches(family, settings, tmp_path):
    output = run_family(family, settings, tmp_path)
    assert "Attention: per-segment attention" in output
    # transformers gives any tokenizer beside a Qwen2 model the rules of Qwen2's own, which is worth a warning.
    folders = (SAMPLE, tmp_path / "run" / "model")
    trained, served = (AutoTokenizer.from_pretrained(folder).encode("cafe\u0301 1234") for folder in folders)
    assert output.count("warning:") == output.count("AutoTokenizer reads this tokenizer's files") == (trained != served)


@pytest.mark.parametrize("family", quick_only(["bloom"], among=SLOW_FAMILIES))
def test_the_probe_finds_a_slower_correct_path(family, settings, tmp_path):
    assert SLOW_FAMILIES[family][1] in run_family(family, settings, tmp_path)


def test_ulysses_with_windows_sinks_and_experts(settings, tmp_path):
    run_family("gpt_oss", settings, tmp_path, **{"train.accelerator.ulysses_size": 2})


def probed(lm, sequence_size=1):
    model = wrap(lm)
    model.mesh.sequence_size = sequence_size
    choose_path(model, model.mesh, 64)
    return model


@pytest.mark.parametrize(
    "family", ["qwen2", "gemma2", "gemma4_text", "granite", "bloom", "llama4_text", "mamba", "hyperclovax"]
)
def test_a_batch_has_the_loss_and_gradients_of_its_documents_alone(family, tmp_path, caplog):
    source = save_tiny_model(tmp_path, family)
    model, plain = probed(load_plain(source)), load_plain(source)
    assert SLOW_FAMILIES[family][1] in caplog.text if family in SLOW_FAMILIES else not caplog.text
    rows = token_rows(3)
    ours = model.cross_entropy_sums(collate([[Sample(np.array(x["input_ids"]), np.array(x["labels"])) for x in rows]]))
    losses = [ours[0]["loss"], sum(loss_sum(plain, row)[0] for row in rows)]
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=1e-4)
    sum(losses).backward()
    gradients = [torch.cat([x.grad.flatten() for x in lm.parameters()]) for lm in (model.lm, plain)]
    assert (gradients[0] - gradients[1]).norm() <= 1e-4 * gradients[1].norm()


@pytest.mark.parametrize(("family", "packs"), [("bloom", False), ("gemma2", True), ("mixtral", True)])
def test_the_probe_works_in_bf16(family, packs, tmp_path):
    path = probed(load_plain(save_tiny_model(tmp_path, family)).bfloat16()).path
    assert path.packs == packs and path.pads and path.chunks_head


def test_rotary_tables_that_depend_on_the_batch_run_apart(settings, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    source = save_tiny_model(tmp_path / "source", "llama", max_position_embeddings=32, rope_parameters=rope)
    changes = {"model.model_path": source, "train.max_steps": 1, "train.checkpoint.output_dir": tmp_path / "run"}
    outcome = attempt(settings | changes)
    assert outcome.status == 0 and "one sample at a time" in outcome.output and "rotary tables" in outcome.output


def test_a_model_that_sees_the_future_is_refused():
    config = AutoConfig.for_model("bert", vocab_size=512, hidden_size=32, num_hidden_layers=1, num_attention_heads=2)
    config.initializer_range = 0.2
    with pytest.raises(UserError, match="see later ones"):
        probed(AutoModelForCausalLM.from_config(config))


def test_ulysses_is_refused_for_a_model_that_runs_apart(tmp_path):
    with pytest.raises(UserError, match="ulysses_size"):
        probed(load_plain(save_tiny_model(tmp_path, "bloom")), sequence_size=2)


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
    outcome = attempt(settings | {"model.trust_remote_code": True, "train.max_steps": 1})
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
    settings["train.max_steps"] = 2
    train(settings | {"train.micro_batch_size": 1}, tmp_path / "1")
    changes = {"train.micro_batch_size": 8, "train.checkpoint.output_dir": tmp_path / "8"}
    outcome = spawn(1, print_the_shapes, flags(settings | changes))
    assert outcome.status == 0, outcome.output
    assert max(map(int, re.findall(r"Samples in a pass: (\d+)", outcome.output))) >= 4
    assert_same_curve(metrics(tmp_path / "8"), metrics(tmp_path / "1"), names=("loss", "grad_norm", "balance_loss"))
