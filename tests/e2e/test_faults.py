"""Runs that are killed: at random moments, and a whole node at a time."""

import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from isotrain.checkpoint.format import list_checkpoints
from support import ROOT, assert_same_curve, flags, metrics
from support.bits import bits_of, differing
from support.ranks import attempt, command, start, train

pytestmark = pytest.mark.e2e


def newest(folder):
    return max(list_checkpoints(folder / "checkpoints"), default=0)


def steps_logged(folder):
    path = folder / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def long_enough_for(kills):
    return {"train.max_steps": 5 * kills, "train.optimizer.lr": 2e-4, "train.optimizer.lr_warmup_steps": 5}


@pytest.mark.parametrize("kills", [6, 50])
def test_sigkill_at_random_moments_ends_on_the_unbroken_curve(kills, settings, tmp_path):
    settings = settings | long_enough_for(kills)
    unbroken = train(settings, tmp_path / "unbroken")
    killed = train_through_kills(kills, settings, tmp_path / "killed", most_ranks=3)
    assert_same_curve(killed, unbroken, names=("step", "loss", "grad_norm", "lr", "tokens"))


@pytest.mark.parametrize("kills", [6, 200])
def test_with_bitwise_it_ends_on_the_unbroken_bytes(kills, settings, tmp_path):
    settings = settings | long_enough_for(kills)
    settings |= {"train.bitwise": True, "train.precision": "bf16", "model.model_config.attention_dropout": 0.1}
    settings |= {"train.global_batch_size": 5, "train.checkpoint.save_steps": 1}
    train(settings, tmp_path / "unbroken", timeout=900)
    train_through_kills(kills, settings, tmp_path / "killed", most_ranks=4)
    assert not differing(bits_of(tmp_path / "killed"), bits_of(tmp_path / "unbroken"))


def train_through_kills(kills, settings, folder, most_ranks):
    """Each restart has a random number of ranks. Returns the metrics."""
    rng, inside_a_save = random.Random(0), 0
    settings = settings | {
        "train.checkpoint.output_dir": folder,
        "train.checkpoint.save_steps": 1,
        "train.checkpoint.keep_last": 1,
    }
    for number in range(kills):
        before = newest(folder)
        job = start(settings | {"train.checkpoint.save_async": rng.random() < 0.7}, rng.randint(1, most_ranks))
        if number % 2:
            partial = folder / "checkpoints" / f".global_step_{before + 2}.partial"
            job.wait_for(lambda partial=partial, before=before: partial.exists() or newest(folder) > before + 2)
            time.sleep(rng.uniform(0, 0.01))
        else:  # from the end of start-up, which tidies the folder, into the first steps
            job.wait_for(lambda job=job: "Attention:" in job.output)
            time.sleep(rng.uniform(0, 0.25))
        published = newest(folder)
        output = job.kill().output
        inside_a_save += any(folder.glob("checkpoints/.global_step_*"))
        assert newest(folder) >= published >= before, "a checkpoint was lost"
        assert "damaged" not in output and (not before or f"global_step_{before}." in output), output
    assert newest(folder) < 5 * kills, "the run ended before the last kill"
    print(f"{inside_a_save} of {kills} kills fell inside a save")
    assert inside_a_save >= kills // 6
    return train(settings, folder, 2, timeout=900)


def test_a_full_disk(settings, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if command(["mount", "-t", "tmpfs", "-o", "size=1200k", "tmpfs", disk]).status:
        pytest.skip("mounting a small file system needs root")
    try:
        saving = settings | {"train.checkpoint.output_dir": disk, "train.checkpoint.save_steps": 1}
        attempt(saving, 2).assert_refused("No space left on device", "global_step_3")
        assert list(list_checkpoints(disk / "checkpoints")) == [1, 2]
        assert command(["mount", "-o", "remount,size=10m", disk]).status == 0
        assert_same_curve(train(saving, disk, 2), train(settings, tmp_path / "unbroken"))
    finally:
        command(["umount", disk])


def test_an_elastic_job_outlives_a_node(settings, tmp_path):
    settings = settings | {"train.max_steps": 150, "train.optimizer.lr": 2e-4}
    unbroken, folder = train(settings, tmp_path / "unbroken"), tmp_path / "run"
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def node(is_host):
        rendezvous = f"is_host={is_host},last_call_timeout=10,keep_alive_interval=1,keep_alive_max_attempt=5"
        options = ["--nnodes=1:2", "--max-restarts=3", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
        options += ["--rdzv-id=job", f"--rdzv-conf={rendezvous}", "--local-addr=127.0.0.1", "tasks/train_text.py"]
        options += flags(settings | {"train.checkpoint.output_dir": folder, "train.checkpoint.save_steps": 5})
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        with open(tmp_path / "log", "a") as log:
            words = [sys.executable, "-m", "torch.distributed.run", *options]
            return subprocess.Popen(words, cwd=ROOT, env=environment, stdout=log, stderr=log)

    def workers(agent):
        return [
            int(pid) for path in Path(f"/proc/{agent.pid}/task").glob("*/children") for pid in path.read_text().split()
        ]

    survivor, victim = node(1), node(0)
    try:
        deadline = time.monotonic() + 180
        while steps_logged(folder) < 22:
            assert time.monotonic() < deadline and survivor.poll() is None, (tmp_path / "log").read_text()
            time.sleep(0.01)
        assert len(list(folder.glob("checkpoints/global_step_15/*.safetensors"))) == 2
        for pid in [victim.pid, *workers(victim)]:
            os.kill(pid, signal.SIGKILL)
        assert survivor.wait(240) == 0, (tmp_path / "log").read_text()
    finally:
        for agent in (survivor, victim):
            agent.terminate()
            agent.wait(60)
    assert len(list(folder.glob("checkpoints/global_step_150/*.safetensors"))) == 1
    assert_same_curve(metrics(folder), unbroken, names=("step", "loss", "grad_norm", "tokens"))
