"""In bf16, each tensor computes in the type that `from_pretrained` gives it."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from isotrain.configs import load_config
from isotrain.configs.schema import Config
from isotrain.data.batch import Sample, collate
from isotrain.modeling.edges.build import build_model, transform_blocks
from isotrain.modeling.edges.hf_config import load_hf_config
from isotrain.modeling.edges.meta_model import base_name, build_meta_model, is_adapter, set_precision
from isotrain.modeling.edges.probe import choose_path
from isotrain.modeling.edges.weights import load_weights
from isotrain.parallel import build_mesh, shard, start_world
from isotrain.parallel.edges.tensors import full_tensor, local
from isotrain.parallel.sharding import begin_micro_batch, reshard
from support import FSDP, MODES, assert_same_curve, column, e2e, flags, timeless
from support.fp32_models import save_fp32_model
from support.ranks import run_pooled, train
from support.reference import packed_plain_loop
from support.rl import STOPS, rl_settings

BF16 = {"train.precision": "bf16"}
LORA = {"model.lora.enable": True}
RECOMPUTE = {"train.gradient_checkpointing.enable": True}


def load_in_bf16(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)


def plain_loss(model, document):
    ids, labels = torch.tensor([document["input_ids"]]), torch.tensor(document["labels"][1:])
    logits = model(ids, use_cache=False).logits[0, :-1].float()
    return torch.nn.functional.cross_entropy(logits, labels, reduction="sum"), int((labels != -100).sum())


@pytest.fixture(scope="module")
def ernie(tmp_path_factory):
    return save_fp32_model(tmp_path_factory.mktemp("ernie"), "ernie4_5_moe")


def compare_with_plain(argv, is_frozen):
    """Takes two steps of two micro-batches, and changes the fp32 weights between them."""
    with start_world() as world:
        config = load_config(Config, argv)
        mesh = build_mesh(config.train.accelerator, world)
        model = build_model(config, load_hf_config(config.model), mesh, 512, config.model if is_frozen else None)
        shard(model, model.blocks, mesh, config.train, model.outer_layers)
        load_weights(model, config, world)
        choose_path(model, mesh, 64)
        transform_blocks(model, config.train)

        plain = load_in_bf16(config.model.model_path)
        expected = {name: tensor.dtype for name, tensor in plain.state_dict().items()}
        dtypes = {}
        for path, module in model.lm.named_modules():
            module.register_forward_pre_hook(lambda module, _, path=path: dtypes.update(dtypes_in(module, path)))
        weights = {base_name(name): x for name, x in model.lm.named_parameters() if not is_adapter(name)}
        for _ in range(2):
            for number in range(2):
                documents = torch.randint(512, (world.size, 30), generator=torch.Generator().manual_seed(number))
                losses = [plain_loss(plain, {"input_ids": ids, "labels": ids})[0] for ids in documents.tolist()]
                sum(losses).backward()
                ids = documents[world.rank].numpy()
                begin_micro_batch(model, is_last=number == 1)
                loss = model.cross_entropy_sums(collate([[Sample(ids, ids)]]))[0]["loss"]
                assert loss.item() == pytest.approx(losses[world.rank].item(), rel=1e-3)
                if not is_frozen:
                    loss.backward()
            if is_frozen:
                reshard(model)
            assert {name: dtypes[name] for name in expected} == expected
            for name, weight in weights.items():
                theirs = plain.get_parameter(name)
                if weight.grad is not None:
                    assert (full_tensor(weight.grad) - theirs.grad).norm() <= 0.1 * theirs.grad.norm() + 1e-4, name
                else:
                    assert not weight.requires_grad or theirs.grad is None, name
                if theirs.dtype == torch.float32:
                    local(weight).neg_()
                    theirs.detach().neg_()
                weight.grad = theirs.grad = None


def dtypes_in(module, path):
    """The innermost module that is called has the last word, and by then FSDP has gathered its weights."""
    tensors = [*module.named_parameters(path, remove_duplicate=False), *module.named_buffers(path)]
    return {base_name(name): tensor.dtype for name, tensor in tensors}


def assert_like_plain(folder, ranks, changes, settings, is_frozen=False):
    argv = flags(settings | BF16 | changes | {"model.model_path": folder})
    outcome = run_pooled(ranks, (__file__, "compare_with_plain"), argv, is_frozen)
    assert outcome.status == 0, outcome.output


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        pytest.param(1, {}, id="one rank"),
        pytest.param(2, RECOMPUTE, id="zero3, recomputed"),
        pytest.param(2, LORA, id="zero3, lora"),
        e2e(1, LORA | {FSDP + "offload": True}, id="one rank, lora, offload"),
        e2e(3, {FSDP + "offload": True}, id="uneven shards, offload"),
        e2e(2, {FSDP + "reshard_after_backward": False}, id="zero3, kept"),
        e2e(*MODES["ddp"], id="ddp"),
        e2e(4, MODES["hsdp"][1] | MODES["zero2"][1], id="hsdp, zero2"),
    ],
)
def test_types_losses_and_gradients_are_those_of_plain_transformers(ranks, changes, ernie, settings):
    assert_like_plain(ernie, ranks, changes, settings)


@pytest.mark.parametrize("ranks", [1, e2e(2)])
def test_a_frozen_model_keeps_its_fp32_weights(ranks, ernie, settings):
    assert_like_plain(ernie, ranks, {}, settings, is_frozen=True)


@pytest.mark.e2e
@pytest.mark.parametrize(("family", "ranks"), [("deepseek_v3", 1), ("hy_v4", 2)])
def test_other_families(family, ranks, settings, tmp_path):
    assert_like_plain(save_fp32_model(tmp_path, family), ranks, {}, settings)


def test_the_list_for_fp16_does_not_apply_and_whole_numbers_stay(tmp_path):
    plain = load_in_bf16(save_fp32_model(tmp_path, "gpt_oss"))
    lm = build_meta_model(plain.config, trust_remote_code=False).requires_grad_(False)
    lm.table = torch.nn.Parameter(torch.arange(1000), requires_grad=False)
    set_precision(lm, torch.bfloat16)
    assert plain._keep_in_fp32_modules
    expected = {name: x.dtype for name, x in plain.named_parameters()} | {"table": torch.int64}
    assert {name: x.dtype for name, x in lm.named_parameters()} == expected


@pytest.mark.parametrize(("ranks", "changes"), [(1, {}), e2e(2, LORA)])
def test_the_sampler_has_the_policys_precision(ranks, changes, ernie, tmp_path):
    policy = shutil.copytree(ernie, tmp_path / "policy")
    (policy / "generation_config.json").write_text(json.dumps({"eos_token_id": STOPS}))
    changes = changes | BF16 | {"train.max_steps": 2, "rl.beta": 0.1}
    lines = train(rl_settings(policy, tmp_path) | changes, tmp_path / "run", ranks, task="rl")
    assert max(column(lines, "logprob_gap")) < 0.03


@pytest.mark.e2e
@pytest.mark.parametrize(
    "changes",
    [
        {"train.optimizer.type": "muon", "train.accelerator.ulysses_size": 2},
        LORA | {"model.lora.target_modules": ["q_proj", "gate.weight"]},
    ],
    ids=["muon and ulysses", "an adapter on the router"],
)
def test_a_run_starts_as_plain_transformers_and_resumes_on_another_layout(changes, ernie, settings, tmp_path):
    settings = settings | BF16 | changes | {"model.model_path": ernie, "train.checkpoint.save_steps": 2}
    lines = train(settings, tmp_path / "run", 2)
    plain = packed_plain_loop(load_in_bf16(ernie), settings, loss=plain_loss)
    assert_same_curve(lines[:1], plain[:1], rtol=1e-3, names=["loss"])
    resume = {"train.checkpoint.load_path": tmp_path / "run" / "checkpoints" / "global_step_2"}
    assert timeless(train(settings | resume, tmp_path / "same", 2)) == timeless(lines[2:])
    alone = train(settings | resume | {"train.accelerator.ulysses_size": 1}, tmp_path / "alone")
    assert_same_curve(alone, lines[2:], rtol=2e-2, names=["loss"])
