"""The report's counts, against formulas by hand, and the CUDA code that Inductor writes."""

import pytest

from dry import ledger
from dry.counting import Workload
from dry.report import CASES, count_apart, figures_of, missed_limits, qwen3

pytestmark = pytest.mark.dry

# Two layers of Qwen3-0.6B.
WORKLOAD = Workload(qwen3(layers=2, hidden=1024, mlp=3072, heads=16, is_tied=True), gpus=1, documents=(2048, 2048))


@pytest.mark.e2e
def test_the_counted_arithmetic_is_the_models():
    counts = count_apart(WORKLOAD, "eager")
    operations = ledger.select(counts.entries, ledger.OPERATION)
    block_weights = 2 * 1024 * (3 * 3072 + 2 * 16 * 128 + 2 * 8 * 128)
    targets = 4096 - 2
    matmul_flops = sum(entry.cost.flops for entry in operations)
    assert matmul_flops == 6 * (block_weights * 4096 + 151_936 * 1024 * targets)

    (sentence,) = missed_limits(CASES["0.6B"], "compiled", figures_of(WORKLOAD, counts))
    assert "0 graphs a block" in sentence


@pytest.mark.e2e
@pytest.mark.parametrize("path", ["compiled", "deterministic"])
def test_inductors_kernels_compile_for_an_h100(path):
    counts = count_apart(WORKLOAD, path, assembles=True)
    assert not missed_limits(CASES["0.6B"], path, figures_of(WORKLOAD, counts))
    assert counts.assembled
    for name, stages in counts.assembled.items():
        assert ".target sm_90a" in stages["ptx"] and stages["cubin"], name
