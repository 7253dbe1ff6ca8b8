"""A run's folder on a cluster: a dead node's lock, a folder that goes away, and URLs in its place."""

import os
import shutil
import signal
import socket
import threading
import time

import pytest

from isotrain.checkpoint.edges import run as lock
from isotrain.checkpoint.store import list_checkpoints
from isotrain.common.errors import UserError
from isotrain.tasks import cli, train_text
from support import column, e2e, flags, metrics
from support.ranks import Job, attempt, spawn

OUT = "train.checkpoint.output_dir"
ENDLESS = {"train.max_steps": 10**6, "train.optimizer.lr_decay_style": "constant", "train.checkpoint.save_steps": 2}


def with_quick_locks(argv):
    lock.WAIT_SECONDS, lock.HEARTBEAT_SECONDS, lock.STALE_SECONDS = 0.1, 0.02, 1.0
    train_text.main(argv)


def start_endless(settings, folder, ranks):
    job = Job(ranks, (__file__, "with_quick_locks"), flags(settings | ENDLESS | {OUT: folder}))
    job.wait_for(lambda: list_checkpoints(folder / "checkpoints"))
    return job


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("ranks", [1, e2e(2)])
def test_a_frozen_job_loses_its_lock_and_changes_nothing_when_it_wakes(ranks, settings, tmp_path):
    settings = settings | {"train.checkpoint.save_steps": 2}
    frozen = start_endless(settings, tmp_path, ranks)
    try:
        restart = flags(settings | ENDLESS | {OUT: tmp_path, "train.time_limit_minutes": 1e-9})
        spawn(1, with_quick_locks, restart).assert_refused("Another job is running", frozen.processes[0].pid)
        for process in frozen.processes:
            os.kill(process.pid, signal.SIGSTOP)
        outcome = spawn(1, with_quick_locks, restart)
        assert outcome.status == 0 and "gone silent" in outcome.output and "Resuming" in outcome.output, outcome.output
    except BaseException:
        frozen.kill()
        raise
    before = contents(tmp_path)
    for process in frozen.processes:
        os.kill(process.pid, signal.SIGCONT)
    frozen.wait(60).assert_refused("Another job has taken", tmp_path)
    assert contents(tmp_path).items() >= before.items()
    steps = column(metrics(tmp_path), "step")
    assert steps == list(range(1, len(steps) + 1)) and max(list_checkpoints(tmp_path / "checkpoints")) == steps[-1]


def remove(folder):
    shutil.rmtree(folder.rename(folder.with_name("removed")), ignore_errors=True)


def empty(folder):
    """Does what `rm -r folder/*` does, which leaves the lock."""
    (folder.parent / "removed").mkdir()
    for path in list(folder.glob("[!.]*")):
        path.rename(folder.parent / "removed" / path.name)


@pytest.mark.parametrize(("change", "ranks"), [(remove, 2), e2e(empty, 1)])
def test_a_folder_that_goes_away_stops_the_run(change, ranks, settings, tmp_path):
    job = start_endless(settings, tmp_path / "run", ranks)
    change(tmp_path / "run")
    job.wait(60).assert_refused("was removed or moved", tmp_path / "run")


def test_a_live_job_on_a_node_that_this_ones_locks_do_not_reach_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.2)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(lock.fcntl, "flock", lambda file, operation: None)  # as with Lustre's localflock
    monkeypatch.setattr(socket, "gethostname", lambda: "first")
    first = lock.FolderLock(tmp_path)
    monkeypatch.setattr(lock, "WAIT_SECONDS", 0)
    monkeypatch.setattr(
        socket, "gethostname", lambda: "first" if threading.current_thread().name == "lock" else "second"
    )
    with pytest.raises(UserError, match="on first"):
        lock.FolderLock(tmp_path)
    assert not first.is_taken_over()
    first.close()


def test_a_job_that_was_killed_on_this_node_holds_nothing_up(settings, tmp_path):
    start_endless(settings, tmp_path, 1).kill()
    assert (tmp_path / ".lock").read_bytes()
    began = time.monotonic()
    lock.FolderLock(tmp_path).close()
    assert time.monotonic() - began < lock.WAIT_SECONDS


@pytest.mark.parametrize(
    ("key", "url"),
    [
        (OUT, "s3://bucket/run"),
        ("train.checkpoint.load_path", "https://user:hunter2@127.0.0.1:1/run?sig=hunter2"),
    ],
)
def test_a_url_is_no_folder_for_a_run(key, url, settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = attempt(settings | {OUT: "run", key: url})
    outcome.assert_refused(key, "not a URL")
    assert "hunter2" not in outcome.output and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "words",
    [
        ["export", "run", "gs://bucket/model"],
        ["export", "gs://bucket/run", "model"],
        ["plot", "run", "--output", "gs://bucket/curves.png"],
        ["compare", "gs://bucket/run", "run"],
    ],
)
def test_a_url_is_no_folder_for_a_tool(words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.main(words) == 2
    assert "not a URL" in capsys.readouterr().err and not list(tmp_path.iterdir())
