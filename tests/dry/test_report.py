"""The report's counts, against formulas by hand, and the CUDA code that Inductor writes."""

import pytest

from dry import costs, ledger
from dry.counting import Workload
from dry.report import CASES, count_apart, figures_of, missed_limits, qwen3

pytestmark = pytest.mark.dry

# Two layers of Qwen3-0.6B.
WORKLOAD = Workload(qwen3(layers=2, hidden=1024, mlp=3072, heads=16, is_tied=True), gpus=1, documents=(2048, 2048))


@pytest.mark.e2e
def test_the_counted_arithmetic_is_the_models():
    counts = count_apart(WORKLOAD, compiles=False)
    operations = ledger.select(counts.entries, ledger.OPERATION)
    block_weights = 2 * 1024 * (3 * 3072 + 2 * 16 * 128 + 2 * 8 * 128)
    targets = 4096 - 2
    matmul_flops = sum(entry.cost.flops for entry in operations if entry.cost.group == costs.MATMUL)
    assert matmul_flops == 6 * (block_weights * 4096 + 151_936 * 1024 * targets)

    figures = figures_of(WORKLOAD, counts)
    attention_flops = 2 * 3.5 * 4 * (2048 * 2049) * 16 * 128
    launches = 2 * (1 + 5)
    assert figures["  attention"] == pytest.approx(1000 * (attention_flops / 330e12 + launches * 1.5e-6))
    (sentence,) = missed_limits(CASES["0.6B"], figures)
    assert "0 graphs a block" in sentence


@pytest.mark.e2e
def test_inductors_kernels_compile_for_an_h100():
    counts = count_apart(WORKLOAD, compiles=True, assembles=True)
    assert not missed_limits(CASES["0.6B"], figures_of(WORKLOAD, counts))
    assert counts.assembled
    for name, stages in counts.assembled.items():
        assert ".target sm_90a" in stages["ptx"] and stages["cubin"], name
