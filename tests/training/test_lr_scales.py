"""Factors of the learning rate and freezing, against torch's optimizers on a plain transformers model."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from isotrain.common.errors import UserError
from isotrain.configs.loader import load_config
from isotrain.configs.schema import Config, parse_lr_scales
from isotrain.modeling.edges.build import build_model
from isotrain.modeling.edges.hf_config import load_hf_config
from isotrain.modeling.options.lr_scales import lr_factors
from isotrain.parallel.world import World
from isotrain.tasks import cli
from isotrain.tasks.tools.plan import estimate, stand_ins
from support import FSDP, MODES, ROOT, SAMPLE, assert_same_curve, e2e, flags
from support.models import load_plain, save_tiny_model
from support.ranks import attempt, train
from support.reference import LR, loss_sum, streamed_rows

KEY, OUT, LOAD = "train.optimizer.lr_scales", "train.checkpoint.output_dir", "train.checkpoint.load_path"
SCALES = ["lm_head=0", "layers.0.=0", "layers.1.=0.5", "layers.1.mlp=2"]  # the embedding is tied to the head
DECAY = 0.5


@pytest.fixture(scope="module")
def settings(settings):
    return settings | {"train.micro_batch_size": 4}


def factor_of(name):
    if "embed_tokens" in name or "lm_head" in name or "layers.0." in name:
        return 0
    if "layers.1." in name:
        return 2 if "mlp" in name else 0.5
    return 1


def weights(folder):
    return load_file(folder / "model.safetensors")


def factors_of(settings, scores=False):
    config = load_config(Config, flags(settings))
    mesh = SimpleNamespace(world=World(0, 1, torch.device("cpu")), sequence_group=None)
    lm = build_model(config, load_hf_config(config.model), mesh, 512, scores=scores).lm
    return lr_factors(lm, parse_lr_scales(config.train.optimizer.lr_scales))


def plain_run(source, settings, muon):
    model = load_plain(source)
    optimizers = []
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(factor_of(name) > 0)
        options = {"lr": LR * factor_of(name), "weight_decay": DECAY * (parameter.ndim > 1)}
        if muon and parameter.ndim == 2:
            optimizers.append(torch.optim.Muon([parameter], adjust_lr_fn="match_rms_adamw", **options))
        else:
            optimizers.append(torch.optim.AdamW([parameter], betas=(0.9, 0.95), **options))
    lines = []
    for rows in streamed_rows(settings, settings["train.max_steps"]):
        sums, counts = zip(*(loss_sum(model, document) for row in rows for document in row), strict=True)
        loss = sum(sums) / sum(counts)
        loss.backward()
        lines.append({"loss": loss.item(), "grad_norm": torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()})
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return lines, model.state_dict()


@pytest.fixture(scope="module")
def scaled(settings):
    optimizer = {KEY: SCALES, "train.optimizer.lr_decay_style": "constant", "train.optimizer.weight_decay": DECAY}
    return settings | optimizer | {"train.max_steps": 2}


@pytest.mark.parametrize(
    ("kind", "ranks", "changes"),
    [
        ("adamw", 2, {}),
        ("muon", 1, {}),
        e2e("muon", 2, {"train.accelerator.ulysses_size": 2}),
        e2e("adamw", 2, MODES["ddp"][1] | {"train.gradient_checkpointing.enable": True, "train.micro_batch_size": 1}),
        e2e("adamw", 4, MODES["hsdp"][1] | MODES["zero2"][1] | {FSDP + "offload": True}),
    ],
)
def test_weights_move_by_their_factors_and_frozen_ones_not_at_all(kind, ranks, changes, scaled, tiny, tmp_path):
    lines = train(scaled | changes | {"train.optimizer.type": kind}, tmp_path, ranks)
    expected_lines, expected = plain_run(tiny, scaled, muon=kind == "muon")
    tolerance = 0.05 if kind == "muon" else 1e-3  # torch's Muon iterates in bf16
    assert_same_curve(lines, expected_lines, rtol=tolerance / 10)
    start = weights(tiny)
    for name, ours in weights(tmp_path / "model").items():
        assert (ours - expected[name]).norm() <= tolerance * (expected[name] - start[name]).norm(), name


@pytest.mark.parametrize("source", ["model.model_path", e2e("model.config_path")])
def test_a_checkpoint_holds_nothing_of_frozen_weights_and_resumes_and_exports(source, scaled, tiny, tmp_path):
    recipe = scaled | {"model.model_path": None, source: tiny, "train.checkpoint.save_steps": 9}
    whole = train(recipe, tmp_path / "whole")
    train(recipe | {"train.time_limit_minutes": 1e-9}, tmp_path / "run", 2)
    saved = tmp_path / "run" / "checkpoints" / "global_step_1"
    names = load_file(saved / "rank-00000.safetensors")
    assert names and all(factor_of(name) for name in names)
    assert_same_curve(train(recipe, tmp_path / "run"), whole)
    assert cli.main(["export", str(tmp_path / "run"), str(tmp_path / "exported")]) == 0
    torch.testing.assert_close(weights(tmp_path / "exported"), weights(tmp_path / "whole" / "model"))

    branch = recipe | {LOAD: saved, OUT: tmp_path / "branch"}
    other = save_tiny_model(tmp_path / "other", seed=1, rms_norm_eps=1e-3)
    attempt(branch | {KEY: None}).assert_refused("can't be resumed", KEY, "isotrain export")
    attempt(branch | {source: other}).assert_refused("can't be resumed", "the model")
    attempt(branch | {"train.seed": 1, "train.checkpoint.reset_data": True}).assert_refused("can't be resumed", "seed")
    attempt(branch | {KEY: [*SCALES, "layers.0.mlp=1"]}).assert_refused("layers.0.mlp", "is missing")
    outcome = attempt(branch | {KEY: [*SCALES, "model.norm=3"]})
    assert outcome.status == 0 and "model.norm=3 applies to 32 parameters in 1 tensor(s)" in outcome.output


@pytest.mark.parametrize(("frozen", "ranks"), [("embed_tokens", 1), e2e("lm_head", 2), e2e("layers", 2), e2e("mlp", 2)])
def test_bf16_exports_frozen_weights_unrounded(frozen, ranks, settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", tie_word_embeddings=False)
    recipe = settings | {"model.model_path": source, "train.precision": "bf16", "train.max_steps": 2}
    train(recipe | {KEY: f"{frozen}=0"}, tmp_path / "run", ranks)
    start = weights(source)
    for name, ours in weights(tmp_path / "run" / "model").items():
        assert torch.equal(ours, start[name]) == (frozen in name), name


def test_adapters_take_factors_and_freeze(settings, tmp_path):
    """Adam's first step moves a weight by its learning rate, and B starts at zero."""
    recipe = settings | {"model.lora.enable": True, "train.max_steps": 1, KEY: ["lora_B=4", "layers.0.=0"]}
    train(recipe | {"train.checkpoint.save_steps": 1}, tmp_path)
    adapter = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert cli.main(["export", str(tmp_path), str(tmp_path / "exported"), "--adapter"]) == 0
    torch.testing.assert_close(load_file(tmp_path / "exported" / "adapter_model.safetensors"), adapter)
    moves = {name: tensor.abs().max().item() for name, tensor in adapter.items() if "lora_B" in name}
    assert moves == pytest.approx({name: 4 * LR * ("layers.1." in name) for name in moves}, rel=1e-3)
    assert len(moves) == 14


@pytest.mark.e2e
@pytest.mark.parametrize(("task", "case"), [("dpo", "dpo"), ("reward", "reward"), ("rl", "grpo")])
def test_the_other_tasks_freeze_too(task, case, tiny, tmp_path):
    recipe = [str(ROOT / "tests" / "regression" / "cases" / f"{case}.yaml")]
    changes = {"model.model_path": tiny, "train.max_steps": 2, KEY: ["embed_tokens=0", "layers.0.=0"]}
    train(changes, tmp_path, 2, task=task, recipe=recipe)
    start, end = weights(tiny), weights(tmp_path / "model")
    for name in start:
        assert torch.equal(end[name], start[name]) == (factor_of(name) == 0), name


@pytest.mark.parametrize(
    ("scales", "lora", "words"),
    [
        (["embed_tokens"], False, "is not TEXT=FACTOR"),
        (["norm=-1"], False, "is not TEXT=FACTOR"),
        (["norm=nan"], False, "is not TEXT=FACTOR"),
        (["=0"], False, "is not TEXT=FACTOR"),
        (["embedding=0"], False, "no parameter's name holds embedding"),
        (["embed_tokens=0", "lm_head=1"], False, "later entries override embed_tokens=0"),
        (["weight=0"], False, "freezes every parameter"),
        (["embed_tokens=0.1"], True, "matches only frozen weights"),
    ],
)
def test_an_entry_that_cannot_work_is_refused(scales, lora, words, settings):
    with pytest.raises(UserError, match=f"{KEY}.*{words}"):
        factors_of(settings | {KEY: scales, "model.lora.enable": lora})


def test_what_an_adapter_must_hold_in_full_cannot_be_frozen(settings):
    with pytest.raises(UserError, match=r"would freeze score\.weight"):
        factors_of(settings | {KEY: "score=0", "model.lora.enable": True}, scores=True)


@pytest.mark.e2e
def test_a_reward_model_with_a_frozen_head_exports_after_its_base_has_moved(tmp_path):
    source = save_tiny_model(tmp_path / "source")
    recipe = {"model.model_path": source, "data.train_path": SAMPLE / "pairs.jsonl", "train.max_steps": 1}
    train(recipe | {KEY: ["score=0", "layers.0.=0"]}, tmp_path / "run", task="reward")
    moved = source.rename(tmp_path / "moved")
    assert cli.main(["export", str(tmp_path / "run"), str(tmp_path / "exported"), "--model-path", str(moved)]) == 0
    torch.testing.assert_close(weights(tmp_path / "exported"), weights(tmp_path / "run" / "model"))


@pytest.mark.e2e
def test_the_plan_counts_no_state_for_frozen_weights(settings, tmp_path):
    """A weight that trains takes 12 bytes with its moments, and a frozen one 2."""
    source = save_tiny_model(tmp_path, vocab_size=2**15)

    def state(changes):
        config = load_config(
            Config, flags(settings | {"model.model_path": source, "train.precision": "bf16"} | changes)
        )
        return estimate(config, stand_ins(config), gpus=2).state

    saved = state({}) - state({KEY: "embed_tokens=0", "train.z_loss": 1e-4})
    assert saved == pytest.approx(10 * weights(source)["model.embed_tokens.weight"].numel() / 2, rel=1e-3)
