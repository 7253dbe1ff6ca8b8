"""train.bitwise: no bit of a run depends on the number of ranks, or on where it was stopped."""

import dataclasses
import importlib
import json
import os
import shutil
from unittest import mock

import pytest
import torch
from torch.optim.adamw import adamw

from isotrain.checkpoint.edges import resume
from isotrain.configs import Config, UserError, load_config
from isotrain.modeling.options import compiler
from isotrain.parallel import sharding
from isotrain.parallel.options import bitwise
from isotrain.tasks import cli, train_text
from isotrain.training import job, loop, metrics
from isotrain.training.options import optimizers
from isotrain.training.options.bitwise import WholeStepBatcher
from isotrain.training.rl.collector import RolloutCollector
from support import FSDP, ROOT, SAMPLE, assert_same_curve, e2e, flags, quick_only, write_jsonl
from support import metrics as logged
from support.bits import bits_of, differing
from support.fp32_models import save_fp32_model
from support.models import load_plain, save_tiny_model
from support.ranks import attempt, spawn, train
from support.reference import base_settings, packed_plain_loop, token_rows
from support.rl import function, make_prompts, rl_settings, save_policy

ODD = {"vocab_size": 515, "hidden_size": 39, "intermediate_size": 53, "head_dim": 6}
ODD |= {"num_attention_heads": 3, "num_key_value_heads": 1}
SHAPES = {
    "qwen3_moe": {
        "vocab_size": 515,
        "hidden_size": 40,  # its grouped matmuls take only multiples of 16 bytes
        "moe_intermediate_size": 8,
        "num_experts": 5,
        "head_dim": 6,
        "router_aux_loss_coef": 0.01,
    },
    "llama4_text": ODD | {"intermediate_size": 7, "num_local_experts": 5},
    "mistral": {"vocab_size": 515, "hidden_size": 64, "intermediate_size": 192, "head_dim": 16},  # for 4-bit blocks
    # Its later layers read the keys and values of earlier ones, whose gradients therefore come from several blocks.
    "gemma4_text": {
        "vocab_size": 512,
        "hidden_size": 37,
        "num_hidden_layers": 6,
        "num_kv_shared_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 3,
    },
}
BF16 = {"train.precision": "bf16"}
LORA = {"model.lora.enable": True, "model.lora.rank": 3}
MUON = {"train.optimizer.type": "muon"}
DROPOUT = {"model.model_config.attention_dropout": 0.2}
RECOMPUTE = {"train.gradient_checkpointing.enable": True}
SELECTIVE = RECOMPUTE | {"train.gradient_checkpointing.selective": True}
COMPILED = {"train.torch_compile.enable": True}
OFFLOAD = {FSDP + "offload": True}
ZERO2 = {FSDP + "reshard_after_forward": False}
KEPT = {FSDP + "reshard_after_backward": False}
RLOO = {"rl.algorithm": "rloo", "rl.beta": 0.1}

# Each is a task, a family and what the recipe changes.
CASES = {
    "text": ("text", "qwen3", {}),
    "text, bf16, dropout": ("text", "llama", BF16 | DROPOUT),
    "text, unpacked": ("text", "qwen3", {"data.packing": False, "train.micro_batch_size": 3}),
    "text, padded, z-loss": ("text", "llama", BF16 | {"train.pad_to_length": True, "train.z_loss": 0.01}),
    "text, to the end of the data": ("text", "qwen3", {"train.max_steps": None, "data.eval_fraction": 0.2}),
    "text, samples": ("text", "qwen3", {"train.sample_eval_rows": 2, "train.sample_max_new_tokens": 4}),
    "a model that can't be packed": ("text", "bloom", {}),
    "hybrid": ("text", "qwen3_5_text", {}),
    "hybrid, compiled, bf16, recomputed": ("text", "qwen3_5_text", COMPILED | BF16 | RECOMPUTE),
    "hybrid, dpo, lora": ("dpo", "lfm2", LORA),
    "a model with shared keys": ("text", "gemma4_text", {}),
    "a model with skips": ("text", "own", {"model.trust_remote_code": True}),
    "lora, dropout": ("text", "qwen3", LORA | {"model.lora.dropout": 0.2}),
    "lora, bf16, recomputed": ("text", "llama", LORA | BF16 | RECOMPUTE | {"model.lora.dropout": 0.2}),
    "qlora": ("text", "mistral", LORA | {"model.lora.quantize": "nf4"}),
    "muon": ("text", "qwen3", MUON),
    "muon, bf16, offloaded": ("text", "llama", MUON | BF16 | OFFLOAD),
    "experts, muon": ("text", "qwen3_moe", MUON),
    "experts of odd widths, muon": ("text", "llama4_text", MUON),
    "experts, bf16, selective": ("text", "qwen3_moe", BF16 | SELECTIVE),
    "fp32 routers, bf16": ("text", "ernie4_5_moe", BF16),
    "compiled": ("text", "qwen3", COMPILED),
    "compiled, bf16, recomputed": ("text", "llama", COMPILED | BF16 | RECOMPUTE),
    "offloaded": ("text", "qwen3", OFFLOAD),
    "zero2": ("text", "llama", ZERO2),
    "kept after backward": ("text", "llama", BF16 | KEPT),
    "zero2, kept": ("text", "qwen3", BF16 | ZERO2 | KEPT),
    "distill": ("distill", "llama", {"distill.sft_weight": 0.5}),
    "distill, bf16, lora": ("distill", "qwen3", BF16 | LORA | ZERO2),
    "dpo": ("dpo", "llama", {"dpo.sft_weight": 0.5}),
    "dpo, bf16, lora": ("dpo", "qwen3", BF16 | LORA | KEPT),
    "dpo, compiled": ("dpo", "qwen3", COMPILED),
    "reward": ("reward", "qwen3", MUON | RECOMPUTE),
    "reward, bf16": ("reward", "llama", BF16 | OFFLOAD),
    "grpo": ("rl", "qwen3", {"rl.scale_rewards": "batch"}),
    "grpo, bf16, lora": ("rl", "llama", BF16 | LORA | {"rl.beta": 0.1, "rl.num_iterations": 2}),
    "rloo": ("rl", "llama", RLOO | KEPT),
    "rloo, a model that can't be packed": ("rl", "bloom", RLOO | BF16),
    "rloo, hybrid": ("rl", "lfm2", RLOO | BF16),
}
# Three ranks are the fewest whose sums have an order, and they share five micro-batches unevenly.
QUICK = ["text, bf16, dropout", "rloo"]
ON_MORE_RANKS = ["text", "experts, muon", "dpo", "grpo"]


def model_with_skips(folder):
    """A block's input is also used outside it, so autograd's order of additions depends on FSDP's hooks."""
    shutil.copytree(ROOT / "docs" / "examples" / "own_model", folder)
    code = folder / "modeling_own.py"
    code.write_text(code.read_text().replace("= layer(states, **kwargs)", "= layer(states, **kwargs) + 0.3 * states"))
    return folder


def recipe_of(case, folder):
    """Returns the task, and three steps of five micro-batches each, with evaluations and saves."""
    task, family, changes = CASES[case]
    shape = SHAPES.get(family, ODD)
    if family == "ernie4_5_moe":
        model = save_fp32_model(folder / "model", family)
    elif family == "own":
        model = model_with_skips(folder / "model")
    else:
        model = (save_policy if task == "rl" else save_tiny_model)(folder / "model", family, **shape)

    settings = base_settings(model, write_jsonl(folder / "rows.jsonl", token_rows(130)))
    if family == "own":
        settings |= {"model.model_path": None, "model.config_path": model, "model.tokenizer_path": SAMPLE}
    held_out = token_rows(25, seed=1)
    if task == "distill":
        settings["distill.teacher_path"] = save_tiny_model(folder / "teacher", seed=1, **ODD)
    elif task in ("dpo", "reward"):
        settings |= {"data.train_path": SAMPLE / "pairs.jsonl", "data.max_seq_len": 128, "train.optimizer.lr": 1e-4}
        held_out = list(map(json.loads, (SAMPLE / "pairs.jsonl").read_text().splitlines()[:12]))
    elif task == "rl":
        settings = rl_settings(model, folder) | {"rl.rewards": [function("uneven"), function("first_is_even")]}
        settings |= {"data.train_path": write_jsonl(folder / "prompts.jsonl", make_prompts(30))}
        settings |= {"rl.sampling_batch_size": 8, "rl.max_completion_length": 6, "train.micro_batch_size": 3}
        held_out = make_prompts(5)
    settings = {"train.micro_batch_size": 2} | settings
    settings |= {
        "train.bitwise": True,
        "train.global_batch_size": 9,
        "train.max_steps": 3,
        "train.optimizer.weight_decay": 0.1,
        "data.eval_path": write_jsonl(folder / "eval.jsonl", held_out),
        "train.eval_steps": 2,
        "train.checkpoint.save_steps": 2,
        "train.checkpoint.export_dtype": "fp32",
    }
    return task, settings | changes


def run(task, settings, folder, ranks):
    train(settings, folder, ranks, task=task, timeout=900)
    return bits_of(folder)


@pytest.mark.parametrize(
    ("case", "rank_counts"),
    [
        (pytest.param if case in QUICK else e2e)(case, (2, 3, 4, 8) if case in ON_MORE_RANKS else (3,), id=case)
        for case in CASES
    ],
)
def test_no_bit_depends_on_the_number_of_ranks(case, rank_counts, tmp_path):
    task, settings = recipe_of(case, tmp_path)
    if case in QUICK:
        settings["train.max_steps"] = 2
    expected = run(task, settings, tmp_path / "1", 1)
    assert all(line["grad_norm"] > 0 for line in logged(tmp_path / "1"))
    assert expected["weights_fingerprint at step 2"] and expected["eval_loss at step 2"] != "null"
    for ranks in rank_counts:
        assert not differing(run(task, settings, tmp_path / str(ranks), ranks), expected), f"{ranks} ranks"


@pytest.mark.parametrize(
    "case", quick_only(["lora, dropout"], ["lora, dropout", "text, bf16, dropout", "muon", "rloo"])
)
def test_nor_on_stops_between_which_the_ranks_and_the_memory_options_change(case, tmp_path):
    task, settings = recipe_of(case, tmp_path)
    settings |= {"train.checkpoint.save_steps": 1, "train.global_batch_size": 7, "train.eval_steps": 0}
    expected = run(task, settings, tmp_path / "unbroken", 1)
    for step, (ranks, layout) in enumerate([(2, ZERO2 | KEPT | SELECTIVE), (1, OFFLOAD), (3, RECOMPUTE)], 1):
        lines = train(settings | layout | {"train.time_limit_minutes": 1e-9}, tmp_path / "run", ranks, task=task)
        assert len(lines) == step
    assert not differing(bits_of(tmp_path / "run"), expected)


@pytest.mark.parametrize(
    "case", quick_only(["text, padded, z-loss"], ["text, padded, z-loss", "experts, muon", "dpo", "grpo"])
)
def test_it_is_the_same_run_as_without_the_key_up_to_rounding(case, tmp_path):
    task, settings = recipe_of(case, tmp_path)
    settings["train.precision"] = "fp32"
    on = train(settings, tmp_path / "on", 2, task=task)
    off = train(settings | {"train.bitwise": False}, tmp_path / "off", task=task)
    for ours, theirs in zip(on, off, strict=True):
        assert ours.keys() - theirs.keys() <= {"weights_fingerprint"} and "weights_fingerprint" not in theirs
        for name, value in theirs.items():
            if "second" not in name and "memory" not in name:
                assert ours[name] == pytest.approx(value, rel=1e-4, abs=1e-5), name


def test_it_gives_the_plain_loops_curve(settings, tiny, tmp_path):
    lines = train(settings | {"train.bitwise": True}, tmp_path, 3)
    assert_same_curve(lines, packed_plain_loop(load_plain(tiny), settings))
    assert ["weights_fingerprint" in line for line in lines] == [False, False, False, True]


def test_dashboards_and_plots_pass_over_the_fingerprint(settings, tmp_path, capsys):
    changes = {"train.bitwise": True, "train.tensorboard.enable": True, "train.checkpoint.output_dir": tmp_path}
    outcome = attempt(settings | changes)
    assert outcome.status == 0 and "warning" not in outcome.output, outcome.output
    assert (
        cli.main(["plot", str(tmp_path), "--metrics", "weights_fingerprint", "--output", str(tmp_path / "a.png")]) == 2
    )
    assert "No run has the metric" in capsys.readouterr().err


def cut_each_ranks_own_rows(batcher, rows, sizes=None, numbers=()):
    return [dataclasses.replace(batch, number=0) for batch in batcher.collate(rows, sizes)]


def keep_padded_batches_where_they_are(partitioner, items, count):
    return {number: [item.content] for number, item in enumerate(items)}


def shard_one_rank_as_usual(model, blocks, mesh, config, outer_layers):
    sharding.shard(model, blocks, mesh, dataclasses.replace(config, bitwise=mesh.world.size > 1), outer_layers)


def without(ingredient, task, argv, threads):
    """Runs a task with one part of train.bitwise replaced by what other runs do."""
    script = importlib.import_module(f"isotrain.tasks.train_{task}")
    torch.set_num_threads(threads)
    replacements = {
        "micro-batches from the whole step": [(WholeStepBatcher, "balance", cut_each_ranks_own_rows)],
        "turns for padded batches": [(bitwise.Partitioner, "in_runs", keep_padded_batches_where_they_are)],
        "ordered gradients": [(bitwise, "OrderedGradients", lambda *_: None)],
        "the exact norm": [(bitwise, "to_terms", lambda values: values.sum()[None, None])],
        "the norm's order within a row": [
            (bitwise, "_sum_squares_of_rows", lambda x: torch.cat(x).square().sum()[None])
        ],
        "the aligned update": [(bitwise, "aligned_adamw", adamw)],
        "one expert at a time": [(optimizers, "one_matrix_at_a_time", lambda function, stack: function(stack))],
        "seeds by micro-batch": [(bitwise, "seed_each_micro_batch", lambda objective, *_: objective)],
        "exact metrics": [(loop, "metrics_for", lambda model: metrics.Metrics(model.world))],
        "fixed sampling batches": [(RolloutCollector, "_own_batches", lambda self, groups: [groups])],
        "FSDP on one rank": [
            (script, "shard", shard_one_rank_as_usual),
            (job, "is_sharded", lambda model: True),
        ],
        "one thread": [(torch, "set_num_threads", lambda count: None)],
        "nothing": [],
    }
    for owner, name, replacement in replacements[ingredient]:
        mock.patch.object(owner, name, replacement).start()
    script.main(argv)


def run_without(ingredient, task, settings, folder, ranks, threads=1):
    argv = flags(settings | {"train.checkpoint.output_dir": folder})
    outcome = spawn(ranks, without, ingredient, task, argv, threads)
    assert outcome.status == 0, outcome.output
    return bits_of(folder)


ABLATIONS = {
    "micro-batches from the whole step": "text",
    "turns for padded batches": "a model that can't be packed",
    "ordered gradients": "text",
    "the exact norm": "text",
    "the norm's order within a row": "text",
    "the aligned update": "text",
    "one expert at a time": "experts of odd widths, muon",
    "seeds by micro-batch": "lora, dropout",
    "exact metrics": "dpo",
    "fixed sampling batches": "grpo",
    "FSDP on one rank": "a model with skips",
}


@pytest.mark.e2e
@pytest.mark.parametrize("ingredient", ABLATIONS)
def test_without_any_one_ingredient_bits_differ(ingredient, tmp_path):
    task, settings = recipe_of(ABLATIONS[ingredient], tmp_path)
    expected = run_without(ingredient, task, settings, tmp_path / "1", 1)
    others = (run_without(ingredient, task, settings, tmp_path / str(ranks), ranks) for ranks in (3, 2, 4, 8))
    assert any(differing(bits, expected) for bits in others)


@pytest.mark.e2e
@pytest.mark.parametrize("removed", ["nothing", "one thread"])
def test_the_launchers_thread_count_matters_only_if_it_is_not_pinned(removed, settings, tmp_path):
    model = save_tiny_model(tmp_path / "model", hidden_size=501, intermediate_size=1501)
    settings = settings | {"model.model_path": model, "train.bitwise": True, "train.checkpoint.save_steps": 4}
    one = run_without(removed, "text", settings, tmp_path / "1", ranks=1, threads=3)
    two = run_without(removed, "text", settings, tmp_path / "2", ranks=2, threads=1)
    assert bool(differing(one, two)) == (removed == "one thread")


def test_a_resume_under_other_conditions_says_so(settings, tmp_path):
    settings = settings | {"train.bitwise": True, "train.checkpoint.save_steps": 9}
    settings |= {"train.checkpoint.output_dir": tmp_path, "train.time_limit_minutes": 1e-9}
    assert attempt(settings).status == 0
    checkpoint = tmp_path / "checkpoints" / "global_step_1"
    assert "weights_fingerprint" in logged(tmp_path)[0]

    changed = settings | {"train.micro_batch_size": 2, "train.precision": "bf16"}
    words = ["train.micro_batch_size: 1 -> 2", "train.precision: fp32 -> bf16"]
    attempt(changed, 2).assert_refused("train.bitwise", *words, f"--train.checkpoint.load_path {checkpoint}")
    attempt(settings | {"train.bitwise": False}).assert_refused("train.bitwise: true -> false")
    spawn(1, with_another_torch, "0", flags(settings)).assert_refused(f"torch: {torch.__version__} -> 9.9")
    spawn(2, with_another_torch, "1", flags(settings)).assert_refused(
        "bitwise/torch: rank 1 on", "has '9.9', and rank 0"
    )
    assert len(logged(tmp_path)) == 1

    outcome = attempt(changed | {"train.checkpoint.load_path": checkpoint})
    assert outcome.status == 0 and "warning: Changed since the checkpoint: for the bits of" in outcome.output
    assert "train.precision: fp32 -> bf16" in outcome.output
    assert len(logged(tmp_path)) == 2


def with_another_torch(rank, argv):
    if os.environ["RANK"] == rank:
        resume.versions = lambda: {"torch": "9.9"}
    train_text.main(argv)


@pytest.mark.parametrize(
    "layout",
    [{FSDP + "fsdp_mode": "ddp"}, {"train.accelerator.dp_replicate_size": 2}, {"train.accelerator.ulysses_size": 2}],
    ids=["ddp", "hsdp", "ulysses"],
)
def test_a_layout_that_cannot_comply_is_refused_with_one_that_can(layout, settings):
    argv = flags(settings | layout | {"train.bitwise": True})
    with pytest.raises(UserError, match="nearest layout") as refusal:
        load_config(Config, argv)
    overrides = str(refusal.value).rpartition(": ")[2].split()
    assert load_config(Config, argv + overrides).train.bitwise


def test_rope_tables_that_follow_a_ranks_history_are_refused(settings, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = save_tiny_model(tmp_path / "model", "llama", rope_parameters=rope, max_position_embeddings=32)
    changes = {"model.model_path": model, "train.bitwise": True, "train.checkpoint.output_dir": tmp_path / "run"}
    attempt(settings | changes).assert_refused("train.bitwise", "dynamic rope")


def with_a_broken_compiler(argv):
    compiler.find_compile_fault = lambda *_: "it fails (no compiler)"
    train_text.main(argv)


def test_compilation_is_not_dropped_unasked(settings, tmp_path):
    argv = flags(settings | COMPILED | {"train.bitwise": True, "train.checkpoint.output_dir": tmp_path})
    spawn(1, with_a_broken_compiler, argv).assert_refused("no compiler", "train.torch_compile.enable")


def counting_graphs(argv):
    steps, counters = loop.Training.steps, torch._dynamo.utils.counters

    def counted(training):
        before = counters["stats"]["unique_graphs"]
        with torch.profiler.profile() as profile:
            yield from steps(training)
        calls = sum(event.name == "CompiledFunctionBackward" for event in profile.events())
        print(f"{counters['stats']['unique_graphs'] - before} late graphs, {calls} compiled backward passes")

    loop.Training.steps = counted
    train_text.main(argv)


@pytest.mark.e2e
def test_training_is_compiled_and_no_graph_is_made_from_a_ranks_own_data(tmp_path):
    _, settings = recipe_of("compiled", tmp_path)
    outcome = spawn(1, counting_graphs, flags(settings | {"train.checkpoint.output_dir": tmp_path / "run"}))
    blocks, micro_batches = 2, 3 * 5
    assert f"0 late graphs, {blocks * micro_batches} compiled backward passes" in outcome.output, outcome.output


def test_too_few_sampling_batches_get_a_warning(tmp_path):
    task, settings = recipe_of("grpo", tmp_path)
    changes = {"rl.sampling_batch_size": 64, "train.max_steps": 1, "train.checkpoint.output_dir": tmp_path / "run"}
    changes |= {"train.global_batch_size": 2, "data.eval_path": None, "train.eval_steps": 0}
    outcome = attempt(settings | changes, 2, task=task)
    assert outcome.status == 0 and "1 batch(es) of rl.sampling_batch_size" in outcome.output


def test_too_few_micro_batches_for_the_ranks_get_a_warning(settings, tmp_path):
    changes = {"train.bitwise": True, "train.micro_batch_size": 4, "train.checkpoint.output_dir": tmp_path}
    outcome = attempt(settings | changes | {"train.max_steps": 1}, 2)
    assert outcome.status == 0 and "1 micro-batch(es), which leaves 2 ranks 50%" in outcome.output
