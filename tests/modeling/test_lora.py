import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

from isotrain.common.errors import UserError
from isotrain.configs.schema import LoraConfig, ModelConfig
from isotrain.modeling.edges.meta_model import allocate, base_state_dict
from isotrain.modeling.edges.weights import starting_weights
from isotrain.modeling.options.lora import add_lora, as_it_started, keep_starting_adapter
from isotrain.parallel.edges.process import start_world
from isotrain.tasks import cli
from support import MODES, SAMPLE, assert_same_curve, e2e, timeless
from support.models import differing_files, load_plain, logits_of, save_tiny_model
from support.ranks import attempt, spawn, train
from support.reference import packed_plain_loop

LORA = {"model.lora.enable": True, "model.lora.rank": 8, "model.lora.alpha": 16}


def assert_adapter_equals_export(source, run):
    merged, base = load_plain(run / "model"), load_plain(source)
    before = logits_of(base)
    if merged.config.vocab_size > base.config.vocab_size:
        base.resize_token_embeddings(merged.config.vocab_size, mean_resizing=False)
    torch.testing.assert_close(
        logits_of(peft.PeftModel.from_pretrained(base, run / "adapter")), logits_of(merged), atol=1e-4, rtol=0
    )
    assert (logits_of(merged)[..., : before.shape[-1]] - before).abs().max() > 0.01


@pytest.fixture(scope="module")
def settings(settings):
    """Two steps, since a fresh adapter's A first moves in the second."""
    return settings | {"train.max_steps": 2}


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    """Made by peft itself, with B already away from zero."""
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=4, lora_alpha=6, target_modules=["q_proj", "down_proj"], init_lora_weights=False, use_rslora=True
    )
    peft.get_peft_model(load_plain(tiny), config).save_pretrained(folder := tmp_path_factory.mktemp("adapter"))
    return folder


@pytest.mark.parametrize("mode", ["zero3", e2e("ddp"), e2e("hsdp")])
def test_continuing_an_adapter_gives_pefts_curve_in_every_mode(mode, tiny, adapter, settings, tmp_path):
    ranks, changes = MODES[mode]
    changes = changes | {"model.lora.adapter_path": adapter, "train.gradient_checkpointing.enable": mode == "zero3"}
    lines = train(settings | LORA | changes, tmp_path, ranks)
    plain = peft.PeftModel.from_pretrained(load_plain(tiny), adapter, is_trainable=True)
    assert_same_curve(lines, packed_plain_loop(plain, settings))
    assert_adapter_equals_export(tiny, tmp_path)


@pytest.mark.parametrize(
    ("family", "first_ranks", "later_ranks"),
    [("qwen3_moe", 1, 2), e2e("gpt2", 3, 2), e2e("gpt_oss", 2, 1), e2e("llama4_text", 2, 1)],
)
def test_a_fresh_adapter_is_the_same_on_any_layout_resumes_and_exports(
    family, first_ranks, later_ranks, settings, tmp_path
):
    source = save_tiny_model(tmp_path / "source", family)
    settings = settings | LORA | {"model.model_path": source, "train.checkpoint.save_steps": 2}
    lines = train(settings, tmp_path / "one")
    train(settings | {"train.time_limit_minutes": 1e-9}, tmp_path / "two", first_ranks)
    assert_same_curve(train(settings, tmp_path / "two", later_ranks), lines)
    assert_adapter_equals_export(source, tmp_path / "two")
    merged = load_file(tmp_path / "two/model/model.safetensors")
    assert {k: x.shape for k, x in merged.items()} == {
        k: x.shape for k, x in load_file(source / "model.safetensors").items()
    }
    assert all(".lora_" in key for key in load_file(tmp_path / "two/checkpoints/global_step_2/rank-00000.safetensors"))

    assert cli.main(["export", str(tmp_path / "two"), str(tmp_path / "again/model")]) == 0
    assert cli.main(["export", str(tmp_path / "two"), str(tmp_path / "again/adapter"), "--adapter"]) == 0
    torch.testing.assert_close(load_file(tmp_path / "again/model/model.safetensors"), merged)
    assert_adapter_equals_export(source, tmp_path / "again")
    settings["train.max_steps"] = 1
    continued = train(settings | {"model.lora.adapter_path": tmp_path / "two/adapter"}, tmp_path / "on")
    assert continued[0]["loss"] == pytest.approx(
        packed_plain_loop(load_plain(tmp_path / "two/model"), settings)[0]["loss"], rel=1e-4
    )


@pytest.mark.parametrize("ranks", [1, e2e(2)])
def test_a_bf16_base_with_fp32_adapters_and_dropout_resumes_exactly(ranks, settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", dtype=torch.bfloat16)
    settings = settings | LORA | {"model.model_path": source, "train.precision": "bf16", "model.lora.dropout": 0.1}
    settings |= {"train.checkpoint.save_steps": 9, "train.enable_full_determinism": True}
    train(settings | {"train.time_limit_minutes": 1e-9}, tmp_path / "pieces", ranks)
    assert timeless(train(settings, tmp_path / "pieces", ranks)) == timeless(train(settings, tmp_path / "whole", ranks))
    assert {x.dtype for x in load_file(tmp_path / "whole/adapter/adapter_model.safetensors").values()} == {
        torch.float32
    }


def test_the_merge_starts_from_the_stored_weights_not_their_bf16_copy(tiny, settings, tmp_path):
    train(settings | LORA | {"train.precision": "bf16"}, tmp_path)
    assert_adapter_equals_export(tiny, tmp_path)


@pytest.mark.parametrize(("family", "ranks"), [("qwen3", 1), e2e("llama", 2)])
def test_new_tokens_are_trained_and_saved(ranks, family, settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", family, vocab_size=500)
    train(
        settings | LORA | {"model.model_path": source, "data.train_path": SAMPLE / "train.jsonl"},
        tmp_path / "run",
        ranks,
    )
    assert_adapter_equals_export(source, tmp_path / "run")


def test_new_tokens_in_a_padded_embedding_are_trained_and_follow_the_adapter_with_their_template(settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", "llama", vocab_size=544)
    text = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|done|>{% endfor %}"
    (template := tmp_path / "own.jinja").write_text(text + "{% if add_generation_prompt %}<|assistant|>{% endif %}")
    settings = settings | LORA | {"model.model_path": source, "data.train_path": SAMPLE / "train.jsonl"}
    train(settings | {"data.chat_template": template}, tmp_path / "first")
    before, after = (load_plain(x).lm_head.weight[512:515] for x in (source, tmp_path / "first/model"))
    assert (before != after).all()

    changes = {"model.lora.adapter_path": tmp_path / "first/adapter", "data.train_path": SAMPLE / "pairs.jsonl"}
    lines = train(settings | changes, tmp_path / "second", task="dpo")
    assert lines[0]["loss"] == pytest.approx(0.693147)
    assert (tmp_path / "second/model/chat_template.jinja").read_text() == template.read_text()
    assert_adapter_equals_export(source, tmp_path / "second")
    twice = {"model.model_path": tmp_path / "first/model", "train.checkpoint.output_dir": tmp_path / "third"}
    attempt(settings | changes | twice, task="dpo").assert_refused("would apply twice")


@pytest.mark.parametrize(
    ("family", "in_full", "ranks"),
    [
        ("qwen3", ["embed_tokens", "lm_head"], 1),
        e2e("llama", ["embed_tokens"], 2),
        e2e("qwen3", ["lm_head", "post_attention_layernorm"], 2),
    ],
)
def test_modules_that_an_adapter_saves_in_full_go_on_training_as_in_peft(family, in_full, ranks, settings, tmp_path):
    """Qwen3's embedding and head are tied, and peft's copies of them are not."""
    source = save_tiny_model(tmp_path / "source", family)
    plain = peft.get_peft_model(load_plain(source), peft.LoraConfig(target_modules=["q_proj"], modules_to_save=in_full))
    packed_plain_loop(plain, settings | {"train.max_steps": 1})
    plain.save_pretrained(tmp_path / "first")
    settings = settings | LORA | {"model.model_path": source, "model.lora.adapter_path": tmp_path / "first"}
    settings["train.checkpoint.save_steps"] = 2
    assert_same_curve(train(settings, tmp_path / "run", ranks), packed_plain_loop(plain, settings))
    assert_adapter_equals_export(source, tmp_path / "run")
    assert cli.main(["export", str(tmp_path / "run"), str(tmp_path / "again")]) == 0
    assert not differing_files(tmp_path / "run/model", tmp_path / "again")


@pytest.mark.e2e
def test_the_reference_stays_as_it_was_while_a_saved_head_trains(settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", "llama")
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    peft.get_peft_model(load_plain(source), config).save_pretrained(tmp_path / "first")
    settings = settings | LORA | {"model.model_path": source, "model.lora.adapter_path": tmp_path / "first"}
    settings |= {"data.train_path": SAMPLE / "pairs.jsonl", "data.max_seq_len": 128}
    named = train(settings | {"dpo.ref_model_path": source}, tmp_path / "named", task="dpo")
    assert_same_curve(train(settings, tmp_path / "own", task="dpo"), named)


@pytest.mark.parametrize("targets", [["q_proj"], "all-linear"])
def test_the_reference_is_the_starting_adapter_while_that_trains(targets, tmp_path):
    """On a mixture, all-linear adapts the stacks of experts too."""
    source = save_tiny_model(tmp_path / "source", "qwen3_moe")
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=targets, init_lora_weights=False)
    first = peft.get_peft_model(load_plain(source), config)
    first.save_pretrained(tmp_path / "first")
    lm = load_plain(source)
    lora = LoraConfig(enable=True, adapter_path=str(tmp_path / "first"))
    add_lora(lm, lora)
    keep_starting_adapter(lm, torch.float32)
    allocate(lm, torch.device("cpu"))
    parameters = dict(lm.named_parameters())
    for name, load in starting_weights(lm, ModelConfig(model_path=str(source), lora=lora), parameters, 0).items():
        parameters[name].detach().copy_(load()[...])
        if parameters[name].requires_grad:
            parameters[name].detach().neg_().clamp_(min=0)
    with as_it_started(lm):
        torch.testing.assert_close(logits_of(lm), logits_of(first), atol=1e-4, rtol=0)
    assert (logits_of(lm) - logits_of(first)).abs().max() > 0.01


def test_selective_recomputation_with_adapters_on_experts(settings, tmp_path):
    settings = settings | LORA | {"model.model_path": save_tiny_model(tmp_path / "source", "qwen3_moe")}
    selective = {"train.gradient_checkpointing.enable": True, "train.gradient_checkpointing.selective": True}
    assert_same_curve(train(settings | selective, tmp_path / "a"), train(settings, tmp_path / "b"))


def test_an_adapter_that_changes_its_base_is_refused(tiny, tmp_path):
    peft.LoraConfig(target_modules=["q_proj"], init_lora_weights="pissa").save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"not plain LoRA.*pissa"):
        add_lora(load_plain(tiny), LoraConfig(enable=True, adapter_path=str(tmp_path)))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"target_modules": ["q_proj", "v_prog"]}, "no v_prog.*v_proj"),
        ({"target_modules": ["lm_head"]}, "output layer"),
        ({"adapter_path": str(SAMPLE)}, "Name an adapter's folder"),
    ],
)
def test_mistakes(changes, words, tiny):
    with pytest.raises(UserError, match=words):
        add_lora(load_plain(tiny), LoraConfig(enable=True, **changes))


def compare_sharded_names(folder):
    with start_world():
        base = load_plain(folder)
        adapted = peft.get_peft_model(
            load_plain(folder), peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
        )
        layers = adapted.base_model.model.model.layers
        layers[0], layers[1] = checkpoint_wrapper(layers[0]), torch.compile(layers[1], backend="eager")
        for module in (*base.model.layers, base, *layers, adapted):
            fully_shard(module)
        for wrapped in (adapted.state_dict(), dict(adapted.named_parameters(remove_duplicate=False))):
            assert any("lora_A" in name for name in wrapped)
            ours, theirs = (
                {k: (x.shape, x.to_local().shape) for k, x in y.items()}
                for y in (base_state_dict(wrapped), base.state_dict())
            )
            assert ours == theirs


def test_mapped_names_and_shapes_equal_the_sharded_base_models(tiny):
    outcome = spawn(2, compare_sharded_names, tiny)
    assert outcome.status == 0, outcome.output
