"""A run that 65f366c has stored goes on as it would have, where a new run would be built otherwise."""

import shutil
import sys

import pytest

from isotrain.tasks import cli
from support import SAMPLE, assert_same_curve, flags, metrics, write_jsonl
from support.models import OWN_TEMPLATE, load_plain, save_tiny_model
from support.ranks import attempt, command, train
from support.reference import base_settings
from support.releases import unpack_release
from support.templates import TULU

pytestmark = pytest.mark.e2e
RELEASE = "65f366c"
JAMBA = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4, "use_mamba_kernels": False}
LORA, MUON = {"model.lora.enable": True}, {"train.optimizer.type": "muon"}
BEST = {"data.eval_path": SAMPLE / "validation.jsonl", "train.eval_steps": 1, "train.checkpoint.keep_best": "eval_loss"}
# The task, the model with its fields, and the recipe.
CASES = {
    "LoRA with frozen rows": ("text", "qwen3", {}, LORA | BEST),
    "adapters on dt_proj": ("text", "jamba", JAMBA, LORA),
    "Muon by name": ("text", "jamba", JAMBA, MUON),
    "AdamW by name": ("text", "lfm2", {}, MUON),
    "unused rows": ("dpo", "llama", {"vocab_size": 2048}, {"model.model_path": None}),
    "a padding token of its own": ("reward", "llama", {"pad_token_id": 0}, LORA),
    "tokens for plain-text tags": ("text", "llama", {}, {}),
    "a label of 0": ("text", "llama", {}, {}),
    "ChatML in the fine-tuning recipe": ("text", "qwen3", {}, {"data.chat_template": "chatml"}),
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return unpack_release(RELEASE, tmp_path_factory.mktemp("release"))


@pytest.mark.parametrize("case", CASES)
def test_it_resumes_on_its_own_curve_and_exports(case, site, tmp_path):
    task, family, fields, changes = CASES[case]
    source = save_tiny_model(tmp_path / "source", family, **fields)
    (source / "hf_token.txt").write_text("PRIVATE")
    data = SAMPLE / "train.jsonl"
    if task != "text":
        pairs = [{"prompt": f"Is {number} even?", "chosen": " Maybe", "rejected": " Blue"} for number in range(20)]
        data = write_jsonl(tmp_path / "pairs.jsonl", pairs)
    if case == "a label of 0":
        rows = [
            {"prompt": f"Is {number} even?", "completion": " Yes", "label": 1 - number % 2} for number in range(900)
        ]
        data = write_jsonl(tmp_path / "verdicts.jsonl", rows)
    if case == "tokens for plain-text tags":
        (source / "chat_template.jinja").write_text(TULU)
    settings = base_settings(source, data, data__max_seq_len=128, train__max_steps=4, train__checkpoint__save_steps=2)
    settings |= changes | ({"model.config_path": source} if "model.model_path" in changes else {})
    if "data.chat_template" in changes:
        (source / "chat_template.jinja").write_text(OWN_TEMPLATE)

    released, run = tmp_path / "released", tmp_path / "run"
    words = [site / f"isotrain/tasks/train_{task}.py", *flags(settings | {"train.checkpoint.output_dir": released})]
    outcome = command([sys.executable, *words], cwd=site, PYTHONPATH=str(site))
    assert outcome.status == 0, outcome.output
    if "data.chat_template" in changes:
        settings["data.chat_template"] = "auto"
    assert "is finished" in attempt(settings | {"train.checkpoint.output_dir": released}, task=task).output
    assert cli.main(["export", str(released), str(tmp_path / "exported")]) == 0
    assert not (tmp_path / "exported/hf_token.txt").exists()

    shutil.copytree(released, run, ignore=shutil.ignore_patterns("global_step_[34]"))
    (run / "run.json").write_text((run / "run.json").read_text().replace('"finished": true', '"finished": false'))
    assert_same_curve(train(settings, run, 2, task=task), metrics(released))
    assert task == "reward" or load_plain(run / "model")
