import json
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from isotrain.data.batch import Sample, collate
from isotrain.tasks import train_text
from isotrain.training import throughput
from support import flags, metrics
from support.ranks import spawn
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


def train_on_a_fast_device(argv):
    # A block has 7,680 weights in its matrices. At half this rate, 100 tokens take it a millisecond.
    throughput.peak_flops = lambda *_: 2 * 6 * 7680 * 100 / 1e-3
    train_text.main(argv)


@pytest.mark.parametrize(
    ("rows", "micro_batch", "advice"), [(4, 1, "Raise train.micro_batch_size"), (1, 1, "fewer GPUs"), (4, 4, None)]
)
def test_a_small_forward_pass_gets_advice_once(rows, micro_batch, advice, settings, tmp_path):
    sizes = {"train.global_batch_size": rows, "train.micro_batch_size": micro_batch}
    outcome = spawn(1, train_on_a_fast_device, flags(settings | sizes | {"train.checkpoint.output_dir": tmp_path}))
    assert outcome.status == 0 and outcome.output.count("to keep the GPU busy") == bool(advice), outcome.output
    assert not advice or (advice in outcome.output and "takes about 100 to" in outcome.output)
