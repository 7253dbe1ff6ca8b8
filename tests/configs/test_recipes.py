"""Every bundled recipe, with a tiny model of its family and the bundled sample in place of what it names."""

import math

import pytest

from isotrain.configs.loader import load_config
from isotrain.configs.schema import Config
from support import ROOT, SAMPLE
from support.models import load_plain, save_tiny_model
from support.ranks import train


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("configs/text/*.yaml")), ids=lambda path: path.stem)
def test_recipe_runs_shrunk(recipe, tmp_path):
    config = load_config(Config, [str(recipe)])
    name = config.model.source.lower()
    family = "qwen3_moe" if "a3b" in name else "llama" if "llama" in name or "smollm" in name else "qwen3"
    shrunk = {
        "model.model_path" if config.model.model_path else "model.config_path": save_tiny_model(
            tmp_path / "tiny", family
        ),
        "data.train_path": SAMPLE / "train.jsonl",
        "data.max_seq_len": 128,
        "train.global_batch_size": 4,
        "train.max_steps": 2,
    }
    lines = train(shrunk, tmp_path / "run", max(2, config.train.accelerator.ulysses_size), recipe=[str(recipe)])
    assert len(lines) == 2 and all(math.isfinite(line["loss"]) for line in lines)
    assert load_plain(tmp_path / "run" / "model").config.model_type == family
