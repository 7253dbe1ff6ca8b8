"""What a recipe's YAML may hold besides plain values: references, anchors and merge keys."""

import json

import pytest
import yaml
from omegaconf import OmegaConf

from isotrain.configs import Config, UserError, load_config
from isotrain.configs.keys import values_of
from isotrain.configs.loader import dump_config

REQUIRED = ["--model.model_path", "owner/name", "--data.train_path", "d"]


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("PLACE", "/scratch/me")
    monkeypatch.setenv("STEPS", "12")
    monkeypatch.delenv("UNSET", raising=False)

    def load(text, *overrides, name="r.yaml"):
        (tmp_path / name).write_text(text)
        return load_config(Config, [str(tmp_path / name), *REQUIRED, *overrides])

    return load


def named(text):
    return json.dumps({"train": {"seed": 7, "wandb": {"enable": True, "name": text}}})


def test_an_environment_variable_names_the_folder(load, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    config = load("train:\n  checkpoint:\n    output_dir: ${oc.env:HOME}/run\n")
    assert config.train.checkpoint.output_dir == "/home/me/run"


@pytest.mark.parametrize(
    "text",
    [
        "${oc.env:PLACE}/a-${train.seed}",
        "${oc.env:UNSET,other}",
        "${oc.env:UNSET,'a b'}",
        "${oc.env:UNSET,${oc.env:PLACE}}/x",
        "${oc.env:UNSET,null}",
        r"\${train.seed}",
        r"a\\${train.seed}",
    ],
)
def test_a_reference_gives_what_omegaconf_gives(text, load):
    assert load(named(text)).train.wandb.name == OmegaConf.create(named(text)).train.wandb.name


@pytest.mark.parametrize("text", ["${x}", "${now:%Y}", "${oc.decode:1}", "${eval:1+1}", "$PLACE", "^a${2}", "${train}"])
def test_all_else_stays_text(text, load):
    assert load(named(text)).train.wandb.name == text


def test_what_a_variable_or_an_override_holds_is_not_resolved_again(load, monkeypatch):
    monkeypatch.setenv("PLACE", "${train.seed}")
    config = load(named("${oc.env:PLACE} ${train.wandb.project}"), "--train.wandb.project", "${oc.env:STEPS}")
    assert config.train.wandb.name == "${train.seed} ${oc.env:STEPS}"
    assert load(dump_config(config)) == config


def test_a_reference_is_to_the_final_value_and_takes_its_keys_type(load, tmp_path):
    (tmp_path / "base.yaml").write_text("data:\n  eval_path: ${data.train_path}\ntrain.eval_steps: ${train.max_steps}")
    text = "extends: base.yaml\ntrain.max_steps: ${oc.env:STEPS}\n"
    text += "model.model_config.max_position_embeddings: ${data.max_seq_len}\n"
    config = load(text, "--data.train_path", "[a,b]")
    assert (config.train.eval_steps, config.data.eval_path) == (12, ["a", "b"])
    assert config.model.model_config == {"max_position_embeddings": 2048}
    assert load(text, "--train.max_steps", "5").train.eval_steps == 5


def test_a_default_stays_text_and_a_number_is_written_as_its_key_holds_it(load):
    config = load("train.optimizer.lr: 1e-4\ntrain.checkpoint.output_dir: ${oc.env:UNSET,1.10}/${train.optimizer.lr}")
    assert config.train.checkpoint.output_dir == "1.10/0.0001"


def test_a_field_and_a_base_may_be_references(load, tmp_path, monkeypatch):
    monkeypatch.setenv("BASE", "base.yaml")
    (tmp_path / "base.yaml").write_text("model.model_config:\n  a: 4\n  b: ${model.model_config.a}\n")
    assert load("extends: ${oc.env:BASE}", "--model.model_config.a", "5").model.model_config == {"a": 5, "b": 5}


def test_a_variable_that_is_unset_matters_only_if_its_value_is_used(load):
    text = "train.checkpoint.output_dir: ${oc.env:UNSET}/run"
    with pytest.raises(UserError, match=r"r\.yaml: train\.checkpoint\.output_dir: .* UNSET is not set"):
        load(text)
    assert load(text, "--train.checkpoint.output_dir", "here").train.checkpoint.output_dir == "here"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("train:\n  seed: ${train.max_steps}\n  max_steps: ${train.seed}\n", "refers to itself"),
        ("train.checkpoint.output_dir: run-${train.max_steps}\n", "is unset"),
        ("train.seed: ${oc.env:PLACE}\n", "must be a whole number, not '/scratch/me'"),
        ("train:\n  <<: 3\n", "line 2: not valid YAML (expected a mapping"),
        ("x-a: &a {seed: 1}\ntrian: *a\n", "Did you mean train.seed"),
        ("trian: {seed: &one 1, max_steps: 5}\ntrain.eval_steps: *one\n", "Did you mean train.max_steps"),
        ("trian: &unused\n  seed: 1\n", "Did you mean train.seed"),
        ("train:\n  seed:\xa01\n  max_steps: 2\n", "no-break spaces"),
    ],
)
def test_a_mistake_is_named(text, words, load):
    with pytest.raises(UserError) as error:
        load(text)
    assert words in str(error.value)


@pytest.mark.parametrize("text", ["${train.sede}", "${PLACE}"])
def test_text_that_was_likely_meant_as_a_reference_gets_a_warning(text, load, warnings):
    assert load(named(text)).train.wandb.name == text
    assert len(warnings) == 1 and f"{text} stays text" in warnings[0]


def test_an_earlier_releases_config_yaml_repeats_its_run(load, tmp_path):
    """It holds its run's values with nothing escaped."""
    (tmp_path / "run.json").write_text(json.dumps({"recipe": {"train.wandb.name": "${oc.env:PLACE}"}}))
    assert load(named("${oc.env:PLACE}"), name="config.yaml").train.wandb.name == "${oc.env:PLACE}"


MERGES = """
bases:
  - &base {lr: 0.5, weight_decay: 0.1}
x-more: &more {lr: 0.25, eps: 0.125, weight_decay: 0.2}
train:
  optimizer:
    weight_decay: 0.3
    <<: [*base, *more]
"""


def test_merge_keys_give_what_yaml_gives(load):
    expected = yaml.safe_load(MERGES)["train"]["optimizer"]
    assert expected == {"lr": 0.5, "eps": 0.125, "weight_decay": 0.3}
    assert expected.items() <= vars(load(MERGES).train.optimizer).items()


def test_a_number_or_a_boolean_may_be_in_quotes(load):
    quoted = load("train: {max_steps: '20', pad_to_length: 'true', optimizer: {betas: [\"0.5\", '0.75']}}")
    bare = load("train: {max_steps: 20, pad_to_length: true, optimizer: {betas: [0.5, 0.75]}}")
    assert values_of(quoted) == values_of(bare) and bare.train.max_steps == 20


def test_a_field_of_no_declared_type_is_read_as_yaml_reads_it_and_comes_back_the_same(load):
    fields = "{a: no, b: 'no', c: Off, d: 4, e: low, f: null}"
    config = load(f"data.chat_template_kwargs: {fields}", "--data.chat_template_kwargs.g", '"7"')
    assert config.data.chat_template_kwargs == yaml.safe_load(fields) | {"g": "7"}
    assert load(dump_config(config)) == config
