import json

import pytest

from isotrain.configs import Config, DistillConfig, UserError, load_config
from isotrain.configs.keys import build, keys_of, values_of
from isotrain.configs.loader import dump_config, load_any_config

REQUIRED = ["--model.model_path", "m", "--data.train_path", "d"]
RECIPE = "model:\n  model_path: 007\ndata:\n  train_path: [a, b]\n  split: no\ntrain:\n  optimizer:\n    lr: 1e-4\n"


def load(*argv):
    return load_config(Config, [*REQUIRED, *argv])


def test_the_three_spellings_of_an_override_and_a_bare_flag():
    config = load("--train.seed", "1", "--train.pad_to_length", "train.max_steps=1e3", "--data.packing=no")
    assert (config.train.seed, config.train.pad_to_length, config.train.max_steps) == (1, True, 1000)
    assert config.data.packing is False


@pytest.mark.parametrize(
    "text", ["no", "true", "007", "1.10", "12:30", "a #b", "???", "*.jsonl", "@x", "${oc.env:HOME}", "${", "a=b"]
)
def test_text_stays_text_from_the_command_line_and_back_through_a_recipe(text, tmp_path):
    config = load("--train.wandb.name", text, "--data.train_path", f"[{text},x]")
    assert (config.train.wandb.name, config.data.train_path) == (text, [text, "x"])
    (tmp_path / "config.yaml").write_text(dump_config(config))
    assert load_config(Config, [str(tmp_path / "config.yaml")]) == config


@pytest.mark.parametrize(
    "text", ["???", r"\???", r"\\???", "${x}", r"\${x}", r"\\${x}", "${x.y}\\", "$${a${b}}", "${\n"]
)
def test_omegaconfs_syntax_in_users_text_stays_text(text, tmp_path):
    fields = {text: [text, {"inner": text}]}
    recipe = {"model": {"model_config": fields}, "data": {"split": text, "eval_path": [text]}}
    (tmp_path / "r.yaml").write_text(json.dumps(recipe))
    config = load_config(Config, [str(tmp_path / "r.yaml"), *REQUIRED, "--model.model_config.a.b", text])
    assert (config.data.split, config.data.eval_path) == (text, [text])
    assert config.model.model_config == fields | {"a.b": text}
    assert build(Config, json.loads(json.dumps(values_of(config)))) == config
    (tmp_path / "config.yaml").write_text(dump_config(config))
    assert load_config(Config, [str(tmp_path / "config.yaml")]) == config


def test_distillation_needs_a_teacher_and_is_found_by_its_section():
    with pytest.raises(UserError, match=r"set distill\.teacher_path"):
        load_config(DistillConfig, REQUIRED)
    config = load_any_config([*REQUIRED, "distill.teacher_path=t", "data.train_on=all"])
    assert (config.task, config.distill.temperature, config.distill.sft_weight) == ("distill", 1, 0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_recipe_is_converted_by_declared_type(encoding, tmp_path):
    (tmp_path / "r.yaml").write_bytes(RECIPE.replace("\n", "\r\n").encode(encoding))
    config = load_config(Config, [str(tmp_path / "r.yaml")])
    assert (config.model.model_path, config.data.split, config.train.optimizer.lr) == ("007", "no", 1e-4)


def test_layers_apply_in_order_and_replace_their_alternatives(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: configs/text/qwen3.yaml\ntrain: {seed: 1, max_steps: 5}\n")
    (tmp_path / "r.yaml").write_text("extends: base.yaml\ntrain.seed: 2\nmodel: {model_config: {rms_norm_eps: 1e-5}}\n")
    overrides = ["--model.config_path", "c", "--train.optimizer.lr_warmup_steps", "3", "--train.max_steps", "null"]
    config = load_config(Config, [str(tmp_path / "r.yaml"), *overrides, "--model.model_config.hidden_act", "gelu"])
    assert (config.train.seed, config.train.max_steps, config.data.chat_template) == (2, None, "chatml")
    assert (config.model.model_path, config.train.optimizer.lr_warmup_ratio) == (None, 0)
    assert config.model.model_config == {"rms_norm_eps": 1e-5, "hidden_act": "gelu"}


def test_a_zero_in_any_spelling_leaves_the_other_warm_up(tmp_path, warnings):
    (tmp_path / "r.yaml").write_text("extends: configs/text/qwen3.yaml\ntrain.optimizer.lr_warmup_steps: 3\n")
    config = load_config(Config, [str(tmp_path / "r.yaml"), "--train.optimizer.lr_warmup_ratio", "0.00"])
    assert config.train.optimizer.lr_warmup_steps == 3 and "does nothing" in warnings[0]


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        ("--train.max_step 5", "Did you mean train.max_steps"),
        ("--train.lr 1", "Did you mean train.optimizer.lr?"),
        ("--data.global_batch_size 4", "Did you mean train.global_batch_size"),
        ("--lr 1e-4", "Did you mean train.optimizer.lr?"),
        ("--train.optimizer adamw", "is a section"),
        ("--model.lora true", "such as model.lora.enable"),
        ("--dpo.beta 1", "Run tasks/train_dpo.py"),
        ("--train.max_steps 1.5", "train.max_steps must be a whole number"),
        ("--train.max_steps true", "whole number"),
        ("--train.max_steps -1", "at least 0"),
        ("--train.max_steps", "needs a value"),
        ("--train.optimizer.lr nan", "must be a number"),
        ("--data.packing 2", "true or false"),
        ("--train.precision bf61", "one of auto, bf16, fp32"),
        ("--train.optimizer.betas [0.9,1]", "below 1"),
        ("--train.optimizer.lr_min 1", "must not exceed"),
        ("--data.weights [1,2]", "one weight for each path"),
        ("--model.config_path c", "alternatives"),
        ("--train.eval_steps 5", "data.eval_path"),
        ("--data.train_path a b", "a glob needs quotes"),
        ("--train.checkpoint.reset_data", "needs train.checkpoint.load_path"),
    ],
)
def test_a_mistake_is_named(argv, words):
    with pytest.raises(UserError) as error:
        load(*argv.split())
    assert words in str(error.value)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("train:\n  seed: 1\n  seed: 2\n", "line 3: seed is set twice"),
        ("train:\n\tseed: 1\n", "Indent with spaces"),
        ("extends: r.yaml\n", "extends itself"),
        ("extends: configs/text/qwen.yaml\n", "Did you mean configs/text/qwen3.yaml"),
        ("- a\n", "not a recipe"),
        ("train:\n  seed: 1\ntrain:\n  max_steps: 2\n", "line 3: train is set twice"),
        ("train:\n  seed:\xa01\n", "line 2: a no-break space"),
        ("train:\n  seed:\n", "train.seed must be a whole number"),
        ("trian:\n  seed: 1\n", "r.yaml: Unknown key trian.seed. Did you mean train.seed"),
    ],
)
def test_a_mistake_in_a_recipe_is_named(text, words, tmp_path):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(UserError) as error:
        load_config(Config, [str(tmp_path / "r.yaml"), *REQUIRED])
    assert words in str(error.value)


def test_help_lists_every_key(capsys):
    with pytest.raises(SystemExit):
        load("--help")
    text = capsys.readouterr().out
    assert all(f"--{name} " in text for name in keys_of(Config))
    assert "--data.max_seq_len  (default: 2048)" in text
