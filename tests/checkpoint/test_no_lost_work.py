"""A run saves first and deletes last, and one that has diverged or has learned nothing says so."""

import errno
import json
import os
import shutil
import signal
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from isotrain.checkpoint.edges import files
from isotrain.checkpoint.store import list_checkpoints
from isotrain.tasks import cli, train_text
from isotrain.training import DataLoader
from isotrain.training.edges import monitor
from support import SAMPLE, column, e2e, flags, metrics, timeless, write_jsonl
from support.models import differing_files, files_of
from support.ranks import Job, attempt, spawn, train
from support.reference import base_settings, token_rows
from support.rl import function, rl_settings, save_policy
from support.steps import around_each_step

OUT, LOAD = "train.checkpoint.output_dir", "train.checkpoint.load_path"
SAVE, KEEP = "train.checkpoint.save_steps", "train.checkpoint.keep_last"


def saved(run):
    return list(list_checkpoints(run / "checkpoints"))


@pytest.fixture(scope="module")
def chats():
    settings = {"model.config_path": SAMPLE, "data.max_seq_len": 128}
    return base_settings(None, SAMPLE / "train.jsonl") | settings | {"train.optimizer.lr_decay_style": "constant"}


@pytest.mark.parametrize(("save_steps", "ranks"), [(5, 1), e2e(0, 2)])
def test_a_diverged_run_fails_and_keeps_its_good_checkpoint(save_steps, ranks, chats, tmp_path, capsys):
    run = tmp_path / "run"
    settings = chats | {"train.optimizer.lr": 3, "train.optimizer.lr_warmup_steps": 60, "train.max_steps": 30}
    settings |= {SAVE: save_steps, OUT: run} | ({KEEP: 1} if save_steps else {})
    outcome = attempt(settings, ranks)
    outcome.assert_refused("has diverged")
    assert not (run / "model").exists() and saved(run)[-1] == 30
    attempt(settings).assert_refused("has diverged")
    assert cli.main(["export", str(run), str(tmp_path / "last")]) == 2 and "diverged" in capsys.readouterr().err
    if save_steps:
        good, _ = saved(run)
        lines = metrics(run)
        assert f"good checkpoint is {run}/checkpoints/global_step_{good}." in outcome.output
        assert lines[good]["loss"] < min(column(lines, "loss")) + 2


def with_a_spike(argv, steps):
    """Spoils the model after one step, and mends it after another."""
    numbers = iter(range(100))

    @contextmanager
    def spoil(model, *_):
        with torch.no_grad():
            model.lm.model.norm.weight.mul_({steps[0]: -8, steps[1]: -1 / 8}.get(next(numbers), 1))
        yield

    around_each_step(spoil)
    train_text.main(argv)


def test_a_spike_that_recovers_is_no_divergence(chats, tmp_path):
    settings = chats | {"train.max_steps": 14, SAVE: 2, KEEP: 1, OUT: tmp_path}
    outcome = spawn(1, with_a_spike, flags(settings), (6, 9))
    losses = column(metrics(tmp_path), "loss")
    assert outcome.status == 0 and min(losses[6:9]) > 2 * losses[0] and saved(tmp_path) == [14], outcome.output


@pytest.mark.parametrize("how", ["an anneal", "in one run"])
def test_harder_data_is_no_divergence(how, chats, tmp_path):
    easy = write_jsonl(tmp_path / "easy.jsonl", [{"input_ids": [5] * 128}] * 80)
    hard = write_jsonl(tmp_path / "hard.jsonl", token_rows(60))
    settings = chats | {"data.train_path": easy, "train.optimizer.lr": 2e-2, SAVE: 99}
    if how == "an anneal":
        first = train(settings, tmp_path / "easy")
        settings |= {LOAD: tmp_path / "easy/checkpoints/global_step_20", "train.checkpoint.reset_data": True}
        lines = first + train(settings | {"data.train_path": hard}, tmp_path / "run")
    else:
        lines = train(settings | {"data.train_path": [easy, hard], "data.shuffle": False}, tmp_path / "run")
    assert min(column(lines, "loss")) < 0.1 and lines[-1]["loss"] > 6 and (tmp_path / "run/model").exists()


def test_rl_with_no_reward_fails(tmp_path):
    settings = rl_settings(save_policy(tmp_path / "policy"), tmp_path) | {"rl.rewards": function("blind")}
    attempt(settings | {"rl.beta": 0.1, OUT: tmp_path / "run"}, task="rl").assert_refused("learned nothing", "None")
    assert not (tmp_path / "run/model").exists()


def test_a_finished_run_with_a_lower_limit_changes_nothing_and_a_users_files_are_never_deleted(settings, tmp_path):
    settings = settings | {SAVE: 2, KEEP: 1, OUT: tmp_path, "train.max_steps": 2}
    train(settings, tmp_path)
    own = {"model/README.md": b"My card", "model/q4/model.gguf": b"GGUF", "checkpoints/global_step_2/notes": b"Good"}
    for name, content in own.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    before = files_of(tmp_path)
    outcome = attempt(settings | {"train.max_steps": 1}, 2)
    assert outcome.status == 0 and "is finished" in outcome.output and files_of(tmp_path) == before

    train(settings | {"train.max_steps": 3}, tmp_path)
    assert set(own.values()) < set(files_of(tmp_path).values()) and saved(tmp_path) == [3]
    assert [path.name for path in tmp_path.glob("checkpoints/global_step_2.kept-*/*")] == ["notes"]


def with_a_fault_in_evaluation(argv, fault):
    objective = train_text.language_model

    def failing(model, batch):
        if not torch.is_grad_enabled() and fault == "slow":
            print("Evaluating.", flush=True)
            time.sleep(0.2)
        elif not torch.is_grad_enabled() and fault in ("everywhere", f"on rank {os.environ['RANK']}"):
            raise torch.OutOfMemoryError
        return objective(model, batch)

    train_text.language_model = failing
    train_text.main(argv)


@pytest.fixture(scope="module")
def evaluated(settings, tmp_path_factory):
    held = write_jsonl(tmp_path_factory.mktemp("held") / "held.jsonl", token_rows(60, seed=1))
    return settings | {
        "data.eval_path": held,
        "train.bitwise": True,
        "train.checkpoint.keep_best": "eval_loss",
        SAVE: 4,
    }


@pytest.fixture(scope="module")
def unbroken(evaluated, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(evaluated, folder)
    return folder


def assert_resumes_to(unbroken, settings, run):
    assert timeless(train(settings, run)) == timeless(metrics(unbroken))
    assert not differing_files(unbroken / "model", run / "model")


def test_the_last_step_is_saved_before_its_evaluation(evaluated, unbroken, tmp_path):
    outcome = spawn(2, with_a_fault_in_evaluation, flags(evaluated | {OUT: tmp_path}), "on rank 0")
    assert "Out of device memory" in outcome.output and saved(tmp_path) == [4] and len(metrics(tmp_path)) == 4
    assert_resumes_to(unbroken, evaluated, tmp_path)


@pytest.mark.e2e
def test_an_error_on_a_later_rank_alone_ends_the_job(evaluated, tmp_path):
    argv = flags(evaluated | {"train.eval_steps": 3, OUT: tmp_path})
    assert "Out of device memory" in spawn(2, with_a_fault_in_evaluation, argv, "on rank 1", timeout=60).output


def test_an_error_on_every_rank_saves_a_step_that_was_not_due(evaluated, tmp_path):
    settings = evaluated | {"train.eval_steps": 3, OUT: tmp_path}
    assert spawn(2, with_a_fault_in_evaluation, flags(settings), "everywhere").status and saved(tmp_path) == [3]
    assert ["eval_loss" in line for line in train(settings, tmp_path)] == [False, False, True, True]


@pytest.mark.parametrize("ranks", [1, e2e(2)])
def test_a_signal_cuts_an_evaluation_short(ranks, evaluated, unbroken, tmp_path):
    job = Job(ranks, (__file__, "with_a_fault_in_evaluation"), flags(evaluated | {OUT: tmp_path}), "slow")
    job.wait_for(lambda: "Evaluating." in job.output)
    assert saved(tmp_path) == [4]
    for process in job.processes:
        os.kill(process.pid, signal.SIGTERM)
    outcome = job.wait()
    assert outcome.status == 0 and "Stopped at step 4" in outcome.output and outcome.output.count("Evaluating.") <= 8
    assert_resumes_to(unbroken, evaluated, tmp_path)


REWARDS = """
import os
def score(completion_ids, trainer_state):
    if trainer_state.global_step == 3 and os.path.exists(os.path.dirname(__file__) + "/down"):
        raise ConnectionError
    return [BONUS + sum(token < 256 for token in ids) / len(ids) for ids in completion_ids]
"""


@pytest.fixture
def rl(tmp_path):
    (tmp_path / "mine.py").write_text(REWARDS + "BONUS = 100")
    settings = rl_settings(save_policy(tmp_path / "policy"), tmp_path) | {"rl.rewards": f"{tmp_path}/mine.py:score"}
    settings |= {"data.eval_path": settings["data.train_path"], "train.eval_steps": 1, "train.optimizer.lr": 1e-2}
    settings |= {"rl.num_generations": 32, "rl.max_completion_length": 2, "train.optimizer.lr_decay_style": "constant"}
    return settings | {"train.checkpoint.keep_best": "eval_reward", OUT: tmp_path / "run"}


def test_a_reward_that_fails_in_the_last_evaluation_costs_nothing(rl, tmp_path):
    train(rl, tmp_path / "unbroken", task="rl")
    assert json.loads((tmp_path / "unbroken/run.json").read_text())["best"]["step"] == 3
    (tmp_path / "down").touch()
    attempt(rl, task="rl").assert_refused("ConnectionError")
    (tmp_path / "down").unlink()
    assert timeless(train(rl, tmp_path / "run", task="rl")) == timeless(metrics(tmp_path / "unbroken"))
    assert not differing_files(tmp_path / "unbroken/model", tmp_path / "run/model")
    assert len({(tmp_path / run / "completions.jsonl").read_bytes() for run in ("run", "unbroken")}) == 1


def test_scores_are_compared_only_when_they_measure_the_same_thing(rl, tmp_path):
    train(rl | {"train.time_limit_minutes": 1e-9}, tmp_path / "run", task="rl")
    (tmp_path / "mine.py").write_text(REWARDS + "BONUS = 0")
    lines = train(rl | {LOAD: tmp_path / "run/checkpoints/global_step_1"}, tmp_path / "run", task="rl")
    best = json.loads((tmp_path / "run/run.json").read_text())["best"]
    assert lines[0]["eval_reward"] > 100 and (best["step"], best["value"]) == (3, lines[-1]["eval_reward"])


def with_no_last_step(argv):
    class Unmarked(DataLoader):
        def steps(self, state):
            for step in super().steps(state):
                yield replace(step, is_last=False)

    start = train_text.start
    train_text.start = lambda job, objective: start(job, objective, Unmarked(job.config, job.corpus, [job.model]))
    train_text.main(argv)


@pytest.mark.parametrize("save_steps", [99, e2e(1)])
def test_a_source_that_ends_unannounced_gets_its_last_checkpoint_and_evaluation(save_steps, settings, tmp_path):
    settings = settings | {"train.max_steps": None, "data.eval_path": settings["data.train_path"], SAVE: save_steps}
    expected = train(settings, tmp_path / "marked")
    outcome = spawn(1, with_no_last_step, flags(settings | {OUT: tmp_path / "run"}))
    assert outcome.status == 0 and timeless(metrics(tmp_path / "run")) == timeless(expected), outcome.output
    assert saved(tmp_path / "run")[-1] == len(expected)


def with_a_full_disk_for_the_log(argv, steps, dies_after):
    """A write takes a part of the line, and the next one fails, as on a real disk."""

    class Full:
        def __init__(self, *arguments, **options):
            self.file, self.has_failed = open(*arguments, **options), False  # noqa: SIM115

        def __getattr__(self, name):
            return getattr(self.file, name)

        def write(self, content):
            if self.has_failed:
                self.has_failed = False
                raise OSError(errno.ENOSPC, "No space left on device")
            step = json.loads(content.splitlines()[-1])["step"]
            if step == dies_after:
                deadline = time.monotonic() + 60
                while not saved(Path(self.file.name).parent) and time.monotonic() < deadline:
                    time.sleep(0.01)
                os._exit(9)
            self.has_failed = step in steps
            return self.file.write(content[:20] if self.has_failed else content)

    monitor.open = Full
    train_text.main(argv)


@pytest.fixture(scope="module")
def whole_log(settings, tmp_path_factory):
    return timeless(train(settings, tmp_path_factory.mktemp("whole")))


@pytest.mark.parametrize(("steps", "dies_after"), [([2], None), ([1, 2], 3), ([3, 4], None)])
def test_a_failed_log_costs_no_training_and_no_line(steps, dies_after, settings, whole_log, tmp_path):
    settings = settings | {SAVE: 2, OUT: tmp_path / "run"}
    outcome = spawn(1, with_a_full_disk_for_the_log, flags(settings), steps, dies_after)
    assert (outcome.status == 0) == (steps == [2]) and "No space left" in outcome.output, outcome.output
    assert saved(tmp_path / "run") == ([2] if dies_after else [2, 4])
    assert column(metrics(tmp_path / "run"), "step") == [x for x in range(1, 5) if steps == [2] or x < steps[0]]
    assert timeless(train(settings, tmp_path / "run")) == whole_log


@pytest.mark.e2e
def test_after_a_roll_back_wandb_gets_every_step(settings, tmp_path):
    from checkpoint.test_resume import wandb_steps

    settings = settings | {"train.wandb.enable": True, SAVE: 2, KEEP: 99, "train.optimizer.lr_decay_style": "constant"}
    train(settings | {"train.max_steps": 8}, tmp_path)
    shutil.rmtree(tmp_path / "wandb")
    back = {LOAD: tmp_path / "checkpoints/global_step_4", "train.checkpoint.overwrite": True, "train.max_steps": 6}
    train(settings | back, tmp_path)
    train(settings | {"train.max_steps": 10}, tmp_path)
    assert [step for _, step, _ in wandb_steps(tmp_path)] == list(range(5, 11))


def with_a_busy_folder(argv):
    rmtree, failures = shutil.rmtree, iter(range(2))

    def busy(path, ignore_errors=False, **options):
        if not ignore_errors and "global_step" in str(path) and next(failures, None) is not None:
            raise OSError(errno.EBUSY, "Device or resource busy")
        rmtree(path, ignore_errors, **options)

    files.shutil.rmtree = busy
    train_text.main(argv)


def test_pruning_that_fails_is_done_later(settings, tmp_path):
    outcome = spawn(1, with_a_busy_folder, flags(settings | {SAVE: 1, KEEP: 1, "train.max_steps": 6, OUT: tmp_path}))
    assert outcome.status == 0 and "resource busy" in outcome.output, outcome.output
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["global_step_6"]


def test_the_steps_to_keep_are_saved_and_export_falls_back_as_a_resume_does(settings, tmp_path, capsys):
    train(settings | {SAVE: 500, KEEP: 1, "train.checkpoint.keep_every": 2, "train.max_steps": 5}, tmp_path / "run")
    assert saved(tmp_path / "run") == [2, 4, 5]
    (tmp_path / "run/checkpoints/global_step_5/rank-00000.safetensors").write_bytes(b"damaged")
    assert cli.main(["export", str(tmp_path / "run"), str(tmp_path / "model")]) == 0
    output = capsys.readouterr().err
    assert "global_step_5 is damaged" in output and "Exported step 4" in output
