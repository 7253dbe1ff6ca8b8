"""QLoRA's codes under FSDP on the pretend GPU, whose batched copy rewrites NaNs as CUDA's does."""

import pytest

from dry import faults
from dry.launch import dry_run
from support import column, metrics
from support.models import save_tiny_model

pytestmark = [pytest.mark.dry, pytest.mark.e2e]


@pytest.mark.parametrize("fault", [None, faults.gather_codes_as_floats])
def test_sharded_codes_arrive_bit_for_bit(fault, settings, tmp_path):
    """Both layouts run the same single row, so their losses can differ only if their weights do."""
    settings = settings | {
        "model.model_path": save_tiny_model(tmp_path / "model", hidden_size=64, intermediate_size=512),
        "model.lora.enable": True,
        "model.lora.quantize": "nf4",
        "train.global_batch_size": 1,
        "train.max_steps": 1,
        "train.precision": "bf16",
        "train.torch_compile.enable": False,
        "train.checkpoint.save_hf_weights": False,
    }
    losses = []
    for ranks in (1, 2):
        run = dry_run(settings | {"train.checkpoint.output_dir": tmp_path / str(ranks)}, ranks, prepare=fault)
        assert run.status == 0, run.output
        losses += column(metrics(tmp_path / str(ranks)), "loss")
    assert (losses[0] == losses[1]) == (fault is None), losses
