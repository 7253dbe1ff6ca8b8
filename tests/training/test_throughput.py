import json
import re
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from isotrain.data.batch import Sample, collate
from isotrain.modeling.edges.meta_model import find_blocks
from isotrain.tasks import train_rl, train_text
from isotrain.training.edges import throughput
from support import flags, metrics
from support.models import load_plain, save_tiny_model
from support.ranks import spawn
from support.rl import rl_settings, save_policy
from support.steps import around_each_step


def count_matmuls(argv, path):
    @contextmanager
    def counted(model, optimizer, step):
        flops, document = throughput.Flops(model), Sample(np.arange(10), np.full(10, -100))
        # 55 pairs of a query and a key, in 2 layers of 4 heads of 8, at 4 operations forward and 8 backward.
        assert flops.of(collate([[document]], length=64)) == 10 * flops.per_token + 55 * 2 * 4 * 8 * 12
        flops.per_pair.clear()
        with FlopCounterMode(display=False) as counter:
            yield
        counts = counter.get_flop_counts()["Global"]
        matmuls = sum(counts.get(x, 0) for x in (torch.ops.aten.mm, torch.ops.aten.addmm))
        path.write_text(json.dumps([matmuls, sum(map(flops.of, step.updates[0]))]))

    around_each_step(counted)
    throughput.peak_flops = lambda *_: 1e9
    train_text.main(argv)


def test_a_step_does_the_needed_matmuls_and_no_others_and_mfu_follows(settings, tmp_path):
    argv = flags(settings | {"train.max_steps": 1, "train.checkpoint.output_dir": tmp_path})
    outcome = spawn(1, count_matmuls, argv, tmp_path / "out")
    assert outcome.status == 0, outcome.output
    done, needed = json.loads((tmp_path / "out").read_text())
    (line,) = metrics(tmp_path)
    assert done == needed
    assert line["mfu"] * line["step_seconds"] * 1e9 == pytest.approx(1.1 * needed, rel=0.09)  # attention adds a tenth


GEMMA_4_MIXTURE = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 16}


@pytest.mark.parametrize(
    ("family", "changes"),
    [("deepseek_v3", {"qk_nope_head_dim": 16}), ("gemma4_text", GEMMA_4_MIXTURE), ("gpt_oss", {})],
)
def test_the_count_is_torchs_for_latent_attention_and_mixtures(family, changes, tmp_path):
    """Eager attention scores all 36 pairs of six tokens, and training takes three times the forward pass."""
    lm = load_plain(save_tiny_model(tmp_path, family, **changes))
    lm.set_experts_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        lm(torch.arange(6)[None], use_cache=False)
    blocks = find_blocks(lm)
    counted = Counter()
    for name, counts in counter.get_flop_counts().items():
        if re.search(r"\.layers\.\d+$", name):
            counted.update(counts)

    flops = throughput.Flops(SimpleNamespace(lm=lm, blocks=blocks))
    assert flops.per_pair.total() * 36 == 3 * counted.pop(torch.ops.aten.bmm)
    assert flops.per_token * 6 == 3 * counted.total()


def train_rl_on_a_known_device(argv):
    throughput.peak_flops = lambda *_: 1e9
    train_rl.main(argv)


def test_every_update_of_an_rl_step_counts(tmp_path):
    settings = rl_settings(save_policy(tmp_path / "policy"), tmp_path) | {"train.max_steps": 1}
    operations = []
    for updates in (1, 3):
        changes = {"rl.num_iterations": updates, "train.checkpoint.output_dir": tmp_path / str(updates)}
        assert spawn(1, train_rl_on_a_known_device, flags(settings | changes)).status == 0
        (line,) = metrics(tmp_path / str(updates))
        operations.append(line["mfu"] * line["step_seconds"])
    assert operations[1] == pytest.approx(3 * operations[0]) != 0


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H800", 989),
        ("NVIDIA H800 PCIe", 756),
        ("NVIDIA GH200 480GB", 989),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A100 80GB PCIe", 312),
        ("NVIDIA B300 SXM6 AC", 2250),
        ("NVIDIA GeForce RTX 4090", 165),
        ("AMD Instinct MI300X", 1307),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
        ("NVIDIA A100-SXM4-40GB MIG 3g.20gb", None),
    ],
)
def test_a_devices_peak(name, teraflops, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    assert throughput.peak_flops(torch.device("cuda"), torch.bfloat16) == (teraflops and teraflops * 1e12)
