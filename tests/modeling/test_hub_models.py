"""Models on the hub, through the real client and a local server."""

import importlib
import json
import os
import shutil
from collections import Counter
from types import SimpleNamespace

import pytest
from huggingface_hub import ModelCard, constants
from transformers import AutoModelForSequenceClassification, AutoTokenizer, GPT2Config, dynamic_module_utils
from transformers.models.auto import tokenization_auto

from isotrain.checkpoint.edges.assets import tokenizer_files
from isotrain.common.errors import UserError
from isotrain.common.options import retries
from isotrain.configs.schema import ModelConfig
from isotrain.data.rows.tokenizer import load_tokenizer
from isotrain.modeling.edges.hf_config import load_hf_config
from isotrain.modeling.edges.weights import fingerprint_model
from isotrain.tasks import cli, train_text
from support import ROOT, SAMPLE, assert_same_curve, flags, metrics
from support.hub import MockHub, use_hub
from support.models import differing_files, save_tiny_model
from support.ranks import spawn, train
from support.reference import base_settings
from support.rl import rl_settings, save_policy

MODEL = ModelConfig(model_path="owner/model")


@pytest.fixture
def hub(tiny, tmp_path):
    with MockHub(tmp_path / "cache") as hub:
        hub.push("owner/model", tiny)
        yield hub


def on_nodes(url, cache, ranks_per_node, task, argv):
    """Runs a task as if each node had a cache of its own."""
    dynamic_module_utils.HF_MODULES_CACHE = f"{cache}-modules"
    with use_hub(url, f"{cache}-{int(os.environ['RANK']) // ranks_per_node}"):
        importlib.import_module(f"isotrain.tasks.train_{task}").main(argv)


def train_from(hub, settings, folder, task, ranks=2, ranks_per_node=1):
    argv = flags(settings | {"train.checkpoint.output_dir": folder})
    outcome = spawn(ranks, on_nodes, hub.url, hub.cache, ranks_per_node, task, argv, timeout=120)
    assert outcome.status == 0, outcome.output
    return outcome.output


def test_all_ranks_use_the_commits_that_one_resolved(hub, tiny, tmp_path):
    reference, newer = save_tiny_model(tmp_path / "reference", seed=1), save_tiny_model(tmp_path / "newer", seed=2)
    commits = {hub.branches["owner/model", "main"], hub.push("owner/reference", reference)}
    commits.add(hub.push("owner/tokenizer", SAMPLE))

    def pushes_once_it_is_resolved(path):
        if "/resolve/" in path:
            hub.push(path[1:].partition("/resolve/")[0], newer)
        return False

    hub.limits = pushes_once_it_is_resolved
    local = base_settings(tiny, SAMPLE / "pairs.jsonl", data__max_seq_len=128, train__max_steps=2)
    names = {"model.model_path": "owner/model", "model.tokenizer_path": "owner/tokenizer"}
    names["dpo.ref_model_path"] = "owner/reference"
    run = tmp_path / "run"
    output = train_from(hub, local | names | {"train.checkpoint.save_steps": 2}, run, "dpo")

    assert hub.api_calls == 3
    assert {path.split("/")[4] for _, path in hub.requests if "/resolve/" in path} == commits
    assert all(commit in output for commit in commits)
    assert_same_curve(metrics(run), train(local | {"dpo.ref_model_path": reference}, tmp_path / "local", task="dpo"))
    assert names.items() <= json.loads((run / "run.json").read_text())["recipe"].items()
    assert not [path for path in run.rglob("*") if path.is_file() and bytes(hub.cache) in path.read_bytes()]


def push_between_two_runs(tiny, newer, argv, folder):
    with MockHub(folder / "cache") as hub:
        for number, model in enumerate((tiny, newer)):
            commit = hub.push("owner/model", model)
            train_text.main([*argv, f"--train.checkpoint.output_dir={folder / str(number)}"])
            assert json.loads((folder / f"{number}/run.json").read_text())["commits"]["owner/model"] == commit
        assert hub.api_calls == 2


def test_a_second_run_in_one_interpreter_gets_the_newer_commit(tiny, settings, tmp_path):
    argv = flags(settings | {"model.model_path": "owner/model", "train.max_steps": 1})
    outcome = spawn(1, push_between_two_runs, tiny, save_tiny_model(tmp_path / "newer", seed=1), argv, tmp_path)
    assert outcome.status == 0, outcome.output
    assert metrics(tmp_path / "0")[0]["loss"] != metrics(tmp_path / "1")[0]["loss"]


@pytest.mark.e2e
def test_ranks_that_share_a_cache_ask_once_for_each_file_of_a_reward_model(hub, tmp_path):
    config = GPT2Config(vocab_size=512, n_embd=8, n_layer=1, n_head=1, num_labels=1)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path / "judge")
    AutoTokenizer.from_pretrained(SAMPLE).save_pretrained(tmp_path / "judge")
    hub.push("owner/judge", tmp_path / "judge")
    settings = rl_settings(save_policy(tmp_path / "policy"), tmp_path) | {"train.max_steps": 1}
    train_from(hub, settings | {"rl.rewards": "owner/judge"}, tmp_path / "run", "rl", ranks=3, ranks_per_node=3)
    assert hub.api_calls == 1 and set(Counter(hub.requests).values()) == {1}
    (line,) = train(settings | {"rl.rewards": tmp_path / "judge"}, tmp_path / "local", task="rl")
    assert metrics(tmp_path / "run")[0]["reward"] == pytest.approx(line["reward"], rel=1e-4)


@pytest.mark.e2e
def test_a_model_with_its_own_code(hub, tmp_path):
    hub.push("owner/own", ROOT / "docs" / "examples" / "own_model")
    settings = base_settings(None, SAMPLE / "train.jsonl", model__config_path="owner/own", train__max_steps=1)
    settings |= {"model.tokenizer_path": SAMPLE, "model.trust_remote_code": True}
    train_from(hub, settings, tmp_path / "run", "text")
    assert hub.api_calls == 1 and (tmp_path / "run" / "model" / "modeling_own.py").exists()


@pytest.mark.e2e
@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_an_adapter(quantize, hub, tiny, tokens, tmp_path):
    settings = base_settings(tiny, tokens, model__lora__enable=True, model__lora__quantize=quantize, train__max_steps=1)
    train(settings, tmp_path / "first")
    hub.push("owner/adapter", tmp_path / "first" / "adapter")
    names = {"model.model_path": "owner/model", "model.lora.adapter_path": "owner/adapter"}
    assert "kernels-community" not in train_from(hub, settings | names, tmp_path / "run", "text")
    assert hub.api_calls == 2 and not [path for _, path in hub.requests if "/resolve/main/" in path]
    local = train(settings | {"model.lora.adapter_path": tmp_path / "first" / "adapter"}, tmp_path / "local")
    assert_same_curve(metrics(tmp_path / "run"), local)
    stored = json.loads((tmp_path / "run" / "adapter" / "adapter_config.json").read_text())
    assert stored["base_model_name_or_path"] == "owner/model"


def test_an_export_has_the_hub_models_files_and_stale_ones_are_not_fetched(hub, tiny, tokens, tmp_path):
    source = shutil.copytree(tiny, tmp_path / "source")
    stale = {
        "pytorch_model.bin",
        "onnx/config.json",
        "original/a.pth",
        "consolidated.safetensors",
        "trainer_state.json",
        "figures/logo.png",
    }
    for name in [*stale, "LICENSE", "preprocessor_config.json"]:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("{}")
    (source / "README.md").write_text("---\nlicense: mit\nbase_model: owner/older\n---\nIt scores 99.")
    hub.push("owner/full", source)
    settings = base_settings("owner/full", tokens, train__max_steps=1, train__optimizer__lr=0)
    train_from(hub, settings, tmp_path / "run", "text", ranks=1)
    assert differing_files(source, tmp_path / "run/model") == stale
    card = ModelCard.load(tmp_path / "run/model/README.md")
    assert (card.data.base_model, card.data.license) == ("owner/full", "mit") and "99" not in card.content
    assert not [path for _, path in hub.requests if path.endswith(tuple(stale))]


@pytest.mark.parametrize("outage", ["offline", "gone"])
def test_a_warm_cache_serves_without_the_hub(outage, hub, tiny, monkeypatch):
    fingerprint = fingerprint_model(ModelConfig(model_path=str(tiny)))
    assert fingerprint_model(MODEL) == fingerprint
    hub.commits.clear()
    hub.reset_counts()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline")
    assert fingerprint_model(MODEL) == fingerprint
    assert len(load_tokenizer(MODEL)) == load_hf_config(MODEL).vocab_size
    assert bool(hub.requests) == (outage == "gone")
    with pytest.raises(UserError, match=r"model\.model_path: can't load owner/other"):
        load_hf_config(ModelConfig(model_path="owner/other"))


def test_a_rate_limit_is_waited_out_up_to_a_bound(hub, tiny, monkeypatch):
    waits, notices = [], []
    monkeypatch.setattr(retries, "time", SimpleNamespace(sleep=waits.append, monotonic=lambda: 0))
    retries._notice.cache_clear()
    monkeypatch.setattr(retries.log, "warning", notices.append)
    hub.limits = lambda path: True
    with pytest.raises(UserError, match="rate limit lasts over"):
        load_hf_config(MODEL)

    hub.reset_counts()
    hub.limits = lambda path: hub.requests.count(("HEAD", path)) in range(1, 8) or len(hub.requests) < 8
    assert fingerprint_model(MODEL) == fingerprint_model(ModelConfig(model_path=str(tiny)))
    assert hub.requests.count(hub.requests[-2]) == 8 and len(notices) == 1


def test_a_tokenizer_that_transformers_mends_by_name_is_still_mended(hub, tiny, tmp_path):
    name = tokenization_auto.MODEL_IDS_TO_TOKENIZERS_BACKEND[0].replace("*", "tiny")
    folder = shutil.copytree(tiny, tmp_path / "model")
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | {"tokenizer_class": "Qwen2Tokenizer"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    hub.push(name, folder)
    assert type(load_tokenizer(ModelConfig(model_path=str(folder)))).__name__ == "Qwen2Tokenizer"
    tokenizer = load_tokenizer(ModelConfig(model_path=name))
    assert type(tokenizer).__name__ == "TokenizersBackend"

    # An export has another name, so its files must say what the name did.
    for file, content in tokenizer_files(tokenizer, ModelConfig(model_path=name), load_hf_config(MODEL)).items():
        (folder / file).write_bytes(content)
    assert AutoTokenizer.from_pretrained(folder).encode("cafe\u0301 1234") == tokenizer.encode("cafe\u0301 1234")


def test_a_revision_is_what_trains_is_recorded_and_exports_again(hub, tiny, settings, tmp_path):
    older = save_tiny_model(tmp_path / "older", seed=1)
    revision = "release/v1"
    commit = hub.push("owner/model", older, branch=revision)
    settings = settings | {"model.lora.enable": True, "train.checkpoint.save_steps": 4}
    train_from(
        hub, settings | {"model.model_path": "owner/model", "model.revision": revision}, tmp_path / "run", "text"
    )
    assert_same_curve(metrics(tmp_path / "run"), train(settings | {"model.model_path": older}, tmp_path / "local"))
    assert json.loads((tmp_path / "run/run.json").read_text())["commits"][f"owner/model@{revision}"] == commit
    assert json.loads((tmp_path / "run/adapter/adapter_config.json").read_text())["revision"] == commit

    assert cli.main(["export", str(tmp_path / "run"), str(tmp_path / "again")]) == 0
    assert not differing_files(tmp_path / "run/model", tmp_path / "again")


@pytest.mark.parametrize("kind", ["branch", "commit"])
def test_a_revision_is_fetched_and_then_served_by_the_cache(kind, hub, tmp_path):
    older = save_tiny_model(tmp_path / "older", seed=1)
    commit = hub.push("owner/model", older, branch="release/v1")
    pinned = ModelConfig(model_path="owner/model", revision="release/v1" if kind == "branch" else commit)
    for _ in range(2):
        assert fingerprint_model(pinned) == fingerprint_model(ModelConfig(model_path=str(older)))
        hub.commits.clear()


@pytest.mark.parametrize(
    ("path", "revision", "words"),
    [("owner/model", "v9", "no such branch"), (str(SAMPLE), "v1", "local path"), ("owner/model", "../x", "a branch")],
)
def test_a_revision_that_cannot_be_had_is_refused(path, revision, words, hub):
    with pytest.raises(UserError, match=words):
        load_hf_config(ModelConfig(model_path=path, revision=revision))
