import json
import os
import resource
import shutil
import signal
import time
import zlib
from pathlib import Path
from unittest import mock

import pytest
from safetensors.torch import load_file

from isotrain.checkpoint.edges import files
from isotrain.tasks import cli, train_text
from support import FSDP, ROOT, assert_same_curve, column, e2e, flags, metrics, timeless, write_jsonl
from support.models import edit_json, load_plain, logits_of, save_tiny_model
from support.ranks import attempt, spawn, start, train
from support.reference import base_settings, token_rows

OUT, LOAD = "train.checkpoint.output_dir", "train.checkpoint.load_path"


@pytest.fixture(scope="module")
def recipe(tiny, tmp_path_factory):
    """With shuffling, packing, mixing, warm-up and an epoch's end in the way."""
    folder = tmp_path_factory.mktemp("data")
    paths = [write_jsonl(folder / f"{count}.jsonl", token_rows(count, seed=count)) for count in (30, 9)]
    return base_settings(tiny, paths) | {
        "data.weights": [2, 1],
        "train.num_train_epochs": 2,
        "train.optimizer.lr_warmup_steps": 3,
        "train.enable_full_determinism": True,
        "train.checkpoint.save_steps": 1,
        "train.checkpoint.keep_last": 100,
    }


@pytest.fixture(scope="module")
def unbroken(recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert len(train(recipe, folder, 2)) >= 6
    return folder


def crashed_after(step, unbroken, folder):
    """The folder as a crash leaves it: metrics that run ahead of the last checkpoint, and a half-written line."""
    shutil.copytree(unbroken, folder, ignore=shutil.ignore_patterns("model"), dirs_exist_ok=True)
    for later in range(step + 1, 100):
        shutil.rmtree(checkpoint(folder, later), ignore_errors=True)
    (folder / "run.json").write_text((folder / "run.json").read_text().replace('"finished": true', '"finished": false'))
    (folder / "metrics.jsonl").write_bytes((folder / "metrics.jsonl").read_bytes()[:-20])
    return folder


def checkpoint(folder, step):
    return folder / "checkpoints" / f"global_step_{step}"


def kept(folder):
    return sorted(int(path.name.rpartition("_")[2]) for path in (folder / "checkpoints").iterdir())


def weights(folder):
    return (folder / "model" / "model.safetensors").read_bytes()


@pytest.mark.parametrize("length", [{"train.max_steps": 2}, e2e({})], ids=["two steps", "two epochs"])
def test_stopping_at_every_step_changes_no_bit_even_with_dropout(length, recipe, tmp_path):
    recipe = recipe | length | {"model.model_config.attention_dropout": 0.2}
    lines = train(recipe, tmp_path / "whole", 2)
    for step in range(1, len(lines) + 1):
        assert len(train(recipe | {"train.time_limit_minutes": 1e-9}, tmp_path / "pieces", 2)) == step
    assert timeless(metrics(tmp_path / "pieces")) == timeless(lines)
    assert weights(tmp_path / "pieces") == weights(tmp_path / "whole")


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (1, {}),
        e2e(3, {FSDP + "fsdp_mode": "ddp"}),
        e2e(4, {"train.accelerator.dp_replicate_size": 2, "train.accelerator.ulysses_size": 2}),
    ],
)
def test_resuming_on_another_layout_and_back(ranks, changes, recipe, unbroken, tmp_path):
    crashed_after(2, unbroken, tmp_path)
    assert len(train(recipe | changes | {"train.time_limit_minutes": 1e-9}, tmp_path, ranks)) == 3
    recipe = recipe | {"train.checkpoint.save_steps": 0}
    lines = train(recipe, tmp_path, 2)
    assert_same_curve(lines, metrics(unbroken))
    assert_same_curve(lines, metrics(unbroken), rtol=0, names=("step", "epoch", "lr", "tokens", "target_tokens"))


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGES = {
    "a flipped bit": lambda folder: flip(folder / "rank-00001.safetensors"),
    "a short file": lambda folder: os.truncate(folder / "rank-00000.safetensors", 9000),
    "a missing file": lambda folder: (folder / "rank-00001.safetensors").unlink(),
    "the state": lambda folder: flip(folder / "state.json"),
    "the checksums": lambda folder: flip(folder / "checksums.json"),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_every_kind_of_damage_is_noticed(damage, unbroken, tmp_path, capsys):
    damaged = shutil.copytree(checkpoint(unbroken, 4), checkpoint(tmp_path, 4))
    DAMAGES[damage](damaged)
    assert cli.main(["export", str(damaged), str(tmp_path / "model")]) == 2
    assert "global_step_4 is damaged" in capsys.readouterr().err


def test_damage_falls_back_visibly_and_deletes_nothing(recipe, unbroken, tmp_path):
    flip(checkpoint(crashed_after(4, unbroken, tmp_path), 4) / "rank-00001.safetensors")
    checkpoint(tmp_path, 99).mkdir()
    outcome = attempt(recipe | {OUT: tmp_path}, 2)
    assert "global_step_4 is damaged" in outcome.output and f"Resuming from {checkpoint(tmp_path, 3)}" in outcome.output
    assert timeless(metrics(tmp_path)) == timeless(metrics(unbroken)) and weights(tmp_path) == weights(unbroken)
    assert len(list(tmp_path.glob("checkpoints/damaged-*/global_step_4"))) == 1


def test_when_every_checkpoint_is_damaged_nothing_restarts_silently(recipe, unbroken, tmp_path):
    flip(checkpoint(crashed_after(1, unbroken, tmp_path), 1) / "rank-00000.safetensors")
    attempt(recipe | {OUT: tmp_path}).assert_refused("Every checkpoint")
    attempt(recipe | {OUT: tmp_path / "new", LOAD: checkpoint(tmp_path, 1)}).assert_refused("is damaged")


def test_changes_are_refused_or_applied_visibly(recipe, unbroken, tmp_path):
    folder = crashed_after(3, unbroken, tmp_path / "run")
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    recipe, explicit = recipe | {OUT: folder}, {LOAD: checkpoint(folder, 3)}
    lr, seed = {"train.optimizer.lr": 1e-4}, {"train.seed": 1}
    attempt(recipe | lr, 2).assert_refused("train.optimizer.lr: 0.002 -> 0.0001", "--train.checkpoint.load_path")
    attempt(recipe | {"model.model_path": save_tiny_model(tmp_path / "other", seed=1)}).assert_refused("the model")
    attempt(recipe | explicit | seed).assert_refused("train.seed: 42 -> 1", "reset_data")
    attempt(recipe | explicit | {"data.train_path": recipe["data.train_path"][::-1]}).assert_refused("the files")
    attempt(recipe | explicit | {"train.optimizer.type": "muon"}).assert_refused("isotrain export")
    attempt(recipe | explicit | {"model.model_config.num_hidden_layers": 3}).assert_refused("another model")
    attempt(recipe | {LOAD: checkpoint(folder, 1)}).assert_refused("would replace")
    attempt(recipe | {LOAD: folder, OUT: tmp_path / "new"}).assert_refused("Did you mean", "global_step_3")
    assert before == {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    attempt(recipe | explicit | {OUT: tmp_path / "short", "train.max_steps": 2}).assert_refused("nothing to train")
    outcome = attempt(recipe | explicit | lr | {"train.time_limit_minutes": 1e-9})
    assert "train.optimizer.lr: 0.002 -> 0.0001" in outcome.output
    assert metrics(folder)[3]["loss"] == pytest.approx(metrics(unbroken)[3]["loss"], rel=1e-5)
    assert metrics(folder)[3]["lr"] == pytest.approx(1e-4)


def test_annealing_on_new_data_survives_a_requeue(recipe, unbroken, tokens, tmp_path):
    anneal = recipe | {"data.train_path": tokens, "data.weights": None, "train.num_train_epochs": 1}
    anneal |= {LOAD: checkpoint(unbroken, 4), "train.checkpoint.reset_data": True}
    anneal["train.checkpoint.save_steps"] = 99
    lines = train(anneal, tmp_path / "whole")
    assert lines[0]["step"] == 5 and sum(column(lines, "samples")) == 60
    train(anneal | {"train.time_limit_minutes": 1e-9}, tmp_path / "pieces")
    assert timeless(train(anneal, tmp_path / "pieces")) == timeless(lines)


def test_annealing_on_data_that_gives_nothing_ends(recipe, unbroken, tmp_path):
    empty = write_jsonl(tmp_path / "empty.jsonl", [{"input_ids": [5]}] * 9)
    changes = {"data.train_path": empty, "data.weights": None, "train.num_train_epochs": None, "train.max_steps": 9}
    changes |= {LOAD: unbroken / "checkpoints" / "global_step_2", "train.checkpoint.reset_data": True}
    attempt(recipe | changes | {OUT: tmp_path / "run"}, 2, timeout=60).assert_refused("nothing to learn")


def test_chats_may_join_the_evaluation_but_lora_keeps_its_base(settings, tmp_path):
    lora = settings | {"model.lora.enable": True, "train.checkpoint.save_steps": 9, "train.max_steps": 1}
    train(lora, tmp_path / "run")
    chats = write_jsonl(tmp_path / "chats.jsonl", [{"question": "a", "answer": "b"}])
    lines = train(lora | {"data.eval_path": chats, "train.max_steps": 2}, tmp_path / "run")
    assert "eval_loss" in lines[1]
    changes = {"model.model_path": save_tiny_model(tmp_path / "other", seed=1), OUT: tmp_path / "next"}
    changes |= {LOAD: tmp_path / "run" / "checkpoints" / "global_step_1"}
    attempt(lora | changes).assert_refused("can't be resumed", "the model")


def test_moved_data_and_a_moved_model_resume(recipe, unbroken, tmp_path):
    moved = {
        "data.train_path": [shutil.copy(path, tmp_path) for path in recipe["data.train_path"]],
        "model.model_path": shutil.copytree(recipe["model.model_path"], tmp_path / "moved"),
    }
    expected = metrics(unbroken)
    assert_same_curve(train(recipe | moved, crashed_after(len(expected) - 1, unbroken, tmp_path / "run")), expected)


def test_a_finished_run_says_so_and_can_be_extended_or_overwritten(settings, tmp_path):
    settings = settings | {OUT: tmp_path, "train.checkpoint.save_steps": 9, "train.checkpoint.keep_last": 1}
    settings["train.max_steps"] = 2
    first = train(settings, tmp_path)
    outcome = attempt({}, 2, recipe=[str(tmp_path / "config.yaml")])
    assert outcome.status == 0 and "is finished" in outcome.output and metrics(tmp_path) == first
    longer = train(settings | {"train.max_steps": 4, "train.checkpoint.keep_every": 3}, tmp_path)
    assert longer[:2] == first and column(longer, "step") == [1, 2, 3, 4] and kept(tmp_path) == [3, 4]

    overwrite = settings | {"train.checkpoint.overwrite": True}
    attempt(overwrite | {"model.model_path": tmp_path / "model"}).assert_refused("its own source")
    attempt(overwrite | {"dpo.ref_model_path": tmp_path / "model"}, task="dpo").assert_refused("its own source")
    shallower = {LOAD: checkpoint(tmp_path, 4), OUT: tmp_path / "other", "model.model_config.num_hidden_layers": 1}
    attempt(settings | shallower).assert_refused("no place for", "layers.1")
    stopped = attempt(overwrite | {"train.time_limit_minutes": 1e-9})
    assert "without train.checkpoint.overwrite" in stopped.output and timeless(metrics(tmp_path)) == timeless(first[:1])


def test_a_run_that_crashed_before_its_first_checkpoint_starts_again(recipe, unbroken, tmp_path):
    partial = crashed_after(0, unbroken, tmp_path) / "checkpoints" / ".global_step_2.partial"
    write_jsonl(partial / "state.json", [1])
    outcome = attempt(recipe | {OUT: tmp_path, "train.time_limit_minutes": 1e-9})
    assert outcome.status == 0 and "stopped before its first checkpoint" in outcome.output, outcome.output
    assert_same_curve(metrics(tmp_path), metrics(unbroken)[:1])
    assert kept(tmp_path) == [1] and not partial.exists()


def test_a_used_folder_without_checkpoints_is_protected(settings, tmp_path):
    settings = settings | {"train.max_steps": 1}
    train(settings, tmp_path / "run")
    assert not (tmp_path / "run" / "checkpoints").exists()
    attempt(settings | {OUT: tmp_path / "run", "train.seed": 1}).assert_refused("another recipe", "overwrite")
    attempt(settings | {OUT: tmp_path / "run", "train.max_steps": 9}).assert_refused("no checkpoint")
    write_jsonl(tmp_path / "foreign" / "model" / "file", [1])
    attempt(settings | {OUT: tmp_path / "foreign"}).assert_refused("already holds model")


@pytest.mark.parametrize(
    ("number", "ranks"),
    [(signal.SIGTERM, [1]), e2e(signal.SIGINT, [1, 0]), e2e(signal.SIGUSR1, [0]), e2e(signal.SIGHUP, [1, 0])],
)
def test_a_signal_saves_and_stops_all(number, ranks, settings, tmp_path):
    settings = settings | {OUT: tmp_path, "train.max_steps": 10**6, "train.checkpoint.save_steps": 10**5}
    job = start(settings, 2)
    job.wait_for(lambda: "step 2 " in job.output)
    for rank in ranks:  # a scheduler's signals don't arrive all at once
        time.sleep(0.5 * ranks.index(rank))
        os.kill(job.processes[rank].pid, number)
    outcome = job.wait()
    assert outcome.status == (len(ranks) < 2) and f"for {number.name}" in outcome.output
    assert kept(tmp_path) == [len(metrics(tmp_path))] and not (tmp_path / "model").exists()


def with_small_files(argv):
    if os.environ["RANK"] == "1":
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    train_text.main(argv)


@pytest.mark.parametrize("in_background", [True, e2e(False)])
def test_a_failed_write_is_an_error_that_leaves_the_last_good_checkpoint(in_background, recipe, unbroken, tmp_path):
    crashed_after(1, unbroken, tmp_path)
    changes = {OUT: tmp_path, "train.checkpoint.keep_last": 1, "train.checkpoint.save_async": in_background}
    spawn(2, with_small_files, flags(recipe | changes)).assert_refused("Could not write", "global_step_2", "too large")
    assert kept(tmp_path) == [1]
    lines = train(recipe | {"train.time_limit_minutes": 1e-9}, tmp_path, 2)
    assert timeless(lines) == timeless(metrics(unbroken)[:2])


def with_bad_steps(argv, bad):
    objective, calls = train_text.language_model, iter(range(1, 100))

    def spoiled(model, batch):
        result = objective(model, batch)
        if next(calls) in bad and os.environ["RANK"] == "1":
            result.loss = result.loss * float("nan")
        return result

    train_text.language_model = spoiled
    train_text.main(argv)


def test_a_bad_gradient_is_skipped_and_several_in_a_row_stop_the_run(recipe, tmp_path):
    argv = flags(recipe | {OUT: tmp_path, "train.micro_batch_size": 2, "train.checkpoint.keep_last": 2})
    outcome = spawn(2, with_bad_steps, argv, [2, 4, 5, 6])
    outcome.assert_refused("not finite in 3 step(s)", "train.optimizer.lr")
    assert "Step 2 was skipped" in outcome.output
    assert [line["step"] for line in metrics(tmp_path) if line.get("skipped") and line["grad_norm"] is None] == [
        2,
        4,
        5,
        6,
    ]
    assert kept(tmp_path) == [1, 3]
    saved = load_file(checkpoint(tmp_path, 3) / "rank-00000.safetensors") | load_file(
        checkpoint(tmp_path, 3) / "rank-00001.safetensors"
    )
    assert all(tensor.isfinite().all() for tensor in saved.values())
    assert saved["optimizer.model.norm.weight.step"] == 2


def wandb_steps(folder):
    """Read the offline runs' own logs, which are records in LevelDB's framing."""
    from wandb.proto.wandb_internal_pb2 import Record

    steps = []
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        content, at, record = path.read_bytes(), 7, b""
        while at + 7 <= len(content):
            length, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
            record, at = record + content[at + 7 : at + 7 + length], at + 7 + length
            at += -at % 32768 if -at % 32768 < 7 else 0
            if kind in (1, 4):
                parsed, record = Record.FromString(record), b""
                values = {x.key or x.nested_key[0]: json.loads(x.value_json) for x in parsed.history.item}
                steps += [(path.name, values["_step"], values["train/loss"])] if values else []
    return steps


def test_tensorboard_and_wandb_go_on_with_no_step_twice(settings, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = settings | {
        "train.tensorboard.enable": True,
        "train.wandb.enable": True,
        "train.checkpoint.save_steps": 2,
    }
    settings |= {"train.optimizer.lr_decay_style": "constant"}
    train(settings, tmp_path)
    shutil.rmtree(checkpoint(tmp_path, 4))
    lines = train(settings | {"train.max_steps": 6}, tmp_path)
    events = EventAccumulator(str(tmp_path / "runs")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [1, 2, 3, 4, 5, 6]
    (mean,) = events.Scalars("train/train_loss")
    assert mean.value == pytest.approx(sum(column(lines, "loss")) / 6)
    names, steps, losses = zip(*wandb_steps(tmp_path), strict=True)
    assert len(set(names)) == 1 and list(steps) == [1, 2, 3, 4, 5, 6]
    assert list(losses) == pytest.approx(column(lines, "loss"), rel=1e-5)


def test_export_from_a_checkpoint_equals_the_runs_own_and_reads_each_header_once(unbroken, tmp_path, capsys):
    with mock.patch.object(files, "read_header", wraps=files.read_header) as read_header:
        assert cli.main(["export", str(unbroken), str(tmp_path / "model")]) == 0
    assert read_header.call_count == 2
    assert {x.name: x.read_bytes() for x in (tmp_path / "model").iterdir()} == {
        x.name: x.read_bytes() for x in (unbroken / "model").iterdir()
    }
    assert cli.main(["export", str(checkpoint(unbroken, 1)), str(tmp_path / "model")]) == 2
    assert "already exists" in capsys.readouterr().err


def test_a_checkpoint_is_safetensors_and_json(unbroken):
    suffixes = {path.suffix for path in checkpoint(unbroken, 1).rglob("*") if path.is_file()}
    assert suffixes == {".safetensors", ".json"}


def test_a_checkpoint_of_format_2_resumes(tmp_path, monkeypatch):
    """This fixture is frozen too. It mixes by tokens, has a frozen weight, and borrows format 1's source."""
    fixture = Path(__file__).parent / "format_2"
    shutil.copytree(fixture, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(ROOT)
    lines = train({"train.time_limit_minutes": None}, tmp_path, 3, recipe=[str(fixture / "config.yaml")])
    expected = [json.loads(line) for line in (fixture / "expected.jsonl").read_text().splitlines()]
    assert lines[:3] == metrics(fixture)
    assert_same_curve(lines[:4], expected[:4], names=("lr",))  # its rows now come in another order
    assert lines[-1]["total_tokens"] == pytest.approx(expected[-1]["total_tokens"], rel=0.1)
    assert lines[-1]["loss"] == pytest.approx(expected[-1]["loss"], rel=0.03)
    assert sum(column(lines, "tokens/notes")) == pytest.approx(sum(column(expected, "tokens/notes")), rel=0.15)
    assert cli.main(["export", str(checkpoint(fixture, 3)), str(tmp_path / "exported")]) == 0
    assert logits_of(load_plain(tmp_path / "exported")).isfinite().all()


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    """The fixture is frozen: it stands for what users have stored, so it is never written again."""
    fixture = Path(__file__).parent / "format_1"
    shutil.copytree(fixture, tmp_path, dirs_exist_ok=True)
    paths = {"model.config_path": fixture / "source", "data.train_path": fixture / "source" / "train.jsonl"}
    lines = train(paths, tmp_path, recipe=[str(fixture / "config.yaml")])
    expected = [json.loads(line) for line in (fixture / "expected.jsonl").read_text().splitlines()]
    assert lines[:3] == metrics(fixture)
    assert_same_curve(lines[:4], expected[:4], names=("loss", "grad_norm", "tokens", "epoch"))  # to the epoch's end
    assert_same_curve(lines, expected, names=("lr",))
    assert cli.main(["export", str(checkpoint(fixture, 3)), str(tmp_path / "exported")]) == 0
    assert logits_of(load_plain(tmp_path / "exported")).isfinite().all()


def test_an_earlier_releases_checkpoint_with_another_rope_gives_a_warning(tmp_path):
    fixture, rope = Path(__file__).parent / "format_1", {"rope_scaling.rope_type": "linear", "rope_scaling.factor": 2.0}
    shutil.copytree(fixture, tmp_path, dirs_exist_ok=True)
    stored = json.loads((checkpoint(tmp_path, 3) / "state.json").read_text())
    content = json.dumps(stored | {"recipe": stored["recipe"] | {"model.model_config": rope}}).encode()
    (checkpoint(tmp_path, 3) / "state.json").write_bytes(content)
    listed = {"state.json": {"bytes": len(content), "crc32": zlib.crc32(content)}}
    edit_json(checkpoint(tmp_path, 3) / "checksums.json", **listed)

    settings = {"model.config_path": fixture / "source", "data.train_path": fixture / "source" / "train.jsonl"}
    settings |= {f"model.model_config.{name}": value for name, value in rope.items()}
    settings |= {OUT: tmp_path, "train.time_limit_minutes": 1e-9}
    for warns in (True, False):
        outcome = attempt(settings, recipe=[str(fixture / "config.yaml")])
        assert outcome.status == 0 and ("trained with the rope" in outcome.output) == warns, outcome.output
