"""Of a multimodal model the text model trains, and the rest is carried over."""

import subprocess
import sys

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from isotrain.common.errors import printable
from isotrain.tasks import cli
from support import SAMPLE, assert_same_curve, e2e, flags, metrics, quick_only, write_jsonl
from support.models import (
    MULTIMODAL,
    chats_with_new_tokens,
    differing_files,
    load_plain,
    logits_of,
    save_tiny_model,
    stored_weights,
)
from support.ranks import attempt, train
from support.reference import packed_plain_loop, token_rows
from support.releases import unpack_release
from support.rl import rl_settings

LORA = {"model.lora.enable": True, "model.lora.rank": 4}
PAIRS = {"data.train_path": SAMPLE / "pairs.jsonl", "data.max_seq_len": 128, "train.max_steps": 2}


@pytest.fixture(scope="module")
def settings(settings):
    return settings | {"train.max_steps": 2}


def load_whole(folder):
    return load_plain(folder, AutoModelForImageTextToText)


def is_text(key):
    return "language_model" in key or "lm_head" in key


def assert_only_text_changed(source, exported):
    before, after = stored_weights(source), stored_weights(exported)
    assert before.keys() == after.keys() and not all(map(is_text, before))
    changed = [key for key in before if not torch.equal(before[key], after[key])]
    assert changed and all(map(is_text, changed))


def assert_adapter_fits_the_sources_class(source, run):
    merged = logits_of(load_whole(run / "model"))
    adapted = peft.PeftModel.from_pretrained(load_whole(source), run / "adapter")
    torch.testing.assert_close(logits_of(adapted), merged, atol=2e-4, rtol=0)
    assert (merged - logits_of(load_whole(source))).abs().max() > 0.01
    assert peft.get_peft_model_state_dict(adapted).keys() == load_file(run / "adapter/adapter_model.safetensors").keys()


@pytest.mark.parametrize("family", quick_only(["mistral3"], among=MULTIMODAL))
def test_the_text_model_trains_as_in_plain_transformers(family, settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", family)
    settings = settings | {"model.model_path": source, "train.max_steps": 2, "train.checkpoint.save_steps": 2}
    settings["model.tokenizer_path"] = SAMPLE
    assert_same_curve(train(settings, tmp_path / "run", 2), packed_plain_loop(load_whole(source), settings))
    assert_only_text_changed(source, tmp_path / "run/model")
    saved = load_file(tmp_path / "run/checkpoints/global_step_2/rank-00000.safetensors")
    assert not [key for key in saved if "vis" in key or "projector" in key]


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen3_5", ["q_proj", "v_proj"]),
        e2e("gemma4", ["q_proj", "v_proj"]),
        *(e2e(family, ["all-linear"]) for family in ("gemma3", "qwen3_vl_moe", "llama4")),
    ],
)
def test_an_adapter_is_on_the_text_model_of_the_sources_class_and_goes_on(family, targets, settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", family)
    settings = settings | LORA | {"model.model_path": source, "model.lora.target_modules": targets}
    settings |= {"train.max_steps": 2, "train.checkpoint.save_steps": 2}
    run = tmp_path / "run"
    train(settings, run, 1 if len(targets) > 1 else 2)
    assert all(map(is_text, load_file(run / "adapter/adapter_model.safetensors")))
    assert_adapter_fits_the_sources_class(source, run)
    assert_only_text_changed(source, run / "model")
    for name, arguments in [("model", []), ("adapter", ["--adapter"])]:
        assert cli.main(["export", str(run), str(tmp_path / name), *arguments]) == 0
        assert not differing_files(run / name, tmp_path / name)

    lines = train(settings | {"model.lora.adapter_path": run / "adapter"}, tmp_path / "on")
    plain = peft.PeftModel.from_pretrained(load_whole(source), run / "adapter", is_trainable=True)
    assert_same_curve(lines, packed_plain_loop(plain, settings))
    assert_adapter_fits_the_sources_class(source, tmp_path / "on")


@pytest.mark.parametrize("family", quick_only(["mistral3"], among=["qwen3_5", "mistral3"]))
def test_generate_answers_as_the_sources_class_does(family, tmp_path, capsys):
    source = save_tiny_model(tmp_path, family)
    tokenizer = AutoTokenizer.from_pretrained(source)
    ids = tokenizer("The tide", return_tensors="pt")["input_ids"]
    expected = load_whole(source).generate(ids, max_new_tokens=4, do_sample=False)[0, ids.shape[1] :]
    assert cli.main(["generate", str(source), "--prompt", "The tide", "--max-new-tokens", "4"]) == 0
    assert printable(tokenizer.decode(expected, skip_special_tokens=True)) in capsys.readouterr().out


@pytest.mark.parametrize(("family", "lora"), [("gemma4", LORA), e2e("gemma4", {}), e2e("qwen3_5", LORA)])
def test_new_tokens_get_a_row_in_every_embedding(family, lora, settings, tmp_path):
    """Gemma 4 has a second embedding, which feeds each of its layers."""
    source = save_tiny_model(tmp_path / "source", family)
    settings = settings | lora | chats_with_new_tokens(tmp_path) | {"model.model_path": source, "train.max_steps": 1}
    train(settings, tmp_path / "run")
    size = len(AutoTokenizer.from_pretrained(tmp_path / "run/model"))
    new_ids = torch.arange(512, size)[None]
    logits = load_whole(tmp_path / "run/model")(new_ids).logits
    assert logits.shape[-1] == size > 512
    if lora:
        base = load_whole(source)
        base.resize_token_embeddings(size, mean_resizing=False)
        adapted = peft.PeftModel.from_pretrained(base, tmp_path / "run/adapter")
        torch.testing.assert_close(adapted(new_ids).logits, logits, atol=2e-4, rtol=0)


@pytest.mark.e2e
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_modules_that_an_adapter_saves_in_full_go_on_training(family, settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", family)
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])
    first = peft.get_peft_model(load_whole(source), config)
    first.save_pretrained(tmp_path / "first")
    settings = settings | LORA | {"model.model_path": source, "model.lora.adapter_path": tmp_path / "first"}
    assert_same_curve(train(settings, tmp_path / "run", 2), packed_plain_loop(first, settings))
    adapted = peft.PeftModel.from_pretrained(load_whole(source), tmp_path / "run/adapter")
    torch.testing.assert_close(logits_of(adapted), logits_of(load_whole(tmp_path / "run/model")), atol=2e-4, rtol=0)


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("family", "targets"), [("gemma3", ["q_proj"]), ("qwen3_5", r"model\.language_model\..*(q|up)_proj")]
)
def test_an_adapter_that_peft_made_on_the_whole_model_goes_on(family, targets, settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", family)
    first = peft.get_peft_model(load_whole(source), peft.LoraConfig(target_modules=targets, init_lora_weights=False))
    first.save_pretrained(tmp_path / "first")
    settings = settings | LORA | {"model.model_path": source, "model.lora.adapter_path": tmp_path / "first"}
    assert_same_curve(train(settings, tmp_path / "run", 2), packed_plain_loop(first, settings))
    assert_adapter_fits_the_sources_class(source, tmp_path / "run")
    merged = peft.PeftModel.from_pretrained(load_whole(source), tmp_path / "run/adapter").merge_and_unload()
    torch.testing.assert_close(load_whole(tmp_path / "run/model").state_dict(), merged.state_dict())
    before, after = (load_file(tmp_path / x / "adapter_model.safetensors") for x in ("first", "run/adapter"))
    assert all(torch.equal(before[key], after[key]) for key in before if not is_text(key))


@pytest.mark.e2e
def test_an_adapter_that_peft_made_on_the_text_model_alone_goes_on(settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", "qwen3_5")
    config = peft.LoraConfig(target_modules=r"model\.layers\..*(q|up)_proj", init_lora_weights=False)
    first = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(source), config)
    first.save_pretrained(tmp_path / "first")
    settings = settings | LORA | {"model.model_path": source, "model.lora.adapter_path": tmp_path / "first"}
    assert_same_curve(train(settings, tmp_path / "run"), packed_plain_loop(first, settings))
    assert_adapter_fits_the_sources_class(source, tmp_path / "run")


@pytest.mark.e2e
def test_adapters_on_a_tower_that_is_not_built_are_passed_over_only_if_they_do_nothing(settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", "qwen3_5")
    for name, is_idle in [("idle", True), ("trained", False)]:
        config = peft.LoraConfig(target_modules=["q_proj", "up_proj", "qkv"], init_lora_weights=is_idle)
        peft.get_peft_model(load_whole(source), config).save_pretrained(tmp_path / name)
    settings = settings | LORA | {"model.model_path": source}
    train(settings | {"model.lora.adapter_path": tmp_path / "idle"}, tmp_path / "run")
    assert_adapter_fits_the_sources_class(source, tmp_path / "run")
    changes = {"model.lora.adapter_path": tmp_path / "trained", "train.checkpoint.output_dir": tmp_path / "other"}
    attempt(settings | changes).assert_refused("visual", "merge the adapter")


@pytest.mark.e2e
def test_a_tower_may_be_frozen_by_name_but_is_no_target(settings, tmp_path):
    settings = settings | {"model.model_path": save_tiny_model(tmp_path / "source", "gemma3")}
    train(settings | {"train.optimizer.lr_scales": ["vision_tower=0"]}, tmp_path / "run")
    changes = {"model.lora.target_modules": ["q_proj", "fc1"], "train.checkpoint.output_dir": tmp_path / "other"}
    attempt(settings | LORA | changes).assert_refused("no fc1")


@pytest.mark.e2e
@pytest.mark.parametrize("family", ["gemma4", "qwen3_5"])
def test_as_a_reference_a_teacher_and_a_policy_that_samples(family, settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", family)
    settings = settings | {"model.model_path": source}
    lines = train(settings | PAIRS, tmp_path / "dpo", 2, task="dpo")
    assert lines[0]["loss"] == pytest.approx(0.693147, rel=1e-4)
    lines = train(
        settings | {"distill.teacher_path": source, "train.max_steps": 1}, tmp_path / "distill", task="distill"
    )
    assert lines[0]["loss"] == pytest.approx(0, abs=1e-5)
    assert train(rl_settings(source, tmp_path) | {"train.max_steps": 1}, tmp_path / "rl", task="rl")


@pytest.mark.e2e
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "mistral3"])
def test_as_a_reward_model(family, settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", family)
    changes = {"model.model_path": source, "train.optimizer.lr": 0, "train.checkpoint.save_steps": 2}
    train(settings | PAIRS | changes, tmp_path / "run", 2, task="reward")
    model = load_plain(tmp_path / "run/model", AutoModelForSequenceClassification)
    assert model.num_labels == 1 and model.config.get_text_config().pad_token_id is not None
    torch.testing.assert_close(model.get_decoder().state_dict(), load_whole(source).get_decoder().state_dict())
    assert cli.main(["export", str(tmp_path / "run"), str(tmp_path / "again")]) == 0
    assert not differing_files(tmp_path / "run/model", tmp_path / "again")


@pytest.mark.e2e
@pytest.mark.parametrize("family", ["gemma4", "qwen3_5"])
def test_with_random_weights(family, settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", family)
    changes = {"model.model_path": None, "model.config_path": source, "train.checkpoint.save_steps": 2}
    train(settings | changes, tmp_path / "run", 2)
    assert logits_of(load_plain(tmp_path / "run/model")).isfinite().all()
    assert cli.main(["export", str(tmp_path / "run"), str(tmp_path / "again")]) == 0
    assert not differing_files(tmp_path / "run/model", tmp_path / "again")


@pytest.fixture(scope="module")
def earlier_release(request, tmp_path_factory):
    """Returns a function that trains with an earlier release's code."""
    folder = unpack_release(request.param, tmp_path_factory.mktemp("release"))
    script = "import sys; from isotrain.tasks import train_text as t; assert t.__file__.startswith(sys.argv[1])\n"
    script += "t.main(sys.argv[2:])"

    def run(settings, output):
        arguments = flags(settings | {"train.checkpoint.output_dir": output})
        subprocess.run([sys.executable, "-c", script, folder, *arguments], cwd=folder, check=True, timeout=600)

    return run


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("earlier_release", "family", "lora"),
    [("6ee7c9f", "gemma3", {}), ("6ee7c9f", "qwen3_5", LORA), ("a0faf26", "gemma3", LORA), ("a0faf26", "qwen3_5", {})],
    indirect=["earlier_release"],
)
def test_what_an_earlier_release_stored_goes_on(family, lora, earlier_release, settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", family)
    settings = settings | lora | {"model.model_path": source, "train.max_steps": 4, "train.checkpoint.save_steps": 2}
    # Near an epoch's end, those releases filled gaps with the next one's rows.
    settings["data.train_path"] = write_jsonl(tmp_path / "tokens.jsonl", token_rows(400))
    old = tmp_path / "old"
    earlier_release(settings, old)
    assert cli.main(["export", str(old), str(tmp_path / "exported")]) == 0
    torch.testing.assert_close(stored_weights(tmp_path / "exported"), stored_weights(old / "model"))

    resumed = train(settings | {"train.checkpoint.load_path": old / "checkpoints/global_step_2"}, tmp_path / "new", 2)
    assert_same_curve(resumed[-2:], metrics(old)[2:])
    assert_only_text_changed(source, tmp_path / "new/model")
    if lora:
        lines = train(settings | {"model.lora.adapter_path": old / "adapter"}, tmp_path / "on")
        assert lines[0]["loss"] == pytest.approx(
            packed_plain_loop(load_plain(old / "model"), settings)[0]["loss"], 1e-4
        )
        assert_adapter_fits_the_sources_class(source, tmp_path / "on")
