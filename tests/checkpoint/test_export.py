"""Weights in, and a Hugging Face folder out."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from isotrain.tasks import cli
from support import SAMPLE, write_jsonl
from support.models import load_plain, save_tiny_model
from support.ranks import attempt, train
from support.reference import base_settings

OUT = "train.checkpoint.output_dir"


def test_small_updates_to_a_bf16_model_add_up_and_the_export_has_the_sources_type(settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", dtype=torch.bfloat16)
    settings = settings | {"model.model_path": source, "train.precision": "bf16", "train.optimizer.lr": 1e-6}
    train(settings | {"train.checkpoint.save_steps": 9}, tmp_path / "auto")
    assert cli.main(["export", str(tmp_path / "auto"), str(tmp_path / "fp32/model"), "--dtype", "fp32"]) == 0
    before, auto, fp32 = (
        load_file(x / "model.safetensors") for x in (source, tmp_path / "auto/model", tmp_path / "fp32/model")
    )
    name = "model.layers.0.mlp.up_proj.weight"
    assert (fp32[name] != before[name].float()).float().mean() > 0.95
    assert {x.dtype for x in auto.values()} == {torch.bfloat16} and auto.keys() == before.keys()
    assert [json.loads((tmp_path / x / "model/config.json").read_text())["dtype"] for x in ("auto", "fp32")] == [
        "bfloat16",
        "float32",
    ]


def test_per_expert_keys_pass_through_unchanged_when_a_rank_gets_no_expert(settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", "qwen3_moe")
    changes = {
        "model.model_path": source,
        "train.optimizer.lr": 0,
        "train.max_steps": 1,
        "train.checkpoint.save_steps": 1,
    }
    train(settings | changes, tmp_path / "run", 3)
    stored = load_file(source / "model.safetensors")
    assert any(".experts.3." in key for key in stored)
    torch.testing.assert_close(load_file(tmp_path / "run/model/model.safetensors"), stored, atol=0, rtol=0)
    assert len(train(settings | changes | {"train.max_steps": 2}, tmp_path / "run")) == 2


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda x: x.pop("model.norm.weight"), "no weights for model.norm.weight"),
        (lambda x: x.update({"model.norm.weight": torch.ones(3)}), "stored with shape [3]"),
        (lambda x: x.update({"lm_head.weight": torch.ones(512, 32)}), "its config ties them"),
        (lambda x: x["model.norm.weight"].fill_(torch.nan), "NaN"),
    ],
)
def test_weights_that_do_not_fit_are_refused(spoil, words, settings, tmp_path):
    source = save_tiny_model(tmp_path / "source")
    tensors = {key: x.clone() for key, x in load_file(source / "model.safetensors").items()}
    spoil(tensors)
    save_file(tensors, source / "model.safetensors")
    ranks = 2 if "tie" in words else 1
    attempt(settings | {"model.model_path": source, OUT: tmp_path / "run"}, ranks).assert_refused(words)


def test_the_export_stops_at_the_token_it_was_taught_and_keeps_the_sources_settings(tmp_path):
    source = save_tiny_model(tmp_path / "source", "llama")
    GenerationConfig(eos_token_id=[0, 9], repetition_penalty=1.01).save_pretrained(source)
    (tmp_path / "own.jinja").write_text(
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|stop|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    chat = [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": "Paris"}]
    settings = base_settings(source, write_jsonl(tmp_path / "chats.jsonl", [{"messages": chat}] * 4))
    train(
        settings | {"data.chat_template": tmp_path / "own.jinja", "train.max_steps": 30, "train.optimizer.lr": 2e-2},
        tmp_path / "run",
    )

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run/model")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    assert model.config.vocab_size == len(tokenizer) > 512
    assert model.generation_config.eos_token_id == [0, 9, tokenizer.vocab["<|stop|>"]]
    assert model.generation_config.repetition_penalty == 1.01
    inputs = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_tensors="pt")
    assert (
        tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0])
        == "<|user|>Where?<|stop|><|assistant|>Paris<|stop|>"
    )


@pytest.mark.parametrize(("rows", "expected", "ranks"), [(600, 600, 1), (500, 512, 2)])
def test_the_embedding_only_grows_and_keeps_its_rows(rows, expected, ranks, tmp_path):
    source = save_tiny_model(tmp_path / "source", vocab_size=rows)
    settings = base_settings(source, SAMPLE / "validation.jsonl", train__optimizer__lr=0, train__max_steps=1)
    train(settings, tmp_path / "run", ranks)
    before, after = load_plain(source), load_plain(tmp_path / "run/model")
    assert after.lm_head.weight is after.model.embed_tokens.weight and len(after.lm_head.weight) == expected
    assert torch.equal(after.lm_head.weight[:rows], before.lm_head.weight)
