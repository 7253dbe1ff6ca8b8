"""Every bundled recipe, with a tiny model of its family and the bundled sample in place of what it names."""

import math

import pytest
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from isotrain.configs.loader import load_any_config
from support import ROOT, SAMPLE, column, e2e, write_jsonl
from support.models import load_plain, save_tiny_model
from support.ranks import train
from support.rl import function

RECIPES = sorted(f"{path.parent.name}/{path.stem}" for path in ROOT.glob("configs/*/*.yaml"))
FROM_THE_START = [name for name in RECIPES if not name.endswith("_anneal")]


def load(name):
    """pretrain.yaml leaves the data and the budget to its user."""
    given = ["--data.train_path=text.txt", "--train.max_tokens=1e9"] if name == "text/pretrain" else []
    return load_any_config([f"configs/{name}.yaml", *given])


def test_every_recipe_loads_as_its_folders_task():
    for name in RECIPES:
        assert load(name).task == name.partition("/")[0]


@pytest.mark.parametrize(("name", "steps"), [("text/qwen3", 2), *(e2e(x, 25) for x in FROM_THE_START)])
def test_recipe_runs_shrunk_and_is_not_taken_for_diverged(name, steps, tmp_path):
    recipe = ROOT / "configs" / f"{name}.yaml"
    config = load(name)
    model = config.model.source.lower()
    family = "qwen3_moe" if "a3b" in model else "llama" if "llama" in model or "smollm" in model else "qwen3"
    family = "qwen3_5_text" if "qwen3.5" in model else family
    shrunk = {
        "model.model_path" if config.model.model_path else "model.config_path": save_tiny_model(
            tmp_path / "tiny", family
        ),
        "data.train_path": SAMPLE / "train.jsonl",
        "data.max_seq_len": 128,
        "train.global_batch_size": 4,
        "train.max_steps": steps,
        "train.num_train_epochs": None,
    }
    if config.train.accelerator.ep_size > 1:
        shrunk["train.accelerator.ep_size"] = 2
    if config.data.weights:
        shrunk |= {"data.train_path": [SAMPLE / "train.jsonl", SAMPLE / "validation.jsonl"], "data.text_keys": None}
    if config.task == "rl":
        prompts = write_jsonl(tmp_path / "prompts.jsonl", [{"question": "1 + 1?", "answer": "#### 2"}] * 8)
        shrunk |= {"data.train_path": prompts, "data.eval_path": prompts, "data.max_seq_len": 1024}
        shrunk |= {"rl.max_completion_length": 8}
        if config.rl.environment:
            shrunk |= {"data.train_path": config.data.train_path, "data.eval_path": None}
        if config.rl.algorithm == "rloo":
            judge = {"model.config_path": SAMPLE, "data.train_path": SAMPLE / "pairs.jsonl", "train.max_steps": 1}
            train(judge, tmp_path / "judge", task="reward")
            shrunk |= {"rl.rewards": tmp_path / "judge" / "model"}
        else:  # random weights earn none of the recipe's own rewards, which would fail the run
            shrunk |= {"rl.rewards": [*config.rl.rewards, function("low_ids")], "rl.reward_weights": None}
    elif config.task == "distill":
        shrunk |= {"distill.teacher_path": save_tiny_model(tmp_path / "teacher", seed=1)}
    elif config.task != "text":
        pairs = write_jsonl(
            tmp_path / "pairs.jsonl", [{"question": "Which?", "chosen": "This", "rejected": "That"}] * 8
        )
        shrunk |= {"data.train_path": pairs, "data.eval_path": pairs}
    lines = train(
        shrunk,
        tmp_path / "run",
        2 if config.train.accelerator.ep_size > 1 else config.train.accelerator.ulysses_size,
        task=recipe.parent.name,
        recipe=[str(recipe)],
    )
    lines = lines[config.train.eval_at_start :]
    assert len(lines) == steps and all(math.isfinite(line["loss"]) for line in lines)
    kind = AutoModelForSequenceClassification if config.task == "reward" else AutoModelForCausalLM
    assert load_plain(tmp_path / "run" / "model", kind).config.model_type == family


@pytest.mark.e2e
def test_stable_training_on_a_mix_and_then_an_anneal(tmp_path):
    web = write_jsonl(tmp_path / "web.jsonl", [{"text": f"Page {n} has a few more words on it."} for n in range(50)])
    books = write_jsonl(tmp_path / "books.jsonl", [{"prompt": "Write.", "text": f"Book {n}."} for n in range(50)])
    shrunk = {"model.config_path": SAMPLE, "data.train_path": [web, books], "data.max_seq_len": 128}
    shrunk |= {"train.global_batch_size": 8}

    changes = {"train.max_tokens": 5000, "train.optimizer.lr_warmup_steps": 2}
    stable = train(shrunk | changes, tmp_path / "stable", recipe=["configs/text/smollm2_stable.yaml"])
    last = tmp_path / "stable" / "checkpoints" / f"global_step_{len(stable)}"
    changes = {"train.max_tokens": 10_000, "train.checkpoint.load_path": last}
    anneal = train(shrunk | changes, tmp_path / "anneal", 2, recipe=["configs/text/smollm2_anneal.yaml"])

    assert column(stable[2:], "lr") == [0.02] * (len(stable) - 2)
    left = [10_000 - line["total_tokens"] for line in [stable[-1], *anneal[:-1]]]
    assert column(anneal, "lr") == pytest.approx([0.02 * tokens / left[0] for tokens in left])
    for lines, share in [(stable, 0.85), (anneal, 0.5)]:
        assert all(line["tokens/web"] + line["tokens/books"] == line["tokens"] for line in lines)
        assert sum(column(lines, "tokens/web")) / sum(column(lines, "tokens")) == pytest.approx(share, abs=0.05)


def test_one_key_still_turns_a_recipes_recomputation_off():
    config = load_any_config(["configs/text/qwen3_32k.yaml", "--train.gradient_checkpointing.enable", "false"])
    assert "train.gradient_checkpointing.selective" in config.switched_off()
