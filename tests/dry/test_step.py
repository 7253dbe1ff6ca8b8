"""What a whole step of the real loop costs besides its arithmetic: reads from the device, and small collectives."""

import pytest

from dry.launch import dry_run
from dry.sampling import LEAST_TOKENS_A_WAIT, waits_in_a_step
from support import FSDP, SAMPLE, write_jsonl
from support.fp32_models import save_fp32_model
from support.models import save_tiny_model
from support.reference import token_rows

pytestmark = pytest.mark.dry

MICRO_BATCHES = 2
PAIRS = {"data.train_path": SAMPLE / "pairs.jsonl", "data.max_seq_len": 128}
BITWISE = {"train.bitwise": True}
PADDED = {"data.packing": False}


@pytest.fixture
def settings(settings, tmp_path):
    """With enough rows that no epoch ends, where ranks exchange more to keep their steps full."""
    return settings | {"data.train_path": write_jsonl(tmp_path / "rows.jsonl", token_rows(400))}


def case(name, task, family, ranks, changes, reads, collectives, is_quick=False):
    marks = [] if is_quick else [pytest.mark.e2e]
    return pytest.param(task, family, ranks, changes, (reads, collectives), id=name, marks=marks)


# The ranks agree on the step's data, and reduce its metrics. Rows of unequal length are first balanced, on the host.
@pytest.mark.parametrize(
    ("task", "family", "ranks", "changes", "expected"),
    [
        case("zero3", "text", "llama", 2, {}, 2, 2),
        case("ddp, muon", "text", "qwen3", 2, {FSDP + "fsdp_mode": "ddp", "train.optimizer.type": "muon"}, 2, 2),
        case("hsdp", "text", "qwen3", 4, {"train.accelerator.dp_replicate_size": 2}, 2, 2),
        case("fp32 routers, one gpu", "text", "deepseek_v3", 1, {}, 1, 0),
        case("fp32 routers, offload, balanced", "text", "deepseek_v3", 2, {FSDP + "offload": True} | PADDED, 2, 3),
        case("dpo", "dpo", "qwen3", 2, PAIRS, 2, 3),
        case("reward, one gpu", "reward", "qwen3", 1, PAIRS, 1, 0),
        case("distill, balanced", "distill", "qwen3", 2, PADDED, 2, 3, is_quick=True),
        # Under bitwise, ranks hear each other's row lengths and then swap rows, through the device.
        case("bitwise, one gpu", "text", "qwen3", 1, BITWISE, 1, 0),
        case("bitwise, offload", "text", "llama", 2, BITWISE | {FSDP + "offload": True}, 4, 3),
        # Beside its exchanges in every layer, Ulysses sums each micro-batch's loss over the ranks that share it.
        case("ulysses", "text", "qwen3", 2, {"train.accelerator.ulysses_size": 2}, 2, 2 + MICRO_BATCHES),
    ],
)
def test_reads_and_small_collectives_in_a_step(task, family, ranks, changes, expected, settings, tmp_path):
    save = save_fp32_model if family == "deepseek_v3" else save_tiny_model
    model = save(tmp_path / "model", family)
    data_size = ranks // changes.get("train.accelerator.ulysses_size", 1)
    settings = settings | changes
    settings |= {
        "model.model_path": model,
        "train.global_batch_size": MICRO_BATCHES * data_size,
        "train.max_steps": 4,  # the last one of a bitwise run also takes a fingerprint
        "train.precision": "bf16",
        "train.torch_compile.enable": False,
        "train.checkpoint.output_dir": tmp_path / "run",
        "train.checkpoint.save_hf_weights": False,
    }
    if task == "distill":
        settings["distill.teacher_path"] = model
    run = dry_run(settings, ranks, task)
    assert run.status == 0, run.output
    assert not run.faults()
    assert run.costs_of_step(3) == expected, run.summary()


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("family", "ranks", "changes"),
    [
        ("deepseek_v3", 2, {"train.router_bias_rate": 1e-3, "train.gradient_checkpointing.enable": True}),
        ("qwen3_moe", 2, {"train.torch_compile.enable": True, "train.gradient_checkpointing.enable": True}),
    ],
)
def test_expert_parallelism_waits_once_in_a_layers_forward_pass_and_never_after(
    family, ranks, changes, settings, tmp_path
):
    steps, layers = 4, 2  # those with experts
    settings = settings | {
        "model.model_path": save_tiny_model(tmp_path / "model", family),
        "train.accelerator.ep_size": 2,
        "train.global_batch_size": MICRO_BATCHES * ranks,
        "train.max_steps": steps,
        "train.precision": "bf16",
        "train.torch_compile.enable": False,
        "train.checkpoint.output_dir": tmp_path / "run",
        "train.checkpoint.save_hf_weights": False,
    }
    run = dry_run(settings | changes, ranks)
    assert run.status == 0 and "is not used" not in run.output, run.output
    (fault,) = run.faults()
    assert fault.startswith("host wait in a micro-batch at parallel/options/experts.py")
    assert fault.endswith(f"(x{ranks * steps * MICRO_BATCHES * layers})")
    assert run.costs_of_step(3) == (2 + MICRO_BATCHES * layers, 2), run.summary()


@pytest.mark.e2e
@pytest.mark.parametrize(("family", "ranks"), [("qwen3_moe", 1), ("gemma2", 2)])
def test_sampling_waits_at_most_once_for_eight_tokens_of_the_longest_completion(family, ranks, tmp_path):
    waits, longest, _ = waits_in_a_step(tmp_path, family, ranks)
    assert 0 < waits * LEAST_TOKENS_A_WAIT <= longest
