import json

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from isotrain.data.batch import Sample, collate
from isotrain.tasks import train_text
from isotrain.training import loop, throughput
from support import flags, metrics
from support.ranks import spawn


def count_products(argv, path):
    step = loop.train_step

    def counted(model, optimizer, objective, batches, *arguments):
        flops, document = throughput.Flops(model), Sample(np.arange(10), np.full(10, -100))
        # 55 pairs of a query and a key, in 2 layers of 4 heads of 8, at 4 operations forward and 8 backward.
        assert flops.of(collate([[document]], length=64)) == 10 * flops.per_token + 55 * 2 * 4 * 8 * 12
        flops.per_pair.clear()
        with FlopCounterMode(display=False) as counter:
            result = step(model, optimizer, objective, batches, *arguments)
        counts = counter.get_flop_counts()["Global"]
        products = sum(counts.get(x, 0) for x in (torch.ops.aten.mm, torch.ops.aten.addmm))
        path.write_text(json.dumps([products, sum(map(flops.of, batches))]))
        return result

    loop.train_step, throughput.peak_flops = counted, lambda *_: 1e9
    train_text.main(argv)


def test_a_step_does_the_needed_products_and_no_others_and_mfu_follows(settings, tmp_path):
    argv = flags(settings | {"train.max_steps": 1, "train.checkpoint.output_dir": tmp_path})
    outcome = spawn(1, count_products, argv, tmp_path / "out")
    assert outcome.status == 0, outcome.output
    done, needed = json.loads((tmp_path / "out").read_text())
    (line,) = metrics(tmp_path)
    assert done == needed
    assert line["mfu"] * line["step_seconds"] * 1e9 == pytest.approx(1.1 * needed, rel=0.09)  # attention adds a tenth
