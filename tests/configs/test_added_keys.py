"""A user's own script adds keys by subclassing a config. The annotations here are text, as in many scripts."""

from __future__ import annotations

import dataclasses
import json
import math
from dataclasses import KW_ONLY, dataclass, field, make_dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Optional

import pytest
import yaml

from isotrain.configs import Config, DPOConfig, UserError, key, load_config
from isotrain.configs.keys import build, values_of
from isotrain.configs.loader import dump_config, load_any_config
from isotrain.configs.schema import TrainConfig
from isotrain.tasks.cli import main

DEMO = "configs/text/demo.yaml"
SET = [DEMO, "--my.label", "007"]


@dataclass
class MyOptions:
    label: str
    smoothing: float = 0.1
    every: int = key(10, "Steps between reports.", "free", least=1)
    cap: float | None = None
    floor: Optional[int] = 3  # noqa: UP045
    layers: list[int] = field(default_factory=lambda: [1])
    names: list[str] | None = None
    mode: Literal["no", "mean"] = "mean"
    bits: Literal[4, 8] = 8
    shares: dict[str, float] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=lambda: {"a": 1})
    prefix: str = ""
    pattern: str = "${x} and ???"
    limit: float = math.inf

    def __post_init__(self):
        if self.label == "bad":
            raise UserError("my.label is bad.")


@dataclass
class MyTrain(TrainConfig):
    ema: bool = False


@dataclass
class MyConfig(Config):
    train: MyTrain = field(default_factory=MyTrain)
    my: MyOptions = field(default_factory=MyOptions)
    z_loss: float = 0.0


@dataclass(frozen=True)
class Margin:
    size: float = 1.0


@dataclass
class MyDPOConfig(DPOConfig):
    task: ClassVar[str] = "mine"

    margin: Margin = field(default_factory=lambda: Margin(size=2.0))
    _: KW_ONLY
    note: str


def saved(config, folder):
    (folder / "config.yaml").write_text(dump_config(config))
    return str(folder / "config.yaml")


def test_added_keys_are_typed_in_recipes_and_overrides(tmp_path):
    section = "my:\n  label: no\n  layers: [2, 1e1]\n  mode: no\n  floor:\n  shares: {a: 1}\n  extra: {b: 1e3}\n"
    (tmp_path / "r.yaml").write_text(f"extends: {DEMO}\nz_loss: 1e-4\n{section}")
    overrides = ["--train.ema", "my.cap=2", "--my.names", "[007,???]", "--my.bits=4", "--my.shares.b", "2"]
    config = load_config(MyConfig, [str(tmp_path / "r.yaml"), *overrides])
    assert (config.z_loss, config.train.ema) == (1e-4, True)
    assert config.my == MyOptions(
        "no", 0.1, 10, 2.0, None, [2, 10], ["007", "???"], "no", 4, {"a": 1.0, "b": 2.0}, {"b": 1000.0}
    )
    assert load_config(MyConfig, [saved(config, tmp_path)]) == config


def test_defaults_come_back_from_config_yaml_and_from_a_checkpoints_recipe(tmp_path):
    config = load_config(MyConfig, SET)
    assert config.my == MyOptions("007")
    assert load_config(MyConfig, [saved(config, tmp_path)]) == config
    assert build(MyConfig, json.loads(json.dumps(values_of(config)))) == config


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        ("", "my.label has no default: set it"),
        ("my.label=bad", "my.label is bad."),
        ("my.smoothing=x", "my.smoothing must be a number, not 'x'."),
        ("my.every=0", "my.every must be at least 1"),
        ("my.bits=5", "my.bits must be one of 4, 8"),
        ("my.layers=[1,a]", "my.layers must be a whole number, not 'a'."),
        ("my.shares.a=x", "my.shares must be a number"),
        ("my.smothing=1", "Did you mean my.smoothing?"),
    ],
)
def test_a_mistake_in_an_added_key_is_named(argv, words):
    with pytest.raises(UserError) as error:
        load_config(MyConfig, [DEMO, *argv.split()])
    assert words in str(error.value)


@pytest.mark.parametrize(
    ("annotation", "declaration", "words"),
    [
        *[
            (kind, None, "mine can't be a key")
            for kind in (Path, tuple[int, int], int | str, list, list[list[int]], dict[int, str], Any, Margin | None)
        ],
        (int, field(default=1, init=False), "an argument of __init__"),
        (int, None, "`| None` if it may be None"),
        (TrainConfig, field(default_factory=MyTrain), "declare it as MyTrain"),
    ],
)
def test_a_field_that_cannot_be_a_key_is_named(annotation, declaration, words):
    schema = make_dataclass("Mine", [("mine", annotation, declaration)], bases=(Config,))
    with pytest.raises(UserError) as error:
        load_config(schema, [DEMO])
    assert words in str(error.value)


def test_a_forgotten_decorator_is_named():
    class Mine(Config):
        z_loss: float = 0.0

    with pytest.raises(UserError, match="put @dataclass above"):
        load_config(Mine, [DEMO])


def test_help_lists_added_keys(capsys):
    with pytest.raises(SystemExit):
        load_config(MyConfig, ["--help"])
    text = capsys.readouterr().out
    for line in ("--my.label  (required)", "--z_loss  (default: 0.0)", "Steps between reports.", "One of: no, mean."):
        assert line in text


def test_only_added_keys_are_listed_in_config_yaml():
    stock = load_config(Config, [DEMO])
    assert dump_config(stock) == yaml.safe_dump(dataclasses.asdict(stock), sort_keys=False, allow_unicode=True)
    listed = yaml.safe_load(dump_config(load_config(MyConfig, SET)))["added_keys"]
    assert listed == ["train.ema", *(f"my.{member.name}" for member in dataclasses.fields(MyOptions)), "z_loss"]


def test_the_tools_skip_added_keys_but_not_typos(tmp_path, capsys):
    path = saved(load_config(MyConfig, SET), tmp_path)
    assert load_any_config([path]) == load_config(Config, [DEMO])
    assert main(["inspect", path, "--limit", "2", "--my.smoothing", "0.3"]) == 0
    assert main(["inspect", path, "--train.sede", "1"]) == 2
    assert "Did you mean train.seed?" in capsys.readouterr().err
    assert (
        main(
            ["inspect", path, "data.train_path=configs/sample/pairs.jsonl", "data.eval_path=null", "train.eval_steps=0"]
        )
        == 0
    )
    assert "[rejected]" in capsys.readouterr().out


def test_keys_added_to_another_task(tmp_path):
    assert load_config(MyDPOConfig, [DEMO, "note=a"]).margin == Margin(2.0)
    config = load_config(MyDPOConfig, [DEMO, "note=a", "margin.size=3"])
    path = saved(config, tmp_path)
    assert config.margin == Margin(3.0) and load_config(MyDPOConfig, [path]) == config
    assert load_any_config([path]) == load_config(DPOConfig, [DEMO])


def test_a_stock_script_refuses_added_keys(tmp_path):
    path = saved(load_config(MyConfig, SET), tmp_path)
    (tmp_path / "child.yaml").write_text("extends: config.yaml\n")
    for recipe in (path, str(tmp_path / "child.yaml")):
        with pytest.raises(UserError, match=r"train\.ema was added by another script.*Run that script"):
            load_config(Config, [recipe])


def test_inspect_says_how_to_read_a_handwritten_recipe(tmp_path, capsys):
    recipe = tmp_path / "r.yaml"
    text = f"extends: {DEMO}\nmy:\n  label: a\n"
    recipe.write_text(text)
    assert main(["inspect", str(recipe)]) == 2
    assert "list it or its section under added_keys" in capsys.readouterr().err
    recipe.write_text(f"added_keys: [my]\n{text}")
    assert main(["inspect", str(recipe), "--limit", "1"]) == 0
    assert load_config(MyConfig, [str(recipe)]).my.label == "a"
    with pytest.raises(UserError, match=r"Did you mean my\.smoothing"):
        load_config(MyConfig, [str(recipe), "my.smothing=1"])
    recipe.write_text(f"added_keys: my\n{text}")
    with pytest.raises(UserError, match="added_keys takes a list"):
        load_any_config([str(recipe)])
