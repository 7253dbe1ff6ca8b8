"""An export is its source with new weights."""

import json
import shutil
from contextlib import nullcontext

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationConfig,
)

from isotrain.checkpoint.options.rewrites import config_file
from isotrain.common.hub_models import files_that_may_leave
from isotrain.tasks import cli, train_text
from support import SAMPLE, e2e, flags
from support.fp32_models import save_fp32_model
from support.models import (
    MULTIMODAL,
    OWN_TEMPLATE,
    chats_with_new_tokens,
    differing_files,
    edit_json,
    files_of,
    in_old_form,
    load_plain,
    logits_of,
    save_tiny_model,
    store_weights,
    stored_weights,
)
from support.ranks import spawn, train
from support.steps import around_each_step

ONE_STEP = {"train.max_steps": 1, "train.checkpoint.save_steps": 1}
UNCHANGED = ONE_STEP | {"train.optimizer.lr": 0}
GLM = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "num_nextn_predict_layers": 1}


def export(run, out, *arguments):
    return cli.main(["export", str(run), str(out), *map(str, arguments)])


def changed_fields(source, exported, name="config.json"):
    before, after = (json.loads((folder / name).read_text()) for folder in (source, exported))
    return {field: after.get(field) for field in before | after if before.get(field, ...) != after.get(field, ...)}


# One family for each way in which transformers stores tensors under other keys, fuses them or leaves them out.
STORED_OTHERWISE = ["gpt2", "gemma4_text", "gpt_oss", "mixtral", "deepseek_v3", "llama4_text", "mamba2", *MULTIMODAL]


@pytest.mark.parametrize("family", ["qwen3_moe", *map(e2e, STORED_OTHERWISE)])
def test_at_a_learning_rate_of_0_every_file_is_the_sources_byte_for_byte(family, settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", family, torch.bfloat16)
    tensors = stored_weights(source)
    norm = max(key for key, x in tensors.items() if (x.ndim == 1 and ".layers.1." in key) or ".h.1." in key)
    tensors[norm] = tensors[norm].float() + 1e-4  # bf16 can't hold this
    store_weights(source, tensors | {"mtp.fc.weight": torch.randn(4, 4).half()}, shards=3)
    for name in ("preprocessor_config.json", "README.md", "LICENSE", "tokenizer.model"):
        (source / name).write_text("{}")
    ranks = 2 if family in ("qwen3_moe", "gemma3", "qwen3_vl_moe") else 1
    train(settings | UNCHANGED | {"model.model_path": source}, tmp_path / "run", ranks)
    assert not differing_files(source, tmp_path / "run/model")
    assert export(tmp_path / "run", tmp_path / "again") == 0
    assert not differing_files(source, tmp_path / "again")


@pytest.mark.e2e
@pytest.mark.parametrize("family", ["deepseek_v3", "ernie4_5_moe", "hy_v4"])
def test_what_a_model_needs_in_fp32_passes_through_bf16_unchanged(family, settings, tmp_path):
    source = save_fp32_model(tmp_path / "source", family)
    in_fp32 = shutil.copytree(source, tmp_path / "in_fp32")
    AutoModelForCausalLM.from_pretrained(in_fp32, dtype=torch.bfloat16).save_pretrained(source)
    assert {x.dtype for x in stored_weights(source).values()} == {torch.bfloat16, torch.float32}
    settings = settings | UNCHANGED | {"train.precision": "bf16"}
    train(settings | {"model.model_path": source}, tmp_path / "run", 2)
    assert not differing_files(source, tmp_path / "run/model")
    train(settings | {"model.model_path": in_fp32, "train.checkpoint.export_dtype": "bf16"}, tmp_path / "converted")
    torch.testing.assert_close(stored_weights(tmp_path / "converted/model"), stored_weights(source), atol=0, rtol=0)


def test_only_what_loaders_read_and_licences_may_leave():
    kept = """LICENSE LICENSE.txt MODEL_LICENSE NOTICE USE_POLICY.md additional_chat_templates/tools.jinja config.json
        merges.txt modeling_own.py own_layers.py preprocessor_config.json tekken.json tokenizer.model.v3 license.md"""
    others = """hf_token.txt launch.sh upload.py notes.md README.md figures/a.png tokenizer_notes.txt vocab.bak .env
        pytorch_model.bin model.q4.gguf onnx/config.json params.json license_key.json wandb_config.json"""
    contents = {
        "config.json": b'{"auto_map": {"AutoModel": "modeling_own.Own"}, "note": "upload"}',
        "modeling_own.py": b"from .own_layers import Block",
    }
    assert files_that_may_leave(kept.split() + others.split(), lambda name: contents.get(name, b"")).keys() == {
        *kept.split()
    }


def test_only_what_training_changed_differs_and_in_the_sources_spelling(settings, tmp_path):
    source = in_old_form(save_tiny_model(tmp_path / "source", "llama"))
    changes = {"model.model_path": source, "train.checkpoint.export_dtype": "bf16"}
    changes |= {"model.model_config.rope_scaling.rope_type": "linear", "model.model_config.rope_scaling.factor": 2.0}
    train(settings | ONE_STEP | changes | chats_with_new_tokens(tmp_path), tmp_path / "run")
    exported = tmp_path / "run/model"

    tokenizer = AutoTokenizer.from_pretrained(exported)
    assert files_of(exported).keys() == {*files_of(source), "README.md"}
    assert changed_fields(source, exported) == {
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
        "torch_dtype": "bfloat16",
        "vocab_size": len(tokenizer),
    }
    assert load_plain(exported).config.rope_parameters["rope_theta"] == 1e5
    assert changed_fields(source, exported, "tokenizer.json").keys() == {"added_tokens"}
    assert changed_fields(source, exported, "tokenizer_config.json").keys() == {"added_tokens_decoder", "chat_template"}
    assert tokenizer.chat_template == OWN_TEMPLATE
    assert GenerationConfig.from_pretrained(exported).eos_token_id == [0, *tokenizer.encode("<|stop|>")]

    shutil.rmtree(source)
    assert export(tmp_path / "run", tmp_path / "again") == 0
    assert not differing_files(exported, tmp_path / "again")


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({"model_type": "llama", "rope_theta": 1e5}, {"rope_theta": 1e6}),
        ({"model_type": "gpt2", "n_positions": 64}, {"n_positions": 128}),
        ({"model_type": "gemma3_text"}, {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
        ({"model_type": "gemma3_text", "rope_theta": 1e6}, {"rope_local_base_freq": 5e4}),
        ({"model_type": "gemma3", "text_config": {"head_dim": 8}}, {"text_config": {"head_dim": 16}}),
        ({"model_type": "llama", "rope_parameters": {"rope_theta": 1e5}}, {"max_position_embeddings": 9}),
    ],
)
def test_a_changed_field_is_written_as_the_source_spells_it(stored, expected):
    trained = AutoConfig.for_model(**json.loads(json.dumps(stored | expected)))
    assert json.loads(config_file(json.dumps(stored).encode(), trained)) == stored | expected


@pytest.fixture
def with_prediction_layer(tmp_path):
    """As in GLM and DeepSeek, it follows the last layer, and has an embedding and a head of its own."""
    source = save_tiny_model(tmp_path / "source", "glm4_moe", num_hidden_layers=3, **GLM)
    edit_json(source / "config.json", num_hidden_layers=2)
    own = {f"model.layers.2.{name}.weight": torch.randn(512, 32) for name in ("embed_tokens", "shared_head.head")}
    store_weights(source, stored_weights(source) | own, shards=2)
    return source


def test_a_prediction_layer_is_carried_and_stays_out_of_checkpoints(with_prediction_layer, settings, tmp_path, capsys):
    source = with_prediction_layer
    train(settings | ONE_STEP | {"model.model_path": source} | chats_with_new_tokens(tmp_path), tmp_path / "run")
    before, after = stored_weights(source), stored_weights(tmp_path / "run/model")
    assert before.keys() == after.keys()
    for key in filter(lambda key: ".layers.2." in key, before):
        assert torch.equal(after[key][: len(before[key])], before[key])
    assert after["model.layers.2.embed_tokens.weight"].shape == after["lm_head.weight"].shape != (512, 32)
    assert sum(map(len, files_of(tmp_path / "run/checkpoints/global_step_1/assets").values())) < 100_000

    moved = source.rename(tmp_path / "moved")
    assert export(tmp_path / "run", tmp_path / "again") == 2 and "--model-path" in capsys.readouterr().err
    assert export(tmp_path / "run", tmp_path / "again", "--model-path", SAMPLE) == 2
    assert export(tmp_path / "run", tmp_path / "again", "--model-path", moved) == 0
    assert not differing_files(tmp_path / "run/model", tmp_path / "again")

    assert export(tmp_path / "run", tmp_path / "without", "--without-source") == 0
    assert stored_weights(tmp_path / "without").keys() == {key for key in before if ".layers.2." not in key}
    assert torch.equal(logits_of(load_plain(tmp_path / "without")), logits_of(load_with_extras(tmp_path / "again")))


def load_with_extras(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def test_a_lost_source_is_no_obstacle_if_it_held_only_leftovers(settings, tmp_path, capsys):
    source = save_tiny_model(tmp_path / "source", "llama")
    leftover = "model.layers.0.self_attn.rotary_emb.inv_freq"
    store_weights(source, stored_weights(source) | {leftover: torch.ones(4)})
    train(settings | ONE_STEP | {"model.model_path": source}, tmp_path / "run")
    shutil.rmtree(source)
    assert export(tmp_path / "run", tmp_path / "again") == 0 and leftover in "".join(capsys.readouterr())
    expected = stored_weights(tmp_path / "run/model")
    del expected[leftover]
    torch.testing.assert_close(stored_weights(tmp_path / "again"), expected, atol=0, rtol=0)


def replace_the_source_while_training(argv, source, other):
    around_each_step(lambda *_: nullcontext(shutil.copytree(other, source, dirs_exist_ok=True)))
    train_text.main(argv)


@pytest.mark.e2e
@pytest.mark.parametrize("has_lora", [False, True])
def test_nothing_is_taken_from_a_source_that_was_replaced_during_the_run(has_lora, settings, tmp_path):
    source, other = (save_tiny_model(tmp_path / str(seed), "gemma3", seed=seed) for seed in (0, 1))
    run = tmp_path / "run"
    changes = {"model.model_path": source, "model.lora.enable": has_lora, "train.checkpoint.output_dir": run}
    outcome = spawn(1, replace_the_source_while_training, flags(settings | ONE_STEP | changes), source, other)
    if has_lora:
        outcome.assert_refused("is not the model that was adapted")
        assert (run / "adapter").exists() and not (run / "model").exists()
    else:
        assert outcome.status == 0 and "The export goes without" in outcome.output, outcome.output
        assert stored_weights(run / "model").keys() == {key for key in stored_weights(other) if "language_model" in key}


@pytest.mark.e2e
def test_layers_that_an_override_removes_are_not_carried(with_prediction_layer, settings, tmp_path):
    changes = {"model.model_path": with_prediction_layer, "model.model_config.num_hidden_layers": 1}
    train(settings | ONE_STEP | changes, tmp_path / "run")
    keys = {key for key in stored_weights(with_prediction_layer) if ".layers.1." not in key}
    index = json.loads((tmp_path / "run/model/model.safetensors.index.json").read_text())
    assert stored_weights(tmp_path / "run/model").keys() == index["weight_map"].keys() == keys


def test_a_stored_tied_head_follows_the_embedding_and_fp32_tensors_stay_so(settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", dtype=torch.bfloat16)
    before = stored_weights(source)
    before["lm_head.weight"] = before["model.embed_tokens.weight"].clone()
    before["model.norm.weight"] = before["model.norm.weight"].float()
    store_weights(source, before)
    changes = {"model.model_path": source, "train.checkpoint.export_dtype": "fp16"}
    train(settings | ONE_STEP | changes, tmp_path / "run")
    after = stored_weights(tmp_path / "run/model")
    assert torch.equal(after["lm_head.weight"], after["model.embed_tokens.weight"])
    assert not torch.equal(after["lm_head.weight"], before["lm_head.weight"].half())
    assert {key for key, x in after.items() if x.dtype != torch.float16} == {"model.norm.weight"}


def without_prefix(tensors):
    return {key.removeprefix("transformer."): x for key, x in tensors.items()}


def with_fused_experts(source):
    return {key: x.clone() for key, x in load_plain(source).state_dict().items()}


def with_transposed_experts(tensors):
    return {key: x.mT if ".experts." in key else x for key, x in tensors.items()}


@pytest.mark.parametrize(
    ("family", "respell"),
    [
        e2e("gpt2", lambda source: without_prefix(stored_weights(source))),
        e2e("mixtral", with_fused_experts),
        e2e("qwen3_vl_moe", lambda source: with_transposed_experts(stored_weights(source))),
    ],
)
def test_keys_and_shapes_that_transformers_would_save_otherwise_are_kept(family, respell, settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", family)
    store_weights(source, respell(source))
    train(settings | UNCHANGED | {"model.model_path": source}, tmp_path / "run")
    assert not differing_files(source, tmp_path / "run/model")


@pytest.mark.parametrize("family", ["llama", e2e("gpt2")])
def test_a_reward_model_differs_in_its_head_and_its_pad_token(family, settings, tmp_path):
    source = in_old_form(save_tiny_model(tmp_path / "source", family))
    store_weights(source, without_prefix(stored_weights(source)))
    changes = {"model.model_path": source, "data.train_path": SAMPLE / "pairs.jsonl", "data.max_seq_len": 128}
    train(settings | ONE_STEP | changes, tmp_path / "run", task="reward")
    exported = tmp_path / "run/model"
    model = load_plain(exported, AutoModelForSequenceClassification)
    assert stored_weights(exported).keys() == model.state_dict().keys()
    assert changed_fields(source, exported).keys() == {"architectures", "id2label", "label2id", "pad_token_id"}
    tokenizer = AutoTokenizer.from_pretrained(exported)
    assert tokenizer.pad_token_id == model.config.pad_token_id != tokenizer.eos_token_id
    assert changed_fields(source, exported, "special_tokens_map.json") == {"pad_token": tokenizer.pad_token}


def test_random_weights_keep_the_config_and_another_paths_tokenizer(settings, tmp_path, monkeypatch):
    source = in_old_form(save_tiny_model(tmp_path / "source", "llama"))
    (source / "README.md").write_text("It describes the weights that are not used.")
    changes = {"model.model_path": None, "model.config_path": source, "model.tokenizer_path": SAMPLE}
    train(settings | ONE_STEP | changes, tmp_path / "run")
    exported = files_of(tmp_path / "run/model")
    del exported["model.safetensors"], exported["README.md"]
    expected = {name: (source / name).read_bytes() for name in ("config.json", "generation_config.json")}
    expected |= {name: (SAMPLE / name).read_bytes() for name in ("tokenizer.json", "tokenizer_config.json")}
    assert exported == expected

    monkeypatch.setattr("isotrain.checkpoint.edges.export.SHARD_BYTES", 30_000)
    assert export(tmp_path / "run", tmp_path / "shards") == 0
    assert len(list((tmp_path / "shards").glob("model-0000?-of-0000?.safetensors"))) > 2
    assert torch.equal(logits_of(load_plain(tmp_path / "shards")), logits_of(load_plain(tmp_path / "run/model")))
