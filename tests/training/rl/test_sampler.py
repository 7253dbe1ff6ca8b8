"""Sampling against transformers' `generate`, and against the probabilities that it should follow."""

import contextlib
import itertools
import re
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from isotrain.configs import RLConfig, load_config
from isotrain.modeling.edges.hf_config import load_hf_config
from isotrain.modeling.model import ForwardPath, Model
from isotrain.tasks import train_rl
from isotrain.training.optimizer import Optimizer
from isotrain.training.rl import sampler
from isotrain.training.rl.rollout import Rollout, Token
from isotrain.training.rl.sampler import Sampler, draw
from support import column, e2e, flags, metrics, quick_only
from support.in_process import wrap
from support.models import FAMILIES, HYBRID_FAMILIES, SLOW_FAMILIES, load_plain
from support.ranks import train
from support.rl import (
    GROUP,
    LIMIT,
    RATE_0,
    STOPS,
    attempt_with,
    completions,
    function,
    make_prompts,
    save_policy,
    train_with,
)

# These cover oneDNN, windows, soft caps, sinks, and models that bring their own cache or their own logits.
QUICK_FAMILIES = ["qwen2", "gemma2", "gpt_oss", "lfm2", "bloom", "mamba2", "hyperclovax"]


@pytest.mark.parametrize("family", quick_only(QUICK_FAMILIES, among=[*FAMILIES, *HYBRID_FAMILIES, *SLOW_FAMILIES]))
def test_greedy_rollouts_equal_generate(family, rl, tmp_path):
    wide = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "initializer_range": 0.1}  # for oneDNN
    policy = save_policy(tmp_path / "policy", family, **(wide if family == "qwen2" else {}))
    changes = {
        "model.model_path": policy,
        "train.global_batch_size": 4,
        "train.max_steps": 1,
        "train.gradient_checkpointing.enable": True,
    }
    changes |= {"rl.temperature": 0, "rl.num_generations": 2, "rl.beta": 0.1}  # with a KL, no group is skipped
    (line,) = train(rl | changes | RATE_0, tmp_path / "run", task="rl")
    model, tokenizer = load_plain(policy).eval(), AutoTokenizer.from_pretrained(policy)
    for row, rollout in zip(make_prompts(4), completions(tmp_path / "run")[1::2], strict=True):
        ids = torch.tensor([tokenizer.encode(row["prompt"])])
        output = model.generate(ids, max_new_tokens=LIMIT, do_sample=False, repetition_penalty=1.0, pad_token_id=1)
        assert rollout["ids"] == output[0, ids.shape[1] :].tolist()
    assert 0 < line["logprob_gap"] < 1e-5 or line["logprob_gap"] == line["kl"] == 0


@torch.no_grad()
def test_a_cache_that_gives_other_results_is_not_used(tmp_path, monkeypatch, caplog):
    model = wrap(load_plain(save_policy(tmp_path, "bamba")))
    model.use(ForwardPath(packs=False))
    assert sampler.choose_cache(model)([]).argument and "rereads" not in caplog.text
    arguments_of = sampler._arguments_of
    monkeypatch.setattr(sampler, "_arguments_of", lambda model: set(arguments_of(model)) - {"position_ids"})
    open_cache = sampler.choose_cache(model)
    assert open_cache([]).argument is None and "rereads the whole text" in caplog.text
    assert sampler._find_fault(model, open_cache) is None


@pytest.mark.parametrize(
    ("family", "kind", "words"), [("qwen3", sampler.SlotCache, "one at a time"), ("lfm2", sampler.OwnCaches, "rereads")]
)
@pytest.mark.parametrize("fault", ["one text", "nan", "error", "memory"])
def test_a_faulty_cache_is_found_and_lack_of_memory_is_no_verdict(
    fault, family, kind, words, tmp_path, monkeypatch, caplog
):
    feed = kind.feed

    def faulty(self, rollouts):
        states = feed(self, rollouts)
        if fault == "memory":
            raise torch.OutOfMemoryError
        if fault == "error":
            raise KeyError("no such layer")
        if fault == "nan" and len(rollouts[1].tokens) == 1:
            states[1, 0] = torch.nan
        if fault == "one text":  # which is half of the states, and so passes a median over all
            states[1] *= 2
        return states

    model = wrap(load_plain(save_policy(tmp_path, family)).bfloat16())
    model.use(ForwardPath(packs=kind is sampler.SlotCache))
    with torch.no_grad():
        assert sampler.choose_cache(model).func is kind and "isotrain" not in caplog.text
        monkeypatch.setattr(kind, "feed", faulty)
        if fault == "memory":
            with pytest.raises(torch.OutOfMemoryError):
                sampler.choose_cache(model)
        else:
            assert sampler.choose_cache(model).func is sampler.OwnCaches and not model.path.packs
            assert words in caplog.text


def with_a_wrong_batched_cache(argv):
    decode = sampler.SlotCache._decode
    with mock.patch.object(sampler.SlotCache, "_decode", lambda *arguments: decode(*arguments).flip(0)):
        train_rl.main(argv)


@pytest.mark.e2e
def test_sampling_is_right_without_the_batched_cache(rl, tmp_path):
    output = train_with(with_a_wrong_batched_cache, rl | {"train.max_steps": 2}, tmp_path, ranks=2)
    assert "sampled one at a time" in output
    assert max(column(metrics(tmp_path), "logprob_gap")) < 1e-5


def with_a_policy_that_diverges(argv):
    step = Optimizer.clip_and_step

    def diverge(self, *arguments, **options):
        step(self, *arguments, **options)
        self.parameters[-1].detach().fill_(torch.nan)

    with mock.patch.object(Optimizer, "clip_and_step", diverge):
        train_rl.main(argv)


@pytest.mark.e2e
def test_a_policy_that_samples_from_nan_stops_the_run_though_no_group_has_an_advantage(rl, tmp_path):
    attempt_with(with_a_policy_that_diverges, rl | {"train.max_steps": 6}, tmp_path).assert_refused("not finite")


def test_draws_follow_the_probabilities_and_hardly_ever_the_rounding():
    torch.manual_seed(0)
    probabilities = torch.tensor([0.3, 0, 0.05, 0.15, 0, 0.1, 0.25, 0.02, 0.08, 0.01, 0.04]).expand(20_000, -1)
    shares = draw(probabilities, [np.random.default_rng(0)] * 20_000).bincount(minlength=11) / 20_000
    assert torch.all((shares - probabilities[0]).abs() <= 4 * (probabilities[0] / 20_000).sqrt())

    logits = torch.randn(300, 20_000)
    first, second = (
        draw(x.softmax(-1), list(map(np.random.default_rng, range(300))))
        for x in (logits, logits + 1e-4 * torch.randn_like(logits))
    )
    assert first.tolist() == second.tolist()


def count_tokens(argv):
    run = Model.run

    def counted(model, ids, *arguments, **options):
        kind = type(options.get("layout")).__name__
        print(f"ran {kind} {ids.numel()}\n" * (kind in ("SlotCache", "Segments")), end="", flush=True)
        return run(model, ids, *arguments, **options)

    # The check at start-up has tokens of its own.
    with mock.patch.object(Model, "run", counted), mock.patch.object(sampler, "_find_fault", return_value=None):
        train_rl.main(argv)


def test_no_token_is_computed_that_is_not_needed(policy, rl, tmp_path):
    changes = {"rl.rewards": [function("uneven"), function("first_is_even")], "train.max_steps": 1}
    output = train_with(count_tokens, rl | changes, tmp_path)
    ran = [line.split()[1:] for line in output.splitlines() if line.startswith("ran ")]
    sampled, updated = (sum(int(count) for name, count in ran if name == kind) for kind in ("SlotCache", "Segments"))
    prompts = [len(AutoTokenizer.from_pretrained(policy).encode(row["prompt"])) for row in make_prompts(3)]
    rollouts = completions(tmp_path)
    assert sampled == sum(prompts) + sum(len(x["ids"]) - 1 for x in rollouts)
    useful = [[len(x["ids"]) for x in rollouts[at * GROUP :][:GROUP] if x["advantage"]] for at in range(3)]
    assert useful[0] and not useful[1]
    assert updated == sum(prompt + sum(lengths) for prompt, lengths in zip(prompts, useful, strict=True) if lengths)

    (line,) = metrics(tmp_path)
    assert all(not set(x["ids"][:-1]) & set(STOPS) for x in rollouts)
    assert line["cut_share"] == pytest.approx(np.mean([x["ids"][-1] not in STOPS for x in rollouts]))
    assert line["target_tokens"] == sum(len(x["ids"]) for x in rollouts) == line["tokens"] - sum(prompts)


def test_equal_prompts_get_different_completions(rl, tmp_path):
    (path := tmp_path / "same.jsonl").write_text('{"prompt": "the"}\n' * 8)
    changes = {"data.train_path": path, "train.global_batch_size": 4, "train.optimizer.lr": 0, "data.max_seq_len": 8}
    train(rl | changes, tmp_path / "run", 2, task="rl")
    rollouts = column(completions(tmp_path / "run"), "ids")
    long = [tuple(ids) for ids in rollouts if len(ids) > 2]
    assert len(rollouts) == 8 * GROUP and len(set(long)) == len(long) > 20
    assert max(map(len, rollouts)) == 8 - len(AutoTokenizer.from_pretrained(rl["model.model_path"]).encode("the"))


@pytest.mark.parametrize(("lora", "ranks"), [(False, 1), (True, 2), e2e(False, 2)])
def test_in_bf16_sampling_keeps_up_with_the_updates(lora, ranks, rl, tmp_path):
    changes = {"train.precision": "bf16", "model.lora.enable": lora, "train.optimizer.lr": 2e-2}
    changes |= {"train.accelerator.fsdp_config.offload": lora, "train.max_steps": 2, "rl.max_completion_length": 5}
    assert max(column(train(rl | changes, tmp_path, ranks, task="rl"), "logprob_gap")) < 0.03


def sample_with(model, slots, tokens_at_once, monkeypatch):
    """Samples groups of several sizes for up to three turns. Returns them, and the size of each decoding pass."""
    monkeypatch.setitem(sampler.TOKENS_AT_ONCE, "cpu", tokens_at_once)
    config = load_config(RLConfig, flags(model | {"rl.sampling_batch_size": slots, "rl.num_generations": 2}))
    policy = wrap(load_plain(config.model.model_path).eval())
    policy.use(ForwardPath())
    engine = Sampler(config, load_hf_config(config.model), policy, policy.mesh, set(STOPS))
    sizes, decode = [], sampler.SlotCache._decode

    def watched(self, q, *more):
        assert self.positions.max() < config.data.max_seq_len  # beyond which a model may have no positions
        sizes.append(len(q))
        return decode(self, q, *more)

    monkeypatch.setattr(sampler.SlotCache, "_decode", watched)

    def respond(rollouts):
        continuing = [x for x in rollouts if x.room > 3 and x.calls < x.seed % 3]
        for rollout in continuing:
            rollout.calls += 1
            rollout.tokens += [Token(7), Token(8 + rollout.seed)]
        return continuing

    rng, seeds, groups = np.random.default_rng(0), itertools.count(), []
    for number in range(14):
        prompt = rng.integers(1, 400, size=1 + number % 9)
        groups.append([Rollout(prompt, 40 - len(prompt), next(seeds)) for _ in range(1 + number % 2)])
    engine.sample(groups, respond)
    monkeypatch.undo()
    return list(itertools.chain(*groups)), sizes


@pytest.mark.parametrize(("family", "others"), [("qwen3", [(2, 5), (64, 16)]), ("gemma2", [(6, 16)])])
def test_refilled_slots_and_late_reads_give_the_samples_of_plain_decoding(family, others, rl, tmp_path, monkeypatch):
    settings = rl | {"model.model_path": save_policy(tmp_path, family), "data.max_seq_len": 40}
    rollouts, sizes = sample_with(settings, 6, 1, monkeypatch)
    model = load_plain(tmp_path).eval()
    for rollout in rollouts:  # each alone, with no cache
        generator = np.random.default_rng(rollout.seed)
        logprobs = model(torch.tensor([rollout.after(0)])).logits[0, len(rollout.prompt) - 1 :].log_softmax(-1).detach()
        for token, row in zip(rollout.tokens, logprobs, strict=False):
            if token.logprob is not None:
                assert token.id == draw(row.exp()[None], [generator]).item()
                assert token.logprob == pytest.approx(row[token.id].item(), abs=1e-4)
    assert {x.calls for x in rollouts} == {0, 1, 2} and {bool(x.room) for x in rollouts} == {True, False}
    assert max(sizes) == 6 and np.mean(sizes[: len(sizes) // 2]) > 4.5

    for slots, tokens_at_once in others:
        assert [x.ids for x in sample_with(settings, slots, tokens_at_once, monkeypatch)[0]] == [
            x.ids for x in rollouts
        ]


def print_addresses(argv, keeps):
    gathered = Sampler.gathered

    @contextlib.contextmanager
    def watched(self):
        self.keeps_weights &= keeps
        with gathered(self):
            print(f"addresses {hash(tuple(x.data_ptr() for x in self.model.parameters()))}\n", end="", flush=True)
            yield
        print(f"held {not any(x.is_meta for x in self.model.parameters())}\n", end="", flush=True)

    with mock.patch.object(Sampler, "gathered", watched):
        train_rl.main(argv)


@pytest.mark.parametrize("keeps", [True, e2e(False)])
def test_the_samplers_weights_stay_at_their_addresses_and_follow_the_updates(keeps, rl, tmp_path):
    changes = {"train.optimizer.lr": 1e-2, "train.max_steps": 2, "rl.max_completion_length": 3}
    output = train_with(print_addresses, rl | changes, tmp_path, keeps, ranks=2)
    addresses = re.findall(r"addresses (-?\d+)", output)
    assert len(addresses) == 4 and (len(set(addresses)) == 2 or not keeps), output
    assert set(re.findall(r"held\s(True|False)", output)) == {str(keeps)}
    assert max(column(metrics(tmp_path), "logprob_gap")) < 1e-5
