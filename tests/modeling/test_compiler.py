"""Compiled runs against eager ones. Most cases trace the graphs without generating code for them, which is quicker."""

import json
import os
from types import SimpleNamespace

import pytest
import torch
import transformers

from isotrain.modeling.edges import build
from isotrain.modeling.head import Scored, Transform, score_logits
from isotrain.modeling.model import ForwardPath
from isotrain.modeling.options import compiler, flash, onednn
from isotrain.tasks import train_dpo, train_text
from isotrain.tasks.tools.plan import Meter
from support import SAMPLE, assert_same_curve, flags, metrics
from support.flash import cpu_flash
from support.fp32_models import save_fp32_model
from support.models import FAMILIES, load_plain, save_tiny_model
from support.ranks import spawn, train
from support.steps import around_each_step

COMPILE = {"train.torch_compile.enable": True}
RECOMPUTE = {"train.gradient_checkpointing.enable": True}
SELECTIVE = RECOMPUTE | {"train.gradient_checkpointing.selective": True}
DETERMINISTIC = {"train.enable_full_determinism": True}
ULYSSES = {"train.accelerator.ulysses_size": 2}
EXPERT_PARALLEL = {"train.accelerator.ep_size": 2}
LORA_ON_EXPERTS = {"model.lora.enable": True, "model.lora.target_modules": ["q_proj", "gate_proj", "up_proj"]}
PAIRS = {"data.train_path": SAMPLE / "pairs.jsonl", "data.max_seq_len": 128, "train.global_batch_size": 3}
OUT = "train.checkpoint.output_dir"


def trace_only(change=lambda graph: None):
    """Puts a backend that needs no C++ compiler in Inductor's place."""
    compile_ = torch.compile

    def backend(graph, inputs):
        change(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compile = lambda function, options=None, **others: compile_(function, backend=backend, **others)


def compile_only_at_start_up(argv, generates_code, uses_flash, path):
    around_each_step(lambda *_: torch.compiler.set_stance("fail_on_recompile"))
    compiler._eager_on_failure = lambda compiled: compiled
    build.has_flash, flash._LEAST_PROMPT = lambda *_: uses_flash, 120
    build.onednn_is_faster, onednn._MIN_WIDTH = lambda: not uses_flash, 0
    if not generates_code:
        trace_only()
    with cpu_flash():
        (train_dpo if any("pairs.jsonl" in word for word in argv) else train_text).main(argv)
    counters = torch._dynamo.utils.counters
    path.write_text(json.dumps([counters["stats"]["unique_graphs"], list(counters["graph_break"])]))


def case(name, family, ranks, changes, graphs, generates_code=False, uses_flash=False, slow=False):
    marks = [pytest.mark.e2e] if slow else []
    return pytest.param(family, ranks, changes, graphs, generates_code, uses_flash, id=name, marks=marks)


# The head has one graph, and each kind of block one. A reference model adds as many again.
@pytest.mark.parametrize(
    ("family", "ranks", "changes", "graphs", "generates_code", "uses_flash"),
    [
        case("inductor, ulysses", "llama", 2, ULYSSES | SELECTIVE, 3, generates_code=True, slow=True),
        case("inductor, deterministic", "qwen3", 2, DETERMINISTIC, 2, generates_code=True, uses_flash=True, slow=True),
        case("flash, ulysses", "qwen3", 2, ULYSSES, 3, uses_flash=True, slow=True),
        case("flash, deterministic", "qwen3", 1, DETERMINISTIC | SELECTIVE, 2, uses_flash=True, slow=True),
        case("flash, latent attention", "deepseek_v3", 1, {}, 3, uses_flash=True, slow=True),
        case("experts", "qwen3_moe", 1, RECOMPUTE, 2),
        # The start-up check first compiles the blocks without their exchanges.
        case("shared-out experts, ulysses", "mixtral", 2, EXPERT_PARALLEL | ULYSSES | SELECTIVE, 3, slow=True),
        case("inductor, shared-out", "gpt_oss", 2, EXPERT_PARALLEL | RECOMPUTE, 5, generates_code=True, slow=True),
        case("soft caps and windows", "gemma2", 1, {}, 3, slow=True),
        case("pairs and a dummy batch", "qwen3", 2, PAIRS, 4, slow=True),
        # The first block's input needs no gradient.
        case("lora", "qwen3", 1, {"model.lora.enable": True, "model.lora.dropout": 0.3} | RECOMPUTE, 3, slow=True),
    ],
)
def test_one_graph_serves_any_lengths_and_gives_the_eager_curve(
    family, ranks, changes, graphs, generates_code, uses_flash, settings, tmp_path
):
    balanced = {"router_aux_loss_coef": 0.1} if family in ("qwen3_moe", "gpt_oss") else {}
    settings = settings | changes | {"model.model_path": save_tiny_model(tmp_path / "source", family, **balanced)}
    argv = flags(settings | COMPILE | {OUT: tmp_path / "run"})
    outcome = spawn(ranks, compile_only_at_start_up, argv, generates_code, uses_flash, tmp_path / "graphs", timeout=900)
    assert outcome.status == 0 and "Compiled, and checked" in outcome.output, outcome.output
    assert json.loads((tmp_path / "graphs").read_text()) == [graphs, []] and "UserWarning" not in outcome.output
    eager = train(settings, tmp_path / "eager", ranks, task="dpo" if changes is PAIRS else "text")
    assert_same_curve(metrics(tmp_path / "run"), eager, names=["loss", "grad_norm", *["balance_loss"] * len(balanced)])
    load_plain(tmp_path / "run" / "model")


def trace_and_train(argv):
    trace_only()
    train_text.main(argv)


@pytest.mark.e2e
@pytest.mark.parametrize("changes", [RECOMPUTE, {}], ids=["recomputed", "kept"])
def test_attention_dropout_breaks_the_graph_and_start_up_says_so(changes, settings, tmp_path):
    settings = settings | changes | {"model.model_config.attention_dropout": 0.2}
    outcome = spawn(1, trace_and_train, flags(settings | COMPILE | {OUT: tmp_path / "run"}))
    assert outcome.status == 0 and "warning: A block doesn't compile as one graph" in outcome.output, outcome.output
    assert_same_curve(metrics(tmp_path / "run"), train(settings, tmp_path / "eager"))


COMPILED_ELSEWHERE = {"llama", "qwen3", "qwen3_moe", "mixtral", "gpt_oss", "gemma2", "glm4_moe"}


@pytest.mark.e2e
@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in COMPILED_ELSEWHERE])
def test_every_fast_family_compiles_whole(family, settings, tmp_path):
    settings = settings | {"model.model_path": save_tiny_model(tmp_path / "source", family), "train.max_steps": 2}
    outcome = spawn(1, trace_and_train, flags(settings | COMPILE | {OUT: tmp_path / "run"}))
    assert outcome.status == 0 and "Compiled, and" in outcome.output and "warning:" not in outcome.output, (
        outcome.output
    )
    assert_same_curve(metrics(tmp_path / "run"), train(settings, tmp_path / "eager"))


@pytest.mark.e2e
def test_weights_that_stay_in_fp32_break_no_graph(settings, tmp_path):
    settings = settings | RECOMPUTE | {"model.model_path": save_fp32_model(tmp_path / "m"), "train.precision": "bf16"}
    outcome = spawn(2, trace_and_train, flags(settings | COMPILE | {OUT: tmp_path / "run"}))
    assert outcome.status == 0 and "Compiled, and" in outcome.output, outcome.output
    assert "warning:" not in outcome.output
    assert_same_curve(metrics(tmp_path / "run"), train(settings, tmp_path / "eager", 2), rtol=2e-2, names=["loss"])


@pytest.mark.e2e
@pytest.mark.parametrize(
    "changes",
    [{"train.router_bias_rate": 0.01} | SELECTIVE, LORA_ON_EXPERTS | RECOMPUTE],
    ids=["biases", "lora"],
)
def test_shared_out_experts_with_dummy_batches_and_evaluation(changes, settings, tmp_path):
    settings = settings | changes | {"model.model_path": save_tiny_model(tmp_path / "source", "glm4_moe")}
    settings |= {"train.global_batch_size": 3, "data.eval_fraction": 0.1, "train.eval_steps": 2}
    outcome = spawn(
        2, trace_and_train, flags(settings | COMPILE | EXPERT_PARALLEL | {OUT: tmp_path / "run"}), timeout=600
    )
    assert outcome.status == 0 and "Compiled, and" in outcome.output, outcome.output
    assert "one graph" not in outcome.output and "WON'T CONVERT" not in outcome.output, outcome.output
    lines, eager = metrics(tmp_path / "run"), train(settings, tmp_path / "eager")
    assert_same_curve(lines, eager, 1e-5, ("loss", "grad_norm", "expert_load_max"))
    assert lines[-1]["eval_loss"] == pytest.approx(eager[-1]["eval_loss"], rel=1e-5)


def train_blocks_that_change_their_input(argv):
    layer = transformers.models.qwen3.modeling_qwen3.Qwen3DecoderLayer
    forward = layer.forward
    layer.forward = lambda self, hidden_states, **others: forward(self, hidden_states.add_(0), **others)
    trace_and_train(argv)


@pytest.mark.e2e
def test_a_model_that_cannot_be_checked_trains_eagerly(settings, tmp_path):
    outcome = spawn(1, train_blocks_that_change_their_input, flags(settings | COMPILE | {OUT: tmp_path / "run"}))
    assert outcome.status == 0 and "can't be checked" in outcome.output, outcome.output
    assert_same_curve(metrics(tmp_path / "run"), train(settings, tmp_path / "eager"))


def compile_badly_on_one_rank(argv, fault):
    def change(graph):
        activations = [node for node in graph.graph.nodes if node.target is torch.nn.functional.silu]
        if os.environ["RANK"] == "0" or not activations:
            return
        if fault == "crash":
            raise OSError("no C++ compiler")
        node = activations[0]
        node.target, node.kwargs, node.args = silu_without_gradient, {}, node.args[:1]
        graph.recompile()

    trace_only(change)
    train_text.main(argv)


def silu_without_gradient(x):
    return torch.nn.functional.silu(x).detach() + 0 * x


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("fault", "changes", "words"),
    [
        ("crash", ULYSSES, "it fails"),
        ("crash", EXPERT_PARALLEL, "it fails"),
        ("gradient", {}, "other results"),
    ],
)
def test_a_bad_compiler_on_one_rank_leaves_all_eager(fault, changes, words, settings, tmp_path):
    if changes is EXPERT_PARALLEL:
        settings = settings | {"model.model_path": save_tiny_model(tmp_path / "source", "qwen3_moe")}
    argv = flags(settings | changes | COMPILE | {OUT: tmp_path / "run"})
    outcome = spawn(2, compile_badly_on_one_rank, argv, fault)
    assert outcome.status == 0 and "warning: torch.compile is not used" in outcome.output, outcome.output
    assert words in outcome.output
    assert_same_curve(metrics(tmp_path / "run"), train(settings, tmp_path / "eager"))


@pytest.mark.e2e
def test_a_compiled_lora_policy_still_serves_as_its_own_reference(settings, tmp_path):
    """In an evaluation, only the active adapter tells the two graphs apart."""
    settings = settings | PAIRS | {"model.lora.enable": True, "data.eval_path": PAIRS["data.train_path"]}
    compiled = train(settings | COMPILE, tmp_path / "run", task="dpo", timeout=600)
    eager = train(settings, tmp_path / "eager", task="dpo")
    assert_same_curve(compiled, eager)
    assert compiled[-1]["eval_margin"] == pytest.approx(eager[-1]["eval_margin"], rel=1e-3) != 0


def compile_with_other_choices(argv, share):
    """Has the compiled routers swap two experts for a share of the tokens, as rounding would for a few."""

    def other_topk(scores, k, dim):
        is_changed = (torch.arange(len(scores)) % 32 < 32 * share)[:, None]
        return torch.topk(torch.where(is_changed, scores.roll(1, -1), scores), k, dim=dim)

    def change(graph):
        for node in graph.graph.nodes:
            if node.target is torch.topk:
                node.target = other_topk
        graph.recompile()

    trace_only(change)
    train_text.main(argv)


@pytest.mark.e2e
@pytest.mark.parametrize(("share", "words"), [(1 / 16, "Compiled, and checked"), (1 / 2, "other results")])
def test_the_check_passes_over_a_few_tokens_that_go_to_other_experts(share, words, settings, tmp_path):
    settings = settings | {"model.model_path": save_tiny_model(tmp_path / "source", "qwen3_moe"), "train.max_steps": 1}
    outcome = spawn(1, compile_with_other_choices, flags(settings | COMPILE | {OUT: tmp_path / "run"}), share)
    assert outcome.status == 0 and words in outcome.output, outcome.output


def compile_only_the_reference(argv):
    def change(graph):
        if torch.is_grad_enabled():
            raise OSError("no space for the policy's kernels")

    trace_only(change)
    train_dpo.main(argv)


@pytest.mark.e2e
@pytest.mark.parametrize("is_bitwise", [True, False])
def test_a_compiled_reference_hides_no_failure_of_the_policy(is_bitwise, settings, tmp_path):
    argv = flags(settings | PAIRS | COMPILE | {"train.bitwise": is_bitwise, OUT: tmp_path})
    outcome = spawn(1, compile_only_the_reference, argv)
    assert outcome.output.count("Compiled, and checked") == 1, outcome.output
    if is_bitwise:
        outcome.assert_refused("torch.compile can't be used")
    else:
        assert outcome.status == 0 and "torch.compile is not used" in outcome.output, outcome.output


def check_without_tolerance(argv):
    compiler._tolerance = lambda model: 0.0
    torch.compile = lambda function, compile_=torch.compile, **_: compile_(function, backend="eager", dynamic=True)
    train_text.main(argv)


@pytest.mark.e2e
def test_the_checks_two_sides_round_alike_in_bf16(settings, tmp_path):
    """The graph runs eager kernels, so any difference is the check's own."""
    changes = {"train.precision": "bf16", "train.max_steps": 1, OUT: tmp_path}
    outcome = spawn(1, check_without_tolerance, flags(settings | COMPILE | changes))
    assert outcome.status == 0 and "Compiled, and checked" in outcome.output, outcome.output


def test_the_check_of_the_head_takes_less_memory_than_training(monkeypatch):
    """`isotrain plan` counts 8 bytes for each logit of a chunk, and a compiled softmax takes 4."""
    rows, vocabulary = 2048, 1003
    monkeypatch.setitem(compiler._TOKENS, "cpu", compiler._TOKENS["cuda"])
    policy = torch.nn.Linear(1, 1)
    policy.lm = SimpleNamespace(config=transformers.LlamaConfig(vocab_size=vocabulary))
    vars(policy).update(path=ForwardPath(), transform=Transform(), chunk_targets=rows, aligns_head=True)
    vars(policy).update(device=torch.device("cpu"), dtype=torch.bfloat16, shares_prompts=True)

    def score(logits, targets, *settings):  # it holds only its results, as the compiled one does
        scored = Scored(torch.empty(len(logits)), torch.empty_like(logits), None)
        for row in range(0, len(logits), 8):
            piece = slice(row, row + 8)
            scored.logprobs[piece], scored.gradient[piece], _ = score_logits(logits[piece], targets[piece], *settings)
        return scored

    with Meter([]) as meter:
        assert compiler._check_score(policy, score) is None
    assert meter.peak < 5 * rows * vocabulary
