"""The plan's figures against a real run's, as torch's profiler sees them."""

import importlib
import json
import os
import re
from contextlib import contextmanager

import pytest
import torch

from isotrain.configs.loader import load_any_config, load_config
from isotrain.configs.options.tasks import TASKS
from isotrain.modeling.edges.hf_config import load_hf_config
from isotrain.modeling.model import Model
from isotrain.parallel.edges.tensors import local
from isotrain.tasks import cli
from isotrain.tasks.tools import plan
from support import FSDP, e2e, flags, write_jsonl
from support.models import save_tiny_model
from support.ranks import spawn
from support.reference import base_settings
from support.steps import around_each_step

QWEN3 = {"vocab_size": 151_936, "num_attention_heads": 32, "head_dim": 128, "max_position_embeddings": 32768}
SHAPES = {
    "qwen3_8b": {
        "model_type": "qwen3",
        "num_hidden_layers": 36,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_key_value_heads": 8,
    },
    "qwen3_30b_a3b": {"model_type": "qwen3_moe", "num_hidden_layers": 48, "hidden_size": 2048, "num_key_value_heads": 4}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
}
QLORA = {"model.lora.enable": True, "model.lora.quantize": "nf4"}
HYBRID = {"family": "qwen3_5_text"}
PARAMETERS = {"qwen3_8b": 8_190_735_360, "qwen3_30b_a3b": 30_532_122_624}  # counted by hand from the shapes


def measure_and_estimate(task, argv, ranks, path):
    peaks, models = [], []
    initialize = Model.__init__
    Model.__init__ = lambda model, *arguments: models.append(model) or initialize(model, *arguments)

    @contextmanager
    def measured(model, optimizer, step):
        with torch.profiler.profile(profile_memory=True) as profile:
            yield
        events = sorted(
            (x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"), key=lambda x: x.start_ns()
        )
        trainable = sum(x.numel() for x in optimizer.parameters) / ranks
        frozen = sum(local(x).nbytes for each in models for x in each.parameters() if not x.requires_grad)
        peaks.append(3 * 4 * trainable + frozen + torch.tensor([x.nbytes() for x in events]).cumsum(0).max().item())

    around_each_step(measured)
    importlib.import_module(f"isotrain.tasks.train_{task}").main(argv)
    config = load_config(TASKS[task], argv)
    if int(os.environ.get("RANK", 0)) != config.train.accelerator.ulysses_size - 1:  # which has the most of a mixer
        return
    path.write_text(json.dumps([peaks[0], plan.estimate(config, plan.stand_ins(config), ranks).peak]))


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("task", "ranks", "changes"),
    [
        ("text", 1, {}),
        ("text", 2, {"train.gradient_checkpointing.enable": True, FSDP + "reshard_after_forward": False}),
        ("text", 2, {"train.bitwise": True}),
        ("distill", 2, {}),
        ("dpo", 2, {}),
        ("dpo", 1, {"train.gradient_checkpointing.enable": True} | QLORA),
        ("reward", 1, {}),
        ("text", 1, HYBRID),
        ("text", 2, HYBRID | {"train.accelerator.ulysses_size": 2}),
    ],
)
def test_the_estimate_is_within_15_percent_of_measured_tensor_memory(task, ranks, changes, tmp_path):
    shape = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 6, "head_dim": 64, "vocab_size": 4096}
    changes = dict(changes)
    if family := changes.pop("family", None):
        shape |= {"layer_types": ["linear_attention"] * 5 + ["full_attention"], "linear_value_head_dim": 32}
    data = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": list(range(512))}] * 4)
    source = save_tiny_model(tmp_path / "model", family or "qwen3", **shape)
    settings = base_settings(source, data, data__max_seq_len=512)
    if task == "distill":
        settings["distill.teacher_path"] = settings["model.model_path"]
    elif task != "text":  # a token for each character
        write_jsonl(data, [{"prompt": "?", "chosen": "~" * 510, "rejected": "^" * 510}] * 4)
    outcome = spawn(
        ranks,
        measure_and_estimate,
        task,
        flags(settings | changes | {"train.checkpoint.output_dir": tmp_path / "run"}),
        ranks,
        tmp_path / "out",
    )
    assert outcome.status == 0, outcome.output
    measured, estimated = json.loads((tmp_path / "out").read_text())
    print(f"measured {measured / 2**20:.1f} MiB, estimated {estimated / 2**20:.1f} MiB")
    assert estimated == pytest.approx(measured, rel=0.15)


def estimate_and_measure(argv, gpus, memory):
    config = load_any_config(argv)
    shallow = plan.stand_ins(config)
    assert all(each.missing_blocks for each in shallow), "the whole depth would run"
    whole = [plan.StandIn(load_hf_config(config.model), None) for _ in shallow]
    estimated, measured = (plan.estimate(config, models, gpus, memory * 2**30) for models in (shallow, whole))
    for figure in ("state", "peak", "sent"):
        print(figure, getattr(estimated, figure), getattr(measured, figure))
        assert getattr(estimated, figure) == pytest.approx(getattr(measured, figure), rel=0.01), figure


ONE_PASS = {"train.global_batch_size": 8}
SHORT = {"data.max_seq_len": 64}  # which moves the peak to the end of the backward pass


@pytest.mark.parametrize(
    ("recipe", "gpus", "memory", "changes"),
    [
        ("text/qwen3_8b", 8, 80, ONE_PASS),
        e2e("text/qwen3_8b", 8, 80, ONE_PASS | SHORT | {FSDP + "fsdp_mode": "ddp"}),
        e2e("text/qwen3_8b", 1, 80, {"train.global_batch_size": 1, "train.optimizer.type": "muon"} | SHORT),
        e2e("text/qwen3_8b", 1, 60, {"train.optimizer.lr_scales": ["k_proj=0"]}),  # only a stand-in's copies would fit
        e2e("text/qwen3_qlora", 8, 80, {"train.global_batch_size": 24}),
        e2e("text/qwen3_30b_a3b", 8, 80, {}),
        e2e("text/qwen3_30b_a3b", 8, 80, ONE_PASS | {"train.accelerator.ep_size": 1, "data.max_seq_len": 512}),
        e2e("distill/qwen3", 8, 80, ONE_PASS),
        e2e("rl/qwen3_rloo", 8, 50, ONE_PASS),  # the sampler would keep only a stand-in's weights
    ],
)
def test_shallow_models_give_a_deep_ones_figures(recipe, gpus, memory, changes, tmp_path):
    shape = SHAPES.get(recipe.removeprefix("text/"), SHAPES["qwen3_8b"])
    (tmp_path / "config.json").write_text(json.dumps(QWEN3 | shape | {"num_hidden_layers": 9}))
    paths = {"model.config_path": tmp_path} | ({"distill.teacher_path": tmp_path} if "distill" in recipe else {})
    outcome = spawn(1, estimate_and_measure, [f"configs/{recipe}.yaml", *flags(changes | paths)], gpus, memory)
    print(outcome.output)
    assert outcome.status == 0, outcome.output


def run_plan(folder, name, *arguments, **changes):
    (folder / "config.json").write_text(json.dumps(QWEN3 | SHAPES[name] | changes))
    outcome = spawn(
        1, run_cli, ["plan", f"configs/text/{name}.yaml", "--model.config_path", str(folder), *map(str, arguments)]
    )
    print(outcome.output)
    return outcome


def run_cli(argv):
    return cli.main(argv)


def test_the_table_and_the_overrides(tmp_path):
    arguments = ["--gpus", 8, "--gpu-memory", 24, "--train.global_batch_size", 8, f"--{FSDP}reshard_after_forward=true"]
    outcome = run_plan(tmp_path, "qwen3_8b", *arguments, num_hidden_layers=2)
    rows = {line[:36].strip(): line[36:].split() for line in outcome.output.splitlines()}
    parameters = 2 * 151_936 * 4096 + 2 * 192_946_432
    assert float(rows["DDP"][0]) == pytest.approx(12 * parameters / 2**30, abs=0.1) and rows["DDP"][3] == "no"
    assert float(rows["ZeRO-2"][2]) == pytest.approx((2 + 4) * parameters * 7 / 8 / 2**30, abs=0.1)
    assert outcome.status == 0 and f"Best that fits: ZeRO-2. Add: --{FSDP}reshard_after_forward false" in outcome.output


@pytest.mark.e2e
def test_keeping_the_weights_gathered_saves_a_gather_for_each_further_micro_batch(tmp_path):
    arguments = ["--gpus", 8, "--gpu-memory", 24, "--train.global_batch_size", 24]
    outcome = run_plan(tmp_path, "qwen3_8b", *arguments, num_hidden_layers=1)
    rows = {line[:36].strip(): line[36:].split() for line in outcome.output.splitlines()}
    parameters = 2 * 151_936 * 4096 + 192_946_432
    assert float(rows["ZeRO-2, kept"][2]) == pytest.approx((2 + 3 * 4) * parameters * 7 / 8 / 2**30, abs=0.1)
    assert "Best that fits: ZeRO-2, kept. The recipe needs no overrides." in outcome.output


def test_under_bitwise_gradients_travel_in_bf16_and_no_replicas_are_offered(tmp_path):
    arguments = ["--gpus", 16, "--gpu-memory", 80, "--train.global_batch_size", 32, "--train.micro_batch_size", 1]
    outcome = run_plan(tmp_path, "qwen3_8b", *arguments, "--train.bitwise", num_hidden_layers=1)
    assert outcome.status == 0 and "DDP" not in outcome.output and "HSDP" not in outcome.output
    rows = {line[:36].strip(): line[36:].split() for line in outcome.output.splitlines()}
    parameters = 2 * 151_936 * 4096 + 192_946_432
    assert float(rows["ZeRO-2, kept"][2]) == pytest.approx((2 + 2 * 2) * parameters * 15 / 16 / 2**30, abs=0.1)


def planned(folder, recipe, *arguments, **changes):
    """Returns the state and the peak of a recipe's own layout on one GPU, for a model with the layers of Qwen3-8B."""
    (folder / "config.json").write_text(json.dumps(QWEN3 | SHAPES["qwen3_8b"] | changes))
    words = ["plan", f"configs/{recipe}.yaml", "--model.config_path", folder, "--gpus", 1, "--only-recipe", *arguments]
    outcome = spawn(1, run_cli, list(map(str, words)))
    assert outcome.status == 0, outcome.output
    (row,) = [line[36:].split() for line in outcome.output.splitlines() if line.startswith("the recipe's")]
    return float(row[0]), float(row[1])


def test_qlora_holds_34_bytes_for_64_weights_and_fits_12_gib(tmp_path):
    state, _ = planned(tmp_path, "text/qwen3_qlora", "--gpu-memory", 12, "--train.global_batch_size", 2)
    adapter = 16 * (2 * 8192 + 2 * 5120 + 3 * 16384)
    expected = 2 * 2 * 151_936 * 4096 + 36 * (192_937_984 * 34 / 64 + 12 * adapter)
    assert state == pytest.approx(expected / 2**30, abs=0.06)


@pytest.mark.e2e
def test_a_full_gpu_holds_no_second_copy_of_frozen_weights(tmp_path):
    arguments = ["--data.max_seq_len", 64, "--gpu-memory"]
    roomy, tight = (planned(tmp_path, "text/qwen3_qlora", *arguments, size, num_hidden_layers=2) for size in (80, 3.2))
    assert tight == roomy and roomy[0] > 0.75 * 3.2


@pytest.mark.e2e
def test_rl_counts_the_samplers_cache(tmp_path):
    arguments = ["--gpu-memory", 500, "--data.max_seq_len", 2048, "--rl.max_completion_length", 2040]
    arguments += ["--train.micro_batch_size", 1, "--train.global_batch_size", 512, "--rl.num_generations", 8]
    small = {"num_hidden_layers": 2, "vocab_size": 512}
    peaks = [
        planned(tmp_path, "rl/qwen3_gsm8k", *arguments, "--rl.sampling_batch_size", size, **small)[1]
        for size in (2048, 4096)
    ]
    cache = 2048 * 2048 * 2 * (2 * 8 * 128) * 2  # further slots, tokens, layers, keys and values, bytes
    assert peaks[1] - peaks[0] == pytest.approx(cache / 2**30, rel=0.02)


def test_an_optimizer_of_torch_is_counted_with_its_state(tmp_path):
    arguments = ["--gpu-memory", 80, "--train.global_batch_size", 1, "--train.optimizer.type", "torch.optim:NAdam"]
    state, _ = planned(tmp_path, "text/qwen3_8b", *arguments, num_hidden_layers=1)
    assert state == pytest.approx(12 * (2 * 151_936 * 4096 + 192_946_432) / 2**30, abs=0.06)


def test_experts_with_ulysses_that_fit_nowhere(tmp_path):
    arguments = ["--gpus", 8, "--gpu-memory", 1, "--only-recipe", "--train.accelerator.ulysses_size", 8]
    arguments += ["--train.global_batch_size", 1]
    outcome = run_plan(tmp_path, "qwen3_30b_a3b", *arguments, num_hidden_layers=1)
    assert outcome.status == 1 and "None fits" in outcome.output


@pytest.mark.e2e
@pytest.mark.parametrize(("name", "gpus"), [("qwen3_8b", 64), ("qwen3_30b_a3b", 8), ("qwen3_30b_a3b", 512)])
def test_large_models_build_and_step(name, gpus, tmp_path):
    arguments = ["--gpus", gpus, "--gpu-memory", 141, "--only-recipe", "--train.global_batch_size", gpus]
    outcome = run_plan(tmp_path, name, *arguments, "--train.accelerator.ep_size", 1)
    assert outcome.status == 0, outcome.output
    (row,) = [line[36:].split() for line in outcome.output.splitlines() if line.startswith("the recipe's")]
    state, peak, sent = map(float, row[:3])
    # Each GPU holds its share of the fp32 weights and of both moments, and in the step that of the gradients too.
    # Past one expert a GPU, further GPUs only hold padding.
    experts = 48 * 128 * 3 * 2048 * 768 if "a3b" in name else 0
    share = ((PARAMETERS[name] - experts) / gpus + experts / min(gpus, 128)) / 2**30
    assert state == pytest.approx(12 * share, rel=0.03, abs=0.2)
    assert 16 * share < peak <= 0.9 * 141 and row[3] == "yes"
    # It gathers the others' shares in bf16, once or twice, and reduces their gradients in fp32.
    others = share * (gpus - 1)
    assert (2 + 4) * others - 0.1 <= sent <= (2 + 2 + 4) * others + 0.1


@pytest.mark.e2e
def test_expert_parallelism_sends_rows_in_place_of_weights_and_is_advised(tmp_path):
    arguments = ["--gpus", 8, "--gpu-memory", 80, "--train.global_batch_size", 8, "--train.micro_batch_size", 1]
    arguments += ["--train.accelerator.ep_size", 1]
    outcome = run_plan(tmp_path, "qwen3_30b_a3b", *arguments, num_hidden_layers=2, vocab_size=512)
    sent = {name: float(size) for name, size in re.findall(r"^(\S.*?) +\S+ +\S+ +(\S+)  yes$", outcome.output, re.M)}
    others, experts = 2 * 512 * 2048 + 2 * 19_140_864, 2 * 128 * 3 * 2048 * 768
    rows = 2 * 4 * (4096 * 8) * 2048 * 2  # layers, exchanges, rows, their width, bytes
    assert sent["ZeRO-2"] == pytest.approx((2 + 4) * (others + experts) * 7 / 8 / 2**30, abs=0.06)
    assert sent["ZeRO-2, ep_size 8"] == pytest.approx(((2 + 4) * others + rows) * 7 / 8 / 2**30, abs=0.06)
    assert "Best that fits: DDP" not in outcome.output and "--train.accelerator.ep_size 8" in outcome.output
