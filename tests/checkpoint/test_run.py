"""`Run` inside a process that lives on: its lock, its thread, and what it compares and restores."""

import errno
import fcntl
import json
import os
import threading
from contextlib import closing

import pytest
import torch
import torch.distributed as dist

from isotrain.checkpoint import Run
from isotrain.configs import Config, UserError, load_config
from isotrain.configs.schema import ModelConfig
from isotrain.modeling.edges.hf_config import load_hf_config
from isotrain.parallel.world import World
from support import flags
from support.in_process import wrap
from support.models import load_plain, save_tiny_model
from support.ranks import attempt, train
from support.reference import open_corpus


@pytest.fixture
def open_run(settings, tmp_path, monkeypatch):
    def open_run(**changes):
        recipe = settings | {"train.checkpoint.output_dir": tmp_path / "run"} | changes
        return Run(load_config(Config, flags(recipe)), World(0, 1, torch.device("cpu")))

    monkeypatch.setattr("isotrain.checkpoint.edges.run.WAIT_SECONDS", 0)
    monkeypatch.setattr("isotrain.checkpoint.edges.run.HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield open_run
    dist.destroy_process_group()


def is_locked(folder):
    """Tries the lock as earlier releases take it."""
    with open(folder / ".lock", "a") as stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def test_closing_finishes_the_save_and_frees_the_thread_and_the_folder(open_run):
    threads = set(threading.enumerate())
    run = open_run()
    run.saver.save(1, {"weight": torch.ones(3)}, {})
    assert is_locked(run.folder)
    run.close()
    run.close()
    assert (run.folder / "checkpoints" / "global_step_1").exists()
    assert not is_locked(run.folder) and set(threading.enumerate()) <= threads


def test_a_run_that_is_refused_leaves_the_folder_unlocked(open_run, tmp_path):
    with pytest.raises(UserError, match="is not a checkpoint") as refusal:
        open_run(**{"train.checkpoint.load_path": tmp_path})
    assert refusal.traceback and not is_locked(tmp_path / "run")  # the traceback keeps the Run alive


def test_a_job_of_an_earlier_release_keeps_a_run_out(open_run, tmp_path):
    (tmp_path / "run").mkdir()
    with open(tmp_path / "run" / ".lock", "a") as stream:
        fcntl.flock(stream, fcntl.LOCK_EX)
        with pytest.raises(UserError, match="Another job is running"):
            open_run()


@pytest.mark.parametrize("content", ["", "process 7 on gpu-3\n12\n"], ids=["ended", "killed"])
def test_the_lock_that_an_earlier_release_left_keeps_nobody_out(content, open_run, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / ".lock").write_text(content)
    open_run().close()


def test_a_file_system_that_cannot_flock_still_keeps_a_live_job_out(open_run, monkeypatch):
    def flock(descriptor, operation):
        raise OSError(errno.ENOLCK, "No locks here")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr("isotrain.checkpoint.edges.run.HEARTBEAT_SECONDS", 0.2)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # a busy disk would delay so quick a heartbeat
    with closing(open_run()) as run:
        with pytest.raises(UserError, match=f"Another job is running.*process {os.getpid()}"):
            open_run()
        run.check_folder()
    open_run().close()


def test_a_job_stops_even_if_the_one_that_took_its_folder_has_ended(open_run):
    with closing(open_run()) as run:
        (run.folder / ".lock").unlink()
        with closing(open_run()) as other:
            with pytest.raises(UserError, match="Another job has taken"):
                run.check_folder()
            other.check_folder()
        with pytest.raises(UserError, match="Another job has taken"):
            run.update_record(finished=True)


def test_a_changed_teacher_is_refused(open_run, settings, tiny, tmp_path):
    _, corpus = open_corpus(settings)
    teacher = ModelConfig(model_path=str(tiny))
    with closing(open_run()) as run:
        run.check(corpus, teacher)
        lm = load_plain(tiny)
        run.begin(wrap(lm), load_hf_config(teacher), corpus)
        run.save(lm, {}, [], is_last=True)
    other = ModelConfig(model_path=str(save_tiny_model(tmp_path / "other", seed=1)))
    with closing(open_run()) as run:
        run.check(corpus, teacher)
        with pytest.raises(UserError, match="Changed: the reference model or teacher"):
            run.check(corpus, other)


def test_a_scalar_parameter_that_the_first_release_stored_is_restored(open_run, tiny):
    lm = load_plain(tiny)
    lm.gain = torch.nn.Parameter(torch.tensor(3.0))
    state = {"step": 1, "ticks": 0, "skipped": 0, "counts": {}}
    recipe = {"train.checkpoint.load_path": "auto"}
    stored = json.dumps({"format_version": 1, "recipe": recipe, "fingerprints": {}, "state": state})
    with closing(open_run()) as run:
        run.saver.save(
            1, {f"model.{name}": x.detach() for name, x in lm.named_parameters()}, {"state.json": stored.encode()}
        )
    lm.gain = torch.nn.Parameter(torch.zeros(1))
    with closing(open_run()) as run:
        run.restore(lm, {})
    assert lm.gain.tolist() == [3.0]


def test_a_model_with_fewer_layers_is_refused_even_if_the_optimizer_has_no_state(settings, tmp_path):
    settings = settings | {"train.optimizer.type": "torch.optim:SGD", "train.checkpoint.save_steps": 4}
    train(settings | {"train.max_steps": 1}, tmp_path / "run")
    changes = {"train.checkpoint.load_path": tmp_path / "run/checkpoints/global_step_1", "train.max_steps": 5}
    changes |= {"train.checkpoint.output_dir": tmp_path / "next", "model.model_config.num_hidden_layers": 1}
    attempt(settings | changes).assert_refused("no place for", "layers.1")
