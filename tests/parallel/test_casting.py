"""One device in bf16, without FSDP."""

import copy

import pytest
import torch
from torch import nn

from isotrain.parallel.options import weight_copies
from isotrain.parallel.sharding import shard
from isotrain.parallel.world import World
from isotrain.tasks import train_text
from support import SAMPLE, flags, metrics
from support.ranks import spawn


@pytest.mark.parametrize("flush", [1, 2**27])
def test_gradients_add_up_in_fp32_and_the_next_step_sees_new_weights(flush, monkeypatch):
    monkeypatch.setattr(weight_copies, "_FLUSH_ELEMENTS", flush)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.Linear(8, 9, bias=False))
    model[2].weight = model[0].weight
    weights, copies = list(model.parameters()), weight_copies.WeightCopies(model, torch.bfloat16)
    plain = nn.Sequential(*copy.deepcopy(list(model))).bfloat16()
    for _ in range(2):
        plain.load_state_dict(model.state_dict())
        expected = [torch.zeros_like(x) for x in weights]
        for number, ids in enumerate(torch.randint(9, (3, 5))):
            copies.is_last_backward = number == 2
            model(ids).square().sum().backward()
            parts = torch.autograd.grad(plain(ids).square().sum(), list(plain.parameters()))
            expected = [total + part for total, part in zip(expected, parts, strict=True)]
        for parameter, weight, gradient in zip(model.parameters(), weights, expected, strict=True):
            assert parameter is weight and torch.equal(weight.grad, gradient)
            weight.detach().sub_(weight.grad, alpha=0.01)
            weight.grad = None


def train_with_memory(argv, memory):
    def limited(model, blocks, mesh, *arguments):
        object.__setattr__(mesh, "world", World(0, 1, mesh.world.device, device_memory=memory))
        shard(model, blocks, mesh, *arguments)
        print("The model is", type(model).__name__)

    train_text.shard = limited
    train_text.main(argv)


def test_fsdp_takes_over_when_memory_is_short_and_gives_the_same_run(settings, tmp_path):
    settings = settings | {"train.precision": "bf16", "data.eval_path": SAMPLE / "validation.jsonl"}
    for kind, memory in (("Model", 1e9), ("FSDPModel", 1e5)):
        argv = flags(settings | {"train.eval_steps": 2, "train.checkpoint.output_dir": tmp_path / kind})
        outcome = spawn(1, train_with_memory, argv, memory)
        assert outcome.status == 0 and f"The model is {kind}\n" in outcome.output, outcome.output
    assert "eval_loss" in metrics(tmp_path / "FSDPModel")[-1]
    for ours, theirs in zip(metrics(tmp_path / "Model"), metrics(tmp_path / "FSDPModel"), strict=True):
        for name in {"loss", "grad_norm", "eval_loss"} & theirs.keys():
            assert ours[name] == pytest.approx(theirs[name], rel=1e-6)
