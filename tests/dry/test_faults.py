"""The pretend GPU catches faults that are planted in a real run. The same run without them is in test_gpu.py."""

import pytest

from dry import faults
from dry.launch import dry_run

pytestmark = [pytest.mark.dry, pytest.mark.e2e]


@pytest.fixture
def run_with(settings, tmp_path):
    changes = {
        "train.precision": "bf16",
        "train.torch_compile.enable": False,
        "train.max_steps": 1,
        "train.checkpoint.output_dir": tmp_path / "run",
    }
    return lambda fault, **more: dry_run(settings | changes | more, prepare=fault)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (faults.leave_the_batch_on_the_host, "Expected all tensors on cuda:0"),
        (faults.multiply_by_an_fp32_weight, "to have the same dtype"),
    ],
)
def test_a_wrong_device_or_dtype_ends_the_run(fault, message, run_with):
    run = run_with(fault)
    assert run.status != 0
    assert message in run.output


def test_offsets_on_the_host_fail_the_check_of_flash_attention(run_with):
    run = run_with(faults.leave_the_offsets_on_the_host)
    assert "Expected all tensors on cuda:0" in run.output


@pytest.mark.parametrize(
    ("fault", "start", "end"),
    [
        (faults.read_a_value, "host wait in a micro-batch at modeling/head.py", "reading a value"),
        (faults.select_by_a_mask, "host wait in a micro-batch at modeling/head.py", "a boolean mask"),
        (faults.upload_from_pageable_memory, "pageable upload in a micro-batch at modeling/attention.py", "a copy"),
    ],
)
def test_what_only_slows_a_gpu_down_is_found_with_its_line(fault, start, end, run_with):
    run = run_with(fault)
    assert run.status == 0, run.output
    assert run.faults()
    for found in run.faults():
        assert found.startswith(start) and end in found


def test_a_head_that_8_does_not_divide_is_found(run_with):
    run = run_with(faults.leave_the_head_unaligned, **{"model.add_special_tokens": ["<a>", "<b>"]})
    assert run.faults() and all("modeling/head.py" in found and "8 doesn't divide" in found for found in run.faults())
