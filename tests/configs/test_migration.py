"""Recipes for VeOmni, TRL and axolotl."""

import dataclasses
import re

import pytest
import trl
import yaml
from trl.scripts.grpo import GRPOScriptArguments

from isotrain.configs import Config, UserError, load_config
from isotrain.configs.keys import keys_of, members_of, values_of
from isotrain.configs.loader import load_any_config
from isotrain.configs.options.tasks import TASKS
from support import FSDP, ROOT, SAMPLE, flags
from support.ranks import attempt

SHARED = {
    "model.model_path": "some/model",
    "data.train_path": "chats",
    "data.data_type": "conversation",
    "data.chat_template": "chatml",
    "data.text_keys": "messages",
    "train.global_batch_size": 4,
    "train.num_train_epochs": 2,
}
OURS = SHARED | {
    "train.optimizer.lr": 3e-4,
    "train.gradient_checkpointing.enable": True,
    "train.precision": "fp32",
    FSDP + "reshard_after_forward": False,
    "train.checkpoint.output_dir": "out",
}
DIFFERING = {"data.train_size": 9000, "train.bsz_warmup_ratio": 0.01}
UNNEEDED = {
    "model.ops_implementation.attn_implementation": "flash_attention_2",
    "data.dyn_bsz_buffer_size": 100,
    "train.accelerator.offload.enable_activation": False,
    "train.init_device": "meta",
    "train.empty_cache_steps": 50,
    "train.checkpoint.manager": "dcp",
    "train.checkpoint.save_epochs": 1,
}
# VeOmni has had three layouts of its keys.
NESTED = {
    "train.optimizer.lr": 3e-4,
    "train.gradient_checkpointing.enable": True,
    FSDP + "fsdp_mode": "fsdp1",
    FSDP + "full_shard": False,
    FSDP + "mixed_precision.enable": False,
    "train.checkpoint.output_dir": "out",
}
FLAT = {
    "train.optimizer": "adamw",
    "train.lr": 3e-4,
    "train.enable_gradient_checkpointing": True,
    "train.data_parallel_mode": "fsdp1",
    "train.enable_full_shard": False,
    "train.enable_mixed_precision": False,
    "train.expert_parallel_size": 1,
    "train.output_dir": "out",
}
UNDER_MODEL = {
    "model.optimizer.lr": 3e-4,
    "model.accelerator.gradient_checkpointing.enable": True,
    "model.accelerator.dp_replicate_size": -1,
    "model.accelerator.init_device": "meta",
    "model.accelerator.fsdp_config.reshard_after_forward": False,
    "model.accelerator.fsdp_config.mixed_precision.enable": False,
    "train.checkpoint.output_dir": "out",
}


def write_recipe(folder, settings):
    tree = {}
    for name, value in settings.items():
        *sections, last = name.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[last] = value
    (folder / "recipe.yaml").write_text(yaml.safe_dump(tree, sort_keys=False))
    return str(folder / "recipe.yaml")


@pytest.mark.parametrize("theirs", [NESTED, FLAT, UNDER_MODEL])
def test_veomnis_recipe_gives_the_config_that_ours_does(theirs, tmp_path):
    recipe = write_recipe(tmp_path, SHARED | theirs | UNNEEDED | DIFFERING)
    assert values_of(load_config(Config, [recipe])) == values_of(load_config(Config, flags(OURS)))


def test_veomnis_recipe_for_dpo_loads_for_its_task_and_for_the_tools(tmp_path):
    theirs = {"data.data_type": "dpo", "data.text_keys": "auto", "dpo_config.beta": 0.3}
    theirs |= {"dpo_config.loss_type": "sigmoid", "dpo_config.label_smoothing": 0.0}
    theirs |= {"dpo_config.reference_free": False, "dpo_config.refer_model_precision": "bfloat16"}
    recipe = write_recipe(tmp_path, SHARED | theirs)
    config = load_config(TASKS["dpo"], [recipe])
    assert (config.dpo.beta, config.data.data_type) == (0.3, "auto") and load_any_config([recipe]) == config
    with pytest.raises(UserError, match="Run tasks/train_dpo"):
        load_config(Config, [recipe])
    for change in ("dpo_config.label_smoothing=0.1", "dpo_config.reference_free=true", "dpo_config.loss_type=ipo"):
        with pytest.raises(UserError, match="can't follow"):
            load_any_config([recipe, change])


def test_it_trains_with_one_notice_and_one_warning(tiny, tmp_path):
    recipe = write_recipe(tmp_path, SHARED | NESTED | UNNEEDED | DIFFERING)
    changes = {"model.model_path": tiny, "data.train_path": SAMPLE / "train.jsonl", "data.max_seq_len": 64}
    changes |= {"train.max_steps": 1, "train.checkpoint.output_dir": tmp_path / "run"}
    outcome = attempt(changes, recipe=[recipe])
    assert outcome.status == 0, outcome.output
    (notice,) = [line for line in outcome.output.splitlines() if line.startswith("Passed over")]
    (warning,) = [line for line in outcome.output.splitlines() if line.startswith("warning:")]
    assert all(name in notice for name in UNNEEDED) and all(name in warning for name in DIFFERING)
    assert "full size from the first step" in warning and "train.max_tokens" in warning
    assert "init_device" not in (tmp_path / "run/config.yaml").read_text()


def test_an_override_wins_in_either_spelling(tmp_path, warnings):
    recipe = write_recipe(tmp_path, SHARED | FLAT | {"train.bsz_warmup_ratio": 0.1})
    config = load_config(Config, [recipe, "--train.lr", "1e-3", "--train.precision=bf16", "--train.bsz_warmup_ratio=0"])
    assert (config.train.optimizer.lr, config.train.precision) == (1e-3, "bf16")
    assert warnings == []


def test_in_one_layer_our_key_wins(tmp_path):
    recipe = write_recipe(tmp_path, SHARED | {FSDP + "reshard_after_forward": False, FSDP + "full_shard": True})
    assert not load_config(Config, [recipe]).train.accelerator.fsdp_config.reshard_after_forward


def test_veomnis_lora_recipe(tmp_path):
    theirs = {"rank": 8, "alpha": 4, "lora_modules": ["q_proj", "v_proj"], "use_rslora": False}
    lora = load_config(Config, [write_recipe(tmp_path, SHARED | {"model.lora_config": theirs})]).model.lora
    assert (lora.enable, lora.rank, lora.alpha, lora.target_modules) == (True, 8, 4, ["q_proj", "v_proj"])


MUON = {"type": "muon", "lr": 1e-3, "weight_decay": 0.1}
MUON_AS_OURS = {"muon_lr": "1e-3", "muon_weight_decay": 0.1, "muon_momentum": 0.95, "muon_nesterov": True}


@pytest.mark.parametrize("section", ["train.optimizer", "model.optimizer"])
def test_veomnis_muon_recipe_runs_where_its_muon_is_ours(section, tmp_path):
    ours = load_config(Config, [write_recipe(tmp_path, SHARED | {"train.optimizer": MUON})])
    recipe = write_recipe(tmp_path, SHARED | {section: MUON | MUON_AS_OURS})
    assert load_config(Config, [recipe]) == ours
    for name in MUON_AS_OURS:
        with pytest.raises(UserError, match=f"{name} is '0', which isotrain can't follow"):
            load_config(Config, [recipe, f"--{section}.{name}=0"])


def test_keys_that_would_change_the_result_are_listed_together(tmp_path):
    refused = {"train.optimizer.lr_start": 1e-5, "train.accelerator.cp_size": 2, "model.lora_config.use_rslora": True}
    with pytest.raises(UserError) as caught:
        load_config(Config, [write_recipe(tmp_path, SHARED | NESTED | refused | {"train.nonsense": 1})])
    for words in ("4 mistakes", *refused, "ulysses_size instead", "plain LoRA", "Unknown key train.nonsense"):
        assert words in str(caught.value)


@pytest.mark.parametrize("slip", ["train.lr", "train.output_dir", "train.optimizer"])
def test_a_slip_in_a_recipe_of_ours_is_still_a_mistake(slip, tmp_path):
    with pytest.raises(UserError, match=slip):
        load_config(Config, [write_recipe(tmp_path, SHARED | {slip: 1})])


@pytest.mark.parametrize("recipe", [{"model_name_or_path": "a/b", "odd": 1}, {"base_model": "a/b", "rl": "dpo"}])
@pytest.mark.parametrize("task", ["text", "rl"])
def test_a_flat_recipe_gets_one_message(recipe, task, tmp_path):
    with pytest.raises(UserError, match=r"^\S+ has none of isotrain's keys.*migrating"):
        load_config(TASKS[task], [write_recipe(tmp_path, recipe)])


def test_the_page_names_real_keys_of_ours_and_of_trl():
    page = (ROOT / "docs/migrating.md").read_text()
    rows = [line.split("|")[1:3] for line in page.splitlines() if line.startswith("| ")]
    ours, trls = ({*re.findall(r"`([\w.]+)\*?`", " ".join(column))} for column in zip(*rows, strict=True))
    keys = {name: key for schema in TASKS.values() for name, key in keys_of(schema).items()}
    assert all(name in keys or members_of(name.rstrip("."), keys) for name in ours)

    classes = [trl.SFTConfig, trl.DPOConfig, trl.GRPOConfig, trl.RewardConfig, trl.ModelConfig, trl.ScriptArguments]
    classes += [trl.DistillationConfig, trl.DatasetMixtureConfig, GRPOScriptArguments]
    theirs = {field.name for kind in classes for field in dataclasses.fields(kind)}
    of_earlier_releases = {"max_seq_length", "group_by_length", "warmup_ratio", "torch_dtype"}
    of_the_trainer = {"tools", "environment_factory"}
    assert trls and trls - theirs <= of_earlier_releases | of_the_trainer
