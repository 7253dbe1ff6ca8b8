"""A loop of one's own, from `start`, `train_step` and `forward_backward`."""

import copy
import itertools

import pytest
import torch

from isotrain.configs import Config, load_config
from isotrain.data import TextEncoder
from isotrain.parallel import build_mesh, shard, start_world
from isotrain.training import forward_backward, language_model, set_up, start, train_step
from support import FSDP, ROOT, SAMPLE, assert_same_curve, column, e2e, flags, metrics, timeless, write_jsonl
from support.models import differing_files, load_plain
from support.ranks import Job, run_pooled, train
from support.reference import LR, loss_sum, streamed_rows, token_rows

EXAMPLE = ROOT / "docs" / "examples" / "own_loop.py"
OUT = "train.checkpoint.output_dir"


@pytest.mark.parametrize(("ranks", "changes"), [(1, {}), e2e(3, {"train.bitwise": True})])
def test_the_example_skips_a_spike_and_logs_each_blocks_norm_as_plain_torch_would(
    ranks, changes, tiny, settings, tmp_path
):
    assert len(EXAMPLE.read_text().splitlines()) < 60
    rows = [{"input_ids": row["input_ids"] * 2} for row in token_rows(32, longest=30)]
    rows[24:28] = [{"input_ids": [7, 9]}] * 4  # so few targets, all alike, give step 7 a large gradient
    settings = (
        settings | changes | {"data.train_path": write_jsonl(tmp_path / "rows.jsonl", rows), "data.packing": False}
    )
    settings |= {"data.shuffle": False, "train.max_steps": 8, "train.optimizer.lr_decay_style": "constant"}
    outcome = Job(ranks, (str(EXAMPLE), "main"), flags(settings | {OUT: tmp_path / "run"})).wait()
    assert outcome.status == 0, outcome.output

    model, expected = load_plain(tiny).train(), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, betas=(0.9, 0.95), weight_decay=0)
    for number, step in enumerate(streamed_rows(settings, 8), 1):
        sums, counts = zip(*(loss_sum(model, document) for row in step for document in row), strict=True)
        (loss := sum(sums) / sum(counts)).backward()
        line = {"loss": loss.item(), "spike": number == 7}
        for index, block in enumerate(model.model.layers):
            line[f"grad_norm/block_{index}"] = torch.cat([x.grad.flatten() for x in block.parameters()]).norm().item()
        expected.append(line | {"grad_norm": torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()})
        if number != 7:
            optimizer.step()
        optimizer.zero_grad()
    assert column(metrics(tmp_path / "run"), "spike") == column(expected, "spike")
    assert_same_curve(metrics(tmp_path / "run"), expected, names=expected[0].keys() - {"spike"})


@pytest.fixture(scope="module")
def settings(settings):
    return settings | {"train.micro_batch_size": 2}


def take_step(model, training, step, how):
    if not how or how.endswith(" it"):
        return train_step(model, training.optimizer, training.objective, step)
    if how == "retries a failed pass":
        with pytest.raises(ZeroDivisionError):
            train_step(model, training.optimizer, lambda *_: 1 / 0, step)
    for _ in range(2 if how == "makes two passes" else 1):
        update = forward_backward(model, training.optimizer, language_model, step, *step.data.updates)
    if how == "has its own optimizer":
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        training.optimizer.zero_grad()
    elif how != "makes no update":
        with torch.no_grad():
            model.logprobs(step.data.updates[0][0])
        training.optimizer.clip_and_step(step.lr, update)
    return [] if how == "loses its update" else [update]


def own_loop(argv, third_step):
    with start_world() as world:
        config = load_config(Config, argv)
        loaded = copy.deepcopy(config)
        mesh = build_mesh(config.train.accelerator, world)
        job = set_up(config, mesh, TextEncoder)
        shard(job.model, job.model.blocks, mesh, config.train, job.model.outer_layers)
        with start(job, language_model) as training:
            for step in itertools.chain(itertools.islice(training.steps(), 1), training.steps()):
                how = third_step if step.number == 3 else None
                if how == "breaks before it":
                    break
                if how == "fails before it":
                    raise ValueError("A fault of the script's.")
                updates = take_step(
                    job.model, training, step, third_step if third_step == "looks at the model" else how
                )
                if how == "fails within it":
                    raise ValueError("A fault of the script's.")
                if how == "breaks within it":
                    break
                if how != "doesn't end it":
                    training.end_step(step, updates)
            if third_step == "looks at the model":
                with torch.no_grad():
                    job.model.logprobs(step.data.updates[0][0])
        assert config == loaded


def run(settings, folder, third_step=None, ranks=1):
    changes = {OUT: folder, "train.checkpoint.save_steps": 9}
    return run_pooled(ranks, (__file__, "own_loop"), flags(settings | changes), third_step)


def saved(folder):
    return [path.name for path in folder.glob("checkpoints/global_step_*")]


@pytest.mark.parametrize(
    ("third_step", "words"),
    [
        ("doesn't end it", "end_step"),
        ("breaks within it", "end_step"),
        ("has its own optimizer", "optimizer.type"),
        ("makes two passes", "once an update"),
        ("retries a failed pass", "zero_grad"),
        ("makes no update", "clip_and_step"),
        ("loses its update", "a step's updates"),
    ],
)
def test_a_loop_that_would_lose_track_of_its_weights_is_refused(third_step, words, settings, tmp_path):
    run(settings, tmp_path, third_step).assert_refused(words)
    assert saved(tmp_path) == (["global_step_2"] if third_step == "retries a failed pass" else [])
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(("third_step", "expected"), [("fails before it", ["global_step_2"]), ("fails within it", [])])
def test_a_fault_saves_the_last_step_only_while_the_weights_are_still_its(third_step, expected, settings, tmp_path):
    assert "A fault of the script's" in run(settings, tmp_path, third_step).output and saved(tmp_path) == expected


def test_a_loop_that_breaks_between_steps_ends_as_a_shorter_run_does(settings, tmp_path):
    settings = settings | {"train.optimizer.lr_decay_style": "constant"}
    settings["data.eval_path"] = write_jsonl(tmp_path / "held.jsonl", token_rows(3, seed=1))
    outcome = run(settings, tmp_path / "run", "breaks before it")
    assert outcome.status == 0 and saved(tmp_path / "run") == ["global_step_2"], outcome.output
    assert timeless(metrics(tmp_path / "run")) == timeless(train(settings | {"train.max_steps": 2}, tmp_path / "short"))
    assert not set(differing_files(tmp_path / "run/model", tmp_path / "short/model")) - {"README.md"}


@pytest.mark.parametrize("ranks", [1, 2])
def test_forward_passes_of_the_scripts_own_change_nothing(ranks, settings, tmp_path):
    settings = settings | {
        "train.precision": "bf16",
        "train.max_steps": 2,
        "train.checkpoint.export_dtype": "fp32",
        FSDP + "reshard_after_forward": False,
    }
    outcome = run(settings, tmp_path / "run", "looks at the model", ranks)
    assert outcome.status == 0, outcome.output
    assert timeless(metrics(tmp_path / "run")) == timeless(train(settings, tmp_path / "plain", ranks))
    assert not differing_files(tmp_path / "run/model", tmp_path / "plain/model")


def test_the_config_stays_as_it_was_loaded_in_a_new_a_resumed_and_a_finished_run(settings, tmp_path):
    settings = settings | {"data.train_path": SAMPLE / "train.jsonl", "data.max_seq_len": 128}
    for changes in [{"data.chat_template": "chatml", "train.time_limit_minutes": 1e-9}, {}, {"train.max_steps": 2}]:
        outcome = run(settings | {"data.chat_template": "auto"} | changes, tmp_path)
        assert outcome.status == 0, outcome.output
    assert len(metrics(tmp_path)) == 4
