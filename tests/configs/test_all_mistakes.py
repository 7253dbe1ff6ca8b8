"""A recipe's mistakes come in one message, with hints that are close and harmless."""

import pytest

from isotrain.configs import Config, RLConfig, UserError, load_config
from isotrain.configs.loader import load_any_config
from isotrain.configs.options.tasks import TASKS

REQUIRED = ["--model.model_path", "m", "--data.train_path", "d"]
DESTRUCTIVE = [
    "model.trust_remote_code",
    "data.skip_bad_rows",
    *(f"train.checkpoint.{name}" for name in ("overwrite", "keep_last", "reset_data", "reset_schedule")),
]


def message_of(argv, schema=Config):
    with pytest.raises(UserError) as error:
        load_config(schema, argv)
    return str(error.value)


def unknown(name):
    return message_of([*REQUIRED, "rl.rewards=exact_match", f"--{name}=1"], RLConfig)


def test_mistakes_of_every_sort_in_every_layer_are_reported_at_once(tmp_path):
    (tmp_path / "base.yaml").write_text("train:\n  max_step: 5\n  seed: 1\n  seed: 2\n")
    text = "extends: base.yaml\ndata: {max_seq_len: long, weights: [1, 2], train_on: all, split: 'train[:50%]'}\n"
    (tmp_path / "r.yaml").write_text(text + "train: {precision: bf61, optimizer: {lr_min: 1, betas: [0.9]}}\n")
    message = message_of([str(tmp_path / "r.yaml"), "--data.train_path", "a", "b", "--rl.beta"], RLConfig)
    expected = [
        "base.yaml: Unknown key train.max_step",
        "base.yaml, line 4: seed is set twice",
        "r.yaml: data.max_seq_len must be a whole number",
        "r.yaml: train.precision must be one of",
        "one weight for each path",
        "can't slice or join",
        "data.train_on applies to train_text.py",
        "must not exceed train.optimizer.lr",
        "betas takes two numbers",
        "Unexpected argument 'b'",
        "--rl.beta needs a value",
        "No model is named",
        "No reward is named",
    ]
    assert [words for words in expected if words not in message] == []
    assert message.startswith(f"There are {len(expected)} mistakes"), message


@pytest.mark.parametrize(
    "argv",
    [
        "--model.model_pth m --data.train_path d",
        "--model.model_path m --data.train_path d --train.optimizer.lr 1e-3x --train.optimizer.lr_min 1e-4",
        "--model.model_path m --data.train_path d --data.eval_paht e --train.eval_steps 5",
        "--model.model_path m --data.train_path d --dpo.beta 1 --dpo.sft_weight 1",
    ],
)
def test_one_mistake_is_not_reported_again_by_its_consequences(argv):
    assert "\n" not in message_of(argv.split())


def test_a_tool_reports_the_mistakes_of_the_recipes_own_task():
    with pytest.raises(UserError, match=r"(?s)2 mistakes.*train\.sede.*dpo\.beta must be"):
        load_any_config([*REQUIRED, "--train.sede", "1", "--dpo.beta", "high"])


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("train.max_step", "train.max_steps"),
        ("train.epochs", "train.num_train_epochs"),
        ("train.batch_size", "train.global_batch_size or train.micro_batch_size"),
        ("output_dir", "train.checkpoint.output_dir"),
        ("checkpoint.save_step", "train.checkpoint.save_steps"),
        ("data.eval_steps", "train.eval_steps"),
        ("model.lora_dropout", "model.lora.dropout"),
        ("model.model_confg.rope_theta", "model.model_config"),
    ],
)
def test_a_close_name_gets_a_hint(name, meant):
    assert unknown(name).endswith(f"Did you mean {meant}?")


@pytest.mark.parametrize(
    "name",
    [
        "checkpoint.manager",
        "train.checkpoint.backend",
        "train.checkpoint.keep_epochs",
        "train.accelerator.tpu_size",
        "dpo_config.beta",
        "train.wandb.entity",
        "data.num_proc",
        "data.max_length",
        "model.attn_backend",
        "rl.top_p",
    ],
)
def test_another_trainers_key_gets_none(name):
    assert "Did you mean" not in unknown(name)


@pytest.mark.parametrize("destructive", DESTRUCTIVE)
def test_no_misspelling_points_at_a_destructive_key(destructive):
    section, _, last = destructive.rpartition(".")
    for name in [destructive[:-1], destructive + "s", last, f"train.{last}", section, destructive.upper()]:
        hint = unknown(name).partition(". ")[2]
        assert not any(key in hint for key in DESTRUCTIVE), hint


@pytest.mark.parametrize(
    ("task", "name", "typed", "switch"),
    [
        ("text", "model.lora.rank", "4", ""),
        ("text", "model.lora.alpha", "4", "model.lora.enable=true model.lora.adapter_path=a"),
        ("text", "data.weights", "[2]", ""),
        ("text", "data.eval_split", "test", ""),
        ("text", "data.isolate_documents", "false", "data.packing=false"),
        ("text", "train.optimizer.lr_min", "1e-6", "train.optimizer.lr_decay_style=constant"),
        ("text", "train.checkpoint.keep_last", "5", "train.checkpoint.save_steps=0"),
        ("text", "train.wandb.name", "mine", ""),
        ("dpo", "data.packing", "false", ""),
        ("dpo", "model.model_config.attention_dropout", "0.1", ""),
        ("rl", "rl.max_completion_length", "4096", "rl.rewards=exact_match"),
    ],
)
def test_a_key_that_the_recipe_switches_off_gets_a_warning(task, name, typed, switch, warnings):
    load_config(TASKS[task], [*REQUIRED, *switch.split(), f"{name}={typed}"])
    assert len(warnings) == 1 and warnings[0].startswith(f"{name} does nothing here")
