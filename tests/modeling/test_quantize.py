"""QLoRA, against transformers with bitsandbytes and peft in one process."""

import json
import math
from contextlib import contextmanager

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from isotrain.modeling.options.quantize import QuantizedLinear
from isotrain.parallel.edges.tensors import local
from isotrain.tasks import cli, train_text
from support import FSDP, MODES, SAMPLE, assert_same_curve, e2e, flags
from support.models import differing_files, load_plain, logits_of, save_tiny_model
from support.ranks import attempt, spawn, train
from support.reference import packed_plain_loop
from support.rl import rl_settings, save_policy
from support.steps import around_each_step

QLORA = {"model.lora.enable": True, "model.lora.quantize": "nf4"}
ULYSSES = "train.accelerator.ulysses_size"
RECOMPUTE = {"train.gradient_checkpointing.enable": True}


@pytest.fixture(scope="module")
def settings(settings):
    return settings | {"train.max_steps": 2}


def load_in_4_bits(folder):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=config, device_map="cpu"
    )


def save_adapter(source, folder):
    """B is already away from zero, so that every gradient counts from the first step."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=2, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(load_plain(source), config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "ranks", "changes"),
    [
        ("qwen2", 2, RECOMPUTE),
        ("gpt2", 1, {}),
        e2e("gpt2", 3, {FSDP + "offload": True}),
        e2e("llama", *MODES["ddp"]),
        e2e("llama", 4, {"train.accelerator.dp_replicate_size": 2, FSDP + "reshard_after_forward": False}),
        e2e("qwen3", 2, RECOMPUTE | {"train.gradient_checkpointing.selective": True, ULYSSES: 2}),
        e2e("qwen3", 2, RECOMPUTE | {"train.torch_compile.enable": True}),
    ],
)
def test_the_curve_is_that_of_peft_with_bitsandbytes(family, ranks, changes, settings, tmp_path):
    # A width of 50 makes blocks of 64 values straddle rows and shards.
    source = save_tiny_model(tmp_path / "source", family, intermediate_size=50)
    adapter = save_adapter(source, tmp_path / "adapter")
    settings = settings | {"model.model_path": source}
    lines = train(settings | QLORA | changes | {"model.lora.adapter_path": adapter}, tmp_path / "run", ranks)
    theirs = peft.PeftModel.from_pretrained(load_in_4_bits(source), adapter, is_trainable=True)
    assert_same_curve(lines, packed_plain_loop(theirs, settings))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(7, 13), (1, 64), (40, 100)])
def test_a_layer_has_the_weights_that_bitsandbytes_gives_and_keeps_no_copy(shape, dtype, monkeypatch):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    monkeypatch.setattr("isotrain.modeling.options.quantize._BLOCKS_AT_ONCE", 5)
    torch.manual_seed(0)
    weight = torch.randn(shape)
    layer = QuantizedLinear(torch.nn.Linear(shape[1], shape[0], bias=False, dtype=dtype))
    layer.load(weight, torch.device("cpu"))
    expected = dequantize_4bit(*quantize_4bit(weight.to(dtype).flatten(), quant_type="nf4")).view(shape)

    identity = torch.eye(shape[1], dtype=dtype, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        output = layer(identity)
    assert torch.equal(output.T, expected)
    assert [tensor.data_ptr() for tensor in saved] == [layer.weight.data_ptr(), layer.scales.data_ptr()]


@pytest.mark.e2e
def test_a_compiled_layer_keeps_no_copy_either():
    layer = QuantizedLinear(torch.nn.Linear(128, 256))
    layer.load(torch.randn(256, 128), torch.device("cpu"))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        torch.compile(lambda x: layer(x).relu())(torch.randn(3, 128, requires_grad=True))
    assert saved and max(tensor.numel() for tensor in saved) < 128 * 256 / 4


@pytest.mark.parametrize(("precision", "ranks"), [("fp32", 1), e2e("bf16", 3)])
def test_it_resumes_on_other_ranks_and_exports_the_source_with_the_adapter(precision, ranks, tiny, settings, tmp_path):
    settings = settings | QLORA | {"train.checkpoint.save_steps": 2, "train.precision": precision}
    lines = train(settings, tmp_path / "one")
    train(settings | {"train.time_limit_minutes": 1e-9}, tmp_path / "two", ranks)
    without = settings | {"model.lora.quantize": None, "train.checkpoint.output_dir": tmp_path / "two"}
    attempt(without).assert_refused("model.lora.quantize")
    assert_same_curve(train(settings, tmp_path / "two", 2), lines, rtol=1e-4 if precision == "fp32" else 2e-2)

    assert load_file(tmp_path / "two/model/model.safetensors").keys() == load_file(tiny / "model.safetensors").keys()
    adapted = peft.PeftModel.from_pretrained(load_plain(tiny), tmp_path / "two/adapter")
    torch.testing.assert_close(logits_of(load_plain(tmp_path / "two/model")), logits_of(adapted), atol=1e-4, rtol=0)
    assert cli.main(["export", str(tmp_path / "two"), str(tmp_path / "again")]) == 0
    assert not differing_files(tmp_path / "two/model", tmp_path / "again")


@pytest.mark.parametrize("task", [e2e("distill"), "dpo", e2e("reward"), e2e("rl")])
def test_every_task_is_the_same_on_one_rank_and_two(task, settings, tmp_path):
    policy = save_policy(tmp_path / "policy")
    settings = settings | {"model.model_path": policy}
    if task == "rl":
        settings = rl_settings(policy, tmp_path) | {"rl.beta": 0.1}
    elif task == "distill":
        settings["distill.teacher_path"] = policy
    else:  # with a new token the embedding trains, so the reference is a second model
        settings |= {"data.train_path": SAMPLE / "pairs.jsonl", "model.add_special_tokens": "<new>"}
    lines = train(settings | QLORA, tmp_path / "one", task=task)
    assert_same_curve(train(settings | QLORA, tmp_path / "two", 2, task=task), lines, rtol=1e-3, atol=1e-6)
    if task == "dpo":
        assert lines[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    if task == "rl":
        assert lines[0]["kl"] == pytest.approx(0, abs=1e-6) and lines[0]["logprob_gap"] < 1e-4
    if task == "distill":  # the teacher is the same model, but not quantised
        assert lines[0]["teacher_kl"] > 1e-3


def measure_layers(argv, folder):
    @contextmanager
    def measured(model, optimizer, step):
        yield
        layers = [layer for layer in model.modules() if isinstance(layer, QuantizedLinear)]
        held = sum(local(x).untyped_storage().nbytes() for layer in layers for x in layer.parameters())
        in_bf16 = sum(2 * layer.in_features * layer.out_features for layer in layers)
        (folder / f"{model.world.rank}.json").write_text(json.dumps([len(layers), held, in_bf16]))

    around_each_step(measured)
    train_text.main(argv)


@pytest.mark.e2e
def test_the_layers_take_under_a_third_of_bf16(settings, tmp_path):
    changes = {"train.precision": "bf16", "train.max_steps": 1, "train.checkpoint.output_dir": tmp_path / "run"}
    outcome = spawn(2, measure_layers, flags(settings | QLORA | changes), tmp_path)
    assert outcome.status == 0, outcome.output
    for rank in range(2):
        layers, held, in_bf16 = json.loads((tmp_path / f"{rank}.json").read_text())
        assert layers == 2 * 7 and held * 2 / in_bf16 == 34 / 128


def test_a_mixture_trains_and_the_key_needs_lora(settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", "mixtral")
    settings = settings | QLORA | {"model.model_path": source, "train.checkpoint.output_dir": tmp_path / "run"}
    attempt(settings | {"model.lora.enable": False}).assert_refused("model.lora.quantize needs model.lora.enable")
    outcome = attempt(settings | {"train.max_steps": 1})
    assert outcome.status == 0, outcome.output
