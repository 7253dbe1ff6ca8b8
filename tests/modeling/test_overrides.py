"""`model.model_config` gives the config that was asked for, and changes nothing else."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from isotrain.common.errors import UserError
from isotrain.configs.schema import ModelConfig
from isotrain.modeling.edges.hf_config import load_hf_config
from isotrain.modeling.options.overrides import check_overrides_kept
from support import SAMPLE, assert_same_curve
from support.models import save_tiny_model
from support.ranks import attempt, train
from support.reference import packed_plain_loop

OUT = "train.checkpoint.output_dir"
YARN = {"rope_scaling.rope_type": "yarn", "rope_scaling.factor": 4}
NEW_FORM = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
GEMMA3 = {"model_type": "gemma3", "text_config": {"num_hidden_layers": 12}}
OWN_WINDOWS = {"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"] * 2}
OLD_FORM = {"rope_theta": 1e6, "rope_scaling": None}


@pytest.fixture
def overridden(tmp_path):
    def load(stored, overrides):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3", "num_hidden_layers": 4} | stored))
        return load_hf_config(ModelConfig(config_path=str(tmp_path), model_config=overrides))

    return load


def as_keys(overrides):
    return {f"model.model_config.{name}": value for name, value in overrides.items()}


def test_yarn_trains_and_is_exported_with_the_sources_theta(settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", **NEW_FORM)
    settings = settings | as_keys(YARN) | {"model.model_path": source, "train.max_steps": 2}
    lines = train(settings, tmp_path / "run")

    rope = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e6, "original_max_position_embeddings": 4096}
    plain = AutoModelForCausalLM.from_pretrained(source, rope_parameters=dict(rope), dtype=torch.float32)
    assert_same_curve(lines, packed_plain_loop(plain, settings))
    assert AutoConfig.from_pretrained(tmp_path / "run" / "model").rope_parameters == rope


@pytest.mark.parametrize("stored", [NEW_FORM, OLD_FORM], ids=["new", "old"])
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (YARN, ("yarn", 4, 1e6)),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, ("linear", 2, 1e6)),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, ("linear", 2, 1e6)),
        ({"rope_theta": 5e5}, ("default", None, 5e5)),
        ({"rope_parameters.rope_theta": 5e5} | YARN, ("yarn", 4, 5e5)),
    ],
)
def test_either_spelling_of_the_rope_applies_to_either_form(stored, overrides, expected, overridden):
    rope = overridden(stored, overrides).rope_parameters
    assert (rope["rope_type"], rope.get("factor"), rope["rope_theta"]) == expected


def test_one_field_of_a_scaling_leaves_its_others_and_null_removes_them(overridden):
    rope = {"rope_type": "yarn", "factor": 2.0, "beta_fast": 16.0, "original_max_position_embeddings": 64}
    stored = {"rope_theta": 1e6, "rope_scaling": rope}
    assert overridden(stored, {"rope_scaling.factor": 8.0}).rope_parameters == rope | {"factor": 8, "rope_theta": 1e6}
    assert overridden(stored, {"rope_scaling": None}).rope_parameters == NEW_FORM["rope_parameters"]


def test_a_multimodal_models_overrides_go_to_its_text_model_and_full_attention(overridden):
    stored = {"model_type": "gemma3", "text_config": {"num_hidden_layers": 12, "rope_theta": 2e6}}
    config = overridden(stored, YARN | {"num_hidden_layers": 6, "vision_config.patch_size": 7})
    rope = config.text_config.rope_parameters
    assert (rope["full_attention"]["rope_type"], rope["full_attention"]["rope_theta"]) == ("yarn", 2e6)
    assert rope["sliding_attention"] == {"rope_type": "default", "rope_theta": 1e4}
    assert (len(config.text_config.layer_types), config.vision_config.patch_size) == (6, 7)


@pytest.mark.parametrize(
    ("family", "fields", "overrides"),
    [
        ("qwen3", {"num_hidden_layers": 4}, {"num_hidden_layers": 6}),
        ("gpt2", {}, {"num_hidden_layers": 3, "hidden_size": 48}),
        ("smollm3", {"num_hidden_layers": 8}, {"num_hidden_layers": 12}),
        ("llama4_text", {"num_hidden_layers": 8}, {"num_hidden_layers": 4}),
        ("qwen2", {"num_hidden_layers": 4, "use_sliding_window": True}, {"max_window_layers": 2}),
        ("gemma4_text", {"num_hidden_layers": 6, "global_head_dim": 8}, {"num_hidden_layers": 12}),
    ],
)
def test_a_stored_config_becomes_the_one_that_transformers_builds_anew(family, fields, overrides, overridden):
    stored = AutoConfig.for_model(family, **fields).to_dict()
    expected = AutoConfig.for_model(family, **fields | overrides).to_dict()
    assert overridden(stored, overrides).to_dict() | {"_name_or_path": ""} == expected != stored


@pytest.mark.parametrize(
    ("stored", "overrides", "words"),
    [
        ({}, {"sliding_window": 16}, "sliding_window should be 16, but a qwen3 config makes it None"),
        ({}, {"rope_scaling.factor": 4}, "Set its rope_type too"),
        ({}, YARN | {"rope_scaling.beta_fats": 8}, "Did you mean beta_fast"),
        ({}, YARN | {"rope_scaling.rope_type": None}, "rope_type must be one of"),
        ({}, {"rope_theta": 1e5, "rope_parameters.rope_theta": 2e5}, "another override replaces that"),
        ({}, {"model_type": "llama"}, "model_type can't be changed"),
        ({}, {"hiden_size": 8, "colour": 1}, "2 mistakes"),
        ({"model_type": "gpt2"}, {"rope_parameters.rope_theta": 1e5}, "has no field"),
        ({"model_type": "gpt2"}, {"n_embd": 24, "hidden_size": 48}, "both set n_embd"),
        ({"model_type": "gemma3_text"}, {"rope_parameters.rope_theta": 1e5}, "rope_parameters.full_attention"),
        ({}, {"rope_parameters.full_attention": {"rope_theta": 1e5}}, "has no field full_attention"),
        ({}, {"rope_local_base_freq": 5e4}, "doesn't fit this model's rope"),
        (GEMMA3, {"text_config": {"num_hidden_layers": -1}}, "must be a whole number"),
        (GEMMA3, {"text_config": {"num_hidden_layers": 2.5}}, "must be a whole number"),
        (GEMMA3, {"text_config": {"num_hidden_layers": 10**9}}, "must be a whole number"),
        (OWN_WINDOWS, {"max_window_layers": 1}, "has layer_types of its own"),
    ],
)
def test_an_override_that_would_not_take_effect_is_refused(stored, overrides, words, overridden):
    with pytest.raises(UserError, match=r"model\.model_config") as error:
        overridden(stored, overrides)
    assert words in str(error.value)


def test_a_field_that_the_class_turns_into_others_takes_effect(overridden):
    rope = overridden(GEMMA3, {"rope_local_base_freq": 5e4}).text_config.rope_parameters
    assert (rope["sliding_attention"]["rope_theta"], rope["full_attention"]["rope_theta"]) == (5e4, 1e6)
    config = overridden({"model_type": "gemma4_text", "global_head_dim": 8}, {"global_head_dim": 16})
    assert config.per_layer_config[3].head_dim == 16


def test_a_models_own_code_may_have_its_own_kind_of_rope(overridden, monkeypatch):
    monkeypatch.setattr(type(AutoConfig.for_model("qwen3")), "__module__", "transformers_modules.own")
    assert overridden({}, {"rope_scaling.rope_type": "own"}).rope_parameters["rope_type"] == "own"


@pytest.mark.parametrize("overrides", [{"text_config.vocab_size": 4096}, {"text_config": {"vocab_size": 4096}}])
def test_an_overridden_vocabulary_is_not_fitted_to_the_tokenizer(overrides, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GEMMA3))
    config = ModelConfig(config_path=str(tmp_path), tokenizer_path=str(SAMPLE), model_config=overrides)
    assert load_hf_config(config).text_config.vocab_size == 4096


def test_a_change_that_does_not_follow_from_the_overrides_is_refused(overridden, monkeypatch):
    """The class stands for any that loses a field when it is built again, as the rope's theta once was lost."""
    kind = type(AutoConfig.for_model("qwen3"))
    from_dict = kind.from_dict

    def forgetful(fields, **options):
        if not options:  # which only loading the file passes
            fields.pop("rms_norm_eps")
        return from_dict(fields, **options)

    monkeypatch.setattr(kind, "from_dict", forgetful)
    with pytest.raises(UserError, match=r"would also change rms_norm_eps from 0\.5 to 1e-06"):
        overridden({"rms_norm_eps": 0.5}, {"attention_dropout": 0.1})


@pytest.mark.parametrize(("task", "field", "value"), [("text", "vocab_size", 100), ("reward", "pad_token_id", 0)])
def test_an_override_that_the_run_would_replace_is_refused(task, field, value, tmp_path):
    data = SAMPLE / ("pairs.jsonl" if task == "reward" else "train.jsonl")
    settings = {"model.config_path": SAMPLE, "data.train_path": data, OUT: tmp_path} | as_keys({field: value})
    attempt(settings, task=task).assert_refused(f"model.model_config.{field} is {value}, but the model gets")


def test_added_tokens_may_grow_an_overridden_vocabulary():
    config = ModelConfig(config_path=str(SAMPLE), model_config={"vocab_size": 512})
    grown = AutoConfig.from_pretrained(SAMPLE, vocab_size=514)
    check_overrides_kept(config, grown)
    config.model_config["vocab_size"] = 100
    with pytest.raises(UserError, match="gets 514"):
        check_overrides_kept(config, grown)


def test_the_export_stops_at_an_overridden_eos_token(settings, tmp_path):
    train(settings | as_keys({"eos_token_id": 2}) | {"train.max_steps": 1}, tmp_path)
    assert AutoConfig.from_pretrained(tmp_path / "model").eos_token_id == 2
    assert GenerationConfig.from_pretrained(tmp_path / "model").eos_token_id == [0, 2]
