"""Recipes that would take all the time or memory there is get a message instead."""

import resource

import pytest

from isotrain.configs import Config, RLConfig, UserError, load_config
from isotrain.tasks import cli, train_text
from support import flags
from support.ranks import attempt, spawn

DEMO = "configs/text/demo.yaml"


def nested_aliases(indent="", template="[{}]"):
    """Ten lines that hold ten billion values."""
    lines = ["a0: &a0 {x: x, y: y, z: z}"]
    for level in range(1, 10):
        lines.append(f"a{level}: &a{level} " + template.format(",".join([f"*a{level - 1}"] * 10)))
    return "".join(f"{indent}{line}\n" for line in lines)


def with_little_memory(recipes):
    """Runs in a process of its own, so that a missing limit fails the test and not the machine."""
    resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
    for path, words in recipes.items():
        with pytest.raises(UserError, match=words):
            load_config(Config, [str(path)])
    train_text.main([str(next(iter(recipes)))])


def test_a_recipe_that_is_too_large_once_written_out_is_refused(tmp_path):
    texts = {
        nested_aliases(): "aliases",
        "model:\n  model_config:\n" + nested_aliases("    "): "aliases",
        nested_aliases(template="{{<<: [{}]}}"): "aliases",
        "? " + nested_aliases("  ").lstrip() + ": 1\n": "aliases",
        f"a: &a {'x' * 10_000}\nb: [{'*a,' * 1000}]\n": "aliases",
        "a: &a [*a]\n": "holds itself",
        "a: " + "[" * 100 + "]" * 100: "levels deep",
        "a: " + "[" * 1000 + "]" * 1000: "levels deep",
        "data:\n  train_path: {{ path }}\n": "line 2: not valid YAML.*quote values",
        '{"text": "a row of data"}\n' * 200_000: "too large for a recipe",
    }
    recipes = {}
    for number, (text, words) in enumerate(texts.items()):
        (tmp_path / f"{number}.yaml").write_text(text)
        recipes[tmp_path / f"{number}.yaml"] = words
    spawn(1, with_little_memory, recipes, timeout=120).assert_refused("0.yaml", "aliases")


def test_aliases_and_long_lists_still_work(tmp_path):
    paths = [f"{'folder/' * 20}{number}.jsonl" for number in range(1000)]
    text = f"extends: {DEMO}\ndata:\n  train_path: {paths}\ntrain:\n  max_steps: &steps 7\n  eval_steps: *steps\n"
    (tmp_path / "r.yaml").write_text(text)
    config = load_config(Config, [str(tmp_path / "r.yaml")])
    assert config.data.train_path == paths and config.train.eval_steps == 7


@pytest.mark.parametrize(("typed", "value"), [("2.6e9", 2_600_000_000), ("15E12", 15 * 10**12), ("1_000", 1000)])
def test_large_whole_numbers_are_read_exactly(typed, value):
    assert load_config(Config, [DEMO, "--train.max_tokens", typed]).train.max_tokens == value


@pytest.mark.parametrize(
    ("name", "typed", "words"),
    [
        ("train.max_tokens", "1.2345e2", "must be a whole number"),
        ("train.max_tokens", "1e999999999", "must be a whole number"),
        ("train.global_batch_size", "1e9", "must be at most 131,072"),
        ("train.micro_batch_size", "1e9", "must be at most"),
        ("data.max_seq_len", "1e12", "must be at most"),
        ("train.max_steps", "9" * 400, "must be at most"),
        ("train.num_train_epochs", "1e308", "must be at most"),
        ("train.optimizer.lr_warmup_steps", "9" * 400, "must be at most"),
        ("model.lora.rank", "1e9", "must be at most"),
        ("rl.num_generations", "1e9", "must be at most"),
        ("rl.epsilon", "1e308", "must be at most"),
        ("model.model_config.num_hidden_layers", "1000000000", "must be a whole number up to"),
        ("model.model_config", "[" * 100 + "]" * 100, "is nested"),
        ("model.model_config", "[" * 50_000 + "]" * 50_000, "is nested"),
        ("data.train_path", "[a,\nb]", "is not a list"),
        ("model.model_config", nested_aliases(), "holds fields"),  # an override is never read as YAML
    ],
    ids=lambda value: value[:30],
)
def test_an_absurd_value_gets_a_short_message(name, typed, words):
    with pytest.raises(UserError) as error:
        load_config(RLConfig, ["configs/rl/qwen3_gsm8k.yaml", f"--{name}={typed}"])
    assert f"{name} {words}" in str(error.value) and len(str(error.value)) < 300


@pytest.mark.parametrize("field", [{"vocab_size": 10**16}, {"hidden_size": -4}, {"num_attention_heads": 0}], ids=str)
def test_a_model_of_absurd_sizes_gets_a_message(field, settings, tmp_path):
    changes = {f"model.model_config.{name}": value for name, value in field.items()}
    attempt(settings | changes | {"train.checkpoint.output_dir": tmp_path}).assert_refused("model.model_config")


def train_with_little_memory(argv):
    resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
    train_text.main(argv)


@pytest.mark.e2e
def test_a_batch_that_the_host_cannot_hold_gets_a_message(settings, tmp_path):
    changes = {"data.max_seq_len": 2**24, "train.pad_to_length": True, "train.max_steps": None}
    argv = flags(settings | changes | {"train.checkpoint.output_dir": tmp_path})
    spawn(1, train_with_little_memory, argv).assert_refused("Out of host memory", "data.max_seq_len")


def test_the_planner_refuses_absurdly_many_gpus(settings, capsys):
    assert cli.main(["plan", *flags(settings), "--gpus", str(10**12), "--gpu-memory", "80"]) == 2
    assert "--gpus must be at most" in capsys.readouterr().err
