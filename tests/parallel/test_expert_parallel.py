"""Expert parallelism against one rank, which the families' tests compare with plain transformers."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file
from transformers.models.mixtral import modeling_mixtral

from isotrain.modeling.edges import weights
from isotrain.parallel.options import experts
from isotrain.tasks import train_text
from support import FSDP, SAMPLE, assert_same_curve, column, e2e, flags, metrics, write_jsonl
from support.models import save_tiny_model, store_weights, stored_weights
from support.ranks import attempt, spawn, train
from support.reference import token_rows
from support.rl import STEPS, completions, rl_settings, save_policy

EP = "train.accelerator.ep_size"
OUT = "train.checkpoint.output_dir"
LOAD = ("expert_load_max", "expert_load_min")
RECOMPUTE = {"train.gradient_checkpointing.enable": True}
LORA = {"model.lora.enable": True}
PAIRS = {"data.train_path": SAMPLE / "pairs.jsonl", "data.max_seq_len": 128, "train.global_batch_size": 3}


def balanced_mixture(folder, family, **changes):
    """Returns the settings for a tiny model, with the kind of balancing that its family has."""
    if family in ("deepseek_v3", "glm4_moe"):
        return {"model.model_path": save_tiny_model(folder, family, **changes), "train.router_bias_rate": 0.01}
    return {"model.model_path": save_tiny_model(folder, family, router_aux_loss_coef=0.1, **changes)}


def assert_same_run(ours, theirs, rtol=1e-5):
    """Run with `-s` to see how far apart the two are."""
    lines, expected = metrics(ours), metrics(theirs)
    pairs = [(a[name], b[name]) for a, b in zip(lines, expected, strict=True) for name in ("loss", "grad_norm")]
    print(f"largest difference: {max(abs(a - b) / abs(b) for a, b in pairs if b):.1e}")
    assert_same_curve(lines, expected, rtol, atol=1e-7)
    assert_same_curve(lines, expected, 1e-12, LOAD)
    torch.testing.assert_close(stored_weights(ours / "model"), stored_weights(theirs / "model"), atol=1e-3, rtol=0)


def compare_with_one_rank(settings, layout, ranks, tmp_path, task="text"):
    train(settings, tmp_path / "one", task=task)
    train(settings | layout, tmp_path / "run", ranks, task=task)
    assert_same_run(tmp_path / "run", tmp_path / "one")


def option(name, ranks, layout, recipe=None, family="qwen3_moe", is_quick=False):
    return pytest.param(family, ranks, layout, recipe or {}, id=name, marks=[] if is_quick else [pytest.mark.e2e])


KEPT = {FSDP + "reshard_after_forward": False, FSDP + "reshard_after_backward": False}
PADDED = {"train.pad_to_length": True, "train.micro_batch_size": 2}
MUON = {"train.optimizer.type": "muon"}
SELECTIVE = RECOMPUTE | {"train.gradient_checkpointing.selective": True}


@pytest.mark.parametrize(
    ("family", "ranks", "layout", "recipe"),
    [
        option("hsdp", 4, {"train.accelerator.dp_replicate_size": 2}, family="mixtral"),
        option("hsdp over sharded experts", 8, {"train.accelerator.dp_replicate_size": 2}),
        option("ulysses, recomputed", 2, {"train.accelerator.ulysses_size": 2} | RECOMPUTE, is_quick=True),
        option("ulysses, biases, kept", 4, {"train.accelerator.ulysses_size": 2} | KEPT, family="glm4_moe"),
        option("more shards than experts, selective", 6, SELECTIVE),
        option("recomputed, scores scaled in place, padded", 2, RECOMPUTE | PADDED, family="mixtral"),
        option("selective, experts' biases", 2, SELECTIVE, family="gpt_oss", is_quick=True),
        option("muon, offload, sharded experts", 4, {FSDP + "offload": True}, MUON, family="deepseek_v3"),
        option("lora", 2, {}, LORA, is_quick=True),
        option("lora, selective", 4, SELECTIVE, LORA),
        option("lora beside frozen experts", 4, RECOMPUTE, LORA | {"model.lora.target_modules": ["q_proj"]}),
        option("only experts", 4, {}, {"train.optimizer.lr_scales": ["layers=0", "embed=0", "experts=1"]}),
    ],
)
def test_each_family_and_option_gives_one_ranks_run(family, ranks, layout, recipe, settings, tmp_path):
    settings = settings | balanced_mixture(tmp_path / "source", family) | recipe
    compare_with_one_rank(settings, layout | {EP: 2}, ranks, tmp_path)


def call_the_experts_by_keyword(argv):
    def forward(self, states):
        _, scores, chosen = self.gate(states.flatten(0, 1))
        return self.experts(states.flatten(0, 1), top_k_index=chosen, top_k_weights=scores).view_as(states)

    modeling_mixtral.MixtralSparseMoeBlock.forward = forward
    train_text.main(argv)


@pytest.mark.e2e
def test_a_model_may_call_its_experts_by_keyword(settings, tmp_path):
    settings = settings | balanced_mixture(tmp_path / "source", "mixtral") | LORA
    train(settings, tmp_path / "one")
    outcome = spawn(2, call_the_experts_by_keyword, flags(settings | {EP: 2, OUT: tmp_path / "run"}))
    assert outcome.status == 0, outcome.output
    assert_same_run(tmp_path / "run", tmp_path / "one")


def print_the_rows_received(argv):
    all_to_all = experts._all_to_all

    def printing(output, pieces, received, *others):
        if received and sum(received) == 0:
            print(f"Rank {os.environ['RANK']} gets no row.")
        all_to_all(output, pieces, received, *others)

    experts._all_to_all = printing
    train_text.main(argv)


def starve_the_last_experts(folder, family):
    """Makes the routers choose only from the first two experts."""
    tensors = stored_weights(folder)
    for key, tensor in tensors.items():
        if key.endswith(("e_score_correction_bias", "router.bias")):
            tensor[:2] += 20
        elif family == "qwen3_moe":  # it has no bias, so one coordinate of the states serves as one
            if key.endswith("embed_tokens.weight"):
                tensor[:, 0] = 30
            if key.endswith(".gate.weight"):
                tensor[:, 0] = torch.tensor([2, 2, -2, -2])
    store_weights(folder, tensors)


@pytest.mark.parametrize(("family", "ranks"), [("glm4_moe", 2), e2e("gpt_oss", 2), e2e("qwen3_moe", 4)])
def test_ranks_that_get_no_token_or_have_no_row(family, ranks, settings, tmp_path):
    settings = settings | balanced_mixture(tmp_path / "source", family) | {"train.global_batch_size": 3}
    starve_the_last_experts(tmp_path / "source", family)
    lines = train(settings, tmp_path / "one")
    outcome = spawn(ranks, print_the_rows_received, flags(settings | {EP: ranks, OUT: tmp_path / "run"}))
    assert outcome.status == 0, outcome.output
    assert outcome.output.count(f"Rank {ranks - 1} gets no row.") >= 2 * len(lines)
    count = 8 if "train.router_bias_rate" in settings else 4
    assert column(lines, "expert_load_max") == [count / 2] * len(lines)  # in every layer, two experts take all
    assert_same_run(tmp_path / "run", tmp_path / "one")


@pytest.mark.parametrize(
    ("task", "ranks", "recipe"),
    [e2e("dpo", 4, {}), e2e("dpo", 2, LORA), e2e("reward", 2, {})],
)
def test_pairs(task, ranks, recipe, settings, tmp_path):
    settings = settings | balanced_mixture(tmp_path / "source", "qwen3_moe") | PAIRS | recipe
    compare_with_one_rank(settings | {"train.optimizer.lr": 1e-4}, {EP: 2}, ranks, tmp_path, task)


@pytest.mark.parametrize(("family", "ranks"), [e2e("glm4_moe", 2), e2e("qwen3_moe", 4)])
def test_grpo_counts_the_same_load_whether_or_not_prompts_are_shared(family, ranks, tmp_path):
    settings = rl_settings(save_policy(tmp_path / "policy", family), tmp_path) | {"rl.beta": 0.1}
    settings["train.router_bias_rate"] = 0.01 if family == "glm4_moe" else 0
    lines = train(settings, tmp_path / "one", task="rl")
    train(settings | {EP: 2, "train.micro_batch_size": 3}, tmp_path / "run", ranks, task="rl")
    assert len(lines) == STEPS and all(column(lines, "grad_norm"))
    assert completions(tmp_path / "run") == completions(tmp_path / "one")
    assert_same_run(tmp_path / "run", tmp_path / "one")


@pytest.mark.e2e
@pytest.mark.parametrize(("student", "teacher"), [("qwen3", "mixtral"), ("mixtral", "qwen3")])
def test_distillation_needs_experts_in_only_one_of_its_models(student, teacher, settings, tmp_path):
    settings = settings | {"model.model_path": save_tiny_model(tmp_path / "student", student)}
    settings["distill.teacher_path"] = save_tiny_model(tmp_path / "teacher", teacher, seed=1)
    lines = train(settings | {EP: 2}, tmp_path / "run", 2, task="distill")
    assert_same_curve(lines, train(settings, tmp_path / "one", task="distill"), 1e-5)


@pytest.mark.e2e
@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_vl_moe"])
def test_evaluation_and_sample_answers_on_packed_and_padded_paths(family, settings, tmp_path):
    settings = settings | {"model.model_path": save_tiny_model(tmp_path / "source", family), "train.eval_steps": 2}
    settings |= {"data.eval_path": write_jsonl(tmp_path / "eval.jsonl", token_rows(3, seed=1))}
    settings |= {"train.sample_prompts": ["Paris"], "train.sample_max_new_tokens": 6}
    compare_with_one_rank(settings, {EP: 2}, 4, tmp_path)
    ours, theirs = tmp_path / "run", tmp_path / "one"
    assert metrics(ours)[-1]["eval_loss"] == pytest.approx(metrics(theirs)[-1]["eval_loss"], rel=1e-5)
    assert (ours / "samples.jsonl").read_text() == (theirs / "samples.jsonl").read_text()


@pytest.mark.parametrize(
    ("family", "changes", "layouts"),
    [
        # In the first layout, the ranks' rows are not in the order of the ranks.
        ("deepseek_v3", {}, [(4, {EP: 2}), (1, {})]),
        e2e("mixtral", {"num_local_experts": 6}, [(3, {}), (4, {EP: 2}), (3, {EP: 3})]),
        e2e("gpt_oss", {}, [(4, {EP: 2, "train.accelerator.dp_replicate_size": 2}), (6, {EP: 2}), (2, {})]),
    ],
)
def test_checkpoints_move_between_sizes(family, changes, layouts, settings, tmp_path):
    settings = settings | balanced_mixture(tmp_path / "source", family, **changes)
    settings |= {"train.optimizer.lr_decay_style": "constant", "train.checkpoint.save_steps": 2}
    train(settings | {"train.max_steps": 2 * len(layouts)}, tmp_path / "one")
    for number, (ranks, layout) in enumerate(layouts, 1):
        train(settings | layout | {"train.max_steps": 2 * number}, tmp_path / "run", ranks)
    assert_same_run(tmp_path / "run", tmp_path / "one")


@pytest.mark.e2e
def test_the_index_says_where_each_experts_rows_are(settings, tmp_path):
    """It reads the checkpoint as the manual describes it."""
    settings = settings | {"model.model_path": save_tiny_model(tmp_path / "source", "gpt_oss", num_local_experts=6)}
    train(settings | {EP: 2, "train.checkpoint.save_steps": 4}, tmp_path / "run", 4)
    folder = tmp_path / "run" / "checkpoints" / "global_step_4"
    key = "model.layers.1.mlp.experts.down_proj"
    shards = json.loads((folder / "index.json").read_text())["tensors"][f"model.{key}"]["shards"]
    assert [rows for _, *rows in shards] == [[0, 2], [3, 5], [2, 3], [5, 6]]
    exported = stored_weights(tmp_path / "run" / "model")[key]
    for file, start, stop in shards:
        assert torch.equal(load_file(folder / file)[f"model.{key}"], exported[start:stop])


class Watched:
    """Is a stored tensor that adds up the values that are read from it."""

    def __init__(self, stored, sizes):
        self.stored, self.sizes = stored, sizes
        self.get_shape, self.get_dtype = stored.get_shape, stored.get_dtype

    def __getitem__(self, index):
        value = self.stored[index]
        self.sizes.append(value.numel())
        return value


def count_the_experts_values_read(argv, folder):
    open_weights, sizes = weights.open_weights, []

    def watching(*arguments):
        stored = open_weights(*arguments)
        return {key: Watched(value, sizes) if ".experts." in key else value for key, value in stored.items()}

    weights.open_weights = watching
    train_text.main(argv)
    (folder / f"read-{os.environ['RANK']}").write_text(str(sum(sizes)))


@pytest.mark.parametrize(("family", "ep_size"), [("mixtral", 2), e2e("gpt_oss", 1), e2e("qwen3_vl_moe", 2)])
def test_a_rank_reads_only_its_own_experts(family, ep_size, settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", family)
    changes = {"model.model_path": source, EP: ep_size, "train.max_steps": 1, OUT: tmp_path / "run"}
    outcome = spawn(2, count_the_experts_values_read, flags(settings | changes), tmp_path)
    assert outcome.status == 0, outcome.output
    stored = sum(tensor.numel() for key, tensor in stored_weights(source).items() if ".experts." in key)
    assert [int((tmp_path / f"read-{rank}").read_text()) for rank in range(2)] == [stored // 2] * 2


def test_an_expert_that_the_source_lacks_is_refused_on_every_rank(settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", "mixtral")
    store_weights(source, {key: x for key, x in stored_weights(source).items() if ".experts.3." not in key})
    outcome = attempt(settings | {"model.model_path": source, EP: 2, OUT: tmp_path / "run"}, 2)
    outcome.assert_refused("experts", "stored with shape [3,")


@pytest.mark.parametrize(
    ("family", "changes", "ranks", "layout", "words"),
    [
        ("mixtral", {"num_local_experts": 3}, 2, {EP: 2}, ["3 experts", "2 rank(s)", "Sizes that work: 1."]),
        ("mixtral", {}, 2, {EP: 4}, ["Sizes that work: 1, 2."]),
        ("mixtral", {}, 1, {EP: 2}, ["Sizes that work: 1."]),
        ("mixtral", {}, 2, {EP: 2, "train.accelerator.dp_replicate_size": 2}, ["1 rank(s)", "Sizes that work: 1."]),
        ("mixtral", {}, 1, {EP: 2, FSDP + "fsdp_mode": "ddp"}, ["fsdp_mode to fsdp2"]),
        ("mixtral", {}, 1, {EP: 2, "train.bitwise": True}, ["--train.accelerator.ep_size 1"]),
        ("qwen3", {}, 2, {EP: 2}, ["qwen3 has no experts", "only size that works is 1"]),
        ("llama4_text", {}, 2, {EP: 2}, ["llama4_text has no experts that can be shared out"]),
        ("mixtral", {"hidden_act": "prelu"}, 2, {EP: 2}, ["act_fn.weight", "only size that works is 1"]),
    ],
)
def test_refusals_name_the_sizes_that_work(family, changes, ranks, layout, words, settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", family, **changes)
    attempt(settings | layout | {"model.model_path": source, OUT: tmp_path / "run"}, ranks).assert_refused(*words)
