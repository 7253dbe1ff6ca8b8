"""An architecture of the user's own: the example in docs/examples/own_model, and bare parameters of every kind."""

import json
import random
import runpy
import shutil
import threading

import filelock
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel, dynamic_module_utils

from isotrain.common.errors import UserError
from isotrain.configs.schema import ModelConfig
from isotrain.modeling.edges.hf_config import load_hf_config
from isotrain.modeling.edges.meta_model import build_meta_model, plain_copy
from isotrain.modeling.edges.weights import starting_weights
from isotrain.tasks import cli, train_text
from support import FSDP, ROOT, SAMPLE, assert_same_curve, flags, metrics
from support.models import logits_of
from support.ranks import spawn
from support.reference import LR, packed_plain_loop

EXAMPLE = ROOT / "docs" / "examples" / "own_model"
BARE = ("model.positions", "model.layers.0.gain", "model.layers.1.gain")
SETTINGS = {
    "model.config_path": EXAMPLE,
    "model.tokenizer_path": SAMPLE,
    "data.train_path": SAMPLE / "train.jsonl",
    "data.chat_template": "chatml",
    "data.max_seq_len": 128,
    "train.global_batch_size": 4,
    "train.micro_batch_size": 2,
    "train.max_steps": 3,
    "train.precision": "fp32",
    "train.optimizer.lr": LR,
    "train.optimizer.lr_warmup_steps": 0,
    "train.checkpoint.save_steps": 2,
}


@pytest.fixture(autouse=True)
def module_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    return tmp_path / "modules"


def with_empty_module_cache(folder, argv):
    dynamic_module_utils.HF_MODULES_CACHE = f"{folder}-modules"
    train_text.main(argv)


def with_registered_classes(folder, argv):
    example = runpy.run_path(str(EXAMPLE / "modeling_own.py"))
    AutoConfig.register("own_model", example["OwnConfig"])
    AutoModelForCausalLM.register(example["OwnConfig"], example["OwnForCausalLM"])
    train_text.main(argv)


def train_example(folder, ranks, changes=(), main=with_empty_module_cache):
    settings = SETTINGS | dict(changes) | {"train.checkpoint.output_dir": folder}
    outcome = spawn(ranks, main, folder, [str(EXAMPLE / "recipe.yaml"), *flags(settings)])
    assert outcome.status == 0, outcome.output
    return outcome.output


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own_model") / "run"
    output = train_example(folder, 2)
    assert "checked against the model's own" in output and "logits for every token" not in output
    return folder


def meta_model_of(config):
    return build_meta_model(load_hf_config(config), trust_remote_code=True)


def weights_of(lm, config, seed=42, names=None):
    loaders = starting_weights(lm, config, names or list(dict(lm.named_parameters())), seed)
    return {name: load()[...] for name, load in loaders.items()}


def test_the_example_trains_as_a_plain_loop_does_and_its_export_loads_in_transformers(two_ranks):
    config = ModelConfig(config_path=str(EXAMPLE), trust_remote_code=True)
    start = weights_of(meta_model_of(config), config)
    plain = AutoModelForCausalLM.from_config(load_hf_config(config), trust_remote_code=True)
    plain.load_state_dict({name: start[name].reshape(value.shape) for name, value in plain.state_dict().items()})
    assert plain.model.layers[0].gain == 1 and plain.model.positions.std().item() == pytest.approx(0.02, rel=0.1)
    assert_same_curve(metrics(two_ranks), packed_plain_loop(plain, SETTINGS))

    exported, report = AutoModelForCausalLM.from_pretrained(
        two_ranks / "model", trust_remote_code=True, output_loading_info=True
    )
    assert not any(report.values())
    for name in BARE:
        assert (exported.get_parameter(name) - start[name]).abs().max() > LR / 100
        torch.testing.assert_close(exported.get_parameter(name), plain.get_parameter(name), atol=LR / 100, rtol=0)
    torch.testing.assert_close(logits_of(exported), logits_of(plain), atol=1e-3, rtol=0)
    assert exported.generate(torch.tensor([[5, 6]]), min_new_tokens=3, max_new_tokens=3).shape == (1, 5)


def test_one_rank_gives_the_same_run_with_classes_that_the_script_registers(two_ranks, tmp_path):
    fields = json.loads((EXAMPLE / "config.json").read_text())
    del fields["auto_map"]
    (tmp_path / "config.json").write_text(json.dumps(fields))
    changes = {"model.config_path": tmp_path, "model.trust_remote_code": False}
    train_example(tmp_path / "run", 1, changes, main=with_registered_classes)
    assert_same_curve(metrics(tmp_path / "run"), metrics(two_ranks))
    assert cli.main(["export", str(tmp_path / "run"), str(tmp_path / "exported")]) == 2  # not registered here


def test_it_resumes_on_another_number_of_ranks(two_ranks, tmp_path):
    train_example(tmp_path / "run", 1, {"train.checkpoint.load_path": two_ranks / "checkpoints" / "global_step_2"})
    assert_same_curve(metrics(tmp_path / "run"), metrics(two_ranks)[2:])


def test_a_scalar_is_exported_as_one_and_loads_again(two_ranks, tmp_path):
    stored = load_file(two_ranks / "model" / "model.safetensors")
    assert stored["model.layers.0.gain"].shape == ()
    assert cli.main(["export", str(two_ranks), str(tmp_path / "exported"), "--trust-remote-code"]) == 0
    torch.testing.assert_close(load_file(tmp_path / "exported" / "model.safetensors"), stored, atol=0, rtol=0)

    config = ModelConfig(model_path=str(two_ranks / "model"), trust_remote_code=True)
    loaded = weights_of(meta_model_of(config), config)
    assert torch.equal(loaded["model.layers.0.gain"], stored["model.layers.0.gain"].reshape(1))


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (2, {FSDP + "fsdp_mode": "ddp", "train.gradient_checkpointing.enable": True}),
        (4, {"train.accelerator.ulysses_size": 2, "train.accelerator.dp_replicate_size": 2}),
    ],
)
def test_other_layouts_give_the_same_run(ranks, changes, two_ranks, tmp_path):
    train_example(tmp_path / "run", ranks, changes)
    assert_same_curve(metrics(tmp_path / "run"), metrics(two_ranks))


@pytest.mark.e2e
def test_lora_on_its_export_keeps_the_bare_parameters(two_ranks, tmp_path):
    changes = {"model.config_path": None, "model.model_path": two_ranks / "model", "model.lora.enable": True}
    train_example(tmp_path / "run", 2, changes)
    before = load_file(two_ranks / "model" / "model.safetensors")
    after = load_file(tmp_path / "run" / "model" / "model.safetensors")
    assert all(torch.equal(after[name], before[name]) for name in BARE)
    assert not torch.equal(after["model.layers.0.qkv.weight"], before["model.layers.0.qkv.weight"])


def test_own_code_is_copied_to_the_module_cache_by_one_process_at_a_time(module_cache):
    config = ModelConfig(config_path=str(EXAMPLE), trust_remote_code=True)
    loading = threading.Thread(target=load_hf_config, args=(config,))
    with filelock.FileLock(module_cache / ".isotrain.lock"):
        loading.start()
        loading.join(0.3)
        assert not list(module_cache.rglob("modeling_own.py"))
    loading.join(60)
    (copy,) = module_cache.rglob("modeling_own.py")
    written = copy.stat().st_mtime_ns
    meta_model_of(config)
    assert copy.stat().st_mtime_ns == written


def test_editing_the_code_during_a_run_does_not_reach_the_export(tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "edited")
    lm = meta_model_of(ModelConfig(config_path=str(folder), trust_remote_code=True))
    (folder / "modeling_own.py").write_text("half an edit (")
    assert type(plain_copy(lm)) is type(lm)


class Layer(nn.Module):
    """Holds a parameter for each way to give one a value, and some that get none."""

    def __init__(self):
        super().__init__()
        self.ones = nn.Parameter(torch.ones(8))
        self.drawn = nn.Parameter(torch.randn(8))
        self.from_numpy = nn.Parameter(torch.from_numpy(np.random.rand(8)).float() + random.random())
        self.in_place = nn.Parameter(torch.empty(8))
        nn.init.uniform_(self.in_place, 2, 3)
        self.halved = nn.Parameter(torch.full((8,), 4.0))
        self.activation = nn.PReLU(8)
        self.linear = nn.Linear(8, 8)
        self.register_buffer("projection", torch.randn(8), persistent=False)

        self.empty = nn.Parameter(torch.empty(8))
        self.legacy = nn.Parameter(torch.Tensor(8))
        self.half_set = nn.Parameter(torch.empty(8))
        nn.init.zeros_(self.half_set[:4])
        self.borrowed = nn.Parameter(self.linear.weight.detach().clone())


class BareConfig(PreTrainedConfig):
    model_type = "bare_parameters"


class BareModel(PreTrainedModel):
    config_class = BareConfig

    def __init__(self, config):
        super().__init__(config)
        self.layers = nn.ModuleList([Layer(), Layer()])
        self.post_init()

    def _init_weights(self, module):
        super()._init_weights(module)
        if isinstance(module, Layer):
            module.halved.data.mul_(0.5)


def bare_model():
    AutoModelForCausalLM.register(BareConfig, BareModel, exist_ok=True)
    return build_meta_model(BareConfig(), trust_remote_code=False)


def bare_weights(*attributes, seed=0, layer=0):
    names = [f"layers.{layer}.{attribute}" for attribute in attributes]
    return list(weights_of(bare_model(), ModelConfig(config_path="unused"), seed, names).values())


def test_a_bare_parameter_starts_with_its_constructors_value():
    ones, in_place, halved, slope = bare_weights("ones", "in_place", "halved", "activation.weight")
    assert (ones == 1).all() and (halved == 2).all() and (slope == 0.25).all()
    assert in_place.min() >= 2 and in_place.max() <= 3 and in_place.std() > 0
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("attribute", ["drawn", "from_numpy", "in_place"])
def test_a_drawn_value_depends_only_on_the_seed_and_the_name(attribute):
    (alone,) = bare_weights(attribute)
    torch.rand(1), np.random.rand(), random.random()
    assert torch.equal(bare_weights("activation.weight", "linear.weight", attribute)[-1], alone)
    assert not torch.equal(bare_weights(attribute, seed=1)[0], alone)
    assert not torch.equal(bare_weights(attribute, layer=1)[0], alone)


def test_a_drawn_buffer_is_the_same_in_every_process():
    first = bare_model().layers[0].projection
    torch.rand(1)
    assert torch.equal(bare_model().layers[0].projection, first)


@pytest.mark.parametrize(
    ("attribute", "words"),
    [
        ("empty", "is never initialised"),
        ("legacy", "is never initialised"),
        ("half_set", "is never initialised"),
        ("borrowed", "is computed from another module's weights"),
    ],
)
def test_a_parameter_with_no_value_is_refused(attribute, words):
    with pytest.raises(UserError, match=f"layers.0.{attribute} {words}"):
        bare_weights(attribute)
